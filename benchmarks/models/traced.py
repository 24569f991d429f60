"""One transformer in two spellings, as functions and the types of their arguments, for timing a trace."""

import jax
import jax.numpy as jnp

WIDTH, HEADS, TOKENS = 256, 4, (2, 128)


def _floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def in_jnp(layers):
    def normalized(x, scale, bias):
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-6) * scale + bias

    def dense(x, w, bias):
        return x @ w + bias

    def model(params, x):
        for p in params:
            h = normalized(x, *p["norm1"])
            q, k, v = (dense(h, *p[name]).reshape(*TOKENS, HEADS, -1) for name in "qkv")
            weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5)
            x = x + dense(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape), *p["o"])
            x = x + dense(jax.nn.gelu(dense(normalized(x, *p["norm2"]), *p["up"])), *p["down"])
        return x

    sizes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layer = {name: (_floats(k, n), _floats(n)) for name, (k, n) in sizes.items()}
    layer |= dict.fromkeys(("norm1", "norm2"), (_floats(WIDTH), _floats(WIDTH)))
    return model, ([layer] * layers, _floats(*TOKENS, WIDTH))


def in_linen(layers):
    from flax import linen as nn

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(layers):
                x = x + nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x))
                x = x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
            return x

    x = _floats(*TOKENS, WIDTH)
    return Transformer().apply, (jax.eval_shape(Transformer().init, jax.random.key(0), x), x)
