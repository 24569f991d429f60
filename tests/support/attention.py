"""Attention and its gradients in float64 NumPy, and random calls of it."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import jdnn

HIDDEN = -0.7 * float(np.finfo(np.float32).max)


def reference(query, key, value, bias=None, mask=None, *, d_out=None, scale=None, is_causal=False, **options):
    """The result and the residual or, given `d_out`, the gradients of the query, key, value and bias."""
    q, k, v = (np.asarray(x, np.float64) for x in (query, key, value))
    (batch, queries, _, features), keys, group = q.shape, k.shape[1], q.shape[2] // k.shape[2]
    scale = features**-0.5 if scale is None else scale
    q, k, v = q.swapaxes(1, 2), *(x.repeat(group, 2).swapaxes(1, 2) for x in (k, v))
    t, s = np.arange(queries)[:, None], np.arange(keys)
    left, right = np.broadcast_to(keys + queries if (size := options.get("local_window_size")) is None else size, 2)
    query_lengths, key_lengths = (
        np.full(batch, keys + queries) if options.get(name) is None else np.asarray(options[name])
        for name in ("query_seq_lengths", "key_value_seq_lengths")
    )
    real = t < query_lengths[:, None, None, None]
    seen = real & (s < key_lengths[:, None, None, None]) & (s >= t - left) & (s <= t + right)
    seen = seen & (s <= t if is_causal else True) & (True if mask is None else np.asarray(mask))
    scores = np.where(seen, q @ k.mT * scale + (0 if bias is None else np.asarray(bias, np.float64)), HIDDEN)
    largest = scores.max(-1, keepdims=True)
    total = np.exp(scores - largest).sum(-1, keepdims=True)
    p = np.exp(scores - largest) / total * real
    if d_out is None:
        return (p @ v).swapaxes(1, 2), (largest + np.log(total))[..., 0].swapaxes(1, 2)

    d_out = np.asarray(d_out, np.float64).swapaxes(1, 2)
    dp = d_out @ v.mT
    ds = np.where(seen, p * (dp - (p * dp).sum(-1, keepdims=True)), 0)
    dk, dv = (x.swapaxes(1, 2).reshape(batch, keys, -1, group, x.shape[-1]).sum(3) for x in (ds.mT @ q, p.mT @ d_out))
    gradients = [(ds @ k).swapaxes(1, 2) * scale, dk * scale, dv]
    if bias is not None:
        shape = (1, 1, 1, 1, *np.shape(bias))[-4:]
        gradients.append(ds.sum(tuple(a for a, n in enumerate(shape) if n == 1)).reshape(np.shape(bias)))
    return gradients


def assert_close(actual, expected, dtype="float32"):
    """Within the bounds of docs/attention.md for inputs of unit size."""
    unit = {"float32": 2.0**-24 * 32, "bfloat16": 2.0**-9 * 8, "float16": 2.0**-12 * 8}[str(np.dtype(dtype))]
    actual, size = np.asarray(actual, np.float64), max(1.0, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=unit * size, equal_nan=False)


@dataclass(frozen=True)
class Case:
    """A call. `bias` and `mask` name the axes of "bnts" that they have."""

    queries: int
    keys: int
    features: int
    batch: int = 1
    key_heads: int = 1
    group: int = 1
    value_features: int | None = None
    dtype: str = "float32"
    bias: str | None = None
    mask: str | None = None
    is_causal: bool = False
    window: tuple[int, int] | None = None
    query_lengths: tuple[int, ...] | None = None
    key_lengths: tuple[int, ...] | None = None
    backward: bool = False

    def build(self, seed=0):
        """As the fuzzer runs it. Masks and lengths are traced."""
        arrays, options, d_out = self.arguments(seed)
        traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}

        def fn(arrays, traced, d_out):
            attention = functools.partial(jdnn.dot_product_attention, **options | traced)
            if not self.backward:
                return [attention(*arrays)]
            out, pullback = jax.vjp(attention, *arrays)
            return [out, *pullback(d_out)]

        def check(results):
            expected = [reference(*arrays, **options)[0]]
            expected += reference(*arrays, **options, d_out=d_out) if self.backward else []
            for got, wanted in zip(results, expected, strict=True):
                assert got.dtype == jnp.dtype(self.dtype)
                assert_close(got, wanted, self.dtype)

        return SimpleNamespace(description=self, fn=fn, args=(arrays, traced, d_out), check=check, exact=False)

    def arguments(self, seed=0):
        """The arrays that have gradients, the other arguments by name, and a cotangent."""
        rng, heads = np.random.default_rng(seed), self.key_heads * self.group
        width, sizes = self.value_features or self.features, (self.batch, heads, self.queries, self.keys)

        def normal(*shape):
            return rng.normal(size=shape).astype(jnp.dtype(self.dtype))

        def shape(axes):
            return [n if axis in axes else 1 for axis, n in zip("bnts", sizes, strict=True)]

        arrays = [normal(self.batch, self.queries, heads, self.features)]
        arrays += [normal(self.batch, self.keys, self.key_heads, n) for n in (self.features, width)]
        arrays += [] if self.bias is None else [normal(*shape(self.bias))]
        options = {"is_causal": self.is_causal, "local_window_size": self.window}
        if self.mask is not None:  # a band, so that whole tiles and some whole rows are hidden, with holes
            t, s = (np.arange(n) for n in shape(self.mask)[2:])
            band = (s <= t[:, None] * 2 + rng.integers(-2, self.keys)) & (s >= rng.integers(self.keys) // 2)
            options["mask"] = band & (rng.random(shape(self.mask)) < 0.8)
        for name, lengths in (("query", self.query_lengths), ("key_value", self.key_lengths)):
            options[f"{name}_seq_lengths"] = None if lengths is None else np.array(lengths, np.int32)
        return arrays, options, normal(self.batch, self.queries, heads, width)


def random_case(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    def axes():
        return pick(None, None, "s", "ts", "bs", "bnts", "nts", "bts", "t", "")

    def lengths(most):
        wild = (-5, 0, 1, most - 1, most, most + 7, 2**31 - 1, -(2**31))
        return pick(None, None, tuple(pick(*wild, *rng.integers(0, most + 1, 8).tolist()) for _ in range(batch)))

    batch, queries = pick(1, 1, 2, 3), pick(1, 1, 2, 5, 7, 13, 33, 64, 130, 600)
    keys = pick(1, 3, 8, 16, 31, 64, 100, 257, 700, queries)
    return Case(
        *(queries, keys, pick(1, 3, 8, 12, 16, 24, 32, 40, 64, 65, 136), batch, pick(1, 1, 2, 3), pick(1, 1, 2, 3, 4)),
        value_features=pick(None, None, None, 1, 7, 48, 80),
        dtype=pick("float32", "float32", "bfloat16", "bfloat16", "float16"),
        bias=axes(),
        mask=axes(),
        is_causal=pick(False, False, True),
        window=pick(None, None, None, (0, 0), (5, 3), (40, 0), (150, 200), (-3, 20), (9, -2)),
        query_lengths=lengths(queries),
        key_lengths=lengths(keys),
        backward=pick(False, True),
    )
