"""The kernel of a convolution: `loop_nest` for each phase, with a `Band` as its A."""

from __future__ import annotations

import functools
from dataclasses import replace

from jdnn.core import dtypes
from jdnn.kernels.addressing import dim_map, fold
from jdnn.kernels.convolution import Convolution
from jdnn.kernels.llvm.codegen import loop_nest, rows
from jdnn.kernels.llvm.codegen.arrays import Extent
from jdnn.kernels.llvm.codegen.band import Band
from jdnn.kernels.llvm.codegen.index import Index
from jdnn.kernels.llvm.codegen.ir import Value
from jdnn.kernels.llvm.codegen.operands import Buffers, Scales, decoder
from jdnn.kernels.llvm.codegen.packing import RowPacker
from jdnn.kernels.llvm.codegen.parts import Parts, assemble
from jdnn.kernels.llvm.codegen.prefetch import LINE
from jdnn.kernels.llvm.codegen.program import Program, Task
from jdnn.kernels.llvm.plan.convolution import ConvolutionTiles, Phase, narrowed
from jdnn.kernels.llvm.plan.gemm import PACK_DEPTH
from jdnn.kernels.llvm.plan.window import Digit, WindowedGemm, axis_of, offset_axis
from jdnn.kernels.problem import Memory
from jdnn.layouts import round_up

_SPILL = 4 * PACK_DEPTH * 4
"""Packing writes up to three pixels and a vector past its last."""


class _PhaseTask(Task):
    """A task as one phase sees it: its scratch begins at `offset`, and the scales that the kernel `made` at 0."""

    def __init__(self, task: Task, offset: int, made: Memory | None) -> None:
        vars(self).update(vars(task))
        self._task, self._offset, self._made = task, offset, made

    def buffer(self, slot: int) -> Value:
        return self._task.scratch if self._made is not None and slot == self._made.slot else self._task.buffer(slot)

    @property
    def scratch(self) -> Value:
        return self._task.scratch.at(self._offset)


class _ScaledRows(rows.QuantizedRows):
    """Their scales are those of whole images, which are written before any band is packed."""

    def prepare(self, row: object) -> None:
        pass


def generate(problem: Convolution, tiles: ConvolutionTiles) -> Program:
    task, inner = Task(len(problem.inputs) + (problem.layer is not None), tiles.isa), narrowed(problem)
    made = inner.src.scale if problem.activations == "int8" else None
    preparing = [loop_nest.zeroing(task, problem.dst, tiles.has_holes)]
    if made is not None:
        preparing.append(_scaling(_PhaseTask(task, 0, made), problem, made))
    # The scratch holds the scales that the kernel makes, each worker's table and band, and each phase's product's.
    workers, own_bytes = tiles.phases[0].tiles.workers, max(map(_band_bytes, tiles.phases))
    bands = round_up(made.nbytes, LINE) if made else 0
    multiplying, adding, size = [], [], bands + workers * own_bytes
    for phase in tiles.phases:
        phase = replace(phase, tiles=replace(phase.tiles, isa=tiles.isa))
        window, table = WindowedGemm(inner, phase.sweeps, phase.unit), task.scratch.at(task.worker * own_bytes + bands)
        parts = _assemble(_PhaseTask(task, size, made), problem, window, phase, table)
        multiplying.append(loop_nest.multiplying(task.f, parts))
        adding.append(loop_nest.adding(task.f, parts))
        size += round_up(parts.scratch.nbytes, LINE)
    return loop_nest.in_phases(task, (preparing, multiplying, adding), workers, size)


def _table_bytes(phase: Phase) -> int:
    return round_up(4 * phase.tiles.kc, LINE)


def _band_bytes(phase: Phase) -> int:
    """With its table."""
    return _table_bytes(phase) + round_up((phase.band_pixels + 3) * phase.pitch + _SPILL, LINE)


def _assemble(task: Task, problem: Convolution, window: WindowedGemm, phase: Phase, table: Value) -> Parts:
    """The parts of one phase. Its band follows the `table`."""
    parts = assemble(task, window.problem, window.gemm, phase.tiles)
    in_lines = _lies_in_lines(window, phase, problem.src.data)
    packer = _packer(task, problem, window, parts, in_lines)
    return replace(parts, band=Band(window, phase, packer, in_lines, table.at(_table_bytes(phase)), table))


def _lies_in_lines(window: WindowedGemm, phase: Phase, src: Memory) -> bool:
    """Whether a line's pixels lie end to end in src and in the band, with nothing that differs by the channel."""
    channel, across = (dim_map(src, dim).stride for dim in (window.channel_dim, src.dims[-1]))  # type: ignore[arg-type]
    tight = window.channels == phase.band_channels < PACK_DEPTH and window.sweeps[-1].step == 1
    uniform = all(window.channel_dim not in memory.dims for memory in window.problem.src.memories[1:])
    return tight and uniform and channel in (0, 1) and across == window.channels and src.dtype not in dtypes.PACKED


def _packer(task: Task, problem: Convolution, window: WindowedGemm, parts: Parts, in_lines: bool) -> RowPacker:
    """Packs the pixels of a line as a product's packs its rows. Each spatial index counts those that the band takes."""
    src, narrow, arithmetic, rank = problem.src.data, window.problem.src, parts.product.arithmetic, len(window.sweeps)
    axes: dict = {
        "batch": window.gemm.batch,
        "image": axis_of(window.images),
        "k": axis_of([Digit(window.channels, {window.channel_dim: 1})]),
    }
    firsts = {}
    for name, sweep, dim, extent in zip(
        (*range(rank - 1), "m"), window.sweeps, src.dims[-rank:], src.shape[-rank:], strict=True
    ):
        inside = sweep.inside(extent)
        axes[name] = axis_of([Digit(max(len(inside), 1), {dim: sweep.step})])
        firsts[dim] = sweep.lowest + inside.start * sweep.step if inside else 0
    axes["phase"] = offset_axis(firsts)
    reach = {"k": round_up(window.channels, PACK_DEPTH), "m": axes["m"].size + 3}  # transposing takes four pixels
    if in_lines:
        axes["k"] = axis_of([Digit(axes["m"].size, {src.dims[-1]: 1}), Digit(window.channels, {window.channel_dim: 1})])
        axes["m"], reach = axis_of([]), {"k": axes["k"].size + PACK_DEPTH}
    extents = {name: Extent(axis.size, reach.get(name, axis.size)) for name, axis in axes.items()}
    buffers = Buffers(task, axes, {**extents, "layer": Extent(1, 1)})
    if not rows.StoredRows(buffers.array(src)).transposes:
        buffers = replace(buffers, extents={**buffers.extents, "m": Extent(axes["m"].size, axes["m"].size)})
    stored = buffers.array(src)
    if problem.activations is None:
        source = rows.StoredRows(stored)
    elif narrow.scale is None:
        source = rows.BfloatRows(stored)
    else:
        source = _ScaledRows(stored, buffers.array(narrow.scale), narrow.scale.layout.blocks[0][1])
    scales = Scales.of(window.problem, window.gemm, arithmetic, parts.grid.tiles)
    codes = decoder(buffers, narrow, scales, arithmetic)
    zero_point = buffers.optional(narrow.zero_point if arithmetic.corrects else None)
    return RowPacker(source, codes, arithmetic, parts.b.interleave, zero_point)


def _scaling(task: Task, problem: Convolution, scale: Memory) -> loop_nest.Stage:
    """Writes the scales of each image, which is to `QuantizedRows` one long row."""
    src, rank = problem.src.data, len(problem.windows)
    dims = [dim for dim in src.dims if dim is not None]
    images = axis_of([Digit(problem.sizes[dim], {dim: 1}) for dim in dims[: -rank - 1]])
    values = fold(dims[-rank - 1 :], problem.sizes, src)
    extents = {
        "m": Extent(images.size, images.size),
        "k": Extent(values.size, round_up(values.size, PACK_DEPTH), values.limits),
    }
    buffers = Buffers(task, {"m": images, "k": values}, {**extents, "layer": Extent(1, 1)})
    source = rows.QuantizedRows(buffers.array(src), buffers.array(scale), scale.layout.blocks[0][1])
    return images.size, functools.partial(_scale_image, source)


def _scale_image(source: rows.QuantizedRows, image: Index) -> None:
    source.prepare({"m": image, "k": 0, "layer": 0})
