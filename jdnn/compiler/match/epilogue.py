"""Calls an operation with a chain as its epilogue.

The call is differentiated as the function wrote it: the bare operation, and then JAX's own equations. That keeps every
derivative rule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jdnn import post
from jdnn.compiler.arrangements import Arrangement
from jdnn.compiler.graph import Node, Value
from jdnn.compiler.match.chains import Chain, Epilogue
from jdnn.compiler.match.folding import folded
from jdnn.compiler.match.pattern import Candidate
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.storage import Storage
from jdnn.core import dtypes, epilogue
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp, Step
from jdnn.core.programs import RUNNING, Program
from jdnn.primitives import base, codes, hooks
from jdnn.tensor import Tensor


class Operation(Protocol):
    """A hashable call of one of jdnn's operations."""

    @property
    def stages(self) -> Sequence[Arrangement]:
        """The node's result as a view of dst, and then the same after each rearrangement of the chain."""

    def __call__(self, src: Tensor, weights: Tensor, post_ops: Sequence[PostOp], dtype: DType) -> jax.Array: ...


Decoding = Sequence[Any]
"""The operands of `codes.FROM_CODES` after the codes."""


class Coded(NamedTuple):
    codes: Tensor
    decoding: Decoding


def codes_behind(src: Value, rewriter: Rewriter) -> tuple[Value, Decoding | None]:
    """The codes that `src` is decoded from, and how; or else `src` itself."""
    if (node := rewriter.producer(src)) is None or node.primitive is not codes.FROM_CODES:
        return src, None
    return node.inputs[0], list(node.inputs[1:])


def as_src(t: Tensor, decoding: Decoding | None) -> Tensor | Coded:
    return Coded(t, decoding) if decoding else t


def candidate(
    node: Node, chain: Chain, weights: Storage, rewriter: Rewriter, function: Callable[..., Any], *arguments: Any
) -> Candidate:
    """``function(*arguments, weights, chain, operands, observer)`` in the place of a node and its chain."""
    observer, weights = rewriter.compiler.observer, weights.without_ranges()
    arguments = (*arguments, weights if observer else weights.anonymous(), chain, chain.operands, observer)
    return Candidate([node, *chain.nodes], [chain.result], function, arguments, weights.is_packed, note=chain.end)


def with_chain(
    operation: Operation, chain: Chain, src: Any, w: Storage, operands: Sequence[Any], narrowed: Tensor | None = None
) -> jax.Array:
    """dst, after the chain. If src has been `narrowed` already, that is read, and src carries the derivatives."""
    tail, dtype = chain.epilogue, chain.formula.graph.inputs[0].dtype
    w = replace(w, name=None, origin=())
    is_direct = w.twin is None and narrowed is None and not chain.has_rules and not isinstance(src, Coded)
    if is_direct and _only_adds(tail.program) and tail.dtype == dtype:
        return _forward(operation, tail, src, w, operands)  # the operation's own rule keeps these fused
    return (_ruled if chain.has_rules else _shared)(operation, chain, src, w, list(operands), narrowed)


def _ruled(operation: Operation, chain: Chain, src: Any, w: Storage, operands: list[Any], narrowed: Any) -> jax.Array:
    tail, dtype = chain.epilogue, chain.formula.graph.inputs[0].dtype

    @jax.custom_jvp
    def fused(src: Any, w: Storage, operands: list[Any], narrowed: Any) -> jax.Array:
        return _forward(operation, tail, src if narrowed is None else narrowed, replace(w, twin=None), operands)

    def unfused(arguments: tuple[Any, Storage, list[Any]]) -> jax.Array:
        src, w, operands = arguments
        result = operation.stages[0].of_base(_forward(operation, Epilogue((), (), dtype), src, w, ()))
        in_place = all(stage.moves_nothing for stage in operation.stages)  # else XLA cancels the transposes
        (result,) = hooks.compiled(chain.formula, result, *operands) if in_place else chain.formula(result, *operands)
        return operation.stages[-1].to_base(result)

    def jvp(primals: Any, tangents: Any) -> Any:
        (src, w, operands), (d_src, d_w, d_operands) = primals[:3], jax.tree.map(base.as_zero, tangents[:3])
        if base.moves(d_w.twin):
            w, d_w = (replace(view, stored=view.twin, position=None) for view in (w, d_w))
        w, d_w = (replace(view, twin=None) for view in (w, d_w))
        return base.partial_jvp(unfused, (src, w, operands), (d_src, d_w, d_operands))

    fused.defjvp(jvp, symbolic_zeros=True)
    return fused(src, w, operands, narrowed)


_shared = jax.jit(_ruled, static_argnums=(0, 1))


def _only_adds(program: Program) -> bool:
    """Whether a program adds its operands to the running value, one after the other."""
    return all(
        name == "add" and set(terms) == {index - 1 if index else RUNNING, f"y{index}"}
        for index, (name, *terms) in enumerate(program)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(operation: Operation, tail: Epilogue, src: Any, w: Storage, operands: Sequence[Any]) -> jax.Array:
    program = tail.program
    extras = [
        operation.stages[stage].to_base(jnp.reshape(x, shape))
        for x, (shape, stage) in zip(operands, tail.places, strict=True)
    ]
    if isinstance(src, Coded):
        scale, *zero_point = src.decoding
        program, extras = folded(program, extras, scale, len(operation.stages[0].base))
        src = codes.as_tensor(src.codes, None, *zero_point)
    elif tail.dtype == dtypes.U8:
        program, extras = folded(program, extras, 1.0, len(operation.stages[0].base))
    if _only_adds(program):  # kernels have short cuts for these
        post_ops = [(post.add if index else epilogue.bias)(extra) for index, extra in enumerate(extras[: len(program)])]
    else:
        post_ops = [PostOp(Step("apply", (), tuple(f"y{i}" for i in range(len(extras))), program), tuple(extras))]
    return operation(src, w.tensor, post_ops, tail.dtype)
