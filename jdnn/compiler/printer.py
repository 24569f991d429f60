"""A graph as text, for ``JDNN_DUMP`` and for the verifier's errors."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from jdnn.compiler.graph import Graph, Literal, Value

_LONGEST_PARAMETER = 80


def text(graph: Graph) -> str:
    numbers: dict[Value, int] = {}

    def name(value: Value) -> str:
        return str(value.val) if isinstance(value, Literal) else f"%{numbers.setdefault(value, len(numbers))}"

    def typed(values: Iterable[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.aval.str_short()}" for value in values)

    lines = [f"inputs {typed(graph.inputs)}", *[f"constants {typed(graph.constants)}"] * bool(graph.constants)]
    for node in graph.nodes:
        params = (
            f"{k}={textwrap.shorten(str(v), _LONGEST_PARAMETER)}" for k, v in node.params.items() if v is not None
        )
        arguments = ", ".join([*map(name, node.inputs), *params])
        lines.append(
            f"  {typed(node.outputs)} = {node.name}({arguments})" + f"  # for {node.replaces}" * bool(node.replaces)
        )
    return "\n".join([*lines, f"results {', '.join(map(name, graph.results))}", ""])
