"""`accelerate` and `convert` on convolutional models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jdnn

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU leaves convolutions to XLA")

rng = np.random.default_rng(0)
SHAPES = {"first": (16, 16, 3, 3), "grouped": (16, 8, 3, 3), "last": (16, 16, 1, 1), "gain": (16, 1, 1)}
PARAMS = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in SHAPES.items()}
X = rng.standard_normal((2, 16, 7, 6), np.float32)


def block(params, x):
    """A residual block with channels first."""
    h = jax.nn.relu(lax.conv(x, params["first"], (1, 1), "SAME") * params["gain"] + 0.5)
    h = jnp.tanh(lax.conv_general_dilated(h, params["grouped"], (2, 2), "SAME", feature_group_count=2))
    return jax.nn.relu(lax.conv(h, params["last"], (1, 1), "VALID") + h)


def assert_close(found, expected, tolerance=1e-4):
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=tolerance * abs(y).max()), found, expected)


@pytest.mark.quick
def test_epilogues_are_fused_and_channels_stay_last():
    packed, fast = jdnn.convert(block, PARAMS, X), jax.jit(jdnn.accelerate(block))
    assert [name for name, leaf in packed.items() if not isinstance(leaf, jdnn.Tensor)] == ["gain"]
    assert packed["first"].layout == jdnn.prepack(PARAMS["first"], op="convolution").layout
    decisions = jdnn.explain(fast, packed, X)
    assert [(d.operation, d.implementation) for d in decisions] == [("convolution", "llvm")] * 3
    assert all("apply(" in d.problem for d in decisions)
    assert all(d.problem.split(" x ")[0].endswith(":acdb") for d in decisions[1:])
    assert_close(fast(packed, X), block(PARAMS, X))


def test_the_convolutions_of_a_gradient_become_backward_passes():
    step = jax.grad(lambda params, x: jnp.square(block(params, x)).sum())
    fast = jax.jit(jdnn.accelerate(step))
    operations = [d.operation for d in jdnn.explain(fast, PARAMS, X) if d.implementation == "llvm"]
    assert operations.count("convolution_backward_weights") == 3
    assert_close(fast(PARAMS, X), jax.jit(step)(PARAMS, X))


def test_a_quantized_stack_of_layers_with_channels_last():
    def model(stack, x):
        def layer(x, w):
            return jnp.tanh(lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))), None

        return lax.scan(layer, x, stack)[0]

    stack, x = rng.standard_normal((2, 3, 16, 16), np.float32) / 7, rng.standard_normal((2, 9, 16), np.float32)
    packed = jdnn.convert(model, stack, x, dtype="int8")
    assert packed.scale.shape == (2, 1, 1, 16)
    assert "unpacked" not in repr(jdnn.explain(jdnn.accelerate(model), packed, x))
    assert_close(jax.jit(jdnn.accelerate(model))(packed, x), model(jdnn.dequantize(packed), x))
