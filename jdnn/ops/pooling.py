"""Max pooling and average pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdnn.core import dtypes, eager, settings, storage
from jdnn.core.windows import Window
from jdnn.formats import Format
from jdnn.layouts import Shape
from jdnn.ops import windows
from jdnn.primitives.pooling import Pool, Pooled, split_pool
from jdnn.tensor import Tensor, TensorLike, as_tensor, codes_of, from_values, logical_values, without_coding

_TYPES = (*dtypes.FLOATS, dtypes.WIDE[0], *dtypes.CODES, dtypes.S32)


@eager.cached("src")
def max_pool(
    src: TensorLike,
    window: int | Sequence[int],
    *,
    strides: int | Sequence[int] | None = None,
    padding: Any = "VALID",
    dilation: int | Sequence[int] = 1,
    implementation: str | None = None,
) -> Any:
    """The largest value under each window of ``[N, C, *spatial]``, with 1 to 3 spatial axes. Padding never wins.

    Among equal values, the gradient goes to the first.

    Args:
        src: An array or a `Tensor`; the result is of the same kind, type and layout. A quantized one keeps its scales
            and zero points, which must not vary along the spatial axes.
        window: Its size along all spatial axes, or along each.
        strides: Likewise; the window's size by default.
        padding: As in `convolution`. Every window must meet the image.
        dilation: The distance between the window's taps.
        implementation: "xla" or "llvm" forces one.
    """
    t, spec = _checked(src, "max", window, strides, padding, dilation, implementation)

    def largest(codes: Tensor) -> Tensor:
        return split_pool(spec, Pooled(codes))

    if t.scale is None or t.scale.dtype == dtypes.E8M0:
        return _like(src, t, largest(codes_of(t)))
    # A negative scale makes the least code the largest value.
    flips = storage.spread(t.scale.astype(dtypes.accumulator(t.scale.dtype)) < 0, t.shape, t.groups[0])
    mirror = lambda codes: _mirrored(codes, flips)  # noqa: E731
    return _like(src, t, lax.cond(flips.any(), lambda codes: mirror(largest(mirror(codes))), largest, codes_of(t)))


@eager.cached("src")
def avg_pool(
    src: TensorLike,
    window: int | Sequence[int],
    *,
    strides: int | Sequence[int] | None = None,
    padding: Any = "VALID",
    dilation: int | Sequence[int] = 1,
    count_include_pad: bool = True,
    implementation: str | None = None,
) -> Any:
    """The mean of each window, summed in float32 and rounded once to the type of `src`.

    With `count_include_pad`, padding counts as the value 0; without, only the taps that meet the image count. The other
    arguments are those of `max_pool`.
    """
    if not isinstance(count_include_pad, bool):
        raise TypeError(f"count_include_pad must be True or False, got {count_include_pad!r}")
    t, spec = _checked(src, "average", window, strides, padding, dilation, implementation)
    if not count_include_pad and any(w.padding != (0, 0) for w in spec.windows):
        spec = replace(spec, reduction="average_inside")
    shifted = Tensor(t.data, None, t.leaves[2], format=replace(t.format, scale=None))
    return _like(src, t, split_pool(spec, Pooled(shifted)))


def _checked(
    src: Any, reduction: str, window: Any, strides: Any, padding: Any, dilation: Any, implementation: str | None
) -> tuple[Tensor, Pool]:
    t = without_coding(as_tensor(src, "src"))
    dtypes.as_dtype(t.dtype, "src", _TYPES)
    if not 3 <= t.ndim <= 5:
        raise ValueError(f"src must have shape (N, C, *spatial) with 1 to 3 spatial axes, got {t.shape}")
    for name, groups in zip(("scale", "zero point"), t.groups, strict=True):
        if groups and set(groups[2:]) != {storage.WHOLE}:
            raise ValueError(
                f"the {name} of src must be the same all over each image, got groups of {groups}: `dequantize` it first"
            )
    extents, sizes = t.shape[2:], windows.per_axis(window, "window", t.ndim - 2)
    found = windows.as_windows(extents, sizes, sizes if strides is None else strides, padding, dilation)
    windows.check_fit(found, extents, "window")
    if (axis := axis_with_an_empty_window(found, extents)) is not None:
        raise ValueError(
            f"padding must leave every window an element of src, got the window {found[axis]} on spatial axis {axis}, "
            f"which is {extents[axis]} long"
        )
    return t, Pool(reduction, found, implementation=settings.resolve(implementation))


def axis_with_an_empty_window(found: Sequence[Window], extents: Shape) -> int | None:
    """The first spatial axis on which all taps of some window are padding."""
    for axis, (w, extent) in enumerate(zip(found, extents, strict=True)):
        if not jax.export.is_symbolic_dim(extent) and (count := w.positions(extent)):
            first, last = -w.padding[0], (count - 1) * w.stride - w.padding[0]
            if first + w.span <= 0 or last >= extent:
                return axis
            # A window can also straddle the image. Those that start before it repeat after `dilation` of them.
            if (
                extent < w.dilation
                and (np.arange(first, min(last + 1, 0), w.stride)[: w.dilation] % w.dilation >= extent).any()
            ):
                return axis
    return None


def _mirrored(codes: Tensor, where: jax.Array) -> Tensor:
    """The codes, with their order reversed in some places."""
    x = logical_values(codes)
    mirror = sum(dtypes.limits(codes.dtype)) - x if dtypes.is_integer(codes.dtype) else -x
    return from_values(jnp.where(where, mirror, x), codes.layout, codes.dtype)


def _like(src: Any, t: Tensor, codes: Tensor) -> Any:
    if not isinstance(src, Tensor):
        return codes.codes()
    format = Format.of(codes.shape, codes.layout, codes.dtype, t.format.scale, t.format.zero_point)
    return Tensor(codes.data, *t.leaves[1:], format=format)
