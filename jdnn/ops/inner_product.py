"""The inner product (a fully connected layer) and its two backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jdnn.core import dtypes, eager
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp
from jdnn.kernels.problem import Dims
from jdnn.layouts import Layout, Shape, as_layout
from jdnn.ops import product
from jdnn.primitives import gradients, partitioning
from jdnn.primitives.contraction import Factors
from jdnn.tensor import Tensor, TensorLike, real_values


class WeightGradients(NamedTuple):
    diff_weights: Any
    diff_bias: jax.Array | None


@eager.cached("src", "weights", "bias", "post_ops", "out_scale")
def inner_product(
    src: TensorLike,
    weights: TensorLike,
    bias: TensorLike | float | None = None,
    *,
    post_ops: Sequence[PostOp] = (),
    out_dtype: Any = None,
    out_layout: str | Layout | None = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    out_sharding: Any = None,
    precision: Any = None,
    implementation: str | None = None,
) -> Any:
    """``[N, IC, *spatial] x [OC, IC, *spatial] -> [N, OC]``, with 0 to 3 spatial axes. The keywords are `matmul`'s."""
    x, w = product.as_factors(src=src, weights=weights)
    dims = _dims("src", x)
    if w.shape[1:] != x.shape[1:]:
        raise ValueError(
            f"weights must have shape (OC, {_listed(x.shape[1:])}) for src of shape {x.shape}, got {w.shape}"
        )
    return product.forward(
        "inner_product",
        dims,
        x,
        w,
        bias,
        post_ops=post_ops,
        out_dtype=out_dtype,
        out_layout=out_layout,
        out_scale=out_scale,
        out_zero_point=out_zero_point,
        out_sharding=out_sharding,
        precision=precision,
        implementation=implementation,
    )


@eager.cached("diff_dst", "weights")
def inner_product_backward_data(
    diff_dst: TensorLike,
    weights: TensorLike,
    *,
    out_layout: str | Layout | None = None,
    out_dtype: Any = None,
    out_sharding: Any = None,
    precision: Any = None,
    implementation: str | None = None,
) -> Any:
    """``diff_src[n, i] = sum over o of diff_dst[n, o] * weights[o, i]``: the pass that `jax.grad` runs for src.

    Quantized weights are read where they lie. The result is a `Tensor` if `out_layout` is given.
    """
    dy, w = product.as_factors(diff_dst=diff_dst, weights=weights)
    spec = product.bare_spec("inner_product", _dims("weights", w), precision, implementation)
    if dy.ndim != 2 or dy.shape[1] != w.shape[0]:
        raise ValueError(f"diff_dst must have shape (N, {w.shape[0]}) for weights of shape {w.shape}, got {dy.shape}")
    layout = _layout(out_layout, (dy.shape[0], *w.shape[1:]))
    dtype = product.result_dtype(out_dtype, product.default_dtype(dy, w), dy, w)
    diff_src = partitioning.product(gradients.backward_data(spec, layout, dtype), Factors.of(dy, w), out_sharding)
    return diff_src.data if out_layout is None else diff_src


@eager.cached("src", "diff_dst")
def inner_product_backward_weights(
    src: TensorLike,
    diff_dst: TensorLike,
    *,
    with_bias: bool = True,
    out_layout: str | Layout | None = None,
    out_dtype: Any = None,
    out_sharding: Any = None,
    precision: Any = None,
    implementation: str | None = None,
) -> WeightGradients:
    """``diff_weights[o, i] = sum over n of diff_dst[n, o] * src[n, i]``: the pass that `jax.grad` runs for weights.

    Returns:
        `diff_weights`, a `Tensor` if `out_layout` is given, and `diff_bias`, the sum of `diff_dst` over its batch, or
        None without `with_bias`.
    """
    if not isinstance(with_bias, bool):
        raise TypeError(f"with_bias must be True or False, got {with_bias!r}")
    x, dy = product.as_factors(src=src, diff_dst=diff_dst)
    spec = product.bare_spec("inner_product", _dims("src", x), precision, implementation)
    if dy.ndim != 2 or dy.shape[0] != x.shape[0]:
        raise ValueError(f"diff_dst must have shape ({x.shape[0]}, OC) for src of shape {x.shape}, got {dy.shape}")
    layout = _layout(out_layout, (dy.shape[1], *x.shape[1:]))
    dtype = product.result_dtype(out_dtype, product.default_dtype(x, dy), x, dy)
    spec = gradients.backward_weights(spec, layout, dtype)
    diff_weights = partitioning.product(spec, Factors.of(x, dy), out_sharding)
    diff_bias = bias_gradient(dy, dtype) if with_bias else None
    return WeightGradients(diff_weights.data if out_layout is None else diff_weights, diff_bias)


def bias_gradient(diff_dst: Tensor, dtype: DType) -> jax.Array:
    """The sum of each channel."""
    exact = product.default_dtype(diff_dst, diff_dst) == dtypes.S32
    wide = dtypes.S32 if exact else dtypes.accumulator(diff_dst.dtype)
    return dtypes.cast(real_values(diff_dst, wide).sum((0, *range(2, diff_dst.ndim)), wide), dtype)


def _dims(name: str, t: Tensor) -> tuple[Dims, Dims, Dims]:
    if not 2 <= t.ndim <= 5:
        raise ValueError(f"{name} must have 2 to 5 axes, of which 0 to 3 are spatial, got shape {t.shape}")
    contracted = range(2, t.ndim + 1)
    return (0, *contracted), (1, *contracted), (0, 1)


def _layout(out_layout: str | Layout | None, shape: Shape) -> Layout:
    return Layout(()) if out_layout is None else as_layout(out_layout, "out_layout", shape)


def _listed(shape: Shape) -> str:
    return ", ".join(map(str, shape))
