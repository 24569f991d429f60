"""Plans a 3x3 convolution by Winograd's minimal filtering, F(2x2, 3x3) or F(4x4, 3x3).

The result is cut into *tiles* of 2x2 or 4x4 pixels. A tile's *patch* of src, two pixels wider, and the filter are both
transformed to 16 or 36 *points*. At each point there is one GEMM, of tiles by input channels by output channels, and
a last transform makes the tile of its sums. That takes 4 or 2.25 multiplications for a pixel, in place of 9.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jdnn.core import dtypes
from jdnn.kernels import costs
from jdnn.kernels.addressing import dim_map
from jdnn.kernels.convolution import Convolution
from jdnn.kernels.llvm.plan import threads
from jdnn.kernels.llvm.plan.attention import Registers
from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.sweeps import sweeps
from jdnn.kernels.llvm.plan.window import WindowedGemm
from jdnn.layouts import ceil_div, round_up

FEWEST_CHANNELS = {2: 8, 4: 32}
"""For each size of tile. With fewer channels to sum, its error passes the bound for a sum of that length."""

_PATCH_POINT, _FILTER_POINT, _TILE_POINT, _FETCH = 9, 6, 7, 1
"""What each transform takes for one value at one point, in multiply-adds; and fetching one that is shared."""
_TASK, _BARRIER = 100, 3000
"""Starting a task, and waiting for a phase to end, in multiply-adds for each point."""
_LATENESS = 0.2
"""The share of a task by which the last worker lags."""
_SUMS_IN_FLIGHT = 10
"""Fewer do not hide the latency of the multiply-add, which is five cycles on some cores."""
_SHARED = 4
"""What is transformed once for all tasks takes at most so many times one core's L2, or that of all workers."""
_ROWS_FOR_FILTER = {False: 64, True: 32}
"""The tiles that pay for a task's pass over the filter, by whether it finds that transformed."""
_LONGEST_RUN = 64
"""The terms that are added in a row. The last transform magnifies their error."""


@dataclass(frozen=True)
class WinogradTiles:
    """All the choices for one convolution.

    Attributes:
        size: The pixels along each side of a tile.
        kc: The input channels of a block of the transformed filter, which is NR wide.
        m_tasks, n_tasks: Into how many tasks the register tiles along M, and the blocks along N, are divided.
        shares_filter, shares_patches: Whether those are transformed once for all tasks, and not by each.
    """

    isa: Isa
    size: int
    registers: Registers
    kc: int
    m_tasks: int
    n_tasks: int
    shares_filter: bool
    shares_patches: bool
    workers: int

    @property
    def points(self) -> int:
        return (self.size + 2) ** 2

    def __str__(self) -> str:
        registers = self.registers
        return (
            f"{self.isa.name} fma, Winograd {self.size}x{self.size}, registers {registers.mr}x{registers.nr}, "
            f"src transformed {'once' if self.shares_patches else 'by task'}, "
            f"weights {'once' if self.shares_filter else 'by block'}, tasks {self.m_tasks}x{self.n_tasks}"
        )


def window_of(problem: Convolution) -> WindowedGemm:
    """Its only phase."""
    pairs = zip(problem.windows, problem.roles.image.shape[-2:], strict=True)
    return WindowedGemm(problem, tuple(sweeps(problem.direction, *pair)[0] for pair in pairs))


def tile_counts(window: WindowedGemm, size: int) -> list[int]:
    """The images, and the tiles down and across each."""
    return [math.prod(d.size for d in window.images), *(ceil_div(s.results.count, size) for s in window.sweeps)]


def takes(problem: Convolution) -> bool:
    """Plain float32 by 3x3 taps side by side, and one filter for all images."""
    if problem.direction == "backward_weights" or problem.precision == "highest" or problem.activations:
        return False
    if [(w.size, w.stride, w.dilation, w.input_dilation) for w in problem.windows] != [(3, 1, 1, 1)] * 2:
        return False
    if any(x.data.dtype != dtypes.F32 or len(x.memories) > 1 for x in (problem.src, problem.weights)):
        return False
    gemm = window_of(problem).gemm
    return (
        gemm.batch.size == 1 and gemm.n.size == problem.dst.shape[-3] and gemm.k.size == 9 * problem.src.data.shape[-3]
    )


def reads_in_place(problem: Convolution) -> bool:
    """Whether the channels of each pixel of src lie side by side."""
    channels = window_of(problem).channel_dim
    return channels is not None and dim_map(problem.src.data, channels).stride == 1


class _Sizes(NamedTuple):
    """Those of the GEMM at each point."""

    m: int
    n: int
    k: int


def _sizes(window: WindowedGemm, size: int) -> _Sizes:
    return _Sizes(math.prod(tile_counts(window, size)), window.gemm.n.size, window.channels)


def candidates(problem: Convolution, isa: Isa, machine: Machine) -> list[WinogradTiles]:
    """The best choices for each size of tile that fits the result and is accurate enough."""
    window = window_of(problem)
    side = min(sweep.results.count for sweep in window.sweeps)
    sizes = [size for size, fewest in FEWEST_CHANNELS.items() if size <= side and window.channels >= fewest]
    return [_best(_sizes(window, size), size, isa, machine) for size in sizes]


def seconds(problem: Convolution, tiles: WinogradTiles) -> float:
    """Those of the transforms and the products, over all workers, with the time that they wait."""
    return _span(_sizes(window_of(problem), tiles.size), tiles) * tiles.workers * costs.MULTIPLY_ADD


def _span(sizes: _Sizes, tiles: WinogradTiles) -> float:
    """From the start until the last worker is done, in multiply-adds of one lane."""
    (m, n, k), mr, vectors, nr = sizes, tiles.registers.mr, tiles.registers.vectors, tiles.registers.nr
    rows, columns = ceil_div(ceil_div(m, mr), tiles.m_tasks) * mr, ceil_div(ceil_div(n, nr), tiles.n_tasks) * nr
    latency = max(1, _SUMS_IN_FLIGHT / (mr * vectors))
    task = rows * columns * (k * latency * (1 + 0.3 / mr + 0.15 / vectors) + _TILE_POINT) + _TASK
    patch, shared = round_up(k, tiles.isa.lanes) * _PATCH_POINT, 0
    if tiles.shares_patches:
        shared += ceil_div(m, tiles.workers) * patch + _BARRIER
    if tiles.shares_filter:
        pieces = ceil_div(n, tiles.isa.lanes) * ceil_div(k, tiles.kc)
        shared += ceil_div(pieces, tiles.workers) * tiles.isa.lanes * min(k, tiles.kc) * _FILTER_POINT + _BARRIER
    task += rows * (k * _FETCH if tiles.shares_patches else patch)
    task += columns * k * (_FETCH if tiles.shares_filter else _FILTER_POINT)
    rounds = ceil_div(tiles.m_tasks * tiles.n_tasks, tiles.workers) + _LATENESS * (tiles.workers > 1)
    return tiles.points * (shared + rounds * task)


@functools.lru_cache(maxsize=256)
def _best(sizes: _Sizes, size: int, isa: Isa, machine: Machine) -> WinogradTiles:
    step = math.gcd(sizes.k, 4)

    def most_rows(vectors: int) -> int:
        return min(8, (isa.registers - vectors - 1 - isa.by_lane) // (vectors + isa.by_lane))

    shapes = (
        Registers(isa, rows, vectors, step, 4 // step)
        for vectors in range(1, max(3, isa.vectors) + 1)
        for rows in range(min(4, sizes.m), 1 + most_rows(vectors))
    )
    choices = (tiles for registers in shapes for tiles in _divisions(sizes, size, registers, machine))
    return min(choices, key=functools.partial(_span, sizes))


def _divisions(sizes: _Sizes, size: int, registers: Registers, machine: Machine) -> Iterator[WinogradTiles]:
    """A task's patches and sums stay near L1 if the whole filter stays in L2. Else more rows pay for its passing."""
    (m, n, k), isa, point_bytes = sizes, registers.isa, 4 * (size + 2) ** 2
    workers = threads.GEMM.workers(point_bytes // 4 * m * n * k, machine)
    row_tiles, blocks = ceil_div(m, registers.mr), ceil_div(n, registers.nr)
    filter_fits, patches_fit = (point_bytes * k * x <= max(_SHARED, workers) * machine.l2 for x in (n, m))
    row_bytes = point_bytes * (k + registers.nr)
    for shares_filter in (False, True)[: 1 + filter_fits]:
        rows = 4 * machine.l1 // row_bytes
        if point_bytes * k * n > machine.l2 // 4:
            rows = max(machine.l2 // 2 // row_bytes, _ROWS_FOR_FILTER[shares_filter])
        least = ceil_div(row_tiles, max(1, rows // registers.mr))
        kc = _LONGEST_RUN if shares_filter else max(isa.lanes, machine.l2 // 3 // (point_bytes * registers.nr))
        kc = round_up(ceil_div(k, ceil_div(k, min(kc - kc % isa.lanes, _LONGEST_RUN))), isa.lanes)
        for n_tasks in sorted({min(blocks, count) for count in (1, 2, 4, workers, 4 * workers)}):
            shares_patches = n_tasks > 1 and patches_fit
            counts = {max(least, wanted // n_tasks) for wanted in (workers, 4 * workers)}
            counts |= {threads.evened(count, n_tasks, workers) for count in counts}
            for m_tasks in sorted({min(row_tiles, count) for count in counts}):
                used = min(workers, m_tasks * n_tasks)
                yield WinogradTiles(isa, size, registers, kc, m_tasks, n_tasks, shares_filter, shares_patches, used)
