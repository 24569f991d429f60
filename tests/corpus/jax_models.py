"""Architectures in bare `jax.numpy`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from tests.corpus.model import Model, draw, normal, padded, uniform


def _layer_norm(x, gain, bias):
    return gain * (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) + bias


def textbook_attention():
    """One head and one sequence, with every array square. The second layer spells its softmax out."""

    def apply(params, x):
        wq, wk, wv = params["first"]
        x = x + jax.nn.softmax((x @ wq) @ (x @ wk).T / 8) @ (x @ wv)
        q, k, v = (jnp.dot(x, w) for w in params["second"])
        scores = jnp.dot(q, k.T) / np.sqrt(k.shape[-1]) + (1 - np.tri(len(x))) * -1e10
        weights = jnp.exp(scores - jnp.max(scores, axis=-1, keepdims=True))
        weights = weights / jnp.sum(weights, axis=-1, keepdims=True)
        return jnp.dot(weights, v), weights

    return Model(apply, draw({"first": [(64, 64)] * 3, "second": [(64, 64)] * 3}), (normal(64, 64),))


def alibi():
    """BLOOM's layer, with a loop over a stack of weights. Length, heads and head size are all 8."""

    @jax.jit
    def layer(p, x):
        b, t, d = x.shape
        qkv = (_layer_norm(x, p["gain"], p["bias"]) @ p["qkv"].T).reshape(b, t, 8, 3, 8)
        q, k, v = (qkv[..., i, :].transpose(0, 2, 1, 3).reshape(b * 8, t, 8) for i in range(3))
        slopes = jnp.tile(2.0 ** -jnp.arange(1, 9), b)
        scores = slopes[:, None, None] * jnp.arange(t) + lax.batch_matmul(q, k.mT) / jnp.sqrt(8.0)
        scores = jnp.where(jnp.tril(jnp.ones((t, t), bool)), scores.reshape(b, 8, t, t), jnp.finfo(x.dtype).min)
        context = lax.batch_matmul(jax.nn.softmax(scores).reshape(b * 8, t, t), v)
        return x + context.reshape(b, 8, t, 8).transpose(0, 2, 1, 3).reshape(b, t, d) @ p["out"].T

    def apply(params, x):
        return lax.fori_loop(0, 2, lambda i, x: layer(jax.tree.map(lambda p: p[i], params), x), x)

    shapes = {"gain": (2, 64), "bias": (2, 64), "qkv": (2, 192, 64), "out": (2, 64, 64)}
    return Model(apply, draw(shapes), (normal(8, 8, 64),))


def linear_attention():
    """Causal and in chunks: masked products inside a chunk, and running sums between chunks."""

    def apply(params, x):
        q, k, v = jnp.einsum("btd,sdhe->sbhte", x, params["qkv"]).reshape(3, 2, 4, 4, 16, 16)
        q, k = jax.nn.elu(q) + 1, jax.nn.elu(k) + 1
        inside = jnp.tril(jnp.einsum("bhnid,bhnjd->bhnij", q, k))
        states, keys = jnp.einsum("bhnjd,bhnje->bhnde", k, v), k.sum(axis=3)
        numerator = inside @ v + q @ (jnp.cumsum(states, axis=2) - states)
        denominator = inside.sum(-1) + jnp.einsum("bhnid,bhnd->bhni", q, jnp.cumsum(keys, axis=2) - keys)
        heads = (numerator / (denominator[..., None] + 1e-6)).reshape(2, 4, 64, 16)
        return jnp.tensordot(heads, params["out"], axes=([1, 3], [0, 1]))

    return Model(apply, draw({"qkv": (3, 32, 4, 16), "out": (4, 16, 32)}), (4 * normal(2, 64, 32),))


def left_padded_generation():
    """Prompts padded on the left fill a KV cache. A while loop then decodes until every row has ended."""
    length, total = 16, 24

    def forward(params, tokens, start, cache, present):
        x = params["table"][tokens]
        h = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * params["gain"]
        q, k, v = (jnp.einsum("btd,dnh->btnh", h, params[name]) for name in "qkv")
        cache = [lax.dynamic_update_slice(old, new, (0, start, 0, 0)) for old, new in zip(cache, (k, v), strict=True)]
        scores = jnp.einsum("btnh,bsnh->bnts", q, cache[0]) * 0.25 + (1.0 - present[:, None, None, :]) * -1e9
        causal = jnp.arange(total) <= start + jnp.arange(tokens.shape[1])[:, None]
        weights = jax.nn.softmax(jnp.where(causal, scores, jnp.finfo(jnp.float32).min))
        x += jnp.einsum("btnh,nhd->btd", jnp.einsum("bnts,bsnh->btnh", weights, cache[1]), params["out"])
        return x @ params["table"].T, cache

    def generate(params, prompts):
        present = jnp.pad(prompts > 0, [(0, 0), (0, total - length)], constant_values=True).astype(jnp.float32)
        prefill, cache = forward(params, prompts, 0, [jnp.zeros((len(prompts), total, 4, 16))] * 2, present)

        def step(state):
            position, tokens, logits, cache, ended = state
            token = jnp.where(ended, 0, logits.argmax(-1))
            logits, cache = forward(params, token[:, None], position, cache, present)
            return position + 1, tokens.at[:, position].set(token), logits[:, 0], cache, ended | (token == 1)

        state = length, jnp.pad(prompts, [(0, 0), (0, total - length)]), prefill[:, -1], cache, prompts[:, -1] == 1
        _, tokens, logits, _, _ = lax.while_loop(lambda state: (state[0] < total) & ~state[-1].all(), step, state)
        return prefill, tokens, logits

    shapes = {"table": (96, 64), "gain": (64,), "out": (4, 16, 64)} | dict.fromkeys("qkv", (64, 4, 16))
    return Model(generate, draw(shapes), (padded(96, [16, 9, 12, 3], length)[:, ::-1].copy(),))


def dropless_moe():
    """Mixtral's layer: each token's two best experts, sorted by expert for ragged products."""

    def apply(params, x):
        gates, experts = lax.top_k(jax.nn.softmax(x @ params["router"]), 2)
        gates /= gates.sum(-1, keepdims=True)
        order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=8)
        rows = x[order // 2]
        hidden = jax.nn.silu(lax.ragged_dot(rows, params["gate"], sizes)) * lax.ragged_dot(rows, params["up"], sizes)
        outputs = lax.ragged_dot(hidden, params["down"], sizes)[jnp.argsort(order)]
        return x + jnp.einsum("tk,tkd->td", gates, outputs.reshape(len(x), 2, -1))

    shapes = {"router": (64, 8), "gate": (8, 64, 96), "up": (8, 64, 96), "down": (8, 96, 64)}
    return Model(apply, draw(shapes), (4 * normal(64, 64),))


def rwkv():
    """Version 4 as a recurrence, one token at a time: products of a matrix and a vector."""

    def step(p, state, x):
        last, last_channel, numerator, denominator, peak = state
        h = _layer_norm(x, p["gain"], p["bias"])
        k, v, r = (p[name] @ (h * mix + last * (1 - mix)) for name, mix in zip("kvr", p["mix"], strict=True))
        top = jnp.maximum(peak, p["bonus"] + k)
        old, new = jnp.exp(peak - top), jnp.exp(p["bonus"] + k - top)
        x = x + p["out"] @ (jax.nn.sigmoid(r) * (old * numerator + new * v) / (old * denominator + new))
        decayed = peak - jnp.exp(p["decay"])
        peak = jnp.maximum(decayed, k)
        old, new = jnp.exp(decayed - peak), jnp.exp(k - peak)
        mixed = (x + last_channel) / 2
        y = x + jax.nn.sigmoid(p["receptance"] @ mixed) * (p["down"] @ jnp.maximum(p["up"] @ mixed, 0) ** 2)
        return (h, x, old * numerator + new * v, old * denominator + new, peak), y

    def apply(params, xs):
        return lax.scan(functools.partial(step, params), (*jnp.zeros((4, 64)), jnp.full(64, -1e30)), xs)[1]

    shapes = dict.fromkeys(["k", "v", "r", "out", "receptance"], (64, 64)) | {"up": (128, 64), "down": (64, 128)}
    shapes |= dict.fromkeys(["gain", "bias", "bonus", "decay"], (64,)) | {"mix": [(64,)] * 3}
    return Model(apply, draw(shapes, out_axis=0), (normal(8, 64),))


def gcn():
    """Kipf and Welling's network, with a virtual node whose vector is added to every row."""

    def apply(params, features, adjacency):
        adjacency = adjacency + jnp.eye(len(adjacency))
        degree = jnp.diag(adjacency.sum(axis=1) ** -0.5)
        propagate = degree @ adjacency @ degree
        h = jax.nn.relu(propagate @ (features @ params["first"]))
        h = jax.nn.relu(propagate @ h @ params["second"] + h.mean(axis=0) @ params["virtual"])
        return jax.nn.log_softmax(jnp.linalg.multi_dot([propagate, h, params["classes"]]))

    shapes = {"first": (40, 64), "second": (64, 64), "virtual": (64, 64), "classes": (64, 7)}
    edges = uniform(64, 64) < 0.05
    return Model(apply, draw(shapes), (normal(64, 40), (edges | edges.T).astype(np.float32)))


def nerf():
    """Positional encoding, a network with a skip connection, and volume rendering, over chunks of rays."""

    def encode(x):
        angles = (x[..., None, :] * 2.0 ** jnp.arange(4)[:, None]).reshape(*x.shape[:-1], -1)
        return jnp.concatenate([x, jnp.sin(jnp.concatenate([angles, angles + 0.5 * jnp.pi], -1))], -1)

    def apply(params, origins, directions):
        def dense(name, x):
            w, b = params[name]
            return jnp.matmul(x, w, precision=lax.Precision.HIGHEST) + b

        def render(ray):
            origin, direction = ray
            depths = jnp.linspace(0.5, 2.0, 16)
            points = encode(origin + depths[:, None] * direction)
            h = jax.nn.relu(dense("skip", jnp.concatenate([jax.nn.relu(dense("first", points)), points], -1)))
            density = jax.nn.softplus(dense("density", h)[:, 0] - 1)
            color = jax.nn.sigmoid(dense("color", h) + encode(direction) @ params["view"])
            alpha = 1 - jnp.exp(-density * jnp.diff(depths, append=1e10))
            weights = alpha * jnp.cumprod(jnp.concatenate([jnp.ones(1), 1 - alpha[:-1] + 1e-10]))
            return (weights[:, None] * color).sum(0), weights @ depths

        return lax.map(render, (origins, directions), batch_size=8)

    layers = {"first": (27, 64), "skip": (64 + 27, 64), "density": (64, 1), "color": (64, 3)}
    shapes = {name: [shape, shape[1:]] for name, shape in layers.items()} | {"view": (27, 3)}
    return Model(apply, draw(shapes), (normal(16, 3), normal(16, 3, seed=1)))


def _iterate(f, z):
    def step(carry):
        i, _, z = carry
        return i + 1, z, f(z)

    def unsettled(carry):
        i, before, z = carry
        return (i < 50) & (jnp.linalg.norm(z - before) > 1e-6 * jnp.linalg.norm(z))

    return lax.while_loop(unsettled, step, (0, z, f(z)))[2]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fixed_point(f, params, x):
    return _iterate(lambda z: f(params, x, z), jnp.zeros_like(x))


def _fixed_point_forward(f, params, x):
    z = _fixed_point(f, params, x)
    return z, (params, x, z)


def _fixed_point_backward(f, saved, cotangent):
    _, pull_back = jax.vjp(f, *saved)
    return pull_back(_iterate(lambda u: cotangent + pull_back(u)[2], cotangent))[:2]


_fixed_point.defvjp(_fixed_point_forward, _fixed_point_backward)


def deep_equilibrium():
    """A fixed point by iteration, with the implicit function's gradient as a custom rule."""

    def cell(params, x, z):
        return jnp.tanh(0.4 * z @ params["w"] + params["bias"] + x)

    def apply(params, x):
        return _fixed_point(cell, params["cell"], x @ params["inject"]) @ params["read"]

    shapes = {"inject": (32, 64), "cell": {"w": (64, 64), "bias": (64,)}, "read": (64, 10)}
    return Model(apply, draw(shapes), (normal(64, 32),))


def kalman_filter():
    """The filtered means and the likelihood of a linear Gaussian model. A missing observation skips its update."""

    def apply(params, observations, observed):
        F, H = 0.8 * params["dynamics"], params["emission"]
        Q, R = params["noise"] @ params["noise"].T + 0.1 * jnp.eye(32), jnp.diag(params["variance"])

        def update(mean, P, y):
            S, innovation = H @ P @ H.T + R, y - H @ mean
            K = jnp.linalg.solve(S, H @ P).T
            log_likelihood = jax.scipy.stats.multivariate_normal.logpdf(innovation, jnp.zeros(16), S)
            return mean + K @ innovation, P - K @ S @ K.T, log_likelihood

        def step(carry, data):
            (mean, P), (y, is_observed) = carry, data
            mean, P, log_likelihood = lax.cond(is_observed, update, lambda m, P, _: (m, P, 0.0), mean, P, y)
            return (F @ mean, F @ (P + P.T) @ F.T / 2 + Q), (mean, log_likelihood)

        _, (means, log_likelihoods) = lax.scan(step, (jnp.zeros(32), jnp.eye(32)), (observations, observed))
        return means, log_likelihoods.sum()

    shapes = {"dynamics": (32, 32), "emission": (16, 32), "noise": (32, 32), "variance": (16,)}
    return Model(apply, draw(shapes, out_axis=0), (normal(8, 16), np.arange(8) % 3 != 2))


def gaussian_process():
    """Regression with a deep kernel: the posterior's mean and variance, and the marginal likelihood."""

    def apply(params, x, y, queries):
        def kernel(a, b):
            a, b = (jnp.tanh(z @ params["features"]) / (4 * params["length_scale"]) for z in (a, b))
            squared = jnp.sum(a**2, 1)[:, None] + jnp.sum(b**2, 1) - 2 * jnp.inner(a, b)
            return params["variance"] * jnp.exp(-0.5 * jnp.maximum(squared, 0))

        L = jnp.linalg.cholesky(kernel(x, x) + jax.nn.softplus(params["noise"]) * jnp.eye(len(x)))
        alpha, cross = cho_solve((L, True), y), kernel(x, queries)
        v = solve_triangular(L, cross, lower=True)
        evidence = -0.5 * y @ alpha - jnp.log(jnp.diag(L)).sum() - len(x) / 2 * jnp.log(2 * jnp.pi)
        return cross.T @ alpha, kernel(queries, queries) - v.T @ v, evidence

    shapes = {"features": (8, 32), "length_scale": (32,), "variance": (1,), "noise": (1,)}
    return Model(apply, draw(shapes), (normal(64, 8), normal(64), normal(64, 8, seed=1)))
