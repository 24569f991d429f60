"""The loop nests of a stencil: `slide` gives a result for each window, and `correlate` one for each tap.

Python's ``for`` unrolls, and ``f.loop`` and the ``over_`` functions are loops in the code. Tasks come in three phases:

1. Zero a result whose padding the loops do not write.
2. Slide or correlate.
3. After correlating, add the parts in order.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jdnn.kernels.llvm.codegen.arrays import Extent, Point, moved
from jdnn.kernels.llvm.codegen.epilogue import side_by_side
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, clipped, share
from jdnn.kernels.llvm.codegen.ir import Function, Type, Value, Variable
from jdnn.kernels.llvm.codegen.loop_nest import in_phases, zeroing
from jdnn.kernels.llvm.codegen.prefetch import IN_L3, Footprint, Prefetcher
from jdnn.kernels.llvm.codegen.program import GeneratedKernel, Task
from jdnn.kernels.llvm.codegen.stencil.reductions import Reduction, State, TapPoints, reduction_of
from jdnn.kernels.llvm.codegen.stencil.staging import Arrays
from jdnn.kernels.llvm.codegen.stencil.windows import over_box, over_results, over_taps
from jdnn.kernels.llvm.plan.stencil import CHANNELS, Stencil, stencil_of
from jdnn.kernels.llvm.plan.stencil_tiling import Run, StencilTiles
from jdnn.layouts import ceil_div

_RUN = 256
"""When correlating, an accumulator takes about so many terms in float32 before it is added to a float64 sum."""

Cells = Mapping[tuple[int, int], list[Variable]]
"""The register tile: a reduction's state for each column, or tap, and each vector of channels."""


def slide(f: Function, arrays: Arrays, task: Index) -> None:
    stencil, tiles = arrays.stencil, arrays.tiles
    rows, last = stencil.batch * tiles.bands, len(stencil.slides) - 1
    first, end = share(stencil.outer * tiles.blocks * rows, tiles.tasks, task)

    with f.loop(first, end) as piece:  # a block of channels in a band of rows
        corner = arrays.corner(piece // rows, piece % rows)
        reduction = reduction_of(arrays, corner)
        if tiles.stages_weights:
            with f.when(f.less(piece, first + 1) | f.less(piece % rows, 1)):
                arrays.stage_weights(corner)
        arrays.stage_inputs(corner)

        with over_box(f, _band(stencil, tiles, corner)) as row:
            for run in tiles.runs:  # the left edge, the middle, the right edge
                with f.loop(0, run.tiles) as tile, arrays.over_block(corner, tiles.group) as (channel, group):
                    result = {**corner, **row, last: tile * run.width + run.first, CHANNELS: channel}
                    _prefetch_next_row(reduction, {**result, CHANNELS: corner[CHANNELS]}, run.width, group)
                    cells = _cells(f, reduction, run.width)
                    if run.is_unrolled:
                        with over_taps(f, stencil.slides[:last], row) as (taps, elements):
                            terms = stencil.slides[last].terms(run.first, run.width)
                            for some, (element, column, tap) in itertools.product(_in_turn(stencil, tiles, run), terms):
                                at: Point = {**elements, last: tile * stencil.slides[last].advance(run.width) + element}
                                own = moved(result, last, column)
                                _add(reduction, cells, column, own, at, {**taps, last: tap}, some)
                    else:  # every column of such a tile has the taps of its first
                        with over_taps(f, stencil.slides, result) as (taps, elements):
                            for column in range(run.width):
                                at = moved(elements, last, column * stencil.slides[last].stride)
                                _add(reduction, cells, column, moved(result, last, column), at, taps)
                    _finish_tile(f, reduction, cells, result, run)
        arrays.unstage_result(corner)


def _in_turn(stencil: Stencil, tiles: StencilTiles, run: Run) -> list[range]:
    """The vectors whose taps are unrolled together: all, unless their weights would not fit the registers."""
    held = tiles.vectors * (run.width + min(run.width, stencil.slides[-1].taps))
    if stencil.reduction != "convolve" or held < tiles.isa.registers:
        return [range(tiles.vectors)]
    return [range(vector, vector + 1) for vector in range(tiles.vectors)]


def _prefetch_next_row(reduction: Reduction, result: Point, width: int, group: Index) -> None:
    """Each group of channels fetches a share of the pixels that the tile below will need, if they lie end to end.

    A tile steps from pixel to pixel, which the hardware does not follow.
    """
    stencil, tiles = reduction.stencil, reduction.tiles
    if len(stencil.slides) != 2 or any(along.spread > 1 for along in stencil.slides):
        return
    down, across = stencil.slides
    below = moved(result, 0, 1)
    lowest = {**below, 0: down.place(below[0], down.taps - 1), 1: across.place(below[1], 0)}
    rows = [(reduction.src.data, moved(lowest, 0, -i), across.stride) for i in range(min(down.stride, down.taps))]
    for array, first, stride in (*rows, (reduction.dst, below, 1)):
        is_dense = array.maps[1].stride == tiles.block and array.maps[0].stride and array.bits >= 8
        if is_dense and array.memory.nbytes > IN_L3 and array.memory.slot not in tiles.staged:
            pixels = Footprint(width * stride * tiles.block * array.bits // 8)
            Prefetcher(array.pointer(first), pixels, ceil_div(tiles.block, tiles.group)).fetch(group)


def correlate(f: Function, arrays: Arrays, task: Index) -> None:
    """One block of channels, over one part of the batch's bands. The tile holds the taps of a row of the window."""
    stencil, tiles = arrays.stencil, arrays.tiles
    last, part, block = len(stencil.slides) - 1, task % tiles.parts, task // tiles.parts
    along, is_unrolled = stencil.slides[last], tiles.runs[0].is_unrolled
    held, looped = (along.taps, stencil.slides[:last]) if is_unrolled else (1, stencil.slides)
    first, end = share(stencil.batch * tiles.bands, tiles.parts, part)

    wide = Type("double", tiles.lanes)
    with f.loop(0, _vectors_in_block(tiles) * stencil.taps) as i:
        _partial_sum(arrays, task, Index(), dict.fromkeys(range(last), 0) | {last: i}).store(f.value(0, wide))

    with f.loop(first, end) as band:
        corner = arrays.corner(block, band)
        reduction, box = reduction_of(arrays, corner), _band(stencil, tiles, corner)
        arrays.stage_inputs(corner)

        with arrays.over_block(corner, tiles.group) as (channel, group), over_box(f, _window(looped)) as taps:
            origin, cells = {**corner, CHANNELS: channel}, _cells(f, reduction, held * tiles.sets)
            terms, flush = f.variable(f.value(0)), functools.partial(_flush, arrays, cells, held, task, group, taps)
            with over_results(f, looped, taps, [*box, (0, along.count)][: len(looped)]) as (row, elements):
                for run in tiles.runs if is_unrolled else ():
                    with f.loop(0, run.tiles) as tile:
                        for element, column, tap in along.terms(run.first, run.width):
                            result = {**origin, **row, last: tile * run.width + run.first + column}
                            at = {**elements, last: tile * along.advance(run.width) + element}
                            _add(reduction, cells, column % tiles.sets * held + tap, result, at, {})
                        if run.tiles * run.width > _RUN:
                            with _every_run(f, terms, ceil_div(run.width, tiles.sets)):
                                flush()
                if not is_unrolled:
                    _add(reduction, cells, 0, {**origin, **row}, elements, {})
                with _every_run(f, terms, ceil_div(along.count, tiles.sets) if is_unrolled else 1):
                    flush()
            flush()


@contextmanager
def _every_run(f: Function, terms: Variable, more: int) -> Iterator[None]:
    """Counts so many `more` terms. The body runs, and the count restarts, when a run is full."""
    terms.set(terms.get() + more)
    with f.when(terms.get() >= _RUN):
        terms.set(f.value(0))
        yield


def _flush(arrays: Arrays, cells: Cells, held: int, task: Index, group: Index, taps: Point) -> None:
    """Adds the accumulators of the `held` taps to the task's partial sums, and clears them."""
    tiles, last = arrays.tiles, len(arrays.stencil.slides) - 1
    for tap in range(held):
        for vector in range(tiles.vectors):
            variables = [cells[i * held + tap, vector][0] for i in range(tiles.sets)]
            first, *more = (variable.get() for variable in variables)
            total = sum(more, first).to("double")
            pointer = _partial_sum(arrays, task, group * tiles.vectors + vector, {last: tap, **taps})
            pointer.store(pointer.load(total.type) + total)
            for variable in variables:
                variable.set(first.like(0))


def _add_parts(f: Function, arrays: Arrays, block: Index) -> None:
    stencil, tiles = arrays.stencil, arrays.tiles
    corner, type = arrays.corner(block, 0), Type("double", tiles.lanes)
    reduction = reduction_of(arrays, corner)
    with (
        arrays.over_block(corner, tiles.group) as (channel, group),
        f.loop(0, tiles.vectors) as vector,
        over_box(f, _window(stencil.slides)) as taps,
    ):
        total = f.variable(f.value(0, type))
        with f.loop(0, tiles.parts) as part:
            pointer = _partial_sum(arrays, block * tiles.parts + part, group * tiles.vectors + vector, taps)
            total.set(total.get() + pointer.load(type))
        _store(reduction, ((total.get().to("float"),), {**corner, **taps, CHANNELS: channel + vector * tiles.lanes}))


def _partial_sum(arrays: Arrays, task: Index, vector: Index, taps: Point) -> Value:
    """Each task of `correlate` has its own, at the start of the scratch."""
    tiles, index = arrays.tiles, task * _vectors_in_block(arrays.tiles) + vector
    for axis, along in enumerate(arrays.stencil.slides):
        index = index * along.taps + taps[axis]
    return arrays.task.scratch.at(index * tiles.lanes * 8)


def _vectors_in_block(tiles: StencilTiles) -> int:
    return ceil_div(tiles.block, tiles.group) * tiles.vectors


def _window(slides: Any) -> list[tuple[IndexLike, IndexLike]]:
    return [(0, along.taps) for along in slides]


def _band(stencil: Stencil, tiles: StencilTiles, corner: Point) -> list[tuple[IndexLike, IndexLike]]:
    """The results of a piece along each spatial axis but the last."""
    first, *others, _ = stencil.slides
    height = tiles.band if stencil.dst.slot in tiles.staged else clipped(corner[0], tiles.band, first.count)
    return [(corner[0], corner[0] + height), *((0, along.count) for along in others)]


def _cells(f: Function, reduction: Reduction, width: int) -> Cells:
    vectors = range(reduction.tiles.vectors)
    return {(i, vector): [f.variable(x) for x in reduction.start()] for i in range(width) for vector in vectors}


def _add(
    reduction: Reduction,
    cells: Cells,
    column: int,
    result: Point,
    element: Point,
    taps: Point,
    some: range | None = None,
) -> None:
    """One tap, for `some` or all vectors of one column of the tile."""
    slides, tiles = reduction.stencil.slides, reduction.tiles
    if reduction.stencil.transposed:
        taps = {axis: slides[axis].taps - 1 - Index.of(tap) for axis, tap in taps.items()}
    for vector in some or range(tiles.vectors):
        at, variables = moved(result, CHANNELS, vector * tiles.lanes), cells[column, vector]
        state = reduction.add(tuple(x.get() for x in variables), TapPoints(at, {**at, **element}, {**at, **taps}))
        for variable, value in zip(variables, state, strict=True):
            variable.set(value)


def _finish_tile(f: Function, reduction: Reduction, cells: Cells, result: Point, run: Run) -> None:
    """A short epilogue is repeated for each accumulator. A long one is a loop, over a copy of the tile."""
    tiles, last = reduction.tiles, len(reduction.stencil.slides) - 1

    def point(column: IndexLike, vector: IndexLike) -> Point:
        return moved(moved(result, last, column), CHANNELS, vector * tiles.lanes)

    if tiles.takes_registers:
        for cell, variables in cells.items():
            _store(reduction, (tuple(x.get() for x in variables), point(*cell)))
        return
    types = [variable.type for variable in cells[0, 0]]
    copies = [f.allocate(f"[{len(cells)} x {type}]") for type in types]

    def places(column: IndexLike, vector: IndexLike) -> list[Value]:
        return [
            copy.at((column * tiles.vectors + vector) * (type.lanes * type.element_bits // 8))
            for copy, type in zip(copies, types, strict=True)
        ]

    for cell, variables in cells.items():
        for place, variable in zip(places(*cell), variables, strict=True):
            place.store(variable.get())

    def copied(cell: tuple[Index, int]) -> tuple[State, Point]:
        return tuple(place.load(type) for place, type in zip(places(*cell), types, strict=True)), point(*cell)

    for some in side_by_side(f, run.width, (run.width, tiles.vectors), reduction.chains):
        _store(reduction, *map(copied, some))


def _store(reduction: Reduction, *results: tuple[State, Point]) -> None:
    tiles, dst = reduction.tiles, reduction.dst
    is_staged = dst.memory.slot in tiles.staged
    for bits, (_, point) in zip(reduction.finish_all(results), results, strict=True):
        if tiles.written > reduction.stencil.channels:  # the padding of a block of channels
            bits = dst.extents[CHANNELS].real(bits.f, point[CHANNELS], tiles.lanes).select(bits, 0)  # type: ignore[union-attr]
        dst.write(point, CHANNELS, bits, Extent(tiles.reach if is_staged else tiles.written, tiles.reach))


def generate(problem: Any, tiles: StencilTiles) -> GeneratedKernel:
    stencil = stencil_of(problem)
    task = Task(len(problem.inputs) + (stencil.layer is not None), tiles.isa)
    correlates = stencil.reduction == "correlate"
    sums = math.prod((tiles.tasks, _vectors_in_block(tiles), stencil.taps, tiles.lanes, 8)) * correlates
    arrays, bind = Arrays(task, stencil, tiles, ceil_div(sums, 64) * 64), functools.partial
    phases = (
        [zeroing(task, stencil.dst)] * tiles.zeroes,
        [(tiles.tasks, bind(correlate if correlates else slide, task.f, arrays))],
        [(stencil.outer * tiles.blocks, bind(_add_parts, task.f, arrays))] * correlates,
    )
    return in_phases(task, phases, tiles.workers, arrays.scratch_bytes)
