"""Architectures in Flax Linen."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from tests.corpus.model import Model, draw, integers, normal, padded, uniform


def _variables(module, *inputs):
    return draw(jax.eval_shape(module.init, jax.random.key(0), *inputs))


def _model(module, *inputs):
    return Model(module.apply, _variables(module, *inputs), inputs)


class GPT(nn.Module):
    @nn.compact
    def __call__(self, tokens, positions):
        embed = nn.Embed(96, 64)
        x = embed(tokens) + nn.Embed(16, 64)(positions)
        x += nn.MultiHeadDotProductAttention(num_heads=4, decode=True)(nn.LayerNorm()(x))
        x += nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
        return embed.attend(nn.LayerNorm()(x))


def gpt():
    """Greedy decoding in a scan, with Linen's KV cache."""
    module, first, steps = GPT(), integers(96, 16, 1), 6
    shapes = jax.eval_shape(module.init, jax.random.key(0), integers(96, 16, 16), np.arange(16))

    def generate(params, first):
        def step(carry, position):
            cache, token = carry
            logits, updated = module.apply({"params": params, "cache": cache}, token, position[None], mutable="cache")
            token = jnp.argmax(logits, axis=-1)
            return (updated["cache"], token), (token[:, 0], nn.log_softmax(logits[:, 0]))

        cache = jax.tree.map(jnp.zeros_like, shapes["cache"])
        return jax.lax.scan(step, (cache, first), jnp.arange(steps))[1]

    return Model(generate, draw(shapes["params"]), (first,))


class RelativeBias(nn.Module):
    heads: int
    buckets: int = 16
    max_distance: int = 32

    @nn.compact
    def __call__(self, length):
        distance = np.maximum(np.arange(length)[:, None] - np.arange(length)[None, :], 0)
        exact = self.buckets // 2
        far = exact + np.log(np.maximum(distance, 1) / exact) / math.log(self.max_distance / exact) * exact
        bucket = np.where(distance < exact, distance, np.minimum(far.astype(np.int32), self.buckets - 1))
        table = self.param("table", nn.initializers.normal(), (self.heads, self.buckets))
        one_hot = jax.nn.one_hot(bucket, self.buckets, axis=0)
        return jax.lax.dot_general(table, one_hot, (((1,), (0,)), ((), ())))[jnp.newaxis]


class T5Attention(nn.Module):
    @nn.compact
    def __call__(self, x, memory, mask, bias=0.0):
        project = functools.partial(nn.DenseGeneral, features=(4, 16), use_bias=False)
        query, key, value = project()(x), project()(memory), project()(memory)
        bias += jax.lax.select(mask > 0, jnp.full(mask.shape, 0.0), jnp.full(mask.shape, -1e10))
        weights = nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query, key) + bias)  # T5 does not scale the scores
        return nn.DenseGeneral(64, axis=(-2, -1), use_bias=False)(jnp.einsum("bhqk,bkhd->bqhd", weights, value))


class T5Decoder(nn.Module):
    @nn.compact
    def __call__(self, targets, encoded, sources):
        dense = functools.partial(nn.Dense, use_bias=False)
        x = nn.Embed(96, 64)(targets)
        mask = nn.combine_masks(nn.make_causal_mask(targets), nn.make_attention_mask(targets > 0, targets > 0))
        h = nn.RMSNorm()(x)
        x += T5Attention()(h, h, mask, RelativeBias(heads=4)(targets.shape[1]))
        x += T5Attention()(nn.RMSNorm()(x), encoded, nn.make_attention_mask(jnp.ones_like(targets), sources > 0))
        h = nn.RMSNorm()(x)
        return x + dense(64)(nn.gelu(dense(128)(h)) * dense(128)(h))


def t5():
    """A decoder layer, with bucketed relative positions. The padding's rows are masked whole."""
    return _model(T5Decoder(), padded(96, [32, 21], 32), normal(2, 24, 64), padded(96, [13, 24], 24))


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(64, (4, 4), strides=(4, 4), padding="VALID")(images)
        n, h, w, c = x.shape
        token = self.param("cls", nn.initializers.zeros, (1, 1, c))
        x = jnp.concatenate([jnp.tile(token, [n, 1, 1]), jnp.reshape(x, [n, h * w, c])], axis=1)
        x = x + self.param("positions", nn.initializers.normal(0.02), (1, h * w + 1, c))
        x = x + nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
        x = x + nn.Dense(c)(nn.gelu(nn.Dense(2 * c)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.tanh(nn.Dense(c)(nn.LayerNorm()(x)[:, 0])))


def vit():
    return _model(ViT(), normal(4, 16, 16, 3))


def _windows(x, size):
    b, h, w, c = x.shape
    return x.reshape(b, h // size, size, w // size, size, c).transpose(0, 1, 3, 2, 4, 5).reshape(-1, size * size, c)


class Swin(nn.Module):
    window: int = 4
    shift: int = 2
    heads: int = 2

    @nn.compact
    def __call__(self, x):
        (b, h, w, c), m, n = x.shape, self.window, self.window**2
        windows = _windows(jnp.roll(nn.LayerNorm()(x), (-self.shift, -self.shift), axis=(1, 2)), m)
        q, k, v = nn.Dense(3 * c)(windows).reshape(-1, n, 3, self.heads, c // self.heads).transpose(2, 0, 3, 1, 4)
        scores = (q * q.shape[-1] ** -0.5) @ k.swapaxes(-2, -1)

        places = np.indices((m, m)).reshape(2, n)
        rows, columns = places[:, :, None] - places[:, None, :] + m - 1
        table = self.param("relative_bias", nn.initializers.zeros, ((2 * m - 1) ** 2, self.heads))
        scores += table[rows * (2 * m - 1) + columns].transpose(2, 0, 1)[None]

        band = np.digitize(np.arange(h), [h - m, h - self.shift])
        region = _windows((3 * band[:, None] + band)[None, :, :, None], m)[..., 0]
        mask = jnp.where(region[:, None, :] != region[:, :, None], -100.0, 0.0)
        scores = (scores.reshape(b, -1, self.heads, n, n) + mask[None, :, None]).reshape(-1, self.heads, n, n)

        y = nn.Dense(c)((nn.softmax(scores) @ v).swapaxes(1, 2).reshape(-1, n, c))
        y = y.reshape(b, h // m, w // m, m, m, c).transpose(0, 1, 3, 2, 4, 5).reshape(b, h, w, c)
        x += jnp.roll(y, (self.shift, self.shift), axis=(1, 2))
        merged = jnp.concatenate([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], axis=-1)
        return nn.Dense(2 * c, use_bias=False)(nn.LayerNorm()(merged))


def swin():
    """Attention in shifted windows, then patch merging. A window has as many tokens as a head has features."""
    return _model(Swin(), normal(2, 8, 8, 32))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        conv = functools.partial(nn.Conv, use_bias=False)
        norm = functools.partial(nn.BatchNorm, use_running_average=False, momentum=0.9)
        x = nn.relu(norm()(conv(16, (7, 7), (2, 2), padding=[(3, 3), (3, 3)])(x)))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        y = nn.relu(norm()(conv(64, (3, 3), (2, 2))(x)))
        y = norm()(conv(64, (3, 3))(y))
        x = nn.relu(norm()(conv(64, (1, 1), (2, 2))(x)) + y)
        return nn.Dense(10)(jnp.mean(x, axis=(1, 2)))


def resnet():
    """In training mode: it also returns the new batch statistics."""
    module, images = ResNet(), normal(4, 32, 32, 3)
    return Model(functools.partial(module.apply, mutable=["batch_stats"]), _variables(module, images), (images,))


class TimedBlock(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x, embedding):
        h = nn.Conv(self.features, (3, 3))(nn.swish(nn.GroupNorm(8)(x)))
        h += nn.Dense(self.features)(nn.swish(embedding))[:, None, None, :]
        return h + (x if x.shape == h.shape else nn.Dense(self.features)(x))


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x, t):
        angles = t[:, None] * jnp.exp(-math.log(10_000) * jnp.arange(16) / 15)[None, :]
        embedding = nn.Dense(64)(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1))
        skip = nn.Conv(32, (3, 3))(x)
        h = TimedBlock(32)(nn.avg_pool(skip, (2, 2), (2, 2)), embedding)
        q, k, v = (nn.Dense(32)(h) for _ in range(3))
        scores = jnp.einsum("bhwc,bHWc->bhwHW", q, k) * 32**-0.5
        weights = nn.softmax(scores.reshape(*h.shape[:3], -1)).reshape(scores.shape)
        h += jnp.einsum("bhwHW,bHWc->bhwc", weights, v)
        h = jax.image.resize(h, skip.shape, "nearest")
        return nn.Conv(3, (1, 1))(TimedBlock(32)(jnp.concatenate([h, skip], axis=-1), embedding))


def unet():
    """DDPM's denoiser, with a time embedding and attention over pixels."""
    return _model(UNet(), normal(2, 12, 12, 3), 10 * uniform(2))


class VAE(nn.Module):
    def setup(self):
        self.encoder = nn.Sequential([nn.Dense(128), nn.elu])
        self.mean, self.log_variance = nn.Dense(20), nn.Dense(20)
        self.decoder = nn.Sequential([nn.Dense(128), nn.elu, nn.Dense(196)])

    def __call__(self, x, key):
        h = self.encoder(x)
        mean, log_variance = self.mean(h), self.log_variance(h)
        logits = self.decoder(mean + jax.random.normal(key, mean.shape) * jnp.exp(0.5 * log_variance))
        likelihood = jnp.sum(x * nn.log_sigmoid(logits) + (1 - x) * nn.log_sigmoid(-logits), axis=-1)
        divergence = -0.5 * jnp.sum(1 + log_variance - jnp.square(mean) - jnp.exp(log_variance), axis=-1)
        return {"loss": jnp.mean(divergence - likelihood), "reconstruction": nn.sigmoid(logits)}


def vae():
    return _model(VAE(), uniform(32, 196).round(), jax.random.key(1))


class MixedBlock(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
        h = nn.LayerNorm(dtype=jnp.bfloat16, use_bias=False)(x)
        attention = nn.MultiHeadDotProductAttention(4, dtype=jnp.bfloat16, force_fp32_for_softmax=True)
        return x + attention(h, mask=mask) + dense(64)(nn.gelu(dense(128)(h))), None


class MixedStack(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        block = nn.remat(MixedBlock, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable, prevent_cse=False)
        stack = nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=3)
        x, _ = stack()(nn.Embed(96, 64, dtype=jnp.bfloat16)(tokens), nn.make_causal_mask(tokens))
        return 30 * jnp.tanh(nn.Dense(96, dtype=jnp.bfloat16)(x).astype(jnp.float32) / 30)


def bfloat16_stack():
    """PaLM's parallel blocks, scanned and rematerialized, in mixed precision and with capped logits."""
    return _model(MixedStack(), integers(96, 2, 32))


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, observations):
        h = nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(observations))))
        return nn.Dense(18)(h), jnp.squeeze(nn.Dense(1)(h), axis=-1)


def ppo():
    """The clipped loss on a rollout, with generalized advantages and a mask of legal actions."""
    module, observations, actions = ActorCritic(), normal(16, 16, 27), integers(18, 16, 16)
    legal = (uniform(16, 16, 18) > 0.3) | (actions[..., None] == np.arange(18))

    def loss(params, observations, legal, actions, old_log_probs, rewards, done):
        logits, values = module.apply(params, observations)
        log_probs = nn.log_softmax(jnp.where(legal, logits, -1e8))

        def accumulate(carry, step):
            (advantage, next_value), (reward, value, done) = carry, step
            advantage = reward + 0.99 * (1 - done) * (next_value + 0.95 * advantage) - value
            return (advantage, value), advantage

        baseline = jax.lax.stop_gradient(values)
        start = jnp.zeros_like(baseline[0]), baseline[-1]
        _, advantages = jax.lax.scan(accumulate, start, (rewards, baseline, done), reverse=True, unroll=2)
        value_loss = 0.5 * jnp.square(values - (advantages + baseline)).mean()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = jnp.exp(jnp.take_along_axis(log_probs, actions[..., None], axis=-1)[..., 0] - old_log_probs)
        policy_loss = -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages).mean()
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
        return policy_loss + 0.5 * value_loss - 0.01 * entropy, (value_loss, entropy, ratio)

    rollout = observations, legal, actions, -2 - uniform(16, 16), normal(16, 16), uniform(16, 16, seed=1) < 0.1
    return Model(loss, _variables(module, observations), rollout)
