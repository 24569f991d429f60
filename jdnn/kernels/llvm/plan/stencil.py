"""A depthwise convolution or a pooling as its kernel sees it: windows that slide over each channel on its own.

The loop axes are "outer" (what has weights of its own, under `jax.vmap`), "batch", `CHANNELS`, "layer" (of stacked
weights), and the spatial axes by their numbers. There are at least two of those: a single row gets a first of length 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jdnn.core.programs import Program
from jdnn.core.windows import Window
from jdnn.kernels.addressing import IndexMap, dim_map, fold, layer_stride
from jdnn.kernels.convolution import IMAGES, IN_CHANNELS, OUT_CHANNELS, Convolution, forward_dims
from jdnn.kernels.problem import LAYER, Memory, Operand, Pooling
from jdnn.layouts import Layout, ceil_div

CHANNELS = "n"
"""They are the N of a product, and its epilogue knows them by that name."""

_EXACT_TERMS = 2**24 // 255**2
"""So many products of 8-bit codes, zero points taken off, add up exactly in float32."""
_FLOAT32_TAPS = {"sum": 256, "average": 256, "average_inside": 256, "convolve": 1024}
"""A window with more taps is summed in float64."""


@dataclass(frozen=True)
class Slide:
    """A `Window` on an axis of `size` elements that gives `count` results. Elements lie `spread` places apart."""

    size: int = 1
    count: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    spread: int = 1

    @staticmethod
    def of(window: Window, size: int, count: int) -> Slide:
        return Slide(size, count, window.size, window.stride, window.dilation, window.padding[0], window.input_dilation)

    def transposed(self) -> Slide:
        """From the results back to the elements. Its taps are this one's in reverse."""
        before = (self.taps - 1) * self.dilation - self.before
        return Slide(self.count, self.size, self.taps, self.spread, self.dilation, before, self.stride)

    def place(self, result: Any, tap: Any) -> Any:
        return result * self.stride + tap * self.dilation - self.before

    @property
    def last(self) -> int:
        """The place of the last element."""
        return (self.size - 1) * self.spread

    @property
    def interior(self) -> range:
        """The results whose windows lie wholly within the image."""
        start = min(max(ceil_div(self.before, self.stride), 0), self.count)
        return range(start, max(start, min((self.last - self.place(0, self.taps - 1)) // self.stride + 1, self.count)))

    @property
    def period(self) -> int:
        """After so many results, the same taps meet elements again."""
        return self.spread // math.gcd(self.spread, self.stride)

    def advance(self, results: int) -> int:
        """The elements that the window moves on by, in a whole number of periods."""
        return results * self.stride // self.spread

    def needed(self, results: int) -> int:
        """The most elements that so many successive results read."""
        return min(self.size, (self.place(results - 1, self.taps - 1) + self.before) // self.spread + 1)

    def terms(self, first: int, count: int) -> list[tuple[int, int, int]]:
        """Element by element, what `count` results from `first` on read: the element, which result, and the tap."""
        places = ((self.place(first + i, tap), i, tap) for i in range(count) for tap in range(self.taps))
        return sorted(
            (at // self.spread, i, tap) for at, i, tap in places if 0 <= at <= self.last and not at % self.spread
        )


class View(NamedTuple):
    """An array on the loop axes. It `follows_src` if its spatial axes count elements, and not results or taps."""

    maps: Mapping[Any, IndexMap]
    sizes: Mapping[Any, int]
    follows_src: bool


@dataclass(frozen=True)
class Stencil:
    """`dst` is a `reduction` of the elements of `src` under each window.

    Attributes:
        reduction: One of a `Pooling`'s, "convolve", or "correlate" for the gradient of the weights.
        transposed: Whether the `slides` are the transposes of the problem's windows.
        other: The weights; when correlating, diff_dst; when picking, the taps.
        scales_of_sums: The scales that are the same for all terms of a sum, src's first.
        layer: The slot of the index into stacked weights.
    """

    reduction: str
    slides: tuple[Slide, ...]
    transposed: bool
    outer: int
    batch: int
    channels: int
    src: Operand
    other: Operand | None
    dst: Memory
    views: Mapping[Memory, View]
    channel_dims: tuple[int, ...]
    epilogue: Program = ()
    extras: tuple[Memory, ...] = ()
    scales_of_sums: tuple[Memory, ...] = ()
    stays_integer: bool = False
    layer: int | None = None

    @property
    def taps(self) -> int:
        return math.prod(along.taps for along in self.slides)

    @property
    def terms(self) -> int:
        """About how many there are in all."""
        each = math.prod(along.count * ceil_div(along.taps, along.period) for along in self.slides)
        return self.outer * self.batch * self.channels * each

    @property
    def sums_in_float64(self) -> bool:
        taps = math.prod(ceil_div(along.taps, along.period) for along in self.slides)
        return taps > _FLOAT32_TAPS.get(self.reduction, taps)

    @property
    def images(self) -> tuple[Memory, ...]:
        """The arrays that have a value for each channel at each position."""
        other = () if self.other is None or self.reduction == "convolve" else (self.other.data,)
        if self.reduction == "correlate":
            return self.src.data, *other
        return self.src.data, *other, *(x for x in self.extras if x.shape == self.dst.shape), self.dst


def takes(problem: Convolution) -> bool:
    """Whether each channel of the result comes from one channel of src, by sums that float32 keeps exact if need be."""
    if problem.narrowed().is_integer and problem.terms > _EXACT_TERMS:
        return False
    leading = problem.src.data.dims[: -len(problem.windows) - 2]
    sums_a_mapped_axis = problem.direction != "backward_weights" and not set(leading) <= set(problem.dst.dims)
    return problem.is_depthwise and problem.groups == problem.sizes[OUT_CHANNELS] and not sums_a_mapped_axis


@functools.lru_cache(maxsize=256)
def stencil_of(problem: Convolution | Pooling) -> Stencil:
    return _of_pooling(problem) if isinstance(problem, Pooling) else _of_convolution(problem)


def _slides(windows: Sequence[Window], image: Memory, results: Memory, transposed: bool) -> tuple[Slide, ...]:
    rank = len(windows)
    slides = map(Slide.of, windows, image.shape[-rank:], results.shape[-rank:])
    return (*[Slide()] * (rank == 1), *(along.transposed() if transposed else along for along in slides))


def _view(memory: Memory, rank: int, folded: Mapping[str, Any], channels: Sequence[int], follows_src: bool) -> View:
    """Its last `rank` axes are the spatial ones. It has at most one of the dims `channels`."""
    maps: dict[Any, IndexMap] = {name: axis.map(memory) for name, axis in folded.items()}
    sizes: dict[Any, int] = {name: axis.size for name, axis in folded.items()}
    maps[CHANNELS] = next((dim_map(memory, dim) for dim in channels if dim in memory.dims), IndexMap())
    maps["layer"], sizes["layer"] = (
        IndexMap.linear(layer_stride(memory)),
        memory.shape[0] if LAYER in memory.dims else 1,
    )
    spatial = [(None, 1, 1)] * (rank == 1) + list(zip(memory.dims, memory.shape, memory.groups, strict=True))[-rank:]
    for axis, (dim, length, group) in enumerate(spatial):
        maps[axis], sizes[axis] = IndexMap() if dim is None else dim_map(memory, dim), length * group
    return View(maps, sizes, follows_src)


def _folded(dims: Sequence[int], sizes: Sequence[int], memory: Memory) -> Any:
    """Those of `dims` as one loop, in the logical order of `memory`, which leaves out padding."""
    return fold(dims, sizes, replace(memory, layout=Layout.plain(len(memory.shape))))


def _of_pooling(problem: Pooling) -> Stencil:
    rank, src, dst, taps = len(problem.windows), problem.src, problem.dst, problem.taps
    channels = len(dst.shape) - rank - 1
    folded = {"outer": _folded((), (), dst), "batch": _folded(range(channels), dst.shape, dst)}
    elements = (*src.memories, taps if problem.transposed else None)
    views = {memory: _view(memory, rank, folded, [channels], memory in elements) for memory in problem.memories}
    slides = _slides(problem.windows, problem.image, problem.pooled, problem.transposed)
    sizes, other = (1, folded["batch"].size, dst.shape[channels]), None if taps is None else Operand(taps)
    return Stencil(problem.reduction, slides, problem.transposed, *sizes, src, other, dst, views, (channels,))


def _of_convolution(problem: Convolution) -> Stencil:
    rank, (image, filter, features) = len(problem.windows), problem.roles
    own = {dim for dims in forward_dims(rank, problem.groups) for dim in dims}
    mapped = [dim for dim in range(len(problem.sizes)) if dim not in own]
    correlates, transposed = problem.direction == "backward_weights", problem.direction == "backward_data"
    images = problem.src.data if correlates else problem.dst
    outer = _folded([dim for dim in mapped if dim in filter.dims], problem.sizes, filter)
    batch = _folded([dim for dim in (*mapped, IMAGES) if dim not in filter.dims], problem.sizes, images)
    folded, src, channels = {"outer": outer, "batch": batch}, problem.src, (IN_CHANNELS, OUT_CHANNELS)
    views = {m: _view(m, rank, folded, channels, m in src.memories) for m in problem.memories}
    slides = _slides(problem.windows, image, features, transposed)
    summed = [*range(len(slides)), *["batch"] * correlates]
    # Floats by codes could overflow, so a filter of codes is scaled as it is staged.
    is_staged = src.has_float32_range and not correlates
    scales = [scale for scale in (src.scale, None if is_staged else problem.weights.scale) if scale is not None]
    return Stencil(
        reduction="correlate" if correlates else "convolve",
        slides=slides,
        transposed=transposed,
        outer=outer.size,
        batch=batch.size,
        channels=problem.groups,
        src=src,
        other=problem.weights,
        dst=problem.dst,
        views=views,
        channel_dims=channels,
        epilogue=problem.epilogue,
        extras=problem.extras,
        scales_of_sums=tuple(scale for scale in scales if not any(views[scale].maps[axis] for axis in summed)),
        stays_integer=problem.stays_integer,
        layer=problem.layer,
    )
