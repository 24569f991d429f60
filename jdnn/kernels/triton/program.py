"""From a problem to a plan, and from a plan to its launches: what the GPU and the interpreter have in common."""

from __future__ import annotations

import functools
import hashlib
import importlib
from collections.abc import Callable, Sequence

import jax

from jdnn.kernels import dump
from jdnn.kernels.kinds import kind_of
from jdnn.kernels.problem import Declined, Plan, Problem
from jdnn.kernels.ragged import RaggedProduct
from jdnn.kernels.triton import ragged
from jdnn.kernels.triton.hardware import Target
from jdnn.kernels.triton.source import PREVIOUS, Kernel

Launcher = Callable[[Kernel, Target, Sequence[jax.Array]], jax.Array]

_MOST_PROGRAMS = 2**31 - 1
"""CUDA's limit on the first axis of a grid, the only one in use."""


@functools.cache
def unloadable(module: str, what: str, requirements: str) -> str | None:
    """Why the `module` of this package that imports Triton cannot be loaded, with the cure; None if it can."""
    try:
        importlib.import_module(f"{__package__}.{module}")
    except Exception as error:  # mismatched versions fail in many ways
        return f"{what} cannot be loaded ({type(error).__name__}: {error}). Run: pip install {requirements}"
    return None


def plan(problem: Problem, target: Target) -> Plan | Declined:
    if target.unsupported:
        return Declined(target.unsupported)
    own = kind_of(problem).triton
    made = own if isinstance(own, Declined) else own.plan(problem, target)
    if isinstance(made, Declined):
        return made
    if (programs := max(kernel.programs for kernel in kernels(made))) > _MOST_PROGRAMS:
        return Declined(f"it takes {programs} programs, and a launch has at most {_MOST_PROGRAMS}")
    return made


@functools.lru_cache(maxsize=1024)
def kernels(plan: Plan) -> tuple[Kernel, ...]:
    """The launches, in order. The last one writes the result."""
    own = kind_of(plan.problem).triton
    assert not isinstance(own, Declined)
    return own.load()[type(plan.tiles)](plan.problem, plan.tiles)


def run(plan: Plan, arrays: Sequence[jax.Array], launch: Launcher) -> jax.Array:
    slots = dict(enumerate(arrays))
    if isinstance(plan.problem, RaggedProduct) and (sizes := plan.problem.layer) is not None:
        slots[sizes] = ragged.table(plan.problem, plan.tiles, slots[sizes])
    for kernel in kernels(plan):
        if dump.is_on():
            _dump(plan, kernel)
        slots[PREVIOUS] = launch(kernel, plan.tiles.target, [slots[slot] for slot in kernel.slots])
    return slots[PREVIOUS]


def _dump(plan: Plan, kernel: Kernel) -> None:
    launch = f"{kernel.programs} programs of {kernel.warps} warps, {kernel.stages} stages"
    texts = {"plan.txt": f"{plan.problem}\n{plan.tiles}\n{launch}\n", "py": kernel.source}
    dump.write(
        f"triton-{kernel.name.removeprefix('jdnn_')}-{hashlib.sha256(repr(texts).encode()).hexdigest()[:16]}", texts
    )
