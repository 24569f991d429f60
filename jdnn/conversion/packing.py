"""`prepack` for a weight of any shape, whose contracted and output axes may be several, in any order."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jdnn.conversion.recipes import Recipe
from jdnn.core import storage
from jdnn.core.storage import WHOLE
from jdnn.formats import Format, Grouping
from jdnn.layouts import Layout, Shape
from jdnn.ops.prepack import prepack
from jdnn.tensor import Tensor, logical_values

_NARROWEST_PANEL = 8


def packed(
    x: Any,
    recipe: Recipe,
    contracted: Sequence[int],
    outputs: Sequence[int],
    platform: str | None,
    channels: int | None = None,
    groups: int = 1,
) -> Tensor:
    """A `Tensor` of the shape of `x`. The axes that are neither `contracted` nor `outputs` lie outermost.

    It is the filter of a convolution of so many `groups` if one of the contracted axes is named as the `channels`.
    """
    own = (
        (*contracted, *outputs) if channels is None else (*outputs, channels, *(a for a in contracted if a != channels))
    )
    order = [*(a for a in range(x.ndim) if a not in own), *own]
    ordered = x if order == sorted(order) else x.transpose(order)
    if channels is not None:
        if groups > 1 and x.shape[channels] == 1:  # a depthwise kernel multiplies floats, however narrow src is
            recipe = replace(recipe, activations=None)
        t = recipe.apply(ordered, "convolution", platform, len(own), groups)
    elif len(contracted) == len(outputs) == 1:
        t = prepack(ordered, platform=platform, **recipe.options)
    else:
        k, n = (tuple(x.shape[a] for a in axes) for axes in (contracted, outputs))
        stack, sizes = ordered.shape[: -len(k + n)], _groups(k, recipe.group_size)
        rows = (math.prod(k),) if sizes[-1] == WHOLE else (math.prod(k[:-1]), k[-1])
        matrix = prepack(ordered.reshape(*stack, *rows, math.prod(n)), platform=platform, **recipe.options)
        t = _parted(matrix, ordered.shape, sizes, len(n))
    t = t if order == sorted(order) else t.transpose(np.argsort(order).tolist())
    logical = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    return t if t.logical_dtype == logical else Tensor(*t.leaves, format=replace(t.format, logical=logical.name))


def _groups(k: Shape, size: Any) -> tuple[int, ...]:
    """The group size along each contracted axis. A group is part of the last axis, or some whole runs of it."""
    if size is None or not isinstance(size, int | np.integer) or size < 1:  # `prepack` refuses what is wrong
        return (WHOLE,) * len(k)
    runs = int(size) // k[-1]
    if len(k) > 1 and runs > 1 and size % k[-1] == 0 and (len(k) == 2 or k[-2] % runs == 0):
        return (*[1] * (len(k) - 2), runs, WHOLE)
    return (*[1] * (len(k) - 1), int(size))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _parted(matrix: Tensor, shape: Shape, groups: tuple[int, ...], outputs: int) -> Tensor:
    """`matrix` with its axes parted again. The blocks move to the last axis of each kind."""
    rank, first = len(shape), len(shape) - outputs
    axes = {matrix.ndim - 2: range(first - len(groups), first), matrix.ndim - 1: range(first, rank)}
    outer = (*range(first - len(groups)), *(a for own in matrix.layout.outer for a in axes.get(own, ())))
    blocks = ((axes[own][-1], size) for own, size in matrix.layout.blocks)
    layout = Layout(outer, tuple((a, _panel(size, shape[a]) if a >= first else size) for a, size in blocks))

    sizes = (*groups, *[1] * outputs)
    counts = storage.group_counts(shape, (1,) * (rank - len(sizes)) + sizes)
    leaves = [leaf if leaf is None else leaf.reshape(counts) for leaf in (matrix.scale, matrix.zero_point)]
    scale, zero_point = (None if leaf is None else Grouping(sizes) for leaf in leaves)
    format = Format.of(shape, layout, matrix.dtype, scale, zero_point, matrix.activations)
    return Tensor(storage.store(logical_values(matrix).reshape(shape), layout, matrix.dtype), *leaves, format=format)


def _panel(width: int, length: int) -> int:
    """Narrower panels, if that spares padding each of the many short rows, such as those of attention heads."""
    while length % width and width % 2 == 0 and width > _NARROWEST_PANEL:
        width //= 2
    return width
