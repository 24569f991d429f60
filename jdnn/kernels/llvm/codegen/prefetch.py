"""Software prefetch, spread evenly over the arithmetic so that memory and multipliers work at once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jdnn.kernels.llvm.codegen import vectors
from jdnn.kernels.llvm.codegen.arrays import Array, Point
from jdnn.kernels.llvm.codegen.index import Index, IndexLike
from jdnn.kernels.llvm.codegen.ir import Value
from jdnn.layouts import ceil_div, round_up

LINE = 64
MOST_AT_ONCE = 32
"""More prefetches in a row than a core has line buffers would only stall it."""
CACHED = 512 << 10
"""An array of up to so many bytes is taken to lie in L2."""
IN_L3 = 4 << 20
"""And one of up to so many in L3, which serves a stream in time without help."""
DISTANCE = 2048
"""How many bytes ahead a stream that is read once is fetched: about the memory's latency times its bandwidth."""
LEAD = 1024
"""The same into L1, where the hardware fetches into L2 further ahead."""
PAGE = 4096
"""The same for a lone stream, which so also has its next page looked up in time."""


@dataclass(frozen=True)
class Footprint:
    """The memory of a block: `count` segments of `size` bytes, `stride` apart."""

    size: int
    count: int = 1
    stride: int = 0

    @staticmethod
    def of(array: Array, counts: Mapping[Any, int]) -> Footprint | None:
        """None if the block is scattered more than that."""
        levels = []
        for axis, count in counts.items():
            if array.maps[axis].nested:
                return None
            for divisor, modulus, stride in array.maps[axis].terms:
                if divisor < count:
                    levels.append((stride, min(ceil_div(count, divisor), modulus or count)))
        merged = [(1, 1)]
        for stride, count in sorted(levels):
            last_stride, last_count = merged[-1]
            if stride == last_stride * last_count:
                merged[-1] = last_stride, last_count * count
            else:
                merged.append((stride, count))
        (_, size), *outer = merged
        if len(outer) > 1 or size * array.bits < 8 * LINE:
            return None
        stride, count = outer[0] if outer else (0, 1)
        return Footprint(size * array.bits // 8, count, stride * array.bits // 8)


@dataclass(frozen=True)
class Prefetcher:
    """Fetches a footprint that begins at `start` into the cache of that `level`, in so many equal `shares`.

    If it is one segment, the shares take turns among so many `streams`.
    """

    start: Value
    footprint: Footprint
    shares: int
    level: int = 2
    streams: int = 1

    @property
    def pace(self) -> int:
        """The bytes of a share."""
        return ceil_div(self.footprint.size * self.footprint.count, self.shares)

    def fetch(self, share: IndexLike) -> None:
        size, count, stride, pace = self.footprint.size, self.footprint.count, self.footprint.stride, self.pace
        if count > 1 and pace > LINE:  # a share must not run past the end of a segment
            pace = round_up(pace, size) if pace > size else ceil_div(size, size // pace)
            size = size if pace > size else size // self.pace * pace
        position = Index.of(share) * pace
        if count == 1 and self.streams > 1 and self.shares >= self.streams:
            share = Index.of(share)
            position = (share % self.streams * ceil_div(self.shares, self.streams) + share // self.streams) * pace
        pointer = self.start.at(position if count == 1 else position // size * stride + position % size)
        offsets = (
            range(0, pace, LINE)
            if count == 1 or pace <= size
            else [segment * stride + done for segment in range(pace // size) for done in range(0, size, LINE)]
        )
        for offset in offsets[:MOST_AT_ONCE]:
            vectors.prefetch(pointer.at(offset), self.level)


def prefetch_vectors(array: Array, point: Point, count: int) -> None:
    """Fetches `count` elements that lie side by side."""
    for done in range(0, ceil_div(count * array.bits, 8), LINE):
        vectors.prefetch(array.pointer(point).at(done))
