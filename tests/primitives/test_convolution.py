"""Convolutions under JAX's transformations, against `jax.lax`. Small integers keep every sum exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from numpy.testing import assert_array_equal

import jdnn
from tests.support.programs import partly_slow

rng = np.random.default_rng(0)
X, W = (rng.integers(-1, 2, shape).astype(np.float32) for shape in ((4, 4, 6, 5), (8, 4, 3, 2)))


def ours(x, w, groups=1):
    return jdnn.convolution(x, w, strides=(2, 1), padding="SAME", groups=groups)


def theirs(x, w, groups=1):
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", feature_group_count=groups, precision="highest")


def gradients(f):
    return jax.grad(lambda *args: jnp.square(f(*args)).sum() / 2, (0, 1))


def twice(x):
    return jnp.stack([x, x[::-1]])


TRANSFORMATIONS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x[::-1], w[::-1])),
    "grad of grad": lambda f: jax.grad(lambda x, w: sum(map(jnp.vdot, gradients(f)(x, w), (x, w))), (0, 1)),
    "grad of vmap": lambda f: lambda x, w: gradients(jax.vmap(f, (0, None)))(twice(x), w),
    "vmap of grad": lambda f: lambda x, w: jax.vmap(gradients(f))(twice(x), twice(w)),
    "vmap over weights": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, twice(w)),
    "grad of groups": lambda f: lambda x, w: gradients(functools.partial(f, groups=2))(x, w[:, :2]),
    "grad of vmap, depthwise": lambda f: lambda x, w: gradients(
        jax.vmap(functools.partial(f, groups=4)))(twice(x), twice(w[:4, :1])),
    "scan of checkpoint": lambda f: lambda x, w: lax.scan(lambda _, w: (0, jax.checkpoint(f)(x, w)), 0, twice(w)),
}  # fmt: skip


def check(transformed, *args):
    jax.tree.map(assert_array_equal, jax.jit(transformed(ours))(*args), jax.jit(transformed(theirs))(X, W))


@pytest.mark.parametrize(
    "name", partly_slow(TRANSFORMATIONS, ["jvp", "grad of grad", "grad of vmap", "grad of groups"])
)
def test_on_the_kernels(name):
    with jax.default_device(jax.devices("cpu")[0]), jdnn.config(implementation="llvm"):
        check(TRANSFORMATIONS[name], X, W)


@pytest.mark.quick
@pytest.mark.parametrize("name", partly_slow(TRANSFORMATIONS, ["vmap of grad"]))
def test_on_xla(name, strict):
    with jdnn.config(implementation="xla"):
        check(TRANSFORMATIONS[name], X, W)


@pytest.mark.parametrize("layout", partly_slow(["nhwc", "nChw4c"], ["nChw4c"]))
def test_an_epilogue_is_differentiated_in_the_layout_of_its_result(layout):
    bias, gain = np.arange(8, dtype=np.float32) - 3.5, X[:, :1, :3]

    def fused(x, w, bias, gain):
        post_ops = [jdnn.post.relu(), jdnn.post.mul(gain)]
        return jdnn.convolution(x, w, bias, strides=(2, 1), padding="SAME", post_ops=post_ops, out_layout=layout).data

    def plain(x, w, bias, gain):
        return jax.nn.relu(theirs(x, w) + bias[:, None, None]) * gain

    found, expected = (jax.grad(lambda args, f=f: jnp.square(f(*args)).sum()) for f in (fused, plain))
    jax.tree.map(assert_array_equal, jax.jit(found)((X, W, bias, gain)), jax.jit(expected)((X, W, bias, gain)))
    tag = jdnn.Layout.parse(layout).tag
    assert all(f"[4, 8, 3, 5]:{tag}" in d.problem for d in jdnn.explain(found, (X, W, bias, gain)))


@pytest.mark.parametrize(
    "x_spec, w_spec",
    [(jax.P("i"), jax.P()), (jax.P(None, "i"), jax.P(None, "i")), (jax.P(None, None, "i"), jax.P("i"))],
    ids=["images", "summed channels", "rows and output channels"],
)
def test_explicit_axes(x_spec, w_spec):
    expected = jax.jit(gradients(theirs))(X, W)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        found = jax.jit(gradients(ours))(jax.device_put(X, x_spec), jax.device_put(W, w_spec))
    jax.tree.map(assert_array_equal, found, expected)


@pytest.mark.quick
@pytest.mark.parametrize("implementation_name", partly_slow(["xla", "llvm"], ["llvm"]))
def test_shard_map(implementation_name):
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    mapped = jax.shard_map(ours, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
    with jdnn.config(implementation=implementation_name):
        jax.tree.map(assert_array_equal, jax.jit(gradients(mapped))(X, W), gradients(theirs)(X, W))


@pytest.mark.quick
def test_export_with_symbolic_sizes():
    outline = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 2 * h + 2, 5"), X.dtype)
    assert_array_equal(jax.export.export(jax.jit(ours))(outline, W).call(X, W), theirs(X, W))
