"""This machine: the instruction sets that it runs and the one in use, its caches, and the cores that may be used."""

from __future__ import annotations

import functools
import math
import os
import platform
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import jax

from jdnn.kernels.llvm.plan.isa import ALL, Isa, Machine

CAP_VARIABLE = "JDNN_MAX_ISA"

_selected = jax.make_user_context(None)


def arch() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def native() -> tuple[Isa, ...]:
    """The instruction sets that this CPU runs, weakest first."""
    try:
        from llvmlite import binding

        features = binding.get_host_cpu_features()
    except (ImportError, OSError, RuntimeError):
        return ()
    if sys.platform != "linux":  # no kernel has run on another system
        return ()
    return tuple(isa for isa in ALL.values() if isa.arch == arch() and all(map(features.get, isa.features)))


@functools.cache
def _best() -> Isa | None:
    """A cap of another architecture caps nothing, so that one setting can serve a mixed fleet."""
    cap = os.environ.get(CAP_VARIABLE, "").lower()
    if cap and cap not in ALL:
        raise ValueError(f"{CAP_VARIABLE} must be one of {', '.join(ALL)}, got {os.environ[CAP_VARIABLE]!r}")
    allowed = list(ALL)[: list(ALL).index(cap) + 1] if cap and ALL[cap].arch == arch() else ALL
    return next((isa for isa in reversed(native()) if isa.name in allowed), None)


def current() -> Isa | None:
    """The instruction set for new kernels: the CPU's best under the cap, unless `using` has chosen another."""
    return _selected.value or _best()


def runnable() -> tuple[str, ...]:
    """The names that `using` takes: the CPU's own instruction sets, best first, then models of the others."""
    own = tuple(isa.name for isa in reversed(native()))
    return own and (*own, *(f"{name}_model" for name in ALL if name not in own))


def using(name: str) -> AbstractContextManager[Any]:
    """Selects an instruction set for what is compiled inside. It is part of `jax.jit`'s cache key."""
    if name not in runnable():
        raise ValueError(f"name must be one of {runnable()}, got {name!r}")
    return _selected(ALL.get(name) or replace(ALL[name.removesuffix("_model")], name=name, model=True))


@functools.cache
def machine() -> Machine:
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2"):
                sizes[f"l{level}"] = min(max(int(size.removesuffix("K")) << 10, 16 << 10), 2 << 20)
        except (OSError, ValueError):
            continue
    return Machine(math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota())), **sizes)


def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that this process's cgroup and those above it allow; infinite without a limit.

    More busy threads than that would spend each period's allowance early, and then all stand still.
    """
    quotas = [math.inf]
    for line in _text(root / "proc/self/cgroup").split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not path.startswith("/") or (controllers and "cpu" not in controllers.split(",")):
            continue
        # Version 2 has no controllers' name. A container may see its own group at the top, under the host's path.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            words = " ".join(_text(folder / name) for name in files).split()
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
