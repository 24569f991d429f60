"""The two factors of a product as the engine's words.

A word is 32 bits of successive values along k, in the type that the engine multiplies. B comes as vectors of words
along n; A is packed row by row, to be broadcast a word at a time.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.kernels.addressing import UNBOUNDED
from jdnn.kernels.llvm.codegen import elements, vectors
from jdnn.kernels.llvm.codegen.arrays import Array, Point, moved
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, minimum
from jdnn.kernels.llvm.codegen.ir import I32, Type, Value, Variable
from jdnn.kernels.llvm.plan.engines import DEPTHS, PACK_DEPTH, source_depth, word_depth
from jdnn.kernels.llvm.plan.tiling import Tiles

_E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_NIBBLE_VALUES = {
    dtypes.U4: tuple(range(16)),
    dtypes.S4: (*range(8), *range(-8, 0)),
    dtypes.E2M1: tuple(x / 2 for x in _E2M1_DOUBLED),
}

A_GAIN = 2.0**-12
"""Where B's codes come out 2**24 or more too large, packing A takes back this much, and the epilogue the rest: the
totals then neither overflow nor underflow unless they are within 2**16 of doing so anyway."""


@dataclass(frozen=True)
class Factor:
    """An operand's arrays. `scale` and `zero_point` are those to apply to each value as it is decoded."""

    data: Array
    scale: Array | None
    zero_point: Array | None
    held_zero_point: Value | None = None

    def zero_points(self, point: Point, axis: str, lanes: int) -> Value | None:
        if self.zero_point is None or self.held_zero_point is not None:
            return self.held_zero_point
        return self.zero_point.integers(point, axis, lanes)

    @property
    def dtype(self) -> DType:
        return self.data.memory.dtype

    def within(self, axis: str, reach: int) -> Factor:
        """This factor for code that stays below `reach` along one axis."""
        scale, zero_point = (array and array.within(axis, reach) for array in (self.scale, self.zero_point))
        return Factor(self.data.within(axis, reach), scale, zero_point)

    def values(self, engine: str, words: Value, point: Point, axis: str, shift: int = 0) -> Value:
        """Stored bits as floats or, for the integer engines, as integers."""
        lanes, zero_point = words.type.lanes, self.zero_point
        if dtypes.is_integer(self.dtype):
            x = elements.to_integers(words, self.dtype, shift)
            x = x if zero_point is None else x - self.zero_points(point, axis, lanes)
            if engine.startswith("int"):
                return x
            x = x.convert("sitofp", "float")
        else:
            x = elements.to_floats(words, self.dtype, shift)
            x = x if zero_point is None else x - zero_point.floats(point, axis, lanes)
        return self.scaled(x, point, axis)

    def scaled(self, x: Value, point: Point, axis: str) -> Value:
        return x if self.scale is None else x * self.scale.floats(point, axis, x.type.lanes)


@dataclass(frozen=True)
class Columns:
    """Reads B.

    Attributes:
        flips: Whether the byte engines get each code with its top bit inverted, which changes its signedness.
        looks_up: See `engines.looks_up`.
    """

    factor: Factor
    tiles: Tiles
    flips: bool
    looks_up: bool

    def below(self, k: int) -> Columns:
        return replace(self, factor=self.factor.within("k", k))

    def for_run(self, start: Point) -> Columns:
        """For one vector of columns in the run that begins at `start`: reads its zero points once, if they allow."""
        zero_point = self.factor.zero_point
        if zero_point is None or not dtypes.is_integer(self.factor.dtype):
            return self
        if zero_point.maps["k"] and zero_point.maps["k"].constant_run % self.tiles.run:
            return self
        held = zero_point.integers(start, "n", self.tiles.isa.lanes)
        return replace(self, factor=replace(self.factor, held_zero_point=held))

    @property
    def bias(self) -> int:
        """What flipping adds to each code."""
        half = 1 << self.factor.data.bits - 1
        return self.flips * (half if elements.is_signed(self.factor.dtype) else -half)

    @property
    def gain(self) -> float:
        """How much too large the decoded values are."""
        if not self.tiles.top_byte:
            return 1.0
        plain_int4 = self.factor.dtype == dtypes.S4 and self.factor.zero_point is None
        return 2.0 ** (28 if plain_int4 else 25 if self.factor.dtype == dtypes.E2M1 else 24)

    @property
    def interleave(self) -> int:
        """Into how many words the integer engines split one of B. Word j has its values j, j + this, and so on."""
        splits = self.tiles.engine.startswith("int") and self.tiles.b_source != "elements"
        return word_depth(self.factor.data.memory) // DEPTHS[self.tiles.engine] if splits else 1

    def words(self, point: Point, count: int) -> Iterator[tuple[int, Value]]:
        """The vectors of words for `count` values along k, each with its number, zero where k is not real."""
        data, tiles = self.factor.data, self.tiles
        depth, stored, lanes = DEPTHS[tiles.engine], word_depth(data.memory), tiles.isa.lanes
        for k in range(0, count, source_depth(tiles.b_source, data.memory, tiles.engine)):
            at = moved(point, "k", k)
            if self._decodes_in_pairs:
                yield k, self._masked(self._half_of_pair(at).view("i32"), at, 1)
                continue
            if tiles.b_source == "elements":
                points = [moved(at, "k", i) for i in range(depth)]
                word = self._joined([(data.read(p, "n", lanes), p, 0) for p in points])
                yield k // depth, self._masked(word, at, 1)
                continue
            if tiles.b_source == "words":
                loaded = [data.load(at, Type("i32", lanes))]
            else:
                loaded = vectors.transpose([data.load(moved(at, "n", i), Type("i32", 4)) for i in range(lanes)])
            for i, raw in enumerate(loaded):
                start = moved(at, "k", i * stored)
                for j, word in self._split(raw, start):
                    first = moved(start, "k", j if self.interleave > 1 else j * depth)
                    yield (k + i * stored) // depth + j, self._masked(word, first, self.interleave)

    @property
    def _decodes_in_pairs(self) -> bool:
        """e4m3 takes several steps on 16-bit lanes, of which a register holds two vectors' worth."""
        tiles, factor = self.tiles, self.factor
        in_stream = (tiles.engine, tiles.b_source, tiles.packs_b, tiles.vectors % 2) == ("fma", "elements", False, 0)
        aligned = tiles.width % (2 * tiles.isa.lanes) == 0  # else the last tile starts within a pair
        return in_stream and aligned and factor.dtype == dtypes.E4M3 and factor.scale is None

    def _half_of_pair(self, point: Point) -> Value:
        data, lanes = self.factor.data, self.tiles.isa.lanes
        half = Index.of(point["n"]) % (2 * lanes)
        assert not half.terms
        first = moved(point, "n", 0 - half)
        pair = data.f.once((data.memory, first["k"], first["n"]), lambda: data.floats(first, "n", 2 * lanes))
        return pair.shuffle(range(half.constant, half.constant + lanes))

    def _masked(self, word: Value, first: Point, spacing: int) -> Value:
        f, depth, extent = word.f, DEPTHS[self.tiles.engine], self.factor.data.extents["k"]
        reals = [extent.real(f, moved(first, "k", i * spacing)["k"]) for i in range(depth)]
        width = 32 // depth
        masks = [
            real.select(f.value((1 << width) - 1 << i * width, I32), 0)
            for i, real in enumerate(reals)
            if real is not None
        ]
        return word & functools.reduce(operator.or_, masks).splat(word.type.lanes) if masks else word

    def _value(self, bits: Value, point: Point, shift: int) -> Value:
        factor = self.factor
        if not self.looks_up:
            return factor.values(self.tiles.engine, bits, point, "n", shift)
        return factor.scaled(
            vectors.look_up_floats(self.tiles.isa, _NIBBLE_VALUES[factor.dtype], bits >> shift), point, "n"
        )

    def _joined(self, fields: list[tuple[Value, Point, int]]) -> Value:
        """One word from the stored bits of each of its values."""
        engine, width = self.tiles.engine, 32 // len(fields)
        values = [self._value(*field) for field in fields]
        if engine == "fma":
            return values[0].view("i32")
        if engine == "bf16":  # the values are exact in bfloat16
            return values[0].view("i32") >> 16 | values[1].view("i32") & 0xFFFF0000
        return functools.reduce(
            operator.or_, ((x + self.bias & (1 << width) - 1) << i * width for i, x in enumerate(values))
        )

    def _split(self, raw: Value, point: Point) -> Iterator[tuple[int, Value]]:
        """The engine's words from one stored word."""
        factor, engine, bits = self.factor, self.tiles.engine, self.factor.data.bits
        depth = DEPTHS[engine]
        if self.tiles.top_byte:
            yield from self._through_top_byte(raw, point)
        elif engine == "bf16" and factor.dtype == dtypes.BF16:
            yield 0, raw
        elif engine == "int16":
            zero_point = factor.zero_points(point, "n", raw.type.lanes)
            for j in range(self.interleave):
                x = elements.to_integers(raw.view("i16"), factor.dtype, j * bits)
                yield j, (x if zero_point is None else x - _repeated(zero_point, "i16")).view("i32")
        elif engine.startswith("int"):
            raw = raw ^ (0x88888888 if bits == 4 else 0x80808080) if self.flips else raw
            yield from enumerate([raw & 0x0F0F0F0F, raw >> 4 & 0x0F0F0F0F] if bits == 4 else [raw])
        else:
            for k in range(0, 32 // bits, depth):
                yield k // depth, self._joined([(raw, moved(point, "k", i), i * bits) for i in range(k, k + depth)])

    def _through_top_byte(self, raw: Value, point: Point) -> Iterator[tuple[int, Value]]:
        """One shuffle and one conversion make a float of each signed byte."""
        halves = 8 // self.factor.data.bits
        for half in range(halves):
            codes = raw if halves == 1 else self._nibbles_as_bytes(raw, half, point).view("i32")
            codes = vectors.pinned(self.tiles.isa, codes).view("i8")
            for byte in range(4):
                picks = [i - 3 + byte if i % 4 == 3 else codes.type.lanes for i in range(codes.type.lanes)]
                top = codes.shuffle(picks, codes.like(0)).view("i32")
                yield halves * byte + half, top.convert("sitofp", "float").view("i32")

    def _nibbles_as_bytes(self, raw: Value, half: int, point: Point) -> Value:
        """The low or the high nibble of each byte as a signed byte: see `gain` for its size."""
        dtype, zero_point = self.factor.dtype, self.factor.zero_points(point, "n", raw.type.lanes)
        if dtype == dtypes.S4 and zero_point is None:
            return (raw if half else raw << 4) & 0xF0F0F0F0
        if dtype == dtypes.S4 and zero_point is not None:
            raw, zero_point = raw ^ 0x88888888, zero_point + 8
        codes = (raw >> 4 * half & 0x0F0F0F0F).view("i8")
        if dtype == dtypes.E2M1:
            codes = vectors.look_up_bytes(self.tiles.isa, _E2M1_DOUBLED, codes)
        return codes if zero_point is None else codes - _repeated(zero_point, "i8")


def _repeated(x: Value, element: str) -> Value:
    """Each 32-bit lane filled with copies of its lowest `element`."""
    parts = x.view(element)
    count = parts.type.lanes // x.type.lanes
    return parts.shuffle([i - i % count for i in range(parts.type.lanes)])


class PackedRows(NamedTuple):
    """A in scratch, from `first_row` and `first_k` on: rows of `depth` values, and each run's sum if that is needed."""

    base: Value
    tiles: Tiles
    depth: int
    has_sums: bool
    first_row: Index
    first_k: Index

    @staticmethod
    def row_bytes(tiles: Tiles, depth: int, has_sums: bool) -> int:
        """An odd number of cache lines, so that the rows of a tile fall into different sets."""
        size = 4 * depth // DEPTHS[tiles.engine] + 4 * has_sums * -(-depth // tiles.run)
        return 64 * (-(-size // 64) | 1)

    def at(self, row: IndexLike, k: IndexLike) -> Value:
        stride = self.row_bytes(self.tiles, self.depth, self.has_sums)
        return self.base.at((row - self.first_row) * stride + (k - self.first_k) * (4 // DEPTHS[self.tiles.engine]))

    def sum_at(self, row: IndexLike, k: IndexLike) -> Value:
        return self.at(row, self.first_k + self.depth).at((k - self.first_k) // self.tiles.run * 4)


@dataclass(frozen=True)
class Rows:
    """Packs A to match `columns`.

    Attributes:
        summed_zero_point: The byte engines keep A's codes as they are; this is taken off in the sums alone.
    """

    factor: Factor
    columns: Columns
    summed_zero_point: Array | None

    @property
    def transposes(self) -> bool:
        maps = self.factor.data.maps
        return maps["k"].run() < 4 and maps["m"].run() == UNBOUNDED

    def pack(self, packed: PackedRows, corner: Point, rows: IndexLike, count: IndexLike) -> None:
        """Packs `rows` rows and `count` values along k from `corner` on. It may fill three rows more."""
        f, data = packed.base.f, self.factor.data
        if self.transposes and not packed.has_sums:
            with f.loop(0, count, PACK_DEPTH) as k, f.loop(0, rows, 4) as row:
                point = moved(moved(corner, "m", row), "k", k)
                for i, bits in enumerate(data.read_transposed(point, "k", PACK_DEPTH, "m")):
                    at = moved(point, "m", i)
                    self._store(self._values(bits, at), packed.at(at["m"], at["k"]))
            return
        run = packed.tiles.run if packed.has_sums else packed.depth
        with f.loop(0, rows) as row, f.loop(0, count, run) as start:
            total = Variable(f.value(0, Type("i32", PACK_DEPTH)))
            with f.loop(start, minimum(start + run, count), PACK_DEPTH) as k:
                point = moved(moved(corner, "m", row), "k", k)
                values = self._values(data.read(point, "k", PACK_DEPTH), point)
                self._store(values, packed.at(point["m"], point["k"]))
                if packed.has_sums:
                    if self.summed_zero_point is not None:
                        values = self._masked(values - self.summed_zero_point.integers(point, "k", PACK_DEPTH), point)
                    total.set(total.get() + values)
            if packed.has_sums:
                packed.sum_at(row + corner["m"], start + corner["k"]).store(vectors.total(total.get()))

    def _masked(self, values: Value, point: Point) -> Value:
        real = self.factor.data.extents["k"].real(values.f, point["k"], PACK_DEPTH)
        return values if real is None else real.select(values, 0)

    def _values(self, bits: Value, point: Point) -> Value:
        values = self.factor.values(self.columns.tiles.engine, bits, point, "k")
        return self._masked(values * A_GAIN if self.columns.tiles.top_byte else values, point)

    def _store(self, values: Value, pointer: Value) -> None:
        engine, interleave = self.columns.tiles.engine, self.columns.interleave
        depth = DEPTHS[engine]
        words = values.view("i32") >> 16 if engine == "bf16" else values.view("i32")
        span = depth * interleave
        order = [i - i % span + i % depth * interleave + i % span // depth for i in range(PACK_DEPTH)]
        pointer.store(words.convert("trunc", f"i{32 // depth}").shuffle(order))
