"""Trains a small ShuffleNet on handwritten digits, in blocked layouts from end to end, and times it against plain JAX.

Its units are those of "ShuffleNet" (Zhang, Zhou, Lin and Sun, 2017), without batch normalization.
"""

from __future__ import annotations

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from sklearn.datasets import load_digits

import jdnn
from examples.digits import accuracy, loss
from jdnn import post

LAYOUT = "nChw16c"
GROUPS, NARROW, WIDE = 2, 32, 64
STEPS = 400


def load_data():
    """Training and held-out (images, labels), enlarged to 16x16."""
    digits = load_digits()
    images = digits.images.repeat(2, 1).repeat(2, 2)[:, None] / 8 - 1
    order = np.random.default_rng(0).permutation(len(images))
    images, labels = images[order].astype(np.float32), digits.target[order].astype(np.int32)
    return (images[360:], labels[360:]), (images[:360], labels[:360])


def initial_params(units=2):
    rng = np.random.default_rng(0)

    def layer(*shape, gain=2.0):
        weights = rng.standard_normal(shape) * np.sqrt(gain / np.prod(shape[1:]))
        return weights.astype(np.float32), np.zeros(shape[0], np.float32)

    def unit():
        narrow, widen = layer(NARROW, WIDE // GROUPS, 1, 1), layer(WIDE, NARROW // GROUPS, 1, 1, gain=0.1)
        return {"narrow": narrow, "depthwise": layer(NARROW, 1, 3, 3, gain=1.0), "widen": widen}

    return {
        "stem": layer(WIDE, 1, 3, 3),
        "units": [unit() for _ in range(units)],
        "head": layer(10, WIDE, 2, 2, gain=0.1),
    }


def blocked(params):
    def filters(layer, groups):
        return jdnn.prepack(layer[0], op="convolution", groups=groups), layer[1]

    groups, (w, b) = {"narrow": GROUPS, "depthwise": NARROW, "widen": GROUPS}, params["head"]
    units = [{name: filters(layer, groups[name]) for name, layer in unit.items()} for unit in params["units"]]
    return {"stem": filters(params["stem"], 1), "units": units, "head": (jdnn.pack(w, "aBcd16b"), b)}


def model(params, images):
    """Every image after the first is blocked, and so is its gradient. Nothing is reordered between layers."""
    convolution = functools.partial(jdnn.convolution, padding="SAME", out_layout=LAYOUT)
    x = convolution(images, *params["stem"], post_ops=[post.relu()])
    x = jdnn.max_pool(x, 3, strides=2, padding="SAME")
    for unit in params["units"]:
        h = convolution(x, *unit["narrow"], groups=GROUPS, post_ops=[post.relu()])
        h = jdnn.shuffle(h, groups=GROUPS)
        h = convolution(h, *unit["depthwise"], groups=NARROW)
        x = convolution(h, *unit["widen"], groups=GROUPS, post_ops=[post.add(x), post.relu()])
    return jdnn.inner_product(jdnn.avg_pool(x, 4), *params["head"])


def plain_model(params, images):
    """With channels last, which XLA likes best."""

    def convolution(x, w, b, groups=1):
        numbers = ("NHWC", "OIHW", "NHWC")
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=groups) + b

    x = jax.nn.relu(convolution(images.transpose(0, 2, 3, 1), *params["stem"]))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for unit in params["units"]:
        h = jax.nn.relu(convolution(x, *unit["narrow"], GROUPS))
        h = h.reshape(*h.shape[:3], GROUPS, -1).swapaxes(3, 4).reshape(h.shape)
        h = convolution(h, *unit["depthwise"], NARROW)
        x = jax.nn.relu(convolution(h, *unit["widen"], GROUPS) + x)
    x = lax.reduce_window(x, 0.0, lax.add, (1, 4, 4, 1), (1, 4, 4, 1), "VALID") / 16
    w, b = params["head"]
    return jnp.einsum("nhwc,ochw->no", x, w) + b


def train(model, params, images, labels, steps, batch=32):
    """The trained parameters, and the loss and the seconds of each step. Blocked weights are updated as they lie."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(optax.cosine_decay_schedule(0.1, STEPS), 0.9))

    @jax.jit
    def step(params, state, images, labels):
        value, grads = jax.value_and_grad(loss, argnums=1)(model, params, images, labels)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    state, losses, seconds = jax.jit(optimizer.init)(params), [], []
    for rows in np.random.default_rng(1).integers(0, len(images), (steps, batch)):
        start = time.perf_counter()
        params, state, value = step(params, state, images[rows], labels[rows])
        losses.append(float(value))
        seconds.append(time.perf_counter() - start)
    return params, np.array(losses), np.array(seconds)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m examples.shufflenet", description=__doc__.partition("\n")[0])
    parser.add_argument("--plain-steps", type=int, default=20, help="how far plain JAX trains (default: 20)")
    args = parser.parse_args(argv)
    if not 2 <= args.plain_steps <= STEPS:
        parser.error(f"--plain-steps must be from 2 to {STEPS}, got {args.plain_steps}")

    training, held_out = load_data()
    params, losses, seconds = train(model, blocked(initial_params()), *training, STEPS)
    _, plain_losses, plain_seconds = train(plain_model, initial_params(), *training, args.plain_steps)
    print("What one gradient step runs:")
    print(jdnn.explain(jax.grad(functools.partial(loss, model)), params, *(x[:32] for x in training)))

    print("\nstep   jdnn's loss   plain JAX's")
    for step in np.unique(np.linspace(0, args.plain_steps - 1, 5).astype(int)):
        print(f"{step:4}   {losses[step]:11.5f}   {plain_losses[step]:11.5f}")
    print(f"\nAfter {STEPS} steps: held-out accuracy {accuracy(model, params, *held_out):.1%}")
    ours, theirs = (1e3 * np.median(times[1:]) for times in (seconds, plain_seconds))
    device = jax.devices()[0].device_kind
    print(f"A step on {device}: jdnn {ours:.1f} ms, plain JAX {theirs:.1f} ms, a speed-up of {theirs / ours:.1f}")


if __name__ == "__main__":
    main()
