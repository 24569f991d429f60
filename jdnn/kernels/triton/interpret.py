"""The GPU kernels on the CPU: the same source with an H100's tiles, run by Triton's interpreter in a callback."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence

import jax

from jdnn.kernels.problem import Declined, Plan, Problem
from jdnn.kernels.triton import program
from jdnn.kernels.triton.hardware import Target
from jdnn.kernels.triton.source import Kernel
from jdnn.kernels.triton.tiles import weights_layout

__all__ = ["plan", "run", "unavailable", "weights_layout"]

TARGET = Target(descriptors=True)


@functools.cache
def unavailable() -> str | None:
    try:
        importlib.import_module("jdnn.kernels.triton.evaluator")
    except Exception as error:  # mismatched versions fail in many ways
        return (
            f"Triton's interpreter cannot be loaded ({type(error).__name__}: {error}). "
            "Install it with: pip install 'jdnn[cuda]'"
        )
    return None


def plan(problem: Problem) -> Plan | Declined:
    return program.plan(problem, TARGET)


def run(plan: Plan, arrays: Sequence[jax.Array]) -> jax.Array:
    return program.run(plan, arrays, _launch)


def _launch(kernel: Kernel, target: Target, arrays: Sequence[jax.Array]) -> jax.Array:
    from jdnn.kernels.triton.evaluator import evaluate

    result = jax.ShapeDtypeStruct(kernel.shape, kernel.dtype)
    return jax.pure_callback(functools.partial(evaluate, kernel), result, *arrays)
