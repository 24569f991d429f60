"""Programs in which a kernel may not pay. Each function gives a program and its arguments."""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PROGRAMS = {}


def program(name, *cases):
    """Lists a program, once for each case of its sizes."""

    def register(build):
        for case in cases or [()]:
            PROGRAMS[name.format(*case)] = lambda case=case: build(*case)
        return build

    return register


def draw(*shape):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return jnp.asarray(values / np.sqrt(shape[-2] if len(shape) > 1 else 1), np.float32)


def layers(*widths):
    return [(draw(a, b), draw(b) / 10) for a, b in itertools.pairwise(widths)]


def mlp(params, x, activation=jnp.tanh):
    for w, b in params[:-1]:
        x = activation(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def descend(loss):
    """One step of gradient descent."""
    return lambda params, *data: jax.tree.map(lambda p, g: p - 0.01 * g, params, jax.grad(loss)(params, *data))


@program("Recurrence, {} x {}", (1, 8), (1, 48), (1, 128), (1, 384), (4, 32), (16, 64))
def recurrence(rows, width):
    def run(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, jnp.zeros((rows, width)), xs)[1]

    return run, (draw(width, width), draw(1000, rows, width))


@program("GRU, {} x {}", (1, 32), (8, 64))
def gru(rows, width):
    def run(w, u, xs):
        def step(h, x):
            (a, b, c), (d, e, f) = jnp.split(x @ w, 3, -1), jnp.split(h @ u, 3, -1)
            reset, update = jax.nn.sigmoid(a + d), jax.nn.sigmoid(b + e)
            return (update * h + (1 - update) * jnp.tanh(c + reset * f),) * 2

        return lax.scan(step, jnp.zeros((rows, width)), xs)[1]

    return run, (draw(width, 3 * width), draw(width, 3 * width), draw(300, rows, width))


@program("LSTM's training step, {} x {}", (1, 24), (4, 32))
def lstm(rows, width):
    def loss(w, xs):
        def step(state, x):
            i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ w, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        return lax.scan(step, (jnp.zeros((rows, width)),) * 2, xs)[0][0].sum()

    return descend(loss), (draw(2 * width, 4 * width), draw(100, rows, width))


@program("Midpoint steps of a 4-64-64-4 MLP, {} rows", (1,), (32,))
def neural_ode(rows):
    def run(params, y):
        return lax.fori_loop(0, 500, lambda _, y: y + 0.01 * mlp(params, y + 0.005 * mlp(params, y)), y)

    return run, (layers(4, 64, 64, 4), draw(rows, 4))


@program("Runge-Kutta steps of a linear system of {}", (6,), (96,))
def runge_kutta(size):
    def run(a, y):
        def step(_, y):
            k1 = a @ y
            k2 = a @ (y + k1 / 200)
            k3 = a @ (y + k2 / 200)
            return y + (k1 + 2 * k2 + 2 * k3 + a @ (y + k3 / 100)) / 600

        return lax.fori_loop(0, 300, step, y)

    return run, (draw(size, size) - draw(size, size).T, draw(size))


@program("Kalman filter, {} states", (4,), (24,))
def kalman(size):
    def run(a, h, ys):
        def step(state, y):
            mean, cov = a @ state[0], a @ state[1] @ a.T + jnp.eye(size)
            gain = cov @ h / (h @ cov @ h + 1)
            return (mean + gain * (y - h @ mean), cov - jnp.outer(gain, h @ cov)), mean

        return lax.scan(step, (jnp.zeros(size), jnp.eye(size)), ys)[1]

    return run, (draw(size, size) / 2, draw(size), draw(500))


@program("Hidden Markov model, {} states", (16,), (96,))
def hidden_markov(size):
    def run(transitions, emissions):
        step = lambda alpha, e: (jax.nn.logsumexp(alpha + transitions, -1) + e, None)  # noqa: E731
        return lax.scan(step, jnp.zeros(size), emissions)[0]

    return run, (draw(size, size), draw(300, size))


@program("Particle filter, 1,024 particles")
def particle_filter():
    def run(a, particles, ys):
        def step(state, y):
            moved = state[0] @ a
            weights = jax.nn.softmax(jnp.log(state[1] + 1e-9) - jnp.square(moved - y).sum(-1))
            return (moved, weights), weights @ moved

        return lax.scan(step, (particles, jnp.ones(1024)), ys)[1]

    return run, (draw(4, 4) / 2, draw(1024, 4), draw(100, 4))


@program("FIR filter of 32 taps, {} samples", (512,), (65536,))
def fir(samples):
    return lambda x, taps: jnp.convolve(x, taps, "same"), (draw(samples), draw(32))


@program("Heat equation, {0} x {0}", (24,), (128,))
def heat(size):
    def run(u, stencil):
        return lax.fori_loop(0, 50, lambda _, u: u + 0.01 * lax.conv(u, stencil, (1, 1), "SAME"), u)

    return run, (draw(1, 1, size, size), draw(1, 1, 3, 3))


@program("Logistic regression, 200 steps of {} x {}", (512, 16), (64, 8))
def logistic_regression(rows, features):
    def run(w, x, y):
        step = descend(lambda w: jnp.logaddexp(0, -y * (x @ w)).mean())
        return lax.fori_loop(0, 200, lambda _, w: step(w), w)

    return run, (draw(features), draw(rows, features), jnp.sign(draw(rows)))


@program("Power iteration, {0} x {0}", (32,), (256,))
def power_iteration(size):
    def run(a, v):
        return lax.fori_loop(0, 200, lambda _, v: (u := a @ v) / jnp.linalg.norm(u), v)

    return run, (draw(size, size) @ draw(size, size).T, draw(size))


@program("Sinkhorn iterations, {0} x {0}", (24,), (128,))
def sinkhorn(size):
    def run(scores):
        return lax.fori_loop(0, 50, lambda _, s: jax.nn.log_softmax(jax.nn.log_softmax(s, 1), 0), scores)

    return run, (draw(size, size),)


@program("Gaussian kernel's row sums, 1,500 points in 3-D")
def gaussian_kernel():
    return lambda x: jnp.exp(-jnp.square(x[:, None] - x[None]).sum(-1)).sum(-1), (draw(1500, 3),)


@program("k-means, 2,000 points in {}-D", (2,), (16,))
def k_means(features):
    def run(x, centres):
        def step(_, centres):
            members = jax.nn.one_hot((jnp.square(centres).sum(-1) - 2 * x @ centres.T).argmin(-1), len(centres))
            return members.T @ x / (members.sum(0)[:, None] + 1)

        return lax.fori_loop(0, 10, step, centres)

    return run, (draw(2000, features), draw(2000, features)[:8])


@program("N bodies, 256 in 3-D")
def n_bodies():
    def run(x):
        def step(_, x):
            apart = x[:, None] - x[None]
            return x - 1e-4 * jnp.einsum("ij,ijk->ik", (jnp.square(apart).sum(-1) + 1) ** -1.5, apart)

        return lax.fori_loop(0, 10, step, x)

    return run, (draw(256, 3),)


@program("{} products of {} x {} x {}", (4096, 3, 3, 3), (1024, 4, 4, 1), (512, 8, 8, 8), (256, 16, 16, 16))
def batched(count, m, k, n):
    return lambda a, b: a @ b, (draw(count, m, k), draw(count, k, n))


@program(
    "Product of {} x {} x {}", (8, 8, 8), (50000, 3, 3), (20000, 2, 64), (3, 50000, 3), (4096, 64, 1), (1, 2, 8192)
)
def product(m, k, n):
    return lambda a, b: jnp.tanh(a @ b), (draw(m, k), draw(k, n))


@program("MLP 8-{0}-{0}-2, {1} rows", (16, 1), (64, 1), (32, 64))
def policy(width, rows):
    return lambda params, x: jax.nn.softmax(mlp(params, x, jax.nn.relu)), (layers(8, width, width, 2), draw(rows, 8))


@program("Layer normalization of {} x {}", (4, 32), (64, 64), (4096, 4), (2, 32768))
def normalization(rows, width):
    return lambda x, gain: jax.nn.standardize(x) * gain, (draw(rows, width), draw(width))


@program("Attention, {} heads of {} x {}", (2, 4, 8), (4, 16, 16), (512, 4, 4))
def attention(heads, length, width):
    return lambda q, k, v: jax.nn.softmax(q @ k.mT / 4) @ v, tuple(draw(3, heads, length, width))


@program("Attention to a cache of 1,024, 16 steps")
def cached_attention():
    def run(keys, values, q):
        def step(i, state):
            keys, values = (lax.dynamic_update_slice(c, state[2], (0, i, 0, 0)) for c in state[:2])
            scores = jnp.where(jnp.arange(1024) <= i, jnp.einsum("bthd,bshd->bhts", state[2], keys), -1e9)
            return keys, values, jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), values)

        return lax.fori_loop(0, 16, step, (keys, values, q))

    return run, (*draw(2, 1, 1024, 12, 64), draw(1, 1, 12, 64))


@program("Small CNN, one image of 12 x 12")
def small_cnn():
    def run(filters, x):
        for w in filters:
            x = jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")))
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return x

    return run, ([draw(3, 3, 1, 4), draw(3, 3, 4, 4)], draw(1, 12, 12, 1))


@program("PINN's training step, width {}, {} points", (20, 256), (64, 2048))
def pinn(width, points):
    def loss(params, points):
        def residual(t, x):
            u = lambda t, x: mlp(params, jnp.stack([t, x]))[0]  # noqa: E731
            u_x = jax.grad(u, 1)
            return jax.grad(u)(t, x) + u(t, x) * u_x(t, x) - 0.01 * jax.grad(u_x, 1)(t, x)

        return jnp.square(jax.vmap(residual)(*points.T)).mean()

    return descend(loss), (layers(2, width, width, width, width, 1), draw(points, 2) * 16)


@program("PINN by `jax.hessian`, width 32, 1,024 points")
def pinn_by_hessian():
    def loss(params, points):
        laplacian = lambda x: jnp.trace(jax.hessian(lambda x: mlp(params, x)[0])(x))  # noqa: E731
        return jnp.square(jax.vmap(laplacian)(points) - 1).mean()

    return descend(loss), (layers(2, 32, 32, 32, 1), draw(1024, 2) * 16)


@program("Rollout of 32 small environments")
def rollout():
    def run(params, dynamics, state):
        def step(state, _):
            action = jnp.tanh(mlp(params, state))
            return jnp.tanh(state + jnp.concatenate([state, action], -1) @ dynamics), action

        return lax.scan(step, state, length=128)

    return run, (layers(4, 32, 32, 2), draw(6, 4) / 4, draw(32, 4))
