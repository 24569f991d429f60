"""Every problem in plain JAX: the specification of the kernels, and the fallback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from jdnn.kernels import kinds
from jdnn.kernels.problem import Problem


def run(problem: Problem, arrays: Sequence[jax.Array], platform: str) -> Any:
    return kinds.resolve(kinds.kind_of(problem).xla)(problem, arrays, platform)
