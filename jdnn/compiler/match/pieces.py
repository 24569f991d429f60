"""Elementwise work round a concatenation, such as a rotary embedding or a U-Net's upsampling, as one pass.

The result is cut into equal pieces, in each of which every concatenation is just one of its inputs. Each piece is then
a plain formula of strided arrays, and one program computes them all.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jdnn.compiler.analyses import cost, indices, rows
from jdnn.compiler.analyses.indices import JOINS, VIEWS, Element
from jdnn.compiler.graph import Literal, Node, Value
from jdnn.compiler.match.pattern import Candidate, Miss, Pattern
from jdnn.compiler.match.rowwise import run
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.subgraph import Subgraph
from jdnn.core import dtypes
from jdnn.core.programs import Argument
from jdnn.core.translation import Translator, Untranslatable, literal
from jdnn.kernels.problem import Strided
from jdnn.primitives.rowwise import RowProgram

_MOST_PIECES = 4


def _match(node: Node, rewriter: Rewriter) -> Iterator[Candidate | Miss]:
    if not (rewriter.compiler.fuses and rewriter.has_cpu_kernels and cost.is_worth_a_pass(node.output.shape)):
        return
    if not (indices.is_followed(node) and rows.is_plain(node.output)) or rewriter.is_covered(node):
        return
    if not 1 < (count := node.output.size // math.gcd(*(x.size for x in node.inputs))) <= _MOST_PIECES:
        return
    result = _last_value(node.output, rewriter)
    nodes = _region(result, rewriter)
    if node not in nodes or result.dtype not in dtypes.FLOATS or result.aval.weak_type:
        return
    only_copies = all(own.name in (*VIEWS, *JOINS) for own in nodes)
    if only_copies and not _joins_channels(node):
        return
    repeats = _repeats(result, nodes)
    for axis in reversed(range(result.ndim)):
        for interleaves in (False, True):
            if pieces := _cut(result, axis, count, interleaves, repeats):
                with contextlib.suppress(Untranslatable):
                    yield _candidate(pieces, nodes, rewriter)
                    return
    if not only_copies:
        yield Miss("its concatenations do not cut it into equal pieces that can be loaded as vectors")


def _joins_channels(node: Node) -> bool:
    """As a skip connection does. XLA copies longer stretches well, and only float32 passes a kernel bit for bit."""
    is_along_rows = node.name == "concatenate" and node.params["dimension"] == node.output.ndim - 1
    fills_vectors = math.gcd(*(x.shape[-1] for x in node.inputs)) >= 8
    return is_along_rows and fills_vectors and node.output.dtype == dtypes.F32


def _repeats(result: Value, nodes: Sequence[Node]) -> list[int]:
    """For each axis, the inner one that a reshape has merged into it, as after `jnp.repeat`. It gets its own loop."""
    inner = [1] * result.ndim
    for node in nodes:
        old, new = node.inputs[0].shape, node.output.shape
        if node.name == "reshape" and len(old) - 1 == len(new) == result.ndim:
            for axis in range(result.ndim - 1):
                if old[axis] * old[axis + 1] == new[axis] == result.shape[axis] and old[:axis] == new[:axis]:
                    inner[axis] = old[axis + 1]
    return inner


def _computes(node: Node, rewriter: Rewriter) -> bool:
    is_free = len(node.outputs) == 1 and node.is_pure and not (node.replaces or rewriter.is_covered(node))
    if not is_free or node.name != node.primitive.name or node.name in VIEWS or not node.inputs:
        return False
    is_whole = all(x.ndim in (0, node.output.ndim) for x in node.inputs)
    return is_whole and all(map(rows.is_plain, (*node.inputs, node.output))) and rows.is_in_kernels(node)


def _last_value(value: Value, rewriter: Rewriter) -> Value:
    """The end of the elementwise chain that alone reads `value`."""
    last = value
    while value not in rewriter.pinned and len(users := rewriter.graph.users(value)) == 1:
        computes = _computes(users[0], rewriter)
        if not (computes or users[0].name == "reshape") or users[0].output.size != value.size:
            break
        value = users[0].output
        last = value if computes else last
    return last


def _region(result: Value, rewriter: Rewriter) -> list[Node]:
    """The nodes that only `result` needs, in order, with any views of what they read.

    What is smaller than a piece stays outside, where it is computed once.
    """
    graph, found, seen = rewriter.graph, dict[Node, None](), {rewriter.graph.producers[result]}
    waiting = [-graph.positions[graph.producers[result]]]
    while waiting and len(found) < rows.MOST_NODES:
        node = graph.nodes[-heapq.heappop(waiting)]
        is_own = node.output is result or (
            node.output not in rewriter.pinned
            and all(user in found for user in graph.users(node.output))
            and node.output.size * _MOST_PIECES >= result.size
        )
        is_picking = indices.is_followed(node) and not rewriter.is_covered(node)
        if (is_picking and node.name in VIEWS) or (is_own and (is_picking or _computes(node, rewriter))):
            found[node] = None
            for producer in {graph.producers[x] for x in node.inputs if x in graph.producers} - seen:
                seen.add(producer)
                heapq.heappush(waiting, -graph.positions[producer])
    return list(reversed(found))


def _cut(result: Value, axis: int, count: int, interleaves: bool, repeats: Sequence[int]) -> list[Element] | None:
    """The pieces of the result, if they can be stored as vectors."""
    length, rest = divmod(result.shape[axis], count)
    loops: list[tuple[int, int, int]] = []  # each with its axis, its size and its step
    for a, (n, inner) in enumerate(zip(result.shape, repeats, strict=True)):
        loops += [(a, length, 1)] if a == axis else [(a, n // inner, inner), (a, inner, 1)]
    loops = [loop for loop in loops if loop[1] != 1]
    if rest or not loops:
        return None
    index = (Strided(0, tuple(step * (own == a) for own, _, step in loops)) for a in range(result.ndim))
    whole = Element(result, tuple(index), tuple(size for _, size, _ in loops))
    strides = tuple(stride * (count if interleaves else 1) for stride in whole.index[axis].strides)
    starts = range(count) if interleaves else range(0, count * length, length)
    pieces = [
        replace(whole, index=(*whole.index[:axis], Strided(start, strides), *whole.index[axis + 1 :]))
        for start in starts
    ]
    step = pieces[0].in_memory.strides[-1]
    return pieces if step == 1 or (step, count, pieces[1].in_memory.offset) == (2, 2, 1) else None


def _candidate(pieces: Sequence[Element], nodes: Sequence[Node], rewriter: Rewriter) -> Candidate:
    producers = {value: node for node in nodes for value in node.outputs}
    translator, inputs, result = Translator(), dict[tuple[Value, Strided], str](), pieces[0].value

    def loaded(array: Value, element: Element) -> str:
        if not (element.is_readable and rows.is_plain(array)):
            raise Untranslatable("an array that cannot be loaded as vectors")
        return inputs.setdefault((array, element.in_memory), f"y{len(inputs)}")

    @functools.cache
    def register(element: Element) -> Argument:
        if isinstance(element.value, Literal):
            return literal(element.value)
        if (node := producers.get(element.value)) is None:
            return loaded(element.value, element)
        if node.name not in (*VIEWS, *JOINS):
            return translator.equation(node, [register(element.operand(x)) for x in node.inputs])[0]
        if (earlier := element.before(node)) is not None:
            return register(earlier)
        if node.name == "reshape" and not node.params["dimensions"] and node.inputs[0] not in producers:
            return loaded(node.inputs[0], element)
        raise Untranslatable(f"{node.name}, which a piece crosses")

    registers = tuple(translator.emit("copy", register(piece)) for piece in pieces)
    arrays = [value for value, _ in inputs]
    unread = {x for node in nodes for x in node.inputs if x not in producers and not isinstance(x, Literal)} - {*arrays}
    if unread or not arrays:
        raise Untranslatable("an array that no piece reads")
    spec = RowProgram(
        pieces[0].sizes,
        tuple(translator.instructions),
        registers,
        tuple(place for _, place in inputs),
        ((result.shape, result.dtype, tuple(piece.in_memory for piece in pieces)),),
        rewriter.compiler.forced,
        Subgraph.of(nodes, arrays, [result]),
    )
    return Candidate([node for node in nodes if node.name not in VIEWS], [result], run, (spec, spec.formula, arrays))


PATTERN = Pattern(_match, JOINS, name="rowwise", obeys_config=False, is_a_kernel=False)
