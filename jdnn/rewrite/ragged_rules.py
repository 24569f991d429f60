"""The rule for `ragged_dot_general`, in the forms that `jax.lax.ragged_dot` and its gradients take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jdnn import explanation
from jdnn.core import dtypes, meshes
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp
from jdnn.ops import product
from jdnn.ops.ragged_dot import ragged_dot, sums_by_group
from jdnn.rewrite.arrangements import Arrangement
from jdnn.rewrite.chains import Chain, Node
from jdnn.rewrite.fusion import with_chain
from jdnn.rewrite.interpreter import Interpreter, Left, Meeting, replay, rule
from jdnn.rewrite.product_rules import refusal
from jdnn.rewrite.views import View, is_packed, size
from jdnn.tensor import Tensor

_USE = "ragged_dot_general"


@dataclass(frozen=True)
class _Ragged:
    """A `fusion.Operation` whose src is the rows together with the group sizes.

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


@rule(_USE, operation=True)
def _ragged_dot_general(run: Interpreter, node: Node, lhs: Any, rhs: Any, sizes: Any, *operands: Any) -> Any:
    numbers, aval, chain = node.params["ragged_dot_dimension_numbers"], node.aval, node.chain or Chain(node.outputs[0])
    ((lhs_sum, rhs_sum), (batch, _)), groups = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    shapes = [var.aval.shape for var in node.equation.invars]
    if batch or len(lhs_sum) != 1 or tuple(map(len, shapes)) != (2, 2 + len(groups), 1):
        return Left("it has batch axes, or more than a matrix for each group")
    if node.params["group_offset"] is not None or 0 in shapes[2]:
        return Left("it has a group offset, or no group")
    terms = math.prod(shapes[0][axis] for axis in lhs_sum)
    if reason := refusal(node, is_packed(rhs), terms) or (None if is_packed(rhs) else _stays_with_xla(aval)):
        return Left(reason)
    w, (row_axis,) = View.of(rhs), numbers.lhs_ragged_dimensions
    if w.stored.dtype not in product.FACTOR_TYPES:
        return Left(f"no kernel reads {w.stored.dtype}")
    rows, sizes = run.as_arrays((lhs, sizes), _USE)
    rows, sizes = rows.T if row_axis else rows, jnp.asarray(sizes)
    precision = node.params["precision"] or "default"
    split = meshes.as_spec(meshes.split_of(aval)) if aval.sharding.mesh.explicit_axes else None
    operands = tuple(run.as_arrays(operands, "an epilogue"))
    if not groups:
        other = run.as_array(rhs, _USE)
        result = sums_by_group(rows, other.T if rhs_sum[0] else other, sizes, precision, aval.dtype, split)
        return replay(chain, result, operands)

    axes = (groups[0], rhs_sum[0], 3 - groups[0] - rhs_sum[0])
    if (order := _base_axes(w, axes)) is None:
        w, order = View.of(run.as_array(w, f"{_USE}, after a reshape")), axes
    run.record(w, "product", order[1:2], order[2:], size(aval) * w.shape[axes[1]])
    stages: list[Any] = [Arrangement.of(aval.shape)]
    for equation in chain.rearrangements:
        stages.append(stages[-1] and stages[-1].after(equation))
    fused = chain if stages[-1] else Chain(chain.start, end="a reshape across the rows and the columns")
    operation = _Ragged(order, tuple(stages if stages[-1] else stages[:1]), precision, split)
    src: Any = (rows, sizes)
    with explanation.noting("end", fused.end):
        result = with_chain(operation, fused, aval.dtype, src, w, operands if fused is chain else ())
    result = run.observed(result, Meeting(w, lambda: rows, order[:2], lambda dst: dst, order[::2], sizes))
    return operation.stages[-1].of_base(result) if fused is chain else replay(chain, result, operands)


def _stays_with_xla(aval: Any) -> str | None:
    """Where no kernel can run, JAX's own operation may be the compiler's."""
    if explanation.target_platform() not in ("cpu", "cuda") or aval.dtype not in (*dtypes.FLOATS, dtypes.S32):
        return "XLA is the implementation here"
    return "XLA partitions this computation" if explanation.is_partitioned(aval) else None


def _base_axes(w: View, axes: Sequence[int]) -> tuple[int, ...] | None:
    """The axes of the base that these of the view are, if the view is at most a transposition."""
    arrangement = w.arrangement
    if len(arrangement.base) != len(axes) or not arrangement.is_permutation:
        return None
    ones = (axis for axis, length in enumerate(arrangement.base) if length == 1)
    own = [next(ones) if (found := arrangement.whole(axis)) is None else found for axis in range(len(axes))]
    return tuple(own[axis] for axis in axes)
