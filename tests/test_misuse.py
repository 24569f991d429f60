"""Converted weights that are given to a model without jdnn raise an error that names the cure."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jdnn
from tests.support.programs import assert_close, is_tensor, normal, unpacked

X, W, IMAGES = map(jnp.asarray, normal((4, 32), (32, 24), (1, 4, 4, 8)))
ROWS, KEY = jnp.arange(3), jax.random.key(0)
CURE = "converted weights are arrays only to a function that is called through `jdnn.jit`"


def traced(fn):
    return jax.jit(fn).trace


RUNS = {"eager": lambda fn: fn, "jit": traced}
USES = {
    "dot": lambda w: jnp.dot(X, w),
    "einsum": lambda w: jnp.einsum("ab,bc", X, w),
    "dot_general": lambda w: lax.dot_general(X, w, (((1,), (0,)), ((), ()))),
    "convolution": lambda w: lax.conv_general_dilated(X, w, (), "VALID", dimension_numbers=("NC", "IO", "NC")),
    "asarray": jnp.asarray,
    "astype": lambda w: jnp.dot(X, w.astype(jnp.float16)),
    "take": lambda w: jnp.take(w, ROWS, 0),
    "rows": lambda w: w[ROWS],
    "ellipsis": lambda w: w[...],
    "slice of a stack": lambda w: jax.tree.map(lambda leaf: leaf[None], w)[:, :8],
    "reshape": lambda w: w.reshape(-1),
    "transpose": lambda w: w.transpose(1, 0),
    "scaled": lambda w: w * 2,
    "added": lambda w: W + w,
}


@functools.cache
def weights(dtype):
    return jdnn.prepack(W, dtype)


@pytest.mark.quick
@pytest.mark.parametrize("use", USES)
def test_an_array_operation_names_the_cure(use):
    for dtype, run in (("int8", RUNS["eager"]), ("int8", traced), ("float32", traced)):
        with pytest.raises((TypeError, IndexError, AttributeError), match=CURE):
            run(USES[use])(weights(dtype))


@pytest.mark.quick
def test_what_a_tensor_can_do_still_works():
    t = weights("float32")
    assert_close((X @ t, np.asarray(X) @ t, t.T @ X.T, np.asarray(t)), (X @ W, X @ W, W.T @ X.T, W))
    assert jnp.zeros_like(t).shape == jnp.shape(t) == W.shape
    assert not hasattr(t, "reshape") and type(pickle.loads(pickle.dumps(t))) is jdnn.Tensor


def linen(layer, x):
    module = layer(pytest.importorskip("flax.linen"))
    return (lambda params: module.apply(params, x)), module.init(KEY, x)


def nnx(layer, x):
    nnx = pytest.importorskip("flax.nnx")
    graph, state = nnx.split(layer(nnx, rngs=nnx.Rngs(0)))
    return (lambda state: nnx.merge(graph, state)(x)), state


def equinox(layer, x):
    return (lambda model: model(x)), layer(pytest.importorskip("equinox").nn)


def haiku(layer, x):
    hk = pytest.importorskip("haiku")
    model = hk.transform(lambda: layer(hk)(x))
    return (lambda params: model.apply(params, None)), model.init(KEY)


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 32}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.FlaxBertModel(config, _do_init=False)
    params = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), model.params_shape_tree)
    return (lambda params: model(ROWS[None], params=params)[0]), params


def boxed(nn):
    return nn.Dense(24, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, None)))


MODELS = {
    "linen dense": lambda: linen(lambda nn: nn.Dense(24), X),
    "linen partitioned": lambda: linen(boxed, X),
    "linen conv": lambda: linen(lambda nn: nn.Conv(24, (3, 3)), IMAGES),
    "linen embed": lambda: linen(lambda nn: nn.Embed(32, 24), ROWS),
    "nnx linear": lambda: nnx(lambda nnx, **rngs: nnx.Linear(32, 24, **rngs), X),
    "nnx conv": lambda: nnx(lambda nnx, **rngs: nnx.Conv(8, 24, (3, 3), **rngs), IMAGES),
    "nnx embed": lambda: nnx(lambda nnx, **rngs: nnx.Embed(32, 24, **rngs), ROWS),
    "equinox conv": lambda: equinox(lambda nn: nn.Conv2d(8, 24, 3, key=KEY), IMAGES[0].T),
    "equinox embedding": lambda: equinox(lambda nn: nn.Embedding(32, 24, key=KEY), ROWS[1]),
    "haiku linear": lambda: haiku(lambda hk: hk.Linear(24), X),
    "haiku conv": lambda: haiku(lambda hk: hk.Conv2D(24, 3), IMAGES),
    "haiku embed": lambda: haiku(lambda hk: hk.Embed(32, 24), ROWS),
    "transformers": bert,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_without_jdnn_names_the_cure(name):
    apply, params = MODELS[name]()
    converted = jdnn.convert(apply, params, overrides={"*": "int8"})
    assert any(map(is_tensor, jax.tree.leaves(converted, is_leaf=is_tensor)))
    for run in RUNS.values():
        with pytest.raises((TypeError, IndexError), match=CURE):
            run(apply)(converted)
    assert jdnn.jit(apply).eval_shape(converted).shape == jax.eval_shape(apply, params).shape


def test_a_layer_that_only_uses_the_operator_works():
    apply, model = equinox(lambda nn: nn.Linear(32, 24, key=KEY), X[0])
    converted = jdnn.convert(apply, model, dtype="int8")
    assert_close(apply(converted), apply(unpacked(converted)))


def test_linen_keeps_its_error_for_an_array_of_another_shape():
    apply, _ = linen(lambda nn: nn.Dense(24, use_bias=False), X)
    with pytest.raises(sys.modules["flax.errors"].ScopeParamShapeError):
        apply({"params": {"kernel": W.T}})


def test_linen_may_be_imported_before_jdnn():
    pytest.importorskip("flax")
    program = (
        "import flax.linen as nn, numpy as np, jdnn; x = np.ones((8, 8), 'f');"
        "nn.Dense(8).apply({'params': {'kernel': jdnn.pack(x, 'AB4a4b')}}, x)"
    )
    assert CURE in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
