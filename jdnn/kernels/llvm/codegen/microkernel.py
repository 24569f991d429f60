"""The micro-kernel: the K loop over an MR x NR tile of accumulators, which stay in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from jdnn.kernels.llvm.codegen.arithmetic.contract import Arithmetic, Sum
from jdnn.kernels.llvm.codegen.grid import Cell
from jdnn.kernels.llvm.codegen.index import Index
from jdnn.kernels.llvm.codegen.ir import Function, Value, Variable
from jdnn.kernels.llvm.codegen.panels import OperandB
from jdnn.kernels.llvm.plan.isa import Isa

T = TypeVar("T")

Accumulators = Sequence[dict[Cell, Variable]]
"""One set, or two that take turns where the tile is too small to hide the multiply-add's latency."""


class TileShape(Protocol):
    """What the micro-kernel asks of a plan; `RegisterTile` says what each is."""

    @property
    def isa(self) -> Isa: ...
    @property
    def vectors(self) -> int: ...
    @property
    def step(self) -> int: ...
    @property
    def unroll(self) -> int: ...


def microkernel(
    f: Function,
    arithmetic: Arithmetic,
    tiles: TileShape,
    rows: int,
    a_word: Callable[[int, Index], Value],
    b: OperandB,
    column: Index,
    k_range: tuple[Index, Index],
    prefetch: Callable[[Index], None] = lambda k: None,
    initial: Callable[[int], Value] | None = None,
) -> Accumulators:
    """Multiplies `rows` rows of A by the NR columns of B from `column` on, over `k_range` of the block.

    ``a_word(row, k)`` gives a word of A in every lane. Python's ``for`` unrolls, and ``f.loop`` is a loop in the code.
    ``initial(row)`` is what a row's sums start from, if that is not zero.
    """
    cells = [(row, vector) for row in range(rows) for vector in range(tiles.vectors)]
    columns = [column + vector * tiles.isa.lanes for vector in range(tiles.vectors)]
    sets = 2 if arithmetic.is_latency_bound and len(cells) <= tiles.isa.registers // 8 else 1
    accumulators = [{cell: f.variable(f.value(0, arithmetic.accumulator_type)) for cell in cells} for _ in range(sets)]
    if initial is not None:
        for (row, _), variable in accumulators[0].items():
            variable.set(initial(row))

    def step(readers: Sequence[OperandB], k: Index) -> None:
        prefetch(k)
        b_words = [reader.words(at, k) for reader, at in zip(readers, columns, strict=True)]
        sums = [{cell: Sum(variable.get()) for cell, variable in held.items()} for held in accumulators]
        for vectors in _batched(range(tiles.vectors), b.side_by_side):
            for words in _batched(b.order(tiles.step), arithmetic.pending_words):
                for turn, word in enumerate(words):
                    c = sums[turn % sets]
                    b_vectors = {vector: b_words[vector](word) for vector in vectors}  # load B
                    for row in range(rows):
                        a = a_word(row, k + word * arithmetic.kr)  # broadcast A
                        for vector in vectors:
                            c[row, vector] = arithmetic.multiply_add(c[row, vector], a, b_vectors[vector])
                sums = [{cell: arithmetic.settle(total) for cell, total in c.items()} for c in sums]
        for held, c in zip(accumulators, sums, strict=True):
            for cell, variable in held.items():
                variable.set(c[cell].held)

    for stretch in b.stretches(*k_range):  # the inside of B, and then its edge
        with f.when(f.less(stretch.start, stretch.end) if stretch.may_be_empty else None):
            readers = [stretch.b.for_group(at, k_range[0]) for at in columns]
            for start, end, trip in _unrolled(stretch.start, stretch.end, tiles):
                with f.loop(start, end, trip) as k:  # the K loop
                    for offset in range(0, trip, tiles.step):
                        step(readers, k + offset)
    return accumulators


def total(accumulators: Accumulators, cell: Cell) -> Value:
    first, *others = (held[cell].get() for held in accumulators)
    return sum(others, first)


def _batched(items: Sequence[T], size: int | None) -> list[Sequence[T]]:
    return [items[i : i + size] for i in range(0, len(items), size)] if size else [items]


def _unrolled(start: Index, end: Index, tiles: TileShape) -> list[tuple[Index, Index, int]]:
    """A range in trips of several steps, and the rest in single steps."""
    trip = tiles.step * tiles.unroll
    if trip == tiles.step:
        return [(start, end, trip)]
    middle = start + (end - start) // trip * trip
    return [(start, middle, trip), (middle, end, tiles.step)]
