"""`jdnn.jit` round a whole training step, against `accelerate` round its loss, in time and in temporary memory.

python -m benchmarks.wrappings [--only text] [--record]
"""

from __future__ import annotations

import argparse
import statistics

import jax

import jdnn
from benchmarks import machine, page
from benchmarks.models.training import MobileNetStep, TransformerStep
from benchmarks.timing import host_clock

STEPS = {
    "A transformer on 16 texts of 128 tokens": TransformerStep(),
    "A transformer on 2 texts of 1,024 tokens": TransformerStep(batch=2, length=1024),
    "A MobileNet on 16 images": MobileNetStep(),
}


def measure(model, rounds):
    """The whole step's figures over those of the loss."""
    loss, *arguments = model.program
    steps = jdnn.jit(model.step(loss), donate_argnums=0), jax.jit(model.step(jdnn.accelerate(loss)), donate_argnums=0)
    runners = [model.runner(step, *arguments) for step in steps]
    compiled = [step.lower(*runner.program[1:]).compile() for step, runner in zip(steps, runners, strict=True)]
    whole, of_loss = (own.memory_analysis().temp_size_in_bytes for own in compiled)
    figures = {"Temporary memory": whole / of_loss}
    if rounds:
        samples = [[host_clock(runner, 0)[0] for runner in runners] for _ in range(rounds + 1)]
        figures["Time"] = statistics.median(x / y for x, y in samples[1:])
    return figures


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wrappings", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="run the steps whose names hold this text")
    parser.add_argument("--rounds", type=int, default=20, help="with 0, nothing is timed")
    parser.add_argument("--record", action="store_true", help="write the ratios into docs/performance.md")
    args, rows = parser.parse_args(argv), {}
    for name, model in STEPS.items():
        if args.only in name:
            rows[name] = measure(model, args.rounds)
            print(name, *(f"{kind} {ratio:.2f}" for kind, ratio in rows[name].items()), sep="; ", flush=True)
    if args.record:
        page.record(machine.cpu_name(), {"wrappings": rows})


if __name__ == "__main__":
    main()
