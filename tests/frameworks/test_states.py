"""`state` and `restore`, `flax.serialization`, and the choice of activations on its way through them."""

import contextlib
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jdnn
from tests.support.layers import INIT, filled, linear, nnx, normal

X = normal(16)
CHOICES = {"group_size": 8, "activations": "int8", "overrides": {"*0": "float32"}}


def nnx_model():
    general = nnx.LinearGeneral(16, (2, 8), **INIT)
    return nnx.Sequential(linear(), nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0)), general)


def equinox_model():
    return eqx.nn.Sequential([filled(eqx.nn.Linear, 16, 16) for _ in range(2)])


BUILD = {"nnx": (nnx_model, nnx.eval_shape), "equinox": (equinox_model, eqx.filter_eval_shape)}


@pytest.fixture(scope="module", params=BUILD)
def saved(request):
    """A framework, a model that was converted for another platform, and its state."""
    module = getattr(jdnn, request.param)
    model = module.convert(BUILD[request.param][0](), "int4", platform="cuda", **CHOICES)
    return module, model, module.state(model)


def assert_same_state(got, expected):
    assert got.keys() == expected.keys()
    for path, value in got.items():
        if isinstance(value, jdnn.Tensor):
            assert (value.dtype, value.activations) == (expected[path].dtype, expected[path].activations)
            np.testing.assert_array_equal(jdnn.dequantize(value), jdnn.dequantize(expected[path]))
        else:
            np.testing.assert_array_equal(value, expected[path])


@pytest.mark.quick
@pytest.mark.parametrize("converted", ["never", "inside", "after", "under a mesh"])
def test_restore_into_a_model_without_values(saved, converted):
    module, model, state = saved
    build, eval_shape = BUILD[module.__name__.removeprefix("jdnn.")]

    def convert(model):
        return module.convert(model, "int4", **CHOICES)

    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh) if converted == "under a mesh" else contextlib.nullcontext():
        outline = eval_shape(build if converted in ("never", "after") else lambda: convert(build()))
    new = module.restore(convert(outline) if converted == "after" else outline, state)
    assert jax.tree.structure(new) == jax.tree.structure(eval_shape(lambda: convert(build())))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(module.state(new)))
    assert_same_state(module.state(new), state)
    np.testing.assert_allclose(new(X), model(X), atol=1e-5)


def test_weights_in_the_right_layout_are_not_copied():
    state = jdnn.nnx.state(jdnn.nnx.convert(linear(), "int4", group_size=8))
    assert jdnn.nnx.restore(nnx.eval_shape(linear), state).kernel.get_value().data is state["kernel"].data
    with pytest.raises(ValueError, match=r"state\['kernel'\] must have shape \(8, 16\), as in the model, got a Tensor"):
        jdnn.nnx.restore(nnx.eval_shape(lambda: linear(8)), state)


def test_a_shared_table_restores_into_a_model_without_values():
    def build():
        pair = filled(eqx.nn.Embedding, 16, 16), filled(eqx.nn.Linear, 16, 16)
        return eqx.nn.Shared(pair, where=lambda pair: pair[1].weight, get=lambda pair: pair[0].weight)

    model = jdnn.equinox.convert(build(), "int4", group_size=8)
    table, head = jdnn.equinox.restore(eqx.filter_eval_shape(build), jdnn.equinox.state(model))()
    assert type(table) is jdnn.equinox.Embedding
    np.testing.assert_array_equal(head(X), model()[1](X))


@pytest.mark.parametrize(
    ("framework", "layer", "shape"),
    [
        ("nnx", linear(), (16,)),
        ("nnx", nnx.Einsum("d,hdk->hk", (2, 16, 4), **INIT), (16,)),
        ("equinox", filled(eqx.nn.Conv1d, 16, 8, 1), (16, 1)),
    ],
    ids=["linear", "einsum", "conv"],
)
def test_a_checkpoint_that_has_a_layer_in_floats_restores_whole(framework, layer, shape):
    module, x = getattr(jdnn, framework), X.reshape(shape)
    outline = BUILD[framework][1](lambda layer: module.convert(layer, "int8"), layer)
    new = module.restore(outline, module.state(layer))
    assert_same_state(module.state(new), module.state(layer))
    np.testing.assert_allclose(*jax.jit(lambda: (new(x), layer(x)))(), atol=1e-5)


def test_packed_weights_that_a_module_reads_restore_as_their_values():
    state = jdnn.nnx.state(jdnn.nnx.convert(linear(), "int4", group_size=8))
    outline = nnx.eval_shape(lambda: nnx.WeightNorm(linear(), use_scale=False, rngs=nnx.Rngs(0)))
    new = jdnn.nnx.restore(outline, {f"layer_instance.{path}": value for path, value in state.items()})
    np.testing.assert_array_equal(new.layer_instance.kernel[...], jdnn.dequantize(state["kernel"]))


def test_activations_are_narrowed_and_must_agree(saved):
    module, model, state = saved
    first, last = (t for t in state.values() if isinstance(t, jdnn.Tensor))
    assert (first.activations, last.activations) == (None, "int8")
    layer, x = model.layers[-1], np.asarray(X, np.float64).reshape(2, 8)
    scale = np.abs(x).max(1, keepdims=True) / 127
    w = np.asarray(jdnn.dequantize(last if module is jdnn.nnx else last.T), np.float64).reshape(16, 16)
    expected = (np.round(x / scale) * scale).ravel() @ w + np.ravel(layer.bias[...])
    np.testing.assert_allclose(layer(X).ravel(), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"activations='int8', as in the model, got .* activations=None"):
        module.restore(model, {path: t.with_activations(None) if t is last else t for path, t in state.items()})


def test_each_layer_gets_the_activations_that_its_type_allows():
    model = nnx.eval_shape(lambda: nnx.List([linear() for _ in range(5)]))

    def chosen(dtype, activations, overrides):
        state = jdnn.nnx.state(jdnn.nnx.convert(model, dtype, activations=activations, overrides=overrides))
        return [state[f"{i}.kernel"].activations for i in range(5)]

    overrides = {"1": "bfloat16", "2": "float8_e4m3fn", "3": {"activations": None}, "4": {"activations": jnp.bfloat16}}
    assert chosen("int8", "int8", overrides) == ["int8", None, None, None, "bfloat16"]
    assert chosen("int8", "bfloat16", overrides) == ["bfloat16"] * 3 + [None, "bfloat16"]
    with pytest.raises(ValueError, match="activations='int8' needs weights of int8"):
        chosen("bfloat16", "int8", None)
    with pytest.raises(ValueError, match=r"overrides\['1'\]: activations='int8' needs weights of"):
        chosen("float32", None, {"1": {"activations": "int8"}})
    with pytest.raises(ValueError, match="activations must be None, 'int8' or 'bfloat16', got 'int4'"):
        chosen("int8", "int4", None)


def test_flax_serializes_a_state_from_another_platform(saved):
    module, model, state = saved
    build, eval_shape = BUILD[module.__name__.removeprefix("jdnn.")]
    target = module.state(eval_shape(lambda: module.convert(build(), "int4", **CHOICES)))
    loaded = serialization.from_bytes(target, serialization.to_bytes(module.state(model)))
    assert jax.tree.structure(loaded) == jax.tree.structure(target) != jax.tree.structure(state)
    assert_same_state(loaded, state)


@pytest.mark.quick
def test_flax_serializes_its_own_state_of_a_converted_model():
    model, other = (jdnn.nnx.convert(nnx_model(), "int4", **CHOICES) for _ in range(2))
    stored, state = (nnx.state(m, nnx.Not(nnx.RngState)) for m in (model, other))
    data = serialization.to_bytes(nnx.to_pure_dict(stored))
    nnx.replace_by_pure_dict(state, serialization.from_bytes(nnx.to_pure_dict(state), data))
    nnx.update(other, state)
    np.testing.assert_array_equal(other(X), model(X))


def test_a_saved_model_keeps_the_layout_of_its_floats(tmp_path):
    there, here = (jdnn.equinox.convert(equinox_model(), "float32", platform=p) for p in ("cuda", "cpu"))
    jdnn.save(tmp_path / "model", there)
    np.testing.assert_allclose(jdnn.load(tmp_path / "model", like=here)(X), there(X), atol=1e-5)


def test_flax_refuses_what_is_not_the_targets_tensor():
    t = jdnn.prepack(normal(16, 16), "int4", group_size=8)
    for other, came in ((X, r"float32\[16\]"), ({"format": "{"}, "dict"), (jdnn.pack(X, "a"), "a Tensor of float32")):
        with pytest.raises(ValueError, match=f"the value at ./w must be a Tensor.*got {came}"):
            serialization.from_bytes({"w": t}, serialization.to_bytes({"w": other}))


def test_an_array_in_the_target_gets_the_values_of_a_tensor(tmp_path):
    w = normal(10, 6)
    jdnn.save(tmp_path / "w", {"packed": jdnn.pack(w, "BA4b4a")})
    np.testing.assert_array_equal(jdnn.load(tmp_path / "w", like={"packed": -w})["packed"], w)


def test_flax_may_be_imported_after_jdnn_which_imports_no_framework():
    script = """
import sys, numpy, jdnn
assert not {"flax", "equinox", "optax"} & set(sys.modules)
from flax import serialization
t = jdnn.Tensor(numpy.arange(3.0))
assert serialization.from_bytes(t, serialization.to_bytes(t)).data.tolist() == [0, 1, 2]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
