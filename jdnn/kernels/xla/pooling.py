"""Pooling in plain JAX."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.core import dtypes, storage
from jdnn.core.windows import Window
from jdnn.kernels.problem import Pooling
from jdnn.kernels.xla.memory import read, read_spread
from jdnn.layouts import Layout


def pooling(problem: Pooling, arrays: Sequence[jax.Array], platform: str) -> jax.Array:
    """The axes are put in the order in which they lie, so that XLA has nothing to transpose round a window."""
    src, dst = problem.src.data, problem.dst
    if 0 in problem.sizes:
        return jnp.zeros(dst.stored_shape, dst.stored_dtype)
    order = Layout.plain(len(src.shape)).outer if src.layout.blocks else src.layout.outer
    form = _Form(problem, order)
    x = read(src, arrays).transpose(order)
    if problem.reduction == "max":
        result = form.maximum(x)
    elif problem.reduction == "argmax":
        result = form.arg_maximum(x)
    else:
        zero_point = read_spread(problem.src.zero_point, arrays, src.shape)
        zero_point = None if zero_point is None else zero_point.transpose(order)
        x = storage.decode(x, None, zero_point, dtypes.accumulator(src.dtype))
        taps = None if problem.taps is None else read(problem.taps, arrays).transpose(order)
        result = form.transposed(x, taps) if problem.transposed else form.linear(x, taps)
        result = result if zero_point is None else dtypes.settled(result) + zero_point.astype(result.dtype)
    result = result.transpose([order.index(axis) for axis in range(len(order))])
    return storage.store(dtypes.cast(result, dst.dtype), dst.layout, dst.dtype)


class _Form:
    """The reductions, on arrays whose axes are the problem's in this `order`."""

    def __init__(self, problem: Pooling, order: Sequence[int]) -> None:
        self.problem, first = problem, len(order) - len(problem.windows)
        self.axes = [order.index(axis) for axis in range(first, len(order))]
        self.image, self.pooled = (tuple(m.shape[axis] for axis in order) for m in (problem.image, problem.pooled))

    def _reduce(self, operands: Any, initial: Any, combine: Any) -> Any:
        windows = dict(zip(self.axes, self.problem.windows, strict=True))
        rows = [
            (w.size, w.stride, w.padding, w.dilation) if (w := windows.get(axis)) else (1, 1, (0, 0), 1)
            for axis in range(len(self.image))
        ]
        sizes, strides, padding, dilation = zip(*rows, strict=True)
        return lax.reduce_window(operands, initial, combine, sizes, strides, padding, None, dilation)

    def _along(self, axis: int, shape: Sequence[Any]) -> jax.Array:
        """The index along one axis, with length 1 along the others."""
        return lax.broadcasted_iota(dtypes.S32, [n if a == axis else 1 for a, n in enumerate(shape)], axis)

    def maximum(self, x: jax.Array) -> jax.Array:
        x = x.astype(dtypes.F32) if self.problem.dst.dtype in dtypes.FLOAT_CODES else x
        lowest = dtypes.limits(x.dtype)[0] if dtypes.is_integer(x.dtype) else -math.inf
        return self._reduce(x, x.dtype.type(lowest), lax.max)

    def arg_maximum(self, x: jax.Array) -> jax.Array:
        """Each element carries its place in its image, from which the tap follows."""

        def later_unless_smaller(a: Any, b: Any) -> Any:
            in_order = a[1] < b[1]
            keeps_first = jnp.where(in_order, (a[0] >= b[0]) & (a[1] >= 0), (b[0] >= a[0]) & (b[1] >= 0))
            return tuple(jnp.where(keeps_first == in_order, u, v) for u, v in zip(a, b, strict=True))

        x, lengths = x.astype(dtypes.accumulator(x.dtype)), [self.image[axis] for axis in self.axes]
        places = jnp.broadcast_to(_flat([self._along(axis, self.image) for axis in self.axes], lengths), x.shape)
        _, place = self._reduce((x, places), (x.dtype.type(-math.inf), dtypes.S32.type(-1)), later_unless_smaller)
        taps = [
            (index + w.padding[0] - self._along(axis, self.pooled) * w.stride) // w.dilation
            for index, axis, w in zip(_digits(place, lengths), self.axes, self.problem.windows, strict=True)
        ]
        return _flat(taps, [w.size for w in self.problem.windows])

    def linear(self, x: jax.Array, taps: jax.Array | None) -> jax.Array:
        if taps is not None:
            return self._picked(x, taps)
        total = self._reduce(x, x.dtype.type(0), lax.add)
        if self.problem.reduction == "sum":
            return total
        count = functools.reduce(jnp.multiply, map(self._count, self.axes, self.problem.windows)).astype(x.dtype)
        return dtypes.divide(total, count) if self.problem.dst.dtype in (*dtypes.CODES, dtypes.S32) else total / count

    def transposed(self, x: jax.Array, taps: jax.Array | None) -> jax.Array:
        _, pull_back = jax.vjp(lambda image: self.linear(image, taps), jnp.zeros_like(x, shape=self.image))
        return pull_back(x)[0]

    def _count(self, axis: int, w: Window) -> jax.Array:
        """The taps along one axis that an average counts."""
        if self.problem.reduction == "average":
            return jnp.int32(w.size)
        origin = self._along(axis, self.pooled) * w.stride - w.padding[0]
        first, end = (
            jnp.clip((edge - origin + w.dilation - 1) // w.dilation, 0, w.size) for edge in (0, self.image[axis])
        )
        return end - first

    def _picked(self, x: jax.Array, taps: jax.Array) -> jax.Array:
        digits = _digits(taps.astype(dtypes.S32), [w.size for w in self.problem.windows])
        index = [self._along(axis, self.pooled) for axis in range(x.ndim)]
        for tap, axis, w in zip(digits, self.axes, self.problem.windows, strict=True):
            index[axis] = index[axis] * w.stride + tap * w.dilation - w.padding[0]
        return x.at[tuple(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _flat(digits: Sequence[jax.Array], counts: Sequence[Any]) -> jax.Array:
    return functools.reduce(jnp.add, (digit * math.prod(counts[i + 1 :]) for i, digit in enumerate(digits)))


def _digits(flat: jax.Array, counts: Sequence[Any]) -> list[jax.Array]:
    return [flat // math.prod(counts[i + 1 :]) % count for i, count in enumerate(counts)]
