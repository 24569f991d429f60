"""Reads a Hugging Face Llama checkpoint, and converts its weights for `llama.Packed` or `llama.Plain`."""

from __future__ import annotations

import functools
import itertools
import json
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer
from tqdm import tqdm

import jdnn
from examples import llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parent / "data" / "gpl-3.0.txt"
PROSE = TEXT.with_name("calibration.txt")

FORMATS = {
    "f32": {"dtype": jnp.float32},
    "bf16": {"dtype": jnp.bfloat16},
    "int8": {"dtype": jnp.int8},
    "int4": {"dtype": jnp.uint4, "group_size": 32, "symmetric": False, "scale_dtype": jnp.bfloat16},
}
ACTIVATIONS = {"int8": ("int8", "int4"), "bfloat16": ("f32", "int8", "int4")}
"""The `FORMATS` that each narrow type is a choice for. bf16 weights always get bfloat16 activations."""

CALIBRATION_TOKENS = 32768
_BATCH_TOKENS = 512
_FILES = ("config.json", "model.safetensors", "tokenizer.json")
LAYER = {  # matrices that read the same input become one
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
_REQUIRED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "mlp_bias": False,
}


def locate(model):
    """The folder of a model, given as that folder or as a name on the Hugging Face hub."""
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=list(_FILES)))
    if missing := [name for name in _FILES if not (folder / name).exists()]:
        raise ValueError(f"model must have the files {', '.join(_FILES)}, and {model} lacks {', '.join(missing)}")
    return folder


def configuration(given):
    """From what is in config.json."""
    for name, needed in _REQUIRED.items():
        if given.get(name, False) != needed:
            raise ValueError(f"model must have {name} = {needed!r}, got {given.get(name)!r}")
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {"rope_type": "default"}
    if rope.get("rope_type") != "default":
        raise ValueError(f"model must have unscaled rotary positions, got {rope}")
    heads = given["num_attention_heads"]
    return llama.Config(
        layers=given["num_hidden_layers"],
        heads=heads,
        kv_heads=given.get("num_key_value_heads", heads),
        head_size=given.get("head_dim") or given["hidden_size"] // heads,
        rope_theta=float(rope.get("rope_theta") or given.get("rope_theta", 1e4)),
        epsilon=given["rms_norm_eps"],
    )


def load(model):
    """The configuration, the float32 weights with each matrix as (out, in), and the tokenizer."""
    folder = locate(model)
    config = configuration(json.loads((folder / "config.json").read_text()))

    def read(*names):
        with safe_open(folder / "model.safetensors", "numpy") as file:
            return np.concatenate([file.get_tensor(f"model.{name}.weight").astype(np.float32) for name in names])

    def stack(sources):
        """One block of memory, which `calibrated` can give back to the system."""
        parts = (read(*(f"layers.{i}.{source}" for source in sources)) for i in range(config.layers))
        first = next(parts)
        return np.fromiter(itertools.chain([first], parts), np.dtype((np.float32, first.shape)), config.layers)

    stacks = {name: stack(sources) for name, sources in LAYER.items()}
    layers = [{name: own[i] for name, own in stacks.items()} for i in range(config.layers)]
    weights = {"table": read("embed_tokens"), "norm": read("norm"), "layers": layers}
    return config, weights, Tokenizer.from_file(str(folder / "tokenizer.json"))


def text_tokens(tokenizer, count, path=TEXT):
    """The first `count` tokens of a text file."""
    tokens = tokenizer.encode(Path(path).read_text(encoding="utf-8")).ids
    if len(tokens) < count:
        raise ValueError(f"text must have at least {count} tokens, and {path} has {len(tokens)}")
    return np.array(tokens[:count], np.int32)


@functools.partial(jax.jit, static_argnums=1)
def _prepack(weights, name):
    return jax.tree.map(lambda w: jdnn.prepack(w.T, **FORMATS[name]) if w.ndim == 2 else w, weights)


@jax.jit
def _stack(layers):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)


def packed(weights, name):
    """The weights in one of `FORMATS`. Beside int4 layers the table is int8, as it also scores every token."""
    progress = tqdm(weights["layers"], f"converting to {name}", unit="layer", leave=False, disable=None)
    return {
        "layers": _stack([jax.block_until_ready(_prepack(layer, name)) for layer in progress]),
        "table": _prepack(weights["table"], "int8" if name == "int4" else name),
        "norm": jnp.asarray(weights["norm"]),
    }


def calibration_batches(tokenizer, count):
    """About `count` tokens, in passages of `PROSE` and of Python's language reference."""
    length = min(count, _BATCH_TOKENS)
    prose, reference = (
        np.array(tokenizer.encode(text).ids, np.int32)
        for text in (PROSE.read_text(encoding="utf-8"), "\n".join(dict.fromkeys(topics.values())))
    )

    def passages(tokens, number):
        return [(tokens[i : i + length],) for i in np.linspace(0, len(tokens) - length, number, dtype=int)]

    total = count // length
    batches = passages(prose, min((total + 1) // 2, len(prose) // length))
    return batches + passages(reference, total - len(batches))


@functools.partial(jax.jit, donate_argnums=0)
def _with_layer(stack, i, weights):
    return stack.at[i].set(weights.T)


def _shared_stacks(layers):
    """Stacks of (in, out) matrices. The `layers` become views of them, so that the weights are in memory once."""
    stacks = {}
    for name in layers[0]:
        stacks[name] = jnp.zeros((len(layers), *layers[0][name].T.shape), np.float32)
        for i, layer in enumerate(layers):
            stacks[name] = _with_layer(stacks[name], i, layer[name]).block_until_ready()
        for layer, part in zip(layers, np.asarray(stacks[name]), strict=True):
            layer[name] = part.T
    return stacks


def calibrated(config, weights, tokenizer, count=CALIBRATION_TOKENS):
    """As ``packed(weights, "int4")``, with the layers rounded for `count` tokens. With 0, it is just that."""
    if count == 0:
        return packed(weights, "int4")
    batches = calibration_batches(tokenizer, count)
    params = {
        "layers": _shared_stacks(weights["layers"]),
        "table": _prepack(weights["table"], "int8"),
        "norm": jnp.asarray(weights["norm"]),
    }

    def amplitudes(params, tokens):
        """The roots of the probabilities, whose squared error is about half the Kullback-Leibler divergence."""
        return jnp.exp(jax.nn.log_softmax(llama.logits(llama.Packed(config), params, tokens)) / 2)

    # Nothing is promoted, so that the format is that of `packed`.
    return jdnn.convert(amplitudes, params, *batches[0], **FORMATS["int4"], max_error=np.inf, calibration=batches)


def narrowing(params, activations):
    """The same packed weights, which now have each product round its activations."""

    def is_tensor(x):
        return isinstance(x, jdnn.Tensor)

    return jax.tree.map(lambda w: w.with_activations(activations) if is_tensor(w) else w, params, is_leaf=is_tensor)


def plain(weights, form):
    return jax.tree.map(lambda w: jnp.asarray(w).T if form == "dot" else jnp.asarray(w), weights)


def megabytes(params):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 1e6
