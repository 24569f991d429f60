"""Two ways to round better that `convert` does not take, tried in float32 on the models of `benchmarks.quality`.

    python -m benchmarks.rounding_trials [--only text]

Each figure is `convert`'s error on the other data, with every matrix product in the one recipe and nothing promoted.
Both ways learn each input's size from the example. The first weights the search for each int4 scale with it.
The second moves it from int8 activations into the weights, as SmoothQuant (Xiao and others, 2023) does.
"""

from __future__ import annotations

import argparse

import jax
import jax.numpy as jnp

import jdnn
from benchmarks.models import judged
from jdnn.conversion import measure
from jdnn.conversion.calls import Call
from jdnn.conversion.replay import Replay
from jdnn.core import dtypes
from jdnn.core.calibration import calibrate

GROUP = 32


def int8(x, w, example):
    return jdnn.fake_quantize(x, "int8", group_shape=(-1,)), jdnn.fake_quantize(w, "int8", group_shape=(-1, 1))


def smoothed(x, w, example):
    factors = jnp.sqrt((abs(example).max(0) + 1e-6) / (abs(w).max(1) + 1e-6))
    return int8(x / factors, w * factors[:, None], None)


def int4(x, w, example):
    return x, jdnn.fake_quantize(w, "int4", group_shape=(GROUP, 1))


def searched(x, w, example):
    power, groups = jnp.square(example).mean(0).reshape(-1, GROUP, 1), w.reshape(-1, GROUP, w.shape[1])

    def rounded(scale):
        return jnp.clip(jnp.rint(groups / scale), -8, 7) * scale

    def cost(scales, _):
        return jax.lax.map(lambda scale: (power * jnp.square(rounded(scale) - groups)).sum(1, keepdims=True), scales)

    return x, rounded(calibrate(w, dtypes.S4, (GROUP, 1), True, dtypes.F32, cost)[0][:, None]).reshape(w.shape)


TRIALS = {"int4": int4, "int4, weighted search": searched, "int8 by int8": int8, "int8 by int8, smoothed": smoothed}


def results(model, arguments, product):
    """Those of the model, run an operation at a time, with ``product(number, x, w)`` for each pair of factors."""
    weights = [x for x in jax.tree.leaves(model.params) if x.ndim == 2]
    program, rest = Call.of(model.fn, model.params, arguments, {}).program(list(map(id, weights)))
    numbers = iter(range(len(program.graph.nodes)))

    def edit(program, node, factors):
        if node.name != "dot_general" or node.inputs[1] not in program.views or node.inputs[1].ndim != 2:
            return factors
        (x, w), ((_, (axis,)), _) = factors, node.params["dimension_numbers"]
        rows, matrix = product(next(numbers), x.reshape(-1, x.shape[-1]), w.T if axis else w)
        return [rows.reshape(x.shape), matrix.T if axis else matrix]

    return Replay((edit,))(program, [*weights, *rest])[1]


def errors(model):
    examples = {}
    results(model, model.example, lambda number, x, w: (examples.setdefault(number, x), w))
    references = results(model, model.batches[0], lambda number, x, w: (x, w))
    for trial in map(jax.jit, TRIALS.values()):
        found = results(model, model.batches[0], lambda number, x, w, trial=trial: trial(x, w, examples[number]))
        yield float(measure.error(references, found))


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rounding_trials", description=__doc__.split("\n")[0])
    parser.add_argument("--only", nargs="+", default=["GPT-2", "SmolLM2", "DINOv2"], help="texts in the models' names")
    args = parser.parse_args(argv)
    print("| Model |", " | ".join(TRIALS), "|\n" + "|---" * (1 + len(TRIALS)) + "|")
    for name, build in judged.MODELS.items():
        if any(text.lower() in name.lower() for text in args.only):
            print(f"| {name} |", " | ".join(f"{error:.3f}" for error in errors(build())), "|", flush=True)


if __name__ == "__main__":
    main()
