"""Estimated seconds on a CPU, of a kernel's plan and of XLA. They are the only judge of what pays."""

from __future__ import annotations

import math

from jdnn.core import programs
from jdnn.kernels.problem import Plan, Rowwise

CALL = 1.0e-6
THUNK = 0.1e-6
BYTE = 1 / 30e9


def operation_seconds(name: str) -> float:
    return 0.5e-9 if name in ("exp", "tanh", "logistic", "erf", "erfc", "log", "log1p", "expm1", "exp2") else 0.03e-9


def kernel_seconds(plan: Plan) -> float:
    problem = plan.problem
    moved = sum(m.nbytes for m in problem.memories) * BYTE / 2
    if isinstance(problem, Rowwise):
        return (
            CALL
            + moved
            + math.prod(problem.sizes) * sum(map(operation_seconds, programs.operations(problem.program))) / 3
        )
    return 0.0
