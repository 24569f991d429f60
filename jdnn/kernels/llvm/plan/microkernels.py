"""What planning asks of a micro-kernel: whether it applies, its register tile, its blocks, and how it takes A.

`codegen.microkernels` has the half of each that emits code, under the same name.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from jdnn.core import dtypes
from jdnn.kernels.addressing import UNBOUNDED
from jdnn.kernels.llvm.plan import amx, blocking, mmla, register_tile
from jdnn.kernels.llvm.plan.blocking import LONGEST_RUN, BlockSize, MicrokernelRules
from jdnn.kernels.llvm.plan.gemm import Gemm
from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.register_tile import RegisterTile
from jdnn.kernels.llvm.plan.traits import Traits, a_is_ready
from jdnn.layouts import ceil_div


@dataclass(frozen=True)
class OuterProductRules:
    """Vectors run along N, and each step adds an outer product to the tile. It takes any GEMM.

    The methods are those of `blocking.MicrokernelRules`.
    """

    gemm: Gemm
    arithmetic: Traits
    isa: Isa

    name: ClassVar[str] = "outer product"

    def applies(self) -> bool:
        return True

    def tile(self) -> RegisterTile:
        return register_tile.choose(self.name, self.gemm, self.arithmetic, self.isa)

    def block(self, tile: RegisterTile, machine: Machine, streams: bool) -> BlockSize:
        gemm, arithmetic, nr = self.gemm, self.arithmetic, tile.vectors * self.isa.lanes
        size, one_tile = arithmetic.value_bytes, gemm.m.size <= tile.mr
        if gemm.window == "m":
            return blocking.block_for_band(gemm, nr, machine)
        if streams and gemm.b_is_strided and gemm.n.map(gemm.b.data).run() >= 256:
            return blocking.follow_rows_of_b(gemm, size, nr, one_tile, machine)
        if streams:
            return blocking.follow_panels_of_b(gemm, size, nr, one_tile, machine)
        if not tile.packs_b and arithmetic.is_native(gemm.a) and not gemm.a_is_transposed:
            deep = blocking.block_in_place(gemm, size, nr, machine)
            if gemm.k.size >= deep.kc or (not gemm.window and self.reads_a_in_place(tile, deep.kc, machine)):
                return deep
        return blocking.block_for_packing(gemm, size, nr, machine)

    def group(self, tile: RegisterTile, kc: int, streams: bool) -> int:
        """A deep stream of floats is summed in runs."""
        if streams and tile.group == UNBOUNDED and not self.arithmetic.is_integer and kc > 2 * LONGEST_RUN:
            return math.lcm(LONGEST_RUN, tile.step)
        return min(tile.group, kc)

    def reads_a_in_place(self, tile: RegisterTile, kc: int, machine: Machine) -> bool:
        """Packing gains nothing if A holds words, in whole steps, and a tile's rows lie close enough for L1.

        Where they lie side by side, as in the gradient of weights, each step needs one line, which L2 serves in time.
        """
        gemm, data = self.gemm, self.gemm.a.data
        along_k = gemm.k.map(data)
        cache = machine.l2 // 2 if gemm.m.map(data).run() >= 16 and not gemm.window else machine.l1
        compact = along_k.run() >= 16 or along_k.bound(kc) * dtypes.bits(data.dtype) // 8 <= cache
        return a_is_ready(gemm, self.arithmetic) and compact and gemm.k.size % tile.step == 0


class PairSumsRules(OuterProductRules):
    """The same tiles, for an arithmetic that has each block of B checked first."""

    name = "pair sums"

    def applies(self) -> bool:
        return self.arithmetic.needs_headroom


class MmlaRules(OuterProductRules):
    """Arm's `smmla` and `bfmmla` multiply two rows by two columns, over two words. `plan.mmla` has their rules."""

    name = "mmla"

    def applies(self) -> bool:
        return mmla.applies(self.arithmetic)

    def tile(self) -> RegisterTile:
        return mmla.tile(self.name, self.arithmetic)

    def reads_a_in_place(self, tile: RegisterTile, kc: int, machine: Machine) -> bool:
        return not mmla.pays_to_pair_rows(self.gemm) and super().reads_a_in_place(tile, kc, machine)


class AmxRules(OuterProductRules):
    """Intel's AMX multiplies 16 rows by 16 columns, over 16 words. `plan.amx` has its rules."""

    name = "amx"

    def applies(self) -> bool:
        return amx.applies(self.arithmetic)

    def tile(self) -> RegisterTile:
        return amx.tile(self.name, self.arithmetic)

    def block(self, tile: RegisterTile, machine: Machine, streams: bool) -> BlockSize:
        gemm, size, nr = self.gemm, self.arithmetic.value_bytes, tile.vectors * self.isa.lanes
        if streams and not gemm.b_is_strided:
            return blocking.follow_panels_of_b(gemm, size, nr, gemm.m.size <= tile.mr and not tile.packs_b, machine)
        return blocking.block_for_tall_tiles(gemm, size, nr, machine)

    def group(self, tile: RegisterTile, kc: int, streams: bool) -> int:
        """An instruction sums its own step before it adds to C, so even the deepest block is no long run."""
        return min(tile.group, kc)

    def reads_a_in_place(self, tile: RegisterTile, kc: int, machine: Machine) -> bool:
        return amx.reads_a_in_place(self.gemm, self.arithmetic, tile.step)


@dataclass(frozen=True)
class GemvRules:
    """Vectors run along K, as dot products, for few rows by a B that is contiguous along K."""

    gemm: Gemm
    arithmetic: Traits
    isa: Isa

    name: ClassVar[str] = "gemv"

    def applies(self) -> bool:
        """It wins while rows are too few to pay for transposing B, and K is long enough to pay for the lanes' sums."""
        gemm, lanes = self.gemm, self.isa.lanes
        data, m = gemm.b.data, gemm.m.size
        floats = self.arithmetic.has_gemv and data.dtype not in dtypes.PACKED
        whole = not any(axis.limits for axis in (gemm.batch, gemm.m, gemm.n, gemm.k))
        few = m <= (5 if self.arithmetic.is_native(gemm.b) else 2) * lanes
        long = gemm.k.size >= (lanes if gemm.n.size < lanes else 4 * max(m, lanes))
        return floats and whole and few and long and not gemm.window and gemm.k.map(data).run() == UNBOUNDED

    def tile(self) -> RegisterTile:
        m, most = self.gemm.m.size, (self.isa.registers - 1) // 5  # each row has its vector of A and four sums
        return RegisterTile(
            microkernel=self.name,
            arithmetic=self.arithmetic.name,
            b_load="elements",
            packs_b=False,
            top_byte=False,
            mr=ceil_div(m, ceil_div(m, most)),
            vectors=1,
            step=self.isa.lanes,
            unroll=1,
            group=UNBOUNDED,
            scales_groups=False,
            rules=(),
            row_unit=1,
        )

    def block(self, tile: RegisterTile, machine: Machine, streams: bool) -> BlockSize:
        return blocking.follow_columns_of_b(self.gemm, self.isa.lanes, self.gemm.m.size <= tile.mr, machine)

    def group(self, tile: RegisterTile, kc: int, streams: bool) -> int:
        return kc

    def reads_a_in_place(self, tile: RegisterTile, kc: int, machine: Machine) -> bool:
        return self.gemm.k.map(self.gemm.a.data).run() == UNBOUNDED and self.arithmetic.is_native(self.gemm.a)


RULES: tuple[Callable[[Gemm, Traits, Isa], MicrokernelRules], ...] = (
    GemvRules,
    AmxRules,
    MmlaRules,
    PairSumsRules,
    OuterProductRules,
)
"""Tried in order. The last applies to everything."""


def choose(gemm: Gemm, arithmetic: Traits, isa: Isa) -> MicrokernelRules:
    return next(rules for make in RULES if (rules := make(gemm, arithmetic, isa)).applies())
