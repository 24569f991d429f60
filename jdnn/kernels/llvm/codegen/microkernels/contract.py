"""What the loop nest asks of a micro-kernel. `plan.microkernels` has what planning asks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from jdnn.kernels.llvm.codegen import lookahead
from jdnn.kernels.llvm.codegen.arithmetic.contract import Arithmetic
from jdnn.kernels.llvm.codegen.arrays import Array, Point
from jdnn.kernels.llvm.codegen.band import WindowedA
from jdnn.kernels.llvm.codegen.grid import Block, Cell, Grid, Tile
from jdnn.kernels.llvm.codegen.index import Index, IndexLike
from jdnn.kernels.llvm.codegen.ir import Function, Type, Value
from jdnn.kernels.llvm.codegen.packing import RowPacker
from jdnn.kernels.llvm.codegen.panels import StoredB
from jdnn.kernels.llvm.codegen.prefetch import Prefetcher
from jdnn.kernels.llvm.codegen.scratch import PackedA, Scratch, Sums

ReadableA = Array | PackedA | WindowedA
"""Whatever has a `pointer` to each word of A."""


@dataclass(frozen=True)
class GroupArrays:
    """What is applied to each group's sum.

    Attributes:
        packed_scale: B's among the `scales`, if it is packed with each block.
        a_zero_point, b_zero_point: Those that the arithmetic corrects for.
        fuses: Whether the last scale and the addition to C may round as one.
        prefetched: The arrays that hold a value for each group and column.
        b_offset: Times the sum of A's row and `a_scale`, it is added to the group's scaled sum.
    """

    scales: list[Array]
    packed_scale: Array | None
    a_zero_point: Array | None
    b_zero_point: Array | None
    fuses: bool
    prefetched: list[Array]
    b_offset: Array | None = None
    a_scale: Array | None = None


@dataclass(frozen=True)
class Microkernel(ABC):
    """Multiplies MR rows of A by NR columns of a block of B. Its methods emit code, in this order::

        set_up()
        for each block of B:        prefetchers(), b = pack_b()
            for each strip of A:    pack_a(), unless the plan reads A in place or packed it in an earlier phase
                for each tile:      add_to() or in_registers()
        tear_down()

    All of that runs on one thread, with no call to other code in between. `pack_a` must also work on its own.

    Attributes:
        has_register_results: Whether it has `in_registers`.
    """

    f: Function
    grid: Grid
    arithmetic: Arithmetic
    groups: GroupArrays
    scratch: Scratch
    packer: RowPacker

    has_register_results: ClassVar[bool] = False

    def set_up(self) -> None:  # noqa: B027
        """Prepares the thread, as a matrix engine configures its tiles."""

    def tear_down(self) -> None:  # noqa: B027
        """Undoes `set_up`."""

    def prefetchers(self, b: StoredB, corner: Point, k_block: Index, n_block: Index) -> list[Prefetcher]:
        """What the body is to fetch while it multiplies the block at `corner`."""
        return lookahead.for_block(self.grid, b.decoder.data, b.arithmetic.gemm.panel_width, corner, k_block, n_block)

    def pack_a(self, packed: PackedA, corner: Point, rows: IndexLike, count: IndexLike) -> None:
        """Packs `rows` rows, and `count` values along K, from `corner` on."""
        self.packer.pack(packed, corner, rows, count)

    @abstractmethod
    def pack_b(self, b: StoredB, block: Block) -> Any:
        """The block in the form in which the body takes it. The loop nest only passes that on."""

    @abstractmethod
    def add_to(self, c: Sums, a: ReadableA, b: Any, block: Block, tile: Tile) -> None:
        """The body: adds the tile's product with the block to `c`, or sets `c` if this is its first block."""

    def in_registers(self, a: ReadableA, b: Any, block: Block, tile: Tile, type: Type) -> dict[Cell, Value]:
        """The tile's product with a block that is one group without scales, as vectors of `type` along N."""
        raise NotImplementedError
