"""One key head of one entry of the batch: where its arguments lie, and which keys each of its rows sees."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jdnn.core import dtypes
from jdnn.kernels.addressing import IndexMap, Term, digits_of
from jdnn.kernels.llvm.codegen import arithmetic, elements, random, vectors
from jdnn.kernels.llvm.codegen.arithmetic.contract import Arithmetic
from jdnn.kernels.llvm.codegen.arithmetic.floats import Float32
from jdnn.kernels.llvm.codegen.arrays import Array, Extent, Point
from jdnn.kernels.llvm.codegen.attention.blocks import Matrix, Panels, for_vectors, joined
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import F32, I1, I32, Function, Type, Value, Variable
from jdnn.kernels.llvm.codegen.math import tanh
from jdnn.kernels.llvm.codegen.panels import Words
from jdnn.kernels.llvm.codegen.prefetch import LINE
from jdnn.kernels.llvm.codegen.program import Task
from jdnn.kernels.llvm.plan.attention import AttentionTiles, scores_gemm
from jdnn.kernels.problem import HIDDEN, HIGHEST_FILLING, LAYER, Attention, Memory
from jdnn.layouts import Layout, round_up

HEAD, QUERY, KEY, FEATURE, VALUE_FEATURE = range(Attention.BATCH)
_NEGLIGIBLE = 104.0
"""A score so far below the largest has a weight that is zero in float32."""
_HIDING_BIAS = -1e8
"""A bias of this or less hides a key from a row with a score above half of it. To outweigh such a bias, a score would
have to be so large that float32 holds it to no better than 4."""
_AHEAD = 16
"""Packing fetches so many rows ahead: those of one head lie too far apart for the hardware to follow."""


def arithmetic_of(problem: Attention, tiles: AttentionTiles) -> Arithmetic:
    gemm = scores_gemm(problem)
    return Float32(gemm, tiles.isa) if tiles.streams else arithmetic.choose(gemm, tiles.isa)


def arrays_of(task: Task, problem: Attention, tiles: AttentionTiles) -> dict[Memory, Array]:
    """Every argument and result. Vectors may pass the last feature, and in a bias or a mask the last key."""
    f, layers, arrays = task.f, dict(problem.layers), {}
    for memory in problem.memories:
        base, own = task.buffer(memory.slot), memory
        if memory.dims[:1] == (LAYER,):
            shape, dims, groups = memory.shape[1:], memory.dims[1:], memory.groups[1:]
            own = replace(memory, shape=shape, layout=Layout.plain(len(shape)), dims=dims, groups=groups)
            layer = task.buffer(layers[memory.slot])
            with f.at_entry():
                base = base.at(f.index(layer.load(I32).convert("zext", "i64")) * own.nbytes)
        maps = {
            dim: IndexMap((Term(group, None, math.prod(own.shape[axis + 1 :])),))
            for axis, (dim, group) in enumerate(zip(own.dims, own.groups, strict=True))
            if dim is not None
        }
        units = {FEATURE: max(tiles.isa.lanes, 8), VALUE_FEATURE: max(tiles.isa.lanes, 8)}
        like_scores = problem.bias, problem.mask, problem.kept, problem.multiplier, problem.d_bias
        units[KEY] = tiles.scoring.nr if memory in like_scores else 1
        extents = {dim: Extent(size, round_up(size, units.get(dim, 1))) for dim, size in enumerate(problem.sizes)}
        arrays[memory] = Array(base, own, {dim: maps.get(dim, IndexMap()) for dim in extents}, extents)
    return arrays


@dataclass(frozen=True)
class Head:
    """A key head and the rows that read it.

    Attributes:
        corner: The batch's entry, and the first query head.
        rows, keys: How many of them the lengths leave.
    """

    f: Function
    problem: Attention
    tiles: AttentionTiles
    arrays: Mapping[Memory, Array]
    corner: Point
    rows: Index
    keys: Index

    @staticmethod
    def at(f: Function, problem: Attention, tiles: AttentionTiles, arrays: Mapping[Memory, Array], at: Index) -> Head:
        sizes = problem.sizes
        *entry, head = digits_of(at, (*sizes[Attention.BATCH :], sizes[HEAD] // problem.group))
        corner = {**dict(enumerate(entry, Attention.BATCH)), HEAD: head * problem.group}

        def length(memory: Memory | None, most: int) -> Index:
            if memory is None:
                return Index.of(most)
            given = arrays[memory].pointer(corner).load(I32).convert("sext", "i64")
            return f.index(given.intrinsic("smax", 0).intrinsic("smin", most))

        queries, keys = length(problem.query_lengths, sizes[QUERY]), length(problem.key_lengths, sizes[KEY])
        return Head(f, problem, tiles, arrays, corner, queries * problem.group, keys)

    # Addresses. A row of the key or the value, or of their gradients, is a key.

    def point(self, memory: Memory, row: IndexLike, column: IndexLike = 0) -> Point:
        row, group = Index.of(row), self.problem.group
        columns = {KEY: column, FEATURE: column, VALUE_FEATURE: column}
        if KEY in memory.dims and self._along(memory) != KEY:
            return {**self.corner, QUERY: 0, **columns, KEY: row}
        return {**self.corner, **columns, HEAD: row % group + self.corner[HEAD], QUERY: row // group}

    def _along(self, memory: Memory) -> int:
        return next((dim for dim in (FEATURE, VALUE_FEATURE) if dim in memory.dims), KEY)

    def read(self, memory: Memory, row: IndexLike, column: IndexLike) -> Value:
        """A vector of floats along a row, with zeros past its end."""
        array, along, lanes = self.arrays[memory], self._along(memory), self.tiles.isa.lanes
        x = array.floats(self.point(memory, row, column), along, lanes)
        real = array.extents[along].real(self.f, column, lanes) if along != KEY else None
        return x if real is None else real.select(x, 0.0)

    def write(self, memory: Memory, row: IndexLike, column: IndexLike, x: Value) -> None:
        array, along = self.arrays[memory], self._along(memory)
        array.write(self.point(memory, row, column), along, elements.from_floats(x, memory.dtype), array.extents[along])

    def statistic(self, memory: Memory, row: IndexLike) -> Value:
        """The address of a row's 32 bits in an array that has one for each row."""
        return self.arrays[memory].pointer(self.point(memory, row))

    def prefetch(self, memory: Memory, row: IndexLike, level: int = 2) -> None:
        array = self.arrays[memory]
        for offset in range(0, min(memory.shape[-1] * array.bits // 8, 16 * LINE), LINE):
            vectors.prefetch(array.pointer(self.point(memory, row)).at(offset), level)

    def transposed(
        self, memory: Memory, kr: int, first: Index, last: IndexLike | None
    ) -> Callable[[Index, Index], Words]:
        """The keys or the values from `first` on as the columns of a B. Those after `last` are copies of it.

        Four stored words of each are transposed in registers, which gives the words for 128 bits along K.
        """
        array, extent = self.arrays[memory], self.arrays[memory].extents[self._along(memory)]
        count = 128 // array.bits

        def quad(key: Index, k: Index) -> Value:
            point = self.point(memory, key if last is None else minimum(key, last), k)
            stored, real = array.load(point, Type(f"i{array.bits}", count)), extent.real(self.f, k, count)
            return (stored if real is None else real.select(stored, 0)).view("i32")

        def words(column: Index, k: Index) -> Words:
            stored = vectors.transpose([quad(first + column + i, k) for i in range(self.tiles.isa.lanes)])
            if 4 * kr == count:
                return stored.__getitem__
            return lambda number: elements.to_floats(stored[number // 2], memory.dtype, number % 2 * 16).view("i32")

        return words

    # Packing

    def pack_operand(self, a: Matrix, memory: Memory, first: Index, count: Index, scale: float = 1.0) -> None:
        """`count` rows as an A, with zeros up to a whole step along K."""

        def store(row: Index, column: Index) -> None:
            x = self.read(memory, first + row, column)
            a.store(row, column, x if scale == 1 else x * scale)

        with self.f.loop(0, count) as row:
            self.prefetch(memory, first + row + _AHEAD)
            width = round_up(memory.shape[-1], self.tiles.scoring.step)
            for_vectors(self.f, width, self.tiles.isa.lanes, functools.partial(store, row))

    def pack_rows(self, b: Panels, memory: Memory, first: Index, count: Index) -> None:
        """`count` rows as a B that is summed over them. The last is repeated up to a whole step: A has zeros there."""

        def store(k: Index, column: Index) -> None:
            def word(number: int) -> Value:
                rows = (minimum(k + i, count - 1) if i else k for i in range(number * b.kr, (number + 1) * b.kr))
                return joined([self.read(memory, first + row, column) for row in rows])

            b.store(column, k, word, b.tile.step)

        with self.f.loop(0, count, b.tile.step) as k:
            for i in range(b.tile.step):
                self.prefetch(memory, first + k + i + _AHEAD)
            for_vectors(self.f, memory.shape[-1], self.tiles.isa.lanes, functools.partial(store, k))

    def pack_columns(self, b: Panels, memory: Memory, first: Index, count: Index) -> None:
        """`count` keys or values as the columns of a B, and copies of the last up to a whole panel."""
        f, lanes, step = self.f, self.tiles.isa.lanes, 128 // dtypes.bits(memory.dtype)
        words = self.transposed(memory, b.kr, first, first + count - 1)
        with f.loop(0, (count + (b.tile.nr - 1)) // b.tile.nr * b.tile.nr, lanes) as column:
            with f.loop(0, lanes) as i:
                self.prefetch(memory, first + column + i + _AHEAD)
            with f.loop(0, memory.shape[-1], step) as k:
                b.store(column, k, words(column, k), step)

    def dropout(self, row: Index) -> Callable[[Index, int], Value] | None:
        """Says for so many keys, from one on, whether this row keeps their weights."""
        problem, lanes, dropout = self.problem, self.tiles.isa.lanes, self.problem.dropout
        seeds = [self.statistic(memory, row).load(I32) for memory in problem.seeds]

        def keeps(key: Index, count: int) -> Value:
            assert dropout is not None
            if problem.kept is None:
                floats = random.draw(dtypes.F32, [seed.splat(count) for seed in seeds], key)
                return floats < dropout.threshold if dropout.keeps_lower else floats >= dropout.threshold
            points = (self.point(problem.kept, row, key + i) for i in range(0, count, lanes))
            parts = [self.arrays[problem.kept].read(point, KEY, lanes) for point in points]
            return vectors.concatenate(parts) != 0

        return keeps if dropout else None

    # What is hidden

    @property
    def may_skip(self) -> bool:
        problem = self.problem
        return bool(problem.window != (None, None) or problem.key_lengths or problem.hiding)

    def is_blind(self, largest: Matrix, count: Index) -> Value:
        """Whether any of `count` rows has no score well above a hidden one, so that hidden keys count in it."""
        limit = max(self.problem.hidden, HIDDEN) + _NEGLIGIBLE
        if self.problem.bias in self.problem.hiding:
            limit = max(limit, HIGHEST_FILLING + _NEGLIGIBLE if self.problem.multiplier else _HIDING_BIAS / 2)
        blind = self.f.variable(self.f.value(0, I1))
        with self.f.loop(0, count) as row:
            blind.set(blind.get() | (largest.at(row).load(F32) <= limit))
        return blind.get()

    def window(self, first_row: Index, last_row: Index) -> tuple[Index, Index]:
        """The keys that the window and the length leave to some of these rows."""
        (left, right), group = self.problem.window, self.problem.group
        start = Index() if left is None else maximum(first_row // group - left, 0)
        end = self.keys if right is None else minimum(maximum(last_row // group + (right + 1), 0), self.keys)
        return start, end

    def visited(self, top: Index, count: Index, everything: Value | None) -> tuple[Index, Index]:
        """The keys to visit for so many rows, from the start of a tile on. `everything` turns skipping off."""
        f, nr = self.f, self.tiles.scoring.nr
        start, end = self.window(top, top + count - 1)
        start = start // nr
        if everything is not None:
            start = f.index(everything.select(0, f.value(start)))
            end = f.index(everything.select(self.problem.sizes[KEY], f.value(end)))
        return start * nr, end

    def span(self, top: Index, count: Index) -> tuple[Index, Index]:
        """`visited`, less the tiles at either end that the mask or the bias hides from all these rows."""
        f, nr, (start, end) = self.f, self.tiles.scoring.nr, self.visited(top, count, None)
        tiles = f.value(start // nr), f.value((end + (nr - 1)) // nr)
        first, last = f.variable(tiles[1]), f.variable(tiles[0])

        def widen(bound: Variable, edge: Value, step: int, row: Index) -> None:
            """Looks from one `edge` inwards, as far as the `bound` that the earlier rows have set."""
            at = f.variable(edge)
            with f.as_long_as(lambda: (bound.get() - at.get()) * step > 0):
                is_seen = self._may_see(row, f.index(at.get() + min(step, 0)) * nr)
                with f.when(is_seen):
                    bound.set(at.get())
                at.set(at.get() + step)

        with f.loop(top, top + self._distinct(count)) as row:
            widen(first, tiles[0], 1, row)
            widen(last, tiles[1], -1, row)
        return f.index(first.get()) * nr, minimum(f.index(last.get()) * nr, end)

    def _distinct(self, count: Index) -> Index:
        """Of so many rows, how many must be looked at to know what all see."""
        deciding = filter(None, (*self.problem.hiding, self.problem.multiplier))
        varies = any(dim in memory.dims for memory in deciding for dim in (HEAD, QUERY))
        return count if varies else Index.of(1)

    def visited_in_block(
        self, top: Index, count: Index, block: Index, depth: Index, everything: Value | None
    ) -> tuple[Index, Index]:
        """The same within a block, counted from its start, less the tiles at either end that the mask or bias hides."""
        f, nr = self.f, self.tiles.scoring.nr
        start, end = self.visited(top, count, everything)
        start, end = maximum(start - block, 0), minimum(maximum(end - block, 0), depth)
        if everything is None or not self.problem.hiding:
            return start, end
        first, last = f.variable(f.value(self.tiles.keys)), f.variable(f.value(0))
        with f.loop(start, end, nr) as column:
            seen = f.variable(everything)
            with f.loop(top, top + self._distinct(count)) as row, f.when(seen.get() ^ 1):
                seen.set(self._may_see(row, block + column))
            with f.when(seen.get()):
                first.set(first.get().intrinsic("smin", column))
                last.set(f.value(column + nr))
        return f.index(first.get() // nr) * nr, minimum(f.index(last.get()), end)

    def _may_see(self, row: Index, key: Index) -> Value:
        """Whether the mask and the bias leave any of a tile of keys."""
        nr, lanes = self.tiles.scoring.nr, self.tiles.isa.lanes

        def leaves_any(memory: Memory) -> Value:
            array = self.arrays[memory]

            def real(seen: Value, first: Index) -> Value:
                is_real = array.extents[KEY].real(self.f, first, seen.type.lanes)
                return seen if is_real is None else seen & is_real

            if memory.dtype == dtypes.BOOL:
                seen = real(array.load(self.point(memory, row, key), Type("i8", nr)) != 0, key)
            else:
                each = (real(self._bias_hides(memory, row, key + i) ^ 1, key + i) for i in range(0, nr, lanes))
                seen = functools.reduce(operator.or_, each)
            return seen.view(f"i{seen.type.lanes}", scalar=True) != 0

        return functools.reduce(operator.and_, map(leaves_any, self.problem.hiding))

    def _bias_hides(self, memory: Memory, row: Index, key: Index) -> Value:
        """Where the multiplier is zero, the bias is all of the score, as a mask's filling is."""
        bias, multiplier = self.read(memory, row, key), self.problem.multiplier
        hides = bias <= _HIDING_BIAS
        return hides | (bias <= HIGHEST_FILLING) & (self.read(multiplier, row, key) == 0.0) if multiplier else hides

    def finish_scores(
        self, scores: Matrix, row: Index, block: Index, keys: tuple[Index, Index], scale: float, slopes: Any = None
    ) -> None:
        """Scales, caps, multiplies, biases and masks the first row of `scores`, over whole tiles of `keys`.

        The derivative of the cap and the multiplier goes to the first row of the matrix `slopes`.
        """
        start, end = keys
        f, problem, lanes, nr = self.f, self.problem, self.tiles.isa.lanes, self.tiles.scoring.nr
        hidden = problem.hidden if problem.direction == "forward" else HIDDEN  # which no real score equals
        if scale != 1 or problem.bias or problem.mask or problem.cap or problem.multiplier:
            with f.loop(start, end, nr) as tile:
                for column in (tile + i for i in range(0, nr, lanes)):
                    x = scores.load(0, column)
                    x = x if scale == 1 else x * scale
                    slope = x.like(1.0)
                    if problem.cap:
                        x = tanh(x)
                        x, slope = x * problem.cap, (1.0 - x * x) * problem.cap
                    if problem.multiplier:
                        factor = self.read(problem.multiplier, row, block + column)
                        x, slope = x * factor, slope * factor
                    if slopes is not None:
                        slopes.store(0, column, slope)
                    if problem.bias:
                        x += self.read(problem.bias, row, block + column)
                    if problem.mask:
                        point = self.point(problem.mask, row, block + column)
                        x = (self.arrays[problem.mask].read(point, KEY, lanes) != 0).select(x, hidden)
                    scores.store(0, column, x)

        def before(limit: IndexLike, column: Index) -> Value:
            return f.vector("i32", range(lanes)) < maximum(minimum(limit - block - column, lanes), 0)

        first, last = self.window(row, row)
        padded = (end + (nr - 1)) // nr * nr
        if problem.window[0] is not None:
            with f.loop(start, minimum(first - block, padded), lanes) as column:
                scores.store(0, column, before(first, column).select(hidden, scores.load(0, column)))
        edges = [(last, hidden)] if problem.window[1] is not None or problem.key_lengths else []
        if problem.sizes[KEY] % nr:  # keys that are not there weigh nothing, even where all others are hidden
            edges.append((Index.of(problem.sizes[KEY]), -math.inf))
        for limit, filling in edges:
            with f.loop(maximum(maximum(limit - block, 0) // lanes * lanes, start), padded, lanes) as column:
                scores.store(0, column, before(limit, column).select(scores.load(0, column), filling))
