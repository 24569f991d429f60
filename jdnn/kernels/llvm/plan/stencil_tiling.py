"""Chooses the register tile, the pieces of work and the tasks of a stencil.

A register tile is some columns of one row of results, by some vectors of channels. A piece is a block of channels in
a band along the first spatial axis.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from jdnn.core import dtypes, programs
from jdnn.kernels.convolution import Convolution
from jdnn.kernels.llvm.plan import threads
from jdnn.kernels.llvm.plan.copy_tiling import LINE
from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.stencil import CHANNELS, Slide, Stencil, stencil_of
from jdnn.kernels.llvm.plan.traits import ArithmeticFor
from jdnn.kernels.problem import Declined, Memory, Plan, Pooling
from jdnn.layouts import ceil_div, round_up

_CHAINS = 8
"""So many independent sums hide the latency of a multiply-add."""
_UNROLLED_TERMS = 640
"""The vector operations that the tiles of a row may unroll to. It bounds the time to build a kernel."""
_EVEN_PIECES = 4
"""Tasks of fewer pieces than this would differ too much, so each piece is then a task."""
_CHEAP = frozenset(("add", "sub", "mul", "div", "max", "min", "select"))


@dataclass(frozen=True)
class Run:
    """So many `tiles` of one `width`, side by side from the column `first` on, that are the same code.

    Where the taps along the row are a loop, and not `is_unrolled`, a tile at an edge has one column.
    """

    first: int
    tiles: int
    width: int
    is_unrolled: bool


@dataclass(frozen=True)
class StencilTiles:
    """
    Attributes:
        reach: The channels that the loops cover. If that is no multiple of a `group`, the last one starts early.
        written: The channels of the result that the loops write, those of its padding included.
        zeroes: Whether the result has other padding, and so is zeroed first.
        staged: The slots of the images that pass through scratch.
        takes_registers: Whether each accumulator gets its own copy of the epilogue.
        sets: When correlating, the sums for each tap, which columns take in turn.
        parts: When correlating, the tasks that share one block of channels.
    """

    isa: Isa
    lanes: int
    vectors: int
    runs: tuple[Run, ...]
    reach: int
    written: int
    zeroes: bool
    block: int
    band: int
    bands: int
    staged: tuple[int, ...]
    stages_weights: bool
    takes_registers: bool
    sets: int
    parts: int
    tasks: int
    workers: int

    @property
    def group(self) -> int:
        """The channels of a register tile."""
        return self.vectors * self.lanes

    @property
    def blocks(self) -> int:
        return ceil_div(self.reach, self.block)

    def __str__(self) -> str:
        width, staged = max(run.width for run in self.runs), ", transposed in scratch" * bool(self.staged)
        return (
            f"{self.isa.name}, {width} columns by {self.group} channels, "
            f"pieces of {self.band} rows by {self.block} channels{staged}, {self.tasks} tasks"
        )


def plan(problem: Convolution | Pooling, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Plan | Declined:
    """Where src is to be narrowed, dispatch has XLA do that first."""
    problem = problem.narrowed() if isinstance(problem, Convolution) else problem  # type: ignore[assignment]
    if problem.dst.dtype in dtypes.PACKED:
        return Declined("the kernel writes no 4-bit results")
    stencil = stencil_of(problem)
    staged = [memory for memory in stencil.images if _lies_in_planes(stencil, memory)]
    direct = [memory for memory in stencil.images if memory not in staged]
    side_by_side = min((_run(stencil, memory) for memory in direct), default=LINE)
    gathers = side_by_side < min(4, stencil.channels)

    lanes = _lanes(stencil, isa, bool(staged), side_by_side)
    vectors, width = _register_tile(stencil, isa, lanes, side_by_side, gathers)
    runs, group = _runs(stencil, vectors, width, isa, gathers), vectors * lanes
    written, zeroes = _written(stencil, staged)
    overlaps = written == stencil.channels >= group and all(_is_linear(stencil, memory) for memory in direct)
    reach = written if overlaps else round_up(written, group)

    terms = stencil.terms // stencil.channels * ceil_div(reach, lanes)
    workers = threads.STENCIL.workers(terms, machine)
    block = _block(stencil, machine, workers, reach, group, LINE if staged else side_by_side)
    columns = stencil.outer * ceil_div(reach, block)
    band = _band(stencil, machine, threads.STENCIL.tasks(workers, columns), block, staged)
    if not staged and stencil.reduction != "correlate":
        band = _even_band(stencil.slides[0].count, band, columns * stencil.batch, workers)
    bands = ceil_div(stencil.slides[0].count, band)
    if stencil.reduction == "correlate":
        parts = min(stencil.batch * bands, threads.STENCIL.tasks(workers, columns))
        tasks, chains = columns * parts, vectors * stencil.slides[-1].taps
        sets = max(1, min(_CHAINS // chains, width)) if runs[0].is_unrolled else 1
    else:
        pieces = columns * stencil.batch * bands
        wanted = threads.STENCIL.tasks(workers)
        parts, sets, tasks = 1, 1, pieces if workers > 1 and pieces < _EVEN_PIECES * wanted else min(pieces, wanted)
    tiles = StencilTiles(
        *(isa, lanes, vectors, runs, reach, written, zeroes, block, band, bands),
        staged=tuple(memory.slot for memory in staged),
        stages_weights=_stages_weights(stencil, lanes, reach % group != 0),
        takes_registers=_has_short_epilogue(stencil) and not gathers and not (stencil.channels < reach > written),
        sets=sets,
        parts=parts,
        tasks=tasks,
        workers=min(workers, tasks),
    )
    return Plan(problem, tiles)


def _run(stencil: Stencil, memory: Memory) -> int:
    """How many channels lie side by side."""
    along = stencil.views[memory].maps[CHANNELS]
    return along.run() if along else stencil.channels


def _is_linear(stencil: Stencil, memory: Memory) -> bool:
    return stencil.views[memory].maps[CHANNELS].stride is not None


def _lies_in_planes(stencil: Stencil, memory: Memory) -> bool:
    """Whether each channel is a row-major image of at least four whole elements, so that it can be transposed."""
    view, axes = stencil.views[memory], range(len(stencil.slides))
    sizes = [view.sizes[axis] for axis in axes]
    is_dense = all(sizes[a] == 1 or view.maps[a].stride == math.prod(sizes[a + 1 :]) for a in axes)
    has_planes = bool(view.maps[CHANNELS]) and _is_linear(stencil, memory) and math.prod(sizes) >= 4
    return is_dense and has_planes and memory.dtype not in dtypes.PACKED


def _lanes(stencil: Stencil, isa: Isa, is_staged: bool, side_by_side: int) -> int:
    """The maximum of bytes needs no wider lanes than bytes."""
    lanes = isa.lanes
    if stencil.reduction == "max" and stencil.dst.dtype in (dtypes.S8, dtypes.U8) and not is_staged:
        while lanes < 4 * isa.lanes and side_by_side % (2 * lanes) == 0 and 2 * lanes <= stencil.channels:
            lanes *= 2
    return min(lanes, max(4, 1 << (stencil.channels - 1).bit_length()))


def _register_tile(stencil: Stencil, isa: Isa, lanes: int, side_by_side: int, gathers: bool) -> tuple[int, int]:
    """Its vectors, and its most columns. It takes whole cache lines, and has enough sums to hide their latency."""
    along, needed = stencil.slides[-1], ceil_div(stencil.channels, lanes)
    if gathers:
        return 1, 2
    spare = isa.registers - 1 - (stencil.src.data.dtype != dtypes.F32) - (stencil.src.zero_point is not None)

    states = 2 if stencil.reduction in ("argmax", "pick") or stencil.sums_in_float64 else 1

    def widest(vectors: int) -> int:
        """One vector's weights, or values of diff_dst, stay in registers while the columns pass under them."""
        if stencil.reduction == "correlate":
            return 8
        if stencil.reduction == "convolve":
            return max(w for w in range(1, 13) if w == 1 or states * (vectors * w + min(w, along.taps)) <= spare)
        return max(1, min(8, (spare - 3) // (states * vectors)))

    def wants_more(vectors: int) -> bool:
        if stencil.reduction == "correlate":
            return vectors * lanes < min(LINE, side_by_side) and 4 * vectors * along.taps < isa.registers
        return vectors * lanes < min(LINE, side_by_side) or 2 * vectors * min(widest(vectors), along.count) <= _CHAINS

    vectors = 1
    while wants_more(vectors) and 8 * round_up(needed, 2 * vectors) <= 9 * needed:  # an eighth may go to waste
        vectors *= 2
    return vectors, widest(vectors)


def _runs(stencil: Stencil, vectors: int, most: int, isa: Isa, gathers: bool) -> tuple[Run, ...]:
    """Unrolled if the code stays small; else only the columns whose taps all meet the image are."""
    along, budget = stencil.slides[-1], 0 if gathers else _UNROLLED_TERMS // vectors
    correlates = stencil.reduction == "correlate"
    if correlates and vectors * along.taps + 2 > isa.registers:
        budget = 0
    runs = _unrolled(along, most) if along.taps <= budget else None
    if runs and sum(len(along.terms(run.first, run.width)) for run in runs) <= budget:
        return runs
    inside = along.interior if along.spread == 1 and not correlates else range(0)
    width = max(1, min(most, len(inside)))
    middle = Run(inside.start, len(inside) // width, width, width * along.taps <= budget)
    if not middle.tiles:
        return (Run(0, along.count, 1, False),)
    end = middle.first + middle.tiles * width
    return tuple(
        run for run in (Run(0, middle.first, 1, False), middle, Run(end, along.count - end, 1, False)) if run.tiles
    )


def _unrolled(along: Slide, most: int) -> tuple[Run, ...] | None:
    """Tiles of about one width, of which those inside are one run. None if the edges have too many."""
    width = round_up(ceil_div(along.count, ceil_div(along.count, most)), along.period)
    width = width if width <= most else most // along.period * along.period
    if along.count <= max(most, min(along.period, _CHAINS), _CHAINS // 2):
        return (Run(0, 1, along.count, True),)
    if not width:
        return None
    start = min(round_up(along.interior.start, width), along.count)
    middle = Run(start, max(0, along.interior.stop - start) // width, width, True)
    edges = range(0, start, width), range(start + middle.tiles * width, along.count, width)
    if sum(map(len, edges)) > _UNROLLED_TERMS // width // _CHAINS:
        return None
    left, right = ([Run(first, 1, min(width, along.count - first), True) for first in edge] for edge in edges)
    return (*left, *[middle] * bool(middle.tiles), *right)


def _written(stencil: Stencil, staged: list[Memory]) -> tuple[int, bool]:
    """The channels that the loops write, and whether that leaves padding unwritten."""
    dst, channels = stencil.dst, stencil.channels
    pairs = zip(dst.shape, dst.layout.padded_shape(dst.shape), dst.dims, strict=True)
    padded = [(stored, dim) for length, stored, dim in pairs if stored > length]
    if len(padded) == 1 and dst not in staged and channels > 1 and padded[0][1] in stencil.channel_dims:
        return padded[0][0], False
    return channels, dst.is_padded


def _block(stencil: Stencil, machine: Machine, workers: int, reach: int, group: int, side_by_side: int) -> int:
    """The channels that lie side by side, or as many as let the rows under a window stay in a core's share of L3.

    Whole pixels are one stream, and from L3 that is quicker than a part of each from L2. But where the images are too
    few and too small for the workers to share by rows, they share the channels.
    """
    first, *others = stencil.slides
    under_window = first.needed(1) * math.prod(along.size for along in others) * stencil.src.data.dtype.itemsize
    most = min(side_by_side, reach, max(4 * LINE, 4 * machine.l2 // under_window))
    if stencil.outer * stencil.batch * first.count < threads.STENCIL.tasks(workers) and workers > 1:
        most = min(most, max(LINE, reach // (2 * workers)))
    return min(reach, round_up(ceil_div(reach, ceil_div(reach, most)), group))


def _band(stencil: Stencil, machine: Machine, wanted: int, block: int, staged: list[Memory]) -> int:
    """Rows for the `wanted` count of pieces. What is staged, or read once for each row of taps, must fit L2."""
    first, *others = stencil.slides
    most = ceil_div(first.count, ceil_div(wanted, stencil.batch))
    planes = math.prod(along.size for along in others), math.prod(along.count for along in others)
    if staged or stencil.reduction == "correlate":
        row_bytes = 4 * block * (ceil_div(planes[0] * first.stride, first.spread) + planes[1])
        most = min(most, max(1, machine.l2 // 2 // row_bytes))
    band = ceil_div(first.count, ceil_div(first.count, most))
    while staged and band < first.count and band * planes[1] < 4:  # transposing takes four pixels
        band += 1
    return band


def _even_band(rows: int, most: int, others: int, workers: int) -> int:
    """Down to half as many rows, if the workers then get more even shares."""
    return min(
        range(most, (most - 1) // 2, -1), key=lambda n: ceil_div(others * ceil_div(rows, n), workers) * (n + 0.1)
    )


def _stages_weights(stencil: Stencil, lanes: int, starts_early: bool) -> bool:
    """Unless they are float32 vectors as they lie."""
    if stencil.reduction != "convolve" or stencil.other is None:
        return False
    data, scale, zero_point = stencil.other.data, stencil.other.scale, stencil.other.zero_point
    is_decoded = data.dtype == dtypes.F32 and zero_point is None and scale in (None, *stencil.scales_of_sums)
    return not is_decoded or _run(stencil, data) % lanes != 0 or (starts_early and not _is_linear(stencil, data))


def _has_short_epilogue(stencil: Stencil) -> bool:
    names = [name for name in programs.operations(stencil.epilogue) if name not in programs.COMPARISONS]
    return len(names) <= 8 and _CHEAP.issuperset(names) and stencil.dst.dtype not in dtypes.FLOAT_CODES
