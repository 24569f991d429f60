"""Models that were not written for jdnn, with random weights. Each builder gives ``apply(params, x)``, params and x.

`width` and `length` are small by default; the measurements use larger ones.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.programs import normal

VOCABULARY, HEADS = 96, 2


def _tokens(length):
    return np.random.default_rng(0).integers(VOCABULARY, size=(2, length), dtype=np.int32)


def _drawn(init):
    """Random values for the floats of what `init` gives, without running it. No bias is left at zero."""
    rng = np.random.default_rng(0)

    def draw(x):
        if not (isinstance(x, jax.ShapeDtypeStruct) and jnp.issubdtype(x.dtype, jnp.floating)):
            return x
        return jnp.asarray((rng.standard_normal(x.shape) * max(x.shape, default=1) ** -0.5).astype(x.dtype))

    return jax.tree.map(draw, init)


def linen(width=32, length=8, dtype=None):
    """A decoder with scanned, rematerialized layers and a tied table."""
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            x = x + nn.MultiHeadDotProductAttention(HEADS, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x), mask=mask)
            hidden = nn.gelu(nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
            return x + nn.Dense(width, dtype=dtype)(hidden), None

    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            table = nn.Embed(VOCABULARY, width, dtype=dtype)
            options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "in_axes": nn.broadcast}
            x, _ = nn.scan(nn.remat(Block), length=2, **options)()(table(tokens), nn.make_causal_mask(tokens))
            return table.attend(x)

    model, x = Decoder(), _tokens(length)
    return model.apply, _drawn(jax.eval_shape(model.init, jax.random.key(0), x)), x


def nnx(width=32, length=8):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(HEADS, width, decode=False, rngs=rngs)
            self.norm = nnx.RMSNorm(width, rngs=rngs)
            self.gate = nnx.Einsum("btd,dgh->btgh", (width, 2, 2 * width), rngs=rngs)
            self.down = nnx.Linear(2 * width, width, rngs=rngs)

        def __call__(self, x):
            x = x + self.attention(x)
            both = self.gate(self.norm(x))
            return x + self.down(nnx.silu(both[:, :, 0]) * both[:, :, 1])

    graph, state = nnx.split(nnx.eval_shape(lambda: Block(nnx.Rngs(0))))
    return (lambda state, x: nnx.merge(graph, state)(x)), _drawn(state), *normal((2, length, width))


def equinox(width=32, length=8):
    """The model itself is the parameters, with functions and numbers among its leaves."""
    eqx = pytest.importorskip("equinox", exc_type=ImportError)

    def make(key):
        attention = eqx.nn.MultiheadAttention(HEADS, width, key=key)
        return attention, eqx.nn.MLP(width, width, 4 * width, 2, jax.nn.relu, key=key)

    def apply(model, x):
        attention, mlp = model
        return jax.vmap(lambda x: jax.vmap(mlp)(x + attention(x, x, x)))(x)

    return apply, _drawn(eqx.filter_eval_shape(make, jax.random.key(0))), *normal((2, length, width))


def haiku(width=32, length=8):
    """A recurrent network, whose weights the loop closes over."""
    hk = pytest.importorskip("haiku", exc_type=ImportError)

    def forward(x):
        core = hk.LSTM(width)
        outputs, _ = hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))
        return hk.nets.MLP([4 * width, width])(outputs)

    model, (x,) = hk.without_apply_rng(hk.transform(forward)), normal((length, 4, width))
    return model.apply, _drawn(jax.eval_shape(model.init, jax.random.key(0), x)), x


def _pretrained(name, x, shape, method="__call__", **config):
    os.environ.setdefault("USE_TORCH", "0")  # importing it, where it is installed, takes seconds
    transformers = pytest.importorskip("transformers", exc_type=ImportError)
    config = getattr(transformers, f"{name}Config")(**config)
    model = getattr(transformers, f"Flax{name}Model")(config, input_shape=shape, _do_init=False)
    params = _drawn(dict(model.params_shape_tree))
    return (lambda params, x: getattr(model, method)(x, params=params).last_hidden_state), params, x


def _encoder(width):
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": HEADS,
        "num_hidden_layers": 1,
    }


def bert(width=32, length=8):
    options = {"vocab_size": VOCABULARY, "max_position_embeddings": length}
    return _pretrained("Bert", _tokens(length), (1, 1), **options, **_encoder(width))


def gpt2(width=32, length=8):
    options = {"n_embd": width, "n_head": HEADS, "n_layer": 1, "n_positions": length}
    return _pretrained("GPT2", _tokens(length), (1, 1), vocab_size=VOCABULARY, **options)


def vit(width=32, length=8):
    side = 4 * int(length**0.5)
    return _pretrained("ViT", *normal((2, 3, side, side)), None, image_size=side, patch_size=4, **_encoder(width))


def resnet(width=32, length=8):
    """One bottleneck with a strided shortcut, after the stem and its pooling."""
    options = {"embedding_size": width // 2, "hidden_sizes": [2 * width], "depths": [1]}
    apply, params, x = _pretrained("ResNet", *normal((2, 3, 16, 2 * length)), (1, 16, 16, 3), **options)
    return apply, params | {"batch_stats": jax.tree.map(lambda x: 0.5 + jnp.abs(x), params["batch_stats"])}, x


def whisper(width=32, length=8):
    """Its encoder: two convolutions along time, and a transformer."""
    options = {"d_model": width, "encoder_ffn_dim": 4 * width, "encoder_layers": 1, "encoder_attention_heads": HEADS}
    options |= {"num_mel_bins": 16, "max_source_positions": length, "decoder_layers": 0, "max_target_positions": 1}
    apply, params, x = _pretrained("Whisper", *normal((2, 16, 2 * length)), None, "encode", vocab_size=1, **options)
    return apply, {"encoder": params["encoder"]}, x


MODELS = {build.__name__: build for build in (linen, nnx, equinox, haiku, bert, gpt2, vit, resnet, whisper)}


def jitted(fn, params):
    """``jax.jit(fn)`` for parameters like these, with their leaves that are no arrays held fixed."""
    leaves, tree = jax.tree.flatten(params)

    def call(arrays, *args):
        return fn(jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]), *args)

    return jax.jit(call), {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
