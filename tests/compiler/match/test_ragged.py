"""`accelerate` and `convert` on `jax.lax.ragged_dot`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jdnn

rng = np.random.default_rng(0)
X, SIZES = rng.standard_normal((2, 32), np.float32), np.int32([0, 1, 0])
PARAMS = {name: rng.standard_normal((2, 3, 32, 32), np.float32) / 6 for name in ("up", "down")}


def model(params, x, sizes):
    def layer(x, p):
        hidden = jax.nn.silu(lax.ragged_dot(x, p["up"], sizes) + 1.0)
        return x + lax.ragged_dot(hidden, p["down"].swapaxes(1, 2), sizes), None

    return lax.scan(layer, x, params)[0]


def close(got, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), got, expected)


@pytest.mark.quick
def test_converted_experts_stay_packed_and_take_their_epilogues():
    packed = jdnn.convert(model, PARAMS, X, SIZES, dtype="int4", group_size=16, platform="cpu")
    assert [packed[name].groups[0][2:] for name in ("up", "down")] == [(16, 1), (1, 16)]
    decisions = jdnn.explain(jdnn.accelerate(model), packed, X, SIZES, platform="cpu")
    assert [(d.operation, d.implementation, " | " in d.problem) for d in decisions] == [
        ("ragged_dot", "llvm", True)
    ] * 2
    values = {name: jdnn.dequantize(t) for name, t in packed.items()}
    close(jax.jit(jdnn.accelerate(model))(packed, X, SIZES), jax.jit(model)(values, X, SIZES))


def test_gradients_inside_and_outside():
    def loss(w, x):
        return jnp.tanh(lax.ragged_dot(x, w, SIZES)).sum()

    args, gradient = (PARAMS["up"][0], X), functools.partial(jax.grad, argnums=(0, 1))
    expected = jax.jit(gradient(loss))(*args)
    for fn in (jdnn.accelerate(gradient(loss)), gradient(jdnn.accelerate(loss))):
        assert [d.implementation for d in jdnn.explain(fn, *args, platform="cpu")] == ["llvm"] * 3
        close(jax.jit(fn)(*args), expected)
