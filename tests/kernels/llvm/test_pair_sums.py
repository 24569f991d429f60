"""int8 products that are summed in 16 bits. They must be exact whether or not the weights have their headroom."""

import random

import jax
import numpy as np
import pytest

import jdnn
from jdnn.kernels.llvm.codegen.arithmetic.integers import SingleBytes
from jdnn.kernels.llvm.codegen.microkernels import MICROKERNELS
from jdnn.kernels.llvm.plan.microkernels import PairSumsRules
from jdnn.kernels.llvm.runtime import host, jit
from jdnn.tensor import with_headroom

pytestmark = pytest.mark.skipif(
    "avx2" not in host.runnable() or jax.default_backend() != "cpu", reason="needs AVX2 or its model"
)


WIDE = "avx512" if "avx512" in host.runnable() else "avx512_model"


def at_the_limit(rng, shape, words):
    """Along the last axis, every lane of every run has codes of one sign that sum to 128."""
    runs = (*shape[:-1], -(-shape[-1] // (4 * words)), 2)
    codes = rng.multinomial(128, np.full(2 * words, 0.5 / words), runs) * rng.choice([-1, 1], (*runs, 1))
    by_word = codes.reshape(*runs, words, 2).swapaxes(-2, -3)
    return by_word.reshape(*shape[:-1], -1)[..., : shape[-1]].astype(np.int8)


def check(seed, isa, monkeypatch, *, spoils):
    r, rng, plans, call = random.Random(seed), np.random.default_rng(seed), [], jit.call
    monkeypatch.setattr(jit, "call", lambda plan, arrays: plans.append(plan) or call(plan, arrays))
    words, taps, stride = r.choice([2, 4, 8]), (1, 3)[seed % 2], r.choice([1, 2])
    channels = 4 * words * r.choice([1, 2, 5, 40]) - r.choice([0, 0, 1, 3])
    w = at_the_limit(rng, (r.choice([16, 40, 64, 130]), taps, taps, channels), words)
    if spoils:  # by the least that can overflow, anywhere
        at = tuple(r.choice([n - 1, r.randrange(n)]) for n in w.shape)
        w[at] += np.sign(w[at]) if w[at] else 1
        w[r.randrange(len(w))] = r.choice([w[0], w[0], -128])
    dtype = r.choice([np.uint8, np.int8])
    x = np.full((2, r.randint(5, 9), r.randint(3, 14), channels), np.iinfo(dtype).max, dtype)
    x[1] = rng.integers(0, 256, x.shape[1:], np.uint8).view(dtype)
    zero_point = r.choice([0, 0, 77])

    def convolve(x, t):
        src = jdnn.as_quantized(x, None, np.array(zero_point, dtype)) if zero_point else jdnn.Tensor(x)
        options = {"strides": stride, "padding": taps // 2, "out_dtype": "int32", "out_layout": "acdb"}
        return jdnn.convolution(src.transpose((0, 3, 1, 2)), t, implementation="llvm", **options)

    with host.using(isa):
        t = with_headroom(jdnn.prepack(w.transpose(0, 3, 1, 2), op="convolution"), words)
        got = np.asarray(jax.jit(convolve)(x, t))
    padded = np.pad(x - np.float64(zero_point), [(0, 0), *[(taps // 2,) * 2] * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (1, 2))[:, ::stride, ::stride]
    np.testing.assert_array_equal(got, np.einsum("nhwcij,oijc->nohw", windows, np.float64(w), optimize=True))
    assert any(" pairs," in str(plan.tiles) for plan in plans), (w.shape, str(plans[0].tiles))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(i, marks=pytest.mark.thorough) for i in range(4, 24))])
def test_weights_that_lack_their_headroom_are_summed_exactly(seed, monkeypatch):
    check(seed, WIDE if seed % 8 == 7 else "avx2", monkeypatch, spoils=True)


@pytest.mark.parametrize("seed", [100, 101, *(pytest.param(i, marks=pytest.mark.thorough) for i in range(102, 112))])
def test_weights_that_just_have_it_take_the_quick_loop(seed, monkeypatch):
    monkeypatch.setitem(MICROKERNELS, "without a slow loop", MICROKERNELS[PairSumsRules.name])
    monkeypatch.setattr(PairSumsRules, "name", "without a slow loop")
    monkeypatch.setattr(SingleBytes, "multiply_add", lambda self, total, a, b: total)
    check(seed, "avx2", monkeypatch, spoils=False)
