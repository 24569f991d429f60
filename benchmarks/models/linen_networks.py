"""The networks that are trained, from Linen's stock layers. `torch_networks` has the same ones."""

from __future__ import annotations

import flax.linen as nn
import jax.numpy as jnp


class Transformer(nn.Module):
    """A causal language model, with the normalization before each block."""

    layers: int
    width: int
    heads: int
    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width, name="table")(tokens)
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        mask = nn.make_causal_mask(tokens)
        for i in range(self.layers):
            attend = nn.MultiHeadDotProductAttention(self.heads, name=f"attention{i}")
            x += attend(nn.LayerNorm(name=f"attention_norm{i}")(x), mask=mask)
            hidden = nn.Dense(4 * self.width, name=f"up{i}")(nn.LayerNorm(name=f"mlp_norm{i}")(x))
            x += nn.Dense(self.width, name=f"down{i}")(nn.gelu(hidden))
        return nn.Dense(self.vocabulary, name="head")(nn.LayerNorm(name="norm")(x))


class MobileNet(nn.Module):
    """MobileNetV2's inverted residuals. Each of `blocks` is its expansion, its channels and its stride."""

    blocks: tuple[tuple[int, int, int], ...]
    features: int
    classes: int

    @nn.compact
    def __call__(self, images):
        def layer(name, x, channels, window=1, stride=1, groups=1):
            options = {"padding": window // 2, "feature_group_count": groups, "use_bias": False}
            x = nn.Conv(channels, (window, window), stride, name=name, **options)(x)
            return nn.BatchNorm(use_running_average=False, name=f"{name}_norm")(x)

        x = nn.relu6(layer("stem", images, 32, 3, 2))
        for i, (expansion, channels, stride) in enumerate(self.blocks):
            wide = expansion * x.shape[-1]
            y = nn.relu6(layer(f"expand{i}", x, wide)) if expansion > 1 else x
            y = layer(f"project{i}", nn.relu6(layer(f"depthwise{i}", y, wide, 3, stride, wide)), channels)
            x = x + y if x.shape == y.shape else y
        return nn.Dense(self.classes, name="head")(jnp.mean(nn.relu6(layer("last", x, self.features)), (1, 2)))
