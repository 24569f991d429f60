"""Calls an operation with a chain as its epilogue.

The call is differentiated as the function wrote it: the bare operation, and then JAX's own equations. That keeps every
derivative rule.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jdnn import post
from jdnn.core import epilogue
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp, Step
from jdnn.core.programs import RUNNING, Program
from jdnn.layouts import Shape
from jdnn.primitives import base
from jdnn.rewrite.arrangements import Arrangement
from jdnn.rewrite.chains import Chain
from jdnn.rewrite.interpreter import replay
from jdnn.rewrite.region_rules import in_regions
from jdnn.rewrite.views import View
from jdnn.tensor import Tensor


class Operation(Protocol):
    """A hashable call of one of jdnn's operations."""

    @property
    def stages(self) -> Sequence[Arrangement]:
        """The equation's result as a view of dst, and then the same after each rearrangement of the chain."""

    def __call__(self, src: Tensor, weights: Tensor, post_ops: Sequence[PostOp], dtype: DType) -> jax.Array: ...


@dataclass(frozen=True)
class _Epilogue:
    """What a kernel needs of a chain: its program, the shape and the stage of each operand, and the result's type."""

    program: Program
    places: tuple[tuple[Shape, int], ...]
    dtype: DType


@dataclass(frozen=True)
class _Call:
    """Calls that are equal share a trace, as the layers of a model do.

    Attributes:
        dtype: The type of the bare operation's result.
        spelling: The chain's primitives, and the jaxprs of those that are jitted functions.
    """

    operation: Operation
    epilogue: _Epilogue
    dtype: DType
    spelling: tuple[Any, ...]
    chain: Chain = field(compare=False)


def with_chain(
    operation: Operation, chain: Chain, dtype: DType, src: Tensor, w: View, operands: Sequence[Any]
) -> jax.Array:
    """dst, after the chain. `dtype` is that of the result before it."""
    places = tuple((operand.shape, operand.stage) for operand in chain.operands)
    tail = _Epilogue(chain.program, places, chain.nodes[-1].aval.dtype if chain.nodes else dtype)
    w = replace(w, name=None, origin=())
    if w.twin is None and not chain.has_rules and _only_adds(chain.program) and tail.dtype == dtype:
        return _forward(operation, tail, src, w, operands)  # the operation's own rule keeps these fused
    spelling = tuple((node.name, node.params.get("jaxpr"), node.params.get("name")) for node in chain.nodes)
    call = _Call(operation, tail, dtype, spelling, chain)
    return (_ruled if chain.has_rules else _shared)(call, src, w, list(operands))


def _ruled(call: _Call, src: Tensor, w: View, operands: list[Any]) -> jax.Array:
    operation = call.operation

    @jax.custom_jvp
    def fused(src: Tensor, w: View, operands: list[Any]) -> jax.Array:
        return _forward(operation, call.epilogue, src, replace(w, twin=None), operands)

    def unfused(arguments: tuple[Tensor, View, list[Any]]) -> jax.Array:
        src, w, operands = arguments
        result = operation.stages[0].of_base(_forward(operation, _Epilogue((), (), call.dtype), src, w, ()))
        chained = functools.partial(replay, call.chain)
        in_place = all(stage.moves_nothing for stage in operation.stages)  # else XLA cancels the transposes
        return operation.stages[-1].to_base(
            in_regions(chained, result, operands) if in_place else chained(result, operands)
        )

    def jvp(primals: Any, tangents: Any) -> Any:
        (src, w, operands), (d_src, d_w, d_operands) = primals, jax.tree.map(_as_zero, tangents)
        if base.moves(d_w.twin):
            w, d_w = (replace(view, stored=view.twin, position=None) for view in (w, d_w))
        w, d_w = (replace(view, twin=None) for view in (w, d_w))
        return base.partial_jvp(unfused, (src, w, operands), (d_src, d_w, d_operands))

    fused.defjvp(jvp, symbolic_zeros=True)
    return fused(src, w, operands)


_shared = jax.jit(_ruled, static_argnums=0)


def _as_zero(tangent: Any) -> Any:
    if isinstance(tangent, SymbolicZero):
        return ad.Zero(tangent.aval)
    return ad.Zero(jax.typeof(tangent)) if tangent.dtype == jax.dtypes.float0 else tangent


def _only_adds(program: Program) -> bool:
    """Whether a program adds its operands to the running value, one after the other."""
    return all(
        name == "add" and set(terms) == {index - 1 if index else RUNNING, f"y{index}"}
        for index, (name, *terms) in enumerate(program)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(operation: Operation, tail: _Epilogue, src: Tensor, w: View, operands: Sequence[Any]) -> jax.Array:
    program = tail.program
    extras = [
        operation.stages[stage].to_base(jnp.reshape(x, shape))
        for x, (shape, stage) in zip(operands, tail.places, strict=True)
    ]
    if _only_adds(program):  # kernels have short cuts for these
        post_ops = [(post.add if index else epilogue.bias)(extra) for index, extra in enumerate(extras[: len(program)])]
    else:
        post_ops = [PostOp(Step("apply", (), tuple(f"y{i}" for i in range(len(extras))), program), tuple(extras))]
    return operation(src, w.tensor, post_ops, tail.dtype)
