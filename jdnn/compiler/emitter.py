"""Binds a graph's nodes under whatever trace is current. Nothing is chosen here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend import source_info_util

from jdnn.compiler.graph import Graph, Literal, Node, Value


def emit(graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    """The graph's results. Each value is dropped after its last use, as an eager call holds real arrays."""
    values = {**graph.constants, **dict(zip(graph.inputs, arguments, strict=True))}
    last_users = {value: node for node in graph.nodes for value in node.inputs} | dict.fromkeys(graph.results)
    names = source_info_util.current_name_stack()

    def read(some: Iterable[Value]) -> list[Any]:
        return [value.val if isinstance(value, Literal) else values[value] for value in some]

    for node in graph.nodes:
        with _as_written(node, names):
            values.update(zip(node.outputs, bind(node, read(node.inputs)), strict=True))
        for value in node.inputs:
            if last_users[value] is node:
                values.pop(value, None)
    return read(graph.results)


@contextlib.contextmanager
def _as_written(node: Node, names: Any) -> Iterator[None]:
    """Keeps the user's line and names, and the mesh and settings that were current."""
    if node.source is None:
        yield
        return
    names += node.source.name_stack
    with source_info_util.user_context(node.source.traceback, name_stack=names), node.context.manager:
        yield


def bind(node: Node, arguments: Sequence[Any]) -> Sequence[Any]:
    results = node.primitive.bind(*arguments, **node.primitive.get_bind_params(node.params))
    return results if node.primitive.multiple_results else [results]
