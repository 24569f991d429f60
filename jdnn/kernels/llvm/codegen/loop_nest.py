"""The CPU kernel of all products: `multiply` is the loop nest round the micro-kernel.

Its tasks come in three phases, each of which waits for the one before:

1. Zero a padded result. Pack A, if all tasks share it.
2. Multiply.
3. If K was split, add the parts in order and take them through the epilogue.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from jdnn.kernels.llvm.codegen import lookahead
from jdnn.kernels.llvm.codegen.arrays import Array, Point, moved
from jdnn.kernels.llvm.codegen.band import WindowedA
from jdnn.kernels.llvm.codegen.grid import Block, Share, Tile
from jdnn.kernels.llvm.codegen.index import Index, clipped, maximum, minimum, share
from jdnn.kernels.llvm.codegen.ir import I8, Function, Type
from jdnn.kernels.llvm.codegen.parts import Parts, assemble
from jdnn.kernels.llvm.codegen.program import GeneratedKernel, Task
from jdnn.kernels.llvm.codegen.rows import QuantizedRows
from jdnn.kernels.llvm.codegen.scratch import PackedA, Sums
from jdnn.kernels.llvm.plan import threads
from jdnn.kernels.llvm.plan.blocking import Tiles
from jdnn.kernels.llvm.plan.gemm import Gemm
from jdnn.kernels.problem import RESULT, Memory, Product
from jdnn.layouts import ceil_div, round_up

Stage = tuple[int, Callable[[Index], None]]
"""A count of pieces, and what emits the code for one of them."""

_ZEROED_PER_TASK = 256 << 10
_PACKED_PER_TASK = 64 << 10


def multiply(f: Function, parts: Parts, work: Share) -> None:
    """One task's share of the product. The loops have the names that BLIS gives them."""
    grid, tiles, microkernel, epilogue = parts.grid, parts.grid.tiles, parts.microkernel, parts.epilogue
    first_tile, end_tile = work.row_tiles
    strip = tiles.strip if tiles.a_packing == "strips" else 1

    microkernel.set_up()
    with f.loop(*work.n_blocks) as jc, f.loop(*work.k_blocks) as pc:  # a KC x NC block of B, for L2
        block = _block(f, parts, work, jc, pc)
        b = microkernel.pack_b(replace(parts.b, corner=block.corner), block)
        c_of_block = _c_between_blocks(parts, work, block)
        through_window = _window_on_a(f, parts, work, block, jc, pc)
        overflow = parts.overflow
        if overflow is not None and through_window is not None:
            overflow = replace(overflow, a=through_window.floats)

        with f.loop(first_tile, end_tile, strip) as ic:  # a strip of MC x KC of A, for L1
            end = ic + 1 if strip == 1 else minimum(ic + strip, end_tile)
            a = through_window or _strip_of_a(parts, block, grid.first_row(ic), grid.first_row(end))

            with f.loop(ic, end) as ir, f.loop(0, block.width, tiles.nr) as jr:  # an MR x NR tile, for the registers
                row = grid.first_row(ir)
                point = {**moved(block.corner, "n", jr), "m": row}
                number = grid.turn(ir - first_tile) * (tiles.nc // tiles.nr) + jr // tiles.nr
                lookahead.next_rows_of_a(grid, parts.a, point, jr)
                lookahead.for_epilogue(grid, epilogue.vector.arrays, block, point)
                if parts.band is not None and parts.band.is_streamed:
                    lookahead.next_band(grid, parts.band.src, point, block)
                c = parts.scratch.c_of_tile() if c_of_block is None else c_of_block.starting(row, jr)
                is_edge = epilogue.is_edge(point)

                for rows in grid.heights:  # the micro-kernel, for MR rows or for one less
                    with f.when(grid.has_height(f, ir, rows)):
                        tile = Tile(point, jr, rows, number)
                        if epilogue.takes_registers:
                            sums = microkernel.in_registers(a, b, block, tile, c.type)
                            epilogue.from_registers(sums, c, point, is_edge)
                        else:
                            microkernel.add_to(c, a, b, block, tile)

                if tiles.split_k == 1:
                    with f.when(block.is_last):
                        height = grid.first_row(ir + 1) - row
                        epilogue.from_memory(c, point, height, is_edge)
                        if overflow is not None:
                            overflow.check_tile(c, point, height, tiles.nr)
    microkernel.tear_down()


def _block(f: Function, parts: Parts, work: Share, jc: Index, pc: Index) -> Block:
    grid, tiles, (first, end), b = parts.grid, parts.grid.tiles, work.k_blocks, parts.b
    k, depth = grid.k_range(pc)
    corner: Point = {**parts.origin, "batch": work.batch, "n": grid.first_column(jc), "k": k}
    return Block(
        corner,
        depth=depth,
        width=clipped(corner["n"], tiles.nc, round_up(grid.n, tiles.nr)),
        is_later=f.less(first, pc) if grid.k_blocks > 1 else None,
        is_last=f.less(end - 2, pc) if grid.k_blocks > 1 else None,
        prefetchers=parts.microkernel.prefetchers(b, corner, pc, jc),
    )


def _c_between_blocks(parts: Parts, work: Share, block: Block) -> Sums | None:
    """Where the block's columns of C wait for the rest of K, by row of the whole product; None if there is no rest."""
    if parts.grid.tiles.split_k > 1:
        return parts.scratch.c_of_split(work.k_part, work.batch).starting(0, block.corner["n"])
    if parts.grid.k_blocks > 1:
        return parts.scratch.c_of_task().starting(0 - parts.grid.first_row(work.row_tiles[0]), 0)
    return None


def _window_on_a(f: Function, parts: Parts, work: Share, block: Block, jc: Index, pc: Index) -> WindowedA | None:
    """In a convolution, all the task's rows."""
    if parts.band is None:
        return None
    is_first = f.less(jc + pc, work.n_blocks[0] + work.k_blocks[0] + 1)
    top, bottom = map(parts.grid.first_row, work.row_tiles)
    return parts.band.for_block(block, top, bottom, is_first)


def _strip_of_a(parts: Parts, block: Block, top: Index, bottom: Index) -> Array | PackedA:
    """The rows from `top` to `bottom`, packed now if each task packs its own."""
    packing = parts.grid.tiles.a_packing
    if packing == "none":
        return parts.a
    if packing == "shared":
        return parts.scratch.shared_a(block.corner["batch"])
    strip = parts.scratch.strip_of_a(top, block.corner["k"])
    parts.microkernel.pack_a(strip, {**block.corner, "m": top}, bottom - top, block.depth)
    return strip


def _zero_result(task: Task, size: int, piece: Index) -> None:
    f, result, start, whole = task.f, task.buffer(RESULT), piece * _ZEROED_PER_TASK, size - size % 32
    with f.loop(start, minimum(start + _ZEROED_PER_TASK, whole), 32) as offset:
        result.store(f.value(0, Type("i8", 32)), offset)
    with f.loop(maximum(start, whole), minimum(start + _ZEROED_PER_TASK, size)) as offset:
        result.store(f.value(0, I8), offset)


def _pack_shared_a(parts: Parts, rows: int, piece: Index) -> None:
    pieces = ceil_div(parts.grid.m, rows)
    batch, row = piece // pieces, piece % pieces * rows
    packed, corner = parts.scratch.shared_a(batch), {**parts.origin, "batch": batch, "m": row, "k": 0}
    parts.microkernel.pack_a(packed, corner, minimum(parts.grid.m - row, rows), packed.format.depth)


def _add_split_k(f: Function, parts: Parts, pieces: int, piece: Index) -> None:
    grid, type = parts.grid, parts.scratch.sum_type
    with f.loop(*share(grid.batch * grid.m, pieces, piece)) as row, f.loop(0, grid.n, type.lanes) as column:
        total = f.variable(f.value(0, type))
        with f.loop(0, grid.tiles.split_k) as part:
            total.set(total.get() + parts.scratch.c_of_split(part, 0).at(row, column).load(type))
        point = {**parts.origin, "batch": row // grid.m, "m": row % grid.m, "n": column}
        parts.epilogue.vector.store((total.get(), point))
        if parts.overflow is not None:
            parts.overflow.check(total.get(), point)


def zeroing(task: Task, dst: Memory, has_holes: bool = False) -> Stage:
    pieces = ceil_div(dst.nbytes, _ZEROED_PER_TASK) * (dst.is_padded or has_holes)
    return pieces, functools.partial(_zero_result, task, dst.nbytes)


def _packing(parts: Parts) -> Stage:
    grid, rows = parts.grid, round_up(max(1, _PACKED_PER_TASK // parts.scratch.a_depth), 16)
    if isinstance(parts.microkernel.packer.source, QuantizedRows):  # dear enough to share out even a few rows
        rows = min(rows, ceil_div(grid.m, 2 * grid.tiles.workers))
    pieces = grid.batch * ceil_div(grid.m, rows) * (grid.tiles.a_packing == "shared")
    return pieces, functools.partial(_pack_shared_a, parts, rows)


def multiplying(f: Function, parts: Parts) -> Stage:
    return parts.grid.tasks, lambda piece: multiply(f, parts, parts.grid.share(piece))


def adding(f: Function, parts: Parts) -> Stage:
    grid = parts.grid
    adders = min(grid.tiles.workers, grid.batch * grid.m)
    return adders * (grid.tiles.split_k > 1), functools.partial(_add_split_k, f, parts, adders)


def in_phases(task: Task, phases: Sequence[Sequence[Stage]], workers: int, scratch_bytes: int) -> GeneratedKernel:
    """Divides the pieces of each stage of the three `phases` among tasks."""
    f, first, ends = task.f, 0, []
    for stages in phases:
        for pieces, stage in stages:
            if count := threads.coalesced(pieces, workers):
                with f.when(f.less(task.index, first + count)):
                    index = f.index(f.value(task.index) - first) if count > 1 else Index()
                    with f.loop(*share(pieces, count, index)) as piece:
                        stage(piece)
                    f.ret()
            first += count
        ends.append(first)
    return GeneratedKernel(task.module, (ends[0], ends[1] - ends[0], ends[2] - ends[1]), workers, scratch_bytes)


def generate(problem: Product, tiles: Tiles) -> GeneratedKernel:
    task = Task(len(problem.inputs) + (problem.layer is not None), tiles.isa)
    parts = assemble(task, problem, Gemm.of(problem, tiles.swapped), tiles)
    phases = [zeroing(task, problem.dst), _packing(parts)], [multiplying(task.f, parts)], [adding(task.f, parts)]
    return in_phases(task, phases, tiles.workers, parts.scratch.nbytes)
