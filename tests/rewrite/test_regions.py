"""`accelerate` runs normalizations, softmaxes and activations as one pass over the rows, and their gradients too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="XLA fuses these on a GPU")

RNG = np.random.default_rng(0)
X, GAIN, SHIFT = (RNG.standard_normal(shape, np.float32) for shape in ((7, 1, 53, 53), (53,), (53,)))
MASK = RNG.random((7, 1, 1, 53)) < 0.8


def layer_norm(xp, x, gain, shift):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / xp.sqrt(xp.var(x, -1, keepdims=True) + 1e-5) * gain + shift


def batch_norm(xp, x, gain, shift):
    mean, square = x.mean((0, 1, 2)), (x * x).mean((0, 1, 2))
    return xp.maximum((x - mean) * (gain / xp.sqrt(square - mean * mean)) + shift, 0), mean


def softmax(xp, x, gain, shift):
    scores = xp.where(MASK, x * gain, -xp.inf)
    weights = xp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True), xp.log(weights.sum(-1))


def crossed(xp, x, gain, shift):
    """The rows' sums are used along the rows, which only the shapes allow."""
    return xp.tanh(x * x.sum(-1)[..., None, :] / 9 + shift[:, None])


KERNELS = {layer_norm: 1, batch_norm: 2, softmax: 1, crossed: 2}


def kernels(fn, *args):
    return [d for d in jdnn.explain(fn, *args) if (d.operation, d.implementation) == ("rowwise", "llvm")]


def assert_close(got, expected, tolerance=2e-5):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(x, float), y, rtol=tolerance, atol=tolerance * np.abs(y).max())


@pytest.mark.parametrize("fn", KERNELS)
def test_each_takes_the_fewest_passes(fn):
    assert len(kernels(jdnn.accelerate(lambda *x: fn(jnp, *x)), X, GAIN, SHIFT)) == KERNELS[fn]


@pytest.mark.quick
@pytest.mark.parametrize("fn", KERNELS)
@pytest.mark.rotating
def test_values(fn, implementation):
    got = jax.jit(jdnn.accelerate(lambda *x: fn(jnp, *x)))(X, GAIN, SHIFT)
    assert_close(got, fn(np, *(x.astype(float) for x in (X, GAIN, SHIFT))))


def test_an_export_has_the_same_values_from_xla():
    def fn(xp, *x):
        return [each(xp, *x) for each in KERNELS]

    exported = jax.export.export(jax.jit(jdnn.accelerate(lambda *x: fn(jnp, *x))))(X, GAIN, SHIFT)
    assert_close(exported.call(X, GAIN, SHIFT), fn(np, *(x.astype(float) for x in (X, GAIN, SHIFT))))


def loss(fn):
    return lambda *x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*x)))


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("fn", [layer_norm, batch_norm, softmax])
def test_gradients_run_on_the_kernel(fn, inside):
    def plain(*x):
        return fn(jnp, *x)

    gradient = jax.grad(loss(plain), (0, 1, 2))
    fast = jax.grad(loss(jdnn.accelerate(plain)), (0, 1, 2)) if inside else jdnn.accelerate(gradient)
    assert len(kernels(fast, X, GAIN, SHIFT)) > KERNELS[fn]
    with jax.enable_x64():
        expected = jax.jit(gradient)(*(x.astype(float) for x in (X, GAIN, SHIFT)))
    assert_close(jax.jit(fast)(X, GAIN, SHIFT), jax.tree.map(np.asarray, expected), 1e-4)


def ruled(x, gain):
    """`relu` has its own derivative at 0, and the rounding is passed straight through."""
    y = jax.nn.relu(jnp.round(x) + x - jax.lax.stop_gradient(x)) * gain
    return y * y / (1 + jnp.square(y).mean(-1, keepdims=True))


def in_a_scan(fn):
    return lambda x, gain: jax.lax.scan(lambda x, _: (jax.checkpoint(fn)(x, gain) + x, None), x, length=2)[0]


TRANSFORMATIONS = {
    "vmap": lambda fn: lambda x, gain: jax.vmap(fn)(jnp.stack([x, -x]), jnp.stack([gain, -gain])),
    "jvp": lambda fn: lambda *x: jax.jvp(fn, x, x),
    "grad of vmap": lambda fn: lambda x, gain: jax.grad(loss(jax.vmap(fn, (0, None))), 1)(jnp.stack([x, -x]), gain),
    "grad twice": lambda fn: jax.grad(loss(jax.grad(lambda *x: in_a_scan(fn)(*x).mean(), 1))),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_keep_the_derivative_rules(name):
    fast, plain = (jax.jit(TRANSFORMATIONS[name](fn)) for fn in (jdnn.accelerate(ruled), ruled))
    assert kernels(fast, X, GAIN)
    assert_close(fast(X, GAIN), jax.tree.map(np.asarray, plain(X, GAIN)), 1e-4)


def test_a_linear_region_is_transposed():
    (got,) = jax.linear_transpose(jdnn.accelerate(lambda x: (x - x.mean(-1, keepdims=True)) * GAIN), X)(X)
    scaled = X.astype(float) * GAIN
    assert_close(got, scaled - scaled.mean(-1, keepdims=True))


def test_a_nan_stays_in_its_row_and_bfloat16_stays_bfloat16():
    x = X.copy()
    x[2, 0, 5, 52] = np.nan
    x = x.astype(jnp.bfloat16)
    got = jax.jit(jdnn.accelerate(jax.nn.log_softmax))(x)
    exact = x.astype(float)
    assert got.dtype == jnp.bfloat16
    expected = exact - np.log(np.exp(exact).sum(-1, keepdims=True))
    np.testing.assert_allclose(np.asarray(got, float), expected, rtol=2**-6, atol=2**-6)


def test_what_xla_fuses_with_its_neighbours_or_updates_in_place_is_left():
    def fn(x, gain):
        first, second = jnp.split(x[:, :, :52], 2, 2)
        return jnp.concatenate([first * gain, second], 2), x - 0.1 * x / jnp.sqrt(x * x + 1)

    assert not kernels(jdnn.accelerate(fn), X, GAIN)
