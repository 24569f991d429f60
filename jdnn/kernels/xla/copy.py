"""The copy in plain JAX."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jdnn.core import dtypes, storage
from jdnn.kernels.problem import Copy
from jdnn.kernels.xla import math as post_math
from jdnn.kernels.xla.memory import read, read_spread


def copy(problem: Copy, arrays: Sequence[jax.Array], platform: str) -> jax.Array:
    src, dst, shape = problem.src, problem.dst, problem.sizes
    x = read(src.data, arrays)
    if problem.shuffle is not None:
        axis, group = problem.shuffle
        x = x.reshape(*shape[:axis], shape[axis] // group, group, *shape[axis + 1 :])
        x = x.swapaxes(axis, axis + 1).reshape(shape)
    if len(src.memories) > 1 or problem.steps:
        wide = dtypes.accumulator(*(memory.dtype for memory in problem.memories))
        x = storage.decode(x, read_spread(src.scale, arrays, shape), read_spread(src.zero_point, arrays, shape), wide)
    if problem.steps:
        exact = dst.data.dtype in (*dtypes.CODES, dtypes.S32)
        extras = [read(extra, arrays) for extra in problem.extras]
        x = post_math.run(problem.epilogue, dtypes.settled(x) if exact else x, extras, exact=exact)
        x = jnp.broadcast_to(x, shape)
    if not problem.moves_bits:
        scale, zero_point = read_spread(dst.scale, arrays, shape), read_spread(dst.zero_point, arrays, shape)
        x = storage.encode(x, scale, zero_point, dst.data.dtype)
    return storage.store(x, dst.data.layout, dst.data.dtype)
