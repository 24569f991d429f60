"""Cuts a long graph into parts, of which a backward pass holds the values of one at a time."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jdnn.compiler.graph import Graph, Value

PART_BYTES = 1 << 29
"""What the values of a part add up to. A backward pass saves about a third of them."""


class Part(NamedTuple):
    """The positions of some nodes, and those of their values that later ones need."""

    positions: range
    results: list[Value]


def parts(graph: Graph, counted: Collection[Value]) -> list[Part]:
    """Each cut lies where the fewest bytes of the `counted` values cross it, as between two layers."""
    count = len(graph.nodes)
    last = {value: position for position, node in enumerate(graph.nodes) for value in node.inputs}
    last |= dict.fromkeys(graph.results, count)
    made, freed = np.zeros(count + 1), np.zeros(count + 1)
    for position, node in enumerate(graph.nodes):
        for value in (value for value in node.outputs if value in counted):
            made[position] += value.size * value.dtype.itemsize
            freed[last.get(value, position)] += value.size * value.dtype.itemsize
    total, live, cuts = np.append(0, made.cumsum()), np.append(0, (made - freed).cumsum()), [0]
    while total[count] - total[cuts[-1]] > 1.5 * PART_BYTES:
        first, end = np.searchsorted(total, total[cuts[-1]] + np.array([0.5, 1.5]) * PART_BYTES).tolist()
        if first >= count:
            break
        cuts.append(first + int(live[first : min(max(end, first + 1), count)].argmin()))
    spans = map(range, cuts, [*cuts[1:], count])
    return [Part(s, [v for i in s for v in graph.nodes[i].outputs if last.get(v, i) >= s.stop]) for s in spans]
