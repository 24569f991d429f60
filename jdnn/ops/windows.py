"""Checks the strides, padding and dilations of a convolution or a pooling."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jdnn.core.windows import Window
from jdnn.layouts import Shape

LARGEST = 2**30
"""No stride, dilation or amount of padding is larger."""

_NAMES = ("VALID", "SAME", "SAME_LOWER")


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)


def per_axis(value: Any, name: str, rank: int) -> tuple[int, ...]:
    """The argument called `name`, one positive integer for all `rank` spatial axes or one for each."""
    values = [value] * rank if is_integer(value) else value
    if not (_is_sequence(values) and all(map(is_integer, values))):
        raise TypeError(f"{name} must be an integer or a sequence of integers, got {value!r}")
    if len(values) != rank:
        raise ValueError(f"{name} must have one entry for each of the {rank} spatial axes, got {value!r}")
    if not all(0 < n <= LARGEST for n in values):
        raise ValueError(f"{name} must be positive and at most 2**30, got {value!r}")
    return tuple(map(operator.index, values))


def as_windows(
    extents: Shape, sizes: Sequence[int], strides: Any, padding: Any, dilation: Any = 1, input_dilation: Any = 1
) -> tuple[Window, ...]:
    """Windows of these `sizes` on an input whose spatial axes have these `extents`.

    `padding` is one of `jax.lax`'s names, an amount for both ends of every axis, or an amount or a pair for each axis.
    """
    named = {"strides": strides, "dilation": dilation, "input_dilation": input_dilation}
    steps = zip(sizes, *(per_axis(value, name, len(extents)) for name, value in named.items()), strict=True)
    windows = [Window(size, stride, (0, 0), *dilations) for size, stride, *dilations in steps]
    return tuple(replace(w, padding=p) for w, p in zip(windows, _pairs(padding, windows, extents), strict=True))


def check_fit(windows: Sequence[Window], extents: Shape, name: str) -> None:
    """Refuses a window, the argument called `name`, that is longer than the padded input. An empty input passes."""
    for axis, (window, extent) in enumerate(zip(windows, extents, strict=True)):
        if not jax.export.is_symbolic_dim(extent) and extent > 0 and window.span > window.padded(extent):
            raise ValueError(
                f"{name} must fit the padded src, which is {window.padded(extent)} long on spatial axis {axis}, "
                f"got a window that spans {window.span}"
            )


def _pairs(padding: Any, windows: Sequence[Window], extents: Shape) -> list[tuple[int, int]]:
    needed = f"padding must be one of {_NAMES}, an integer, or an integer or a (low, high) pair for each spatial axis"
    if isinstance(padding, str):
        if padding.upper() not in _NAMES:
            raise ValueError(f"{needed}, got {padding!r}")
        return [_named(padding.upper(), window, extent) for window, extent in zip(windows, extents, strict=True)]
    entries = [padding] * len(windows) if is_integer(padding) else padding
    pairs: Any = [(x, x) if is_integer(x) else x for x in entries] if _is_sequence(entries) else [None]
    if not all(_is_sequence(pair) and len(pair) == 2 and all(map(is_integer, pair)) for pair in pairs):
        raise TypeError(f"{needed}, got {padding!r}")
    if len(pairs) != len(windows):
        raise ValueError(f"padding must have one entry for each of the {len(windows)} spatial axes, got {padding!r}")
    if any(abs(amount) > LARGEST for pair in pairs for amount in pair):
        raise ValueError(f"padding must be at most 2**30 at each end, got {padding!r}")
    return [(int(low), int(high)) for low, high in pairs]


def _named(name: str, window: Window, extent: Any) -> tuple[int, int]:
    """With "SAME" there is an output for every `stride` inputs, and an odd amount has its larger half at the end."""
    if name == "VALID":
        return 0, 0
    length = window.padded(extent)
    positions = (length + window.stride - 1) // window.stride
    total = jax.core.max_dim((positions - 1) * window.stride + window.span - length, 0)
    smaller = total // 2
    return (smaller, total - smaller) if name == "SAME" else (total - smaller, smaller)
