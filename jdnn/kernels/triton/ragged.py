"""The GEMM kernel for a ragged product. It finds its rows in a `table`, which XLA makes from the group sizes.

If the weights are the stack, each group starts a new tile of rows, and the rows past the last group count as one more
group. The grid has as many tiles as any sizes can need, and those left over return at once.

If dst is the stack, a program takes one tile of one layer, and its K loop runs over the rows of that group.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jdnn.kernels.addressing import digits_of, product_axes
from jdnn.kernels.problem import Declined, Plan
from jdnn.kernels.ragged import RaggedProduct, group_ends, group_of, group_starts
from jdnn.kernels.triton import tiles
from jdnn.kernels.triton.access import INT32_LIMIT, Span
from jdnn.kernels.triton.elements import FLOAT32, INT32
from jdnn.kernels.triton.hardware import Target
from jdnn.kernels.triton.product import Place, Writer
from jdnn.kernels.triton.source import Expression, Kernel
from jdnn.kernels.triton.tiles import TritonTiles

_FEW_ROWS = 64


def plan(problem: RaggedProduct, target: Target) -> Plan | Declined:
    if _length(problem) >= INT32_LIMIT:
        return Declined("its rows cannot be counted in 32 bits")
    return Plan(problem, choose(problem, target))


def choose(problem: RaggedProduct, target: Target) -> TritonTiles:
    """The tiles of a dense product: of an average group's rows if those are few, as a tile holds only one group's."""
    average = problem.average_rows
    if not problem.sums_rows and average * _length(problem) // problem.sizes[problem.row_dim] <= _FEW_ROWS:
        sizes = tuple(average if dim == problem.row_dim else size for dim, size in enumerate(problem.sizes))
        problem = replace(problem, sizes=sizes)
    return replace(tiles.choose(problem, target), splits=1)


def _length(problem: RaggedProduct) -> int:
    """That of the loop axis which the groups cut up. Other dims may lie within each of the rows."""
    axes = product_axes(problem)
    return (axes.k if problem.sums_rows else axes.m).size


def _entries(problem: RaggedProduct, tile: TritonTiles) -> int:
    if problem.sums_rows:
        return problem.group_count
    return min(_length(problem) // tile.m + problem.group_count + 1, _length(problem))


def table(problem: RaggedProduct, tile: TritonTiles, sizes: jax.Array) -> jax.Array:
    """For each tile of rows, or each layer of dst: its group, its first row, and the rows that the group has left."""
    rows, length = problem.sizes[problem.row_dim], _length(problem)
    ends = group_ends(sizes, rows) * (length // rows)
    index = jnp.arange(_entries(problem, tile), dtype=jnp.int32)
    if problem.sums_rows:
        return jnp.stack([index, group_starts(ends), ends - group_starts(ends)], axis=1)
    ends = jnp.pad(ends, (0, 1), constant_values=length)
    tile_ends = jnp.cumsum(-((group_starts(ends) - ends) // tile.m))
    group = jnp.minimum(group_of(index, tile_ends), problem.group_count)
    first = group_starts(ends)[group] + (jnp.minimum(index, tile_ends[-1]) - group_starts(tile_ends)[group]) * tile.m
    return jnp.stack([group, first, ends[group] - first], axis=1)


def kernels(problem: RaggedProduct, tile: TritonTiles) -> tuple[Kernel, ...]:
    return (_RaggedWriter(problem, tile).gemm(),)


class _RaggedWriter(Writer):
    problem: RaggedProduct

    def gemm(self) -> Kernel:
        code, problem, dst = self.code, self.problem, self.problem.dst
        _, rows, columns = self.counts
        counts = (_entries(problem, self.tiles), rows * columns if problem.sums_rows else columns)
        entry, tile = digits_of(code.call("tl.program_id", 0), counts)
        pointer = code.pointer(problem.layer, INT32) + entry * 3
        self._group, first, count = (code.call("tl.load", pointer + i) for i in range(3))
        if problem.sums_rows:
            place = self._place(tile)
            self._epilogue(place, self._group_sum(place, first, count))
        else:
            self.counts = (1, 1, columns)
            self._rows(self._place(tile), first, count)
        options: dict[str, Any] = {"warps": self.tiles.warps, "stages": self.tiles.stages, "zeroed": dst.is_padded}
        return code.kernel("jdnn_ragged_product", dst.stored_shape, dst.dtype, counts[0] * counts[1], **options)

    def _layer(self) -> Expression:
        return self._group

    def _rows(self, place: Place, first: Expression, count: Expression) -> None:
        code, groups = self.code, self.problem.group_count
        place = place._replace(m=replace(place.m, block=first, unit=1, size=None, room=count))
        with code.when(count > 0):
            with code.when(self._group < groups):
                self._epilogue(place, self._k_loop(place, 0))
            with code.when(self._group >= groups):
                self._epilogue(place, code.full(self.shape, 0, self.accumulator_type), scaled=False)

    def _group_sum(self, place: Place, first: Expression, count: Expression) -> Expression:
        code, length, limits = self.code, self.tiles.k, self.axes.k.limits
        total = code.variable("accumulator", code.full(self.shape, 0, FLOAT32))
        with code.loop("done", count, step=length) as done:
            across, down = (Span(code, first + done, 1, length, axis, 2, None, limits, count - done) for axis in (1, 0))
            total.set(self._dot(*self._operands(place, across, down), total))
        return total
