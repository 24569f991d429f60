"""Under `logical`, packed parameters get the updates of plain ones."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jdnn
from tests.support.layers import normal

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


def test_filtered_tensors_pass():
    whole = {"w": jdnn.pack(normal(10, 6), "BA4b4a"), "frozen": jdnn.prepack(normal(16, 16), "int8")}
    params = eqx.filter(whole, lambda leaf: leaf is whole["w"].data)
    optimizer = jdnn.optax.logical(ADAFACTOR)
    updates, _ = jax.jit(lambda params: optimizer.update(params, optimizer.init(params), params))(params)
    assert jax.tree.structure(updates) == jax.tree.structure(params)
    expected, _ = jax.jit(lambda w: ADAFACTOR.update(w, ADAFACTOR.init(w), w))(plain(params["w"]))
    assert_close(plain(updates["w"]), expected)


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
