"""Prints the seconds of an MLP's first call. Its arguments are "jdnn" or "jax", and the number of layers.

It needs nothing else of `benchmarks`, so it can be run on another version of jdnn.
"""

import itertools
import sys
import time

import jax
import numpy as np

import jdnn


def main(library, layers):
    rng, widths = np.random.default_rng(0), [256 + 16 * i for i in range(int(layers) + 1)]
    weights = [rng.standard_normal(shape, np.float32) * (2 / shape[0]) ** 0.5 for shape in itertools.pairwise(widths)]
    expected = x = rng.standard_normal((32, widths[0]), np.float32)

    def model(weights, x):
        for w in weights:
            x = jdnn.matmul(x, w, post_ops=[jdnn.post.relu()]) if library == "jdnn" else jax.nn.relu(x @ w)
        return x

    args = jax.block_until_ready(jax.device_put((weights, x)))
    start = time.perf_counter()
    got = jax.block_until_ready(jax.jit(model)(*args))
    seconds = time.perf_counter() - start
    for w in weights:
        expected = np.maximum(expected @ w.astype(np.float64), 0)
    np.testing.assert_allclose(got, expected, atol=1e-4 * expected.max())
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
