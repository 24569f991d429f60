"""Sharded functions keep their results' shardings, and gain no collective."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jdnn
from tests.support.programs import assert_close, calls_a_kernel, collectives, normal, on_cpu, unpacked

pytestmark = on_cpu

UP, DOWN, TABLE, X = normal((2, 32, 256), (2, 256, 32), (16, 32), (8, 32))
SPECS = {"up": P(None, None, "model"), "down": P(None, "model"), "table": P()}


def layers(params, x, kind):
    def layer(x, weights):
        hidden = jax.nn.relu(x @ weights[0])
        if kind == "explicit":
            return x + jnp.dot(hidden, weights[1], out_sharding=P("data")) / 16, None
        y = hidden @ weights[1] / 16
        return x + (lax.psum(y, "model") if kind == "manual" else y), None

    return lax.scan(layer, x, (params["up"], params["down"]))[0] @ params["table"].T


@pytest.mark.parametrize(
    "kind, dtype",
    [
        pytest.param("explicit", "int8", marks=pytest.mark.quick),
        ("explicit", None),
        pytest.param("manual", "int8", marks=pytest.mark.quick),
        ("manual", None),
        ("auto", None),
    ],
)
def test_tensor_and_data_parallel_layers(kind, dtype):
    """Floats are also differentiated."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2)
    params = {"up": UP, "down": DOWN, "table": TABLE}
    packed = jdnn.convert(layers, params, X, "auto", dtype=dtype) if dtype else jax.tree.map(jdnn.Tensor, params)

    def f(params, x):
        if kind != "manual":
            return layers(params, x, kind)
        return jax.shard_map(lambda *args: layers(*args, kind), in_specs=(SPECS, P("data")), out_specs=P("data"))(
            params, x
        )

    def run(f, params):
        shardings = {name: jdnn.partition_specs(params[name], NamedSharding(mesh, SPECS[name])) for name in SPECS}
        args = jax.device_put((params, X), (shardings, NamedSharding(mesh, P("data"))))
        with jax.set_mesh(mesh):
            g = f if dtype else jax.value_and_grad(lambda *args: jnp.sin(f(*args)).sum())
            compiled = jax.jit(g).lower(*args).compile()
            assert "unpack" not in {decision.operation for decision in jdnn.explain(g, *args)}
            return compiled(*args), compiled

    (got, fast), (right, plain) = run(jdnn.accelerate(f), packed), run(f, unpacked(packed))
    assert_close(jax.device_get(got), right, 1e-4)
    assert collectives(fast) <= collectives(plain)
    assert calls_a_kernel(fast)
    if dtype:
        assert got.sharding.is_equivalent_to(right.sharding, 2)


def test_constraints_and_jits_shardings_are_kept():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,))
    columns = NamedSharding(mesh, P(None, "model"))
    f = jax.jit(lambda x, w: x @ lax.with_sharding_constraint(w, columns), out_shardings=columns)
    t = jdnn.prepack(UP[0], "int8")
    assert [decision.operation for decision in jdnn.explain(jdnn.accelerate(f), X, t)] == ["matmul"]
    got = jdnn.accelerate(f)(X, t)
    assert got.sharding.is_equivalent_to(columns, 2)
    assert_close(got, X @ np.asarray(unpacked(t)))


def test_a_split_through_blocks_gets_the_values():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,))
    f = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(P(), P(None, "model")), out_specs=P(None, "model"))
    t = jdnn.pack(TABLE.T, "Ba16b")
    assert "through its blocks" in jdnn.explain(jdnn.accelerate(f), X, t)[0].note
    assert_close(jax.jit(jdnn.accelerate(f))(X, t), X @ TABLE.T)
