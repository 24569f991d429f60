"""Candidates that share nodes or values: each value still has one implementation."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import softmax

import jdnn
from tests.support.programs import assert_close, normal, on_cpu, operations

pytestmark = on_cpu

X, A, B, C = normal(*[(64, 64)] * 4)

SHARING = {
    "attention between its projections": (
        lambda x, a, b, c: softmax((x @ a) @ (x @ b).mT / 8) @ (x @ c),
        {"matmul": 3, "attention": 1},
    ),
    "a broadcast of a later product": (lambda x, a, b, c: jnp.stack([x] * 64) @ a + (b @ c)[:, None, :], {"matmul": 2}),
    "a broadcast of an earlier product": (
        lambda x, a, b, c: jnp.tanh(b @ c)[:, None, :] + jnp.stack([x] * 64) @ a,
        {"matmul": 2},
    ),
    "a product of a vector": (lambda x, a, b, c: x @ a + b[0] @ c, {"matmul": 2}),
    "the larger of two products": (lambda x, a, b, c: -jnp.maximum(x @ a, b @ c), {"matmul": 2}),
    "the same product twice": (lambda x, a, b, c: jnp.tanh(x @ a) * (x @ a), {"matmul": 1}),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", SHARING)
def test_each_node_goes_to_one_kernel(name):
    f, kernels = SHARING[name]
    with jdnn.config(implementation="llvm"):
        assert operations(jdnn.accelerate(f), X, A, B, C) == kernels
        assert_close(jax.jit(jdnn.accelerate(f))(X, A, B, C), jax.jit(f)(X, A, B, C))


ROUNDED = {
    "softmax": softmax,
    "normalization": lambda x: jax.nn.standardize(x) * A[0] + B[0],
    "a product and a sum": lambda x: jnp.exp(x) * A + B,
    "bfloat16": lambda x: softmax(x.astype(jnp.bfloat16)),
}


@pytest.mark.quick
@pytest.mark.parametrize("is_written_twice", [False, True])
@pytest.mark.parametrize("name", ROUNDED)
def test_each_row_has_a_winner(name, is_written_twice):
    def f(x):
        p = ROUNDED[name](x)
        top = p.max(-1, keepdims=True)
        return top, (ROUNDED[name](x) if is_written_twice else p) == top

    assert operations(jdnn.accelerate(f), X)["rowwise"]
    assert jax.jit(jdnn.accelerate(f))(X)[1].any(-1).all()


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: lax.mul(x @ w, w, out_dtype=jnp.bfloat16),
        lambda x, w: lax.exp(x @ w, accuracy=lax.Tolerance(atol=0.1)),
        lambda x, w: jax.jit(lambda h: lax.mul(h, h, out_dtype=jnp.bfloat16))(x @ w),
    ],
)
def test_an_equation_with_an_unknown_parameter_stays(f):
    with jdnn.config(implementation="llvm"):
        (decision,) = jdnn.explain(jdnn.accelerate(f), X, A)
        last = jax.make_jaxpr(jdnn.accelerate(f))(X, A).eqns[-1]
    assert "|" not in decision.problem and " with " in decision.note
    assert last.params.get("out_dtype") == jnp.bfloat16 or last.params["accuracy"].atol == 0.1


def test_an_equation_with_metadata_keeps_it():
    from jax.experimental.xla_metadata import set_xla_metadata

    def f(x, w):
        with set_xla_metadata(mine="kept"):
            return x @ w

    assert 'mine = "kept"' in jax.jit(jdnn.accelerate(f)).lower(X, A).as_text()
    assert not operations(jdnn.accelerate(f), X, A)
