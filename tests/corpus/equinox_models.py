"""Architectures in Equinox: written for one example, with channels first, and mapped over the batch."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

from tests.corpus.model import Model, draw, integers, normal, padded, uniform


def _model(module, *inputs):
    abstract = eqx.filter_eval_shape(module, jr.key(0))
    shapes, static = eqx.partition(abstract, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(params, *inputs):
        return jax.vmap(eqx.combine(params, static))(*inputs)

    return Model(apply, draw(shapes, out_axis=0), inputs)


class Bert(eqx.Module):
    words: eqx.nn.Embedding
    segments: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norms: list
    dropout: eqx.nn.Dropout
    pooler: eqx.nn.Linear

    def __init__(self, key):
        keys = jr.split(key, 6)
        self.words = eqx.nn.Embedding(96, 64, key=keys[0])
        self.segments = eqx.nn.Embedding(2, 64, key=keys[1])
        self.positions = eqx.nn.Embedding(32, 64, key=keys[2])
        self.attention = eqx.nn.MultiheadAttention(4, 64, use_query_bias=True, use_output_bias=True, key=keys[3])
        self.mlp = eqx.nn.MLP(64, 64, 128, depth=1, activation=jax.nn.gelu, key=keys[4])
        self.norms = [eqx.nn.LayerNorm(64) for _ in range(3)]
        self.dropout = eqx.nn.Dropout(0.1)
        self.pooler = eqx.nn.Linear(64, 64, key=keys[5])

    def __call__(self, tokens, segments, key):
        x = jax.vmap(self.words)(tokens) + jax.vmap(self.segments)(segments) + self.positions.weight[: len(tokens)]
        x = jax.vmap(self.norms[0])(x)
        mask = jnp.outer(tokens != 0, tokens != 0)
        x = jax.vmap(self.norms[1])(x + self.attention(x, x, x, mask=mask))
        x = jax.vmap(self.norms[2])(x + self.dropout(jax.vmap(self.mlp)(x), key=key))
        return x @ self.words.weight.T, jnp.tanh(self.pooler(x[0]))


def bert():
    """With dropout, and a padding mask that hides some rows whole."""
    return _model(Bert, padded(96, [32, 20, 7], 32), integers(2, 3, 32), jr.split(jr.key(1), 3))


class Mamba(eqx.Module):
    norm: eqx.nn.RMSNorm
    in_proj: eqx.nn.Linear
    conv: eqx.nn.Conv1d
    x_proj: eqx.nn.Linear
    dt_proj: eqx.nn.Linear
    out_proj: eqx.nn.Linear
    A_log: jax.Array
    D: jax.Array

    def __init__(self, key):
        keys = jr.split(key, 5)
        self.norm = eqx.nn.RMSNorm(32, use_bias=False)
        self.in_proj = eqx.nn.Linear(32, 128, use_bias=False, key=keys[0])
        self.conv = eqx.nn.Conv1d(64, 64, 4, padding=3, groups=64, key=keys[1])
        self.x_proj = eqx.nn.Linear(64, 4 + 2 * 16, use_bias=False, key=keys[2])
        self.dt_proj = eqx.nn.Linear(4, 64, key=keys[3])
        self.out_proj = eqx.nn.Linear(64, 32, use_bias=False, key=keys[4])
        self.A_log, self.D = jnp.log(jnp.tile(jnp.arange(1.0, 17), (64, 1))), jnp.ones(64)

    def __call__(self, x):
        u, z = jnp.split(jax.vmap(self.in_proj)(jax.vmap(self.norm)(x)), 2, axis=-1)
        u = jax.nn.silu(self.conv(u.T)[:, : len(x)].T)
        dt, B, C = jnp.split(jax.vmap(self.x_proj)(u), [4, 20], axis=-1)
        dt = jax.nn.softplus(jax.vmap(self.dt_proj)(dt))
        decay = jnp.exp(jnp.einsum("ld,dn->ldn", dt, -jnp.exp(self.A_log)))
        drive = jnp.einsum("ld,ln,ld->ldn", dt, B, u)
        _, states = jax.lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, drive))
        y = jnp.einsum("ldn,ln->ld", states, C) + u * self.D
        return x + jax.vmap(self.out_proj)(y * jax.nn.silu(z))


def mamba():
    """A selective state space, by an associative scan."""
    return _model(Mamba, normal(16, 4, 32))


class Seq2Seq(eqx.Module):
    embed: eqx.nn.Embedding
    encoder: eqx.nn.GRUCell
    decoder: eqx.nn.GRUCell
    query: eqx.nn.Linear
    keys: eqx.nn.Linear
    score: jax.Array
    out: eqx.nn.Linear

    def __init__(self, key):
        keys = jr.split(key, 7)
        self.embed = eqx.nn.Embedding(50, 32, key=keys[0])
        self.encoder, self.decoder = eqx.nn.GRUCell(32, 64, key=keys[1]), eqx.nn.GRUCell(96, 64, key=keys[2])
        self.query, self.keys = eqx.nn.Linear(64, 64, key=keys[3]), eqx.nn.Linear(64, 64, use_bias=False, key=keys[4])
        self.score = jr.normal(keys[5], (64,))
        self.out = eqx.nn.Linear(64, 50, key=keys[6])

    def __call__(self, source, target):
        def encode(hidden, token):
            hidden = jax.lax.cond(token > 0, lambda: self.encoder(self.embed(token), hidden), lambda: hidden)
            return hidden, hidden

        hidden, memory = jax.lax.scan(encode, jnp.zeros(64), source)

        def decode(hidden, token):
            energies = jnp.tanh(jax.vmap(self.keys)(memory) + self.query(hidden)) @ self.score
            weights = jax.nn.softmax(jnp.where(source > 0, energies, -jnp.inf))
            hidden = self.decoder(jnp.concatenate([self.embed(token), weights @ memory]), hidden)
            return hidden, (self.out(hidden), weights)

        return jax.lax.scan(decode, hidden, target)[1]


def gru_seq2seq():
    """With Bahdanau's additive attention."""
    return _model(Seq2Seq, padded(50, [16, 9, 12, 3, 16, 5, 8, 14], 16), integers(50, 8, 5))


class FNO(eqx.Module):
    lift: eqx.nn.Conv2d
    real: jax.Array
    imaginary: jax.Array
    bypass: eqx.nn.Conv2d
    project: eqx.nn.Conv2d

    def __init__(self, key):
        keys = jr.split(key, 4)
        self.lift, self.bypass = eqx.nn.Conv2d(3, 16, 1, key=keys[0]), eqx.nn.Conv2d(16, 16, 1, key=keys[1])
        self.real, self.imaginary = jr.normal(keys[2], (2, 16, 16, 4, 4)) / 256
        self.project = eqx.nn.Conv2d(16, 1, 3, padding=1, padding_mode="CIRCULAR", key=keys[3])

    def __call__(self, field):
        grid = jnp.stack(jnp.meshgrid(*(jnp.linspace(0, 1, n) for n in field.shape[1:]), indexing="ij"))
        x = self.lift(jnp.concatenate([field, grid]))
        spectrum = jnp.fft.rfft2(x)
        modes = jnp.einsum("ixy,oixy->oxy", spectrum[:, :4, :4], self.real + 1j * self.imaginary)
        mixed = jnp.fft.irfft2(jnp.zeros_like(spectrum).at[:, :4, :4].set(modes), s=x.shape[1:])
        return self.project(jax.nn.gelu(mixed + self.bypass(x)))


def fno():
    """A Fourier neural operator, whose spectral weights are complex."""
    return _model(FNO, normal(2, 1, 16, 16))


class NeuralODE(eqx.Module):
    field: eqx.nn.MLP

    def __init__(self, key):
        self.field = eqx.nn.MLP(9, 8, 64, depth=1, activation=jax.nn.softplus, final_activation=jnp.tanh, key=key)

    def __call__(self, y0):
        def f(t, y):
            return self.field(jnp.append(y, t))

        @eqx.filter_checkpoint
        def runge_kutta(y, t, h=0.25):
            k1 = f(t, y)
            k2 = f(t + h / 2, y + h / 2 * k1)
            k3 = f(t + h / 2, y + h / 2 * k2)
            k4 = f(t + h, y + h * k3)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return y, y

        return jax.lax.scan(runge_kutta, y0, jnp.arange(4) * 0.25)[1]


def neural_ode():
    return _model(NeuralODE, normal(64, 8))


class SirenPINN(eqx.Module):
    layers: list

    def __init__(self, key):
        sizes = [(2, 64), (64, 64), (64, "scalar")]
        self.layers = [eqx.nn.Linear(*size, key=key) for size, key in zip(sizes, jr.split(key, 3), strict=True)]

    def u(self, t, x):
        h = jnp.stack([t, x])
        for layer in self.layers[:-1]:
            h = jnp.sin(2.0 * layer(h))
        return self.layers[-1](h)

    def __call__(self, t, x):
        u, (u_t, u_x) = jax.value_and_grad(self.u, (0, 1))(t, x)
        u_xx = jax.jacfwd(jax.grad(self.u, 1), 1)(t, x)
        return u_t + u * u_x - 0.01 / np.pi * u_xx


def siren_pinn():
    """The residual of Burgers' equation, from first and second derivatives of a network of sines."""
    return _model(SirenPINN, uniform(64), 2 * uniform(64, seed=1) - 1)


class RealNVP(eqx.Module):
    conditioners: eqx.nn.MLP
    mixing: jax.Array

    def __init__(self, key):
        make = eqx.filter_vmap(lambda key: eqx.nn.MLP(16, 32, 64, depth=1, activation=jax.nn.leaky_relu, key=key))
        self.conditioners = make(jr.split(key, 4))
        self.mixing = jnp.zeros((16, 16))

    def __call__(self, x):
        layers, static = eqx.partition(self.conditioners, eqx.is_array)
        lower, upper = jnp.tril(self.mixing, -1) + jnp.eye(16), jnp.triu(self.mixing, 1) + jnp.eye(16)

        def couple(carry, layer):
            x, mask = carry
            shift, log_scale = jnp.split(eqx.combine(layer, static)(x * mask), 2)
            log_scale = jnp.tanh(log_scale) * (1 - mask)
            x = x * jnp.exp(log_scale) + shift * (1 - mask)
            return (lower @ upper @ x, 1 - mask), log_scale.sum()

        (z, _), log_determinants = jax.lax.scan(couple, (x, jnp.arange(16.0) % 2), layers)
        return z, jax.scipy.stats.norm.logpdf(z).sum() + log_determinants.sum()


def realnvp():
    """A normalizing flow: affine couplings, with Glow's LU-factored mixing between them."""
    return _model(RealNVP, normal(64, 16))


class GAN(eqx.Module):
    generator: eqx.nn.Sequential
    critic: eqx.nn.Sequential

    def __init__(self, key):
        keys = jr.split(key, 4)
        self.generator = eqx.nn.Sequential(
            [
                eqx.nn.ConvTranspose2d(16, 16, 4, key=keys[0]),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.ConvTranspose2d(16, 3, 4, stride=2, padding=1, key=keys[1]),
                eqx.nn.Lambda(jnp.tanh),
            ]
        )
        self.critic = eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(3, 32, 4, stride=2, padding=1, key=keys[2]),
                eqx.nn.Lambda(jax.nn.silu),
                eqx.nn.Lambda(jnp.ravel),
                eqx.nn.Linear(32 * 4 * 4, "scalar", key=keys[3]),
            ]
        )

    def __call__(self, real, noise, mix):
        fake = self.generator(noise)
        slope = jax.grad(self.critic)(mix * real + (1 - mix) * fake)
        return self.critic(fake) - self.critic(real) + 10 * (jnp.sqrt(jnp.sum(slope**2) + 1e-12) - 1) ** 2, fake


def wgan_gp():
    """A Wasserstein GAN's loss, with the gradient penalty."""
    return _model(GAN, normal(8, 3, 8, 8), normal(8, 16, 1, 1), uniform(8))
