"""Auto mesh axes keep the kernels, with no more communication than plain JAX has."""

import contextlib
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.experimental import serialize_executable

import jdnn
from jdnn.kernels.llvm.plan.isa import Machine
from jdnn.kernels.llvm.runtime import host
from tests.support.programs import assert_close, collectives, normal, on_cpu, unpacked

pytestmark = [on_cpu, pytest.mark.quick]


def placed(x, spec, shape=(4, 1)):
    mesh = jax.make_mesh(shape, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    return jax.device_put(x, jdnn.partition_specs(x, jax.NamedSharding(mesh, spec)))


def kernels(compiled):
    return len(re.findall(r'custom_call_target="[^"]*jdnn', compiled.as_text()))


def transformer(params, x):
    h = jax.nn.standardize(x) * params["gain"]
    q, k, v = (jnp.einsum("btd,dhk->bthk", h, params[name]) for name in "qkv")
    x = x + jnp.einsum("bthk,hkd->btd", jax.nn.dot_product_attention(q, k, v, is_causal=True), params["out"])
    return x + jax.nn.gelu(x @ params["up"] + params["bias"]) @ params["down"]


def convolutional(params, x):
    x = lax.conv_general_dilated(x, params["filter"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    x = jax.nn.relu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * params["gain"])
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


SHAPES = {"gain": (64,), "out": (4, 16, 64), "up": (64, 256), "bias": (256,), "down": (256, 64)}
SHAPES |= dict.fromkeys("qkv", (64, 4, 16))
PARAMS = {name: x / 4 for name, x in zip(SHAPES, normal(*SHAPES.values()), strict=True)}
MEGATRON = {**dict.fromkeys("qkv", P(None, "model")), "out": P("model"), "up": P(None, "model"), "down": P("model")}
X, IMAGES, FILTER = normal((4, 32, 64), (8, 8, 8, 16), (3, 3, 16, 64))
MODELS = {transformer: (PARAMS, X), convolutional: ({"filter": FILTER, "gain": PARAMS["gain"]}, IMAGES)}


def step(model):
    return jax.value_and_grad(lambda params, x: jnp.sin(model(params, x)).mean())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("is_set", [False, True])
def test_a_data_parallel_step_has_every_kernel_and_gathers_nothing(model, is_set):
    params, x = MODELS[model]
    split = placed(x, P("data"))
    with jdnn.config(implementation="llvm"):
        alone = jdnn.jit(step(model)).lower(params, x).compile()
        with jax.set_mesh(split.sharding.mesh) if is_set else contextlib.nullcontext():
            compiled = jdnn.jit(step(model)).lower(params, split).compile()
    assert kernels(compiled) >= kernels(alone) and collectives(compiled) == {"all-reduce"}
    assert_close(compiled(params, split), jax.jit(step(model))(params, x), 1e-4)


@pytest.mark.parametrize(
    "options", [None, {"dtype": "int4", "group_size": 16}, {"dtype": "int8", "activations": "int8"}]
)
def test_tensor_parallel_layers_gather_nothing(options):
    params = PARAMS if options is None else jax.jit(lambda p: jdnn.convert(transformer, p, X, **options))(PARAMS)
    split = {name: placed(x, MEGATRON.get(name, P()), (2, 2)) for name, x in params.items()}
    arguments = split, placed(X, P("data"), (2, 2))
    compiled = jdnn.jit(transformer).lower(*arguments).compile()
    assert kernels(compiled) >= 7 and collectives(compiled) == {"all-reduce"}
    narrows = options and "activations" in options
    want = jdnn.jit(transformer)(params, X) if narrows else jax.jit(transformer)(unpacked(params), X)
    assert_close(compiled(*arguments), want, 2e-3 if narrows else 1e-5)  # a code may round the other way


@pytest.mark.parametrize("spec", [P(None, "data"), P(None, None, "data"), P(("model", "data")), P()], ids=str)
def test_any_other_split_gives_the_same_values(spec):
    x = placed(X, spec, (2, 2))
    assert_close(jdnn.jit(step(transformer))(PARAMS, x), jax.jit(step(transformer))(PARAMS, X), 1e-4)


def test_shardings_that_only_jit_knows_and_a_batch_that_does_not_divide():
    rows = placed(X, P("data")).sharding
    compiled = jdnn.jit(lambda x, w: jnp.tanh(x[:3] @ w), in_shardings=(rows, None)).lower(X, PARAMS["up"]).compile()
    assert kernels(compiled) == 1
    assert_close(compiled(X, PARAMS["up"]), jnp.tanh(X[:3] @ PARAMS["up"]))


def test_devices_share_the_cores(monkeypatch):
    monkeypatch.setattr(host, "machine", lambda: Machine(8))
    plans, plan = [], jdnn.kernels.llvm.plan
    monkeypatch.setattr(jdnn.kernels.llvm, "plan", lambda problem: plans.append(plan(problem)) or plans[-1])
    x, w = normal((1024, 512), (512, 512))
    for rows, workers in ((x, 8), (placed(x, P("data")), 2)):
        jax.jit(jdnn.matmul).lower(rows, w).compile()
        assert plans[-1].tiles.workers == workers


def test_calls_that_differ_only_in_their_kernels_lower_to_different_programs():
    """Else JAX's persistent cache would take one for the other."""

    def text(post_op):
        lowered = jax.jit(lambda x: jdnn.matmul(x, PARAMS["up"], post_ops=[post_op])).lower(placed(X, P("data")))
        return re.sub(r'backend_config = "\d+"', "", lowered.as_text())

    assert text(jdnn.post.relu()) == text(jdnn.post.relu()) != text(jdnn.post.tanh())


def test_a_partitioned_executable_can_be_serialized():
    x = placed(X, P("data"))
    compiled = jdnn.jit(lambda x: jnp.tanh(x @ PARAMS["up"])).lower(x).compile()
    loaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))
    assert kernels(compiled) == 1
    assert_close(loaded(x), jnp.tanh(X @ PARAMS["up"]))
