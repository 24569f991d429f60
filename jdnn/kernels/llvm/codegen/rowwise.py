"""The CPU kernel of a `Rowwise`. Each row is passed over once for each depth of reductions, and once to store.

Nothing but a row's reductions is kept from one pass to the next: the row is still in L1, and the rest is computed anew.
Sums over all rows are kept for each task, and added up in order when all have ended.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from jdnn.core import programs
from jdnn.core.programs import REDUCTIONS, Argument
from jdnn.kernels.addressing import fold
from jdnn.kernels.llvm.codegen import elements, math, vectors
from jdnn.kernels.llvm.codegen.arrays import Array, Extent, Point
from jdnn.kernels.llvm.codegen.index import Index, share
from jdnn.kernels.llvm.codegen.ir import Function, Type, Value
from jdnn.kernels.llvm.codegen.prefetch import LINE
from jdnn.kernels.llvm.codegen.program import Program, Task
from jdnn.kernels.llvm.plan.rowwise import RowwiseTiles
from jdnn.kernels.problem import RESULT, Memory, Rowwise
from jdnn.layouts import Layout, round_up

_COMBINED = {"row_sum": (0.0, operator.add), "row_max": (-float("inf"), math.maximum)}
_SIDE_BY_SIDE = 2
"""So many vectors go through the program together, so that one's latency hides the other's."""
_RUN = 1024
"""A long row is summed so many values at a time, or the rounding errors would grow with its length."""

Tile = Callable[[Argument], Value]


def _along_row(f: Function, n: int, lanes: int, body: Callable[[Index, int, Extent], None]) -> None:
    """Calls `body` with a column, a count of lanes and the extent that the loop reaches."""
    wide = lanes * _SIDE_BY_SIDE
    stretches = (
        (0, n - n % wide, wide),
        (n - n % wide, n - n % lanes, lanes),
        (n - n % lanes, round_up(n, lanes), lanes),
    )
    for start, end, width in stretches:
        if start < end:
            with f.loop(start, end, width) as column:
                body(column, width, Extent(n, end))


class _Row:
    """The values of the program in one row.

    Attributes:
        depths: For each value, the passes that must come before it.
        uniform: The values that are the same all along the row, in every lane, once they are known.
    """

    def __init__(self, problem: Rowwise, inputs: Sequence[Array], index: Index, lanes: int) -> None:
        self.problem, self.index, self.lanes, self.f = problem, index, lanes, inputs[0].f
        self.inputs: dict[Argument, Array] = {f"y{i}": array for i, array in enumerate(inputs)}
        self.varying = {name for name, array in self.inputs.items() if problem.is_along_row(array.memory)}
        self.depths: dict[Argument, int] = dict.fromkeys(self.inputs, 0)
        self.uniform: dict[Argument, Value] = {}
        for number, (name, *arguments) in enumerate(problem.program):
            self.depths[number] = max(self.depths.get(a, 0) for a in arguments) + (name in REDUCTIONS)
            if name not in REDUCTIONS and not self.varying.isdisjoint(arguments):
                self.varying.add(number)

    def settle(self, depth: int) -> None:
        """Computes what is the same all along the row, and known after so many passes."""
        tile = self.tiles(Index(), self.lanes, Extent(1, 1))
        for name, own in self.depths.items():
            if own == depth and name not in self.varying:
                self.uniform[name] = tile(name)

    def tiles(self, column: Index, lanes: int, extent: Extent) -> Tile:
        @functools.cache
        def tile(argument: Argument) -> Value:
            if argument in self.uniform:
                return self.uniform[argument].shuffle([0] * lanes)
            if argument in self.inputs:
                return self.inputs[argument].within("n", extent.reach).floats(self.point(column), "n", lanes)
            if isinstance(argument, str):
                return self.f.value(float(argument), Type("float", lanes))
            return programs.operate(self.problem.program[argument], math, tile)

        return tile

    def point(self, column: Index) -> Point:
        return {"row": self.index, "n": column}

    def reduce(self, numbers: Sequence[int]) -> None:
        """One pass, for reductions of one depth."""
        f, program, wide = self.f, self.problem.program, Type("float", self.lanes * _SIDE_BY_SIDE)
        totals, earlier = (
            {i: f.variable(f.value(_COMBINED[program[i][0]][0], wide)) for i in numbers} for _ in range(2)
        )

        def add(column: Index, lanes: int, extent: Extent) -> None:
            tile, real = self.tiles(column, lanes, extent), extent.real(f, column, lanes)
            if self.problem.sizes[-1] > _RUN:
                with f.when(f.less(column % _RUN, 1)):
                    for number, total in totals.items():
                        neutral, combine = _COMBINED[program[number][0]]
                        earlier[number].set(combine(earlier[number].get(), total.get()))
                        total.set(f.value(neutral, wide))
            for number, total in totals.items():
                (neutral, combine), x = _COMBINED[program[number][0]], tile(program[number][1])
                x = x if real is None else real.select(x, neutral)
                total.set(combine(total.get(), x.shuffle([min(i, lanes) for i in range(wide.lanes)], x.like(neutral))))

        _along_row(f, self.problem.sizes[-1], self.lanes, add)
        for number, total in totals.items():
            combine = _COMBINED[program[number][0]][1]
            whole = combine(earlier[number].get(), total.get()) if self.problem.sizes[-1] > _RUN else total.get()
            parts = (whole.shuffle(range(i, i + self.lanes)) for i in range(0, wide.lanes, self.lanes))
            self.uniform[number] = vectors.across(functools.reduce(combine, parts), combine)


def _write(dst: Array, point: Point, x: Value, extent: Extent) -> None:
    dst.write(point, "n", elements.from_floats(x, dst.memory.dtype), extent)


def _compute(row: _Row, results: Sequence[tuple[Array, int]], sums: dict[Memory, Value]) -> None:
    """One row. `sums` are the task's, over its rows so far."""
    problem = row.problem
    row.settle(0)
    for depth in range(1, max(row.depths.values()) + 1):
        row.reduce([i for i, (name, *_) in enumerate(problem.program) if name in REDUCTIONS and row.depths[i] == depth])
        row.settle(depth)

    def store(column: Index, lanes: int, extent: Extent) -> None:
        tile = row.tiles(column, lanes, extent)
        for dst, x in [(dst, tile(number)) for dst, number in results if problem.is_along_row(dst.memory)]:
            if dst.memory in sums:
                sums[dst.memory].store(sums[dst.memory].load(x.type, column * 4) + x, column * 4)
            else:
                _write(dst, row.point(column), x, extent)

    _along_row(row.f, problem.sizes[-1], row.lanes, store)
    for dst, number in results:
        if not problem.is_along_row(dst.memory):
            bits = elements.from_floats(row.uniform[number], dst.memory.dtype).lane(0)
            dst.pointer(row.point(Index())).store(bits.convert("trunc", f"i{dst.bits}"))


def _arrays(task: Task, problem: Rowwise, lanes: int) -> list[Array]:
    sizes, dims = problem.sizes, tuple(range(len(problem.sizes)))
    whole = replace(
        problem.results[0], shape=sizes, layout=Layout.plain(len(sizes)), dims=dims, groups=(1,) * len(dims)
    )
    axes = {"row": fold(dims[:-1], sizes, whole), "n": fold(dims[-1:], sizes, whole)}
    extents = {"row": Extent(problem.rows, problem.rows), "n": Extent(sizes[-1], round_up(sizes[-1], lanes))}
    return [
        Array(task.buffer(memory.slot), memory, {name: axis.map(memory) for name, axis in axes.items()}, extents)
        for memory in problem.memories
    ]


def generate(problem: Rowwise, tiles: RowwiseTiles) -> Program:
    assert problem.results[-1].slot == RESULT
    task, n, lanes = Task(len(problem.memories) - 1, tiles.isa), problem.sizes[-1], tiles.isa.lanes
    f, arrays, type = task.f, _arrays(task, problem, lanes), Type("float", lanes)
    inputs, results = arrays[: len(problem.inputs)], arrays[len(problem.inputs) :]
    summed, stride = [dst for dst in results if problem.is_summed(dst.memory)], round_up(4 * n, LINE)

    def sums_of(number: Index) -> dict[Memory, Value]:
        return {dst.memory: task.scratch.at((number * len(summed) + i) * stride) for i, dst in enumerate(summed)}

    def add_up(column: Index, lanes: int, extent: Extent) -> None:
        for dst in summed:
            total = f.variable(f.value(0, Type("float", lanes)))
            with f.loop(0, tiles.tasks) as number:
                total.set(total.get() + sums_of(number)[dst.memory].load(total.type, column * 4))
            _write(dst, {"n": column}, total.get(), extent)

    if summed:
        with f.when(f.less(tiles.tasks - 1, task.index)):
            _along_row(f, n, lanes, add_up)
            f.ret()
    sums = sums_of(task.index)
    for start in sums.values():
        with f.loop(0, n, lanes) as column:
            start.store(f.value(0, type), column * 4)
    with f.loop(*share(problem.rows, tiles.tasks, task.index)) as index:
        _compute(_Row(problem, inputs, index, lanes), list(zip(results, problem.registers, strict=True)), sums)
    return Program(task.module, (0, tiles.tasks, int(bool(summed))), tiles.workers, tiles.tasks * len(summed) * stride)
