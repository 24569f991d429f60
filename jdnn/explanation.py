"""`explain`: what dispatch does with each jdnn call in a function, and what `accelerate` did to it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from jdnn.core import meshes
from jdnn.kernels import dispatch
from jdnn.primitives import base, lowering, partitioning

_NOTE = re.compile(r"jdnn\{(\w+) ([^{}]*)\}")
_OPERATION = re.compile(r"(ragged_)?dot_general|conv_general|reduce_window|select_and")
"""The primitives that `accelerate` may leave to XLA."""

_platform = jax.make_user_context(None)


@dataclass(frozen=True)
class Decision:
    """How one call runs.

    Attributes:
        operation: Such as "matmul", "inner_product_backward_data" or "reorder". Under `accelerate` also
            "dot_general", for one that stays with XLA, and "unpack", for a use of a `Tensor` that needs its values.
        problem: Its types, shapes, layouts and epilogue; under Explicit or Manual mesh axes, those on one device.
        implementation: "xla", "llvm", "triton" or "interpret".
        tiles: The kernel's own choices; empty for XLA.
        reorders: The copies inserted before or after the kernel.
        declined: The implementations passed over, each with its reason.
        note: Under `accelerate`, what ended the epilogue, or what needs the values of the `Tensor`.
    """

    operation: str
    problem: str
    implementation: str
    tiles: str
    reorders: tuple[str, ...]
    declined: tuple[tuple[str, str], ...]
    note: str = ""

    def __str__(self) -> str:
        lines = [
            f"{self.operation}: {self.problem}",
            f"  runs on {self.implementation}" + f": {self.tiles}" * bool(self.tiles),
        ]
        lines += [f"  reorders {reorder}" for reorder in self.reorders]
        lines += [f"  not {name}: {reason}" for name, reason in self.declined]
        return "\n".join(lines + [f"  {self.note}"] * bool(self.note))


class Explanation(tuple[Decision, ...]):
    """The decisions in program order. A call in a loop's body counts once."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no jdnn calls"


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any) -> Explanation:
    """Traces ``fn(*args, **kwargs)`` and says how each of its jdnn calls would run. `fn` is neither compiled nor run.

    On a GPU, Triton's kernels are tried and compiled as for a first call, since one that fails is left to XLA.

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

    with _platform(platform):
        jaxpr = jax.make_jaxpr(traced)(arrays).jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    equations = list(_equations(live, ""))
    partitioned = any(is_partitioned(var.aval) for e, _ in equations for var in (*e.invars, *e.outvars))
    decisions = []
    for equation, notes in equations:
        if isinstance(equation.params.get("call"), base.Call):
            decisions.append(_decide(equation, platform or dispatch.default_platform(), partitioned, notes.get("end")))
        elif "unpacked" in notes and equation.primitive.name == "jit":
            tensor, _, use = notes["unpacked"].rpartition("\n")
            decisions.append(Decision("unpack", tensor, "xla", "", (), (), f"for {use}"))
        elif "left" in notes:
            types = [f"{var.aval.dtype}{list(var.aval.shape)}" for var in (*equation.invars, *equation.outvars)]
            problem = f"{' x '.join(types[:-1])} -> {types[-1]}"
            decisions.append(Decision(equation.primitive.name, problem, "xla", "", (), (("jdnn", notes["left"]),)))
    return Explanation(decisions)


def target_platform() -> str:
    """The platform for which a function is being traced, as far as that can be known."""
    return _platform.value or dispatch.default_platform()


def noting(kind: str, text: str) -> contextlib.AbstractContextManager[Any]:
    """Leaves a note for `explain` on the equations made inside.

    It lies in their name stack, so it costs nothing when they run, and is still there when `jit` has cached the trace.

    Args:
        kind: "left" on a product that stays with XLA, "unpacked" on the one `jit` that unpacks a `Tensor`, or "end"
            round a fused product.
        text: The reason. Without one there is no note.
    """
    return jax.named_scope(f"jdnn{{{kind} {quote(text, safe=' ,:[]')}}}") if text else contextlib.nullcontext()


def _equations(jaxpr: Any, end: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Each equation with its notes. That of the `end` of an epilogue also holds inside a call."""
    for equation in jaxpr.eqns:
        notes = {"end": end} | {k: unquote(text) for k, text in _NOTE.findall(str(equation.source_info.name_stack))}
        if "left" in notes and not _OPERATION.match(equation.primitive.name):
            del notes["left"]  # what differentiation made beside the products
        yield equation, notes
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, notes["end"])


def _mesh(aval: Any) -> Any:
    return getattr(getattr(aval, "sharding", None), "mesh", None)


def is_partitioned(aval: Any) -> bool:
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


def _decide(equation: Any, platform: str, partitioned: bool, end: str | None) -> Decision:
    call, result = equation.params["call"], equation.outvars[0].aval
    operands, mesh = call.operands([var.aval for var in equation.invars]), _mesh(result)
    problem = _shard(call.spec, operands, mesh) if mesh.explicit_axes else base.problem_of(call.spec, operands)
    partitioned = partitioned if mesh.empty else is_partitioned(result)
    choice = dispatch.choose(
        problem, dispatch.Site(platform, lowering.AUTO_BARRIER if partitioned else None), call.spec.implementation
    )
    reorders = tuple(f"{role}: {copy}" for role, copy in dispatch.reorders(problem, choice.plan).items())
    tiles = "" if choice.plan.tiles is None else str(choice.plan.tiles)
    note = f"the epilogue ends at {end}" if end and call.spec.name in ("matmul", "convolution", "ragged_dot") else ""
    return Decision(call.spec.name, str(problem), choice.implementation, tiles, reorders, choice.declined, note)
