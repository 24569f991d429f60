"""Post-training int8 inference of the digits model: each layer requantizes its result for the next."""

from __future__ import annotations

import itertools

import jax
import numpy as np

import jdnn
from examples import digits
from jdnn import post


@jax.jit
def quantize_model(params, images):
    """Each layer's int8 weights and bias, with the scale that fits what it reads from `images` into uint8."""
    layers, x = [], images
    for w, b in params:
        layers.append((jdnn.prepack(w, np.int8, op="inner_product"), b, x.max() / 255))
        x = jdnn.inner_product(x, w, b, post_ops=[post.relu()])
    return layers


def int8_model(layers, images):
    """Between the first layer and the last, nothing is stored as a float."""
    x = jdnn.reorder(images, "nChw16c", dtype=np.uint8, scale=layers[0][2])
    for (w, b, _), (*_, scale) in itertools.pairwise(layers):
        x = jdnn.inner_product(x, w, b, post_ops=[post.relu()], out_dtype=np.uint8, out_scale=scale)
    return jdnn.inner_product(x, *layers[-1][:2])


def main():
    training, (images, labels) = digits.load_data()
    params, _ = digits.train(digits.model, digits.blocked(digits.initial_params()), *training)
    layers = quantize_model(params, training[0])
    print(jdnn.explain(int8_model, layers, images), end="\n\n")
    print(f"{'':8}{'accuracy':>9}{'weights, KB':>13}{f'ms for {len(images)} images':>20}")
    for name, model, weights in (("float32", digits.model, params), ("int8", int8_model, layers)):
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) / 1e3
        accuracy, ms = digits.accuracy(model, weights, images, labels), digits.median_ms(model, weights, images)
        print(f"{name:8}{accuracy:9.1%}{size:13.0f}{ms:20.3f}")


if __name__ == "__main__":
    main()
