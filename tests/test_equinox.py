import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post

eqx = pytest.importorskip("equinox")
optax = pytest.importorskip("optax")

KEYS = list(jax.random.split(jax.random.key(0), 3))
X = np.random.default_rng(0).standard_normal((3, 16)).astype(np.float32)


def linear(i):
    return eqx.nn.Linear(16, 16, key=KEYS[i])


def value(weight):
    weight = weight.tensor if isinstance(weight, jdnn.equinox.Frozen | jdnn.equinox.Packed) else weight
    return np.asarray(jdnn.dequantize(weight) if isinstance(weight, jdnn.Tensor) else weight, np.float64)


@eqx.filter_jit
def call(model, x):
    return jax.vmap(model)(x)


@pytest.mark.quick
def test_linear_fuses_bias_activation_and_residual():
    layer = jdnn.equinox.Linear(16, 16, activation=post.relu(0.1), key=KEYS[0])
    np.testing.assert_array_equal(layer.weight, linear(0).weight)

    def forward(layer):
        return jax.vmap(lambda x: layer(x, post_ops=[post.add(x)]))(X)

    (decision,) = jdnn.explain(forward, layer)
    assert "bias | relu(0.1) | add" in decision.problem
    y, grads = eqx.filter_jit(lambda m: (forward(m), eqx.filter_grad(lambda m: forward(m).sum())(m)))(layer)
    z = X @ value(layer.weight).T + value(layer.bias)
    np.testing.assert_allclose(y, np.where(z > 0, z, 0.1 * z) + X, atol=1e-5)
    np.testing.assert_allclose(grads.weight, np.where(z > 0, 1, 0.1).T @ X, atol=1e-5)


def test_scalar_features_and_result_types_are_equinoxs():
    for sizes, shape in ((("scalar", 16), ()), ((16, "scalar"), (16,))):
        layer = eqx.filter_eval_shape(eqx.nn.Linear, *sizes, dtype=jnp.bfloat16, key=KEYS[0])
        new = eqx.filter_eval_shape(jdnn.equinox.convert, layer, "int8")
        for dtype in (jnp.float32, jnp.bfloat16, jnp.int32, jnp.uint8):
            got, expected = (
                jax.eval_shape(lambda m, x: m(x), m, jax.ShapeDtypeStruct(shape, dtype)) for m in (new, layer)
            )
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)


def test_convert_gives_each_path_its_type():
    model = eqx.nn.MLP(16, 16, 16, 2, key=KEYS[0])
    new = jdnn.equinox.convert(model, "int4", group_size=8, overrides={"layers.0": None, "*.2": "bfloat16"})
    assert [type(layer.weight) for layer in new.layers][1:] == [jdnn.equinox.Frozen, jdnn.equinox.Packed]
    assert new.layers[2].weight.tensor.dtype == jnp.bfloat16
    assert type(new.layers[0]) is eqx.nn.Linear
    assert (new.layers[1].weight.tensor.dtype, new.layers[1].weight.tensor.groups[0]) == (jnp.int4, (1, 8))
    y = X
    for old, layer in zip(model.layers, new.layers, strict=True):
        np.testing.assert_allclose(value(layer.weight), old.weight, atol=0.04)
        y = np.maximum(z := y @ value(layer.weight).T + value(old.bias), 0)
    np.testing.assert_allclose(call(new, X), z, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
def test_quantized_weights_stay_frozen_under_adamw(dtype):
    start = jdnn.equinox.convert(
        eqx.nn.Sequential([linear(0), linear(1)]), dtype, group_size=8, overrides={"layers.0": "float32"}
    )
    optimizer = optax.adamw(0.01, weight_decay=0.1)

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda model: (jax.vmap(model)(X) ** 2).sum())(model)
        updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state, loss

    model, state, first = step(start, eqx.filter_jit(optimizer.init)(eqx.filter(start, eqx.is_inexact_array)))
    model, state, second = step(model, state)
    assert second < first
    jax.tree.map(np.testing.assert_array_equal, model.layers[1].weight, start.layers[1].weight)
    assert (value(model.layers[0].weight) != value(start.layers[0].weight)).all()


def test_a_shared_embedding_is_stored_once():
    pair = (eqx.nn.Embedding(16, 16, key=KEYS[0]), linear(1))
    shared = eqx.nn.Shared(pair, where=lambda pair: pair[1].weight, get=lambda pair: pair[0].weight)
    new = jdnn.equinox.convert({"tied": shared, "alone": eqx.nn.Embedding(16, 16, key=KEYS[1])}, "int4", group_size=8)
    assert type(new["alone"]) is eqx.nn.Embedding
    assert len(jax.tree.leaves(new["tied"].pytree[1].weight, is_leaf=eqx.is_array)) == 1  # Shared's placeholder
    embed, head = new["tied"]()
    table, tokens = value(embed.weight), np.array([3, 15])
    np.testing.assert_allclose(table, pair[0].weight, atol=0.4)
    got = eqx.filter_jit(lambda embed, head: head(jax.vmap(embed)(tokens)))(embed, head)
    np.testing.assert_allclose(got, table[tokens] @ table.T + value(head.bias), atol=1e-5)


def test_one_array_in_two_layers_stays_one():
    first = linear(0)
    a, b = jdnn.equinox.convert([first, eqx.tree_at(lambda m: m.weight, linear(1), first.weight)], "int4", group_size=8)
    assert a.weight.tensor.data is b.weight.tensor.data


def test_a_computed_tie_is_left_working():
    shared = eqx.nn.Shared([linear(0), linear(1)], where=lambda p: p[1].weight, get=lambda p: p[0].weight.T)
    with pytest.warns(UserWarning, match="is left as it is"):
        a, b = jdnn.equinox.convert(shared, "int8")()
    np.testing.assert_array_equal(b.weight, np.asarray(a.weight).T)
    with pytest.warns(UserWarning, match="is left as it is"):
        jdnn.equinox.convert(eqx.filter_eval_shape(lambda: shared), "int8")


def test_an_ensemble_maps():
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), linear(0), linear(1))
    new = jdnn.equinox.convert(stack, "int4", group_size=8)
    got = eqx.filter_jit(eqx.filter_vmap(lambda layer: layer(X[0])))(new)
    np.testing.assert_allclose(value(new.weight), stack.weight, atol=0.04)
    np.testing.assert_allclose(got, value(new.weight) @ X[0] + stack.bias, atol=1e-5)


def test_a_checkpoint_from_another_platform_restores(tmp_path):
    def make(i, platform):
        model = eqx.nn.Sequential([linear(i), eqx.nn.Lambda(jax.nn.relu), linear(i + 1)])
        return jdnn.equinox.convert(model, "int4", group_size=8, overrides={"layers.0": "float32"}, platform=platform)

    there, here = make(0, "cuda"), make(1, "cpu")
    jdnn.save(tmp_path / "model", jdnn.equinox.state(there))
    new = jdnn.equinox.restore(here, jdnn.load(tmp_path / "model"))
    assert jax.tree.structure(new) == jax.tree.structure(here) != jax.tree.structure(there)
    np.testing.assert_allclose(call(new, X), call(there, X), atol=1e-5)


def test_equinoxs_own_checkpoints(tmp_path):
    model, other = (jdnn.equinox.convert(linear(i), "int4", group_size=8) for i in range(2))
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", model)
    np.testing.assert_array_equal(
        value(eqx.tree_deserialise_leaves(tmp_path / "model.eqx", other).weight), value(model.weight)
    )


def test_the_frameworks_are_optional():
    script = """
import sys
sys.modules["flax"] = sys.modules["equinox"] = sys.modules["optax"] = None
import jdnn
for name in ("nnx", "equinox", "optax"):
    try:
        getattr(jdnn, name)
    except ImportError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "pip install 'jdnn[nnx]'" in lines
    assert "pip install 'jdnn[equinox]'" in lines
    assert "pip install 'jdnn[optax]'" in lines
