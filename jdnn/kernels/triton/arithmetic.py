"""How a product's sum is formed on tensor cores. This follows from types and groups; speed is the matter of `tiles`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jdnn.core import dtypes
from jdnn.core.dtypes import BF16, E4M3, E5M2, F16, F32, S8, U8, DType
from jdnn.kernels.addressing import Axis
from jdnn.kernels.problem import EXACT_TERMS, Operand, Product
from jdnn.kernels.triton.hardware import Target

_SHORTEST_RUN = 16
"""A tensor core sums this many terms at once. Scales that change sooner are applied to the operands."""

EXACT_HALF_TERMS = 256
"""So many products of codes add up exactly in float32: 256 * 255 * 255 < 2**24."""


@dataclass(frozen=True)
class DotArithmetic:
    """The choices.

    Attributes:
        dtype: The type of the dot's operands; for 8-bit floats, that of src.
        exact: Whether the sum is made in integers. A float16 dot then holds codes less their zero points.
        run: The number of terms whose sum is scaled at once, if scales vary along K and multiply sums.
        scales_operands: Whether scales that vary along K multiply the operands instead.
        precision: Triton's name for how float32 is multiplied.
    """

    dtype: DType
    exact: bool = False
    run: int | None = None
    scales_operands: bool = False
    precision: str | None = None

    @property
    def is_fp8(self) -> bool:
        return self.dtype in (E4M3, E5M2)

    def takes_as_stored(self, operand: Operand) -> bool:
        """Whether the operand can go from shared memory to the tensor cores without passing through registers."""
        same = self.is_fp8 or operand.data.dtype == self.dtype
        return same and operand.zero_point is None and not self.scales_operands

    def is_shifted(self, operand: Operand) -> bool:
        """Whether an int8 dot takes the operand with a zero point left in, which is taken off the sum."""
        dtype = operand.data.dtype
        return self.dtype == S8 and (dtype == U8 or (dtype == S8 and operand.zero_point is not None))


def arithmetic_of(problem: Product, k: Axis, target: Target) -> DotArithmetic:
    operands = (problem.src, problem.weights)
    types = [x.data.dtype for x in operands]
    runs = [k.map(x.scale).constant_run for x in operands if x.scale and problem.varies_along_k(x.scale)]
    run = min(math.gcd(*runs), k.size) if runs else None
    precision = "ieee" if problem.precision == "highest" else "tf32"  # as `jax.lax.Precision` has it for GPUs
    if problem.is_integer:
        run = math.gcd(run, EXACT_TERMS) if run and run > EXACT_TERMS else run
        if run == 1:
            return DotArithmetic(F32, scales_operands=True, precision="ieee")
        moving = any(x.data.dtype in (S8, U8) and problem.varies_along_k(x.zero_point) for x in operands)
        return DotArithmetic(F16 if moving else S8, exact=True, run=run)
    if (run and run < _SHORTEST_RUN) or any(x.offset or (x.table and not x.has_integer_codes) for x in operands):
        return DotArithmetic(F32, scales_operands=True, precision=precision)
    if all(dtype in (E4M3, E5M2) for dtype in types):
        native = target.has_fp8 and problem.precision != "highest" and (run is None or run >= 2 * _SHORTEST_RUN)
        return DotArithmetic(types[0] if native else F16, run=run)
    floats = [F32 if x.zero_point else x.data.dtype for x in operands if x.data.dtype not in dtypes.CODES]
    dtype = dtypes.promote(*floats) if floats else BF16
    return DotArithmetic(dtype, run=run) if dtype in (BF16, F16) else DotArithmetic(F32, run=run, precision=precision)
