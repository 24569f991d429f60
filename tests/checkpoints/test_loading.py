"""Any pytree, saved and loaded into a target."""

import collections
import dataclasses

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jdnn
from tests.support.programs import normal, on_cpu

W, B = normal((16, 8), (8,))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def outline(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "dtype") else x, tree)


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert getattr(a, "dtype", None) == getattr(b, "dtype", None) and np.all(a == b)


@jax.tree_util.register_pytree_node_class
class Keyless(collections.UserList):
    def tree_flatten(self):
        return self.data, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(children)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: object
    name: str = dataclasses.field(metadata={"static": True})


def nnx_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind the newest JAX
    rngs = nnx.Rngs(3)
    return nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))


TREES = {
    "optax": lambda: optax.chain(optax.clip(1.0), optax.masked(optax.adam(0.1), {"w": True, "b": False})).init(
        {"w": jdnn.pack(W, "ba"), "b": B}
    ),
    "nnx state": nnx_state,
    "equinox": lambda: eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)),
    "own classes": lambda: collections.OrderedDict(z=Layer(Keyless([W, None, 0.5]), "first"), a=Keyless()),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", TREES)
def test_a_pytree_comes_back_in_its_classes(name, path):
    tree = TREES[name]()
    jdnn.save(path, tree)
    assert_same(jdnn.load(path, like=tree), tree)
    assert_same(jdnn.load(path, like=outline(tree)), tree)


def test_without_a_target_an_object_is_a_dict_of_its_children(path):
    jdnn.save(path, Layer(Keyless([optax.ScaleByAdamState(1, B, None), len]), "first"))
    assert_same(jdnn.load(path), {"w": {0: {"count": 1, "mu": B, "nu": None}, 1: None}})


def test_the_values_are_the_files_and_a_number_stands_for_a_scalar(path):
    fresh = TrainState.create(apply_fn=None, params={"w": W, "tied": W}, tx=optax.identity())
    jdnn.save(path, fresh.replace(step=np.int32(5), params=dict.fromkeys(fresh.params, -W)))
    state = jdnn.load(path, like=fresh)
    assert state.step == 5 and state.params["w"] is state.params["tied"]
    np.testing.assert_array_equal(state.params["w"], -W)
    jdnn.save(path, fresh)
    assert jdnn.load(path, like=jax.eval_shape(lambda: fresh)).step == 0


def test_a_tensor_takes_the_format_of_its_target(path):
    codes = np.arange(128, dtype=np.uint8).reshape(16, 8) % 16
    t = jdnn.as_quantized(codes, W[:2], codes[:1], dtype="uint4", layout="Ab4a")
    like = jax.eval_shape(lambda t: jdnn.prepack(t.T, op="inner_product", activations="int8"), t)
    jdnn.save(path, [t.T, t.T])
    first, second = jdnn.load(path, like=[like, like])
    assert first.format == like.format != t.T.format and first.data is second.data
    np.testing.assert_array_equal(jdnn.dequantize(first).T, (np.float32(codes) - codes[:1]) * W[:2].repeat(8, 0))


@on_cpu
def test_arrays_go_where_the_targets_lie(path):
    mesh, t = jax.make_mesh((2,), ("x",)), jdnn.pack(W, "BA4a4b")
    rows = jax.NamedSharding(mesh, jax.P("x"))
    like = [jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=rows), jax.device_put(W, jax.devices()[1])]
    like.append(jax.device_put(t, jdnn.partition_specs(t, rows)))
    jdnn.save(path, [W, W, t])
    with jax.set_mesh(mesh):
        abstract = jdnn.load(path, like=[jax.eval_shape(lambda x: x, like[0]), W, t])
    for got, target in zip([*jdnn.load(path, like=like), abstract[0]], [*like, like[0]], strict=True):
        assert jax.tree.leaves(got)[0].sharding.is_equivalent_to(jax.tree.leaves(target)[0].sharding, 4)
        np.testing.assert_array_equal(got, W)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": W}, r"keys of the saved tree, got none at like\['more'\]"),
        ({"w": W, "more": [1, None, 2]}, r"got one more at like\['more'\]\[2\]"),
        ({"w": W.T, "more": [1, None]}, r"like\['w'\] must be float32\[16, 8\], as in the file, got float32\[8, 16\]"),
        ({"w": np.float16(W), "more": [1, None]}, "got float16"),
        ({"w": jdnn.Tensor(W), "more": [1, None]}, r"got a Tensor of float32\[16, 8\]"),
        ({"w": W, "more": [B, None]}, "must be a number"),
        ({"w": W, "more": [1, B]}, "must be None"),
        ({"w": W, "more": 1}, r"must be a node with the keys \[0, 1\], as in the file, got a number"),
    ],
)
def test_a_target_that_does_not_fit_is_refused(like, message, path):
    jdnn.save(path, {"w": W, "more": [1, None]})
    with pytest.raises(ValueError, match=message):
        jdnn.load(path, like=like)
