"""The sums of a convolution in plain JAX. `product` does all that comes before and after them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdnn.core.dtypes import S32
from jdnn.core.windows import Window
from jdnn.kernels.convolution import Convolution
from jdnn.kernels.problem import EXACT_TERMS
from jdnn.layouts import round_up

Pass = Callable[[jax.Array, jax.Array], jax.Array]


def float_sum(problem: Convolution, src: jax.Array, weights: jax.Array) -> jax.Array:
    """In the type of the factors. A backward pass is JAX's own transpose of the forward one."""
    windows, (image, filter, _) = problem.windows, problem.roles
    if 0 in problem.sizes:
        return jnp.zeros(problem.dst.shape, src.dtype)

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        strides, dilation = [own.stride for own in windows], [own.dilation for own in windows]
        padding, spread = [own.padding for own in windows], [own.input_dilation for own in windows]
        if any(min(own.padding) < 0 for own in windows):  # jaxlib 0.10 may read past the image
            edges = [(*own.padding, own.input_dilation - 1) for own in windows]
            x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), (0, 0, 0), *edges])
            padding, spread = [(0, 0)] * len(windows), [1] * len(windows)
        return lax.conv_general_dilated(
            x, w, strides, padding, spread, dilation, feature_group_count=problem.groups, precision=problem.precision
        )

    forward = _mapped(convolve, problem, *(memory.dims for memory in problem.roles))
    if problem.direction == "forward":
        return forward(src, weights)
    if problem.direction == "backward_data":
        return _transposed(lambda x: forward(x, weights), image.shape, src)
    return _transposed(lambda w: forward(src, w), filter.shape, weights)


def _transposed(linear: Callable[[jax.Array], jax.Array], shape: tuple[int, ...], cotangent: jax.Array) -> jax.Array:
    origin = jnp.zeros_like(cotangent, shape=shape)  # inside `shard_map` it varies as the cotangent does
    return jax.vjp(linear, origin)[1](cotangent)[0]


def _mapped(single: Pass, problem: Convolution, *dims: tuple[int | None, ...]) -> Pass:
    """A pass over the leading axes that its two factors and its result have, by their `dims`."""
    first, second, result = (list(own[: -len(problem.windows) - 2]) for own in dims)

    def over(first: list[int | None], second: list[int | None], order: list[int | None]) -> Pass:
        if not order:
            return single
        dim, *rest = order
        axes = tuple(own.index(dim) if dim in own else None for own in (first, second))
        inner = jax.vmap(over([d for d in first if d != dim], [d for d in second if d != dim], rest), axes)
        return inner if dim in result else lambda x, y: inner(x, y).sum(0)

    order = [*result, *(dim for dim in first if dim not in result)]
    if second[:1] == [None]:  # the one layer that is left of a stack
        return lambda x, y: over(first, second[1:], order)(x, y[0])
    return over(first, second, order)


def integer_sums(problem: Convolution, src: jax.Array, weights: jax.Array) -> list[jax.Array]:
    """As `product` wants them. The windows are gathered for a dot, as XLA cannot convolve int32 on every platform."""
    if 0 in problem.sizes:
        return [jnp.zeros(problem.dst.shape, S32)]
    single = functools.partial(_PASSES[problem.direction], problem)
    runs = _mapped(single, problem, problem.src.data.dims, problem.weights.data.dims, problem.dst.dims)(src, weights)
    if runs.shape[-1] == 1:
        return [runs[..., 0]]
    return [jnp.moveaxis(runs, -1, 0), jnp.zeros(problem.dst.shape, S32)]


def _reads(window: Window, extent: int, count: int, backward: bool) -> jax.Array:
    """For each of `count` positions and each tap, the position that is read among `extent`; `extent` for padding."""
    position, tap = lax.broadcasted_iota(S32, (count, 1), 0), np.arange(window.size) * window.dilation
    if backward:
        at, step = position * window.input_dilation + window.padding[0] - tap, window.stride
    else:
        at, step = position * window.stride + tap - window.padding[0], window.input_dilation
    return jnp.where((at >= 0) & (at % step == 0), at // step, extent)


def _patches(problem: Convolution, x: jax.Array) -> jax.Array:
    """src, ``[N, C, *spatial]``, as ``[groups, N * positions, C / groups * taps]``."""
    rank, backward = len(problem.windows), problem.direction == "backward_data"
    counts = (problem.roles.image if backward else problem.roles.features).shape[-rank:]
    for axis in reversed(range(rank)):
        reads = _reads(problem.windows[axis], x.shape[2 + axis], counts[axis], backward)
        x = jnp.take(x, reads, 2 + axis, mode="fill", fill_value=0)
    x = x.reshape(x.shape[0], problem.groups, x.shape[1] // problem.groups, *x.shape[2:])
    x = x.transpose(1, 0, *range(3, x.ndim, 2), 2, *range(4, x.ndim, 2))
    return x.reshape(problem.groups, x.shape[1] * math.prod(counts), -1)


def _dot(x: jax.Array, y: jax.Array) -> jax.Array:
    """``[G, M, K]`` by ``[G, N, K]`` as ``[G, M, N, runs]``, in runs of K that cannot wrap."""
    k = x.shape[-1]
    length = k if not jax.export.is_symbolic_dim(k) and k <= EXACT_TERMS else EXACT_TERMS
    padded = (jnp.pad(z, [(0, 0), (0, 0), (0, round_up(k, length) - k)]) for z in (x, y))
    x, y = (z.reshape(*z.shape[:2], -1, length) for z in padded)
    return jnp.einsum("gmrk,gnrk->gmnr", x, y, preferred_element_type=S32)


def _as_images(problem: Convolution, sums: jax.Array) -> jax.Array:
    """``[groups, N * positions, C / groups, runs]`` as ``[N, C, *spatial, runs]``."""
    shape = problem.dst.shape[-len(problem.windows) - 2 :]
    sums = sums.reshape(problem.groups, shape[0], -1, *sums.shape[2:])
    return sums.transpose(1, 0, 3, 2, 4).reshape(*shape, -1)


def _forward(problem: Convolution, image: jax.Array, filter: jax.Array) -> jax.Array:
    columns = filter.reshape(problem.groups, filter.shape[0] // problem.groups, -1)
    return _as_images(problem, _dot(_patches(problem, image), columns))


def _backward_data(problem: Convolution, features: jax.Array, filter: jax.Array) -> jax.Array:
    grouped = filter.reshape(problem.groups, filter.shape[0] // problem.groups, filter.shape[1], -1)
    columns = grouped.swapaxes(1, 2).reshape(problem.groups, filter.shape[1], -1)
    return _as_images(problem, _dot(_patches(problem, features), columns))


def _backward_weights(problem: Convolution, image: jax.Array, features: jax.Array) -> jax.Array:
    rows = features.swapaxes(0, 1).reshape(problem.groups, features.shape[1] // problem.groups, -1)
    sums = _dot(rows, _patches(problem, image).swapaxes(1, 2))
    return sums.reshape(*problem.dst.shape[-len(problem.windows) - 2 :], -1)


_PASSES = {"forward": _forward, "backward_data": _backward_data, "backward_weights": _backward_weights}
