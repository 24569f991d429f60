"""A product as the CPU kernel sees it, and the arithmetic that suits its types and layouts.

The kernel computes ``C[m, n] = sum over k of A[m, k] * B[k, n]`` with vectors along n and A broadcast. A is src and
B the weights, or the other way round if the product is swapped.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jdnn.core import dtypes
from jdnn.kernels.addressing import UNBOUNDED, Axis, product_axes
from jdnn.kernels.llvm.plan.isa import Isa
from jdnn.kernels.problem import Memory, Operand, Product

DEPTHS = {"fma": 1, "bf16": 2, "int16": 2, "int8": 4, "int4": 4}
"""The engines, each with the number of values along k that one instruction sums into a 32-bit lane."""

PACK_DEPTH = 16
"""A is packed in vectors of so many values along k."""


class View(NamedTuple):
    """A product as the kernel sees it."""

    a: Operand
    b: Operand
    batch: Axis
    m: Axis
    n: Axis
    k: Axis

    @staticmethod
    def of(problem: Product, swapped: bool) -> View:
        batch, m, n, k = product_axes(problem)
        if swapped:
            return View(problem.weights, problem.src, batch, n, m, k)
        return View(problem.src, problem.weights, batch, m, n, k)

    def constant_run(self, *memories: Memory | None) -> int:
        """The length of the runs of k over which all of these are constant."""
        runs = (self.k.map(memory).constant_run for memory in memories if memory is not None)
        run = math.gcd(*(run for run in runs if run != UNBOUNDED)) or UNBOUNDED
        return 1 if self.k.limits and run != UNBOUNDED else run  # a run of padding would read another's scale


def word_depth(memory: Memory) -> int:
    """The values in 32 bits."""
    return 32 // dtypes.bits(memory.dtype)


def panel_width(view: View) -> int:
    """The columns of B that lie side by side, value by value or word by word."""
    along_n = view.n.map(view.b.data)
    return max(along_n.run(), along_n.run(word_depth(view.b.data)))


def choose_engine(problem: Product, view: View, isa: Isa) -> str:
    """The quickest engine that is exact for these types, scales and zero points."""
    a, b = view.a, view.b
    scale_run, zero_run = view.constant_run(a.scale, b.scale), view.constant_run(a.zero_point, b.zero_point)
    if problem.is_integer and scale_run % 8 == 0:
        # The byte engines correct for zero points once a run.
        corrects = zero_run == UNBOUNDED or zero_run % (PACK_DEPTH if scale_run == UNBOUNDED else scale_run) == 0
        if corrects and scale_run % PACK_DEPTH == 0 and (isa.byte_dot or b.data.dtype in dtypes.PACKED):
            return "int8" if isa.byte_dot else "int4"
        return "int16"
    exact = all(x.data.dtype in dtypes.CODES or (x.data.dtype, x.zero_point) == (dtypes.BF16, None) for x in (a, b))
    decodes = b.data.dtype != dtypes.BF16
    if isa.bf16_dot and exact and scale_run % 32 == 0 and not (decodes and view.m.size <= isa.tile[0]):
        return "bf16"
    return "fma"


def is_engine_type(operand: Operand, engine: str) -> bool:
    """Whether the engine multiplies the stored bits as they are."""
    types = {"fma": (dtypes.F32,), "bf16": (dtypes.BF16,), "int8": (dtypes.S8, dtypes.U8)}
    return operand.data.dtype in types.get(engine, ()) and (engine == "int8" or operand.zero_point is None)


def choose_source(view: View, engine: str, isa: Isa) -> str:
    """How B is loaded: see `Tiles.b_source`."""
    b = view.b
    along_k, along_n, depth = view.k.map(b.data), view.n.map(b.data), word_depth(b.data)
    if engine == "int16" and view.constant_run(b.zero_point) % depth:
        return "elements"
    if depth > 1 and along_k.run() % depth == 0 and along_n.run(depth) % isa.lanes == 0:
        return "words"
    return "rows" if along_k.run() % (4 * depth) == 0 and along_n.run() < isa.lanes else "elements"


def source_depth(source: str, b: Memory, engine: str) -> int:
    """The values along k that one load of B brings."""
    return {"words": word_depth(b), "rows": 4 * word_depth(b), "elements": DEPTHS[engine], "dots": 1}[source]


def looks_up(b: Operand, engine: str, isa: Isa) -> bool:
    """Whether one vector holds the values of all of B's codes, so that one permutation decodes them."""
    return isa.lanes == 16 and not engine.startswith("int") and b.data.dtype in dtypes.PACKED and b.zero_point is None


def signs_fit(view: View, engine: str, isa: Isa) -> bool:
    """Whether bytes can be multiplied as they are: see `vectors.partner_is_signed`."""
    return engine != "int8" or (view.a.data.dtype == view.b.data.dtype) == (isa.byte_dot == "dotprod")


def takes_b_as_stored(view: View, engine: str, isa: Isa) -> bool:
    """Whether a plain vector load of B gives the engine's words."""
    b, depth, source = view.b, DEPTHS[engine], choose_source(view, engine, isa)
    contiguous = view.n.map(b.data).run(depth) % isa.lanes == 0 and source == ("elements" if depth == 1 else "words")
    unscaled = engine != "fma" or view.constant_run(b.scale) == UNBOUNDED
    return is_engine_type(b, engine) and signs_fit(view, engine, isa) and contiguous and unscaled


def takes_a_as_stored(view: View, engine: str, isa: Isa) -> bool:
    """Whether a plain load of A gives the engine's word, with no padding to mask and no row sums to take."""
    a, b = view.a, view.b
    if not is_engine_type(a, engine) or view.k.limits or view.m.limits or view.batch.limits:
        return False
    if engine == "fma":
        return view.constant_run(a.scale) == UNBOUNDED
    needs_sums = not signs_fit(view, engine, isa) or b.zero_point is not None or b.data.dtype in dtypes.PACKED
    return view.k.map(a.data).run() % DEPTHS[engine] == 0 and not (engine == "int8" and needs_sums)
