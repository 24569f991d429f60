"""The GPU kernels on the CPU: the same source with an H100's tiles, run by Triton's interpreter in a callback."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax

from jdnn.kernels.problem import Declined, Plan, Problem
from jdnn.kernels.triton import program
from jdnn.kernels.triton.hardware import Target
from jdnn.kernels.triton.source import Kernel
from jdnn.kernels.triton.tiles import weights_layout

__all__ = ["plan", "run", "unavailable", "weights_layout"]

TARGET = Target(descriptors=True)


def unavailable() -> str | None:
    return program.unloadable("evaluator", "Triton's interpreter", "'jdnn[cuda]'")


def plan(problem: Problem) -> Plan | Declined:
    return program.plan(problem, TARGET)


def run(plan: Plan, arrays: Sequence[jax.Array]) -> jax.Array:
    return program.run(plan, arrays, _launch)


def _launch(kernel: Kernel, target: Target, arrays: Sequence[jax.Array]) -> jax.Array:
    from jdnn.kernels.triton.evaluator import evaluate

    result = jax.ShapeDtypeStruct(kernel.shape, kernel.dtype)
    return jax.pure_callback(functools.partial(evaluate, kernel), result, *arrays)
