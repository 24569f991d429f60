"""What the layers of both frameworks compute: a fused activation, the framework's types, a pointwise convolution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdnn import post
from jdnn.core import dtypes
from jdnn.core.epilogue import PostOp, Step
from jdnn.ops.matmul import matmul
from jdnn.rewrite.recipes import is_frozen
from jdnn.tensor import Tensor, as_tensor, cast_dtype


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


def unconverted_dtype(weights: Tensor, original: Any, bias: Any = None, original_bias: Any = None) -> Any:
    """The type that a layer's weights would have now, had they kept their `original` one at `convert`.

    A cast of all floats since then shows in them, unless they have no floats of another type: then in the bias.
    """
    if (cast := cast_dtype(weights)) is not None:
        return cast
    return original if bias is None or original_bias is None or bias.dtype == original_bias else bias.dtype


def linear(
    inputs: Any,
    weights: Tensor,
    bias: Any,
    *,
    original: Any,
    dtype: Any = None,
    preferred: Any = None,
    addend: jax.Array | None = None,
    post_ops: Sequence[PostOp] = (),
    op: Callable[..., jax.Array] = matmul,
    **options: Any,
) -> jax.Array:
    """``post_ops(op(inputs, weights) + bias + addend)``, in the type that JAX gives with weights of type `original`.

    `dtype` is what Flax casts the inputs and the parameters to; by default their promotion. `preferred` is the type of
    the bare product, by default `dtype`; adding the bias promotes the two.
    """
    x = as_tensor(inputs, "inputs")
    has_codes = isinstance(inputs, Tensor) and is_frozen(x)
    if dtype is None:
        arrays: list[Any] = [None if has_codes else x.data, bias]  # not their types, so that a weak type gives way
        common = dtypes.promote(original, *(array for array in arrays if array is not None))
    else:
        common = dtypes.promote(dtype)
        if not is_frozen(weights) and weights.dtype.itemsize > common.itemsize:
            weights = weights.astype(common)
    if not has_codes and (dtype is not None or x.dtype not in dtypes.FLOATS or jax.typeof(x.data).weak_type):
        x = x.astype(common)

    result = common if preferred is None else dtypes.promote(preferred, *([] if bias is None else [common]))
    if addend is not None:
        result, post_ops = dtypes.promote(result, addend.dtype), [post.add(addend), *post_ops]
    return op(x, weights, bias, post_ops=post_ops, out_dtype=result, **options)


def pixels(
    x: jax.Array, strides: Sequence[int], padding: Sequence[Sequence[int]], dilation: Sequence[int], mode: str
) -> jax.Array:
    """What a window of one element sees of ``[..., *spatial, channels]``. `mode` fills the padding, as in `jnp.pad`."""
    before = x.ndim - 1 - len(strides)
    widths = [*[(0, 0)] * before, *map(tuple, padding), (0, 0)]
    if mode != "constant":
        x = jnp.pad(x, widths, mode)
    elif any(map(any, padding)) or max(dilation, default=1) > 1:
        gaps = [*[1] * before, *dilation, 1]
        x = lax.pad(x, x.dtype.type(0), [(low, high, gap - 1) for (low, high), gap in zip(widths, gaps, strict=True)])
    return x[(..., *(slice(None, None, stride) for stride in strides), slice(None))]
