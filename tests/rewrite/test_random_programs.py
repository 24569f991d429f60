"""Random programs give the values, types and gradients of the untouched function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support.programs import KERNEL, assert_close, unpacked
from tests.support.random_programs import draw

pytestmark = pytest.mark.filterwarnings("ignore:fn uses no array")

STORAGE = [
    {},
    {"dtype": "int8"},
    {"dtype": "uint4", "group_size": 8, "symmetric": False},
    {"dtype": "bfloat16"},
]


def seeds(count):
    return [*range(count), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(count, 100))]


@pytest.fixture(autouse=True)
def in_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("seed", seeds(6))
def test_values_and_types(seed):
    dtype, tolerance = (jnp.bfloat16, 0.1) if seed % 5 == 4 else (np.float32, 1e-4)
    f, (params, *args), story = draw(seed, dtype)
    print(story)
    packed = jdnn.convert(f, params, *args, **STORAGE[seed % 4]) if seed % 7 else params
    with jdnn.config(implementation=KERNEL):
        got = jax.jit(jdnn.accelerate(f))(packed, *args)
    right = jax.jit(f)(unpacked(packed), *args)
    assert (got.dtype, got.weak_type) == (right.dtype, right.weak_type)
    assert_close(got, right, tolerance)


@pytest.mark.parametrize("seed", seeds(4))
def test_gradients_from_outside_and_inside(seed):
    f, (params, *args), story = draw(1000 + seed, loops=False)
    print(story)
    loss = lambda *args: jnp.sin(f(*args)).sum()  # noqa: E731
    packed = jdnn.convert(f, params, *args, **STORAGE[seed % 3 == 2]) if seed % 3 else params
    wanted = 1 if seed % 3 == 2 else (0, 1)
    fast = (
        jdnn.accelerate(jax.grad(loss, wanted))
        if seed % 2 or seed % 3 == 1
        else jax.grad(jdnn.accelerate(loss), wanted)
    )
    with jdnn.config(implementation=KERNEL):
        got = jax.jit(fast)(packed, *args)
    right = jax.jit(jax.grad(loss, wanted))(unpacked(packed), *args)
    got, right = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(unpacked(tree))]) for tree in (got, right))
    assert_close(got, right, 2e-4)
