"""Chooses the blocks and the tasks of a product on the CPU, round the loop that `inner_loops` chooses.

Every size follows by rule from the cache sizes, the instruction set and the shape. `engines` says what A and B are.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace

from jdnn.core import dtypes
from jdnn.kernels.addressing import UNBOUNDED, Axis, following, product_axes
from jdnn.kernels.llvm.codegen.index import ceil_div
from jdnn.kernels.llvm.plan import engines
from jdnn.kernels.llvm.plan.engines import DEPTHS, PACK_DEPTH, View, is_engine_type, panel_width
from jdnn.kernels.llvm.plan.inner_loops import InnerLoop, inner_loop, is_strided, takes_dots
from jdnn.kernels.llvm.plan.isa import Isa, Machine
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
_SMALL = 1 << 11
"""Below so many multiply-adds XLA's loop, fused with its neighbours, beats a call."""


@dataclass(frozen=True)
class Tiles(InnerLoop):
    """The choices for one product: its innermost loop, whose `run` ends with the block at the latest, and the rest.

    Attributes:
        a_source: "memory" (read where it lies), "strips" (packed by each task) or "shared" (packed once).
        block_k, block_n: The block of B that stays in cache.
        width: The columns that the tiles cover. If they are no whole number of blocks of one tile each, the last
            tile starts early, which spares guarding every load.
        strip: The row tiles packed at a time.
        parts: Into how many tasks the row tiles, the column blocks and the k blocks are each divided.
    """

    isa: Isa
    swapped: bool
    a_source: str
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
    if math.prod(problem.sizes) < _SMALL // (4 if decodes else 1):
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
    if m > n and k >= 256 and round_up(n, columns) > 1.25 * n and takes_dots(problem, View.of(problem, True), isa):
        return True
    # Few rows by (out, in) weights: broadcasting the weights from where they lie saves transposing them.
    engine = engines.choose_engine(problem, view, isa)
    in_place = min(view.k.map(weights.data).run(), k // 4) >= 16 and is_engine_type(weights, engine)
    padded = round_up(m, isa.lanes if m <= columns and not takes_dots(problem, view, isa) else columns)
    return in_place and m <= 8 * isa.lanes and n >= 4 * m and padded <= 1.1 * m


def _tiles(problem: Product, swapped: bool, isa: Isa, machine: Machine) -> Tiles:
    view = View.of(problem, swapped)
    inner = inner_loop(problem, view, isa)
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
    k_parts = min(k_parts, ceil_div(k, block_k))

    a_source, strip = _a_source(view, inner, isa, machine, (block_k, block_n), streams)
    return Tiles(
        isa=isa,
        swapped=swapped,
        a_source=a_source,
        block_k=block_k,
        block_n=block_n,
        width=_covered_width(view, inner.vectors * isa.lanes, block_n, k_parts, isa),
        strip=strip,
        parts=(m_parts, n_parts, k_parts),
        workers=workers,
        **asdict(replace(inner, run=min(inner.run, block_k))),
    )


def _block(view: View, inner: InnerLoop, isa: Isa, machine: Machine, streams: bool) -> tuple[int, int]:
    """The depth and the width of a block of B."""
    data, columns, value_bytes = view.b.data, inner.vectors * isa.lanes, 4 // DEPTHS[inner.engine]
    one_tile = view.m.size <= inner.rows
    if streams and is_strided(view) and view.n.map(data).run() >= 256:  # row-major: follow the rows for a while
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


def _covered_width(view: View, columns: int, block_n: int, k_parts: int, isa: Isa) -> int:
    """Tasks that overlap store the same results twice. With k split they would add to the same totals, and must not."""
    panel = panel_width(view)
    overlaps = block_n == columns <= view.n.size and columns % panel == 0 and panel % isa.lanes == 0 and k_parts == 1
    return round_up(view.n.size, panel if overlaps else columns)


def _parts(
    view: View, inner: InnerLoop, block_n: int, keeps_totals: bool, streams: bool, workers: int
) -> tuple[int, int]:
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
    view: View, inner: InnerLoop, isa: Isa, machine: Machine, block: tuple[int, int], streams: bool
) -> tuple[str, int]:
    """Where A is read from, and the row tiles in a strip."""
    data, (block_k, block_n) = view.a.data, block
    along_k = view.k.map(data)
    if inner.b_source == "dots":
        in_place = along_k.run() == UNBOUNDED and is_engine_type(view.a, inner.engine)
    else:
        compact = along_k.run() >= 16 or along_k.bound(block_k) * dtypes.bits(data.dtype) // 8 <= machine.l1
        whole_steps = view.k.size % inner.step == 0
        in_place = engines.takes_a_as_stored(view, inner.engine, isa) and compact and whole_steps and not inner.top_byte
    if in_place:
        return "memory", 1
    transposes = along_k.run() < 4
    reused = streams or (transposes and view.n.size > 2 * block_n)  # too dear to repeat for each block of columns
    size = view.batch.size * view.m.size * view.k.size * 4 // DEPTHS[inner.engine]
    return "shared" if reused and size <= _LARGEST_SHARED else "strips", 8 if transposes else 1
