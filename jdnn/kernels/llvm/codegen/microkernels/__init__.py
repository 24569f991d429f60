"""The micro-kernels that the loop nest can call. `contract.Microkernel` says what each must provide."""

from __future__ import annotations

from jdnn.kernels.llvm.codegen.microkernels.amx import Amx
from jdnn.kernels.llvm.codegen.microkernels.contract import Microkernel
from jdnn.kernels.llvm.codegen.microkernels.cross_sums import CrossSums
from jdnn.kernels.llvm.codegen.microkernels.gemv import Gemv
from jdnn.kernels.llvm.codegen.microkernels.mmla import Mmla
from jdnn.kernels.llvm.codegen.microkernels.outer_product import OuterProduct
from jdnn.kernels.llvm.codegen.microkernels.pair_sums import PairSums
from jdnn.kernels.llvm.plan.microkernels import AmxRules, GemvRules, MmlaRules, OuterProductRules, PairSumsRules
from jdnn.kernels.llvm.plan.register_tile import CROSS_SUMS

MICROKERNELS: dict[str, type[Microkernel]] = {
    OuterProductRules.name: OuterProduct,
    GemvRules.name: Gemv,
    PairSumsRules.name: PairSums,
    CROSS_SUMS: CrossSums,
    MmlaRules.name: Mmla,
    AmxRules.name: Amx,
}
"""By the name in the plan."""
