"""How a product's blocks and register tiles cover it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from jdnn.kernels.llvm.codegen import index
from jdnn.kernels.llvm.codegen.arrays import Point
from jdnn.kernels.llvm.codegen.index import Index, IndexLike, maximum, minimum
from jdnn.kernels.llvm.codegen.ir import Function, Value
from jdnn.kernels.llvm.codegen.prefetch import Prefetcher
from jdnn.kernels.llvm.plan.blocking import Tiles
from jdnn.layouts import ceil_div, round_up

Cell = tuple[int, int]
"""One accumulator: a row and a vector of the register tile."""


@dataclass(frozen=True)
class Block:
    """The block of B at `corner`: `depth` values along K, at most KC, and `width` columns, at most NC.

    Attributes:
        is_later: Whether its task has had another block of these columns; None if there is never another.
        is_last: Whether its task will have no other; None likewise.
        prefetchers: What to fetch, share by share, while the block is multiplied.
    """

    corner: Point
    depth: Index
    width: Index
    is_later: Value | None
    is_last: Value | None
    prefetchers: list[Prefetcher]


@dataclass(frozen=True)
class Tile:
    """The register tile at `point`: at `column` within its block, and the `number`-th of its task on that block."""

    point: Point
    column: Index
    rows: int
    number: Index


class Share(NamedTuple):
    """A task's work: one index of the batch, and ranges of row tiles, of blocks along N and of blocks along K."""

    batch: Index
    row_tiles: tuple[Index, Index]
    n_blocks: tuple[Index, Index]
    k_blocks: tuple[Index, Index]
    k_part: Index


class Grid:
    """The sizes of a GEMM, and the counts of its tiles and blocks.

    Attributes:
        top: Its first row in the arrays.
        has_short_groups: Whether a block may end within one of the `Tiles.group`s along K.
    """

    def __init__(self, sizes: tuple[int, int, int, int], tiles: Tiles) -> None:
        self.batch, self.m, self.n, self.k = sizes
        self.tiles = tiles
        self.row_tiles = ceil_div(self.m, tiles.mr)
        self.tall_tiles = self.m // tiles.mr if tiles.row_unit > 1 else self.m - self.row_tiles * (tiles.mr - 1)
        self.k_blocks, self.n_blocks = ceil_div(self.k, tiles.kc), ceil_div(self.n, tiles.nc)
        self.block_steps = ceil_div(min(tiles.kc, self.k), tiles.step)
        self.padded_k = round_up(self.k, tiles.step)
        self.top, self.has_short_groups = Index(), math.gcd(self.padded_k, tiles.kc) % tiles.group != 0
        self.tasks = self.batch * tiles.m_tasks * tiles.n_tasks * tiles.split_k

    def share(self, task: Index) -> Share:
        m_tasks, n_tasks, split_k = self.tiles.m_tasks, self.tiles.n_tasks, self.tiles.split_k
        if self.tiles.a_packing == "band" and self.batch > 1:  # a convolution's groups share their pixels' lines
            task = task % self.batch * (self.tasks // self.batch) + task // self.batch
        k_part, n_part, m_part = task % split_k, task // split_k % n_tasks, task // (split_k * n_tasks) % m_tasks
        return Share(
            task // (m_tasks * n_tasks * split_k) if self.batch > 1 else Index(),
            index.share(self.row_tiles, m_tasks, m_part),
            index.share(self.n_blocks, n_tasks, n_part),
            index.share(self.k_blocks, split_k, k_part),
            k_part,
        )

    def first_row(self, tile: IndexLike) -> Index:
        """The `tall_tiles` have MR rows, and those after them one less; or under a `row_unit`, one has the rest."""
        if self.tiles.row_unit > 1 and self.tall_tiles < self.row_tiles:
            return minimum(Index.of(tile) * self.tiles.mr, self.m)
        short = 0 if self.tall_tiles == self.row_tiles else maximum(Index.of(tile) - self.tall_tiles, 0)
        return Index.of(tile) * self.tiles.mr - short

    @property
    def heights(self) -> tuple[int, ...]:
        """The rows that a tile can have."""
        low = self.m % self.tiles.mr if self.tiles.row_unit > 1 else self.tiles.mr - 1
        return (self.tiles.mr,) if self.tall_tiles == self.row_tiles else (self.tiles.mr, low)

    def has_height(self, f: Function, tile: Index, rows: int) -> Value | None:
        if self.tall_tiles == self.row_tiles:
            return None
        return f.less(tile, self.tall_tiles) if rows == self.tiles.mr else f.less(self.tall_tiles - 1, tile)

    def turn(self, tile: Index) -> Index:
        """Which of the `row_tiles` of a task's block this one counts as, when they share out the prefetching."""
        return tile

    def k_range(self, block: Index) -> tuple[Index, Index]:
        """Where a block starts along K, and its depth."""
        first = block * self.tiles.kc
        return first, index.clipped(first, self.tiles.kc, self.padded_k)

    def first_column(self, block: Index) -> Index:
        tiles = self.tiles
        start = block * tiles.nc
        return minimum(start, tiles.width - tiles.nc) if tiles.width % tiles.nr else start
