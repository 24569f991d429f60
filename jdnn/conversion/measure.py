"""The error of a function's results, as `max_error` and the report mean it.

That of an array is the root mean square of the change, over that of the values about their mean. The squares of these
are averaged over the arrays of each shape, and then over the shapes. A row of 16 values or more has a mean of its own,
and a change that is common to the row does not count: a softmax would not see it, and logits near -100 would hide all
else.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROW = 16
_MASKED = -9984.0
"""In a row that also has values above a tenth of this, one at or below it is a masked logit. It is -1e4 in bfloat16.
`masks` cannot find those that the weights choose, as in top-k sampling, and that differ between two runs."""
_CONSTANT = 1e-11
"""Values whose variance is below this share of their mean square are all the same, and are compared with zero."""


@jax.jit
def error(references: Sequence[Any], results: Sequence[Any]) -> jax.Array:
    """Infinite if a value is no longer a number, and NaN if the `references` hold nothing to compare with."""
    total = jnp.zeros((), np.float32)
    for reference, result, (counts, unit) in zip(references, results, _units(references), strict=True):
        reference, result = _real(reference), _real(result)
        counts &= ~_is_masked(result)
        total += jnp.square(_without_offsets(result - reference, counts) / unit).sum()
    has_values = sum(jnp.isfinite(unit) for _, unit in _units(references)) > 0
    return jnp.where(has_values, jnp.where(jnp.isnan(total), jnp.inf, jnp.sqrt(total)), jnp.nan)


def probe(results: Sequence[Any]) -> jax.Array:
    """A sum of the results with random signs. The square of its change is on average that of the `error`."""
    total = jnp.zeros((), np.float32)
    for number, (x, (counts, unit)) in enumerate(zip(results, _units(jax.lax.stop_gradient(results)), strict=True)):
        x = _real(x)
        signs = random_signs(x.shape, number + 1)
        total += (jnp.where(counts, x, 0.0) * _without_offsets(signs, counts) / unit).sum()
    return total


def random_signs(shape: Sequence[int], seed: Any) -> jax.Array:
    return jnp.where(random_bits(shape, seed) >= np.uint32(2**31), np.float32(1), np.float32(-1))


def random_bits(shape: Sequence[int], seed: Any = 0) -> jax.Array:
    """MurmurHash3's finalizer of each position, which compiles and runs far sooner than `jax.random`."""
    bits = jnp.arange(np.prod(shape, dtype=int), dtype=np.uint32).reshape(shape)
    bits += jnp.asarray(seed + 1, np.uint32) * np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(factor)
    return bits ^ (bits >> np.uint32(16))


def _real(x: Any) -> jax.Array:
    x = jnp.atleast_1d(x)
    if (sharding := jax.typeof(x).sharding).mesh.explicit_axes:
        x = jax.reshard(x, sharding.update(spec=jax.P()))
    return (jnp.concatenate([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x).astype(np.float32)


def _is_masked(x: jax.Array) -> jax.Array:
    return (x == -jnp.inf) | ((x <= _MASKED) & (x > _MASKED / 10).any(-1, keepdims=True))


def _centred(x: jax.Array, counts: jax.Array, axis: int | None) -> jax.Array:
    x = jnp.where(counts, x, 0.0)
    count = jnp.maximum(counts.sum(axis, np.float32, keepdims=True), 1.0)
    return jnp.where(counts, x - x.sum(axis, keepdims=True) / count, 0.0)


def _without_offsets(change: jax.Array, counts: jax.Array) -> jax.Array:
    return _centred(change, counts, -1) if change.shape[-1] >= _ROW else jnp.where(counts, change, 0.0)


def _units(references: Sequence[Any]) -> list[tuple[jax.Array, jax.Array]]:
    """For each array: which values count, and the norm of a change that makes an error of 1, or infinity."""
    arrays = list(map(_real, references))
    counted = [jnp.isfinite(x) & ~_is_masked(x) for x in arrays]
    norms = list(map(_norm, arrays, counted))
    sizes: dict[Any, Any] = defaultdict(float)
    for x, norm in zip(arrays, norms, strict=True):
        sizes[x.shape] += (norm > 0).astype(np.float32)
    shapes = sum((size > 0).astype(np.float32) for size in sizes.values())
    return [
        (counts, jnp.where(norm > 0, norm * jnp.sqrt(sizes[x.shape] * shapes), jnp.inf))
        for x, counts, norm in zip(arrays, counted, norms, strict=True)
    ]


def _norm(x: jax.Array, counts: jax.Array) -> jax.Array:
    """That with which a change of `x` is compared. Squares are taken of a fraction, so that none overflows."""
    largest = jnp.where(counts, abs(x), 0.0).max(initial=2.0**-100)
    x = x / largest
    plain = jnp.square(jnp.where(counts, x, 0.0)).sum()
    spread = jnp.square(_centred(x, counts, -1 if x.shape[-1] >= _ROW else None)).sum()
    return largest * jnp.sqrt(jnp.where(spread > _CONSTANT * plain, spread, plain) if x.size >= _ROW else plain)
