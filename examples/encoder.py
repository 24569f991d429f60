"""Makes a Linen model faster with `jdnn.convert` and `jdnn.accelerate`, and changes nothing in it.

The model is a text encoder of MiniLM's size. Its weights are random, so there is nothing to download.
"""

from __future__ import annotations

import argparse
import functools

import flax.linen as nn
import jax
import numpy as np

import jdnn
from examples.checkpoint import megabytes
from examples.generate import positive, time_in_turn

VOCABULARY, LENGTH = 4096, 128
FORMS = {"float32": {}, "int8": {"dtype": "int8", "activations": "int8"}}


class Encoder(nn.Module):
    """Stock layers: nothing here is jdnn's."""

    layers: int
    width: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, self.width)(tokens) + nn.Embed(LENGTH, self.width)(np.arange(LENGTH))
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(num_heads=self.width // 32)(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.LayerNorm()(x).mean(1)


def random_params(model, tokens):
    """From NumPy, which draws them in less time than it takes to compile `model.init`."""
    rng = np.random.default_rng(0)

    def draw(path, x):
        return rng.standard_normal(x.shape, np.float32) * model.width**-0.5 + np.float32(path[-1].key == "scale")

    return jax.device_put(jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), tokens)))


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m examples.encoder", description=__doc__.partition("\n")[0])
    parser.add_argument("--texts", type=positive, default=8, help=f"how many, each of {LENGTH} tokens")
    parser.add_argument("--layers", type=positive, default=6)
    parser.add_argument("--heads", type=positive, default=12, help="each adds 32 to the width")
    parser.add_argument("--rounds", type=positive, default=7)
    args = parser.parse_args(argv)

    model = Encoder(args.layers, 32 * args.heads)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(args.texts, LENGTH), dtype=np.int32)
    params = random_params(model, tokens)
    print(
        f"A Linen encoder, {model.layers} layers of width {model.width}, on {args.texts} texts of {LENGTH} tokens.\n"
        '\n    packed = jdnn.convert(model.apply, params, tokens, dtype="int8", activations="int8")\n'
        "    fast = jax.jit(jdnn.accelerate(model.apply))\n\n"
        "Compiling and timing, also with the weights left in float32...\n",
        flush=True,
    )

    fast = jax.jit(jdnn.accelerate(model.apply))
    contenders = {"plain JAX": (jax.jit(model.apply), params)}
    for name, options in FORMS.items():
        contenders[f"jdnn {name}"] = fast, jdnn.convert(model.apply, params, tokens, **options)

    calls = {name: functools.partial(fn, own, tokens) for name, (fn, own) in contenders.items()}
    seconds, exact = time_in_turn(calls, args.rounds), np.asarray(calls["plain JAX"]())
    print(f"{'':14}{'ms':>8}{'speed':>8}{'weights, MB':>13}{'relative error':>16}")
    for name, (_, own) in contenders.items():
        error = np.linalg.norm(np.asarray(calls[name]()) - exact) / np.linalg.norm(exact)
        speed = seconds["plain JAX"] / seconds[name]
        print(f"{name:14}{1e3 * seconds[name]:8.1f}{speed:7.2f}x{megabytes(own):13.1f}{error:16.1e}", flush=True)

    if jax.default_backend() == "cpu":
        print("\njdnn.profile(fast, packed, tokens)", jdnn.profile(*contenders["jdnn int8"], tokens).table(8), sep="\n")


if __name__ == "__main__":
    main()
