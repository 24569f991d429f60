"""The micro-kernel for few rows by a B that is contiguous along K.

Vectors run along K here. Each accumulator is one dot product, whose lanes are added up at the end; so B is not
transposed, and no lane is spent on a column that is not there.
"""

from __future__ import annotations

from dataclasses import replace

from jdnn.kernels.llvm.codegen import vectors
from jdnn.kernels.llvm.codegen.arrays import Point, moved
from jdnn.kernels.llvm.codegen.grid import Block, Tile
from jdnn.kernels.llvm.codegen.index import Index, clipped, minimum
from jdnn.kernels.llvm.codegen.ir import Type, Value
from jdnn.kernels.llvm.codegen.microkernels.contract import Microkernel, ReadableA
from jdnn.kernels.llvm.codegen.operands import Decoder
from jdnn.kernels.llvm.codegen.panels import StoredB
from jdnn.kernels.llvm.codegen.prefetch import Prefetcher
from jdnn.kernels.llvm.codegen.scratch import PackedA, Sums
from jdnn.layouts import ceil_div

_COLUMNS = 4
"""A tile's columns are taken so many at a time."""
_SHORT_STREAMS = range(512, 8192)
"""Columns of so many bytes are too long for the hardware to prefetch as one stream, and too short for four."""


class Gemv(Microkernel):
    def prefetchers(self, b: StoredB, corner: Point, k_block: Index, n_block: Index) -> list[Prefetcher]:
        """One row tile reads each column once, which the hardware follows."""
        return [] if self.grid.row_tiles == 1 else super().prefetchers(b, corner, k_block, n_block)

    def pack_b(self, b: StoredB, block: Block) -> Decoder:
        """It is read where it lies."""
        return b.decoder

    def add_to(self, c: Sums, a: ReadableA, b: Decoder, block: Block, tile: Tile) -> None:
        rows = a if isinstance(a, PackedA) else self.packer.decoder
        f, n, nr = self.f, self.grid.n, self.grid.tiles.nr
        with f.loop(0, clipped(tile.point["n"], nr, n), _COLUMNS) as first:
            columns = [first + tile.point["n"] + i for i in range(min(_COLUMNS, n))]
            if n > _COLUMNS and n % _COLUMNS:
                columns = [minimum(column, n - 1) for column in columns]
            part = replace(tile, number=tile.number * (nr // _COLUMNS) + first // _COLUMNS)
            for row, sums in enumerate(self._dot_products(rows, b, block, part, columns)):
                quad, place = vectors.totals_of_four((sums * _COLUMNS)[:_COLUMNS]).to(c.type.element), c.at(row, first)
                if block.is_later is not None:
                    quad = block.is_later.select(place.load(quad.type) + quad, quad)
                place.store(quad)

    def _dot_products(
        self, a: Decoder | PackedA, b: Decoder, block: Block, tile: Tile, columns: list[Index]
    ) -> list[list[Value]]:
        f, grid, isa = self.f, self.grid, self.grid.tiles.isa
        sums = [[f.variable(f.value(0, Type("float", isa.lanes))) for _ in columns] for _ in range(tile.rows)]
        steps = ceil_div(min(grid.tiles.kc, grid.k), isa.lanes)

        def step(k: Index, reach: int) -> None:
            for prefetcher in block.prefetchers:
                shares = prefetcher.shares * (grid.tiles.nr // _COLUMNS) * steps
                replace(prefetcher, shares=shares).fetch(tile.number * steps + k // isa.lanes)
            point = moved(tile.point, "k", k)
            rows = [self._read(a, moved(point, "m", row), reach) for row in range(tile.rows)]
            for j, column in enumerate(columns):
                if grid.row_tiles == 1 and grid.k * b.data.bits // 8 in _SHORT_STREAMS:
                    vectors.prefetch(b.data.pointer({**point, "n": column + 2 * _COLUMNS}), 2)
                values = self._read(b, {**point, "n": column}, reach)
                for x, row in zip(rows, sums, strict=True):
                    row[j].set(vectors.pinned(isa, x.intrinsic("fma", values, row[j].get())))

        whole = grid.k - grid.k % isa.lanes
        boundary = whole - Index.of(block.corner["k"])
        with f.loop(0, block.depth if whole == grid.k else minimum(block.depth, boundary), isa.lanes) as k:
            step(k, whole)
        if whole < grid.k:
            with f.when(f.less(boundary, block.depth)):
                step(boundary, whole + isa.lanes)
        return [[variable.get() for variable in row] for row in sums]

    def _read(self, operand: Decoder | PackedA, point: Point, reach: int) -> Value:
        """A vector along K, zero where K is not real. The reads end by `reach`."""
        lanes = self.grid.tiles.isa.lanes
        if isinstance(operand, PackedA):
            return operand.pointer(point).load(Type("float", lanes))
        operand = operand.within("k", reach).within("n", self.grid.n)
        values = operand.floats(operand.data.read(point, "k", lanes), point, "k")
        real = operand.data.extents["k"].real(self.f, point["k"], lanes)
        return values if real is None else real.select(values, 0)
