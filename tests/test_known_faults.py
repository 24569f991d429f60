"""Inputs on which other libraries went wrong. Each stands for a kind of fault, on every implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jdnn
from jdnn import post
from tests.support import cases, reference

f32 = np.float32


def run(fn, *args, **options):
    return jax.jit(lambda *args: fn(*args, **options))(*args)


def packed_matmul(src, weights, **options):
    """The product with the weights as they come, and prepacked."""
    return [jdnn.matmul(src, w, **options) for w in (weights, jdnn.prepack(weights))]


@pytest.mark.quick
@pytest.mark.parametrize("a, b", [(np.uint8(200), np.int8(100)), (np.uint8(255), np.int8(-128)), (np.int8(-128),) * 2])
def test_pairs_of_products_do_not_saturate_at_16_bits(a, b, implementation):
    for y in run(packed_matmul, np.full((1, 4), a), np.full((4, 1), b)):
        assert y.dtype == np.int32
        assert_array_equal(y, [[4 * int(a) * int(b)]])


def test_an_integer_sum_never_passes_through_a_float(implementation):
    x = np.full((1, 2049), 127, np.int8)
    assert_array_equal(run(jdnn.matmul, x, x.T), [[33048321]])


@pytest.mark.rotating
def test_an_integer_bias_is_added_exactly_and_saturates(implementation):
    x, bias = np.full((1, 3), 127, np.int8), np.array([2**30 + 1, 2**31 - 2, -(2**31)], np.int32)
    y = run(jdnn.matmul, x, x.T * np.array([1, 1, -1], np.int8), bias)
    assert_array_equal(y, [[2**30 + 1 + 48387, 2**31 - 1, -(2**31)]])


@pytest.mark.parametrize(
    "k, code, dtype, right",
    [(33026, np.uint8(255), f32, f32(33026 * 255 * 255)), (70000, np.int8(-128), np.int32, -(2**31))],
)
@pytest.mark.rotating(2)
def test_a_long_sum_does_not_wrap(k, code, dtype, right, implementation):
    """The first is the shortest sum that can."""
    x, w = np.full((1, k), 255, np.uint8), np.full((k, 1), code)
    np.testing.assert_allclose(run(jdnn.matmul, x, w, out_dtype=dtype), [[right]], rtol=2.0**-23 * (dtype is f32))


TENTH = float(f32(0.1))


@pytest.fixture
def cpu_kernels():
    with jax.default_device(jax.devices("cpu")[0]), jdnn.config(implementation="llvm"):
        yield


@pytest.mark.parametrize("shape", [(100_003, 19), (3, 262_144)])
def test_sums_along_and_over_rows_do_not_drift(shape, cpu_kernels):
    @jdnn.accelerate
    def means(x):
        y = jnp.abs(x) * (x / x.max(-1, keepdims=True))
        return y.mean(0), y.mean(-1)

    x = np.full(shape, TENTH, f32)
    assert {decision.implementation for decision in jdnn.explain(means, x)} == {"llvm"}
    assert f"across dimensions = [{np.argmax(shape)}]" not in jax.jit(means).lower(x).as_text()  # XLA has no long sum
    for y in run(means, x):
        np.testing.assert_allclose(y, TENTH, rtol=3e-7)


@pytest.mark.parametrize("m, k, n, rtol", [(4, 16_000, 256, 5e-6), (1, 2**20, 1, 5e-7), (8, 2**21, 8, 1.1e-5)])
def test_a_long_product_does_not_drift(m, k, n, rtol, cpu_kernels):
    """One run of 512 tenths is off by 4e-6, and one of 1,024 by 1e-5."""
    for y in run(packed_matmul, np.full((m, k), TENTH, f32), np.ones((k, n), f32)):
        np.testing.assert_allclose(y, k * TENTH, rtol=rtol)


@pytest.mark.parametrize("window", [(300, 300), (50_000,)])
def test_the_average_of_a_large_window_does_not_drift(window, cpu_kernels):
    x = jdnn.pack(np.full((1, 5, *window), TENTH, f32), "nhwc" if len(window) == 2 else "nwc")
    np.testing.assert_allclose(jdnn.avg_pool(x, window), TENTH, rtol=2e-7)


@pytest.mark.parametrize(
    "shape, taps", [((1, 16, 200_000), (3,)), ((600, 16, 20, 20), (3, 3)), ((1, 4, 50_000), (40,))]
)
def test_the_gradient_of_a_depthwise_filter_does_not_drift(shape, taps, cpu_kernels):
    layout, channels = "nhwc" if len(taps) == 2 else "nwc", shape[1]
    dy = np.ones((*shape[:2], *(n - t + 1 for n, t in zip(shape[2:], taps, strict=True))), f32)
    x, shape = jdnn.pack(np.full(shape, TENTH, f32), layout), (channels, 1, *taps)
    dw, _ = jdnn.convolution_backward_weights(x, jdnn.pack(dy, layout), shape, groups=channels, with_bias=False)
    np.testing.assert_allclose(dw, dy[:, 0].size * TENTH, rtol=3e-6)


def test_a_long_depthwise_filter_does_not_drift(cpu_kernels):
    y = jdnn.convolution(np.full((1, 4, 20_005), TENTH, f32), np.ones((4, 1, 20_000), f32), groups=4)
    np.testing.assert_allclose(y, 20_000 * TENTH, rtol=2e-7)


def test_the_gradients_of_a_filter_and_a_bias_do_not_drift(cpu_kernels):
    x, dy = np.ones((4, 2, 250_002), f32), np.full((4, 3, 250_000), TENTH, f32)
    for gradient in jdnn.convolution_backward_weights(x, dy, (3, 2, 3)):
        np.testing.assert_allclose(gradient, 1e6 * TENTH, rtol=1e-5)


def narrowing(*shape, **options):
    return jdnn.prepack(np.random.default_rng(1).standard_normal(shape, f32), "int8", activations="int8", **options)


def convolve(x, *shape, groups=1, **options):
    return jdnn.convolution(x, narrowing(*shape, op="convolution", groups=groups), groups=groups, **options)


INDEPENDENT = {
    "causal": ((2, 32, 40), lambda x: convolve(x, 16, 32, 4, padding=[(3, 0)]), np.s_[..., :20], np.s_[..., :20]),
    "depthwise": ((2, 32, 40), lambda x: convolve(x, 32, 1, 4, groups=32), np.s_[..., :23], np.s_[..., :20]),
    "pointwise": ((2, 32, 40), lambda x: convolve(x, 16, 32, 1), np.s_[..., :20], np.s_[..., :20]),
    "a corner": ((2, 20, 9, 9), lambda x: convolve(x, 16, 20, 3, 3), np.s_[:1, :, :5, :5], np.s_[:1, :, :3, :3]),
    "a group": ((2, 32, 9), lambda x: convolve(x, 16, 16, 3, groups=2), np.s_[:, :16], np.s_[:, :8]),
    "mapped": ((2, 1, 16, 9), jax.vmap(lambda x: convolve(x, 8, 16, 3)), np.s_[:1, ..., :5], np.s_[:1, ..., :3]),
    "experts": ((9, 32), lambda x: jdnn.ragged_dot(x, narrowing(2, 32, 16), [4, 5]), np.s_[:2], np.s_[:2]),
    "einsum": ((3, 5, 32), lambda x: jdnn.einsum("htd,hde->hte", x, narrowing(3, 32, 8)), np.s_[:1, :2], np.s_[:1, :2]),
}
"""The shape of src, a function of it, a part of src, and the part of the result that depends on nothing else."""


@pytest.mark.parametrize("name", INDEPENDENT)
def test_int8_activations_share_no_scale_between_independent_positions(name, cpu_kernels):
    shape, fn, kept, results = INDEPENDENT[name]
    x = np.random.default_rng(0).standard_normal(shape, f32)
    loud, fn = 100 * x, jax.jit(fn)
    loud[kept] = x[kept]
    assert_array_equal(np.asarray(fn(loud))[results], np.asarray(fn(x))[results])


def test_highest_precision_is_not_tf32(implementation, tf32):
    y = run(jdnn.matmul, 2049 * np.eye(16, dtype=f32), np.full((16, 16), 2049, f32), precision="highest")
    assert_array_equal(y, np.full((16, 16), 2049**2))


def test_activations_are_not_narrowed_for_quantized_weights(implementation, tf32):
    w = cases.tensor(np.eye(16).astype(jnp.int4), None, np.ones((1, 1), f32), None, (-1, -1))
    assert_array_equal(run(jdnn.matmul, np.full((2, 16), 2**23 + 1, f32), w, precision="highest"), 2**23 + 1)


def test_a_tail_of_columns_keeps_its_grouped_zero_points(implementation):
    def fn(x, w, zero_points):
        return packed_matmul(jdnn.as_quantized(x, 1.0, 1), jdnn.as_quantized(w, np.ones((2, 3), f32), zero_points))

    zero_points = np.array([[1] * 3, [3] * 3], np.int8)
    for y in run(fn, np.full((32, 64), 3, np.uint8), np.full((64, 3), 5, np.int8), zero_points):
        assert_array_equal(y, np.full((32, 3), 384))


@pytest.mark.rotating
def test_a_linear_post_op_comes_after_the_bias(implementation):
    y = run(jdnn.matmul, f32([[1, 2]]), f32([[3], [4]]), f32([10]), post_ops=[post.linear(2, 0)])
    assert_array_equal(y, [[42]])


def test_relu_keeps_nan(implementation):
    y = run(jdnn.matmul, f32([[np.nan], [-2], [3]]), f32([[1]]), post_ops=[post.relu()])
    assert_array_equal(y, [[np.nan], [0], [3]])


@pytest.mark.parametrize("dtype", [f32, jnp.bfloat16])
@pytest.mark.rotating(2)
def test_nan_and_infinity_stay_in_their_rows_and_columns(dtype, implementation):
    x, w = np.ones((7, 19)), np.ones((19, 21))
    x[1, 18], x[6, 0], w[18, 20], w[0, 3] = np.nan, np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        right = (x[:, :, None] * w).sum(1)
    for y in run(packed_matmul, x.astype(dtype), w.astype(dtype)):
        assert_array_equal(np.asarray(y, f32), right)


@pytest.mark.rotating
def test_a_post_op_leaves_padding_zero(implementation):
    zeros = np.zeros((3, 3), f32)
    y = run(jdnn.matmul, zeros, zeros, post_ops=[post.exp()], out_layout="AB16b16a")
    assert_array_equal(np.unique(np.asarray(y.data), return_counts=True), [[0, 1], [247, 9]])
    assert_array_equal(reference.load(y), np.ones((3, 3)))


@pytest.mark.rotating
def test_a_reorder_leaves_padding_zero(implementation):
    y = run(jdnn.reorder, cases.tensor(np.ones((1, 17, 9, 5), f32), "nChw16c"), layout="nChw4c")
    assert_array_equal(np.unique(np.asarray(y.data), return_counts=True), [[0, 1], [135, 765]])


CONVERSIONS = {
    "overflow to int32": ([3e9, -3e9, np.inf, np.nan], np.int32, None, None, [2**31 - 1, -(2**31), 2**31 - 1, 0]),
    "the last float32 in an int32": ([2**31 - 128, 2**31], np.int32, None, None, [2**31 - 128, 2**31 - 1]),
    "no truncation": ([2.7, -2.7, 0.5, 1.5, 2.5, 300, np.nan], np.int8, 1.0, None, [3, -3, 0, 2, 2, 127, 0]),
    "tie with an odd zero point": ([0.5, 1.5, 2.5], np.uint8, 1.0, 1, [2, 2, 4]),
    "e4m3 saturates": ([500, -np.inf, 17, 19, np.nan], jnp.float8_e4m3fn, None, None, [448, -448, 16, 20, np.nan]),
}


@pytest.mark.parametrize("name", CONVERSIONS)
@pytest.mark.rotating(2)
def test_results_round_half_to_even_and_saturate(name, implementation):
    values, dtype, scale, zero_point, right = CONVERSIONS[name]

    def fn(x):
        product = jdnn.matmul(x[:, None], f32([1]), out_dtype=dtype, out_scale=scale, out_zero_point=zero_point)
        return product, jdnn.reorder(x, dtype=dtype, scale=scale, zero_point=zero_point)

    for y in run(fn, f32(values)):
        assert_array_equal(reference.load(y).astype(np.float64), right)


@pytest.mark.parametrize("name", list(CONVERSIONS)[2:])
def test_quantize_rounds_half_to_even_and_saturates(name):
    values, dtype, scale, zero_point, right = CONVERSIONS[name]
    t = jdnn.quantize(f32(values), dtype, scale=scale or 1.0, zero_point=zero_point)
    assert_array_equal(reference.load(t).astype(np.float64), right)


@pytest.mark.rotating
def test_an_empty_axis_gives_the_bias_and_zero_gradients(implementation):
    bias = f32([5, -1])
    assert_array_equal(run(jdnn.matmul, np.ones((4, 0), f32), np.ones((0, 2), f32), bias), [[5, -1]] * 4)
    gradients = run(
        jax.grad(lambda *args: jdnn.matmul(*args).sum(), (1, 2)), f32(np.ones((0, 3))), f32([[1, 2]] * 3), bias
    )
    assert_array_equal(np.vstack(gradients), np.zeros((4, 2)))


@pytest.mark.slow
def test_offsets_pass_32_bits(implementation):
    if implementation == "interpret":
        pytest.skip("the interpreter would take hours over 2**31 elements")
    y = np.asarray(run(jdnn.matmul, np.ones((65537, 1), np.int8), np.ones((1, 32768), np.int8), out_dtype=np.int8))
    assert y.size > 2**31 and y[-1].min() == y.min() == y.max() == 1


@pytest.mark.slow
def test_a_copy_passes_32_bits(implementation):
    if implementation == "interpret":
        pytest.skip("the interpreter would take hours over 2**31 elements")
    x = np.zeros((4, 2**14 + 1, 2**15), np.int8)
    x[:, -1, -1] = 1, 2, 3, 4
    y = np.asarray(run(jdnn.shuffle, x, group_size=2, axis=0))
    assert y[:, -1, -1].tolist() == [1, 3, 2, 4] and np.count_nonzero(y) == 4


@pytest.mark.parametrize("size", [0, 4, 7, -2])
@pytest.mark.parametrize("argument", ["group_size", "groups"])
def test_a_shuffle_group_must_divide_the_channels(argument, size):
    with pytest.raises(ValueError, match=rf"{argument} must be a positive divisor of .* 6 channels, got {size}"):
        jdnn.shuffle(np.ones((1, 6), f32), **{argument: size})


@pytest.mark.rotating(2)
def test_a_short_last_group_counts(implementation):
    def fn(x, codes, scale):
        return packed_matmul(x, jdnn.as_quantized(codes, scale, dtype="int4", group_shape=(256, 1)))

    for y in run(fn, np.ones((1, 288), f32), np.ones((288, 1), np.int8), f32([[1], [2]])):
        assert_array_equal(y, [[320]])


@pytest.mark.parametrize("rows", [2, 0])
def test_too_few_scales_are_refused(rows):
    with pytest.raises(ValueError, match=r"scale must .* \[4, 8\]"):
        jdnn.as_quantized(np.ones((128, 8), np.int8), np.ones((rows, 8), f32), dtype="int4", group_shape=(32, 1))


@pytest.mark.rotating
def test_sum_leaves_its_operand_alone(implementation):
    fn = jax.jit(lambda x, c: (jdnn.matmul(x, x, post_ops=[post.sum(c)]), c))
    x, c = jnp.ones((16, 16)), jnp.ones((16, 16))
    for _ in range(2):
        y, same = fn(x, c)
        assert_array_equal(y, 17)
        assert_array_equal([same, c], 1)


def test_tiny_products_call_no_kernel():
    """What keeps ``vmap(grad)`` of a tiny layer as fast as plain JAX is that it compiles to plain JAX."""
    fn = jax.vmap(jax.grad(lambda w, x: jnp.tanh(jdnn.matmul(x, w)).sum()), (None, 0))
    decisions = jdnn.explain(fn, np.ones((3, 3), f32), np.ones((8, 3, 3), f32))
    assert [decision.implementation for decision in decisions] == ["xla", "xla"]


@pytest.mark.rotating(2)
@pytest.mark.parametrize(("dtype", "code", "rows", "group"), [("int8", -128, 1, 64), ("int4", -8, 20, 32)])
def test_every_implementation_has_the_range_that_the_manual_states(implementation, dtype, code, rows, group):
    """The first src takes a group's unscaled sum to 2**127, and the second is the least normal number."""
    large = 2.0**127 / (group * -code)
    scale = np.full((64 // group, 32), 2.0**-20, np.float32)
    for size, scales in ((large, scale), (2.0**-126, 1 / scale)):
        w = jdnn.prepack(jdnn.as_quantized(np.full((64, 32), code, np.int8), scales, dtype=dtype))
        y = jdnn.matmul(jnp.full((rows, 64), size, "bfloat16"), w, out_dtype="float32")
        np.testing.assert_array_equal(y, 64 * code * size * float(scales[0, 0]))


def of_every_size(*shape):
    """Small integers times 2**-116 (1e-35), 2**113 (1e34) and 2**122, whose sums with codes would overflow."""
    x = np.random.default_rng(0).integers(1, 4, shape)
    return [x * 2.0**exponent for exponent in (-116, 113, 122)]


def small_weights(*shape):
    """Their products with those are normal numbers."""
    return np.random.default_rng(1).uniform(2**-9, 2**-8, shape).astype(f32)


@pytest.mark.rotating
@pytest.mark.parametrize(
    "dtype, options, src, m, n",
    [
        ("int4", {"group_size": 32}, f32, 1, 70),
        ("uint4", {"group_size": 64, "symmetric": False}, f32, 3, 70),
        ("int8", {}, f32, 1, 70),
        ("int8", {}, f32, 20, 3),
        ("int8", {}, jnp.bfloat16, 20, 70),
        ("float8_e4m3fn", {}, f32, 20, 70),
    ],
)
def test_quantized_weights_take_activations_of_any_size(dtype, options, src, m, n, implementation):
    if implementation in ("interpret", "triton") or jax.default_backend() == "gpu":
        pytest.skip("on a GPU, sums of codes must stay within float32")
    w = jdnn.prepack(small_weights(1024, n), dtype, **options)
    for x in of_every_size(m, 1024):
        y = jdnn.matmul(x.astype(src), w, out_dtype=f32, post_ops=[post.linear(0.5)])
        np.testing.assert_allclose(y, x @ np.asarray(jdnn.dequantize(w), np.float64) / 2, rtol=1e-4)


def test_quantized_experts_and_filters_take_activations_of_any_size(cpu_kernels):
    experts = jdnn.prepack(small_weights(2, 256, 20), "int8")
    values = np.asarray(jdnn.dequantize(experts), np.float64)
    for x in of_every_size(5, 256):
        y = jdnn.ragged_dot(x.astype(f32), experts, np.int32([1, 4]))
        np.testing.assert_allclose(y, np.vstack([x[:1] @ values[0], x[1:] @ values[1]]), rtol=1e-4)
    for groups, length, dtype in ((1, 40, f32), (1, 6, f32), (1, 40, jnp.bfloat16), (16, 40, f32)):
        w = jdnn.prepack(small_weights(16, 16 // groups, 3), "int8", op="convolution", groups=groups)
        for x in of_every_size(2, 16, length):
            size, options = x.min(), {"feature_group_count": groups}
            right = jax.lax.conv_general_dilated(f32(x / size), jdnn.dequantize(w), (1,), "SAME", **options) * size
            y = jdnn.convolution(x.astype(dtype), w, padding="SAME", groups=groups, out_dtype=f32)
            np.testing.assert_allclose(y, right, rtol=1e-4)
            if groups == 1:
                dx = jdnn.convolution_backward_data(x.astype(dtype), w, x.shape, padding="SAME", out_dtype=f32)
                flipped = jdnn.dequantize(w)[..., ::-1].swapaxes(0, 1)
                np.testing.assert_allclose(dx, jax.lax.conv(f32(x / size), flipped, (1,), "SAME") * size, rtol=1e-4)


def test_each_examples_gradient_through_a_layer_of_its_own_choosing():
    stack, x = np.random.default_rng(0).standard_normal((2, 3, 8, 8), f32)

    def gradients(layer):
        return jax.vmap(jax.grad(lambda x, i: jnp.sin(x @ layer(i)).sum()))(x, jnp.array([2, 0, 2]))

    got, right = gradients(lambda i: jdnn.Tensor(stack)[i]), gradients(lambda i: jnp.asarray(stack)[i])
    np.testing.assert_allclose(got, right, atol=1e-5)
