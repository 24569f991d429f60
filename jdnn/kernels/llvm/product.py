"""The CPU kernel of all products: the loop nest round the register tile.

phase 0   zero a padded result; pack A, if it is shared
phase 1   for each task's blocks of B, by columns and then along k:
              pack the block, if it is packed
              for each strip of rows (packed here, if not shared), each row tile, each panel of columns:
                  for each run along k: accumulate its steps in registers, fold them into the totals
                  after the last block, take the totals through the epilogue
phase 2   if k was split: add the parts in order, and take them through the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jdnn import dtypes
from jdnn.kernels.llvm import prefetch
from jdnn.kernels.llvm.accumulators import Accumulators, Cell
from jdnn.kernels.llvm.arrays import Array, Point, moved
from jdnn.kernels.llvm.factors import Columns, PackedRows
from jdnn.kernels.llvm.index import Index, IndexLike, ceil_div, maximum, minimum
from jdnn.kernels.llvm.ir import I8, I32, Type, Value, Variable
from jdnn.kernels.llvm.operands import Operands
from jdnn.kernels.llvm.prefetch import Footprint, Prefetcher
from jdnn.kernels.llvm.program import Program, Task
from jdnn.kernels.llvm.tiling import DEPTHS, Tiles
from jdnn.kernels.problem import RESULT, Product
from jdnn.layouts import round_up

_ZEROED_PER_TASK = 256 << 10
_PACKED_PER_TASK = 64 << 10
_SCALES_AHEAD = 256
"""How many values along k ahead of the stream its scales and zero points are fetched."""


@dataclass(frozen=True)
class _Block:
    """The block of B at `corner`, `depth` values along k and `width` columns."""

    corner: Point
    depth: Index
    width: Index
    is_later: Value | None
    is_last: Value | None
    prefetcher: Prefetcher | None


@dataclass(frozen=True)
class _Tile:
    """The register tile at `point`: `column` within its block, and the `call`-th of the task on that block.

    If A is packed, `packed` has the row and the k of `origin` first.
    """

    point: Point
    column: Index
    rows: int
    call: Index
    packed: PackedRows | None
    origin: tuple[Index, Index]

    def in_packed(self, point: Point) -> tuple[Index, Index]:
        return Index.of(point["m"]) - self.origin[0], Index.of(point["k"]) - self.origin[1]


def _share(count: int, parts: int, part: Index) -> tuple[Index, Index]:
    """One of `parts` nearly equal ranges."""
    return (Index(), Index.of(count)) if parts == 1 else (part * count // parts, (part + 1) * count // parts)


class _Generator:
    def __init__(self, problem: Product, tiles: Tiles) -> None:
        self.problem, self.tiles = problem, tiles
        self.task = Task(len(problem.inputs) + (problem.layer is not None))
        self.f, self.x = self.task.f, Operands(problem, tiles, self.task)
        self.batch, self.m, self.n, self.k = (axis.size for axis in self.x.axes.values())
        self.lanes, self.depth = tiles.isa.lanes, DEPTHS[tiles.engine]
        self.words = Type("i32", self.lanes)
        self.row_tiles = ceil_div(self.m, tiles.rows)
        self.tall_tiles = self.m - self.row_tiles * (tiles.rows - 1)
        self.k_blocks, self.n_blocks = ceil_div(self.k, tiles.block_k), ceil_div(self.n, tiles.block_n)
        self.total_bytes = self.x.total_type.element_bits // 8
        self.splits = tiles.parts[2] > 1
        self._lay_out_scratch()

    def _lay_out_scratch(self) -> None:
        """Shared regions first, then each worker's own."""
        tiles, x = self.tiles, self.x
        task_rows = ceil_div(self.row_tiles, tiles.parts[0]) * tiles.rows
        self.totals_width = self.n_blocks * tiles.block_n if self.splits else tiles.block_n
        self.shared_rows = round_up(self.m, 4)
        a_row, strip_row = (
            PackedRows.row_bytes(tiles, depth, x.needs_row_sums) for depth in (x.a_depth, tiles.block_k)
        )
        shared = {
            "a": self.batch * self.shared_rows * a_row * (tiles.a_source == "shared"),
            "parts": tiles.parts[2] * self.batch * self.m * self.totals_width * self.total_bytes * self.splits,
        }
        own = {
            "strip": round_up(tiles.strip * tiles.rows, 4) * strip_row * (tiles.a_source == "strips"),
            "b": tiles.block_k * tiles.block_n * 4 // self.depth * tiles.packs_b,
            "column_sums": ceil_div(tiles.block_k, tiles.run) * tiles.block_n * 4 * (x.a_zero_point is not None),
            "totals": task_rows * tiles.block_n * self.total_bytes * (self.k_blocks > 1 and not self.splits),
        }
        own_bytes = sum(round_up(size, 64) for size in own.values())
        self.regions, start = {}, 0
        for name, size in (*shared.items(), *own.items()):
            self.regions[name] = self.task.worker * (own_bytes * (name in own)) + start
            start += round_up(size, 64)
        self.scratch_bytes = start + own_bytes * (tiles.workers - 1)

    def _scratch(self, name: str) -> Value:
        return self.task.scratch.at(self.regions[name])

    def emit(self) -> Program:
        tiles, dst = self.tiles, self.problem.dst
        packed_rows = round_up(max(1, _PACKED_PER_TASK // self.x.a_depth), 4)
        stages: list[tuple[int, Callable[[Index], None]]] = [
            (ceil_div(dst.nbytes, _ZEROED_PER_TASK) * dst.is_padded, self._zero_result),
            (
                self.batch * ceil_div(self.m, packed_rows) * (tiles.a_source == "shared"),
                lambda i: self._pack_shared(i, packed_rows),
            ),
            (self.batch * math.prod(tiles.parts), self._multiply),
            (min(tiles.workers, self.batch * self.m) * self.splits, self._add_parts),
        ]
        first = 0
        for count, stage in stages:
            if count:
                with self.f.when(self.f.less(self.task.index, first + count)):
                    stage(self.f.index(self.f.value(self.task.index) - first) if count > 1 else Index())
                    self.f.ret()
            first += count
        zeroing, packing, multiplying, adding = (count for count, _ in stages)
        return Program(self.task.module, (zeroing + packing, multiplying, adding), tiles.workers, self.scratch_bytes)

    def _zero_result(self, index: Index) -> None:
        f, result, size = self.f, self.task.buffer(RESULT), self.problem.dst.nbytes
        start, whole = index * _ZEROED_PER_TASK, size - size % 32
        with f.loop(start, minimum(start + _ZEROED_PER_TASK, whole), 32) as offset:
            result.store(f.value(0, Type("i8", 32)), offset)
        with f.loop(maximum(start, whole), minimum(start + _ZEROED_PER_TASK, size)) as offset:
            result.store(f.value(0, I8), offset)

    def _shared_a(self, batch: IndexLike, row: IndexLike = 0) -> PackedRows:
        whole = PackedRows(self._scratch("a"), self.tiles, self.x.a_depth, self.x.needs_row_sums)
        return PackedRows(
            whole.at(Index.of(batch) * self.shared_rows + row, 0), whole.tiles, whole.depth, whole.has_sums
        )

    def _pack_shared(self, index: Index, rows: int) -> None:
        chunks = ceil_div(self.m, rows)
        batch, row = index // chunks, index % chunks * rows
        corner = {**self.x.origin, "batch": batch, "m": row, "k": 0}
        self.x.a.pack(self._shared_a(batch, row), corner, minimum(self.m - row, rows), self.x.a_depth)

    def _first_row(self, tile: IndexLike) -> Index:
        """The first tiles have `rows` rows, and the others one less."""
        short = 0 if self.tall_tiles == self.row_tiles else maximum(Index.of(tile) - self.tall_tiles, 0)
        return Index.of(tile) * self.tiles.rows - short

    def _multiply(self, index: Index) -> None:
        f, tiles = self.f, self.tiles
        m_parts, n_parts, k_parts = tiles.parts
        k_part, n_part, m_part = index % k_parts, index // k_parts % n_parts, index // (k_parts * n_parts) % m_parts
        batch = index // math.prod(tiles.parts) if self.batch > 1 else Index()
        first_tile, end_tile = _share(self.row_tiles, m_parts, m_part)
        first_k, end_k = _share(self.k_blocks, k_parts, k_part)
        with f.loop(*_share(self.n_blocks, n_parts, n_part)) as n_block, f.loop(first_k, end_k) as k_block:
            corner = {**self.x.origin, "batch": batch, "n": n_block * tiles.block_n, "k": k_block * tiles.block_k}
            several = self.k_blocks > 1
            block = _Block(
                corner,
                self._clipped(corner["k"], tiles.block_k, round_up(self.k, tiles.step)),
                self._clipped(corner["n"], tiles.block_n, round_up(self.n, tiles.columns)),
                f.less(first_k, k_block) if several else None,
                f.less(end_k - 2, k_block) if several else None,
                self._prefetcher(corner, k_block, n_block),
            )
            if tiles.packs_b:
                self._pack_b(block)
            if self.x.a_zero_point is not None:
                self._sum_columns(block)
            if self.splits:
                totals = self._scratch("parts").at(
                    self._totals_offset((k_part * self.batch + batch) * self.m, corner["n"])
                )
            else:
                totals = (
                    self._scratch("totals").at(self._totals_offset(0 - self._first_row(first_tile), 0))
                    if several
                    else None
                )
            self._row_tiles(block, first_tile, end_tile, totals)

    @staticmethod
    def _clipped(start: IndexLike, size: int, end: int) -> Index:
        return Index.of(size) if end % size == 0 else minimum(end - Index.of(start), size)

    def _totals_offset(self, row: IndexLike, column: IndexLike) -> Index:
        return (Index.of(row) * self.totals_width + column) * self.total_bytes

    def _prefetcher(self, corner: Point, k_block: Index, n_block: Index) -> Prefetcher | None:
        """A stream that one tile reads is fetched a fixed way ahead; otherwise the next block is, during this one."""
        tiles, data = self.tiles, self.x.b.factor.data
        footprint = Footprint.of(data, {"k": min(tiles.block_k, self.k), "n": tiles.block_n})
        if footprint is None or self.k_blocks * self.n_blocks == 1:
            return None
        calls = self.row_tiles // tiles.parts[0] * (tiles.block_n // tiles.columns)
        pace = ceil_div(footprint.size * footprint.count, calls * ceil_div(min(tiles.block_k, self.k), tiles.step))
        if self.row_tiles == 1 and footprint.count == 1:
            ahead = prefetch.DISTANCE if calls == 1 else footprint.size
            return Prefetcher(data.pointer(corner).at(ahead), footprint, pace, 1)
        if self.row_tiles == 1:  # the hardware follows a few long rows by itself
            return None
        following = k_block + 1
        point = {**corner, "k": following % self.k_blocks * tiles.block_k}
        point["n"] = (n_block + following // self.k_blocks) * tiles.block_n
        return Prefetcher(data.pointer(point), footprint, pace, 2)

    def _inside_and_edge(self, block: _Block, start: Index, end: Index) -> Iterator[tuple[Columns, Index, Index]]:
        """Parts a range of a block's k into that which needs no masks and no guards, and the rest."""
        b, unit = self.x.b, self.x.load_depth
        inside = 0 if self.x.view.k.limits else self.k - self.k % unit
        inside = next((k for k in range(inside, max(0, inside - 256), -unit) if not b.below(k).factor.data.overruns), 0)
        boundary = inside - Index.of(block.corner["k"])
        if inside:
            yield b.below(inside), start, end if inside == self.k else minimum(end, boundary)
        if inside < self.k:
            yield b, maximum(start, boundary) if inside else start, end

    def _packed_b(self, column: IndexLike, k: IndexLike) -> Value:
        """Panels of the tile's width, each a word for each column, word after word along k."""
        column, tiles = Index.of(column), self.tiles
        words = column // tiles.columns * (tiles.block_k // self.depth) + Index.of(k) // self.depth
        return self._scratch("b").at((words * tiles.columns + column % tiles.columns) * 4)

    def _pack_b(self, block: _Block) -> None:
        """Follows B's memory: along its rows if it is row-major, else down each panel."""
        f, unit, maps = self.f, self.x.load_depth, self.x.b.factor.data.maps
        by_rows = maps["n"](self.tiles.columns) < maps["k"](unit)
        together = self.tiles.columns if self.tiles.b_source != "rows" and unit <= 8 else self.lanes
        for b, start, end in self._inside_and_edge(block, Index(), block.depth):
            together = together if b is not self.x.b else self.lanes
            loops = [f.loop(0, block.width, together), f.loop(start, end, unit)]
            with loops[by_rows] as outer, loops[not by_rows] as inner:
                column, k = (inner, outer) if by_rows else (outer, inner)
                for i in range(0, together, self.lanes):
                    for number, word in b.words(moved(moved(block.corner, "n", column + i), "k", k), unit):
                        self._packed_b(column + i, k + number * self.depth).store(word)

    def _steps(
        self, block: _Block, column: Index, start: Index, end: Index
    ) -> Iterator[tuple[Index, Iterator[tuple[int, list[Value]]]]]:
        """Emits the loops over a run's steps, and yields each one's k and words of B for the caller to multiply."""
        tiles, columns = self.tiles, [column + i * self.lanes for i in range(self.tiles.vectors)]
        if tiles.packs_b:
            with self.f.loop(start, end, tiles.step) as k:
                numbers = range(tiles.step // self.depth)
                yield (
                    k,
                    ((j, [self._packed_b(c, k + j * self.depth).load(self.words) for c in columns]) for j in numbers),
                )
            return
        for b, first, last in self._inside_and_edge(block, start, end):
            with self.f.loop(first, last, tiles.step) as k:
                streams = [b.words(moved(moved(block.corner, "n", c), "k", k), tiles.step) for c in columns]
                yield k, ((words[0][0], [word for _, word in words]) for words in zip(*streams, strict=True))

    def _run_end(self, block: _Block, start: Index) -> Index:
        run = self.tiles.run
        return start + run if round_up(self.k, self.tiles.step) % run == 0 else minimum(start + run, block.depth)

    def _column_sums(self, column: IndexLike, start: Index) -> Value:
        return self._scratch("column_sums").at((start // self.tiles.run * self.tiles.block_n + column) * 4)

    def _sum_columns(self, block: _Block) -> None:
        """B's sum over each run, which A's zero point multiplies: the product with a row of ones."""
        f, tiles = self.f, self.tiles
        with f.loop(0, block.width, tiles.columns) as column, f.loop(0, block.depth, tiles.run) as start:
            sums = Accumulators(f, tiles, 1, self.x.a_is_signed)
            for _, words in self._steps(block, column, start, self._run_end(block, start)):
                sums.add(lambda row, number: f.value(0x01010101, self.words), words)
            for cell in sums.cells:
                self._column_sums(column + cell[1] * self.lanes, start).store(sums[cell])

    def _row_tiles(self, block: _Block, first_tile: Index, end_tile: Index, totals: Value | None) -> None:
        f, tiles, x = self.f, self.tiles, self.x
        strip = tiles.strip if tiles.a_source == "strips" else 1
        with f.loop(first_tile, end_tile, strip) as first:
            end = first + 1 if strip == 1 else minimum(first + strip, end_tile)
            packed, origin = None, (Index(), Index())
            if tiles.a_source == "shared":
                packed = self._shared_a(block.corner["batch"])
            elif tiles.a_source == "strips":
                packed = PackedRows(self._scratch("strip"), tiles, tiles.block_k, x.needs_row_sums)
                origin = self._first_row(first), Index.of(block.corner["k"])
                x.a.pack(packed, {**block.corner, "m": origin[0]}, self._first_row(end) - origin[0], block.depth)
            with f.loop(first, end) as tile:
                row = self._first_row(tile)
                height = tiles.rows if self.tall_tiles == self.row_tiles else self._first_row(tile + 1) - row
                with f.loop(0, block.width, tiles.columns) as column:
                    call = (tile - first_tile) * (tiles.block_n // tiles.columns) + column // tiles.columns
                    if totals is None:
                        store, width = f.allocate(f"[{tiles.rows * tiles.vectors} x {x.total_type}]"), tiles.columns
                    else:
                        store, width = totals.at(self._totals_offset(row, column)), self.totals_width
                    point = {**moved(block.corner, "n", column), "m": row}
                    for rows, applies in self._heights(tile):
                        with f.when(applies):
                            self._tile(block, _Tile(point, column, rows, call, packed, origin), store, width)
                    if not self.splits:
                        with f.when(block.is_last):
                            self._finish_tile(point, height, store, width)

    def _heights(self, tile: Index) -> Iterator[tuple[int, Value | None]]:
        if self.tall_tiles == self.row_tiles:
            yield self.tiles.rows, None
        else:
            yield self.tiles.rows, self.f.less(tile, self.tall_tiles)
            yield self.tiles.rows - 1, self.f.less(self.tall_tiles - 1, tile)

    def _tile(self, block: _Block, tile: _Tile, store: Value, width: int) -> None:
        """Adds one tile's product with this block to its totals, which lie at `store` in rows of `width`."""
        f, tiles, x = self.f, self.tiles, self.x
        cells = [(row, vector) for row in range(tile.rows) for vector in range(tiles.vectors)]
        places = {cell: store.at((cell[0] * width + cell[1] * self.lanes) * self.total_bytes) for cell in cells}
        zero = f.value(0, x.total_type)
        # Totals that take several runs stay in memory, which leaves the registers to the accumulators.
        in_place = tiles.run < tiles.block_k or bool(x.run_scales)
        if in_place:
            with f.when(None if block.is_later is None else block.is_later ^ 1):
                for place in places.values():
                    place.store(zero)
        with f.loop(0, block.depth if in_place else 1, tiles.run) as start:
            sums = Accumulators(f, tiles, tile.rows, x.a_is_signed)
            self._prefetch_groups(moved(tile.point, "k", start))
            for k, words in self._steps(block, tile.column, start, self._run_end(block, start)):
                if block.prefetcher is not None:
                    block.prefetcher.trip(
                        tile.call * ceil_div(min(tiles.block_k, self.k), tiles.step) + k // tiles.step
                    )
                sums.add(lambda row, number, k=k: self._a_word(tile, row, k + number * self.depth), words)  # type: ignore[misc]
            folded = self._corrected(sums, tile, start)
            if in_place:
                for cell, value, scales in folded:
                    places[cell].store(self._scaled_sum(places[cell].load(x.total_type), value, scales))
        if not in_place:
            values = {cell: Variable(value.convert("sext", x.total_type.element)) for cell, value, _ in folded}
            if block.is_later is not None:
                with f.when(block.is_later):
                    for cell, variable in values.items():
                        variable.set(places[cell].load(x.total_type) + variable.get())
            for cell, variable in values.items():
                places[cell].store(variable.get())

    def _a_word(self, tile: _Tile, row: int, k: Index) -> Value:
        point = moved(moved(tile.point, "m", row), "k", k)
        if tile.packed is None:
            return self.x.a_in_place.pointer(point).load(I32).splat(self.lanes)
        return tile.packed.at(*tile.in_packed(point)).load(I32).splat(self.lanes)

    def _prefetch_groups(self, point: Point) -> None:
        """A stream's scales and zero points lie a row apart, where the hardware does not look."""
        if self.row_tiles > 1 or self.tiles.run >= self.k:
            return
        ahead, depth = Index.of(point["k"]) + round_up(_SCALES_AHEAD, self.tiles.run), round_up(self.k, self.tiles.run)
        point = {**moved(point, "n", ahead // depth * self.tiles.block_n), "k": ahead % depth}
        for array in (*self.x.run_scales, self.x.b_zero_point, self.x.b.factor.zero_point):
            if array is not None and array.maps["k"] and array.maps["n"].stride == 1:
                prefetch.prefetch_vectors(array, point, self.tiles.columns)

    def _corrected(self, sums: Accumulators, tile: _Tile, start: Index) -> Iterator[tuple[Cell, Value, list[Value]]]:
        """Each cell's sum over the run, with its scales.

        The byte engines sum raw codes, and ``sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)``.
        """
        x, corner = self.x, moved(tile.point, "k", start)
        read: dict[tuple[int, int | None, int | None], Value] = {}

        def once(array: Array, row: int, vector: int, how: Callable[..., Value]) -> Value:
            key = id(array), row if array.maps["m"] else None, vector if array.maps["n"] else None
            if key not in read:
                read[key] = how(array, moved(moved(corner, "m", row), "n", vector * self.lanes), "n", self.lanes)
            return read[key]

        for cell in sums.cells:
            (row, vector), value = cell, sums[cell]
            if x.a_zero_point is not None:
                column_sum = self._column_sums(tile.column + vector * self.lanes, start).load(self.words)
                value = value - once(x.a_zero_point, *cell, Array.integers) * column_sum
            if x.needs_row_sums:
                assert tile.packed is not None
                row_sum = tile.packed.sum_at(*tile.in_packed(moved(corner, "m", row))).load(I32)
                if x.b_zero_point is None:
                    value = value - (row_sum * x.b.bias).splat(self.lanes)
                else:
                    value = value - (once(x.b_zero_point, *cell, Array.integers) + x.b.bias) * row_sum.splat(self.lanes)
            yield cell, value, [once(scale, *cell, Array.floats) for scale in x.run_scales]

    def _scaled_sum(self, total: Value, value: Value, scales: list[Value]) -> Value:
        if not scales:
            return total + value.convert("sext", total.type.element)
        value = math.prod(scales[:-1], start=value.convert("sitofp", "float"))  # type: ignore[call-overload]
        if dtypes.is_integer(self.problem.dst.dtype):
            return total + value * scales[-1]
        return value.intrinsic("fma", scales[-1], total)

    def _finish_tile(self, point: Point, rows: IndexLike, store: Value, width: int) -> None:
        f, x, tiles = self.f, self.x, self.tiles
        plain = self.n % tiles.columns == 0 and x.dst.maps["n"].run() >= self.lanes and not x.view.n.limits
        together = tiles.columns if plain and len(self.problem.steps) <= 4 else self.lanes
        columns = self._clipped(point["n"], tiles.columns, round_up(self.n, self.lanes))
        with (
            f.loop(0, rows) as row,
            f.when(self._real_row(Index.of(point["m"]) + row)),
            f.loop(0, columns, together) as first,
        ):
            for column in (first + i for i in range(0, together, self.lanes)):
                total = store.load(x.total_type, (row * width + column) * self.total_bytes)
                with f.when(x.extents["batch"].real(f, point["batch"])):
                    x.finish(total, moved(moved(point, "m", row), "n", column))

    def _real_row(self, row: Index) -> Value | None:
        return self.x.extents["m"].real(self.f, row)

    def _add_parts(self, index: Index) -> None:
        f, x, rows = self.f, self.x, self.batch * self.m
        with (
            f.loop(*_share(rows, min(self.tiles.workers, rows), index)) as row,
            f.loop(0, self.n, self.lanes) as column,
        ):
            total = Variable(f.value(0, x.total_type))
            with f.loop(0, self.tiles.parts[2]) as part:
                total.set(
                    total.get()
                    + self._scratch("parts").load(x.total_type, self._totals_offset(part * rows + row, column))
                )
            point = {**x.origin, "batch": row // self.m, "m": row % self.m, "n": column}
            with f.when(self._real_row(row % self.m)), f.when(x.extents["batch"].real(f, point["batch"])):
                x.finish(total.get(), point)


def generate(problem: Product, tiles: Tiles) -> Program:
    return _Generator(problem, tiles).emit()
