"""`jdnn.keras` against plain Keras on JAX, with models of `keras.applications` and random weights.

    python -m benchmarks.keras_models [--only text] [--record]

A ratio is plain Keras's time over jdnn's, for whole calls of `predict` or `fit`. They take turns, and the ratio is the
median over those.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics

import numpy as np

import jdnn
from benchmarks import machine, page
from benchmarks.timing import Runner, host_clock

os.environ["KERAS_BACKEND"] = "jax"


def build(name, size, **options):
    """The same model at each call."""
    import keras

    keras.utils.set_random_seed(0)
    return getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3), **options)


def images(count, size):
    return np.random.default_rng(0).uniform(0, 255, (count, size, size, 3)).astype(np.float32)


def predicting(name):
    """The runners of plain Keras and of jdnn, after a first call whose results are compared."""
    x, plain = images(8, 224), build(name, 224, classifier_activation=None)
    models = {
        "plain": plain,
        "`accelerate`": jdnn.keras.accelerate(build(name, 224, classifier_activation=None)),
        "`convert`": jdnn.keras.convert(plain),
    }
    runners = {label: Runner(functools.partial(model.predict, x, verbose=0)) for label, model in models.items()}
    right, *others = (runner.call() for runner in runners.values())
    for got in others:
        np.testing.assert_allclose(got, right, rtol=0, atol=2e-3 * np.abs(right).max())
    return runners


def fitting(name):
    """The same for an epoch of two steps, whose losses are compared."""
    x, y = images(32, 128), np.arange(32) % 10
    models = {"plain": build(name, 128, classes=10), "`accelerate`": build(name, 128, classes=10)}
    jdnn.keras.accelerate(models["`accelerate`"])
    runners = {}
    for label, model in models.items():
        model.compile("sgd", "sparse_categorical_crossentropy")
        runners[label] = Runner(functools.partial(model.fit, x, y, batch_size=16, shuffle=False, verbose=0))
    right, got = (runner.call().history["loss"] for runner in runners.values())
    np.testing.assert_allclose(got, right, rtol=2e-3)
    return runners


WORK = {
    **{
        f"{name}, `predict` of 8 images": functools.partial(predicting, name)
        for name in ("MobileNetV3Small", "EfficientNetB0", "ConvNeXtTiny")
    },
    "MobileNetV3Small, `fit` in batches of 16": functools.partial(fitting, "MobileNetV3Small"),
}


def measure(runners, rounds):
    """The seconds of plain Keras, and the ratio of each other runner."""
    turns = [{label: statistics.median(host_clock(r, 0.3)) for label, r in runners.items()} for _ in range(rounds)]
    ratios = {label: statistics.median(t["plain"] / t[label] for t in turns) for label in runners if label != "plain"}
    return statistics.median(turn["plain"] for turn in turns), ratios


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keras_models", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="run the work whose names hold this text")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--record", action="store_true", help="write the ratios into docs/performance.md")
    args, rows = parser.parse_args(argv), {}
    for name, prepare in WORK.items():
        if args.only in name:
            seconds, rows[name] = measure(prepare(), args.rounds)
            ratios = ", ".join(f"{label} {ratio:.2f}" for label, ratio in rows[name].items())
            print(f"{name}: plain Keras {seconds * 1e3:.0f} ms, {ratios}", flush=True)
    if args.record:
        page.record(machine.cpu_name(), {"keras": rows})


if __name__ == "__main__":
    main()
