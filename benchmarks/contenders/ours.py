"""jdnn, with automatic dispatch."""

from __future__ import annotations

import time

import jax
import jax.numpy as jnp
import numpy as np

import jdnn
from benchmarks.contenders import jitted, rotation
from benchmarks.workloads import S4, S8
from jdnn import post


def _explained(runner, fn, *args):
    decisions = jdnn.explain(fn, *args)
    runner.details["implementation"] = "+".join(sorted({decision.implementation for decision in decisions}))
    runner.details["explain"] = repr(decisions)
    return runner


def _runner(fn, *args):
    return _explained(jitted.runner(fn, *args), fn, *args)


def as_tensor(buffer, shape, layout):
    """A `Tensor` over a buffer that is already in physical order."""
    outline = jax.eval_shape(lambda x: jdnn.pack(x, layout), jax.ShapeDtypeStruct(shape, buffer.dtype))
    return jax.tree.map(lambda leaf: buffer.reshape(leaf.shape), outline)


def _product(w):
    def fn(x, extras, weights):
        if w.kind == "a8w4":
            x = jdnn.quantize(x, S8, group_shape=(-1,))
        if w.epilogue == "residual":
            return jdnn.matmul(x, weights, extras[0], post_ops=[post.gelu_tanh(), post.add(extras[1])])
        if w.epilogue == "requantize":
            return jdnn.matmul(x, weights, extras[0], post_ops=[post.relu()], out_dtype=S8, out_scale=extras[1]).data
        return jdnn.matmul(x, weights, out_dtype=w.types[2])

    return fn


def _weights(w):
    @jax.jit
    def prepack(codes, scale):
        return jdnn.prepack(jdnn.as_quantized(codes, scale, dtype=S4 if w.types[1] == S4 else None))

    if not w.prepacked:
        return w.weights
    return w.shared("jdnn", lambda: prepack(w.weights, w.scale_t.T) if w.scaled else jdnn.prepack(w.weights))


def matmul(w):
    def build():
        fn, weights = _product(w), _weights(w)
        return _explained(jitted.product_runner(w, fn, weights), fn, w.src, w.extras, weights)

    return {"": build}


def inner_product(w):
    def src():
        return as_tensor(w.src, (w.batch, *w.features), w.layout)

    def weights(prepacked):
        t = w.shared(("jdnn", w.layout), lambda: jax.device_put(as_tensor(w.weights, (w.oc, *w.features), w.layout)))
        return jdnn.prepack(t, op="inner_product") if prepacked else t

    def backward_data(diff_dst, weights):
        return jdnn.inner_product_backward_data(diff_dst, weights, out_layout=w.layout)

    def backward_weights(src, diff_dst):
        return jdnn.inner_product_backward_weights(src, diff_dst, out_layout=w.layout)

    if w.direction == "forward":
        return {
            "": lambda: _runner(jdnn.inner_product, src(), weights(False), w.bias),
            "prepacked": lambda: _runner(jdnn.inner_product, src(), weights(True), w.bias),
        }
    if w.direction == "backward_data":
        return {"": lambda: _runner(backward_data, w.diff_dst, weights(False))}
    return {"": lambda: _runner(backward_weights, src(), w.diff_dst)}


def copy(w):
    def fn(data):
        t = as_tensor(data, w.shape, w.source)
        return (jdnn.shuffle(t, group_size=w.group_size) if w.group_size else jdnn.reorder(t, w.target)).data

    def build():
        return _explained(jitted.runner(fn, supply=rotation(w, jax.device_put(w.src), jnp.copy)), fn, w.src)

    return {"": build}


def mlp(w):
    fn = jitted.squared_mlp_gradient(lambda x, w, b: jdnn.matmul(x, w, b, post_ops=[post.gelu_tanh()]))
    return {"": lambda: _runner(fn, w.params, w.src)}


def build_times(build):
    """The seconds from tracing to the first result of a `Build`: with its kernel still to generate, and without."""
    w, product = build.product, _product(build.product)
    args = jax.block_until_ready(jax.device_put((w.src, w.extras, _weights(w))))

    def layers(x, extras, weights):
        results = [product(x, extras, weights)]
        while len(results) < build.layers:
            results.append(product(jnp.tanh(results[-1]), extras, weights))
        return results

    def once():
        jax.clear_caches()
        start = time.perf_counter()
        results = jax.block_until_ready(jax.jit(layers)(*args))
        seconds = time.perf_counter() - start
        w.check(np.asarray(results[0]))
        return seconds

    implementation = jdnn.explain(layers, *args)[0].implementation
    return {"first": once(), "again": min(once(), once())}, {"jdnn": {"implementation": implementation}}
