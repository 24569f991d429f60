"""Trains a classifier of handwritten digits with its activations and weights in blocked layouts.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI).
"""

from __future__ import annotations

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jdnn
from jdnn import post

SHAPES = ((256, 16, 2, 2), (120, 256), (10, 120))  # 120 and 10 channels need padding to fill their blocks
LAYOUTS = ("aBcd16b", "AB16b16a", "AB16b16a")


def load_data():
    """Training and held-out (images, labels). The pixels of each 4x4 patch become 16 channels of a 2x2 image."""
    digits = load_digits()
    images = digits.images.reshape(-1, 2, 4, 2, 4).transpose(0, 2, 4, 1, 3).reshape(-1, 16, 2, 2) / 16
    order = np.random.default_rng(0).permutation(len(images))
    images, labels = images[order].astype(np.float32), digits.target[order].astype(np.int32)
    return (images[360:], labels[360:]), (images[:360], labels[:360])


def initial_params():
    rng = np.random.default_rng(0)
    weights = (rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:])) for shape in SHAPES)
    return [(w.astype(np.float32), np.zeros(len(w), np.float32)) for w in weights]


def blocked(params):
    return [(jdnn.pack(w, layout), b) for (w, b), layout in zip(params, LAYOUTS, strict=True)]


def model(params, images):
    """Activations and weights are blocked, and each gradient comes in the layout of its primal."""
    x = jdnn.pack(images, "nChw16c")
    for w, b in params[:-1]:
        x = jdnn.inner_product(x, w, b, post_ops=[post.relu()], out_layout="aB16b")
    return jdnn.inner_product(x, *params[-1])


def plain_model(params, images):
    x = images.reshape(len(images), -1)
    for w, b in params[:-1]:
        x = jax.nn.relu(x @ w.reshape(len(w), -1).T + b)
    return x @ params[-1][0].T + params[-1][1]


def loss(model, params, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(params, images), labels).mean()


@functools.partial(jax.jit, static_argnames=("model", "steps", "batch"))
def train(model, params, images, labels, steps=600, batch=64):
    """The trained parameters and the loss at each step. Adam updates blocked weights as they lie."""
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    def step(carry, rows):
        params, state = carry
        value, grads = jax.value_and_grad(loss, argnums=1)(model, params, images[rows], labels[rows])
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state), value

    batches = np.random.default_rng(1).integers(0, len(images), (steps, batch), np.int32)
    (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), batches)
    return params, losses


def accuracy(model, params, images, labels):
    return float(np.mean(np.argmax(np.asarray(jax.jit(model)(params, images)), axis=1) == labels))


def median_ms(fn, *args):
    fn, args, times = jax.jit(fn), jax.device_put(args), []
    jax.block_until_ready(fn(*args))
    while len(times) < 3 or sum(times) < 0.2:
        start = time.perf_counter()
        jax.block_until_ready(fn(*args))
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def speed_rows(m, k, n, dtypes):
    """For each type of weights: jdnn's time, and the best of plain JAX's forms on unquantized weights."""
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
    forms = [(jnp.matmul, w), (lambda x, w: x @ w.T, w.T.copy())]
    forms += [(lambda x, w: (w * x).sum(1), w.T.copy())] * (m == 1)

    @functools.cache
    def plain_ms(dtype):
        return min(median_ms(fn, x.astype(dtype), weights.astype(dtype)) for fn, weights in forms)

    for dtype in dtypes:
        real = "float32" if dtype.startswith("int") else dtype
        packed = jdnn.prepack(w, dtype, group_size=128 if dtype == "int4" else None)
        yield f"{m}x{k}x{n}", dtype, median_ms(jdnn.matmul, x.astype(real), packed), real, plain_ms(real)


def main():
    training, held_out = load_data()
    params, losses = train(model, blocked(initial_params()), *training)
    plain_params, plain_losses = train(plain_model, initial_params(), *training)
    print(f"Training on {len(training[0])} handwritten digits, on {jax.devices()[0].device_kind}\n")
    print("step   jdnn's loss   plain JAX's")
    for step in (0, 10, 30, 100, 300, len(losses) - 1):
        print(f"{step:4}   {losses[step]:11.5f}   {plain_losses[step]:11.5f}")
    print(f"\nHeld-out accuracy: {accuracy(model, params, *held_out):.1%}", end=" ")
    print(f"(plain JAX: {accuracy(plain_model, plain_params, *held_out):.1%})")
    print("Trained weights:", *(w for w, _ in params), sep="\n  ")

    print("\nWhat one gradient step runs:")
    print(jdnn.explain(jax.grad(functools.partial(loss, model)), params, *(x[:64] for x in training)))

    print(f"\n{'M x K x N':16}{'weights':10}{'jdnn, ms':>9}{'plain JAX, ms':>27}{'speed-up':>10}")
    for problem in (
        (1, 4096, 4096, ("float32", "int8", "int4")),
        (16, 4096, 4096, ("float32", "bfloat16")),
        (128, 768, 3072, ("float32", "bfloat16")),
    ):
        for shape, dtype, ours, real, theirs in speed_rows(*problem):
            print(f"{shape:16}{dtype:10}{ours:9.2f}{theirs:15.2f} in {real:8}{theirs / ours:9.1f}x", flush=True)


if __name__ == "__main__":
    main()
