"""From a problem to a plan, and from a plan to its launches: what the GPU and the interpreter have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax

from jdnn.kernels.problem import Copy, Declined, Plan, Problem
from jdnn.kernels.triton import copy, product, tiles
from jdnn.kernels.triton.hardware import Target
from jdnn.kernels.triton.source import PREVIOUS, Kernel

Launcher = Callable[[Kernel, Target, Sequence[jax.Array]], jax.Array]


def plan(problem: Problem, target: Target) -> Plan | Declined:
    if target.unsupported:
        return Declined(target.unsupported)
    if isinstance(problem, Copy):
        return Plan(problem, copy.choose(problem, target))
    problem = tiles.with_fast_layouts(problem, target)
    return Plan(problem, tiles.choose(problem, target))


@functools.lru_cache(maxsize=1024)
def kernels(plan: Plan) -> tuple[Kernel, ...]:
    """The launches, in order. The last one writes the result."""
    if isinstance(plan.problem, Copy):
        return copy.kernels(plan.problem, plan.tiles)
    return product.kernels(plan.problem, plan.tiles)


def run(plan: Plan, arrays: Sequence[jax.Array], launch: Launcher) -> jax.Array:
    slots = dict(enumerate(arrays))
    for kernel in kernels(plan):
        slots[PREVIOUS] = launch(kernel, plan.tiles.target, [slots[slot] for slot in kernel.slots])
    return slots[PREVIOUS]
