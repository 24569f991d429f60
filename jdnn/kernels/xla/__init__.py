"""Every problem in plain JAX: the specification of the kernels, and the fallback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from jdnn.kernels.problem import Attention, Pooling, Problem, Product, Rowwise
from jdnn.kernels.ragged import RaggedProduct
from jdnn.kernels.xla import attention
from jdnn.kernels.xla.copy import copy
from jdnn.kernels.xla.pooling import pooling
from jdnn.kernels.xla.product import product
from jdnn.kernels.xla.ragged import ragged_product
from jdnn.kernels.xla.rowwise import rowwise


def run(problem: Problem, arrays: Sequence[jax.Array], platform: str) -> Any:
    if isinstance(problem, Attention):
        return attention.attention(problem, arrays)
    if isinstance(problem, Rowwise):
        return rowwise(problem, arrays)
    if isinstance(problem, Pooling):
        return pooling(problem, arrays)
    if isinstance(problem, RaggedProduct):
        return ragged_product(problem, arrays, platform)
    return product(problem, arrays, platform) if isinstance(problem, Product) else copy(problem, arrays)
