"""Checks on the scales, zero points and group shapes that callers give."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jdnn.core import dtypes, storage
from jdnn.core.dtypes import DType
from jdnn.core.storage import WHOLE
from jdnn.formats import Grouping
from jdnn.layouts import Shape
from jdnn.tensor import as_array


class PerGroup(NamedTuple):
    """A scale or a zero point as a `Tensor` holds it. Both fields are None where there is none."""

    leaf: Any = None
    grouping: Grouping | None = None


def as_groups(group_shape: Sequence[int] | None, shape: Shape) -> tuple[int, ...]:
    """The group size along every axis."""
    if group_shape is None:
        return (WHOLE,) * len(shape)
    try:
        sizes = tuple(map(operator.index, group_shape))
    except TypeError:
        raise TypeError(f"group_shape must be a sequence of integers or None, got {group_shape!r}") from None
    if len(sizes) > len(shape) or any(size < 1 and size != WHOLE for size in sizes):
        raise ValueError(
            f"group_shape must be at most {len(shape)} sizes for shape {shape}, each positive or -1, got {sizes}"
        )
    sizes = (1,) * (len(shape) - len(sizes)) + sizes
    return tuple(WHOLE if isinstance(n, int) and size >= n > 0 else size for size, n in zip(sizes, shape, strict=True))


def grouping_of(groups: tuple[int, ...]) -> Grouping:
    """Leaves out the leading axes whose groups the leaf's shape tells, so that they can be mapped over."""
    return Grouping(groups[next((i for i, size in enumerate(groups) if size > 1), len(groups)) :])


def as_scale(scale: Any, shape: Shape, group_shape: Sequence[int] | None, name: str = "scale") -> PerGroup:
    if scale is None:
        return PerGroup()
    leaf = as_array(scale, name)
    if isinstance(scale, int) or jax.typeof(leaf).weak_type:
        leaf = leaf.astype(dtypes.F32 if leaf.dtype.kind != "c" else leaf.dtype)
    dtypes.as_dtype(leaf.dtype, name, (*dtypes.SCALES, dtypes.WIDE[0]))
    return _covering(leaf, shape, group_shape, name, broadcasts=False)


def as_zero_point(
    zero_point: Any, dtype: DType, shape: Shape, group_shape: Sequence[int] | None, name: str = "zero_point"
) -> PerGroup:
    """A zero point for codes of `dtype`. One that is traced cannot be checked, and saturates."""
    if zero_point is None:
        return PerGroup()
    if dtype in dtypes.FLOAT_CODES:
        raise ValueError(f"{name} must be None for {dtype}, which is symmetric, got {zero_point!r}")
    leaf = as_array(zero_point, name)
    if not dtypes.is_integer(leaf.dtype):
        raise TypeError(f"{name} must be an integer or an array of integers, got {leaf.dtype}")
    dtype = dtype if dtypes.is_integer(dtype) else dtypes.S32
    check_range(zero_point, dtype, name)
    return _covering(dtypes.cast(leaf, dtype), shape, group_shape, name, broadcasts=True)


def check_range(values: Any, dtype: DType, name: str) -> None:
    """Refuses integers that `dtype` cannot hold, if they are known."""
    if isinstance(values, jax.core.Tracer) or not getattr(values, "is_fully_addressable", True) or not np.size(values):
        return
    known, (low, high) = np.asarray(values), dtypes.limits(dtype)
    if (least := int(known.min())) < low or (most := int(known.max())) > high:
        raise ValueError(f"{name} must lie in [{low}, {high}] for {dtype}, got {least if least < low else most}")


def _covering(
    leaf: jax.Array, shape: Shape, group_shape: Sequence[int] | None, name: str, broadcasts: bool
) -> PerGroup:
    stated = as_groups(group_shape, shape)
    if leaf.ndim == 0:
        return PerGroup(leaf.reshape((1,) * len(shape)), Grouping(()))
    if group_shape is not None:
        needed = storage.group_counts(shape, stated)
        if broadcasts and leaf.ndim == len(shape):
            stated = tuple(WHOLE if count == 1 else size for size, count in zip(stated, leaf.shape, strict=True))
        if leaf.shape != storage.group_counts(shape, stated):
            raise ValueError(
                f"{name} must be a scalar or have shape {list(needed)} for groups of {tuple(group_shape)} "
                f"in shape {list(shape)}, got {list(leaf.shape)}"
            )
        return PerGroup(leaf, grouping_of(stated))
    pairs = list(zip(shape, leaf.shape, strict=False))
    if leaf.ndim != len(shape) or not all(count in (1, n) or (count and n and n % count == 0) for n, count in pairs):
        raise ValueError(
            f"{name} must be a scalar, or have {len(shape)} axes that each divide those of shape {list(shape)}, "
            f"got {list(leaf.shape)}. A short last group needs `group_shape`"
        )
    return PerGroup(leaf, grouping_of(tuple(WHOLE if c == 1 else 1 if c == n else n // c for n, c in pairs)))
