"""Runners of JAX functions."""

from __future__ import annotations

import collections
import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders import rotation
from benchmarks.timing import Runner
from jdnn.cli.bench_attention import as_pass

_CHAIN = 8


def _first_leaf(result):
    return np.asarray(jax.tree.leaves(result)[0])


def runner(fn, *args, supply=None):
    """Runs ``fn(*args)``, or ``fn(*args, next(supply))``.

    A large result goes into the donated buffer of the one before, as the other libraries write into memory that they
    were given. Otherwise the time of a large copy would be that of the operating system's page faults.
    """
    args = jax.device_put(args)
    arguments = (lambda: args) if supply is None else (lambda: (*args, next(supply)))
    example = arguments()
    traced = jax.jit(fn).trace(*example)
    if sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(traced.out_info)) < 2**20:
        compiled = traced.lower().compile()

        def call():
            return compiled(*arguments())
    else:
        last = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), traced.out_info)
        reusing = jax.jit(lambda _, *args: fn(*args), donate_argnums=0, keep_unused=True)
        compiled = reusing.lower(last, *example).compile()

        def call():
            nonlocal last
            last = compiled(last, *arguments())
            return last

    memory = compiled.memory_analysis()
    details = {"temporary_bytes": memory.temp_size_in_bytes} if memory else {}
    plain = isinstance(traced.out_info, jax.ShapeDtypeStruct)
    wait = (lambda result: result.block_until_ready()) if plain else jax.block_until_ready
    return Runner(call, lambda result: _first_leaf(result).copy(), wait, details=details)


def product_runner(workload, fn, weights):
    """Runs ``fn(src, extras, weights)`` for a `Matmul`."""
    supply = rotation(workload, jax.device_put(weights), functools.partial(jax.tree.map, jnp.copy))

    def chain(x, extras, all_weights):
        results, corner = [], (0,) * x.ndim
        for weights in all_weights:
            results.append(fn(x, extras, weights))
            # Never true, but makes each product wait for the one before, as the layers of a model do.
            x = x.at[corner].set(jnp.where(jax.tree.leaves(results[-1])[0][corner] > 2.0**31, 0, x[corner]))
        return results

    def chained():
        groups = iter(lambda: [next(supply) for _ in range(_CHAIN)], None)
        result = runner(chain, workload.src, workload.extras, supply=groups)
        result.repeats, result.wait = _CHAIN, lambda results: jax.block_until_ready(results[-1])
        return result

    result = runner(fn, workload.src, workload.extras, supply=supply)
    result.chained = chained if workload.prepacked and not workload.epilogue else None
    return result


def squared_mlp_gradient(layer):
    """The function that an `Mlp` describes, from ``layer(x, weights, bias)``."""

    def loss(params, x):
        for weights, bias in params:
            x = layer(x, weights, bias)
        return jnp.square(x.astype(jnp.float32)).sum() / 2

    return jax.grad(loss)


def convolution_runner(w, convolve, make=runner):
    """Runs a `Convolution` with `jax.lax.conv_general_dilated` or its like, on plain arrays with channels last."""
    options, spatial = w.shapes.options, tuple(range(2, len(w.shapes.src)))
    images, filters = (0, *spatial, 1), (*spatial, 1, 0)
    numbers = jax.lax.ConvDimensionNumbers(*(tuple(np.argsort(order).tolist()) for order in (images, filters, images)))

    def forward(x, weights):
        placing = options["strides"], options["padding"], None, options["dilation"]
        return convolve(x, weights, *placing, numbers, options["groups"])

    def passes(x, weights, diff_dst):
        dst, pull_back = jax.vjp(forward, x, weights)
        diff_src, diff_weights = pull_back(diff_dst)
        results = {"forward": dst, "backward_data": diff_src, "backward_weights": diff_weights}
        return (diff_weights, diff_src, dst) if w.direction == "gradient" else results[w.direction]

    arrays = zip((w.src, w.weights, w.diff_dst), (images, filters, images), strict=True)
    result = make(passes, *(np.ascontiguousarray(x.transpose(order)) for x, order in arrays))
    logical = numbers.lhs_spec if w.direction in ("forward", "backward_data") else numbers.rhs_spec
    return replace(result, read=lambda value: result.read(value).transpose(logical))


def attention_runner(w, attention):
    """Runs an `Attention`, and gives the function and its arguments too."""
    query, key, value, d_out = jax.device_put(w.arrays)
    run = as_pass(attention, w.causal, w.direction == "gradient")

    def fn(query, d_out, cache):
        return run(query, *cache, d_out)

    supply = rotation(w, (key, value), functools.partial(jax.tree.map, jnp.copy))
    return runner(fn, query, d_out, supply=supply), fn, (query, d_out, (key, value))


def experts_supply(w, stack):
    """Stacks that the cache cannot hold, each with routes that move on to other experts whenever its turn comes."""
    stacks = w.shared(("rotated", type(stack)), lambda: rotation(w, stack, functools.partial(jax.tree.map, jnp.copy)))
    routes = [jax.device_put(w.routes(shift * len(set(w.chosen)))) for shift in range(w.experts)]
    turns = collections.Counter()
    for own in stacks:
        # The first two are the one that is compiled for and the one that is checked.
        yield own, routes[turns[id(own)] % w.experts if turns.total() > 1 else 0]
        turns[id(own)] += 1
