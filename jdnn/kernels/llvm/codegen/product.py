"""The CPU kernel of all products: the loop nest round the register tile.

::

    phase 0   zero a padded result; pack A, if it is shared
    phase 1   for each of a task's blocks of B, by columns and then along k:
                  pack the block, if it is packed
                  for each strip of rows (packed here, if not shared), each row tile, each panel of columns:
                      for each run along k: accumulate its steps in registers, fold them into the totals
                      after the last block, take the totals through the epilogue
    phase 2   if k was split: add the parts in order, and take them through the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Callable

from jdnn.kernels.llvm.codegen import prefetch
from jdnn.kernels.llvm.codegen.arrays import Point, moved
from jdnn.kernels.llvm.codegen.dots import Dots
from jdnn.kernels.llvm.codegen.finishing import Finisher
from jdnn.kernels.llvm.codegen.grid import Block, Grid, Tile, Totals, clipped, share
from jdnn.kernels.llvm.codegen.index import Index, ceil_div, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import I8, Type, Variable
from jdnn.kernels.llvm.codegen.microkernel import Microkernel
from jdnn.kernels.llvm.codegen.operands import Operands
from jdnn.kernels.llvm.codegen.prefetch import Footprint, Prefetcher
from jdnn.kernels.llvm.codegen.program import Program, Task
from jdnn.kernels.llvm.plan.engines import panel_width
from jdnn.kernels.llvm.plan.tiling import Tiles
from jdnn.kernels.problem import RESULT, Product
from jdnn.layouts import round_up

_ZEROED_PER_TASK = 256 << 10
_PACKED_PER_TASK = 64 << 10
_TASKS_PER_WORKER = 32
"""Beyond so many, a task takes several pieces: claiming one costs more than a tiny product of a batch."""
_CACHED_RESULT = 512 << 10


class _Generator:
    def __init__(self, problem: Product, tiles: Tiles) -> None:
        self.problem, self.tiles, self.lanes = problem, tiles, tiles.isa.lanes
        self.task = Task(len(problem.inputs) + (problem.layer is not None))
        self.f, self.x = self.task.f, Operands(problem, tiles, self.task)
        self.grid = Grid(self.x)
        self.packed_rows = round_up(max(1, _PACKED_PER_TASK // self.x.a_depth), 16)

    def emit(self) -> Program:
        f, tiles, grid, dst = self.f, self.tiles, self.grid, self.problem.dst
        stages: list[tuple[int, Callable[[Index], None]]] = [
            (ceil_div(dst.nbytes, _ZEROED_PER_TASK) * dst.is_padded, self._zero_result),
            (grid.batch * ceil_div(grid.m, self.packed_rows) * (tiles.a_source == "shared"), self._pack_shared),
            (grid.batch * math.prod(tiles.parts), self._multiply),
            (min(tiles.workers, grid.batch * grid.m) * grid.splits_k, self._add_parts),
        ]
        first, tasks = 0, [min(count, _TASKS_PER_WORKER * tiles.workers) for count, _ in stages]
        for own, (count, stage) in zip(tasks, stages, strict=True):
            if count:
                with f.when(f.less(self.task.index, first + own)):
                    task = f.index(f.value(self.task.index) - first) if own > 1 else Index()
                    with f.loop(*share(count, own, task)) as piece:
                        stage(piece)
                    f.ret()
            first += own
        zeroing, packing, multiplying, adding = tasks
        return Program(self.task.module, (zeroing + packing, multiplying, adding), tiles.workers, grid.scratch_bytes)

    def _zero_result(self, index: Index) -> None:
        f, result, size = self.f, self.task.buffer(RESULT), self.problem.dst.nbytes
        start, whole = index * _ZEROED_PER_TASK, size - size % 32
        with f.loop(start, minimum(start + _ZEROED_PER_TASK, whole), 32) as offset:
            result.store(f.value(0, Type("i8", 32)), offset)
        with f.loop(maximum(start, whole), minimum(start + _ZEROED_PER_TASK, size)) as offset:
            result.store(f.value(0, I8), offset)

    def _pack_shared(self, index: Index) -> None:
        grid, rows = self.grid, self.packed_rows
        batch, row = index // ceil_div(grid.m, rows), index % ceil_div(grid.m, rows) * rows
        corner = {**self.x.origin, "batch": batch, "m": row, "k": 0}
        self.x.a.pack(grid.shared_a(batch), corner, minimum(grid.m - row, rows), self.x.a_depth)

    def _multiply(self, index: Index) -> None:
        f, tiles, grid = self.f, self.tiles, self.grid
        m_parts, n_parts, k_parts = tiles.parts
        k_part, n_part, m_part = index % k_parts, index // k_parts % n_parts, index // (k_parts * n_parts) % m_parts
        batch = index // math.prod(tiles.parts) if grid.batch > 1 else Index()
        first_tile, end_tile = share(grid.row_tiles, m_parts, m_part)
        first_k, end_k = share(grid.k_blocks, k_parts, k_part)
        with f.loop(*share(grid.n_blocks, n_parts, n_part)) as n_block, f.loop(first_k, end_k) as k_block:
            corner = {**self.x.origin, "batch": batch, "n": grid.first_column(n_block), "k": k_block * tiles.block_k}
            block = Block(
                corner,
                depth=clipped(corner["k"], tiles.block_k, round_up(grid.k, tiles.step)),
                width=clipped(corner["n"], tiles.block_n, round_up(grid.n, tiles.columns)),
                is_later=f.less(first_k, k_block) if grid.k_blocks > 1 else None,
                is_last=f.less(end_k - 2, k_block) if grid.k_blocks > 1 else None,
                prefetchers=self._prefetchers(corner, k_block, n_block),
            )
            kernel = Dots(grid, block) if tiles.b_source == "dots" else Microkernel(grid, block)
            totals = None
            if grid.splits_k:
                totals = grid.part_totals(k_part, batch).starting(0, corner["n"])
            elif grid.k_blocks > 1:
                totals = grid.task_totals().starting(0 - grid.first_row(first_tile), 0)
            self._row_tiles(kernel, first_tile, end_tile, totals)

    def _prefetchers(self, corner: Point, k_block: Index, n_block: Index) -> list[Prefetcher]:
        """Panels that are read once are each fetched a fixed way ahead; else the next block is, during this one."""
        tiles, grid, data = self.tiles, self.grid, self.x.b.factor.data
        depth, calls = min(tiles.block_k, grid.k), grid.row_tiles // tiles.parts[0] * (tiles.block_n // tiles.columns)
        if tiles.b_source == "dots" and grid.row_tiles == 1:
            return []
        width = min(panel_width(self.x.view), tiles.block_n) if calls == 1 else tiles.block_n
        # The hardware alone keeps up with four streams, or one of 32-bit values, and a prefetch would only slow it.
        followed = tiles.block_n >= 4 * width or (grid.m <= 2 and data.bits == 32)
        if grid.k_blocks * grid.n_blocks == 1 or (followed and tiles.b_source != "rows"):
            return []
        if calls == 1 and (panel := Footprint.of(data, {"k": depth, "n": width})) and panel.count == 1:
            starts = (data.pointer(moved(corner, "n", n)) for n in range(0, tiles.block_n, width))
            ahead = prefetch.DISTANCE if panel.size >= 4 * prefetch.DISTANCE else panel.size * tiles.block_n // width
            return [Prefetcher(start.at(ahead), panel, 1) for start in starts]
        footprint = Footprint.of(data, {"k": depth, "n": tiles.block_n})
        if footprint is None or (grid.row_tiles == 1 and footprint.count > 1):  # the hardware follows long rows
            return []
        following = k_block + 1
        k, n = following % grid.k_blocks * tiles.block_k, (n_block + following // grid.k_blocks) * tiles.block_n
        return [Prefetcher(data.pointer({**corner, "k": k, "n": n}), footprint, calls)]

    def _row_tiles(self, kernel: Microkernel | Dots, first_tile: Index, end_tile: Index, totals: Totals | None) -> None:
        f, tiles, grid, block = self.f, self.tiles, self.grid, kernel.block
        strip = tiles.strip if tiles.a_source == "strips" else 1
        with f.loop(first_tile, end_tile, strip) as first:
            end = first + 1 if strip == 1 else minimum(first + strip, end_tile)
            packed = grid.shared_a(block.corner["batch"]) if tiles.a_source == "shared" else None
            if tiles.a_source == "strips":
                top = grid.first_row(first)
                packed = grid.strip(top, block.corner["k"])
                self.x.a.pack(packed, {**block.corner, "m": top}, grid.first_row(end) - top, block.depth)
            with f.loop(first, end) as tile, f.loop(0, block.width, tiles.columns) as column:
                row = grid.first_row(tile)
                point = {**moved(block.corner, "n", column), "m": row}
                call = (tile - first_tile) * (tiles.block_n // tiles.columns) + column // tiles.columns
                self._prefetch_next(block, point, column)
                own = grid.tile_totals() if totals is None else totals.starting(row, column)
                finisher = Finisher(grid, point, own)
                for rows, applies in grid.heights(tile):
                    with f.when(applies):
                        if isinstance(kernel, Microkernel) and finisher.takes_registers:
                            finisher.from_registers(kernel.totals(Tile(point, column, rows, call, packed)))
                        else:
                            kernel.multiply(Tile(point, column, rows, call, packed), own)
                if not grid.splits_k:
                    with f.when(block.is_last):
                        finisher.from_memory(grid.first_row(tile + 1) - row)

    def _prefetch_next(self, block: Block, point: Point, column: Index) -> None:
        """Before a tile: a share of the next rows of A, and the next tile's lines of a result too large for L2."""
        tiles, x, panels = self.tiles, self.x, self.tiles.block_n // self.tiles.columns
        if tiles.a_source != "shared" and tiles.strip == 1 and panels >= 4:
            footprint = Footprint.of(x.a_in_place, {"m": tiles.rows, "k": min(tiles.block_k, self.grid.k)})
            if footprint is not None:
                following = x.a_in_place.pointer(moved(point, "m", tiles.rows))
                Prefetcher(following, footprint, panels).fetch(column // tiles.columns)
        if x.dst.memory.nbytes > _CACHED_RESULT and x.dst.maps["n"].run() >= tiles.columns and not self.grid.splits_k:
            ahead = tiles.columns * min(panels - 1, 4, ceil_div(256, tiles.block_k))
            with self.f.when(block.is_last):
                for row in range(tiles.rows):
                    prefetch.prefetch_vectors(x.dst, moved(moved(point, "m", row), "n", ahead), tiles.columns)

    def _add_parts(self, index: Index) -> None:
        f, x, grid = self.f, self.x, self.grid
        rows = grid.batch * grid.m
        with f.loop(*share(rows, min(self.tiles.workers, rows), index)) as row, f.loop(0, grid.n, self.lanes) as column:
            total = Variable(f.value(0, x.total_type))
            with f.loop(0, self.tiles.parts[2]) as part:
                total.set(total.get() + grid.part_totals(part, 0).at(row, column).load(x.total_type))
            x.finish(total.get(), {**x.origin, "batch": row // grid.m, "m": row % grid.m, "n": column})


def generate(problem: Product, tiles: Tiles) -> Program:
    return _Generator(problem, tiles).emit()
