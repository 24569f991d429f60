"""The primitives under `jax.vmap`: the mapped axis joins the problem, so one kernel call does the whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jdnn.core import meshes
from jdnn.kernels.problem import LAYER, result_of
from jdnn.primitives import base, contraction, copy, pooling, routing
from jdnn.primitives.contraction import Contraction, Factors
from jdnn.primitives.copy import Source, Transfer
from jdnn.primitives.pooling import Pool, Pooled
from jdnn.stacks import Layer
from jdnn.tensor import Tensor


class _Batched:
    """A leaf under `vmap`, with the axis that is mapped or None."""

    def __init__(self, value: jax.Array, axis: int | None) -> None:
        self.value, self.axis = value, axis

    def in_front(self, size: Any = 1) -> jax.Array:
        """The leaf with its mapped axis first. An unmapped leaf gets a new one of `size`."""
        if self.axis is None:
            return jnp.broadcast_to(self.value, (size, *self.value.shape))
        return jnp.moveaxis(self.value, self.axis, 0)


def _is_mapped(tree: Any) -> bool:
    return any(leaf.axis is not None for leaf in jax.tree.leaves(tree))


def _values(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.value, tree)


def _in_front(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.in_front(), tree)


def _stacked(t: Tensor, size: Any) -> Tensor:
    """A tensor of `_Batched` leaves as one with a new first axis of `size`."""
    data, *grouped = t.leaves
    if t.format.coding is not None:  # its leaves' groups must stay alike
        return jax.tree.map(lambda leaf: leaf.in_front(size), t)
    return Tensor(data.in_front(size), *(leaf and leaf.in_front() for leaf in grouped), format=t.format)


def _layers(stack: Tensor, position: _Batched) -> Tensor:
    """The layer that each example reads, gathered into a stack. Lowering gives that the split it needs."""
    leaves, tree = jax.tree.flatten((stack, position))
    gather = jax.vmap(lambda *leaves: Layer(*jax.tree.unflatten(tree, leaves)).view(), [leaf.axis for leaf in leaves])
    mesh = meshes.mesh_of(_values(leaves))
    return (
        meshes.with_result_split(gather, (), mesh, *_values(leaves)) if mesh.explicit_axes else gather(*_values(leaves))
    )


def _batched_product(spec: Contraction, x: Any, size: Any) -> tuple[Contraction, Factors]:
    """The mapped axis is one more dim: of M if only src has it, of N if only the weights do, else of the batch."""
    dim = len({*spec.src, *spec.weights, *spec.dst} - {None})
    maps_weights = _is_mapped((x.weights, x.layer))
    maps_src = _is_mapped(x.src) or not maps_weights
    if not maps_weights:
        weights = _values(x).matrix
    elif x.layer is None:
        weights = _stacked(x.weights, size)
    else:
        weights = _layers(x.weights, x.layer)
    src = _stacked(x.src, size) if maps_src else _values(x.src)
    spec = replace(
        spec,
        src=(dim, *spec.src) if maps_src else spec.src,
        weights=(dim, *spec.weights) if maps_weights else spec.weights,
        dst=(dim, *spec.dst),
    )
    return spec, Factors.of(src, weights, [_stacked(extra, 1) for extra in x.extras])


def _batched_copy(spec: Transfer, x: Any, size: Any) -> tuple[Transfer, Source]:
    scale, zero_point = (leaf and leaf.in_front() for leaf in (x.scale, x.zero_point))
    return spec, Source(_stacked(x.src, size), scale, zero_point, tuple(_stacked(extra, 1) for extra in x.extras))


def _batched_pooling(spec: Pool, x: Any, size: Any) -> tuple[Pool, Pooled]:
    return spec, Pooled(_stacked(x.src, size), None if x.taps is None else _stacked(x.taps, size))


def _rule(
    batched: Callable[..., Any],
    run: Callable[..., Tensor],
    axis_data: Any,
    args: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    call: base.Call,
) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in axes):
        return run(call.spec, call.operands(args)).data, None
    spec, x = batched(call.spec, call.operands(list(map(_Batched, args, axes))), axis_data.size)
    unsplit = ((),) * len(result_of(base.problem_of(spec, x)).shape)
    mapped = tuple(axis_data.explicit_mesh_axis or ())
    return run(replace(spec, out_split=(mapped, *(spec.out_split or unsplit[1:]))), x).data, 0


def _product_rule(
    axis_data: Any, args: Sequence[jax.Array], axes: Sequence[int | None], *, call: base.Call
) -> tuple[jax.Array, int | None]:
    """Where examples choose their own layers of a stack, the batch becomes one ragged product."""
    spec, x, mesh = call.spec, call.operands(list(map(_Batched, args, axes))), meshes.mesh_of(args)
    shares_stack = not _is_mapped(x.weights) and LAYER not in spec.dst
    if x.group_sizes is not None and _is_mapped(x):
        result = routing.by_sizes(spec, _in_front(x), axis_data.size, shares_stack=shares_stack)
        split = meshes.to_physical(spec.out_split or ((),) * len(spec.dst), spec.out_layout.with_rank(len(spec.dst)))
        return meshes.resharded(result, (tuple(axis_data.explicit_mesh_axis or ()), *split), mesh), 0
    if _is_mapped(x.layer) and shares_stack and routing.can_route(spec) and not mesh.explicit_axes:
        return routing.by_index(spec, _in_front(x._replace(weights=None))._replace(weights=_values(x.weights))), 0
    return _rule(_batched_product, contraction.contract, axis_data, args, axes, call=call)


for _primitive in contraction.PRIMITIVES.values():
    batching.fancy_primitive_batchers[_primitive] = _product_rule
for _primitive in copy.PRIMITIVES.values():
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_rule, _batched_copy, copy.transfer)
batching.fancy_primitive_batchers[pooling.PRIMITIVE] = functools.partial(_rule, _batched_pooling, pooling.pool)
