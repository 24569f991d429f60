"""`convert` and `jdnn.jit` on filters that a model flips or reshapes before its convolution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jdnn
from tests.support.programs import assert_close, normal, operations, unpacked

X, W, STACK = normal((2, 5, 4, 16), (3, 2, 24, 16), (2, 3, 3, 16, 16))
NUMBERS = ("NHWC", "HWIO", "NHWC")


def transposed(w, x):
    return jax.nn.relu(lax.conv_transpose(x, w, (2, 3), "SAME", transpose_kernel=True))


def same(x, w, groups=1):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NUMBERS, feature_group_count=groups)


def converted(fn, w, x=X, **options):
    return jdnn.convert(fn, w, x, max_error=np.inf, **options)


@pytest.mark.parametrize("options", [{}, {"dtype": "int4", "group_size": 8, "symmetric": False}], ids=["f32", "int4"])
def test_a_transposed_convolution_reads_its_packed_filter(options):
    t = converted(transposed, W, **options)
    assert isinstance(t, jdnn.Tensor) and operations(jdnn.accelerate(transposed), t, X) == {"convolution": 1}
    assert_close(jdnn.jit(transposed)(t, X), jax.jit(transposed)(unpacked(t), X))


def test_a_flipped_filter_takes_static_codes():
    x = np.random.default_rng(0).integers(0, 256, X.shape).astype(np.float32)
    t = converted(transposed, W, x, dtype="int8", activations="static_int8", calibration=[(x,)])
    (decision,) = (d for d in jdnn.explain(jdnn.accelerate(transposed), t, x) if d.operation == "convolution")
    assert t.activations == "static_int8" and decision.problem.startswith("uint8")
    own = t.format.ranges.src
    rounded = np.clip(np.rint(x / own.scale) * own.scale, *own.ends).astype(np.float32)
    assert_close(jdnn.jit(transposed)(t, x), jax.jit(transposed)(unpacked(t), rounded))


def test_layers_of_a_stack_are_flipped_along_one_axis_and_have_gradients():
    def loss(stack, x):
        return jnp.square(lax.scan(lambda x, w: (same(x, w[:, ::-1]) / 8, None), x, stack)[0]).sum()

    t = converted(loss, STACK)
    assert isinstance(t, jdnn.Tensor) and "unpack" not in operations(jdnn.accelerate(loss), t, X)
    got = jax.jit(jax.value_and_grad(jdnn.accelerate(loss), 1))(t, X)
    assert_close(got, jax.jit(jax.value_and_grad(loss, 1))(STACK, X))


def test_calibration_pairs_each_tap_with_the_inputs_that_it_meets():
    """The inputs span 2 of 48 dimensions, so calibration can hide most of the rounding, but only in that order."""

    def fn(w, x):
        return lax.conv_general_dilated(x, w[::-1], (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))

    w, mix, basis = normal((3, 16, 8), (128, 2), (2, 48))
    x = (mix @ basis).reshape(-1, 3, 16)
    plain, calibrated = (converted(fn, w, x, dtype="int4", calibration=c) for c in (None, [(x,)]))
    errors = [np.linalg.norm(fn(unpacked(t) - w, x)) for t in (plain, calibrated)]
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize(
    "make",
    [
        lambda w: jdnn.quantize(w, "int8", group_shape=(1, -1, -1, 1)),
        lambda w: jdnn.quantize(w, "int4", layout="bcda"),
        lambda w: jdnn.pack(w, "Abcd2a"),
    ],
    ids=["scales", "nibbles", "blocks"],
)
def test_a_tensor_whose_bytes_cannot_be_flipped_is_unpacked(make):
    t = jax.eval_shape(make, W)
    assert operations(jdnn.accelerate(transposed), t, X)["unpack"] == 1


@pytest.mark.parametrize(
    "fn, note",
    [
        (lambda w, x: same(x, w[:, :, ::-1].swapaxes(2, 3)), "it goes to rev"),
        (lambda w, x: same(x, w.reshape(3, 2, 1, -1), 16), "as for a depth multiplier, would gain little"),
        (lambda w, x: same(x, w.reshape(6, 1, 24, 16).mT), "a reshape merges or splits the axes of the filter"),
    ],
    ids=["flipped channels", "depth multiplier", "merged taps"],
)
def test_the_report_says_why_a_filter_is_left(fn, note):
    w, (leaf,) = jdnn.convert(fn, W, X, return_report=True)
    assert w is W and leaf.note.endswith(note)
