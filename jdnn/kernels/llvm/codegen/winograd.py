"""The kernel of `plan.winograd`. A task transforms its patches, multiplies, and stores its tiles, all within its cache.

The transforms mix a whole patch, and all taps. So a result's error follows the root of the sum of the squares of its
*patch*, while a direct sum's bound follows the sum of the magnitudes in its *window*. Each patch is checked for that
ratio as it is transformed, and each filter for its balance. Where either fails, a quarter of the tile or all of it
is summed tap by tap.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jdnn.kernels.addressing import digits_of
from jdnn.kernels.convolution import Convolution
from jdnn.kernels.llvm.codegen import arithmetic, loop_nest, minimal_filtering, vectors
from jdnn.kernels.llvm.codegen.arrays import Extent, Point
from jdnn.kernels.llvm.codegen.attention.blocks import Matrix, Multiplier
from jdnn.kernels.llvm.codegen.epilogue import Epilogue, Located, side_by_side
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, clipped, minimum, share
from jdnn.kernels.llvm.codegen.ir import I1, I8, I32, PTR, Type, Value
from jdnn.kernels.llvm.codegen.microkernel import RowsOfA
from jdnn.kernels.llvm.codegen.operands import Buffers
from jdnn.kernels.llvm.codegen.prefetch import CACHED, LINE, Footprint, Prefetcher
from jdnn.kernels.llvm.codegen.program import GeneratedKernel, Task
from jdnn.kernels.llvm.plan import winograd
from jdnn.kernels.llvm.plan.window import Digit, axis_of
from jdnn.kernels.llvm.plan.winograd import WinogradTiles
from jdnn.layouts import ceil_div, round_up

_ERROR = {2: 17, 4: 70}
"""By the size of a tile, its greatest error on random data, in roundings of the patch's norm times a mean weight."""
_LEAST_RATIO = {2: 2.6, 4: 2.0}
"""Of a window's magnitude to the norm. Less means that few values outweigh the rest, and may meet small weights."""
_LEAST_INNER_RATIO = 1.3
"""The same for the 2x2 pixels that all the other windows near a corner hold. Those results have smaller errors."""
_MARGIN = 1.4
"""On these ratios, for a quarter of a tile whose others fail. Such a patch is uneven, and its errors spread wider."""
_LEAST_SPREAD = 1.7
"""There too, of a corner's window to the inner pixels in it. Less means that one of those outweighs the rest."""
_LARGEST = 2.0**48
"""For the norm of a patch or a filter. No product overflows below this, and no square is lost above its reciprocal."""
_FAINTEST_TAP = 2.0**-10
"""The least share of a filter's magnitude that each tap must have. The taps that a mask has zeroed have none."""
_TAPS = 9
_ALL_SAFE = 0b1111


class _Place(NamedTuple):
    """A tile. The last along an axis starts early, so it stores only the rows or columns from `skipped` on."""

    image: Index
    corner: tuple[Index, ...]
    skipped: tuple[Index, ...]


def generate(problem: Convolution, tiles: WinogradTiles) -> GeneratedKernel:
    task = Task(len(problem.inputs) + (problem.layer is not None), tiles.isa)
    kernel = _Kernel(task, problem, tiles)
    first = [
        loop_nest.zeroing(task, problem.dst),
        (kernel.k_blocks * kernel.width // tiles.isa.lanes * tiles.shares_filter, kernel.share_filter),
        (kernel.row_tiles * tiles.registers.mr * tiles.shares_patches, kernel.share_patch),
    ]
    second = [(tiles.m_tasks * tiles.n_tasks, kernel.convolve)]
    return loop_nest.in_phases(task, (first, second, []), tiles.workers, kernel.scratch_bytes)


def _odd_lines(size: int) -> int:
    """So that what lies so far apart falls into different cache sets."""
    return LINE * (ceil_div(size, LINE) | 1)


def _sum(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


class _PatchCheck:
    """Sums the squares of a patch, and the magnitudes in some regions at its corners, which come in fours."""

    def __init__(self, zero: Value, size: int, channels: int) -> None:
        self._squares = [zero.f.variable(zero) for _ in range(2)]
        ratio = max(_ERROR[size] / (6 + math.sqrt(_TAPS * channels)), _LEAST_RATIO[size])
        spans = {(range(3), range(size - 1, size + 2)): ratio}
        if size == 4:
            spans[range(1, 3), range(3, 5)] = _LEAST_INNER_RATIO
        self._fours = {tuple(itertools.product(pair, pair)): ratio for pair, ratio in spans.items()}
        self._regions = {
            (y, x): frozenset(r for four in self._fours for r in four if y in r[0] and x in r[1])
            for y, x in itertools.product(range(size + 2), repeat=2)
        }
        self._magnitudes = {regions: zero.f.variable(zero) for regions in dict.fromkeys(self._regions.values())}

    def add(self, y: int, x: int, value: Value) -> None:
        square, magnitude = self._squares[y % 2], self._magnitudes[self._regions[y, x]]
        square.set(value.intrinsic("fma", value, square.get()))
        magnitude.set(magnitude.get() + value.intrinsic("fabs"))

    def passes(self) -> Value:
        """A bit for each quarter of the tile; for a tile of 2x2, all or none. No comparison holds for a NaN."""
        square = vectors.across(_sum(x.get() for x in self._squares), operator.add).shuffle(range(4))
        passes = clearly = square <= _LARGEST**2
        magnitudes = []
        for four, ratio in self._fours.items():
            parts = ((x.get() for regions, x in self._magnitudes.items() if region in regions) for region in four)
            magnitude = vectors.totals_of_four([*map(_sum, parts)])
            magnitudes.append(magnitude)
            is_normal, squared = square >= _LARGEST**-2, magnitude * magnitude
            passes &= (squared >= square * ratio**2) & (is_normal | (magnitude == 0))
            clearly &= (squared >= square * (ratio * _MARGIN) ** 2) & is_normal
        is_spread = magnitudes[0] >= magnitudes[-1] * _LEAST_SPREAD  # never in a tile of 2x2, which has no quarters
        quarters = vectors.bit_mask(clearly & is_spread).convert("trunc", "i8")
        return vectors.all_true(passes).select(_ALL_SAFE, quarters)


class _Kernel:
    """Its scratch holds one matrix for each point of the patches, of a block of the filter, and of the sums."""

    def __init__(self, task: Task, problem: Convolution, tiles: WinogradTiles) -> None:
        self.f, self.tiles, self.window = task.f, tiles, winograd.window_of(problem)
        self.size, self.side, self.lanes, self.nr = tiles.size, tiles.size + 2, tiles.isa.lanes, tiles.registers.nr
        self.type, self.counts = Type("float", self.lanes), winograd.tile_counts(self.window, tiles.size)
        self.k, self.width = self.window.channels, round_up(self.window.gemm.n.size, self.nr)
        self.row_tiles = ceil_div(math.prod(self.counts), tiles.registers.mr)
        self._find_arrays(task, problem)
        self._divide_scratch(task)

    def _find_arrays(self, task: Task, problem: Convolution) -> None:
        window, memories = self.window, {"src": problem.src.data, "tap": problem.weights.data, "dst": problem.dst}
        axes: dict[Any, Any] = {"batch": axis_of(window.images), "n": window.gemm.n}
        axes["k"] = axis_of([Digit(self.k, {window.channel_dim: 1})])
        for (name, memory), axis in itertools.product(memories.items(), (0, 1)):
            axes[name, axis] = axis_of([Digit(memory.shape[axis - 2], {memory.dims[axis - 2]: 1})])
        axes["m"] = axes.pop(("dst", 1))
        layers = 1 if problem.layer is None else problem.weights.data.shape[0]
        extents = {name: Extent(axis.size, axis.size) for name, axis in axes.items()}
        extents |= {"n": Extent(axes["n"].size, self.width), "layer": Extent(layers, layers)}
        buffers, self.layer = Buffers(task, axes, extents), Index()
        if problem.layer is not None:
            self.layer = self.f.index(task.buffer(problem.layer).load(I32).convert("zext", "i64"))
        self.src, self.weights = buffers.array(problem.src.data), buffers.array(problem.weights.data)
        operands = [buffers.array(extra) for extra in problem.extras]
        self.epilogue = Epilogue(1, [], problem.epilogue, operands, False, buffers.array(problem.dst))

    def _divide_scratch(self, task: Task) -> None:
        tiles, self.k_blocks = self.tiles, ceil_div(self.k, self.tiles.kc)
        rows = ceil_div(self.row_tiles, tiles.m_tasks) * tiles.registers.mr
        self._pitch = {"patches": _odd_lines(4 * tiles.kc), "filter": 4 * self.nr, "sums": 4 * self.nr}
        patches = self.row_tiles * tiles.registers.mr if tiles.shares_patches else rows
        heights = {"patches": patches, "filter": tiles.kc, "sums": rows}
        self._plane = {name: _odd_lines(heights[name] * pitch) for name, pitch in self._pitch.items()}
        blocks = self.k_blocks * self.width // self.nr if tiles.shares_filter else 1
        of_filter = {
            "filter": blocks * tiles.points * self._plane["filter"],
            "magnitudes": self.k_blocks * _TAPS * 4 * (self.width if tiles.shares_filter else self.nr),
        }
        of_patches = {"patches": self.k_blocks * tiles.points * self._plane["patches"], "verdicts": patches}
        shared: dict[str, int] = {}
        own = {"sums": tiles.points * self._plane["sums"], "zeros": 4 * round_up(self.k, self.lanes)}
        for sizes, is_shared in ((of_filter, tiles.shares_filter), (of_patches, tiles.shares_patches)):
            (shared if is_shared else own).update(sizes)
        own_bytes, start, self._regions = sum(round_up(size, LINE) + LINE for size in own.values()), 0, {}
        with self.f.at_entry():
            for name, size in (shared | own).items():
                self._regions[name] = task.scratch.at(task.worker * (own_bytes * (name in own)) + start)
                start += round_up(size, LINE) + LINE
        self.scratch_bytes = start + own_bytes * (tiles.workers - 1)
        self._pixels = self.f.allocate(f"[{tiles.points} x ptr]")
        results = self.f.allocate(f"[{self.size**2 * tiles.registers.vectors} x {self.type}]")
        self._results = Matrix(results, 4 * self.nr, 4, self.type)

    def _matrix(self, name: str, point: IndexLike, block: IndexLike = 0) -> Matrix:
        base = self._regions[name].at((Index.of(block) * self.tiles.points + point) * self._plane[name])
        return Matrix(base, self._pitch[name], 4, self.type)

    def _filter_block(self, column: Index, k_block: Index) -> Index:
        return column // self.nr * self.k_blocks + k_block if self.tiles.shares_filter else Index()

    def share_filter(self, piece: Index) -> None:
        self._transform_filter(piece // self.k_blocks * self.lanes, piece % self.k_blocks)

    def share_patch(self, tile: Index) -> None:
        self._clear_zeros()
        self._transform_patch(tile, tile)

    def _clear_zeros(self) -> None:
        with self.f.loop(0, self.k, self.lanes) as k:
            self._regions["zeros"].store(self.f.value(0, self.type), 4 * k)

    def convolve(self, piece: Index) -> None:
        f, tiles = self.f, self.tiles
        top, bottom = (x * tiles.registers.mr for x in share(self.row_tiles, tiles.m_tasks, piece // tiles.n_tasks))
        rows, first = bottom - top, top if tiles.shares_patches else Index()
        self._clear_zeros()
        if not tiles.shares_patches:
            with f.loop(0, rows) as row:
                self._transform_patch(top + row, row)
        any_is_safe = f.variable(f.value(0, I1))
        with f.loop(first, first + rows) as row:
            any_is_safe.set(any_is_safe.get() | (self._regions["verdicts"].load(I8, row) != 0))
        with f.loop(*share(self.width // self.nr, tiles.n_tasks, piece % tiles.n_tasks)) as n_block:
            column = n_block * self.nr
            pays = any_is_safe.get() & self._is_balanced(column) if tiles.shares_filter else any_is_safe.get()
            with f.when(pays), f.loop(0, self.k_blocks) as k_block:
                if not tiles.shares_filter:
                    with f.loop(0, self.nr, self.lanes) as offset:
                        self._transform_filter(column + offset, k_block)
                with f.loop(0, tiles.points) as point:
                    self._multiply(point, top, rows, column, k_block)
            is_balanced = pays if tiles.shares_filter else pays & self._is_balanced(column)
            with f.loop(0, minimum(bottom, math.prod(self.counts)) - top) as row:
                place = self._place(top + row)
                safe = is_balanced.select(self._regions["verdicts"].load(I8, first + row), 0)
                with f.when(safe != 0), f.loop(0, self.nr, self.lanes) as offset:
                    self._transform_sums(row, offset)
                with f.when(safe != _ALL_SAFE):
                    self._sum_directly(place, column, safe)
                self._store(place, column)

    def _place(self, tile: Index) -> _Place:
        image, *digits = map(Index.of, digits_of(tile, self.counts))
        starts = [digit * self.size for digit in digits]
        ends = [sweep.results.count for sweep in self.window.sweeps]
        corner = [
            x if end % self.size == 0 else minimum(x, end - self.size) for x, end in zip(starts, ends, strict=True)
        ]
        return _Place(image, tuple(corner), tuple(map(operator.sub, starts, corner)))

    def _find_pixels(self, place: _Place) -> None:
        """Fills a table with the address of each pixel of the patch. Those in the padding are the zeros."""
        f, lines = self.f, []
        for axis, (sweep, first) in enumerate(zip(self.window.sweeps, place.corner, strict=True)):
            name, indices = ("src", axis), f.value(first + sweep.lowest, Type("i64", 8)) + f.vector("i64", range(8))
            is_inside = (indices >= 0) & (indices < self.src.extents[name].size)
            lines.append((is_inside, indices * (4 * self.src.maps[name](1))))
        (row_is_inside, down), (column_is_inside, across) = lines
        image = self.src.base.at(4 * Index.of(self.src.maps["batch"](place.image)))
        image, zeros = (x.convert("ptrtoint", "i64").splat(8) for x in (image, self._regions["zeros"]))
        for row in range(self.side):
            is_inside = column_is_inside & row_is_inside.shuffle([row] * 8)
            addresses = is_inside.select(image + across + down.shuffle([row] * 8), zeros)
            self._pixels.store(addresses.shuffle(range(self.side)), 8 * self.side * row)

    def _pixel(self, number: IndexLike) -> Value:
        return self._pixels.load(PTR, 8 * Index.of(number), volatile=True)

    def _transform_patch(self, tile: Index, row: Index) -> None:
        f = self.f
        self._find_pixels(self._place(minimum(tile, math.prod(self.counts) - 1)))  # copies fill the last register tile
        check = _PatchCheck(f.value(0, self.type), self.size, self.k)
        with f.loop(0, self.k, self.lanes) as k:
            real = Extent(self.k, round_up(self.k, self.lanes)).real(f, k, self.lanes)

            def read(number: int) -> Value:
                pointer = self._pixel(number).at(4 * k)
                value = pointer.load(self.type) if real is None else vectors.load_masked(pointer, real)
                check.add(*divmod(number, self.side), value)
                return value

            def write(point: int, value: Value) -> None:
                self._matrix("patches", point, k // self.tiles.kc).store(row, k % self.tiles.kc, value)

            minimal_filtering.on_square(minimal_filtering.of_patch, self.side, read, write)
        self._regions["verdicts"].store(check.passes(), row)

    def _tap(self, number: IndexLike, k: Index, column: Index) -> Point:
        """The taps are numbered as they meet the window, which in the backward pass is from the last to the first."""
        number = Index.of(number if self.window.sweeps[0].terms.slope > 0 else _TAPS - 1 - number)
        return {"layer": self.layer, "k": k, "n": column, ("tap", 0): number // 3, ("tap", 1): number % 3}

    def _magnitude(self, column: Index, k_block: Index, tap: int) -> Value:
        """The place of a tap's sum over one block of input channels, for a vector of output channels."""
        block = self._filter_block(column, k_block) if self.tiles.shares_filter else k_block
        return self._regions["magnitudes"].at(4 * ((block * _TAPS + tap) * self.nr + column % self.nr))

    def _transform_filter(self, column: Index, k_block: Index) -> None:
        """One vector of output channels."""
        f, first = self.f, k_block * self.tiles.kc
        magnitudes = [f.variable(f.value(0, self.type)) for _ in range(_TAPS)]
        with f.loop(0, clipped(first, self.tiles.kc, self.k)) as k:

            def read(tap: int) -> Value:
                value = self.weights.floats(self._tap(tap, first + k, column), "n", self.lanes)
                magnitudes[tap].set(magnitudes[tap].get() + value.intrinsic("fabs"))
                return value

            def write(point: int, value: Value) -> None:
                self._matrix("filter", point, self._filter_block(column, k_block)).store(k, column % self.nr, value)

            minimal_filtering.on_square(functools.partial(minimal_filtering.of_filter, self.size), 3, read, write)
        for tap, magnitude in enumerate(magnitudes):
            self._magnitude(column, k_block, tap).store(magnitude.get())

    def _is_balanced(self, column: Index) -> Value:
        """Whether the filters of a block are finite and of moderate size, and have no tap that the others drown."""
        f, verdict = self.f, self.f.variable(self.f.value(1, I1))
        with f.loop(column, column + self.nr, self.lanes) as at:
            sums = [f.variable(f.value(0, self.type)) for _ in range(_TAPS)]
            with f.loop(0, self.k_blocks) as k_block:
                for tap, variable in enumerate(sums):
                    variable.set(variable.get() + self._magnitude(at, k_block, tap).load(self.type))
            taps = [variable.get() for variable in sums]
            total = _sum(taps)
            passes = functools.reduce(operator.and_, (tap >= total * _FAINTEST_TAP for tap in taps), total <= _LARGEST)
            real = self.weights.extents["n"].real(f, at, self.lanes)
            verdict.set(verdict.get() & vectors.all_true(passes if real is None else passes | real ^ 1))
        return verdict.get()

    def _multiply(self, point: Index, top: Index, rows: Index, column: Index, k_block: Index) -> None:
        f, tiles, first = self.f, self.tiles, top if self.tiles.shares_patches else 0
        a, c = self._matrix("patches", point, k_block).starting(first), self._matrix("sums", point)
        b = self._matrix("filter", point, self._filter_block(column, k_block))
        is_later = f.less(0, k_block) if self.k_blocks > 1 else None

        def add(row: Index, at: Index, total: Value) -> None:
            if is_later is not None:
                total += vectors.load_masked(c.at(row, at), is_later.splat(self.lanes))
            c.store(row, at, total)

        def words(at: Index, k: Index) -> Any:
            return lambda number: b.at(k + number, at).load(Type("i32", self.lanes))

        def rows_of_a(row: Index) -> RowsOfA:
            step = (column // self.nr * self.k_blocks + k_block) * tiles.points + point
            self._prefetch_images(top, step, row // tiles.registers.mr)
            return a.rows(row)

        multiplier = Multiplier(f, arithmetic.choose(self.window.gemm, tiles.isa), tiles.registers)
        k_range = 0, clipped(k_block * tiles.kc, tiles.kc, self.k)
        multiplier(
            add, rows_of_a, words, (0, rows), (0, self.nr), k_range, self._prefetcher(point, column, k_block + 1)
        )

    def _prefetch_images(self, top: Index, step: Index, row_tile: Index) -> None:
        """Tasks pass through an image with its channels last from end to end. Each register tile fetches a share ahead.

        For src that is the next task's part, and for the result and a residual this task's own.
        """
        tiles, mr = self.tiles, self.tiles.registers.mr
        row_tiles = ceil_div(self.row_tiles, tiles.m_tasks)
        shares = self.width // self.nr * self.k_blocks * tiles.points
        for array in (self.src, self.epilogue.dst, *self.epilogue.operands):
            size, channels = array.memory.nbytes, array.maps["k" if array is self.src else "n"]
            if size <= CACHED or channels.stride != 1 or tiles.n_tasks > 1:
                continue
            per_tile = size // math.prod(self.counts)
            ahead = per_tile * (self.counts[-1] * 5 // 4 + row_tiles * mr if array is self.src else self.counts[-1])
            prefetcher = Prefetcher(
                array.base.at(top * per_tile + ahead), Footprint(per_tile * mr * row_tiles), shares * row_tiles
            )
            prefetcher.fetch(step * row_tiles + row_tile)

    def _prefetcher(self, point: Index, column: Index, following: Index) -> Callable[[Index, Index], None]:
        """Each point fetches a part of one tap of the next block of the weights, step by step."""
        kc, parts, step = self.tiles.kc, self.tiles.points // _TAPS, self.tiles.registers.step
        first, column = following % self.k_blocks * kc, column + following // self.k_blocks * self.nr
        stride = self.weights.maps["k"].stride
        if self.tiles.shares_filter or stride is None or step % parts:
            return lambda at, k: None
        tap, first = point // parts % _TAPS, first + point % parts * (kc // parts)
        starts = [self.weights.pointer(self._tap(tap, first, column + n)) for n in range(0, self.nr, LINE // 4)]

        def prefetch(at: Index, k: Index) -> None:
            for row, start in itertools.product(range(step // parts), starts):
                vectors.prefetch(start.at((k // parts + row) * (4 * stride)), 2)

        return prefetch

    def _transform_sums(self, row: Index, offset: Index) -> None:
        minimal_filtering.on_square(
            minimal_filtering.of_sums,
            self.side,
            lambda point: self._matrix("sums", point).load(row, offset),
            lambda pixel, value: self._results.store(pixel, offset, value),
        )

    def _sum_directly(self, place: _Place, column: Index, safe: Value) -> None:
        """The quarters of the tile that are not `safe`. Each tap has a sum of its own, which keeps the runs short."""
        f, size, zero = self.f, self.size, self.f.value(0, self.type)
        pixels, offsets = list(itertools.product((0, 1), (0, 1))), range(0, self.nr, self.lanes)
        self._find_pixels(place)
        with f.loop(0, (size // 2) ** 2) as quarter, f.when(safe >> f.value(quarter, I8) & 1 == 0):
            top, left = quarter // 2 * 2, quarter % 2 * 2
            results = {(y, x): self._results.starting((top + y) * size + left + x) for y, x in pixels}
            for row, offset in itertools.product(results.values(), offsets):
                row.store(0, offset, zero)
            with f.loop(0, _TAPS) as tap:
                first = (top + tap // 3) * self.side + left + tap % 3
                src = {(y, x): self._pixel(first + y * self.side + x) for y, x in pixels}
                sums = {cell: f.variable(zero) for cell in itertools.product(pixels, offsets)}
                with f.loop(0, self.k) as k:
                    weights = {n: self.weights.floats(self._tap(tap, k, column + n), "n", self.lanes) for n in offsets}
                    values = {at: pointer.load(Type("float"), 4 * k).splat(self.lanes) for at, pointer in src.items()}
                    for (pixel, offset), total in sums.items():
                        total.set(values[pixel].intrinsic("fma", weights[offset], total.get()))
                for (pixel, offset), total in sums.items():
                    results[pixel].add(0, offset, total.get())

    def _store(self, place: _Place, column: Index) -> None:
        f, (top, left) = self.f, place.corner
        first, shape = place.skipped[1], (self.size, self.nr // self.lanes)

        def located(y: Index, x: Index, offset: int) -> Located:
            point = {"batch": place.image, ("dst", 0): top + y, "m": left + x, "n": column + offset}
            return self._results.load(y * self.size + x, offset), {**point, "layer": self.layer}

        with f.loop(place.skipped[0], self.size) as y:
            for cells in side_by_side(f, self.size - first, shape, self.epilogue.chains):
                self.epilogue.store(*(located(y, x + first, vector * self.lanes) for x, vector in cells))
