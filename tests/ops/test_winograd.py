"""Winograd's kernel: where it is chosen, its values, and the data for which it must sum tap by tap."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
import pytest

import jdnn
from jdnn.kernels.llvm.plan import winograd
from jdnn.kernels.llvm.runtime import host
from tests import fuzz
from tests.support import llvm_hosts, problems, reference
from tests.support.cases import Of
from tests.support.convolutions import Convolution, Geometry
from tests.support.programs import partly_slow

pytestmark = pytest.mark.skipif(
    not host.runnable() or jax.default_backend() != "cpu", reason="needs the CPU back end and its kernels"
)
f32 = np.float32
BY_SIZE = {2: Geometry((2, 20, 13, 14), (48, 20, 3, 3), 1, 1), 4: Geometry((2, 72, 15, 16), (48, 72, 3, 3), 1, 1)}


@pytest.fixture
def force(monkeypatch):
    """Makes one size of tile free of cost."""

    def forcing(size):
        monkeypatch.setattr(winograd, "seconds", lambda _, tiles: -1 if tiles.size == size else 1)

    return forcing


def layer(x, w, **options):
    x, w = jdnn.pack(x, "nhwc"), jdnn.prepack(w, op="convolution")
    return jdnn.convolution(x, w, **{"padding": 1, "out_layout": "nhwc", "implementation": "llvm"} | options)


def tiles_of(fn, *args):
    with jdnn.config(implementation="llvm"):
        return " ".join(decision.tiles for decision in jdnn.explain(fn, *args))


def case(g, direction="forward", first="nhwc", second="any", view=None, **options):
    shapes, options = g.shapes(direction), {"out_layout": "nhwc", "precision": "default"} | options
    return Convolution(g, Of(shapes[0], tag=first), Of(shapes[1], tag=second, view=view), direction, **options)


CASES = {
    "small tiles": case(BY_SIZE[2], bias=Of((48, 1, 1)), post_ops=(("relu",),), out_type="bf16"),
    "a residual": case(BY_SIZE[4], post_ops=(("add", Of(BY_SIZE[4].dst, tag="nhwc")),)),
    "channels first": case(BY_SIZE[4], first=None, second=None, out_layout=None),
    "a padded result": case(Geometry((1, 67, 14, 18), (75, 67, 3, 3), 1, ((2, 0), (-1, 1))), out_layout="nChw16c"),
    "backward": case(Geometry((2, 40, 12, 15), (70, 40, 3, 3)), "backward_data", second="cdba"),
    "a layer of a stack": case(BY_SIZE[4], second="cdba", view="stack"),
    "prefetched images": case(Geometry((3, 40, 37, 38), (40, 40, 3, 3), 1, 1)),
    "few tiles": case(Geometry((1, 200, 7, 8), (192, 200, 3, 3), 1, 1)),
}


@pytest.mark.parametrize("isa", partly_slow(["avx512", "avx2", "neon"], ["avx512"]))
@pytest.mark.parametrize(("name", "threads"), [*((name, 1) for name in CASES), ("a residual", 4), ("few tiles", 4)])
def test_case_between_guard_pages(name, threads, isa, force):
    force(2 if name == "small tiles" else 4)
    built, machine = CASES[name].build(np.random.default_rng(0)), dataclasses.replace(host.machine(), threads=threads)
    with llvm_hosts.using(isa), llvm_hosts.guard_pages(), mock.patch.object(host, "machine", return_value=machine):
        assert "Winograd" in tiles_of(built.fn, *built.args)
        fuzz.check(built, "llvm", xla=False)


def spoilt(name, x, w, rng):
    """Changes the arrays in place."""
    if name in ("inf", "nan", "1e30", "1e9"):
        x[0, 3, 5, 6] = x[1, -1, -1, 0] = float(name)
    elif name == "a huge value meets a pruned weight":
        x[0, 3, 5, 6], w[:, 3, 1, 1] = 1e9, 0
    elif name == "a loud half":
        x[:, :, 6:] *= 1e6
    elif name == "a blank background":
        x[:, :, :7] = x[:, :, :, 9:] = 0
    elif name == "tiny, with a blank background":
        x *= 1e-25
        x[:, :, :7] = 0
    elif name == "near overflow":
        x[...] = np.where(rng.random(x.shape) < 0.5, 3e38, -3e38)
        w *= 1e-4
    elif name == "a causal mask":
        w[:, :, 2] = 0
        x[:, :, 6:] *= 1e6
    elif name == "the identity":
        w[...] = 0
        w[np.arange(len(w)), np.arange(len(w)) % w.shape[1], 1, 1] = 1
    elif name == "a huge weight":
        w[-1, 2, 0, 0] = 1e9
    else:
        assert name == "a weight that is NaN"
        w[5, 2, 1, 1] = np.nan


@pytest.mark.parametrize("size", BY_SIZE)
@pytest.mark.parametrize(
    "name",
    [
        *("inf", "nan", "1e30", "1e9", "a huge value meets a pruned weight", "a loud half", "a blank background"),
        *("tiny, with a blank background", "near overflow", "a causal mask", "the identity", "a huge weight"),
        "a weight that is NaN",
    ],
)
def test_uneven_data_keeps_the_bound_of_a_direct_sum(name, size, force):
    force(size)
    g, rng = BY_SIZE[size], np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, f32) for shape in (g.src, g.weights))
    spoilt(name, x, w, rng)
    assert f"Winograd {size}x{size}" in tiles_of(layer, x, w)
    got, (x, w) = np.asarray(jax.jit(layer)(x, w), np.float64), (x.astype(np.float64), w.astype(np.float64))
    with np.errstate(invalid="ignore"):
        exact, magnitude = g.forward(x, w), g.forward(abs(x), abs(w))
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(got[~is_finite], exact[~is_finite])
    reference.summed(exact[is_finite], magnitude[is_finite], g.terms("forward")).check(got[is_finite], name)


def test_one_results_gradient_is_zero_outside_its_window(force):
    force(4)
    g, rng = BY_SIZE[4], np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, f32) for shape in (g.src, g.weights))
    gradient = jax.grad(lambda x: jdnn.unpack(layer(x, w))[0, 0, 5, 6])
    assert "Winograd" in tiles_of(gradient, x)
    expected = np.zeros_like(x)
    expected[0, :, 4:7, 5:8] = w[0]
    np.testing.assert_array_equal(jax.jit(gradient)(x), expected)


def test_images_under_vmap(force):
    force(4)
    g, rng = BY_SIZE[4], np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, f32) for shape in ((3, *g.src), g.weights))
    mapped = jax.vmap(lambda x: jdnn.unpack(layer(x, w)))
    assert "Winograd" in tiles_of(mapped, x)
    for got, one in zip(np.asarray(jax.jit(mapped)(x)), x, strict=True):
        reference.summed(g.forward(one, w.astype(float)), g.forward(abs(one), abs(w)), g.terms("forward")).check(
            got, ""
        )


@pytest.mark.parametrize(("channels", "size"), [(16, 2), (64, 4)])
def test_it_is_chosen_by_cost(channels, size):
    shapes = (jax.ShapeDtypeStruct(shape, f32) for shape in ((64, channels, 32, 32), (channels, channels, 3, 3)))
    assert f"Winograd {size}x{size}" in tiles_of(functools.partial(layer), *shapes)


@pytest.mark.parametrize(
    ("src", "weights", "options"),
    [
        ((2, 64, 16, 16), (64, 64, 3, 3), {"precision": "highest"}),
        ((2, 64, 16, 16), (64, 64, 3, 3), {"strides": 2}),
        ((2, 64, 16, 16), (64, 64, 3, 3), {"dilation": 2}),
        ((2, 64, 16, 16), (64, 32, 3, 3), {"groups": 2}),
        ((2, 3, 16, 16), (64, 3, 3, 3), {}),
        ((1, 256, 2, 2), (256, 256, 3, 3), {}),
    ],
)
def test_it_is_not_chosen(src, weights, options):
    shapes = (jax.ShapeDtypeStruct(shape, f32) for shape in (src, weights))
    assert "packed in bands" in tiles_of(functools.partial(layer, **options), *shapes)


@pytest.mark.thorough
def test_a_window_that_is_mostly_padding_keeps_the_bound():
    """The last column of this draw lies in tiles that barely pass their check."""
    with host.using(next(name for name in host.runnable() if name.startswith("avx512_bf16"))):
        fuzz.check(problems.problem(32089, kinds=("winograd",)), "llvm", xla=False)


def test_faint_quarters_of_a_tile_are_as_accurate_as_the_bright_ones(force):
    force(4)
    rng = np.random.default_rng(0)
    brightness = np.kron(rng.choice([1, 1, 1e-4], (2, 1, 5, 5)), np.ones((3, 3)))
    x, w = f32(rng.normal(size=(2, 72, 15, 15)) * brightness), f32(rng.normal(size=(48, 72, 3, 3)))

    def summed(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0,), (0,), (1,), (1,)]), (3, 3), (2, 3))
        return np.einsum("nchwij,ocij->nohw", np.float64(windows), np.float64(w), optimize=True)

    assert "Winograd 4x4" in tiles_of(layer, x, w)
    error = abs(np.asarray(jdnn.unpack(jax.jit(layer)(x, w))) - summed(x, w))
    assert (error <= (6 + np.sqrt(9 * 72)) * 2**-24 * summed(abs(x), abs(w))).all()
