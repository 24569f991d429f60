"""Runs parts of the suite, printing and saving each row as it is measured."""

from __future__ import annotations

import dataclasses
import time

from benchmarks import contenders, machine, parts, report
from benchmarks.timing import Referee, device_clock, host_clock
from benchmarks.workloads import Build


def select(names=None, only=None, quick=False):
    """The chosen parts with their chosen workloads. A workload must contain every word of one pattern in `only`."""
    gpu = machine.on_gpu()
    known = parts.gpu_parts() if gpu else parts.cpu_parts()
    if unknown := [name for name in names or () if name not in known]:
        raise ValueError(f"--part must be among {', '.join(known)}, got {', '.join(unknown)}")

    def wanted(w):
        named = not only or any(all(word in w.name for word in pattern.split()) for pattern in only)
        return named and (not quick or parts.is_quick(w, gpu))

    chosen = {name: list(filter(wanted, known[name].workloads)) for name in names or known}
    if not any(chosen.values()):
        raise ValueError(f"--only must match a workload that --list shows, got {only}")
    return {name: dataclasses.replace(known[name], workloads=kept) for name, kept in chosen.items() if kept}


def load_peers(names):
    """The contender modules that import, and the reason for each that does not."""
    modules, missing = {"jdnn": contenders.load("jdnn")}, {}
    for name in names:
        try:
            modules[name] = contenders.load(name)
        except Exception as error:  # a broken installation raises anything
            missing[name] = f"{type(error).__name__}: {error}"
    return modules, missing


def measure(workload, modules, referee):
    """One row of the results, without its part."""
    workload.release_others()
    entries = {}
    own = [(name, module, workload) for name, module in modules.items()]
    for name, module, w in own + [(label, contenders.load(peer), w) for label, peer, w in workload.baselines]:
        for form, build in getattr(module, w.op, lambda _: {})(w).items():
            entries[f"{name}/{form}" if form else name] = (None if name == "copy" else w, build)
    if isinstance(workload, Build):
        try:
            (seconds, details), absent = modules["jdnn"].build_times(workload), {}
        except Exception as error:
            seconds, details, absent = {}, {}, {"jdnn": f"FAILED: {type(error).__name__}: {error}"}
    else:
        seconds, details, absent = referee.measure(workload, entries)
    facts = {name: getattr(workload, name) for name in ("name", "kind", "flops", "nbytes", "streaming")}
    return facts | dataclasses.asdict(workload) | {"seconds": seconds, "details": details, "absent": absent}


def run(chosen, peers, folder, *, command="", rounds=3, deadline=float("inf"), explain=False):
    """Returns the results. No workload starts after `deadline`, a value of `time.monotonic`."""
    modules, missing = load_peers([peer for peer in peers if any(peer in part.peers for part in chosen.values())])
    gpu = machine.on_gpu()
    roofline = machine.xla_roofline() if gpu else machine.cpu_roofline()
    results = {"command": command, "machine": machine.describe(), "roofline": roofline, "missing": missing, "rows": []}
    print(report.heading(results), flush=True)
    referee = Referee(rounds, clock=device_clock if gpu else host_clock)
    for name, part in chosen.items():
        present = {peer: module for peer, module in modules.items() if peer in ("jdnn", *part.peers)}
        start = time.monotonic()
        print(f"\n{name}", flush=True)
        for workload in part.workloads:
            if time.monotonic() > deadline:
                print("cut short by the deadline")
                break
            began, others = time.monotonic(), machine.others_seconds()
            row = {"part": name} | measure(workload, present, referee)
            # One busy core is enough to stall OpenMP's barriers for a whole time slice.
            row["disturbed"] = not gpu and machine.others_seconds() - others > 0.05 + 0.2 * (time.monotonic() - began)
            results["rows"].append(row)
            print(report.line(row, roofline), flush=True)
            if explain:
                print(row["details"].get("jdnn", {}).get("explain", ""), flush=True)
            report.write(results, folder)
        print(f"{name} took {time.monotonic() - start:.0f} s")
    print(f"\n{report.summary(results, measured_only=True)}\n\nWritten to {folder}")
    try:
        report.plot(results, folder / "results.png")
    except ImportError:
        print("No plot: matplotlib is not installed")
    return results
