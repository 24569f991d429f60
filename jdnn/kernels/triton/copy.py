"""The copy kernel: a tile that is long where src is contiguous and long where dst is, so both ends coalesce."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from jdnn.core import dtypes
from jdnn.core.dtypes import F32, S32
from jdnn.kernels import formulas
from jdnn.kernels.addressing import CopyAxis, IndexMap, Term, copy_axes, digits_of
from jdnn.kernels.problem import Copy, Memory, Plan
from jdnn.kernels.triton import access, elements
from jdnn.kernels.triton.access import INT32_LIMIT, Span, Walk
from jdnn.kernels.triton.hardware import Target
from jdnn.kernels.triton.source import PREVIOUS, Expression, Kernel, Source
from jdnn.layouts import ceil_div

_TILE_BYTES = 8192
"""Four 16-byte loads in flight for each thread of four warps."""


@dataclass(frozen=True)
class TritonCopyTiles:
    """The tile's length along each of `_axes`."""

    target: Target
    lengths: tuple[int, ...]

    def __str__(self) -> str:
        return f"tiles of {'x'.join(str(n) for n in self.lengths if n > 1)}, sm_{self.target.capability}"


def _axes(problem: Copy) -> tuple[CopyAxis, ...]:
    """The `copy_axes`, with a shuffled one cut in two where that makes it a transpose, whose loads are contiguous."""
    return tuple(part for axis in copy_axes(problem) for part in (_cut(axis) if problem.shuffle else (axis,)))


def _cut(axis: CopyAxis) -> tuple[CopyAxis, ...]:
    at = next((term.divisor for term in axis.maps[0].terms if term.stride == 1), 1)
    ends = (end for each in axis.maps for t in each.terms for end in (t.divisor, t.divisor * (t.modulus or 1)))
    nests = not any(each.nested for each in axis.maps) and all(end % at == 0 or at % end == 0 for end in ends)
    if at % 4 or axis.size < axis.padded or axis.size % at or not nests:  # shorter runs would make the stores narrow
        return (axis,)

    def high(t: Term) -> Term:
        start = max(t.divisor, at)
        return Term(start // at, t.modulus and t.divisor * t.modulus // start, t.stride * start // t.divisor)

    def ends_above(t: Term) -> bool:
        return t.modulus is None or t.divisor * t.modulus > at

    outer = tuple(IndexMap(tuple(high(t) for t in each.terms if ends_above(t))) for each in axis.maps)
    inner = tuple(IndexMap(tuple(_open(t, at) for t in each.terms if t.divisor < at)) for each in axis.maps)
    return CopyAxis(axis.size // at, axis.size // at, outer), CopyAxis(at, at, inner)


def _open(term: Term, size: int) -> Term:
    """Without a modulus that no index below `size` reaches."""
    return term._replace(modulus=None) if term.modulus and term.divisor * term.modulus >= size else term


def plan(problem: Copy, target: Target) -> Plan:
    return Plan(problem, choose(problem, target))


def choose(problem: Copy, target: Target) -> TritonCopyTiles:
    """Doubles the tile along whichever of the large arrays it covers the shortest contiguous run of."""
    axes = _axes(problem)
    sides = [problem.memories.index(memory) for memory in (*problem.streams, problem.dst.data)]
    widest = max(problem.src.data.dtype.itemsize, problem.dst.data.dtype.itemsize) if problem.moves_bits else 4
    lengths = [1] * (len(axes) - 1) + [2]

    def gap(side: int, i: int) -> int:
        """How far away in memory lies what doubling axis `i` would add."""
        return axes[i].maps[side](lengths[i]) or INT32_LIMIT

    while math.prod(lengths) * widest < _TILE_BYTES:
        if not (growing := [i for i, axis in enumerate(axes) if lengths[i] < axis.padded]):
            break
        lengths[min((gap(side, i), -i, i) for side in sides for i in growing)[-1]] *= 2
    for i, axis in enumerate(axes):  # a tile that mostly overhangs idles its threads
        while lengths[i] > 32 and -axis.padded % lengths[i] > axis.padded // 3:
            lengths[i] //= 2
    return TritonCopyTiles(target, tuple(lengths))


def kernels(problem: Copy, tiles: TritonCopyTiles) -> tuple[Kernel, ...]:
    code, axes, dst = Source(), _axes(problem), problem.dst.data
    counts = [ceil_div(axis.padded, length) for axis, length in zip(axes, tiles.lengths, strict=True)]
    blocks = digits_of(code.call("tl.program_id", 0), counts)
    tiled = [i for i, length in enumerate(tiles.lengths) if length > 1]

    def span(i: int, end: int) -> Span:
        length, axis = tiles.lengths[i], tiled.index(i) if i in tiled else None
        size = end if counts[i] * length > end or end >= INT32_LIMIT else None
        return Span(code, blocks[i], length, length, axis, len(tiled), size)

    real = [span(i, axis.size) for i, axis in enumerate(axes)]
    stored = [span(i, axis.padded) for i, axis in enumerate(axes)]

    def walks(spans: list[Span], memory: Memory) -> list[Walk]:
        maps: list[IndexMap] = [axis.maps[problem.memories.index(memory)] for axis in axes]
        return list(map(Walk, spans, maps))

    def read(memory: Memory) -> Expression:
        return elements.to_float(access.load(code, memory, walks(real, memory)), memory.dtype, F32, tiles.target)

    src = problem.src
    element = elements.bits_type(dst.dtype) if problem.moves_bits else ""
    x = access.load(code, src.data, walks(real, src.data), whole=True, element=element)
    integers = all(memory.dtype in (*dtypes.INTEGER_CODES, S32) for memory in problem.memories)
    if problem.only_casts and integers and not problem.moves_bits:
        x = elements.from_integer(elements.to_integer(x, src.data.dtype), dst.dtype)
    elif not problem.moves_bits:
        x = elements.to_float(x, src.data.dtype, F32, tiles.target)
        x = formulas.copied(problem, elements.TritonMath(code), x, read, map(read, problem.extras))
        x = elements.from_float(x, dst.dtype)
    padding = (replace(s, size=axis.size).mask() for s, axis in zip(real, axes, strict=True) if axis.size < axis.padded)
    loose = access.store(code, dst, walks(stored, dst), code.where(access.every(padding), x, 0), element=element)
    gaps = math.prod(axis.padded for axis in axes) * dtypes.bits(dst.dtype) < 8 * dst.nbytes
    if loose:
        return code.kernel("jdnn_copy", (2 * dst.nbytes,), dtypes.S8, math.prod(counts), zeroed=True), _packing(dst)
    return (code.kernel("jdnn_copy", dst.stored_shape, dst.stored_dtype, math.prod(counts), zeroed=gaps),)


def _packing(dst: Memory, length: int = 1024) -> Kernel:
    """From one 4-bit code a byte to two."""
    code = Source()
    span = Span(code, code.call("tl.program_id", 0), length, length, axis=0, rank=1, size=dst.nbytes)
    index, mask = span.start() + span.lanes(), span.mask()
    pair = code.call("tl.load", code.pointer(PREVIOUS, elements.INT16) + index, mask=mask)
    code.do("tl.store", code.pointer(None, elements.INT8) + index, (pair | pair >> 4).to(elements.INT8), mask=mask)
    return code.kernel("jdnn_pack_nibbles", dst.stored_shape, dst.stored_dtype, ceil_div(dst.nbytes, length))
