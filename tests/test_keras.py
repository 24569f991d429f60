"""Keras models on jdnn give what Keras gives, and converted ones save, load and hold no floats."""

import gc
import json
import os
import pickle
import subprocess
import sys
import weakref
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jdnn
from jdnn.kernels import dispatch
from jdnn.kernels.llvm.runtime import host
from tests.support.programs import KERNEL, assert_close, normal, on_cpu

keras = pytest.importorskip("keras")
layers = keras.layers
pytest.importorskip("jdnn.keras")  # which registers the class that files name

X, Y, IMAGES = normal((8, 32), (8, 16), (8, 6, 6, 3))
QUIET = {"verbose": 0, "batch_size": 4}
SAVED = Path(__file__).parent / "data" / "converted1.keras"


@pytest.fixture(autouse=True)
def _kernels():
    keras.utils.set_random_seed(0)
    with jdnn.config(implementation=KERNEL):
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    """The problems that are lowered to a kernel during the test."""
    calls, run = [], dispatch.run
    monkeypatch.setattr(
        dispatch, "run", lambda problem, *args, **kw: calls.append(problem) or run(problem, *args, **kw)
    )
    return calls


def mlp(dtype=None, **compiling):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((32,)),
            layers.Dense(32, activation="relu", kernel_regularizer="l2", dtype=dtype, name="up"),
            layers.BatchNormalization(dtype=dtype, name="norm"),
            layers.Dropout(0.25, dtype=dtype),
            layers.Dense(16, dtype=dtype, name="down"),
        ],
        name="mlp",
    )
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", metrics=["mae"], **compiling)
    return model


def cnn():
    """With state that is no variable, an operation that is no layer, a layer that is used twice, and an inner model."""
    normalization, shared = layers.Normalization(name="normalization"), layers.Dense(32, name="shared")
    normalization.adapt(IMAGES * 3 + 1)
    inputs = keras.Input((6, 6, 3))
    x = layers.Conv2D(32, 3, activation="relu", name="conv")(normalization(inputs))
    x = keras.ops.mean(layers.DepthwiseConv2D(3, name="depthwise")(x), axis=(1, 2))
    head = keras.Sequential([keras.Input((32,)), layers.Dense(16)], name="head")
    model = keras.Model(inputs, head(shared(shared(x))), name="cnn")
    model.compile("adam", "mse", metrics=["mae"])
    return model


@keras.saving.register_keras_serializable("tests")
class Tied(keras.Model):
    """It has weights of its own, a closure over a layer, a loss, and a metric."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.size = layers.Dense(32, name="dense"), keras.metrics.Mean(name="size")
        self.hidden, self.gain = lambda x: keras.ops.tanh(self.dense(x)), 1.0

    def build(self, input_shape):
        self.dense.build(input_shape)
        self.table, self.bias = self.add_weight((16, 32), name="table"), self.add_weight((16,), "ones", name="bias")

    def call(self, x):
        hidden = self.hidden(x)
        self.add_loss(keras.ops.mean(hidden**2))
        return self.gain * keras.ops.matmul(hidden, keras.ops.transpose(self.table)) + self.bias

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.size.update_state(keras.ops.abs(y_pred))
        return super().compute_metrics(x, y, y_pred, sample_weight)


def tied():
    keras.utils.set_random_seed(0)
    model = Tied(name="tied")
    model(X)
    model.compile("adam", "mse")
    return model


class Twice(Tied):
    def train_step(self, state, data):
        return super().train_step(super().train_step(state, data)[1], data)


def values(model):
    return [np.asarray(v) for v in model.variables]


def rounded(build, converted):
    """A plain Keras model with the values of the `converted` one."""
    model = build()
    model.set_weights(converted.get_weights())
    return model


def tensors(model):
    return {v.path: v.tensor for v in model.weights if hasattr(v, "tensor")}


@pytest.mark.parametrize(
    "steps", [pytest.param(1, marks=pytest.mark.quick), pytest.param(2)], ids=lambda n: f"{n} a call"
)
def test_fit_evaluate_and_predict_match_keras_with_its_dropout(steps, kernel_calls):
    def run(model):
        seen = []
        record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(values(record.model)))
        history = model.fit(X, Y, epochs=2, shuffle=False, validation_data=(X, Y), callbacks=[record], **QUIET)
        counts = [len(kernel_calls)]
        results = history.history, seen, model.evaluate(X, Y, **QUIET), model.predict(X, **QUIET)
        return results, [*counts, len(kernel_calls)]

    want, counts = run(mlp(steps_per_execution=steps))
    assert counts == [0, 0]
    model = mlp(steps_per_execution=steps)
    assert jdnn.keras.accelerate(model) is model
    got, counts = run(model)
    assert_close(got, want, 1e-4)
    assert 0 < counts[0] < counts[1]


@pytest.mark.thorough
def test_single_batches_and_a_second_compile_match_keras(kernel_calls):
    def run(model):
        first = model.train_on_batch(X, Y), model.test_on_batch(X, Y)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mae", metrics=["mse"])
        return first, model.train_on_batch(X, Y), model.test_on_batch(X, Y), model.predict_on_batch(X)

    assert_close(run(jdnn.keras.accelerate(jdnn.keras.accelerate(mlp()))), run(mlp()), 1e-4)
    assert kernel_calls


def test_a_subclass_with_its_own_train_step_is_accelerated_before_it_is_built(kernel_calls):
    def run(wrap):
        keras.utils.set_random_seed(0)
        model = wrap(Twice())
        model.compile("sgd", "mse")
        return model.fit(X, Y, shuffle=False, **QUIET).history, values(model), int(model.optimizer.iterations)

    got = run(jdnn.keras.accelerate)
    assert kernel_calls and got[2] == 4
    assert_close(got, run(lambda model: model), 1e-4)


def test_a_model_that_has_predicted_is_accelerated(kernel_calls):
    model = mlp()
    want = model.predict(X, **QUIET)
    assert_close(jdnn.keras.accelerate(model).predict(X, **QUIET), want)
    assert kernel_calls


@pytest.mark.parametrize("option", [{"run_eagerly": True}, {"jit_compile": False}], ids=str)
def test_eager_steps_see_values(option):
    seen = []
    model = keras.Sequential([keras.Input((32,)), layers.Dense(4)])
    model.compile("sgd", lambda y, x: seen.append(x) or x.sum(), **option)
    jdnn.keras.accelerate(model).evaluate(X, Y, verbose=0)
    assert_close(np.asarray(seen[-1]), X @ np.asarray(model.weights[0]))


@pytest.mark.thorough
def test_mixed_precision(kernel_calls):
    model, plain = jdnn.keras.accelerate(mlp("mixed_bfloat16")), mlp("mixed_bfloat16")
    assert_close(model.train_on_batch(X, Y), plain.train_on_batch(X, Y), 2**-6)
    converted = jdnn.keras.convert(model, dtype="int8")
    got, want = converted.predict(X, **QUIET), rounded(lambda: plain, converted).predict(X, **QUIET)
    assert got.dtype == want.dtype and kernel_calls
    assert_close(got, want, 2**-6)


@on_cpu
@pytest.mark.thorough
def test_a_distribution_keeps_its_shardings():
    def run(wrap):
        model = wrap(mlp())
        results = model.train_on_batch(X, Y), model.predict_on_batch(X), values(model)
        assert all(len(v.value.devices()) == 2 for v in model.variables)
        return results, model

    devices = keras.distribution.list_devices()[:2]
    with keras.distribution.DataParallel(devices=devices).scope(), jdnn.config(implementation=None):
        (got, model), (want, _) = run(jdnn.keras.accelerate), run(lambda model: model)
        assert_close(got, want, 1e-4)
        assert_close(jdnn.keras.convert(model).predict_on_batch(X), want[1], 1e-4)


def test_an_accelerated_model_saves_as_a_plain_one(tmp_path):
    model = jdnn.keras.accelerate(mlp())
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "best.weights.h5", save_weights_only=True)
    model.fit(X, Y, callbacks=[checkpoint], **QUIET)
    model.save(tmp_path / "model.keras")
    assert b"jdnn" not in (tmp_path / "model.keras").read_bytes()
    loaded, other = keras.saving.load_model(tmp_path / "model.keras"), mlp()
    other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "best.weights.h5")
    for copy in (loaded, other):
        assert_close(copy.get_weights(), model.get_weights(), 0)


@pytest.mark.parametrize(
    ("build", "x", "dtype"),
    [pytest.param(mlp, X, "int4", marks=pytest.mark.quick), (cnn, IMAGES, "int8"), (tied, X, "float32")],
    ids=["sequential", "functional", "subclass"],
)
def test_a_converted_model_predicts_evaluates_and_saves(build, x, dtype, tmp_path):
    model = build()
    before = values(model)
    converted = jdnn.keras.convert(model, jax.ShapeDtypeStruct(x.shape, x.dtype), dtype=dtype)
    assert isinstance(converted, type(model)) and tensors(converted) and not tensors(model)

    def run(model):
        return model.predict(x, **QUIET), model.evaluate(x, Y, return_dict=True, **QUIET)

    got = run(converted)
    assert_close(values(model), before, 0)  # none of its arrays was donated
    assert_close(converted.get_weights(), model.get_weights(), {"int4": 1 / 7, "int8": 1 / 127, "float32": 0}[dtype])
    assert_close(got, run(rounded(lambda: model, converted)), 1e-4)
    assert_close(converted(x), got[0], 1e-4)

    converted.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [t.format for t in tensors(loaded).values()] == [t.format for t in tensors(converted).values()]
    assert_close(run(loaded), got, 0)


@pytest.mark.parametrize("build", [mlp, tied])
def test_products_read_the_codes(build):
    converted = jdnn.keras.convert(build(), X, dtype="int8")
    decisions = jdnn.explain(*jdnn.keras.step(converted, X))
    assert sum("int8" in d.problem and d.implementation == KERNEL for d in decisions) == 2
    assert not [d for d in decisions if "unpack" in d.operation]


@pytest.mark.thorough
def test_a_converted_model_holds_no_floats_and_not_the_original():
    def count():
        gc.collect()
        return sum(x.shape == (32, 47) and x.dtype == np.float32 for x in jax.live_arrays())

    model = keras.Sequential([keras.Input((32,)), layers.Dense(47)])
    model.compile("adam", "mse")
    model.train_on_batch(X, np.zeros((8, 47), np.float32))
    converted, reference = jdnn.keras.convert(model, dtype="int8"), weakref.ref(model.layers[0])
    assert count() >= 3
    del model
    converted.predict(X, **QUIET)
    assert count() == 0 and reference() is None


def test_the_copy_keeps_what_was_set_later_and_needs_no_configuration():
    class Wrapper(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x["a"] - x["b"])

    model, x = Wrapper(tied()), {"a": X, "b": X[::-1]}
    model.inner.gain = 3.0
    want = model(x)
    converted = jdnn.keras.convert(model, x)
    model.set_weights([np.zeros_like(w) for w in model.get_weights()])
    assert len(tensors(converted)) == 2
    assert_close(converted.predict(x, **QUIET), want)


def test_overrides_and_the_report_use_the_paths_of_keras():
    model = mlp()
    overrides = {"*/up/kernel": {"dtype": "int4", "group_size": 16}, "mlp/down/*": None}
    converted, report = jdnn.keras.convert(model, dtype="int8", overrides=overrides, return_report=True)
    assert [leaf.path for leaf in report] == [v.path for v in model.weights]
    assert {path: (t.dtype.name, t.groups[0][0]) for path, t in tensors(converted).items()} == {
        "mlp/up/kernel": ("int4", 16)
    }


def test_paths_that_repeat_are_numbered():
    inputs = keras.Input((32,))
    one, two = (keras.Model(inputs, layers.Dense(32, name="dense")(inputs)) for _ in range(2))
    _, report = jdnn.keras.convert(keras.Model(inputs, two(one(inputs))), return_report=True)
    assert [leaf.path for leaf in report if leaf.converted] == ["dense/kernel", "dense/kernel#2"]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float4_e2m1fn", "group_size": 32, "scale_dtype": "float8_e8m0fnu"},
        {"dtype": "uint4", "symmetric": False, "activations": "int8", "calibration": [(X,)]},
    ],
    ids=["e8m0 scales", "zero points"],
)
@pytest.mark.thorough
def test_other_options_give_what_convert_gives(options):
    def apply(weights, x):
        return x @ weights[0] + weights[1]

    model = keras.Sequential([keras.Input((32,)), layers.Dense(16)])
    weights = jdnn.convert(apply, [v.value for v in model.weights], X, **options)
    got = jdnn.keras.convert(model, X, **options).predict_on_batch(X)
    assert_close(got, jax.jit(jdnn.accelerate(apply))(weights, X))


def test_parts_of_a_converted_model_work_alone(tmp_path):
    converted = jdnn.keras.convert(mlp(), dtype="int8")
    converted.save(tmp_path / "whole.keras")
    part = keras.Sequential([keras.Input((32,)), converted.get_layer("up")])
    want = np.maximum(X @ converted.get_weights()[0], 0)
    assert_close(part.predict(X, **QUIET), want)
    part.save(tmp_path / "part.keras")
    assert_close(keras.saving.load_model(tmp_path / "part.keras")(X), want)


def test_a_converted_model_is_a_frozen_layer_of_one_that_trains(tmp_path):
    def train(base, wrap):
        keras.utils.set_random_seed(1)
        base.trainable, inputs = False, keras.Input((32,))
        model = wrap(keras.Model(inputs, layers.Dense(16)(base(inputs))))
        model.compile("sgd", "mse")
        return model, model.train_on_batch(X, Y)

    converted = jdnn.keras.convert(mlp(), dtype="int8")
    plain, want = train(rounded(mlp, converted), lambda model: model)
    model, got = train(converted, jdnn.keras.accelerate)
    assert_close((got, model.get_weights()), (want, plain.get_weights()), 1e-4)
    assert "int8" in jdnn.explain(*jdnn.keras.step(model, X, Y, kind="train"))[0].problem
    loaded = pickle.loads(pickle.dumps(model))
    assert len(tensors(loaded)) == 2
    assert_close(loaded.get_weights(), model.get_weights(), 0)


@pytest.mark.parametrize("build", [mlp, pytest.param(tied, marks=pytest.mark.thorough)])
def test_a_model_that_holds_a_converted_one_resumes_training_and_leaves_it_alone(build, tmp_path):
    converted = jdnn.keras.convert(build(), X, dtype="int8", max_error=np.inf)
    before, model = converted.get_weights(), keras.Sequential([keras.Input((32,)), converted, layers.Dense(16)])
    model.trainable = True
    jdnn.keras.accelerate(model).compile("adam", "mse")
    model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    loaded = jdnn.keras.accelerate(keras.saving.load_model(tmp_path / "model.keras"))
    assert_close(values(loaded.optimizer), values(model.optimizer), 0)
    loaded.train_on_batch(X, Y)
    assert int(loaded.optimizer.iterations) == 2 and len(loaded.trainable_weights) == 2
    assert_close([converted.get_weights(), loaded.layers[0].get_weights()], [before, before], 0)


def test_a_converted_model_pickles_and_refuses_the_legacy_format(tmp_path):
    converted = jdnn.keras.convert(mlp(), dtype="int8")
    loaded = pickle.loads(pickle.dumps(converted))
    assert len(tensors(loaded)) == 2
    assert_close(loaded.get_weights(), converted.get_weights(), 0)
    with pytest.raises(ValueError, match=r"must end in '\.keras'.*model\.h5"):
        converted.save(tmp_path / "model.h5")
    assert not (tmp_path / "model.h5").exists()
    with pytest.raises(ValueError, match=r"must end in '\.keras'.*legacy"):
        keras.Sequential([keras.Input((32,)), converted]).save(tmp_path / "outer.h5")


def test_weights_load_into_a_model_that_was_converted_alike(tmp_path):
    other = mlp()
    other.set_weights([w + 0.5 for w in other.get_weights()])
    saved, converted = (jdnn.keras.convert(model, dtype="int8") for model in (other, mlp()))
    saved.save_weights(tmp_path / "int8.weights.h5")
    converted.load_weights(tmp_path / "int8.weights.h5")
    assert_close(converted.get_weights(), saved.get_weights(), 0)

    with pytest.raises(ValueError, match=r"(?s)like must be a Tensor of int8.*got a Tensor of int4"):
        jdnn.keras.convert(other, dtype="int4").load_weights(tmp_path / "int8.weights.h5")
    other.save_weights(tmp_path / "float.weights.h5")
    with pytest.raises(ValueError, match="load float weights into the original model"):
        converted.load_weights(tmp_path / "float.weights.h5")


@on_cpu
def test_a_file_of_another_cpu_gets_the_layouts_of_this_one(tmp_path):
    model = keras.Sequential([keras.Input((32,)), layers.Dense(192)])
    wide, other = (next(name for name in host.runnable() if name.startswith(kind)) for kind in ("avx512", "avx2"))
    with host.using(wide):
        jdnn.keras.convert(model, dtype="int8").save(tmp_path / "model.keras")
        (theirs,) = tensors(jdnn.keras.convert(model, dtype="int8")).values()
    with host.using(other):
        (ours,) = tensors(jdnn.keras.convert(model, dtype="int8")).values()
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        assert [t.layout for t in tensors(loaded).values()] == [ours.layout] != [theirs.layout]
        assert_close(loaded.predict_on_batch(X), X @ np.asarray(jdnn.dequantize(theirs)))


def test_a_file_opens_after_its_class_has_reordered_its_layers(tmp_path):
    class Pair(keras.Model):
        order = "ab"

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            for name in self.order:
                setattr(self, name, layers.Dense(32))

        def call(self, x):
            return self.a(self.b(x))

    model = Pair()
    want = model(X)
    jdnn.keras.convert(model, X).save(tmp_path / "model.keras")
    Pair.order = "ba"
    loaded = keras.saving.load_model(tmp_path / "model.keras", custom_objects={"Pair": Pair})
    assert len(tensors(loaded)) == 2
    assert_close(loaded(X), want)


def test_a_file_of_format_1_opens():
    """Its layers are int4 in groups of 16 and int8. Each weight is exact in them."""
    up, down = (np.arange(k * n).reshape(k, n) % 3 - 1.0 for k, n in ((32, 16), (16, 4)))
    model = keras.saving.load_model(SAVED)
    assert [t.dtype.name for t in tensors(model).values()] == ["int4", "int8"]
    want = np.maximum(X @ up + 0.5, 0) @ down + 0.5
    assert_close(model.predict_on_batch(X), want)
    assert_close(model.test_on_batch(X, Y[:, :4]), np.mean((want - Y[:, :4]) ** 2))


def test_a_newer_format_is_refused():
    config = json.loads(zipfile.ZipFile(SAVED).read("config.json"))["config"]
    with pytest.raises(ValueError, match="format must be 1, got 2: upgrade jdnn"):
        jdnn.keras.ConvertedModel.from_config(config | {"format": 2})


@on_cpu
def test_explain_and_profile_take_a_step():
    model = mlp()
    before = values(model)
    steps = [jdnn.keras.step(model, X, Y, kind=kind) for kind in ("predict", "test", "train")]
    counts = [sum(d.operation == "matmul" for d in jdnn.explain(*step)) for step in steps]
    assert counts == [2, 2, 5]
    assert KERNEL in {row.implementation for row in jdnn.profile(*steps[0], repeats=1).rows}
    assert_close(values(model), before, 0)


def test_mistakes_name_their_cure():
    converted, varying = jdnn.keras.convert(mlp()), keras.Sequential([keras.Input((None, 32)), layers.Dense(4)])
    for error, text, call in [
        (TypeError, "is for inference", lambda: converted.fit(X, Y)),
        (TypeError, "is for inference", lambda: converted.train_on_batch(X, Y)),
        (ValueError, "'mlp/up/kernel' is converted", lambda: converted.weights[0].assign(np.ones((32, 32)))),
        (ValueError, "converted already", lambda: jdnn.keras.convert(converted)),
        (TypeError, "model must be a keras.Model, got Dense", lambda: jdnn.keras.accelerate(layers.Dense(4))),
        (ValueError, "build it, or call it once", lambda: jdnn.keras.convert(Tied(), X)),
        (ValueError, "example_args must be given", lambda: jdnn.keras.convert(tied())),
        (ValueError, "example_args must be given", lambda: jdnn.keras.convert(varying)),
        (TypeError, "pass a type as dtype='int8'", lambda: jdnn.keras.convert(varying, "int8")),
        (TypeError, "got 2 arguments: pass no targets", lambda: jdnn.keras.convert(varying, X, Y)),
        (TypeError, "must hold arrays", lambda: jdnn.keras.convert(varying, X.tolist())),
        (ValueError, "kind must be one of", lambda: jdnn.keras.step(converted, X, kind="fit")),
        (ValueError, "must be compiled", lambda: jdnn.keras.step(varying, X, kind="test")),
        (ValueError, "must be built", lambda: jdnn.keras.step(Tied(), X)),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.thorough
def test_another_back_end_is_refused():
    program = "import keras, jdnn; jdnn.keras.accelerate(keras.Sequential())"
    environment = os.environ | {"KERAS_BACKEND": "numpy"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "back end must be 'jax' for jdnn, got 'numpy': set KERAS_BACKEND=jax" in result.stderr
