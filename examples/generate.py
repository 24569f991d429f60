"""Generates text with weights of each type, and reports speed, memory and perplexity beside plain JAX in float32."""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import time

import jax
import numpy as np

from examples import checkpoint, llama, pretrained

PLAIN_FORMS = ("dot-t", "dot", "sum")


def chat_tokens(tokenizer, prompt):
    """The prompt as a user's turn in ChatML, if the model knows that format."""
    if tokenizer.token_to_id("<|im_start|>") is not None:
        prompt = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    return tokenizer.encode(prompt).ids


def answer(tokenizer, tokens):
    end = tokenizer.token_to_id("<|im_end|>")
    return tokenizer.decode(tokens[: tokens.index(end)] if end in tokens else tokens)


def time_in_turn(calls, rounds):
    """The median seconds of each call, after one that compiles it."""
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def positive(text):
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be positive, got {value}")
    return value


def add_calibration(parser):
    def tokens(text):
        return 0 if int(text) == 0 else positive(text)

    default, meaning = checkpoint.CALIBRATION_TOKENS, "how much text int4 is calibrated on; 0 rounds plainly, at once"
    parser.add_argument("--calibration", type=tokens, default=default, metavar="TOKENS", help=meaning)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m examples.generate", description=__doc__)
    parser.add_argument("--model", default=checkpoint.MODEL, help="a name on the Hugging Face hub, a folder or a file")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--weights", nargs="+", choices=checkpoint.FORMATS, default=list(checkpoint.FORMATS))
    parser.add_argument(
        "--activations",
        nargs="+",
        choices=checkpoint.ACTIVATIONS,
        default=[],
        help="also run the weights that can take it with their activations rounded to this",
    )
    parser.add_argument("--plain", nargs="*", choices=PLAIN_FORMS, default=PLAIN_FORMS, help="plain JAX's forms to try")
    parser.add_argument("--tokens", type=positive, default=32, help="how many to generate")
    parser.add_argument("--prefill", type=positive, default=128, help="the prompt is padded to a multiple of this")
    parser.add_argument("--perplexity", type=int, default=1024, metavar="TOKENS", help="0 leaves it out")
    add_calibration(parser)
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args(argv)
    for activations in args.activations:
        if not set(fitting := checkpoint.ACTIVATIONS[activations]) & set(args.weights):
            parser.error(f"--activations {activations} needs --weights with one of {', '.join(fitting)}")

    if pretrained.is_for(args.model):  # it runs as it is, in no other type
        (tokenizer, models), args.weights, args.plain = pretrained.load(args.model, args.activations), [], []
    else:
        (config, weights, tokenizer), models = checkpoint.load(args.model), {}
    prompt = chat_tokens(tokenizer, args.prompt)
    if not prompt:
        parser.error("--prompt must have at least one token")
    padded = np.array(prompt + [0] * (-len(prompt) % args.prefill), np.int32)
    # Calibration needs the most memory, so it comes before the other types are made.
    int4 = "int4" in args.weights and checkpoint.calibrated(config, weights, tokenizer, args.calibration)
    for name in args.weights:
        models[name] = llama.Packed(config), int4 if name == "int4" else checkpoint.packed(weights, name)
        for activations in (a for a in args.activations if name in checkpoint.ACTIVATIONS[a]):
            models[f"{name} by {activations}"] = (
                llama.Packed(config),
                checkpoint.narrowing(models[name][1], activations),
            )
    models |= {form: (llama.Plain(config, form), checkpoint.plain(weights, form)) for form in args.plain}

    prefills, decodes = {}, {}
    for name, (model, params) in models.items():
        # Only for one row does "sum" differ from "dot-t", whose compiled prefill it can share.
        prefiller = llama.Plain(config) if name == "sum" else model
        prefills[name] = functools.partial(
            llama.prefill, prefiller, params, padded, len(prompt), len(padded) + args.tokens
        )
        first, cache = prefills[name]()
        decodes[name] = functools.partial(llama.decode, model, params, first, cache, len(prompt), args.tokens)
        print(f"[{name}] {answer(tokenizer, first.tolist() + decodes[name]().tolist())}\n", flush=True)
    decoding = {name: args.tokens / seconds for name, seconds in time_in_turn(decodes, args.rounds).items()}
    reading = {name: len(padded) / seconds for name, seconds in time_in_turn(prefills, args.rounds).items()}

    rows = {f"jdnn {name}": (name, decoding[name], reading[name]) for name in models if name not in args.plain}
    best = [max((rates[form] for form in args.plain), default=0) for rates in (decoding, reading)]
    if args.plain:
        print(
            "Plain JAX's forms, tokens/s:",
            *(f"{form} {decoding[form]:.1f} and {reading[form]:.0f};" for form in args.plain),
        )
        rows = {"plain JAX f32": (args.plain[0], *best)} | rows
    print(f"\n{'':22}{'decoding, tokens/s':>20}{'prefill, tokens/s':>20}{'weights, MB':>13}{'perplexity':>12}")
    for label, (name, *rates) in rows.items():
        cells = [
            f"{rate:.1f}" + (f" ({rate / base:.2f}x)" if base else "") for rate, base in zip(rates, best, strict=True)
        ]
        line = f"{label:22}{cells[0]:>20}{cells[1]:>20}{checkpoint.megabytes(models[name][1]):13.0f}"
        if args.perplexity > 1:
            line += f"{math.exp(llama.loss(*models[name], checkpoint.text_tokens(tokenizer, args.perplexity))):12.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
