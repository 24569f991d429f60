"""Compositions of JAX's transformations, each applied to a jdnn function and to the same function in plain JAX."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post
from tests.support.programs import KERNEL, assert_close, normal, on_cpu, operations

pytestmark = pytest.mark.usefixtures("strict")


class Pair(NamedTuple):
    """A function of three arrays that is linear in the first if the last is zero, written twice."""

    ours: Any
    plain: Any
    shapes: tuple


def _packed_product(x, w, b):
    y = jdnn.inner_product(jdnn.pack(x, "aBc4b"), jdnn.reorder(w, "ABc4b2a"), b, out_layout="aB4b")
    return jdnn.unpack(y)


PAIRS = {
    "matmul": Pair(
        lambda x, w, b: jdnn.matmul(x, w, b, post_ops=[post.tanh()]),
        lambda x, w, b: jnp.tanh(x @ w + b[None]),
        ((3, 5), (5, 4), (4,)),
    ),
    "inner_product": Pair(
        _packed_product, lambda x, w, b: jnp.einsum("nis,ois->no", x, w) + b[None], ((2, 5, 2), (3, 5, 2), (3,))
    ),
    "reorder": Pair(
        lambda x, w, b: jdnn.unpack(
            jdnn.reorder(x, "Ba4b", post_ops=[post.mul(w), post.sum(jdnn.pack(b, "Ba4b"), 0.5), post.tanh()])
        ),
        lambda x, w, b: jnp.tanh(x * w[None] + b / 2),
        ((3, 5), (5,), (3, 5)),
    ),
    "shuffle": Pair(
        lambda x, y, z: jdnn.unpack(jdnn.shuffle(jdnn.reorder(x * y + z, "aB4b"), group_size=2)),
        lambda x, y, z: (x * y + z)[:, [0, 2, 4, 1, 3, 5]],
        ((2, 6),) * 3,
    ),
}


@pytest.fixture(params=PAIRS)
def pair(request):
    return PAIRS[request.param]


def agree(transform, pair, shapes=None):
    """`transform` maps a function to another; both take arrays of `shapes`."""
    args = normal(*(shapes or pair.shapes))
    assert_close(jax.jit(transform(pair.ours))(*args), _plain(transform, pair, shapes))


@functools.cache
def _plain(transform, pair, shapes):
    return jax.jit(transform(pair.plain))(*normal(*(shapes or pair.shapes)))


def scalar(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def grad(f):
    return jax.grad(scalar(f), (0, 1, 2))


def jvp(f):
    return lambda *args: jax.jvp(f, args, tuple(map(jnp.cos, args)))


def hessian(f):
    return lambda x, w, b: jax.hessian(scalar(f), 1)(x, w, b)


def grad_grad(f):
    return grad(lambda *args: grad(f)(*args)[1])


def grad_jvp(f):
    return grad(lambda *args: jvp(f)(*args)[1])


def grad_checkpoint(f):
    return grad(jax.checkpoint(scalar(f), policy=jdnn.checkpoint_policy))


def grad_vmap(f):
    return grad(lambda x, w, b: jax.vmap(f, (0, None, None))(jnp.stack([x, 2 * x]), w, b))


def vmap_grad(f):
    return lambda x, w, b: jax.vmap(grad(f), (0, None, None))(jnp.stack([x, 2 * x]), w, b)


def vmap_vmap(f):
    inner = jax.vmap(f, (None, 0, None), 1)
    return lambda x, w, b: jax.vmap(inner, (-1, None, None))(jnp.stack([x, -x], -1), jnp.stack([w, 2 * w, -w]), b)


def grad_scan(f):
    return grad(lambda x, w, b: jax.lax.scan(lambda x, _: (x * f(x, w, b).mean(), x), x, length=3)[1])


def jvp_while_loop(f):
    def looped(x, w, b):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + f(c[1], w, b).mean()), (0, x))[1]

    return jvp(looped)


def grad_cond(f):
    return grad(lambda x, w, b: jax.lax.cond(x.sum() > -99, f, lambda *args: -f(*args), x, w, b))


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(grad, marks=pytest.mark.quick),
        jvp,
        hessian,
        grad_checkpoint,
        pytest.param(grad_vmap, marks=pytest.mark.quick),
        vmap_grad,
    ],
)
def test_every_operation(transform, pair, forced):
    agree(transform, pair)


@pytest.mark.parametrize("transform", [grad_grad, grad_jvp, vmap_vmap, grad_scan, jvp_while_loop, grad_cond])
def test_matmul(transform, forced):
    agree(transform, PAIRS["matmul"])


@pytest.mark.parametrize("transform", [vmap_vmap, grad_scan])
def test_reorder_with_post_ops(transform, forced):
    agree(transform, PAIRS["reorder"])


@on_cpu
@pytest.mark.parametrize(("transform", "name"), [(grad_vmap, "matmul"), (jvp, "inner_product"), (vmap_grad, "shuffle")])
def test_interpreted_triton(transform, name):
    pytest.importorskip("triton")
    with jdnn.config(implementation="interpret"):
        agree(transform, PAIRS[name])


def test_eager_grad(forced):
    pair = PAIRS["matmul"]
    assert_close(grad(pair.ours)(*normal(*pair.shapes)), _plain(grad, pair, None))


def test_disable_jit(forced):
    x, w, b = normal(*PAIRS["matmul"].shapes)
    with jax.disable_jit():
        assert_close(PAIRS["matmul"].ours(x, w, b), np.tanh(x @ w + b))


@functools.cache
def vmap(in_axes):
    return lambda f: jax.vmap(f, in_axes, -1)


@pytest.mark.parametrize(
    "in_axes", [(1, None, None), (None, -1, None), (None, None, 1), (-1, 1, None), (None, 0, 0), (0, 0, 0)], ids=str
)
def test_vmap_on_any_argument_and_axis(in_axes, forced):
    pair = PAIRS["matmul"]
    shapes = (s if a is None else np.insert(s, a % (len(s) + 1), 2) for s, a in zip(pair.shapes, in_axes, strict=True))
    agree(vmap(in_axes), pair, tuple(map(tuple, shapes)))


def test_vmap_over_an_empty_axis(forced):
    agree(vmap((0, None, None)), PAIRS["matmul"], ((0, 3, 5), (5, 4), (4,)))


@pytest.mark.quick
def test_vmap_over_quantized_weights_scales_and_layers(forced):
    x, stack, factors = normal((3, 16), (2, 16, 8), (2,))
    stack, layers = jdnn.prepack(stack, "uint4", group_size=8, symmetric=False), np.array([1, 0, 1], np.int32)
    want = x @ np.asarray(jdnn.dequantize(stack))

    def rescaled(factor, w):
        return x @ jdnn.Tensor(w.data, w.leaves[1] * factor, w.leaves[2], format=w.format)

    @jax.jit
    def ours(stack):
        return (
            jax.vmap(lambda w: x @ w)(stack),
            jax.vmap(rescaled, (0, None))(factors, stack[0]),
            jax.vmap(lambda i: x @ stack[i])(layers),
            jax.vmap(lambda row: row @ stack[1])(x),
            jax.vmap(lambda row, i: row @ stack[i])(x, layers),
        )

    assert_close(ours(stack), (want, factors[:, None, None] * want[0], want[layers], want[1], want[layers, range(3)]))


def test_vmap_returns_tensors(forced):
    x, w = normal((2, 3, 5), (5, 6))
    scales = np.array([0.05, 0.1], np.float32)

    def ours(x, scale):
        return (
            jdnn.matmul(x, w, out_layout="aB4b", out_dtype="int8", out_scale=scale),
            jdnn.reorder(x, "Ba4b", dtype="int8", scale=scale),
            jdnn.quantize(x, "int8", scale=scale, layout="ba"),
        )

    y, moved, quantized = jax.jit(jax.vmap(ours))(x, scales)
    assert (y.layout.tag, moved.layout.tag, quantized.layout.tag) == ("abC4c", "aCb4c", "acb")
    scales = scales[:, None, None]
    assert_close((y, moved, quantized), [np.rint(z / scales) * scales for z in (x @ w, x, x)])


def test_vmap_and_grad_of_take():
    (table,) = normal((2, 6, 4))
    rows = np.array([[5, 0], [1, 1]], np.int32)

    def loss(t):
        return (jax.vmap(jdnn.take)(t, rows) ** 2).sum() / 2

    counts = np.stack([np.bincount(r, minlength=6) for r in rows])[..., None]
    assert_close(jax.jit(jax.grad(loss))(jdnn.pack(table, "aBc4b")), counts * table)


def test_grad_and_vmap_of_the_backward_passes(forced):
    def ours(x, w, dy):
        dw, db = jdnn.inner_product_backward_weights(x, dy)
        return jdnn.inner_product_backward_data(dy, w).sum(0, keepdims=True) * dw + db[:, None]

    def plain(x, w, dy):
        return (dy @ w).sum(0, keepdims=True) * (dy.T @ x) + dy.sum(0)[:, None]

    agree(grad_vmap, Pair(ours, plain, ((3, 5), (4, 5), (3, 4))))


@pytest.mark.parametrize("argument", [0, 1])
@pytest.mark.parametrize("name", ["inner_product", "shuffle", "scaled"])
def test_linear_transpose(name, argument, forced):
    pair = PAIRS.get(name) or Pair(
        lambda x, w, b: jdnn.matmul(x, w, post_ops=[post.mul(b)]), lambda x, w, b: x @ w * b, ((3, 5), (5, 4), (1, 4))
    )

    def transposed(f):
        def run(*args):
            def linear(z):
                return f(*args[:argument], z, *args[argument + 1 : 2], args[2] * float(name == "scaled"))

            return jax.linear_transpose(linear, args[argument])(jnp.cos(f(*args)))

        return run

    agree(transposed, pair)


@pytest.mark.parametrize("chain", [[post.linear(3)], [post.mul(3.0)]], ids=["constant", "operand"])
def test_linear_transpose_of_a_reorder_with_post_ops(chain, forced):
    (x,) = normal((3, 5))
    transposed = jax.linear_transpose(lambda x: jdnn.reorder(x, "ba", post_ops=chain).data, x)
    assert_close(jax.jit(transposed)(x.T), 3 * x)


def test_eval_shape():
    def model(x, w):
        w = jdnn.prepack(w, "int4", group_size=32)
        return w, jdnn.shuffle(jdnn.matmul(x, w, out_layout="aB16b"), groups=5)

    w, y = jax.eval_shape(model, jax.ShapeDtypeStruct((1 << 20, 96), jnp.bfloat16), jax.ShapeDtypeStruct((96, 50), "f"))
    assert (w.shape, w.dtype, y.shape, y.dtype) == ((96, 50), jnp.int4, (1 << 20, 50), jnp.bfloat16)


def test_donation(forced):
    x, w, r = normal((16, 16), (16, 16), (16, 16))
    step = jax.jit(lambda x, r: jdnn.matmul(x, w, post_ops=[post.sum(r)], out_layout="aB8b"), donate_argnums=1)
    donated = jdnn.pack(x, "aB8b"), jdnn.pack(r, "aB8b")
    assert_close(step(*donated), x @ w + r)
    assert donated[1].data.is_deleted()


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.complex64])
def test_x64_and_complex_go_to_xla(dtype):
    shapes = (3, 5), (5, 4), (1, 4)
    unit = 1j if np.dtype(dtype).kind == "c" else 1
    args = [(a + unit * b).astype(dtype) for a, b in zip(normal(*shapes), normal(*shapes, seed=1), strict=True)]

    def both(f):
        return jax.jit(jax.value_and_grad(lambda *args: jnp.abs(f(*args)).sum(), (0, 1, 2)))(*args)

    def ours(x, w, b):
        return jdnn.matmul(x, jdnn.reorder(w, "Ba8b"), b, post_ops=[post.mul(b)])

    with jax.enable_x64():
        assert {d.implementation for d in jdnn.explain(ours, *args) if d.operation == "matmul"} == {"xla"}
        assert ours(*args).dtype == dtype
        assert_close(both(ours), both(lambda x, w, b: (x @ w + b) * b), 100 * np.finfo(dtype).eps)


@pytest.mark.quick
def test_x64_leaves_narrow_types_on_the_kernels(forced):
    x, w = normal((3, 16), (2, 16, 8))

    def ours(x, w, i):
        w = jdnn.prepack(jax.lax.stop_gradient(w), "int4", group_size=8)
        return jdnn.matmul(x, w[i], 1.0, post_ops=[post.mul(2), post.sum(x[:, :8])]).sum(), jdnn.dequantize(w)

    with jax.enable_x64():
        (y, dense), dx = jax.jit(jax.value_and_grad(ours, has_aux=True))(x, w, 1)
    dense = np.asarray(dense)[1]
    assert y.dtype == dx.dtype == np.float32
    assert_close(
        (y, dx), ((2 * (x @ dense + 1) + x[:, :8]).sum(), np.tile(2 * dense.sum(1) + (np.arange(16) < 8), (3, 1)))
    )


@pytest.mark.parametrize("dtype", [None, "int4"])
def test_views_copy_no_weights(dtype):
    layers, width = 3, 512
    x, stack = normal((1, width), (layers, width, width))
    stack = jdnn.prepack(stack / 16, dtype, **({"group_size": 64} if dtype else {}))

    def looped(x, stack):
        return jax.lax.fori_loop(0, layers, lambda i, x: x @ stack[i], x)

    def transposed(x, w):
        return x @ w.T

    dense = np.asarray(jdnn.dequantize(stack), np.float64)
    for f, w, want in ((looped, stack, x @ dense[0] @ dense[1] @ dense[2]), (transposed, stack[1], x @ dense[1].T)):
        with jdnn.config(implementation=KERNEL):
            compiled = jax.jit(f).lower(x, w).compile()
            assert [d.reorders for d in jdnn.explain(f, x, w)] == [()]
        assert_close(compiled(x, w), want)
        assert compiled.memory_analysis().temp_size_in_bytes < stack.nbytes / layers


def test_grad_of_a_loop_over_a_stack(forced):
    def looped(index):
        return lambda x, stack, b: jax.lax.fori_loop(0, 2, lambda i, x: x @ index(stack, i).T + b, x)

    ours, plain = looped(lambda stack, i: jdnn.pack(stack, "aCb2c")[i]), looped(lambda stack, i: stack[i])
    agree(grad, Pair(ours, plain, ((2, 3), (2, 3, 3), (1, 3))))


def test_scan_takes_a_stack_as_xs(forced):
    x, stack = normal((2, 8), (3, 8, 8))
    stack = jdnn.prepack(stack, "int8")
    y, _ = jax.jit(lambda stack: jax.lax.scan(lambda x, w: (x @ w, None), x, stack))(stack)
    assert_close(y, functools.reduce(np.matmul, np.asarray(jdnn.dequantize(stack)), x))


def test_config_is_part_of_the_cache_key_and_reaches_the_backward_passes():
    x, w = normal((3, 5), (5, 4))
    traces = []

    @jax.jit
    def f(x, w):
        traces.append(None)
        return jdnn.matmul(x, w)

    for name in ("xla", KERNEL, "xla"):
        with jdnn.config(implementation=name):
            pullback = jax.vjp(f, x, w)[1]
        assert [d.implementation for d in jdnn.explain(pullback, x @ w)] == [name] * 2
    assert len(traces) == 2
    with jdnn.config(implementation=KERNEL):
        assert jdnn.explain(jdnn.matmul, x, w, implementation="xla")[0].implementation == "xla"
    with pytest.raises(ValueError, match="implementation must be"):
        jdnn.config(implementation="mkl")


@on_cpu
def test_a_forced_implementation_that_declines_raises_with_its_reason():
    with pytest.raises(NotImplementedError, match="needs the platform cuda"):
        jdnn.matmul(*normal((3, 5), (5, 4)), implementation="triton")


def test_explain_lists_the_live_calls_in_order():
    def f(x, w, groups):
        jdnn.matmul(x, w)
        return jax.lax.scan(
            lambda x, _: (jdnn.shuffle(jdnn.matmul(x, w, post_ops=[post.relu()]), groups=groups), 0), x, length=5
        )

    shape = jax.ShapeDtypeStruct((4, 4), np.float32)
    found = jdnn.explain(f, shape, shape, 2)
    assert [d.operation for d in found] == ["matmul", "shuffle"]
    assert "relu" in repr(found) and repr(jdnn.explain(jnp.sin, shape)) == "no jdnn calls"


def test_changing_scales_and_operands_compiles_nothing():
    x, w = normal((3, 8), (8, 4))
    f = jax.jit(lambda w, op, scale: jdnn.matmul(x, w, post_ops=[op], out_dtype="int8", out_scale=scale))
    results = [f(jdnn.quantize(w, "int8", scale=s), post.add(np.float32(s)), s).codes() for s in (0.02, 0.05)]
    assert f._cache_size() == 1 and not np.array_equal(*results)


@pytest.mark.parametrize(("policy", "forwards"), [(None, 2), (jdnn.checkpoint_policy, 1)])
def test_checkpoint_policy_saves_the_products(policy, forwards):
    f = jax.checkpoint(lambda x, w: jdnn.matmul(x, w, post_ops=[post.gelu_erf()]).sum(), policy=policy)
    assert operations(jax.value_and_grad(f), *normal((3, 5), (5, 4)))["matmul"] == forwards
