"""`quantize` and its relatives: the codes, the quality of computed scales, and values that are not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jdnn
from tests.support import reference
from tests.support.cases import Of
from tests.support.reference import TYPES

f32 = np.float32
W = np.random.default_rng(0).standard_t(8, (160, 48)).astype(f32)
KINDS = [(name, True) for name in ("s8", "u8", "s4", "u4", *reference.SMALL_FLOATS)]
KINDS += [(name, False) for name in ("s8", "u8", "s4", "u4")]


def parts(t):
    """Codes, scales and zero points, one of each an element, in float64."""
    pairs = zip((t.scale, t.zero_point), t.groups, (1.0, 0.0), strict=True)
    spread = [fill if leaf is None else reference.spread(leaf, t.shape, groups) for leaf, groups, fill in pairs]
    return reference.load(t).astype(np.float64), *spread


def values(t):
    codes, scale, zero_point = parts(t)
    return scale * (codes - zero_point)


def error(y, x=W):
    return np.sqrt(np.square(y - x).mean() / np.square(x).mean())


@pytest.mark.parametrize("name, symmetric", KINDS)
def test_computed_scales(name, symmetric):
    """One compilation serves ordinary, zero, huge, tiny, constant and non-finite groups."""
    quantize = jax.jit(
        lambda x: jdnn.quantize(x, TYPES[name], group_shape=(64, 1), symmetric=symmetric, layout="Ba32b")
    )
    t = quantize(W)
    assert (t.shape, t.dtype, t.layout.tag, t.scale.shape) == (W.shape, TYPES[name], "Ba32b", (3, 48))
    codes, scale, zero_point = parts(t)
    assert_array_equal(
        codes, reference.cast(reference.cast(reference.cast(W / scale, "f32") + zero_point, "f32"), name)
    )
    assert_array_equal(jdnn.dequantize(t), values(t).astype(f32))
    bound = {"s8": 0.008, "u8": 0.008, "f8_e4m3": 0.03, "f8_e5m2": 0.06}.get(name, 0.11)
    assert error(values(t)) < bound

    x = W.copy()
    x[:, :4] *= f32([0, 2.0**120, 2.0**-100, 0])
    x[:, 3], x[0, 4], x[70, 5], x[159, 6] = -2.5, np.nan, np.inf, -np.inf
    y = np.array(jdnn.dequantize(quantize(x)), np.float64)
    assert_array_equal(y[:, 0], 0)
    assert error(y[:, 1] * 2.0**-120, W[:, 1]) < 1.3 * bound and error(y[:, 2] * 2.0**100, W[:, 2]) < 1.3 * bound
    assert_allclose(y[:, 3], -2.5, rtol=1e-6)
    right = values(t).astype(f32)
    right[:64, 4] = right[64:128, 5] = right[128:, 6] = np.nan
    assert_array_equal(y[:, 4:], right[:, 4:])


@pytest.mark.parametrize(
    "name, symmetric", [("s8", True), ("u8", False), ("s4", True), ("u4", False), ("f8_e4m3", True)]
)
def test_the_greatest_floats_stay_finite(name, symmetric):
    x = f32([[1, -1, 0.3, 0], [1, 0.9, 0.93, 0.97], [-1, -0.9, 0.2, 0.99]]) * np.finfo(f32).max
    y = jax.jit(lambda x: jdnn.fake_quantize(x, TYPES[name], group_shape=(-1,), symmetric=symmetric))(x)
    assert_allclose(np.asarray(y, np.float64), x, atol=0.15 * np.finfo(f32).max)


def test_int4_scales_beat_the_usual_choices():
    groups = W.reshape(5, 32, 48).astype(np.float64)
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    extreme = np.where(high > -low, high, low)

    def plain(scale, zero_point=0):
        return error((scale * (np.clip(np.rint(groups / scale) + zero_point, -8, 7) - zero_point)).reshape(W.shape))

    symmetric, asymmetric = (
        error(values(jdnn.quantize(W, "int4", group_shape=(32, 1), symmetric=s))) for s in (True, False)
    )
    assert symmetric < 0.97 * plain(extreme / -8) < plain(abs(extreme) / 7)
    assert asymmetric < 0.97 * plain((high - low) / 15, np.rint(-8 - 15 * low / (high - low)))
    assert asymmetric < symmetric


@pytest.mark.parametrize(
    "name, scale_name, group, bound",
    [
        ("f4_e2m1", "e8m0", 32, 0.125),
        ("f4_e2m1", "f8_e4m3", 16, 0.095),
        ("s8", "bf16", 32, 0.007),
        ("s4", "f16", 32, 0.1),
    ],
    ids=["mxfp4", "nvfp4", "bf16", "f16"],
)
def test_narrow_scales(name, scale_name, group, bound):
    t = jax.jit(lambda w: jdnn.prepack(w, TYPES[name], group_size=group, scale_dtype=TYPES[scale_name]))(W)
    assert (t.dtype, t.scale.dtype, t.scale.shape) == (TYPES[name], TYPES[scale_name], (160 // group, 48))
    assert error(values(t)) < bound


@pytest.mark.quick
@pytest.mark.parametrize(
    "group_shape, counts", [(None, (1, 1, 1)), ((-1, 1), (2, 1, 48)), ((-1,), (2, 80, 1)), ((32, 32), (2, 3, 2))]
)
def test_group_shapes(group_shape, counts):
    x = W.reshape(2, 80, 48)
    t = jax.jit(lambda x: jdnn.quantize(x, "int8", group_shape=group_shape))(x)
    assert t.scale.shape == counts
    codes, scale, _ = parts(t)
    assert abs(codes).max() == 127 and (abs(values(t) - x) <= 0.5001 * scale).all()


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
@pytest.mark.parametrize("group_shape", [None, (2, 1)])
def test_empty_tensors(shape, group_shape):
    fn = lambda x: jdnn.fake_quantize(x, "uint4", group_shape=group_shape, symmetric=False)  # noqa: E731
    assert jax.jit(fn)(np.zeros(shape, f32)).shape == shape


def test_fake_quantize_passes_gradients_straight_through():
    x = W[:4].astype(jnp.bfloat16)
    y, tangent = jax.jit(lambda x: jax.jvp(lambda x: jdnn.fake_quantize(x, "int4", scale=0.25), (x,), (x,)))(x)
    assert_array_equal(y, (np.clip(np.rint(x.astype(f32) * 4), -8, 7) / 4).astype(x.dtype), strict=True)
    assert_array_equal(tangent, x)


def test_differentiating_quantize_names_fake_quantize():
    with pytest.raises(TypeError, match="fake_quantize"):
        jax.grad(lambda x: jdnn.dequantize(jdnn.quantize(x, "int8")).sum())(W)


def test_as_quantized_reads_the_groups_off_the_scales():
    codes = np.arange(24).reshape(6, 4) % 16
    scale, zero_point = f32([[1, 2], [3, 4], [5, 6]]), np.array([[1, 2, 3, 4]])
    t = jdnn.as_quantized(codes, scale, zero_point, dtype="uint4", layout="ba")
    assert (t.dtype, t.groups, t.data.nbytes) == (jnp.uint4, ((2, 2), (-1, 1)), 12)
    assert_array_equal(jdnn.dequantize(t, "bfloat16"), np.kron(scale, np.ones((2, 2))) * (codes - zero_point))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "op, shape, counts", [("matmul", (2, 80, 48), (2, 3, 48)), ("inner_product", (48, 40, 2, 2), (48, 2, 1, 1))]
)
def test_prepack_quantizes_each_output_channel_in_groups(op, shape, counts, platform):
    w = W.reshape(shape)
    t = jax.jit(lambda w: jdnn.prepack(w, "uint8", op=op, group_size=32, symmetric=False, platform=platform))(w)
    assert (t.shape, t.scale.shape, t.zero_point.shape) == (shape, counts, counts)
    assert error(values(t), w) < 0.007


def test_prepack_keeps_what_is_already_quantized():
    x = Of((70, 9), "u4", "ba", (32, 1), (-1, 1)).draw(np.random.default_rng(0))
    assert_array_equal(values(jax.jit(jdnn.prepack)(x.argument)), x.real)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "of",
    [Of((37, 21), "u4", "any", (16, 1), (16, 1)), Of((37, 21), "s4", "ab", (4, 8)), Of((37, 21), "bf16", "BA4a8b2a")],
    ids=["prepacked", "plain", "blocked"],
)
def test_take(of, axis):
    x, indices = of.draw(np.random.default_rng(0)), np.array([[0, 20, 7], [-1, 7, 16]])
    take = jax.jit(lambda t, i: jdnn.take(t, i, axis))
    assert_array_equal(np.asarray(take(x.argument, indices), f32), x.real.take(indices, axis).astype(f32))
    assert np.isnan(np.asarray(take(x.argument, indices + 99), f32)).all()


@pytest.mark.quick
@pytest.mark.rotating
def test_int4_with_bias_gelu_and_residual_is_one_kernel(implementation):
    if implementation in ("xla", "interpret"):
        pytest.skip("the promise is the compiled kernels'")
    platform = "cuda" if implementation == "triton" else "cpu"
    x, w, bias = (jax.ShapeDtypeStruct(shape, f32) for shape in ((1, 4096), (4096, 4096), (4096,)))
    w = jax.eval_shape(lambda w: jdnn.prepack(w, "int4", group_size=64, platform=platform), w)

    def layer(x, w, bias):
        return jdnn.matmul(x, w, bias, post_ops=[jdnn.post.gelu_tanh(), jdnn.post.add(x)])

    (decision,) = jdnn.explain(layer, x, w, bias, platform=platform)
    assert (decision.implementation, decision.reorders) == (implementation, ())
    assert jax.jit(layer).lower(x, w, bias).compile().memory_analysis().temp_size_in_bytes < 4 * 4096 * 4096 / 10


def test_take_in_a_loop_does_not_widen_the_table():
    table = jdnn.prepack(np.ones((64, 4096), jnp.bfloat16))

    def follow(table, token):
        return jax.lax.fori_loop(0, 4, lambda _, i: i + jdnn.take(table, i, axis=1).sum().astype(i.dtype), token)

    compiled = jax.jit(follow).lower(table, np.zeros(1, np.int32)).compile()
    assert compiled(table, np.zeros(1, np.int32)) == 256
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 10


def test_an_empty_sum_of_scale_groups_requantizes_to_the_bias():
    w = jdnn.as_quantized(np.zeros((0, 3), np.int8), np.ones((0, 3), np.float32), group_shape=(32, 1))
    y = jdnn.matmul(np.zeros((2, 0), np.uint8), w, np.float32([4, -6, 8]), out_dtype="int8", out_scale=2.0)
    np.testing.assert_array_equal(y.codes(), [[2, -3, 4]] * 2)


@pytest.mark.parametrize("name, symmetric", [("s8", True), ("u8", False), ("s4", True)])
@pytest.mark.parametrize("length", [1024, 4096])
def test_nan_is_found_in_a_large_array(name, symmetric, length):
    x = np.ones((64, length), f32)
    x[3, 5] = np.nan
    t = jdnn.quantize(x, TYPES[name], group_shape=(-1,), symmetric=symmetric)
    assert_array_equal(np.isnan(t.scale[:, 0]), np.arange(64) == 3)
    assert_array_equal(jdnn.quantize(x, TYPES[name], scale=1.0).codes(), np.nan_to_num(x))
