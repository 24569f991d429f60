"""Runs random problems on one implementation, against XLA and float64 NumPy.

    python -m tests.fuzz --count 10000 --seed 0 --implementation llvm

Problem ``i`` of a run is that of the seed ``--seed`` + ``i``. A failure is printed with the command that repeats it,
and the run goes on; after a crash, ``--verbose`` names the problem.
"""

import argparse
import collections
import contextlib
import dataclasses
import faulthandler
import sys
import time
from unittest import mock

import jax
import numpy as np

import jdnn
from jdnn.kernels.llvm.runtime import host
from tests.support import llvm_hosts, problems, reference

_QUICK_BUILD = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def run(case, implementation):
    """The results of a `Case`. Each runs once, so XLA is asked to compile fast and not well."""
    with jdnn.config(implementation=implementation):
        return jax.device_get(jax.jit(case.fn, compiler_options=_QUICK_BUILD)(*case.args))


def check(case, implementation, *, xla=True):
    """Both implementations must lie within float32's rounding of NumPy, and agree exactly where that is promised."""
    results = run(case, implementation)
    case.check(results)
    if implementation != "xla" and (xla or case.exact):
        specified = run(case, "xla")
        case.check(specified)
        for got, wanted in zip(results, specified, strict=True) if case.exact else ():
            reference.Interval.around(reference.load(wanted).astype(np.float64)).check(
                reference.load(got), "against XLA"
            )


def problem(seed, implementation, kinds=problems.KINDS):
    on_cpu = implementation in ("xla", "llvm")
    large = 0.01 if implementation == "interpret" else 0.06
    return problems.problem(seed, platform="cpu" if on_cpu else "cuda", kinds=kinds, large=large)


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--implementation", choices=("llvm", "interpret", "triton", "xla"), default="llvm")
    parser.add_argument("--isa", help="an instruction set of llvm, or 'all' to take the runnable ones in turn")
    parser.add_argument("--threads", type=int, help="have llvm divide its work for so many cores")
    parser.add_argument(
        "--kind", choices=(*problems.KINDS, *problems.CPU_KINDS, problems.RAGGED), help="only this operation"
    )
    parser.add_argument("--fast", action="store_true", help="run XLA only where the bits must agree; NumPy always runs")
    parser.add_argument("--guard", action="store_true", help="run llvm with each buffer against a guard page")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--verbose", action="store_true", help="print each problem before it runs")
    return parser.parse_args(argv)


def main(argv=None):
    args, tally, start = _parse(argv), collections.Counter(), time.monotonic()
    names = list(host.runnable()) if args.isa == "all" else [args.isa]
    machine = dataclasses.replace(host.machine(), threads=args.threads or host.machine().threads)
    for seed in range(args.seed, args.seed + args.count):
        name, case = names[seed % len(names)], None
        options = f"--implementation {args.implementation}" + f" --isa {name}" * bool(name)
        options += f" --threads {args.threads}" * bool(args.threads)
        command = f"python -m tests.fuzz --count 1 --seed {seed} {options}" + f" --kind {args.kind}" * bool(args.kind)
        try:
            with (
                host.using(name) if name else contextlib.nullcontext(),
                mock.patch.object(host, "machine", return_value=machine),
                llvm_hosts.guard_pages() if args.guard else contextlib.nullcontext(),
            ):
                case = problem(seed, args.implementation, (args.kind,) if args.kind else problems.KINDS)
                if args.verbose:
                    print(seed, case.description, flush=True)
                check(case, args.implementation, xla=not args.fast)
            tally["passed"] += 1
        except Exception as error:
            if args.count == 1:
                print(case and case.description)
                raise
            outcome = "declined" if isinstance(error, NotImplementedError) and "cannot run" in str(error) else "failed"
            tally[outcome] += 1
            print(f"{outcome.upper()}: {command}\n  {case and case.description}", flush=True)
            print(f"  {type(error).__name__}: {str(error)[:600]}", flush=True)
        if tally.total() % 250 == 0:
            jax.clear_caches()
            print(f"{dict(tally)} after {time.monotonic() - start:.0f} s", flush=True)
        if time.monotonic() - start > args.seconds:
            break
    print(f"{tally.total()} problems on {args.implementation} in {time.monotonic() - start:.0f} s: {dict(tally)}")
    return int(tally["passed"] != tally.total())


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(main())
