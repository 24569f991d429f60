"""The instruction sets that kernels are generated for, and which of them this process uses."""

from __future__ import annotations

import functools
import os
import platform
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

CAP_VARIABLE = "JDNN_MAX_ISA"


@dataclass(frozen=True)
class Isa:
    """What the generator needs to know about an instruction set.

    Attributes:
        features: LLVM's names of all that the code may use; the CPU must have every one.
        lanes: The 32-bit lanes of a vector.
        tile: The rows and the vectors of accumulators that fill the register file.
        byte_dot: The instruction that sums four byte products into a lane: "vnni", "dotprod" or None.
        bf16_dot: Whether an instruction sums two bfloat16 products into a lane.
        model: Whether this is a software model: the same kernels, with portable stand-ins for the special
            instructions, compiled for the host. It lets any machine test every instruction set's values.
    """

    name: str
    arch: str
    features: tuple[str, ...]
    lanes: int
    registers: int
    tile: tuple[int, int]
    byte_dot: str | None = None
    bf16_dot: bool = False
    model: bool = False


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Weakest first within an architecture.
ALL = {
    isa.name: isa
    for isa in (
        Isa("avx2", "x86_64", _AVX2, 8, 16, (6, 2)),
        Isa("avx2_vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 16, (6, 2), "vnni"),
        Isa("avx512", "x86_64", _AVX512, 16, 32, (6, 4)),
        Isa("avx512_vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, 32, (6, 4), "vnni"),
        Isa("avx512_bf16", "x86_64", (*_AVX512, "avx512vnni", "avx512bf16"), 16, 32, (6, 4), "vnni", True),
        Isa("neon", "aarch64", ("neon", "dotprod"), 4, 32, (6, 4), "dotprod"),
    )
}

_selected = jax.make_user_context(None)


def host_arch() -> str:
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
    return tuple(isa for isa in ALL.values() if isa.arch == host_arch() and all(map(features.get, isa.features)))


@functools.cache
def _best() -> Isa | None:
    cap = os.environ.get(CAP_VARIABLE, "").lower() or list(ALL)[-1]
    if cap not in ALL:
        raise ValueError(f"{CAP_VARIABLE} must be one of {', '.join(ALL)}, got {os.environ[CAP_VARIABLE]!r}")
    allowed = list(ALL)[: list(ALL).index(cap) + 1]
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


@dataclass(frozen=True)
class Machine:
    """What tile sizes depend on beyond the instruction set. Cache sizes are bytes for one core."""

    threads: int
    l1: int = 32 << 10
    l2: int = 512 << 10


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
    return Machine(len(os.sched_getaffinity(0)), **sizes)
