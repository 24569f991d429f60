"""Plans a `Rowwise`: its rows are divided among tasks."""

from __future__ import annotations

from dataclasses import dataclass

from jdnn.kernels.llvm.plan import threads
from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.traits import ArithmeticFor
from jdnn.kernels.problem import Plan, Rowwise


@dataclass(frozen=True)
class RowwiseTiles:
    isa: Isa
    tasks: int
    workers: int

    def __str__(self) -> str:
        return f"{self.isa.name}, tasks {self.tasks}"


def plan(problem: Rowwise, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Plan:
    rows = problem.rows
    workers = min(rows, threads.ROWWISE.workers(rows * problem.sizes[-1], machine))
    tasks = min(rows, threads.ROWWISE.tasks(workers))
    return Plan(problem, RowwiseTiles(isa, tasks, workers))
