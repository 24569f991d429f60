"""Binds a graph's nodes under whatever trace is current. Nothing is chosen here."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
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


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Some nodes as a function. Two are equal if they compute and differentiate alike, as equal layers do."""

    graph: Graph

    @staticmethod
    def of(nodes: Sequence[Node], inputs: Sequence[Value], results: Sequence[Value]) -> Subgraph:
        return Subgraph(Graph(tuple(inputs), tuple(nodes), tuple(results)))

    @staticmethod
    def of_node(node: Node) -> Subgraph:
        return Subgraph.of([node], node.inputs, node.outputs)

    @property
    def node(self) -> Node:
        """The only one."""
        (node,) = self.graph.nodes
        return node

    def __call__(self, *arguments: Any) -> list[Any]:
        return emit(self.graph, arguments)

    def reached_from(self, positions: Iterable[int]) -> list[bool]:
        """For each result, whether it depends on an input at one of these `positions`."""
        reached = {self.graph.inputs[position] for position in positions}
        for node in self.graph.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return [value in reached for value in self.graph.results]

    def result_types(self, positions: Iterable[int]) -> list[Any]:
        return [self.graph.results[position].aval for position in positions]

    @functools.cached_property
    def _structure(self) -> tuple[Any, ...]:
        graph = self.graph
        defined = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
        numbers = {value: number for number, value in enumerate(defined)}

        def names(values: Sequence[Value]) -> tuple[Any, ...]:
            return tuple(literal_key(v) if isinstance(v, Literal) else numbers[v] for v in values)

        nodes = tuple(
            (node.primitive, tuple(map(_hashable, node.params.items())), names(node.inputs)) for node in graph.nodes
        )
        return tuple(value.aval for value in graph.inputs), nodes, names(graph.results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subgraph) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)

    def __str__(self) -> str:
        return " ".join(node.name for node in self.graph.nodes)


def _hashable(parameter: tuple[str, Any]) -> Any:
    """A derivative rule may hold what has no hash. It then equals only itself."""
    try:
        hash(parameter)
    except TypeError:
        return parameter[0], id(parameter[1])
    return parameter


def literal_key(literal: Literal) -> tuple[Any, bytes]:
    """Equal for literals of the same bits: the two zeros differ, and NaN equals itself."""
    return literal.aval, np.asarray(literal.val).tobytes()
