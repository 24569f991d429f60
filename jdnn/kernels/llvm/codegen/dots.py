"""The register tile for few rows by a B that is contiguous along k.

Vectors run along k here. Each accumulator is one dot product, whose lanes are added up at the end; so B is not
transposed, and no lane is spent on a column that is not there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jdnn.kernels.llvm.codegen import vectors
from jdnn.kernels.llvm.codegen.arrays import Point, moved
from jdnn.kernels.llvm.codegen.factors import Factor
from jdnn.kernels.llvm.codegen.grid import Block, Grid, Tile, Totals, clipped
from jdnn.kernels.llvm.codegen.index import Index, ceil_div, minimum
from jdnn.kernels.llvm.codegen.ir import Type, Value, Variable

_COLUMNS = 4
"""A tile's columns are taken so many at a time."""
_SHORT_STREAMS = range(512, 8192)
"""Columns of so many bytes are too long for the hardware to prefetch as one stream, and too short for four."""


class Dots:
    def __init__(self, grid: Grid, block: Block) -> None:
        self.grid, self.block, self.x, self.tiles, self.f = grid, block, grid.x, grid.tiles, grid.x.task.f
        self.lanes, self.type = self.tiles.isa.lanes, Type("float", self.tiles.isa.lanes)

    def multiply(self, tile: Tile, totals: Totals) -> None:
        """Adds the tile's product with the block to its `totals`, or sets them if this is the first block."""
        f, n = self.f, self.grid.n
        with f.loop(0, clipped(tile.point["n"], self.tiles.columns, n), _COLUMNS) as first:
            columns = [first + tile.point["n"] + i for i in range(min(_COLUMNS, n))]
            if n > _COLUMNS and n % _COLUMNS:
                columns = [minimum(column, n - 1) for column in columns]
            call = tile.call * (self.tiles.columns // _COLUMNS) + first // _COLUMNS
            for row, sums in enumerate(self._sums(replace(tile, call=call), columns)):
                quad, place = vectors.totals_of_four((sums * _COLUMNS)[:_COLUMNS]), totals.at(row, first)
                if self.block.is_later is not None:
                    quad = self.block.is_later.select(place.load(quad.type) + quad, quad)
                place.store(quad)

    def _sums(self, tile: Tile, columns: list[Index]) -> list[list[Value]]:
        f, isa, data = self.f, self.tiles.isa, self.x.b.factor.data
        sums = [[Variable(f.value(0, self.type)) for _ in columns] for _ in range(tile.rows)]
        steps = ceil_div(min(self.tiles.block_k, self.grid.k), self.lanes)
        shares = self.tiles.columns // _COLUMNS * steps
        for k, reach in self._steps():
            for prefetcher in self.block.prefetchers:
                replace(prefetcher, shares=prefetcher.shares * shares).fetch(tile.call * steps + k // self.lanes)
            point = moved(tile.point, "k", k)
            rows = [self._a(tile, moved(point, "m", row), reach) for row in range(tile.rows)]
            for j, column in enumerate(columns):
                if self.grid.row_tiles == 1 and self.grid.k * data.bits // 8 in _SHORT_STREAMS:
                    vectors.prefetch(data.pointer({**point, "n": column + 2 * _COLUMNS}), 2)
                b = self._read(self.x.b.factor, {**point, "n": column}, reach)
                for a, row in zip(rows, sums, strict=True):
                    row[j].set(vectors.pinned(isa, a.intrinsic("fma", b, row[j].get())))
        return [[variable.get() for variable in row] for row in sums]

    def _steps(self) -> Iterator[tuple[Index, int]]:
        """Emits the loop over whole vectors, and the partial one. Yields k in the block, and the reach of the reads."""
        k, depth = self.grid.k, self.block.depth
        whole = k - k % self.lanes
        boundary = whole - Index.of(self.block.corner["k"])
        with self.f.loop(0, depth if whole == k else minimum(depth, boundary), self.lanes) as at:
            yield at, whole
        if whole < k:
            with self.f.when(self.f.less(boundary, depth)):
                yield boundary, whole + self.lanes

    def _a(self, tile: Tile, point: Point, reach: int) -> Value:
        if tile.packed_a is None:
            return self._read(self.x.a.factor, point, reach)
        return tile.packed_a.at(point["m"], point["k"]).load(self.type)

    def _read(self, factor: Factor, point: Point, reach: int) -> Value:
        """A vector along k, zero where k is not real."""
        factor = factor.within("k", reach).within("n", self.grid.n)
        values = factor.values("fma", factor.data.read(point, "k", self.lanes), point, "k")
        real = factor.data.extents["k"].real(self.f, point["k"], self.lanes)
        return values if real is None else real.select(values, 0)
