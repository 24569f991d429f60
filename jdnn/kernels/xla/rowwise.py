"""A `Rowwise` in plain JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jdnn.core import dtypes, programs
from jdnn.core.dtypes import F32
from jdnn.core.programs import Argument
from jdnn.kernels.problem import Memory, Rowwise
from jdnn.kernels.xla.math import XlaMath

_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {"row_sum": jnp.sum, "row_max": jnp.max}


def rowwise(problem: Rowwise, arrays: Sequence[jax.Array], platform: str) -> list[jax.Array]:
    def aligned(memory: Memory) -> list[int]:
        return [n if dim in memory.dims else 1 for dim, n in enumerate(problem.sizes)]

    values: dict[Argument, jax.Array] = {
        f"y{i}": arrays[memory.slot].reshape(aligned(memory)).astype(F32) for i, memory in enumerate(problem.inputs)
    }

    def tile(argument: Argument) -> jax.Array:
        return values[argument] if argument in values else jnp.float32(float(argument))

    gives_codes = any(dtypes.is_integer(memory.dtype) for memory in problem.results)
    for number, instruction in enumerate(problem.program):
        if reduce := _REDUCTIONS.get(instruction[0]):
            values[number] = reduce(jnp.broadcast_to(tile(instruction[1]), problem.sizes), axis=-1, keepdims=True)
        elif instruction[0] == "div" and gives_codes:
            values[number] = dtypes.divide(*map(tile, instruction[1:]))
        else:
            values[number] = programs.operate(instruction, XlaMath(F32), tile)

    def result(memory: Memory, x: jax.Array) -> jax.Array:
        if problem.is_summed(memory):
            x = jnp.broadcast_to(x, problem.sizes).sum(tuple(range(len(problem.sizes) - 1)))
        return dtypes.cast(jnp.broadcast_to(x, aligned(memory)).reshape(memory.shape), memory.dtype)

    return [result(memory, values[number]) for memory, number in zip(problem.results, problem.registers, strict=True)]
