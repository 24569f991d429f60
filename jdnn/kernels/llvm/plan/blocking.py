"""Chooses the cache blocks and the tasks of a product, round its register tile."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Literal, NamedTuple, Protocol

from jdnn.core import dtypes
from jdnn.kernels.addressing import UNBOUNDED
from jdnn.kernels.llvm.plan import threads
from jdnn.kernels.llvm.plan.gemm import PACK_DEPTH, Gemm
from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.register_tile import CROSS_SUMS, RegisterTile, take_whole_panels, trade_multiplications
from jdnn.kernels.llvm.plan.traits import Traits, load_depth
from jdnn.kernels.problem import EXACT_TERMS
from jdnn.layouts import ceil_div, round_up

APacking = Literal["none", "strips", "shared", "band"]
"""A is read where it lies, packed by each task a strip of rows at a time, packed once for all tasks, or read through a
convolution's window from a band of the image that each task packs."""


class Budget(NamedTuple):
    """The shares of a core's L1 that set KC, and of its L2 that a KC x NC block of B may take."""

    l1: float | None
    l2: float | None


BLOCK_SIZES = {
    # Few rows: B passes once, so a block only has to outlast the row tiles that use it.
    "follow_rows_of_b": Budget(l1=None, l2=1),
    "follow_columns_of_b": Budget(l1=1, l2=None),
    "follow_panels_of_b": Budget(l1=None, l2=1 / 8),
    # Many rows: each of MR rows of A has its share of L1, and the block lies in L2 beside the next one.
    "block_for_band": Budget(l1=1 / 2, l2=1 / 2),
    "block_in_place": Budget(l1=1 / 8, l2=1 / 4),
    "block_for_packing": Budget(l1=1 / 16, l2=1 / 4),
    "block_for_tall_tiles": Budget(l1=1 / 48, l2=1 / 4),
    # A small result: the same rows of A and of B lie in L2 together.
    "share_a_long_sum": Budget(l1=None, l2=1 / 4),
}
"""For each blocking rule, by its name."""

LONGEST_RUN = 512
"""The error of a float32 sum grows with the additions in a row. A much longer sum is made in runs of so many terms,
and more runs than this are added in float64."""

FEW_ROWS = 64
"""Up to so many rows, A may stay in L2 while B passes once."""
_LARGEST_SHARED = 16 << 20
"""The most bytes of A that are packed once for all tasks, unless it is quantized."""
_C_BYTES = 512 << 10
"""The most that a task's part of C takes while it waits for the next block along K."""
_L3_SHARE = 2 << 20
_ROWS_FOR_B = {False: 192, True: 384}
"""The rows that pay for fetching all of B again, by whether it is also packed again."""
_SHORTEST_SPLIT = 512
"""Splitting K into shorter parts costs more in partial sums than it gains."""
_SHALLOWEST_SHARE, _WIDEST_SHARE = 128, 256
"""For `share_a_long_sum`: the least KC that pays for a trip of C, and the most columns whose lines do not collide."""
_RESULT_COST = 8
"""Taking a value through the epilogue costs about so many multiply-adds."""
_TRAVEL = 4
"""A further worker must get so many times the usual share of multiply-adds."""
_PAGE = 4096
_MANY_WORKERS = 4
"""Fewer get even shares of the blocks as they are."""
_FETCHING, _PACKING = 2, 8
"""What one value of an operand costs a task, in multiply-adds."""
_ROWS_THAT_FIT, _MOST_WIDTHS = 128, 8
"""A task may always have so many rows; and blocks of up to so many tiles are tried."""


@dataclass(frozen=True)
class Tiles(RegisterTile):
    """All the choices for one product. Its `group` ends with the block at the latest.

    Attributes:
        kc, nc: The block of B that stays in cache.
        strip: The row tiles of A that are packed at a time: MC is `strip` * MR.
        width: The columns that the tiles cover. If they are no whole number of blocks of one tile each, the last
            tile starts early, which spares guarding every load.
        m_tasks, n_tasks, split_k: Into how many tasks the row tiles, the blocks along N and those along K are divided.
        leads_streams, single_stream: See `Machine`.
    """

    isa: Isa
    swapped: bool
    a_packing: APacking
    kc: int
    nc: int
    strip: int
    width: int
    m_tasks: int
    n_tasks: int
    split_k: int
    workers: int
    leads_streams: bool
    single_stream: bool

    @property
    def nr(self) -> int:
        return self.vectors * self.isa.lanes

    def __str__(self) -> str:
        a, b = ("weights", "src") if self.swapped else ("src", "weights")
        a_how = {"none": "in place", "strips": "packed in strips", "shared": "packed once", "band": "packed in bands"}[
            self.a_packing
        ]
        registers = "tile registers" if self.microkernel == "amx" else "registers"
        arithmetic = self.arithmetic + f" by {CROSS_SUMS}" * (self.microkernel == CROSS_SUMS)
        return (
            f"{self.isa.name} {arithmetic}, {registers} {self.mr}x{self.nr}, blocks {self.kc}x{self.nc}, "
            f"{a} {a_how}, {b} {'packed by block' if self.packs_b else 'in place'}, "
            f"tasks {self.m_tasks}x{self.n_tasks}x{self.split_k}"
        )


class BlockSize(NamedTuple):
    """KC and NC, and the name of the rule that gave them."""

    rule: str
    kc: int
    nc: int


class MicrokernelRules(Protocol):
    """The choices that are a micro-kernel's own, for one GEMM. `streams` says that A stays in cache while B passes."""

    @property
    def gemm(self) -> Gemm: ...
    @property
    def arithmetic(self) -> Traits: ...
    @property
    def isa(self) -> Isa: ...

    def applies(self) -> bool: ...
    def tile(self) -> RegisterTile: ...
    def block(self, tile: RegisterTile, machine: Machine, streams: bool) -> BlockSize: ...

    def group(self, tile: RegisterTile, kc: int, streams: bool) -> int:
        """The values along K after which the accumulators are added to C; at most `kc`."""

    def reads_a_in_place(self, tile: RegisterTile, kc: int, machine: Machine) -> bool: ...


def _bytes(rule: str, machine: Machine) -> tuple[int, int]:
    l1, l2 = BLOCK_SIZES[rule]
    return int(machine.l1 * (l1 or 0)), int(machine.l2 * (l2 or 0))


def _filling(rule: str, gemm: Gemm, depth: int, values: int, nr: int) -> BlockSize:
    """A block of up to this `depth`, and as many pairs of tiles wide as so many `values` allow."""
    kc = min(depth, round_up(gemm.k.size, PACK_DEPTH))
    return BlockSize(rule, kc, max(1, values // max(kc, 1) // (2 * nr)) * 2 * nr)


def follow_rows_of_b(gemm: Gemm, value_bytes: int, nr: int, one_tile: bool, machine: Machine) -> BlockSize:
    """Few rows by a row-major B: the hardware prefetches along a page, so blocks are shallow and wide.

    One tile follows 16 rows of B at once, about as many streams as a core tracks. Several share a block in L2, which
    is of whole pages where software must lead the streams.
    """
    page = round_up(_PAGE * 8 // dtypes.bits(gemm.b.data.dtype), nr)
    _, size = _bytes(rule := follow_rows_of_b.__name__, machine)
    if one_tile:
        return BlockSize(rule, 16, 4 * page)
    if machine.leads_streams:
        return BlockSize(rule, 128 // value_bytes, page)
    return BlockSize(rule, size // (page * value_bytes), page // 4)


def follow_columns_of_b(gemm: Gemm, nr: int, one_tile: bool, machine: Machine) -> BlockSize:
    """A GEMV reads each column from end to end, unless other row tiles want its NR columns from L1.

    A single dot product waits on its one accumulator, so short blocks cost it nothing, and they round less.
    """
    size, _ = _bytes(rule := follow_columns_of_b.__name__, machine)
    if gemm.m.size == gemm.n.size == 1:
        return BlockSize(rule, 32 * nr, nr)
    return BlockSize(rule, EXACT_TERMS if one_tile else size // (4 * nr), nr)


def follow_panels_of_b(gemm: Gemm, value_bytes: int, nr: int, one_tile: bool, machine: Machine) -> BlockSize:
    """Few rows by panels: a block is one tile wide, and all of K deep unless other tiles come back to it."""
    width = math.lcm(nr, gemm.panel_width) if gemm.panel_width <= 128 else nr
    _, size = _bytes(rule := follow_panels_of_b.__name__, machine)
    return BlockSize(rule, EXACT_TERMS if one_tile and width == nr else size // (width * value_bytes), width)


def block_in_place(gemm: Gemm, value_bytes: int, nr: int, machine: Machine) -> BlockSize:
    """Nothing is packed, so a narrow block costs nothing, and a deep one spares trips of C to memory.

    Where A stays in L2 they are narrower still: there are then more tasks, and less of B is awaited at the start.
    """
    row, size = _bytes(rule := block_in_place.__name__, machine)
    n, depth = gemm.n.size, min(row, max(1, gemm.k.size) * value_bytes)
    nc = max(nr, size // depth // (2 * nr) * 2 * nr)
    if gemm.m.size * gemm.k.size * value_bytes <= machine.l2 // 2:
        nc = min(nc, max(2 * nr, n // threads.GEMM.tasks(2) // nr * nr))
    elif 2 * n <= 3 * nc:  # a second pass over A would be for few columns
        nc = round_up(n, nr)
    return BlockSize(rule, row // value_bytes, nc)


def block_for_packing(gemm: Gemm, value_bytes: int, nr: int, machine: Machine) -> BlockSize:
    """A is packed anew for each block along N, so blocks are wide; twice as wide if that converts or transposes it."""
    converts = dtypes.bits(gemm.a.data.dtype) != 8 * value_bytes or gemm.a_is_transposed
    row, size = _bytes(rule := block_for_packing.__name__, machine)
    size *= 2 if converts else 1
    return _filling(rule, gemm, row // value_bytes, size // value_bytes, nr)


def block_for_tall_tiles(gemm: Gemm, value_bytes: int, nr: int, machine: Machine) -> BlockSize:
    """A matrix engine stands still while its sums go to memory, so blocks are as deep as L1 holds 32 rows of A."""
    row, size = _bytes(rule := block_for_tall_tiles.__name__, machine)
    return _filling(rule, gemm, row // value_bytes, size // value_bytes, nr)


def block_for_band(gemm: Gemm, nr: int, machine: Machine) -> BlockSize:
    """Where K runs over an image, each of its values takes a line of L1; and the band is packed anew along N."""
    lines, size = _bytes(rule := block_for_band.__name__, machine)
    return _filling(rule, gemm, lines // 64, size // 4, nr)


def take_one_panel(tile: RegisterTile, gemm: Gemm, isa: Isa) -> RegisterTile:
    """Where one stream flows fastest, a tile that would read several panels in place reads one."""
    if take_whole_panels.__name__ not in tile.rules or gemm.window:
        return tile
    return replace(tile, vectors=gemm.panel_width // isa.lanes, rules=(*tile.rules, take_one_panel.__name__))


def _streams_b(gemm: Gemm, arithmetic: Traits, mr: int, machine: Machine) -> bool:
    """With few rows, A stays in cache while B passes once."""
    m = gemm.m.size
    return m <= mr or (m <= FEW_ROWS and m * gemm.k.size * arithmetic.value_bytes <= machine.l2)


def count_workers(gemm: Gemm, arithmetic: Traits, machine: Machine) -> int:
    """As many as the work pays for. Streaming B costs about what two rows do, and a narrow type halves a row's cost.

    Sharing out the arithmetic gains less than sharing out B, as rows of A and results then travel between cores.
    """
    m, k = gemm.m.size, gemm.k.size
    multiplying = k * (m if arithmetic.kr == 1 else m // 2) + m * _RESULT_COST
    cost = gemm.batch.size * gemm.n.size * max(2 * k + _RESULT_COST, multiplying // _TRAVEL)
    return threads.GEMM.workers(cost, machine)


def even_out_nc(gemm: Gemm, nc: int, nr: int, workers: int) -> int:
    """Makes wide blocks equal, and as many as the workers can share evenly."""
    n = gemm.n.size
    if nc > max(128, nr):
        blocks = ceil_div(n, nc)
        if gemm.batch.size * gemm.m.size < 256 * workers and n >= 128 * workers:  # too few rows to share out instead
            blocks = round_up(blocks, workers)
        nc = round_up(ceil_div(n, blocks), 2 * nr)
    return min(nc, round_up(n, nr))


def _to_keep_a(gemm: Gemm, nc: int, packs_b: bool) -> int:
    """The tasks along M whose rows of A stay in a core's share of L3 while all blocks along N pass."""
    row = gemm.k.size * dtypes.bits((gemm.a_source or gemm.a.data).dtype) // 8
    if gemm.n.size <= nc or gemm.a_is_transposed or gemm.m.size * row <= _L3_SHARE * (1 + 3 * packs_b):
        return 1
    return gemm.m.size // max(_L3_SHARE // row, _ROWS_FOR_B[packs_b])


def _tasks(gemm: Gemm, tile: RegisterTile, nc: int, keeps_c: bool, streams: bool, workers: int) -> tuple[int, int]:
    """The tasks along M and N. Dividing M repeats the work on B."""
    batch, row_tiles = gemm.batch.size, ceil_div(gemm.m.size, tile.mr)
    wanted = threads.GEMM.tasks(workers, batch)
    n_tasks = min(ceil_div(gemm.n.size, nc), wanted if streams else 4 * wanted)
    to_fit_c = ceil_div(gemm.m.size * nc * 4, _C_BYTES) * keeps_c
    to_balance = min(ceil_div(wanted, n_tasks), ceil_div(row_tiles, 40 if tile.packs_b or streams else 16))
    least = max(to_fit_c, to_balance, _to_keep_a(gemm, nc, tile.packs_b))
    m_tasks = max(least, threads.to_employ_all(row_tiles, batch * n_tasks, workers))
    if m_tasks > 1:  # or one worker would do a last task alone
        m_tasks = threads.evened(m_tasks, batch * n_tasks, workers)
    return min(m_tasks, row_tiles), n_tasks


def _split_k(gemm: Gemm, tile: RegisterTile, tasks: int, workers: int) -> int:
    """Workers that M and N leave idle share K, except where `Product` lays down the order of the groups' sums."""
    in_order = tile.scales_groups and gemm.is_integer
    return 1 if in_order else min(workers // (gemm.batch.size * tasks), gemm.k.size // _SHORTEST_SPLIT) or 1


def share_a_long_sum(gemm: Gemm, nr: int, workers: int, machine: Machine) -> tuple[BlockSize, int] | None:
    """The block and the parts of K for a small gradient of weights. A task along M or N would read a whole operand."""
    m, n, k = gemm.m.size, round_up(gemm.n.size, nr), gemm.k.size
    parts = min(2, k // (workers * _SHORTEST_SPLIT)) * workers
    is_dense = gemm.batch.size == 1 and not (gemm.window or gemm.k.limits)
    is_plain = is_dense and gemm.a.data.dtype == gemm.b.data.dtype == dtypes.F32
    is_small = 4 * m * n <= machine.l2 // 2 and n <= _WIDEST_SHARE and 4 * max(m, n) <= k
    if not (gemm.a_is_transposed and is_plain and is_small and parts > 1 and workers > 1):
        return None
    _, size = _bytes(rule := share_a_long_sum.__name__, machine)
    return BlockSize(rule, min(max(size // (4 * (m + n)), _SHALLOWEST_SHARE), LONGEST_RUN), n), parts


def even_out_kc(gemm: Gemm, arithmetic: Traits, tile: RegisterTile, kc: int, split_k: int) -> int:
    """Makes the blocks equal, as many as K is split into or a multiple, and whole numbers of steps and groups."""
    k, depth = gemm.k.size, load_depth(tile.b_load, gemm, arithmetic)
    unit = math.lcm(tile.step, depth, PACK_DEPTH, 1 if tile.group == UNBOUNDED else tile.group)
    blocks = round_up(ceil_div(k, min(max(kc, 1), EXACT_TERMS // 2)), split_k)
    return round_up(ceil_div(k, blocks), unit)


def _width(gemm: Gemm, nr: int, nc: int, split_k: int, isa: Isa) -> int:
    """Tasks that overlap store the same results twice. With K split they would add to the same sums, and must not."""
    panel = gemm.panel_width
    overlaps = nc == nr <= gemm.n.size and nr % panel == 0 and panel % isa.lanes == 0 and split_k == 1
    return round_up(gemm.n.size, panel if overlaps else nr)


def _shares_a(gemm: Gemm, arithmetic: Traits, nc: int, streams: bool) -> bool:
    """Packing is too dear to repeat for each block along N if the blocks are narrow, or if it transposes."""
    return (streams or (gemm.a_is_transposed and gemm.n.size > 2 * nc)) and _fits_shared(gemm, arithmetic)


def _narrows_once(gemm: Gemm, arithmetic: Traits) -> bool:
    """Quantizing needs whole rows, at any size. Rounding to bfloat16 is cheap enough to repeat, if A is large."""
    return gemm.a.scale is not None or _fits_shared(gemm, arithmetic)


def _fits_shared(gemm: Gemm, arithmetic: Traits) -> bool:
    return gemm.batch.size * gemm.m.size * gemm.k.size * arithmetic.value_bytes <= _LARGEST_SHARED


def choose(microkernel: MicrokernelRules, tile: RegisterTile, machine: Machine, swapped: bool) -> Tiles:
    gemm, arithmetic, isa = microkernel.gemm, microkernel.arithmetic, microkernel.isa
    tile = take_one_panel(tile, gemm, isa) if machine.single_stream else tile
    tile = trade_multiplications(tile, gemm, isa) if machine.has_one_multiplier else tile
    nr = tile.vectors * isa.lanes
    streams, workers = _streams_b(gemm, arithmetic, tile.mr, machine), count_workers(gemm, arithmetic, machine)
    rule, kc, nc = microkernel.block(tile, machine, streams)
    block, nc = (kc, nc), even_out_nc(gemm, nc, nr, workers)
    m_tasks, n_tasks = _tasks(gemm, tile, nc, kc < gemm.k.size, streams, workers)
    split_k = _split_k(gemm, tile, m_tasks * n_tasks, workers)
    if not streams and (shared := share_a_long_sum(gemm, nr, workers, machine)):
        (rule, kc, nc), split_k, m_tasks, n_tasks = *shared, 1, 1
        block = kc, nc
    kc = even_out_kc(gemm, arithmetic, tile, kc, split_k)
    split_k = min(split_k, ceil_div(gemm.k.size, kc))

    a_packing: APacking = "none"
    if gemm.a_source is not None:
        a_packing = "shared" if _narrows_once(gemm, arithmetic) else "strips"
    elif not microkernel.reads_a_in_place(tile, kc, machine):
        a_packing = "shared" if _shares_a(gemm, arithmetic, nc, streams) else "strips"
    evened = [even_out_kc.__name__] * (kc != block[0]) + [even_out_nc.__name__] * (nc != block[1])
    return Tiles(
        **asdict(replace(tile, group=microkernel.group(tile, kc, streams), rules=(*tile.rules, rule, *evened))),
        isa=isa,
        swapped=swapped,
        a_packing=a_packing,
        kc=kc,
        nc=nc,
        strip=8 if a_packing != "none" and gemm.a_is_transposed else 1,  # so that whole lines of A are used
        width=_width(gemm, nr, nc, split_k, isa),
        m_tasks=m_tasks,
        n_tasks=n_tasks,
        split_k=split_k,
        workers=workers,
        leads_streams=machine.leads_streams,
        single_stream=machine.single_stream,
    )


def spread_over_workers(gemm: Gemm, tiles: Tiles) -> Tiles:
    """Blocks are sized for the caches, and may be too few for many workers. Narrower ones even out their shares.

    A task also fetches its rows of A and its columns of B, or packs them, so square tasks are the cheapest.
    """
    m, n, workers = gemm.m.size, gemm.n.size, tiles.workers
    if workers < _MANY_WORKERS or m <= 2 * tiles.mr or tiles.width % tiles.nr or gemm.window == "m":
        return tiles
    row_tiles, column_tiles, others = ceil_div(m, tiles.mr), ceil_div(n, tiles.nr), gemm.batch.size * tiles.split_k
    for_a, for_b = (
        _PACKING if packs else _FETCHING for packs in (tiles.a_packing in ("strips", "band"), tiles.packs_b)
    )

    def span(nc: int, m_tasks: int, n_tasks: int) -> int:
        rows, columns = ceil_div(row_tiles, m_tasks) * tiles.mr, min(ceil_div(ceil_div(n, nc), n_tasks) * nc, n)
        return ceil_div(others * m_tasks * n_tasks, workers) * (rows + for_b) * (columns + for_a)

    def divisions() -> Iterator[tuple[int, int, int]]:
        least = min(tiles.m_tasks, ceil_div(m, _ROWS_THAT_FIT))
        for nc in range(tiles.nc, 0, -tiles.nr)[-_MOST_WIDTHS:]:
            n_tasks = ceil_div(column_tiles * tiles.nr, nc)
            first = ceil_div(least * n_tasks * others, workers)
            for rounds in range(first, first + threads.GEMM.tasks_per_worker):
                yield nc, min(row_tiles, rounds * workers // (n_tasks * others)), n_tasks

    nc, m_tasks, n_tasks = best = min(divisions(), key=lambda division: span(*division))
    if span(*best) > 0.9 * span(tiles.nc, tiles.m_tasks, tiles.n_tasks):
        return tiles
    return replace(tiles, nc=nc, m_tasks=m_tasks, n_tasks=n_tasks, rules=(*tiles.rules, spread_over_workers.__name__))
