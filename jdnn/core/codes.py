"""Codes that are more than their stored type: with high bits kept apart, indices into a table, or out of order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdnn.core import dtypes, meshes
from jdnn.core.dtypes import DType

HIGH_WORD = 32
"""The bits of a word that holds the high bits of 32 codes of 3 or 5 bits, or of 16 codes of 6."""

HEADROOMS, HEADROOM_SUM = (2, 4, 8), 128
"""In a run of words of int8 codes, the first two codes of each word share a 16-bit lane, as do the last two. The
run has *headroom* if each lane's positive codes sum to at most this, and its negative ones too: 255 times that fits."""


def high_position(index: Any, per_word: int, dtype: DType) -> Any:
    """The bit of its word at which the high bits of the code at `index` start.

    They lie in the byte that has the code's low bits in a word of `dtype`. So one shift and one mask complete four
    codes at once. `index` is anything that has ``// % * +`` with integers.
    """
    count = dtypes.per_byte(dtype)
    byte, field = index % (4 * count) // count, index % per_word // (4 * count) * count + index % count
    return byte * 8 + field * (HIGH_WORD // per_word)


def in_bytes(codes: np.ndarray, count: int, bits: int) -> np.ndarray:
    """The lowest `bits` of each `count` uint8 `codes` along the last axis, as one byte with the first lowest."""
    together = np.ascontiguousarray(codes).view(f"<u{count}")
    fields = (together >> i * (8 - bits) & (1 << bits) - 1 << i * bits for i in range(count))
    return functools.reduce(operator.or_, fields).astype(np.uint8)


def high_words(codes: np.ndarray, per_word: int, dtype: DType) -> np.ndarray:
    """The bits of uint8 `codes` that `dtype` does not hold, gathered along the last axis."""
    count, bits = dtypes.per_byte(dtype), HIGH_WORD // per_word
    parts, step = in_bytes(codes >> dtypes.bits(dtype), count, bits).view("<i4"), per_word // (4 * count)
    return functools.reduce(operator.or_, (parts[..., i::step] << i * count * bits for i in range(step)))


def widened(low: jax.Array, dtype: DType, words: jax.Array, per_word: int, axis: int, start: Any = 0) -> jax.Array:
    """Whole codes from their `low` bits of `dtype` and their `words`, spread. Along `axis` they count from `start`."""
    shape = [n if a == axis % low.ndim else 1 for a, n in enumerate(low.shape)]
    index = lax.broadcasted_iota(dtypes.S32, shape, axis % low.ndim) + start
    high = words >> high_position(index, per_word, dtype) & (1 << HIGH_WORD // per_word) - 1
    return low | high.astype(dtypes.U8) << dtypes.bits(dtype)


def holds_bytes(table: Sequence[float]) -> bool:
    """Whether every value of a table is an int8, so that integer arithmetic can take it."""
    return all(float(x).is_integer() and -128 <= x <= 127 for x in table)


def looked_up(codes: jax.Array, table: Sequence[float]) -> jax.Array:
    """``table[codes]`` as int8 or float32, by a tree of selections: XLA fuses those, and shards them, as no gather."""
    values: list[Any] = list(np.array(table, dtypes.S8 if holds_bytes(table) else dtypes.F32))
    for bit in (1, 2, 4, 8):
        values = [jnp.where(codes & bit != 0, odd, even) for even, odd in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def gathered(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """``x[..., indices, ...]`` along `axis`, which no mesh axis splits afterwards. `indices` broadcasts against `x`."""

    def gather(x: jax.Array, indices: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, indices, axis, mode="clip")

    mesh = meshes.mesh_of((x, indices))
    if not mesh.explicit_axes:
        return gather(x, indices)
    split = tuple(() if a == axis % x.ndim else names for a, names in enumerate(meshes.split_of(x)))
    return meshes.with_result_split(gather, split, mesh, x, indices)
