"""Packs rows of A into words, to be broadcast one at a time."""

from __future__ import annotations

from dataclasses import dataclass

from jdnn.kernels.llvm.codegen import vectors
from jdnn.kernels.llvm.codegen.arithmetic.contract import Arithmetic
from jdnn.kernels.llvm.codegen.arrays import Array, Point, moved
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, minimum
from jdnn.kernels.llvm.codegen.ir import Type, Value
from jdnn.kernels.llvm.codegen.operands import Decoder
from jdnn.kernels.llvm.codegen.rows import StoredRows
from jdnn.kernels.llvm.codegen.scratch import PackedA
from jdnn.kernels.llvm.plan.gemm import PACK_DEPTH


@dataclass(frozen=True)
class RowPacker:
    """Takes A's bits from `source`, through `decoder`, to the words of `arithmetic`.

    Attributes:
        interleave: That of the words of B, which A's must match.
        summed_zero_point: An arithmetic that corrects keeps A's codes as they are; this is taken off in the sums alone.
    """

    source: StoredRows
    decoder: Decoder
    arithmetic: Arithmetic
    interleave: int
    summed_zero_point: Array | None

    def pack(self, packed: PackedA, corner: Point, rows: IndexLike, count: IndexLike) -> None:
        """Packs `rows` rows and `count` values along K from `corner` on. It may fill three rows more."""
        f, has_sums = packed.base.f, packed.format.has_sums
        if self.source.transposes and not has_sums:
            with f.loop(0, count, PACK_DEPTH) as k, f.loop(0, rows, 4) as row:
                point = moved(moved(corner, "m", row), "k", k)
                for i, bits in enumerate(self.source.read_transposed(point)):
                    at = moved(point, "m", i)
                    self._store(self._values(bits, at), packed.pointer(at))
            return
        group = packed.format.group if has_sums else packed.format.depth
        with f.loop(0, rows) as row:
            self.source.prepare(moved(corner, "m", row))
            with f.loop(0, count, group) as start:
                total = f.variable(f.value(0, Type("i32", PACK_DEPTH)))
                end = start + group if Index.of(count).alignment % group == 0 else minimum(start + group, count)
                with f.loop(start, end, PACK_DEPTH) as k:
                    point = moved(moved(corner, "m", row), "k", k)
                    values = self._values(self.source.read(point), point)
                    self._store(values, packed.pointer(point))
                    if has_sums:
                        summed = self._less_zero_point(values, point)
                        total.set(total.get() + summed)
                if has_sums:
                    row_sum = self.arithmetic.row_sum(vectors.total(total.get()))
                    packed.sum_pointer(row + corner["m"], start + corner["k"]).store(row_sum)

    def pad(self, packed: PackedA, corner: Point, rows: IndexLike, count: IndexLike) -> None:
        """As `pack`, for rows that all stand for zero. No sums are kept."""
        f, zero_point = packed.base.f, self.summed_zero_point
        with f.loop(0, rows) as row, f.loop(0, count, PACK_DEPTH) as k:
            point = moved(moved(corner, "m", row), "k", k)
            codes = zero_point and zero_point.integers(point, "k", PACK_DEPTH)
            self._store(codes or f.value(0, Type("i32", PACK_DEPTH)), packed.pointer(point))

    def _masked(self, values: Value, point: Point) -> Value:
        real = self.source.data.extents["k"].real(values.f, point["k"], PACK_DEPTH)
        return values if real is None else real.select(values, 0)

    def _values(self, bits: Value, point: Point) -> Value:
        return self._masked(self.arithmetic.a_values(self.decoder, bits, point), point)

    def _less_zero_point(self, values: Value, point: Point) -> Value:
        if self.summed_zero_point is None:
            return values
        return self._masked(values - self.summed_zero_point.integers(point, "k", PACK_DEPTH), point)

    def _store(self, values: Value, pointer: Value) -> None:
        kr = self.arithmetic.kr
        span = kr * self.interleave
        order = [i - i % span + i % kr * self.interleave + i % span // kr for i in range(PACK_DEPTH)]
        pointer.store(self.arithmetic.a_bits(values).convert("trunc", f"i{32 // kr}").shuffle(order))
