"""The CPU kernel of reorder and shuffle. `copy_tiling` says what a tile is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from jdnn.core import dtypes
from jdnn.kernels import formulas
from jdnn.kernels.llvm.codegen import elements
from jdnn.kernels.llvm.codegen import math as post_math
from jdnn.kernels.llvm.codegen.arrays import Array, Extent, Point, moved
from jdnn.kernels.llvm.codegen.index import Index, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import Type, Value
from jdnn.kernels.llvm.codegen.prefetch import Footprint, Prefetcher
from jdnn.kernels.llvm.codegen.program import GeneratedKernel, Task
from jdnn.kernels.llvm.plan.copy_tiling import LINE, CopyTiles, loops_of, transposable
from jdnn.kernels.problem import Copy, Memory
from jdnn.layouts import ceil_div, round_up

_UNCACHED_BYTES = 16 << 20
"""From this size on, a copy is taken to go through memory and not through the caches."""
_CROWDED_BYTES = 4 << 20
"""From this size on, prefetching pays already if a transposing tile reads a post-op's operand beside src."""


class _Generator:
    def __init__(self, problem: Copy, tiles: CopyTiles) -> None:
        self.problem, self.tiles, self.task = problem, tiles, Task(len(problem.inputs), tiles.isa)
        self.f, self.loops = self.task.f, loops_of(problem)
        self.last = len(self.loops) - 1
        self.steps = {self.last: tiles.lanes, tiles.across: 4 if tiles.transposes else 1}
        reaches = [self._reach(axis) for axis in range(len(self.loops))]
        self.values = {i: Extent(loop.size, reaches[i]) for i, loop in enumerate(self.loops)}
        self.stored = {i: Extent(loop.padded, reaches[i]) for i, loop in enumerate(self.loops)}

    def _bind_arrays(self) -> dict[Memory, Array]:
        arrays, dst = {}, self.problem.dst.data
        for i, memory in enumerate(self.problem.memories):
            maps = {axis: loop.maps[i] for axis, loop in enumerate(self.loops)}
            arrays[memory] = Array(self.task.buffer(memory.slot), memory, maps, self.values)
        return {**arrays, dst: replace(arrays[dst], bypasses_cache=self._streams_out())}

    def _streams_out(self) -> bool:
        """Whether the result is too large to stay in cache, and is written a whole cache line at a time."""
        dst, (*others, along) = self.problem.dst.data, (loop.maps[-1] for loop in self.loops)
        line = 32 * LINE // dtypes.bits(dst.dtype)
        strides = [term.stride for index_map in others for term in index_map.terms]
        lengths = [self.tiles.width, along.run(), *strides, *(term.stride for term in along.terms[1:])]
        src_run = self.loops[-1].maps[0].run()
        in_order = self.tiles.transposes or src_run >= 4 * LINE or (src_run >= self.tiles.lanes and line == LINE)
        return dst.nbytes >= _UNCACHED_BYTES and in_order and all(length % line == 0 for length in lengths)

    def _overlaps(self, axis: int) -> bool:
        """Whether a short last step can instead start early, and write some elements twice."""
        loop = self.loops[axis]
        whole_bytes = not any(memory.dtype in dtypes.PACKED for memory in self.problem.memories)
        fits = loop.size == loop.padded >= self.steps.get(axis, 1)
        return whole_bytes and fits and all(m.stride is not None for m in loop.maps)

    def _reach(self, axis: int) -> int:
        """How far values are read."""
        size = self.loops[axis].size
        return size if self._overlaps(axis) else round_up(size, self.steps.get(axis, 1))

    def _start(self, axis: int, index: Index) -> Index:
        padded, step = self.loops[axis].padded, self.steps[axis]
        return minimum(index, padded - step) if padded % step and self._overlaps(axis) else index

    def emit(self) -> GeneratedKernel:
        tiles, f, self.arrays = self.tiles, self.f, self._bind_arrays()
        spans = {self.last: tiles.width, tiles.across: tiles.height}
        counts = {axis: ceil_div(loop.padded, spans.get(axis, 1)) for axis, loop in enumerate(self.loops)}
        total = math.prod(counts.values())
        first, end = ((self.task.index + i) * total // tiles.tasks for i in (0, 1))

        def corner_of(tile: Index) -> dict[int, Index]:
            corner = {}
            for axis in sorted(counts, key=lambda axis: self.loops[axis].maps[-1](spans.get(axis, 1))):
                corner[axis], tile = tile % counts[axis] * spans.get(axis, 1), tile // counts[axis]
            return corner

        origin, scalars = dict.fromkeys(counts, 0), (m for m in self.problem.extras if math.prod(m.shape) == 1)
        self.scalars = {memory: self.arrays[memory].read(origin, self.last, tiles.lanes) for memory in scalars}
        with f.loop(first, end) as tile:
            corner = corner_of(tile)
            self.prefetchers, self.steps_taken = self._prefetchers(corner_of(tile + 1), spans), f.variable(f.value(0))
            self._tile(corner, {axis: minimum(corner[axis] + n, self.loops[axis].padded) for axis, n in spans.items()})
        return GeneratedKernel(self.task.module, (0, tiles.tasks, 0), tiles.workers)

    def _prefetchers(self, corner: dict[int, Index], spans: dict[int, int]) -> list[Prefetcher]:
        """For the next tile of each array, in memory order: a tile's own order defeats the hardware's prefetch."""
        memories = (*self.problem.streams, self.problem.dst.data)
        crowded = self.tiles.transposes and len(self.problem.streams) > 1
        if sum(memory.nbytes for memory in memories) < (_CROWDED_BYTES if crowded else _UNCACHED_BYTES):
            return []
        steps = math.prod(ceil_div(span, self.steps[axis]) for axis, span in spans.items())
        found = []
        for memory in memories:
            array = self.arrays[memory]
            if self.problem.shuffle and spans[self.last] >= self.loops[self.last].size:  # the same lines, unshuffled
                array = replace(array, maps={**array.maps, self.last: self.loops[self.last].maps[-1]})
            if not array.bypasses_cache and (footprint := Footprint.of(array, spans)):
                found.append(Prefetcher(array.pointer(corner), footprint, steps))
        return found

    def _tile(self, corner: dict[int, Index], ends: dict[int, Index]) -> None:
        """The rows that have values, and then those that are all padding."""
        f, last, across, lanes = self.f, self.last, self.tiles.across, self.tiles.lanes
        outer = [axis for axis in corner if axis not in ends and self.loops[axis].size < self.loops[axis].padded]
        end, rows = ends[across], round_up(self.loops[across].size, self.steps[across])
        if rows < self.loops[across].padded:
            end = maximum(minimum(end, rows), corner[across])
        for axis in outer:
            end = f.index(f.less(corner[axis], self.loops[axis].size).select(f.value(end), f.value(corner[across])))
        self._rows_with_values(corner, {**ends, across: end})
        if outer or rows < self.loops[across].padded:
            with f.loop(end, ends[across]) as row, f.loop(corner[last], ends[last], lanes) as column:
                self._write(f.value(0, Type("i32", lanes)), {**corner, across: row, last: column}, fits=False)

    def _rows_with_values(self, corner: dict[int, Index], ends: dict[int, Index]) -> None:
        """Rows are the outer loop, unless the vectors are gathered: then their offsets serve a whole column."""
        f, last, across, lanes = self.f, self.last, self.tiles.across, self.tiles.lanes
        src_run, dst_run = (self.loops[last].maps[i].run() for i in (0, -1))
        if self.tiles.transposes or min(src_run, dst_run) >= 4 * LINE or self.loops[last].padded <= LINE:
            with f.loop(corner[across], ends[across], self.steps[across]) as row:
                top = {**corner, across: self._start(across, row)}
                self._for_columns(corner[last], ends[last], lanes, lambda at, n: self._step({**top, last: at}, n))
            return

        def down_a_column(first: Index, count: int) -> None:
            with f.loop(corner[across], ends[across]) as row:
                for i in range(0, max(count, 1), lanes):
                    self._step({**corner, across: row, last: first + i}, min(count, lanes))

        whole_lines = src_run >= lanes and self.loops[last].padded % LINE == 0
        self._for_columns(corner[last], ends[last], max(lanes, LINE) if whole_lines else lanes, down_a_column)

    def _for_columns(self, start: Index, end: Index, together: int, body: Callable[[Index, int], None]) -> None:
        """Goes over a range of the last loop. `body` is given each place in it, and how many values start there."""
        f, lanes, loop = self.f, self.tiles.lanes, self.loops[self.last]
        whole, filled = loop.size // together * together, round_up(loop.size, lanes)
        if whole:
            with f.loop(start, minimum(end, whole), together) as column:
                body(column, together)
        for first in range(whole, loop.size, lanes):
            with f.when(f.less(start, first + 1) & f.less(first, end)):
                if self._overlaps(self.last):
                    body(Index.of(min(first, loop.size - lanes)), lanes)
                else:
                    body(Index.of(first), min(lanes, loop.size - first))
        if filled < loop.padded:
            with f.loop(maximum(start, filled), end, lanes) as column:
                body(column, 0)

    def _step(self, point: Point, count: int) -> None:
        """One vector, or four if transposing, whose first `count` lanes have values."""
        f, across, lanes = self.f, self.tiles.across, self.tiles.lanes
        taken = self.steps_taken.get()
        self.steps_taken.set(taken + 1)
        for prefetcher in self.prefetchers:
            prefetcher.fetch(f.index(taken))
        inputs = [self._read(memory, point, count) for memory in (self.problem.src.data, *self.problem.extras)]
        for i, (bits, *extras) in enumerate(zip(*inputs, strict=True)):
            at = moved(point, across, i)
            if count:
                bits = (f.vector("i32", range(lanes)) < count).select(self._convert(bits, extras, at), 0)
                if i and self.loops[across].size < self.loops[across].padded:
                    real = self.values[across].real(f, at[across])
                    bits = bits if real is None else real.select(bits, 0)
            with f.when(self.stored[across].real(f, at[across]) if i else None):
                self._write(bits, at, fits=count == lanes)

    def _read(self, memory: Memory, point: Point, count: int) -> Iterable[Value]:
        """The bits of a vector for each row of a step. Unless they are transposed, each is loaded when asked for."""
        array, last, across, lanes = self.arrays[memory], self.last, self.tiles.across, self.tiles.lanes
        if not count:
            return [self.f.value(0, Type("i32", lanes))] * self.steps[across]
        if memory in self.scalars:
            return [self.scalars[memory]] * self.steps[across]
        transposes = self.tiles.transposes and transposable(self.loops, self.problem.memories.index(memory), across)
        if transposes or count == lanes:
            array = array.within(last, self.loops[last].size)
        if transposes:
            return array.read_transposed(point, last, lanes, across, count)
        return (array.read(moved(point, across, i), last, lanes) for i in range(self.steps[across]))

    def _write(self, bits: Value, point: Point, *, fits: bool) -> None:
        """Stores a vector, guarded against the end of the last loop unless it `fits` for certain."""
        size = self.loops[self.last].padded
        extent = Extent(size, size if fits else round_up(size, self.tiles.lanes))
        self.arrays[self.problem.dst.data].write(point, self.last, bits, extent)

    def _convert(self, bits: Value, extras: Sequence[Value], point: Point) -> Value:
        src, dtype = self.problem.src, self.tiles.dtype
        if self.problem.only_casts:
            if src.data.dtype == dtype:
                return bits
            if dtypes.is_integer(src.data.dtype) and dtypes.is_integer(dtype):
                return elements.saturate(elements.to_integers(bits, src.data.dtype), dtype)

        def read(memory: Memory) -> Value:
            return self.arrays[memory].floats(point, self.last, self.tiles.lanes)

        x = elements.to_floats(bits, src.data.dtype)
        operands = map(elements.to_floats, extras, (extra.dtype for extra in self.problem.extras))
        x = formulas.copied(self.problem, post_math, x, read, operands)
        return elements.from_floats(x, dtype, may_flush=not self.problem.only_casts)


def generate(problem: Copy, tiles: CopyTiles) -> GeneratedKernel:
    return _Generator(problem, tiles).emit()
