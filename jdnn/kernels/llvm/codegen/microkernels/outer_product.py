"""The general micro-kernel: the K loop of outer products for each group along K, corrected and scaled."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from jdnn.kernels.addressing import UNBOUNDED
from jdnn.kernels.llvm.codegen import lookahead, panels
from jdnn.kernels.llvm.codegen.arrays import Array, Point, moved
from jdnn.kernels.llvm.codegen.band import WindowedA
from jdnn.kernels.llvm.codegen.grid import Block, Cell, Tile
from jdnn.kernels.llvm.codegen.index import Index, minimum
from jdnn.kernels.llvm.codegen.ir import I32, Type, Value
from jdnn.kernels.llvm.codegen.microkernel import Accumulators, RowsOfA, microkernel, total
from jdnn.kernels.llvm.codegen.microkernels.contract import Microkernel, ReadableA
from jdnn.kernels.llvm.codegen.panels import PackedB, StoredB
from jdnn.kernels.llvm.codegen.scratch import PackedA, Sums


class OuterProduct(Microkernel):
    has_register_results = True
    k_loop = staticmethod(microkernel)

    def pack_b(self, b: StoredB, block: Block) -> Any:
        """With its scales and its column sums, where those are needed."""
        packed = panels.pack_b(self.f, b, self.scratch, block.depth, block.width) if self.grid.tiles.packs_b else b
        if self.groups.packed_scale is not None:
            self._pack_scales(self.groups.packed_scale, block)
        if self.arithmetic.needs_column_sums:
            self._sum_columns(packed, block)
        return packed

    def add_to(self, c: Sums, a: ReadableA, b: StoredB | PackedB, block: Block, tile: Tile) -> None:
        f, tiles = self.f, self.grid.tiles
        places = {(r, v): c.at(r, v * tiles.isa.lanes) for r in range(tile.rows) for v in range(tiles.vectors)}
        if tiles.group == tiles.kc and not self.groups.scales:
            sums = {cell: f.variable(x) for cell, x in self.in_registers(a, b, block, tile, c.type).items()}
            if block.is_later is not None:
                with f.when(block.is_later):
                    for cell, variable in sums.items():
                        variable.set(places[cell].load(c.type) + variable.get())
            for cell, variable in sums.items():
                places[cell].store(variable.get())
            return
        lookahead.before_tile(block, tile)
        with f.when(None if block.is_later is None else block.is_later ^ 1):
            for place in places.values():
                place.store(f.value(0, c.type))
        # Left to itself, LLVM would keep C in registers that it does not have, and spill the accumulators.
        stays = 2 * len(places) > tiles.isa.registers // 2
        with f.loop(0, block.depth, tiles.group) as start:
            accumulators = self._multiply(a, b, block, tile, start)
            for cell, place in places.items():
                self._add_cell(place, c.type, accumulators, cell, a, tile, start, volatile=stays)

    def _add_cell(
        self,
        place: Value,
        type: Type,
        sums: Accumulators,
        cell: Cell,
        a: ReadableA,
        tile: Tile,
        start: Index,
        *,
        volatile: bool = False,
    ) -> None:
        """Corrects and scales one of a group's sums, and adds it to its `place` in C."""
        value = self._corrected(sums, cell, a, tile, start)
        scales = [self._scale(scale, tile, start, cell) for scale in self.groups.scales]
        value = self._scaled_sum(place.load(type, volatile=volatile), value, scales)
        place.store(self._with_offset(value, cell, a, tile, start))

    def in_registers(
        self, a: ReadableA, b: StoredB | PackedB, block: Block, tile: Tile, type: Type
    ) -> dict[Cell, Value]:
        lookahead.before_tile(block, tile)
        accumulators = self._multiply(a, b, block, tile, Index())
        return {
            cell: self._corrected(accumulators, cell, a, tile, Index()).to(type.element) for cell in accumulators[0]
        }

    def _sum_columns(self, b: StoredB | PackedB, block: Block) -> None:
        """B's sum over each group of a block, which A's zero point multiplies: the product with a row of ones."""
        f, tiles = self.f, self.grid.tiles
        ones = RowsOfA(lambda row, k, type: f.value(0x01010101, type), tiles.isa.lanes)
        with f.loop(0, block.width, tiles.nr) as column, f.loop(0, block.depth, tiles.group) as start:
            sums = self.k_loop(f, self.arithmetic, tiles, 1, ones, b, column, self._range(block, start))
            for vector in range(tiles.vectors):
                value = self.arithmetic.finish(total(sums, (0, vector)))
                self.scratch.column_sums(column + vector * tiles.isa.lanes, start).store(value)

    def _pack_scales(self, scale: Array, block: Block) -> None:
        """B's scales lie a row apart and so share few cache sets. Packed, they follow the K loop, as float32."""
        f, tiles = self.f, self.grid.tiles
        with f.loop(0, block.depth, tiles.group) as start, f.loop(0, block.width, tiles.isa.lanes) as column:
            values = scale.floats(moved(moved(block.corner, "k", start), "n", column), "n", tiles.isa.lanes)
            self.scratch.b_scales(column, start).store(values)

    def _scale(self, scale: Array, tile: Tile, start: Index, cell: Cell) -> Value:
        if scale is not self.groups.packed_scale:
            return self._read(scale, Array.floats, tile, start, cell)
        lanes = self.grid.tiles.isa.lanes
        at = tile.column + cell[1] * lanes, start
        return self.f.once((*at, "scale"), lambda: self.scratch.b_scales(*at).load(Type("float", lanes)))

    def _range(self, block: Block, start: Index) -> tuple[Index, Index]:
        group = self.grid.tiles.group
        return start, minimum(start + group, block.depth) if self.grid.has_short_groups else start + group

    def _multiply(self, a: ReadableA, b: StoredB | PackedB, block: Block, tile: Tile, start: Index) -> Accumulators:
        rows, k_range = self.rows_of(a, tile), self._range(block, start)
        if isinstance(a, WindowedA):
            k_range = a.without_padding(tile.point["m"], tile.rows, k_range)
        lookahead.before_group(self.grid, self.groups.prefetched, moved(tile.point, "k", start))
        prefetch = functools.partial(lookahead.before_step, self.grid, block, tile)
        initial = functools.partial(self._row_sum, a, tile, start) if self.arithmetic.starts_corrected else None
        return self.along_k(tile.rows, rows, b, tile.column, k_range, prefetch, initial)

    def along_k(self, rows: int, a: RowsOfA, b: Any, *rest: Any) -> Accumulators:
        """A tile's K loop, for what `pack_b` has returned. The `rest` is as for `microkernel`."""
        return self.k_loop(self.f, self.arithmetic, self.grid.tiles, rows, a, b, *rest)

    def rows_of(self, a: ReadableA, tile: Tile) -> RowsOfA:
        a = a.for_tile(tile.point["m"], tile.rows) if isinstance(a, WindowedA) else a

        def load(row: int, k: Index, type: Type) -> Value:
            return a.pointer(moved(moved(tile.point, "m", row), "k", k)).load(type)

        run = a.band.run if isinstance(a, WindowedA) else a.maps["k"].run() if isinstance(a, Array) else UNBOUNDED
        run = run if run == UNBOUNDED else math.gcd(run, self.grid.tiles.step)
        is_transposed = isinstance(a, Array) and self.arithmetic.kr == 1 and a.maps["m"].run() == UNBOUNDED
        return RowsOfA(load, max(1, run // self.arithmetic.kr), is_transposed=is_transposed and tile.rows > 1)

    def _read(self, array: Array, how: Callable[..., Value], tile: Tile, start: Index, cell: Cell) -> Value:
        """A scale or zero point for one accumulator. Those that share it share the load."""
        lanes, (row, vector) = self.grid.tiles.isa.lanes, cell
        point: Point = moved(moved(moved(tile.point, "k", start), "m", row), "n", vector * lanes)
        key = id(array), array.offset(point), vector if array.maps["n"] else 0
        return self.f.once(key, lambda: how(array, point, "n", lanes))

    def _corrected(self, sums: Accumulators, cell: Cell, a: ReadableA, tile: Tile, start: Index) -> Value:
        value, groups, (row, vector) = self.arithmetic.finish(total(sums, cell)), self.groups, cell
        if self.arithmetic.needs_column_sums:
            column_sum = self.scratch.column_sums(tile.column + vector * value.type.lanes, start).load(value.type)
            array = groups.a_zero_point
            a_zero_point = None if array is None else self._read(array, Array.integers, tile, start, cell)
            value = self.arithmetic.less_a_zero_point(value, column_sum, a_zero_point)
        if self.arithmetic.needs_row_sums and not self.arithmetic.starts_corrected:
            row_sum = self._row_sum(a, tile, start, row)
            array = groups.b_zero_point
            b_zero_point = None if array is None else self._read(array, Array.integers, tile, start, cell)
            value = self.arithmetic.less_b_zero_point(value, row_sum, b_zero_point)
        return value

    def _row_sum(self, a: ReadableA, tile: Tile, start: Index, row: int) -> Value:
        assert isinstance(a, PackedA)
        place = a.sum_pointer(Index.of(tile.point["m"]) + row, start + tile.point["k"])
        return self.f.once((place.text, "row sum"), lambda: place.load(I32).splat(self.grid.tiles.isa.lanes))

    def _with_offset(self, c: Value, cell: Cell, a: ReadableA, tile: Tile, start: Index) -> Value:
        offset, a_scale = self.groups.b_offset, self.groups.a_scale
        if offset is None:
            return c
        row_sum = self._row_sum(a, tile, start, cell[0])
        real_sum = self.f.once((row_sum.text, "as floats"), lambda: row_sum.convert("sitofp", "float"))
        if a_scale is not None:
            scale = self._scale(a_scale, tile, start, cell)
            real_sum = self.f.once((row_sum.text, scale.text), functools.partial(operator.mul, real_sum, scale))
        return real_sum.intrinsic("fma", self._read(offset, Array.floats, tile, start, cell), c)

    def _scaled_sum(self, c: Value, value: Value, scales: list[Value]) -> Value:
        if not scales:
            return c + value.to(c.type.element)
        value = functools.reduce(operator.mul, scales[:-1], value.convert("sitofp", "float"))
        return value.intrinsic("fma", scales[-1], c) if self.groups.fuses else c + value * scales[-1]
