"""The product kernel, for matmul, inner product and their backward passes.

for each tile of the result, and each split of K:        one program
    for each run of K over which the scales are constant:
        for each step of the run:
            part += decode(src tile) @ decode(weights tile)
        total += part * scales
    store(cast(post_ops(total)))                         or, if K is split, leave that to a second kernel
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any, NamedTuple

from jdnn.core import dtypes, epilogue
from jdnn.core.dtypes import F32, S8, S32, U8
from jdnn.kernels.addressing import Axis, IndexMap, Term, layer_stride, product_axes
from jdnn.kernels.problem import EXACT_TERMS, Memory, Operand, Product
from jdnn.kernels.triton import access, elements, words
from jdnn.kernels.triton.access import INT32_LIMIT, Span, Walk
from jdnn.kernels.triton.arithmetic import arithmetic
from jdnn.kernels.triton.elements import FLOAT32, INT8, INT32, INT64
from jdnn.kernels.triton.source import PREVIOUS, Kernel, Source, Value
from jdnn.kernels.triton.tiles import Tiles, cdiv, descriptor_strides
from jdnn.layouts import Layout, round_up


def kernels(problem: Product, tiles: Tiles) -> tuple[Kernel, ...]:
    main = _Writer(problem, tiles).product()
    if tiles.splits == 1:
        return (main,)
    return main, _Writer(problem, replace(tiles, m=min(tiles.m, 4), n=128, swapped=False)).reduction()


class _Place(NamedTuple):
    """Where a tile of the result lies."""

    batch: Span
    m: Span
    n: Span


class _Writer:
    """Writes one kernel."""

    def __init__(self, problem: Product, tiles: Tiles) -> None:
        self.problem, self.tiles = problem, tiles
        self.code = Source(fused=not dtypes.is_integer(problem.dst.dtype))
        self.axes = product_axes(problem)
        self.sums = arithmetic(problem, self.axes.k, tiles.target)
        self.shape = (tiles.n, tiles.m) if tiles.swapped else (tiles.m, tiles.n)
        self.factors = (problem.weights, problem.src) if tiles.swapped else (problem.src, problem.weights)
        self.counts = (self.axes.batch.size, cdiv(self.axes.m.size, tiles.m), cdiv(self.axes.n.size, tiles.n))
        self.descriptors: list[tuple[Value, bool]] = []

        # K is cut into runs, of which each split takes as many. Without scales a run is as long as it can be.
        k = self.axes.k.size
        self.run = self.sums.run or round_up(cdiv(k, tiles.splits), tiles.k)
        if self.sums.exact:
            self.run = min(self.run, EXACT_TERMS)
        elif self.sums.run and self.run % tiles.k == 0:
            self.run = tiles.k  # one flat loop pipelines better than two nested ones
        self.runs = round_up(cdiv(cdiv(k, self.run), tiles.splits), tiles.unroll)
        self.part_type = INT32 if self.sums.exact else FLOAT32
        self.is_whole = self.sums.exact and self.sums.run is None
        self.total_type = (INT64 if self.runs > 1 else INT32) if self.is_whole else FLOAT32

    def product(self) -> Kernel:
        code, tiles = self.code, self.tiles
        program, programs = code.call("tl.program_id", 0), tiles.splits * math.prod(self.counts)
        work: Any = contextlib.nullcontext(program)
        if tiles.persistent:
            self.descriptors = [self._descriptor(side) for side in (0, 1)]
            work = code.loop("tile", programs, start=program, step=tiles.target.processors, flatten=True)
            programs = min(programs, tiles.target.processors)
        options: dict[str, Any] = {"warps": tiles.warps, "stages": tiles.stages}
        with work as index:
            split, tile = access.digits(index, (tiles.splits, math.prod(self.counts)))
            place = self._place(tile)
            total = self._total(place, split)
            if tiles.splits > 1:
                parts, walks = self._parts(place, split)
                access.store(code, parts, walks, total)
                return code.kernel("jdnn_product_parts", parts.shape, parts.dtype, programs, **options)
            self._store(place, total)
        dst = self.problem.dst
        return code.kernel("jdnn_product", dst.stored_shape, dst.dtype, programs, zeroed=dst.is_padded, **options)

    def reduction(self) -> Kernel:
        """Adds the splits' parts in a fixed order, which atomics would not, and runs the epilogue."""
        code, dst = self.code, self.problem.dst
        place = self._place(code.call("tl.program_id", 0))
        total: Any = 0
        for split in range(self.tiles.splits):
            total = total + access.load(code, *self._parts(place, split), whole=True)
        self._store(place, total)
        programs = math.prod(self.counts)
        return code.kernel("jdnn_product_sum", dst.stored_shape, dst.dtype, programs, zeroed=dst.is_padded)

    # Where things lie.

    def _place(self, tile: Any) -> _Place:
        code, tiles, (batches, rows, columns) = self.code, self.tiles, self.counts
        batch, tile = access.digits(tile, (batches, rows * columns))
        if rows <= tiles.band or columns == 1:
            column, row = access.digits(tile, (columns, rows))
        else:
            top, within = tile // (tiles.band * columns) * tiles.band, tile % (tiles.band * columns)
            height = code.call("tl.minimum", rows - top, tiles.band) if rows % tiles.band else tiles.band
            row, column = top + within % height, within // height

        def span(axis: Axis, block: Any, length: int, position: int) -> Span:
            size = axis.size if axis.size % length or axis.size >= INT32_LIMIT else None
            return Span(code, block, length, length, position, 2, size, axis.limits)

        m, n = (
            span(self.axes.m, row, tiles.m, int(tiles.swapped)),
            span(self.axes.n, column, tiles.n, 1 - tiles.swapped),
        )
        return _Place(Span(code, batch, limits=self.axes.batch.limits), m, n)

    def _terms(self, run: Any, step: Any, position: int) -> Span:
        """The indices of K in one step of one run."""
        k, length = self.axes.k, self.tiles.k
        unit = math.gcd(self.run, length)
        reach = self.tiles.splits * self.runs * self.run
        overhangs = reach > k.size or k.size >= INT32_LIMIT
        if reach >= INT32_LIMIT:
            run, step = access.widened(self.code, run), access.widened(self.code, step)
        block = run * (self.run // unit) + step * (length // unit)
        room = self.run - step * length if self.run % length else None
        return Span(self.code, block, unit, length, position, 2, k.size if overhangs else None, k.limits, room)

    def _walks(self, memory: Memory, place: _Place, k: Span | None = None) -> list[Walk]:
        """Through a factor's array, which has K but only one of M and N, or through one that has no K."""
        spans = list(zip(place, self.axes, strict=False))
        if k is not None:
            spans = [spans[0], spans[1 if memory in self.problem.src.memories else 2], (k, self.axes.k)]
        walks = [Walk(span, axis.map(memory)) for span, axis in spans]
        if stride := layer_stride(memory):
            layer = self.code.call("tl.load", self.code.pointer(self.problem.layer, INT32))
            walks.append(Walk(Span(self.code, layer), _linear(stride)))
        return walks

    def _parts(self, place: _Place, split: Any) -> tuple[Memory, list[Walk]]:
        """The array of the splits' parts, which holds whole vectors along N."""
        batch, m, n, _ = (axis.size for axis in self.axes)
        shape = (self.tiles.splits, batch, m, n)
        memory = Memory(PREVIOUS, S32 if self.is_whole else F32, shape, Layout.plain(4), (None,) * 4, (1,) * 4)
        spans = (Span(self.code, split), *place)
        return memory, [Walk(span, _linear(math.prod(shape[i + 1 :]))) for i, span in enumerate(spans)]

    def _floats(self, memory: Memory, place: _Place, k: Span | None = None) -> Value:
        raw = access.load(self.code, memory, self._walks(memory, place, k))
        return elements.to_float(raw, memory.dtype, F32, self.tiles.target)

    def _integers(self, memory: Memory, place: _Place, k: Span | None = None) -> Value:
        return elements.to_integer(access.load(self.code, memory, self._walks(memory, place, k)), memory.dtype)

    # The sum.

    def _total(self, place: _Place, split: Any) -> Value:
        code, unroll = self.code, self.tiles.unroll
        if self.runs == 1:
            return self._scaled(self._part(place, split), place, split)
        total = code.variable("total", code.full(self.shape, 0, self.total_type))
        stages = self.tiles.stages if self.run <= self.tiles.k else None  # naming them pipelines the scales too
        with code.loop("trip", self.runs // unroll, num_stages=stages) as trip:
            for offset in range(unroll):
                run = split * self.runs + trip * unroll + offset
                total.set(total + self._scaled(self._part(place, run), place, run))
        return total

    def _scaled(self, part: Value, place: _Place, run: Any) -> Value:
        part, k = part.to(self.total_type), self.axes.k
        for scale in (self.problem.src.scale, self.problem.weights.scale):
            if scale and self.sums.run and self.problem.varies_along_k(scale):
                covered = {dim: scale.shape[axis] * scale.groups[axis] for axis, dim in enumerate(scale.dims)}
                limits = tuple((index, covered[dim]) for dim, index in k.coordinates if k.limits and dim in covered)
                first = replace(self._terms(run, 0, 0), axis=None, limits=limits, room=None)
                part = part * self._floats(scale, place, first)
        return part

    def _part(self, place: _Place, run: Any) -> Value:
        """The sum over one run, zero points taken off."""
        code, (rows, columns) = self.code, self.shape
        part = code.variable("part", code.full(self.shape, 0, self.part_type))
        # With zero points p and q left in, the sum of (x - p) (y - q) is that of x y - p y - q (x - p).
        p, q = (self._shift(operand, place) for operand in self.factors)
        x_sum = None if q is None else code.variable("row_sums", code.full((rows, 1), 0, INT32))
        y_sum = None if p is None else code.variable("column_sums", code.full((1, columns), 0, INT32))
        with code.loop("step", cdiv(self.run, self.tiles.k)) as step:
            across, down = self._terms(run, step, 1), self._terms(run, step, 0)
            x, y = self._operands(place, across, down)
            part.set(self._dot(x, y, part))
            if x_sum is not None:
                shifted = x.to(INT32) if p is None else code.where(across.mask(), x.to(INT32) - p, 0)
                x_sum.set(x_sum + code.call("tl.sum", shifted, 1, keep_dims=True))
            if y_sum is not None:
                y_sum.set(y_sum + code.call("tl.sum", y.to(INT32), 0, keep_dims=True))
        result: Value = part if y_sum is None else part - y_sum.times(p)
        return result if x_sum is None else result - x_sum.times(q)

    def _shift(self, operand: Operand, place: _Place) -> Any:
        """The zero point of the int8 that stands for an 8-bit operand; None if it has none."""
        if not self.sums.is_shifted(operand):
            return None
        zero_point = 0 if operand.zero_point is None else self._integers(operand.zero_point, place)
        return zero_point - (128 if operand.data.dtype == U8 else 0)

    def _dot(self, x: Value, y: Value, part: Value) -> Value:
        code, sums = self.code, self.sums
        if sums.dtype == S8:
            return code.call("tl.dot", x, y, part, out_dtype=INT32)
        if sums.exact:
            return part + code.call("tl.dot", x, y).to(INT32)
        if sums.is_fp8:  # tensor cores sum these in fewer bits than float32 has, so the steps are added outside them
            # Triton folds the addition into a dot that allows no imprecise terms, its default except on Hopper.
            imprecise = None if self.tiles.target.capability == 90 else self.tiles.k
            return part + code.call("tl.dot", x, y, max_num_imprecise_acc=imprecise)
        return code.call("tl.dot", x, y, part, input_precision=sums.precision and repr(sums.precision))

    def _operands(self, place: _Place, across: Span, down: Span) -> tuple[Value, Value]:
        if not self.tiles.by_words:
            return self._factor(0, place, across), self._factor(1, place, down)
        left, k, (rows, columns) = self.factors[0], self.tiles.k, self.shape
        packed = access.load_words(self.code, left.data, self._walks(left.data, place, across), across)
        zero_point = self._integers(left.zero_point, place, across) if left.zero_point else None
        digits = words.order(left.data.dtype, k, wgmma=self.tiles.target.capability == 90 and rows >= 64)
        x = words.decode(packed, left.data.dtype, self.sums.dtype, digits, (rows, k), zero_point)
        return x, words.in_dot_order(self._factor(1, place, down), digits, (k, columns))

    def _factor(self, side: int, place: _Place, k: Span) -> Value:
        """One step's tile of the dot's left (0) or right (1) operand; zero at the indices of K that are not real."""
        code, sums, operand = self.code, self.sums, self.factors[side]
        data, dtype = operand.data, operand.data.dtype
        if self.descriptors:
            descriptor, k_major = self.descriptors[side]
            own = (place.m if operand is self.problem.src else place.n).start()
            x = code.call(f"{descriptor}.load", (own, k.start()) if k_major else (k.start(), own))
            return code.call("tl.permute", x, (1, 0)) if k_major == bool(side) else x
        x = access.load(code, data, self._walks(data, place, k), whole=True, element=self._element(operand))
        if sums.takes_as_stored(operand) or (sums.is_shifted(operand) and dtype == S8):
            return x
        if sums.is_shifted(operand):
            return code.where(k.mask(), x ^ -128, 0)
        zero_point = self._integers(operand.zero_point, place, k) if operand.zero_point else None
        if sums.dtype == S8:
            x = (x ^ 8) - 8 if dtype == dtypes.S4 else x
            x = x if zero_point is None else x - zero_point.to(INT8)
        else:
            x = elements.to_float(x, dtype, sums.dtype, self.tiles.target, zero_point)
        if sums.scales_factors and operand.scale and self.problem.varies_along_k(operand.scale):
            x = x * self._floats(operand.scale, place, k)
        stays_zero = dtype not in dtypes.PACKED and zero_point is None and not sums.scales_factors
        return x if stays_zero else code.where(k.mask(), x, 0)

    def _element(self, operand: Operand) -> str:
        dtype = operand.data.dtype
        return elements.FLOAT_TYPES[dtype] if self.sums.is_fp8 else elements.raw_type(dtype)

    def _descriptor(self, side: int) -> tuple[Value, bool]:
        """A TMA descriptor of one factor, which reads zeros beyond its edges, and whether K is its last axis."""
        operand, k = self.factors[side], self.axes.k
        own = self.axes.m if operand is self.problem.src else self.axes.n
        strides = descriptor_strides(operand.data, own, self.axes)
        assert strides is not None
        order = 1 if strides[1] == 1 else -1
        geometry = (pair[::order] for pair in ((own.size, k.size), strides, (self.shape[side], self.tiles.k)))
        pointer = self.code.pointer(operand.data.slot, self._element(operand))
        return self.code.call("tl.make_tensor_descriptor", pointer, *geometry), order == 1

    # The epilogue.

    def _store(self, place: _Place, total: Value) -> None:
        code, problem, dst = self.code, self.problem, self.problem.dst
        if problem.stays_integer:
            for extra in problem.extras:
                total = total.to(INT64) + self._integers(extra, place).to(INT64)
            raw = elements.from_integer(total, S32) if problem.extras or self.total_type == INT64 else total
        else:
            x = total.to(FLOAT32)
            for scale in (problem.src.scale, problem.weights.scale):
                if scale and not problem.varies_along_k(scale):
                    x = x * self._floats(scale, place)
            extras = (self._floats(extra, place) for extra in problem.extras)
            raw = elements.from_float(epilogue.apply(problem.steps, elements.Math(code), x, extras), dst.dtype)
        access.store(code, dst, self._walks(dst, place), raw)


def _linear(stride: int) -> IndexMap:
    return IndexMap((Term(1, None, stride),))
