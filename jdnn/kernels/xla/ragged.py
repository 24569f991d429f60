"""The ragged product in plain JAX: a loop over the groups, and in each over slices of a fixed number of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.core import dtypes, storage
from jdnn.kernels.problem import Memory, Product
from jdnn.kernels.ragged import RaggedProduct, group_ends, group_starts
from jdnn.kernels.xla import math as post_math
from jdnn.kernels.xla.memory import read
from jdnn.kernels.xla.product import product, saturating_sum
from jdnn.layouts import Layout

_SLICE_ROWS = (8, 256)
"""A slice is as long as the average group, within these limits."""


def ragged_product(problem: RaggedProduct, arrays: Sequence[jax.Array], platform: str) -> jax.Array:
    rows, dst = problem.sizes[problem.row_dim], problem.dst
    if rows == 0 or 0 in dst.shape:
        return _without_terms(problem, arrays)
    assert problem.layer is not None
    ends = group_ends(arrays[problem.layer], rows)
    return (_sum_groups if problem.sums_rows else _multiply_groups)(problem, arrays, group_starts(ends), ends, platform)


def _multiply_groups(
    problem: RaggedProduct, arrays: Sequence[jax.Array], starts: jax.Array, ends: jax.Array, platform: str
) -> jax.Array:
    dense = _of_one_slice(problem)

    def group(layer: jax.Array, result: jax.Array) -> jax.Array:
        def write(result: jax.Array, sliced: list[jax.Array], top: jax.Array, is_own: jax.Array) -> jax.Array:
            assert dense.layer is not None
            sliced[dense.layer] = layer
            old = lax.dynamic_slice_in_dim(result, top, is_own.shape[0])
            return lax.dynamic_update_slice_in_dim(
                result, _where(is_own, product(dense, sliced, platform), old), top, 0
            )

        return _over_slices(problem, arrays, starts[layer], ends[layer], write, result)

    return lax.fori_loop(jnp.int32(0), jnp.int32(problem.group_count), group, _without_terms(problem, arrays))


def _sum_groups(
    problem: RaggedProduct, arrays: Sequence[jax.Array], starts: jax.Array, ends: jax.Array, platform: str
) -> jax.Array:
    dst, wide = problem.dst, dtypes.accumulator(*(memory.dtype for memory in problem.memories))
    shape = dst.shape[1:]
    layer = Memory(dst.slot, wide, shape, Layout.plain(len(shape)), dst.dims[1:], dst.groups[1:])
    dense = replace(_of_one_slice(problem), dst=layer, layer=None)

    def add(total: jax.Array, sliced: list[jax.Array], top: jax.Array, is_own: jax.Array) -> jax.Array:
        for factor in dense.inputs:  # both, as a NaN in another group's rows would outlast a zero
            sliced[factor.slot] = _where(is_own, sliced[factor.slot], jnp.zeros_like(sliced[factor.slot]))
        return total + product(dense, sliced, platform)

    def group(bounds: tuple[jax.Array, jax.Array]) -> jax.Array:
        total = _over_slices(problem, arrays, *bounds, add, jnp.zeros_like(ends, wide, shape=shape))
        return storage.store(dtypes.cast(total, dst.dtype)[None], dst.layout, dst.dtype)[0]

    return lax.map(group, (starts, ends))


def _slice_rows(problem: RaggedProduct) -> int:
    rows, groups, (least, most) = problem.sizes[problem.row_dim], problem.group_count, _SLICE_ROWS
    if jax.export.is_symbolic_dim(rows) or jax.export.is_symbolic_dim(groups):
        return jax.core.min_dim(rows, most)
    return min(max(problem.average_rows, least), most, rows)


def _of_one_slice(problem: RaggedProduct) -> Product:
    rows = _slice_rows(problem)

    def cut(memory: Any) -> Any:
        has_rows = memory is not None and problem.row_dim in memory.dims
        return replace(memory, shape=(rows, *memory.shape[1:])) if has_rows else memory

    src, weights = (operand.map(cut) for operand in (problem.src, problem.weights))
    sizes = tuple(rows if dim == problem.row_dim else size for dim, size in enumerate(problem.sizes))
    extras = tuple(map(cut, problem.extras))
    return replace(problem.as_dense(), sizes=sizes, src=src, weights=weights, dst=cut(problem.dst), extras=extras)


def _over_slices(
    problem: RaggedProduct,
    arrays: Sequence[jax.Array],
    start: jax.Array,
    end: jax.Array,
    step: Callable[..., jax.Array],
    carry: jax.Array,
) -> jax.Array:
    """``carry = step(carry, sliced arrays, top row, which rows are new and the group's)``, for each slice."""
    rows, length = problem.sizes[problem.row_dim], _slice_rows(problem)
    slots = {memory.slot for memory in problem.inputs if problem.row_dim in memory.dims}

    def one(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, carry = state
        top = jnp.minimum(first, jnp.asarray(rows - length, jnp.int32))
        sliced = [lax.dynamic_slice_in_dim(x, top, length) if slot in slots else x for slot, x in enumerate(arrays)]
        index = top + lax.iota(jnp.int32, length)
        return index[-1] + 1, step(carry, sliced, top, (index >= first) & (index < end))

    return lax.while_loop(lambda state: state[0] < end, one, (start, carry))[1]


def _where(is_own: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(is_own, range(1, x.ndim)), x, y)


def _without_terms(problem: RaggedProduct, arrays: Sequence[jax.Array]) -> jax.Array:
    """The result if no group has a row. Inside `shard_map` it varies as the arrays do."""
    dst, extras = problem.dst, [read(extra, arrays) for extra in problem.extras]
    wide = dtypes.S32 if problem.stays_integer else dtypes.accumulator(*(memory.dtype for memory in problem.memories))
    zeros = jnp.zeros_like(arrays[0], wide, shape=dst.shape)
    if problem.stays_integer:
        return storage.store(saturating_sum([*extras, zeros]), dst.layout, dst.dtype)
    result = post_math.run(problem.epilogue, zeros, extras, exact=dtypes.is_integer(dst.dtype))
    return storage.store(dtypes.cast(jnp.broadcast_to(result, dst.shape), dst.dtype), dst.layout, dst.dtype)
