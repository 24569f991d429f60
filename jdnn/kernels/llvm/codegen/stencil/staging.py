"""A stencil's arrays, and the copies in scratch of those whose channels do not lie side by side.

A piece of work is one block of channels in one band of rows. An image in planes, such as nchw, has that much of it
transposed into scratch, or out of it; the window loops then see channels last. Weights are decoded once for a block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from jdnn.core import dtypes
from jdnn.kernels.addressing import IndexMap
from jdnn.kernels.llvm.codegen import vectors
from jdnn.kernels.llvm.codegen.arrays import Array, Extent, Point, moved
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import I32, Value
from jdnn.kernels.llvm.codegen.operands import Decoder
from jdnn.kernels.llvm.codegen.prefetch import LINE
from jdnn.kernels.llvm.codegen.program import Task
from jdnn.kernels.llvm.codegen.stencil.windows import over_box
from jdnn.kernels.llvm.plan.stencil import CHANNELS, Stencil
from jdnn.kernels.llvm.plan.stencil_tiling import StencilTiles
from jdnn.kernels.problem import Memory, Operand
from jdnn.layouts import ceil_div, round_up

_PIXELS = "pixels"


@dataclass(frozen=True)
class Staged(Array):
    """The part of an array from `corner` on, in scratch with its channels last."""

    corner: Point = field(default_factory=dict)
    overruns = False

    def offset(self, point: Point) -> Index:
        return super().offset({axis: Index.of(point[axis]) - self.corner.get(axis, 0) for axis in self.maps})


class Arrays:
    """Finds each `Memory` of a stencil, and shares out each worker's scratch, which begins at `shared_bytes`."""

    def __init__(self, task: Task, stencil: Stencil, tiles: StencilTiles, shared_bytes: int = 0) -> None:
        self.task, self.stencil, self.tiles = task, stencil, tiles
        sizes = {
            memory: self._rows(memory) * self._plane(memory) * tiles.block * memory.dtype.itemsize
            for memory in stencil.images
            if memory.slot in tiles.staged
        }
        if tiles.stages_weights:
            sizes[stencil.other.data] = stencil.taps * tiles.block * 4  # type: ignore[union-attr]
        self._starts, self._own_bytes = {}, 0
        for memory, size in sizes.items():
            self._starts[memory] = shared_bytes + self._own_bytes
            self._own_bytes += round_up(size, LINE)
        self.scratch_bytes = shared_bytes + self._own_bytes * tiles.workers

    def corner(self, column: IndexLike, row: IndexLike) -> dict[Any, Index]:
        """Where a piece begins. `column` counts blocks of channels, for one set of weights after another; `row` counts
        bands, for one image after another. A last block starts early, and so does a last band that is staged."""
        stencil, tiles, f = self.stencil, self.tiles, self.task.f
        column, row, count = Index.of(column), Index.of(row), stencil.slides[0].count
        channel, top = column % tiles.blocks * tiles.block, row % tiles.bands * tiles.band
        layer = None if stencil.layer is None else self.task.buffer(stencil.layer).load(I32).convert("zext", "i64")
        return {
            "layer": Index() if layer is None else f.index(layer),
            "outer": column // tiles.blocks if stencil.outer > 1 else Index(),
            "batch": row // tiles.bands,
            CHANNELS: minimum(channel, tiles.reach - tiles.block) if tiles.reach % tiles.block else channel,
            0: minimum(top, count - tiles.band) if count % tiles.band and stencil.dst.slot in tiles.staged else top,
        }

    def stored(self, memory: Memory) -> Array:
        view = self.stencil.views[memory]
        extents = {axis: Extent(size, size) for axis, size in view.sizes.items()}
        extents[CHANNELS] = Extent(self.stencil.channels, self.tiles.reach)
        return Array(self.task.buffer(memory.slot), memory, view.maps, extents)

    def at(self, memory: Memory, corner: Point) -> Array:
        """`memory` as the window loops see it in the piece whose results begin at `corner`."""
        array = self.stored(memory)
        if memory.slot not in self.tiles.staged:
            return array
        row = corner[0]
        if self.stencil.views[memory].follows_src:
            slide = self.stencil.slides[0]
            row = maximum(slide.place(row, 0) + slide.spread - 1, 0) // slide.spread
        first = minimum(row, array.extents[0].size - self._rows(memory))
        return self._staged(array, {CHANNELS: corner[CHANNELS], 0: first})

    def decoder(self, operand: Operand, corner: Point) -> Decoder:
        """With its zero point, and with its scale unless that can wait for the sum."""
        scale = None if operand.scale in self.stencil.scales_of_sums else operand.scale
        scales, zero_points = (None if x is None else self.stored(x) for x in (scale, operand.zero_point))
        return Decoder(self.at(operand.data, corner), scales, zero_points)

    @contextmanager
    def over_block(self, corner: Point, step: int) -> Iterator[tuple[Index, Index]]:
        """A loop over a block's channels, `step` at a time. The last step may go back over some. Gives its number."""
        block = self.tiles.block
        with self.task.f.loop(0, block, step) as first:
            yield corner[CHANNELS] + (minimum(first, block - step) if block % step else first), first // step

    def stage_inputs(self, corner: Point) -> None:
        for memory in self.stencil.images:
            if memory.slot in self.tiles.staged and memory != self.stencil.dst:
                with self._over_quads(memory, corner) as (planes, staged, point):
                    for i, bits in enumerate(planes.read_transposed(point, CHANNELS, self.tiles.lanes, _PIXELS)):
                        staged.write(moved(point, _PIXELS, i), CHANNELS, bits, Extent(0, 0))

    def unstage_result(self, corner: Point) -> None:
        if self.stencil.dst.slot not in self.tiles.staged:
            return
        f, lanes = self.task.f, self.tiles.lanes
        with self._over_quads(self.stencil.dst, corner) as (planes, staged, point):
            quads = vectors.transpose_quads([staged.read(moved(point, _PIXELS, i), CHANNELS, lanes) for i in range(4)])
            for lane in range(min(lanes, self.stencil.channels)):
                at, first = moved(point, CHANNELS, lane), lane // 4 * 4
                with f.when(planes.extents[CHANNELS].real(f, at[CHANNELS])):
                    planes.write(at, _PIXELS, quads[lane % 4].shuffle(range(first, first + 4)), Extent(0, 0))

    def staged_weights(self, corner: Point) -> Array:
        array = self.stored(self.stencil.other.data)  # type: ignore[union-attr]
        staged = self._staged(array, {CHANNELS: corner[CHANNELS]})
        return replace(staged, memory=replace(array.memory, dtype=dtypes.F32))

    def stage_weights(self, corner: Point) -> None:
        weights = self.decoder(self.stencil.other, corner)  # type: ignore[arg-type]
        staged, lanes, window = self.staged_weights(corner), self.tiles.lanes, self.stencil.slides
        with (
            self.over_block(corner, lanes) as (channel, _),
            over_box(self.task.f, [(0, s.taps) for s in window]) as tap,
        ):
            point = {**corner, **tap, CHANNELS: channel}
            staged.pointer(point).store(weights.floats(weights.data.read(point, CHANNELS, lanes), point, CHANNELS))

    def _spatial(self, memory: Memory) -> Sequence[int]:
        return [self.stencil.views[memory].sizes[axis] for axis in range(len(self.stencil.slides))]

    def _rows(self, memory: Memory) -> int:
        """Those that a piece stages: no fewer than hold the four pixels that are transposed together."""
        if not self.stencil.views[memory].follows_src:
            return self.tiles.band
        return max(self.stencil.slides[0].needed(self.tiles.band), ceil_div(4, self._plane(memory)))

    def _plane(self, memory: Memory) -> int:
        return math.prod(self._spatial(memory)[1:])

    def _staged(self, array: Array, corner: Point) -> Staged:
        sizes = self._spatial(array.memory)
        strides: Mapping[Any, int] = {a: self.tiles.block * math.prod(sizes[a + 1 :]) for a in range(len(sizes))}
        maps = {axis: IndexMap.linear(stride) for axis, stride in {**strides, CHANNELS: 1}.items()}
        base: Value = self.task.scratch.at(self.task.worker * self._own_bytes + self._starts[array.memory])
        return Staged(base, array.memory, maps, array.extents, corner=corner)

    @contextmanager
    def _over_quads(self, memory: Memory, corner: Point) -> Iterator[tuple[Array, Array, Point]]:
        """Loops over a piece of an image in planes, a vector of channels by four pixels at a time."""
        planes, staged, plane = self.stored(memory), self.at(memory, corner), self._plane(memory)
        assert isinstance(staged, Staged)
        first, count, total = staged.corner[0] * plane, self._rows(memory) * plane, math.prod(self._spatial(memory))
        others = [axis for axis in planes.maps if isinstance(axis, str)]
        planes = replace(
            planes,
            maps={**{axis: planes.maps[axis] for axis in others}, _PIXELS: IndexMap.linear(1)},
            extents={**{axis: planes.extents[axis] for axis in others}, _PIXELS: Extent(total, total)},
        )
        maps = {CHANNELS: IndexMap.linear(1), _PIXELS: IndexMap.linear(self.tiles.block)}
        staged = replace(staged, maps=maps, corner={CHANNELS: corner[CHANNELS], _PIXELS: first})
        with self.over_block(corner, self.tiles.lanes) as (channel, _), self.task.f.loop(0, count, 4) as pixel:
            pixel = first + (minimum(pixel, count - 4) if count % 4 else pixel)
            yield planes, staged, {**{axis: corner[axis] for axis in others}, CHANNELS: channel, _PIXELS: pixel}
