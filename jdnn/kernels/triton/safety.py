"""What a plan must pass before its kernels are launched: a trial of their kinds on this GPU, and their compilation."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

from jdnn.core import threads, version
from jdnn.core.dtypes import F32, S8
from jdnn.kernels.addressing import product_axes
from jdnn.kernels.problem import Plan, Product
from jdnn.kernels.ragged import RaggedProduct
from jdnn.kernels.trial import Trial
from jdnn.kernels.triton import hardware, program
from jdnn.kernels.triton.arithmetic import arithmetic_of
from jdnn.kernels.triton.hardware import Target

_TOOLCHAIN = ("jax", "jaxlib", "triton", "jax-triton", "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12")
_TOOLCHAIN_VARIABLES = ("XLA_FLAGS", "CUDA_ROOT", "CUDA_HOME", "JAX_TRITON_PTXAS_EXTRA_FLAGS")

_built: dict[Plan, str | None] = {}


def fault(plan: Plan, *, lowering: bool) -> str | None:
    """Why the plan's kernels must not be launched, if they must not.

    Without a GPU nothing can be tried, and only `lowering` compiles them; other callers hear what it has found.
    """
    on_a_gpu = hardware.device() is not None
    for kind in kinds(plan) if on_a_gpu else ():
        if found := trial().fault(kind):
            return f"the kernels for '{kind}' failed their trial on this GPU ({found}). `jdnn check` tries again"
    if plan not in _built and (lowering or on_a_gpu):
        # JAX's tracing state belongs to a thread, and this one may be in the middle of lowering.
        _built[plan] = threads.Pool(1, "jdnn-build").submit(_build, plan, assemble=on_a_gpu).result()
    return _built.get(plan)


def kinds(plan: Plan) -> list[str]:
    """What its kernels rely on. Each kind has a problem in `jdnn.cli.samples`."""
    problem, tiles, kernels = plan.problem, plan.tiles, program.kernels(plan)
    padded = ["padded result"] * any(kernel.zeroed for kernel in kernels)
    if not isinstance(problem, Product):
        return ["copy" if len(kernels) == 1 else "copy of odd 4-bit rows", *padded]
    arithmetic = arithmetic_of(problem, product_axes(problem).k, tiles.target)
    decodes = not all(map(arithmetic.takes_as_stored, (problem.src, problem.weights)))
    if arithmetic.dtype == S8:
        family = "int8 activations" if arithmetic.run else "integer product"
    elif arithmetic.exact:
        family = "zero points in groups"
    elif arithmetic.is_fp8:
        family = "8-bit float product"
    elif tiles.by_words:
        family = "decoded weights, few rows"
    elif arithmetic.dtype == F32:
        family = "float32 product"
    else:
        family = "decoded weights" if decodes else "16-bit product"
    forms = {"split-K": tiles.splits > 1, "TMA": tiles.persistent, "ragged product": isinstance(problem, RaggedProduct)}
    return [family, *(form for form, holds in forms.items() if holds), *padded]


def lacking(target: Target) -> list[str]:
    """The kinds that no plan for this GPU has."""
    return ["8-bit float product"] * (not target.has_fp8) + ["TMA"] * (not target.descriptors)


@functools.cache
def trial() -> Trial:
    """That of the first GPU. Its child sees no other, and takes only the memory that it needs."""
    gpu = hardware.device()
    assert gpu is not None
    identity: list[object] = [gpu.device_kind, gpu.client.platform_version, shutil.which("ptxas")]
    identity += [version.running(), *map(os.environ.get, _TOOLCHAIN_VARIABLES)]
    for package in _TOOLCHAIN:
        with contextlib.suppress(metadata.PackageNotFoundError):
            identity.append((package, metadata.version(package)))
    with contextlib.suppress(OSError):
        identity.append(Path("/proc/driver/nvidia/version").read_bytes())
    index, visible = gpu.local_hardware_id, os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = {
        "JAX_PLATFORMS": "cuda,cpu",
        "CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index),
        "JAX_CUDA_VISIBLE_DEVICES": "all",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    return Trial("triton", repr(identity), environment)


def _build(plan: Plan, *, assemble: bool) -> str | None:
    """jax-triton keeps what it compiles here for the real call. jaxlib would find a lack of memory only at launch."""
    from jdnn.kernels.triton import binaries
    from jdnn.kernels.triton.launch import launch

    target, run = plan.tiles.target, functools.partial(program.run, plan, launch=launch)
    try:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            lowered = jax.jit(run).trace(arguments(plan)).lower(lowering_platforms=("cuda",))
        for binary in binaries.of(lowered):
            if binary.shared_bytes > target.shared_bytes:
                return f"its kernel takes {binary.shared_bytes} bytes of shared memory, of {target.shared_bytes}"
            if assemble:
                binaries.assemble(binary, target.capability, os.devnull)
    except Exception as error:  # Triton, LLVM and ptxas raise what they like
        return f"its kernel does not compile ({type(error).__name__}: {' '.join(str(error).split())[-300:]})"
    return None


def arguments(plan: Plan) -> list[jax.ShapeDtypeStruct]:
    """The types of the arrays that a plan runs on, by their slots."""
    problem = plan.problem
    types = {memory.slot: jax.ShapeDtypeStruct(memory.stored_shape, memory.stored_dtype) for memory in problem.inputs}
    if isinstance(problem, RaggedProduct) and problem.layer is not None:
        types[problem.layer] = jax.ShapeDtypeStruct((problem.group_count,), np.int32)
    count = 1 + max(*types, getattr(problem, "layer", None) or 0)
    return [types.get(slot, jax.ShapeDtypeStruct((), np.int32)) for slot in range(count)]
