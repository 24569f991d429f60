"""The one command for a machine with a GPU: `jdnn check`, the tests on it, then the benchmarks, within a deadline.

Each step is a process of its own, whose output goes to the terminal and to a log as it comes. This one never opens
the GPU, and leaves all its memory to them.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks import parts

ROOT = Path(__file__).parents[1]
_GRACE = 15  # the seconds kept for the workload that is under way, and for the report


def run_step(command, log, seconds, **variables):
    """Gives "passed", "failed" or "out of time"."""
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1", **os.environ, **variables}
    process = subprocess.Popen(
        command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
    )

    def relay():
        with log.open("wb", buffering=0) as file, process.stdout as output:
            while chunk := output.read1():
                file.write(chunk)
                print(chunk.decode(errors="replace"), end="", flush=True)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        return "failed" if process.wait(max(seconds, 0)) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):  # the step's own workers too, which would keep the GPU busy
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        thread.join(2)


def tests_command():
    """The tests that force the Triton kernels, starting with each kernel variant and the operations built on them."""
    first = ["tests/kernels/triton/test_values.py", "tests/ops/test_activations.py", "tests/ops/test_ragged_dot.py"]
    paths = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if path.parent.name != "triton"]
    others = [name for path in paths if (name := str(path.relative_to(ROOT))) not in first]
    # The tests spend their time compiling, so several processes share the GPU.
    workers = ["-n", "auto", "--maxprocesses", "12"] if importlib.util.find_spec("xdist") else []
    options = ["-q", "--tb=short", *workers, "-k", "triton and not interpret"]
    return [sys.executable, "-m", "pytest", *options, *first, *others]


def main(argv):
    start, names = time.monotonic(), ["check", "tests", *parts.gpu_parts()]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.partition("\n")[0])
    parser.add_argument("--part", nargs="+", choices=names, default=names, help="all by default")
    parser.add_argument("--seconds", type=float, default=470, help="the deadline (default 470)")
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    args = parser.parse_args(argv)
    out, timed = args.out.resolve(), [name for name in args.part if name not in ("check", "tests")]
    out.mkdir(parents=True, exist_ok=True)
    outcomes = {}

    def step(name, command, seconds, **variables):
        outcomes[name] = run_step(command, out / f"{name}.log", seconds, **variables)
        (out / "steps.json").write_text(json.dumps(outcomes, indent=1))

    def left():
        return start + args.seconds - time.monotonic()

    probe = "import jax, sys; print(jax.devices()); sys.exit(jax.default_backend() != 'gpu')"
    step("device", [sys.executable, "-c", probe], left())
    if outcomes["device"] != "passed":
        print("JAX finds no GPU: install jax[cuda13] and jdnn[cuda], or run `python -m benchmarks` for the CPU")
        return 2
    if "check" in args.part:
        step("check", [sys.executable, "-m", "jdnn", "check"], left() * (0.3 if len(args.part) > 1 else 1))
    if "tests" in args.part:  # untried, so that a kind that has failed its trial shows how
        step("tests", tests_command(), left() * (0.4 if timed else 1), JDNN_TRIAL="off")
    if timed:
        options = ["--rounds", "1", "--seconds", f"{left() - _GRACE:.0f}", "--out", str(out), "--part", *timed]
        step("benchmarks", [sys.executable, "-m", "benchmarks", *options], left())
    print("\n" + "\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    return int(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
