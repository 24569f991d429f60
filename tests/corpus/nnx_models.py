"""Architectures in Flax NNX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.corpus.model import Model, draw, integers, normal, padded, uniform


def _model(module, *inputs):
    graph, state = nnx.split(nnx.eval_shape(lambda: module(nnx.Rngs(0))))
    return Model(lambda state, *inputs: nnx.merge(graph, state)(*inputs), draw(state), inputs)


def _rotary(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    angles = jnp.concatenate([angles, angles], axis=-1)
    return x * jnp.cos(angles) + jnp.concatenate([-x[..., half:], x[..., :half]], axis=-1) * jnp.sin(angles)


class Llama(nnx.Module):
    def __init__(self, rngs):
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.embed, self.head = nnx.Embed(96, 64, rngs=rngs), linear(64, 96)
        self.attention_norm, self.mlp_norm = nnx.RMSNorm(64, rngs=rngs), nnx.RMSNorm(64, rngs=rngs)
        self.q, self.k, self.v, self.o = linear(64, 64), linear(64, 32), linear(64, 32), linear(64, 64)
        self.gate, self.up, self.down = linear(64, 176), linear(64, 176), linear(176, 64)

    def __call__(self, tokens):
        x, positions = self.embed(tokens), jnp.arange(tokens.shape[1])
        h = self.attention_norm(x)
        q, k, v = (project(h).reshape(*tokens.shape, -1, 16) for project in (self.q, self.k, self.v))
        q, k = _rotary(q, positions), _rotary(k, positions)
        k, v = jnp.repeat(k, 2, axis=2), jnp.repeat(v, 2, axis=2)
        scores = jnp.einsum("bthd,bshd->bhts", q, k) / jnp.sqrt(16)
        scores = jnp.where(positions[:, None] >= positions, scores, -jnp.inf)
        x = x + self.o(jnp.einsum("bhts,bshd->bthd", nnx.softmax(scores), v).reshape(x.shape))
        h = self.mlp_norm(x)
        return self.head(x + self.down(nnx.silu(self.gate(h)) * self.up(h)))


def llama():
    """RMSNorm, rotary positions, grouped queries and SwiGLU."""
    return _model(Llama, integers(96, 2, 32))


class Expert(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(32, 64, rngs=rngs), nnx.Linear(64, 32, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)))


class SwitchMoE(nnx.Module):
    def __init__(self, rngs):
        self.router = nnx.Linear(32, 16, use_bias=False, rngs=rngs)
        self.experts = nnx.vmap(lambda key: Expert(nnx.Rngs(key)))(jax.random.split(rngs(), 16))

    def __call__(self, x):
        logits = self.router(x)
        probabilities = nnx.softmax(logits)
        gate = probabilities.max(axis=-1, keepdims=True)
        chosen = (probabilities == gate).astype(x.dtype)
        slot = (jnp.cumsum(chosen, axis=1) * chosen).astype(jnp.int32) - 1
        dispatch = jax.nn.one_hot(slot, 10)  # tokens past an expert's capacity are dropped
        outputs = nnx.vmap(Expert.__call__)(self.experts, jnp.einsum("gsec,gsm->egcm", dispatch, x))
        balance = 16 * jnp.sum(chosen.mean(axis=1) * probabilities.mean(axis=1))
        z_loss = jnp.mean(nnx.logsumexp(logits, axis=-1) ** 2)
        return x + jnp.einsum("gsec,egcm->gsm", dispatch * gate[..., None], outputs), balance, z_loss


def switch_moe():
    """Each token goes to its best expert, through one-hot dispatch and combine arrays."""
    return _model(SwitchMoE, normal(2, 128, 32))


class DiT(nnx.Module):
    def __init__(self, rngs):
        linear = functools.partial(nnx.Linear, rngs=rngs)
        self.patches, self.time, self.labels = linear(16, 64), linear(32, 64), nnx.Embed(10, 64, rngs=rngs)
        self.norm = nnx.LayerNorm(64, use_bias=False, use_scale=False, rngs=rngs)
        self.modulation, self.qkv, self.out = linear(64, 6 * 64), linear(64, 3 * 64), linear(64, 64)
        self.up, self.down = linear(64, 128), linear(128, 64)

    def __call__(self, patches, t, labels):
        angles = jnp.outer(t, 10_000 ** -jnp.linspace(0, 1, 16))
        condition = self.time(jnp.hstack([jnp.cos(angles), jnp.sin(angles)])) + self.labels(labels)
        x = self.patches(patches) + condition[:, None, :]
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.split(self.modulation(nnx.silu(condition)), 6, axis=-1)
        qkv = self.qkv(self.norm(x) * (1 + scale[:, None]) + shift[:, None]).reshape(*x.shape[:2], 3, 4, 16)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2))
        x = x + gate[:, None] * self.out(attended.reshape(x.shape))
        h = self.norm(x) * (1 + mlp_scale[:, None]) + mlp_shift[:, None]
        return x + mlp_gate[:, None] * self.down(nnx.gelu(self.up(h)))


def dit():
    """A diffusion transformer's block, with adaLN."""
    return _model(DiT, normal(4, 16, 16), 10 * uniform(4), integers(10, 4))


class ConvNeXt(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 32, (4, 4), strides=4, rngs=rngs)
        self.depthwise = nnx.Conv(32, 32, (7, 7), padding=3, feature_group_count=32, rngs=rngs)
        self.norm = nnx.LayerNorm(32, use_fast_variance=False, rngs=rngs)
        self.expand, self.project = nnx.Linear(32, 128, rngs=rngs), nnx.Linear(128, 32, rngs=rngs)
        self.gamma, self.beta = nnx.Param(jnp.zeros(128)), nnx.Param(jnp.zeros(128))

    def __call__(self, images, key):
        x = self.stem(images)
        h = nnx.gelu(self.expand(self.norm(self.depthwise(x))), approximate=False)
        response = jnp.sqrt(jnp.sum(h**2, axis=(1, 2), keepdims=True))
        h = self.gamma[...] * (h * response / (response.mean(axis=-1, keepdims=True) + 1e-6)) + self.beta[...] + h
        keep = jax.random.bernoulli(key, 0.75, (len(x), 1, 1, 1))
        return x + self.project(h) * keep / 0.75


def convnext():
    """Version 2, with global response normalization and stochastic depth."""
    return _model(ConvNeXt, normal(4, 32, 32, 3), jax.random.key(0))


class AdaptedLayer(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.LoRALinear(64, 128, lora_rank=8, rngs=rngs)
        self.down = nnx.Linear(128, 64, rngs=rngs)
        self.a, self.b = nnx.LoRAParam(jnp.zeros((128, 8))), nnx.LoRAParam(jnp.zeros((8, 64)))

    def __call__(self, x):
        merged = jax.lax.stop_gradient(self.down.kernel[...]) + 2.0 * self.a[...] @ self.b[...]
        return x + nnx.gelu(self.up(x)) @ merged + self.down.bias[...]


class LoRA(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.vmap(lambda key: AdaptedLayer(nnx.Rngs(key)))(jax.random.split(rngs(), 3))

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def forward(x, layer):
            return layer(x)

        return forward(x, self.layers)


def lora():
    """A scanned stack. One adapter runs beside its matrix, and the other is merged into it."""
    return _model(LoRA, normal(2, 32, 64))


class CLIP(nnx.Module):
    def __init__(self, rngs):
        self.patches = nnx.Conv(3, 32, (4, 4), strides=4, use_bias=False, rngs=rngs)
        self.embed = nnx.Embed(96, 32, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.image_projection = nnx.Linear(32, 64, use_bias=False, rngs=rngs)
        self.text_projection = nnx.Param(jnp.zeros((32, 64)))
        self.log_temperature = nnx.Param(jnp.zeros(()))

    def __call__(self, images, tokens):
        image = self.patches(images)
        image = self.image_projection((image * nnx.sigmoid(1.702 * image)).mean((1, 2)))
        text = self.embed(tokens)
        text += self.attention(text, mask=nnx.make_causal_mask(tokens))
        text = text[jnp.arange(len(text)), tokens.argmax(-1)] @ self.text_projection[...]
        image, text = (z / jnp.linalg.norm(z, axis=-1, keepdims=True) for z in (image, text))
        logits = jnp.exp(self.log_temperature[...]) * image @ text.T
        losses = [-jnp.diag(nnx.log_softmax(logits, axis=axis)).mean() for axis in (0, 1)]
        return sum(losses) / 2, logits


def clip():
    """Two towers, and a contrastive loss along both axes of one square matrix."""
    return _model(CLIP, normal(64, 8, 8, 3), integers(96, 64, 8))


class Conformer(nnx.Module):
    def __init__(self, rngs):
        linear = functools.partial(nnx.Linear, rngs=rngs)
        self.norms = nnx.List([nnx.LayerNorm(64, rngs=rngs) for _ in range(3)])
        self.up, self.down = linear(64, 128), linear(128, 64)
        self.qkv = nnx.Einsum("btd,dcnh->cbnth", (64, 3, 4, 16), rngs=rngs)
        self.position = nnx.LinearGeneral(64, (4, 16), use_bias=False, rngs=rngs)
        self.content_bias, self.position_bias = nnx.Param(jnp.zeros((4, 1, 16))), nnx.Param(jnp.zeros((4, 1, 16)))
        self.pointwise = nnx.Conv(64, 128, 1, rngs=rngs)
        self.depthwise = nnx.Conv(64, 64, 15, feature_group_count=64, rngs=rngs)
        self.batch_norm = nnx.BatchNorm(64, use_running_average=True, rngs=rngs)

    def __call__(self, x, lengths):
        b, t, d = x.shape
        valid = jnp.arange(t) < lengths[:, None]
        x = x + 0.5 * self.down(nnx.swish(self.up(self.norms[0](x))))

        q, k, v = self.qkv(self.norms[1](x))
        angles = np.arange(t - 1, -t, -1)[:, None] / 10_000 ** (np.arange(0, d, 2) / d)
        positions = self.position(jnp.concatenate([np.sin(angles), np.cos(angles)], axis=-1))
        relative = jnp.einsum("bnth,pnh->bntp", q + self.position_bias[...], positions)
        relative = jnp.pad(relative, [(0, 0), (0, 0), (0, 0), (1, 0)]).reshape(b, 4, 2 * t, t)[:, :, 1:]
        scores = ((q + self.content_bias[...]) @ k.mT + relative.reshape(b, 4, t, -1)[..., :t]) / 4
        weights = nnx.softmax(scores, where=valid[:, None, None, :])
        x = x + (weights @ v).transpose(0, 2, 1, 3).reshape(b, t, d)

        h = nnx.glu(self.pointwise(self.norms[2](x))) * valid[..., None]
        return x + nnx.swish(self.batch_norm(self.depthwise(h)))


def conformer():
    """Half a feed-forward step, Transformer-XL's shifted relative scores, and a convolution module."""
    return _model(Conformer, normal(2, 32, 64), np.array([32, 19], np.int32))


class DLRM(nnx.Module):
    def __init__(self, rngs):
        linear = functools.partial(nnx.Linear, rngs=rngs)
        self.tables = nnx.List([nnx.Embed(rows, 16, rngs=rngs) for rows in (50, 200, 30, 80, 64)])
        self.history = nnx.Embed(100, 16, rngs=rngs)
        self.bottom = nnx.Sequential(linear(13, 64), nnx.relu, linear(64, 16), nnx.relu)
        self.top = nnx.Sequential(linear(16 + 21, 64), nnx.relu, linear(64, 1))

    def __call__(self, dense, sparse, history):
        x = self.bottom(jnp.log1p(dense))
        bag = jnp.sum(self.history(history), axis=1, where=history[..., None] > 0)
        features = jnp.stack([x, bag, *(table(sparse[:, i]) for i, table in enumerate(self.tables))], axis=1)
        rows, columns = np.tril_indices(features.shape[1], -1)
        interactions = jnp.matmul(features, jnp.transpose(features, (0, 2, 1)))[:, rows, columns]
        return nnx.sigmoid(self.top(jnp.concatenate([x, interactions], axis=1))).squeeze(-1)


def dlrm():
    return _model(DLRM, 5 * uniform(64, 13), integers(30, 64, 5), padded(100, integers(7, 64), 6))
