"""`dot_product_attention` against float64 NumPy, and under each transformation against `jax.nn`'s."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jdnn
from jdnn.kernels.llvm.runtime import host
from tests import fuzz
from tests.support import llvm_hosts
from tests.support.attention import Case, assert_close, reference

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="attention is left to XLA on a GPU")

CASES = {
    "blocks of rows and keys": Case(530, 530, 8, is_causal=True),
    "tails": Case(13, 37, 13, 2, 2, 3, value_features=7, bias="nts", mask="bts", backward=True),
    "pairs": Case(25, 70, 24, group=3, dtype="bfloat16", bias="s", window=(20, 3), backward=True),
    "wild lengths": Case(20, 40, 8, 3, query_lengths=(9, 2**31 - 1, -1), key_lengths=(-(2**31), 47, 5), backward=True),
    "rows in parts": Case(200, 150, 40, window=(30, -2), backward=True),
    "a cache in parts": Case(1, 1100, 64, 3, group=4, key_lengths=(1000, 0, 3)),
    "a narrow cache": Case(2, 75, 20, key_heads=2, group=4, dtype="float16", mask="s"),
}
(Q, K, V, BIAS), _, D_OUT = Case(10, 12, 8, batch=2, key_heads=2, group=2, bias="nts").arguments()


@pytest.fixture
def on_cpu(implementation):
    with mock.patch.object(host, "machine", return_value=dataclasses.replace(host.machine(), threads=4)):
        yield implementation


def only_cpu(test):
    names = ["xla", *(f"llvm-{name}" for name in host.runnable())]
    return pytest.mark.parametrize("implementation", names, indirect=True)(test)


@only_cpu
@pytest.mark.rotating
@pytest.mark.parametrize("name", CASES)
def test_case(name, on_cpu):
    fuzz.check(CASES[name].build(), on_cpu, xla=False)


@pytest.mark.parametrize("name", ["tails", "wild lengths", "a narrow cache"])
def test_no_buffer_is_left(name):
    with llvm_hosts.guard_pages():
        fuzz.check(CASES[name].build(), "llvm", xla=False)


def test_bfloat16_pairs_on_every_host():
    with llvm_hosts.using("avx512_bf16"):
        case = CASES["pairs"].build()
        assert all(" bf16," in decision.tiles for decision in jdnn.explain(case.fn, *case.args))
        fuzz.check(case, "llvm", xla=False)


def test_the_reference_is_that_of_jax_nn():
    for name in ("wild lengths", "rows in parts"):
        arrays, options, _ = CASES[name].arguments()
        fn = jax.jit(functools.partial(jax.nn.dot_product_attention, **options, return_residual=True))
        for got, expected in zip(fn(*arrays), reference(*arrays, **options), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("queries", [1, 9])
def test_extreme_scores(queries, forced):
    """Large ones in different blocks; a block of minus infinity; a bias below that of hidden keys; NaN."""
    (q, k, v), _, _ = Case(queries, 600, 8, batch=4).arguments()
    bias = np.zeros((4, 1, 1, 600), np.float32)
    bias[0, ..., 3], bias[0, ..., 550] = -1e4, 1e4
    bias[1, ..., :400] = -np.inf
    bias[2] = np.finfo(np.float32).min
    q[3, 0, 0, 0] = np.nan
    lengths = np.full(4, 590, np.int32)
    got = np.asarray(jax.jit(jdnn.dot_product_attention)(q, k, v, bias, key_value_seq_lengths=lengths))
    expected, _ = reference(q, k, v, bias, key_value_seq_lengths=lengths)
    assert np.array_equal(np.isnan(got), np.isnan(expected))
    assert_close(np.nan_to_num(got), np.nan_to_num(expected))


def test_a_layer_of_a_cache_is_read_in_place_and_only_up_to_its_length():
    (q, k, v), _, _ = Case(1, 512, 32, key_heads=2, group=3).arguments()
    stacks = [np.full((3, 2, 512, 32), np.nan, np.float32) for _ in "kv"]
    for stack, x in zip(stacks, (k, v), strict=True):
        stack[1, :, :77] = x[0, :77].swapaxes(0, 1)

    def step(q, stacks, layer, length):
        k, v = (jdnn.Tensor(stack)[layer].transpose((1, 0, 2)) for stack in stacks)
        return jdnn.dot_product_attention(q, k, v, key_value_seq_lengths=length[None], implementation="llvm")

    compiled = jax.jit(step).lower(q[0], stacks, 1, 77).compile()
    assert_close(compiled(q[0], stacks, 1, 77), reference(q, k[:, :77], v[:, :77])[0][0])
    assert compiled.memory_analysis().temp_size_in_bytes < stacks[0][0].nbytes / 2


def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 8), jnp.float32)
        fn = jax.grad(lambda *x: jdnn.dot_product_attention(*x, is_causal=True).sum(), (0, 1, 2))
        return jax.jit(fn).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(20480) <= 10 * temporary_bytes(2048)


def _gradient(f):
    return jax.grad(lambda *x: jnp.sin(f(*x)).sum(), (0, 1, 2, 3))


def _from_stack(f):
    def layers(q, k, v, bias):
        k, v = (jnp.stack([x, 2 * x]).swapaxes(2, 3) for x in (k, v))
        pick = (lambda x: x) if f.func is jax.nn.dot_product_attention else jdnn.Tensor

        def one(q, i):
            return f(q, *(pick(x)[i].transpose((0, 2, 1, 3)) for x in (k, v)), bias)

        return jax.vmap(one, (None, 0))(q, jnp.arange(2)) + jax.vmap(one, (0, None))(q[None], 1)

    return _gradient(layers)


TRANSFORMATIONS = {
    "jvp": lambda f: lambda *x: jax.jvp(f, x, x),
    "vmap of grad": lambda f: lambda q, *x: jax.vmap(_gradient(f), (1, None, None, None))(jnp.stack([q, -q], 1), *x),
    "grad of vmap": lambda f: _gradient(lambda q, k, v, b: jax.vmap(lambda k: f(q, k, v, b))(jnp.stack([k, v]))),
    "grad twice": lambda f: _gradient(lambda *x: _gradient(f)(*x)[1]),
    "transposed twice": lambda f: lambda *x: jax.linear_transpose(jax.vjp(f, *x)[1], D_OUT)(x),
    "checkpoint in scan": lambda f: _gradient(
        lambda q, *x: jax.lax.scan(jax.checkpoint(lambda q, _: (f(q, *x), None)), q, length=2)[0]
    ),
    "layers": _from_stack,
    "traced scale": lambda f: _gradient(lambda q, k, v, b: f(q, k, v, scale=b[0, 0, 0, 0])),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.quick] * ("of" in n)) for n in TRANSFORMATIONS])
def test_transformation(name):
    def results(f, **options):
        fn = TRANSFORMATIONS[name](functools.partial(f, is_causal=True, **options))
        return jax.tree.leaves(jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})(Q, K, V, BIAS))

    expected = results(jax.nn.dot_product_attention)
    for got, wanted in zip(results(jdnn.dot_product_attention, implementation="llvm"), expected, strict=True):
        assert_close(got, np.asarray(wanted))


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["explicit", "manual"])
def test_devices_share_the_batch_and_the_heads(kind):
    mesh, spec = jax.make_mesh((2, 2), ("b", "n"), (AxisType.Explicit,) * 2), jax.P("b", None, "n")
    fn = functools.partial(jdnn.dot_product_attention, implementation="llvm")
    if kind == "manual":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=(spec, spec, spec, jax.P(None, "n")), out_specs=spec)
    q, k, v, d_out = jax.device_put((Q, K, V, D_OUT), NamedSharding(mesh, spec))
    bias = jax.device_put(BIAS, NamedSharding(mesh, jax.P(None, "n")))
    with jax.set_mesh(mesh):
        gradients = jax.jit(lambda d_out, *x: jax.vjp(fn, *x)[1](d_out))(d_out, q, k, v, bias)
    assert gradients[0].sharding.is_equivalent_to(q.sharding, 4)
    for got, expected in zip(gradients, reference(Q, K, V, BIAS, d_out=D_OUT), strict=True):
        assert_close(got, expected)


def test_export_with_a_symbolic_length():
    outlines = jax.export.symbolic_args_specs((Q, K, V), ["b, t, ...", "b, s, ...", "b, s, ..."])
    exported = jax.export.export(jax.jit(functools.partial(jdnn.dot_product_attention, is_causal=True)))(*outlines)
    assert_close(exported.call(Q, K, V), reference(Q, K, V, is_causal=True)[0])


def test_eagerly_and_with_empty_axes():
    out, residual = jdnn.dot_product_attention(Q[0], K[0], V[0], return_residual=True)
    for got, expected in zip((out, residual), reference(Q, K, V), strict=True):
        assert_close(got, expected[0])
    assert jdnn.dot_product_attention(Q[:, :0], K, V).shape == (2, 0, 4, 8)
    assert not jdnn.dot_product_attention(Q, K[:, :0], V[:, :0]).any()


ERRORS = {
    r"query must be \[batch, length, heads, features\]": {"query": Q[0, 0]},
    "key must have the query's type float32, got float16": {"key": K.astype(np.float16)},
    "key must have the batch and the features": {"key": K[..., :4]},
    "value must have the batch, length and heads": {"value": V[:, 1:]},
    "the heads of key must divide the query's 3": {"query": Q[:, :, :3]},
    r"bias must broadcast to .* \(2, 4, 10, 12\)": {"bias": BIAS[..., :5]},
    "mask must be booleans": {"mask": BIAS},
    "key_value_seq_lengths must have one length for each": {"key_value_seq_lengths": np.ones(3, np.int32)},
    "local_window_size must be one or two integers": {"local_window_size": (1, 2, 3)},
    "implementation='interpret' cannot run": {"implementation": "interpret"},
}


@pytest.mark.parametrize("message", ERRORS)
def test_error(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        jdnn.dot_product_attention(**{"query": Q, "key": K, "value": V} | ERRORS[message])
