"""What the micro-kernel and the packing routines ask of an arithmetic. `plan.traits` has what planning asks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from jdnn.kernels.llvm.codegen.arrays import Point, moved
from jdnn.kernels.llvm.codegen.ir import Type, Value
from jdnn.kernels.llvm.codegen.operands import Decoder
from jdnn.kernels.llvm.plan.register_tile import RegisterTile
from jdnn.kernels.llvm.plan.traits import Traits


class Field(NamedTuple):
    """One value of B in each lane of `bits`, from the bit `shift` on. The first lane's is that at `point`."""

    bits: Value
    point: Point
    shift: int = 0


class Sum(NamedTuple):
    """An accumulator within a step: what it `held`, and products that are still `pending` in a narrower type."""

    held: Value
    pending: Value | None = None


class Arithmetic(Traits):
    """The methods that emit code.

    The micro-kernel is ``sum = multiply_add(sum, a, b)``, where `b` is a vector of words and `a` one word in every
    lane. The contract is that, after `settle`, `finish` and the corrections, each lane has gained the KR products of
    the values in those words, zero points taken off, exactly if the arithmetic `is_integer`, and times `gain`.
    For that:

    - Word ``j`` of a stored word of B holds its values ``j * KR`` onwards or, with an `interleave` above 1, the values
      ``j``, ``j + interleave`` and so on.
    - A word whose bits are all zero adds nothing, in A and in B. That is how K is padded.
    - One that `corrects` multiplies bytes: B's column sums are its product with words of four ones.
    - An instruction that not every CPU has is named in `vectors`, beside its software model.

    Attributes:
        pending_words: So many words may be multiplied before `settle` must be called; None for any number.
    """

    def for_tile(self, tile: RegisterTile) -> Arithmetic:
        """The form of this arithmetic that suits the way in which the tile reads B."""
        return self

    @property
    def pending_words(self) -> int | None:
        return None

    @property
    def gain(self) -> float:
        """How much too large the sums are. The epilogue takes it back."""
        return 1.0

    @property
    def accumulator_type(self) -> Type:
        return Type("i32" if self.is_integer else "float", self.isa.lanes)

    # Loads

    @abstractmethod
    def a_values(self, a: Decoder, bits: Value, point: Point) -> Value:
        """Stored values along K, one in each 32-bit lane, as the numbers to multiply."""

    def a_bits(self, values: Value) -> Value:
        """`a_values` as int32, whose lowest 32 / KR bits are packed."""
        return values.view("i32")

    @abstractmethod
    def join(self, b: Decoder, fields: Sequence[Field]) -> Value:
        """A vector of words from its KR values."""

    def split(self, b: Decoder, stored: Value, point: Point, number: int) -> Value:
        """One of the vectors of words that a vector of stored words holds. Its first lane is that at `point`."""
        values = range(number * self.kr, (number + 1) * self.kr)
        return self.join(b, [Field(stored, moved(point, "k", i), i * b.data.bits) for i in values])

    @property
    def split_order(self) -> Sequence[int]:
        """The numbers of the words in a stored word, in the order that keeps the fewest registers busy."""
        return range(self.gemm.b_word_depth // self.kr)

    # The multiply

    @abstractmethod
    def multiply_add(self, total: Sum, a: Value, b: Value) -> Sum: ...

    def settle(self, total: Sum) -> Sum:
        """The sum with nothing pending."""
        return total

    def lane_of_a(self, words: Value, lane: int) -> Value:
        """One word in every lane, in the form that LLVM folds into a multiplication by lane."""
        return words.shuffle([lane] * words.type.lanes)

    def multiply_add_blocks(self, total: Value, a: Value, b: Value) -> Value:
        """As `vectors.mmla_bytes`. Asked only of an arithmetic that `has_mmla`."""
        raise NotImplementedError

    @property
    def amx_instruction(self) -> str:
        """The name of its multiply-add on tile registers. Asked only of an arithmetic that `has_amx`."""
        raise NotImplementedError

    def finish(self, total: Value) -> Value:
        """The sum of a group, from its accumulator."""
        return total

    # Corrections, of one group's sums. They are asked only of an arithmetic that `corrects`.

    @property
    def starts_corrected(self) -> bool:
        """Whether `row_sum` is all that B's zero point takes from a row's sums, so that they can start from it."""
        return self.needs_row_sums and not (self.gemm.b.zero_point or self.gemm.b.offset)

    def less_a_zero_point(self, total: Value, column_sum: Value, zero_point: Value | None) -> Value:
        """`column_sum` is the product of B with a row of ones."""
        raise NotImplementedError

    def row_sum(self, total: Value) -> Value:
        """What packing keeps for a row, from the sum of its codes less their zero points, if it `needs_row_sums`."""
        raise NotImplementedError

    def less_b_zero_point(self, total: Value, row_sum: Value, zero_point: Value | None) -> Value:
        """`row_sum` is in every lane. Not asked of one that `starts_corrected`."""
        raise NotImplementedError
