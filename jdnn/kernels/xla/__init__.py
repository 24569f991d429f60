"""Every problem in plain JAX: the specification of the kernels, and the fallback."""

from __future__ import annotations

from collections.abc import Sequence

import jax

from jdnn.kernels.problem import Problem, Product
from jdnn.kernels.xla.copy import copy
from jdnn.kernels.xla.product import product


def run(problem: Problem, arrays: Sequence[jax.Array], platform: str) -> jax.Array:
    return product(problem, arrays, platform) if isinstance(problem, Product) else copy(problem, arrays)
