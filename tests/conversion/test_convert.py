"""`convert`: which leaves it takes, how it lays them out, and what it reports."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jdnn
from tests.support.pretrained import write_folder
from tests.support.programs import assert_close, is_tensor, normal, unpacked

X, W, TABLE, STACK, BIAS = normal((4, 32), (32, 48), (40, 32), (32, 3, 32), (48,))
PARAMS = {
    "bias": BIAS,
    "decayed": W.copy(),
    "doubled": W.copy(),
    "head": TABLE,
    "layers": STACK,
    "positions": TABLE.copy(),
    "steps": np.int32(3),
    "table": TABLE,
    "unused": W.copy(),
    "vector": W[:, :1].copy(),
    "word": "text",
}


def model(p, x, tokens):
    x = x + p["table"][tokens] + p["positions"][:4]
    x = lax.scan(lambda x, w: (x @ w, None), x, p["layers"].swapaxes(0, 1))[0]
    return x @ p["head"].T, x @ p["decayed"] + p["bias"], x @ (2 * p["doubled"]), x @ p["vector"], p["decayed"].sum()


def outlined(fn, params, *args, **options):
    """What `convert` gives, with nothing computed."""
    found, arrays = [], {name: x for name, x in params.items() if np.ndim(x) > 1 and name != "head"}

    def run(arrays):
        tied = {"head": arrays["table"]} if "head" in params else {}
        found.extend(jdnn.convert(fn, params | arrays | tied, *args, return_report=True, **options))

    jax.eval_shape(run, arrays)
    return found


@pytest.mark.quick
def test_the_report_has_each_array_and_why_any_was_left():
    packed, report = outlined(model, PARAMS, X, jax.ShapeDtypeStruct((4,), np.int32), dtype="int8")
    assert {leaf.path: (leaf.converted, leaf.note) for leaf in report} == {
        "bias": (False, "it is no matrix"),
        "decayed": (True, "unpacked for reduce_sum"),
        "doubled": (False, "it goes to mul"),
        "head": (True, ""),
        "layers": (True, ""),
        "positions": (False, "it is only looked up, and overrides gives no type"),
        "steps": (False, "its type is not float32, bfloat16 or float16"),
        "table": (True, "tied to head"),
        "unused": (False, "fn does not use it"),
        "vector": (False, "it acts as a vector"),
    }
    assert packed["table"] is packed["head"] and packed["word"] == "text" and packed["bias"] is BIAS
    assert packed["head"].groups[0] == (1, -1) and packed["layers"].groups[0] == (-1, 1, 1)
    assert [(leaf.before, leaf.after) for leaf in report if leaf.path in ("head", "table")] == [
        (TABLE.nbytes, packed["head"].nbytes),
        (0, 0),
    ]
    assert repr(report).splitlines()[-1].startswith("4 of 10 converted")


def test_overrides_choose_by_path():
    overrides = {"dec*": None, "positions": "bfloat16", "layers": {"dtype": "uint4", "group_size": 16}}
    packed, _ = outlined(model, PARAMS, X, np.arange(4), dtype="int8", activations="int8", overrides=overrides)
    assert {name: (str(t.dtype), t.activations) for name, t in packed.items() if is_tensor(t)} == {
        "head": ("int8", "int8"),
        "table": ("int8", "int8"),
        "layers": ("uint4", "int8"),
        "positions": ("bfloat16", None),
    }
    assert packed["layers"].groups[0] == (16, 1, 1)


def test_without_a_dtype_the_options_are_for_the_overrides_that_quantize():
    f, options = (lambda p: (X @ p["a"], X @ p["b"])), {"group_size": 16, "activations": "int8"}
    packed, _ = outlined(f, {"a": W, "b": W.copy()}, **options, overrides={"a": "int4"})
    assert (packed["a"].groups[0], packed["a"].activations) == ((16, 1), "int8")
    assert (packed["b"].dtype, packed["b"].activations) == (np.float32, None)


def test_without_a_dtype_each_array_keeps_its_own():
    f = lambda p: (X @ p["a"], X @ p["b"])  # noqa: E731
    packed, _ = outlined(f, {"a": W, "b": W.astype(jnp.bfloat16)})
    assert (packed["a"].dtype, packed["b"].dtype) == (np.float32, jnp.bfloat16)


def test_the_use_with_the_most_work_decides_the_layout():
    f = lambda p, rows: (X @ p["w"], jnp.ones((rows, 48)) @ p["w"].T)  # noqa: E731
    assert [outlined(f, {"w": W}, rows, dtype="int8")[0]["w"].groups[0] for rows in (1, 9)] == [(-1, 1), (1, -1)]


@pytest.mark.parametrize(
    "subscripts, shape, size, groups",
    [
        ("bhk,hkn->bn", (4, 8, 20), 16, (2, -1, 1)),
        ("bhk,nhk->bn", (20, 4, 12), 8, (1, 1, 8)),
        ("bhk,hdek->bed", (4, 3, 12, 8), -1, (-1, 1, 1, -1)),
    ],
)
def test_weights_with_several_axes_of_a_kind(subscripts, shape, size, groups, strict):
    lengths = dict(zip(subscripts[4:].partition("-")[0], shape, strict=True))
    w, x = normal(shape, (5, lengths["h"], lengths["k"]))
    f = lambda w, x: jnp.einsum(subscripts, x, w)  # noqa: E731
    t = jdnn.convert(f, w, x, dtype="int4", group_size=size)
    assert (t.shape, t.groups[0]) == (shape, groups)
    right = jdnn.dequantize(jdnn.quantize(w, "int4", group_shape=groups))
    np.testing.assert_array_equal(jdnn.dequantize(t), right)
    assert_close(jax.jit(jdnn.accelerate(f))(t, x), f(right, x))


@pytest.mark.quick
def test_a_tensor_stands_for_the_type_that_it_was_made_from(tmp_path):
    f = lambda w, x: lax.dot(x, w)  # noqa: E731  (refuses two types)
    for source, stored in ((jnp.bfloat16, "int8"), (np.float32, "bfloat16")):
        w, x = W.astype(source), X.astype(source)
        t = jdnn.convert(f, w, x, dtype=stored)
        jdnn.save(tmp_path / "w.safetensors", {"w": t})
        for kept in (t.T.T, pickle.loads(pickle.dumps(t)), jdnn.load(tmp_path / "w.safetensors")["w"]):
            assert kept.logical_dtype == source
            assert jax.eval_shape(jdnn.accelerate(f), kept, x).dtype == source


@pytest.mark.parametrize(
    "f",
    [lambda w, x: (w.T @ x.T).T, lambda w, x: jdnn.matmul(x, w), lambda w, x: jdnn.inner_product(x, w.T)],
    ids=["dot_general", "matmul", "inner_product"],
)
def test_narrowed_activations_reach_the_product(f, strict):
    t = jdnn.convert(f, W, X, dtype="int8", activations="int8")
    got = jdnn.accelerate(f)(t, X)
    assert_close(got, jdnn.fake_quantize(X, "int8", group_shape=(-1,)) @ unpacked(t))


def test_converting_again_leaves_codes_and_what_is_given_no_type():
    f = lambda w: X @ w  # noqa: E731
    t, codes = jdnn.convert(f, W), jdnn.prepack(W, dtype="int8")
    again, report = jdnn.convert(f, t, return_report=True)
    assert again is t and report[0].note == "it is a Tensor already" and "quantizes nothing" in report.unchecked
    again, (leaf,) = jdnn.convert(f, codes, dtype="int4", return_report=True)
    assert again is codes and leaf.note == "it is quantized already"
    with pytest.warns(UserWarning, match="fn uses no array of params as weights"):
        jdnn.convert(f, t)


def decoder(p, tokens):
    return p["embed_tokens"]["embedding"][tokens] @ p["mix"]["kernel"] @ p["lm_head"]["kernel"]


@pytest.fixture
def loaded(tmp_path):
    """Loads a `decoder` with a tied table, whose file and leaves have the given types."""

    def load(stored, logical):
        arrays = {"embed_tokens.weight": TABLE.astype(stored), "mix.weight": STACK[:, 0].astype(stored)}
        table, mix, head = (jax.ShapeDtypeStruct(shape, logical) for shape in ((40, 32), (32, 32), (32, 40)))
        like = {"embed_tokens": {"embedding": table}, "mix": {"kernel": mix}, "lm_head": {"kernel": head}}
        return jdnn.load_pretrained(write_folder(tmp_path / "model", arrays), like=like)

    return load


@pytest.mark.parametrize(
    "stored, logical", [(jnp.bfloat16, np.float32), (np.float32, np.float32), (np.float16, jnp.bfloat16)]
)
def test_tensors_of_floats_are_converted_as_their_arrays_and_stay_tied(loaded, stored, logical):
    params, tokens, options = loaded(stored, logical), np.arange(8), {"dtype": "int4", "max_error": np.inf}
    packed = jdnn.convert(decoder, params, tokens, **options)
    table, head = packed["embed_tokens"]["embedding"], packed["lm_head"]["kernel"]
    assert table.data is head.data and (table.dtype, packed["mix"]["kernel"].dtype) == (np.int8, jnp.int4)
    assert {t.logical_dtype for t in jax.tree.leaves(packed, is_tensor)} == {np.dtype(logical)}

    def tied(p):
        return p | {"lm_head": {"kernel": p["embed_tokens"]["embedding"].T}}

    arrays = unpacked({name: params[name] for name in ("embed_tokens", "mix")})
    wanted = jdnn.convert(lambda p, tokens: decoder(tied(p), tokens), arrays, tokens, **options)
    assert_close(packed, tied(wanted), 0)


def test_overrides_choose_among_tensors_of_floats(loaded):
    params, tokens = loaded(jnp.bfloat16, np.float32), np.arange(8)
    packed, report = jdnn.convert(
        decoder, params, tokens, overrides={"mix.*": "int8"}, max_error=jnp.float32(0.5), return_report=True
    )
    assert all(jax.tree.leaves(packed[k], is_tensor) == [*params[k].values()] for k in ("embed_tokens", "lm_head"))
    assert [leaf.converted for leaf in report] == [False, False, True]
    assert (report[1].before, report[1].note) == (0, "tied to embed_tokens.embedding")
    assert report[2].before == params["mix"]["kernel"].nbytes
    right, got = (np.asarray(decoder(unpacked(p), tokens), np.float64) for p in (params, packed))
    assert report.error == pytest.approx(np.sqrt((got - right).var(-1).sum() / right.var(-1).sum()), rel=0.01)


def test_static_int8_warns_once_if_calibration_leaves_no_layer_static():
    params, options = {"a": W, "b": W.T.copy()}, {"dtype": "int8", "activations": "static_int8", "max_error": np.inf}
    with pytest.warns(UserWarning, match="no layer gets activations='static_int8': 'a' .* nothing but zeros") as caught:
        packed = jdnn.convert(lambda p, x: x @ p["a"] @ p["b"], params, X, calibration=[(0 * X,)], **options)
    assert [warning.filename for warning in caught] == [__file__]
    assert {t.activations for t in packed.values()} == {"int8"}


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"fn": PARAMS}, TypeError, "fn must be a function, got dict"),
        ({"params": {"w": jax.ShapeDtypeStruct((32, 8), "float32")}}, TypeError, "ShapeDtypeStruct at 'w'"),
        ({"dtype": "int32"}, TypeError, "dtype must be float32, .* got int32"),
        ({"group_size": 8}, ValueError, "dtype must be int8, .* for group_size"),
        ({"dtype": "int4", "group_size": 0}, ValueError, "group_size must be positive"),
        ({"activations": "int8"}, ValueError, "activations='int8' needs weights of int8"),
        ({"overrides": {"v": None}}, ValueError, r"must match a path among 'w', got 'v'"),
        ({"overrides": ["w"]}, TypeError, "overrides must map patterns"),
        ({"platform": "x86"}, ValueError, "platform must be None or one of"),
        ({"return_report": "yes"}, TypeError, "return_report must be True or False"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        jdnn.convert(**{"fn": lambda p: X @ p["w"], "params": {"w": W}} | options)
