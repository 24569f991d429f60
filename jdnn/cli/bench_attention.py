"""`jdnn bench --attention`: one attention, or it and its gradients, beside `jax.nn`'s."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jdnn
from jdnn.cli import notation, trial
from jdnn.core import dtypes


def prepare(args: argparse.Namespace) -> trial.Trial:
    sides = [notation.shape(side, "each side of PROBLEM") for side in args.problem.split(":")]
    if len(sides) > 2 or any(len(shape) != 4 or 0 in shape for shape in sides):
        raise ValueError(f"PROBLEM must be BxTxNxH or BxTxNxH:BxSxKxH with positive sizes, got {args.problem!r}")
    if (dtype := dtypes.SHORT_NAMES.get(args.dt)) is None or dtype not in dtypes.FLOATS:
        raise ValueError(f"--dt must be f32, bf16 or f16 for attention, got {args.dt!r}")
    if args.dir == "BWD_W":
        raise ValueError("--dir must be FWD_D or BWD_D for attention, got BWD_W")
    if args.reorder or args.attr_post_ops or args.stag or args.dtag or args.wtag != "any" or args.group_size:
        raise ValueError("--attention must come without --reorder, layouts, groups and post-ops")
    query, key, backward = sides[0], sides[-1], args.dir == "BWD_D"
    scores = (query[0], query[2], query[1], key[1])  # plain JAX holds them all
    shapes = {"query": query, "key": key, "scores": scores}
    trial.check_memory(shapes, dict.fromkeys(shapes))

    rng = np.random.default_rng(0)
    arrays = tuple(trial.random(rng, shape, dtype).data for shape in (query, key, key, query))
    forced = functools.partial(jdnn.dot_product_attention, implementation=args.implementation)
    ours, plain = (jax.jit(as_pass(f, args.causal, backward)) for f in (forced, jax.nn.dot_product_attention))
    q, k, v, d_out = (x[-1, :, -1] for x in arrays)
    exact = one_head(q, k, v, d_out, args.causal)[backward]
    error = trial.checked_error(ours(*arrays)[0][-1, :, -1], exact)
    seen = np.minimum(np.arange(query[1]) + 1, key[1]).sum() if args.causal else query[1] * key[1]
    operations = (7 if backward else 2) * 2 * query[0] * query[2] * query[3] * int(seen)
    return trial.Trial(ours, arrays, {"jax.nn's": functools.partial(plain, *arrays)}, error, operations)


def as_pass(attention: Callable[..., Any], is_causal: bool, backward: bool) -> Callable[..., Any]:
    """A function of the query, key, value and cotangent. It gives the three gradients, if asked, and the result."""

    def run(query: Any, key: Any, value: Any, d_out: Any) -> tuple[Any, ...]:
        if not backward:
            return (attention(query, key, value, is_causal=is_causal),)
        out, pullback = jax.vjp(functools.partial(attention, is_causal=is_causal), query, key, value)
        return (*pullback(d_out), out)

    return run


def one_head(query: Any, key: Any, value: Any, d_out: Any, is_causal: bool) -> tuple[np.ndarray, np.ndarray]:
    """The result and the query's gradient, in float64."""
    q, k, v, d = (np.asarray(x, np.float64) for x in (query, key, value, d_out))
    scale = q.shape[1] ** -0.5
    scores = np.where(np.tri(len(q), len(k), dtype=bool) if is_causal else True, q @ k.T * scale, -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    weights /= weights.sum(1, keepdims=True)
    out = weights @ v
    return out, weights * (d @ v.T - (d * out).sum(1, keepdims=True)) @ k * scale
