"""`ragged_dot`, and `jax.vmap` over an index into a stack."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jdnn
from jdnn import post
from tests import fuzz
from tests.support import llvm_hosts, problems
from tests.support.cases import Of
from tests.support.experts import Experts, groups_of_rows

EVERY_RANGE = (1, 0, 2, 3, 5, 9, 13, 0, 70)
INT4 = {"tag": "any", "scale": (1, 32, 1)}

CASES = {
    "no rows, and no expert": Experts(Of((4, 5)), Of((3, 5, 3)), routing=(0, 3, 0), grad=True),
    "int4 by int8": Experts(Of((19, 64)), Of((3, 64, 24), "s4", **INT4), routing=(1, 14, 3), activations="int8"),
    "exact integers": Experts(
        Of((4, 33), "u8", zero_point=()), Of((2, 33, 9), "s8", "any"), Of((2, 9), "s32"), out_type="s32", routing=(2, 1)
    ),
    "post-ops": Experts(
        Of((2, 16), "bf16"),
        Of((3, 16, 20), "f8_e4m3", "any", (1, -1, 1)),
        Of((3, 20)),
        post_ops=(("logistic",), ("mul", Of((2, 20)))),
        out_type="bf16",
        routing=(0, 0, 1),
    ),
}

rng = np.random.default_rng(0)
X, W = (rng.standard_normal(shape, np.float32) for shape in ((2, 2, 8), (2, 3, 8, 4)))
SIZES = np.int32([[1, 0, 1], [0, 1, 0]])


def plain(x, w, sizes):
    """The product in plain JAX, with a copy of its layer for each row."""
    groups = (jnp.cumsum(sizes)[None] <= jnp.arange(len(x))[:, None]).sum(1)
    return jnp.einsum("mk,mkn->mn", x, w.at[groups].get(mode="fill", fill_value=0))


def in_numpy(x, w, sizes):
    padded = np.concatenate([np.float64(w), np.zeros_like(w[:1])])
    return np.einsum("mk,mkn->mn", np.float64(x), padded[groups_of_rows(sizes, len(x))])


def close(got, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), got, expected)


@pytest.mark.rotating
@pytest.mark.parametrize("name", CASES)
def test_case(name, implementation):
    fuzz.check(CASES[name].build(np.random.default_rng(0)), implementation, xla=False)


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("seed", range(30))
def test_random_problem(seed, implementation):
    case = fuzz.problem(seed, implementation, (problems.RAGGED,))
    print(case.description)
    fuzz.check(case, implementation, xla=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights, options",
    [
        (Of((9, 1100, 70), tag="any"), {"grad": True}),
        (Of((9, 1088, 150), "s4", **INT4), {}),
        (Of((9, 1088, 150), "u4", zero_point=(1, 32, 1), **INT4), {"activations": "int8"}),
    ],
)
def test_groups_of_every_range_of_sizes(weights, options, implementation):
    sizes = (*EVERY_RANGE[:-1], 300)
    description = Experts(Of((sum(sizes) + 2, weights.shape[1])), weights, routing=sizes, **options)
    fuzz.check(description.build(np.random.default_rng(0)), implementation, xla=False)


def test_no_sizes_reach_outside_a_buffer():
    x, w = rng.standard_normal((7, 9), np.float32), rng.standard_normal((3, 9, 5), np.float32)

    @jax.jit
    def both(sizes):
        y, pull_back = jax.vjp(lambda w: jdnn.ragged_dot(x, w, sizes, implementation="llvm"), w)
        return y, pull_back(jnp.ones_like(y))[0]

    with llvm_hosts.guard_pages():
        for sizes in rng.choice([-(2**31), -1, 0, 1, 2, 3, 6, 7, 8, 2**30, 2**31 - 1], (150, 3)).astype(np.int32):
            sums = np.stack([x[groups_of_rows(sizes, 7) == group].sum(0) for group in range(3)])
            close(both(sizes), (in_numpy(x, w, sizes), np.repeat(sums[..., None], 5, 2)))


@pytest.mark.parametrize("name", ["xla", "llvm", "interpret"])
def test_a_nan_stays_in_its_own_group(name):
    x, w, sizes = np.ones((3, 4), np.float32), np.ones((3, 4, 2), np.float32), jnp.int32([1, 0, 1])
    x[[0, 2]], w[1] = np.nan, np.nan
    y, pull_back = jax.vjp(lambda w: jdnn.ragged_dot(x, w, sizes, implementation=name), w)
    np.testing.assert_array_equal(y[:, 0], [np.nan, 4, 0])
    np.testing.assert_array_equal(pull_back(jnp.asarray(x[:, :2]))[0][:, 0, 0], [np.nan, 0, 1])


@pytest.mark.quick
def test_derivatives_of_derivatives(forced):
    def twice(product):
        def loss(x, w):
            return jnp.sin(product(x, w, SIZES[0])).sum()

        def slope(x, w):
            return sum(jnp.square(g).sum() for g in jax.grad(jax.checkpoint(loss), (0, 1))(x, w))

        return jax.jit(lambda *args: (jax.grad(slope, (0, 1))(*args), jax.jvp(loss, args, args)))(X[0], W[0])

    close(twice(jdnn.ragged_dot), twice(plain))


@pytest.mark.parametrize("axes", [(0, None, None), (None, None, 0), (0, 0, 0), (None, 0, None)])
def test_vmap(axes, strict):
    args = [x if axis == 0 else x[0] for x, axis in zip((X, W, SIZES), axes, strict=True)]

    def ours(x, w, sizes):
        return jdnn.ragged_dot(x, w, sizes, post_ops=[post.mul(x[:, :4])], implementation="llvm")

    def mapped(product):
        both = jax.value_and_grad(lambda *args: jnp.sin(product(*args)).sum(), (0, 1))
        return jax.jit(jax.vmap(both, axes))(*args)

    close(mapped(ours), mapped(lambda x, w, sizes: plain(x, w, sizes) * x[:, :4]))


@pytest.mark.quick
@pytest.mark.parametrize("layer", [lambda x, w: x @ w, lambda x, w: w.T @ x])
def test_vmap_over_an_index_reads_the_stack_in_place(layer):
    w = rng.standard_normal((5, 64, 128), np.float32)
    x, chosen = rng.standard_normal((2, 64), np.float32), np.int32([[4, 0], [-1, 2]])
    fn = jax.jit(jax.vmap(jax.vmap(lambda x, w, i: layer(x, w[i]), (None, None, 0)), (0, None, 0)))
    args = x, jdnn.prepack(w), chosen
    assert [(d.operation, d.implementation) for d in jdnn.explain(fn, *args, platform="cpu")] == [
        ("ragged_dot", "llvm")
    ]
    compiled = fn.lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w[0].nbytes
    close(compiled(*args), np.einsum("tk,tekn->ten", np.float64(x), w[chosen]))


def test_a_layer_of_quantized_experts_is_read_in_place():
    stack, x = jdnn.prepack(rng.standard_normal((3, 2, 64, 128), np.float32), "int8"), np.ones((1, 64), np.float32)
    fn = jax.jit(lambda stack, i, sizes: jdnn.ragged_dot(x, stack[i], sizes))
    compiled = fn.lower(stack, 1, np.int32([0, 1])).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 128
    close(compiled(stack, 1, np.int32([0, 1])), x @ np.float64(jdnn.dequantize(stack))[1, 1])


@pytest.mark.quick
def test_meshes(forced):
    def gradients(product, x, w, sizes):
        return jax.value_and_grad(lambda x, w: jnp.sin(product(x, w, sizes)).sum(), (0, 1))(x, w)

    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        x, w = jax.device_put(X[0], P("a")), jax.device_put(W[0], P(None, None, "b"))
        found = jax.jit(functools.partial(gradients, jdnn.ragged_dot))(x, w, SIZES[0])
        assert [jax.typeof(g).sharding for g in found[1]] == [jax.typeof(x).sharding, jax.typeof(w).sharding]
        flat = [jax.device_put(a.reshape(-1, *a.shape[2:]), P("a")) for a in (X, W, SIZES)]
        by_expert = jax.jit(jax.shard_map(jdnn.ragged_dot, out_specs=P("a")))(*flat)
        mapped = jax.jit(jax.vmap(jdnn.ragged_dot))(*jax.device_put((X, W, SIZES), P("a")))
        assert jax.typeof(mapped).sharding.spec == P("a", None, None)
    close(found, gradients(plain, X[0], jnp.asarray(W[0]), SIZES[0]))
    expected = np.stack(list(map(in_numpy, X, W, SIZES)))
    close((by_expert, mapped), (expected.reshape(4, 4), expected))


@pytest.mark.quick
def test_export_with_any_number_of_rows():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 8"), np.float32)
    exported = jax.export.export(jax.jit(jdnn.ragged_dot))(rows, W[0], SIZES[0])
    x, sizes = rng.standard_normal((300, 8), np.float32), np.int32([270, 0, 20])
    close(jax.export.deserialize(exported.serialize()).call(x, W[0], sizes), in_numpy(x, W[0], sizes))


@pytest.mark.parametrize("m, k, n", [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_axes(m, k, n):
    x, w = jnp.ones((m, k)), jnp.ones((2, k, n))
    y, pull_back = jax.vjp(jax.jit(lambda x, w: jdnn.ragged_dot(x, w, [0, m], post_ops=[post.add(1.0)])), x, w)
    close((y, *pull_back(y)), (np.ones((m, n)), np.zeros(x.shape), np.zeros(w.shape)))


@pytest.mark.parametrize(
    "message, changes",
    {
        r"lhs must have the two axes .* got shape \(2, 2, 8\)": {"lhs": X},
        r"rhs must be \[G, 8, N\] .* got shape \(3, 4, 8\)": {"rhs": W[0].swapaxes(1, 2)},
        r"group_sizes must be integers, got float32": {"group_sizes": np.ones(3, np.float32)},
        r"group_sizes must be an array, or a list of integers": {"group_sizes": [1, 0.5, 0]},
        r"group_sizes must have one size for each of the 3 layers .* \(2,\)": {"group_sizes": [1, 1]},
        r"group_sizes must not be negative, .* got \[ 2 -1  0\]": {"group_sizes": [2, -1, 0]},
        r"more than the 2 rows, got \[1 1 1\]": {"group_sizes": [1, 1, 1]},
        r"bias must broadcast to \[G, N\] = \(3, 4\), got shape \(2, 4\)": {"bias": X[0, :, :4]},
        r"preferred_element_type must be .* got int4": {"preferred_element_type": "int4"},
        r"group_offset must be None": {"group_offset": np.int32([1])},
    }.items(),
)
def test_bad_arguments(message, changes):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        jdnn.ragged_dot(**{"lhs": X[0], "rhs": W[0], "group_sizes": SIZES[0]} | changes)


def test_the_arguments_are_those_of_lax():
    args = X[0].astype(jnp.bfloat16), W[0].astype(jnp.bfloat16), SIZES[1], "highest", np.float32
    close(jdnn.ragged_dot(*args), lax.ragged_dot(*args))
