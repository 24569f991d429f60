"""Calls outside `jax.jit`."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jdnn
from jdnn import post
from jdnn.core.slices import Slice
from jdnn.kernels import dispatch
from jdnn.ops import product

pytestmark = pytest.mark.quick

X, W = np.arange(-21, 21, dtype=np.float32).reshape(6, 7), np.arange(35, dtype=np.float32).reshape(7, 5) % 4


def test_a_repeated_call_is_described_once():
    w = jdnn.pack(W, "Ba4b")
    with mock.patch.object(product, "forward", wraps=product.forward) as forward:
        for i in range(3):
            y = jdnn.matmul(jnp.asarray(X + i), w, post_ops=[post.relu(0.5), post.add(jnp.full(5, i))])
            assert_array_equal(y, np.maximum((X + i) @ W, (X + i) @ W / 2) + i)
    assert forward.call_count == 1


def test_a_cached_call_follows_the_configuration():
    x, w = jnp.asarray(X), jnp.asarray(W)
    jdnn.matmul(x, w)
    other = "triton" if dispatch.default_platform() == "cpu" else "llvm"
    with jdnn.config(implementation=other), pytest.raises(NotImplementedError, match=other):
        jdnn.matmul(x, w)


def test_numbers_that_change_compile_nothing():
    def call(i):
        return jdnn.matmul(jnp.asarray(X), jnp.asarray(W), i, out_dtype="int8", out_scale=2.0**i, out_zero_point=i)

    call(1)
    with mock.patch.object(dispatch, "choose", side_effect=AssertionError("compiled again")):
        assert_array_equal(call(2).codes(), np.rint((X @ W + 2) / 4 + 2))


def test_known_zero_points_are_checked():
    with pytest.raises(ValueError, match=r"out_zero_point must lie in \[-128, 127\]"):
        jdnn.matmul(jnp.asarray(X), jnp.asarray(W), out_dtype="int8", out_zero_point=jnp.asarray(200))
    with pytest.raises(ValueError, match=r"zero_point, kept from x, must lie in \[-128, 127\]"):
        jdnn.reorder(jdnn.quantize(jnp.asarray(W), "uint8", scale=1.0, zero_point=200), dtype="int8")


def test_a_layer_is_not_sliced():
    stack = jdnn.pack(np.stack([W, 2 * W]), "abc")
    with mock.patch.object(Slice, "read", side_effect=AssertionError("sliced")):
        assert_array_equal(jdnn.matmul(jnp.asarray(X), stack[1]), 2 * X @ W)
