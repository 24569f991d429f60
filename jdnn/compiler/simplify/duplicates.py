"""Merges nodes that compute the same. XLA would, but cannot once a kernel has taken one of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jdnn.compiler.compiler import Compiler
from jdnn.compiler.emitter import literal_key
from jdnn.compiler.graph import ALIAS, Graph, Literal, Node, Value
from jdnn.core.translation import ELEMENTWISE

_MERGED = {
    *ELEMENTWISE,
    *("broadcast_in_dim", "dynamic_slice", "iota", "reshape", "slice", "squeeze", "transpose"),
    *("conv_general_dilated", "dot_general", "reduce_max", "reduce_sum", "reduce_window_max", "reduce_window_sum"),
}


def merge_duplicates(graph: Graph, compiler: Compiler) -> Graph:
    first: dict[Any, Node] = {}
    same: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if not same.keys().isdisjoint(node.inputs):
            node = replace(node, inputs=tuple(same.get(value, value) for value in node.inputs))
        if node.primitive is ALIAS:
            same[node.output] = node.inputs[0]
        elif node.name in _MERGED and node.is_pure and (earlier := first.setdefault(_key(node), node)) is not node:
            same.update(zip(node.outputs, earlier.outputs, strict=True))
        else:
            nodes.append(node)
    return graph.with_nodes(nodes, (same.get(value, value) for value in graph.results)) if same else graph


def _key(node: Node) -> Any:
    inputs = tuple(literal_key(value) if isinstance(value, Literal) else value for value in node.inputs)
    return node.name, inputs, tuple(node.params.values()), node.output.aval
