"""The outer product for `BytePairs`, which is exact only if B has the headroom that its format claims.

That claim is about values, and nothing keeps a user from changing those. So each block of B is checked as it arrives,
and one that fails takes a slower loop that is exact for any codes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from jdnn.core.codes import HEADROOM_SUM
from jdnn.kernels.llvm.codegen import vectors
from jdnn.kernels.llvm.codegen.arithmetic.integers import SingleBytes
from jdnn.kernels.llvm.codegen.grid import Block
from jdnn.kernels.llvm.codegen.index import Index
from jdnn.kernels.llvm.codegen.ir import Type, Value
from jdnn.kernels.llvm.codegen.microkernel import Accumulators, RowsOfA, microkernel, steps
from jdnn.kernels.llvm.codegen.microkernels.outer_product import OuterProduct
from jdnn.kernels.llvm.codegen.panels import PackedB, StoredB


class CheckedB(NamedTuple):
    block: StoredB | PackedB
    has_headroom: Value


class PairSums(OuterProduct):
    def pack_b(self, b: StoredB, block: Block) -> CheckedB:
        packed = super().pack_b(b, block)
        return CheckedB(packed, self._has_headroom(packed, block))

    def _has_headroom(self, b: StoredB | PackedB, block: Block) -> Value:
        """For each step, sums the positive and the negative codes that meet in one 16-bit lane."""
        f, tiles = self.f, self.grid.tiles
        largest = f.variable(f.value(0, Type("i16", 2 * tiles.isa.lanes)))
        with f.loop(0, block.width, tiles.nr) as column:
            for _, columns, _ in steps(f, tiles, b, column, (Index(), block.depth), lambda k: None):
                sums = []
                for words in columns:
                    codes = [words(number).view("i8") for number in b.order(tiles.step)]
                    positive = [x.intrinsic("smax", 0) for x in codes]
                    for total, *rest in (positive, [p - x for p, x in zip(positive, codes, strict=True)]):
                        for magnitude in rest:
                            total = total.intrinsic("uadd.sat", magnitude)
                        sums.append(vectors.dot_byte_pairs(tiles.isa, total, total.like(1), False))
                for total in sums:
                    largest.set(largest.get().intrinsic("smax", total))
        return vectors.largest(largest.get()) <= HEADROOM_SUM

    def along_k(self, rows: int, a: RowsOfA, b: CheckedB, *rest: Any) -> Accumulators:
        f, tiles, quick = self.f, self.grid.tiles, self.arithmetic
        zero = f.value(0, quick.accumulator_type)
        sums = {(row, vector): f.variable(zero) for row in range(rows) for vector in range(tiles.vectors)}
        slow = SingleBytes(quick.gemm, quick.isa), replace(tiles, step=quick.kr, unroll=1)
        for condition, (arithmetic, shape) in ((b.has_headroom, (quick, tiles)), (b.has_headroom ^ 1, slow)):
            with f.when(condition):
                (found,) = microkernel(f, arithmetic, shape, rows, a, b.block, *rest)
                for cell, total in sums.items():
                    total.set(found[cell].get())
        return [sums]
