"""Chooses the scale and zero point of each group of values.

8-bit types cover a group's whole range. With 16 levels, giving up part of the range usually lowers the error, so
4-bit types try several ranges and keep the one with the least squared error.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.core import dtypes, storage
from jdnn.core.dtypes import DType
from jdnn.core.storage import WHOLE

# The first of each is the plain choice, which wins ties.
_SHRINK = (1.0, 1.04, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81, 0.76)
"""The share of an asymmetric group's range that the codes span."""
_INT4_LEVELS = (7.0, -8.0, -7.5, -7.75, -8.25, -8.5, -8.8, -9.2, -9.7)
"""The code of a symmetric group's extreme value. A negative one lets the extreme use -8, whatever its sign."""
_E2M1_LEVELS = (6.0, 4.0, 4.5, 5.0, 5.5, 6.5, 7.0, 7.9)
_SMALL = 1 << 16
"""Up to so many values, one more pass over them is quicker than a second reduction."""


def calibrate(
    x: jax.Array,
    dtype: DType,
    groups: tuple[int, ...],
    symmetric: bool,
    scale_dtype: DType,
    cost: Callable[[jax.Array, Any], jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """One scale for each group, and one zero point unless the codes are signed and `symmetric`.

    An all-zero group gets the scale 1, and a group with a NaN or an infinity the scale NaN. Every other group
    dequantizes to values that are finite in the type of `x`, and in float32.

    A `cost` takes the place of the squared error. It gets the scales and zero points of all candidates, stacked. As
    one that stresses a few values gains by chance from each, there are then twice as many.
    """
    counts, source = storage.group_counts(x.shape, groups), x.dtype
    if source not in dtypes.FLOATS:  # float64, whose range no scale covers
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, *dtypes.limits(dtypes.F32)), x)
    x, within = _grouped(x.astype(dtypes.F32), groups)
    low, high, finite = _range(x, within, mirrored=symmetric and dtype not in dtypes.PACKED)
    least, most = dtypes.limits(dtype)
    unsigned = least == 0
    middle = (most + 1) // 2 if unsigned else 0

    def candidate(knob: Any) -> tuple[jax.Array, jax.Array | None]:
        if symmetric:
            extreme = jnp.where(high >= -low, high, low)
            scale = _representable(jnp.where(knob < 0, extreme, jnp.abs(extreme)) / knob, scale_dtype)
            return scale, jnp.full_like(scale, middle) if unsigned else None
        step = high / (most - least) - low / (most - least)
        scale = _representable(step * knob, scale_dtype)
        centre = (high / 2 + low / 2) / scale
        return scale, jnp.clip(dtypes.round_even((most + least) / 2 - jnp.where(step > 0, centre, 0.0)), least, most)

    def error(knob: jax.Array) -> jax.Array:
        scale, zero_point = candidate(knob)
        steps = x / scale if zero_point is None else x / scale + zero_point
        unit = scale / jnp.maximum(high, -low)  # keeps the squares within float32's range
        return jnp.square((dtypes.cast(steps, dtype).astype(x.dtype) - steps) * unit).sum(within, keepdims=True)

    knob: Any = float(most - middle) if symmetric else 1.0
    if dtype in dtypes.PACKED:
        knobs: Any = _SHRINK if not symmetric else _E2M1_LEVELS if dtype == dtypes.E2M1 else _INT4_LEVELS
        if cost is not None:
            knobs = (*knobs, *((a + b) / 2 for a, b in pairwise(sorted(knobs)) if a * b > 0))
        tried = jnp.array([abs(k) if scale_dtype == dtypes.E8M0 else k for k in knobs], x.dtype)
        errors = lax.map(error, tried) if cost is None else cost(*jax.vmap(candidate)(tried))
        best = jnp.argmin(jnp.where(errors == errors, errors, jnp.inf), axis=0)
        knob = sum(jnp.where(best == i, tried[i], 0.0) for i in range(len(knobs)))
    scale, zero_point = candidate(knob)
    scale = _without_overflow(scale, zero_point, (low, high), source, dtype, scale_dtype)
    scale = jnp.where(finite, scale, jnp.nan).astype(scale_dtype).reshape(counts)
    return scale, None if zero_point is None else dtypes.cast(jnp.where(finite, zero_point, 0.0), dtype).reshape(counts)


def _range(x: jax.Array, within: tuple[int, ...], *, mirrored: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The least and the greatest of each group and zero, and whether it is all finite.

    A `mirrored` range takes one reduction less. Before JAX 0.12 a maximum on the CPU may drop NaN, so a small array
    has it replaced first, and a large one, which is dear to store again, has it found by a sum.
    """
    small = isinstance(x.size, int) and x.size <= _SMALL
    x = jnp.where(x == x, x, jnp.inf) if small else x
    high = (jnp.abs(x) if mirrored else x).max(within, keepdims=True, initial=0.0)
    low = -high if mirrored else x.min(within, keepdims=True, initial=0.0)
    finite = jnp.isfinite(low) & jnp.isfinite(high)
    return low, high, finite if small else finite & ~jnp.isnan((x * x).sum(within, keepdims=True))


def _grouped(x: jax.Array, groups: tuple[int, ...]) -> tuple[jax.Array, tuple[int, ...]]:
    """`x` with its grouped axes split in two, and the axes that lie within a group. Zeros fill a short group."""
    within: list[int] = []
    axis = 0
    for count, size in zip(storage.group_counts(x.shape, groups), groups, strict=True):
        if size > 1:
            if (missing := count * size - x.shape[axis]) != 0:
                x = jnp.pad(x, [(0, missing if i == axis else 0) for i in range(x.ndim)])
            x = x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
            axis += 1
        if size > 1 or size == WHOLE:
            within.append(axis)
        axis += 1
    return x, tuple(within)


def _without_overflow(
    scale: jax.Array, zero_point: Any, ends: tuple[jax.Array, ...], source: DType, dtype: DType, scale_dtype: DType
) -> jax.Array:
    """`scale`, lowered where one of the `ends` of a group would come back beyond the range of the type `source`.

    The lowered scale keeps every code in range. A coarse type of scale pays dearly for that, so a code that would
    overflow but is not used is let be.
    """
    (least, most), offset = dtypes.limits(dtype), 0.0 if zero_point is None else zero_point
    limit = dtypes.limits(source if source in dtypes.FLOATS else dtypes.F32)[1] / (1 + 2.0**-21)
    used = reach = jnp.maximum(most - offset, offset - least)
    if source in dtypes.FLOATS:  # the ends of float64 values are not known exactly
        codes = (storage.encode(end, scale, zero_point, dtype).astype(scale.dtype) for end in ends)
        used = jnp.maximum(*(jnp.abs(code - offset) for code in codes))
    lowered = _representable(jnp.sign(scale) * limit / reach / (1 + float(jnp.finfo(scale_dtype).eps)), scale_dtype)
    return jnp.where(jnp.abs(scale) * used > limit, lowered, scale)


def _representable(scale: jax.Array, dtype: DType) -> jax.Array:
    """`scale` as a float32 that `dtype` holds and that is not zero, rounded away from zero so that no range is lost."""
    info = jnp.finfo(dtype)
    subnormal = 2.0 ** (info.minexp - info.nmant)
    size = jnp.clip(jnp.where(scale == 0, 1.0, jnp.abs(scale)), max(subnormal, 2.0**-126), float(info.max))
    if dtype != dtypes.F32:
        dropped = (1 << (23 - info.nmant)) - 1
        bits = lax.bitcast_convert_type(size, dtypes.S32)
        size = lax.bitcast_convert_type((bits + dropped) & ~dropped, dtypes.F32)
        if subnormal > 2.0**-126:
            size = jnp.where(size < 2.0**info.minexp, jnp.ceil(size / subnormal) * subnormal, size)
    return jnp.where(scale < 0, -size, size)
