"""The CPU kernel of reorder and shuffle.

Vectors run along dst's fastest axis. A tile spans that axis and a second one: src's fastest if that is another,
and the tile is then transposed in registers; else dst's next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jdnn import dtypes
from jdnn.dtypes import DType
from jdnn.kernels.addressing import CopyAxis, IndexMap, copy_axes
from jdnn.kernels.llvm import elements
from jdnn.kernels.llvm.arrays import Array, Extent, Point, moved
from jdnn.kernels.llvm.index import Index, ceil_div, maximum, minimum
from jdnn.kernels.llvm.ir import Value, Variable
from jdnn.kernels.llvm.isa import Isa, Machine
from jdnn.kernels.llvm.prefetch import Footprint, Prefetcher
from jdnn.kernels.llvm.program import Program, Task
from jdnn.kernels.problem import Copy, Memory, Plan
from jdnn.layouts import round_up

_TILE_ELEMENTS = 4096
_TASK_BYTES = 128 << 10
_UNCACHED_BYTES = 16 << 20
_LINE = 16
"""Elements of 32 bits in a cache line."""
_SMALL = 2048
"""Below so many elements XLA's loop, fused with its neighbours, beats a call."""


@dataclass(frozen=True)
class CopyTiles:
    """Tiles of `height` along the loop `across`, by `width` along the last loop.

    Attributes:
        dtype: What is converted to. Where 4-bit values do not pair up along one axis, the kernel's own result has
            a byte for each, and they are packed afterwards.
    """

    isa: Isa
    dtype: DType
    lanes: int
    across: int
    height: int
    width: int
    transposes: bool
    tasks: int
    workers: int

    def __str__(self) -> str:
        how = "transposed" if self.transposes else "copied"
        return f"{self.isa.name}, tiles of {self.height}x{self.width} {how}, {self.tasks} tasks"


def _loops(problem: Copy) -> tuple[CopyAxis, ...]:
    loops = copy_axes(problem)
    return loops if len(loops) > 1 else (CopyAxis(1, 1, (IndexMap(),) * len(problem.memories)), *loops)


def plan(problem: Copy, isa: Isa, machine: Machine) -> Plan:
    src, dst = problem.src.data, problem.dst.data
    dtype = dst.dtype
    if dtype in dtypes.PACKED and dst.layout.blocks and dst.layout.blocks[-1][1] % 2:
        problem = replace(problem, dst=replace(problem.dst, data=replace(dst, dtype=dtypes.U8)))
    *others, last = loops = _loops(problem)
    src_run, dst_run = last.maps[0].run(), last.maps[-1].run()
    fastest = next((i for i, loop in enumerate(others) if loop.maps[0].run() % 4 == 0 and loop.size >= 4), None)
    transposes = src_run == 1 and fastest is not None
    across = fastest if transposes and fastest is not None else len(others) - 1
    lanes = isa.lanes if src_run < 4 or dtypes.bits(dst.dtype) == 32 else max(isa.lanes, _LINE)
    lanes = min(lanes, max(4, 1 << (last.padded - 1).bit_length()))
    if transposes:
        width = min(max(dst_run, _LINE), 4 * _LINE)
    else:
        # A gather reads each line of src several times, from all along the axis.
        width = _TILE_ELEMENTS if min(src_run, dst_run) >= 4 * _LINE or src_run == 1 else 16 * _LINE
    width = min(round_up(width, lanes), round_up(last.padded, lanes))
    height = max(_TILE_ELEMENTS // width, _LINE if src_run == 1 else 1)
    height = min(round_up(height, 4), round_up(loops[across].padded, 4 if transposes else 1))
    tasks = min(ceil_div(src.nbytes + dst.nbytes, 2 * _TASK_BYTES), 16 * machine.threads)
    tiles = CopyTiles(isa, dtype, lanes, across, height, width, transposes, tasks, min(tasks, machine.threads))
    small = math.prod(problem.sizes) < _SMALL
    return Plan(problem, tiles, "the copy is too small to be worth a call" if small else None)


class _Generator:
    def __init__(self, problem: Copy, tiles: CopyTiles) -> None:
        self.problem, self.tiles, self.task = problem, tiles, Task(len(problem.inputs))
        self.f, self.loops = self.task.f, _loops(problem)
        self.last = len(self.loops) - 1
        self.steps = {self.last: tiles.lanes, tiles.across: 4 if tiles.transposes else 1}
        reaches = [self._reach(axis) for axis in range(len(self.loops))]
        self.values = {i: Extent(loop.size, reaches[i]) for i, loop in enumerate(self.loops)}
        self.stored = {i: Extent(loop.padded, reaches[i]) for i, loop in enumerate(self.loops)}
        self.arrays = {
            memory: Array(
                self.task.buffer(memory.slot), memory, {a: x.maps[i] for a, x in enumerate(self.loops)}, self.values
            )
            for i, memory in enumerate(problem.memories)
        }
        self.arrays[problem.dst.data] = replace(self.arrays[problem.dst.data], bypasses_cache=self._streams_out())

    def _streams_out(self) -> bool:
        """Whether the result is too large to stay in cache, and is written a whole cache line at a time."""
        dst, (*others, along) = self.problem.dst.data, (loop.maps[-1] for loop in self.loops)
        line = 32 * _LINE // dtypes.bits(dst.dtype)
        strides = [term.stride for index_map in others for term in index_map.terms]
        lengths = [self.tiles.width, along.run(), *strides, *(term.stride for term in along.terms[1:])]
        src_run = self.loops[-1].maps[0].run()
        in_order = self.tiles.transposes or src_run >= 4 * _LINE or (src_run >= self.tiles.lanes and line == _LINE)
        return dst.nbytes >= _UNCACHED_BYTES and in_order and all(length % line == 0 for length in lengths)

    def _overlaps(self, axis: int) -> bool:
        """Whether a short last step can instead start early, and write some elements twice."""
        loop = self.loops[axis]
        whole_bytes = not any(memory.dtype in dtypes.PACKED for memory in self.problem.memories)
        return whole_bytes and loop.padded >= self.steps.get(axis, 1) and all(m.stride is not None for m in loop.maps)

    def _reach(self, axis: int) -> int:
        padded = self.loops[axis].padded
        return padded if self._overlaps(axis) else round_up(padded, self.steps.get(axis, 1))

    def _start(self, axis: int, index: Index) -> Index:
        padded, step = self.loops[axis].padded, self.steps[axis]
        return minimum(index, padded - step) if padded % step and self._overlaps(axis) else index

    def emit(self) -> Program:
        tiles, f = self.tiles, self.f
        spans = {self.last: tiles.width, tiles.across: tiles.height}
        counts = {axis: ceil_div(loop.padded, spans.get(axis, 1)) for axis, loop in enumerate(self.loops)}
        total = math.prod(counts.values())
        first, end = ((self.task.index + i) * total // tiles.tasks for i in (0, 1))

        def corner_of(tile: Index) -> dict[int, Index]:
            corner = {}
            for axis in sorted(counts, key=lambda axis: self.loops[axis].maps[-1](spans.get(axis, 1))):
                corner[axis], tile = tile % counts[axis] * spans.get(axis, 1), tile // counts[axis]
            return corner

        with f.loop(first, end) as tile:
            corner = corner_of(tile)
            self.prefetchers, self.steps_taken = self._prefetchers(corner_of(tile + 1), spans), Variable(f.value(0))
            self._tile(corner, {axis: minimum(corner[axis] + n, self.loops[axis].padded) for axis, n in spans.items()})
        return Program(self.task.module, (0, tiles.tasks, 0), tiles.workers)

    def _prefetchers(self, corner: dict[int, Index], spans: dict[int, int]) -> list[Prefetcher]:
        """For the next tile of both arrays, in memory order: a tile's own order defeats the hardware's prefetch."""
        steps = math.prod(ceil_div(span, self.steps[axis]) for axis, span in spans.items())
        found = []
        for operand in (self.problem.src, self.problem.dst):
            array = self.arrays[operand.data]
            if self.problem.shuffle and spans[self.last] >= self.loops[self.last].size:  # the same lines, unshuffled
                array = replace(array, maps={**array.maps, self.last: self.loops[self.last].maps[-1]})
            if self.tiles.tasks > 4 and not array.bypasses_cache and (footprint := Footprint.of(array, spans)):
                found.append(Prefetcher(array.pointer(corner), footprint, steps))
        return found

    def _tile(self, corner: dict[int, Index], ends: dict[int, Index]) -> None:
        """Rows are the outer loop, unless the vectors are gathered: then their offsets serve a whole column."""
        f, last, across, lanes = self.f, self.last, self.tiles.across, self.tiles.lanes
        src_run, dst_run = (self.loops[last].maps[i].run() for i in (0, -1))
        by_rows = self.tiles.transposes or min(src_run, dst_run) >= 4 * _LINE
        whole_lines = not by_rows and src_run >= lanes and self.loops[last].padded % _LINE == 0
        together = max(lanes, _LINE) if whole_lines else lanes
        whole = self.loops[last].size // together * together

        def columns() -> Iterator[tuple[list[Index], int]]:
            """Emits the loops over the columns that need no masks, and over the rest. Yields vectors and reach."""
            if whole:
                with f.loop(corner[last], minimum(ends[last], whole), together) as column:
                    yield [column + i for i in range(0, together, lanes)], whole
            if whole < self.loops[last].padded:
                with f.loop(maximum(corner[last], whole), ends[last], lanes) as column:
                    yield [self._start(last, column)], self.values[last].reach

        if by_rows:
            with f.loop(corner[across], ends[across], self.steps[across]) as row:
                for (vector,), reach in columns():
                    self._step({**corner, across: self._start(across, row), last: vector}, reach)
            return
        for vectors, reach in columns():
            with f.loop(corner[across], ends[across]) as row:
                for vector in vectors:
                    self._step({**corner, across: row, last: vector}, reach)

    def _step(self, point: Point, reach: int) -> None:
        """One vector, or four if transposing, in code that stays below `reach` along the last loop."""
        last, across, lanes = self.last, self.tiles.across, self.tiles.lanes
        src, dst = (self.arrays[x.data].within(last, reach) for x in (self.problem.src, self.problem.dst))
        taken, transposes = self.steps_taken.get(), self.tiles.transposes
        self.steps_taken.set(taken + 1)
        for prefetcher in self.prefetchers:
            prefetcher.fetch(self.f.index(taken))
        rows = src.read_transposed(point, last, lanes, across) if transposes else [src.read(point, last, lanes)]
        for i, bits in enumerate(rows):
            at = moved(point, across, i)
            bits = self._convert(bits, at)
            for axis, extent in src.extents.items():
                if extent.size < self.loops[axis].padded:
                    real = extent.real(self.f, at[axis], lanes if axis == last else 0)
                    bits = bits if real is None else real.select(bits, 0)
            with self.f.when(self.stored[across].real(self.f, at[across]) if i else None):
                dst.write(at, last, bits, replace(self.stored[last], reach=reach))

    def _convert(self, bits: Value, point: Point) -> Value:
        src, dst, dtype = self.problem.src, self.problem.dst, self.tiles.dtype
        if len(self.problem.inputs) == 1:
            if src.data.dtype == dtype:
                return bits
            if dtypes.is_integer(src.data.dtype) and dtypes.is_integer(dtype):
                return elements.saturate(elements.to_integers(bits, src.data.dtype), dtype)

        def read(memory: Memory) -> Value:
            return self.arrays[memory].floats(point, self.last, self.tiles.lanes)

        x = elements.to_floats(bits, src.data.dtype)
        x = x if src.zero_point is None else x - read(src.zero_point)
        x = x if src.scale is None else x * read(src.scale)
        x = x if dst.scale is None else x / read(dst.scale)
        x = x if dst.zero_point is None else x + read(dst.zero_point)
        return elements.from_floats(x, dtype)


def generate(problem: Copy, tiles: CopyTiles) -> Program:
    return _Generator(problem, tiles).emit()
