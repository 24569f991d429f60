"""Plans a `Rowwise`: its rows are dealt out to tasks."""

from __future__ import annotations

from dataclasses import dataclass

from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.traits import ArithmeticFor
from jdnn.kernels.problem import Plan, Rowwise

_VALUES_PER_THREAD = 1 << 13
_TASKS_PER_WORKER = 4


@dataclass(frozen=True)
class RowwiseTiles:
    isa: Isa
    tasks: int
    workers: int

    def __str__(self) -> str:
        return f"{self.isa.name}, tasks {self.tasks}"


def plan(problem: Rowwise, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Plan:
    rows = problem.rows
    workers = max(1, min(machine.threads, rows, rows * problem.sizes[-1] // _VALUES_PER_THREAD))
    tasks = min(rows, _TASKS_PER_WORKER * workers if workers > 1 else 1)
    return Plan(problem, RowwiseTiles(isa, tasks, workers))
