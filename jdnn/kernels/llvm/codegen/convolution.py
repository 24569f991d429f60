"""The kernel of a convolution: `loop_nest` for each phase, with a `Band` as its A."""

from __future__ import annotations

from dataclasses import replace

from jdnn.core import dtypes
from jdnn.core.storage import WHOLE
from jdnn.kernels.addressing import IndexMap, Term, dim_map
from jdnn.kernels.convolution import Convolution
from jdnn.kernels.llvm.codegen import loop_nest, rows
from jdnn.kernels.llvm.codegen.arrays import Array, Extent
from jdnn.kernels.llvm.codegen.band import Band, PaddedPixels, QuantizedPixels
from jdnn.kernels.llvm.codegen.ir import Value
from jdnn.kernels.llvm.codegen.operands import Buffers, Scales, decoder
from jdnn.kernels.llvm.codegen.packing import RowPacker
from jdnn.kernels.llvm.codegen.parts import Parts, assemble
from jdnn.kernels.llvm.codegen.prefetch import LINE
from jdnn.kernels.llvm.codegen.program import GeneratedKernel, Task
from jdnn.kernels.llvm.plan.convolution import ConvolutionTiles, Phase
from jdnn.kernels.llvm.plan.gemm import PACK_DEPTH
from jdnn.kernels.llvm.plan.window import Digit, WindowedGemm, axis_of, offset_axis
from jdnn.kernels.problem import Memory
from jdnn.layouts import Layout, ceil_div, round_up

_SPILL = 4 * PACK_DEPTH * 4
"""Packing writes up to three pixels and a vector past its last."""


class _PhaseTask(Task):
    """A task as one phase sees it: its scratch begins at `offset`, with the scales that the kernel `made`, if any."""

    def __init__(self, task: Task, offset: int, made: Memory | None) -> None:
        vars(self).update(vars(task))
        self._task, self._offset, self._made = task, offset, made
        self.made_bytes = round_up(made.nbytes, LINE) if made else 0

    def buffer(self, slot: int) -> Value:
        if self._made is None or slot != self._made.slot:
            return self._task.buffer(slot)
        with self.f.at_entry():
            return self._task.scratch.at(self._offset)

    @property
    def scratch(self) -> Value:
        return self._task.scratch.at(self._offset + self.made_bytes)


def generate(problem: Convolution, tiles: ConvolutionTiles) -> GeneratedKernel:
    task = Task(len(problem.inputs) + (problem.layer is not None), tiles.isa)
    # The scratch holds what each worker packs, and then what each phase's product needs.
    workers, own_bytes = tiles.phases[0].tiles.workers, max(_band_bytes(phase) for phase in tiles.phases)
    own_bytes += (room := 4 * _scales_per_pixel(problem))
    multiplying, adding, size = [], [], workers * own_bytes
    for phase in tiles.phases:
        phase = replace(phase, tiles=replace(phase.tiles, isa=tiles.isa))
        window, own = WindowedGemm(problem, phase.sweeps, phase.unit), task.scratch.at(task.worker * own_bytes)
        phase_task = _PhaseTask(task, size, window.pixel_scales)
        parts = _assemble(phase_task, window, phase, own, own.at(room))
        multiplying.append(loop_nest.multiplying(task.f, parts))
        adding.append(loop_nest.adding(task.f, parts))
        size += phase_task.made_bytes + round_up(parts.scratch.nbytes, LINE)
    zeroing = [loop_nest.zeroing(task, problem.dst, tiles.has_holes)]
    return loop_nest.in_phases(task, (zeroing, multiplying, adding), workers, size)


def _scale_group(problem: Convolution) -> int:
    """The channels of a pixel that share a scale when it is quantized."""
    rank = len(problem.windows)
    group, channels = problem.src_groups[-rank - 1], problem.weights.data.shape[-rank - 1]
    return channels if group == WHOLE else min(group, channels)


def _scales_per_pixel(problem: Convolution) -> int:
    """The room that `rows.QuantizedRows` needs for one pixel; 0 if the kernel does not quantize."""
    if problem.activations != "int8":
        return 0
    reach = round_up(problem.weights.data.shape[-len(problem.windows) - 1], PACK_DEPTH)
    return 2 * round_up(ceil_div(reach, _scale_group(problem)), 8)


def _table_bytes(phase: Phase) -> int:
    return round_up(4 * phase.tiles.kc, LINE)


def _row_table_bytes(phase: Phase) -> int:
    """Its last vector may pass the last row."""
    return round_up(4 * phase.rows, LINE) + LINE


def _band_bytes(phase: Phase) -> int:
    """With its tables."""
    return (
        _table_bytes(phase) + _row_table_bytes(phase) + round_up((phase.band_pixels + 3) * phase.pitch + _SPILL, LINE)
    )


def _assemble(task: Task, window: WindowedGemm, phase: Phase, room: Value, table: Value) -> Parts:
    """The parts of one phase. One pixel's scales are worked out in `room`, and the band follows the `table`."""
    parts = assemble(task, window.problem, window.gemm, phase.tiles)
    in_lines = _lies_in_lines(window, phase, window.problem.src.data)
    packer = _packer(task, window, parts, in_lines, room)
    row_table = table.at(_table_bytes(phase))
    band = Band(window, phase, packer, in_lines, row_table.at(_row_table_bytes(phase)), table, row_table)
    return replace(parts, band=band)


def _lies_in_lines(window: WindowedGemm, phase: Phase, src: Memory) -> bool:
    """Whether a line's pixels lie end to end in src and in the band, with nothing that differs by the channel."""
    channel, across = (dim_map(src, dim).stride for dim in (window.channel_dim, src.dims[-1]))  # type: ignore[arg-type]
    pads = PACK_DEPTH % phase.band_channels == 0 and window.problem.activations is None and not window.sums_positions
    tight = (window.channels == phase.band_channels or pads) and phase.band_channels < PACK_DEPTH
    tight &= window.sweeps[-1].step == 1
    uniform = all(window.channel_dim not in memory.dims for memory in window.problem.src.memories[1:])
    uniform &= window.pixel_scales is None
    return tight and uniform and channel in (0, 1) and across == window.channels and src.dtype not in dtypes.PACKED


def _packer(task: Task, window: WindowedGemm, parts: Parts, in_lines: bool, room: Value) -> RowPacker:
    """Packs the pixels of a line as a product's packs its rows. Each spatial index counts those that the band takes."""
    problem, arithmetic, rank = window.problem, parts.microkernel.arithmetic, len(window.sweeps)
    src, narrow = problem.src.data, replace(problem.narrowed().src, scale=window.gemm.a.scale)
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
    source: rows.StoredRows
    if in_lines and (padded := round_up(window.channels, window.unit)) > window.channels:
        size = axes["k"].size // window.channels * padded
        in_words = replace(stored, extents={**stored.extents, "k": Extent(size, size + PACK_DEPTH)})
        source = PaddedPixels(in_words, stored, window.channels, padded)
    elif problem.activations is None:
        source = rows.StoredRows(stored)
    elif narrow.scale is None:
        source = rows.BfloatRows(stored)
    else:
        source = _quantized_pixels(buffers, window, stored, room)
        buffers = replace(buffers, made={narrow.scale: source.scales})
    scales = Scales.of(window.problem, window.gemm, arithmetic, parts.grid.tiles)
    codes = decoder(buffers, narrow, scales, arithmetic)
    zero_point = buffers.optional(narrow.zero_point if arithmetic.corrects else None)
    return RowPacker(source, codes, arithmetic, parts.b.interleave, zero_point)


def _quantized_pixels(buffers: Buffers, window: WindowedGemm, stored: Array, room: Value) -> QuantizedPixels:
    assert window.pixel_scales is not None
    group, count = _scale_group(window.problem), _scales_per_pixel(window.problem)
    by_channel = IndexMap((Term(group, None, 1),) if group < window.channels else ())
    memory = replace(window.pixel_scales, shape=(count,), layout=Layout.plain(1), dims=(None,), groups=(1,))
    axes = {"batch": buffers.axes["batch"], "k": buffers.axes["k"], "m": window.pixel_axis}
    extents = {name: Extent(axis.size, axis.size) for name, axis in axes.items()}
    kept = Buffers(buffers.task, axes, extents).array(window.pixel_scales)
    return QuantizedPixels(stored, Array(room, memory, {"k": by_channel}, buffers.extents), count, kept, group)
