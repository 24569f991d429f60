"""GPU kernels, written as Triton source for each problem and launched through jax-triton.

`arithmetic` decides how a sum is formed and `tiles` how it is cut up. `product` and `copy` write the kernels, from
the loads and stores of `access` and the conversions of `elements`. `safety` stands between a plan and its first
launch. Only `launch`, `binaries` and `evaluator` import Triton.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax

from jdnn.core import dtypes
from jdnn.kernels.problem import Declined, Plan, Problem, Product
from jdnn.kernels.triton import hardware, program, tuning
from jdnn.kernels.triton.tiles import weights_layout
from jdnn.kernels.xla.product import is_bare_dot

__all__ = ["plan", "run", "unavailable", "weights_layout"]

_UNMEASURED = "a plain dense product stays with cuBLAS until JDNN_TUNE=1 has measured the kernel on this GPU"


def unavailable() -> str | None:
    return program.unloadable("launch", "Triton's GPU kernels", "'jdnn[cuda]' 'jax[cuda13]'")


def plan(problem: Problem) -> Plan | Declined:
    answer = program.plan(problem, hardware.current())
    if isinstance(answer, Declined):
        return answer
    return tuning.tuned(replace(answer, slower=_UNMEASURED) if _is_plain(problem) else answer)


def _is_plain(problem: Problem) -> bool:
    """Whether it is a product of floats with nothing to decode, scale, slice, lay out or fuse."""
    if type(problem) is not Product or not is_bare_dot(problem) or problem.layer is not None:
        return False
    types = {problem.src.data.dtype, problem.weights.data.dtype}
    is_dense = types <= set(dtypes.FLOATS) or types <= {dtypes.E4M3, dtypes.E5M2}
    return is_dense and not problem.steps and not problem.dst.layout.blocks


def run(plan: Plan, arrays: Sequence[jax.Array]) -> jax.Array:
    from jdnn.kernels.triton.launch import launch

    return program.run(plan, arrays, launch)
