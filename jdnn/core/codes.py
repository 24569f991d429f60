"""Codes that are more than their stored type: with high bits kept apart, indices into a table, or out of order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdnn.core import dtypes, meshes

HIGH_WORD = 32
"""The bits of a word that holds the high bits of 32 codes of 5 bits, or of 16 codes of 6."""


def high_position(index: Any, per_word: int) -> Any:
    """The bit of its word at which the high bits of the code at `index` start.

    They lie in the byte that has the code's nibble in a word of eight nibbles. So one shift and one mask complete four
    codes at once. `index` is anything that has ``// % * +`` with integers.
    """
    return index % 8 // 2 * 8 + (index % per_word // 8 * 2 + index % 2) * (HIGH_WORD // per_word)


def high_words(codes: np.ndarray, per_word: int) -> np.ndarray:
    """The bits above the lowest four of uint8 `codes`, gathered along the last axis."""
    fields = (codes >> 4).reshape(*codes.shape[:-1], -1, per_word // 8, 4, 2)
    word = np.zeros((*fields.shape[:-3], 4), np.uint8)
    for index in (8 * i + odd for i in range(per_word // 8) for odd in (0, 1)):
        word |= fields[..., index // 8, :, index % 2] << high_position(index, per_word)
    return word.view("<i4")[..., 0]


def widened(low: jax.Array, words: jax.Array, per_word: int, axis: int, start: Any = 0) -> jax.Array:
    """Whole codes from their `low` nibbles and their `words`, spread. Along `axis` they count from `start`."""
    shape = [n if a == axis % low.ndim else 1 for a, n in enumerate(low.shape)]
    index = lax.broadcasted_iota(dtypes.S32, shape, axis % low.ndim) + start
    high = words >> high_position(index, per_word) & (1 << HIGH_WORD // per_word) - 1
    return low | high.astype(dtypes.U8) << 4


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
