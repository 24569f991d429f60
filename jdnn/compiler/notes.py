"""The last pass: for `explain`, the notes of the others become equations, which outlast transformations and caches."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from jdnn import explanation
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.graph import Graph, Node, Value


def attach(graph: Graph, compiler: Compiler) -> Graph:
    if not graph.notes:
        return graph
    notes = defaultdict(list)
    for value, note in graph.notes:
        notes[value].append(note)
    nodes = []
    for node in graph.nodes:
        outputs = tuple(Value(value.aval) if value.is_array and value in notes else value for value in node.outputs)
        nodes.append(replace(node, outputs=outputs))
        for bare, value in zip(outputs, node.outputs, strict=True):
            if bare is not value:
                params = {"notes": tuple(notes[value])}
                nodes.append(Node("note", explanation.NOTE, params, (bare,), (value,), node.source, node.context))
    return replace(graph, nodes=tuple(nodes), notes=())
