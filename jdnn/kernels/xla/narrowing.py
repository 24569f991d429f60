"""A product's src, narrowed in plain JAX as `Product.activations` lays down."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.core import dtypes, storage
from jdnn.core.dtypes import BF16, F32, S8
from jdnn.core.storage import WHOLE
from jdnn.kernels.problem import Product
from jdnn.kernels.xla.memory import read
from jdnn.layouts import round_up


def narrow(problem: Product, arrays: Sequence[jax.Array]) -> tuple[Product, list[jax.Array]]:
    """`problem.narrowed()` and its arrays."""
    values, narrowed, slot = read(problem.src.data, arrays), list(arrays), problem.src.data.slot
    if problem.activations == "int8":
        narrowed[slot], scale = to_int8(values, problem.src_groups)
        narrowed.append(scale)
    else:  # XLA may drop a cast that is followed by the cast back, but never `reduce_precision`
        narrowed[slot] = lax.reduce_precision(values.astype(dtypes.accumulator(values.dtype)), 8, 7).astype(BF16)
    return problem.narrowed(), narrowed


def to_int8(x: jax.Array, groups: tuple[int, ...], across: tuple[Hashable, ...] = ()) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales of `x`. Inside `shard_map`, its groups go on over the mesh axes `across`."""
    x = x.astype(F32)
    largest = _group_maxima(jnp.where(x == x, jnp.abs(x), jnp.inf), groups)  # a maximum on the CPU may drop NaN
    largest = lax.pmax(largest, across) if across else largest
    scale = jnp.where(largest < jnp.inf, dtypes.divide(largest, jnp.float32(127)), jnp.nan)
    divisor = storage.spread(jnp.where(scale > 0, scale, jnp.nan), x.shape, groups)  # NaN is cast to the code 0
    return dtypes.cast(dtypes.divide(x, divisor), S8), scale


def _group_maxima(x: jax.Array, groups: tuple[int, ...]) -> jax.Array:
    for axis, size in enumerate(groups):
        if size == WHOLE:
            x = x.max(axis, keepdims=True, initial=0.0)
        elif size > 1:
            padded = round_up(x.shape[axis], size)
            x = jnp.pad(x, [(0, padded - n if a == axis else 0) for a, n in enumerate(x.shape)])
            x = x.reshape(*x.shape[:axis], padded // size, size, *x.shape[axis + 1 :]).max(axis + 1)
    return x
