"""Plans a convolution: a GEMM for each phase, with the product's tiles, and the band that each task packs."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, fields, replace

from jdnn.core import dtypes
from jdnn.kernels import costs
from jdnn.kernels.addressing import dim_map
from jdnn.kernels.convolution import IMAGES, IN_CHANNELS, OUT_CHANNELS, Convolution, forward_dims
from jdnn.kernels.llvm.plan import blocking, microkernels, product, stencil, stencil_tiling, threads, winograd
from jdnn.kernels.llvm.plan.blocking import Tiles
from jdnn.kernels.llvm.plan.gemm import PACK_DEPTH
from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.register_tile import CROSS_SUMS, fit_the_channels
from jdnn.kernels.llvm.plan.sweeps import Sweep, sweeps
from jdnn.kernels.llvm.plan.traits import ArithmeticFor, Traits, b_load, load_depth
from jdnn.kernels.llvm.plan.window import WindowedGemm
from jdnn.kernels.problem import Declined, Memory, Plan, Product
from jdnn.layouts import Layout, ceil_div, round_up

MOST_PHASES = 32
"""Each has its own copy of the loop nest, which takes time to build."""
LARGEST_BAND = 256 << 20
"""In bytes, for one thread. It takes a window that is dilated over millions of pixels to need more."""

_LINE = 64
_ROWS_FOR_B = {False: 96, True: 384}
"""The rows that pay for a task's pass over B, by whether it packs B."""
_SCATTERED = 32 << 10
"""The bytes of a result that stays in L1, in whatever order it is stored."""
_FINDING_PADDING = 8
"""Finding the taps that a tile can skip takes as long as so many terms of its sums."""
_MOST_SKIPPED_TAPS = 16
"""Each has its own comparisons."""
_GATHERED_AGAIN = 64
"""From so many rows on, reordering a filter first beats gathering it value by value."""


@dataclass(frozen=True)
class Phase:
    """The choices for one `WindowedGemm`.

    Attributes:
        rows, band_pixels, band_channels: The most that a task has, and that its band holds.
        pitch: The bytes from one of its pixels to the next.
        skips_padding: Whether each register tile leaves out the rows of taps that lie in the padding.
    """

    sweeps: tuple[Sweep, ...]
    unit: int
    tiles: Tiles
    rows: int
    band_pixels: int
    band_channels: int
    pitch: int
    skips_padding: bool


@dataclass(frozen=True)
class ConvolutionTiles:
    """If the result `has_holes`, some of it belongs to no phase, and is zero."""

    isa: Isa
    phases: tuple[Phase, ...]
    has_holes: bool

    def __str__(self) -> str:
        largest = max(self.phases, key=lambda phase: math.prod(sweep.terms.count for sweep in phase.sweeps))
        return str(largest.tiles) + f", in {len(self.phases)} phases" * (len(self.phases) > 1)


def plan(problem: Convolution, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Plan | Declined:
    if stencil.takes(problem):
        return stencil_tiling.plan(problem, isa, machine, arithmetic_for)
    if _is_pointwise(problem):
        return product.plan(_as_product(problem), isa, machine, arithmetic_for)
    arranged = _arranged(problem)
    if reason := _beyond_the_kernel(arranged):
        return Declined(reason)
    if winograd.takes(arranged) and (faster := _by_winograd(arranged, isa, machine)):
        return faster
    extents = problem.roles.image.shape[-len(problem.windows) :]
    by_axis = [sweeps(problem.direction, *pair) for pair in zip(problem.windows, extents, strict=True)]
    with_terms = [[sweep for sweep in axis if sweep.terms.count] for axis in by_axis]
    has_holes = with_terms != by_axis and all(with_terms) and not problem.steps
    by_axis = (
        with_terms if has_holes else [[s if s.terms.count else s.over_padding() for s in axis] for axis in by_axis]
    )
    if (count := math.prod(map(len, by_axis))) > MOST_PHASES:
        return Declined(f"its strides or input dilation make {count} phases, and a kernel takes {MOST_PHASES}")

    windows = [WindowedGemm(arranged, own) for own in itertools.product(*by_axis)]
    if _gathers_filter(windows, arithmetic_for, isa):
        arranged = replace(arranged, weights=replace(arranged.weights, data=_along_n(arranged)))
        windows = [replace(window, problem=arranged) for window in windows]
    sums_integers = all(arithmetic_for(window.gemm, isa).is_integer for window in windows)
    if problem.stays_integer and not sums_integers:
        return Declined("only XLA sums integers exactly over the positions of an image")
    phases = [_phase(window, isa, machine, arithmetic_for) for window in windows]
    if max(phase.band_pixels * phase.pitch for phase in phases) > LARGEST_BAND:
        return Declined(f"a window spans more than {LARGEST_BAND >> 20} MiB of the padded image")
    workers = max(phase.tiles.workers for phase in phases)
    tiles = ConvolutionTiles(isa, tuple(replace(p, tiles=replace(p.tiles, workers=workers)) for p in phases), has_holes)
    return Plan(arranged, tiles)


def _by_winograd(problem: Convolution, isa: Isa, machine: Machine) -> Plan | None:
    """If that is quicker than summing tap by tap, with the reorders that give it vectors of channels."""
    gemm, src, weights = winograd.window_of(problem).gemm, problem.src.data, problem.weights.data

    def has_vectors(memory: Memory) -> bool:
        return gemm.n.map(memory).run() >= min(isa.lanes, 8)

    def in_vectors(memory: Memory) -> Memory:
        stays = has_vectors(memory) or memory.shape[-3:] != problem.dst.shape[-3:]
        return memory if stays else _unblocked(memory, 2, (0, 1))

    if not has_vectors(weights) and problem.layer is not None:
        return None
    arranged = replace(
        problem,
        src=replace(problem.src, data=src if winograd.reads_in_place(problem) else _unblocked(src, 2, (0, 1))),
        weights=replace(problem.weights, data=weights if has_vectors(weights) else _along_n(problem)),
        dst=in_vectors(problem.dst),
        extras=tuple(map(in_vectors, problem.extras)),
    )
    moved = [old for old, new in zip(problem.memories, arranged.memories, strict=True) if old != new]
    reorders = sum(costs.CALL + costs.passes_over((memory, memory)) for memory in moved)
    direct = gemm.m.size * round_up(gemm.n.size, isa.lanes) * gemm.k.size * costs.MULTIPLY_ADD
    priced = {tiles: winograd.seconds(arranged, tiles) for tiles in winograd.candidates(arranged, isa, machine)}
    best = min(priced, key=priced.__getitem__, default=None)
    return Plan(arranged, best) if best and priced[best] + reorders < direct else None


def _is_pointwise(problem: Convolution) -> bool:
    """Then it is a plain product.

    The weights' pass keeps its band where channels lie side by side, as a product would transpose them.
    """
    if (
        problem.direction == "backward_weights"
        and not problem.is_integer
        and dim_map(problem.src.data, IN_CHANNELS).run() >= 8
    ):
        return False
    plain = all((w.size, w.stride, w.padding, w.input_dilation) == (1, 1, (0, 0), 1) for w in problem.windows)
    return plain and problem.groups == 1


def _as_product(problem: Convolution) -> Product:
    image, filter, features = (dims[2:] for dims in forward_dims(len(problem.windows), 1))
    renamed = dict(zip(features, image, strict=True)) | dict.fromkeys(filter)

    def memory(old: Memory) -> Memory:
        return replace(old, dims=tuple(renamed.get(dim, dim) for dim in old.dims))

    return replace(
        Product(**{field.name: getattr(problem, field.name) for field in fields(Product)}),
        sizes=tuple(1 if dim in renamed else size for dim, size in enumerate(problem.sizes)),
        src=problem.src.map(memory),
        weights=problem.weights.map(memory),
        dst=memory(problem.dst),
        extras=tuple(map(memory, problem.extras)),
    )


def _is_additive(problem: Convolution, memory: Memory) -> bool:
    """Whether its offset is a sum where several loops share a dim: no block cuts a group, or any spatial axis."""
    image, filter, features = forward_dims(len(problem.windows), problem.groups)
    units = dict.fromkeys((*image[2:], *filter[2:], *features[2:]), 1)
    if problem.groups > 1:
        units |= {dim: problem.sizes[dim] // problem.groups for dim in (image[1], features[1]) if dim is not None}
    return all(unit % t.divisor == 0 for dim, unit in units.items() if dim for t in dim_map(memory, dim).terms)


def _groups_share_bytes(problem: Convolution) -> bool:
    """Whether a group's 4-bit weights run along K from the middle of a byte, where no word of them can be loaded."""
    data, is_odd = problem.weights.data, problem.sizes[OUT_CHANNELS] // problem.groups % 2 == 1
    runs_along_k = problem.direction == "backward_data" and dim_map(data, OUT_CHANNELS).run() > 1
    return data.dtype in dtypes.PACKED and problem.groups > 1 and is_odd and runs_along_k


def _unblocked(memory: Memory, rank: int, channels: tuple[int, int]) -> Memory:
    """With its `rank` spatial axes, and then the two others in the order of `channels`, or else the first outermost."""
    first = len(memory.shape) - rank - 2
    outer, inner = (first + axis for axis in channels)
    spatial = range(first + 2, len(memory.shape))
    order = (outer, *spatial, inner) if memory.dims[first] in (IMAGES, None) else (*spatial, outer, inner)
    return replace(memory, layout=Layout((*range(first), *order)))


def _along_n(problem: Convolution) -> Memory:
    """The weights, contiguous along N."""
    return _unblocked(problem.weights.data, len(problem.windows), (1, 0) if problem.direction == "forward" else (0, 1))


def _scatters_filter(problem: Convolution) -> bool:
    """Whether a large gradient of the weights would be stored value by value, each in a cache line of its own."""
    is_wide = problem.sizes[OUT_CHANNELS] // problem.groups >= PACK_DEPTH and problem.dst.nbytes > _SCATTERED
    return problem.direction == "backward_weights" and is_wide and dim_map(problem.dst, OUT_CHANNELS).run() < 4


def _transposed(filter: Memory, rank: int) -> Memory:
    """With its output channels last, and its other axes in the order that they have."""
    outputs = len(filter.shape) - rank - 2
    return replace(filter, layout=Layout((*(axis for axis in filter.layout.outer if axis != outputs), outputs)))


def _arranged(problem: Convolution) -> Convolution:
    """Has what the loops cannot address reordered first, or for the result, afterwards."""

    def arranged(memory: Memory) -> Memory:
        order = (1, 0) if memory is problem.dst and problem.direction == "backward_weights" else (0, 1)
        return memory if _is_additive(problem, memory) else _unblocked(memory, len(problem.windows), order)

    src, weights = problem.src, problem.weights
    stays = _is_additive(problem, weights.data) and not _groups_share_bytes(problem)
    return replace(
        problem,
        src=replace(src, data=arranged(src.data)),
        weights=weights if stays else replace(weights, data=_along_n(problem)),
        dst=_transposed(problem.dst, len(problem.windows)) if _scatters_filter(problem) else arranged(problem.dst),
        extras=tuple(map(arranged, problem.extras)),
    )


def _beyond_the_kernel(problem: Convolution) -> str | None:
    rank = len(problem.windows)
    if any(dim is not None for memory in problem.src.memories[1:] for dim in memory.dims[-rank:]):
        return "a scale or a zero point of src varies within the image"
    if not all(_is_additive(problem, memory) for memory in problem.inputs):
        return "a group of scales or zero points cuts through a window, or through a group of channels"
    if problem.direction != "backward_weights" and set(problem.k_dims) & set(problem.src.data.dims[: -rank - 2]):
        return "it sums over a mapped axis"
    return None


def _gathers_filter(windows: list[WindowedGemm], arithmetic_for: ArithmeticFor, isa: Isa) -> bool:
    """Whether each of many tasks would read the filter value by value."""
    gemm, problem = windows[0].gemm, windows[0].problem
    gathered = b_load(gemm, arithmetic_for(gemm, isa), isa) == "elements" and gemm.panel_width < min(4, gemm.n.size)
    movable = problem.layer is None and gemm.b.data.dtype not in dtypes.PACKED and not windows[0].sums_positions
    return gathered and movable and gemm.m.size >= _GATHERED_AGAIN


def _phase(window: WindowedGemm, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Phase:
    window = _in_whole_words(window, isa, arithmetic_for)
    gemm = window.gemm
    arithmetic = arithmetic_for(gemm, isa)
    microkernel = microkernels.choose(gemm, arithmetic, isa)
    tile = fit_the_channels(microkernel.tile(), gemm, arithmetic, isa)
    if gemm.k.size % tile.step:  # a padded step would multiply real values of the band, an infinity perhaps, by zero
        step = math.gcd(tile.step, gemm.k.size)
        packs_b = tile.packs_b or step % load_depth(tile.b_load, gemm, arithmetic) != 0
        tile = replace(tile, step=step, unroll=1 if arithmetic.kr > 1 else max(1, 4 // step), packs_b=packs_b)
    tiles = replace(blocking.choose(microkernel, tile, machine, swapped=False), a_packing="band", strip=1)
    channels = round_up(window.channels, window.unit)
    if window.sums_positions:
        tiles = _tasks_for_images(window, tiles, machine)
    else:
        if gemm.a.has_float32_range and gemm.b.scale is not None:  # a sum that overflows is made again from the band
            tiles = replace(tiles, split_k=1)
        tiles = blocking.spread_over_workers(
            gemm, _tasks_for_band(window, tiles, _pitch(channels, arithmetic), machine)
        )
    rows = ceil_div(ceil_div(gemm.m.size, tiles.mr), tiles.m_tasks) * tiles.mr
    if window.sums_positions:  # a task has some of the channels, from a multiple of `PACK_DEPTH` on
        channels = min(channels, ceil_div(rows, window.taps) + PACK_DEPTH)
    pixels = window.band_pixels(tiles.kc if window.sums_positions else rows)
    skips = _skips_padding(window, tiles, arithmetic)
    return Phase(window.sweeps, window.unit, tiles, rows, pixels, channels, _pitch(channels, arithmetic), skips)


def _skips_padding(window: WindowedGemm, tiles: Tiles, arithmetic: Traits) -> bool:
    """If enough tiles lie wholly along the top or the bottom. A zero point that is corrected for must be summed."""
    sweep = window.sweeps[0]
    if window.sums_positions or not window.channel_is_last or arithmetic.needs_column_sums:
        return False
    if tiles.microkernel == CROSS_SUMS:  # its columns' corrections are for all of K
        return False
    if sweep.terms.count > _MOST_SKIPPED_TAPS or window.gemm.k.size // sweep.terms.count % tiles.step:
        return False
    lines, per_line = sweep.results.count, window.line_positions
    stretches = (count for inside in window.lines_inside for count in (inside.start, lines - inside.stop))
    spared = sum(max(0, min(count, lines) * per_line - tiles.mr // 2) for count in stretches)
    return spared / (sweep.terms.count * lines * per_line) * window.gemm.k.size > _FINDING_PADDING


def _in_whole_words(window: WindowedGemm, isa: Isa, arithmetic_for: ArithmeticFor) -> WindowedGemm:
    """No word of A may straddle two taps, and no stored word of B should."""
    gemm = window.gemm
    if window.sums_positions:
        return window
    if window.pixel_scales is not None:  # each tap is a group of scales, and integers take those in eights
        return replace(window, unit=8)
    in_words = gemm.b_word_depth > 1 and gemm.b.data.layout.blocks[-1:] == (
        (len(gemm.b.data.shape) - len(window.sweeps) - 1, gemm.b_word_depth),
    )
    needs_words = arithmetic_for(gemm, isa).kr > 1 or (in_words and window.problem.direction == "forward")
    return replace(window, unit=max(gemm.b_word_depth, 2)) if needs_words else window


def _pitch(channels: int, arithmetic: Traits) -> int:
    """Few channels lie tight. Else a pixel is an odd number of cache lines, so that a tile's use different sets."""
    size = (channels if channels < PACK_DEPTH else round_up(channels, PACK_DEPTH)) * arithmetic.value_bytes
    return size if size <= 4 * _LINE else _LINE * (ceil_div(size, _LINE) | 1)


def _tasks_for_images(window: WindowedGemm, tiles: Tiles, machine: Machine) -> Tiles:
    """If all of a small filter's sums fit L2, tasks share out the images, so that each pixel is read once."""
    gemm, workers = window.gemm, tiles.workers
    blocks = ceil_div(gemm.k.size, tiles.kc)
    fits = 4 * gemm.batch.size * gemm.m.size * gemm.n.size <= machine.l2 // 2
    if not fits or workers == 1 or blocks < 4 * workers or tiles.scales_groups:
        others = gemm.batch.size * tiles.n_tasks * tiles.split_k
        even = threads.evened(tiles.m_tasks, others, workers)
        return replace(tiles, m_tasks=min(even, ceil_div(gemm.m.size, tiles.mr)))
    return replace(
        tiles, m_tasks=1, n_tasks=1, split_k=round_up(min(blocks // 3, threads.GEMM.tasks(workers)), workers)
    )


def _tasks_for_band(window: WindowedGemm, tiles: Tiles, pitch: int, machine: Machine) -> Tiles:
    """A task's band and sums fit L2 beside B, if that leaves it rows enough. Dividing N repeats the packing."""
    gemm, workers = window.gemm, tiles.workers
    pixels_per_row = ceil_div(window.band_pixels(gemm.m.size), gemm.m.size)
    row_bytes = pixels_per_row * pitch + 4 * tiles.nc * (tiles.kc < gemm.k.size)
    rows = max(machine.l2 // 2 // row_bytes, _ROWS_FOR_B[tiles.packs_b], 2 * window.halo // pixels_per_row)
    row_tiles, wanted = ceil_div(gemm.m.size, tiles.mr), threads.GEMM.tasks(workers, gemm.batch.size)
    m_tasks = max(ceil_div(gemm.m.size, rows), min(wanted, gemm.m.size // _ROWS_FOR_B[tiles.packs_b]))
    n_tasks = min(ceil_div(gemm.n.size, tiles.nc), ceil_div(wanted, m_tasks))
    m_tasks = max(m_tasks, threads.to_employ_all(row_tiles, gemm.batch.size * n_tasks, workers))
    if gemm.batch.size * n_tasks % workers:
        m_tasks = round_up(m_tasks, workers)
    return replace(tiles, m_tasks=min(m_tasks, row_tiles), n_tasks=n_tasks)
