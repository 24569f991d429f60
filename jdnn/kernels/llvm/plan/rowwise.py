"""Plans a `Rowwise`: its passes over a row, what they keep, and how the rows are divided among tasks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from jdnn.core.programs import DRAWS, REDUCTIONS, Argument
from jdnn.kernels import costs
from jdnn.kernels.llvm.plan import threads
from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.traits import ArithmeticFor
from jdnn.kernels.problem import Allocation, Plan, Recurrence, Rowwise
from jdnn.layouts import ceil_div, round_up

_SHORTEST_SHARE, _LONGEST_SHARE = 128, 1 << 14
_ROWS_FOR_SUMS = 64
"""Those that pay for clearing a task's sums across rows, and for adding them to the others."""


@dataclass(frozen=True)
class RowwiseTiles:
    """
    Attributes:
        kept: The instructions whose values a pass leaves in scratch for the later ones.
        idle: The threads that the work could employ, but for which there is no row.
        parts: Among how many tasks each row is divided.
    """

    isa: Isa
    tasks: int
    workers: int
    kept: tuple[int, ...]
    idle: int
    parts: int = 1

    def __str__(self) -> str:
        return f"{self.isa.name}, tasks {self.tasks}"


@dataclass(frozen=True)
class RecurrenceTiles(RowwiseTiles):
    """Its tasks divide the rows of one step."""


@dataclass(frozen=True)
class AllocationTiles:
    isa: Isa

    def __str__(self) -> str:
        return "not cleared"


class Schedule(NamedTuple):
    """
    Attributes:
        varying: The values that differ along a row.
        depths: For each value, the passes that must come before it.
        passes: The varying instructions that each pass computes. The last pass stores.
    """

    varying: set[Argument]
    depths: dict[Argument, int]
    passes: list[set[int]]


def schedule(problem: Rowwise, kept: Collection[int] = ()) -> Schedule:
    program = problem.program
    depths: dict[Argument, int] = {f"y{i}": 0 for i in range(len(problem.inputs))}
    varying: set[Argument] = {f"y{i}" for i, memory in enumerate(problem.inputs) if problem.is_along_row(memory)}
    wanted: dict[int, list[Argument]] = {}
    for number, (name, *arguments) in enumerate(program):
        depths[number] = max(depths.get(a, 0) for a in arguments) + (name in REDUCTIONS)
        if name in REDUCTIONS:
            wanted.setdefault(depths[number], []).extend(arguments)
        elif name in DRAWS or not varying.isdisjoint(arguments):
            varying.add(number)
    passes: list[set[int]] = []
    for waiting in (*(wanted[depth] for depth in sorted(wanted)), list[Argument](problem.registers)):
        computed, ready = set[int](), {number for earlier in passes for number in earlier if number in kept}
        while waiting:
            if isinstance(x := waiting.pop(), int) and x in varying and x not in computed and x not in ready:
                computed.add(x)
                waiting += program[x][1:]
        passes.append(computed)
    return Schedule(varying, depths, passes)


def _kept(problem: Rowwise, machine: Machine) -> tuple[int, ...]:
    """The dear values that two passes would compute, if their rows stay in L2."""
    counts = Counter(number for own in schedule(problem).passes for number in own)
    kept = sorted(
        i for i, count in counts.items() if count > 1 and problem.program[i][0] in {*costs.TRANSCENDENTAL, "div"}
    )
    return tuple(kept[: machine.l2 // 2 // (4 * problem.sizes[-1])])


def _is_worth_cutting(problem: Rowwise) -> bool:
    """Whether each element is computed by itself, and from random bits, as the noise for one row of logits is."""
    is_elementwise = all(problem.is_along_row(memory) and not problem.is_summed(memory) for memory in problem.results)
    return problem.has_draws and is_elementwise and len(schedule(problem).passes) == 1


def plan(problem: Rowwise, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Plan:
    rows, wanted = problem.rows, threads.ROWWISE.workers(problem.rows * problem.sizes[-1], machine)
    if rows < wanted and _is_worth_cutting(problem):
        parts = threads.ROWWISE.tasks(wanted, rows)
        return Plan(problem, RowwiseTiles(isa, rows * parts, wanted, (), 0, parts))
    workers = min(rows, wanted)
    tasks = min(rows, threads.ROWWISE.tasks(workers))
    if any(map(problem.is_summed, problem.results)):
        tasks = max(workers, min(tasks, rows // _ROWS_FOR_SUMS // workers * workers))
    tasks = tasks if tasks < problem.groups else round_up(tasks, problem.groups)
    return Plan(problem, RowwiseTiles(isa, tasks, workers, _kept(problem, machine), wanted - workers))


def plan_recurrence(problem: Recurrence, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Plan:
    """A task's share of a step is long enough to stream, and to hide the wait for the step before; it fits in L2."""
    rows, n = problem.rows // problem.sizes[0], problem.sizes[-1]
    most = max(1, rows * n // _SHORTEST_SHARE)
    workers = min(most, threads.ROWWISE.workers(problem.rows * n, machine))
    tasks = max(workers, min(most // 8, threads.ROWWISE.tasks(workers)), ceil_div(rows * n, _LONGEST_SHARE))
    parts = max(1, tasks // rows)
    return Plan(problem, RecurrenceTiles(isa, min(rows, tasks) * parts, workers, (), 0, parts))


def plan_allocation(problem: Allocation, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Plan:
    return Plan(problem, AllocationTiles(isa))
