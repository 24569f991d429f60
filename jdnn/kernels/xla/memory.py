"""Reads a problem's arrays as logical values."""

from __future__ import annotations

from collections.abc import Sequence

import jax

from jdnn.core import storage
from jdnn.kernels.problem import Memory
from jdnn.layouts import Shape


def read(memory: Memory, arrays: Sequence[jax.Array]) -> jax.Array:
    return storage.load(arrays[memory.slot], memory.shape, memory.layout, memory.dtype)


def read_spread(memory: Memory | None, arrays: Sequence[jax.Array], shape: Shape) -> jax.Array | None:
    """Scales or zero points, if there are any, broadcastable to the `shape` that they cover."""
    return None if memory is None else storage.spread(read(memory, arrays), shape, memory.groups)
