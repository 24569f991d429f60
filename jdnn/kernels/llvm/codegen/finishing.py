"""Takes a register tile's totals through the epilogue, with as few copies of its code as speed allows.

The shorter the sum, the more the epilogue weighs. So the tiles inside the result get code without guards, and the one
at its edge a loop that serves any shape.
"""

from __future__ import annotations

from collections.abc import Sequence

from jdnn.kernels.llvm.codegen.accumulators import Cell
from jdnn.kernels.llvm.codegen.arrays import Point, moved
from jdnn.kernels.llvm.codegen.grid import Grid, Totals, clipped
from jdnn.kernels.llvm.codegen.index import IndexLike
from jdnn.kernels.llvm.codegen.ir import Value
from jdnn.layouts import round_up

_SHORT_SUM = 128
"""Up to so many terms, the totals' trip through memory shows in the time."""
_LONG_SUM = 512
"""Beyond so many, a second copy of the epilogue for a ragged result is not worth building."""


class Finisher:
    """For the tile at `point`, whose place in memory is `totals`.

    Attributes:
        whole: The tiles that end by this column get code without guards.
        is_edge: Whether this tile does not; None if it is the same for all.
        takes_registers: Whether each accumulator gets its own copy of the epilogue, and never goes to memory.
    """

    def __init__(self, grid: Grid, point: Point, totals: Totals) -> None:
        self.grid, self.point, self.totals, self.x, self.f = grid, point, totals, grid.x, grid.x.task.f
        x, tiles, steps = self.x, grid.tiles, grid.x.problem.steps
        self.lanes, ragged = tiles.isa.lanes, grid.n != tiles.width
        stores_vectors = x.dst.maps["n"].run() >= self.lanes and not x.view.n.limits
        pays = stores_vectors and len(steps) <= 4 and not (ragged and grid.k > _LONG_SUM)
        inside = grid.n // tiles.columns * tiles.columns if ragged else grid.n
        self.whole = inside if pays else 0
        self.is_edge = self.f.less(self.whole - tiles.columns, point["n"]) if ragged and self.whole else None
        short = grid.k <= min(_SHORT_SUM, tiles.run) and not x.run_scales and tiles.b_source != "dots"
        self.takes_registers = short and self.whole > 0 and all(step.name == "bias" for step in steps)

    def from_registers(self, totals: Sequence[tuple[Cell, Value]]) -> None:
        """Finishes the tile, or leaves it in memory for `from_memory` if it is at the edge."""
        with self.f.when(self._is_inside):
            for (row, vector), total in totals:
                self.x.finish(total, self._at(row, vector * self.lanes), self.whole)
        if self.is_edge is not None:
            with self.f.when(self.is_edge):
                for (row, vector), total in totals:
                    self.totals.at(row, vector * self.lanes).store(total)

    def from_memory(self, rows: IndexLike) -> None:
        f, columns = self.f, self.grid.tiles.columns
        if self.whole and not self.takes_registers:
            with f.when(self._is_inside), f.loop(0, rows) as row:
                for first in range(0, columns, self.lanes):
                    self._finish(row, first, self.whole)
        if not self.whole or self.is_edge is not None:
            with f.when(self.is_edge):
                count = clipped(self.point["n"], columns, round_up(self.grid.n, self.lanes))
                with f.loop(0, rows) as row, f.loop(0, count, self.lanes) as column:
                    self._finish(row, column, None)

    @property
    def _is_inside(self) -> Value | None:
        return None if self.is_edge is None else self.is_edge ^ 1

    def _at(self, row: IndexLike, column: IndexLike) -> Point:
        return moved(moved(self.point, "m", row), "n", column)

    def _finish(self, row: IndexLike, column: IndexLike, reach: int | None) -> None:
        self.x.finish(self.totals.at(row, column).load(self.x.total_type), self._at(row, column), reach)
