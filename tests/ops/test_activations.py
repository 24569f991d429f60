"""Weights that narrow src: the choice, the rounding at its edges, and the transformations."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jdnn
from jdnn import post
from jdnn.stacks import layer_of
from tests.support import reference
from tests.support.programs import assert_close, normal, on_cpu

pytestmark = pytest.mark.usefixtures("strict")

M, K, N = 4, 64, 24
X, W, DY = normal((M, K), (K, N), (M, N))
RECIPES = {
    "rows": {"dtype": "int8", "activations": "int8"},
    "groups": {"dtype": "int4", "group_size": 16, "activations": "int8"},
    "bfloat16": {"activations": "bfloat16"},
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def mainly(name):
    """Every recipe, the others among the slow tests."""
    marked = [other if other == name else pytest.param(other, marks=pytest.mark.slow) for other in RECIPES]
    return pytest.mark.parametrize("recipe", marked)


@functools.cache
def packed(recipe):
    return jdnn.prepack(W, **RECIPES[recipe])


def values(t):
    return np.asarray(jdnn.dequantize(t), np.float64)


def narrowed(recipe, x=X):
    groups = (*[1] * (x.ndim - 1), RECIPES[recipe].get("group_size", -1))
    return reference.narrowed(x, RECIPES[recipe]["activations"], groups)


def identity(k, group_size):
    scale = np.ones((-(-k // group_size), k), np.float32)
    codes = jdnn.as_quantized(np.eye(k, dtype=np.int8), scale, group_shape=(group_size, 1))
    return jdnn.prepack(codes, activations="int8")


def test_the_choice_is_kept_by_views_and_copies():
    stack = jdnn.prepack(np.stack([W, -W]), "int8", activations=jnp.int8)
    t = stack[1]
    kept = [stack, t, t.T, jax.jit(lambda s, i: s[i])(stack, 0), jdnn.pack(t, "ba"), jdnn.reorder(t, "ab")]
    kept += [jdnn.prepack(t, platform="cuda"), jdnn.prepack(t, "uint8"), pickle.loads(pickle.dumps(stack))]
    assert [x.activations for x in kept] == ["int8"] * len(kept)
    assert packed("bfloat16").astype("float16").activations == "bfloat16"
    assert jdnn.prepack(t, "float32").activations is None and t.with_activations(None).activations is None
    assert layer_of(t.with_activations("bfloat16")) is not None
    assert "activations='int8'" in repr(t) and "float32[4, 64] as int8 x" in repr(jdnn.explain(jdnn.matmul, X, t))


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_the_layout_is_that_of_the_integer_product(dtype):
    narrowing, plain = jax.eval_shape(lambda: [jdnn.prepack(W, dtype, activations=a) for a in ("int8", None)])
    assert narrowing.layout == plain.layout


@pytest.mark.rotating
def test_halves_round_to_even_with_the_scale_of_their_group(implementation):
    x = np.zeros((2, 80), np.float32)
    x[0, :5], x[0, 64:68], x[1, 32:35] = (127, 0.5, 1.5, 2.5, -3.5), (-254, 1, 3, 5), (127 / 8, 1 / 16, 3 / 16)
    want = np.zeros_like(x)
    want[0, :5], want[0, 64:68], want[1, 32:35] = (127, 0, 2, 2, -4), (-254, 0, 4, 4), (127 / 8, 0, 1 / 4)
    np.testing.assert_array_equal(x @ identity(80, 32), want)


def test_codes_come_of_true_divisions(implementation):
    """Each value is as near a tie as float32 allows, so a product with a reciprocal would move many codes."""
    rng = np.random.default_rng(0)
    largest = rng.uniform(1, 2, (40, 1)).astype(np.float32)
    x = np.hstack([largest, (rng.integers(-127, 127, (40, 31)) + 0.5).astype(np.float32) * (largest / np.float32(127))])
    np.testing.assert_array_equal(x @ identity(32, 32), reference.narrowed(x, "int8", (1, -1)).astype(np.float32))


@pytest.mark.rotating
@pytest.mark.parametrize("recipe", ["rows", "groups"])
def test_an_odd_value_stays_in_its_row(recipe, implementation):
    t, clean = packed(recipe), np.tile(X, (2, 1))
    x = clean.copy()
    x[1, 3], x[2, 63], x[3, 20], x[4, 0], x[5], x[6] = 1e6, np.nan, np.inf, -np.inf, 0, 1e-37
    y, without = np.asarray(x @ t), np.asarray(clean @ t)
    np.testing.assert_array_equal(y[[0, 7]], without[[0, 7]])
    assert_close(y[1], narrowed(recipe, x)[1] @ values(t))
    assert np.isnan(y[2:5]).all() and not y[5].any() and abs(y[6]).max() < 1e-35


@mainly("bfloat16")
def test_every_spelling_narrows(recipe):
    t = packed(recipe)
    want = narrowed(recipe) @ values(t)
    spellings = [X @ t, (t.T @ X.T).T, jdnn.inner_product(X, t.T), jdnn.einsum("kn,mk->mn", t, X)]
    assert_close(spellings, [want] * len(spellings))
    with pytest.raises(AssertionError):
        assert_close(X @ t.with_activations(None), want)


def test_what_is_not_narrowed():
    t, plain = packed("rows"), packed("rows").with_activations(None)
    for src in (jdnn.as_quantized(X, 0.5), np.ones((M, K), np.int8)):
        np.testing.assert_array_equal(src @ t, src @ plain)
    np.testing.assert_array_equal(DY @ t.T, DY @ plain.T)  # its scale changes at every term of the sum
    backward = jdnn.inner_product_backward_data
    np.testing.assert_array_equal(backward(X, t), backward(X, plain))


@every_recipe
def test_the_result_keeps_its_type(recipe):
    t = packed(recipe)
    for dtype in ("float32", "bfloat16", "float16"):
        x = jax.ShapeDtypeStruct(X.shape, dtype)
        assert jax.eval_shape(jdnn.matmul, x, t) == jax.eval_shape(jdnn.matmul, x, t.with_activations(None))


@every_recipe
def test_gradients_are_straight_through(recipe):
    t = packed(recipe)
    w, y = values(t), np.tanh(narrowed(recipe) @ values(t))
    dz = DY * (1 - y * y)

    def loss(x, t):
        return (jdnn.matmul(x, t, post_ops=[post.tanh()]) * DY).sum()

    dx, dt = jax.jit(jax.grad(loss, (0, 1), allow_int=True))(X, t)
    assert_close(dx, dz @ w.T)
    if t.is_quantized:
        terms = (X.T @ dz) * np.asarray(t.codes()).astype(np.float64)
        assert_close(dt.scale, terms.reshape(len(t.scale), -1, N).sum(1))
    else:
        assert_close(dt, X.T @ dz)
    assert_close(jax.jvp(lambda x: x @ t, (X,), (X[::-1],)), (narrowed(recipe) @ w, X[::-1] @ w))
    twice = jax.jit(lambda x: jax.jvp(lambda x: jax.grad(loss)(x, t), (x,), (x,))[1])(X)
    assert_close(twice, (-2 * y * dz * (X @ w)) @ w.T)


@mainly("rows")
def test_vmap_and_scan(recipe):
    stack, xs = jdnn.prepack(np.stack([W, W[::-1]]), **RECIPES[recipe]), np.stack([X, 100 * X[::-1]])
    w, x = values(stack), narrowed(recipe, xs)
    assert_close(jax.vmap(jdnn.matmul, (1, None), 1)(xs, stack[0]), x @ w[0])
    assert_close(jax.vmap(jdnn.matmul, (None, 0))(X, stack), x[0] @ w)
    assert_close(jax.vmap(lambda x, i: x @ stack[i])(xs, np.int32([1, 0])), x @ w[::-1])
    assert_close(jax.lax.map(jax.checkpoint(lambda pair: jdnn.matmul(*pair)), (xs, stack)), x @ w)


@pytest.mark.quick
@mainly("groups")
def test_export(recipe):
    t, rows = packed(recipe), jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"m, {K}"), X.dtype)
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda x, t: (x @ t, t)))(rows, t).serialize())
    y, back = exported.call(X, t)
    assert_close(y, narrowed(recipe) @ values(t))
    assert back.format == t.format


@on_cpu
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@mainly("rows")
def test_a_split_contraction_has_the_scales_of_whole_rows(recipe, kind):
    mesh, t = jax.make_mesh((2, 2), ("m", "k"), axis_types=(kind,) * 2), packed(recipe)
    x = jax.device_put(X, NamedSharding(mesh, P("m", "k")))
    w = jax.device_put(t, jdnn.partition_specs(t, NamedSharding(mesh, P("k", None))))
    assert_close(jax.jit(jdnn.matmul)(x, w), narrowed(recipe) @ values(t))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jdnn.prepack(W, activations="int8"), ValueError, "needs weights of int8, .* got float32"),
        (lambda: jdnn.prepack(W, "float8_e4m3fn", activations="int8"), ValueError, "got float8_e4m3fn"),
        (lambda: jdnn.prepack(W * 1j, activations="bfloat16"), ValueError, "needs weights of a real type"),
        (lambda: jdnn.prepack(W, "int8", activations="int4"), ValueError, "None, 'int8' or 'bfloat16', got 'int4'"),
        (lambda: packed("rows").with_activations(True), ValueError, "activations must be .* got True"),
        (lambda: (X * 1j) @ packed("rows"), TypeError, "src must be real .* got complex64"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
