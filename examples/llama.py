"""A Llama decoder with a KV cache, for one sequence. `Packed` runs it on jdnn and `Plain` on JAX alone."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

import jdnn
from jdnn import post


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    rope_theta: float
    epsilon: float


@dataclass(frozen=True)
class Packed:
    """Each matrix is a prepacked stack ``[layers, in, out]``, and one loop body serves all layers."""

    config: Config

    def embed(self, table, tokens):
        return jdnn.take(table, tokens, axis=1, dtype=jnp.float32).T  # the table is the output layer's matrix

    def linear(self, x, w, residual=None):
        x = x.astype(w.dtype) if w.dtype == jnp.bfloat16 else x
        return jdnn.matmul(x, w, post_ops=[] if residual is None else [post.add(residual)], out_dtype=jnp.float32)

    def attend(self, q, k, v, start, i=None):
        if i is not None:  # the kernel reads the layer where it lies, and only as far as it is filled
            k, v = (jdnn.Tensor(cache)[i] for cache in (k, v))
        q, k, v = (x.transpose((1, 0, 2)) for x in (q, k, v))
        if isinstance(start, int):
            return jdnn.dot_product_attention(q, k, v, local_window_size=(k.shape[0], start))
        mask = None if len(q) == 1 else _visible(start, len(q), k.shape[0])
        return jdnn.dot_product_attention(q, k, v, mask=mask, key_value_seq_lengths=(start + len(q))[None])

    def empty_cache(self, length):
        return _zeros(self.config, self.config.layers, length)

    def run_layers(self, layer, stacks, adapters, x, cache):
        def step(carry, scanned):
            i, adapters = scanned
            # `stack[i]` is a view that the kernel reads in place. Scanning over the stacks would copy each layer.
            return layer({name: stack[i] for name, stack in stacks.items()}, adapters, *carry, i), None

        return lax.scan(step, (x, cache), (jnp.arange(self.config.layers), adapters))[0]


@dataclass(frozen=True)
class Plain:
    """Plain JAX at its best: the layers are unrolled, each with its own arrays.

    The `form` "dot" takes weights as (in, out), "dot-t" as (out, in), and "sum" multiplies and sums one row by those.
    """

    config: Config
    form: str = "dot-t"

    def embed(self, table, tokens):
        return table[:, tokens].T if self.form == "dot" else table[tokens]

    def linear(self, x, w, residual=None):
        y = (w * x).sum(1)[None] if self.form == "sum" and len(x) == 1 else x @ (w if self.form == "dot" else w.T)
        return y if residual is None else y + residual

    def attend(self, q, k, v, start, i=None):
        k, v = (k, v) if i is None else (k[i], v[i])
        heads, count, size = q.shape
        scores = q.reshape(len(k), -1, size) @ k.mT / size**0.5
        visible = jnp.tile(_visible(start, count, k.shape[1]), (heads // len(k), 1))
        return (jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ v).reshape(q.shape).swapaxes(0, 1)

    def empty_cache(self, length):
        return [_zeros(self.config, 1, length) for _ in range(self.config.layers)]

    def run_layers(self, layer, layers, adapters, x, cache):
        layer, updated = jax.jit(layer), []
        for i, weights in enumerate(layers):
            x, own = layer(weights, jax.tree.map(lambda a, i=i: a[i], adapters), x, cache and cache[i], 0)
            updated.append(own)
        return x, cache and updated


def _zeros(config, layers, length):
    return tuple(jnp.zeros((layers, config.kv_heads, length, config.head_size)) for _ in ("keys", "values"))


def _visible(start, count, length):
    return jnp.arange(length) <= start + jnp.arange(count)[:, None]


def rms_norm(config, x, gain):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.epsilon) * gain


def attention(model, qkv, start, rotation, cache, i):
    """Grouped-query attention with rotary positions. Without a cache, the tokens see only one another."""
    config = model.config
    heads = qkv.reshape(len(qkv), -1, config.head_size).swapaxes(0, 1)
    (cos, sin), (a, b) = rotation, jnp.split(heads[: -config.kv_heads], 2, axis=-1)
    rotated = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
    q, k, v = rotated[: config.heads], rotated[config.heads :], heads[-config.kv_heads :]
    if cache is None:
        return model.attend(q, k, v, 0).reshape(len(qkv), -1), None
    corner = (i, 0, start, 0)
    cache = tuple(lax.dynamic_update_slice(old, new[None], corner) for old, new in zip(cache, (k, v), strict=True))
    return model.attend(q, *cache, start, i).reshape(len(qkv), -1), cache


def hidden_states(model, params, tokens, cache=None, start=0, adapters=None):
    """The last layer's normalized output for tokens at the positions from `start`, and the cache with them in it."""
    config, positions = model.config, start + jnp.arange(len(tokens))
    angles = positions[:, None] * config.rope_theta ** (-jnp.arange(0, config.head_size, 2) / config.head_size)
    rotation = jnp.cos(angles), jnp.sin(angles)

    def layer(weights, adapters, x, cache, i):
        def linear(name, x, residual=None):
            if adapters and name in adapters:
                down, up = adapters[name]
                residual = x @ down @ up + (0 if residual is None else residual)
            return model.linear(x, weights[name], residual)

        qkv = linear("qkv", rms_norm(config, x, weights["attention_norm"]))
        mixed, cache = attention(model, qkv, start, rotation, cache, i)
        x = linear("out", mixed, residual=x)
        gate, up = jnp.split(linear("gate_up", rms_norm(config, x, weights["mlp_norm"])), 2, axis=-1)
        return linear("down", jax.nn.silu(gate) * up, residual=x), cache

    x, cache = model.run_layers(layer, params["layers"], adapters, model.embed(params["table"], tokens), cache)
    return rms_norm(config, x, params["norm"]), cache


def logits(model, params, tokens, adapters=None):
    return model.linear(hidden_states(model, params, tokens, adapters=adapters)[0], params["table"])


@functools.partial(jax.jit, static_argnums=0)
def loss(model, params, tokens, adapters=None):
    """The mean negative log-likelihood of each token after the first: the logarithm of the perplexity."""
    scores = logits(model, params, tokens[:-1], adapters)
    return (jax.nn.logsumexp(scores, axis=1) - jnp.take_along_axis(scores, tokens[1:, None], axis=1)[:, 0]).mean()


@functools.partial(jax.jit, static_argnums=(0, 4))
def prefill(model, params, tokens, length, capacity):
    """The likeliest token after the first `length`, and a cache for `capacity` positions. The rest is padding."""
    x, cache = hidden_states(model, params, tokens, model.empty_cache(capacity))
    return model.linear(x[length - 1][None], params["table"]).argmax(1), cache


@functools.partial(jax.jit, static_argnums=(0, 5))
def decode(model, params, token, cache, start, count):
    """The `count` tokens that follow `token`, which lies at `start`, each the likeliest."""

    def step(carry, position):
        x, cache = hidden_states(model, params, *carry, position)
        token = model.linear(x, params["table"]).argmax(1)
        return (token, cache), token[0]

    return lax.scan(step, (token, cache), start + jnp.arange(count))[1]
