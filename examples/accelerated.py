"""The Llama in plain JAX, through `jdnn.convert` and `jdnn.accelerate`, timed beside the one written for jdnn."""

from __future__ import annotations

import argparse
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdnn
from examples import checkpoint, generate, llama


@dataclass(frozen=True)
class Scanned:
    """For the functions of `llama`: a scan over stacked layers, each matrix as (out, in). Nothing here is jdnn's."""

    config: llama.Config

    def embed(self, table, tokens):
        return table[tokens]

    def linear(self, x, w, residual=None):
        return x @ w.T if residual is None else x @ w.T + residual

    attend = llama.Plain.attend

    def empty_cache(self, length):
        shape = (self.config.layers, self.config.kv_heads, length, self.config.head_size)
        return jnp.zeros(shape), jnp.zeros(shape)

    def run_layers(self, layer, stacks, adapters, x, cache):
        def step(carry, scanned):
            i, weights, adapters = scanned
            return layer(weights, adapters, *carry, i), None

        return lax.scan(step, (x, cache), (jnp.arange(self.config.layers), stacks, adapters))[0]


prefill = jax.jit(jdnn.accelerate(llama.prefill), static_argnums=(0, 4))
decode = jax.jit(jdnn.accelerate(llama.decode), static_argnums=(0, 5))


def converted(config, weights, name):
    """The weights in one of `checkpoint.FORMATS`, with the same types as `checkpoint.packed` gives them."""
    params = weights | {"layers": jax.tree.map(lambda *leaves: np.stack(leaves), *weights["layers"])}
    table = {"dtype": "int8", "group_size": None, "symmetric": True, "scale_dtype": None}
    packed = jdnn.convert(
        functools.partial(llama.logits, Scanned(config)),
        params,
        np.zeros(1, np.int32),
        **checkpoint.FORMATS[name],
        activations="bfloat16" if name == "bf16" else None,
        overrides={"table": table} if name in ("int8", "int4") else None,
        max_error=np.inf,
    )
    return jax.device_put(packed)


def compare(config, weights, name, prompt, count, rounds):
    """For the written and the accelerated model: the `count` + 1 tokens after `prompt`, and the seconds they take."""
    models = {
        "written": (llama.prefill, llama.decode, llama.Packed(config), checkpoint.packed(weights, name)),
        "accelerated": (prefill, decode, Scanned(config), converted(config, weights, name)),
    }
    tokens, calls = {}, {}
    for form, (read, write, model, params) in models.items():
        calls[form, "prefill"] = functools.partial(read, model, params, prompt, len(prompt), len(prompt) + count)
        first, cache = calls[form, "prefill"]()
        calls[form, "decoding"] = functools.partial(write, model, params, first, cache, len(prompt), count)
        tokens[form] = first.tolist() + calls[form, "decoding"]().tolist()
    return tokens, generate.time_in_turn(calls, rounds)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m examples.accelerated", description=__doc__)
    parser.add_argument("--model", default=checkpoint.MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--weights", nargs="+", choices=checkpoint.FORMATS, default=list(checkpoint.FORMATS))
    parser.add_argument("--tokens", type=generate.positive, default=32, help="how many to generate")
    parser.add_argument("--prefill", type=generate.positive, default=128, help="the length of the prompt")
    parser.add_argument("--rounds", type=generate.positive, default=5)
    args = parser.parse_args(argv)

    config, weights, tokenizer = checkpoint.load(args.model)
    prompt = checkpoint.text_tokens(tokenizer, args.prefill)
    print("Tokens/s of the accelerated model, and their ratio to those of the written one")
    for name in args.weights:
        tokens, seconds = compare(config, weights, name, prompt, args.tokens, args.rounds)
        cells = []
        for part, count in (("decoding", args.tokens), ("prefill", args.prefill)):
            own, written = seconds["accelerated", part], seconds["written", part]
            cells.append(f"{part} {count / own:.1f} ({written / own:.2f}x)")
        same = "the same tokens" if tokens["written"] == tokens["accelerated"] else "other tokens"
        print(f"{name:6}{', '.join(cells)}, {same}", flush=True)


if __name__ == "__main__":
    main()
