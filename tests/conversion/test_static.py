"""``activations="static_int8"``, against plain JAX with the roundings written out."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jdnn
from jdnn.formats import Range, Ranges
from jdnn.kernels.llvm.runtime import host
from jdnn.tensor import with_headroom, with_ranges
from tests.support.programs import assert_close, is_tensor, normal, on_cpu, unpacked

pytestmark = on_cpu

STATIC = {"dtype": "int8", "activations": "static_int8"}


def unrounded(name, x, is_residual=False):
    return x


def network(p, x, at=unrounded, first=False):
    """A pooling, a residual block with a padded depthwise layer, and a concatenation."""

    def conv(name, x, padding="SAME", groups=1):
        numbers = ("NCHW", "HWIO", "NCHW") if first else ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(at(name, x), p[name], (1, 1), padding, None, None, numbers, groups)
        return y + (p["bias"][:, None, None] if first else p["bias"])

    window, pads = ((1, 1, 2, 2), (0, 0, 1, 1)) if first else ((1, 2, 2, 1), (0, 1, 1, 0))
    x = jax.nn.relu(conv("stem", x.transpose(0, 3, 1, 2) if first else x))
    x = lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")
    y = jax.nn.silu(conv("depthwise", jnp.pad(x, [(n, n) for n in pads]), "VALID", 16))
    y = jax.nn.relu(conv("project", y) + at("project", x, True))
    return conv("head", jnp.concatenate([y, jax.nn.relu6(conv("side", y))], 1 if first else 3))


def encoder(p, x, at=unrounded):
    y = jax.nn.standardize(x) * p["gain"]
    y = jax.nn.gelu(at("up", y) @ p["up"]) * (at("gate", y) @ p["gate"])
    return x + at("down", y) @ p["down"]


def drawn(**shapes):
    arrays = normal(*shapes.values())
    return {name: 2 * x / math.sqrt(x.size / x.shape[-1]) for name, x in zip(shapes, arrays, strict=True)}


NETWORK = drawn(
    stem=(3, 3, 3, 16),
    depthwise=(3, 3, 1, 16),
    project=(1, 1, 16, 16),
    side=(3, 3, 16, 16),
    head=(1, 1, 32, 16),
    bias=(16,),
)
ENCODER = drawn(gain=(64,), up=(64, 96), gate=(64, 96), down=(96, 64))
IMAGES, TOKENS = normal(*[(2, 12, 12, 3)] * 4), normal(*[(2, 20, 64)] * 4)


def converted(fn, params, data, **options):
    options = STATIC | {"max_error": math.inf, "calibration": ((x,) for x in data[1:])} | options
    return jdnn.convert(fn, params, data[1], **options)


def codes(x, own):
    return jnp.clip(jnp.rint(x * (np.float32(1) / np.float32(own.scale)) + own.zero_point), 0, 255)


def written_out(fn, packed, x):
    def at(name, x, is_residual=False):
        ranges = packed[name].format.ranges if is_tensor(packed[name]) else None
        own = ranges and (ranges.residual if is_residual else ranges.src)
        return (codes(x, own) - own.zero_point) * own.scale if own else x

    return jax.jit(lambda p, x: fn(p, x, at))(unpacked(packed), x)


def assert_rounds_as_written(got, fn, packed, x):
    """A value at the edge between two codes may take either, which is little beside all the other roundings."""
    want = written_out(fn, packed, x)
    assert np.linalg.norm(got - want) < 0.2 * np.linalg.norm(jax.jit(fn)(unpacked(packed), x) - want)


@pytest.fixture(scope="module")
def packed():
    return converted(encoder, ENCODER, TOKENS)


def kernels(fn, *args):
    with jdnn.config(implementation="llvm"):
        return np.asarray(jdnn.jit(fn)(*args)), list(jdnn.explain(jdnn.accelerate(fn), *args))


@pytest.mark.parametrize("first", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_each_kernel_writes_the_codes_that_the_next_reads(first):
    def fn(p, x, at=unrounded):
        return network(p, x, at, first)

    packed = converted(fn, NETWORK, IMAGES)
    got, decisions = kernels(fn, packed, IMAGES[0])
    assert_rounds_as_written(got, fn, packed, IMAGES[0])
    problems = [d.problem for d in decisions if d.operation == "convolution" or "pool" in d.operation]
    assert len(problems) == 6 and all(problem.startswith("uint8") for problem in problems)
    assert sum("-> float32" in problem for problem in problems) == 1
    ranges = {name: t.format.ranges for name, t in packed.items() if is_tensor(t)}
    assert ranges["project"].residual == ranges["depthwise"].src and ranges["side"].src == ranges["head"].src
    assert [name for name, own in ranges.items() if own.src.zero_point] == ["project", "stem"]


@pytest.mark.thorough
def test_nothing_is_rounded_that_a_residual_stream_keeps_in_floats():
    def fn(p, x):
        numbers = "NHWC", "HWIO", "NHWC"
        x = lax.conv_general_dilated(x, p["stem"], (1, 1), "SAME", None, None, numbers)
        y = lax.conv_general_dilated(x, p["depthwise"], (1, 1), "SAME", None, None, numbers, 16)
        return x + y @ p["project"][0, 0]

    packed = converted(fn, NETWORK, IMAGES)
    assert packed["depthwise"].activations is None and packed["stem"].format.ranges.residual is None


def test_a_normalization_writes_codes(packed):
    got, decisions = kernels(encoder, packed, x := normal((2, 200, 64))[0])
    assert_rounds_as_written(got, encoder, packed, x)
    assert "row_sum" in decisions[0].problem and decisions[0].problem.endswith("-> uint8[2, 200, 64]")
    assert {t.activations for t in packed.values() if is_tensor(t)} == {"static_int8"}


def exported(p, x):
    with jdnn.config(implementation="xla"):
        data = jax.export.export(jax.jit(jdnn.accelerate(encoder)))(p, x).serialize()
    return jax.export.deserialize(data).call(p, x)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "run",
    [
        lambda p, x: jax.jit(encoder)(p, x),
        lambda p, x: jdnn.accelerate(encoder)(p, x),
        lambda p, x: jax.vmap(jdnn.jit(encoder), (None, 0))(p, x),
        lambda p, x: jdnn.jit(lambda p, x: lax.map(lambda x: encoder(p, x), x))(p, x),
        lambda p, x: jdnn.jit(jax.checkpoint(encoder))(p, x),
        exported,
    ],
    ids=["operators", "eager", "vmap", "map", "checkpoint", "export"],
)
def test_every_way_to_call_it_rounds_alike(packed, run):
    assert_rounds_as_written(run(packed, TOKENS[0]), encoder, packed, TOKENS[0])


@pytest.mark.parametrize("own", [Range(1.0, 77), Range(1.0)], ids=str)
@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.thorough), 50])
def test_sums_of_extreme_codes_are_exact(implementation, own, rows):
    rng = np.random.default_rng(0)
    w = rng.choice(np.int8([-128, -128, 127, 3]), (72, 40))
    x = rng.choice(np.float32([-1e30, -30.5, 2.5, 126.6, 1e9, np.inf, np.inf, np.nan]), (rows, 72))
    t = with_ranges(jdnn.prepack(jdnn.as_quantized(w, np.ones((1, 40), np.float32))), Ranges(own))
    want = (np.nan_to_num(codes(x, own)) - own.zero_point).astype(np.int64) @ w
    np.testing.assert_array_equal(jax.jit(jdnn.matmul)(x, t), want)


@pytest.mark.thorough
@pytest.mark.skipif("avx2" not in host.runnable(), reason="needs AVX2 or its model")
def test_without_vnni_weights_get_headroom_where_the_error_allows():
    def headrooms(max_error):
        packed, report = converted(network, NETWORK, IMAGES, max_error=max_error, return_report=True)
        assert report.error <= max_error and not any(leaf.promoted for leaf in report)
        return packed, report, {name: packed[name].format.headroom for name in ("project", "side", "head")}

    with host.using("avx2"):
        _, fine, found = headrooms(math.inf)
        assert set(found.values()) == {0}
        packed, coarse, most = headrooms(0.5)
        assert most == {"project": 4, "side": 4, "head": 8} and "headroom 8" in repr(coarse)
        assert headrooms((fine.error + coarse.error) / 2)[2] not in (found, most)
        got, decisions = kernels(network, packed, IMAGES[0])
    assert_rounds_as_written(got, network, packed, IMAGES[0])
    assert sum(" pairs," in str(d.tiles) for d in decisions) == 3
    for name, words in most.items():
        t = packed[name]
        runs = np.asarray(t.codes(), int).swapaxes(2, 3).reshape(-1, words, 2, 2)
        assert 120 < max(np.maximum(sign * runs, 0).sum((1, 3)).max() for sign in (1, -1)) <= 128
        assert (abs(jdnn.dequantize(t) - NETWORK[name]) <= 0.501 * t.scale.max()).all()


def test_ranges_are_saved_and_loaded(tmp_path):
    ranges = Ranges(Range(0.1, 3), Range(1e-3), 1)
    t = with_ranges(dynamic := jdnn.prepack(ENCODER["up"], "int8", activations="int8"), ranges)
    jdnn.save(path := tmp_path / "static.safetensors", t := with_headroom(t, 4))
    for again in (
        jdnn.load(path),
        jdnn.load(path, like=dynamic),
        pickle.loads(pickle.dumps(t)),
        jdnn.prepack(t),
        t.T.T,
    ):
        assert again.format.ranges == ranges and again.activations == "static_int8" and again.format.headroom == 4
    assert t.with_activations("int8").format == with_headroom(dynamic, 4).format


@pytest.mark.thorough
def test_the_report_counts_what_saturates():
    data = [np.random.default_rng(i).standard_t(6, (4000, 64)).astype(np.float32) for i in range(3)]
    t, (leaf,) = converted(jnp.inner, ENCODER["up"].T, data, return_report=True)
    own, x = t.format.ranges.src, np.stack(data[1:])
    beyond = np.mean(abs((np.asarray(codes(x, own)) - own.zero_point) * own.scale - x) > 0.501 * own.scale)
    assert beyond > 0 and leaf.saturated == pytest.approx(beyond, rel=0.3)


@pytest.mark.thorough
def test_a_layer_that_one_range_would_ruin_is_promoted():
    def fn(p, x):
        size = abs(x).max(-1, keepdims=True)
        return jnp.tanh(x @ p["up"] / size) @ p["down"]

    data = [x * np.float32(10) ** np.linspace(-3, 0, 20, dtype=np.float32)[:, None] for x in TOKENS]
    packed, report = converted(fn, ENCODER, data, max_error=None, return_report=True)
    assert (packed["up"].activations, packed["down"].activations) == ("int8", "static_int8") and report.error < 0.05


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"dtype": "int4"}, {"symmetric": False}, {"group_size": 32}], ids=str)
def test_other_weights(options):
    packed = converted(encoder, ENCODER, TOKENS, **options)
    assert_rounds_as_written(kernels(encoder, packed, TOKENS[0])[0], encoder, packed, TOKENS[0])


@pytest.mark.thorough
def test_a_stack_of_layers_has_one_range():
    def fn(p, x, at=unrounded):
        return lax.scan(lambda x, layer: (encoder(layer, x, at), None), x, p)[0]

    packed = converted(fn, jax.tree.map(lambda x: np.stack([x, -x[::-1]]), ENCODER), TOKENS)
    assert packed["up"].activations == "static_int8"
    assert_rounds_as_written(jdnn.jit(fn)(packed, TOKENS[0]), fn, packed, TOKENS[0])


@pytest.mark.thorough
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "checkpoint"])
@pytest.mark.parametrize("mode", ["grad", "jvp"])
def test_a_function_that_differentiates_itself_gets_dynamic_scales(packed, wrap, mode):
    def derivative(p, x):
        def deep(x):
            return encoder(p, encoder(p, x) / 4)

        return jax.jvp(wrap(deep), (x,), (100 * x,))[1] if mode == "jvp" else jax.grad(lambda x: wrap(deep)(x).sum())(x)

    got, want = jdnn.jit(derivative)(packed, TOKENS[0]), jax.jit(derivative)(unpacked(packed), TOKENS[0])
    assert_close(got, want, 0.05)


def test_codes_have_no_derivative_from_outside(packed):
    with pytest.raises(TypeError, match="differentiate inside"):
        jax.make_jaxpr(jax.grad(lambda x: jdnn.accelerate(encoder)(packed, x).sum()))(TOKENS[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": None}, "calibration must be given"),
        ({"calibration": []}, "calibration must have a batch"),
        ({"calibration": [(TOKENS[0] * np.nan,)]}, "batch 0 gives '.*' a NaN"),
        ({"dtype": "bfloat16"}, "activations='static_int8' needs weights of int8, .* got bfloat16"),
        ({"dtype": None}, "activations='static_int8' needs weights of int8, .* got float32"),
        ({"activations": "static"}, "got 'static': .* 'static_int8'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        converted(encoder, ENCODER, TOKENS, **options)


def test_prepack_has_no_data_for_ranges():
    with pytest.raises(ValueError, match=r"only `jdnn\.convert`"):
        jdnn.prepack(ENCODER["up"], **STATIC)


@pytest.mark.thorough
def test_weights_that_meet_only_zeros_stay_dynamic():
    zeros = 0 * TOKENS[0]
    with pytest.warns(UserWarning, match="no layer gets"):
        t, report = converted(
            jnp.inner, ENCODER["up"].T, [zeros, TOKENS[0]], calibration=[(zeros,)], return_report=True
        )
    assert t.activations == "int8" and "nothing but zeros" in repr(report)
