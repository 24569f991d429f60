"""Runs `llama`'s decoder on weights that another tool has quantized, as `jdnn.load_pretrained` reads them."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import jdnn
from examples import checkpoint, llama

_GGUF = {
    "table": "token_embd", "head": "output", "norm": "output_norm", "layer": "blk",
    "attention_norm": ["attn_norm"], "qkv": ["attn_q", "attn_k", "attn_v"], "out": ["attn_output"],
    "mlp_norm": ["ffn_norm"], "gate_up": ["ffn_gate", "ffn_up"], "down": ["ffn_down"],
}  # fmt: skip
_SAFETENSORS = {"table": "model.embed_tokens", "head": "lm_head", "norm": "model.norm", "layer": "model.layers"}
_CONTROL_TOKEN = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stacks:
    """One matrix of every layer. A file may give each layer another type, so there is a stack for each kind of layer.

    Attributes:
        kinds: For each kind, stacks ``[layers, in, out]`` whose outputs lie side by side; one, if they could be joined.
        kind, position: Of each layer; or of one, after indexing.
        interleaved: So many outputs are in llama.cpp's order, which rotates neighbours and not a head's halves.
    """

    kinds: list[list[jdnn.Tensor]]
    kind: jax.Array
    position: jax.Array
    interleaved: int = field(metadata={"static": True})

    def __getitem__(self, layer):
        return replace(self, kind=self.kind[layer], position=self.position[layer])


@dataclass(frozen=True)
class Loaded(llama.Packed):
    """Its table is a list: the embedding, and then the output layer's matrix if that is another."""

    def embed(self, table, tokens):
        return super().embed(table[0], tokens)

    def linear(self, x, w, residual=None):
        product = super().linear
        if not isinstance(w, Stacks):
            return product(x, w[-1])

        def of_kind(stacks):
            return jnp.concatenate([product(x, stack[w.position], residual) for stack in stacks], axis=1)

        y = lax.switch(w.kind, [functools.partial(of_kind, stacks) for stacks in w.kinds])
        if not w.interleaved:
            return y
        rotated = y[:, : w.interleaved].reshape(len(y), -1, self.config.head_size // 2, 2).mT
        return jnp.concatenate([rotated.reshape(len(y), -1), y[:, w.interleaved :]], axis=1)


def _joined(first, second):
    """Two matrices ``[in, out]`` as one with the outputs of both, or None where their formats differ."""
    try:
        specs = [jdnn.partition_specs(t, PartitionSpec(None, "out")) for t in (first, second)]
    except ValueError:  # one ends within a block
        return None
    if jax.tree.structure(first) != jax.tree.structure(second):
        return None
    leaves = []
    for spec, x, y in zip(*map(jax.tree.leaves, (specs[0], first, second)), strict=True):
        if x.dtype != y.dtype or ("out" not in spec and not np.array_equal(x, y)):
            return None
        leaves.append(np.concatenate([x, y], spec.index("out")) if "out" in spec else x)
    return jax.tree.unflatten(jax.tree.structure(first), leaves)


def _stacks(layers, interleaved):
    """`layers` has the matrices of each layer that read the same input."""
    kinds, places = {}, []
    for first, *others in layers:
        parts = [first]
        for matrix in others:
            parts[-1:] = [parts[-1], matrix] if (both := _joined(parts[-1], matrix)) is None else [both]
        key = jax.tree.structure(parts), *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(parts))
        kinds.setdefault(key, []).append(parts)
        places.append((list(kinds).index(key), len(kinds[key]) - 1))
    stacked = [jax.tree.map(lambda *leaves: np.stack(leaves), *alike) for alike in kinds.values()]
    return jax.device_put(Stacks(stacked, *np.array(places, np.int32).T, interleaved))


def packed(config, loaded):
    """The parameters of `Loaded`, taken out of the dict that `load_pretrained` gave."""
    is_gguf = "token_embd.weight" in loaded
    names = _GGUF if is_gguf else _SAFETENSORS | checkpoint.LAYER

    def take(name):
        if (w := loaded.pop(f"{name}.weight", None)) is None:
            raise ValueError(f"model must be a Llama with the tensor {name}.weight, got none")
        return np.asarray(w, np.float32) if w.ndim == 1 else w.T if isinstance(w, jdnn.Tensor) else jdnn.prepack(w.T)

    def of_all_layers(role):
        layers = [[take(f"{names['layer']}.{i}.{name}") for name in names[role]] for i in range(config.layers)]
        if role.endswith("norm"):
            return jnp.asarray(np.concatenate(layers))
        return _stacks(layers, (config.heads + config.kv_heads) * config.head_size * (is_gguf and role == "qkv"))

    params = {
        "layers": {role: of_all_layers(role) for role in checkpoint.LAYER},
        "table": [
            take(names[role]) for role in ("table", "head") if role == "table" or f"{names[role]}.weight" in loaded
        ],
        "norm": jnp.asarray(take(names["norm"])),
    }
    if unused := [name for name in loaded if name.endswith((".weight", ".bias"))]:
        raise ValueError(f"model must be a Llama without biases or scaled rotary positions, got the tensor {unused[0]}")
    return params


def _located(model):
    return Path(model) if Path(model).exists() else checkpoint.locate(model)


def is_for(model):
    """Whether a model is a file, or a folder that `checkpoint.load` is not for: GGUF, sharded or quantized."""
    folder = _located(model)
    if not folder.is_dir() or any(folder.glob("*.index.json")):
        return True
    if not (folder / "model.safetensors").exists():
        return any(folder.glob("*.gguf"))
    settings = "".join(path.read_text().lower() for path in folder.glob("config.json"))
    return '"quantization' in settings or any(folder.glob("quant*_config.json"))


def describe(path):
    """The model's configuration and its tokenizer."""
    folder = path if path.is_dir() else path.parent
    tokenizer = Tokenizer.from_file(str(beside)) if (beside := folder / "tokenizer.json").exists() else None
    if path.suffix.lower() == ".gguf" or not any(folder.glob("*.safetensors")):
        metadata = _metadata(path)
        return _config(metadata), tokenizer or _tokenizer(metadata)
    if tokenizer is None:
        raise ValueError(f"model must have a tokenizer.json, and {folder} has none")
    given = json.loads((folder / "config.json").read_bytes())
    return checkpoint.configuration(given | {"tie_word_embeddings": True}), tokenizer


def _metadata(path):
    """That of a split model is in its first part."""
    import gguf

    first = min(path.glob("*.gguf")) if path.is_dir() else path
    if "-of-" in first.name:
        first = min(first.parent.glob(f"{first.name[: -len('00001-of-00001.gguf')]}?????-of-?????.gguf"))
    fields = gguf.GGUFReader(first).fields
    return lambda key, default=None: fields[key].contents() if key in fields else default


def _config(metadata):
    if (kind := (metadata("general.architecture"), metadata("llama.rope.scaling.type", "none"))) != ("llama", "none"):
        raise ValueError(f"model must be a Llama with unscaled rotary positions, got {kind}")
    heads = metadata("llama.attention.head_count")
    return llama.Config(
        layers=metadata("llama.block_count"),
        heads=heads,
        kv_heads=metadata("llama.attention.head_count_kv", heads),
        head_size=metadata("llama.attention.key_length", metadata("llama.embedding_length") // heads),
        rope_theta=metadata("llama.rope.freq_base", 1e4),
        epsilon=metadata("llama.attention.layer_norm_rms_epsilon"),
    )


def _tokenizer(metadata):
    """GGUF only names the rules that split a text into words. These are GPT-2's, and SmolLM's."""
    if (rules := metadata("tokenizer.ggml.pre")) not in ("gpt-2", "smollm"):
        raise ValueError(f"model must have its tokenizer.json beside it, as its tokenizer is of the kind {rules!r}")
    tokens, merges = metadata("tokenizer.ggml.tokens"), metadata("tokenizer.ggml.merges")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges]))
    digits = [pre_tokenizers.Digits(individual_digits=True)] * (rules == "smollm")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = decoders.ByteLevel()
    kinds = zip(tokens, metadata("tokenizer.ggml.token_type", []), strict=False)
    tokenizer.add_special_tokens([token for token, kind in kinds if kind == _CONTROL_TOKEN])
    return tokenizer


def load(model, activations):
    """The tokenizer, and by name the decoder and its parameters: as they are, and with each of these `activations`."""
    path = _located(model)
    loaded = jdnn.load_pretrained(path)  # first, as it says best what is wrong with a file
    config, tokenizer = describe(path)
    params = {"as quantized": packed(config, loaded)}
    params |= {f"by {name}": packed(config, jdnn.load_pretrained(path, activations=name)) for name in activations}
    return tokenizer, {name: (Loaded(config), own) for name, own in params.items()}
