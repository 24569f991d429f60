"""Lowering, where the platform and the mesh are known and so the implementation is chosen."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jdnn.core import private
from jdnn.kernels import dispatch
from jdnn.primitives import auto, base, contraction, copy, partitioning, pooling

_EXPORTING = "an exported function must load without jdnn's kernels"
_MIXED = "a mesh with other kinds of axes too"


def auto_barrier(platform: str, mesh: Any, operation: str = "") -> str | None:
    """Why no kernel runs in a computation that XLA partitions over the Auto axes of this `mesh`, if none does."""
    if platform != "cpu":
        return _barrier("this platform")
    if mesh.manual_axes or mesh.explicit_axes:
        return _barrier(_MIXED)
    if operation.startswith("ragged_dot"):
        return _barrier("a ragged product")
    return None if jax.config.values.get("jax_use_shardy_partitioner", True) else _barrier("GSPMD")


def _barrier(case: str) -> str:
    return f"XLA partitions this computation, and for {case} would gather a kernel's operands: use Explicit axes"


def site_of(platform: str, devices: int, barrier: str | None) -> dispatch.Site:
    """That of a computation on so many `devices`, of which each process has its share."""
    return dispatch.Site(platform, barrier, neighbours=min(devices, jax.local_device_count()) if devices > 1 else 1)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, call: base.Call, platform: str, primitive: Primitive) -> Any:
    mesh, axes = ctx.avals_out[0].sharding.mesh, ctx.module_context.axis_context  # type: ignore[attr-defined]
    barrier, is_auto = _EXPORTING if ctx.module_context.lowering_parameters.for_export else None, False
    if isinstance(axes, mlir.SPMDAxisContext):
        devices = axes.mesh.size
        if math.prod(axes.mesh.shape[name] for name in axes.manual_axes) < devices:
            barrier = barrier or _barrier(_MIXED)
    elif (devices := getattr(axes, "num_devices", 1)) > 1:
        barrier = barrier or auto_barrier(platform, mesh, call.spec.name)
        is_auto = barrier is None and call.spec.implementation != "xla"

    def run(*arrays: jax.Array) -> jax.Array:
        with base.promoting():
            if mesh.explicit_axes:
                return partitioning.on_shards(call, mesh, arrays)
            if is_auto:
                return auto.partitioned(primitive.bind, call, stand_in, arrays)
            site = site_of(platform, devices, barrier)
            result = dispatch.run(call.problem(arrays), site, call.spec.implementation, arrays)
        return jax.tree.map(lambda x: base.varying_alike([x, arrays[0]])[0], result)

    if is_auto:
        stand_in = auto.stand_in_mesh(mesh.axis_sizes if not mesh.empty and mesh.size == devices else [devices])
        ctx = private.with_devices(ctx, stand_in)
    return mlir.lower_fun(run, multiple_results=primitive.multiple_results)(ctx, *args)


def register(*primitives: Primitive) -> None:
    for primitive in primitives:
        lower = functools.partial(_lower, primitive=primitive)
        mlir.register_lowering(primitive, functools.partial(lower, platform="other"))
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(lower, platform=platform), platform=platform)


register(*contraction.PRIMITIVES.values(), *copy.PRIMITIVES.values(), pooling.PRIMITIVE)
