"""Under `logical`, packed parameters get the updates of plain ones."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import jdnn
from tests.support.layers import INIT, filled, linear, nnx, normal

ADAFACTOR = optax.adafactor(0.1, min_dim_size_to_factor=2)


def plain(tree):
    def is_tensor(node):
        return isinstance(node, jdnn.Tensor)

    return jax.tree.map(lambda x: jdnn.unpack(x) if is_tensor(x) else x, tree, is_leaf=is_tensor)


def assert_close(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


@pytest.mark.quick
@pytest.mark.parametrize("optimizer", [ADAFACTOR, optax.contrib.muon(0.1)], ids=["adafactor", "muon"])
def test_a_tree_of_tensors(optimizer):
    params, *grads = ({"w": jdnn.pack(normal(10, 6), "BA4b4a"), "b": normal(6)} for _ in range(3))

    def run(optimizer, params, grads):
        def step(state, grad):
            return optimizer.update(grad, state, params)[::-1]

        return jax.lax.scan(step, optimizer.init(params), jax.tree.map(lambda *steps: jnp.stack(steps), *grads))

    state, updates = jax.jit(lambda *args: run(jdnn.optax.logical(optimizer), *args))(params, grads)
    assert_close((state, plain(updates)), jax.jit(lambda *args: run(optimizer, *plain(args)))(params, grads))
    assert jax.tree.structure(updates) == jax.tree.structure(params)
    assert np.count_nonzero(updates["w"].data) == 2 * 10 * 6


@pytest.mark.quick
def test_an_nnx_optimizer():
    model = nnx.Sequential(linear(10, 6), nnx.LinearGeneral(6, (3, 5), **INIT))
    packed, x = jdnn.nnx.convert(model, "float32"), normal(4, 10)
    optimizers = [nnx.Optimizer(m, jdnn.optax.logical(ADAFACTOR), wrt=nnx.Param) for m in (model, packed)]

    @nnx.jit
    def step(models, optimizers):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).sum())(model))

    before = np.array(model.layers[0].kernel[...])
    for _ in range(2):
        step([model, packed], optimizers)
    assert (model.layers[0].kernel[...] != before).all()
    for old, new in zip(model.layers, packed.layers, strict=True):
        assert_close(plain(jdnn.nnx.weights(new.kernel)).reshape(old.kernel.shape), old.kernel[...])


def test_nnx_states_and_the_optimizers_checkpoint(tmp_path):
    params = nnx.state(jdnn.nnx.convert(linear(10, 6), "float32"))
    optimizer = jdnn.optax.logical(optax.trace(0.5))
    updates, state = jax.jit(lambda params: optimizer.update(params, optimizer.init(params)))(params)
    assert_close(updates, params)
    assert_close(plain(jdnn.nnx.weights(state.inner_state.trace["kernel"])), plain(jdnn.nnx.weights(params["kernel"])))
    jdnn.save(tmp_path / "state", state)
    assert_close(jdnn.load(tmp_path / "state", like=state), state)
    state = state._replace(inner_state=nnx.to_pure_dict(state.inner_state.trace))
    assert_close(serialization.from_bytes(state, serialization.to_bytes(state)), state)


def test_an_equinox_model_with_a_frozen_layer():
    model = [filled(eqx.nn.Conv1d, 10, 6, 1), filled(eqx.nn.Linear, 16, 16)]
    model = jdnn.equinox.convert(model, "int4", group_size=8, overrides={"0": "float32"})
    params = eqx.filter(model, eqx.is_inexact_array)
    optimizer = jdnn.optax.logical(ADAFACTOR)
    updates, _ = jax.jit(lambda params: optimizer.update(params, optimizer.init(params), params))(params)
    assert jax.tree.structure(updates) == jax.tree.structure(params)
    expected, _ = jax.jit(lambda w: ADAFACTOR.update(w, ADAFACTOR.init(w), w))(plain(params[0].weight))
    assert_close(plain(updates[0].weight), expected)


def test_a_line_search_evaluates_packed_parameters():
    def update(updates, state, params, *, grad, value_fn):
        assert grad.shape == (10, 6) and isinstance(grad, jax.Array)
        return updates * value_fn(2 * params), state

    w = jdnn.pack(normal(10, 6), "BA4b4a")
    optimizer = jdnn.optax.logical(optax.GradientTransformationExtraArgs(lambda params: (), update))
    got, _ = jax.jit(lambda w: optimizer.update(w, (), w, grad=w, value_fn=lambda t: t.data.max()))(w)
    assert_close(got.data, w.data * 2 * w.data.max())


def test_a_bad_optimizer():
    with pytest.raises(TypeError, match="optimizer must be an Optax transformation"):
        jdnn.optax.logical(optax.adam)
