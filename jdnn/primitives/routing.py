"""`jax.vmap` where each example has layers of a stack of its own choosing: sort the rows by layer, multiply, sort back.

The whole batch is then one ragged product, which reads each layer that is used once, and where it lies.
Every function here takes leaves that have the mapped axis first, with length 1 where they are not mapped.
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp

from jdnn.core import meshes
from jdnn.kernels.problem import LAYER
from jdnn.kernels.ragged import group_ends, group_of
from jdnn.primitives.contraction import Contraction, Factors, contract
from jdnn.primitives.ragged import RaggedContraction
from jdnn.tensor import Tensor


def can_route(spec: Contraction) -> bool:
    """Whether a product with one layer of a stack is a ragged one's row: it has no windows and no batch dims."""
    return type(spec) is Contraction and not set(spec.src) & set(spec.weights) & set(spec.dst) - {None}


def by_index(spec: Contraction, x: Factors) -> jax.Array:
    """Each example is one row, and `x.layer` its group. The stack has no mapped axis, and is left as it is."""
    dim = len({*spec.src, *spec.weights} - {None})
    own = {field.name: getattr(spec, field.name) for field in fields(Contraction)}
    own |= {"op": "ragged_dot", "src": (dim, *spec.src), "weights": (LAYER, *spec.weights), "dst": (dim, *spec.dst)}
    own["out_split"] = spec.out_split and ((), *spec.out_split)
    src, extras = jax.tree.map(lambda leaf: leaf[:, None], (x.src, x.extras))
    result = _sorted(RaggedContraction(**own), Factors(src, x.weights, extras), x.layer[:, None], len(x.weights))
    return result[:, 0]


def by_sizes(spec: RaggedContraction, x: Factors, size: Any, *, shares_stack: bool) -> jax.Array:
    """Each example is a ragged product. Unless all share one stack, their stacks are laid end to end."""
    mesh = meshes.mesh_of(jax.tree.leaves(x))
    if mesh.explicit_axes:  # any row may go anywhere
        x = jax.tree.map(lambda leaf: meshes.resharded(leaf, ((),) * leaf.ndim, mesh), x)
    rows, count = x.src.data.shape[1], x.group_sizes.shape[1]
    ends = jax.vmap(lambda sizes: group_ends(sizes, rows))(x.group_sizes)
    groups = jnp.broadcast_to(group_of(jnp.arange(rows, dtype=jnp.int32)[None], ends[:, None]), (size, rows))
    spec = replace(spec, out_split=())
    if shares_stack:
        return _sorted(spec, x._replace(weights=jax.tree.map(lambda leaf: leaf[0], x.weights)), groups, count)
    groups = jnp.where(groups < count, groups + count * jnp.arange(size, dtype=jnp.int32)[:, None], size * count)
    if LAYER in spec.dst:
        result = _sorted(spec, x, groups, size * count)
        return result.reshape(size, count, *result.shape[1:])

    def merged(leaf: jax.Array) -> jax.Array:
        return jnp.broadcast_to(leaf, (size, count, *leaf.shape[2:])).reshape(size * count, *leaf.shape[2:])

    return _sorted(spec, x._replace(weights=jax.tree.map(merged, x.weights)), groups, size * count)


def _sorted(spec: RaggedContraction, x: Factors, groups: jax.Array, count: int) -> jax.Array:
    """The product of rows that lie ``[example, row]``, each in one of `count` `groups`, or past them."""
    order = jnp.argsort(groups.ravel())
    sizes = jnp.zeros(count, jnp.int32).at[groups.ravel()].add(1, mode="drop")

    def gathered(leaf: jax.Array) -> jax.Array:
        whole = jnp.broadcast_to(leaf, (*groups.shape, *leaf.shape[2:])).reshape(groups.size, *leaf.shape[2:])
        return _permuted(whole, order)

    def in_order(t: Tensor, *, broadcasts: bool = False) -> Tensor:
        shared = [leaf.shape[:2] == (1, 1) and (broadcasts or leaf is not t.data) for leaf in jax.tree.leaves(t)]
        leaves = (leaf[0] if same else gathered(leaf) for leaf, same in zip(jax.tree.leaves(t), shared, strict=True))
        return jax.tree.unflatten(jax.tree.structure(t), leaves)

    if LAYER in spec.dst:
        return contract(spec, Factors(in_order(x.src), in_order(x.weights), group_sizes=sizes)).data
    extras = tuple(in_order(extra, broadcasts=True) for extra in x.extras)
    result = contract(spec, Factors(in_order(x.src), x.weights, extras, group_sizes=sizes)).data
    return _permuted(result, jnp.argsort(order)).reshape(*groups.shape, *result.shape[1:])


def _permuted(rows: jax.Array, order: jax.Array) -> jax.Array:
    if 0 in rows.shape or rows.shape[0] == 1:
        return rows
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False)
