"""Takes sums through the scales and the post-ops to the result, with as few copies of that code as speed allows.

The shorter the sum, the more the epilogue weighs. So the tiles inside the result get code without guards, and the one
at its edge a loop that serves any shape.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jdnn.core import dtypes, programs
from jdnn.kernels import costs
from jdnn.kernels.llvm.codegen import elements, math, vectors
from jdnn.kernels.llvm.codegen.arrays import Array, Point, moved
from jdnn.kernels.llvm.codegen.grid import Cell, Grid
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, clipped, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import Function, Type, Value
from jdnn.kernels.llvm.codegen.prefetch import LINE
from jdnn.kernels.llvm.codegen.scratch import Sums
from jdnn.layouts import ceil_div, round_up

_SHORT_SUM = 128
"""Up to so many terms, the sums' trip through memory shows in the time."""
_LONG_SUM = 512
"""Beyond so many, a second copy of the epilogue for a ragged result is not worth building."""
_SHORT_PROGRAM = 64
"""Nor is one of more operations."""
_FEW_OPERATIONS, _CHEAP, _WORTH_COPIES = 5, frozenset(("add", "sub", "mul", "max", "min")), 1 << 24
"""A normalization, a residual and a ReLU are copied for each accumulator too, from so many multiply-adds on."""
_CHAINS = {"logistic": 6}
_USUAL_CHAINS = 4
"""The vectors that go through a long program side by side. A core does not look far enough ahead to overlap them, and
a function that holds few values leaves registers for more."""

Located = tuple[Value, Point]
"""A vector of sums, and its place in the result."""


@dataclass(frozen=True)
class Epilogue:
    """For vectors of sums.

    Attributes:
        gain: How much too large the sums are.
        operands: The inputs of the `program`.
        stays_integer: See `Product.stays_integer`.
    """

    gain: float
    scales: list[Array]
    program: programs.Program
    operands: list[Array]
    stays_integer: bool
    dst: Array

    @property
    def arrays(self) -> list[Array]:
        return [self.dst, *self.scales, *self.operands]

    @property
    def chains(self) -> int:
        """How many vectors it is best given at once."""
        operations = programs.operations(self.program)
        long = (costs.TRANSCENDENTAL - {"pow"}).intersection(operations) if len(operations) <= _SHORT_PROGRAM else ()
        return min((_CHAINS.get(name, _USUAL_CHAINS) for name in long), default=1)

    def store(self, *sums: Located, reach: int | None = None) -> None:
        """The vectors end by the column `reach`, if that is given."""
        f, extents = self.dst.f, self.dst.extents
        reach = reach or extents["n"].reach
        for bits, (_, point) in zip(self.bits(sums, reach), sums, strict=True):
            with f.when(extents["batch"].real(f, point["batch"])), f.when(extents["m"].real(f, point["m"])):
                self.dst.write(point, "n", bits, replace(extents["n"], reach=reach))

    def bits(self, sums: Sequence[Located], reach: int) -> list[Value]:
        """What is stored for each vector. The program runs once, on all of them as one."""
        lanes, operands = sums[0][0].type.lanes, [operand.within("n", reach) for operand in self.operands]

        def integers(total: Value, point: Point) -> Value:
            terms = [operand.integers(point, "n", lanes).convert("sext", "i64") for operand in operands]
            return elements.saturate(sum(terms, total.convert("sext", "i64")) if terms else total, dtypes.S32)

        if self.stays_integer:
            return [integers(*each) for each in sums]
        x = vectors.concatenate([self.scaled(*each, reach) for each in sums])
        ys = (vectors.concatenate([operand.floats(point, "n", lanes) for _, point in sums]) for operand in operands)
        x = programs.run(self.program, math, x, ys)
        return [elements.from_floats(part, self.dst.memory.dtype) for part in vectors.split(x, len(sums))]

    def scaled(self, total: Value, point: Point, reach: int) -> Value:
        """What the post-ops take."""
        x = total.to("float")
        x = x if self.gain == 1 else x * (1 / self.gain)
        for scale in self.scales:
            x = x * scale.within("n", reach).floats(point, "n", total.type.lanes)
        return x


class TileEpilogue:
    """For a register tile. If it `keeps_sums`, they always pass through memory.

    Attributes:
        inside: The tiles that end by this column get code without guards.
        takes_registers: Whether each accumulator gets its own copy of the epilogue, and never goes to memory.
    """

    def __init__(self, vector: Epilogue, grid: Grid, keeps_sums: bool) -> None:
        self.vector, self._grid, tiles, dst = vector, grid, grid.tiles, vector.dst
        self._ragged = grid.n != tiles.width
        stores_vectors = dst.maps["n"].run() >= tiles.isa.lanes and not dst.extents["n"].limits
        operations = programs.operations(vector.program)
        pays = stores_vectors and len(operations) <= _SHORT_PROGRAM and not (self._ragged and grid.k > _LONG_SUM)
        self.inside = 0 if not pays else grid.n // tiles.nr * tiles.nr if self._ragged else grid.n
        is_one_sum = grid.k <= tiles.group and not tiles.scales_groups and not keeps_sums
        is_brief = grid.k <= _SHORT_SUM and operations in ([], ["add"])
        is_cheap = len(operations) <= _FEW_OPERATIONS and _CHEAP.issuperset(operations) and tiles.arithmetic == "fma"
        is_large = grid.k <= _LONG_SUM and grid.batch * grid.m * grid.n * grid.k >= _WORTH_COPIES
        self.takes_registers = is_one_sum and self.inside > 0 and (is_brief or (is_cheap and is_large))
        along_m = dst.maps["n"].run() == 1 and dst.maps["m"].run() >= 4 and dst.bits >= 8
        guarded = any(x.limits or (axis in ("batch", "m") and x.reach > x.size) for axis, x in dst.extents.items())
        self._transposes = along_m and not guarded and tiles.mr >= 4 and grid.n >= tiles.isa.lanes

    def is_edge(self, point: Point) -> Value | None:
        """Whether the tile at `point` needs guards; None if it is the same for all."""
        if self._ragged and self.inside:
            return self.vector.dst.f.less(self.inside - self._grid.tiles.nr, point["n"])
        return None

    def from_registers(self, sums: Mapping[Cell, Value], c: Sums, point: Point, is_edge: Value | None) -> None:
        """Stores the tile's results, or leaves its sums in `c` for `from_memory` if it is at the edge."""
        f, lanes = c.base.f, c.type.lanes
        with f.when(None if is_edge is None else is_edge ^ 1):
            for (row, vector), total in sums.items():
                self.vector.store((total, _at(point, row, vector * lanes)), reach=self.inside)
        if is_edge is not None:
            with f.when(is_edge):
                for (row, vector), total in sums.items():
                    c.at(row, vector * lanes).store(total)

    def from_memory(self, c: Sums, point: Point, rows: IndexLike, is_edge: Value | None) -> None:
        f, lanes, nr = c.base.f, c.type.lanes, self._grid.tiles.nr

        def located(row: IndexLike, column: IndexLike) -> Located:
            return c.at(row, column).load(c.type), _at(point, row, column)

        if self.inside and not self.takes_registers:
            with f.when(None if is_edge is None else is_edge ^ 1):
                for cells in side_by_side(f, rows, (self._grid.tiles.mr, nr // lanes), self.vector.chains):
                    self.vector.store(*(located(row, vector * lanes) for row, vector in cells), reach=self.inside)
        if not self.inside or is_edge is not None:
            with f.when(is_edge):
                count = clipped(point["n"], nr, round_up(self._grid.n, lanes))
                if self._transposes:
                    with f.loop(0, count, lanes) as column, f.loop(0, rows, 4) as row:
                        self._four_rows(c.starting(0, column), _at(point, 0, column), row, Index.of(rows))
                    return
                with f.loop(0, rows) as row, f.loop(0, count, lanes) as column:
                    self.vector.store(located(row, column))

    def _four_rows(self, c: Sums, point: Point, row: Index, rows: Index) -> None:
        """One vector of each, stored a column at a time where they lie side by side. The last four may start early."""
        f, dst, lanes, top = c.base.f, self.vector.dst, c.type.lanes, maximum(minimum(row, rows - 4), 0)
        corner, bits = _at(point, top, 0), Type("i32", lanes)
        together = f.less(3, rows) & f.less(point["n"], self._grid.n - lanes + 1)
        for i in (1, 2, 3):
            together &= f.value(dst.offset(_at(corner, i, 0)) - dst.offset(corner)) == i
        with f.when(together):
            four = Sums(f.allocate(f"[4 x {bits}]"), lanes, bits)
            with f.loop(0, 4) as at:
                sums = c.at(top + at, 0).load(c.type)
                four.at(at, 0).store(self.vector.bits([(sums, _at(corner, at, 0))], self._grid.n)[0])
            quads = vectors.transpose_quads([four.at(i, 0).load(bits) for i in range(4)])
            for column in range(lanes):
                quad = quads[column % 4].shuffle(range(column // 4 * 4, column // 4 * 4 + 4))
                place = dst.pointer(_at(corner, 0, column))
                place.store(quad.convert("trunc", f"i{dst.bits}"))
                vectors.prefetch(place.at(LINE), 2)  # the columns are more streams than the hardware follows
        with f.when(together ^ 1), f.loop(row, minimum(row + 4, rows)) as at:
            self.vector.store((c.at(at, 0).load(c.type), _at(point, at, 0)))


def side_by_side(
    f: Function, rows: IndexLike, shape: tuple[int, int], chains: int
) -> Iterator[list[tuple[Index, int]]]:
    """A loop over a tile's first `rows`, up to `chains` vectors at a time. The last row may come twice."""
    height, width = shape
    across = max(n for n in range(1, chains + 1) if width % n == 0)
    down = ceil_div(height, ceil_div(height, chains // across)) if across == width else 1
    with f.loop(0, rows, down) as top:
        own = [minimum(top + i, Index.of(rows) - 1) if i else top for i in range(down)]
        for first in range(0, width, across):
            yield [(row, first + i) for row in own for i in range(across)]


def _at(point: Point, row: IndexLike, column: IndexLike) -> Point:
    return moved(moved(point, "m", row), "n", column)
