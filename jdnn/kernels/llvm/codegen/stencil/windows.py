"""Loops over the taps of a window, and over the results that one tap reaches. Neither visits the padding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jdnn.kernels.llvm.codegen.index import Index, IndexLike, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import Function
from jdnn.kernels.llvm.plan.stencil import Slide

Indices = dict[int, Index]
"""An index along each of some spatial axes."""


def _range(slide: Slide, origin: Index, step: int, start: IndexLike, stop: IndexLike) -> tuple[Index, Index, int]:
    """The ``j`` from `start` to `stop` for which ``origin + j * step`` is the place of an element in the image."""
    first = maximum(maximum(step - 1 - origin, 0) // step, start)
    end = minimum(maximum(slide.last + step - origin, 0) // step, stop)
    if slide.spread == 1:
        return first, end, 1
    # Solve j * step = -origin modulo the spread. There is a solution only if `common` divides the right side.
    common = math.gcd(step, slide.spread)
    period, gap = (
        slide.spread // common,
        (origin + max(slide.before, 0) * slide.spread) * (slide.spread - 1) % slide.spread,
    )
    solution = gap // common * pow(step // common, -1, period)
    first += (solution + first * (period - 1)) % period
    return first, maximum(end - minimum(gap % common, 1) * (slide.count + slide.taps), 0), period


def _taps(slide: Slide, result: Index) -> tuple[Index, Index, int]:
    if slide.interior == range(slide.count) and slide.spread == 1:
        return Index(), Index.of(slide.taps), 1
    return _range(slide, slide.place(result, 0), slide.dilation, 0, slide.taps)


@contextmanager
def _loop(f: Function, first: Index, end: Index, step: int) -> Iterator[Index]:
    """`Function.loop`, for a range that may be known to run backwards."""
    with f.loop(first, end if (end - first).terms else maximum(end, first), step) as index:
        yield index


def _element(f: Function, slide: Slide, result: Index, tap: Index) -> Index:
    place = slide.place(result, tap)
    return place if slide.spread == 1 else f.index(f.value(place)) // slide.spread


@contextmanager
def over_taps(f: Function, slides: Sequence[Slide], result: Indices) -> Iterator[tuple[Indices, Indices]]:
    """A loop for each of the first axes, over the taps that meet the image. Gives those, and the elements met."""
    taps, elements = {}, {}
    with ExitStack() as loops:
        for axis, slide in enumerate(slides):
            taps[axis] = loops.enter_context(_loop(f, *_taps(slide, result[axis])))
            elements[axis] = _element(f, slide, result[axis], taps[axis])
        yield taps, elements


@contextmanager
def over_results(
    f: Function, slides: Sequence[Slide], taps: Indices, ranges: Sequence[tuple[IndexLike, IndexLike]]
) -> Iterator[tuple[Indices, Indices]]:
    """The converse: loops over the results, within `ranges`, at which these `taps` meet the image."""
    results, elements = {}, {}
    with ExitStack() as loops:
        for axis, (slide, (start, stop)) in enumerate(zip(slides, ranges, strict=True)):
            reached = _range(slide, slide.place(0, taps[axis]), slide.stride, start, stop)
            results[axis] = loops.enter_context(_loop(f, *reached))
            elements[axis] = _element(f, slide, results[axis], taps[axis])
        yield results, elements


@contextmanager
def over_box(f: Function, ranges: Sequence[tuple[IndexLike, IndexLike]]) -> Iterator[Indices]:
    """A loop for each of the first axes."""
    with ExitStack() as loops:
        yield {axis: loops.enter_context(f.loop(*bounds)) for axis, bounds in enumerate(ranges)}


def count_taps(slide: Slide, result: Index) -> Index:
    """How many taps meet an image that is not spread."""
    first, end, _ = _taps(slide, result)
    return end - first
