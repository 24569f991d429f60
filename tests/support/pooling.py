"""Pooling for the case table and the fuzzer: its description, and its results in NumPy."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

import jdnn
from tests.support import reference
from tests.support.cases import Case, Description, Expected, Of
from tests.support.reference import FLOATS, INTEGERS, Interval


def _slices(shape, window, strides, padding, dilation):
    """The padded shape, where the image lies in it, and for each tap in turn what that reads."""
    padded = [n + low + high for n, (low, high) in zip(shape[2:], padding, strict=True)]
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(padded, window, strides, dilation, strict=True)]
    inside = (..., *(slice(low, low + n) for n, (low, _) in zip(shape[2:], padding, strict=True)))
    taps = [
        (
            ...,
            *(
                slice(t * d, t * d + (c - 1) * s + 1, s)
                for t, c, s, d in zip(tap, counts, strides, dilation, strict=True)
            ),
        )
        for tap in itertools.product(*map(range, window))
    ]
    return (*shape[:2], *padded), inside, taps


def pooled(kind, x, dy, window, strides, padding, dilation):
    """The result and, given `dy`, the gradient. `kind` is "max", "avg", or "avg_inside" not to count the padding."""
    shape, inside, taps = _slices(x.shape, window, strides, padding, dilation)
    padded, real, gradient = np.full(shape, -np.inf if kind == "max" else 0.0), np.zeros(shape[2:]), np.zeros(shape)
    padded[inside], real[inside] = x, 1
    under = np.stack([padded[tap] for tap in taps])
    count = sum(real[tap] for tap in taps) if kind == "avg_inside" else len(taps)
    winner = under.argmax(0)
    for number, tap in enumerate(taps if dy is not None else ()):
        gradient[tap] += np.where(winner == number, dy, 0) if kind == "max" else dy / count
    return under.max(0) if kind == "max" else under.sum(0) / count, gradient[inside]


@dataclass(frozen=True, repr=False)
class Pool(Description):
    """A pooling of a `kind` as in `pooled`, and with `grad` its gradient. Numbers stand for every spatial axis."""

    kind: str
    src: Of
    window: Any
    strides: Any = 1
    padding: Any = 0
    dilation: Any = 1
    grad: bool = False

    @property
    def geometry(self):
        rank = len(self.src.shape) - 2
        window, strides, padding, dilation = (
            (value,) * rank if isinstance(value, int) else value
            for value in (self.window, self.strides, self.padding, self.dilation)
        )
        return window, strides, tuple((p, p) if isinstance(p, int) else p for p in padding), dilation

    def call(self, x):
        options = {"strides": self.strides, "padding": self.padding, "dilation": self.dilation}
        if self.kind == "max":
            return jdnn.max_pool(x, self.window, **options)
        return jdnn.avg_pool(x, self.window, count_include_pad=self.kind == "avg", **options)

    def build(self, rng, platform="cpu"):
        x, type, terms = self.src.draw(rng), self.src.type, math.prod(self.geometry[0])
        shape, _, taps = _slices(self.src.shape, *self.geometry)
        dy = replace(self.src, shape=np.broadcast_to(0, shape)[taps[0]].shape).draw(rng) if self.grad else None

        def fn(x, dy):
            if not self.grad:
                return [self.call(x)]
            y, pull_back = jax.vjp(self.call, x)
            return [y, *pull_back(dy)]

        def expected():
            zero_point = x.zero_point * (self.kind != "max")
            shift = zero_point[(..., *[slice(1)] * len(self.geometry[0]))] if np.ndim(zero_point) else 0.0
            values = x.codes - zero_point
            y, dx = pooled(self.kind, values, dy and dy.real, *self.geometry)
            sizes = pooled(
                self.kind, values if self.kind == "max" else abs(values), dy and dy.magnitude, *self.geometry
            )
            if self.kind == "max":
                result = Interval.around(y)
            elif type in INTEGERS and type != "s32":
                result = Interval.around(reference.cast(reference.cast(y, "f32") + shift, "f32"))
            else:
                result = reference.summed(y, sizes[0], terms)
            found = [("dst", result), ("diff_src", reference.summed(dx, sizes[1], terms))][: 1 + self.grad]
            return [Expected(name, interval, type, self.src.tag) for name, interval in found]

        return Case(self, fn, (x.argument, dy and dy.argument), expected)


def random_pool(r, large, tag):
    """`tag(r, rank, shape)` draws a layout."""
    rank = r.choice([1, 2, 2, 2, 3])
    channels = r.choice([r.randint(1, 9), r.randint(1, 70), 8 * r.randint(1, 8)])
    axes = [_random_axis(r, int((6000 if large else 300) ** (1 / rank)) + 2) for _ in range(rank)]
    lengths, window, strides, padding, dilation = zip(*axes, strict=True)
    shape, spatial = (r.randint(1, 3), channels, *lengths), "cde"[:rank]
    layouts = [None, f"a{spatial}b", f"a{spatial}b", f"aB{spatial}8b", f"aB{spatial}16b", tag(r, len(shape), shape)]
    type = r.choice(["f32"] * 5 + [*FLOATS, "bf16", "s8", "u8", "u8", "s32", "f8_e4m3", "f8_e5m2"])
    groups = r.choice([None, (), (-1, 1, *[-1] * rank), (1, *[-1] * (rank + 1))]) if type in ("s8", "u8") else None
    src = Of(shape, type, r.choice(layouts), zero_point=groups)
    kind = r.choice(["max", "max", "avg", "avg_inside"])
    return Pool(kind, src, window, strides, padding, dilation, grad=type in FLOATS and r.random() < 0.6)


def _random_axis(r, most):
    """A length with a window, stride, padding and dilation, such that every window meets the image."""
    length = r.randint(1, most)
    size = r.choice([1, 2, 2, 3, 3, 3, 5, r.randint(1, min(length, 40))])
    dilation = r.choice([1, 1, 1, 1, 2, 3]) if length >= 3 else 1
    span = (size - 1) * dilation + 1
    low, high = (r.choice([0, span // 2, r.randrange(span)]) for _ in range(2))
    return max(length, span - low - high), size, r.choice([1, 2, 2, size, r.randint(1, 5)]), (low, high), dilation
