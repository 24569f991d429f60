"""Chooses the innermost loop of a product on the CPU: the register tile, how B reaches it, and the step along k."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jdnn.core import dtypes
from jdnn.kernels.addressing import UNBOUNDED
from jdnn.kernels.llvm.codegen.index import ceil_div
from jdnn.kernels.llvm.plan import engines
from jdnn.kernels.llvm.plan.engines import DEPTHS, View, is_engine_type, panel_width, word_depth
from jdnn.kernels.llvm.plan.isa import Isa
from jdnn.kernels.problem import EXACT_TERMS, Product

_DECODED_AGAIN = 12
"""Up to so many rows, it is quicker for each tile to decode words of B anew than for all to share a packed block."""


@dataclass(frozen=True)
class InnerLoop:
    """The choices for the innermost loop.

    Attributes:
        engine: The multiply-add, one of `DEPTHS`.
        b_source: How B is loaded: "words" (each lane holds successive k), "rows" (contiguous along k, and transposed
            in registers), "dots" (contiguous along k, and so are the vectors: see `dots`) or "elements" (any layout).
        packs_b: Whether each block of B is decoded into scratch once, and not in registers by each tile.
        top_byte: Whether codes become floats by way of a lane's top byte. That is quicker, and costs some of
            float32's range: see `factors.A_GAIN`.
        rows: The height of the register tile; some tiles have one row less.
        vectors: Its width.
        step: The values along k that are multiplied together; k is padded to whole steps.
        unroll: The steps in one trip.
        run: The values along k after which the accumulators are folded into the totals; `UNBOUNDED` if nothing ends
            a run.
        scales_runs: Whether the scales that vary along k are applied then, and not to each value.
    """

    engine: str
    b_source: str
    packs_b: bool
    top_byte: bool
    rows: int
    vectors: int
    step: int
    unroll: int
    run: int
    scales_runs: bool


def is_strided(view: View) -> bool:
    """Whether B's lines along k lie so far apart that they share few cache sets, and are gone before reuse."""
    return view.k.map(view.b.data)(64) * dtypes.bits(view.b.data.dtype) // 8 > 64 * 512


def _decodes_slowly(view: View, engine: str) -> bool:
    """Whether decoding B takes longer than reading it from memory."""
    return engine == "fma" and view.b.data.dtype in (*dtypes.PACKED, dtypes.E4M3)


def _register_tile(view: View, engine: str, isa: Isa, decodes: bool) -> tuple[int, int, bool]:
    """Rows, vectors, and whether B is packed. Decoding in registers pays only for few rows."""
    m, (rows, vectors), needed = view.m.size, isa.tile, ceil_div(view.n.size, isa.lanes)
    if decodes and m <= isa.registers // 4:
        rows, vectors = m, 4 if 4 * m <= isa.registers // 2 else 2
    elif 4 * m <= rows * vectors:
        rows, vectors = m, 4
    elif engine == "int4":  # each cell has a 16-bit sum too
        rows -= 2
    cheap = engine != "bf16" and engines.choose_source(view, engine, isa) == "words"
    if repeats := decodes and cheap and rows < m <= _DECODED_AGAIN:
        rows, vectors = isa.registers // 4, 2
    if rows == m and view.k.map(view.b.data).run() >= 16:  # each column is a stream, and few streams fit the caches
        vectors = 1
    panel = panel_width(view)
    in_place = rows >= m or not decodes  # a packed block has panels of its own
    if in_place and isa.lanes <= panel <= vectors * isa.lanes and panel % isa.lanes == 0:
        # Memory serves several streams faster than one, so a tile with registers to spare takes several panels.
        vectors, most = panel // isa.lanes, 4 if _decodes_slowly(view, engine) else 4 * isa.tile[1]
        while 2 * vectors <= min(most, isa.registers // 2 // m) and 2 * vectors <= max(4, needed // 8):
            vectors *= 2
    if needed < vectors:
        rows, vectors = min(rows * vectors // needed, 8), needed
    tiles = ceil_div(m, rows)
    return ceil_div(m, tiles), vectors, decodes and tiles > 1 and not repeats


def takes_dots(problem: Product, view: View, isa: Isa) -> bool:
    """Dot products win while rows are too few to pay for transposing B, and k is long enough to pay for the sums."""
    data, m = view.b.data, view.m.size
    floats = engines.choose_engine(problem, view, isa) == "fma" and data.dtype not in dtypes.PACKED
    whole = not any(axis.limits for axis in (view.batch, view.m, view.n, view.k))
    few = m <= (5 if is_engine_type(view.b, "fma") else 2) * isa.lanes
    long = view.k.size >= (isa.lanes if view.n.size < isa.lanes else 4 * max(m, isa.lanes))
    return floats and whole and few and long and view.k.map(data).run() == UNBOUNDED


def _step(view: View, engine: str, source: str, isa: Isa, packs_b: bool, run: int) -> tuple[int, int]:
    """The values along k in a step, and the steps in a trip."""
    b = view.b
    as_words = packs_b or source == "elements" or engines.takes_b_as_stored(view, engine, isa)
    step = math.gcd((8 if engine == "int4" else 4 if as_words else 1) * DEPTHS[engine], run)
    if source != "elements" and not (packs_b and engine == "fma"):
        step = max(step, word_depth(b.data) if packs_b else engines.source_depth(source, b.data, engine))
    elif engine == "fma" and (packs_b or is_engine_type(b, engine)) and engines.takes_a_as_stored(view, engine, isa):
        whole = math.gcd(step, view.k.size)  # with no last step to mask, A needs no packing
        return whole, step // whole
    return step, 1


def inner_loop(problem: Product, view: View, isa: Isa) -> InnerLoop:
    a, b = view.a, view.b
    engine = engines.choose_engine(problem, view, isa)
    if takes_dots(problem, view, isa):
        rows = ceil_div(view.m.size, ceil_div(view.m.size, (isa.registers - 1) // 5))
        return InnerLoop(engine, "dots", False, False, rows, 1, isa.lanes, 1, UNBOUNDED, False)
    source, as_stored = engines.choose_source(view, engine, isa), engines.takes_b_as_stored(view, engine, isa)
    rows, vectors, packs_b = _register_tile(view, engine, isa, decodes=not as_stored)
    packs_b |= view.m.size > rows and (is_strided(view) or bool(view.k.limits))

    # A run ends wherever something changes that is applied to its sum and not to each value.
    load_depth = engines.source_depth(source, b.data, engine)
    scales = (b.scale,) if engine == "fma" else (a.scale, b.scale)
    run = view.constant_run(*scales, *(a.zero_point, b.zero_point) * (engine in ("int8", "int4")))
    if engine == "fma" and (packs_b or run % max(load_depth, 8)):
        run = UNBOUNDED  # each value is scaled as it is decoded
    scaled = view.constant_run(*scales) != UNBOUNDED
    scales_runs = scaled and run != UNBOUNDED
    packs_b |= run % load_depth != 0
    if EXACT_TERMS < run < UNBOUNDED:
        run = math.gcd(run, EXACT_TERMS)

    step, unroll = _step(view, engine, source, isa, packs_b, run)

    as_bytes = b.data.dtype in dtypes.PACKED or (b.data.dtype, b.zero_point) == (dtypes.S8, None)
    as_bytes &= not engines.looks_up(b, engine, isa)
    in_registers = engine == "fma" and as_bytes and source != "elements" and not packs_b
    by_word = scales_runs == scaled and view.constant_run(b.zero_point) % word_depth(b.data) == 0
    top_byte = in_registers and by_word and problem.precision != "highest"
    return InnerLoop(engine, source, packs_b, top_byte, rows, vectors, step, unroll, run, scales_runs)
