"""jdnn against the real oneDNN, exchanging raw buffers. Skipped without it, unless JDNN_REQUIRE_ONEDNN=1."""

import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jdnn
from jdnn import Layout, Tensor, layouts, post
from jdnn.kernels.llvm.runtime import host
from tests.ops.test_products import LAYOUTS
from tests.support import onednn as dnnl
from tests.support import problems, reference
from tests.support.cases import random_codes, random_scales
from tests.support.onednn import Attributes, Desc, Memory, corners
from tests.support.reference import FLOATS, INTEGERS, TYPES

f32 = np.float32
ROOT = Path(__file__).parents[1]
REFUSED = {"gIOhw2i8o16i2o": "aBCde2c8b16c2b", "gIOdhw2i8o16i2o": "aBCdef2c8b16c2b"}


@pytest.fixture(autouse=True, scope="module")
def library():
    if reason := dnnl.unavailable():
        (pytest.fail if os.environ.get("JDNN_REQUIRE_ONEDNN") == "1" else pytest.skip)(reason)


def shape_for(layout):
    """More than one block along each blocked axis, with a tail."""
    small = layout.rank > 7
    return tuple(
        layout.block(a) + 1 + a % 2 if layout.block(a) > 1 else 2 + a % 2 * (not small) for a in range(layout.rank)
    )


@pytest.mark.parametrize("canonical", [True, False], ids=["canonical", "aliases"])
def test_every_tag_has_onednns_strides_and_padded_shape(canonical):
    tags = dnnl.tags(canonical=canonical)
    assert len(tags) > 700
    for tag in tags:
        layout = Layout.parse(REFUSED.get(tag, tag))
        shape = shape_for(layout)
        desc = Desc(shape, "f32", tag)
        assert (layout.padded_shape(shape), layout.strides(shape)) == (desc.padded_shape, desc.strides), tag
        assert desc == Desc(shape, "f32", layout.tag), tag


def test_every_canonical_tag_has_onednns_bytes(monkeypatch):
    """`pack` is pad, reshape and transpose; NumPy runs them here, which saves a compilation for each tag."""
    monkeypatch.setattr(layouts, "jnp", np)
    monkeypatch.setattr(layouts, "lax", SimpleNamespace(pad=lambda x, _, widths: np.pad(x, [w[:2] for w in widths])))
    for tag in dnnl.tags(canonical=True):
        layout = Layout.parse(tag)
        shape = shape_for(layout)
        x = np.arange(1, math.prod(shape) + 1, dtype=f32).reshape(shape)
        assert layouts.pack(x, layout).tobytes() == Memory.of(x, tag).buffer.tobytes(), tag


def tensor(raw, desc, tag=None, strides=None):
    return Tensor.from_buffer(raw, desc.shape, tag, strides=strides, dtype=TYPES[desc.type])


def assert_same(raw, theirs, *, exact=False):
    """The whole buffers, padding included, agree to float32's rounding of the sums and then one step of the type."""
    assert raw.shape == theirs.buffer.shape
    name = theirs.desc.type
    if exact:
        assert_array_equal(raw, theirs.buffer)
        return
    ours, right = (np.asarray(x).view(TYPES[name]).astype(np.float64) for x in (raw, theirs.buffer))
    slack = 2e-5 * max(abs(right).max(), 1)
    step = 1 if name in INTEGERS else float(jnp.finfo(TYPES[name]).eps) * abs(right)
    assert (abs(ours - right) <= slack + step).all(), f"off by {abs(ours - right).max()}"
    apart = right[abs(ours - right) > slack]  # after a clip, one value near a tie can fill much of the result
    assert len(set(apart)) <= 1 or apart.size <= 1 + 0.01 * right.size, "too many values round the other way"


def natively_or_widened(compute, *memories, tags):
    """``compute(*memories)``. Where this CPU's oneDNN has no kernel for their types, it converts them to float32 first.

    So every CPU tests every type. "strict" arithmetic on integer weights is never there for narrow floats: oneDNN
    takes those only in a mode that allows it to round the scaled weights.
    """
    try:
        return compute(*memories)
    except dnnl.Unimplemented:
        pairs = zip(memories, tags, strict=True)
        return compute(
            *(m if m.desc.type in (*INTEGERS, "f32") else m.to(Desc(m.desc.shape, "f32", t)) for m, t in pairs)
        )


def first_implemented(draw, seed):
    """Draws problems until oneDNN has a kernel for the layouts and attributes of one."""
    for attempt in range(100):
        try:
            return draw(random.Random(f"{seed} {attempt}"), np.random.default_rng([seed, attempt]))
        except dnnl.Unimplemented:
            continue
    pytest.fail("oneDNN has no kernel for any problem of this kind")


@pytest.mark.parametrize("seed", range(12))
def test_inner_product(seed):
    def passes(x, w, b, dy):
        y = dnnl.inner_product(x, w, b, dst=dy.desc, training=True)()
        dx = dnnl.inner_product_backward_data(dy, w, diff_src=x.desc)()
        dw = dnnl.inner_product_backward_weights(x, dy, diff_weights=w.desc)()
        return y["dst"], dx["diff_src"], dw["diff_weights"], dw["diff_bias"]

    def draw(r, rng):
        spatial = list(LAYOUTS)[seed % 4]
        src_tag, weights_tag = (r.choice([t for t in tags.split() if t != "any"]) for tags in LAYOUTS[spatial])
        n, ic, oc, name = r.randint(1, 20), r.randint(1, 40), r.randint(1, 40), r.choice(FLOATS)
        shapes = {"x": (n, ic, *spatial), "w": (oc, ic, *spatial), "b": (oc,), "dy": (n, oc)}
        tags = (src_tag, weights_tag, None, None)
        inputs = [Memory.of(random_codes(rng, s, name), tag) for s, tag in zip(shapes.values(), tags, strict=True)]
        results = natively_or_widened(passes, *inputs, tags=tags)
        return inputs, tags, [result.to(inputs[i].desc) for result, i in zip(results, (3, 0, 1, 2), strict=True)]

    inputs, tags, theirs = first_implemented(draw, seed)

    @jax.jit
    def ours(*raw):
        x, w, b, dy = map(tensor, raw, (m.desc for m in inputs), tags)
        y = jdnn.inner_product(x, w, b, out_layout="nc", precision="highest")
        dx = jdnn.inner_product_backward_data(dy, w, out_layout=x.layout, precision="highest")
        dw, db = jdnn.inner_product_backward_weights(x, dy, out_layout=w.layout, precision="highest")
        return [t.to_buffer() for t in (y, dx, dw, jdnn.pack(db, "x"))]

    for raw, right in zip(ours(*(m.buffer for m in inputs)), theirs, strict=True):
        assert_same(raw, right)


MATMUL_TYPES = [
    ("f32", "f32"), ("bf16", "bf16"), ("f16", "f16"), ("u8", "s8"), ("s8", "s8"), ("u8", "u8"), ("s8", "s4"),
    ("f32", "s8"), ("f32", "u8"), ("f32", "s4"), ("f32", "u4"), ("bf16", "u4"),
    ("f8_e4m3", "f8_e5m2"),
]  # fmt: skip
SMOOTH = ["relu", "elu", "tanh", "logistic", "swish", "gelu_erf", "gelu_tanh", "hardswish", "linear", "clip", "mish"]
# oneDNN has no defaults for alpha and beta.
EXPLICIT = {name: variants[-1] for name, variants in problems.CONSTANTS.items()}


def draw_matmul(r, rng, src_type, weights_type):
    batch, m, k, n = r.choice([(), (), (2,)]), r.randint(1, 20), 32 * r.randint(1, 4), 2 * r.randint(1, 30)
    ones, integer = (1,) * len(batch), src_type in INTEGERS
    k += r.randint(0, 31) * (weights_type in FLOATS)
    x = random_codes(rng, (*batch, m, k), src_type, k**-0.25)
    w = random_codes(rng, (*r.choice([batch, ones]), k, n), weights_type, k**-0.25)
    w = w // 2 if integer and weights_type in ("s8", "u8") else w  # without VNNI, oneDNN saturates pairs of products
    shape, rank = (*batch, m, n), x.ndim
    plain, transposed = ("ab", "ba") if rank == 2 else ("abc", "acb")
    leading = (*[m * (k + 5) + 3] * len(batch), k + 5, 1)
    src = r.choice([{"tag": plain}, {"tag": transposed}, {"strides": leading}])
    weights = {"tag": r.choice([plain, transposed, *["BA16a64b"] * (rank == 2 and weights_type == "f32")])}
    out_type = r.choice(["s32", "f32", "s8", "u8", "bf16"] if integer else ["f32", src_type, r.choice(["f32", "s8"])])
    scales, zero_points = {}, {}
    if integer:
        scales["src"] = random_scales(rng, r.choice([(), (), (*batch, m, 1)]), "f32", 1 / 64)
        zero_points |= {"src": np.int32(r.randint(0, 100))} if r.random() < 0.6 else {}
    if weights_type not in FLOATS:
        counts = r.choice([(), (*ones, 1, n), (*ones, k // 32, n)])
        scales["weights"] = random_scales(rng, counts, "f32", k**-0.5 / max(abs(w.astype(f32)).mean(), 1))
        if weights_type in INTEGERS and r.random() < 0.6:
            zero_points["weights"] = rng.integers(0, 7, counts).astype(np.int8 if counts else np.int32)
    if out_type in INTEGERS:
        scales["dst"], zero_points["dst"] = f32(r.uniform(0.02, 0.1)), np.int32(r.randint(0, 20))
    bias = random_codes(rng, (*ones, 1, n), "f32") if r.random() < 0.7 else None
    old, chain = random_codes(rng, shape, out_type), []
    for name in r.sample([*r.sample(SMOOTH, 3), "add", "mul", "max", "prelu", "sum"], r.randint(0, 3)):
        operand = random_codes(rng, r.choice([shape, (*ones, 1, n), (1,) * rank]), "f32")
        chain.append(
            (name, *EXPLICIT.get(name, (0.03125, 2 * (out_type in INTEGERS)) if name == "sum" else (operand,)))
        )
    x, w = Memory.of(x, **src), Memory.of(w, **weights)
    fpmath = "strict" if weights_type in INTEGERS and not integer else None
    attributes = Attributes(scales, zero_points, chain, fpmath)

    def theirs(x, w, old):
        primitive = dnnl.matmul(x, w, bias, dst=old.desc, attributes=attributes)
        primitive["dst"].buffer[:] = old.buffer
        print(primitive.implementation, x.desc.shape, w.desc.shape, src, weights, out_type, [step[0] for step in chain])
        return primitive()["dst"].to(Desc(shape, out_type))

    right = natively_or_widened(theirs, x, w, Memory.of(old), tags=[None] * 3)

    def ours(raw_src, raw_weights):
        a, b = (
            jdnn.as_quantized(t, scales.get(name), zero_points.get(name))
            for name, t in (
                ("src", tensor(raw_src, x.desc, **src)),
                ("weights", tensor(raw_weights, w.desc, **weights)),
            )
        )
        post_ops = [post.sum(old, *rest) if name == "sum" else getattr(post, name)(*rest) for name, *rest in chain]
        return jdnn.matmul(
            a, b, bias, post_ops=post_ops, out_dtype=TYPES[out_type], out_layout=plain, out_scale=scales.get("dst"),
            out_zero_point=zero_points.get("dst"), precision="highest",
        ).to_buffer()  # fmt: skip

    return jax.jit(ours)(x.buffer, w.buffer), right


@pytest.mark.parametrize("seed", range(3 * len(MATMUL_TYPES)))
def test_matmul(seed):
    assert_same(*first_implemented(lambda r, rng: draw_matmul(r, rng, *MATMUL_TYPES[seed % len(MATMUL_TYPES)]), seed))


def test_every_post_op():
    rng = np.random.default_rng(0)
    x, w = rng.integers(-4, 5, (6, 8)).astype(f32) / 4, rng.integers(-2, 3, (8, 16)).astype(f32) / 2
    y = rng.choice(f32([-1, -0.5, 0.5, 1]), (6, 16))
    steps = [(name, *constants) for name, constants in EXPLICIT.items()]
    steps += [(name, y) for name in (*dnnl.primitives.BINARY, "prelu")] + [("select", y > 0, y)]
    chains = [[("abs",), ("linear", 1.0, 0.5), s] if s[0] in ("log", "sqrt", "pow") else [s] for s in steps]
    ours = jax.jit(lambda x: [jdnn.matmul(x, w, post_ops=[getattr(post, n)(*a) for n, *a in c]) for c in chains])(x)
    for got, chain in zip(ours, chains, strict=True):
        theirs = dnnl.matmul(x, w, dst=Desc(y.shape), attributes=Attributes(post_ops=chain))()["dst"].numpy()
        np.testing.assert_allclose(got, theirs, rtol=1e-5, atol=2e-6, err_msg=chain[-1][0])


@pytest.mark.parametrize("seed", range(24))
def test_reorder(seed):
    def draw(r, rng):
        rank = r.randint(2, 5)
        tags = [t for t in dnnl.tags(canonical=True) if Layout.parse(t).rank == rank and len(t) < rank + 9]
        (old_tag, new_tag), shape = r.choices(tags, k=2), (r.randint(1, 20), 2 * r.randint(1, 20), 2, 4, 2)[:rank]
        old, new = r.choices([*FLOATS, "f32", "s8", "u8", "s32", "s4", "u4"], k=2)
        src, scales, zero_points = Memory.of(random_codes(rng, shape, old, 30.0), old_tag), {}, {}
        for name, type in (("src", old), ("dst", new)):
            if type in INTEGERS:  # oneDNN multiplies by a reciprocal, which powers of two make exact
                scales[name] = random_scales(rng, r.choice([(), (1, shape[1], 1, 1, 1)[:rank]]), "e8m0", 1).astype(f32)
                zero_points |= {name: np.int32(r.randint(0, 7))} if r.random() < 0.5 else {}
        theirs = dnnl.reorder(src, Desc(shape, new, new_tag), attributes=Attributes(scales, zero_points))()
        print(theirs.implementation, shape, old, old_tag, new, new_tag, scales, zero_points)

        def ours(raw):
            t = jdnn.as_quantized(tensor(raw, src.desc, old_tag), scales.get("src"), zero_points.get("src"))
            zero_point = zero_points.get("dst", 0 if new in INTEGERS else None)
            return jdnn.reorder(
                t, new_tag, dtype=TYPES[new], scale=scales.get("dst"), zero_point=zero_point
            ).to_buffer()

        return jax.jit(ours)(src.buffer), theirs["dst"]

    assert_same(*first_implemented(draw, seed), exact=True)


@pytest.mark.parametrize("seed", range(12))
def test_accumulating_reorder(seed):
    def draw(r, rng):
        tags = ["nchw", "nhwc", "nChw8c", "nChw16c", "OIhw4i16o4i"]
        (src_tag, tag), shape = r.choices(tags, k=2), (r.randint(1, 20), r.randint(1, 40), 3, 2)
        types = r.choices(["f32", "bf16", "s8", "u8", "s32"], k=2)
        src, old = (Memory.of(random_codes(rng, shape, t, 30.0), g) for t, g in zip(types, (src_tag, tag), strict=True))
        scaled = ("src",) if src.desc == old.desc else ("src", "dst")  # oneDNN's direct copy is among the differences
        scales = {name: f32(r.choice([0.5, 2, 4])) for name in scaled if r.random() < 0.6}
        zero_points = {n: np.int32(3) for n, t in (("src", types[0]), ("dst", types[1])) if t in INTEGERS and seed % 2}
        beta = r.choice([1.0, 0.25, -2.0])
        primitive = dnnl.reorder(src, old.desc, attributes=Attributes(scales, zero_points, [("sum", beta)]))
        primitive["dst"].buffer[:] = old.buffer
        theirs = primitive()
        print(theirs.implementation, shape, types, src_tag, tag, scales, zero_points, beta)

        def ours(src_raw, old_raw):
            t = jdnn.as_quantized(tensor(src_raw, src.desc, src_tag), scales.get("src"), zero_points.get("src"))
            options = {"scale": scales.get("dst", 1.0), "zero_point": zero_points.get("dst", 0)}
            chain = [post.sum(tensor(old_raw, old.desc, tag), beta)]
            return jdnn.reorder(t, tag, dtype=TYPES[types[1]], post_ops=chain, **options).to_buffer()

        return jax.jit(ours)(src.buffer, old.buffer), theirs["dst"]

    assert_same(*first_implemented(draw, seed), exact=True)


@pytest.mark.parametrize("name", reference.SMALL_FLOATS)
def test_every_bit_pattern_of_a_small_float(name):
    theirs = Memory(Desc((512 if name in reference.NIBBLES else 256,), name), np.arange(256, dtype=np.uint8))
    ours = jax.jit(lambda raw: jdnn.reorder(tensor(raw, theirs.desc), dtype=f32))(theirs.buffer)
    assert_array_equal(ours.data, theirs.to(Desc(theirs.desc.shape)).numpy())


@pytest.mark.parametrize("seed", range(10))
def test_shuffle(seed):
    def draw(r, rng):
        tag, name = r.choice(["nchw", "nhwc", "chwn", "nChw4c", "nChw8c", "nChw16c"]), r.choice([*FLOATS, "u8"])
        shape, axis, size = [r.randint(1, 5) for _ in range(4)], r.choice([0, 1, 1, 1, 2, 3]), r.randint(1, 6)
        shape[axis] = size * r.randint(2, 7)
        x, options = Memory.of(random_codes(rng, shape, name), tag), {"group_size": size, "axis": axis}
        theirs = [dnnl.shuffle(x, **options)()["dst"]]
        theirs += [dnnl.shuffle_backward(x, **options)()["diff_src"]] if name in FLOATS else []

        def ours(raw):
            t = tensor(raw, x.desc, tag)
            backward = jax.vjp(lambda t: jdnn.shuffle(t, **options), t)[1](t) if name in FLOATS else ()
            return [y.to_buffer() for y in (jdnn.shuffle(t, **options), *backward)]

        return zip(jax.jit(ours)(x.buffer), theirs, strict=True)

    for raw, theirs in first_implemented(draw, seed):
        assert_same(raw, theirs, exact=True)


@pytest.fixture(scope="module")
def answers():
    """oneDNN's answers to `corners.PROBLEMS`. They vary with its kernels, so a process of its own is held to AVX2."""
    if "avx2" not in host.runnable():
        pytest.skip("the manual gives oneDNN's answers on AVX2")
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    return json.loads(subprocess.check_output([sys.executable, "-m", corners.__name__], cwd=ROOT, env=env))


def our_answer(x, w=None, bias=None, *, dst="f32", post_ops=(), scales=None):
    if w is None:
        return reference.load(jdnn.reorder(x, dtype=TYPES[dst]))
    scales, steps = scales or {}, [getattr(post, name)(*constants) for name, *constants in post_ops]
    w = jdnn.as_quantized(w, scales.get("weights"))
    y = jdnn.matmul(x, w, bias, out_dtype=TYPES[dst], out_scale=scales.get("dst"), post_ops=steps, out_layout="ab")
    return reference.load(y)


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("an empty sum", [5], [corners.UNWRITTEN]),
        ("NaN to an integer", [0], [-128]),
        ("relu of NaN", [math.nan], [0]),
        ("an int32 result", [4201 * 63 * 127 + 2], [f32(4201 * 63 * 127)]),
        ("pairs of int8 products", [80000], [2 * 32767]),
        ("overflow to int32", [2**31 - 1, -(2**31)], [2147483520, -(2**31)]),
        ("overflow to e4m3", [448, 448], [math.nan, 448]),
        ("rounding to e4m3", [18, 16], [16, 16]),
        ("dst scales by column", [2, 0.5], [2, 2]),
        ("weight scales by row", [5, 5], [2, 2]),
    ],
)
def test_differs(answers, name, ours, theirs):
    operands, options = corners.PROBLEMS[name]
    assert_array_equal(our_answer(*operands, **options).astype(np.float64).ravel(), ours)
    assert_array_equal(answers[name], theirs)


@pytest.mark.parametrize("tag, theirs", [("ab", 1 / 0.5 + 2 * 10), ("ba", (1 + 2 * 10) / 0.5)])
def test_differs_a_reorders_sum_is_always_scaled(tag, theirs):
    x, old = np.ones((2, 3), f32), np.full((2, 3), 10, f32)
    attributes = Attributes({"dst": f32(0.5)}, post_ops=[("sum", 2.0)])
    primitive = dnnl.reorder(x, Desc(x.shape, "f32", tag), attributes=attributes)
    primitive["dst"].buffer[:] = Memory.of(old).buffer
    assert_array_equal(primitive()["dst"].numpy(), theirs)
    assert_array_equal(jdnn.reorder(x, tag, scale=0.5, post_ops=[post.sum(old, 2.0)]).data, (1 + 2 * 10) / 0.5)


@pytest.mark.parametrize("tag", REFUSED)
def test_differs_aliases_defined_against_their_spelling_are_refused(tag):
    with pytest.raises(ValueError, match=f"{REFUSED[tag]} as oneDNN defines it"):
        Layout.parse(tag)
    shape = shape_for(Layout.parse(REFUSED[tag]))
    assert Desc(shape, "f32", tag) == Desc(shape, "f32", REFUSED[tag])
