"""A convolution's A: the band of `plan.window`, which a task packs and the micro-kernel reads in place.

A row of the register tile keeps one address. Along K a small table gives the offsets, so the K loop divides nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from jdnn.kernels.addressing import digits_of
from jdnn.kernels.llvm.codegen.arrays import Array, Point, moved
from jdnn.kernels.llvm.codegen.grid import Block
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import I1, I32, PTR, Type, Value
from jdnn.kernels.llvm.codegen.packing import RowPacker
from jdnn.kernels.llvm.codegen.prefetch import IN_L3
from jdnn.kernels.llvm.codegen.rows import QuantizedRows, StoredRows
from jdnn.kernels.llvm.codegen.scratch import PackedA, RowFormat
from jdnn.kernels.llvm.plan.convolution import Phase
from jdnn.kernels.llvm.plan.gemm import PACK_DEPTH
from jdnn.kernels.llvm.plan.window import WindowedGemm

_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class _PixelFormat(RowFormat):
    """Where pixels are shorter than a packed vector, each overwrites what the one before it has spilled."""

    pitch: int

    @property
    def stride(self) -> int:
        return self.pitch


@dataclass(frozen=True)
class PaddedPixels(StoredRows):
    """A line of pixels that lie end to end in `stored`, each filled up with zeros from its `channels` to `padded`."""

    stored: Array
    channels: int
    padded: int

    def read(self, point: Point) -> Value:
        bits = self.stored.read({**point, "k": Index.of(point["k"]) // self.padded * self.channels}, "k", PACK_DEPTH)
        places = (divmod(lane, self.padded) for lane in range(PACK_DEPTH))
        lanes = [
            pixel * self.channels + channel if channel < self.channels else PACK_DEPTH for pixel, channel in places
        ]
        return bits.shuffle(lanes, bits.like(0))


@dataclass(frozen=True)
class QuantizedPixels(QuantizedRows):
    """Quantizes each pixel as a row, and copies its scales to `WindowedGemm.pixel_scales`.

    Tasks whose bands overlap write the same values there.

    Attributes:
        kept: Those scales. Their "m" counts all pixels.
        group: The channels that share a scale.
        origin: The pixel at which the packer's "m" is 0.
    """

    kept: Array
    group: int
    origin: Index = field(default_factory=Index)

    def prepare(self, row: Point) -> None:
        super().prepare(row)
        with self._over_scales(row) as (point, place):
            place.store(self.scales.pointer(point).load(I32))

    def prepare_padding(self, row: Point) -> None:
        with self._over_scales(row) as (_, place):
            place.store(place.f.value(0, I32))

    @contextmanager
    def _over_scales(self, row: Point) -> Iterator[tuple[Point, Value]]:
        with self.data.f.loop(0, self.kept.extents["k"].size, self.group) as channel:
            point = {**row, "k": channel}
            yield point, self.kept.pointer(moved(point, "m", self.origin))


def _entry(table: Value, number: Index) -> Index:
    place = table.at(number * 4)
    return table.f.once((place.text, "offset"), lambda: table.f.index(place.load(I32).convert("sext", "i64")))


@dataclass(frozen=True)
class WindowedA:
    """A for one block along K, from `first_k` and `first_row` on.

    Attributes:
        start: The offset that is left to add to a row's own.
        rows: The address of each row of the register tile.
    """

    band: Band
    first_k: Index
    first_row: Index
    start: Index
    rows: Mapping[Index, Value] = field(default_factory=dict)

    def for_tile(self, top: IndexLike, rows: int) -> WindowedA:
        """With the addresses of these rows worked out. LLVM would add their parts up again in each trip along K."""
        band, f, addresses = self.band, self.band.table.f, {}
        for row in (Index.of(top) + i for i in range(rows)):
            if band.tabulates_rows:
                address = band.pixels.at(_entry(band.row_table, row - self.first_row))
            else:
                address = band.pixels.at(band.offset("m", row) + self.start)
            addresses[row] = f.emit(PTR, f'call ptr asm "", "=r,0"({address})')
        return replace(self, rows=addresses)

    def without_padding(self, top: IndexLike, rows: int, k_range: tuple[Index, Index]) -> tuple[Index, Index]:
        """Leaves out the taps along the first spatial axis that meet only padding for all these rows."""
        f, window = self.band.table.f, self.band.window
        if not self.band.phase.skips_padding:
            return k_range
        sweep, per_line = window.sweeps[0], window.line_positions
        first, last = ((Index.of(top) + row) // per_line for row in (0, rows - 1))
        in_one_image = f.less(last - first + first % sweep.results.count, sweep.results.count)
        upper, lower = (f.value(line % sweep.results.count) for line in (first, last))
        skipped = [f.value(0), f.value(0)]  # at the start of K, and at its end
        for inside in window.lines_inside:
            for is_out, is_above in ((lower < inside.start, True), (upper >= inside.stop, False)):
                if inside.start > 0 if is_above else inside.stop < sweep.results.count:
                    skipped[is_above != (sweep.terms.slope > 0)] += (is_out & in_one_image).convert("zext", "i64")
        (start, end), terms = k_range, window.gemm.k.size // sweep.terms.count
        start = minimum(maximum(start, f.index(skipped[0]) * terms - self.first_k), end)
        return start, maximum(start, minimum(end, f.index(sweep.terms.count - skipped[1]) * terms - self.first_k))

    def pointer(self, point: Point) -> Value:
        band, k = self.band, Index.of(point["k"]) - self.first_k
        return self.rows[Index.of(point["m"])].at(_entry(band.table, k // band.run) + k % band.run * band.value_bytes)

    def floats(self, point: Point, lanes: int) -> Value:
        """A float in every lane, at any K. It takes a band that holds all of K, as where the taps run along K."""
        band, size = self.band, self.band.value_bytes
        start = self.start + band.window.first_pixel * band.phase.pitch
        bits = band.pixels.load(
            Type(f"i{8 * size}"), band.offset("m", point["m"]) + band.offset("k", point["k"]) + start
        )
        return (bits.convert("zext", "i32") << 32 - 8 * size).view("float").splat(lanes)


@dataclass(frozen=True)
class Band:
    """One worker's band, at `pixels`, and its `table`.

    Attributes:
        packer: Its "m" is the last spatial axis, and its "k" the channels. The other spatial axes go by their numbers.
        in_lines: Whether "k" takes in the last spatial axis too, as few channels lie end to end in src and in the band.
        table: For every `run` values along the block's K, which lie side by side, their offset in bytes as an int32.
        row_table: The same for each of the task's rows.
    """

    window: WindowedGemm
    phase: Phase
    packer: RowPacker
    in_lines: bool
    pixels: Value
    table: Value
    row_table: Value

    @property
    def value_bytes(self) -> int:
        return self.packer.arithmetic.value_bytes

    @property
    def src(self) -> Array:
        return self.packer.source.data

    @property
    def tabulates_rows(self) -> bool:
        """Unless they lie evenly, working out where one lies takes several divisions."""
        return self.window.sums_positions or self.window.pixel("m").stride is None

    @property
    def is_streamed(self) -> bool:
        """Whether src comes from memory, and each task needs the whole stretch that follows the one before."""
        src, tiles = self.window.problem.src.data, self.phase.tiles
        channels = len(src.shape) - len(self.window.sweeps) - 1
        is_by_pixel = src.layout.outer[-1] == channels or src.shape[channels] <= src.layout.block(channels)
        is_dense = all(sweep.step == 1 for sweep in self.window.sweeps) and not self.window.sums_positions
        is_dense &= self.window.gemm.batch.size == self.window.problem.groups
        return is_by_pixel and is_dense and tiles.n_tasks * tiles.split_k == 1 and src.nbytes > IN_L3

    @property
    def run(self) -> int:
        if self.window.sums_positions or not self.window.channel_is_last:
            return 1
        return math.gcd(self.phase.band_channels, self.phase.tiles.step)

    def offset(self, axis: str, index: IndexLike) -> Index:
        """The bytes that an index along "m" or "k" adds."""
        pixel, channel = (Index.of(part(axis)(Index.of(index))) for part in (self.window.pixel, self.window.channel))
        return pixel * self.phase.pitch + channel * self.value_bytes

    def for_block(self, block: Block, top: Index, bottom: Index, is_first: Value) -> WindowedA:
        """A's rows from `top` to `bottom`. `is_first` says whether this is the task's first block."""
        f, window, pitch, k = self.table.f, self.window, self.phase.pitch, Index.of(block.corner["k"])
        if window.sums_positions:  # the block's positions, and the task's channels
            first, last = (Index.of(window.pixel("k")(at)) for at in (k, k + block.depth - 1))
            channel = top // (window.taps * PACK_DEPTH) * PACK_DEPTH if window.channels > PACK_DEPTH else Index()
            self._pack(block, first, last + window.halo, channel, (bottom - 1) // window.taps + 1 - channel)
            in_table, start = first * -pitch, channel * -self.value_bytes
        else:  # the task's positions, and all channels
            first, last = (Index.of(window.pixel("m")(at)) for at in (top, bottom - 1))
            with f.when(is_first):
                self._pack(block, first, last + window.halo, Index(), self.phase.band_channels)
            in_table, start = Index.of(window.first_pixel * pitch), first * -pitch
        if self.tabulates_rows:
            with f.when(is_first):
                self._tabulate_rows(top, bottom, start)
        with f.loop(0, block.depth, self.run) as at:
            self.table.store(f.value(self.offset("k", k + at) + in_table, I32), at // self.run * 4)
        return WindowedA(self, k, top, start)

    def _tabulate_rows(self, top: Index, bottom: Index, start: Index) -> None:
        """Along a line of results the offsets grow evenly, and are stored a vector at a time."""
        f, window, type = self.table.f, self.window, Type("i32", _ROWS_AT_ONCE)
        length = 1 if window.sums_positions else window.sweeps[-1].results.count
        step = self.offset("m", 1).constant * (length > 1)
        with f.loop(top // length, (bottom - 1) // length + 1) as line:
            first, end = maximum(line * length, top), minimum((line + 1) * length, bottom)
            offsets = f.value(self.offset("m", first) + start, type) + f.vector("i32", range(type.lanes)) * step
            with f.loop(0, end - first, type.lanes) as i:
                self.row_table.store(offsets + f.value(i * step, type), (first - top + i) * 4)

    def _pack(self, block: Block, first: Index, end: Index, channel: Index, channels: IndexLike) -> None:
        """The pixels from `first` to `end`, a line of the padded image at a time."""
        f, sweeps, src = self.table.f, self.window.sweeps, self.window.problem.src.data
        *outer, across = (sweep.inside(n) for sweep, n in zip(sweeps, src.shape[-len(sweeps) :], strict=True))
        width, images = sweeps[-1].length, math.prod(digit.size for digit in self.window.images)
        format = _PixelFormat(self.phase.band_channels, self.value_bytes, 0, False, self.phase.pitch)
        with f.loop(first // width, (end - 1) // width + 1) as line:
            image, *place = map(Index.of, digits_of(line, [images, *(sweep.length for sweep in sweeps[:-1])]))
            left, right = maximum(first - line * width, 0), minimum(end - line * width, width)
            packed = PackedA(self.pixels, format, first - line * width - across.start, channel)
            packer = self.packer
            if isinstance(packer.source, QuantizedPixels):
                packer = replace(packer, source=replace(packer.source, origin=line * width + across.start))
            point: dict[Any, IndexLike] = {
                "layer": 0,
                "phase": 1,
                "batch": block.corner["batch"],
                "image": image,
                "k": channel,
            }
            point |= {
                axis: maximum(at - inside.start, 0) for axis, (at, inside) in enumerate(zip(place, outer, strict=True))
            }
            has_values = f.value(bool(across), I1)
            for at, inside in zip(place, outer, strict=True):
                has_values &= f.less(inside.start - 1, at) & f.less(at, inside.stop)
            start = f.index(has_values.select(f.value(minimum(maximum(left, across.start), right)), f.value(right)))
            stop = maximum(start, minimum(right, across.stop))
            packer.pad(packed, {**point, "m": left - across.start}, start - left, channels)
            real = maximum(start - across.start, 0)
            if self.in_lines:
                as_a_row = replace(packed, format=replace(format, depth=width * self.phase.band_channels))
                corner = {**point, "m": 0, "k": real * self.phase.band_channels}
                packer.pack(as_a_row, corner, 1, (stop - start) * self.phase.band_channels)
            else:
                packer.pack(packed, {**point, "m": real}, stop - start, channels)
            packer.pad(packed, {**point, "m": stop - across.start}, right - stop, channels)
