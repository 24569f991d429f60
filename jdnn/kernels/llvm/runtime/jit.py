"""Builds each plan's kernel once, publishes it to the handler, and calls it from JAX."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import logging
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jdnn.core import codec, threads, version
from jdnn.kernels import cache, dump
from jdnn.kernels.kinds import KINDS
from jdnn.kernels.llvm.codegen.program import GeneratedKernel
from jdnn.kernels.llvm.runtime import compiler, handler, host, systems
from jdnn.kernels.problem import Plan, results_of

TARGET = "jdnn_cpu"

_GENERATORS = {problem: kind.llvm.load() for problem, kind in KINDS.items()}
_VERSION = version.running()  # after the generators are imported, as it stands for them

_MOST_BUILDERS = 4
"""Python generates IR about as fast as so many threads turn it into machine code."""


class _Launch(NamedTuple):
    """What a cache entry holds before its object file: see `handler.KernelRecord`."""

    first_barrier: int
    second_barrier: int
    tasks: int
    workers: int
    scratch_bytes: int


class _Build(NamedTuple):
    scratch_bytes: int
    published: Future[None]


_HEADER = struct.Struct(f"<{len(_Launch._fields)}q")
_building = threading.Lock()
_builds: dict[str, _Build] = {}


def plan_of(description: str) -> Plan:
    return codec.loads(description, _plan_classes())


@functools.cache
def _plan_classes() -> set[type]:
    return codec.classes_within(Plan, *KINDS, *itertools.chain(*_GENERATORS.values()))


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
def _build_for_executable(key: int, text: int, length: int) -> None:
    """Called by the handler as XLA loads an executable. It reports the failure if no kernel is there afterwards."""
    try:
        description = ctypes.string_at(text, length).decode()
        if _key(description) == key:
            plan = plan_of(description)
            if plan.tiles.isa.model or plan.tiles.isa in host.native():
                _build(plan, description).published.result()
    except Exception:
        logging.getLogger("jdnn").exception("building the kernel of a loaded executable failed")


@functools.cache
def _publisher() -> Any:
    weakest = host.native()[0]
    if (code := cache.read(name := cache_name("handler"))) is None:
        module = handler.generate(weakest.arch, isinstance(systems.current(), systems.Linux))
        cache.write(name, code := compiler.compile_module(module, weakest))
    symbols = compiler.link(code, ("handler", "publish"), build=_build_for_executable)
    entry = jax.ffi.pycapsule(ctypes.cast(symbols["handler"], ctypes.CFUNCTYPE(None)))
    jax.ffi.register_ffi_target(TARGET, {"instantiate": entry, "execute": entry}, platform="cpu")
    return ctypes.PYFUNCTYPE(None, ctypes.POINTER(handler.KernelRecord))(symbols["publish"])


def register() -> Any:
    """Registers the handler with XLA, once."""
    with compiler.lock:
        return _publisher()


def _key(description: str) -> int:
    return int.from_bytes(hashlib.sha256(_VERSION + description.encode()).digest()[:8], signed=True)


def cache_name(description: str) -> str:
    return hashlib.sha256(_VERSION + f"{compiler.version()} {description}".encode()).hexdigest()


def generate(plan: Plan) -> GeneratedKernel:
    return _GENERATORS[type(plan.problem)][type(plan.tiles)](plan.problem, plan.tiles)


def _dump(plan: Plan, program: GeneratedKernel, key: int) -> None:
    choices = "".join(f"{name} = {value}\n" for name, value in vars(plan.tiles).items())
    choices += f"scratch_bytes = {program.scratch_bytes}\n"
    texts = {
        "plan.txt": f"{plan.problem}\n{plan.tiles}\n{host.machine()}\n\n{choices}",
        "ll": str(program.module),
        "s": compiler.assembly(program.module, plan.tiles.isa),
    }
    dump.write(f"llvm-{type(plan.problem).__name__.lower()}-{key % 2**64:016x}", texts)


def _build(plan: Plan, description: str) -> _Build:
    """Starts on a kernel unless that has been done. Its machine code is made while the caller lowers the rest."""
    with _building:
        if description not in _builds:
            name, key, target = cache_name(description), _key(description), plan.tiles.isa
            if not dump.is_on() and (entry := cache.read(name)):
                launch = _Launch(*_HEADER.unpack_from(entry))
                published = _builders().submit(_publish, plan, key, launch, entry[_HEADER.size :])
            else:
                program = generate(plan)
                if dump.is_on():
                    _dump(plan, program, key)
                launch = _Launch._make([*itertools.accumulate(program.phases), program.workers, program.scratch_bytes])
                optimized = compiler.optimize(program.module, target)

                def finish() -> None:
                    code = compiler.emit_object(optimized, target)
                    _publish(plan, key, launch, code)
                    cache.write(name, _HEADER.pack(*launch) + code)

                published = _builders().submit(finish)
            _builds[description] = _Build(launch.scratch_bytes, published)
        return _builds[description]


@functools.cache
def _builders() -> threads.Pool:
    return threads.Pool(min(host.machine().threads, _MOST_BUILDERS), "jdnn-build")


def _publish(plan: Plan, key: int, launch: _Launch, code: bytes) -> None:
    task, size = compiler.link(code, ("task",))["task"], results_of(plan.problem)[0].nbytes
    kernel = handler.KernelRecord(
        0, key, task, launch.tasks, launch.first_barrier, launch.second_barrier, launch.workers, size
    )
    with compiler.lock:
        compiler.keep(kernel)
        register()(kernel)


def call(plan: Plan, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    description, results = codec.dumps(Plan(plan.problem, plan.tiles)), results_of(plan.problem)
    key = _key(description)
    types = [jax.ShapeDtypeStruct(result.stored_shape, result.stored_dtype) for result in results]
    # Scratch is a result, as the handler's stack may be small and XLA's allocator is for GPUs.
    if scratch := _build(plan, description).scratch_bytes:
        types.append(jax.ShapeDtypeStruct((scratch,), np.uint8))
    return jax.ffi.ffi_call(TARGET, types)(*arrays, key=np.int64(key), plan=description)[: len(results)]
