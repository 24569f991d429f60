"""The values of convolutions, on XLA and on the CPU's kernels, and their errors."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jdnn
from jdnn.formats import Coding
from jdnn.kernels import dispatch
from jdnn.kernels.llvm.runtime import jit
from tests import fuzz
from tests.support import llvm_hosts, problems
from tests.support.cases import Of
from tests.support.convolutions import Convolution, General, Geometry
from tests.support.programs import partly_slow

f32 = np.float32
ISAS = ["avx2", "avx512_vnni", "avx512_bf16", "neon_dot", "neon_i8mm"]
ONES = np.ones((2, 4, 6, 6), f32)
FILTER = np.ones((6, 4, 3, 3), f32)


@pytest.fixture(params=["xla", "llvm"])
def on_cpu(request):
    with jax.default_device(jax.devices("cpu")[0]), jdnn.config(implementation=request.param):
        yield request.param


def case(geometry, direction="forward", first=None, second=None, **options):
    shapes = geometry.shapes(direction)
    return Convolution(geometry, Of(shapes[0], **first or {}), Of(shapes[1], **second or {}), direction, **options)


LAST, ANY, BY_CHANNEL = {"tag": "nhwc"}, {"tag": "any"}, {"type": "s8", "tag": "any", "scale": (1, -1, -1, -1)}
STEM, WIDE = Geometry((2, 3, 21, 19), (20, 3, 7, 7), 2, 3), Geometry((3, 80, 30, 29), (40, 80, 3, 3), 1, 1)
ATROUS = Geometry((3, 160, 6, 9), (32, 160, 3, 3), 1, ((4, 7), (3, 3)), 3)
STRIDED = Geometry((2, 20, 9, 8), (24, 20, 3, 3), 2, 1)
DEPTHWISE = Geometry((2, 19, 9, 14), (19, 1, 3, 3), 2, 1, groups=19)
CASES = {
    "a first layer": case(STEM, first=LAST, second=ANY, out_layout="nhwc"),
    "channels first, in tiles that span two images": case(
        STEM, second=ANY, bias=Of((20, 1, 1)), post_ops=(("relu",),), out_type="bf16", out_layout="nchw"
    ),
    "a first layer's weights": case(Geometry((4, 3, 60, 50), (8, 3, 3, 3), 2, 1), "backward_weights", LAST),
    "several blocks and tasks": case(WIDE, second=ANY, bias=Of((40, 1, 1)), post_ops=(("relu",),)),
    "weights that are transposed after": case(Geometry((1, 32, 4, 4), (33, 32, 3, 3)), "backward_weights", LAST),
    "a first layer in bytes": case(STEM, first={"type": "u8", **LAST}, second={"type": "s8", **ANY}, out_type="s32"),
    "a first layer in bfloat16": case(STEM, first={"type": "bf16", **LAST}, second={"type": "bf16", **ANY}),
    "rows of taps in the padding": case(ATROUS, first=LAST, second=ANY, out_layout="nhwc"),
    "rows of taps in the padding, backwards": case(ATROUS, "backward_data", LAST, ANY, out_layout="nhwc"),
    "rows of taps at the zero point": case(
        ATROUS, first={"type": "u8", "zero_point": ()}, second={"type": "s8", **ANY}, out_type="s32"
    ),
    "phases": case(STRIDED, "backward_data", LAST, ANY, out_layout="nChw8c"),
    "patches": case(Geometry((2, 3, 16, 12), (10, 3, 4, 4), 4), "backward_data"),
    "zero points": case(STRIDED, first={"type": "u8", "zero_point": ()}, second={"type": "s8", **ANY}, out_type="s32"),
    "narrowed": case(STRIDED, first=LAST, second=BY_CHANNEL, activations="int8"),
    "narrowed in groups": case(
        Geometry((2, 64, 9), (12, 32, 3), 1, 2, groups=2),
        second={"type": "s4", "tag": "any", "scale": (1, 16, -1)},
        activations="int8",
    ),
    "narrowed, with one tap": case(Geometry((2, 16, 5, 6), (9, 16, 1, 1), 2, 1), second=BY_CHANNEL, activations="int8"),
    "groups that cut a block": case(
        Geometry((1, 24, 5, 5), (24, 12, 3, 3), groups=2), first={"tag": "nChw16c"}, out_layout="nChw16c"
    ),
    "groups that begin within a byte": case(
        Geometry((2, 2, 12), (6, 1, 3), 3, groups=2), "backward_data", second={"type": "u4", "tag": "cba"}
    ),
    "five vectors of channels": case(Geometry((1, 8, 7, 6), (160, 4, 1, 1), groups=2), first=LAST, out_layout="nhwc"),
    "depthwise": case(DEPTHWISE, first=LAST, second=ANY, bias=Of((19, 1, 1)), post_ops=(("relu",),)),
    "depthwise, with rows prefetched": case(
        Geometry((2, 40, 90, 91), (40, 1, 3, 3), 2, 1, groups=40), first=LAST, second=ANY, out_layout="nhwc"
    ),
    "depthwise data": case(DEPTHWISE, "backward_data", {"tag": "nChw16c"}, out_layout="nChw16c"),
    "depthwise weights": case(DEPTHWISE, "backward_weights"),
    "input dilation": General(Geometry((2, 5, 7), (9, 5, 4), 3, 2, 2, 1, 2), ((0, 2, 1), (2, 1, 0), (0, 2, 1))),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    with jax.default_device(jax.devices("cpu")[0]):
        fuzz.check(CASES[name].build(np.random.default_rng(0)), "llvm", xla=False)


@pytest.mark.parametrize("name", partly_slow(CASES, ["phases", "zero points", "depthwise weights"]))
def test_case_on_xla(name):
    fuzz.check(CASES[name].build(np.random.default_rng(0)), "xla")


@pytest.mark.parametrize("kind", ["convolution", "depthwise"])
@pytest.mark.parametrize("isa", partly_slow(ISAS, ISAS[:2]))
def test_a_random_convolution_between_guard_pages(isa, kind):
    with jax.default_device(jax.devices("cpu")[0]), llvm_hosts.using(isa), llvm_hosts.guard_pages():
        fuzz.check(problems.problem(ISAS.index(isa), kinds=(kind,), large=0), "llvm", xla=False)


@pytest.mark.quick
def test_padding_is_the_zero_point(on_cpu):
    image = jdnn.as_quantized(np.full((1, 1, 2, 2), 130, np.uint8), f32(1), np.uint8(128))
    assert_array_equal(jdnn.convolution(image, np.ones((1, 1, 3, 3), np.int8), padding="SAME").ravel(), [8] * 4)


def test_windows_at_the_ends(on_cpu):
    one, three = np.ones((1, 1, 1), f32), np.ones((1, 1, 3), f32)
    assert_array_equal(jdnn.convolution(one, 2 * one, 5.0, padding=[(2, 2)]).ravel(), [5, 5, 7, 5, 5])
    assert_array_equal(jdnn.convolution(f32([[[1, 2, 3, 4]]]), three, strides=2, padding="SAME").ravel(), [6, 7])
    gradient = jax.grad(lambda x: jdnn.convolution(x, three, strides=2).sum())(jnp.ones((1, 1, 6)))
    assert_array_equal(gradient.ravel(), [1, 1, 2, 1, 1, 0])


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_value_that_is_not_finite_stays_within_its_windows(activations, on_cpu):
    x = np.ones((2, 8, 9), f32)
    x[0, 0, 4] = np.inf
    y = jdnn.convolution(x, jdnn.prepack(np.ones((8, 8, 3), f32), "int8", op="convolution", activations=activations))
    spoilt = np.nan if activations else np.inf
    np.testing.assert_allclose(y[:, 0], [[24, 24, spoilt, spoilt, spoilt, 24, 24], [24] * 7], rtol=1e-6)


def test_a_long_integer_sum_saturates(on_cpu):
    x, w = np.full((1, 12000, 3), 255, np.uint8), np.full((2, 12000, 3), 255, np.uint8)
    w[1] = 1
    assert_array_equal(jdnn.convolution(x, w).ravel(), [2**31 - 1, 255 * 36000])


def test_weights_with_a_table_stand_for_its_values(on_cpu):
    t = jdnn.as_quantized(np.arange(6, dtype=np.uint8).reshape(2, 1, 3), f32(2), dtype="uint4")
    coding = Coding(table=tuple(float(code**2) for code in range(16)))
    w = jdnn.Tensor(*t.leaves, *[None] * len(coding.groupings), format=dataclasses.replace(t.format, coding=coding))
    assert_array_equal(jdnn.convolution(np.ones((1, 2, 3), f32), w, groups=2).ravel(), [10, 100])


def test_empty_axes(on_cpu):
    assert jdnn.convolution(ONES[:0], FILTER).shape == (0, 6, 4, 4)
    assert_array_equal(jdnn.convolution(ONES[:, :0], FILTER[:, :0], 3.0), np.full((2, 6, 4, 4), 3))


@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
def test_scratch_does_not_grow_with_the_batch(direction, groups, monkeypatch):
    choices, choose = [], dispatch.choose
    monkeypatch.setattr(dispatch, "choose", lambda *args: choices.append(choose(*args)) or choices[-1])
    for batch in (1024, 65536):
        g = Geometry((batch, 32, 28, 28), (32, 32 // groups, 3, 3), 2, 1, groups=groups)
        shapes = g.shapes(direction)
        function = getattr(jdnn, f"convolution_{direction}".removesuffix("_forward"))

        def call(x, y, function=function, shape=shapes[2:] * (direction != "forward"), g=g):
            return function(x, y, *shape, **g.options, implementation="llvm")

        jdnn.explain(call, *(jax.ShapeDtypeStruct(s, f32) for s in shapes[:2]), platform="cpu")
    few, many = (jit.generate(choice.plan).scratch_bytes for choice in choices)
    assert many <= 1.25 * few


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("channels", [240, 60])
def test_weights_prepacked_for_their_groups_are_not_reordered(channels, dtype):
    def layer(x, w):
        return jdnn.convolution(x, jdnn.prepack(w, dtype, op="convolution", groups=3, platform="cpu"), groups=3)

    x, w = (jax.ShapeDtypeStruct(shape, f32) for shape in ((1, 240, 14, 14), (channels, 80, 1, 1)))
    assert jdnn.explain(layer, x, w, platform="cpu")[-1].reorders == ()


def test_groups_that_do_not_fit_are_refused_by_prepack():
    with pytest.raises(ValueError, match="groups must be positive and divide the 6 output channels of weights, got 4"):
        jdnn.prepack(FILTER, op="convolution", groups=4)
    with pytest.raises(ValueError, match="groups must be 1 for matmul, got 2"):
        jdnn.prepack(FILTER, groups=2)


def test_what_is_no_jdnn_convolution_goes_to_jax():
    x, w = np.arange(32, dtype=f32).reshape(4, 2, 4), np.ones((2, 2, 2), f32)
    expected = lax.conv_general_dilated(x, w, (1,), "VALID", batch_group_count=2)
    assert_array_equal(jdnn.conv_general_dilated(x, jdnn.pack(w, "cba"), (1,), "VALID", batch_group_count=2), expected)
    with pytest.raises(NotImplementedError, match="batch_group_count=2"):
        jdnn.conv_general_dilated(x, w, (1,), "VALID", batch_group_count=2, implementation="llvm")


def test_a_gpu_leaves_it_to_xla():
    (decision,) = jdnn.explain(jdnn.convolution, ONES, FILTER, platform="cuda")
    assert decision.implementation == "xla" and "cuDNN" in decision.declined[0][1]


ERRORS = {
    r"src must have shape \(N, IC, \*spatial\).*got \(4, 6\)": {"src": ONES[0, :, 0]},
    r"weights must have shape \(OC, 2, \*window\).*in 2 groups, got \(6, 4, 3, 3\)": {"groups": 2},
    "groups must be positive and divide the 4 channels of src, got 3": {"groups": 3},
    "groups must divide the 6 output channels of weights, got 4": {"weights": FILTER[:, :1], "groups": 4},
    "groups must be an integer, got 1.0": {"groups": 1.0},
    "weights must fit the padded src, which is 6 long on spatial axis 1, got a window that spans 7": {
        "dilation": (1, 3)
    },
    "weights must have a window of at least one tap": {"weights": FILTER[..., :0]},
    "strides must be positive.*got 0": {"strides": 0},
    r"strides must have one entry for each of the 2 spatial axes, got \(1, 1, 1\)": {"strides": (1, 1, 1)},
    "dilation must be an integer or a sequence of integers, got 1.5": {"dilation": 1.5},
    "padding must be one of.*got 'CIRCULAR'": {"padding": "CIRCULAR"},
    r"padding must be one of.*got \[\(1, 2, 3\), 1\]": {"padding": [(1, 2, 3), 1]},
    r"bias must have one value for each of the 6 output channels, got \(4,\)": {"bias": np.ones(4, f32)},
}


@pytest.mark.parametrize("message", ERRORS)
def test_error(message):
    with pytest.raises((ValueError, TypeError), match=message):
        jdnn.convolution(**{"src": ONES, "weights": FILTER} | ERRORS[message])


def test_a_diff_dst_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"diff_dst must have shape \(2, 6, 4, 4\).*got \(2, 4, 6, 6\)"):
        jdnn.convolution_backward_data(ONES, FILTER, ONES.shape)


def test_an_image_that_is_cut_at_one_end_and_padded_at_the_other(on_cpu):
    images = jnp.ones((2, 45, 34))
    got = jdnn.convolution(images, jnp.ones((96, 45, 1)), strides=3, padding=[(-1, 3)])
    assert_array_equal(got, np.broadcast_to(f32([45] * 11 + [0]), (2, 96, 12)))
    got = jdnn.convolution(jnp.ones((2, 8, 6, 6)), jnp.ones((8, 8, 2, 2)), padding=[(-1, 1)] * 2)
    assert_array_equal(got, np.broadcast_to(8 * np.outer(*[f32([2, 2, 2, 2, 1])] * 2), (2, 8, 5, 5)))
