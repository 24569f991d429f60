"""Winograd's inner product (1968), on words of two int16, for a core that adds three vectors while it multiplies one.

``a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1``, for two successive words along K. The last two terms
are summed once for each row and each column, so half the multiplications become additions. Codes less their zero
points have 9 bits, and their sums fit 16. The accumulators may wrap, and come out exact.
"""

from __future__ import annotations

import math
from typing import Any

from jdnn.kernels.llvm.codegen import vectors
from jdnn.kernels.llvm.codegen.grid import Block, Cell
from jdnn.kernels.llvm.codegen.index import Index
from jdnn.kernels.llvm.codegen.ir import I32, Type, Value, Variable
from jdnn.kernels.llvm.codegen.microkernel import Accumulators, RowsOfA, steps
from jdnn.kernels.llvm.codegen.microkernels.outer_product import OuterProduct
from jdnn.kernels.llvm.codegen.panels import PackedB, StoredB


class CrossSums(OuterProduct):
    """Each block of B is packed and is one group, and a tile takes all its depth."""

    def pack_b(self, b: StoredB, block: Block) -> PackedB:
        f, tiles, packed = self.f, self.grid.tiles, super().pack_b(b, block)
        with f.loop(0, block.width, tiles.nr) as column:
            sums = [f.variable(f.value(0, self.arithmetic.accumulator_type)) for _ in range(tiles.vectors)]
            for _, columns, _ in steps(f, tiles, packed, column, (Index(), block.depth), lambda k: None):
                for total, words in zip(sums, columns, strict=True):
                    for word in range(0, tiles.step // 2, 2):
                        total.set(vectors.dot_shorts(tiles.isa, total.get(), words(word), words(word + 1)))
            for vector, total in enumerate(sums):
                self.scratch.column_sums(column + vector * tiles.isa.lanes, Index()).store(total.get())
        return packed

    def _row_sums(self, rows: int, a: RowsOfA, column: Index, k_range: tuple[Index, Index]) -> list[Value]:
        """The first tile of a block's row works them out for the others."""
        f, tiles = self.f, self.grid.tiles
        kept = f.allocate(f"[{rows} x i32]")
        count, lanes = math.gcd(a.run, tiles.step // 2), tiles.isa.lanes
        with f.when(f.less(column, 1)):
            sums = [f.variable(f.value(0, self.arithmetic.accumulator_type)) for _ in range(rows)]
            with f.loop(*k_range, 2 * count) as k:
                for row, total in enumerate(sums):
                    words = a.load(row, k, Type("i32", count))
                    words = words.shuffle([min(lane, count) for lane in range(lanes)], words.like(0))
                    total.set(vectors.dot_shorts(tiles.isa, total.get(), words, (words.view("i64") >> 32).view("i32")))
            for row, total in enumerate(sums):
                kept.store(vectors.total(total.get()), 4 * row)
        return [kept.load(I32, 4 * row).splat(lanes) for row in range(rows)]

    def along_k(self, rows: int, a: RowsOfA, b: PackedB, *rest: Any) -> Accumulators:
        (column, k_range, prefetch, _), f, tiles, isa = rest, self.f, self.grid.tiles, self.grid.tiles.isa
        of_rows, type = self._row_sums(rows, a, column, k_range), self.arithmetic.accumulator_type
        sums: dict[Cell, Variable] = {}
        for vector in range(tiles.vectors):
            start = 0 - self.scratch.column_sums(column + vector * isa.lanes, Index()).load(type)
            sums |= {(row, vector): f.variable(start - own) for row, own in enumerate(of_rows)}
        for k, columns, _ in steps(f, tiles, b, column, k_range, prefetch):
            for word in range(0, tiles.step // 2, 2):
                pairs = [[words(word + i).view("i16") for i in (0, 1)] for words in columns]
                for row in range(rows):
                    a0, a1 = (a.load(row, k + 2 * (word + i), I32).splat(isa.lanes).view("i16") for i in (0, 1))
                    for vector, (b0, b1) in enumerate(pairs):
                        total = sums[row, vector]
                        total.set(vectors.pinned(isa, vectors.dot_shorts(isa, total.get(), a0 + b1, a1 + b0)))
        return [sums]
