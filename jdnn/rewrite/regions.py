"""Finds what a `Rowwise` kernel can compute among the equations that the products have left.

A value that is elementwise over a large shape, or a reduction of one along or across its rows, is *put off*. It is
*needed* if anything else uses it. A needed value's *cone* is all that was put off between it and the arrays in memory.
Cones that read the same array, and can run at the same time, make one region. A value in two cones is computed twice,
which costs less than storing it.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from jdnn import explanation
from jdnn.core import dtypes, programs
from jdnn.core.programs import Argument, Program
from jdnn.core.translation import Translator, Untranslatable, literal
from jdnn.kernels.problem import Dims
from jdnn.layouts import Shape
from jdnn.rewrite.chains import OPERAND_TYPES, Name, Node

_SHORTEST_ROW, _LONGEST_ROW = 16, 1 << 18
"""A row runs on one thread, and is passed over while it is in cache."""
_SMALLEST = 1 << 12
"""Below so many values XLA's loops beat a call."""
_MOST_NODES, _MOST_WHOLE_INPUTS, _MOST_RESULTS = 64, 4, 6
_NEIGHBOURS = 12
"""Of the other cones that read an array, the next so many may join a region."""

_REDUCTIONS = {"reduce_sum": "row_sum", "reduce_max": "row_max"}
_RESHAPING = ("reshape", "squeeze", "broadcast_in_dim")
_DEAR = {"erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh"}
_MOVING = {
    *("concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "iota", "pad", "rev", "slice", "split"),
    "transpose",
}
"""XLA fuses these with the elementwise operations beside them, where a kernel would have them store their results."""


class _Place(NamedTuple):
    """How a value that is put off lies in the loop over `sizes`, which has no axis of length 1.

    Attributes:
        dims: For each of its axes, the dim that it follows.
        reads: The same for each input of its equation.
    """

    sizes: Shape
    dims: Dims
    reads: tuple[Dims, ...]

    @property
    def is_summed(self) -> bool:
        """Whether it is a sum over all rows, which is known only when the loop has ended."""
        return len(self.sizes) > 1 and 0 not in self.dims


@dataclass(eq=False)
class Region(Node):
    """The `nodes` from its inputs to its outputs, and the same as a `Rowwise` has it."""

    nodes: tuple[Node, ...] = ()
    sizes: Shape = ()
    program: Program = ()
    registers: tuple[int, ...] = ()
    input_dims: tuple[Dims, ...] = ()
    output_dims: tuple[Dims, ...] = ()
    output_avals: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return "region"

    @property
    def has_several_results(self) -> bool:
        return True


def _squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def _in_order(shape: Shape, dims: Iterable[int | None]) -> Dims:
    """Deals `dims` out to the axes whose length is not 1."""
    following = (dim for dim in dims if dim is not None)
    return tuple(None if n == 1 else next(following) for n in shape)


def _is_plain(aval: Any) -> bool:
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype not in OPERAND_TYPES:
        return False
    is_fixed = all(isinstance(n, int) and n for n in aval.shape)
    return is_fixed and not aval.sharding.mesh.explicit_axes and not explanation.is_partitioned(aval)


def is_large(aval: Any) -> bool:
    """Whether a region could have a value of this type as its input."""
    return _is_plain(aval) and aval.size >= _SMALLEST


def _place(node: Node, places: dict[int, _Place]) -> _Place | None:
    """None if the node cannot be put off."""
    equation = node.equation
    if node.chain or type(node) is not Node or len(node.outputs) != 1 or not node.inputs or equation.effects:
        return None
    if node.aval is None or getattr(node.aval, "dtype", None) not in (*dtypes.FLOATS, dtypes.BOOL):
        return None
    shape, given = node.aval.shape, [getattr(var.aval, "shape", ()) for var in equation.invars]
    sizes = _squeezed(given[0] if node.name in _REDUCTIONS else shape)
    for earlier in (places.get(value) for value in node.inputs if isinstance(value, int)):
        if earlier and len(earlier.sizes) - 1 not in earlier.dims and sizes == earlier.sizes[:-1]:
            sizes = sizes if node.name in _REDUCTIONS else earlier.sizes  # one value for each row
            break
    if not sizes or not all(isinstance(n, int) for n in sizes) or not _SHORTEST_ROW <= sizes[-1] <= _LONGEST_ROW:
        return None
    if math.prod(sizes) < _SMALLEST or not all(_is_plain(var.aval) for var in (*equation.invars, *equation.outvars)):
        return None

    if node.name in _REDUCTIONS:
        read = _in_order(given[0], range(len(sizes)))
        reduced, last = {read[axis] for axis in node.params["axes"]} - {None}, len(sizes) - 1
        fits = reduced == {last} or (node.name == "reduce_sum" and last > 0 and reduced == set(range(last)))
        dims = tuple(dim for axis, dim in enumerate(read) if axis not in node.params["axes"])
        return _Place(sizes, dims, (read,)) if fits and node.aval.dtype != dtypes.BOOL else None
    dims = _in_order(shape, range(len(sizes)))
    if node.name == "broadcast_in_dim":
        axes = list(node.params["broadcast_dimensions"])
        fits = len(given) == 1 and axes == sorted(axes)
        return _Place(sizes, dims, (_met(given[0], [dims[axis] for axis in axes]),)) if fits else None
    if node.name in _RESHAPING:
        fits = _squeezed(shape) == _squeezed(given[0]) and (node.name == "squeeze" or not node.params["dimensions"])
        return _Place(sizes, dims, (_in_order(given[0], dims),)) if fits else None
    broadcasts = (
        len(own) <= len(shape) and all(n in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False))
        for own in given
    )
    if not all(broadcasts) or not _is_elementwise(node):
        return None
    return _Place(sizes, dims, tuple(_met(own, dims[len(dims) - len(own) :]) for own in given))


def _met(shape: Shape, dims: Sequence[int | None]) -> Dims:
    return tuple(None if n == 1 else dim for n, dim in zip(shape, dims, strict=True))


def _is_elementwise(node: Node) -> bool:
    translator = Translator()
    try:
        translator.equation(node.equation, [literal(x) if isinstance(x, Literal) else "y" for x in node.inputs])
    except Untranslatable:
        return False
    arrays = (var.aval for var in node.equation.invars if not isinstance(var, Literal))
    if any(aval.manual_axis_type != node.aval.manual_axis_type for aval in arrays):
        return False
    # A `custom_vjp` is differentiated again through its own forward function, which a region has not kept.
    return not (
        translator.is_wide or "vjp" in translator.rules or programs.beyond_kernels(tuple(translator.instructions))
    )


class _Graph:
    """The nodes by the values that they make, and which of those are put off and needed."""

    def __init__(self, nodes: Sequence[Node], results: Sequence[Name]) -> None:
        self.nodes = nodes
        self.positions = {value: i for i, node in enumerate(nodes) for value in node.outputs}
        self.places: dict[int, _Place] = {}
        self.needed = {value for value in results if isinstance(value, int)}
        self.users: dict[int, list[Node]] = defaultdict(list)
        cones: dict[int, set[int]] = {}
        transposed: set[int] = set()
        for node in nodes:
            values = [value for value in node.inputs if isinstance(value, int)]
            for value in values:
                self.users[value].append(node)
            if _has_channels_first(node, transposed):
                transposed.update(node.outputs)
            elif place := _place(node, self.places):
                (made,) = node.outputs
                self.places[made] = place
                joined = [value for value, _, joins in self.edges(made) if joins]
                cones[made] = {made}.union(*(cones[value] for value in joined if value not in self.needed))
                if len(cones[made]) > _MOST_NODES or len(self.whole_inputs(cones[made])) > _MOST_WHOLE_INPUTS:
                    cones[made], joined = {made}, []
                values = [value for value in values if value not in joined]
            self.needed.update(values)

    def maker(self, value: int) -> Node:
        return self.nodes[self.positions[value]]

    def edges(self, value: int) -> list[tuple[int, Dims, bool]]:
        """Each array that a value is computed from, how it is read, and whether it could be in the same loop."""
        place, edges = self.places[value], []
        for source, read in zip(self.maker(value).inputs, place.reads, strict=True):
            if isinstance(source, int):
                own = self.places.get(source)
                joins = own is not None and own[:2] == (place.sizes, read) and not own.is_summed
                edges.append((source, read, joins))
        return edges

    def cone(self, value: int) -> set[int]:
        cone, waiting = {value}, [value]
        while waiting:
            found = {source for source, _, joins in self.edges(waiting.pop()) if joins and source not in self.needed}
            waiting += found - cone
            cone |= found
        return cone

    def inputs(self, values: set[int]) -> list[tuple[int, Dims]]:
        edges = (edge for value in sorted(values, key=self.positions.__getitem__) for edge in self.edges(value))
        return list(dict.fromkeys((source, read) for source, read, joins in edges if not (joins and source in values)))

    def whole_inputs(self, values: set[int]) -> set[int]:
        rank = len(self.places[next(iter(values))].sizes)
        return {source for source, read in self.inputs(values) if len(set(read) - {None}) == rank}


def _has_channels_first(node: Node, transposed: set[int]) -> bool:
    """Such an image lies with its channels last, and XLA cancels the transposes round its own operations."""
    if node.name == "conv_general_dilated":
        return (
            node.params["dimension_numbers"].out_spec[1] != node.aval.ndim - 1
            and node.params["dimension_numbers"].out_spec[0] == 0
        )
    pairs = zip(node.inputs, node.equation.invars, strict=False)
    ranks = {var.aval.ndim for value, var in pairs if isinstance(value, int) and value in transposed}
    return node.name != "transpose" and any(getattr(var.aval, "ndim", None) in ranks for var in node.equation.outvars)


def with_regions(nodes: Sequence[Node], results: Sequence[Name]) -> list[Node]:
    """A region takes the place of the node of its first output. Nodes that nothing needs any more stay, dead."""
    graph = _Graph(nodes, results)
    cones = {value: graph.cone(value) for value in graph.places if value in graph.needed}
    cones = {v: cone for v, cone in cones.items() if _is_storable(graph.maker(v).aval)}
    readers: dict[int, list[int]] = defaultdict(list)
    for value, cone in cones.items():
        for source in graph.whole_inputs(cone):
            readers[source].append(value)

    def following(source: int, position: int) -> list[int]:
        start = bisect.bisect(readers[source], position, key=graph.positions.__getitem__)
        return readers[source][start : start + _NEIGHBOURS]

    placed: list[Node | None] = list(nodes)
    done: set[int] = set()
    for first, cone in cones.items():
        if first in done:
            continue
        position, outputs, values = graph.positions[first], [first], cone
        for other in sorted({v for x in (first, *graph.whole_inputs(cone)) for v in following(x, position)} - done):
            if len(outputs) == _MOST_RESULTS:
                break
            joined = values | cones[other]
            is_ready = all(v in done or graph.positions.get(v, -1) < position for v, _ in graph.inputs(joined))
            if is_ready and graph.places[other].sizes == graph.places[first].sizes and len(joined) <= 2 * _MOST_NODES:
                outputs, values = [*outputs, other], joined
        if (region := _region(graph, values, outputs)) and _pays(graph, region, values):
            done.update(outputs)
            for value in outputs:
                placed[graph.positions[value]] = None
            placed[position] = region
    return [node for node in placed if node is not None]


def _is_storable(aval: Any) -> bool:
    return aval.dtype in dtypes.FLOATS and not aval.weak_type


def _region(graph: _Graph, values: set[int], outputs: Sequence[int]) -> Region | None:
    nodes, inputs = sorted(map(graph.maker, values), key=lambda n: graph.positions[n.outputs[0]]), graph.inputs(values)
    translator, registers = Translator(), dict[int, Argument]()
    try:
        for node in nodes:
            place = graph.places[node.outputs[0]]
            arguments = [
                literal(x)
                if isinstance(x, Literal)
                else f"y{inputs.index((x, read))}"
                if (x, read) in inputs
                else registers[x]
                for x, read in zip(node.inputs, place.reads, strict=True)
            ]
            if node.name in _RESHAPING or place.is_summed:
                result = arguments[0]
            elif node.name in _REDUCTIONS:
                result = translator.rounded(translator.emit(_REDUCTIONS[node.name], arguments[0]), node.aval.dtype)
            else:
                (result,) = translator.equation(node.equation, arguments)
            registers[node.outputs[0]] = result
        results = tuple(translator.emit("copy", registers[value]) for value in outputs)
    except Untranslatable:  # too long
        return None
    return Region(
        graph.maker(outputs[0]).equation,
        tuple(value for value, _ in inputs),
        tuple(outputs),
        nodes=tuple(nodes),
        sizes=graph.places[outputs[0]].sizes,
        program=tuple(translator.instructions),
        registers=results,
        input_dims=tuple(read for _, read in inputs),
        output_dims=tuple(graph.places[value].dims for value in outputs),
        output_avals=tuple(graph.maker(value).aval for value in outputs),
    )


def _pays(graph: _Graph, region: Region, values: set[int]) -> bool:
    """XLA takes several passes for a reduction, and is slow to broadcast a vector or to compute an `exp`."""
    whole = graph.whole_inputs(values)
    if not whole:
        return False
    if any(node.name in _REDUCTIONS for node in region.nodes):
        return True
    beside = [
        *(graph.maker(v) for v in whole if v in graph.positions),
        *(n for v in region.outputs for n in graph.users[v]),
    ]
    if any(node.name in _MOVING for node in beside):
        return False
    has_vector = any(set(read) - {None} == {len(region.sizes) - 1} for read in region.input_dims)
    return (has_vector and len(region.sizes) > 1) or not _DEAR.isdisjoint(programs.operations(region.program))
