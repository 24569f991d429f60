"""Bad input gets an error at trace time that names the argument, what was needed and what came."""

import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import Layout, Tensor, post
from tests.support import cases

X, W, IMAGE = (np.ones(shape, np.float32) for shape in ((4, 8), (8, 6), (2, 6, 3, 3)))
CODES, FLAT = W.astype(np.int8), np.ones(48, np.float32)

REFUSALS = {
    r"src must have at least one axis, got a scalar": lambda: jdnn.matmul(1.0, W),
    r"weights must have K = 8 rows .* got 6": lambda: jdnn.matmul(X, W.T),
    r"batch axes of src and weights must broadcast, got .*\(3, 3, 3\)": lambda: jdnn.matmul(IMAGE, IMAGE[0, :3]),
    r"src must be float32, .* got int32": lambda: jdnn.matmul(X.astype(np.int32), W),
    r"weights must be a JAX array, .* got list": lambda: jdnn.matmul(X, W.tolist()),
    r"must not pair an integer with an 8- or 4-bit float": lambda: jdnn.matmul(X.astype(jnp.float8_e5m2), CODES),
    r"bias must broadcast to .* \(4, 6\), got \(8,\)": lambda: jdnn.matmul(X, W, X[0]),
    r"y of post.add must broadcast .* got \(4, 8\)": lambda: jdnn.matmul(X, W, post_ops=[post.add(X)]),
    r"post_ops must be a list of post-ops": lambda: jdnn.matmul(X, W, post_ops=[post.relu]),
    r"post_ops must number at most 32, got 33": lambda: jdnn.matmul(X, W, post_ops=[post.relu()] * 33),
    r"out_layout must have rank 2 .* of rank 4": lambda: jdnn.matmul(X, W, out_layout="nchw"),
    r"out_dtype must be a JAX dtype, got oneDNN's name 'u8': write 'uint8'": lambda: jdnn.matmul(X, W, out_dtype="u8"),
    r"out_dtype must be .* got int4": lambda: jdnn.matmul(X, W, out_dtype="int4"),
    r"out_scale must .* got \[1, 5\]": lambda: jdnn.matmul(X, W, out_scale=FLAT[:5]),
    r"out_zero_point must lie in \[0, 255\] .* got -1": lambda: jdnn.matmul(X, W, out_dtype="uint8", out_zero_point=-1),
    r"precision must .* got 'exact'": lambda: jdnn.matmul(X, W, precision="exact"),
    r"implementation must .* got 'cuda'": lambda: jdnn.matmul(X, W, implementation="cuda"),
    r"weights must have shape \(OC, 6, 3, 3\) .* got \(8, 6\)": lambda: jdnn.inner_product(IMAGE, W),
    r"src must have 2 to 5 axes": lambda: jdnn.inner_product(FLAT, W),
    r"diff_dst must have shape \(N, 8\) .* got \(8, 6\)": lambda: jdnn.inner_product_backward_data(W, W),
    r"diff_dst must have shape \(4, OC\) .* got \(8, 6\)": lambda: jdnn.inner_product_backward_weights(X, W),
    r"layout must have rank 2 to hold shape \(4, 8\), got aBcd16b": lambda: jdnn.pack(X, "nChw16c"),
    r"layout must be a format tag or a Layout, got 3": lambda: jdnn.reorder(X, 3),
    r"post_ops of a reorder must have real operands": lambda: jdnn.reorder(X, post_ops=[post.add(1j)]),
    r"old of post.sum must broadcast to the result's shape": lambda: jdnn.reorder(X, post_ops=[post.sum(W)]),
    r"exactly one of group_size and groups": lambda: jdnn.shuffle(IMAGE, group_size=2, groups=3),
    r"axis must be one of the 4 axes .* got 4": lambda: jdnn.shuffle(IMAGE, groups=3, axis=4),
    r"dtype must be int8, .* got float16": lambda: jdnn.quantize(W, "float16"),
    r"x must be unquantized .*as_quantized": lambda: jdnn.quantize(CODES, "int4"),
    r"group_shape must be .* positive or -1, got \(0, 1\)": lambda: jdnn.quantize(W, "int8", group_shape=(0, 1)),
    r"symmetric must be True for float8_e5m2": lambda: jdnn.quantize(W, "float8_e5m2", symmetric=False),
    r"zero_point must come with a scale": lambda: jdnn.quantize(W, "int8", zero_point=1),
    r"zero_point must lie in \[-8, 7\] for int4, got 8": lambda: jdnn.quantize(W, "int4", scale=1.0, zero_point=8),
    r"zero_point must be an integer .* got float32": lambda: jdnn.as_quantized(CODES, 1.0, 0.5),
    r"scale must .* divide those of shape \[8, 6\], got \[3, 6\]": lambda: jdnn.as_quantized(CODES, W[:3]),
    r"scale must .* have 2 axes .* got \[6\]": lambda: jdnn.as_quantized(CODES, W[0]),
    r"codes must lie in \[0, 15\] for uint4, got -1": lambda: jdnn.as_quantized(-CODES, 1.0, dtype="uint4"),
    r"codes must be floating values, not their bits": lambda: jdnn.as_quantized(CODES, 1.0, dtype="float8_e5m2"),
    r"group_size must be positive.* got 0": lambda: jdnn.prepack(W, "int4", group_size=0),
    r"op must be 'matmul', 'inner_product' or 'convolution', got 'conv'": lambda: jdnn.prepack(W, op="conv"),
    r"indices must lie within the 8 rows .* got 0 to 8": lambda: jdnn.take(W, [0, 8]),
    r"flat must hold 64 elements .* got 48": lambda: Tensor.from_buffer(FLAT, (8, 6), "aB8b"),
    r"flat must hold at least 55 elements .* got 48": lambda: Tensor.from_buffer(FLAT, (8, 6), strides=(7, 1)),
    r"strides must not make elements .* overlap": lambda: Tensor.from_buffer(FLAT, (8, 6), strides=(5, 1)),
    r"shape must have fewer than 2\*\*60 elements": lambda: Tensor.from_buffer(FLAT[:0], (0, 2**40, 2**40)),
    r"index must lie inside shape \(2, 2\), got \(0, 2\)": lambda: Layout.parse("ab").offset((2, 2), (0, 2)),
    r"axes must permute the 2 axes .* got \(0, 0\)": lambda: cases.tensor(X).transpose((0, 0)),
    r"alpha of post.relu must be a number known at trace time": lambda: jax.jit(post.relu)(0.5),
    r"alpha of post.clip must be at most beta": lambda: post.clip(2, 1),
    r"post.clip\(alpha, beta\): missing": lambda: post.clip(2),
}


@pytest.mark.quick
@pytest.mark.parametrize("message", REFUSALS, ids=range(len(REFUSALS)))
def test_refusal(message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        jax.eval_shape(lambda: REFUSALS[message]())


GOOD_CALLS = {
    jdnn.matmul: (X, W),
    jdnn.inner_product: (X, X),
    jdnn.inner_product_backward_data: (X, W),
    jdnn.inner_product_backward_weights: (X, X),
    jdnn.reorder: (X, "ba"),
    jdnn.shuffle: {"x": IMAGE, "groups": 2},
    jdnn.max_pool: (IMAGE, 2),
    jdnn.pack: (X, "ba"),
    jdnn.unpack: (X,),
    jdnn.quantize: (W, "int8"),
    jdnn.fake_quantize: {"x": W, "dtype": "int8", "scale": 1.0},
    jdnn.dequantize: (CODES,),
    jdnn.as_quantized: (CODES, 1.0),
    jdnn.prepack: (W, "int8"),
    jdnn.take: (W, 1),
    Tensor.from_buffer: (FLAT, (8, 6)),
    Tensor.transpose: (cases.tensor(X),),
    Tensor.astype: (cases.tensor(X), "float16"),
    Tensor.__getitem__: (cases.tensor(X), 0),
    Layout.offset: (Layout.parse("ab"), (2, 2), (0, 1)),
    post.pow: (1.0, 2.0),
}
RUBBISH = [
    None, True, -1, 0, 2**70, 10**400, 1.5, float("nan"), 1j, "", "x", "ab", "float64",
    b"ab", (), (-5,), (2**70, 1), (1.5, 2), [None], [[1], [1, 2]], {}, object(), float, slice(2),
    np.zeros((0, 0)), np.array(["a"]), np.array([None]),
    np.array([1, 2]), np.ones((8, 6), bool), np.ones((8, 6), np.complex64), np.dtype("U3"), np.datetime64(0, "s"),
    Tensor(None), Tensor("a"), Tensor(X, X), Layout(()),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fn", GOOD_CALLS, ids=lambda fn: fn.__name__)
def test_rubbish_in_any_argument_gets_a_result_or_an_error_that_explains(fn):
    signature, good, unexplained = inspect.signature(fn), GOOD_CALLS[fn], []
    good = good if isinstance(good, dict) else signature.bind(*good).arguments
    for name in {name for name, p in signature.parameters.items() if p.kind != p.VAR_POSITIONAL} - {"self"}:
        for value in RUBBISH:
            try:
                jax.eval_shape(lambda: fn(**good | {name: value}))  # noqa: B023
            except Exception as error:
                words = str(error).split()
                if not isinstance(error, TypeError | ValueError | IndexError) or not {"must", "needs"} & set(words):
                    unexplained.append(f"{name}={repr(value)[:30]}: {type(error).__name__}: {str(error)[:90]}")
    assert not unexplained, "\n".join(unexplained)


def test_the_limits_themselves_work():
    x = np.arange(2**12, dtype=np.float32).reshape((2,) * 12)
    np.testing.assert_array_equal(jdnn.reorder(x, "lkjihgfedcba").data, x.T)
    assert np.count_nonzero(jdnn.reorder(X, "AB256a256b").data) == X.size


@pytest.mark.quick
def test_importing_jdnn_needs_no_extra_and_starts_no_back_end():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "jax_triton", "flax", "equinox"]))
import jax, jdnn
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
assert len(jax.devices("cpu")) == 3
with jax.default_device(jax.devices("cpu")[0]):
    assert jdnn.matmul(jax.numpy.ones(3), jax.numpy.ones(3)) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
