"""Reads benchdnn's notation for a convolution or a pooling, such as ``g2mb8ic64ih56oc64oh28kh3sh2ph1n"a name"``."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jdnn.core.windows import Window

_EXAMPLES = {"convolution": "mb8ic64ih56oc64kh3ph1", "pooling": "mb8ic64ih56kh3sh2ph1"}

_ENTRY = re.compile(r"(g|mb|[io]c|[iokspd][dhw])(-?[0-9]{1,9})_?")
_NOTATION = re.compile(rf"((?:{_ENTRY.pattern})+)(?:n.*)?", re.ASCII | re.DOTALL)


class ConvolutionLayer(NamedTuple):
    src: tuple[int, ...]
    weights: tuple[int, ...]
    dst: tuple[int, ...]
    windows: tuple[Window, ...]
    groups: int

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `jdnn.convolution`."""
        strides, padding, dilation = zip(*((w.stride, w.padding, w.dilation) for w in self.windows), strict=True)
        return {"strides": strides, "padding": padding, "dilation": dilation, "groups": self.groups}


def convolution_layer(text: str) -> ConvolutionLayer:
    """Of the output's length and the padding, either follows from the other. A dilation of 0 is none.

    Sizes for ``h`` alone make a square, for ``d`` alone a cube, and for ``w`` alone a line.
    """
    return _layer(text, "convolution")


def pooling_layer(text: str) -> ConvolutionLayer:
    """The same without ``g`` and ``oc``, as the depthwise convolution that has its windows."""
    return _layer(text, "pooling")


def _layer(text: str, kind: str) -> ConvolutionLayer:
    if not (match := _NOTATION.fullmatch(text)):
        raise ValueError(f"a {kind} must be in benchdnn's notation, such as {_EXAMPLES[kind]}, got {text!r}")
    given = {name: int(value) for name, value in _ENTRY.findall(match[1])}
    if kind == "pooling":
        if "g" in given or "oc" in given:
            raise ValueError(f"a pooling must have no g and no oc, got {text!r}")
        given |= dict.fromkeys(("g", "oc"), given.get("ic", 1))
    given |= {"g": given.get("g", 1), "mb": given.get("mb", 2)}
    axes = [axis for axis in "dhw" if any(f"{name}{axis}" in given for name in "iokspd")]
    axes = {"d": ["d"] * 3, "h": ["h"] * 2, "dh": [*"dhw"], "dw": [*"dhw"], "": ["h"]}.get("".join(axes), axes)
    if missing := [name for name in ("ic", "oc", *(x + axis for axis in axes for x in "ik")) if name not in given]:
        raise ValueError(f"a {kind} must give {missing[0]}, as in {_EXAMPLES[kind]}, got {text!r}")
    if wrong := [name for name, value in given.items() if name[0] != "p" and value < (name[0] != "d")]:
        raise ValueError(f"{wrong[0]} must be {'0 or more' if wrong[0][0] == 'd' else 'positive'}, got {text!r}")
    groups, images, inputs, outputs = (given[name] for name in ("g", "mb", "ic", "oc"))
    if inputs % groups or outputs % groups:
        raise ValueError(f"g must divide ic and oc, got {text!r}")
    extents, windows = [given[f"i{axis}"] for axis in axes], tuple(_window(given, axis) for axis in axes)
    return ConvolutionLayer(
        (images, inputs, *extents),
        (outputs, inputs // groups, *(window.size for window in windows)),
        (images, outputs, *map(Window.positions, windows, extents)),
        windows,
        groups,
    )


def _window(given: dict[str, int], axis: str) -> Window:
    extent, size, stride = given[f"i{axis}"], given[f"k{axis}"], given.get(f"s{axis}", 1)
    dilation, low, positions = given.get(f"d{axis}", 0) + 1, given.get(f"p{axis}"), given.get(f"o{axis}")
    if positions is None:
        return Window(size, stride, (low or 0, low or 0), dilation)
    total = (positions - 1) * stride + (size - 1) * dilation + 1 - extent
    low = int(total / 2) if low is None else low
    high = total - low
    return Window(size, stride, (low, 0 if -stride < high < 0 else high), dilation)  # a stride skips those anyway


def meeting(windows: Sequence[Window], taps: Sequence[int], extents: Sequence[int]) -> tuple[Any, Any]:
    """NumPy indices into an image and into its results, of the places where this tap meets no padding."""
    inputs, outputs = [], []
    for window, tap, extent in zip(windows, taps, extents, strict=True):
        at = np.arange(window.positions(extent)) * window.stride + tap * window.dilation - window.padding[0]
        outputs.append(np.flatnonzero((at >= 0) & (at < extent)))
        inputs.append(at[outputs[-1]])
    return (..., *np.ix_(*inputs)), (..., *np.ix_(*outputs))
