"""Launches a kernel through jax-triton. All that differs between its versions is here."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import jax
import jax_triton
import numpy as np
import triton
import triton.language as tl
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.language.extra import libdevice

from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.kernels.triton import hardware
from jdnn.kernels.triton.hardware import Target
from jdnn.kernels.triton.source import Kernel


@functools.lru_cache(maxsize=1024)
def jitted(name: str, source: str) -> Any:
    """Triton reads a kernel's text through `inspect`, which finds it in `linecache`."""
    filename = f"jdnn-{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"tl": tl, "libdevice": libdevice, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return triton.JITFunction(scope[name])


def _passed_as(dtype: DType, target: Target) -> DType:
    """Kernels cast their pointers, so a type that Triton cannot name on this GPU goes as integers of its width."""
    named = dtype in (*dtypes.FLOATS, dtypes.BOOL, dtypes.E5M2) or dtype.kind in "iu"
    return dtype if named or (dtype == dtypes.E4M3 and target.has_fp8) else np.dtype(f"int{8 * dtype.itemsize}")


def _viewed(x: jax.Array, dtype: DType) -> jax.Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def launch(kernel: Kernel, target: Target, arrays: Sequence[jax.Array]) -> jax.Array:
    return _launch_p.bind(*arrays, kernel=kernel, target=target)


def _geometry(kernel: Kernel, target: Target) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "grid": (kernel.programs,),
        "num_warps": kernel.warps,
        "num_stages": kernel.stages,
        "compute_capability": target.capability,
    }


def _call(*arrays: jax.Array, kernel: Kernel, target: Target) -> jax.Array:
    result = jax.ShapeDtypeStruct(kernel.shape, _passed_as(kernel.dtype, target))
    arguments: list[Any] = [_viewed(x, _passed_as(x.dtype, target)) for x in arrays]
    for descriptor in kernel.descriptors:
        i, geometry = (
            kernel.slots.index(descriptor.slot),
            (descriptor.shape, descriptor.strides, descriptor.block_shape),
        )
        arguments[i] = jax_triton.TensorDescriptor(arguments[i], *geometry)
    if hardware.version("jax-triton") < (0, 4):
        return _viewed(_older_call_p.bind(*arguments, kernel=kernel, target=target, result=result), kernel.dtype)
    call = functools.partial(
        jax_triton.triton_call, *arguments, kernel=jitted(kernel.name, kernel.source), **_geometry(kernel, target)
    )
    options = {"enable_fp_fusion": kernel.fused, "ptx_version": target.ptx_version}
    if not kernel.zeroed:
        return _viewed(call(out_type=result, backend_options=options), kernel.dtype)

    def fill(reference: Any) -> None:
        call(reference, out_type=(), backend_options=options)

    # JAX turns references into aliased buffers before it lowers a program, which for this call is too late.
    from jax.experimental.pallas import run_state

    return _viewed(run_state(fill)(lax.full(result.shape, 0, result.dtype)), kernel.dtype)


def _lower_older_call(context: Any, *arrays: Any, kernel: Kernel, target: Target, result: Any) -> Any:
    """jax-triton 0.3's `triton_call` cannot name a PTX version. Its lowering rule takes a back end, which can."""

    class Backend(CUDABackend):
        def parse_options(self, options: dict[str, Any]) -> Any:
            return super().parse_options(options | {"ptx_version": target.ptx_version})

    return jax_triton.triton_lib.triton_kernel_call_lowering(
        lambda device, capability: Backend(GPUTarget("cuda", capability, 32)),
        context,
        *arrays,
        fn=jitted(kernel.name, kernel.source),
        scalar_args=(),
        custom_call_target_name="triton_kernel_call",
        out_shapes=(result,),
        num_ctas=1,
        enable_fp_fusion=kernel.fused,
        input_output_aliases=(),
        zeroed_outputs=(0,) * kernel.zeroed,
        debug=False,
        serialized_metadata=b"",
        **_geometry(kernel, target),
    )


_older_call_p = Primitive("jdnn_triton_call")
_older_call_p.def_abstract_eval(lambda *arrays, result, **_: jax.core.ShapedArray(result.shape, result.dtype))
mlir.register_lowering(_older_call_p, _lower_older_call, platform="cuda")

# jax-triton's own primitive appears only in lowering: its rule for dead code raises on jax 0.12.
_launch_p = Primitive("jdnn_triton_launch")
_launch_p.def_abstract_eval(lambda *arrays, kernel, target: jax.core.ShapedArray(kernel.shape, kernel.dtype))
mlir.register_lowering(_launch_p, mlir.lower_fun(_call, multiple_results=False))
