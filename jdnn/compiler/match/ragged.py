"""`ragged_dot_general`, in the forms that `jax.lax.ragged_dot` and its gradients take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jdnn import explanation
from jdnn.compiler import observing
from jdnn.compiler.analyses import views
from jdnn.compiler.arrangements import Arrangement
from jdnn.compiler.graph import Node
from jdnn.compiler.match import epilogue
from jdnn.compiler.match.chains import Chain, chain_after
from jdnn.compiler.match.pattern import Candidate, Miss, Pattern
from jdnn.compiler.match.product import refusal
from jdnn.compiler.observing import Observer, ProductInputs
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.storage import Storage
from jdnn.core import meshes
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp
from jdnn.ops import product
from jdnn.ops.ragged_dot import ragged_dot, sums_by_group
from jdnn.tensor import Tensor


@dataclass(frozen=True)
class _Ragged:
    """An `epilogue.Operation` whose src is the rows together with the group sizes.

    Attributes:
        order: The axes of the weights' base that are G, K and N.
    """

    order: tuple[int, ...]
    stages: tuple[Arrangement, ...]
    precision: Any
    split: Any

    def __call__(self, src: Any, weights: Tensor, post_ops: Sequence[PostOp], dtype: DType) -> jax.Array:
        (rows, sizes), stack = src, weights.transpose(self.order)
        return ragged_dot(rows, stack, sizes, self.precision, dtype, None, self.split, post_ops=post_ops)


def _match(node: Node, rewriter: Rewriter) -> Iterator[Candidate | Miss]:
    numbers, aval, (lhs, rhs, sizes) = node.params["ragged_dot_dimension_numbers"], node.output.aval, node.inputs
    w = views.storage_of(rhs, rewriter)
    if reason := _refusal(node, w):
        yield Miss(reason)
        return
    ((_, (summed,)), _), groups = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    is_transposed, precision = bool(numbers.lhs_ragged_dimensions[0]), node.params["precision"] or "default"
    split = meshes.as_spec(meshes.split_of(aval)) if aval.sharding.mesh.explicit_axes else None
    if not groups:
        arguments = lhs, is_transposed, rhs, bool(summed), sizes, precision, aval.dtype, split
        yield Candidate([node], node.outputs, _sum_by_group, arguments)
        return
    axes = (groups[0], summed, 3 - groups[0] - summed)
    if (order := _base_axes(w, axes)) is None:
        w, order = Storage.of(rhs), axes
    chain, first = chain_after(node, rewriter), Arrangement.of(aval.shape)
    if (stages := chain.stages(first)) is None:
        chain, stages = Chain.empty(node, "a reshape across the rows and the columns"), (first,)
    operation = _Ragged(order, stages, precision, split)
    yield epilogue.candidate(node, chain, w, rewriter, _multiply, operation, lhs, is_transposed, sizes)


def _refusal(node: Node, w: Storage) -> str | None:
    numbers, shapes = node.params["ragged_dot_dimension_numbers"], [value.shape for value in node.inputs]
    ((summed, _), (batch, _)), groups = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    if batch or len(summed) != 1 or tuple(map(len, shapes)) != (2, 2 + len(groups), 1):
        return "it has batch axes, or more than a matrix for each group"
    if 0 in shapes[2]:
        return "it has no group"
    if not w.is_packed and explanation.is_partitioned(node.output.aval):
        return "XLA partitions this computation"
    if w.stored.dtype not in product.FACTOR_TYPES:
        return f"no kernel reads {w.stored.dtype}"
    return refusal(node, w.is_packed, math.prod(shapes[0][axis] for axis in summed))


def _sum_by_group(x: jax.Array, transposes_x: bool, y: jax.Array, transposes_y: bool, *options: Any) -> jax.Array:
    return sums_by_group(x.T if transposes_x else x, y.T if transposes_y else y, *options)


def _multiply(
    operation: _Ragged,
    x: jax.Array,
    is_transposed: bool,
    sizes: jax.Array,
    w: Storage,
    chain: Chain,
    operands: Sequence[Any],
    observer: Observer | None,
) -> jax.Array:
    rows, order = x.T if is_transposed else x, operation.order
    result = epilogue.with_chain(operation, chain, (rows, sizes), w, operands)
    observing.record(observer, w, "product", order[1:2], order[2:], chain.result.size * rows.shape[1])
    inputs = ProductInputs(w, lambda: rows, order[:2], lambda dst: dst, order[::2], sizes)
    return operation.stages[-1].of_base(observing.tapped(observer, result, inputs))


def _base_axes(w: Storage, axes: Sequence[int]) -> tuple[int, ...] | None:
    """The axes of the base that these of the view are, if the view is at most a transposition."""
    arrangement = w.arrangement
    if len(arrangement.base) != len(axes) or not arrangement.is_permutation:
        return None
    ones = (axis for axis, length in enumerate(arrangement.base) if length == 1)
    own = [next(ones) if (found := arrangement.whole(axis)) is None else found for axis in range(len(axes))]
    return tuple(own[axis] for axis in axes)


PATTERN = Pattern(_match, ["ragged_dot_general"])
