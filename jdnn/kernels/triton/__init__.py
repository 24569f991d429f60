"""GPU kernels, written as Triton source for each problem and launched through jax-triton.

`arithmetic` decides how a sum is formed and `tiles` how it is cut up. `product` and `copy` write the kernels, from
the loads and stores of `access` and the conversions of `elements`. Only `launch` and `evaluator` import Triton.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax

from jdnn.kernels.problem import Declined, Plan, Problem
from jdnn.kernels.triton import hardware, program, tuning
from jdnn.kernels.triton.tiles import weights_layout

__all__ = ["plan", "run", "unavailable", "weights_layout"]


def unavailable() -> str | None:
    return program.unloadable("launch", "Triton's GPU kernels", "'jdnn[cuda]' 'jax[cuda13]'")


def plan(problem: Problem) -> Plan | Declined:
    answer = program.plan(problem, hardware.current())
    return answer if isinstance(answer, Declined) else tuning.tuned(answer)


def run(plan: Plan, arrays: Sequence[jax.Array]) -> jax.Array:
    from jdnn.kernels.triton.launch import launch

    return program.run(plan, arrays, launch)
