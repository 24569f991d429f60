"""Convolutions against the real oneDNN. Small integers keep every sum exact, in any order."""

import random

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jdnn
from jdnn.cli.layers import convolution_layer
from tests.support import problems
from tests.support.onednn import Attributes, Desc, convolutions
from tests.test_onednn import library  # noqa: F401  (skips without oneDNN)

LAYERS = [
    "mb1ic3ih224oc64oh112kh7sh2ph3",
    "mb2ic256ih14oc256kh3ph1",
    "mb2ic512ih14oc128oh7kh1sh2",
    "g32mb1ic32ih56oc32oh28kh3sh2ph1",
    "g3mb2ic21ih9iw11oc39kh3kw2dh1dw2ph4pw0",
]


def integers(rng, *shapes):
    return (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes)


def check_all_passes(src, weights, dst, options):
    x, w, dy = integers(np.random.default_rng(0), src, weights, dst)

    @jax.jit
    def passes(x, w, dy):
        y, pull_back = jax.vjp(lambda x, w: jdnn.convolution(x, w, **options), x, w)
        return y, *pull_back(dy)

    with jax.default_device(jax.devices("cpu")[0]), jdnn.config(implementation="llvm"):
        y, dx, dw = passes(x, w, dy)
    assert_array_equal(y, convolutions.convolution(x, w, dst=Desc(dst), **options)()["dst"].numpy())
    theirs = convolutions.convolution_backward_data(dy, w, diff_src=Desc(src), **options)
    assert_array_equal(dx, theirs()["diff_src"].numpy())
    theirs = convolutions.convolution_backward_weights(x, dy, shape=weights, **options)
    assert_array_equal(dw, theirs()["diff_weights"].numpy().reshape(weights))


@pytest.mark.parametrize("text", [*(pytest.param(text, marks=pytest.mark.slow) for text in LAYERS[:3]), *LAYERS[3:]])
def test_layer(text):
    layer = convolution_layer(text)
    check_all_passes(layer.src, layer.weights, layer.dst, layer.options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_geometry(seed):
    r = random.Random(seed)
    drawn = (problems.geometry(r, large=False) for _ in range(1000))
    g = next(g for g in drawn if 0 not in (*g.src, *g.dst) and min(map(min, g.padding)) >= 0)
    check_all_passes(g.src, g.weights, g.dst, g.options)


def test_int8_with_scales_a_zero_point_and_post_ops():
    layer, rng = convolution_layer("mb2ic20ih9oc24kh3sh2ph1"), np.random.default_rng(0)
    x, w = rng.integers(0, 128, layer.src, np.uint8), rng.integers(-60, 60, layer.weights, np.int8)
    scale, (bias,) = 2.0 ** rng.integers(-9, -6, (24, 1, 1, 1)).astype(np.float32), integers(rng, (24,))
    attributes = Attributes({"src": np.float32(0.5), "weights": scale}, {"src": np.int32(70)}, [("relu",)])
    theirs = convolutions.convolution(x, w, bias, dst=Desc(layer.dst, "u8"), attributes=attributes, **layer.options)
    src, weights = jdnn.as_quantized(x, np.float32(0.5), np.uint8(70)), jdnn.as_quantized(w, scale)
    ours = jdnn.convolution(src, weights, bias, post_ops=[jdnn.post.relu()], out_dtype=np.uint8, **layer.options)
    assert_array_equal(ours, theirs()["dst"].numpy())
