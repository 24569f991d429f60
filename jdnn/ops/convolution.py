"""Convolution, its two backward passes, and the drop-in for `jax.lax.conv_general_dilated`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jdnn.core import dtypes, eager, settings
from jdnn.core.epilogue import PostOp
from jdnn.core.windows import Window
from jdnn.kernels.convolution import forward_dims
from jdnn.layouts import Layout, Shape, as_layout, as_shape
from jdnn.ops import product, windows
from jdnn.ops.inner_product import WeightGradients, bias_gradient
from jdnn.ops.quantization import dequantize
from jdnn.primitives import gradients, partitioning, sharding
from jdnn.primitives.contraction import Factors
from jdnn.primitives.convolution import WindowedContraction
from jdnn.tensor import Tensor, TensorLike, as_tensor, unpack, without_coding


@eager.cached("src", "weights", "bias", "post_ops", "out_scale")
def convolution(
    src: TensorLike,
    weights: TensorLike,
    bias: TensorLike | float | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: Any = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    post_ops: Sequence[PostOp] = (),
    out_dtype: Any = None,
    out_layout: str | Layout | None = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    out_sharding: Any = None,
    precision: Any = None,
    implementation: str | None = None,
) -> Any:
    """``[N, IC, *spatial]`` by ``[OC, IC / groups, *window]``, with 1 to 3 spatial axes, in any layouts.

    The window is not flipped, and padding stands for the value 0. The keywords from `post_ops` on are `matmul`'s.

    Args:
        src: An array or a `Tensor`, quantized or not.
        weights: The same; fastest after ``prepack(..., op="convolution")``.
        bias: ``[OC]``, or anything else that broadcasts against the result.
        strides: One for all spatial axes, or one for each.
        padding: "VALID", "SAME" or "SAME_LOWER" as in `jax.lax`; an amount for both ends of every spatial axis; or an
            amount or a ``(low, high)`` pair for each.
        dilation: The distance between the window's taps, so 1 for none.
        groups: Output channels ``g * OC / groups`` onwards read only input channels ``g * IC / groups`` onwards.
    """
    x, w = map(without_coding, product.as_factors(src=src, weights=weights))
    spec = _checked(x.shape, w.shape, strides, padding, dilation, groups, precision, implementation)
    if bias is not None and (vector := as_tensor(bias, "bias")).ndim == 1:
        bias = _along_channels(vector, w.shape)
    return product.fused(
        spec,
        x,
        w,
        bias,
        post_ops=post_ops,
        out_dtype=out_dtype,
        out_layout=out_layout,
        out_scale=out_scale,
        out_zero_point=out_zero_point,
        out_sharding=out_sharding,
    )


@eager.cached("diff_dst", "weights")
def convolution_backward_data(
    diff_dst: TensorLike,
    weights: TensorLike,
    src_shape: Sequence[int],
    *,
    strides: int | Sequence[int] = 1,
    padding: Any = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    out_layout: str | Layout | None = None,
    out_dtype: Any = None,
    out_sharding: Any = None,
    precision: Any = None,
    implementation: str | None = None,
) -> Any:
    """The pass that `jax.grad` runs for the src, of `src_shape`, of a `convolution` with these arguments.

    Quantized weights are read where they lie. The result is a `Tensor` if `out_layout` is given.
    """
    dy, w = map(without_coding, product.as_factors(diff_dst=diff_dst, weights=weights))
    shape = as_shape(src_shape, "src_shape")
    spec = _checked(shape, w.shape, strides, padding, dilation, groups, precision, implementation)
    _check_diff_dst(dy.shape, spec, shape, w.shape)
    layout = Layout(()) if out_layout is None else as_layout(out_layout, "out_layout", shape)
    dtype = product.result_dtype(out_dtype, product.default_dtype(dy, w), dy, w)
    diff_src = partitioning.product(gradients.backward_data(spec, layout, dtype), Factors.of(dy, w), out_sharding)
    return diff_src.data if out_layout is None else diff_src


@eager.cached("src", "diff_dst")
def convolution_backward_weights(
    src: TensorLike,
    diff_dst: TensorLike,
    weights_shape: Sequence[int],
    *,
    strides: int | Sequence[int] = 1,
    padding: Any = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    with_bias: bool = True,
    out_layout: str | Layout | None = None,
    out_dtype: Any = None,
    out_sharding: Any = None,
    precision: Any = None,
    implementation: str | None = None,
) -> WeightGradients:
    """The pass that `jax.grad` runs for the weights, of `weights_shape`, of a `convolution` with these arguments.

    Returns:
        `diff_weights`, a `Tensor` if `out_layout` is given, and `diff_bias`, the sum of each channel of `diff_dst`, or
        None without `with_bias`.
    """
    if not isinstance(with_bias, bool):
        raise TypeError(f"with_bias must be True or False, got {with_bias!r}")
    x, dy = map(without_coding, product.as_factors(src=src, diff_dst=diff_dst))
    shape = as_shape(weights_shape, "weights_shape")
    spec = _checked(x.shape, shape, strides, padding, dilation, groups, precision, implementation)
    _check_diff_dst(dy.shape, spec, x.shape, shape)
    layout = Layout(()) if out_layout is None else as_layout(out_layout, "out_layout", shape)
    dtype = product.result_dtype(out_dtype, product.default_dtype(x, dy), x, dy)
    factors = Factors(x, Tensor(*dy.leaves, format=dy.format))  # only a filter is read in place from a stack
    diff_weights = partitioning.product(gradients.backward_weights(spec, layout, dtype), factors, out_sharding)
    diff_bias = bias_gradient(dy, dtype) if with_bias else None
    return WeightGradients(diff_weights.data if out_layout is None else diff_weights, diff_bias)


def conv_general_dilated(
    lhs: TensorLike,
    rhs: TensorLike,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated` on jdnn's kernels, also for `Tensor`s; it serves as a Flax layer's argument.

    With a `Tensor`, the result's type is that of `convolution`. What is no jdnn convolution goes to JAX, a `Tensor`
    dequantized, which is an error only if `implementation` names a kernel.
    """
    x, w = without_coding(as_tensor(lhs, "lhs")), without_coding(as_tensor(rhs, "rhs"))
    has_tensor = isinstance(lhs, Tensor) or isinstance(rhs, Tensor)
    options = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers, feature_group_count)

    def in_jax(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        rest = (batch_group_count, precision, preferred_element_type, out_sharding)
        return lax.conv_general_dilated(lhs, rhs, *options, *rest)

    if has_tensor:
        default = product.default_dtype(*product.as_factors(lhs=x, rhs=w))
        dtype = default if preferred_element_type is None else preferred_element_type
    else:
        dtype = jax.eval_shape(in_jax, lhs, rhs).dtype  # JAX's own errors come from here
    if batch_group_count != 1 or not 3 <= x.ndim <= 5 or not (has_tensor or _suits_kernels(x.dtype, dtype)):
        if implementation is not None and settings.resolve(implementation) != "xla":
            raise NotImplementedError(
                f"implementation={implementation!r} cannot run a convolution of {x.dtype}{list(x.shape)} to {dtype} "
                f"with batch_group_count={batch_group_count}"
            )
        return in_jax(*(dequantize(t, dtype) for t in (x, w))) if has_tensor else in_jax(unpack(x), unpack(w))
    numbers = lax.conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    x, w = x.transpose(numbers.lhs_spec), w.transpose(numbers.rhs_spec)
    dilations = (1 if dilation is None else dilation for dilation in (rhs_dilation, lhs_dilation))
    _check_channels(x.shape, w.shape, feature_group_count)
    found = windows.as_windows(x.shape[2:], w.shape[2:], window_strides, padding, *dilations)
    spec = forward_spec(found, x.shape, feature_group_count, precision, implementation)
    return general(spec, x, w, numbers.out_spec, out_dtype=dtype, out_sharding=out_sharding)


def general(
    spec: WindowedContraction,
    src: Tensor,
    weights: Tensor,
    out_spec: Sequence[int],
    *,
    out_sharding: Any = None,
    **options: Any,
) -> jax.Array:
    """A convolution whose result is a plain array with its axis ``i`` at ``out_spec[i]``, as in `jax.lax`."""
    if out_sharding is not None:
        split = sharding.as_logical_split(out_sharding, src.ndim, "out_sharding")
        logical = jax.P(*(split[axis] or None for axis in out_spec))
        out_sharding = out_sharding.update(spec=logical) if isinstance(out_sharding, jax.NamedSharding) else logical
    layout = Layout(tuple(map(list(out_spec).index, range(src.ndim))))
    return product.fused(spec, src, weights, out_layout=layout, out_sharding=out_sharding, **options).data


def forward_spec(
    found: tuple[Window, ...], src: Shape, groups: int, precision: Any, implementation: str | None
) -> WindowedContraction:
    bare = product.bare_spec("convolution", forward_dims(len(found), groups), precision, implementation)
    return WindowedContraction(**vars(bare), windows=found, groups=int(groups), extents=tuple(src[2:]))


def _suits_kernels(lhs: Any, result: Any) -> bool:
    """Whether `jax.lax` means by these types what jdnn does. Its narrow integer results wrap."""
    floats = (*dtypes.FLOATS, *dtypes.WIDE)
    return (lhs in floats and result in floats) or (lhs in (dtypes.S8, dtypes.U8) and result == dtypes.S32)


def _checked(
    src: Shape,
    weights: Shape,
    strides: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    precision: Any,
    implementation: str | None,
) -> WindowedContraction:
    _check_channels(src, weights, groups)
    found = windows.as_windows(src[2:], weights[2:], strides, padding, dilation)
    windows.check_fit(found, src[2:], "weights")
    return forward_spec(found, src, groups, precision, implementation)


def _check_channels(src: Shape, weights: Shape, groups: Any) -> None:
    if not 3 <= len(src) <= 5:
        raise ValueError(f"src must have shape (N, IC, *spatial) with 1 to 3 spatial axes, got {src}")
    if not windows.is_integer(groups):
        raise TypeError(f"groups must be an integer, got {groups!r}")
    if groups < 1 or src[1] % groups:
        raise ValueError(f"groups must be positive and divide the {src[1]} channels of src, got {groups}")
    if len(weights) != len(src) or weights[1] != src[1] // groups:
        raise ValueError(
            f"weights must have shape (OC, {src[1] // groups}, *window) with {len(src) - 2} window axes for src of "
            f"shape {src}{f' in {groups} groups' * (groups > 1)}, got {weights}"
        )
    if weights[0] % groups:
        raise ValueError(f"groups must divide the {weights[0]} output channels of weights, got {groups}")
    if 0 in weights[2:]:
        raise ValueError(f"weights must have a window of at least one tap, got shape {weights}")


def _check_diff_dst(diff_dst: Shape, spec: WindowedContraction, src: Shape, weights: Shape) -> None:
    needed = (src[0], weights[0], *map(Window.positions, spec.windows, src[2:]))
    if diff_dst != needed:
        raise ValueError(
            f"diff_dst must have shape {needed} for src of shape {src} and weights of shape {weights}, got {diff_dst}"
        )


def _along_channels(bias: Tensor, weights: Shape) -> jax.Array:
    if bias.shape[0] not in (1, weights[0]):
        raise ValueError(f"bias must have one value for each of the {weights[0]} output channels, got {bias.shape}")
    values = dequantize(bias) if bias.is_quantized else unpack(bias)
    return values.reshape(-1, *[1] * (len(weights) - 2))
