"""`custom_jvp` and `custom_vjp`: the function and its derivative rule are both compiled.

The rule is had by differentiating the original equation. It knows arrays only, so the new function takes each value
twice: packed, to compute with, and as an array that is never read but carries the derivatives.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jdnn.compiler.compiler import Compiler
from jdnn.compiler.emitter import bind
from jdnn.compiler.graph import Node
from jdnn.compiler.match import bodies
from jdnn.compiler.match.pattern import Candidate, Miss, Pattern
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.storage import Storage, is_frozen, is_packed, is_storage


def _match(node: Node, rewriter: Rewriter) -> Iterator[Candidate | Miss]:
    yield from bodies.candidate(node, rewriter, _CALLS[node.name])


def _parted(arguments: Sequence[Any]) -> tuple[dict[int, Storage], dict[int, Any]]:
    """By position: the views, and the arrays in which the call can be differentiated."""
    views = {i: lax.stop_gradient(x) for i, x in enumerate(arguments) if is_storage(x)}
    moving = {i: x for i, x in enumerate(arguments) if not (is_packed(x) and is_frozen(x.stored))}
    return views, {i: x.array() if is_storage(x) else x for i, x in moving.items()}


def _joined(views: dict[int, Storage], arrays: dict[int, Any]) -> list[Any]:
    return [x for _, x in sorted((arrays | views).items())]


def _of_moving(node: Node, arguments: Sequence[Any]) -> Any:
    """The original call as a function of some of its arguments, by position."""
    return lambda moving: list(bind(node, [moving.get(i, x) for i, x in enumerate(arguments)]))


def _untapped(compiler: Compiler) -> Compiler:
    return replace(compiler, observer=None) if compiler.observer and compiler.observer.is_differentiated else compiler


def _avals(node: Node) -> list[Any]:
    return [value.aval for value in node.inputs]


def _custom_jvp(compiler: Compiler, node: Node, arguments: list[Any]) -> Any:
    compiler = _untapped(compiler)

    @jax.custom_jvp
    def call(views: dict[int, Storage], arrays: dict[int, Any]) -> list[Any]:
        return compiler.call(node.params["call_jaxpr"], _joined(views, arrays))

    def original(primals: list[Any], tangents: dict[int, Any]) -> Any:
        return jax.jvp(_of_moving(node, primals), ({i: primals[i] for i in tangents},), (tangents,))

    def jvp(primals: Any, tangents: Any) -> Any:
        moving = {i: t for i, t in tangents[1].items() if not isinstance(t, SymbolicZero)}
        moving = {i: t for i, t in moving.items() if t.dtype != jax.dtypes.float0}
        return replace(compiler, fuses=False).function(original, (_avals(node), moving), (_joined(*primals), moving))

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*_parted(arguments))


def _custom_vjp(compiler: Compiler, node: Node, arguments: list[Any]) -> Any:
    compiler = _untapped(compiler)

    @jax.custom_vjp
    def call(views: dict[int, Storage], arrays: dict[int, Any]) -> list[Any]:
        return compiler.call(node.params["call_jaxpr"], _joined(views, arrays))

    def forward(views: Any, arrays: Any) -> Any:
        moving = [i for i, x in arrays.items() if x.perturbed]
        views, arrays = jax.custom_derivatives.custom_vjp_primal_tree_values((views, arrays))
        outlines = []

        def original(primals: list[Any]) -> Any:
            results, pullback = jax.vjp(_of_moving(node, primals), {i: primals[i] for i in moving})
            residuals, tree = jax.tree.flatten(pullback)
            outlines.append((tree, tuple(map(jax.typeof, residuals)), tuple(arrays)))
            return results, residuals

        results, residuals = compiler.function(original, (_avals(node),), (_joined(views, arrays),), results_for=None)
        return [x.array() if is_storage(x) else x for x in results], (_Static(outlines[-1]), residuals)

    def backward(saved: Any, cotangents: list[Any]) -> Any:
        (tree, avals, positions), residuals = saved[0].value, saved[1]
        cotangents = [
            jax.interpreters.ad.zeros_like_aval(t.aval) if isinstance(t, SymbolicZero) else t for t in cotangents
        ]

        def original(residuals: list[Any], cotangents: list[Any]) -> Any:
            return tree.unflatten(residuals)(cotangents)[0]

        gradients = compiler.function(original, (list(avals), cotangents), (residuals, cotangents))
        return None, {i: gradients.get(i) for i in positions}

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(*_parted(arguments))


@jax.tree_util.register_static
class _Static:
    """Carries what is no array from a forward pass to its backward pass."""

    def __init__(self, value: Any) -> None:
        self.value = value


_CALLS = {"custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}
PATTERN = Pattern(_match, _CALLS, name="call", is_a_kernel=False)
