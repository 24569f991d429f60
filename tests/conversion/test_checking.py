"""`convert`'s check: its defaults, what it measures, what it promotes, and `max_error`."""

import pickle
import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jdnn
from jdnn.compiler.observing import Use
from jdnn.conversion import masks, measure, smoothing
from jdnn.conversion.calls import Call
from jdnn.core import progress
from tests.support.programs import assert_close, is_tensor, normal, on_cpu, partly_slow

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

K = 64
X, OTHER, A, B, HEAD, TABLE = normal((32, K), (32, K), (K, K), (K, K), (K, K), (K, K))
A, B, HEAD = (w / w.std() / 8 for w in (A, B, HEAD))
X, OTHER, TABLE = (x / x.std() for x in (X, OTHER, TABLE))
OUTLIER = np.where(np.arange(K) == 3, 40, 0).astype(np.float32)
PARAMS = {"a": A, "b": B, "head": HEAD * (OUTLIER == 0)[:, None] - (OUTLIER > 0)[:, None] * np.float32(0.02)}


def logits(p, x, outlier=OUTLIER):
    """One input of the head is huge, as in GPT-2, and all results lie near -1000."""
    return ((x + x @ p["a"] @ p["b"] / 4) / 8 + outlier) @ p["head"] - 1000


def true_error(fn, params, packed, *args):
    right, got = (np.asarray(y, np.float64) for y in (fn(params, *args), jdnn.accelerate(fn)(packed, *args)))
    return np.sqrt((got - right).var(-1).sum() / right.var(-1).sum())


def promoted(report):
    return [leaf.path for leaf in report if leaf.promoted]


def outline(fn, params, *args, **options):
    return jax.eval_shape(lambda p: jdnn.convert(fn, p, *args, **options), params)


@pytest.mark.quick
def test_without_data_4_bits_get_groups_and_a_tied_table_8_bits():
    def fn(p, tokens):
        return p["table"][tokens] @ p["a"] @ p["table"].T

    def formats(**options):
        packed = outline(fn, {"a": A, "table": TABLE}, np.arange(4), **options)
        return [(str(t.dtype), t.groups[0], t.activations) for t in packed.values()]

    assert formats(dtype="int4") == [("int4", (32, 1), None), ("int8", (1, 32), None)]
    assert formats(dtype="float4_e2m1fn", group_size=16) == [("float4_e2m1fn", (16, 1), None), ("int8", (1, 16), None)]
    assert formats(dtype="uint4", group_size=-1) == [("uint4", (-1, 1), None), ("uint8", (1, 32), None)]
    assert formats(dtype="int8", activations="int8") == [("int8", (-1, 1), "int8"), ("int8", (1, 32), "int8")]
    assert formats(dtype="int8", overrides={"table": "int4"}) == [("int8", (-1, 1), None), ("int4", (1, 32), None)]
    assert formats(dtype="int4", overrides={"table": "int8"})[1] == ("int8", (1, -1), None)


@pytest.mark.quick
@pytest.mark.parametrize("options", [{"dtype": "int8", "activations": "int8"}, {"dtype": "int4"}], ids=["int8", "int4"])
def test_the_leaf_that_ruins_a_model_is_promoted(options):
    plain, unchecked = jdnn.convert(logits, PARAMS, X, **options, max_error=np.inf, return_report=True)
    packed, report = jdnn.convert(logits, PARAMS, X, **options, return_report=True)
    assert promoted(unchecked) == [] and unchecked[2].share > 0.99 and promoted(report) == ["head"]
    assert unchecked.error == pytest.approx(true_error(logits, PARAMS, plain, X), rel=0.01) and unchecked.error > 0.5
    assert report.error == pytest.approx(true_error(logits, PARAMS, packed, X), rel=0.01)
    assert true_error(logits, PARAMS, packed, OTHER) < (0.13 if "activations" in options else 0.4)
    assert sum(leaf.share for leaf in report) == pytest.approx(1)
    assert re.search(
        rf"head .*% +promoted to {report[2].promoted}\n.* error {report.error:.3g}, 1 promoted", repr(report)
    )
    assert pickle.loads(pickle.dumps(report)).error == report.error


@pytest.mark.slow
def test_the_result_is_repeatable_and_needs_no_report():
    first, second = (
        jdnn.convert(logits, PARAMS, X, dtype="int4"),
        jdnn.convert(logits, PARAMS, X, dtype="int4", return_report=True)[0],
    )
    assert first["head"].dtype != jnp.int4
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (first, second)))


def test_a_model_whose_layers_do_equal_harm_is_left_as_asked():
    def fn(weights, x):
        for w in weights:
            x = x @ w
        return x

    weights = [np.linalg.qr(w)[0] for w in normal(*[(K, K)] * 9)]
    _, report = jdnn.convert(fn, weights, X, dtype="int4", return_report=True)
    assert promoted(report) == [] and report.error > 0.2
    assert [leaf.share for leaf in report] == pytest.approx([1 / 9] * 9, rel=0.2)


PRODUCTS = {
    "convolution": lambda x, w: lax.conv(x.T[None], w.transpose(2, 1, 0), (1,), "SAME")[0].T,
    "experts": lambda x, w: lax.ragged_dot(x, w, np.array([len(x)])),
    "scan": lambda x, w: lax.scan(lambda x, w: (jnp.einsum("kn,bk->bn", w, x), None), x, w)[0],
}


@pytest.mark.parametrize("name", partly_slow(PRODUCTS, ["scan"]))
def test_shares_are_those_of_rounding_one_leaf_alone(name):
    def fn(p, x):
        return PRODUCTS[name](x + OUTLIER / 2, p[0]) + 2 * x @ p[1]

    params, options = [PARAMS["head"][None], A], {"dtype": "int8", "activations": "int8"}
    packed, report = jdnn.convert(fn, params, X, **options, max_error=np.inf, return_report=True)
    alone = np.square([true_error(fn, params, own, X) for own in ([packed[0], A], [params[0], packed[1]])])
    assert [leaf.share for leaf in report] == pytest.approx(alone / alone.sum(), rel=0.3)


def test_the_activations_of_jdnns_own_products_are_priced():
    def shares(matmul):
        fn = lambda p, x: matmul(x + OUTLIER, p["head"]) + matmul(x, p["a"])  # noqa: E731
        _, report = jdnn.convert(fn, PARAMS, X, dtype="int8", activations="int8", max_error=np.inf, return_report=True)
        return [report.error, report[0].share, report[2].share]

    assert shares(jdnn.matmul) == pytest.approx(shares(jnp.matmul), rel=1e-3)


SPIKES = np.where(np.arange(K) % 16 == 3, 200, 0).astype(np.float32)
TIED = np.where(SPIKES > 0, TABLE / 8, TABLE).astype(np.float32)


def tied(table, tokens):
    """As in GPT-2, the output layer has a few huge inputs, whose part in the logits is the same for all tokens."""
    return (table[tokens] @ A + SPIKES) @ table.T - SPIKES @ TIED.T


@pytest.mark.parametrize("turned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tied_table_whose_inputs_have_outliers_is_smoothed(turned):
    fn, table = (lambda t, tokens: tied(t.T, tokens), TIED.T) if turned else (tied, TIED)
    options, tokens = {"dtype": "int8", "activations": "int8"}, np.arange(K)
    t, report = jdnn.convert(fn, table, tokens[:32], **options, return_report=True)
    grouped = jdnn.convert(fn, table, tokens[:32], **options, max_error=np.inf)
    assert report[0].promoted == "int8 by int8, smoothed" and set(t.groups[0]) == {1, -1}
    np.testing.assert_array_equal(t.leaves[5].ravel(), np.where(SPIKES > 0, 1 / 8, 1))
    assert report.error == pytest.approx(true_error(fn, table, t, tokens[:32]), rel=0.01)
    assert true_error(fn, table, t, tokens[32:]) < 0.4 * true_error(fn, table, grouped, tokens[32:])


@pytest.mark.parametrize("symmetric", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_smoothed_weights_stand_for_their_values(symmetric, tmp_path):
    factors, x = np.where(SPIKES > 0, 8, 1).astype(np.float32), X + SPIKES
    recipe = smoothing.Smoothed(np.dtype("int8"), symmetric=symmetric, activations="int8")
    t = smoothing.smoothed(TIED, factors, recipe, Use("", "product", (1,), (0,)), None)
    codes = np.asarray(t.codes(), np.float64) - (0 if symmetric else np.asarray(t.zero_point))
    values = codes * np.asarray(t.scale) / factors
    assert np.abs(values - TIED).max() < np.abs(TIED * factors).max() / 127
    narrowed = np.asarray(jdnn.fake_quantize(x / factors, "int8", group_shape=(-1,))) * factors
    jdnn.save(tmp_path / "t.safetensors", t)
    for own in (t, jdnn.load(tmp_path / "t.safetensors"), pickle.loads(pickle.dumps(t)), jdnn.prepack(t.T).T):
        assert_close(jdnn.matmul(x, own.T), narrowed @ values.T)
    assert_close(jdnn.dequantize(t), values)
    assert_close(jdnn.take(t, np.array([5, 3])), values[[5, 3]])
    assert_close(jdnn.take(t, np.array([5, 3]), 1), values[:, [5, 3]])
    assert_close(jdnn.matmul(X, t), X @ values)  # it sums over the other axis
    assert_close(jax.grad(lambda x: jdnn.matmul(x, t.T).sum())(x), np.tile(values.sum(0), (len(x), 1)))
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), t.T)
    assert_close(jax.jit(lambda i: jdnn.matmul(x, stack[i]))(1), narrowed @ values.T)
    assert_close(jax.vmap(jdnn.matmul, (None, 0))(x, stack)[1], narrowed @ values.T)


def test_overrides_win_and_others_do_not_pay_for_them():
    packed, report = jdnn.convert(logits, PARAMS, X, dtype="int4", overrides={"head": "int4"}, return_report=True)
    assert promoted(report) == [] and packed["head"].dtype == jnp.int4 and report.error > 0.5


def test_a_budget_is_met_with_the_fewest_bytes():
    """Of the two large matrices, one does 25 times the harm of the other."""

    def fn(p, x):
        return x @ p["a"] + x @ p["b"] / 5

    for budget, types in ((0.1, ["int4", "int4"]), (0.03, ["int8", "int4"]), (0.01, ["int8", "int8"])):
        packed, report = jdnn.convert(fn, {"a": A, "b": B}, X, dtype="int4", max_error=budget, return_report=True)
        assert [leaf.dtype for leaf in report] == types
        assert true_error(fn, {"a": A, "b": B}, packed, X) <= budget


def test_a_budget_that_cannot_be_met_says_which_can():
    options = {"dtype": "int4", "overrides": {"a": "int4"}, "return_report": True}
    with pytest.raises(ValueError, match="the best reachable error, with the types that overrides gives") as raised:
        jdnn.convert(logits, PARAMS, X, **options, max_error=1e-3)
    best = float(re.search(r"at least (\S+),", str(raised.value))[1])
    packed, report = jdnn.convert(logits, PARAMS, X, **options, max_error=best)
    assert 0.98 * best < report.error <= best and packed["a"].dtype == jnp.int4


def of_tokens(p, tokens):
    return logits(p, jnp.asarray(TABLE)[tokens])


def step(p, token):
    return of_tokens(p, token).argmax(-1)


def while_decoder(p, tokens):
    def body(carry):
        i, written = carry
        return i + 1, written.at[i + 1].set(step(p, written[i]))

    return lax.while_loop(lambda carry: carry[0] < 19, body, (0, jnp.tile(tokens, (20, 1))))[1]


def sampler(p, tokens):
    values, indices = lax.top_k(of_tokens(p, tokens), 20)
    return jnp.take_along_axis(indices, jax.random.categorical(jax.random.key(0), 20 * values)[:, None], 1)


def with_a_callback(p, tokens):
    y = of_tokens(p, tokens)
    jax.debug.callback(lambda: pytest.fail("an effect ran"))
    return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(y.shape, y.dtype), y)


WITHOUT_GRADIENTS = {
    "argmax": step,
    "while": while_decoder,
    "mapped": jax.vmap(lambda p, token: while_decoder(p, token[None]), (None, 0)),
    "scan": lambda p, tokens: lax.scan(lambda t, _: (step(p, t),) * 2, tokens, length=50)[1],
    "cond": lambda p, tokens: lax.cond(tokens[0] == 0, lambda: step(p, tokens), lambda: tokens),
    "accuracy": lambda p, tokens: (step(p, tokens) == tokens).mean(),
    "stopped": lambda p, tokens: lax.stop_gradient(of_tokens(p, tokens)),
    "late while": lambda p, tokens: lax.while_loop(lambda y: y[0, 0] < 0, lambda y: y + 600, of_tokens(p, tokens)),
    "callback": with_a_callback,
    "sampler": sampler,
}


@pytest.mark.parametrize("name", partly_slow(WITHOUT_GRADIENTS, ["while", "callback"]))
def test_results_without_a_gradient_are_judged_by_the_floats_before_them(name):
    tokens = np.arange(32, dtype=np.int32)
    _, report = jdnn.convert(WITHOUT_GRADIENTS[name], PARAMS, tokens, dtype="int4", max_error=0.05, return_report=True)
    assert promoted(report) == ["head"] and 0.01 < report.error <= 0.05


@pytest.mark.slow
def test_a_function_that_jax_cannot_differentiate_is_still_held_to_its_budget():
    def fn(p, x):
        y = x @ p["a"]
        return y + lax.reduce(y, np.float32(0), lambda a, b: lax.nextafter(a, b), (0,))[None] * 0

    packed = jdnn.convert(fn, {"a": A}, X, dtype="int4", max_error=0.02)
    assert packed["a"].dtype == jnp.int8 and true_error(fn, {"a": A}, packed, X) < 0.02


@pytest.mark.parametrize("fill", partly_slow([0, 1], [1]))
def test_a_constant_example_does_as_well_as_data(fill):
    def fn(p, x, mask):
        return logits(p, x - x.mean(-1, keepdims=True)) * mask

    packed = jdnn.convert(fn, PARAMS, np.full_like(X, fill), np.ones((32, 1), np.float32), dtype="int4")
    assert [t.dtype == jnp.int4 for t in packed.values()] == [True, True, False]
    assert true_error(logits, PARAMS, packed, X) < 0.4


def test_constant_tokens_are_replaced_by_random_ones():
    table = np.where(np.arange(K)[:, None] == 1, 0, TABLE).astype(np.float32)
    fn, params = (lambda p, tokens: p["table"][tokens] @ p["a"]), {"a": A, "table": table}
    packed, report = jdnn.convert(fn, params, np.ones(256, np.int32), dtype="int4", return_report=True)
    assert report.error == pytest.approx(true_error(fn, params, packed, np.arange(K)), rel=0.05)


@pytest.mark.slow
def test_a_long_model_is_differentiated_in_parts(monkeypatch):
    whole = jdnn.convert(logits, PARAMS, X, dtype="int8", activations="int8", return_report=True)[1]
    monkeypatch.setattr("jdnn.conversion.parts.PART_BYTES", 2 * X.nbytes)
    monkeypatch.setattr(jax, "checkpoint", spy := mock.Mock(wraps=jax.checkpoint))
    cut = jdnn.convert(logits, PARAMS, X, dtype="int8", activations="int8", return_report=True)[1]
    assert spy.call_count >= 3 and [leaf.share for leaf in cut] == pytest.approx(
        [leaf.share for leaf in whole], rel=0.02
    )


def test_without_values_nothing_runs_and_the_report_says_so():
    _, report = jdnn.convert(logits, PARAMS, jax.ShapeDtypeStruct(X.shape, X.dtype), dtype="int4", return_report=True)
    assert report.error is None and report[0].share is None
    assert repr(report).endswith("error not measured: an argument is a ShapeDtypeStruct")
    assert jax.jit(lambda: jdnn.convert(logits, PARAMS, X, dtype="int4"))()["head"].groups[0] == (32, 1)


def test_an_example_that_cannot_run_warns():
    def fn(w, x):
        return jax.pure_callback(lambda x: 1 / 0, jax.ShapeDtypeStruct(x.shape, x.dtype), x) @ w

    with pytest.warns(UserWarning, match="could not run fn on the example"):
        assert jdnn.convert(fn, A, X, dtype="int8").dtype == np.int8


def test_a_reference_is_not_written():
    count = jax.new_ref(0)

    def fn(w, x):
        count[...] += 1
        return x @ w

    with pytest.warns(UserWarning, match="has not checked its result: fn holds a reference"):
        assert jdnn.convert(fn, A, X, dtype="int8", return_report=True)[1].error is None
    assert count[...] == 0


@pytest.mark.parametrize(
    "w, x, reason",
    [
        (A, X[:0], "the example is empty"),
        (A, X * np.nan, "there is a NaN in the example"),
        (np.where(np.eye(K), np.nan, A), X, "there is a NaN in params"),
    ],
    ids=["empty", "example", "weights"],
)
def test_a_check_that_cannot_be_made_says_why(w, x, reason):
    with pytest.warns(UserWarning, match=f"has not checked its result: {reason}"):
        packed, report = jdnn.convert(lambda w, x: x @ w, w, x, dtype="int8", return_report=True)
    assert packed.dtype == np.int8 and report.error is None and reason in report.unchecked and reason in repr(report)


ROWS, COLUMNS = np.arange(32)[:, None] < 24, np.arange(K) < 60
MASKS = {
    "rows": (ROWS, lambda y: jnp.where(ROWS, y, np.finfo(np.float32).min)),
    "columns": (COLUMNS, lambda y: jnp.where(COLUMNS, y, -30)),
    "bfloat16": (COLUMNS, lambda y: jnp.where(COLUMNS, y.astype(jnp.bfloat16), -1e4)),
    "positive": (COLUMNS, lambda y: jnp.where(COLUMNS, y, 1e9)),
    "zeros": (COLUMNS, lambda y: jnp.where(COLUMNS, y - 100, 0)),
    "added rows": (ROWS, lambda y: y + jnp.where(ROWS, 0, -1e9)),
    "two added": (ROWS & COLUMNS, lambda y: y + jnp.where(COLUMNS, 0, -1e3) + jnp.where(ROWS, 0, -1e9)),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_are_found(name):
    kept, mask = MASKS[name]
    found = masks.find([mask(X)], lambda: [mask(0 * X)])
    np.testing.assert_array_equal(found[0], np.broadcast_to(~kept, X.shape))


def test_outliers_and_offsets_are_no_masks():
    columns = 100 * np.arange(K)
    assert not masks.find([X - 50 * OUTLIER, X + columns, X - columns], lambda: [0 * X, columns, -columns])
    assert not masks.find([X, X - 100, np.maximum(X, 0)], lambda: pytest.fail("fn ran again"))


@pytest.mark.parametrize("name", partly_slow(["rows", "two added", "bfloat16"], ["two added"]))
def test_a_mask_changes_neither_the_error_nor_the_promotions(name):
    kept, mask = MASKS[name]
    rows, columns = np.broadcast_to(kept, X.shape).sum(0).max(), np.broadcast_to(kept, X.shape).sum(1).max()

    def fn(p, x):
        return logits(p, x) + 1000

    packed, report = jdnn.convert(lambda p, x: mask(fn(p, x)), PARAMS, X, dtype="int4", return_report=True)
    right = true_error(lambda p, x: fn(p, x)[:rows, :columns], PARAMS, packed, X)
    assert promoted(report) == ["head"] and report.error == pytest.approx(right, rel=0.05)


def test_a_scan_whose_decisions_do_not_reach_the_weights_runs_to_its_end():
    def fn(w, xs):
        def tag(hits, x):
            y = x @ w
            return hits + (y.argmax() == 0), (y, y.argmax())

        return lax.scan(tag, 0, xs)

    xs = X * (np.arange(32) >= 10)[:, None]
    packed, report = jdnn.convert(fn, A, xs, dtype="int4", return_report=True)
    assert report.error == pytest.approx(true_error(lambda w, x: x @ w, A, packed, xs), rel=0.01)


@pytest.mark.parametrize("name", ["scan", "while", "mapped"])
def test_decoders_are_known(name):
    call = Call.of(WITHOUT_GRADIENTS[name], PARAMS, [np.arange(4)], {})
    program, _ = call.program([id(w) for w in PARAMS.values()])
    assert [program.is_decoder(loop) for loop in program.bodies] == [True]


def test_the_measure():
    def error(right, got):
        return float(measure.error(*([np.float32(x) for x in side] for side in (right, got))))

    noise, mask = OTHER / 10, np.where(np.arange(K) < 8, -1e9, 0)
    expected = np.sqrt(noise.var(1).sum() / X.var(1).sum())
    assert error([X - 100], [X + noise - 90]) == pytest.approx(expected, rel=1e-3)
    assert error([X + mask], [X + noise + mask]) == pytest.approx(
        np.sqrt(noise[:, 8:].var(1).sum() / X[:, 8:].var(1).sum())
    )
    assert error([X, *[A] * 20], [X + noise, *[A] * 20]) == pytest.approx(expected / np.sqrt(2), rel=1e-3)
    assert error([X[:, :1] + 100], [X[:, :1] + 101]) == pytest.approx(1 / X[:, 0].std(), rel=1e-3)
    assert error([X, 1000 * X], [X + noise, 1000 * X]) == pytest.approx(expected / np.sqrt(2), rel=1e-3)
    assert error([[3, -4]], [[3, -3]]) == pytest.approx(0.2)
    assert error([X], [X * np.nan]) == np.inf and np.isnan(error([0 * X], [X]))


@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_model_is_checked(kind):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,))):
        params = jax.device_put(PARAMS, {"a": jax.P(), "b": jax.P(), "head": jax.P(None, "x")})
        x = jax.device_put(X, jax.P())
        _, report = jdnn.convert(logits, params, x, dtype="int8", activations="int8", return_report=True)
    assert promoted(report) == ["head"] and report.error < 0.13


class Flax(nnx.Module):
    def __init__(self):
        self.a, self.head = (nnx.Linear(K, K, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2))
        self.a.kernel[...], self.head.kernel[...], self.b = A, PARAMS["head"], nnx.Param(jnp.asarray(B))

    def __call__(self, x):
        return self.head((x + self.a(x) @ self.b[...] / 4) / 8 + OUTLIER) - 1000


class Equinox(eqx.Module):
    a: eqx.nn.Linear
    b: jax.Array
    head: eqx.nn.Linear

    def __init__(self):
        layer = eqx.nn.Linear(K, K, use_bias=False, key=jax.random.key(0))
        self.a, self.head = (eqx.tree_at(lambda m: m.weight, layer, jnp.asarray(w.T)) for w in (A, PARAMS["head"]))
        self.b = jnp.asarray(B)

    def __call__(self, x):
        return jax.vmap(self.head)((x + jax.vmap(self.a)(x) @ self.b / 4) / 8 + OUTLIER) - 1000


@pytest.mark.parametrize(
    "module, build, abstract",
    [
        (jdnn.nnx, Flax, nnx.eval_shape),
        pytest.param(jdnn.equinox, Equinox, eqx.filter_eval_shape, marks=pytest.mark.slow),
    ],
)
def test_the_frameworks_check_with_an_example_and_restore_what_was_promoted(module, build, abstract):
    model, report = module.convert(build(), "int4", example_args=(X,), max_error=0.05, return_report=True)
    state, right = module.state(model), logits(PARAMS, X)
    assert [t.dtype == jnp.int4 for t in state.values() if is_tensor(t)] == [True, True, False]
    error = np.sqrt(np.var(model(X) - right, -1).sum() / right.var(-1).sum())
    assert error <= 0.05 and report.error == pytest.approx(error, rel=0.01) and promoted(report) == ["head"]
    assert [leaf.after for leaf in report] == [t.nbytes for t in state.values() if is_tensor(t)]
    assert sum(leaf.share for leaf in report) == pytest.approx(1)
    _, report = module.convert(abstract(build), "int4", overrides={"a": None}, return_report=True)
    assert [(leaf.path, leaf.converted) for leaf in report] == [("a", False), ("head", True)]
    assert report.error is None and "no example_args" in repr(report)
    restored = module.restore(module.convert(abstract(build), "int4", example_args=(X,)), state)
    np.testing.assert_allclose(restored(X), model(X), atol=1e-3)
    with pytest.raises(ValueError, match="max_error needs example_args"):
        module.convert(build(), "int4", max_error=0.05)
    with pytest.raises(TypeError, match=r"calibration must be None here, got list: call `jdnn.convert\(fn, model"):
        module.convert(build(), "int4", calibration=[(X,)])


def test_the_frameworks_have_the_safe_defaults_and_open_states_without_groups():
    class Tied(nnx.Module):
        def __init__(self):
            self.table, self.a = nnx.Param(jnp.asarray(TABLE)), nnx.Linear(K, K, rngs=nnx.Rngs(0))

        def __call__(self, tokens):
            return self.a(self.table[...][tokens]) @ self.table[...].T

    def formats(model):
        return [(str(t.dtype), t.groups[0]) for t in jdnn.nnx.state(model).values() if is_tensor(t)]

    model = jdnn.nnx.convert(nnx.eval_shape(Tied), "int4", example_args=(np.arange(4),))
    assert formats(model) == [("int4", (32, 1)), ("int8", (1, 32))]
    saved = jdnn.nnx.state(jdnn.nnx.convert(Tied(), "int4", group_size=-1))
    assert formats(jdnn.nnx.restore(jdnn.nnx.convert(nnx.eval_shape(Tied), "int4"), saved)) == [("int4", (-1, 1))]


@pytest.mark.slow
def test_keywords_reach_the_trace_the_check_and_calibration():
    def fn(w, x, *, shift, transposed=False):
        return (x + shift) @ (w.T if transposed else w)

    keywords = {"shift": 0 * OUTLIER, "transposed": True}
    options = {"example_kwargs": keywords, "dtype": "int4", "return_report": True}
    plain, report = jdnn.convert(fn, A, X, **options)
    assert plain.groups[0] == (1, 32)
    assert report.error == pytest.approx(true_error(lambda w, x: fn(w, x, **keywords), A, plain, X), rel=0.01)
    with pytest.raises(ValueError, match="batch 1 gives '' a NaN"):
        jdnn.convert(fn, A, X, **options, calibration=[(X,), (X, {"shift": OUTLIER * np.nan})])


def test_progress_is_shown(monkeypatch, capsys):
    for name, value in {"disable": False, "delay": 0, "leave": True}.items():
        monkeypatch.setitem(progress.DEFAULTS, name, value)
    jdnn.convert(lambda w, x: x @ w, A, X, dtype="int8")
    assert "checking: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"max_error": "small"}, TypeError, "max_error must be a number or None, got 'small'"),
        ({"max_error": 0}, ValueError, "max_error must be positive, got 0"),
        ({"max_error": np.nan}, ValueError, "max_error must be positive, got nan"),
        ({"max_error": 1, "fn": lambda w, x: 0 * x @ w}, ValueError, "max_error needs results .* all are zero"),
        (
            {"max_error": 1, "example_kwargs": {"x": jax.ShapeDtypeStruct(X.shape, X.dtype)}},
            ValueError,
            "max_error needs results .* an argument is a ShapeDtypeStruct",
        ),
        ({"example_kwargs": (X,)}, TypeError, "example_kwargs must map names of arguments to values"),
        (
            {"params": [object()]},
            TypeError,
            "params must be a pytree that holds arrays, got only leaves of type object",
        ),
        ({"params": {}}, TypeError, "params must be a pytree that holds arrays, got no leaf"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        jdnn.convert(**{"fn": lambda w, x: x @ w, "params": A, "example_kwargs": {"x": X}, "dtype": "int8"} | options)


@pytest.mark.thorough
@pytest.mark.parametrize("size", [2.0**70, 2.0**-80])
def test_results_whose_squares_leave_float32_are_measured_as_any_others(size):
    x, w = (np.random.default_rng(i).random((32, 32), np.float32) for i in (0, 1))
    reports = (jdnn.convert(jnp.matmul, w, x * s, dtype="int8", return_report=True)[1] for s in (1, size))
    assert next(reports).error == pytest.approx(next(reports).error, rel=1e-4)
