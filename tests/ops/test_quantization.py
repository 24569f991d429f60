"""`quantize` and its relatives: the codes, the quality of computed scales, and values that are not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jdnn
from tests.support import reference
from tests.support.cases import Of
from tests.support.programs import assert_close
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


def edge_of(source):
    """Columns of four values: at the top of the type's range, in its last binades, and at its bottom."""
    info, rng = jnp.finfo(source), np.random.default_rng(0)
    fixed = [[1, -1, 0, 0], [1, 0.9, 0.93, 0.97], [-1, -0.9, 0.2, 0.99], [1, 0, 0, 0], [-1, -1, -1, -1]]
    random = rng.uniform(-1, 1, (2, 100, 4))
    random[0, :, 0] = rng.choice([-1, 1], 100)
    least = np.array(fixed) * [[[float(info.tiny)]], [[float(info.smallest_subnormal)]]]
    x = np.concatenate([np.concatenate([fixed, *random]) * float(info.max), *least]).T.astype(source)
    x[2, 0] = 1
    return x


def pairings():
    """All of them. One for each kind of code is not slow, with the types of source and scale taking turns."""
    scales = [*reference.FLOATS, "f8_e4m3", "e8m0"]
    for i, source in enumerate(reference.FLOATS):
        for j, (name, symmetric) in enumerate(KINDS):
            for k, scale in enumerate(scales):
                yield pytest.param(
                    source, name, symmetric, scale, marks=[pytest.mark.slow] * ((i, k) != (j % 3, j % 5))
                )


@pytest.mark.parametrize("source, name, symmetric, scale", list(pairings()))
def test_finite_weights_stay_finite(source, name, symmetric, scale):
    x, (_, most) = edge_of(TYPES[source]), reference.limits(source)
    options = {"symmetric": symmetric, "scale_dtype": TYPES[scale]}
    y = values(jax.jit(lambda x: jdnn.quantize(x, TYPES[name], group_shape=(-1, 1), **options))(x))
    assert (abs(y) <= most).all()
    if scale in ("f32", "bf16"):  # the others are too short or too coarse to follow
        step = {"s8": 0.01, "u8": 0.01, "f8_e4m3": 0.04, "f8_e5m2": 0.08}.get(name, 0.2)
        assert_allclose(y, x.astype(np.float64), atol=(step + float(jnp.finfo(TYPES[scale]).eps)) * most)


@pytest.mark.rotating
@pytest.mark.parametrize("source", ["bf16", pytest.param("f16", marks=pytest.mark.slow)])
def test_every_way_there_and_back_stays_finite(source, implementation):
    def round_trips(x):
        packed = jdnn.prepack(x, "uint8", symmetric=False)
        return [
            jdnn.dequantize(packed, x.dtype),
            jdnn.reorder(packed, "ab", dtype=x.dtype).data,
            jdnn.take(packed, jnp.arange(len(x)), dtype=x.dtype),
            jdnn.matmul(jnp.eye(len(x), dtype=x.dtype), packed, precision="highest"),
            jdnn.fake_quantize(x, "uint8", group_shape=(-1, 1), symmetric=False),
            jdnn.dequantize(jdnn.reorder(x, dtype="uint8", group_shape=(-1, 1)), x.dtype),
        ]

    x = edge_of(TYPES[source])
    for y in jax.jit(round_trips)(x):
        assert_allclose(np.asarray(y, np.float64), x.astype(np.float64), atol=0.01 * reference.limits(source)[1])


def test_a_code_that_would_overflow_costs_nothing_unless_it_is_used():
    t = jdnn.quantize(np.float16([57344, -8192]), "int4", scale_dtype="float8_e8m0fnu")
    assert values(t).tolist() == [57344, -8192]


def test_float64_beyond_the_range_of_scales_saturates():
    with jax.enable_x64():
        t = jax.jit(lambda x: jdnn.quantize(x, "int8", group_shape=(-1,)))(np.array([[1e300, -1e300], [1, np.inf]]))
        assert_allclose(jdnn.dequantize(t), np.array([[127 / 128, -1], [np.nan] * 2]) * np.finfo(f32).max, rtol=1e-6)


def test_fake_quantize_with_a_given_scale_saturates_in_its_type():
    y = jdnn.fake_quantize(np.float16([65504, -np.inf, 1400]), "int8", scale=1000.0)
    assert y.tolist() == [65504, -65504, 1000]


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


@pytest.mark.quick
def test_the_gradient_of_a_learnt_step_size():
    def total(scale):
        return jdnn.fake_quantize(f32([-0.7, 0.3, 1.1, 50]), "int8", scale=scale).sum()

    assert_allclose(jax.grad(total)(0.25), -0.2 - 0.2 - 0.4 + 127, rtol=1e-6)


@pytest.mark.parametrize(
    "name, source, zero_point",
    [("s4", "f32", None), ("u4", "bf16", np.arange(48)[None] % 16), ("f4_e2m1", "f32", None)],
    ids=["symmetric", "zero points", "floating codes"],
)
@pytest.mark.usefixtures("strict")
def test_step_sizes_in_groups_under_every_transformation(name, source, zero_point):
    rng, groups = np.random.default_rng(0), (16, 1)
    x, dy = W[:40].astype(TYPES[source]), rng.normal(size=(40, 48)).astype(TYPES[source])
    scales = rng.uniform(0.1, 0.3, (2, 3, 48)).astype(f32)

    def fake(x, scale):
        return jdnn.fake_quantize(x, TYPES[name], group_shape=groups, scale=scale, zero_point=zero_point)

    def energy(scale):
        return jnp.square(fake(x, scale).astype(f32)).sum() / 2

    @jax.jit
    def derivatives(x, scales):
        return (
            jax.vmap(lambda scale: jax.vjp(fake, x, scale)[1](dy))(scales),
            jax.jvp(lambda scale: fake(x, scale), (scales[0],), (scales[1],))[1],
            jax.grad(lambda scale: jax.grad(energy)(scale).sum())(scales[0]),
        )

    def slope(scale):
        shift, (least, most) = 0 if zero_point is None else zero_point, reference.limits(name)
        steps = x.astype(np.float64) / reference.spread(scale, x.shape, groups)
        inside = abs(steps) < 7 if name == "f4_e2m1" else abs(steps + shift - (most + least) / 2) < 8
        assert 0.5 < inside.mean() < 0.99
        return reference.cast(steps + shift, name) - shift - steps * inside

    def summed(terms):
        return np.add.reduceat(terms, [0, 16, 32])

    (dx, d_scales), tangent, second = derivatives(x, scales)
    tolerance = 1e-5 if source == "f32" else 2**-7
    assert_array_equal(dx, [dy, dy])
    assert_close(d_scales, np.stack([summed(slope(scale) * dy.astype(np.float64)) for scale in scales]))
    assert_close(tangent, slope(scales[0]) * reference.spread(scales[1], x.shape, groups), tolerance)
    assert_close(second, summed(slope(scales[0]) ** 2), tolerance)


def test_values_that_are_not_finite_leave_the_gradient_of_a_step_size_finite():
    slopes = jax.jacfwd(lambda s: jdnn.fake_quantize(f32([np.inf, -np.inf, np.nan]), "uint8", scale=s, zero_point=3))
    assert jax.jit(slopes)(0.5).tolist() == [252, -3, -3]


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
