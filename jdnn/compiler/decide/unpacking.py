"""Unpacks each `Storage` where something needs its values, as late as can be: a layer is unpacked, not its stack."""

from __future__ import annotations

from collections.abc import Iterator

import jax
from jax.extend import source_info_util

from jdnn.compiler import observing
from jdnn.compiler.analyses import views
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.graph import UNPACK, Graph, Node, Value
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.storage import Storage
from jdnn.explanation import Note

_unpacked = jax.jit(Storage.array)


def _arrays(storages: list[Storage]) -> list[jax.Array]:
    return [_unpacked(storage) if storage.is_packed else storage.array() for storage in storages]


def unpack(graph: Graph, compiler: Compiler) -> Graph:
    if not any(node.primitive is UNPACK for node in graph.nodes):
        return graph
    rewriter, stored = Rewriter(graph, compiler), dict[Value, Storage]()
    for node in graph.nodes:
        if node.primitive is UNPACK or (node.inputs and node.inputs[0] in stored):
            stored |= {value: view for value in node.outputs if (view := views.view_of(value, rewriter))}
    kept = {v: Value(v.aval) for v in graph.results if not compiler.results_for and v in stored and stored[v].is_packed}
    results = set(graph.results) - kept.keys()

    def uses(value: Value) -> Iterator[tuple[str, Node | None]]:
        for user in graph.users(value):
            if value in user.inputs[1:] or not (user.outputs and user.output in stored):
                obstacle = views.obstacle(user, rewriter)
                yield (user.replaces or user.name) + f": {obstacle}" * bool(obstacle), user
        if value in results:
            yield compiler.results_for or "", None

    for node in dict.fromkeys(graph.producers[value] for value in stored):
        needed = {value: found for value in node.outputs if (found := list(uses(value)))}
        trace = rewriter.trace(node, _arrays, [stored[value].anonymous() for value in needed]) if needed else None
        nodes = rewriter.nodes_for(node, trace, list(needed)) if trace else []
        for value in filter(kept.__contains__, node.outputs):
            leaves, tree = jax.tree.flatten(stored[value])
            nodes.append(UNPACK.node(leaves, kept[value], node, tree=tree))
        rewriter.replace([node], needed, nodes)
        for value, found in needed.items():
            for use, user in found * stored[value].is_packed:
                observing.record(compiler.observer, stored[value], use)
                if compiler.explains:
                    line = source_info_util.summarize(user.source) if user and user.source else ""
                    rewriter.note(value, Note("unpack", f"for {use}", "unpack", str(stored[value]), line))
    return rewriter.result([kept.get(value, value) for value in graph.results])
