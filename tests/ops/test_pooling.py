"""Pooling on XLA and on every instruction set: against NumPy, `lax.reduce_window` and oneDNN."""

import functools
import random
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import jdnn
from tests import fuzz
from tests.support import llvm_hosts, onednn, problems
from tests.support.cases import Of
from tests.support.onednn import pooling as onednn_pooling
from tests.support.pooling import Pool, random_pool
from tests.support.programs import assert_close, calls_a_kernel, collectives, normal, on_cpu, partly_slow

pytestmark = on_cpu

TABLE = {
    "resnet's stem": Pool("max", Of((2, 19, 15, 23), tag="nhwc"), 3, 2, 1, grad=True),
    "blocked, with a tail": Pool("avg_inside", Of((2, 19, 9, 14), "bf16", "nChw16c"), 3, 2, 1, grad=True),
    "planes": Pool("max", Of((1, 21, 7, 9)), (2, 3), (2, 1), ((0, 1), (1, 0)), grad=True),
    "a stride that leaves under four pixels": Pool("max", Of((1, 47, 2, 2)), 1, 2),
    "global": Pool("avg", Of((2, 64, 7, 7), tag="nChw8c"), 7, 7, grad=True),
    "more taps than a byte counts": Pool("max", Of((1, 8, 600), tag="nwc"), 300, 150, 9, grad=True),
    "three axes, dilated": Pool("avg", Of((1, 3, 5, 6, 7), "f16", "ndhwc"), 2, (1, 2, 3), 1, 2, grad=True),
    "bytes": Pool("max", Of((1, 80, 6, 6), "s8", "nhwc"), 3, 1, 1),
    "a zero point under the padding": Pool("avg", Of((2, 9, 5, 5), "u8", "nhwc", (), (-1, 1, -1, -1)), 3, 1, 1),
    "a blocked batch": Pool("max", Of((3, 5, 4, 4), "s32", "NChw16n16c"), 2, 2),
    "no images": Pool("max", Of((0, 4, 4, 4), tag="nChw8c"), 2, 2, grad=True),
}


def skip_triton(implementation):
    if implementation not in ("xla", "llvm"):
        with pytest.raises(NotImplementedError, match="left to XLA, which has cuDNN"):
            jdnn.max_pool(np.ones((1, 1, 2), np.float32), 2)
        return True


@pytest.mark.rotating
@pytest.mark.parametrize("name", TABLE)
def test_table(name, implementation):
    if not skip_triton(implementation):
        fuzz.check(TABLE[name].build(np.random.default_rng(zlib.crc32(name.encode()))), implementation, xla=False)


@pytest.mark.parametrize("seed", partly_slow(range(8), [1, 2]))
def test_random_problem_between_guard_pages(seed):
    case = random_pool(random.Random(seed), seed == 0, problems.tag).build(np.random.default_rng(seed))
    with llvm_hosts.guard_pages():
        fuzz.check(case, "llvm", xla=False)


def row(*values):
    return np.float32(values).reshape(1, 1, -1)


def test_padding_never_wins_and_nan_always_does(forced):
    assert jdnn.max_pool(row(-3, -1, -2), 2, strides=1, padding=1).ravel().tolist() == [-3, -1, -1, -2]
    assert_array_equal(
        jdnn.max_pool(row(1, np.nan, 2, -np.inf, -np.inf), 2, strides=1), row(np.nan, np.nan, 2, -np.inf)
    )


def test_ties_and_nans_send_the_gradient_where_jax_does(forced):
    x = np.round(normal((2, 3, 7, 8))[0])
    x[0, 0, 2, 3] = x[1, 2, 4, 4] = np.nan
    theirs = jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 1), "VALID").sum())
    assert_array_equal(jax.jit(jax.grad(lambda x: jdnn.max_pool(x, (3, 2), strides=(2, 1)).sum()))(x), theirs(x))


@pytest.mark.parametrize("dtype", ["int8", "uint4"])
def test_a_quantized_maximum_is_that_of_the_values_whatever_the_scales_sign(dtype):
    codes = np.random.default_rng(0).integers(0, 16, (1, 3, 5, 4), np.int8)
    t = jdnn.pack(jdnn.as_quantized(codes, np.float32([0.5, -2, 1]).reshape(1, 3, 1, 1), 3, dtype=dtype), "nChw4c")
    pooled = jdnn.max_pool(t, 2, padding="SAME")
    assert (pooled.dtype, pooled.layout) == (t.dtype, t.layout)
    assert_array_equal(jdnn.dequantize(pooled), jdnn.max_pool(jdnn.dequantize(t), 2, padding="SAME"))


def ours(x):
    t = jdnn.max_pool(jdnn.pack(x, "nChw8c"), 3, strides=2, padding=1)
    return jnp.sin(jdnn.unpack(jdnn.avg_pool(t, 2, strides=1)))


def theirs(x):
    """By slices, which JAX can differentiate any number of times."""
    x = jnp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-9)
    x = jnp.stack([x[..., i : i + 5 : 2, j : j + 5 : 2] for i in range(3) for j in range(3)]).max(0)
    return jnp.sin((x[..., 1:, 1:] + x[..., 1:, :-1] + x[..., :-1, 1:] + x[..., :-1, :-1]) / 4)


def gradient(f):
    return jax.grad(lambda x: jnp.square(f(x)).sum())


TRANSFORMATIONS = {
    "vmap of grad": lambda f: lambda x: jax.vmap(gradient(f), 2)(jnp.stack([x, -x], 2)),
    "jacfwd": lambda f: lambda x: jax.jacfwd(lambda s: f(x * s[0] + s[1]))(jnp.array([2.0, 1.0])),
    "grad twice": lambda f: gradient(gradient(f)),
    "scan and checkpoint": lambda f: gradient(lambda x: lax.map(jax.checkpoint(f), jnp.stack([x, -x]))),
}
(X,) = normal((4, 16, 6, 5))


@pytest.mark.quick
@pytest.mark.parametrize("name", partly_slow(TRANSFORMATIONS, ["vmap of grad", "jacfwd"]))
def test_transformation(name, strict):
    with jdnn.config(implementation="llvm"):
        assert_close(*(jax.jit(TRANSFORMATIONS[name](f))(X) for f in (ours, theirs)))


@pytest.mark.quick
def test_export_with_a_symbolic_batch():
    outline = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16, 6, 5"), np.float32)
    assert_close(jax.export.export(jax.jit(gradient(ours)))(outline).call(X), jax.jit(gradient(theirs))(X))


@pytest.mark.quick
@pytest.mark.parametrize("how", partly_slow(["explicit", "shard_map", "rows"], ["explicit"]))
def test_devices_share_images_and_channels(how):
    mesh, spec = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2), jax.P("a", "b")
    expected, spec = jax.jit(gradient(theirs))(X), jax.P("a", None, "b") if how == "rows" else spec
    with jax.set_mesh(mesh):
        fn, x = gradient(jax.shard_map(ours, out_specs=spec) if how == "shard_map" else ours), jax.device_put(X, spec)
        compiled = jax.jit(fn).lower(x).compile()
        assert_close(compiled(x), expected)
    assert calls_a_kernel(compiled) and bool(collectives(compiled)) == (how == "rows")


@pytest.mark.skipif(bool(onednn.unavailable()), reason=str(onednn.unavailable()))
@pytest.mark.parametrize("kind", onednn_pooling.ALGORITHMS)
def test_against_onednn(kind):
    pool = Pool(kind, Of((2, 19, 11, 9)), (3, 2), (2, 1), ((1, 1), (0, 1)))
    x, dy = normal(pool.src.shape, (2, 19, 6, 9))
    memories = [onednn.Memory.of(values, "nChw8c") for values in (x, dy)]
    forward, backward = (run() for run in onednn_pooling.pooling_passes(kind, *memories, pool.geometry))
    codes = onednn.Memory.of(np.int8(x * 50), "nhwc")
    rounded = onednn_pooling.pooling(kind, codes, onednn.Desc(dy.shape, "s8", "nhwc"), pool.geometry)()["dst"]
    with jdnn.config(implementation="llvm"):
        y, pull_back = jax.vjp(pool.call, jdnn.pack(x, "nChw8c"))
        for got, want in ((y, forward["dst"]), (pull_back(jdnn.pack(dy, "nChw8c"))[0], backward["diff_src"])):
            assert_allclose(got.data.ravel(), want.buffer.view(np.float32), atol=1e-6)
        assert_array_equal(pool.call(codes.numpy()), rounded.numpy())


REFUSALS = {
    r"src must have shape \(N, C, \*spatial\) .* got \(6, 5\)": (X[0, 0], 2, {}),
    r"src must be float32, .* got bool": (X > 0, 2, {}),
    r"window must have one entry for each of the 2 spatial axes": (X, (2, 2, 2), {}),
    r"window must be positive": (X, 0, {}),
    r"window must fit the padded src, which is 5 long .* spans 6": (X, 6, {}),
    r"strides must be an integer or a sequence": (X, 2, {"strides": 1.5}),
    r"padding must leave every window an element of src, got the window 2s2p2 ": (X, 2, {"padding": 2}),
    r"padding must leave every window an element": (X, 2, {"padding": 4, "dilation": 8, "strides": 1}),
    r"count_include_pad must be True or False": (X, 2, {"count_include_pad": 1}),
    r"scale of src must be the same all over each image": (jdnn.quantize, 2, {}),
}


@pytest.mark.parametrize("message", REFUSALS, ids=range(len(REFUSALS)))
def test_refusal(message):
    src, window, options = REFUSALS[message]
    src = jax.eval_shape(functools.partial(src, dtype="int8", group_shape=(2,)), X) if callable(src) else src
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda src: jdnn.avg_pool(src, window, **options), src)
