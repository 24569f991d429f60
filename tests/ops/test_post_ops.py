"""Every post-op over float32's whole range, and its gradients, on every implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post
from tests.support import reference
from tests.support.problems import CONSTANTS
from tests.support.reference import Interval

f32 = np.float32
SPECIAL = f32(
    [0, 1, -1, 0.5, 1.5, 2.5, -2.5, 3, -3, 6, 88.72, 88.73, -87.3, 2**23 + 1, 3.4e38, np.inf, -np.inf, np.nan]
)
BINARY = sorted(reference.POST_OPS.keys() - CONSTANTS.keys())


def whole_range():
    """Every binade of either sign, the range where activations bend, the neighbourhood of 1, and the special values."""
    rng = np.random.default_rng(0)
    binades = np.ldexp(rng.uniform(1, 2, (2, 252)), np.arange(-125, 127)).ravel()
    bends = [np.linspace(-105, 105, 400), np.linspace(-10, 10, 500), 1 + np.geomspace(1e-7, 0.5, 50) * [[1], [-1]]]
    return np.concatenate([binades, -binades, *map(np.ravel, bends), SPECIAL]).astype(f32)


def through(x, *post_ops):
    """A product by 1 that hands the vector `x` to the post-ops unchanged."""
    return jdnn.matmul(np.ones((1, 1), f32), x[None], post_ops=post_ops, precision="highest")[0]


def test_the_reference_has_all_of_onednns_post_ops():
    assert set(post.__all__) - {"PostOp", "apply", *reference.JAX_NAMES} == set(reference.POST_OPS)
    assert (len(CONSTANTS), len(BINARY)) == (21, 13 + 2)


@pytest.mark.parametrize(
    "name, options", [*((name, {}) for name in reference.JAX_NAMES), ("gelu", {"approximate": False})], ids=str
)
def test_jaxs_names_mean_what_they_do_in_jax(name, options):
    x = np.linspace(-4, 4, 33, dtype=f32)
    right = getattr(jax.nn, name)(x, **options)
    np.testing.assert_allclose(through(x, getattr(post, name)(**options)), right, rtol=0, atol=2e-6)


def test_gelu_refuses_pytorchs_strings():
    with pytest.raises(TypeError, match=r"approximate of post\.gelu must be True or False, got 'none'"):
        post.gelu("none")


def eltwise_rows():
    for name in CONSTANTS:
        own_code = name in ("exp", "tanh", "gelu_erf", "log")
        yield pytest.param(name, marks=pytest.mark.quick if own_code else pytest.mark.rotating)


@pytest.mark.parametrize("name", list(eltwise_rows()))
def test_eltwise_over_the_whole_range(name, implementation):
    x, variants = whole_range(), CONSTANTS[name]
    results = jax.jit(lambda x: [through(x, getattr(post, name)(*constants)) for constants in variants])(x)
    for y, constants in zip(results, variants, strict=True):
        Interval.around(x.astype(np.float64)).after(name, *constants).check(y, f"{name}{constants}")


@pytest.mark.parametrize("name, ulps", [("exp", 4), ("tanh", 8), ("log", 4), ("sqrt", 0.5), ("logistic", 6)])
@pytest.mark.rotating
def test_error_in_units_of_the_last_place(name, ulps, implementation):
    x = whole_range()
    with np.errstate(all="ignore"):
        right = reference.POST_OPS[name](x.astype(np.float64))
    normal = (abs(right) > 2.0**-120) & (abs(right) < 3e38)
    y = np.asarray(jax.jit(lambda x: through(x, getattr(post, name)()))(x))
    assert (abs(y[normal] - right[normal]) / np.spacing(abs(right[normal]).astype(f32))).max() <= ulps


def binary_operands(name, y):
    return {"select": (np.arange(y.size) % 3 > 0, y), "sum": (y, f32(0.5), f32(3))}.get(name, (y,))


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.rotating
def test_binary_on_all_pairs_of_special_values(name, implementation):
    x, y = (v.ravel() for v in np.meshgrid(SPECIAL, SPECIAL))
    operands = binary_operands(name, y)
    got = jax.jit(lambda x, *operands: through(x, getattr(post, name)(*operands)))(x, *operands)
    Interval.around(x.astype(np.float64)).after(name, *operands).check(got, name)


PLAIN_JAX = {
    "relu": lambda x, a=0.0: jax.nn.leaky_relu(x, a), "elu": jax.nn.elu, "logistic": jax.nn.sigmoid, "tanh": jnp.tanh,
    "exp": jnp.exp, "log": jnp.log, "sqrt": jnp.sqrt, "square": jnp.square, "abs": jnp.abs, "round": jnp.round,
    "swish": lambda x, a=1.0: x * jax.nn.sigmoid(a * x), "soft_relu": lambda x, a=1.0: jax.nn.softplus(a * x) / a,
    "mish": jax.nn.mish, "gelu_erf": lambda x: jax.nn.gelu(x, False), "gelu_tanh": jax.nn.gelu,
    "hardsigmoid": lambda x, a, b: jnp.clip(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: x * jnp.clip(a * x + b, 0, 1),
    "clip": jnp.clip, "clip_v2": jnp.clip, "linear": lambda x, a, b: a * x + b, "pow": lambda x, a, b: a * x**b,
    "add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": jnp.divide, "max": jnp.maximum, "min": jnp.minimum,
    "ge": jnp.greater_equal, "gt": jnp.greater, "le": jnp.less_equal, "lt": jnp.less, "eq": jnp.equal,
    "ne": jnp.not_equal, "select": lambda x, cond, y: jnp.where(cond, x, y),
    "sum": lambda x, old, scale, zero_point: x + scale * (old - zero_point),
    "prelu": lambda x, w: jnp.where(x >= 0, x, w * x),
}  # fmt: skip


def assert_gradients_match(names):
    rng = np.random.default_rng(1)
    x, w, bias, dy = (rng.normal(size=shape).astype(f32) for shape in ((5, 7), (7, 9), (9,), (5, 9)))
    if {"log", "sqrt", "pow"} & set(names):
        x, w, bias = abs(x), abs(w), abs(bias)
    steps = [CONSTANTS[name][-1] if name in CONSTANTS else binary_operands(name, dy[0] + 0.3) for name in names]
    free = [{i: a for i, a in enumerate(step) if getattr(a, "dtype", None) == f32} for step in steps]

    def chain(free):
        return [(n, [f.get(i, a) for i, a in enumerate(step)]) for n, step, f in zip(names, steps, free, strict=True)]

    def fused(x, w, bias, free):
        return jdnn.matmul(x, w, bias, post_ops=[getattr(post, n)(*a) for n, a in chain(free)], precision="highest")

    def plain(x, w, bias, free):
        y = jnp.matmul(x, w, precision="highest") + bias
        for name, arguments in chain(free):
            y = PLAIN_JAX[name](y, *arguments).astype(f32)
        return y

    got, right = jax.jit(lambda *args: [jax.vjp(f, *args)[1](dy) for f in (fused, plain)])(x, w, bias, free)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(right), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max(), equal_nan=False)


@pytest.mark.parametrize("name", reference.POST_OPS)
def test_gradients_match_plain_jax(name):
    """The derivative of an epilogue is JAX's own on every implementation, so one is enough."""
    with jdnn.config(implementation="xla"):
        assert_gradients_match([name])


@pytest.mark.rotating
def test_gradients_of_a_chain_match_plain_jax(implementation):
    assert_gradients_match(["gelu_erf", "mul", "sum", "prelu", "tanh", "select"])


@pytest.mark.parametrize(
    "post_op, x, slopes",
    [
        (post.clip(-1, 2), [-1, 0, 2, 3], [0, 1, 1, 0]),
        (post.clip_v2(-1, 2), [-1, 0, 2, 3], [0, 1, 0, 0]),
        (post.relu(), [-1, 0, 1, 1e30], [0, 0, 1, 1]),
        (post.elu(), [-200, 0, 1, 200], [0, 1, 1, 1]),
        (post.soft_relu(), [-200, 0, 200, 1e30], [0, 0.5, 1, 1]),
        (post.mish(), [-1e30, -200, 200, 1e30], [0, 0, 1, 1]),
        (post.gelu_tanh(), [-1e9, 0, 200, 1e9], [0, 0.5, 1, 1]),
    ],
    ids=lambda value: getattr(getattr(value, "step", None), "name", ""),
)
def test_slopes_at_kinks_and_far_out(post_op, x, slopes):
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: through(x, post_op).sum()))(f32(x)), slopes)


@pytest.mark.rotating
def test_new_scales_and_operands_recompile_nothing(implementation):
    traces = []

    @jax.jit
    def layer(codes, scale, zero_point, post_op):
        traces.append(None)
        w = jdnn.as_quantized(codes, scale, zero_point)
        return jdnn.matmul(np.ones((1, 2), f32), w, post_ops=[post_op], out_scale=scale).data

    for scale, zero_point in ((2.0, 1), (0.5, -3)):
        y = layer(np.full((2, 1), 5, np.int8), scale, zero_point, post.sum(f32(3), scale, zero_point))
        assert y.item() == 2 * (5 - zero_point) + 3 - zero_point
    assert len(traces) == 1
