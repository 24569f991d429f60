"""What `Linear` computes in both frameworks: a product with a fused activation, in the framework's types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from jdnn.compiler.storage import is_frozen
from jdnn.core import dtypes
from jdnn.core.epilogue import PostOp, Step
from jdnn.frameworks.conversions import Conversion
from jdnn.ops.matmul import matmul
from jdnn.tensor import Tensor, as_tensor


def as_steps(activation: PostOp | Sequence[PostOp] | None) -> tuple[Step, ...]:
    """A layer's `activation` argument in a form that can be static."""
    chain = () if activation is None else activation if isinstance(activation, list | tuple) else (activation,)
    steps = tuple(op.step for op in chain if isinstance(op, PostOp) and not op.operands)
    if len(steps) != len(chain):
        raise TypeError(
            f"activation must be a post-op without operands, such as post.relu(), or a list of them, got "
            f"{activation!r}: a post-op with an operand goes to the call's post_ops"
        )
    return steps


def chain(activation: tuple[Step, ...], post_ops: Sequence[PostOp]) -> list[PostOp]:
    if not isinstance(post_ops, list | tuple):
        raise TypeError(f"post_ops must be a list of post-ops, such as [post.add(residual)], got {post_ops!r}")
    return [*map(PostOp, activation), *post_ops]


def layer_weights(conversion: Conversion | None, name: str, held: Any, bias: Any) -> Tensor:
    """The weights that a `Linear` has `held` under this `name`."""
    converted = None if conversion is None else conversion.tensor(name, {name: held, "bias": bias})
    return as_tensor(held if converted is None else converted, "the layer's weights")


def linear(
    inputs: Any,
    weights: Tensor,
    bias: Any,
    *,
    dtype: Any = None,
    preferred: Any = None,
    post_ops: Sequence[PostOp] = (),
    **options: Any,
) -> jax.Array:
    """``post_ops(inputs @ weights + bias)``, in the type that JAX gives with the logical type of the weights.

    `dtype` is what Flax casts the inputs and the parameters to; by default their promotion. `preferred` is the type of
    the bare product, by default `dtype`; adding the bias promotes the two.
    """
    x = as_tensor(inputs, "inputs")
    has_codes = isinstance(inputs, Tensor) and is_frozen(x)
    if dtype is None:
        arrays: list[Any] = [None if has_codes else x.data, bias]  # not their types, so that a weak type gives way
        common = dtypes.promote(weights.logical_dtype, *(array for array in arrays if array is not None))
    else:
        common = dtypes.promote(dtype)
        if not is_frozen(weights) and weights.dtype.itemsize > common.itemsize:
            weights = weights.astype(common)
    if not has_codes and (dtype is not None or x.dtype not in dtypes.FLOATS or jax.typeof(x.data).weak_type):
        x = x.astype(common)

    result = common if preferred is None else dtypes.promote(preferred, *([] if bias is None else [common]))
    return matmul(x, weights, bias, post_ops=post_ops, out_dtype=result, **options)
