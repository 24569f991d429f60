"""How a product's tiles and blocks cover it, and where their intermediate values lie in scratch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from jdnn.kernels.llvm.codegen.arrays import Point
from jdnn.kernels.llvm.codegen.factors import PackedRows
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, ceil_div, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import Value
from jdnn.kernels.llvm.codegen.operands import Operands
from jdnn.kernels.llvm.codegen.prefetch import Prefetcher
from jdnn.kernels.llvm.plan.engines import DEPTHS
from jdnn.layouts import round_up


@dataclass(frozen=True)
class Block:
    """The block of B at `corner`, `depth` values along k and `width` columns.

    Attributes:
        is_later: Whether its task has had another block of these columns; None if there is never another.
        is_last: Whether its task will have no other; None likewise.
    """

    corner: Point
    depth: Index
    width: Index
    is_later: Value | None
    is_last: Value | None
    prefetchers: list[Prefetcher]


@dataclass(frozen=True)
class Tile:
    """The register tile at `point`: `column` within its block, and the `call`-th of its task on that block."""

    point: Point
    column: Index
    rows: int
    call: Index
    packed_a: PackedRows | None


@dataclass(frozen=True)
class Totals:
    """Rows of running sums in memory."""

    base: Value
    width: int
    element_bytes: int

    def at(self, row: IndexLike, column: IndexLike) -> Value:
        return self.base.at((Index.of(row) * self.width + column) * self.element_bytes)

    def starting(self, row: IndexLike, column: IndexLike) -> Totals:
        return Totals(self.at(row, column), self.width, self.element_bytes)


def share(count: int, parts: int, part: Index) -> tuple[Index, Index]:
    """One of `parts` nearly equal ranges."""
    return (Index(), Index.of(count)) if parts == 1 else (part * count // parts, (part + 1) * count // parts)


def clipped(start: IndexLike, size: int, end: int) -> Index:
    """The length of the piece of `size` that begins at `start`, a multiple of it, and stops at `end`."""
    return Index.of(size) if end % size == 0 else minimum(end - Index.of(start), size)


class Grid:
    """The counts of tiles and blocks, and the scratch: first the regions that all share, then each worker's own."""

    def __init__(self, x: Operands) -> None:
        self.x, self.tiles = x, x.tiles
        tiles = x.tiles
        self.batch, self.m, self.n, self.k = (axis.size for axis in x.axes.values())
        self.row_tiles = ceil_div(self.m, tiles.rows)
        self.tall_tiles = self.m - self.row_tiles * (tiles.rows - 1)
        self.k_blocks, self.n_blocks = ceil_div(self.k, tiles.block_k), ceil_div(self.n, tiles.block_n)
        self.block_steps = ceil_div(min(tiles.block_k, self.k), tiles.step)
        self.splits_k = tiles.parts[2] > 1
        self._total_bytes = x.total_type.element_bits // 8
        self._shared_rows, self._part_width = round_up(self.m, 4), self.n_blocks * tiles.block_n

        task_rows = ceil_div(self.row_tiles, tiles.parts[0]) * tiles.rows
        a_row, strip_row = (PackedRows.row_bytes(tiles, k, x.needs_row_sums) for k in (x.a_depth, tiles.block_k))
        shared = {
            "a": self.batch * self._shared_rows * a_row * (tiles.a_source == "shared"),
            "parts": tiles.parts[2] * self.batch * self.m * self._part_width * self._total_bytes * self.splits_k,
        }
        own = {
            "strip": round_up(tiles.strip * tiles.rows, 4) * strip_row * (tiles.a_source == "strips"),
            "b": tiles.block_k * tiles.block_n * 4 // DEPTHS[tiles.engine] * tiles.packs_b,
            "column_sums": ceil_div(tiles.block_k, tiles.run) * tiles.block_n * 4 * (x.a_zero_point is not None),
            "totals": task_rows * tiles.block_n * self._total_bytes * (self.k_blocks > 1 and not self.splits_k),
        }
        own_bytes = sum(round_up(size, 64) for size in own.values())
        self._regions, start = {}, 0
        for name, size in (*shared.items(), *own.items()):
            self._regions[name] = x.task.worker * (own_bytes * (name in own)) + start
            start += round_up(size, 64)
        self.scratch_bytes = start + own_bytes * (tiles.workers - 1)

    def first_row(self, tile: IndexLike) -> Index:
        """The `tall_tiles` have `rows` rows, and those after them one less."""
        short = 0 if self.tall_tiles == self.row_tiles else maximum(Index.of(tile) - self.tall_tiles, 0)
        return Index.of(tile) * self.tiles.rows - short

    def heights(self, tile: Index) -> Iterator[tuple[int, Value | None]]:
        """Each height that a row tile can have, with the condition under which this one has it."""
        f, rows, tall = self.x.task.f, self.tiles.rows, self.tall_tiles
        if tall == self.row_tiles:
            yield rows, None
        else:
            yield rows, f.less(tile, tall)
            yield rows - 1, f.less(tall - 1, tile)

    def first_column(self, block: Index) -> Index:
        tiles = self.tiles
        start = block * tiles.block_n
        return minimum(start, tiles.width - tiles.block_n) if tiles.width % tiles.columns else start

    def _region(self, name: str) -> Value:
        return self.x.task.scratch.at(self._regions[name])

    def shared_a(self, batch: IndexLike) -> PackedRows:
        whole = PackedRows(self._region("a"), self.tiles, self.x.a_depth, self.x.needs_row_sums, Index(), Index())
        return PackedRows(whole.at(Index.of(batch) * self._shared_rows, 0), *whole[1:])

    def strip(self, row: Index, k: IndexLike) -> PackedRows:
        return PackedRows(
            self._region("strip"), self.tiles, self.tiles.block_k, self.x.needs_row_sums, row, Index.of(k)
        )

    def packed_b(self, column: IndexLike, k: IndexLike) -> Value:
        """Within a block: panels of the tile's width, each a word for each column, word after word along k."""
        column, tiles, depth = Index.of(column), self.tiles, DEPTHS[self.tiles.engine]
        words = column // tiles.columns * (tiles.block_k // depth) + Index.of(k) // depth
        return self._region("b").at((words * tiles.columns + column % tiles.columns) * 4)

    def column_sums(self, column: IndexLike, k: Index) -> Value:
        """Within a block, for the run that begins at `k`."""
        return self._region("column_sums").at((k // self.tiles.run * self.tiles.block_n + column) * 4)

    def part_totals(self, part: IndexLike, batch: IndexLike) -> Totals:
        """The whole result over one part of a split k."""
        parts = Totals(self._region("parts"), self._part_width, self._total_bytes)
        return parts.starting((Index.of(part) * self.batch + batch) * self.m, 0)

    def task_totals(self) -> Totals:
        """A task's rows of one block of columns, between the blocks along k."""
        return Totals(self._region("totals"), self.tiles.block_n, self._total_bytes)

    def tile_totals(self) -> Totals:
        """One tile on the stack, on its way to the epilogue."""
        space = self.x.task.f.allocate(f"[{self.tiles.rows * self.tiles.vectors} x {self.x.total_type}]")
        return Totals(space, self.tiles.columns, self._total_bytes)
