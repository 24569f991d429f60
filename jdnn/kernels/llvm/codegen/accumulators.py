"""The register tile: one accumulator for each row and each vector of columns, and the engines' multiply-add."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from jdnn.kernels.llvm.codegen import vectors
from jdnn.kernels.llvm.codegen.ir import Function, Type, Value, Variable
from jdnn.kernels.llvm.plan.tiling import Tiles

Cell = tuple[int, int]
"""A row and a vector of the tile."""

Words = Iterable[tuple[int, list[Value]]]
"""A step's words of B for some neighbouring vectors of the tile: each one's number, and those vectors."""


class Accumulators:
    """Starts at zero. A tile too small to hide the multiply-add's latency alternates between two sets."""

    def __init__(self, f: Function, tiles: Tiles, rows: int, a_is_signed: bool) -> None:
        self.tiles, self.rows, self.a_is_signed = tiles, rows, a_is_signed
        self.type = Type("i32" if tiles.engine.startswith("int") else "float", tiles.isa.lanes)
        self.cells = [(row, vector) for row in range(rows) for vector in range(tiles.vectors)]
        latency_bound = tiles.engine not in ("int16", "int4") and len(self.cells) <= tiles.isa.registers // 8
        sets = 2 if latency_bound else 1
        self._sets = [{cell: Variable(f.value(0, self.type)) for cell in self.cells} for _ in range(sets)]

    def add(self, a_word: Callable[[int, int], Value], first: int, b_words: Words) -> None:
        """Adds one step for the vectors from `first` on. ``a_word(row, number)`` gives A's words."""
        isa = self.tiles.isa
        values = [{cell: variable.get() for cell, variable in variables.items()} for variables in self._sets]
        # A 16-bit sum holds so many pairs of products of a byte and a 4-bit code.
        shorts: dict[Cell, Value] = {}
        room = 8 if self.a_is_signed else 4

        def widen() -> None:
            for cell, short in shorts.items():
                values[0][cell] = vectors.dot_shorts(isa, values[0][cell], short, short.like(1))
            shorts.clear()

        for count, (number, columns) in enumerate(b_words):
            sums = values[count % len(values)]
            for row in range(self.rows):
                a = a_word(row, number)
                for vector, b in enumerate(columns, first):
                    cell = row, vector
                    if self.tiles.engine == "int4":
                        pairs = vectors.dot_byte_pairs(isa, a, b, self.a_is_signed)
                        shorts[cell] = vectors.pinned(isa, shorts[cell] + pairs if cell in shorts else pairs)
                    else:
                        sums[cell] = vectors.pinned(isa, self._multiply_add(sums[cell], a, b))
            if (count + 1) % room == 0:
                widen()
        widen()
        for variables, sums in zip(self._sets, values, strict=True):
            for cell, variable in variables.items():
                variable.set(sums[cell])

    def _multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        isa, engine = self.tiles.isa, self.tiles.engine
        if engine == "fma":
            return a.view("float").intrinsic("fma", b.view("float"), total)
        if engine == "bf16":
            return vectors.dot_bfloats(isa, total, a, b)
        if engine == "int16":
            return vectors.dot_shorts(isa, total, a, b)
        return vectors.dot_bytes(isa, total, a, b, self.a_is_signed)

    def __getitem__(self, cell: Cell) -> Value:
        first, *others = (variables[cell].get() for variables in self._sets)
        return sum(others, first)
