"""LLVM itself: from IR to an object file, and from that to addresses in this process."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

from llvmlite import binding

from jdnn.kernels.llvm.codegen.ir import Module
from jdnn.kernels.llvm.plan.isa import Isa
from jdnn.kernels.llvm.runtime import host

_LIBC = (
    *("calloc", "free", "madvise", "memcpy", "memset"),
    *("sched_yield", "sched_getcpu", "sched_getaffinity", "sched_setaffinity"),
)

lock = threading.RLock()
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


def _optimized(module: Module, target: Isa) -> tuple[Any, Any]:
    """LLVM's target machine, and the module for it. A model is compiled for the host."""
    target = host.native()[-1] if target.model else target
    machine = _target_machine(target.arch, target.features)
    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2)))
    return machine, parsed


def compile_module(module: Module, target: Isa) -> bytes:
    """An object file."""
    with lock:
        machine, parsed = _optimized(module, target)
        return machine.emit_object(parsed)


def assembly(module: Module, target: Isa) -> str:
    with lock:
        machine, parsed = _optimized(module, target)
        return machine.emit_assembly(parsed)


@functools.cache
def _linker() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # JITLink keeps a kernel's code and constants together. The default linker may put gigabytes of array between.
    linker = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    keep(linker)
    return linker


def keep(item: Any) -> None:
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
    with lock:
        library = builder.link(_linker(), f"jdnn{len(_forever)}")
        keep(library)
    return {name: library[name] for name in exports}
