"""Chooses the register tile, the blocks and the tasks of a product on the CPU.

Every size follows by rule from the cache sizes, the instruction set and the shape. `engines` says what A and B are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jdnn import dtypes
from jdnn.kernels.addressing import UNBOUNDED, Axis, following, product_axes
from jdnn.kernels.llvm import engines
from jdnn.kernels.llvm.engines import DEPTHS, PACK_DEPTH, View, is_engine_type, panel_width, word_depth
from jdnn.kernels.llvm.index import ceil_div
from jdnn.kernels.llvm.isa import Isa, Machine
from jdnn.kernels.problem import EXACT_TERMS, LAYER, Operand, Plan, Product
from jdnn.layouts import round_up

_FEW_ROWS = 64
_LARGEST_SHARED = 16 << 20
"""The most bytes of A that are packed once for all tasks."""
_TOTALS_BYTES = 512 << 10
"""The most that a task's totals take while they wait for the next block along k."""
_SHORTEST_PART = 512
"""Splitting k into shorter parts costs more in partial sums than it gains."""
_WORK_PER_THREAD = 1 << 17
"""Multiply-adds, or their cost in bytes streamed, that pay for waking one more thread."""
_RESULT_COST = 8
"""Finishing and storing a value costs about so many multiply-adds."""
_SMALL = 1 << 12
"""Below so many multiply-adds XLA's loop, fused with its neighbours, beats a call."""


@dataclass(frozen=True)
class Tiles:
    """The choices for one product.

    Attributes:
        engine: The multiply-add, one of `DEPTHS`.
        b_source: How B is loaded: "words" (each lane holds successive k), "rows" (contiguous along k, and transposed
            in registers), "dots" (contiguous along k, and so are the vectors: see `dots`) or "elements" (any layout).
        packs_b: Whether each block of B is decoded into scratch once, and not in registers by each tile.
        top_byte: Whether codes become floats by way of a lane's top byte. That is quicker, and costs some of
            float32's range: see `factors.A_GAIN`.
        a_source: "memory" (read where it lies), "strips" (packed by each task) or "shared" (packed once).
        rows: The height of the register tile; some tiles have one row less.
        vectors: Its width.
        step: The values along k that are multiplied together; k is padded to whole steps.
        unroll: The steps in one trip of the innermost loop.
        run: The values along k after which the accumulators are folded into the totals.
        scales_runs: Whether the scales that vary along k are applied then, and not to each value.
        block_k, block_n: The block of B that stays in cache.
        width: The columns that the tiles cover. If they are no whole number of blocks of one tile each, the last
            tile starts early, which spares guarding every load.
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
    unroll: int
    run: int
    scales_runs: bool
    block_k: int
    block_n: int
    width: int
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


def plan(problem: Product, isa: Isa, machine: Machine) -> Plan:
    arranged = _arranged(problem)
    tiles = _tiles(arranged, _swaps(arranged, isa), isa, machine)
    decodes = any(memory.dtype in dtypes.PACKED for memory in problem.inputs)
    if math.prod(problem.sizes) < _SMALL // (8 if decodes else 1):
        return Plan(arranged, tiles, "the product is too small to be worth a call")
    if problem.extent(problem.k_dims) == 1 and not decodes and problem.dst.layout.is_plain:
        return Plan(arranged, tiles, "with nothing to sum, the product is one elementwise loop for XLA")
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
    m, n, k, weights, columns = view.m.size, view.n.size, view.k.size, problem.weights, isa.lanes * isa.tile[1]
    if n < isa.lanes:
        return m > n
    if m < isa.lanes:
        return False
    if view.m.map(problem.dst).run() > view.n.map(problem.dst).run() and k < 256:
        return True
    # A swapped result is stored value by value, which only a long sum makes up for.
    if m > n and k >= 256 and round_up(n, columns) > 1.25 * n and _takes_dots(problem, View.of(problem, True), isa):
        return True
    # Few rows by (out, in) weights: broadcasting the weights from where they lie saves transposing them.
    engine = engines.choose_engine(problem, view, isa)
    in_place = min(view.k.map(weights.data).run(), k // 4) >= 16 and is_engine_type(weights, engine)
    padded = round_up(m, isa.lanes if m <= columns and not _takes_dots(problem, view, isa) else columns)
    return in_place and m <= 8 * isa.lanes and n >= 4 * m and padded <= 1.1 * m


class _Inner(NamedTuple):
    """The innermost loop. The fields are those of `Tiles`, with `run` `UNBOUNDED` if nothing ends one."""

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


def _tiles(problem: Product, swapped: bool, isa: Isa, machine: Machine) -> Tiles:
    view = View.of(problem, swapped)
    inner = _inner_loop(problem, view, isa)
    m, k, depth = view.m.size, view.k.size, DEPTHS[inner.engine]
    # With few rows A stays in cache while B passes once.
    streams = m <= inner.rows or (m <= _FEW_ROWS and m * k * 4 // depth <= machine.l2)
    cost = view.batch.size * view.n.size * (k * max(m if depth == 1 else m // 2, 2) + m * _RESULT_COST)
    workers = max(1, min(machine.threads, cost // _WORK_PER_THREAD))

    block_k, block_n = _block(view, inner, isa, machine, streams)
    block_n = _evened_width(view, block_n, inner.vectors * isa.lanes, workers)
    m_parts, n_parts = _parts(view, inner, block_n, block_k < k, streams, workers)
    in_order = inner.scales_runs and problem.is_integer  # `Product` lays down the order of those sums
    k_parts = 1 if in_order else min(workers // (view.batch.size * m_parts * n_parts), k // _SHORTEST_PART) or 1
    load_depth = engines.source_depth(inner.b_source, view.b.data, inner.engine)
    unit = math.lcm(inner.step, load_depth, PACK_DEPTH, 1 if inner.run == UNBOUNDED else inner.run)
    block_k = round_up(ceil_div(k, round_up(ceil_div(k, min(block_k, EXACT_TERMS // 2)), k_parts)), unit)

    a_source, strip = _a_source(view, inner, isa, machine, (block_k, block_n), streams)
    return Tiles(
        isa=isa,
        swapped=swapped,
        a_source=a_source,
        block_k=block_k,
        block_n=block_n,
        width=_covered_width(view, inner.vectors * isa.lanes, block_n, isa),
        strip=strip,
        parts=(m_parts, n_parts, min(k_parts, ceil_div(k, block_k))),
        workers=workers,
        **inner._replace(run=min(inner.run, block_k))._asdict(),
    )


def _is_strided(view: View) -> bool:
    """Whether B's lines along k lie so far apart that they share few cache sets, and are gone before reuse."""
    return view.k.map(view.b.data)(64) * dtypes.bits(view.b.data.dtype) // 8 > 64 * 512


def _decodes_slowly(view: View, engine: str) -> bool:
    """Whether decoding B takes longer than reading it from memory."""
    return engine == "fma" and view.b.data.dtype in (*dtypes.PACKED, dtypes.E4M3)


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
    in_place = rows >= m or not decodes  # a packed block has panels of its own
    if in_place and isa.lanes <= panel <= vectors * isa.lanes and panel % isa.lanes == 0:
        # Memory serves several streams faster than one, so a tile with registers to spare takes several panels.
        vectors, most = panel // isa.lanes, 4 if _decodes_slowly(view, engine) else 4 * isa.tile[1]
        while 2 * vectors <= min(most, isa.registers // 2 // m) and 2 * vectors <= max(4, needed // 8):
            vectors *= 2
    if needed < vectors:
        rows, vectors = min(rows * vectors // needed, 8), needed
    tiles = ceil_div(m, rows)
    return ceil_div(m, tiles), vectors, decodes and tiles > 1


def _takes_dots(problem: Product, view: View, isa: Isa) -> bool:
    """Dot products win while rows are too few to pay for transposing B, and k is long enough to pay for the sums."""
    data, m = view.b.data, view.m.size
    floats = engines.choose_engine(problem, view, isa) == "fma" and data.dtype not in dtypes.PACKED
    whole = not any(axis.limits for axis in (view.batch, view.m, view.n, view.k))
    few = m <= (5 if is_engine_type(view.b, "fma") else 2) * isa.lanes
    long = view.k.size >= (isa.lanes if view.n.size < isa.lanes else 4 * max(m, isa.lanes))
    return floats and whole and few and long and view.k.map(data).run() == UNBOUNDED


def _inner_loop(problem: Product, view: View, isa: Isa) -> _Inner:
    a, b = view.a, view.b
    engine = engines.choose_engine(problem, view, isa)
    if _takes_dots(problem, view, isa):
        rows = ceil_div(view.m.size, ceil_div(view.m.size, (isa.registers - 1) // 5))
        return _Inner(engine, "dots", False, False, rows, 1, isa.lanes, 1, UNBOUNDED, False)
    source, as_stored = engines.choose_source(view, engine, isa), engines.takes_b_as_stored(view, engine, isa)
    rows, vectors, packs_b = _register_tile(view, engine, isa, decodes=not as_stored)
    packs_b |= view.m.size > rows and (_is_strided(view) or bool(view.k.limits))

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

    words = 8 if engine == "int4" else 4 if packs_b or as_stored or source == "elements" else 1
    least = (
        1 if source == "elements" or (packs_b and engine == "fma") else word_depth(b.data) if packs_b else load_depth
    )
    step = max(math.gcd(words * DEPTHS[engine], run), least)
    plain_b, unroll = packs_b or (source == "elements" and is_engine_type(b, engine)), 1
    if engine == "fma" and plain_b and engines.takes_a_as_stored(view, engine, isa):
        whole = math.gcd(step, view.k.size)  # with no last step to mask, A needs no packing
        step, unroll = whole, max(1, min(step, 4) // whole)

    as_bytes = b.data.dtype in dtypes.PACKED or (b.data.dtype, b.zero_point) == (dtypes.S8, None)
    as_bytes &= not engines.looks_up(b, engine, isa)
    in_registers = engine == "fma" and as_bytes and source != "elements" and not packs_b
    by_word = scales_runs == scaled and view.constant_run(b.zero_point) % word_depth(b.data) == 0
    top_byte = in_registers and by_word and problem.precision != "highest"
    return _Inner(engine, source, packs_b, top_byte, rows, vectors, step, unroll, run, scales_runs)


def _block(view: View, inner: _Inner, isa: Isa, machine: Machine, streams: bool) -> tuple[int, int]:
    """The depth and the width of a block of B."""
    data, columns, value_bytes = view.b.data, inner.vectors * isa.lanes, 4 // DEPTHS[inner.engine]
    one_tile = view.m.size <= inner.rows
    if streams and _is_strided(view) and view.n.map(data).run() >= 256:  # row-major: follow the rows for a while
        page = round_up(4096 * 8 // dtypes.bits(data.dtype), columns)
        return (16, 4 * page) if one_tile else (machine.l2 // (page * value_bytes), page // 4)
    if inner.b_source == "dots":
        return EXACT_TERMS if one_tile else machine.l1 // (4 * columns), columns
    if streams:
        panel = panel_width(view)
        width = math.lcm(columns, panel) if panel <= 128 else columns
        return (EXACT_TERMS if one_tile and width == columns else machine.l2 // 8 // (width * value_bytes)), width
    deep = machine.l1 // 8 // value_bytes
    transposes_a = view.k.map(view.a.data).run() < 4
    if not inner.packs_b and is_engine_type(view.a, inner.engine) and not transposes_a and view.k.size >= deep:
        # Nothing is packed, so a narrow block costs nothing, and a deep one spares trips of the totals to memory.
        return deep, round_up(machine.l2 // 4 // (deep * value_bytes), columns)
    depth = min(deep // 2, round_up(view.k.size, PACK_DEPTH))
    # The next block arrives in L2 beside this one. But where A is converted anew for each block, width pays for that.
    size = machine.l2 // (4 if dtypes.bits(view.a.data.dtype) == 8 * value_bytes and not transposes_a else 2)
    return depth, max(1, size // (depth * value_bytes) // (2 * columns)) * 2 * columns


def _evened_width(view: View, width: int, columns: int, workers: int) -> int:
    """Makes wide blocks equal, and as many as the workers can share evenly."""
    n = view.n.size
    if width > max(128, columns):
        blocks = ceil_div(n, width)
        if view.batch.size * view.m.size < 256 * workers and n >= 128 * workers:  # too few rows to share out instead
            blocks = round_up(blocks, workers)
        width = round_up(ceil_div(n, blocks), 2 * columns)
    return min(width, round_up(n, columns))


def _covered_width(view: View, columns: int, block_n: int, isa: Isa) -> int:
    panel = panel_width(view)
    overlaps = block_n == columns <= view.n.size and columns % panel == 0 and panel % isa.lanes == 0
    return round_up(view.n.size, panel if overlaps else columns)


def _parts(view: View, inner: _Inner, block_n: int, keeps_totals: bool, streams: bool, workers: int) -> tuple[int, int]:
    """The tasks along m and n: several for each worker, as one may start late. Dividing m repeats the work on B."""
    batch, row_tiles = view.batch.size, ceil_div(view.m.size, inner.rows)
    wanted = ceil_div(8 * workers if workers > 1 else 1, batch)
    n_parts = min(ceil_div(view.n.size, block_n), wanted if streams else 4 * wanted)
    m_parts = max(
        ceil_div(view.m.size * block_n * 4, _TOTALS_BYTES) * keeps_totals,
        min(ceil_div(wanted, n_parts), ceil_div(row_tiles, 40)),
        min(ceil_div(2 * workers, batch * n_parts), ceil_div(row_tiles, 4)) * (workers > 1),
    )
    return min(m_parts, row_tiles), n_parts


def _a_source(
    view: View, inner: _Inner, isa: Isa, machine: Machine, block: tuple[int, int], streams: bool
) -> tuple[str, int]:
    """Where A is read from, and the row tiles in a strip."""
    data, (block_k, block_n) = view.a.data, block
    along_k = view.k.map(data)
    compact = along_k.run() >= 16 or along_k.bound(block_k) * dtypes.bits(data.dtype) // 8 <= machine.l1
    if inner.b_source == "dots" and along_k.run() == UNBOUNDED and is_engine_type(view.a, inner.engine):
        return "memory", 1
    whole_steps, converts = view.k.size % inner.step == 0, inner.top_byte or inner.b_source == "dots"
    if engines.takes_a_as_stored(view, inner.engine, isa) and compact and whole_steps and not converts:
        return "memory", 1
    transposes = along_k.run() < 4
    reused = streams or (transposes and view.n.size > 2 * block_n)  # too dear to repeat for each block of columns
    size = view.batch.size * view.m.size * view.k.size * 4 // DEPTHS[inner.engine]
    return "shared" if reused and size <= _LARGEST_SHARED else "strips", 8 if transposes else 1
