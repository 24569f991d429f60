"""`post.apply`: JAX functions as post-ops, with their values, types and derivative rules."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jdnn
from jdnn import post
from tests.support.programs import assert_close, normal

f32 = np.float32
VALUES = f32([*np.linspace(-9, 9, 73), 0.49999997, -0.7, 1e-12, 3e38, -3e38, np.inf, -np.inf, np.nan])
OTHERS = np.roll(VALUES, 37)

EXACT = {
    "roundings": lambda x, y: jnp.floor(x) + 32 * jnp.ceil(y) + 1024 * lax.round(x) + jnp.round(y) / 2,
    "signs": lambda x, y: jnp.where((x > y) ^ ~jnp.isfinite(y) | (x == 1) & (y != 2), jnp.sign(x), -jnp.abs(y)),
    "bounds": lambda x, y: lax.clamp(-2.0, x, 3.0) + jnp.maximum(1.0, jnp.minimum(y, x)),
    "truth": lambda x, y: jnp.isnan(x) | y.astype(bool) & (x <= -1),
    "float16": lambda x, y: (x * 16384).astype(jnp.float16),
    "bfloat16": lambda x, y: (x / 8 + 64).astype(jnp.bfloat16),
    "constant": lambda x, y: -jnp.inf,
    "operand": lambda x, y: y,
}
SMOOTH = {
    "relus": lambda x, y: jax.nn.relu(x) + jax.nn.relu6(y) * jax.nn.leaky_relu(x) + jax.nn.hard_swish(y),
    "gelus": lambda x, y: jax.nn.gelu(x) + jax.nn.gelu(y, approximate=False),
    "soft": lambda x, y: jax.nn.softplus(x) + jax.nn.elu(y) + jax.nn.silu(x),
    "powers": lambda x, y: lax.rsqrt(x) + y**-2 + jnp.abs(y) ** 0.3 + jnp.exp2(x) + jnp.square(y),
    "erfc": lambda x, y: lax.erfc(x),
}


def through(x, post_op):
    """A product by 1 that hands the vector `x` to the post-op unchanged."""
    return jdnn.matmul(np.ones((1, 1), f32), x[None], post_ops=[post_op], precision="highest")[0]


@pytest.mark.rotating
@pytest.mark.parametrize("name", [*EXACT, *SMOOTH])
def test_values_over_the_special_ones(name, implementation):
    f = (EXACT | SMOOTH)[name]
    with jax.enable_x64(name in SMOOTH):
        x, y = (values.astype(float if name in SMOOTH else f32) for values in (VALUES, OTHERS))
        right = np.broadcast_to(np.asarray(f(jnp.asarray(x), jnp.asarray(y)), float), x.shape)
    usual = (np.abs(VALUES) < 1e30) & (np.abs(OTHERS) < 1e30) & (np.abs(right) < 1e30) | ~np.isfinite(right)
    kept = usual | (name in EXACT)  # float64 does not overflow where float32 does
    got = through(VALUES, post.apply(f, OTHERS))
    tolerance = {"rtol": 0} if name in EXACT else {"rtol": 1e-5, "atol": 0 if name == "erfc" else 2e-6}
    np.testing.assert_allclose(got[kept], right[kept], **tolerance)


@pytest.mark.quick
def test_each_operation_in_bfloat16_rounds(forced):
    x = f32([1, 256, 3])
    twice = post.apply(lambda x: x.astype(jnp.bfloat16) + 1 + 1 - 256)
    assert through(x, twice).tolist() == [-253, 0, -251]


@pytest.mark.quick
def test_operands_of_every_kind(forced):
    x, w, bias, gate = normal((5, 8), (8, 16), (16,), (5, 16))
    mask, codes = np.arange(5, dtype=np.int32)[:, None] % 2, jdnn.quantize(gate, "int8", layout="aB8b")

    def f(x, mask, gate, factor):
        return jnp.where(mask > 0, x + jnp.sin(bias)[None], gate) * factor

    got = jdnn.matmul(x, w, post_ops=[post.apply(f, mask, codes, 2)])
    assert_close(got, np.where(mask, x @ w + np.sin(bias), jdnn.dequantize(codes)) * 2)


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))

RULED = {
    "relu": lambda x, y: jax.nn.relu(x) * y + x**3,
    "softplus": lambda x, y: jax.nn.softplus(x * y),
    "straight-through": lambda x, y: (x + lax.stop_gradient(jnp.round(x) - x)) ** 2 * y,
    "custom_vjp": lambda x, y: clipped_gradient(x) ** 2 * y,
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.quick] * (name != "relu")) for name in RULED])
def test_derivative_rules_hold_at_the_kinks(name):
    f, x, y = RULED[name], f32([0, 0.3, -1.2, 2]), f32([1.5])

    def derivatives(g):
        first = jax.grad(lambda x, y: g(x, y).sum(), (0, 1))
        return first(x, y), jax.grad(lambda x: first(x, y)[0].sum())(x)

    assert_close(jax.jit(lambda: derivatives(lambda x, y: through(x, post.apply(f, y))))(), derivatives(f))


def test_a_derivative_beyond_the_kept_rules_raises():
    doubling = jax.custom_jvp(lambda x: x + 1)
    doubling.defjvps(lambda t, y, x: t * 2 * doubling(x))  # a rule that calls the function again, without end
    third = jax.grad(jax.grad(jax.grad(lambda x: through(x[None], post.apply(doubling))[0])))
    assert jax.jit(third)(f32(0.5)) == 8 * 1.5
    with pytest.raises(NotImplementedError, match="custom rules up to derivatives of order 3"):
        jax.eval_shape(jax.grad(third), f32(0))


@pytest.mark.quick
def test_vmap_jvp_export_and_pickle(strict):
    x, w, gates = normal((4, 32), (32, 16), (3, 16))
    f = lambda x, gate: jax.nn.relu(x) * gate  # noqa: E731
    fused = lambda gate: jdnn.matmul(x, w, post_ops=[post.apply(f, gate)])  # noqa: E731
    right = np.maximum(x @ w, 0) * gates[:, None]
    assert_close(jax.vmap(fused)(gates), right)
    assert_close(jax.jvp(fused, (gates[0],), (gates[1],)), list(right[:2]))
    assert_close(jax.export.export(jax.jit(fused))(gates[0]).call(gates[0]), right[0])
    post_op = post.apply(f, gates[0])
    loaded = pickle.loads(pickle.dumps(post_op))
    assert len({loaded.step, post_op.step, post.apply(lambda x, gate: f(x, gate), gates[1]).step}) == 1
    assert_close(jdnn.matmul(x, w, post_ops=[loaded]), right[0])
    assert repr(post_op) == "post.apply(max mul)"


def test_steps_tell_apart_what_differs():
    functions = [jax.nn.relu, lambda x: jnp.maximum(x, 0.0), lambda x: jnp.maximum(x, -0.0)]
    assert len({post.apply(f).step for f in functions}) == 3


def test_an_operation_that_no_kernel_has_runs_on_xla(strict):
    x, w = normal((16, 32), (32, 16))
    fused = lambda x: jdnn.matmul(x, w, post_ops=[post.apply(lambda x: x + jnp.sin(x) * 2.0**x)])  # noqa: E731
    (decision,) = jdnn.explain(fused, x)
    assert decision.implementation == "xla" and "the operation sin" in decision.declined[0][1]
    assert_close(fused(x), x @ w + np.sin(x @ w) * 2 ** (x @ w))


@pytest.mark.quick
@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((jax.nn.softmax,), ValueError, "got reduce_max, which is not elementwise"),
        ((lambda x: x - x.mean(),), ValueError, "got reduce_sum, which"),
        ((lambda x: x.T,), ValueError, "got transpose, which"),
        ((lambda x: x[:, :1],), ValueError, "got slice, which"),
        ((lambda x: x.astype(int) // 2,), ValueError, "got convert_element_type from float32 to int32"),
        ((lambda x, i: x * (i + 1), np.int32(1)), ValueError, "got add of int32"),
        ((lambda x, i, j: x * (i == j), np.int32(1), np.int32(1)), ValueError, "got eq of int32"),
        ((lambda x: sum([x] * 300),), ValueError, "got add after 256 operations"),
        ((lambda x: (x, x),), TypeError, "must return one array"),
        ((jnp.add, "1"), TypeError, "operand 0 of post.apply must be a real number, .* got str"),
        (("relu",), TypeError, "f of post.apply must be a function, got str"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        post.apply(*arguments)
