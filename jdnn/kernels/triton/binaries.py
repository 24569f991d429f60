"""The compiled Triton kernels in a lowered program, as jaxlib will be given them."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from triton.backends.nvidia.compiler import get_ptxas


class Binary(NamedTuple):
    name: str
    shared_bytes: int
    ptx: str


def of(lowered: jax.stages.Lowered) -> list[Binary]:
    found = []

    def visit(operation: Any) -> Any:
        attributes = operation.attributes
        if operation.name == "stablehlo.custom_call" and "triton_kernel_call" in str(attributes["call_target_name"]):
            is_typed = "mhlo.backend_config" in attributes
            opaque = attributes["mhlo.backend_config"]["opaque"] if is_typed else attributes["backend_config"]
            kernel = _fields(_fields(_fields(zlib.decompress(opaque.value_bytes))[1])[1])
            found.append(Binary(kernel[1].decode(), kernel.get(3, 0), kernel[4].decode()))
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)
    return list(dict.fromkeys(found))


def _fields(message: bytes) -> dict[int, Any]:
    """Those of a message of jaxlib's ``triton.proto``, which has no Python classes: integers and bytes, by number."""
    fields, at = {}, 0

    def integer() -> int:
        nonlocal at
        start = at
        while message[at] & 128:
            at += 1
        at += 1
        return sum((byte & 127) << 7 * i for i, byte in enumerate(message[start:at]))

    while at < len(message):
        (number, wire_type), value = divmod(integer(), 8), integer()
        is_bytes = wire_type == 2
        fields[number] = message[at : at + value] if is_bytes else value
        at += value * is_bytes
    return fields


def assemble(binary: Binary, capability: int, cubin: str | os.PathLike[str]) -> str:
    """Runs Triton's own ptxas, and gives its report of registers and spills."""
    (architecture,) = re.findall(r"^\.target (\w+)", binary.ptx, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(binary.ptx)
        command = [get_ptxas(capability).path, "-v", f"-arch={architecture}", source, "-o", cubin]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stderr
