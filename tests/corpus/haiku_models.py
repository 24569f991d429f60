"""Architectures in Haiku."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from tests.corpus.model import Model, draw, integers, normal, uniform


def _model(forward, *inputs):
    network = hk.without_apply_rng(hk.transform(forward))
    return Model(network.apply, draw(jax.eval_shape(network.init, jax.random.key(0), *inputs)), inputs)


def _layer_norm(x):
    return hk.LayerNorm(axis=-1, create_scale=True, create_offset=True)(x)


def lstm():
    """A character model of two layers, whose state is reset where a new text starts."""

    def forward(characters, starts):
        core = hk.ResetCore(hk.DeepRNN([hk.LSTM(64), jax.nn.relu, hk.LSTM(64)]))
        inputs = jax.nn.one_hot(characters, 64), starts
        outputs, state = hk.dynamic_unroll(core, inputs, core.initial_state(characters.shape[1]))
        return hk.BatchApply(hk.Linear(64))(outputs), state

    return _model(forward, integers(64, 6, 16), uniform(6, 16) < 0.2)


def vqvae():
    """Nearest codes by squared distance, with a straight-through gradient."""

    def forward(images):
        z = hk.Conv2D(16, 1)(jax.nn.relu(hk.Conv2D(32, 4, stride=2)(images)))
        quantized = hk.nets.VectorQuantizer(embedding_dim=16, num_embeddings=64, commitment_cost=0.25)(z, True)
        decoded = hk.Conv2DTranspose(3, 4, stride=2)(quantized["quantize"])
        loss = jnp.mean((decoded - images) ** 2) + quantized["loss"]
        return loss, decoded, quantized["encoding_indices"], quantized["perplexity"]

    return _model(forward, normal(2, 16, 16, 3))


def perceiver():
    """Learned latents, which are the same for the whole batch, attend to the inputs and then to each other."""

    def forward(inputs, mask):
        latents = hk.get_parameter("latents", [8, 64], init=hk.initializers.TruncatedNormal(0.02))
        inputs = _layer_norm(inputs)
        q, k, v = hk.Linear(32)(_layer_norm(latents)), hk.Linear(32)(inputs), hk.Linear(64)(inputs)
        logits = jnp.einsum("td,bTd->btT", q, k) * (1 / np.sqrt(32))
        z = latents + jnp.einsum("btT,bTd->btd", jax.nn.softmax(jnp.where(mask[:, None], logits, -1e30)), v)
        attention = hk.MultiHeadAttention(num_heads=8, key_size=8, w_init=hk.initializers.VarianceScaling())
        for _ in range(2):  # the layers share their weights
            h = jax.nn.standardize(z)
            z += attention(h, h, h)
        return hk.Linear(10)(z.mean(axis=1))

    return _model(forward, normal(8, 50, 19), uniform(8, 50) < 0.8)


def evoformer():
    """AlphaFold's outer product mean, triangle multiplication and gated triangle attention."""

    def forward(msa, pair, mask):
        n, _, c = pair.shape
        outer = jnp.einsum("sic,sjd->ijcd", hk.Linear(4)(msa), hk.Linear(4)(msa)) / len(msa)
        pair += hk.Linear(c)(outer.reshape(n, n, -1))

        act = _layer_norm(pair)
        left, right = (mask[..., None] * hk.Linear(c)(act) * jax.nn.sigmoid(hk.Linear(c)(act)) for _ in range(2))
        pair += hk.Linear(c)(_layer_norm(jnp.einsum("ikc,jkc->ijc", left, right))) * jax.nn.sigmoid(hk.Linear(c)(act))

        def weights(name, *shape):
            return hk.get_parameter(name, shape, init=hk.initializers.VarianceScaling())

        act = _layer_norm(jnp.swapaxes(pair, -2, -3))  # round the ending node
        q, k, v, gate = (jnp.einsum("bqa,ahc->bqhc", act, weights(name, c, 2, 8)) for name in "qkvg")
        logits = jnp.einsum("bqhc,bkhc->bhqk", q * 8**-0.5, k) + (1e9 * (mask.T - 1.0))[:, None, None, :]
        logits += jnp.expand_dims(jnp.einsum("qkc,ch->hqk", act, weights("pair", c, 2)), axis=0)
        average = jnp.einsum("bhqk,bkhc->bqhc", jax.nn.softmax(logits), v) * jax.nn.sigmoid(gate)
        return pair + jnp.swapaxes(jnp.einsum("bqhc,hco->bqo", average, weights("out", 2, 8, c)), -2, -3)

    present = (np.arange(16) < 13).astype(np.float32)
    return _model(forward, normal(8, 16, 32), normal(16, 16, 16), np.outer(present, present))


def wavenet():
    """Gated, dilated causal convolutions with skip connections, conditioned on a speaker."""

    def forward(audio, speaker):
        x, voice, skips = hk.Conv1D(32, 2, padding=hk.pad.causal)(audio), hk.Embed(5, 16)(speaker), 0
        for rate in (2, 8):
            h = hk.Conv1D(64, 2, rate=rate, padding=hk.pad.causal)(x) + hk.Linear(64, with_bias=False)(voice)[:, None]
            h = jnp.tanh(h[..., :32]) * jax.nn.sigmoid(h[..., 32:])
            out = hk.Conv1D(32, 1)(h)
            x, skips = (x + out) * np.sqrt(0.5), skips + out
        return jax.nn.log_softmax(hk.Conv1D(64, 1)(jax.nn.relu(skips)))

    return _model(forward, normal(2, 64, 1), integers(5, 2))


def gat():
    """Graph attention twice: over a list of edges with a segment softmax, then over the dense adjacency matrix."""

    def forward(nodes, senders, receivers):
        n = len(nodes)
        h = hk.Linear(64, with_bias=False)(nodes).reshape(n, 4, 16)
        source, target = hk.get_parameter("attention", [2, 4, 16], init=hk.initializers.RandomNormal())
        logits = jax.nn.leaky_relu((h * source).sum(-1)[senders] + (h * target).sum(-1)[receivers], 0.2)
        weights = jnp.exp(logits - jax.ops.segment_max(logits, receivers, n)[receivers])
        weights /= jax.ops.segment_sum(weights, receivers, n)[receivers]
        h = jax.nn.elu(jax.ops.segment_sum(weights[..., None] * h[senders], receivers, n).reshape(n, -1))

        h = hk.Linear(16, with_bias=False)(h)
        logits = jax.nn.leaky_relu(hk.Linear(1)(h) + hk.Linear(1)(h).T, 0.2)
        adjacency = jnp.zeros((n, n)).at[receivers, senders].set(1)
        return jax.nn.softmax(jnp.where(adjacency > 0, logits, -9e15), axis=1) @ h

    return _model(forward, normal(64, 24), integers(64, 200), integers(64, 200, seed=1))


def egnn():
    """An equivariant network over all pairs of atoms. The forces are the gradient of its energy."""

    def forward(species, positions):
        h, n = hk.Embed(8, 32)(species), len(species)
        edge_mlp = hk.nets.MLP([32, 32], activation=jax.nn.silu, activate_final=True)
        node_mlp, coordinate_weight = hk.nets.MLP([32, 1], activation=jax.nn.silu), hk.Linear(1, with_bias=False)

        def energy(x):
            offsets = x[:, None] - x[None, :]
            features = jnp.broadcast_to(h[:, None], (n, n, 32)), jnp.broadcast_to(h[None], (n, n, 32))
            messages = edge_mlp(jnp.concatenate([*features, jnp.sum(offsets**2, -1, keepdims=True)], -1))
            messages *= 1 - jnp.eye(n)[..., None]
            moved = x + jnp.mean(offsets * coordinate_weight(messages), axis=1)
            return node_mlp(jnp.concatenate([h, messages.sum(axis=1)], -1)).sum(), moved

        (total, moved), gradient = hk.value_and_grad(energy, has_aux=True)(positions)
        return total, -gradient, moved

    return _model(forward, integers(8, 12), normal(12, 3))
