"""Finds the masked values of a function's results, whose size would hide all change in the others.

A mask sets values far from the rest, as a model's own outliers are too. But it stays when the weights are zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

_GAP = 2
"""The magnitudes of one mask are over so many times those of all smaller values."""
_WIDTH = 4
"""They lie within this factor of each other."""
_MOVED = 1 / 8
"""The weights move the values under an added mask by less than this share of their distance from the rest."""


def find(results: Sequence[Any], without_weights: Callable[[], Sequence[Any]]) -> dict[int, np.ndarray]:
    """By its position, the mask of each result that has one. `without_weights` runs only if some values stand apart."""
    bare = functools.cache(without_weights)

    def bare_values(position: int) -> np.ndarray:
        return np.asarray(bare()[position], np.float64)

    masks = {
        i: _mask(np.asarray(x, np.float64), functools.partial(bare_values, i))
        for i, x in enumerate(results)
        if not jnp.iscomplexobj(x) and getattr(x, "is_fully_addressable", True)
    }
    return {i: mask for i, mask in masks.items() if mask.any()}


def applied(masks: dict[int, Any], results: Sequence[Any]) -> list[Any]:
    """With minus infinity for each masked value, which `measure` leaves out."""
    return [jnp.where(masks[i], -np.inf, x.astype(np.float32)) if i in masks else x for i, x in enumerate(results)]


def _mask(x: np.ndarray, bare: Callable[[], np.ndarray]) -> np.ndarray:
    """Takes off one level at a time, from the largest magnitude down."""
    sizes, kept = np.abs(x), np.isfinite(x)
    while kept.any():
        near = np.sort(sizes[kept & (sizes >= sizes[kept].max() / (_GAP * _WIDTH))])
        gaps = np.flatnonzero(near[1:] / _GAP > near[:-1])
        least = near[gaps[-1] + 1 if gaps.size else 0]
        far, rest = kept & (sizes >= least), kept & (sizes < least)
        if not rest.any() or least < near[-1] / _WIDTH or least / _GAP <= sizes[rest].max():
            break
        if x[rest].min() == x[rest].max():  # the mask may be the small one: zeros among logits near -100
            if x[far].min() < x[far].max() and (bare()[rest] == x[rest]).all():
                kept = far
            break
        moves = np.abs(bare()[far] - x[far]).max()
        if not (moves == 0 or (x[far].max() < 0 and moves < _MOVED * (least - sizes[rest].max()))):
            break
        kept = rest
    return np.isfinite(x) & ~kept
