"""Where the rows of A come from, on their way to being packed.

This is the interface between src and the loop nest. A source gives the bits of A's type, a vector along K at a time.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jdnn.core import dtypes
from jdnn.kernels.addressing import UNBOUNDED, IndexMap
from jdnn.kernels.llvm.codegen import elements, vectors
from jdnn.kernels.llvm.codegen.arrays import Array, Extent, Point, moved
from jdnn.kernels.llvm.codegen.index import clipped
from jdnn.kernels.llvm.codegen.ir import I32, Type, Value
from jdnn.kernels.llvm.plan.gemm import PACK_DEPTH, Gemm
from jdnn.kernels.problem import Memory
from jdnn.layouts import Layout, round_up

_INFINITY = 0x7F800000
_LEAST_NORMAL = 2.0**-126
"""A smaller scale is too coarse to keep codes within 127, and counts as zero."""
_SCALE_LANES = 8


@dataclass(frozen=True)
class StoredRows:
    """The rows as they lie in `data`."""

    data: Array

    @property
    def transposes(self) -> bool:
        """Whether `read_transposed` is the quicker way."""
        return self.data.maps["k"].run() < 4 and self.data.maps["m"].run() == UNBOUNDED

    def prepare(self, row: Point) -> None:
        """Called once for each row, before it is read."""

    def prepare_padding(self, row: Point) -> None:
        """Called instead for a row that stands for zeros."""

    def read(self, point: Point) -> Value:
        """`PACK_DEPTH` values along K. Where K is not real they may be anything."""
        return self.data.read(point, "k", PACK_DEPTH)

    def read_transposed(self, point: Point) -> list[Value]:
        """`read` for four rows."""
        return self.data.read_transposed(point, "k", PACK_DEPTH, "m", min(PACK_DEPTH, self.data.extents["k"].size))


class BfloatRows(StoredRows):
    """Floats, rounded to bfloat16."""

    def read(self, point: Point) -> Value:
        return self._rounded(super().read(point))

    def read_transposed(self, point: Point) -> list[Value]:
        return [self._rounded(bits) for bits in super().read_transposed(point)]

    def _rounded(self, bits: Value) -> Value:
        return elements.from_floats(elements.to_floats(bits, self.data.memory.dtype), dtypes.BF16)


@dataclass(frozen=True)
class QuantizedRows(StoredRows):
    """Floats, rounded to int8 as `Product.activations` lays down.

    `prepare` writes a row's `scales`, and their reciprocals in the second half of its room.
    """

    scales: Array
    scales_per_row: int

    @property
    def transposes(self) -> bool:
        return False

    @property
    def _half(self) -> int:
        """In bytes."""
        return self.scales_per_row * 2

    def prepare(self, row: Point) -> None:
        """Sizes are compared as integers: that orders them as floats, with NaN above infinity."""
        f, k, first = self.data.f, self.data.extents["k"], self.scales.pointer(row)
        # Where K walks through padding, a stretch of it may hold values of several groups.
        run = 1 if k.limits and self.scales.maps["k"] else min(self.scales.maps["k"].constant_run, k.reach)
        lanes, slots = math.gcd(run, PACK_DEPTH), Type("i32", _SCALE_LANES)
        with f.loop(0, self._half, _SCALE_LANES * 4) as offset:
            first.store(f.value(0, slots), offset)
        with f.loop(0, k.size, run) as start:  # a group may come as several runs, where K folds several dims
            largest = f.variable(f.value(0, Type("i32", lanes)))
            with f.loop(start, start + clipped(start, run, k.reach), lanes) as at:
                size = self.data.floats(moved(row, "k", at), "k", lanes).view("i32") & 0x7FFFFFFF
                real = k.real(f, at, lanes)
                largest.set(largest.get().intrinsic("smax", size if real is None else real.select(size, 0)))
            slot = self.scales.pointer(moved(row, "k", start))
            slot.store(vectors.largest(largest.get()).intrinsic("smax", slot.load(I32)))
        with f.loop(0, self._half, _SCALE_LANES * 4) as offset:
            size = first.load(slots, offset)
            scale = (size < _INFINITY).select(size.view("float") / 127.0, math.nan)
            first.store(scale, offset)
            first.store((scale >= _LEAST_NORMAL).select(1.0 / scale, 0.0), offset + self._half)

    def read(self, point: Point) -> Value:
        """A product with the reciprocal, corrected once by its remainder, is the quotient to the last bit.

        See Brisebarre, Muller and Raina (2004). A division takes seven times as long.
        """
        vectors.prefetch(self.data.pointer(moved(point, "m", 2)))  # or `prepare` would wait for memory
        reciprocals = replace(self.scales, base=self.scales.base.at(self._half))
        x, scale, reciprocal = (array.floats(point, "k", PACK_DEPTH) for array in (self.data, self.scales, reciprocals))
        ratio = x * reciprocal
        return vectors.nearest_integers((-ratio).intrinsic("fma", scale, x).intrinsic("fma", reciprocal, ratio))


def scales_per_row(gemm: Gemm, depth: int) -> int:
    """The room for the scales of a row of `depth` values that is quantized, and their reciprocals; 0 if none is."""
    if gemm.a_source is None or gemm.a.scale is None:
        return 0
    return 2 * round_up(gemm.k.map(gemm.a.scale).bound(depth) + 1, _SCALE_LANES)


def scale_array(base: Value, gemm: Gemm, depth: int, extents: Mapping[str, Extent]) -> Array:
    """The scales of quantized rows, at `base`. Each row that the loops visit has its own, real or padding."""
    assert gemm.a.scale is not None
    per_row = scales_per_row(gemm, depth)
    by_row, by_batch = (IndexMap.linear(stride) for stride in (per_row, gemm.m.size * per_row))
    maps = {"batch": by_batch, "m": by_row, "n": IndexMap(), "k": gemm.k.map(gemm.a.scale)}
    room = Memory(gemm.a.scale.slot, dtypes.F32, (gemm.batch.size * gemm.m.size * per_row,), Layout.plain(1), (), ())
    return Array(base, room, maps, extents)
