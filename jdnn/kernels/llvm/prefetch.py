"""Software prefetch of B, spread evenly over the arithmetic so that memory and multipliers work at once."""

from __future__ import annotations

from dataclasses import dataclass

from jdnn.kernels.llvm import vectors
from jdnn.kernels.llvm.arrays import Array, Point
from jdnn.kernels.llvm.index import Index, IndexLike, ceil_div
from jdnn.kernels.llvm.ir import Value

LINE = 64
DISTANCE = 3072
"""How many bytes ahead a stream that is read once is fetched: about the memory's latency times its bandwidth."""


@dataclass(frozen=True)
class Footprint:
    """The memory of a block: `count` segments of `size` bytes, `stride` apart."""

    size: int
    count: int = 1
    stride: int = 0

    @staticmethod
    def of(array: Array, counts: dict[str, int]) -> Footprint | None:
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
    """Walks a footprint that begins at `start`, by `pace` bytes for each trip of the innermost loop."""

    start: Value
    footprint: Footprint
    pace: int
    level: int

    def trip(self, number: IndexLike) -> None:
        size, count, stride = self.footprint.size, self.footprint.count, self.footprint.stride
        position = Index.of(number) * self.pace
        pointer = self.start.at(position if count == 1 else position // size * stride + position % size)
        for done in range(0, self.pace, LINE):
            vectors.prefetch(pointer.at(done if count == 1 else done // size * stride + done % size), self.level)


def prefetch_vectors(array: Array, point: Point, count: int) -> None:
    """Fetches `count` elements that lie side by side."""
    for done in range(0, ceil_div(count * array.bits, 8), LINE):
        vectors.prefetch(array.pointer(point).at(done))
