"""`explain`: what dispatch does with each jdnn call in a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from jdnn.core import meshes
from jdnn.kernels import dispatch
from jdnn.primitives import base, lowering, partitioning


@dataclass(frozen=True)
class Decision:
    """How one call runs.

    Attributes:
        operation: Such as "matmul", "inner_product_backward_data" or "reorder".
        problem: Its types, shapes, layouts and epilogue; under Explicit or Manual mesh axes, those on one device.
        implementation: "xla", "llvm", "triton" or "interpret".
        tiles: The kernel's own choices; empty for XLA.
        reorders: The copies inserted before or after the kernel.
        declined: The implementations passed over, each with its reason.
    """

    operation: str
    problem: str
    implementation: str
    tiles: str
    reorders: tuple[str, ...]
    declined: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        lines = [
            f"{self.operation}: {self.problem}",
            f"  runs on {self.implementation}" + f": {self.tiles}" * bool(self.tiles),
        ]
        lines += [f"  reorders {reorder}" for reorder in self.reorders]
        return "\n".join(lines + [f"  not {name}: {reason}" for name, reason in self.declined])


class Explanation(tuple[Decision, ...]):
    """The decisions in program order. A call in a loop's body counts once."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no jdnn calls"


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any) -> Explanation:
    """Traces ``fn(*args, **kwargs)`` and says how each of its jdnn calls would run. Nothing is compiled or run.

    Arguments may be `jax.ShapeDtypeStruct`s; those that are no arrays are passed as they are. `platform` is "cpu" or
    "cuda", and JAX's default back end by default. The text is for people, and may change.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    if platform not in (None, "cpu", "cuda"):
        raise ValueError(f"platform must be None, 'cpu' or 'cuda', got {platform!r}")
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)}

    def traced(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return fn(*args, **kwargs)

    jaxpr = jax.make_jaxpr(traced)(arrays).jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    equations = list(_equations(live))
    partitioned = any(_automatic(var.aval) for equation in equations for var in (*equation.invars, *equation.outvars))
    calls = (equation for equation in equations if isinstance(equation.params.get("call"), base.Call))
    return Explanation(_decide(equation, platform or dispatch.default_platform(), partitioned) for equation in calls)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _mesh(aval: Any) -> Any:
    return getattr(getattr(aval, "sharding", None), "mesh", None)


def _automatic(aval: Any) -> bool:
    """Whether a value lies on a mesh with an axis that XLA partitions over."""
    mesh = _mesh(aval)
    return mesh is not None and any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def _shard(spec: Any, operands: Any, mesh: Any) -> Any:
    """The problem that one device has under Explicit axes."""

    def local(aval: Any, in_spec: Any) -> jax.ShapeDtypeStruct:
        counts = (meshes.shards(mesh, names) for names in meshes.as_split(in_spec, aval.ndim))
        return jax.ShapeDtypeStruct([n // count for n, count in zip(aval.shape, counts, strict=True)], aval.dtype)

    parts = partitioning.division(spec, operands, mesh)
    return base.problem_of(parts.spec, parts.inputs(jax.tree.map(local, operands, parts.in_specs)))


def _decide(equation: Any, platform: str, partitioned: bool) -> Decision:
    call, result = equation.params["call"], equation.outvars[0].aval
    operands, mesh = call.operands([var.aval for var in equation.invars]), _mesh(result)
    problem = _shard(call.spec, operands, mesh) if mesh.explicit_axes else base.problem_of(call.spec, operands)
    partitioned = partitioned if mesh.empty else _automatic(result)
    choice = dispatch.choose(
        problem, dispatch.Site(platform, lowering.AUTO_BARRIER if partitioned else None), call.spec.implementation
    )
    reorders = tuple(f"{role}: {copy}" for role, copy in dispatch.reorders(problem, choice.plan).items())
    tiles = "" if choice.plan.tiles is None else str(choice.plan.tiles)
    return Decision(call.spec.name, str(problem), choice.implementation, tiles, reorders, choice.declined)
