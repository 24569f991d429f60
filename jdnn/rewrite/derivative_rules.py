"""The rules for `custom_jvp` and `custom_vjp`: the function and its derivative rule are both rewritten.

The rule is had by differentiating the original equation. It knows arrays only, so the new function takes each value
twice: packed, to compute with, and as an array that is never read but carries the derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jdnn.rewrite.chains import Node
from jdnn.rewrite.control_rules import entered
from jdnn.rewrite.interpreter import Interpreter, bind
from jdnn.rewrite.recipes import is_frozen
from jdnn.rewrite.views import View, is_packed, is_view


def _parted(arguments: Sequence[Any]) -> tuple[dict[int, View], dict[int, Any]]:
    """By position: the views, and the arrays in which the call can be differentiated."""
    views = {i: lax.stop_gradient(x) for i, x in enumerate(arguments) if is_view(x)}
    moving = {i: x for i, x in enumerate(arguments) if not (is_packed(x) and is_frozen(x.stored))}
    return views, {i: x.array() if is_view(x) else x for i, x in moving.items()}


def _joined(views: dict[int, View], arrays: dict[int, Any]) -> list[Any]:
    return [x for _, x in sorted((arrays | views).items())]


def _of_moving(node: Node, arguments: Sequence[Any]) -> Any:
    """The original call as a function of some of its arguments, by position."""
    return lambda moving: list(bind(node.equation, [moving.get(i, x) for i, x in enumerate(arguments)]))


def _untapped(run: Interpreter) -> Interpreter:
    return replace(run, observer=None) if run.taps else run


def _avals(node: Node) -> list[Any]:
    return [var.aval for var in node.equation.invars]


@entered("custom_jvp_call")
def _custom_jvp(run: Interpreter, node: Node, *arguments: Any) -> Any:
    run = _untapped(run)

    @jax.custom_jvp
    def call(views: dict[int, View], arrays: dict[int, Any]) -> list[Any]:
        return run.arrays(node.params["call_jaxpr"], _joined(views, arrays), "a result of custom_jvp")

    def original(primals: list[Any], tangents: dict[int, Any]) -> Any:
        return jax.jvp(_of_moving(node, primals), ({i: primals[i] for i in tangents},), (tangents,))

    def jvp(primals: Any, tangents: Any) -> Any:
        moving = {i: t for i, t in tangents[1].items() if not isinstance(t, SymbolicZero)}
        moving = {i: t for i, t in moving.items() if t.dtype != jax.dtypes.float0}
        bare = replace(run, fuses=False)
        results = bare.function(original, (_avals(node), moving), (_joined(*primals), moving))
        return tuple(bare.as_arrays(side, "a result of custom_jvp") for side in results)

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*_parted(arguments))


@entered("custom_vjp_call")
def _custom_vjp(run: Interpreter, node: Node, *arguments: Any) -> Any:
    run = _untapped(run)

    @jax.custom_vjp
    def call(views: dict[int, View], arrays: dict[int, Any]) -> list[Any]:
        return run.arrays(node.params["call_jaxpr"], _joined(views, arrays), "a result of custom_vjp")

    def forward(views: Any, arrays: Any) -> Any:
        moving = [i for i, x in arrays.items() if x.perturbed]
        views, arrays = jax.custom_derivatives.custom_vjp_primal_tree_values((views, arrays))
        outlines = []

        def original(primals: list[Any]) -> Any:
            results, pullback = jax.vjp(_of_moving(node, primals), {i: primals[i] for i in moving})
            residuals, tree = jax.tree.flatten(pullback)
            outlines.append((tree, tuple(map(jax.typeof, residuals)), tuple(arrays)))
            return results, residuals

        results, residuals = run.function(original, (_avals(node),), (_joined(views, arrays),))
        return run.as_arrays(results, "a result of custom_vjp"), (_Static(outlines[-1]), residuals)

    def backward(saved: Any, cotangents: list[Any]) -> Any:
        (tree, avals, positions), residuals = saved[0].value, saved[1]
        cotangents = [
            jax.interpreters.ad.zeros_like_aval(t.aval) if isinstance(t, SymbolicZero) else t for t in cotangents
        ]

        def original(residuals: list[Any], cotangents: list[Any]) -> Any:
            return tree.unflatten(residuals)(cotangents)[0]

        gradients = run.function(original, (list(avals), cotangents), (residuals, cotangents))
        return None, {i: run.as_array(gradients.get(i), "a gradient") for i in positions}

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(*_parted(arguments))


@jax.tree_util.register_static
class _Static:
    """Carries what is no array from a forward pass to its backward pass."""

    def __init__(self, value: Any) -> None:
        self.value = value
