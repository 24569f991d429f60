"""This machine: the instruction sets that it runs and the one in use, its caches, and the cores that may be used."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax

from jdnn.kernels.llvm.plan.isa import ALL, ENGINES, Isa, Machine
from jdnn.kernels.llvm.runtime import systems

CAP_VARIABLE = "JDNN_MAX_ISA"

_PROVEN = {"linux": ("avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16")}

_selected = jax.make_user_context(None)
_most_threads = jax.make_user_context(None)
_devices = contextvars.ContextVar("devices", default=1)


def arch() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def _features() -> frozenset[str]:
    """LLVM's names of what this process may use. AMX without the system's permission would kill it."""
    system = systems.current()
    if system is None or arch() not in system.triples:
        return frozenset()
    try:
        from llvmlite import binding

        features = system.arm_features() if arch() == "aarch64" else binding.get_host_cpu_features()
    except (ImportError, OSError, RuntimeError):
        return frozenset()
    found = frozenset(filter(features.get, features))
    amx = {name for name in found if name.startswith("amx-")}
    return found if not amx or system.request_amx() else found - amx


@functools.cache
def native() -> tuple[Isa, ...]:
    """The instruction sets that this CPU runs, weakest first."""
    return tuple(isa for isa in ALL.values() if isa.arch == arch() and _features().issuperset(isa.features))


def _is_intel() -> bool:
    """Of the x86-64 processors with AVX2, only AMD's have SSE4a."""
    return arch() == "x86_64" and bool(native()) and "sse4a" not in _features()


def model_name() -> str:
    """LLVM's name for this CPU's cores."""
    from llvmlite import binding

    return binding.get_host_cpu_name()


def engines() -> tuple[str, ...]:
    """The matrix engines that this process may use, whether or not jdnn has kernels for them."""
    return tuple(name for name, engine in ENGINES.items() if engine.feature in _features())


def proven() -> tuple[Isa, ...]:
    """Those of `native` whose kernels have run inside XLA on real machines with this system."""
    return tuple(isa for isa in native() if isa.name in _PROVEN.get(sys.platform, ()))


def is_proven() -> bool:
    """Whether the kernels and their costs need no trial here: see `admission`."""
    return proven() == native()


@functools.cache
def allowed() -> tuple[Isa, ...]:
    """Those of `native` under the cap, best first.

    A cap of another architecture caps nothing, so that one setting can serve a mixed fleet.
    """
    cap = os.environ.get(CAP_VARIABLE, "").lower()
    if cap and cap not in ALL:
        raise ValueError(f"{CAP_VARIABLE} must be one of {', '.join(ALL)}, got {os.environ[CAP_VARIABLE]!r}")
    names = list(ALL)[: list(ALL).index(cap) + 1] if cap and ALL[cap].arch == arch() else ALL
    return tuple(isa for isa in reversed(native()) if isa.name in names)


def selected() -> Isa | None:
    """What `using` has chosen."""
    return _selected.value


def current() -> Isa | None:
    """The CPU's best under the cap, unless `using` has chosen another. A trial may give a problem to an older one."""
    return selected() or next(iter(allowed()), None)


def runnable() -> tuple[str, ...]:
    """The names that `using` takes: the CPU's own instruction sets, best first, then models of the others."""
    own = tuple(isa.name for isa in reversed(native()))
    return own and (*own, *(f"{name}_model" for name in ALL if name not in own))


def using(name: str) -> contextlib.AbstractContextManager[Any]:
    """Selects an instruction set for what is compiled inside. It is part of `jax.jit`'s cache key."""
    if name not in runnable():
        raise ValueError(f"name must be one of {runnable()}, got {name!r}")
    return _selected(ALL.get(name) or replace(ALL[name.removesuffix("_model")], name=name, model=True))


@functools.cache
def machine() -> Machine:
    if (system := systems.current()) is None:
        return Machine(1)
    sizes = {f"l{level}": min(max(size, 16 << 10), 2 << 20) for level, size in system.caches().items() if level <= 2}
    l1, l2 = sizes.get("l1", Machine.l1), sizes.get("l2", Machine.l2)
    is_zen_5 = arch() == "x86_64" and not _is_intel() and l1 >= 48 << 10
    return Machine(system.cores(), l1, l2, _is_intel(), is_zen_5, model_name() == "znver2")


@contextlib.contextmanager
def shared_by(devices: int) -> Iterator[None]:
    """What is planned inside runs on so many of this process's devices at once."""
    token = _devices.set(devices)
    try:
        yield
    finally:
        _devices.reset(token)


def limited_to(threads: int) -> contextlib.AbstractContextManager[Any]:
    """What is compiled inside uses at most so many threads. It is part of `jax.jit`'s cache key."""
    return _most_threads(threads)


def share() -> Machine:
    """One device's part of the `machine`."""
    threads = max(1, machine().threads // _devices.get())
    return replace(machine(), threads=min(threads, _most_threads.value or threads))
