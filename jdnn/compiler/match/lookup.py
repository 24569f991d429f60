"""A gather or a slice of whole rows of a packed table: only those rows are decoded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.compiler import observing
from jdnn.compiler.analyses import views
from jdnn.compiler.graph import Node
from jdnn.compiler.match.pattern import Candidate, Miss, Pattern
from jdnn.compiler.observing import Observer
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.storage import Storage
from jdnn.compiler.subgraph import Subgraph
from jdnn.core import dtypes, meshes
from jdnn.explanation import is_partitioned
from jdnn.ops.take import take
from jdnn.primitives import sharding


def _match(node: Node, rewriter: Rewriter) -> Iterator[Candidate | Miss]:
    table, observer = views.packed(node.inputs[0], rewriter), rewriter.compiler.observer
    if table is None or table.dtype not in views.REALS or views.view_of(node.output, rewriter):
        return
    sizes = node.params.get("slice_sizes", node.output.shape)
    if (axis := views.cut_axis(table.shape, sizes)) is None or (own := table.arrangement.whole(axis)) is None:
        return
    if node.name == "gather":
        numbers = node.params["dimension_numbers"]
        if sizes[axis] != 1 or axis not in numbers.start_index_map or numbers.operand_batching_dims:
            return
    outline = jax.tree.map(lambda value: value.aval, table.stored)
    if sharding.logical_split(outline)[own + (table.position is not None)] or is_partitioned(node.output.aval):
        return  # the rows may lie on several devices
    arguments = Subgraph.of_node(node), axis, table if observer else table.anonymous(), node.inputs[1:], observer
    yield Candidate([node], node.outputs, _look_up, arguments, is_required=True)


def _look_up(root: Subgraph, axis: int, table: Storage, indices: Sequence[Any], observer: Observer | None) -> jax.Array:
    """JAX itself picks from the rows' numbers, so bounds are treated, and checked, as they would have been."""
    node, own = root.node, table.arrangement.whole(axis)
    assert own is not None
    observing.record(observer, table, "look-up", [a for a in range(len(table.origin)) if a != own], [own])
    params, numbers = node.params, jnp.arange(table.shape[axis], dtype=dtypes.S32)

    def rows(wanted: jax.Array) -> jax.Array:
        found = take(table.sliced, wanted, own, dtype=table.dtype)
        return table.arrangement.resized({own: len(wanted)}).of_base(found)

    if node.name == "slice":
        limits = (params[name][axis] if params[name] else 1 for name in ("start_indices", "limit_indices", "strides"))
        result = rows(lax.slice_in_dim(numbers, *limits))
    elif node.name == "dynamic_slice":
        count = params["slice_sizes"][axis]
        result = rows(lax.dynamic_slice_in_dim(numbers, indices[axis], count, allow_negative_indices=False))
    else:
        result = _gathered(node, axis, numbers, indices[0], rows)
    return meshes.split_like(result, node.output.aval)


def _gathered(node: Node, axis: int, numbers: jax.Array, indices: jax.Array, rows: Any) -> jax.Array:
    old, mode, output = node.params["dimension_numbers"], node.params["mode"], node.output
    # The other axes are whole, so the table of numbers has length 1 along them, where any index but 0 is out of range.
    numbers = numbers.reshape([-1 if a == axis else 1 for a in range(node.inputs[0].ndim)])
    picking = lax.GatherDimensionNumbers((), tuple(range(numbers.ndim)), old.start_index_map)

    def pick(indices: jax.Array) -> jax.Array:
        return lax.gather(numbers, indices, picking, (1,) * numbers.ndim, mode=mode, fill_value=-1)

    split, mesh = meshes.split_of(indices)[:-1], meshes.mesh_of([indices])
    wanted = meshes.with_result_split(pick, split, mesh, indices) if any(split) else pick(indices)
    found = jnp.moveaxis(rows(jnp.maximum(wanted, 0).ravel()), axis, 0)
    found = found.reshape(*wanted.shape, *(output.shape[a] for a in old.offset_dims))
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        inside = (wanted >= 0).reshape(*wanted.shape, *[1] * len(old.offset_dims))
        found = jnp.where(inside, found, jnp.asarray(node.params["fill_value"], output.dtype))
    return jnp.moveaxis(found, range(wanted.ndim, output.ndim), old.offset_dims)


PATTERN = Pattern(_match, ["dynamic_slice", "gather", "slice"], is_a_kernel=False)
