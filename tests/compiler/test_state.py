"""What a function changes in its arguments changes in the caller's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jdnn
from tests.support.programs import assert_close, normal

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

X, W = normal((64, 64), (64, 64))


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.norm = nnx.Linear(64, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs)
        self.dropout, self.last = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(64, 64, rngs=rngs)
        self.tied = self.last

    def __call__(self, x):
        return self.tied(self.last(self.dropout(nnx.relu(self.norm(self.first(x))))))


def loss(model, x):
    return jnp.square(model(x) - x).mean()


def train_step(model, optimizer, x):
    value, gradients = nnx.value_and_grad(loss)(model, x)
    optimizer.update(model, gradients)
    return value


def step_with_outer_gradient(wrap):
    def step(model, optimizer, x):
        value, gradients = nnx.value_and_grad(wrap(loss))(model, x)
        optimizer.update(model, gradients)
        return value

    return nnx.jit(step)


def trained(step):
    model = Model()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, X) for _ in range(3)]
    assert model.tied is model.last
    state = nnx.state((model, optimizer), nnx.Not(nnx.RngKey))
    return losses, [np.asarray(x) + 1 for x in jax.tree.leaves(state)]  # a bias before a normalization stays near 0


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda wrap: nnx.jit(wrap(train_step)),
        lambda wrap: wrap(nnx.jit(train_step, donate_argnums=1)),
        lambda wrap: wrap(train_step),
        step_with_outer_gradient,
    ],
    ids=["inside nnx.jit", "round nnx.jit", "eager", "inside nnx.grad"],
)
def test_nnx_trains_as_without_jdnn(wrapped):
    assert_close(trained(wrapped(jdnn.accelerate)), trained(nnx.jit(train_step)))


def test_new_variables_static_attributes_and_returned_objects_arrive():
    def f(x, *, model):
        model.sow(nnx.Intermediate, "seen", model.first(x))
        model.dropout.deterministic = True
        return model.last, nnx.Param(x)

    model = Model()
    last, made = jdnn.accelerate(f)(X, model=model)
    assert last is model.last and model.dropout.deterministic and isinstance(made, nnx.Param)
    assert_close(model.seen.get_value()[0], model.first(X))


def test_converted_weights_stay_packed_while_statistics_change():
    model = Model()
    model.first.kernel.set_value(packed := jdnn.prepack(model.first.kernel.get_value(), "int8"))
    jdnn.accelerate(loss)(model, X)
    assert model.first.kernel.get_value().data is packed.data and model.norm.mean.get_value().any()


def test_a_model_that_does_not_change_may_be_closed_over():
    model = Model()
    model.eval()
    assert_close(jax.jit(lambda x: jdnn.accelerate(loss)(model, x))(X), loss(model, X))
    assert not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(nnx.state(model)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cache:
    rows: list
    total: jax.Array


def test_containers_change_in_place():
    def f(params, cache, x):
        params["moved"] = params.pop("inner")
        cache.rows.append(x @ params["moved"]["w"])
        cache.total = cache.total + 1

    packed = jdnn.prepack(W)
    inner, cache = {"w": packed}, Cache([packed], jnp.zeros(()))
    params = {"inner": inner}
    jdnn.accelerate(f)(params, cache, X)
    assert list(params) == ["moved"] and params["moved"] is inner and inner["w"] is packed
    assert cache.rows[0] is packed and cache.total == 1
    assert_close(cache.rows[1], X @ W)


def test_a_model_that_holds_tensors_can_itself_be_accelerated():
    model = Model()
    model.eval()
    right = model(X)
    model.first.kernel.set_value(jdnn.prepack(model.first.kernel.get_value()))
    assert_close(jdnn.accelerate(model)(X), right)
