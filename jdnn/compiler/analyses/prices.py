"""The seconds of nodes on a CPU. A kernel's come from its plan, and the rest from a model of XLA.

XLA runs elementwise work and views inside the loop of whatever reads them. So they cost their arithmetic, and only a
value that must lie in memory costs a loop and its traffic. Kernels and dots need their operands there.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jdnn import explanation
from jdnn.compiler.graph import Graph, Literal, Node, Value
from jdnn.compiler.importer import bodies_of, graph_of, scan_counts
from jdnn.core import dtypes
from jdnn.core.translation import ELEMENTWISE
from jdnn.kernels import costs, dispatch
from jdnn.kernels.llvm.runtime import admission, host
from jdnn.kernels.xla import cost as xla
from jdnn.primitives.codes import FROM_CODES, TO_CODES

_POOLINGS = ("reduce_window_max", "reduce_window_sum", "select_and_gather_add", "select_and_scatter_add")
_PRODUCTS = ("conv_general_dilated", "dot_general", "ragged_dot_general")
OPERATIONS = (*_PRODUCTS, *_POOLINGS)
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin")
BITCASTS = ("alias", "copy", "name", "pvary", "reshape", "squeeze", "stop_gradient")
UPDATES = ("dynamic_update_slice", "scatter")
FUSED = {
    *(*ELEMENTWISE, *BITCASTS, "broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("iota", "jdnn_note", "pad", "rev", "slice", "split", "stack", "transpose", "unpack", "unstack"),
    *(TO_CODES.name, FROM_CODES.name),
}
_CALLS = ("closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2")

_LOOP_STEP = 6 * xla.THUNK
"""A loop's condition, its counter and its slices, unless XLA compiles the whole loop as one kernel."""
_DOUBT_IN_LOOPS, _MOST_DOUBT = 0.15, 3000 * costs.NANOSECOND
"""A short kernel gains less there: what XLA does instead finds its threads awake and its arrays in cache."""
_WHOLE_LOOP_BYTES = math.inf if xla.IS_RECENT else 1024
"""XLA does that to a body that touches fewer bytes, and calls neither a library nor a kernel."""

_prices: weakref.WeakKeyDictionary[Any, dict[Any, Price]] = weakref.WeakKeyDictionary()


class Price(NamedTuple):
    """
    Attributes:
        is_fused: Whether XLA runs it inside another loop.
        thunks: The loops that XLA starts for it, whose start is part of the `seconds`.
        calls_out: Whether it calls a library or a kernel.
        stored: The bytes that it leaves in memory.
    """

    seconds: float
    is_fused: bool = False
    thunks: int = 0
    calls_out: bool = False
    stored: int = 0


def dispatched(equation: Any, platform: str) -> tuple[dispatch.Choice, float]:
    """What runs one of jdnn's calls, and on a CPU its seconds."""
    call, avals = equation.params["call"], tuple(x.aval for x in (equation.outvars[0], *equation.invars))
    if platform != "cpu":  # a GPU's tuner may change its mind
        return explanation.dispatched(call, avals[1:], avals[0], platform)[1], 0
    return _on_cpu(call, avals, host.current(), host.machine())


@functools.lru_cache(maxsize=4096)
def _on_cpu(call: Any, avals: tuple[Any, ...], *hardware: Any) -> tuple[dispatch.Choice, float]:
    problem, choice = explanation.dispatched(call, avals[1:], avals[0], "cpu")
    return choice, dispatch.seconds(problem, choice)


def bytes_of(value: Value) -> int:
    return value.size * value.dtype.itemsize if value.is_array else 0


def _traffic(values: Iterable[Value]) -> float:
    return sum(costs.traffic(bytes_of(value)) for value in values)


def together(
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    in_loop: bool,
    is_stored: Callable[[Value], bool] = lambda value: True,
) -> Price:
    """`is_stored` says of an input or an output whether it lies in memory in any case."""
    prices = {node: price_of(node, in_loop) for node in nodes}
    producers = {value: node for node in nodes for value in node.outputs}

    def origin(value: Value, reader: Node | None = None) -> Value:
        """A dot reads a matrix through its transpose."""
        while (node := producers.get(value)) and (
            node.name in BITCASTS
            or (node.name in ("broadcast_in_dim", "transpose") and _moves_nothing(node))
            or (node.name == "transpose" and value.ndim == 2 and reader and reader.name == "dot_general")
        ):
            value = node.inputs[0]
        return value

    def is_computed_on_the_way(value: Value) -> bool:
        node = producers.get(value)
        return prices[node].is_fused if node else not isinstance(value, Literal) and not is_stored(value)

    unfused = (node for node in nodes if not prices[node].is_fused and node.name not in REDUCTIONS)
    operands = {origin(value, node) for node in unfused for value in node.inputs}
    written = list(filter(is_computed_on_the_way, operands | {origin(value) for value in outputs if is_stored(value)}))
    read_back = [value for value in outputs if not is_stored(value) and not is_computed_on_the_way(origin(value))]
    fused_reads = {origin(value) for node in nodes if prices[node].is_fused for value in node.inputs}
    read = [value for value in fused_reads if not is_computed_on_the_way(value)]
    read += [value for value in written if value not in producers]  # the loop that writes it reads as much
    seconds = sum(price.seconds for price in prices.values()) + len(written) * xla.THUNK
    seconds += xla.JOIN * sum(value.size for value in _joined_in_loops(nodes, producers, origin))
    each = sum(price.seconds for price in prices.values() if price.is_fused) / max(1, len(written))
    seconds += 0 if in_loop else sum(xla.handoff(bytes_of(value), each) for value in written)
    return Price(
        seconds + _traffic((*written, *read, *read_back)),
        False,
        len(written) + sum(price.thunks for price in prices.values()),
        any(price.calls_out for price in prices.values()),
        sum(map(bytes_of, written)) + sum(price.stored for price in prices.values()),
    )


def _joined_in_loops(
    nodes: Sequence[Node], producers: Mapping[Value, Node], origin: Callable[[Value], Value]
) -> list[Value]:
    """The concatenations that meet arithmetic or a broadcast. Any other is a plain copy."""
    if not (joins := [node for node in nodes if node.name in ("concatenate", "stack")]):
        return []
    computed = {value for value, node in producers.items() if node.name in ELEMENTWISE}
    read = {origin(source) for value in computed for source in producers[value].inputs}
    computed |= {value for value, node in producers.items() if node.name == "broadcast_in_dim"}
    return [node.output for node in joins if node.output in read or not computed.isdisjoint(map(origin, node.inputs))]


def meets_a_vector(node: Node) -> bool:
    """Whether it repeats a vector for each of several rows, or each of a few for many."""
    if node.name not in (*ELEMENTWISE, "broadcast_in_dim") or node.output.shape[-1:] in ((), (1,)):
        return False
    row, size = node.output.shape[-1], node.output.size
    return any(x.shape[-1:] == (row,) and (x.size == row != size or 64 * x.size <= size) for x in node.inputs)


def _moves_nothing(node: Node) -> bool:
    if node.name != "transpose":
        return node.output.size == node.inputs[0].size
    order = [axis for axis in node.params["permutation"] if node.inputs[0].shape[axis] != 1]
    return order == sorted(order)


def is_fused(node: Node) -> bool:
    """Whether XLA runs it inside another loop."""
    return node.primitive.name in FUSED or (node.primitive.name in _CALLS and price_of(node, False).is_fused)


def price_of(node: Node, in_loop: bool) -> Price:
    name, stored = node.primitive.name, sum(map(bytes_of, node.outputs))
    if name in FUSED:
        moves = (
            name == "transpose"
            and node.params["permutation"][-1:] != (node.output.ndim - 1,)
            and not _moves_nothing(node)
        )
        each = xla.TRANSPOSE if moves else xla.operation(name) * (name != "transpose")
        each += xla.BROADCAST * meets_a_vector(node)
        each += xla.CUT * (
            name in ("slice", "split", "unstack") and node.output.shape[-1:] != node.inputs[0].shape[-1:]
        )
        size = node.inputs[1].size if name == "dynamic_update_slice" else sum(value.size for value in node.outputs)
        return Price(size * each, is_fused=True)
    if explanation.is_call(node):
        seconds = dispatched(node, "cpu")[1]
        return Price(seconds + in_loop * min(seconds * _DOUBT_IN_LOOPS, _MOST_DOUBT), calls_out=True, stored=stored)
    if bodies := bodies_of(node) if name in (*_CALLS, "cond", "scan", "shard_map", "while") else ():
        known = _prices.setdefault(bodies[-1], {})
        if (key := (name, node.params.get("length"), in_loop, host.current())) not in known:
            known[key] = _of_bodies(node, list(map(graph_of, bodies)), in_loop)
        return known[key]
    with costs.paced(pace := _pace(node)):
        seconds, is_inline = _arithmetic(node, in_loop)
    seconds = max(seconds, xla.THUNK + _traffic((*node.inputs, *node.outputs)))
    widened = (value for value in node.inputs if value.dtype in (jax.numpy.bfloat16, jax.numpy.float16))
    seconds += sum(xla.THUNK + 3 * _traffic([value]) for value in widened) * (name in OPERATIONS and pace.xla_widens)
    return Price(seconds, False, int(is_inline), not is_inline, stored)


def _pace(node: Node) -> costs.Pace:
    """A convolution of floats has the multipliers of a dot."""
    if node.primitive.name not in _PRODUCTS or not all(isinstance(n, int) for x in node.inputs for n in x.shape):
        return costs.ASSUMED
    factors, rows = node.inputs[0].dtype, math.inf
    if node.primitive.name == "dot_general":
        if xla.dot_is_inline(*(sizes := _sizes_of_dot(node)[1:])):
            return costs.ASSUMED
        rows = min(sizes[:2])
    elif dtypes.is_integer(factors):
        factors = dtypes.S32
    return admission.pace_of_dot(factors, node.output.dtype, rows)


def _sizes_of_dot(node: Node) -> tuple[int, int, int, int]:
    """The batch, M, N and K."""
    (summed, _), (shared, _) = node.params["dimension_numbers"]
    k, batch = (max(1, math.prod(node.inputs[0].shape[axis] for axis in axes)) for axes in (summed, shared))
    m, n = (x.size // (k * batch) for x in node.inputs)
    return batch, m, n, k


def _arithmetic(node: Node, in_loop: bool) -> tuple[float, bool]:
    """The seconds of a node that XLA does not fuse, and whether they are spent in its own loops."""
    name, params, (first, *rest) = node.primitive.name, node.params, node.inputs or (None,)
    if first is None or not node.outputs or any(jax.export.is_symbolic_dim(n) for x in node.inputs for n in x.shape):
        return 0, False
    size = node.output.size
    if name == "dot_general":
        batch, m, n, k = _sizes_of_dot(node)
        return xla.dot(batch, m, n, k) + _transposes_of_dot(node), xla.dot_is_inline(m, n, k)
    if name == "conv_general_dilated":
        return _of_convolution(node, in_loop)
    if name == "ragged_dot_general":
        return 4 * xla.LIBRARY_CALL + rest[1].size * xla.dot(
            1, first.shape[0], node.output.shape[-1], first.shape[-1]
        ), False
    if name in _POOLINGS:
        terms = min(first.size, size) * math.prod(params["window_dimensions"])
        return xla.pooling_of(terms, name.startswith("select")), True
    if name in ("sort", "top_k", "argmax", "argmin"):
        length = max(1, first.shape[axis_of(node)])
        seconds = xla.sort_of(name, first.dtype, first.size // length, length, params.get("k", length), bool(rest))
        return seconds, name in REDUCTIONS
    if name == "random_bits":
        return xla.THUNK + size * xla.RANDOM, True
    if name == "cumsum":
        return xla.cumulative_sum_of(first.dtype, size, first.shape[axis_of(node)]), True
    if name in REDUCTIONS:
        return xla.reduction(first.size, size * (first.ndim - 1 in params["axes"]), in_loop), xla.reduction_is_inline(
            first.size
        )
    return xla.THUNK + size * costs.NANOSECOND, name.startswith(("scatter", "cum", "reduce", "random", "threefry"))


def _transposes_of_dot(node: Node) -> float:
    """XLA's library wants batch axes first, and one factor summed along its rows. Which one, XLA decides later."""
    factors = list(zip(node.inputs, *node.params["dimension_numbers"], strict=True))
    moved = sum(xla.transposing(x.size) for x, _, shared in factors if not _lead(shared, x))
    if moved or xla.dot_is_inline(*_sizes_of_dot(node)[1:]):
        return moved
    is_for_weights = all(_lead([*shared, *summed], x) for x, summed, shared in factors)
    return is_for_weights * sum(xla.transposing(x.size) for x in node.inputs) / 2


def axis_of(node: Node) -> int:
    """That of a sort, a `top_k`, an `argmax` or a cumulative sum."""
    params = node.params
    return params["axes"][0] if "axes" in params else params["axis" if "axis" in params else "dimension"]


def _of_convolution(node: Node, in_loop: bool) -> tuple[float, bool]:
    axis, groups = node.params["dimension_numbers"].out_spec[1], node.params["feature_group_count"]
    outputs = max(1, node.output.shape[axis])
    # Older XLA puts the channels last, which its library needs, only outside loops.
    is_inline = in_loop and not xla.IS_RECENT and axis != node.output.ndim - 1
    # Groups of the batch, as in the gradient of a depthwise filter, all meet every channel, and most is thrown away.
    positions = node.output.size // outputs * groups * node.params["batch_group_count"]
    seconds = xla.convolution_of(positions, outputs // groups, node.inputs[1].size // outputs, is_inline)
    is_for_weights = node.params["dimension_numbers"].lhs_spec[1] == 0  # XLA moves the images' axis of both to the end
    return seconds + is_for_weights * sum(xla.transposing(x.size) for x in node.inputs), is_inline


def _lead(axes: Sequence[int], x: Value) -> bool:
    """Whether these axes come first in `x`, among those that are longer than 1."""
    is_among = [axis in axes for axis, n in enumerate(x.shape) if n != 1]
    return is_among == sorted(is_among, reverse=True)


def _of_bodies(node: Node, graphs: Sequence[Graph], in_loop: bool) -> Price:
    if node.primitive.name in ("scan", "while"):
        return _of_loop(node, graphs)
    prices = [price_of(inner, in_loop) for inner in graphs[0].nodes]
    if node.primitive.name in _CALLS and all(price.is_fused for price in prices):
        return Price(sum(price.seconds for price in prices), is_fused=True)
    return _summed(together(graph.nodes, graph.results, in_loop) for graph in graphs)


def _of_loop(node: Node, graphs: Sequence[Graph]) -> Price:
    """A `while` is priced for one step, as its replacement is."""
    sliced: set[Value] = set()
    if node.primitive.name == "scan":
        consts, carried = scan_counts(node)
        sliced = {*graphs[0].inputs[consts + carried :], *graphs[0].results[carried:]} - {*graphs[0].results[:carried]}
    step = _summed(together(graph.nodes, graph.results, True, lambda x: x not in sliced) for graph in graphs)
    touched = sum(bytes_of(value) for graph in graphs for inner in graph.nodes for value in inner.inputs)
    if not step.calls_out and touched < _WHOLE_LOOP_BYTES:
        seconds = step.seconds - step.thunks * xla.THUNK
    else:
        seconds = step.seconds + _LOOP_STEP + sum(_carry_copies(graph) for graph in graphs)
    length = node.params.get("length", 1)
    seconds *= 1 if jax.export.is_symbolic_dim(length) else length
    if node.primitive.name == "scan":  # a stack is cleared, and then written slice by slice
        seconds += _traffic(node.inputs[consts + carried :]) + 3 * _traffic(node.outputs[carried:])
    return step._replace(seconds=seconds, thunks=1)


def _carry_copies(body: Graph) -> float:
    """A kernel or a dot cannot write the buffer that it reads, as a fusion can."""
    inputs, seconds = set(body.inputs), 0.0
    for value in body.results:
        node = body.producers.get(value)
        if (
            node
            and not price_of(node, True).is_fused
            and any(x in inputs and x.aval == value.aval for x in node.inputs)
        ):
            seconds += xla.THUNK + 2 * _traffic([value])
    return seconds


def _summed(prices: Iterable[Price]) -> Price:
    seconds, _, thunks, calls_out, stored = map(sum, zip(*prices, strict=True))
    return Price(seconds, False, thunks, bool(calls_out), stored)
