"""What `jax.grad` runs, and the gradients of epilogues, scales and copies, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post
from jdnn.primitives import gradients
from tests.support import reference
from tests.support.programs import assert_close, normal, operations

pytestmark = pytest.mark.usefixtures("strict")

X, W, B, Y = normal((4, 16), (16, 6), (1, 6), (4, 6))


def _float(condition):
    return condition.astype(jnp.float32)


# Each post-op, and the same in plain JAX, of the running value x and an operand y.
POST_OPS = {
    "relu": (lambda y: post.relu(0.1), lambda x, y: jax.nn.leaky_relu(x, 0.1)),
    "elu": (lambda y: post.elu(0.7), lambda x, y: jax.nn.elu(x, 0.7)),
    "logistic": (lambda y: post.logistic(), lambda x, y: jax.nn.sigmoid(x)),
    "tanh": (lambda y: post.tanh(), lambda x, y: jnp.tanh(x)),
    "exp": (lambda y: post.exp(), lambda x, y: jnp.exp(x)),
    "log": (lambda y: post.log(), lambda x, y: jnp.log(x)),
    "sqrt": (lambda y: post.sqrt(), lambda x, y: jnp.sqrt(x)),
    "square": (lambda y: post.square(), lambda x, y: jnp.square(x)),
    "abs": (lambda y: post.abs(), lambda x, y: jnp.abs(x)),
    "round": (lambda y: post.round(), lambda x, y: jnp.round(x)),
    "swish": (lambda y: post.swish(1.5), lambda x, y: jax.nn.silu(1.5 * x) / 1.5),
    "soft_relu": (lambda y: post.soft_relu(2), lambda x, y: jax.nn.softplus(2 * x) / 2),
    "mish": (lambda y: post.mish(), lambda x, y: jax.nn.mish(x)),
    "gelu_erf": (lambda y: post.gelu_erf(), lambda x, y: jax.nn.gelu(x, approximate=False)),
    "gelu_tanh": (lambda y: post.gelu_tanh(), lambda x, y: jax.nn.gelu(x)),
    "hardsigmoid": (lambda y: post.hardsigmoid(0.5), lambda x, y: jax.nn.hard_sigmoid(3 * x)),
    "hardswish": (lambda y: post.hardswish(0.5), lambda x, y: jax.nn.hard_swish(3 * x) / 3),
    "clip": (lambda y: post.clip(-0.5, 0.7), lambda x, y: jnp.clip(x, -0.5, 0.7)),
    "clip_v2": (lambda y: post.clip_v2(-0.5, 0.7), lambda x, y: jnp.clip(x, -0.5, 0.7)),
    "linear": (lambda y: post.linear(3, 1), lambda x, y: 3 * x + 1),
    "pow": (lambda y: post.pow(2, 1.5), lambda x, y: 2 * x**1.5),
    "add": (post.add, jnp.add),
    "sub": (post.sub, jnp.subtract),
    "mul": (post.mul, jnp.multiply),
    "div": (post.div, jnp.divide),
    "max": (post.max, jnp.maximum),
    "min": (post.min, jnp.minimum),
    "ge": (post.ge, lambda x, y: _float(x >= y)),
    "gt": (post.gt, lambda x, y: _float(x > y)),
    "le": (post.le, lambda x, y: _float(x <= y)),
    "lt": (post.lt, lambda x, y: _float(x < y)),
    "eq": (post.eq, lambda x, y: _float(x == y)),
    "ne": (post.ne, lambda x, y: _float(x != y)),
    "select": (lambda y: post.select(Y > 0, y), lambda x, y: jnp.where(Y > 0, x, y)),
    "sum": (lambda y: post.sum(y, y[0, 0], y[0, 1]), lambda x, y: x + y[0, 0] * (y - y[0, 1])),
    "prelu": (post.prelu, lambda x, y: jnp.where(x >= 0, x, x * y)),
}


def pulled_back(f, *args, cotangent=Y):
    y, pullback = jax.vjp(f, *args)
    return y, pullback(cotangent)


def test_the_table_has_every_post_op():
    assert set(POST_OPS) == set(post.__all__) - {"PostOp", "apply", *reference.JAX_NAMES}


@pytest.mark.parametrize("name", POST_OPS)
def test_post_op_and_its_operands(name):
    """The epilogue is differentiated outside the kernels, so one implementation stands for all."""
    make, plain = POST_OPS[name]
    args = X, W, B + 6 * (name in ("log", "sqrt", "pow")), Y[:1]

    def ours(x, w, b, y):
        return jdnn.matmul(x, w, b, post_ops=[make(y)], implementation="xla")

    def both(*args):
        return pulled_back(ours, *args), pulled_back(lambda x, w, b, y: plain(x @ w + b, y), *args)

    assert_close(*jax.jit(both)(*args))


@pytest.mark.quick
@pytest.mark.parametrize("additive", [True, False])
def test_chain_into_a_padded_result(additive, forced):
    def ours(x, w, b, r):
        chain = [post.sub(jdnn.pack(r, "bA8a"))] + ([] if additive else [post.gelu_tanh(), post.mul(b), post.add(r)])
        return jdnn.unpack(jdnn.matmul(x, w, b, post_ops=chain, out_layout="aB4b"))

    def plain(x, w, b, r):
        return x @ w + b - r if additive else jax.nn.gelu(x @ w + b - r) * b + r

    assert_close(*jax.jit(lambda *args: (pulled_back(ours, *args), pulled_back(plain, *args)))(X, W, B, Y))


def test_grad_runs_the_custom_vjp_rule(monkeypatch):
    rule, seen = gradients.bare_product.bwd, []
    assert isinstance(gradients.bare_product, jax.custom_vjp)

    def doubled(spec, wanted, *rest):
        seen.append(wanted)
        return jax.tree.map(lambda g: 2 * g, rule(spec, wanted, *rest))

    monkeypatch.setattr(gradients.bare_product, "bwd", doubled)
    gradients._pull_back.clear_cache()
    try:
        _, found = jax.jit(lambda x, w: pulled_back(jdnn.inner_product, x, w))(X, W.T)
    finally:
        gradients._pull_back.clear_cache()
    assert sorted(seen) == ["src", "weights"]
    assert_close(found, (2 * Y @ W.T, 2 * Y.T @ X))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("argnums", "passes"), [(0, ["data"]), (1, ["weights"]), (2, []), ((0, 1, 2), ["data", "weights"])], ids=str
)
def test_no_unasked_gradient_is_computed(argnums, passes):
    def loss(x, w, b):
        return jdnn.inner_product(x, w, b, post_ops=[post.relu()]).sum()

    want = {"inner_product": 1} | {f"inner_product_backward_{name}": 1 for name in passes}
    assert operations(jax.value_and_grad(loss, argnums), X, W.T, B) == want


@pytest.mark.quick
def test_grad_vmap_makes_one_weight_gradient():
    def loss(w):
        return jax.vmap(lambda x: jdnn.matmul(x, w, post_ops=[post.tanh()]))(np.zeros((100, 16), np.float32)).sum()

    (found,) = (d for d in jdnn.explain(jax.grad(loss), W) if d.operation == "matmul_backward_weights")
    assert found.problem.endswith("-> float32[16, 6]")


def test_gradients_come_in_their_primals_layout_with_zero_padding(forced):
    x, w = jdnn.pack(X[:, :13], "aB8b"), jdnn.pack(W[:13], "BA8a4b")

    def loss(x, w):  # reads the padding too, so that the cotangent's is not zero
        return jdnn.matmul(x, w, out_layout="aB4b").data.sum()

    ones = np.ones_like(Y)
    found = jax.jit(jax.grad(loss, (0, 1)))(x, w)
    assert jax.tree.structure(found) == jax.tree.structure((x, w))
    assert_close(
        [g.data for g in found],
        [jdnn.pack(ones @ W[:13].T, x.layout).data, jdnn.pack(X[:, :13].T @ ones, w.layout).data],
    )


@pytest.mark.parametrize("chain", [[], [post.tanh()]], ids=["bare", "tanh"])
def test_backward_passes_of_a_bfloat16_layer_are_bfloat16(chain, forced):
    x, w, dy = (z.astype(jnp.bfloat16) for z in (X, W, Y))

    def backward(x, w):
        return pulled_back(lambda x, w: jdnn.matmul(x, w, post_ops=chain), x, w, cotangent=dy)[1]

    assert all("float32" not in d.problem for d in jdnn.explain(backward, x, w) if "backward" in d.operation)
    x64, w64, dz = (z.astype(np.float64) for z in (x, w, dy))
    dz = dz * (1 - np.tanh(x64 @ w64) ** 2 if chain else 1)
    assert_close(jax.jit(backward)(x, w), (dz @ w64.T, x64.T @ dz), 2**-7)


@pytest.mark.parametrize(("dtype", "symmetric"), [("int8", True), ("uint4", False), ("float8_e4m3fn", True)])
def test_grad_reaches_src_through_quantized_weights(dtype, symmetric, forced):
    w = jdnn.prepack(W, dtype, group_size=8, symmetric=symmetric)

    def backward(x, w):
        return pulled_back(lambda x: x @ w, x)[1]

    (decision,) = jdnn.explain(backward, X, w)
    assert dtype in decision.problem
    assert_close(jax.jit(backward)(X, w), Y @ np.asarray(jdnn.dequantize(w)).T)


def test_grad_reaches_the_scales_of_both_factors_and_of_the_result(forced):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, X.shape, np.uint8), rng.integers(-8, 8, W.shape, np.int8)
    scales = [np.abs(s) + 0.1 for s in normal((4, 1), (2, 6), (1, 6))]

    def ours(sx, sw, out):
        src, weights = jdnn.as_quantized(x, sx, 128), jdnn.as_quantized(w, sw, dtype="int4", layout="Ba4b")
        return jdnn.matmul(src, weights, out_scale=out).data

    def plain(sx, sw, out):
        return (sx * (x - np.float32(128))) @ (jnp.repeat(sw, 8, 0) * w.astype(np.float32)) / out

    assert_close(*jax.jit(lambda *args: (pulled_back(ours, *args), pulled_back(plain, *args)))(*scales))


def test_grad_of_a_quantized_tensor_with_allow_int():
    w = jdnn.quantize(W, "int8", group_shape=(-1, 1))
    found = jax.jit(jax.grad(lambda w: (X @ w).sum(), allow_int=True))(w)
    assert found.data.dtype == jax.dtypes.float0
    assert_close(found.scale, (X @ np.asarray(w.codes(), np.float32)).sum(0, keepdims=True))


def test_reorder_is_differentiable_in_values_and_scales(forced):
    codes, scale = np.arange(24, dtype=np.int8).reshape(4, 6), np.abs(B) + 0.5

    def ours(y, scale):
        narrowed = jdnn.reorder(y, "Ba4b", dtype="bfloat16")
        widened = jdnn.reorder(jdnn.as_quantized(codes, scale), "ba", dtype="float32")
        return jdnn.dequantize(narrowed) + jdnn.unpack(widened) + jdnn.reorder(y, scale=scale).data

    def plain(y, scale):
        return y.astype(jnp.bfloat16).astype(y.dtype) + codes.astype(y.dtype) * scale + y / scale

    y = Y.astype(jnp.bfloat16).astype(np.float32)
    assert_close(*jax.jit(lambda *args: [pulled_back(f, *args, cotangent=y) for f in (ours, plain)])(y, scale))


def test_fake_quantize_passes_the_gradient_straight_through():
    assert_close(jax.jit(lambda y: pulled_back(lambda y: jdnn.fake_quantize(y, "int8"), y)[1])(Y), Y)


@pytest.mark.parametrize(
    "rounds",
    [
        lambda x: jdnn.quantize(x, "int8"),
        lambda x: jdnn.prepack(x, "int4"),
        lambda x: jdnn.reorder(x, dtype="int8", scale=0.1),
        lambda x: jdnn.reorder(X, dtype="float8_e5m2", post_ops=[post.add(x)]),
        lambda x: jdnn.matmul(x, W, out_dtype="uint8", out_scale=0.1),
    ],
    ids=["quantize", "prepack", "reorder", "reorder with post-ops", "matmul"],
)
def test_differentiating_a_rounding_raises(rounds):
    with pytest.raises(TypeError, match="fake_quantize"):
        jax.eval_shape(jax.grad(lambda x: jdnn.dequantize(rounds(x)).sum()), X)


def test_adam_updates_blocked_parameters_where_they_lie():
    optax = pytest.importorskip("optax")
    adam = optax.adamw(0.1)

    @jax.jit
    def train(w):
        def step(carry, _):
            w, state = carry
            updates, state = adam.update(jax.grad(lambda w: ((jnp.asarray(X) @ w - Y) ** 2).sum())(w), state, w)
            return (optax.apply_updates(w, updates), state), None

        return jax.lax.scan(step, (w, adam.init(w)), length=3)[0][0]

    with jax.numpy_dtype_promotion("standard"):
        assert_close(train(jdnn.pack(W, "Ba4b")).data, jdnn.pack(train(W), "Ba4b").data)
