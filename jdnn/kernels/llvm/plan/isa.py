"""The instruction sets that kernels are generated for, and what else a plan knows about a CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Isa:
    """What the generator needs to know about an instruction set.

    Attributes:
        features: LLVM's names of all that the code may use; the CPU must have every one.
        lanes: The 32-bit lanes of a vector.
        mr, vectors: The rows and the vectors of accumulators that fill the register file. NR is `vectors` * `lanes`.
        byte_dot: The instruction that sums four byte products into a lane: "vnni", "dotprod" or None.
        bf16_dot: Whether an instruction sums two bfloat16 products into a lane.
        has_mmla: Whether it has Arm's products of 2x2 words, of bytes and of bfloat16.
        has_amx: Whether it has Intel's tile registers, with their products of bytes and of bfloat16.
        model: Whether this is a software model: the same kernels, with portable stand-ins for the special
            instructions, compiled for the host. It lets any machine test every instruction set's values.
    """

    name: str
    arch: str
    features: tuple[str, ...]
    lanes: int
    registers: int
    mr: int
    vectors: int
    byte_dot: Literal["vnni", "dotprod"] | None = None
    bf16_dot: bool = False
    has_mmla: bool = False
    has_amx: bool = False
    model: bool = False

    @property
    def by_lane(self) -> bool:
        """Whether a multiplication can take one factor from a lane of a register, so that nothing is broadcast.

        Each row of a tile then holds a register for its words of A.
        """
        return self.arch == "aarch64"


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AMX = (*_AVX512, "avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16")

# Weakest first within an architecture.
ALL = {
    isa.name: isa
    for isa in (
        Isa("avx2", "x86_64", _AVX2, 8, 16, 6, 2),
        Isa("avx2_vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 16, 6, 2, "vnni"),
        Isa("avx512", "x86_64", _AVX512, 16, 32, 6, 4),
        Isa("avx512_vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, 32, 6, 4, "vnni"),
        Isa("avx512_bf16", "x86_64", (*_AVX512, "avx512vnni", "avx512bf16"), 16, 32, 6, 4, "vnni", True),
        Isa("avx512_amx", "x86_64", _AMX, 16, 32, 6, 4, "vnni", True, has_amx=True),
        Isa("neon", "aarch64", ("neon",), 4, 32, 5, 4),
        Isa("neon_dot", "aarch64", ("neon", "dotprod"), 4, 32, 5, 4, "dotprod"),
        Isa("neon_i8mm", "aarch64", ("neon", "dotprod", "i8mm", "bf16"), 4, 32, 5, 4, "dotprod", True, has_mmla=True),
    )
}


class Engine(NamedTuple):
    """Instructions that multiply matrices: LLVM's `feature`, and the type of src that jdnn has kernels on them for."""

    feature: str
    src: str | None


ENGINES = {
    "AMX int8": Engine("amx-int8", "int8"),
    "AMX BF16": Engine("amx-bf16", "bfloat16"),
    "i8mm": Engine("i8mm", "int8"),
    "BF16": Engine("bf16", "bfloat16"),
    "SME": Engine("sme", None),
}


@dataclass(frozen=True)
class Machine:
    """What tile sizes depend on beyond the instruction set. Cache sizes are bytes for one core.

    Attributes:
        leads_streams: Whether memory is read fastest with software prefetch into L1 just ahead of each stream, as on
            Intel's cores. AMD's hardware does as well alone.
        single_stream: Whether one stream with software prefetch a page ahead beats several, as on Zen 5.
        has_one_multiplier: Whether a core multiplies one vector of integers while it adds three, like Zen 2.
    """

    threads: int
    l1: int = 32 << 10
    l2: int = 512 << 10
    leads_streams: bool = False
    single_stream: bool = False
    has_one_multiplier: bool = False
