"""Lowering, where the platform and the mesh are known and so the implementation is chosen."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jdnn.kernels import dispatch
from jdnn.primitives import base, contraction, copy, partitioning, pooling

AUTO_BARRIER = "XLA partitions this computation, and would gather a kernel's operands: use shard_map or Explicit axes"


def _barrier(ctx: mlir.LoweringRuleContext) -> str | None:
    if ctx.module_context.lowering_parameters.for_export:
        return "an exported function must load without jdnn's kernels"
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        partitioned = any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        partitioned = getattr(axes, "num_devices", 1) > 1
    return AUTO_BARRIER if partitioned else None


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, call: base.Call, platform: str, several: bool) -> Any:
    mesh = ctx.avals_out[0].sharding.mesh  # type: ignore[attr-defined]

    def run(*arrays: jax.Array) -> jax.Array:
        # The rules are the problem's, whatever promotion the caller has switched off.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            if mesh.explicit_axes:
                return partitioning.on_shards(call, mesh, arrays)
            site = dispatch.Site(platform, _barrier(ctx))
            result = dispatch.run(call.problem(arrays), site, call.spec.implementation, arrays)
        return jax.tree.map(lambda x: base.varying_alike([x, arrays[0]])[0], result)

    return mlir.lower_fun(run, multiple_results=several)(ctx, *args)


def register(*primitives: Primitive) -> None:
    for primitive in primitives:
        lower = functools.partial(_lower, several=primitive.multiple_results)
        mlir.register_lowering(primitive, functools.partial(lower, platform="other"))
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(lower, platform=platform), platform=platform)


register(*contraction.PRIMITIVES.values(), *copy.PRIMITIVES.values(), pooling.PRIMITIVE)
