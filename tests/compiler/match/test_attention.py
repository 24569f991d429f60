"""`accelerate` makes one call of attention, however it is written out, and leaves what only looks like it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support.attention import Case, assert_close

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="attention is left to XLA on a GPU")

(Q, K, V, BIAS), OPTIONS, _ = Case(12, 20, 16, batch=2, key_heads=4, bias="nts", mask="bts").arguments()
MASK = OPTIONS["mask"] & (np.arange(12) != 3)[:, None]  # one query sees nothing
LENGTHS = np.array([9, 12], np.int32)


def operations(fn, *args):
    return [decision.operation for decision in jdnn.explain(jdnn.accelerate(fn), *args)]


def by_hand(q, k, v, adjust=lambda scores: scores, softmax=jax.nn.softmax):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return (softmax(adjust(q @ k.mT / jnp.sqrt(q.shape[-1]))) @ v).swapaxes(1, 2)


def jax_nn(q, k, v):
    options = {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS, "local_window_size": 5}
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], BIAS, MASK, is_causal=True, **options)


def flax(q, k, v):
    return pytest.importorskip("flax.linen").dot_product_attention(q, k, v, BIAS, MASK)


def equinox(q, k, v):
    attention = pytest.importorskip("equinox").nn.MultiheadAttention(4, 64, vo_size=8, key=jax.random.key(0))
    return jax.vmap(lambda *x: attention(*x, MASK[0, 0]))(*(x.reshape(2, -1, 64) for x in (q, k, v)))


def transformers(q, k, v):
    """As its Flax models do: the mask becomes a bias, heads have a mask, and the second product is the model's own."""
    bias = jax.lax.select(jnp.asarray(MASK), jnp.zeros(MASK.shape), jnp.full(MASK.shape, jnp.finfo(jnp.float32).min))
    weights = pytest.importorskip("flax.linen").dot_product_attention_weights(q, k, bias=bias)
    weights = jnp.einsum("...hqk,h->...hqk", weights, jnp.ones((3, 4), int)[1])
    return jnp.einsum("...hqk,...khd->...qhd", weights, v)


def ruled_softmax(q, k, v):
    with jax.softmax_custom_jvp(True):
        return by_hand(q, k, v)


WRITTEN_OUT = {
    **{fn.__name__: fn for fn in (jax_nn, flax, equinox, transformers, by_hand, ruled_softmax)},
    "one query": lambda q, k, v: jax.nn.dot_product_attention(q[:, :1], k[:, :, :1], v[:, :, :1]),
    "minus infinity": lambda *x: jnp.nan_to_num(by_hand(*x, lambda s: jnp.where(MASK, s, -jnp.inf))),
    "inverted mask": lambda *x: by_hand(*x, lambda s: jnp.where(~MASK, -1e9, s + BIAS + BIAS[:, :1])),
    "gated": lambda *x: by_hand(
        *x, softmax=lambda s: jnp.einsum("bhqk,h->bhqk", jax.nn.softmax(s), np.arange(4)) * BIAS[..., :1]
    ),
    "mask of floats": lambda *x: by_hand(*x, lambda s: jnp.where(MASK * np.float32(2), s, -1e9)),
    "traced scale": lambda q, k, v: by_hand(q, k, v, lambda s: s * q[0, 0, 0, 0]),
}
LOOK_ALIKES = {
    "capped": lambda *x: by_hand(*x, jnp.tanh),
    "a mild filling": lambda *x: by_hand(*x, lambda s: jnp.where(MASK, s, -3.0)),
    "scaled after the bias": lambda *x: by_hand(*x, lambda s: (s + BIAS) * 2),
    "along the queries": lambda *x: by_hand(*x, softmax=lambda s: jax.nn.softmax(s, -2)),
    "dropout": lambda *x: by_hand(*x, softmax=lambda s: jnp.where(MASK, jax.nn.softmax(s), 0)),
    "gated by key": lambda *x: by_hand(*x, softmax=lambda s: jax.nn.softmax(s) * BIAS[..., :1, :]),
    "no gradient": lambda *x: by_hand(*x, jax.lax.stop_gradient),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.quick] * (n == "jax_nn")) for n in WRITTEN_OUT])
def test_attention_becomes_one_call(name):
    fn = WRITTEN_OUT[name]
    assert operations(fn, Q, K, V).count("attention") == 1
    assert_close(jax.jit(jdnn.accelerate(fn))(Q, K, V), np.asarray(jax.jit(fn)(Q, K, V)))


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_only_looks_like_attention_is_left(name):
    assert "attention" not in operations(LOOK_ALIKES[name], Q, K, V)


def test_weights_that_are_returned_too_are_not_computed_twice():
    def fn(q, k, v):
        weights = jax.nn.softmax(q @ k.T)
        return weights @ v, weights

    assert "attention" not in operations(fn, Q[0, :, 0], K[0, :, 0], V[0, :, 0])


def test_other_platforms_keep_the_function_as_it_is():
    fast = jdnn.accelerate(jax.jit(by_hand))
    for platform in ("cpu", "cuda"):
        found = [decision.operation for decision in jdnn.explain(fast, Q, K, V, platform=platform)]
        assert ("attention" in found) == (platform == "cpu")


def test_the_gradient_is_the_fused_one():
    def gradient(fn):
        return jax.grad(lambda *x: jnp.sin(fn(*x)).sum(), (0, 1, 2))

    fast = gradient(jdnn.accelerate(jax_nn))
    assert [decision.operation for decision in jdnn.explain(fast, Q, K, V)] == ["attention", "attention_backward"]
    for got, expected in zip(jax.jit(fast)(Q, K, V), jax.jit(gradient(jax_nn))(Q, K, V), strict=True):
        assert_close(got, np.asarray(expected))


def test_bfloat16_stays_bfloat16():
    narrow = [x.astype(jnp.bfloat16) for x in (Q, K, V)]
    for fn in (jax_nn, flax):
        (decision,) = jdnn.explain(jdnn.accelerate(fn), *narrow)
        assert decision.operation == "attention" and decision.problem.startswith("bfloat16")


@pytest.mark.parametrize("cache", ["hsd", "bshd", "1hsd"])
def test_a_layer_of_a_cache_is_read_where_it_lies(cache):
    axes, rng = cache.replace("1", "b"), np.random.default_rng(0)
    sizes = {"1": 1, "b": 2, "h": 3, "s": 20, "d": 16}
    q = rng.standard_normal([5 if axis == "s" else sizes[axis] for axis in cache], np.float32)
    keys, values = rng.standard_normal((2, 7, *map(sizes.get, cache)), np.float32)

    def fn(q, keys, values, i):
        query, scores = axes.replace("s", "t"), axes.replace("s", "").replace("d", "ts")
        weights = jax.nn.softmax(jnp.einsum(f"{query},{axes}->{scores}", q, keys[i]))
        return jnp.einsum(f"{scores},{axes}->{query}", weights, values[i])

    compiled = jax.jit(jdnn.accelerate(fn)).lower(q, keys, values, 4).compile()
    makers = [line for line in compiled.as_text().splitlines() if "= f32[7," in line or "dynamic-slice(" in line]
    assert all(" parameter(" in line for line in makers)
    assert_close(compiled(q, keys, values, 4), np.asarray(fn(q, keys, values, 4)))
