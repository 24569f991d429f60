"""The work on one block of B: packing it, and multiplying it by one register tile of A."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace

from jdnn.core import dtypes
from jdnn.kernels.llvm.codegen import prefetch
from jdnn.kernels.llvm.codegen.accumulators import Accumulators, Cell, Words
from jdnn.kernels.llvm.codegen.arrays import Array, Point, moved
from jdnn.kernels.llvm.codegen.factors import Columns
from jdnn.kernels.llvm.codegen.grid import Block, Grid, Tile, Totals
from jdnn.kernels.llvm.codegen.index import Index, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import I32, Type, Value, Variable
from jdnn.kernels.llvm.plan.engines import DEPTHS
from jdnn.layouts import round_up

_BURST = 8 * prefetch.LINE
"""A tile's share of a prefetch is issued at once up to this size, and else step by step."""
_GROUPS_AHEAD = 256
"""How many values along k ahead of a stream its scales and zero points are fetched."""
_DECODED = 4
"""So many vectors of B are decoded side by side; those of a wider tile would not fit the registers."""


def _side_by_side(streams: list[Iterator[tuple[int, Value]]]) -> Words:
    return ((words[0][0], [word for _, word in words]) for words in zip(*streams, strict=True))


class Microkernel:
    """Making one emits the work that all tiles of the block share."""

    def __init__(self, grid: Grid, block: Block) -> None:
        self.grid, self.block, self.x, self.tiles, self.f = grid, block, grid.x, grid.tiles, grid.x.task.f
        self.lanes, self.depth = self.tiles.isa.lanes, DEPTHS[self.tiles.engine]
        self.word_type = Type("i32", self.lanes)
        if self.tiles.packs_b:
            self._pack()
        if self.x.a_zero_point is not None:
            self._sum_columns()

    def _inside_and_edge(self, start: Index, end: Index) -> Iterator[tuple[Columns, Index, Index]]:
        """Parts a range of the block's k into that which needs no masks and no guards, and the rest."""
        b, unit, k = self.x.b, self.x.load_depth, self.grid.k
        whole = 0 if self.x.view.k.limits else k - k % unit
        inside = next((i for i in range(whole, max(0, whole - 256), -unit) if not b.below(i).factor.data.overruns), 0)
        boundary = inside - Index.of(self.block.corner["k"])
        if inside:
            yield b.below(inside), start, end if inside == k else minimum(end, boundary)
        if inside < k:
            yield b, maximum(start, boundary) if inside else start, end

    def _pack(self) -> None:
        """Decodes the block, following B's memory: along its rows if it is row-major, else down each panel."""
        f, block, unit, maps = self.f, self.block, self.x.load_depth, self.x.b.factor.data.maps
        by_rows = maps["n"](self.tiles.columns) < maps["k"](unit)
        for b, start, end in self._inside_and_edge(Index(), block.depth):
            unrolls = self.tiles.b_source != "rows" and unit <= 8 and b is not self.x.b
            together = self.tiles.columns if unrolls else self.lanes
            loops = [f.loop(0, block.width, together), f.loop(start, end, unit)]
            with loops[by_rows] as outer, loops[not by_rows] as inner:
                first, k = (inner, outer) if by_rows else (outer, inner)
                for column in (first + i for i in range(0, together, self.lanes)):
                    for number, word in b.words(moved(moved(block.corner, "n", column), "k", k), unit):
                        self.grid.packed_b(column, k + number * self.depth).store(word)

    def _steps(self, column: Index, start: Index) -> Iterator[tuple[Index, dict[int, Words]]]:
        """Emits the loops over the run from `start`, and yields each one's k, and its words by their first vector."""
        f, tiles, corner = self.f, self.tiles, self.block.corner
        columns = [column + i * self.lanes for i in range(tiles.vectors)]
        end = start + tiles.run
        if round_up(self.grid.k, tiles.step) % tiles.run:
            end = minimum(end, self.block.depth)
        if tiles.packs_b:
            for k in self._unrolled(start, end):
                ks = enumerate(k + i for i in range(0, tiles.step, self.depth))
                yield k, {0: ((j, [self.grid.packed_b(c, at).load(self.word_type) for c in columns]) for j, at in ks)}
            return
        corners = [moved(corner, "n", c) for c in columns]
        for b, first, last in self._inside_and_edge(start, end):
            with f.when(f.less(first, last)):
                readers = [b.for_run(moved(at, "k", start)) for at in corners]
                for k in self._unrolled(first, last):
                    streams = [r.words(moved(at, "k", k), tiles.step) for r, at in zip(readers, corners, strict=True)]
                    yield k, {i: _side_by_side(streams[i : i + _DECODED]) for i in range(0, len(streams), _DECODED)}

    def _unrolled(self, start: Index, end: Index) -> Iterator[Index]:
        """Emits a loop of several steps a trip, and one of single steps for the rest."""
        step, trip = self.tiles.step, self.tiles.step * self.tiles.unroll
        if trip > step:
            middle = start + (end - start) // trip * trip
            with self.f.loop(start, middle, trip) as k:
                yield from (k + i for i in range(0, trip, step))
            start = middle
        with self.f.loop(start, end, step) as k:
            yield k

    def _sum_columns(self) -> None:
        """B's sum over each run, which A's zero point multiplies: the product with a row of ones."""
        f, tiles, block = self.f, self.tiles, self.block
        with f.loop(0, block.width, tiles.columns) as column, f.loop(0, block.depth, tiles.run) as start:
            sums = Accumulators(f, tiles, 1, self.x.a_is_signed)
            for _, groups in self._steps(column, start):
                for first, words in groups.items():
                    sums.add(lambda row, number: f.value(0x01010101, self.word_type), first, words)
            for cell in sums.cells:
                self.grid.column_sums(column + cell[1] * self.lanes, start).store(sums[cell])

    def multiply(self, tile: Tile, totals: Totals) -> None:
        """Adds the tile's product with the block to its `totals`, or sets them if this is the first block."""
        f, tiles, block, total_type = self.f, self.tiles, self.block, self.x.total_type
        places = {(r, v): totals.at(r, v * self.lanes) for r in range(tile.rows) for v in range(tiles.vectors)}
        self._prefetch_at_once(tile)
        if tiles.run < tiles.block_k or self.x.run_scales:
            with f.when(None if block.is_later is None else block.is_later ^ 1):
                for place in places.values():
                    place.store(f.value(0, total_type))
            with f.loop(0, block.depth, tiles.run) as start:
                for cell, value, scales in self._run(tile, start):
                    places[cell].store(self._scaled_sum(places[cell].load(total_type), value, scales))
            return
        values = {cell: Variable(x.convert("sext", total_type.element)) for cell, x, _ in self._run(tile, Index())}
        if block.is_later is not None:
            with f.when(block.is_later):
                for cell, variable in values.items():
                    variable.set(places[cell].load(total_type) + variable.get())
        for cell, variable in values.items():
            places[cell].store(variable.get())

    def totals(self, tile: Tile) -> list[tuple[Cell, Value]]:
        """The tile's product with a block that is all of k, in one run without scales."""
        self._prefetch_at_once(tile)
        return [(cell, value) for cell, value, _ in self._run(tile, Index())]

    def _prefetch_at_once(self, tile: Tile) -> None:
        for prefetcher in self.block.prefetchers:
            if prefetcher.pace <= _BURST:
                prefetcher.fetch(tile.call)

    def _run(self, tile: Tile, start: Index) -> Iterator[tuple[Cell, Value, list[Value]]]:
        """Each cell's sum over the run from `start`, with the scales still to apply to it."""
        sums = Accumulators(self.f, self.tiles, tile.rows, self.x.a_is_signed)
        self._prefetch_groups(moved(tile.point, "k", start))
        by_step = [
            replace(p, shares=p.shares * self.grid.block_steps) for p in self.block.prefetchers if p.pace > _BURST
        ]
        for k, groups in self._steps(tile.column, start):
            for prefetcher in by_step:
                prefetcher.fetch(tile.call * self.grid.block_steps + k // self.tiles.step)
            for first, words in groups.items():
                sums.add(functools.partial(self._a_word, tile, k), first, words)
        return self._corrected(sums, tile, start)

    def _a_word(self, tile: Tile, k: Index, row: int, number: int) -> Value:
        point = moved(moved(tile.point, "m", row), "k", k + number * self.depth)
        packed = tile.packed_a
        pointer = self.x.a_in_place.pointer(point) if packed is None else packed.at(point["m"], point["k"])
        return pointer.load(I32).splat(self.lanes)

    def _prefetch_groups(self, point: Point) -> None:
        """A stream's scales and zero points lie a row apart, where the hardware does not look."""
        run, k = self.tiles.run, self.grid.k
        if self.grid.row_tiles > 1 or run >= k:
            return
        ahead, depth = Index.of(point["k"]) + round_up(_GROUPS_AHEAD, run), round_up(k, run)
        point = {**moved(point, "n", ahead // depth * self.tiles.block_n), "k": ahead % depth}
        for array in (*self.x.run_scales, self.x.b_zero_point, self.x.b.factor.zero_point):
            if array is not None and array.maps["k"] and array.maps["n"].stride == 1:
                prefetch.prefetch_vectors(array, point, self.tiles.columns)

    def _corrected(self, sums: Accumulators, tile: Tile, start: Index) -> Iterator[tuple[Cell, Value, list[Value]]]:
        """The byte engines sum raw codes, and ``Σ(a - za)(b - zb) = Σab - za Σb - zb Σ(a - za)``."""
        x, corner = self.x, moved(tile.point, "k", start)

        def once(array: Array, row: int, vector: int, how: Callable[..., Value]) -> Value:
            point = moved(moved(corner, "m", row), "n", vector * self.lanes)
            key = id(array), array.offset(point), vector if array.maps["n"] else 0
            return self.f.once(key, lambda: how(array, point, "n", self.lanes))

        for cell in sums.cells:
            (row, vector), value = cell, sums[cell]
            if x.a_zero_point is not None:
                column_sum = self.grid.column_sums(tile.column + vector * self.lanes, start).load(self.word_type)
                value = value - once(x.a_zero_point, *cell, Array.integers) * column_sum
            if x.needs_row_sums:
                assert tile.packed_a is not None
                row_sum = tile.packed_a.sum_at(Index.of(corner["m"]) + row, corner["k"]).load(I32)
                if x.b_zero_point is None:
                    value = value - (row_sum * x.b.bias).splat(self.lanes)
                else:
                    zero_point = once(x.b_zero_point, *cell, Array.integers) + x.b.bias
                    value = value - zero_point * row_sum.splat(self.lanes)
            yield cell, value, [once(scale, *cell, Array.floats) for scale in x.run_scales]

    def _scaled_sum(self, total: Value, value: Value, scales: list[Value]) -> Value:
        if not scales:
            return total + value.convert("sext", total.type.element)
        value = functools.reduce(operator.mul, scales[:-1], value.convert("sitofp", "float"))
        if dtypes.is_integer(self.x.problem.dst.dtype):
            return total + value * scales[-1]
        return value.intrinsic("fma", scales[-1], total)
