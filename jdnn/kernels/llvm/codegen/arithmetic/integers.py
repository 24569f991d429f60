"""The arithmetics that sum integer codes exactly, in int32."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.kernels.addressing import UNBOUNDED
from jdnn.kernels.llvm.codegen import elements, vectors
from jdnn.kernels.llvm.codegen.arithmetic.contract import Arithmetic, Field, Sum
from jdnn.kernels.llvm.codegen.arrays import Point
from jdnn.kernels.llvm.codegen.ir import Value
from jdnn.kernels.llvm.codegen.operands import Decoder
from jdnn.kernels.llvm.plan.gemm import PACK_DEPTH
from jdnn.kernels.llvm.plan.traits import b_load
from jdnn.kernels.problem import Operand
from jdnn.layouts import ceil_div

_FEWEST_ROWS = 8
"""With fewer, checking B's headroom takes what summing in 16 bits gains."""


class _Integer(Arithmetic):
    is_integer = True

    @property
    def interleave(self) -> int:
        """A shift and a mask take every second or fourth value of a stored word, and leave it where it is needed."""
        return self.gemm.b_word_depth // self.kr

    @property
    def _b_dtype(self) -> DType:
        """That of B's codes once they are looked up."""
        return dtypes.S8 if self.gemm.b.table else self.gemm.b.data.dtype

    @property
    def _bias(self) -> int:
        """What flipping adds to each of B's codes."""
        dtype = self._b_dtype
        half = 1 << dtypes.bits(dtype) - 1
        return self.flips_b * (half if elements.is_signed(dtype) else -half)

    def a_values(self, a: Decoder, bits: Value, point: Point) -> Value:
        return a.integers(bits, point, "k")

    def join(self, b: Decoder, fields: Sequence[Field]) -> Value:
        width, codes = 32 // self.kr, [b.integers(field.bits, field.point, "n", field.shift) for field in fields]
        word = None
        for i, x in enumerate(codes):
            placed = (x + self._bias & (1 << width) - 1) << i * width
            word = placed if word is None else word | placed
        assert word is not None
        return word


class Int16Pairs(_Integer):
    """Two 16-bit products into each lane. A code less its zero point fits, so there is nothing to correct."""

    name, kr = "int16", 2
    is_latency_bound = False

    def applies(self) -> bool:
        gemm = self.gemm
        return gemm.is_integer and gemm.group(gemm.a.scale, gemm.b.scale) % 8 == 0 and gemm.b.offset is None

    @property
    def splits_words(self) -> bool:
        gemm = self.gemm
        return (
            gemm.group(gemm.a.scale, gemm.b.scale, gemm.b.zero_point) % gemm.b_word_depth == 0 and not gemm.b.high_bits
        )

    def split(self, b: Decoder, stored: Value, point: Point, number: int) -> Value:
        zero_point = stored.f.once((stored.text, "zero point"), lambda: b.zero_points(point, "n", stored.type.lanes))
        x = elements.to_integers(stored.view("i16"), b.dtype, number * b.data.bits)
        if b.table:
            x = elements.to_integers(vectors.look_up_bytes(self.isa, [*map(int, b.table)], x).view("i16"), dtypes.S8)
        return (x if zero_point is None else x - vectors.repeated(zero_point, "i16")).view("i32")

    def lane_of_a(self, words: Value, lane: int) -> Value:
        return words.view("i16").shuffle([2 * lane, 2 * lane + 1] * words.type.lanes).view("i32")

    def multiply_add(self, total: Sum, a: Value, b: Value) -> Sum:
        return Sum(vectors.pinned(self.isa, vectors.dot_shorts(self.isa, total.held, a, b)))


class _Bytes(_Integer):
    """Multiplies the codes as they are. With ``za`` and ``zb`` for the zero points, over one group,

    ``sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)``.

    Flipping B's codes adds `_bias` to each, and so counts as that much more zero point. B's offset adds
    ``offset * sum(a - za)``, after B's scale.
    """

    kr = 4
    corrects = True

    @property
    def _can_correct(self) -> bool:
        """Zero points must hold still for a group of scales, and A's sums are taken a packed vector at a time."""
        gemm = self.gemm
        scales, zero_points = gemm.group(gemm.a.scale, gemm.b.scale), gemm.group(gemm.a.zero_point, gemm.b.zero_point)
        aligned = zero_points == UNBOUNDED or zero_points % (PACK_DEPTH if scales == UNBOUNDED else scales) == 0
        offset_has_groups = gemm.b.offset is None or gemm.group(gemm.b.scale) != UNBOUNDED
        return gemm.is_integer and aligned and scales % PACK_DEPTH == 0 and offset_has_groups

    @property
    def splits_words(self) -> bool:
        return self.gemm.b_splits_into_bytes

    @property
    def _a_is_signed(self) -> bool:
        return elements.is_signed(self.gemm.a.data.dtype)

    @property
    def flips_b(self) -> bool:
        """Codes of 2 to 6 bits become 0 to 63 at most, which is right as a signed byte and as an unsigned one."""
        dtype = self._b_dtype
        wants_signed = dtype not in dtypes.PACKED and vectors.partner_is_signed(self.isa, self._a_is_signed)
        return elements.is_signed(dtype) != wants_signed

    def split(self, b: Decoder, stored: Value, point: Point, number: int) -> Value:
        def words() -> list[Value]:
            if b.table:
                table = [int(value) + self._bias for value in b.table]
                return [
                    vectors.look_up_bytes(self.isa, table, b.as_bytes(stored, point, i)).view("i32") for i in (0, 1)
                ]
            codes = stored ^ (0x88888888 if b.data.bits == 4 else 0x80808080) if self.flips_b else stored
            return [b.as_bytes(codes, point, i) for i in range(self.interleave)] if b.data.bits < 8 else [codes]

        return stored.f.once((stored.text, "words"), words)[number]

    def less_a_zero_point(self, total: Value, column_sum: Value, zero_point: Value | None) -> Value:
        return total - column_sum * zero_point

    def row_sum(self, total: Value) -> Value:
        return total * -self._bias if self.starts_corrected else total

    def less_b_zero_point(self, total: Value, row_sum: Value, zero_point: Value | None) -> Value:
        return total - row_sum * (self._bias if zero_point is None else zero_point + self._bias)


class ByteDots(_Bytes):
    """Four byte products into each lane: VNNI, or NEON's dot products."""

    name = "int8"
    has_mmla = True

    def applies(self) -> bool:
        return self.isa.byte_dot is not None and self._can_correct

    def is_native(self, operand: Operand) -> bool:
        return operand.data.dtype in (dtypes.S8, dtypes.U8)

    def multiply_add(self, total: Sum, a: Value, b: Value) -> Sum:
        return Sum(vectors.pinned(self.isa, vectors.dot_bytes(self.isa, total.held, a, b, self._a_is_signed)))

    def multiply_add_blocks(self, total: Value, a: Value, b: Value) -> Value:
        return vectors.pinned(self.isa, vectors.mmla_bytes(self.isa, total, a, b, self._a_is_signed))


class _PairSums(_Bytes):
    """x86 without VNNI adds pairs of byte products into 16-bit lanes. Widening those takes a multiplier's turn too."""

    is_latency_bound = False

    def multiply_add(self, total: Sum, a: Value, b: Value) -> Sum:
        pairs = vectors.dot_byte_pairs(self.isa, a, b, self._a_is_signed)
        return Sum(total.held, vectors.pinned(self.isa, pairs if total.pending is None else total.pending + pairs))

    def settle(self, total: Sum) -> Sum:
        if total.pending is None:
            return total
        return Sum(vectors.dot_shorts(self.isa, total.held, total.pending, total.pending.like(1)))


class BytePairs(_PairSums):
    """Unsigned bytes by signed ones that have headroom: a whole step is summed in 16 bits. Signed A is flipped."""

    name = "pairs"
    needs_headroom = True

    def applies(self) -> bool:
        gemm = self.gemm
        is_plain = gemm.b.data.dtype == dtypes.S8 and dtypes.bits(gemm.a.data.dtype) == 8 and not gemm.b.is_coded
        pays = self.step_words > 1 and gemm.m.size >= _FEWEST_ROWS and self.isa.arch == "x86_64"
        return is_plain and pays and self._can_correct and b_load(gemm, self, self.isa) == "words"

    @property
    def step_words(self) -> int:  # type: ignore[override]
        return math.gcd(self.gemm.b.headroom or 1, ceil_div(self.gemm.k.size, self.kr))

    @property
    def flips_a(self) -> bool:
        return elements.is_signed(self.gemm.a.data.dtype)

    @property
    def _a_is_signed(self) -> bool:
        return False

    def is_native(self, operand: Operand) -> bool:
        return not (operand is self.gemm.a and self.flips_a)

    def a_bits(self, values: Value) -> Value:
        return values ^ 0x80 if self.flips_a else values

    def less_a_zero_point(self, total: Value, column_sum: Value, zero_point: Value | None) -> Value:
        bias = 128 * self.flips_a
        return total - column_sum * (bias if zero_point is None else zero_point + bias)


class SingleBytes(BytePairs):
    """What `BytePairs` falls back to: with one code of each pair masked, no product can saturate."""

    def multiply_add(self, total: Sum, a: Value, b: Value) -> Sum:
        for mask in (0x00FF00FF, 0xFF00FF00):
            total = self.settle(super().multiply_add(total, a, b & mask))
        return total


class NibblePairs(_PairSums):
    """Bytes by packed codes, which are so small that several pairs of products cannot saturate."""

    name = "int4"
    step_words = 8
    spare_rows = 2  # each accumulator has its pending sums too

    def applies(self) -> bool:
        return self.isa.arch == "x86_64" and self._b_dtype in dtypes.PACKED and self._can_correct

    @property
    def pending_words(self) -> int:
        """2 * 8 * 128 * 15 and 2 * 4 * 255 * 15 are below 2**15. A further bit halves that: 2 * 2 * 128 * 63 is too."""
        return (8 if self._a_is_signed else 4) >> max(0, self.gemm.b.code_bits - 4)
