"""Each variant of the Triton kernels gives right values: on the GPU if there is one, else in the interpreter."""

import concurrent.futures
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post
from jdnn.kernels import dispatch
from jdnn.kernels.problem import Product
from jdnn.kernels.triton import access, hardware, program, tiles
from jdnn.kernels.triton.hardware import Target

pytest.importorskip("triton")

ON_GPU = hardware.device() is not None
KERNELS = "triton" if ON_GPU else "interpret"
BF16, E4M3, E5M2, E2M1 = jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn
RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15)}


@pytest.fixture
def run(monkeypatch):
    """Calls `fn` on the kernels, planned for a GPU of few processors so that small shapes count as large."""

    def call(fn, *args, processors=4, capability=90, descriptors=False, **changes):
        target = Target(capability, processors, descriptors)
        if ON_GPU:
            real = hardware.current()
            if descriptors and not real.descriptors:
                pytest.skip("this GPU or toolchain has no TMA")
            target = replace(target, capability=real.capability)

        def plan(problem):
            made = program.plan(problem, target)
            if isinstance(problem, Product):
                made = replace(made, tiles=replace(made.tiles, **changes))
            call.plans.append(made)
            return made

        def forced(*args):
            with jdnn.config(implementation=KERNELS):
                return fn(*args)

        call.plans = []
        monkeypatch.setattr(dispatch.implementation(KERNELS), "plan", plan)
        result = jax.jit(forced)(*args)
        assert call.plans
        call.tiles = next((p.tiles for p in call.plans if isinstance(p.problem, Product)), None)
        return result

    return call


def whole(shape, dtype, seed=0, bound=4):
    """Small integers, whose products and sums are exact in every type and order, TF32 included."""
    low, high = RANGES.get(dtype, (-bound, bound))
    values = np.random.default_rng(seed).integers(low, high + 1, shape)
    return values.astype(dtype.replace("4", "8") if dtype in RANGES else dtype)


def f64(x):
    return np.asarray(x).astype(np.float64)


def spread(x, shape, groups):
    for axis, group in enumerate(groups):
        x = np.repeat(x, shape[axis] if group == -1 else group, axis)
    return f64(x)[tuple(map(slice, shape))]


def quantized(shape, dtype, groups, *, shifted=False, layout=None, seed=1, scale_dtype=np.float32):
    """A function that makes a Tensor, and the values that it stands for. Scales are powers of two."""
    counts = [1 if g == -1 else -(-n // g) for n, g in zip(shape, groups, strict=True)]
    codes = whole(shape, dtype if dtype in RANGES else np.float32, seed)
    codes = codes if dtype in RANGES else codes.astype(dtype)
    scale = (2.0 ** whole(counts, np.float32, seed + 1, bound=1)).astype(scale_dtype)
    zero_point = whole(counts, dtype, seed + 2) if shifted else None
    values = (f64(codes) - (spread(zero_point, shape, groups) if shifted else 0)) * spread(scale, shape, groups)
    with jdnn.config(implementation="xla"):
        make = jax.jit(lambda c, s, z: jdnn.as_quantized(c, s, z, dtype=dtype, group_shape=groups, layout=layout))
        return make(codes, scale, zero_point), values


def to_f32(x, w):
    return jdnn.matmul(x, w, out_dtype=jnp.float32)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "variant"),
    [
        pytest.param((40, 72, 24), np.float32, {}, {"splits": 1}, marks=pytest.mark.quick),
        ((256, 128, 512), BF16, {}, {"m": 128, "n": 256, "warps": 8}),
        ((1200, 40, 136), np.float16, {"capability": 86}, {"m": 128, "n": 64, "stages": 3}),
        ((130, 67, 131), BF16, {}, {"m": 64, "n": 64, "k": 32}),
        ((1, 200, 72), BF16, {}, {"swapped": True, "splits": 1}),
        ((200, 64, 1), BF16, {}, {"swapped": False, "n": 16}),
        pytest.param((3, 1100, 72), BF16, {}, {"swapped": True, "splits": 4}, marks=pytest.mark.quick),
        ((72, 2048, 72), BF16, {"processors": 16}, {"swapped": False, "splits": 4}),
        pytest.param((264, 136, 520), BF16, {"descriptors": True}, {"persistent": True}, marks=pytest.mark.quick),
        ((136, 256, 256), E4M3, {}, {"k": 128}),
        ((136, 96, 80), E4M3, {"capability": 80}, {}),
        ((16, 96, 80), E5M2, {}, {"swapped": True}),
    ],
)
def test_dense(run, shape, dtype, options, variant):
    m, k, n = shape
    x, w = whole((m, k), dtype), whole((k, n), dtype, 1)
    np.testing.assert_array_equal(run(to_f32, x, w, **options), f64(x) @ f64(w))
    if not ON_GPU:
        assert {name: getattr(run.tiles, name) for name in variant} == variant


@pytest.mark.parametrize(("dtype", "layouts"), [(BF16, "ba ab"), (BF16, "ab ba"), ("int8", "ab ba"), (E4M3, "ab ba")])
def test_descriptors_read_either_order(run, dtype, layouts):
    x, w = whole((272, 272), dtype), whole((272, 272), dtype, 1)
    result = run(to_f32, *map(jdnn.pack, (x, w), layouts.split()), descriptors=True)
    np.testing.assert_array_equal(result, f64(x) @ f64(w))
    assert run.tiles.persistent


@pytest.mark.parametrize(("precision", "error"), [("default", 4097), ("high", 4097), ("highest", 0)])
def test_each_precision_keeps_its_bits(run, tf32, precision, error):
    """2049 is a TF32 number and 1. A product in TF32 loses both ones."""
    x, w = 2049 * np.eye(16, dtype=np.float32), np.full((16, 16), 2049, np.float32)
    np.testing.assert_array_equal(run(lambda x, w: jdnn.matmul(x, w, precision=precision), x, w), 2049**2 - error)


@pytest.mark.parametrize(
    ("m", "activations", "dtype", "groups", "shifted", "layout"),
    [
        pytest.param(2, BF16, "int4", (32, 1), False, "BA16b32a", marks=pytest.mark.quick),
        (2, np.float16, "uint4", (128, 1), True, "BA16b32a"),
        (130, BF16, "int4", (64, 1), True, "BA16b32a"),
        (2, np.float32, "uint4", (256, 1), True, "ab"),
        (5, BF16, "int4", (48, 8), True, "AB3a3b"),
        (5, BF16, "int4", (17, 1), True, "ba"),
        (5, BF16, "uint8", (3, 2), True, "ab"),
        (5, BF16, "uint8", (-1, 1), True, "ba"),
        (5, BF16, "int8", (-1, 1), False, "ba"),
        (5, np.float16, "int8", (64, 1), True, "ba"),
        (5, np.float16, E2M1, (32, 1), False, "ba"),
        (5, BF16, E2M1, (32, 1), False, "BA16b32a"),
        (5, np.float16, E2M1, (16, 1), False, "ab"),
        (5, BF16, E4M3, (128, 128), False, "ba"),
    ],
)
def test_quantized_weights_forward_and_backward(run, m, activations, dtype, groups, shifted, layout):
    w, values = quantized((601, 41) if "3" in layout else (624, 48), dtype, groups, shifted=shifted, layout=layout)
    x, dy = whole((m, len(values)), activations), whole((m, values.shape[1]), activations)
    y, dx = run(lambda x, dy, w: (to_f32(x, w), to_f32(dy, w.T)), x, dy, w)
    np.testing.assert_array_equal(y, f64(x) @ values)
    np.testing.assert_array_equal(dx, f64(dy) @ values.T)


@pytest.mark.parametrize("dtype", ["uint4", "uint8"])
def test_words_in_the_order_of_wgmma_and_of_mma(run, dtype):
    w, values = quantized((200, 64), dtype, (128, 1), shifted=True, layout="BA16b32a")
    x = whole((4, 200), BF16)
    for capability in (80, 90):
        np.testing.assert_array_equal(run(to_f32, x, w, capability=capability), f64(x) @ values)
        assert run.tiles.by_words


@pytest.mark.parametrize("scale_dtype", [BF16, E4M3, jnp.float8_e8m0fnu])
def test_unrolled_groups_and_narrow_scales(run, scale_dtype):
    w, values = quantized((1024, 32), E2M1, (32, 1), layout="BA16b32a", scale_dtype=scale_dtype)
    x = whole((1, 1024), BF16)
    np.testing.assert_array_equal(run(to_f32, x, w), f64(x) @ values)
    assert run.tiles.unroll > 1 and run.tiles.splits > 1


@pytest.mark.parametrize("m", [3, 70])
@pytest.mark.parametrize(
    ("src", "weights"),
    [
        (("uint8", (1, -1), False), ("int8", (-1, 1), False)),
        (("uint8", (1, -1), True), ("uint8", (-1, 1), True)),
        (("int8", (-1, -1), True), ("uint4", (32, 1), True)),
        (("uint8", (1, 24), True), ("int8", (48, 1), True)),
        (("int8", (1, -1), False), ("int4", (5, 1), False)),
        (("int8", (1, 1), False), ("int4", (-1, 1), False)),
    ],
)
def test_integers(run, m, src, weights):
    x, x_values = quantized((m, 100), src[0], src[1], shifted=src[2], seed=5)
    w, w_values = quantized((100, 72), weights[0], weights[1], shifted=weights[2], layout="ba")
    result = run(lambda x, w: jdnn.matmul(x, w, out_dtype=jnp.int32), x, w)
    np.testing.assert_array_equal(result, np.rint(x_values @ w_values))


def test_split_integer_sums_stay_exact(run):
    x, w, bias = np.full((1, 2049), 255, np.uint8), np.full((2049, 2), 127, np.int8), np.int32([0, 2**31 - 9])
    np.testing.assert_array_equal(run(jdnn.matmul, x, w, bias), [[2049 * 255 * 127, 2**31 - 1]])
    assert run.tiles.splits > 1


def test_long_integer_sums_do_not_wrap(run):
    x, w = np.full((1, 70000), 255, np.uint8), np.full((70000, 1), -128, np.int8)
    assert run(to_f32, x, w, k=256) == np.float32(-2284800000)


def test_a_group_too_long_for_an_int32_is_cut_where_its_scale_changes(run):
    x, codes = np.zeros((1, 2 * 33792), np.int8), np.ones((2 * 33792, 1), np.int8)
    x[0, 33788:33798] = 1
    w = jdnn.as_quantized(codes, np.float32([[1], [2]]))
    assert run(to_f32, x, w, k=256, splits=1) == 4 * 1 + 6 * 2


def test_row_major_int8_weights_are_made_k_major_for_many_rows(run):
    x, w = whole((512, 32), "int8"), whole((32, 48), "int8", 1)
    np.testing.assert_array_equal(run(jdnn.matmul, x, w), f64(x) @ f64(w))
    assert run.plans[0].problem.weights.data.layout.tag == "ba"


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("layout", ["ab", "ba", "AB3a3b"])
def test_requantizing_epilogue(run, splits, layout):
    x, w, bias, keep = whole((7, 40), BF16), whole((40, 9), BF16, 1), whole(9, np.float32), whole((7, 9), np.int32) > 0

    def layer(x, w, bias, keep):
        steps = [post.relu(0.5), post.select(keep, 12.0)]
        return jdnn.matmul(x, w, bias, post_ops=steps, out_dtype="int8", out_scale=0.4, out_layout=layout)

    y = f64(x) @ f64(w) + bias
    codes = np.clip(
        np.rint(np.where(keep, np.where(y > 0, y, y / 2), 12).astype(np.float32) / np.float32(0.4)), -128, 127
    ).astype(np.int8)
    expected = jdnn.layouts.pack(jnp.asarray(codes), jdnn.Layout.parse(layout))
    np.testing.assert_array_equal(run(layer, x, w, bias, keep, splits=splits).data, expected)


def test_stacks_and_broadcast_batches(run):
    w, values = quantized((3, 64, 24), "int4", (1, 32, 1), shifted=True, layout="aCB16c32b")
    x = whole((2, 1, 5, 64), BF16)
    one, every = run(lambda x, w, i: (to_f32(x, w[i]), to_f32(x, w)), x, w, 2)
    np.testing.assert_array_equal(one, f64(x) @ values[2])
    np.testing.assert_array_equal(every, f64(x) @ values)


@pytest.mark.parametrize("layouts", ["nChw16c OIhw16i16o", "nchw ohwi", "nhwc aBcd12b"])
def test_inner_product_ignores_and_clears_padding(run, layouts):
    x, w, dy = whole((5, 19, 3, 2), np.float32), whole((21, 19, 3, 2), np.float32, 1), whole((5, 21), np.float32, 2)

    def passes(x, w, dy):
        packed = [jdnn.pack(a, tag) for a, tag in zip((x, w), layouts.split(), strict=True)]
        real = [jdnn.pack(jnp.ones_like(a), tag) for a, tag in zip((x, w), layouts.split(), strict=True)]
        y, pullback = jax.vjp(jdnn.inner_product, *jax.tree.map(lambda a, r: jnp.where(r, a, jnp.nan), packed, real))
        return y, *(gradient.data for gradient in pullback(dy))

    y, dx, dw = run(passes, x, w, dy)
    np.testing.assert_array_equal(y, np.einsum("nchw,ochw->no", x, w))
    gradients = np.einsum("no,ochw->nchw", dy, w), np.einsum("no,nchw->ochw", dy, x)
    for got, expected, tag in zip((dx, dw), gradients, layouts.split(), strict=True):
        np.testing.assert_array_equal(got, jdnn.layouts.pack(jnp.asarray(expected), jdnn.Layout.parse(tag)))


def test_scale_groups_that_lie_wholly_in_padding(run):
    w, values = quantized((8, 17, 2), "int8", (1, 16, -1), layout="aBc32b")
    wide, wide_values = quantized((8, 17, 2), "int8", (1, 16, -1), layout="aBc64b")
    x = whole((3, 17, 2), BF16)
    results = run(lambda x, *ws: [jdnn.inner_product(x, w, out_dtype=jnp.float32) for w in ws], x, w, wide)
    for result, expected in zip(results, (values, wide_values), strict=True):
        np.testing.assert_array_equal(result, np.einsum("ncw,ocw->no", f64(x), expected))


def test_every_candidate_of_the_tuner(run):
    x, w = whole((20, 600), BF16), whole((600, 72), BF16, 1)
    run(to_f32, x, w)
    options = list(tiles.candidates(run.plans[0].problem, run.tiles.target))
    assert len(options) > 6
    for option in options:
        changes = {name: value for name, value in vars(option).items() if name != "target"}
        np.testing.assert_array_equal(run(to_f32, x, w, **changes), f64(x) @ f64(w))


def test_offsets_of_64_bits(run, monkeypatch):
    monkeypatch.setattr(access, "INT32_LIMIT", 1)
    w, values = quantized((96, 40), "int4", (32, 1), layout="BA16b32a")
    x = whole((9, 96), BF16)
    y, moved = run(lambda x, w: (to_f32(x, w), jdnn.reorder(x, "ba").data), x, w)
    np.testing.assert_array_equal(y, f64(x) @ values)
    np.testing.assert_array_equal(moved, x.T)
    assert all("tl.int64" in program.kernels(plan)[0].source for plan in run.plans)


@pytest.mark.parametrize(
    ("source", "result"), [("nchw", "nChw16c"), ("nChw16c", "nhwc"), ("nChw8c", "aBcd12b"), ("nhwc", "ABcd4b16a4b")]
)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_reorder(run, source, result, dtype):
    x = whole((3, 20, 9, 7), dtype, bound=100)
    moved = run(lambda x: jdnn.reorder(jdnn.pack(x, source), result).data, x)
    np.testing.assert_array_equal(moved, jdnn.layouts.pack(jnp.asarray(x), jdnn.Layout.parse(result)))


@pytest.mark.parametrize("layout", ["nchw", "nhwc", pytest.param("nChw16c", marks=pytest.mark.quick)])
def test_shuffle(run, layout):
    x = whole((2, 30, 5, 3), BF16, bound=100)
    result = run(lambda x: jdnn.unpack(jdnn.shuffle(jdnn.pack(x, layout), group_size=5)), x)
    np.testing.assert_array_equal(result, x.reshape(2, 6, 5, 5, 3).swapaxes(1, 2).reshape(x.shape))


@pytest.mark.parametrize("layout", ["ab", "ba", "BA16b32a", "AB3a3b"])
def test_quantizing_to_four_bits(run, layout):
    x = whole((37, 9), np.float32, bound=40)
    t = run(lambda x: jdnn.reorder(x, layout, dtype="int4", scale=4.0), x)
    codes = jdnn.layouts.pack(jnp.asarray(np.clip(np.rint(x / 4), -8, 7).astype(np.int8)), jdnn.Layout.parse(layout))
    nibbles = np.pad(np.asarray(codes).view(np.uint8) & 15, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    np.testing.assert_array_equal(t.data, nibbles[..., ::2] | nibbles[..., 1::2] << 4)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1])
def test_small_floats_round_and_decode_at_every_bfloat16(run, dtype, capability):
    x = np.arange(1 << 16, dtype=np.uint16).view(BF16).astype(np.float32)
    limit = float(jnp.finfo(dtype).max)
    expected = np.clip(np.nan_to_num(x) if dtype == E2M1 else x, -limit, limit).astype(dtype).astype(np.float32)

    def round_trip(x):
        return jdnn.reorder(jdnn.reorder(x, dtype=dtype, scale=1.0), dtype=jnp.float32).data

    np.testing.assert_array_equal(run(round_trip, x, capability=capability), expected)


@pytest.mark.skipif(ON_GPU, reason="tests the interpreter")
def test_interpreter_refuses_to_leave_the_arrays(run):
    from jdnn.kernels.triton.evaluator import evaluate

    run(to_f32, whole((16, 16), BF16), whole((16, 16), BF16))
    with pytest.raises(IndexError, match="outside its arrays"):
        evaluate(program.kernels(run.plans[0])[0], whole((15, 16), BF16), whole((15, 16), BF16))


def test_threads_run_side_by_side():
    def product(n):
        x, w = whole((8, 200), np.float32), whole((200, n), np.float32, n)
        np.testing.assert_array_equal(jdnn.matmul(x, w, implementation=KERNELS), x @ w)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(product, range(20, 28)))


@pytest.mark.parametrize(("layout", "channels", "group"), [("nhwc", 48, 4), ("nChw16c", 64, 4), ("nChw16c", 32, 8)])
def test_a_shuffle_that_is_a_transpose(run, layout, channels, group):
    x = np.arange(2 * channels * 3, dtype=np.float32).reshape(2, channels, 3, 1)
    y = run(lambda t: jdnn.shuffle(t, group_size=group), jdnn.pack(x, layout))
    np.testing.assert_array_equal(jdnn.unpack(y), x.reshape(2, -1, group, 3).swapaxes(1, 2).reshape(x.shape))


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_model_through_accelerate(run, activations):
    """Each group of 32 activations has 127 as its largest magnitude, so narrowing loses nothing."""

    def model(params, x):
        return jax.lax.scan(lambda total, own: (total + jax.nn.relu(x @ own["w"] + own["b"]), None), x, params)[0]

    rng = np.random.default_rng(0)
    x, w, b = (rng.integers(-7, 8, shape).astype(np.float32) for shape in ((5, 64), (2, 64, 64), (2, 64)))
    x[:, ::32] = 127
    weights = jdnn.as_quantized(w.astype(np.int8), np.ones((2, 2, 64), np.float32), dtype="int4")
    params = {"w": jdnn.prepack(weights, activations=activations, platform="cuda"), "b": b}
    expected = x + np.maximum(x.astype(np.float64) @ w + b[:, None], 0).sum(0)
    np.testing.assert_array_equal(run(jdnn.accelerate(model), params, x), expected)
