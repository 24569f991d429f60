"""Plans a product: which operand is A, the arithmetic, the register tile, the blocks, and whether XLA is better."""

from __future__ import annotations

from dataclasses import replace

from jdnn.core import dtypes
from jdnn.kernels.addressing import Axis, following, product_axes
from jdnn.kernels.llvm.plan import blocking, microkernels
from jdnn.kernels.llvm.plan.gemm import Gemm
from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.microkernels import GemvRules
from jdnn.kernels.llvm.plan.register_tile import fit_the_channels
from jdnn.kernels.llvm.plan.traits import ArithmeticFor, Traits
from jdnn.kernels.problem import LAYER, Operand, Plan, Product
from jdnn.layouts import round_up


def plan(problem: Product, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Plan:
    arranged = _arranged(problem)
    swapped = _swaps(arranged, isa, arithmetic_for)
    gemm = Gemm.of(arranged, swapped)
    arithmetic = arithmetic_for(gemm, isa)
    microkernel = microkernels.choose(gemm, arithmetic, isa)
    tile = microkernel.tile()
    if gemm.m.size > blocking.FEW_ROWS and tile.microkernel != GemvRules.name:  # else B's panels set the width
        tile = fit_the_channels(tile, gemm, arithmetic, isa)
    tiles = blocking.spread_over_workers(gemm, blocking.choose(microkernel, tile, machine, swapped))
    return Plan(arranged, tiles, _why_xla_is_better(problem.narrowed(), arithmetic))


def _why_xla_is_better(problem: Product, arithmetic: Traits) -> str | None:
    if problem.is_integer and dtypes.is_integer(problem.dst.dtype) and not arithmetic.is_integer:
        return "only XLA sums scale groups of this size as integers"
    return None


def _arranged(problem: Product) -> Product:
    """Has an operand reordered first if the loop over several contracted dims would gather it value by value, often."""
    batch, m, n, k = product_axes(problem)

    def arranged(operand: Operand, free: Axis, uses: int) -> Operand:
        along_k, free_run = k.map(operand.data), free.map(operand.data).run()
        gathered = len(k.coordinates) > 1 and max(along_k.run(), free_run, along_k.run(free_run)) < 4
        if gathered and uses >= 64 and operand.data.dtype not in dtypes.PACKED and LAYER not in operand.data.dims:
            return replace(operand, data=following(operand.data, batch, free, k))
        return operand

    return replace(problem, src=arranged(problem.src, m, n.size), weights=arranged(problem.weights, n, m.size))


def _swaps(problem: Product, isa: Isa, arithmetic_for: ArithmeticFor) -> bool:
    """Whether the weights are A, so that vectors run along the rows of src."""
    if problem.activations is not None:  # src is narrowed as it is packed, and only A is packed once
        return False
    gemm = Gemm.of(problem, swapped=False)
    if gemm.n.size < isa.lanes:  # the longer axis fills more of a vector
        return gemm.m.size > gemm.n.size
    return gemm.m.size >= isa.lanes and (
        _stores_along_m(problem, gemm)
        or _pads_n_for_long_sums(gemm, Gemm.of(problem, swapped=True), isa, arithmetic_for)
        or _would_transpose_weights(gemm, arithmetic_for(gemm, isa), isa)
    )


def _stores_along_m(problem: Product, gemm: Gemm) -> bool:
    """A result that is contiguous along M would be stored value by value, which only a long sum makes up for."""
    return gemm.m.map(problem.dst).run() > gemm.n.map(problem.dst).run() and gemm.k.size < 256


def _pads_n_for_long_sums(gemm: Gemm, swapped: Gemm, isa: Isa, arithmetic_for: ArithmeticFor) -> bool:
    """Many rows by few columns waste lanes on padding, where a GEMV over the rows of src wastes none."""
    m, n, k = gemm.m.size, gemm.n.size, gemm.k.size
    pads = m > n and k >= 256 and round_up(n, isa.lanes * isa.vectors) > 1.25 * n
    return pads and GemvRules(swapped, arithmetic_for(swapped, isa), isa).applies()


def _would_transpose_weights(gemm: Gemm, arithmetic: Traits, isa: Isa) -> bool:
    """Few rows by (out, in) weights: broadcasting the weights from where they lie saves transposing them."""
    m, nr = gemm.m.size, isa.lanes * isa.vectors
    in_place = min(gemm.k.map(gemm.b.data).run(), gemm.k.size // 4) >= 16 and arithmetic.is_native(gemm.b)
    padded = round_up(m, isa.lanes if m <= nr and not GemvRules(gemm, arithmetic, isa).applies() else nr)
    return in_place and m <= 8 * isa.lanes and gemm.n.size >= 4 * m and padded <= 1.1 * m
