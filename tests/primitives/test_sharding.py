"""Many devices: shard_map, Explicit and Auto axes, on four host devices."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jdnn
from jdnn import post
from tests.support.programs import assert_close, calls_a_kernel, collectives, normal, on_cpu

pytestmark = [on_cpu, pytest.mark.usefixtures("strict")]

M, K, N = 8, 64, 32
X, W, B, R = normal((M, K), (K, N), (1, N), (M, N))

# The specs of src, weights and the result.
STRATEGIES = {
    "data": (P("d", None), P(None, None), P("d", None)),
    "column": (P(None, None), P(None, "d"), P(None, "d")),
    "row": (P(None, "d"), P("d", None), P(None, None)),
    "fsdp": (P("d", None), P("d", None), P("d", None)),
}


def line(kind=AxisType.Explicit):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


def grid(*kinds):
    return jax.make_mesh((2, 2), ("d", "m"), axis_types=kinds or (AxisType.Explicit,) * 2)


def put(t, mesh, spec):
    return jax.device_put(t, jdnn.partition_specs(t, NamedSharding(mesh, spec)))


def spec_of(x):
    return jax.typeof(x).sharding.spec


@functools.cache
def weights(kind):
    """The weights, and the values that they stand for."""
    if kind == "plain":
        return W, W
    if kind == "blocked":
        return jdnn.pack(W, "BA4a8b"), W
    t = jdnn.quantize(W, "uint4", group_shape=(8, 1), symmetric=False, layout="BA2a8b")
    return t, np.asarray(jdnn.dequantize(t))


def layer(x, w, b, **options):
    return jdnn.matmul(x, w, b, post_ops=[post.tanh()], **options)


def reference(dense):
    """The layer's result, and the gradients of half its squared norm in src, bias and weights."""
    y = np.tanh(X.astype(np.float64) @ dense + B)
    dz = y * (1 - y * y)
    return y, (dz @ dense.T, dz.sum(0, keepdims=True), X.T @ dz)


def by_hand(strategy, mesh, w):
    """The layer as one writes it with shard_map."""
    src, spec, out = STRATEGIES[strategy]
    specs = jdnn.partition_specs(w, spec)

    def gathered(leaf, spec):
        return jax.lax.all_gather(leaf, "d", axis=tuple(spec).index("d"), tiled=True)

    def local(x, w, b):
        if strategy == "row":
            return jnp.tanh(jax.lax.psum(jdnn.matmul(x, w), "d") + b)
        return layer(x, jax.tree.map(gathered, w, specs) if strategy == "fsdp" else w, b)

    return jax.shard_map(local, mesh=mesh, in_specs=(src, specs, P(None, out[1])), out_specs=out)


@pytest.mark.parametrize("kind", ["plain", "blocked", pytest.param("quantized", marks=pytest.mark.quick)])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mode", ["shard_map", "explicit", "auto"])
def test_training_step(mode, strategy, kind):
    mesh = line(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    (src, spec, out), (w, dense) = STRATEGIES[strategy], weights(kind)
    forward = by_hand(strategy, mesh, w) if mode == "shard_map" else layer
    trained = (0, 1) if kind == "quantized" else (0, 1, 2)

    def loss(x, b, w):
        y = forward(x, w, b)
        return (y * y).sum() / 2, y

    args = put(X, mesh, src), put(B, mesh, P(None, out[1])), put(w, mesh, spec)
    with jdnn.config(implementation="llvm"):
        step = jax.jit(jax.grad(loss, trained, has_aux=True)).lower(*args).compile()
    gradients, y = step(*args)
    want, want_gradients = reference(dense)
    assert_close((y, gradients), (want, want_gradients[: len(trained)]))
    assert calls_a_kernel(step)
    if strategy != "fsdp":
        assert collectives(step) <= {"all-reduce"}
    elif mode == "explicit" and kind != "quantized":
        assert "reduce-scatter" in collectives(step)
    if mode == "explicit":
        assert spec_of(y) == out
        for gradient, primal in zip(jax.tree.leaves(gradients), jax.tree.leaves(args), strict=False):
            assert jax.typeof(gradient) == jax.typeof(primal)


@pytest.mark.parametrize(
    ("src", "spec", "asked", "out", "needs"),
    [
        (P(), P("d"), None, P(None, None), {"all-reduce"}),
        (P(None, "d"), P(), None, P(None, None), {"all-reduce"}),
        (P(), P(), P("d", "m"), P("d", "m"), set()),
        (P("d"), P(None, "m"), None, P("d", "m"), set()),
        (P(("d", "m")), P(), None, P(("d", "m"), None), set()),
        (P("d", "m"), P("m"), None, P("d", None), {"all-reduce"}),
        (P("d", "m"), P("m"), P("d", "m"), P("d", "m"), {"reduce-scatter"}),
        (P("d", "m"), P("m"), P(("d", "m")), P(("d", "m"), None), {"reduce-scatter"}),
        (P("d", "m"), P("m", "d"), None, P("d", None), {"all-reduce", "all-gather"}),
        (P("d"), P(), P(), P(None, None), {"all-gather"}),
    ],
    ids=lambda value: "+".join(sorted(value)) if isinstance(value, set) else str(value),
)
def test_out_sharding_and_collectives(src, spec, asked, out, needs):
    mesh = grid()
    args = put(X, mesh, src), put(weights("blocked")[0], mesh, spec), B
    with jax.set_mesh(mesh):
        compiled = jax.jit(functools.partial(layer, out_sharding=asked)).lower(*args).compile()
        y = compiled(*args)
    assert_close(y, reference(W)[0])
    assert (spec_of(y), collectives(compiled)) == (out, needs)


def test_out_sharding_places_operands_that_lie_on_no_mesh():
    y = layer(X, W, B, out_sharding=NamedSharding(line(), P(None, "d")))
    assert_close(y, reference(W)[0])
    assert spec_of(y) == P(None, "d")


def test_eager_call_with_a_blocked_result_and_a_sharded_residual():
    mesh = line()
    y = jdnn.matmul(X, put(W, mesh, P()), post_ops=[post.add(put(R, mesh, P(None, "d")))], out_layout="Ba8b")
    assert_close(y, X @ W + R)
    assert spec_of(y.data) == P("d", None, None)


def test_an_unreduced_operand_is_refused():
    mesh = grid()

    def f(x, w):
        return jdnn.matmul(jnp.matmul(x, w, out_sharding=P("d", None, unreduced={"m"})), W.T)

    with jax.set_mesh(mesh), pytest.raises(ValueError, match="no reduced or unreduced mesh axes"):
        jax.eval_shape(f, put(X, mesh, P("d", "m")), put(W, mesh, P("m")))


def test_explicit_and_auto_axes_in_one_mesh():
    mesh = grid(AxisType.Auto, AxisType.Explicit)
    y = jax.jit(layer)(put(X, mesh, P("d", "m")), put(W, mesh, P("m")), B)
    assert_close(y, reference(W)[0])


def test_explicit_axis_inside_a_shard_map_over_another():
    mesh = grid()
    with jax.set_mesh(mesh), jdnn.config(implementation="llvm"):
        mapped = jax.shard_map(layer, in_specs=(P("d"), P(), P()), out_specs=P("d"), axis_names={"d"})
        step = jax.jit(jax.grad(lambda x, w: (mapped(x, w, B) ** 2).sum() / 2, (0, 1)))
        found = step(put(X, mesh, P("d", "m")), put(W, mesh, P("m")))
    assert_close(found, reference(W)[1][::2])


@pytest.mark.quick
def test_vmap_over_a_sharded_axis_gathers_nothing(forced):
    mesh = grid()
    args = put(X, mesh, P("d")), put(W, mesh, P(None, "m"))

    def loss(x, w):
        y = jax.vmap(lambda row: layer(row, w, B[0]))(x)
        return (y * y).sum() / 2

    with jax.set_mesh(mesh):
        step = jax.jit(jax.grad(loss, (0, 1))).lower(*args).compile()
    assert_close(step(*args), reference(W)[1][::2])
    assert collectives(step) == {"all-reduce"}


def test_vmap_grad_over_the_only_mesh_axis(forced):
    def loss(row, w):
        y = layer(jdnn.shuffle(row, groups=1, axis=0), jdnn.reorder(w, "Ba8b"), B[0])
        return (y * y).sum() / 2

    dx, dw = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))(put(X, line(), P("d")), put(W, line(), P()))
    assert_close((dx, np.asarray(dw).sum(0)), reference(W)[1][::2])
    assert spec_of(dx) == P("d", None)


def test_nested_vmaps_over_sharded_axes(forced):
    mesh = grid()

    def element(row, column):
        return jdnn.matmul(jdnn.quantize(row, "int8", scale=2**-5, layout="A8a"), column)

    with jax.set_mesh(mesh):
        y = jax.vmap(jax.vmap(element, (None, 1)), (0, None))(put(X, mesh, P("d")), put(W, mesh, P(None, "m")))
    assert_close(y, np.rint(X * 32) / 32 @ W)
    assert spec_of(y) == P("d", "m")


def test_vmap_over_only_a_sharded_residual_scale_or_layer(forced):
    mesh, stack, scales, layers = line(), jdnn.pack(np.stack([W, -W]), "aCb8c"), np.abs(X[:, 0]), np.arange(M) % 2

    def ours(residual, scale, i):
        return layer(X[0], W, residual), jdnn.reorder(X[0], scale=scale).data, X[0] @ stack[i]

    found = jax.jit(jax.vmap(ours))(*(put(z, mesh, P("d")) for z in (R, scales, layers)))
    assert_close(found, (np.tanh(X[:1] @ W + R), X[:1] / scales[:, None], X[:1] @ W * (1 - 2 * layers[:, None])))


def test_scan_and_checkpoint(forced):
    mesh, stack = grid(), normal((2, K, K))[0] / 4

    def loss(product, x, stack):
        step = jax.checkpoint(lambda x, w: (jnp.tanh(product(x, w)), None), policy=jdnn.checkpoint_policy)
        return jax.lax.scan(step, x, stack)[0].sum()

    gradient = jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)
    with jax.set_mesh(mesh):
        placed = put(X, mesh, P("d", "m")), put(jdnn.pack(stack, "aCb8c"), mesh, P(None, "m", "d"))
        found = gradient(functools.partial(jdnn.matmul, out_sharding=P("d", "m")), *placed)
    assert_close(found, gradient(jnp.matmul, X, stack))


@pytest.mark.parametrize("ambient", [True, False], ids=["eager in a mesh", "jitted outside one"])
def test_grad_of_scales_bias_and_residual(ambient):
    mesh, (w, dense) = grid(), weights("quantized")

    def loss(x, scale, b, r):
        y = jdnn.matmul(
            x, jdnn.Tensor(w.data, scale, w.zero_point, format=w.format), b, post_ops=[post.add(r)], out_layout="aB8b"
        )
        return (y.data * y.data).sum() / 2

    w, scale = put(w, mesh, P(None, "m")), np.asarray(w.scale)
    args = put(X, mesh, P("d")), w.scale, B, put(R, mesh, P("m"))
    gradient = jax.grad(loss, (0, 1, 2, 3))
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        found = (gradient if ambient else jax.jit(gradient))(*args)
    y = X @ dense + B + R
    assert_close(found, (y @ dense.T, (X.T @ y * dense).reshape(-1, 8, N).sum(1) / scale, y.sum(0, keepdims=True), y))


def test_jvp_of_a_split_sum(forced):
    mesh = line()
    x, w = put(X, mesh, P(None, "d")), put(W, mesh, P("d"))
    _, dy = jax.jit(lambda x, w: jax.jvp(lambda x, w: layer(x, w, B), (x, w), (x, w)))(x, w)
    assert_close(dy, (1 - reference(W)[0] ** 2) * 2 * (X @ W))


def test_split_sum_of_bfloat16_is_rounded_once(forced):
    x, w = np.zeros((2, 4), jnp.bfloat16), np.ones((4, 2), jnp.bfloat16)
    x[:] = 256, 1, -256, 1  # in bfloat16, 256 + 1 is 256
    mesh = grid()
    y = jdnn.matmul(put(x, mesh, P(None, "d")), put(w, mesh, P("d")))
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(y, np.full((2, 2), 2))


def test_split_integer_sum_is_exact_and_saturates(forced):
    rng, mesh = np.random.default_rng(0), line()
    x, w = rng.integers(200, 256, (2, 2048), np.uint8), rng.integers(100, 128, (2048, 3), np.int8)
    bias = np.array([1, 2**31 - 1, -(2**31)], np.int32)
    y = jdnn.matmul(put(x, mesh, P(None, "d")), put(w, mesh, P("d")), bias)
    np.testing.assert_array_equal(y, np.minimum(x.astype(np.int64) @ w + bias, 2**31 - 1))


def test_integer_sum_whose_parts_would_wrap_is_not_split():
    mesh, half = grid(), 70_000
    x, w = np.full((1, 2 * half), 255, np.uint8), np.repeat(np.array([[127], [-126]], np.int8), half, 0)
    y = jdnn.matmul(put(x, mesh, P(None, "d")), put(w, mesh, P("d")))
    np.testing.assert_array_equal(y, [[255 * half]])


def test_split_sum_is_requantized_after_the_psum():
    mesh = line()

    def requantized(x):
        return jdnn.matmul(x, put(W, mesh, P("d")), out_dtype="uint8", out_scale=0.125, out_zero_point=128)

    x = put(X, mesh, P(None, "d"))
    np.testing.assert_array_equal(requantized(x).codes(), np.rint(X.astype(np.float64) @ W * 8 + 128))
    with pytest.raises(TypeError, match="fake_quantize"):
        jax.jvp(requantized, (x,), (x,))


def test_views_of_sharded_stacks(forced):
    mesh = line()
    stack = jdnn.quantize(np.stack([W.T, -W.T]), "int8", group_shape=(1, -1))
    compiled = (
        jax.jit(lambda x, stack, i: x @ stack[i].T).lower(X, placed := put(stack, mesh, P(None, "d")), 1).compile()
    )
    y = compiled(X, placed, 1)
    assert_close(y, X @ np.asarray(jdnn.dequantize(stack))[1].T)
    assert (spec_of(y), collectives(compiled)) == (P(None, "d"), set())


def test_inner_product_and_its_backward_passes(forced):
    mesh = line()
    x, w, dy = normal((8, 16, 3), (4, 16, 3), (8, 4))

    @jax.jit
    def passes(x, w, dy):
        return (
            jdnn.inner_product(x, w),
            jdnn.inner_product_backward_data(dy, w, out_layout="aBc8b"),
            jdnn.inner_product_backward_weights(x, dy, out_sharding=P("d")),
        )

    y, dx, (dw, db) = found = passes(put(jdnn.pack(x, "aBc8b"), mesh, P("d")), w, put(dy, mesh, P("d")))
    want = np.einsum("nis,ois->no", x, w), np.einsum("no,ois->nis", dy, w), np.einsum("no,nis->ois", dy, x), dy.sum(0)
    assert_close(found, want)
    assert [spec_of(z)[0] for z in (y, dx.data, dw, db)] == ["d", "d", "d", None]


@pytest.mark.parametrize("spec", [P("d", None), P(None, "d")], ids=str)
@pytest.mark.parametrize(
    "convert",
    [
        lambda w: jdnn.pack(w, "BA2a8b2a"),
        lambda w: jdnn.unpack(jdnn.pack(w, "bA8a")),
        pytest.param(lambda w: jdnn.quantize(w, "int4", group_shape=(8, 1), layout="Ba8b"), marks=pytest.mark.quick),
        lambda w: jdnn.dequantize(jdnn.quantize(w, "uint8", group_shape=(-1, 1), symmetric=False).T).T,
        lambda w: jdnn.fake_quantize(w, "int8", group_shape=(8, 8)),
        lambda w: jdnn.prepack(w, "int8", group_size=16),
        lambda w: jdnn.reorder(w, "Ba8b", dtype="int8", group_shape=(16, 1)),
    ],
    ids=["pack", "unpack", "quantize", "dequantize", "fake_quantize", "prepack", "reorder"],
)
def test_conversions_keep_the_split(convert, spec):
    w = put(W, line(), spec)
    compiled = jax.jit(convert).lower(w).compile()
    result = compiled(w)
    assert_close(result, jax.jit(convert)(W), 1e-6)
    assert jax.tree.map(spec_of, jax.tree.leaves(result)) == jax.tree.leaves(jdnn.partition_specs(result, spec))
    assert collectives(compiled) <= {"all-reduce"}


def test_the_gradient_of_step_sizes_keeps_the_split():
    gradient = jax.jit(jax.grad(lambda s, w: jdnn.fake_quantize(w, "int4", scale=s).sum()))
    scale = np.full((8, N), 0.1, np.float32)
    found = gradient(put(scale, line(), P("d")), put(W, line(), P("d")))
    assert_close(found, gradient(scale, W))
    assert spec_of(found) == P("d", None)


def test_eager_prepack_of_sharded_weights_feeds_a_product():
    with jax.set_mesh(grid()):
        w = jdnn.prepack(jax.device_put(W, P("d", "m")), "int4", group_size=16)
        y = X @ w
    assert spec_of(y) == P(None, "m")
    assert_close(y, X @ np.asarray(jdnn.dequantize(w)))


@pytest.mark.parametrize("spec", [P("d", None), P(None, "d")], ids=str)
def test_reorder_with_post_ops_and_its_gradient(spec, forced):
    def ours(x, old, b):
        return jdnn.reorder(x, "aB8b", post_ops=[post.sum(old), post.mul(b)])

    def both(*args):
        y, pull_back = jax.vjp(ours, *args)
        return y, pull_back(y)

    mesh, r = line(), R[::-1]
    x, old, want = put(R, mesh, spec), put(jdnn.pack(r, "aB8b"), mesh, spec), (R + r) * B
    assert not collectives(jax.jit(ours).lower(x, old, B).compile())
    y, gradients = jax.jit(both)(x, old, put(B, mesh, P()))
    assert_close((y, gradients), (want, want * B, want * B, (want * (R + r)).sum(0, keepdims=True)))
    assert jax.typeof(y.data) == jax.typeof(old.data)
    specs = spec, jdnn.partition_specs(old, spec), P(None, spec[1])
    mapped = jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=specs[1])
    assert_close(jax.jit(mapped)(x, old, put(B, mesh, specs[2])), want)


@pytest.mark.parametrize("spec", [P("d", None), P(None, "d")], ids=str)
def test_shuffle_and_its_gradient(spec, forced):
    x = put(jdnn.pack(X, "aB8b"), line(), spec)
    y, back = jax.jit(lambda x: (lambda y, pull: (y, *pull(y)))(*jax.vjp(lambda x: jdnn.shuffle(x, groups=4), x)))(x)
    assert_close((y, back), (X.reshape(M, 4, -1).swapaxes(1, 2).reshape(M, K), X))
    assert jax.typeof(y.data) == jax.typeof(back.data) == jax.typeof(x.data)


@pytest.mark.parametrize(
    ("table", "rows", "out"),
    [(P("m"), P("d"), P("d", None)), (P(None, "m"), P("d"), P("d", "m")), (P(None, "d"), P("d"), P("d", None))],
    ids=str,
)
def test_take(table, rows, out):
    mesh, (w, dense), indices = grid(), weights("quantized"), np.array([63, 0, 17, 40], np.int32)
    found = jdnn.take(put(w, mesh, table), put(indices, mesh, rows))
    assert_close(found, dense[indices])
    assert spec_of(found) == out


def test_partition_specs_follow_the_layout_and_the_groups():
    t = jdnn.quantize(W, "int8", group_shape=(-1, 1), layout="Ba8b")
    assert jax.tree.leaves(jdnn.partition_specs(t, P("d", "m"))) == [P("m", "d", None), P(None, "m")]
    assert jax.tree.leaves(jdnn.partition_specs(t.T, P("m"))) == [P("m", None, None), P(None, "m")]
    assert jax.tree.structure(jdnn.partition_specs(jax.eval_shape(lambda: t), P())) == jax.tree.structure(t)
    assert jdnn.partition_specs(W, P("d")) == P("d")


@pytest.mark.parametrize(
    ("spec", "error", "text"),
    [
        (P(None, None, "d"), ValueError, "at most 2 entries"),
        ("d", TypeError, "PartitionSpec"),
        (P("e"), ValueError, "axes of the mesh"),
        (P(None, "d"), ValueError, r"axis 1 .* 4 equal shards .*\(16 elements\)"),
    ],
)
def test_partition_specs_refuses(spec, error, text):
    t = jdnn.pack(W, "Ba16b")
    with jax.set_mesh(line()), pytest.raises(error, match=text):
        jdnn.partition_specs(t, spec)


def test_out_sharding_refuses_axes_that_are_not_explicit():
    with pytest.raises(ValueError, match="out_sharding must name Explicit"):
        jdnn.matmul(put(X, line(AxisType.Auto), P("d")), W, out_sharding=P("d"))


@pytest.mark.quick
def test_a_split_through_padding_a_block_or_a_group_raises():
    mesh = line()
    padded, grouped = jdnn.pack(W[:, :30], "Ba8b"), jdnn.quantize(W, "int8", group_shape=(32, 1))

    def with_data(t, spec):
        return jdnn.Tensor(put(t.data, mesh, spec), *t.leaves[1:], format=t.format)

    def mapped(t, spec):
        specs = jdnn.Tensor(spec, *(leaf if leaf is None else P() for leaf in t.leaves[1:]), format=t.format)
        return jax.shard_map(lambda t: jdnn.dequantize(t), mesh=mesh, in_specs=(specs,), out_specs=P("d"))(
            with_data(t, spec)
        )

    for attempt in (
        lambda: jdnn.partition_specs(padded, P(None, "d")),
        lambda: put(grouped, mesh, P("d")),
        lambda: X @ with_data(padded, P("d")),
        lambda: X @ with_data(grouped, P("d")),
        lambda: X @ with_data(padded, P(None, None, "d")),
        lambda: mapped(padded, P("d")),
        lambda: mapped(padded, P(None, None, "d")),
        lambda: mapped(grouped, P("d")),
        lambda: jdnn.matmul(X, put(W, mesh, P(None, "d")), out_layout="aB16b"),
        lambda: jdnn.pack(put(W, mesh, P(None, "d")), "aB16b"),
        lambda: jdnn.reorder(put(W, mesh, P(None, "d")), "aB16b"),
        lambda: jdnn.quantize(put(W, mesh, P("d")), "int8", group_shape=(32, 1)),
    ):
        with pytest.raises(ValueError, match="split"):
            attempt()


def test_explain_tells_auto_from_explicit_axes():
    (auto,) = jdnn.explain(layer, put(X, line(AxisType.Auto), P("d")), W, B, platform="cuda")
    assert auto.implementation == "xla" and "Explicit axes" in dict(auto.declined)["triton"]
    assert jdnn.explain(layer, put(X, line(AxisType.Auto), P("d")), W, B)[0].implementation == "llvm"
    (explicit,) = jdnn.explain(functools.partial(layer, implementation="llvm"), put(X, line(), P("d")), W, B)
    assert explicit.implementation == "llvm" and explicit.problem.startswith(f"float32[{M // 4}, {K}]")
