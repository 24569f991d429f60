"""`jdnn bench --pool`: one pooling, or it and its gradient, beside `jax.lax.reduce_window`."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdnn
from jdnn.cli import layers, trial
from jdnn.core import dtypes
from jdnn.core.windows import Window
from jdnn.layouts import Layout, as_layout

ALGORITHMS = ("max", "avg_p", "avg_np")
"""benchdnn's names. The first average counts the padding, and the second does not."""


def prepare(args: argparse.Namespace) -> trial.Trial:
    layer = layers.pooling_layer(args.problem)
    if (dtype := dtypes.SHORT_NAMES.get(args.dt)) is None or dtype not in dtypes.FLOATS:
        raise ValueError(f"--dt must be f32, bf16 or f16 for pooling, got {args.dt!r}")
    if args.dir == "BWD_W":
        raise ValueError("--dir must be FWD_D or BWD_D for pooling, got BWD_W")
    if args.reorder or args.attention or args.attr_post_ops or args.dtag or args.wtag != "any" or args.group_size:
        raise ValueError("--pool must come without --reorder, --attention, --dtag, --wtag, groups and post-ops")
    layout = as_layout(args.stag, "--stag", layer.src) if args.stag else Layout.plain(len(layer.src))
    trial.check_memory({"src": layer.src, "dst": layer.dst}, {"src": layout, "dst": layout})

    rng, backward = np.random.default_rng(0), args.dir == "BWD_D"
    arrays = [trial.random(rng, shape, dtype).data for shape in (layer.src, layer.dst)]
    ours = jax.jit(as_pass(in_jdnn(args.pool, layer.windows, args.implementation), backward))
    tensors = tuple(jdnn.pack(x, layout) for x in arrays)
    error = trial.checked_error(ours(*tensors)[0], exact(args.pool, layer.windows, *arrays)[backward])
    plain = jax.jit(as_pass(in_lax(args.pool, layer.windows), backward))
    forms = {"lax.reduce_window": functools.partial(plain, *(jnp.moveaxis(x, 1, -1) for x in arrays))}
    operations = (1 + backward) * math.prod(layer.dst) * math.prod(w.size for w in layer.windows)
    return trial.Trial(ours, tensors, forms, error, operations)  # type: ignore[arg-type]


def as_pass(pool: Callable[[Any], Any], backward: bool) -> Callable[..., tuple[Any, ...]]:
    """A function of src and diff_dst. It gives the gradient, if asked, and the result."""

    def run(src: Any, diff_dst: Any) -> tuple[Any, ...]:
        if not backward:
            return (pool(src),)
        dst, pullback = jax.vjp(pool, src)
        return (*pullback(diff_dst), dst)

    return run


def in_jdnn(algorithm: str, windows: Sequence[Window], implementation: str | None = None) -> Callable[[Any], Any]:
    window, strides, padding, dilation = _columns(windows)
    options = {"strides": strides, "padding": padding, "dilation": dilation, "implementation": implementation}
    if algorithm == "max":
        return functools.partial(jdnn.max_pool, window=window, **options)
    return functools.partial(jdnn.avg_pool, window=window, count_include_pad=algorithm == "avg_p", **options)


def in_lax(algorithm: str, windows: Sequence[Window]) -> Callable[[Any], Any]:
    """For an array with its channels last."""
    window, strides, padding, dilation = _columns([Window(1), *windows, Window(1)])

    def reduced(x: jax.Array, start: float, operation: Any) -> jax.Array:
        return lax.reduce_window(x, start, operation, window, strides, padding, None, dilation)

    def pool(x: jax.Array) -> jax.Array:
        if algorithm == "max":
            return reduced(x, -np.inf, lax.max)
        count = math.prod(window) if algorithm == "avg_p" else reduced(jnp.ones_like(x[:1, ..., :1]), 0.0, lax.add)
        return reduced(x, 0.0, lax.add) / count

    return pool


def exact(algorithm: str, windows: Sequence[Window], src: Any, diff_dst: Any) -> tuple[np.ndarray, np.ndarray]:
    """The result and the gradient, in float64, one tap at a time."""
    x, dy = np.asarray(src, np.float64), np.asarray(diff_dst, np.float64)
    taps = [layers.meeting(windows, tap, x.shape[2:]) for tap in np.ndindex(*(w.size for w in windows))]
    y, dx = np.full(dy.shape, -np.inf if algorithm == "max" else 0.0), np.zeros(x.shape)
    if algorithm == "max":
        for inputs, outputs in taps:
            y[outputs] = np.maximum(y[outputs], x[inputs])
        is_open = np.ones(y.shape, bool)  # the first of equal values takes the gradient
        for inputs, outputs in taps:
            wins = is_open[outputs] & (x[inputs] == y[outputs])
            dx[inputs] += wins * dy[outputs]
            is_open[outputs] &= ~wins
        return y, dx
    counts = np.full(y.shape[2:], len(taps) * (algorithm == "avg_p"))
    for inputs, outputs in taps:
        y[outputs] += x[inputs]
        counts[outputs] += algorithm == "avg_np"
    for inputs, outputs in taps:
        dx[inputs] += dy[outputs] / counts[outputs]
    return y / counts, dx


def _columns(windows: Sequence[Window]) -> list[Any]:
    return list(zip(*((w.size, w.stride, w.padding, w.dilation) for w in windows), strict=True))
