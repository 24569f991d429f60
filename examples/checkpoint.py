"""Reads a Hugging Face Llama checkpoint, and converts its weights for `llama.Packed` or `llama.Plain`."""

from __future__ import annotations

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import jdnn
from examples import llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parent / "data" / "gpl-3.0.txt"

FORMATS = {
    "f32": {"dtype": jnp.float32},
    "bf16": {"dtype": jnp.bfloat16},
    "int8": {"dtype": jnp.int8},
    "int4": {"dtype": jnp.uint4, "group_size": 32, "symmetric": False, "scale_dtype": jnp.bfloat16},
}
ACTIVATIONS = {"int8": ("int8", "int4"), "bfloat16": ("f32", "int8", "int4")}
"""The `FORMATS` that each narrow type is a choice for. bf16 weights always get bfloat16 activations."""

_SAMPLE = (  # shows `balanced` the sizes of activations, and has nothing to do with the text that is scored
    "The ferry left the harbour at 6:45, an hour before sunrise, with twelve passengers and a cargo of apples. "
    '"Will the weather hold?" asked a child. Nobody knew.\n\nTo bake bread, mix flour, water, salt and yeast; let the '
    "dough rise overnight, then put it in a hot oven for 40 minutes. Plants turn light into sugar, and animals that "
    "eat them release that energy again.\n\nA sorted list can be searched by halving it until one item is left, which "
    "takes about twenty steps for a million items. Prices rose last year, although wages did not, so many families "
    "saved less than they had planned. If you have any questions, please write to us, and we will answer soon."
)
_FILES = ("config.json", "model.safetensors", "tokenizer.json")
_LAYER = {  # matrices that read the same input become one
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


def load(model):
    """The configuration, the float32 weights with each matrix as (out, in), and the tokenizer."""
    folder = locate(model)
    given = json.loads((folder / "config.json").read_text())
    for name, needed in _REQUIRED.items():
        if given.get(name, False) != needed:
            raise ValueError(f"model must have {name} = {needed!r}, got {given.get(name)!r}")
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {"rope_type": "default"}
    if rope.get("rope_type") != "default":
        raise ValueError(f"model must have unscaled rotary positions, got {rope}")
    heads = given["num_attention_heads"]
    config = llama.Config(
        layers=given["num_hidden_layers"],
        heads=heads,
        kv_heads=given.get("num_key_value_heads", heads),
        head_size=given.get("head_dim") or given["hidden_size"] // heads,
        rope_theta=float(rope.get("rope_theta") or given.get("rope_theta", 1e4)),
        epsilon=given["rms_norm_eps"],
    )
    arrays = load_file(folder / "model.safetensors")

    def read(*names):
        return np.concatenate([arrays[f"model.{name}.weight"].astype(np.float32) for name in names])

    layers = [
        {name: read(*(f"layers.{i}.{source}" for source in sources)) for name, sources in _LAYER.items()}
        for i in range(config.layers)
    ]
    weights = {"table": read("embed_tokens"), "norm": read("norm"), "layers": layers}
    return config, weights, Tokenizer.from_file(str(folder / "tokenizer.json"))


def text_tokens(tokenizer, count, path=TEXT):
    """The first `count` tokens of a text file."""
    tokens = tokenizer.encode(Path(path).read_text(encoding="utf-8")).ids
    if len(tokens) < count:
        raise ValueError(f"text must have at least {count} tokens, and {path} has {len(tokens)}")
    return np.array(tokens[:count], np.int32)


def balanced(config, weights, tokenizer):
    """The same function with weights that lose less in 4 bits, by the idea of AWQ (Lin and others, 2023).

    Rounding errors are alike within a group, and cost most on the inputs that are large. So each input's weights are
    multiplied by the root of its size over theirs, and what produces that input is divided by the same.
    """
    sizes = []

    class Recording(llama.Plain):
        def linear(self, x, w, residual=None):
            jax.debug.callback(sizes.append, jnp.sqrt(jnp.square(x[1:]).mean(0)), ordered=True)
            return super().linear(x, w, residual)

    llama.hidden_states(Recording(config), weights, np.array(tokenizer.encode(_SAMPLE).ids, np.int32))
    jax.effects_barrier()
    layers = [dict(layer) for layer in weights["layers"]]
    for layer, (qkv, _, gate_up, down) in zip(layers, (sizes[i : i + 4] for i in range(0, len(sizes), 4)), strict=True):
        for name, size in (("qkv", qkv), ("down", down), ("gate_up", gate_up)):
            factor = np.sqrt((np.asarray(size) + 1e-4) / (np.abs(layer[name]).mean(0) + 1e-4))
            layer[name] = layer[name] * factor
            if name == "down":
                layer["gate_up"] = layer["gate_up"] / np.concatenate([np.ones_like(factor), factor])[:, None]
            else:
                norm = "attention_norm" if name == "qkv" else "mlp_norm"
                layer[norm] = layer[norm] / factor
    return weights | {"layers": layers}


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


def narrowing(params, activations):
    """The same packed weights, which now have each product round its activations."""

    def is_tensor(x):
        return isinstance(x, jdnn.Tensor)

    return jax.tree.map(lambda w: w.with_activations(activations) if is_tensor(w) else w, params, is_leaf=is_tensor)


def plain(weights, form):
    return jax.tree.map(lambda w: jnp.asarray(w).T if form == "dot" else jnp.asarray(w), weights)


def megabytes(params):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 1e6
