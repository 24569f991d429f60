"""Random data in the place of an example that is all ones or all zeros, which says little of a model.

An argument may be a mask or a length, so the arguments stay as they are. What changes is what the first layers read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.compiler.accelerate import is_array
from jdnn.compiler.graph import Node
from jdnn.conversion import measure
from jdnn.conversion.decisions import Program, is_float
from jdnn.conversion.harm import other_factor


def needed(example: Sequence[Any]) -> frozenset[str]:
    """If each array is constant, which of "tokens" and "floats" they hold. Scalars and random keys do not count."""
    arrays = [x for x in example if is_array(x) and x.size > 1 and isinstance(x.dtype, np.dtype)]
    if not all(
        getattr(x, "is_fully_addressable", True) and (np.asarray(x) == np.asarray(x).flat[0]).all() for x in arrays
    ):
        return frozenset()
    return frozenset("floats" if jnp.issubdtype(x.dtype, jnp.floating) else "tokens" for x in arrays)


def varied(kinds: frozenset[str], program: Program, node: Node, arguments: list[Any]) -> list[Any]:
    """The node's arguments. A look-up of one row many times gets random rows, and a first product gets noise."""
    if "tokens" in kinds and node.name == "gather" and (rows := _table_rows(program, node)):
        indices = arguments[1]
        random = (measure.random_bits(indices.shape) % np.uint32(rows)).astype(indices.dtype)
        return [arguments[0], jnp.where(indices.min() == indices.max(), random, indices)]
    sides = [i for i, value in enumerate(node.inputs) if value in program.views]
    if "floats" in kinds and sides and (found := other_factor(node, sides[-1])):
        position = found[0]
        if is_float(node.inputs[position]) and node.inputs[position] not in program.moved:
            return [_noisy(x) if i == position else x for i, x in enumerate(arguments)]
    return arguments


def _table_rows(program: Program, node: Node) -> int:
    table, indices = node.inputs
    axes = node.params["dimension_numbers"].start_index_map
    is_table = table.ndim == 2 and is_float(table) and (table in program.views or table not in program.moved)
    if not is_table or len(axes) != 1 or indices.size < 2 or node.params["slice_sizes"][axes[0]] != 1:
        return 0
    return min(table.shape[axes[0]], int(np.iinfo(indices.dtype).max))


def _noisy(x: jax.Array) -> jax.Array:
    """`x` plus noise of its own size, or of size 1."""
    size = jnp.sqrt(jnp.square(x.astype(np.float32)).mean())
    uniform = measure.random_bits(x.shape).astype(np.float32) / 2.0**31 - 1
    return x + (jnp.where(size > 0, size, 1.0) * 3**0.5 * uniform).astype(x.dtype)
