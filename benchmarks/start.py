"""What jdnn adds before a program's first result: its import, its tracing, and a start with warm caches.

    python -m benchmarks.start [import] [tracing] [warm] [--record]

A ratio is jdnn's time over plain JAX's. The two take turns, and each has the median of its rounds.
"""

from __future__ import annotations

import argparse
import functools
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

import jdnn
from benchmarks import machine, page
from benchmarks.models import traced

_LIBRARIES = ("jax", "jdnn")
_TRANSFORMERS = {"Linen": traced.in_linen, "bare `jnp`": traced.in_jnp}


def in_new_process(library, task, folder):
    """What `start_script` prints, and the seconds of the whole process. Its caches are in the `folder`."""
    settings = {
        "JDNN_CACHE": os.path.join(folder, "kernels"),
        "JAX_COMPILATION_CACHE_DIR": os.path.join(folder, "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONDONTWRITEBYTECODE": "",  # as in an installed package, whose bytecode is there
    }
    command, began = [sys.executable, "-m", "benchmarks.start_script", library, task], time.time()
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | settings, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{library} failed at {task}: {done.stderr.decode()[-1000:]}")
    result = json.loads(done.stdout)
    return result | {"from launch": result["ended"] - began}


def importing(rounds):
    with tempfile.TemporaryDirectory() as folder:
        seconds = [in_new_process("jdnn", "import", folder)["seconds"] for _ in range(rounds + 1)]
    yield "importing", "`import jdnn`, after `import jax`", "s", statistics.median(seconds[1:])


def warm_start(rounds, models=("Llama", "GPT-2")):
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            cold, *turns = ([in_new_process(name, model, folder) for name in _LIBRARIES] for _ in range(rounds + 1))
        if any(run["misses"] or run["tokens"] != cold[0]["tokens"] for turn in turns for run in turn):
            raise RuntimeError(f"each warm run of {model} must find its program and give plain JAX's tokens: {turns}")
        for span, series in (("seconds", "Plain JAX, from the call"), ("from launch", "Plain JAX, from the launch")):
            theirs, ours = (statistics.median(run[span] for run in own) for own in zip(*turns, strict=True))
            print(f"  {model}, {span}: {theirs:.2f} for plain JAX, {ours:.2f} for jdnn")
            yield "start", f"First result of {model}'s `generate`, warm caches", series, ours / theirs


def _first_trace(wrap, fn, arguments):
    jax.clear_caches()
    gc.collect()
    start = time.perf_counter()
    wrap(fn).trace(*arguments)
    return time.perf_counter() - start


def tracing(rounds, depths=(12, 120)):
    for spelling, build in _TRANSFORMERS.items():
        for layers in depths:
            fn, arguments = build(layers)
            trace = functools.partial(_first_trace, fn=fn, arguments=arguments)
            turns = [(trace(jax.jit), trace(jdnn.jit)) for _ in range(rounds + 1)]
            theirs, ours = map(statistics.median, zip(*turns[1:], strict=True))
            print(f"  {layers} layers in {spelling}: {theirs:.3f} s for plain JAX, {ours:.3f} s for jdnn")
            yield "start", f"Tracing a transformer in {spelling}", f"Plain JAX, {layers} layers", ours / theirs


PARTS = {"import": importing, "tracing": tracing, "warm": warm_start}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--record", action="store_true", help="write the figures into docs/performance.md")
    args, tables = parser.parse_args(argv), {}
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"parts must be among {', '.join(PARTS)}, got {unknown[0]!r}")
    print(f"{machine.cpu_name()}, jax {jax.__version__}")
    for part in args.parts:
        for table, row, series, figure in PARTS[part](args.rounds):
            print(f"{row:56} {series:28} {figure:.3f}", flush=True)
            tables.setdefault(table, {}).setdefault(row, {})[series] = figure
    if args.record:
        page.record(machine.cpu_name(), tables)


if __name__ == "__main__":
    main()
