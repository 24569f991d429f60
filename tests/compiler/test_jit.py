"""`jdnn.jit` in the place of `jax.jit`, `nnx.jit` and `eqx.filter_jit`."""

import functools
import gc
import operator
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jdnn
from jdnn.compiler import statics
from tests.support.programs import assert_close, calls_a_kernel, is_tensor, normal, on_cpu, operations

pytestmark = pytest.mark.quick

X, W = normal((64, 64), (64, 64))


def layer(x, w):
    return jnp.tanh(x @ w)


def counted(fn):
    """`fn`, and a list that grows with each trace."""
    traces = []
    return functools.wraps(fn)(lambda *args, **kwargs: traces.append(1) or fn(*args, **kwargs)), traces


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_it_has_the_stages_and_the_options_of_jax_jit():
    @jdnn.jit(static_argnames="times", donate_argnums=0, compiler_options={"xla_embed_ir_in_executable": True})
    def f(x, w, times):
        return functools.reduce(jnp.matmul, [w] * times, x)

    assert_close(f(x := jnp.array(X), W, 2), X @ W @ W)
    assert x.is_deleted() and f.__name__ == "f" and jdnn.accelerate(f) is f
    assert f.eval_shape(X, W, times=1).shape == X.shape and isinstance(f.trace(X, W, 1), jax.stages.Traced)
    compiled = f.lower(X, W, 1).compile()
    assert calls_a_kernel(compiled)
    assert_close(compiled(X, W), X @ W)
    assert_close(jax.export.export(jdnn.jit(layer))(X, W).call(X, W), layer(X, W))
    assert_close(pickle.loads(pickle.dumps(jdnn.jit(operator.matmul)))(X, W), X @ W)


def test_a_repeated_call_looks_at_no_argument_and_is_not_traced(monkeypatch):
    f, traces = counted(layer)
    jdnn.jit(f)(X, W)
    monkeypatch.setattr(statics, "hidden", None)
    assert_close(jdnn.jit(f)(X, W), layer(X, W))
    assert len(traces) == 1
    alive = weakref.ref(f)
    del f
    gc.collect()
    assert alive() is None


def test_errors_are_those_of_jax_jit():
    f, traces = counted(layer)
    with pytest.raises(TypeError, match="contracting dimensions") as caught:
        jdnn.jit(f)(X, W[:3])
    assert len(traces) == 1 and not isinstance(caught.value.__context__, TypeError)
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"test_jit.py.* the argument flag"):
        jdnn.jit(lambda x, flag: x if flag else -x)(X, True)
    with pytest.raises(TypeError, match="no_such_option"):
        jdnn.jit(layer, no_such_option=1)
    with pytest.raises(TypeError, match=r"each leaf of argument 1 must be an array, a number or hashable.*'set'"):
        jdnn.jit(layer)(X, {1})
    with pytest.raises(TypeError, match="fn must be a function, got int"):
        jdnn.jit(3)


def test_other_leaves_are_static_and_numbers_are_not():
    f, traces = counted(lambda x, how: {"y": how["f"](x) * how["scale"], "name": how["name"]})
    fast = jdnn.jit(f)
    for function, scale in [(jnp.sin, 2.0), (jnp.sin, 3.0), (jnp.cos, 3.0)]:
        got = fast(X, how={"f": function, "scale": scale, "name": "a"})
        assert got["name"] == "a"
        assert_close(got["y"], function(X) * scale)
    how = {"f": jnp.cos, "scale": 1.0, "name": "a"}
    assert fast.lower(X, how=how).compile()(X, how=how)["name"] == fast.eval_shape(X, how=how)["name"] == "a"
    assert len(traces) == 2
    assert jdnn.jit(lambda x: (x, "text"))(X)[1] == "text"


@on_cpu
def test_shardings():
    rows = jax.NamedSharding(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i"))
    got = jdnn.jit(layer, in_shardings=(rows, None), out_shardings=rows)(X, W)
    assert got.sharding == rows
    assert_close(got, layer(X, W))


def test_transformations_and_methods():
    class Model:
        @jdnn.jit
        def apply(self, x):
            return layer(x, W)

    fast = Model().apply
    assert_close(jax.vmap(fast)(X), layer(X, W))
    assert_close(jax.grad(lambda x: fast(x).sum())(X), jax.grad(lambda x: layer(x, W).sum())(X))
    with jax.disable_jit():
        assert_close(fast(X), layer(X, W))


def test_an_inner_jit_is_compiled_with_the_outer_one():
    @jdnn.jit
    def inner(w, x):
        return jax.lax.conv_general_dilated(x, w, (1,), "SAME")

    w, x = normal((16, 16, 3), (1, 16, 20))
    outer = jdnn.jit(lambda w, x: jnp.tanh(inner(w, x)))
    packed = jdnn.convert(outer, w, x, dtype="int8")
    assert is_tensor(packed) and operations(outer, packed, x) == {"convolution": 1}
    assert_close(outer(packed, x), np.tanh(inner(jdnn.dequantize(packed), x)))


def test_frozen_weights_come_back_as_they_went_in():
    def apply(params, x):
        return layer(x, params["frozen"]) @ params["trained"]

    labels = {"frozen": "frozen", "trained": "trained"}
    optimizer = optax.multi_transform({"frozen": optax.set_to_zero(), "trained": optax.sgd(0.1)}, labels)

    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(lambda p: apply(p, x).var())(params), state)
        return optax.apply_updates(params, updates), state

    frozen = jdnn.prepack(W, "int8")
    f, traces = counted(step)
    fast, state = jdnn.jit(f, donate_argnums=0), optimizer.init({"frozen": W, "trained": W})
    params, plain = {"frozen": jax.tree.map(jnp.copy, frozen), "trained": jnp.array(W)}, {"trained": W}
    plain["frozen"] = jdnn.dequantize(frozen)
    for _ in range(3):
        params, plain = fast(params, state, X)[0], jax.jit(step)(plain, state, X)[0]
    assert len(traces) == 1 and params["frozen"].format == frozen.format
    assert_close(params, plain)
    assert "unpack" not in operations(fast, params, state, X)
    assert_close(jdnn.jit(lambda w: (w.T, w.astype("bfloat16")))(frozen)[0], plain["frozen"].T)


def test_nnx_objects_are_updated(nnx):
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: model(x).var(0).std())(model)
        optimizer.update(model, gradients)
        return loss

    def trained(jit):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.2, rngs=rngs))
        optimizer, jitted = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), jit(step, donate_argnums=(0, 1))
        losses = [jitted(model, optimizer, X) for _ in range(3)]
        return losses, nnx.state(model, nnx.BatchStat), model.layers[0].kernel[...], (jitted, model, optimizer)

    *got, (jitted, model, optimizer) = trained(functools.partial(jdnn.jit, compiler_options={"xla_dump_to": ""}))
    assert_close(got, trained(nnx.jit)[:3], 1e-4)
    assert (
        operations(jdnn.jit(step), model, optimizer, X)["matmul"] == 2
    )  # with the gradient, which only the update reads
    assert jitted.lower(model, optimizer, X).compile()(model, optimizer, X).shape == () and optimizer.step[...] == 4


def test_an_nnx_model_can_be_made_and_called(nnx):
    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, x, negate=False):
            self.calls[...] += 1
            return self.second(self.first(-x if negate else x))

    model = jdnn.jit(Tied)()
    assert model.first is model.second
    for fast in (jdnn.jit(model, static_argnums=1), jdnn.jit(model.__call__, static_argnames="negate")):
        fast(X, True)
        model.first.kernel[...] *= 2
        assert_close(fast(X, True), model(-X))
    assert model.calls[...] == 6


def test_equinox_modules_keep_their_functions_and_numbers():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Sequential([eqx.nn.MLP(64, 64, 64, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5)])

    def step(model, x, key):
        gradients = eqx.filter_grad(lambda model: jax.vmap(functools.partial(model, key=key))(x).var())(model)
        return eqx.apply_updates(model, jax.tree.map(jnp.negative, gradients))

    f, traces = counted(step)
    got = want = model
    for _ in range(2):
        got, want = (
            jit(g)(m, X, jax.random.key(1)) for jit, g, m in ((jdnn.jit, f, got), (eqx.filter_jit, step, want))
        )
    assert len(traces) == 1 and got.layers[1] == model.layers[1] and type(got.layers[1].p) is float
    assert_close(*(eqx.filter(m, eqx.is_array) for m in (got, want)))
    frozen = eqx.nn.inference_mode(got)
    assert_close(jdnn.jit(frozen)(X[0]), frozen(X[0]))
    assert_close(jdnn.jit(lambda model, x: model(x))(frozen.layers[1], X), X)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_what_was_written_for_filter_jit():
    eqx = pytest.importorskip("equinox")
    linear = eqx.nn.Linear(64, 64, key=jax.random.key(0))
    fast = jdnn.jit(lambda model, x, n, negate: model(-x if negate else x)[:n], donate="all-except-first")
    for n, negate in [(3, True), (5, False)]:
        assert_close(fast(linear, jnp.array(X[0]), n, negate), linear(-X[0] if negate else X[0])[:n])
    jdnn.jit(lambda model, x: model(x), donate="all-except-first")(linear, x := jnp.array(X[0]))
    assert x.is_deleted() and not linear.weight.is_deleted()
    got, want = (eqx.filter_grad(lambda model: model(X[0]).var())(m) for m in (jdnn.jit(linear), linear))
    assert_close(got, want)
    assert_close(jax.export.export(jdnn.jit(linear))(X[0]).call(X[0]), linear(X[0]))


def test_what_was_written_for_jax_jit_with_nnx(nnx):
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    graph, state = nnx.split(model)

    def step(state):
        own = nnx.merge(graph, state)
        own.bias[...] += 1
        return nnx.state(own)

    shardings = jax.tree.map(lambda x: x.sharding, state)
    assert jdnn.jit(step, in_shardings=(shardings,))(state)["bias"][0] == 1 and state["bias"][0] == model.bias[0] == 0
    assert_close(jax.vmap(jdnn.jit(model))(X), model(X))
    assert_close(jdnn.jit(lambda x: jdnn.jit(lambda m, x: m(x))(model, x))(X), model(X))
    assert_close(jdnn.jit(lambda m: m(X), in_shardings=(jax.tree.map(lambda x: x.sharding, model),))(model), model(X))
    assert_close(jax.export.export(jdnn.jit(model))(X).call(X), model(X))


def test_a_partial_keeps_its_constants():
    assert_close(jdnn.jit(jax.tree_util.Partial(lambda w, n, x: x @ w[:, :n], W, 2))(X), X @ W[:, :2])
