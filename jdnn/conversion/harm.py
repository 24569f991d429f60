"""What a recipe for one array would add to the squared error, to first order.

Rounding errors are close to independent. So with `g` the gradient of `measure.probe`, errors `e` in the weights or in
the inputs of their products add ``sum((g * e) ** 2)``, and one backward pass prices every recipe of every array.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.compiler.graph import Node
from jdnn.compiler.observing import Use
from jdnn.conversion import headroom, smoothing
from jdnn.conversion.recipes import Recipe
from jdnn.conversion.static import Static
from jdnn.core import dtypes
from jdnn.core.storage import WHOLE
from jdnn.layouts import ceil_div

Narrowing = tuple[str, int]
"""What the inputs of a product are rounded to, and in groups of how many."""
SMOOTHED = "smoothed int8", WHOLE

FEWEST_CHANNELS = 8
"""A convolution with fewer keeps its inputs as they are, as `ops.product` has it."""
_BLOCK = 1 << 16
"""The weights that are priced at a time, in the cache."""


def narrowing(recipe: Recipe) -> Narrowing | None:
    if recipe.activations is None or isinstance(recipe, Static):
        return None
    if isinstance(recipe, smoothing.Smoothed):
        return SMOOTHED
    return recipe.activations, (recipe.activations == "int8" and recipe.group_size) or WHOLE


def of_weights(w: Any, gradient: Any, role: Use, recipes: Sequence[Recipe], factors: Any = None) -> list[float]:
    """For each recipe, with the `factors` if it is smoothed. In NumPy, as XLA would compile each shape anew."""
    last = role.word_axis
    others = [a for a in role.contracted if a != last]
    order = (*(a for a in range(w.ndim) if a not in role.contracted), *others, last)
    shape = (-1, math.prod(w.shape[a] for a in others), w.shape[last])
    w, gradient = (np.asarray(x).transpose(order).reshape(shape) for x in (w, gradient))
    totals, step = np.zeros(len(recipes)), max(16, _BLOCK // w[0].size)
    for start in range(0, len(w), step):
        block, g = (x[start : start + step].astype(np.float32, "C") for x in (w, gradient))
        with np.errstate(all="ignore"):
            for i, recipe in enumerate(recipes):
                if isinstance(recipe, smoothing.Smoothed):
                    errors = _errors(block * factors, recipe, False) / factors
                else:
                    errors = _errors(block, recipe, role.channels is not None)
                terms = (errors * g).ravel()
                total = np.einsum("i,i", terms, terms)
                totals[i] += total if np.isfinite(total) else np.square(np.nan_to_num(terms, nan=0.0)).sum(dtype=float)
    return np.minimum(totals, 1e30).tolist()


def _errors(w: np.ndarray, recipe: Recipe, is_filter: bool) -> np.ndarray:
    """About those of `prepack`, for ``[outputs, other contracted axes, the axis with the groups]``."""
    if recipe.dtype not in dtypes.CODES:
        return w.astype(recipe.dtype).astype(w.dtype) - w
    length, is_whole = w.shape[2], recipe.group_size in (None, WHOLE)
    size = length if is_whole else min(length, recipe.group_size or length)
    padded = np.pad(w, [(0, 0), (0, 0), (0, -length % size)]) if length % size else w
    grouped = padded.reshape(*w.shape[:2], -1, size)
    within, (least, most) = (1, 3) if is_whole or is_filter else 3, dtypes.limits(recipe.dtype)
    if recipe.symmetric:
        levels = most if recipe.dtype in dtypes.FLOAT_CODES else (most - least + 1) / 2
        scale = np.abs(grouped).max(within, keepdims=True) / np.float32(levels)
    else:
        scale = np.ptp(grouped, within, keepdims=True) / np.float32(most - least)
    if recipe.headroom:
        scale = np.maximum(scale, headroom.least_scales(w, recipe.headroom).max(1).reshape(scale.shape))
    smallest = float(jnp.finfo(recipe.scale_dtype or np.float32).smallest_subnormal)
    scale = np.maximum(scale, np.float32(max(smallest, 2.0**-126)))
    steps = grouped / scale
    steps -= steps.astype(recipe.dtype).astype(w.dtype) if recipe.dtype in dtypes.FLOAT_CODES else np.rint(steps)
    steps *= scale
    return steps.reshape(padded.shape)[..., :length]


def tapped(node: Node, side: int, arguments: list[Any], narrowings: Sequence[Narrowing], source: Any) -> list[Any]:
    """The arguments of a node that has weights on this `side`.

    If it is a product, the gradient of `source` is then the harm of each of the `narrowings` of its other factor,
    and then each input's sum of squares, if `source` is so long.
    """
    if (found := other_factor(node, side)) is None or not jnp.issubdtype(node.inputs[found[0]].dtype, jnp.floating):
        return arguments
    position, axes = found
    x = _tap(arguments[position], source, tuple(axes), tuple(narrowings))
    return [x if i == position else other for i, other in enumerate(arguments)]


def other_factor(node: Node, side: int) -> tuple[int, Sequence[int]] | None:
    """Its position, and the axes that share a scale."""
    if node.name in ("dot_general", "ragged_dot_general") and side < 2:
        numbers = node.params.get("dimension_numbers")
        contracted, _ = numbers or node.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        return 1 - side, sorted(contracted[1 - side])
    if node.name in ("jdnn_matmul", "jdnn_inner_product") and side == 1:
        spec, src = node.params["call"].spec, node.params["call"].operands(node.inputs).src
        is_plain = spec.direction == "forward" and src.layout.is_plain
        return (0, [axis for axis, dim in enumerate(spec.src) if dim not in spec.dst]) if is_plain else None
    if node.name == "conv_general_dilated" and side == 1:
        numbers = node.params["dimension_numbers"]
        return (0, [numbers.lhs_spec[1]]) if node.inputs[1].shape[numbers.rhs_spec[1]] >= FEWEST_CHANNELS else None
    return None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _tap(x: jax.Array, source: jax.Array, axes: tuple[int, ...], narrowings: tuple[Narrowing, ...]) -> jax.Array:
    return x


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(axes: tuple[int, ...], narrowings: tuple[Narrowing, ...], saved: Any, g: jax.Array) -> Any:
    def rows(x: jax.Array) -> jax.Array:
        if (sharding := jax.typeof(x).sharding).mesh.explicit_axes:
            x = jax.reshard(x, sharding.update(spec=jax.P()))
        x = jnp.moveaxis(jnp.where(jnp.isfinite(x), x, 0).astype(np.float32), axes, range(-len(axes), 0))
        return x.reshape(-1, math.prod(x.shape[x.ndim - len(axes) :]))

    x, gradient, inputs = rows(saved[0]), rows(g), len(saved[1]) - len(narrowings)
    power = jnp.square(x).sum(0) if inputs == x.shape[1] else jnp.zeros(inputs, np.float32)
    harms = _harms([own for own in narrowings if own != SMOOTHED], x, gradient)
    if SMOOTHED in narrowings:  # by the factors of these rows alone
        factors = smoothing.factors(jnp.square(x).sum(0))[None]
        own = _harms([("int8", WHOLE)], x / factors, gradient * factors)
        harms = jnp.insert(harms, narrowings.index(SMOOTHED), own)
    return g, jnp.concatenate([harms, power]) if inputs else harms


def _harms(narrowings: Sequence[Narrowing], x: jax.Array, gradient: jax.Array) -> jax.Array:
    sizes = [x.shape[1] if size == WHOLE else min(size, x.shape[1]) for _, size in narrowings]
    unit = math.gcd(*(size for size in sizes if size < x.shape[1])) or x.shape[1]
    x, gradient = (_in_groups(y, unit) for y in (x, gradient))
    largest = jnp.abs(x).max(2)

    def scales(size: int) -> jax.Array:
        count = ceil_div(size, unit)
        return _in_groups(largest, count).max(2).repeat(count, 1)[:, : largest.shape[1], None]

    if narrowings[0][0] == "bfloat16":
        rounded = jax.lax.reduce_precision(x, 8, 7)[None]
    else:  # all in one array, as each reduction costs XLA a compilation
        scale = jnp.maximum(jnp.stack(list(map(scales, sizes))) / 127, 1e-30)
        rounded = jnp.rint(x[None] / scale) * scale
    terms = ((rounded - x[None]) * gradient[None]).reshape(len(narrowings), -1)
    return jnp.einsum("ci,ci->c", terms, terms)


def _in_groups(x: jax.Array, size: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)]).reshape(len(x), -1, size)


_tap.defvjp(lambda x, source, axes, narrowings: (x, (x, source)), _backward)
