"""`accelerate` against plain JAX on programs in which a kernel may not pay.

    python -m benchmarks.small_work [--only text] [--record]

A ratio is plain JAX's time over jdnn's. The two take short turns, and the ratio is the median over those.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys

import jax
import numpy as np

import jdnn
from benchmarks import machine, page
from benchmarks.models.small_work import PROGRAMS
from benchmarks.timing import Runner, host_clock

LEAST = 0.95
"""The ratio below which a program has lost more than noise."""


def times(fn, arguments, rounds, seconds):
    """The seconds of plain JAX and of jdnn, and their ratio. The results are compared first."""
    jitted = jax.jit(fn), jax.jit(jdnn.accelerate(fn))
    for right, got in zip(*(jax.tree.leaves(f(*arguments)) for f in jitted), strict=True):
        np.testing.assert_allclose(got, right, rtol=0, atol=2e-3 * np.abs(right).max())
    runners = [Runner(lambda f=f: f(*arguments), wait=jax.block_until_ready) for f in jitted]
    samples = []
    for order in itertools.islice(itertools.cycle((1, -1)), rounds):
        samples.append([statistics.median(host_clock(runner, seconds)) for runner in runners[::order]][::order])
    theirs, ours = (statistics.median(own) for own in zip(*samples, strict=True))
    return theirs, ours, statistics.median(x / y for x, y in samples)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.small_work", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="run the programs whose names hold this text")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=0.002, help="of each contender in each round")
    parser.add_argument("--record", action="store_true", help="write the ratios into docs/performance.md")
    args, ratios = parser.parse_args(argv), {}
    print(
        f"{machine.cpu_name()}, jax {jax.__version__}\n{'Program':56} {'JAX, us':>10} {'jdnn, us':>10}  Ratio  Kernels"
    )
    for name, build in PROGRAMS.items():
        if args.only in name:
            fn, arguments = build()
            theirs, ours, ratios[name] = times(fn, arguments, args.rounds, args.seconds)
            kernels = sum(d.implementation != "xla" for d in jdnn.explain(jdnn.accelerate(fn), *arguments))
            print(f"{name:56} {theirs * 1e6:10.1f} {ours * 1e6:10.1f} {ratios[name]:6.2f} {kernels:8}", flush=True)
    if args.record:
        rows = {name: {f"jax {jax.__version__}": ratio} for name, ratio in ratios.items()}
        page.record(machine.cpu_name(), {"small_work": rows})
    return int(min(ratios.values(), default=1) < LEAST)


if __name__ == "__main__":
    sys.exit(main())
