"""Compiles kernels, keeps them for the life of the process, and calls them from JAX."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from llvmlite import binding

from jdnn.core import codec
from jdnn.core.epilogue import Step
from jdnn.kernels import problem as problems
from jdnn.kernels.llvm.codegen import copy, product
from jdnn.kernels.llvm.codegen.ir import Module
from jdnn.kernels.llvm.codegen.program import Program
from jdnn.kernels.llvm.plan import copy_tiling, isa, tiling
from jdnn.kernels.llvm.plan.isa import Isa
from jdnn.kernels.llvm.runtime import handler
from jdnn.kernels.problem import Plan, result_of
from jdnn.layouts import Layout

TARGET = "jdnn_cpu"

_PLAN_CLASSES = (
    *(Plan, problems.Product, problems.Copy, problems.Operand, problems.Memory, Layout, Step),
    *(Isa, tiling.Tiles, copy_tiling.CopyTiles),
)
_LIBC = (
    *("calloc", "free", "madvise", "memcpy", "memset"),
    *("sched_yield", "sched_getcpu", "sched_getaffinity", "sched_setaffinity"),
)

_lock = threading.RLock()
_scratch_bytes: dict[int, int] = {}
_forever: list[Any] = []
"""Code and descriptors. Executables may call them until the process ends, so they are never freed."""


@functools.cache
def _target_machine(arch: str, features: tuple[str, ...]) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # The generic CPU has no feature beyond those listed. The last ones are tuning that it would get wrong.
    tuning = ("-slow-unaligned-mem-32", "+fast-variable-perlane-shuffle", "-prefer-256-bit") * (arch == "x86_64")
    flags = ",".join([*(f"+{feature}" for feature in features), *tuning])
    target = binding.Target.from_triple(f"{arch}-unknown-linux-gnu")
    return target.create_target_machine(features=flags, opt=2, reloc="pic", codemodel="small")


def compile_module(module: Module, target: Isa) -> bytes:
    """An object file. A model is compiled for the host."""
    target = isa.native()[-1] if target.model else target
    with _lock:
        machine = _target_machine(target.arch, target.features)
        parsed = binding.parse_assembly(str(module), binding.create_context())
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        parsed.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2)))
        return machine.emit_object(parsed)


@functools.cache
def _linker() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    linker = binding.create_lljit_compiler(suppress_errors=True)
    _keep(linker)
    return linker


def _keep(item: Any) -> None:
    _forever.append(item)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))  # outlives the interpreter's clean-up, as pool threads may


def link(code: bytes, exports: Sequence[str], **imports: Any) -> dict[str, int]:
    """Loads an object file and gives the addresses of `exports`. A symbol that is not supplied is an error."""
    libc = ctypes.CDLL(None)
    builder = binding.JITLibraryBuilder().add_object_img(code)
    for name, function in {**{name: getattr(libc, name) for name in _LIBC}, **imports}.items():
        builder.import_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    for name in exports:
        builder.export_symbol(name)
    with _lock:
        library = builder.link(_linker(), f"jdnn{len(_forever)}")
        _keep(library)
    return {name: library[name] for name in exports}


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
def _build_for_executable(key: int, text: int, length: int) -> None:
    """Called by the handler, which reports the failure if no kernel is there afterwards."""
    try:
        description = ctypes.string_at(text, length).decode()
        if _key(description) == key:
            plan = codec.loads(description, _PLAN_CLASSES)
            if plan.tiles.isa.model or plan.tiles.isa in isa.native():
                _build(plan, key)
    except Exception:
        logging.getLogger("jdnn").exception("building the kernel of a loaded executable failed")


@functools.cache
def _publisher() -> Any:
    host = isa.native()[0]
    symbols = link(
        compile_module(handler.generate(host.arch), host), ("handler", "publish"), build=_build_for_executable
    )
    entry = jax.ffi.pycapsule(ctypes.cast(symbols["handler"], ctypes.CFUNCTYPE(None)))
    jax.ffi.register_ffi_target(TARGET, {"instantiate": entry, "execute": entry}, platform="cpu")
    return ctypes.PYFUNCTYPE(None, ctypes.POINTER(handler.Kernel))(symbols["publish"])


def register() -> Any:
    """Registers the handler with XLA, once."""
    with _lock:
        return _publisher()


@functools.cache
def _generator_version() -> bytes:
    package = Path(__file__).parents[3]
    sources = [path for part in ("kernels/llvm/**/", "kernels/", "core/", "") for path in package.glob(f"{part}*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).digest()


def _key(description: str) -> int:
    return int.from_bytes(hashlib.sha256(_generator_version() + description.encode()).digest()[:8], signed=True)


def generate(plan: Plan) -> Program:
    if isinstance(plan.problem, problems.Product):
        return product.generate(plan.problem, plan.tiles)
    return copy.generate(plan.problem, plan.tiles)


def _build(plan: Plan, key: int) -> int:
    """Builds a kernel unless it is there, and gives the size of its scratch."""
    with _lock:
        if key not in _scratch_bytes:
            program = generate(plan)
            task = link(compile_module(program.module, plan.tiles.isa), ("task",))["task"]
            first, second, tasks = itertools.accumulate(program.phases)
            kernel = handler.Kernel(0, key, task, tasks, first, second, program.workers, result_of(plan.problem).nbytes)
            _keep(kernel)
            register()(kernel)
            _scratch_bytes[key] = program.scratch_bytes
        return _scratch_bytes[key]


def call(plan: Plan, arrays: Sequence[jax.Array]) -> jax.Array:
    description, result = codec.dumps(Plan(plan.problem, plan.tiles)), result_of(plan.problem)
    key = _key(description)
    types = [jax.ShapeDtypeStruct(result.stored_shape, result.stored_dtype)]
    if scratch := _build(plan, key):  # a result, as the handler's stack may be small and XLA's allocator is for GPUs
        types.append(jax.ShapeDtypeStruct((scratch,), np.uint8))
    return jax.ffi.ffi_call(TARGET, types)(*arrays, key=np.int64(key), plan=description)[0]
