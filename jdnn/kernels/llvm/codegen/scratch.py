"""Where the packed operands and the partial sums of a product lie in its scratch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jdnn.kernels.llvm.codegen.arrays import Point
from jdnn.kernels.llvm.codegen.grid import Grid
from jdnn.kernels.llvm.codegen.index import Index, IndexLike
from jdnn.kernels.llvm.codegen.ir import Type, Value
from jdnn.kernels.llvm.codegen.prefetch import LINE
from jdnn.kernels.llvm.codegen.program import Task
from jdnn.kernels.llvm.plan.register_tile import CROSS_SUMS
from jdnn.kernels.llvm.plan.traits import Traits
from jdnn.layouts import ceil_div, round_up


@dataclass(frozen=True)
class RowFormat:
    """A packed row of A: `depth` values, and then the int32 sum of each `group` if it `has_sums`."""

    depth: int
    value_bytes: int
    group: int
    has_sums: bool

    @property
    def stride(self) -> int:
        """An odd number of cache lines, so that the rows of a tile fall into different sets."""
        size = self.depth * self.value_bytes + 4 * self.has_sums * ceil_div(self.depth, self.group)
        return LINE * (ceil_div(size, LINE) | 1)


@dataclass(frozen=True)
class PackedA:
    """Rows of A in scratch, from `first_row` and `first_k` on."""

    base: Value
    format: RowFormat
    first_row: Index
    first_k: Index

    def pointer(self, point: Point) -> Value:
        row, k = point["m"] - self.first_row, point["k"] - self.first_k
        return self.base.at(row * self.format.stride + k * self.format.value_bytes)

    def store(self, pointer: Value, values: Value) -> None:
        """Successive values of one row."""
        pointer.store(values)

    def sum_pointer(self, row: IndexLike, k: IndexLike) -> Value:
        """The sum of the group that begins at `k`."""
        sums = self.pointer({"m": row, "k": self.first_k + self.format.depth})
        return sums.at((k - self.first_k) // self.format.group * 4)


@dataclass(frozen=True)
class Sums:
    """Rows of C in memory, before the epilogue. `type` is that of one vector of them."""

    base: Value
    width: int
    type: Type

    def at(self, row: IndexLike, column: IndexLike) -> Value:
        return self.base.at((Index.of(row) * self.width + column) * (self.type.element_bits // 8))

    def starting(self, row: IndexLike, column: IndexLike) -> Sums:
        return replace(self, base=self.at(row, column))


class Scratch:
    """First come the regions that all workers share, and then each worker's own."""

    def __init__(
        self, task: Task, grid: Grid, arithmetic: Traits, sum_type: Type, a_depth: int, scales_per_row: int
    ) -> None:
        self._task, self._grid, self._kr, self.sum_type = task, grid, arithmetic.kr, sum_type
        self.a_depth = a_depth
        tiles, sum_bytes, splits = grid.tiles, sum_type.element_bits // 8, grid.tiles.split_k > 1
        self._whole_row = RowFormat(a_depth, arithmetic.value_bytes, tiles.group, arithmetic.needs_row_sums)
        self._strip_row = replace(self._whole_row, depth=tiles.kc)
        self._shared_rows, self._split_width = round_up(grid.m, 4), grid.n_blocks * tiles.nc
        task_rows = ceil_div(ceil_div(grid.m, tiles.mr), tiles.m_tasks) * tiles.mr
        shared = {
            "a_scales": grid.batch * grid.m * scales_per_row * 4,
            "a": grid.batch * self._shared_rows * self._whole_row.stride * (tiles.a_packing == "shared"),
            "split_k": tiles.split_k * grid.batch * grid.m * self._split_width * sum_bytes * splits,
        }
        has_column_sums = arithmetic.needs_column_sums or tiles.microkernel == CROSS_SUMS
        own = {
            "strip": round_up(tiles.strip * tiles.mr, 4) * self._strip_row.stride * (tiles.a_packing == "strips"),
            "b": tiles.kc * tiles.nc * arithmetic.value_bytes * tiles.packs_b,
            "b_scales": ceil_div(tiles.kc, tiles.group) * tiles.nc * 4 * (tiles.packs_b and tiles.scales_groups),
            "column_sums": ceil_div(tiles.kc, tiles.group) * tiles.nc * 4 * has_column_sums,
            "c": task_rows * tiles.nc * sum_bytes * (grid.k_blocks > 1 and not splits),
        }
        own_bytes = sum(round_up(size, LINE) for size in own.values())
        self._offsets, start = {}, 0
        for name, size in (*shared.items(), *own.items()):
            self._offsets[name] = task.worker * (own_bytes * (name in own)) + start
            start += round_up(size, LINE)
        self.nbytes = start + own_bytes * (tiles.workers - 1)

    def _region(self, name: str) -> Value:
        return self._task.scratch.at(self._offsets[name])

    def a_scales(self) -> Value:
        """The scales of the rows that the kernel quantizes."""
        with self._task.f.at_entry():
            return self._region("a_scales")

    def shared_a(self, batch: IndexLike) -> PackedA:
        rows = Index.of(batch) * self._shared_rows
        return PackedA(self._region("a").at(rows * self._whole_row.stride), self._whole_row, self._grid.top, Index())

    def strip_of_a(self, row: Index, k: IndexLike) -> PackedA:
        return PackedA(self._region("strip"), self._strip_row, row, Index.of(k))

    def packed_b(self, column: IndexLike, k: IndexLike) -> Value:
        """Within a block: panels NR wide, each a word for each column, word after word along K."""
        column, tiles = Index.of(column), self._grid.tiles
        words = column // tiles.nr * (tiles.kc // self._kr) + Index.of(k) // self._kr
        return self._region("b").at((words * tiles.nr + column % tiles.nr) * 4)

    def b_scales(self, column: IndexLike, k: Index) -> Value:
        """Within a block, for the group that begins at `k`: panels as in `packed_b`."""
        column, tiles = Index.of(column), self._grid.tiles
        groups = column // tiles.nr * ceil_div(tiles.kc, tiles.group) + k // tiles.group
        return self._region("b_scales").at((groups * tiles.nr + column % tiles.nr) * 4)

    def column_sums(self, column: IndexLike, k: Index) -> Value:
        """Within a block, for the group that begins at `k`."""
        tiles = self._grid.tiles
        return self._region("column_sums").at((k // tiles.group * tiles.nc + column) * 4)

    def c_of_split(self, part: IndexLike, batch: IndexLike) -> Sums:
        """All of C, over one part of a split K."""
        parts = Sums(self._region("split_k"), self._split_width, self.sum_type)
        return parts.starting((Index.of(part) * self._grid.batch + batch) * self._grid.m, 0)

    def c_of_task(self) -> Sums:
        """A task's rows of one block of columns, between the blocks along K."""
        return Sums(self._region("c"), self._grid.tiles.nc, self.sum_type)

    def c_of_tile(self) -> Sums:
        """One tile on the stack, on its way to the epilogue."""
        tiles = self._grid.tiles
        space = self._task.f.allocate(f"[{tiles.mr * tiles.vectors} x {self.sum_type}]")
        return Sums(space, tiles.nr, self.sum_type)
