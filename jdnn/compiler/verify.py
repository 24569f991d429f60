"""What must hold after every pass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jdnn.compiler.graph import Graph, Literal, Value
from jdnn.core import meshes


class BrokenGraph(Exception):
    """A fault of a pass."""


def verify(graph: Graph, before: Graph) -> None:
    """Each value is defined once and before its uses, and the function has the type and the effects that it had."""
    defined = {*graph.inputs, *graph.constants}

    def check_defined(values: Iterable[Value], user: str) -> None:
        if not all(value in defined or isinstance(value, Literal) for value in values):
            raise BrokenGraph(f"{user} reads a value that is not defined before it")

    for node in graph.nodes:
        check_defined(node.inputs, node.name)
        if not defined.isdisjoint(node.outputs):
            raise BrokenGraph(f"{node.name} defines a value a second time")
        defined.update(node.outputs)
    check_defined(graph.results, "the function's result")
    if graph.inputs != before.inputs or len(graph.results) != len(before.results):
        raise BrokenGraph("the function has other arguments or results")
    for new, old in zip(graph.results, before.results, strict=True):
        check_type(new.aval, old)
    if any(node.effects for node in before.nodes) and all(node.is_pure for node in graph.nodes):
        raise BrokenGraph("the function has lost its effects")


def check_type(aval: Any, value: Value) -> None:
    """`aval` may stand for `value`. An array that lies on no mesh fits any."""
    if aval is not value.aval and value.is_array and _type(aval) != _type(value.aval):
        raise BrokenGraph(f"a value of type {value.aval} has become one of {aval}")


def _type(aval: Any) -> tuple[Any, ...]:
    return (
        aval.shape,
        aval.dtype,
        aval.weak_type,
        aval.manual_axis_type,
        meshes.as_split(aval.sharding.spec.partitions, aval.ndim),
    )
