"""A layer whose weights another module reads is left alone, with a warning; no other is."""

import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support.layers import abstract, embed, filled, linear, nnx, normal

EVERY_LAYER = {"embed", "head", "blocks.0.head", "blocks.1.head", "extras.a"}


class Block(nnx.Module):
    def __init__(self):
        self.head = linear()


class Model(nnx.Module):
    def __init__(self):
        self.embed, self.head, self.kernel = embed(), linear(), nnx.Param(normal(16))
        self.blocks, self.extras = nnx.List([Block(), Block()]), nnx.Dict(a=linear())


def left(framework, model):
    """The layers that stay as they are, each of which a warning must name."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = framework.state(framework.convert(model, None, overrides={"*": "int8"}))
    plain = [path.rpartition(".") for path, value in state.items() if getattr(value, "ndim", 0) == 2]
    paths = {path for path, _, name in plain if not isinstance(state[f"{path}.{name}"], jdnn.Tensor)}
    text = "".join(str(warning.message) for warning in caught)
    assert all(repr(path) in text for path in paths) and bool(text) == bool(paths)
    return paths


def logits(table, x):
    return x @ table.embedding.T


def scaled(self, x):
    for _, variable in nnx.to_flat_state(nnx.state(self.blocks, nnx.Param)):
        variable[...] *= 2


def shadowing(self, x):
    embed = self.embed  # also the name of a global
    return jax.vmap(lambda x: embed.embedding @ x)(x)


def scanned(self, x):
    graph, state = nnx.graphdef(self.blocks), nnx.state(self.blocks)
    return jax.lax.scan(lambda x, state: (nnx.merge(graph, state)(x), None), x, state)


@pytest.mark.parametrize(
    ("methods", "expected"),
    [
        ({"__call__": lambda self, x: self.head(self.embed(x)) * self.kernel + self.head.bias}, set()),
        ({"__call__": lambda self, x: self.head(x) @ self.embed.embedding[...].T}, {"embed"}),
        ({"__call__": lambda self, x: self.blocks[0].head(x.astype(self.head.kernel.dtype))}, {"head"}),
        ({"__call__": lambda self, x: [b.head.kernel for b in self.blocks]}, EVERY_LAYER - {"embed", "extras.a"}),
        ({"__call__": lambda self, x: x @ self.extras["a"].kernel}, {"extras.a"}),
        ({"__call__": lambda self, x: logits(self.embed, self.head(x))}, {"embed"}),
        ({"__call__": shadowing}, {"embed"}),
        ({"decode": jax.jit(lambda self, x: x @ self.head.kernel)}, {"head"}),
        ({"__call__": lambda self, x: self.last.kernel, "last": property(lambda self: self.head)}, {"head"}),
        ({"__call__": scaled}, {"blocks.0.head", "blocks.1.head"}),
        ({"__call__": scanned}, set()),
        ({"size": lambda self: len(jax.tree.leaves(nnx.state(self, nnx.Param)))}, set()),
        ({"__post_init__": lambda self: self.reset(), "reset": lambda self: self.head.kernel}, set()),
        ({"__call__": lambda self, x: x @ jdnn.nnx.weights(self.head.kernel)}, set()),
    ],
)
@pytest.mark.quick
def test_nnx_modules_of_users(methods, expected):
    assert left(jdnn.nnx, nnx.eval_shape(type("Subclass", (Model,), methods))) == expected


@pytest.mark.parametrize(
    "wrap",
    [functools.partial(nnx.SpectralNorm, n_steps=2), functools.partial(nnx.WeightNorm, use_scale=False)],
    ids=["spectral", "weight"],
)
def test_nnx_normalized_layers_give_the_originals_values(wrap):
    model = nnx.Sequential(wrap(linear(), rngs=nnx.Rngs(0)), linear())
    with pytest.warns(UserWarning, match="'layers.0.layer_instance' is left as it is: .*Norm.__call__ may read"):
        new = jdnn.nnx.convert(model, "int8", overrides={"layers.1": "float32"})
    assert type(new.layers[1]) is jdnn.nnx.Linear
    got, expected = nnx.jit(lambda a, b, x: (a(x), b(x)))(new, model, normal(3, 16))
    np.testing.assert_allclose(got, expected, atol=1e-5)


class Tied(eqx.Module):
    table: eqx.nn.Embedding
    layers: list
    norm: eqx.nn.RMSNorm

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x) * self.norm.weight
        return self.table.weight @ x


class Aware(eqx.Module):
    head: eqx.nn.Linear

    def __call__(self, x):
        return x @ self.head.weight.tensor.T


@pytest.mark.quick
def test_equinox_modules():
    layer = functools.partial(abstract, eqx.nn.Linear, 16, 16)
    table, norm = abstract(eqx.nn.Embedding, 16, 16), eqx.filter_eval_shape(eqx.nn.RMSNorm, 16)
    assert left(jdnn.equinox, Tied(table, [layer(), layer()], norm)) == {"table"}
    assert left(jdnn.equinox, Aware(layer())) == set()
    assert left(jdnn.equinox, abstract(eqx.nn.MultiheadAttention, 2, 16)) == set()
    spectral = abstract(lambda key: eqx.nn.SpectralNorm(eqx.nn.Linear(16, 16, key=key), "weight", key=key))
    assert left(jdnn.equinox, [spectral, layer()]) == {"0.layer"}
    assert left(jdnn.equinox, eqx.filter_eval_shape(eqx.nn.WeightNorm, layer(), "bias", None)) == set()


def test_an_equinox_normalized_layer_gives_the_originals_values():
    model = eqx.filter_jit(eqx.nn.WeightNorm)(filled(eqx.nn.Linear, 16, 16))
    with pytest.warns(UserWarning, match="'layer' is left as it is: WeightNorm.__call__ may read its weights"):
        new = jdnn.equinox.convert(model, "int8")
    np.testing.assert_array_equal(*jax.jit(lambda x: (new(x), model(x)))(jnp.ones(16)))


@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: nnx.MultiHeadAttention(2, 16, use_bias=False, rngs=rngs),
        lambda rngs: nnx.RNN(nnx.OptimizedLSTMCell(16, 16, rngs=rngs)),
    ],
    ids=["attention", "recurrent"],
)
def test_flaxs_other_modules_are_converted_whole(build):
    assert left(jdnn.nnx, nnx.eval_shape(lambda: build(nnx.Rngs(0)))) == set()
