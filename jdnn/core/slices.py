"""`Slice`: one index along an array's first axis, not yet read. The leaves of ``stack[i]`` are such."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdnn.core import dtypes
from jdnn.core.misuse import CURE


@dataclass(frozen=True, eq=False)
class Slice:
    """``array[position]``, of which a kernel may instead be given both parts."""

    array: Any
    position: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def read(self) -> jax.Array:
        is_shared = self.array.shape[0] == 1  # as a scale may be, by all layers
        return lax.dynamic_index_in_dim(self.array, 0 if is_shared else self.position, keepdims=False)


def of(leaves: Iterable[Any], position: Any) -> tuple[Slice | None, ...]:
    return tuple(None if leaf is None else Slice(leaf, position) for leaf in leaves)


def are_unread(leaves: tuple[Any, ...]) -> bool:
    return type(leaves[0]) is Slice


def read(leaves: tuple[Any, ...]) -> tuple[Any, ...]:
    """The leaves of a `Tensor` as arrays. Either all that it has are slices, or none is."""
    return tuple(leaf and leaf.read() for leaf in leaves) if are_unread(leaves) else leaves


def as_position(index: Any, length: int) -> Any:
    """The argument `index` as an int32 within `length`. A traced one is clamped."""
    scalar = isinstance(index, int | np.generic | np.ndarray | jax.Array) and not getattr(index, "ndim", 0)
    if not scalar or not dtypes.is_integer(np.dtype(getattr(index, "dtype", type(index)))):
        raise TypeError(f"index must be one integer, got {index!r}: {CURE}; or `jdnn.take` reads several rows")
    if isinstance(index, jax.core.Tracer) and length != 0:
        index = dtypes.cast(index, dtypes.S32)  # type: ignore[arg-type]
        return jnp.clip(jnp.where(index < 0, index + length, index), 0, length - 1)
    if length == 0 or not -length <= operator.index(index) < length:
        raise IndexError(f"index must lie within the {length} layers of the stack, got {index}")
    return np.int32(operator.index(index) % length)
