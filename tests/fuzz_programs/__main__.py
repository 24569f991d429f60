"""Tries random programs under `accelerate` against plain JAX, and shrinks each failure to a few lines.

    python -m tests.fuzz_programs --count 20000 --run-every 20

Every program is traced, which finds crashes and wrong types. Some are also compiled and run. Program ``i`` is that of
the seed ``--seed`` + ``i``.
"""

import argparse
import collections
import faulthandler
import sys
import time
import traceback

import jax

from tests.fuzz_programs.checks import Mismatch, Setting, check
from tests.fuzz_programs.drawing import draw
from tests.fuzz_programs.shrinking import shrink


def _kind(error):
    """What must stay the same while a program shrinks."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), place.filename, place.lineno


def report(program, setting, runs, error):
    """The smallest program that fails as `program` did with this `error`, as text."""
    errors, runs = [error], runs and (isinstance(error, Mismatch) or _error(program, setting, False) is None)

    def fails(candidate):
        if (found := _error(candidate, setting, runs)) is not None and _kind(found) == _kind(error):
            errors.append(found)
        return errors[-1] is found

    smallest = shrink(program, fails)
    return f"{smallest}\n# {setting}: {type(errors[-1]).__name__}: {str(errors[-1])[:400]}"


def _error(program, setting, runs):
    try:
        check(program, setting, runs=runs)
    except Exception as error:
        return error


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz_programs", description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--run-every", type=int, default=100, help="run the seeds that are multiples of this; 0 for none"
    )
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--verbose", action="store_true", help="print each program first, and a failure's traceback")
    return parser.parse_args(argv)


def main(argv=None):
    args, start = _parse(argv), time.monotonic()
    tally, operations, seen = collections.Counter(), collections.Counter(), set()
    for count, seed in enumerate(range(args.seed, args.seed + args.count), 1):
        program, setting, runs = draw(seed), Setting.draw(seed), bool(args.run_every) and seed % args.run_every == 0
        if args.verbose:
            print(f"# seed {seed}, {setting}\n{program}", flush=True)
        try:
            found = check(program, setting, runs=runs)
            tally["refused by JAX" if found is None else "ran" if runs else "traced"] += 1
            operations.update(set(found or ()))
        except Exception as error:
            tally["failed"] += 1
            print(f"FAILED: python -m tests.fuzz_programs --count 1 --seed {seed} --run-every {int(runs)}", flush=True)
            if args.verbose:
                traceback.print_exc()
            if isinstance(error, Mismatch) or _kind(error) not in seen:
                print(report(program, setting, runs, error), flush=True)
            seen.add(_kind(error))
        if count % 250 == 0:
            jax.clear_caches()
            print(f"{dict(tally)} after {time.monotonic() - start:.0f} s", flush=True)
        if time.monotonic() - start > args.seconds:
            break
    print(f"{tally.total()} programs in {time.monotonic() - start:.0f} s: {dict(tally)}")
    print(f"Programs with each operation: {dict(operations.most_common())}")
    return int(tally["failed"] > 0)


if __name__ == "__main__":
    faulthandler.enable()
    jax.config.update("jax_num_cpu_devices", 2)
    sys.exit(main())
