"""Rounds int8 weights a little more coarsely, so that a CPU without byte dot products can sum them in 16 bits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jdnn import layouts
from jdnn.compiler.observing import Use
from jdnn.conversion.recipes import Recipe
from jdnn.core import dtypes, storage
from jdnn.core.codes import HEADROOM_SUM, HEADROOMS
from jdnn.core.storage import WHOLE
from jdnn.kernels.llvm.runtime import host
from jdnn.layouts import Shape, ceil_div
from jdnn.ops.prepack import as_platform
from jdnn.tensor import Tensor, grouped_leaves

_WORD = 4
_HALVINGS = 60


def is_useful(platform: str | None) -> bool:
    isa = host.current() if as_platform(platform) == "cpu" else None
    return isa is not None and isa.arch == "x86_64" and isa.byte_dot is None


def offers(recipe: Recipe, shape: Shape, role: Use) -> list[Recipe]:
    """`recipe`, and then with each headroom that fits a whole number of times into the axis of the words."""
    is_plain = recipe.symmetric and recipe.group_size in (None, WHOLE) and recipe.scale_dtype is None
    if recipe.dtype != dtypes.S8 or recipe.activations != "int8" or not is_plain or role.groups > 1:
        return [recipe]
    words = ceil_div(shape[role.word_axis], _WORD)
    return [recipe, *(replace(recipe, headroom=own) for own in HEADROOMS if words % own == 0)]


def slowness(words: int) -> float:
    """Each word takes one multiplication, and widening their sum another. Without headroom each takes two."""
    return (1 + 1 / (words or 1)) / 2


def chosen(harms: Mapping[int, Mapping[int, float]], work: Mapping[int, int], room: float) -> dict[int, int]:
    """Given the `harms` of each array by headroom, those that save the most time and add no more than the `room`."""

    def at_price(price: float) -> dict[int, int]:
        return {
            key: min(own, key=lambda words: max(own[words], own[0]) + price * work[key] * slowness(words))
            for key, own in harms.items()
        }

    low, high, best = -200.0, 100.0, dict.fromkeys(harms, 0)
    for _ in range(_HALVINGS * (room > 0)):
        found = at_price(math.exp(middle := (low + high) / 2))
        if sum(max(0, harms[key][words] - harms[key][0]) for key, words in found.items()) <= room:
            low, best = middle, found
        else:
            high = middle
    return best


def least_scales(w: np.ndarray, words: int) -> np.ndarray:
    """Those that leave the headroom, for each run along the last axis. Rounding adds up to half a step to each code."""
    runs = np.pad(w, [*[(0, 0)] * (w.ndim - 1), (0, -w.shape[-1] % _WORD)]).reshape(*w.shape[:-1], -1, 2 * words, 2)

    def in_lanes(x: np.ndarray) -> np.ndarray:
        pairs = x[..., 0] + x[..., 1]
        return sum((pairs[..., 2 * i : 2 * i + 2] for i in range(1, words)), pairs[..., :2])

    runs = runs / np.float32(2 * (HEADROOM_SUM - words))
    return (in_lanes(abs(runs)) + abs(in_lanes(runs))).max((-2, -1))


def rounded_again(t: Tensor, x: Any, role: Use, words: int) -> Tensor:
    """`t`, which was packed from `x`, with that headroom."""
    w, old = np.asarray(x, np.float32), np.asarray(grouped_leaves(t)["scale"][0])
    with np.errstate(all="ignore"):
        least = np.expand_dims(least_scales(np.moveaxis(w, role.word_axis, -1), words), role.word_axis)
        scale = np.maximum(old, least.max(role.contracted, keepdims=True))
        codes = np.nan_to_num(np.rint(w / scale)).clip(-127, 127).astype(np.int8)
    assert t.format.scale is not None
    leaves = storage.store(codes, t.layout, t.dtype), layouts.pack(scale, t.format.scale.order.with_rank(t.ndim))
    shardings: Sequence[Any] = [getattr(leaf, "sharding", None) if leaf.committed else None for leaf in t.leaves[:2]]
    return Tensor(*map(jax.device_put, leaves, shardings), format=replace(t.format, headroom=words))
