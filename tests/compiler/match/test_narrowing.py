"""A value that several products quantize alike is quantized once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support.programs import assert_close, normal, on_cpu, operations

pytestmark = on_cpu

X, *WEIGHTS = normal((2, 40, 70), *[(70, 48)] * 3)
PACKED = [jdnn.prepack(w, "int8", activations="int8") for w in WEIGHTS]


def projections(x, weights):
    return [x @ w for w in weights]


def each_alone(x, weights):
    return [jdnn.matmul(x, w) for w in weights]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("run", [jax.jit, lambda f: jax.export.export(jax.jit(f))(X, PACKED).call])
def test_the_bits_are_those_of_quantizing_inside(run, dtype):
    x = X.copy()
    x[0, 0], x[0, 1, 3], x[0, 2, 69], x[0, 3] = 0, np.nan, -np.inf, np.arange(70) / 2 * 127 / 34.5
    fast = jdnn.accelerate(lambda x, weights: projections(x.astype(dtype).astype("float32") * 2, weights))
    assert operations(fast, x, PACKED) == {"rowwise": 1, "matmul": 3}
    np.testing.assert_array_equal(run(fast)(x, PACKED), each_alone(jnp.array(x).astype(dtype) * np.float32(2), PACKED))


def test_transformations():
    def gradient(f):
        return jax.grad(lambda x: jnp.sin(jnp.stack(f(x, PACKED))).sum())

    fast = jdnn.accelerate(projections)
    assert_close(jax.jit(gradient(fast))(X), gradient(each_alone)(X))
    mapped = jax.vmap(fast, (1, None), 1)
    assert operations(mapped, X.swapaxes(0, 1), PACKED) == {"rowwise": 1, "matmul": 3}
    assert_close(mapped(X.swapaxes(0, 1), PACKED), each_alone(X.swapaxes(0, 1), PACKED), 0)


@pytest.mark.parametrize(
    "x, weights",
    [
        (X, PACKED[:1]),
        (X[0, :1], PACKED),
        (X, [jdnn.prepack(w, "int8") for w in WEIGHTS]),
        (X, [jdnn.prepack(w, "int8", group_size=32, activations="int8") for w in WEIGHTS]),
    ],
    ids=["one product", "one row", "float activations", "groups"],
)
def test_near_misses(x, weights):
    assert operations(jdnn.accelerate(projections), x, weights) == {"matmul": len(weights)}
