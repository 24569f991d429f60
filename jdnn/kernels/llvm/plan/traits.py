"""What planning asks of an arithmetic, and what follows for the loads of A and B.

An arithmetic is a multiply-add on *words*: 32 bits that hold KR successive values along K. `codegen.arithmetic` has
the classes, and the half of their contract that emits code.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from jdnn.kernels.addressing import UNBOUNDED
from jdnn.kernels.llvm.plan.gemm import Gemm
from jdnn.kernels.llvm.plan.isa import Isa
from jdnn.kernels.problem import Operand

BLoad = Literal["words", "transposed", "elements"]
"""How B reaches the registers.

- "words": each lane of a vector holds successive values along K, as `prepack` lays them out.
- "transposed": B is contiguous along K, and four words of each column are transposed in registers.
- "elements": one value for each lane, from any layout.
"""


@dataclass(frozen=True)
class Traits(ABC):
    """An arithmetic, as it is for one GEMM on one instruction set.

    Attributes:
        name: What `explain` and the plan call it.
        kr: The values in a word, whose products one instruction sums into a lane.
        is_integer: Whether the accumulators are int32, and else float32.
        is_latency_bound: Whether one instruction multiplies and adds, so that each sum waits for the product before.
        scales_values: Whether a word can hold a value times its scale. If not, scales wait for a group's sum.
        corrects: Whether codes are multiplied as they are, and their zero points corrected for in a group's sum.
        step_words: The words that a step along K should hold, if the arithmetic cares.
        spare_rows: The rows by which the register tile shrinks, to leave it registers for its own use.
        decodes_cheaply: Whether a stored word of B becomes words in so few instructions that two tiles may both do it.
        needs_headroom: Whether its sums are right only if B has the `Operand.headroom` that it claims.
        has_gemv: Whether vectors can also run along K.
        has_mmla, has_amx: Whether an instruction set with that engine can multiply these words on it.
    """

    gemm: Gemm
    isa: Isa

    name: ClassVar[str]
    kr: ClassVar[int]
    is_integer: ClassVar[bool] = False
    is_latency_bound: ClassVar[bool] = True
    scales_values: ClassVar[bool] = False
    corrects: ClassVar[bool] = False
    step_words: ClassVar[int | None] = None
    spare_rows: ClassVar[int] = 0
    decodes_cheaply: ClassVar[bool] = True
    needs_headroom: ClassVar[bool] = False
    has_gemv: ClassVar[bool] = False
    has_mmla: ClassVar[bool] = False
    has_amx: ClassVar[bool] = False

    @abstractmethod
    def applies(self) -> bool:
        """Whether the instruction set has it, and it is exact for these types, scales and zero points."""

    @property
    def suits_window(self) -> bool:
        """A band's words are channels, which lie along K only if the taps do. It keeps no sums of A's rows."""
        return self.gemm.window is None or (not self.needs_row_sums and (self.kr == 1 or self.gemm.window == "k"))

    def is_native(self, operand: Operand) -> bool:
        """Whether it multiplies the operand's stored bits as they are."""
        return False

    @property
    def flips_a(self) -> bool:
        """Whether A's signed codes are packed with 128 added, which counts as that much more zero point."""
        return False

    @property
    def flips_b(self) -> bool:
        """Whether B's codes get their top bit inverted, as the instruction wants the other signedness."""
        return False

    @property
    def needs_row_sums(self) -> bool:
        """Whether correcting takes A's sum over each group."""
        return self.corrects and bool(self.flips_b or self.gemm.b.zero_point or self.gemm.b.offset)

    @property
    def needs_column_sums(self) -> bool:
        """Whether correcting takes B's sum over each group."""
        return self.corrects and (self.flips_a or self.gemm.a.zero_point is not None)

    @property
    def splits_words(self) -> bool:
        """Whether it can make its words from whole stored words of B."""
        return True

    @property
    def interleave(self) -> int:
        """Interleave factor: value i of a stored word goes to word i % interleave. A is packed to match."""
        return 1

    @property
    def decodes_slowly(self) -> bool:
        """Whether decoding B takes longer than reading it from memory."""
        return False

    @property
    def has_top_byte(self) -> bool:
        """Whether B's codes can become floats by way of a lane's top byte, which is quicker."""
        return False

    @property
    def value_bytes(self) -> int:
        return 4 // self.kr


ArithmeticFor = Callable[[Gemm, Isa], Traits]
"""Chooses the arithmetic. Planners are handed this, as the arithmetics belong to the generator."""


def b_load(gemm: Gemm, arithmetic: Traits, isa: Isa) -> BLoad:
    along_k, along_n, depth = gemm.k.map(gemm.b.data), gemm.n.map(gemm.b.data), gemm.b_word_depth
    if not arithmetic.splits_words:
        return "elements"
    if depth > 1 and along_k.run() % depth == 0 and along_n.run(depth) % isa.lanes == 0:
        return "words"
    return "transposed" if along_k.run() % (4 * depth) == 0 and along_n.run() < isa.lanes else "elements"


def load_depth(load: BLoad, gemm: Gemm, arithmetic: Traits) -> int:
    """The values along K that one load of B brings."""
    return {"words": gemm.b_word_depth, "transposed": 4 * gemm.b_word_depth, "elements": arithmetic.kr}[load]


def b_is_ready(gemm: Gemm, arithmetic: Traits, isa: Isa) -> bool:
    """Whether a plain vector load of B gives words, with nothing to decode."""
    plain = b_load(gemm, arithmetic, isa) == ("elements" if arithmetic.kr == 1 else "words")
    contiguous = plain and gemm.n.map(gemm.b.data).run(arithmetic.kr) % isa.lanes == 0
    scaled = arithmetic.scales_values and gemm.group(gemm.b.scale) != UNBOUNDED
    return arithmetic.is_native(gemm.b) and contiguous and not arithmetic.flips_b and not scaled


def a_is_ready(gemm: Gemm, arithmetic: Traits) -> bool:
    """Whether a plain load of A gives a word, with no padding to mask, no order to change and no row sums to take."""
    padded = gemm.k.limits or gemm.m.limits or gemm.batch.limits
    scaled = arithmetic.scales_values and gemm.group(gemm.a.scale) != UNBOUNDED
    contiguous = gemm.k.map(gemm.a.data).run() % arithmetic.kr == 0 and arithmetic.interleave == 1
    return arithmetic.is_native(gemm.a) and contiguous and not (padded or scaled or arithmetic.needs_row_sums)
