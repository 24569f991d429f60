"""Fine-tunes low-rank adapters on the frozen int4 model, and times a step against plain JAX on float32 weights.

The backward pass reads the same packed int4 weights as the forward pass: no float copy of them is ever made.
"""

from __future__ import annotations

import argparse
import functools
import math

import jax
import numpy as np
import optax

from examples import checkpoint, llama
from examples.generate import add_calibration, positive, time_in_turn

OPTIMIZER = optax.adam(1e-3)


def initial_adapters(weights, rank):
    """For each attention matrix, the stacks ``[layers, in, rank]`` and ``[layers, rank, out]``, the second of zeros."""
    rng, layers = np.random.default_rng(0), len(weights["layers"])

    def pair(outputs, inputs):
        down = rng.standard_normal((layers, inputs, rank), np.float32) / math.sqrt(inputs)
        return down, np.zeros((layers, rank, outputs), np.float32)

    return jax.device_put({name: pair(*weights["layers"][0][name].shape) for name in ("qkv", "out")})


@functools.partial(jax.jit, static_argnums=0)
def step(model, params, tokens, adapters, state):
    loss, grads = jax.value_and_grad(llama.loss, argnums=3)(model, params, tokens, adapters)
    updates, state = OPTIMIZER.update(grads, state)
    return optax.apply_updates(adapters, updates), state, loss


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m examples.lora", description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=checkpoint.MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", default=checkpoint.TEXT, help="a text file to learn from")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--length", type=positive, default=128, help="the tokens in a step")
    parser.add_argument("--rank", type=positive, default=8)
    parser.add_argument("--plain", nargs="*", choices=("dot-t", "dot"), default=("dot-t", "dot"), help="forms to time")
    add_calibration(parser)
    args = parser.parse_args(argv)

    config, weights, tokenizer = checkpoint.load(args.model)
    tokens = checkpoint.text_tokens(tokenizer, (args.steps + 1) * (args.length + 1), args.text)
    *batches, held_out = tokens.reshape(args.steps + 1, -1)
    model, params = llama.Packed(config), checkpoint.calibrated(config, weights, tokenizer, args.calibration)
    adapters = initial_adapters(weights, args.rank)
    state = OPTIMIZER.init(adapters)
    before = math.exp(llama.loss(model, params, held_out, adapters))
    for i, batch in enumerate(batches):
        adapters, state, loss = step(model, params, batch, adapters, state)
        print(f"step {i:3}  loss {loss:.3f}", flush=True)
    print(
        f"Held-out perplexity: {before:.2f} before, {math.exp(llama.loss(model, params, held_out, adapters)):.2f} after"
    )

    models = {"int4": (model, params)}
    models |= {form: (llama.Plain(config, form), checkpoint.plain(weights, form)) for form in args.plain}
    calls = {name: functools.partial(step, *pair, held_out, adapters, state) for name, pair in models.items()}
    seconds = time_in_turn(calls, rounds=3)
    print(f"jdnn int4: {1e3 * seconds['int4']:.0f} ms a step, on {checkpoint.megabytes(params):.0f} MB of weights")
    if args.plain:
        best, size = min(seconds[form] for form in args.plain), checkpoint.megabytes(weights)
        print(f"plain JAX f32: {1e3 * best:.0f} ms, on {size:.0f} MB; jdnn is {best / seconds['int4']:.2f}x as fast")


if __name__ == "__main__":
    main()
