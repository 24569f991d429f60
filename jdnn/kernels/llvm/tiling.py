"""Chooses how a product is computed on the CPU: its arithmetic, how each factor is read, and its blocks.

The kernel computes ``C[m, n] = sum over k of A[m, k] * B[k, n]`` with vectors along n and A broadcast. A is src and
B the weights, or the other way round if the product is `swapped`. Every size here follows from the cache sizes, the
instruction set and the shape.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jdnn import dtypes
from jdnn.kernels.addressing import UNBOUNDED, Axis, IndexMap, following, product_axes
from jdnn.kernels.llvm.index import ceil_div
from jdnn.kernels.llvm.isa import Isa, Machine
from jdnn.kernels.problem import EXACT_TERMS, LAYER, Memory, Operand, Plan, Product
from jdnn.layouts import round_up

DEPTHS = {"fma": 1, "bf16": 2, "int16": 2, "int8": 4, "int4": 4}
"""The engines, each with the number of values along k that one instruction sums into a 32-bit lane."""

PACK_DEPTH = 16
"""A is packed in vectors of so many values along k."""

_FEW_ROWS = 64
_LARGEST_SHARED = 16 << 20
_WORK_PER_THREAD = 1 << 17
"""Multiply-adds, or their cost in bytes streamed, that pay for waking one more thread."""
_SMALL = 1 << 12
"""Below so many multiply-adds XLA's loop, fused with its neighbours, beats a call."""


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


@dataclass(frozen=True)
class Tiles:
    """The choices for one product.

    Attributes:
        engine: The multiply-add, one of `DEPTHS`.
        b_source: How B is loaded: "words" (each lane holds successive k), "rows" (contiguous along k, and transposed
            in registers) or "elements" (any layout).
        packs_b: Whether each block of B is decoded into scratch once, and not in registers by each tile.
        top_byte: Whether 4-bit codes become floats by way of a lane's top byte. That is quicker, and costs some of
            float32's range: see `factors.A_GAIN`.
        a_source: "memory" (read where it lies), "strips" (packed by each task) or "shared" (packed once).
        rows: The height of the register tile; some tiles have one row less.
        vectors: Its width.
        step: The values along k in one trip of the innermost loop.
        run: The values along k after which the accumulators are folded into the totals.
        scales_runs: Whether the scales that vary along k are applied then, and not to each value.
        block_k, block_n: The block of B that stays in cache.
        strip: The row tiles packed at a time.
        parts: Into how many tasks the row tiles, the column blocks and the k blocks are each divided.
    """

    isa: Isa
    swapped: bool
    engine: str
    b_source: str
    packs_b: bool
    top_byte: bool
    a_source: str
    rows: int
    vectors: int
    step: int
    run: int
    scales_runs: bool
    block_k: int
    block_n: int
    strip: int
    parts: tuple[int, int, int]
    workers: int

    @property
    def columns(self) -> int:
        return self.vectors * self.isa.lanes

    def __str__(self) -> str:
        a, b = ("weights", "src") if self.swapped else ("src", "weights")
        a_how = {"memory": "in place", "strips": "packed in strips", "shared": "packed once"}[self.a_source]
        return (
            f"{self.isa.name} {self.engine}, registers {self.rows}x{self.columns}, "
            f"blocks {self.block_k}x{self.block_n}, {a} {a_how}, "
            f"{b} {'packed by block' if self.packs_b else 'in place'}, tasks {'x'.join(map(str, self.parts))}"
        )


def word_depth(memory: Memory) -> int:
    """The values in 32 bits."""
    return 32 // dtypes.bits(memory.dtype)


def panel_width(view: View) -> int:
    """The columns of B that lie side by side, value by value or word by word."""
    along_n = view.n.map(view.b.data)
    return max(along_n.run(), along_n.run(word_depth(view.b.data)))


def plan(problem: Product, isa: Isa, machine: Machine) -> Plan:
    arranged = _arranged(problem)
    tiles = _tiles(arranged, _swaps(arranged, isa), isa, machine)
    decodes = any(memory.dtype in dtypes.PACKED for memory in problem.inputs)
    if math.prod(problem.sizes) < _SMALL // (8 if decodes else 1):
        return Plan(arranged, tiles, "the product is too small to be worth a call")
    if problem.is_integer and dtypes.is_integer(problem.dst.dtype) and tiles.engine == "fma":
        return Plan(arranged, tiles, "only XLA sums scale groups of this size as integers")
    return Plan(arranged, tiles)


def _arranged(problem: Product) -> Product:
    """Has a factor reordered first if the loop over several contracted dims would gather it value by value, often."""
    batch, m, n, k = product_axes(problem)

    def arranged(operand: Operand, free: Axis, uses: int) -> Operand:
        along_k, free_run = k.map(operand.data), free.map(operand.data).run()
        gathered = len(k.coordinates) > 1 and max(along_k.run(), free_run, along_k.run(free_run)) < 4
        if gathered and uses >= 64 and operand.data.dtype not in dtypes.PACKED and LAYER not in operand.data.dims:
            return replace(operand, data=following(operand.data, batch, free, k))
        return operand

    return replace(problem, src=arranged(problem.src, m, n.size), weights=arranged(problem.weights, n, m.size))


def _swaps(problem: Product, isa: Isa) -> bool:
    view = View.of(problem, swapped=False)
    m, n, weights = view.m.size, view.n.size, problem.weights
    if n < isa.lanes:
        return m > n
    if m < isa.lanes:
        return False
    if view.m.map(problem.dst).run() > view.n.map(problem.dst).run() and view.k.size < 256:
        return True
    # Few rows by (out, in) weights: broadcasting the weights from where they lie saves transposing them.
    in_place = view.k.map(weights.data).run() >= 16 and _is_engine_type(weights, _engine(problem, view, isa))
    padded = round_up(m, isa.lanes if m <= isa.lanes * isa.tile[1] else isa.lanes * isa.tile[1])
    return in_place and m <= 8 * isa.lanes and n >= 4 * m and padded <= 1.1 * m


def _engine(problem: Product, view: View, isa: Isa) -> str:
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


def _is_engine_type(operand: Operand, engine: str) -> bool:
    """Whether the engine multiplies the stored bits as they are."""
    types = {"fma": (dtypes.F32,), "bf16": (dtypes.BF16,), "int8": (dtypes.S8, dtypes.U8)}
    return operand.data.dtype in types.get(engine, ()) and (engine == "int8" or operand.zero_point is None)


def _b_source(view: View, engine: str, isa: Isa) -> str:
    b = view.b
    along_k, along_n, depth = view.k.map(b.data), view.n.map(b.data), word_depth(b.data)
    if engine == "int16" and view.constant_run(b.zero_point) % depth:
        return "elements"
    if depth > 1 and along_k.run() % depth == 0 and along_n.run(depth) % isa.lanes == 0:
        return "words"
    return "rows" if along_k.run() % (4 * depth) == 0 and along_n.run() < isa.lanes else "elements"


def source_depth(source: str, b: Memory, engine: str) -> int:
    """The values along k that one load of B brings."""
    return {"words": word_depth(b), "rows": 4 * word_depth(b), "elements": DEPTHS[engine]}[source]


def _register_tile(view: View, engine: str, isa: Isa, decodes: bool) -> tuple[int, int, bool]:
    """Rows, vectors, and whether B is packed. Decoding in registers pays only if one tile has all the rows."""
    m, (rows, vectors), needed = view.m.size, isa.tile, ceil_div(view.n.size, isa.lanes)
    if decodes and m <= isa.registers // 4:
        rows, vectors = m, 4 if 4 * m <= isa.registers // 2 else 2
    elif 4 * m <= rows * vectors:
        rows, vectors = m, 4
    elif engine == "int4":  # each cell has a 16-bit sum too
        rows -= 2
    if rows == m and view.k.map(view.b.data).run() >= 16:  # each column is a stream, and few streams fit the caches
        vectors = 1
    panel = panel_width(view)
    if isa.lanes <= panel < vectors * isa.lanes and panel % isa.lanes == 0:
        vectors = panel // isa.lanes
    # Memory serves several streams faster than one, so a light kernel with registers to spare takes several panels.
    light = dtypes.bits(view.b.data.dtype) >= 16 and 1 < vectors == panel // isa.lanes
    while light and rows == m and 2 * vectors * m <= 8 and needed % (2 * vectors) == 0 and needed >= 16 * vectors:
        vectors *= 2
    if needed < vectors:
        rows, vectors = min(rows * vectors // needed, 8), needed
    tiles = ceil_div(m, rows)
    return ceil_div(m, tiles), vectors, decodes and tiles > 1


def _tiles(problem: Product, swapped: bool, isa: Isa, machine: Machine) -> Tiles:
    view = View.of(problem, swapped)
    a, b, m, n, k = view.a, view.b, view.m.size, view.n.size, view.k.size
    engine = _engine(problem, view, isa)
    depth, source = DEPTHS[engine], _b_source(view, engine, isa)
    along_k, along_n = view.k.map(b.data), view.n.map(b.data)
    scale_run = view.constant_run(b.scale, None if engine == "fma" else a.scale)
    zero_run = view.constant_run(a.zero_point, b.zero_point) if engine in ("int8", "int4") else UNBOUNDED
    signs_fit = engine != "int8" or (a.data.dtype == b.data.dtype) == (isa.byte_dot == "dotprod")
    as_stored = _is_engine_type(b, engine) and signs_fit and source != "rows" and along_n.run(depth) % isa.lanes == 0
    as_stored &= (depth == 1 or source == "words") and (engine != "fma" or scale_run == UNBOUNDED)
    rows, vectors, packs_b = _register_tile(view, engine, isa, decodes=not as_stored)
    columns, row_tiles = vectors * isa.lanes, ceil_div(m, rows)
    # Lines of B that are far apart fall into few cache sets, and are gone before the next tile wants them.
    strided = along_k(depth * 16) * dtypes.bits(b.data.dtype) > 16 * 8 * 512
    packs_b |= row_tiles > 1 and (strided or bool(view.k.limits))

    load_depth = source_depth(source, b.data, engine)
    run = math.gcd(*(r for r in (scale_run, zero_run) if r != UNBOUNDED)) or UNBOUNDED
    if engine == "fma" and (packs_b or run % max(load_depth, 8)):
        run = UNBOUNDED  # each value is scaled as it is decoded
    packs_b |= run % load_depth != 0
    scales_runs = run != UNBOUNDED and scale_run != UNBOUNDED
    words = {"int4": 8}.get(engine, 4 if packs_b or as_stored or source == "elements" else 1)
    step = max(math.gcd(words * depth, run), 1 if packs_b else load_depth, word_depth(b.data) * (source != "elements"))
    if engine == "fma" and source == "elements" and _is_engine_type(a, engine) and _is_engine_type(b, engine):
        step = math.gcd(step, k)  # with no last step to mask, A needs no packing
    if run != UNBOUNDED and run > EXACT_TERMS:
        run = math.gcd(run, EXACT_TERMS)

    top_byte = engine == "fma" and b.data.dtype in dtypes.PACKED and source != "elements" and not packs_b
    top_byte &= (scales_runs or scale_run == UNBOUNDED) and view.constant_run(b.zero_point) % 8 == 0
    top_byte &= problem.precision != "highest"

    value_bytes = 4 // depth
    # With few rows A stays in cache while B passes once.
    streams = row_tiles == 1 or (m <= _FEW_ROWS and m * k * value_bytes <= machine.l2)
    unit = math.lcm(step, load_depth, PACK_DEPTH, 1 if run == UNBOUNDED else run)
    block_k, block_n = _blocks(view, machine, streams, row_tiles, columns, value_bytes, strided)
    if as_stored and not streams and not packs_b and _is_engine_type(a, engine) and k * value_bytes >= machine.l1 // 8:
        # Nothing is packed, so a narrow block costs nothing, and a deep one spares trips of the totals to memory.
        block_k = machine.l1 // 8 // value_bytes
        block_n = round_up(machine.l2 // 4 // (block_k * value_bytes), columns)
    block_k = min(round_up(ceil_div(k, ceil_div(k, min(block_k, EXACT_TERMS // 2))), unit), round_up(k, unit))

    in_place = (
        _is_engine_type(a, engine) and k % step == 0 and not (view.k.limits or view.m.limits or view.batch.limits)
    )
    in_place &= view.k.map(a.data).run() % depth == 0 and (engine != "fma" or view.constant_run(a.scale) == UNBOUNDED)
    in_place &= engine != "int8" or (signs_fit and b.zero_point is None and b.data.dtype not in dtypes.PACKED)
    in_place &= not top_byte
    in_place &= view.k.map(a.data).run() >= 16 or _span(view.k.map(a.data), block_k, a.data) <= machine.l1
    strip = 1 if view.k.map(a.data).run() >= 4 else 8
    reused = streams or (strip > 1 and n > 2 * block_n)  # transposing A anew for each block of columns is dear
    shared = reused and view.batch.size * m * k * value_bytes <= _LARGEST_SHARED
    a_source = "memory" if in_place else "shared" if shared else "strips"

    cost = view.batch.size * n * k * (max(m, 2) if depth == 1 else max(m // 2, 2))
    workers = max(1, min(machine.threads, cost // _WORK_PER_THREAD))
    exact_order = scales_runs and problem.is_integer
    block_n, parts = _partition(view, workers, row_tiles, rows, columns, block_n, block_k, streams, not exact_order)
    return Tiles(
        isa, swapped, engine, source, packs_b, top_byte, a_source, rows, vectors, step, min(run, block_k), scales_runs,
        block_k, block_n, strip, parts, workers,
    )  # fmt: skip


def _span(index_map: IndexMap, count: int, memory: Memory) -> int:
    return index_map.bound(count) * dtypes.bits(memory.dtype) // 8


def _blocks(
    view: View, machine: Machine, streams: bool, row_tiles: int, columns: int, value_bytes: int, strided: bool
) -> tuple[int, int]:
    """The depth and the width of a block of B."""
    data = view.b.data
    along_n = view.n.map(data)
    if strided and streams and along_n.run() >= 256:  # row-major B: follow its rows for a page or more
        width = round_up(4096 * 8 // dtypes.bits(data.dtype), columns)
        return (16, 4 * width) if row_tiles == 1 else (machine.l2 // 4 // (width // 4 * value_bytes), width // 4)
    if streams:
        panel = panel_width(view)
        width = math.lcm(columns, panel) if panel <= 128 else columns
        return (EXACT_TERMS if row_tiles == 1 else machine.l2 // 8 // (width * value_bytes)), width
    depth = min(machine.l1 // 16 // value_bytes, round_up(view.k.size, PACK_DEPTH))
    # The next block arrives in L2 beside this one. But where A is converted anew for each block, width pays for that.
    size = machine.l2 // (4 if dtypes.bits(view.a.data.dtype) == 8 * value_bytes else 2)
    return depth, max(2 * columns, size // (depth * value_bytes) // (2 * columns) * 2 * columns)


def _partition(
    view: View,
    workers: int,
    row_tiles: int,
    rows: int,
    columns: int,
    block_n: int,
    block_k: int,
    streams: bool,
    may_split: bool,
) -> tuple[int, tuple[int, int, int]]:
    """The width of a block, evened out, and the number of tasks along m, n and k."""
    n, k_blocks = view.n.size, ceil_div(view.k.size, block_k)
    wanted = ceil_div(workers * (8 if workers > 1 else 1), view.batch.size)
    if block_n > 128:
        blocks = ceil_div(n, block_n)
        blocks = round_up(blocks, workers) if view.batch.size < workers and n >= 128 * workers else blocks
        block_n = round_up(ceil_div(n, blocks), 2 * columns)
    block_n = min(block_n, round_up(n, columns))
    n_blocks = ceil_div(n, block_n)
    n_parts = min(n_blocks, wanted if streams else 4 * wanted)
    # Totals wait in scratch between k blocks, which bounds a task's rows. Few rows would repeat the packing of B.
    m_parts = ceil_div(row_tiles * rows * block_n * 4, 512 << 10) if k_blocks > 1 else 1
    m_parts = max(m_parts, min(ceil_div(wanted, n_parts), ceil_div(row_tiles, 40)))
    if view.batch.size * n_parts * m_parts < 2 * workers and workers > 1:
        m_parts = max(m_parts, min(ceil_div(ceil_div(2 * workers, view.batch.size), n_parts), ceil_div(row_tiles, 4)))
    m_parts = min(m_parts, row_tiles)
    k_parts = min(k_blocks, ceil_div(workers, view.batch.size * n_parts * m_parts)) if may_split else 1
    return block_n, (m_parts, n_parts, k_parts)
