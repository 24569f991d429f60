"""Finds the elementwise equations after a product that can be its epilogue."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from jdnn.core import dtypes, programs
from jdnn.core.programs import RUNNING, Argument, Program
from jdnn.core.translation import Translator, Untranslatable, literal
from jdnn.layouts import Shape
from jdnn.rewrite.arrangements import REARRANGING, Arrangement

Name = int | Literal
"""A value: its number, or a literal."""

_MAX_OPERATIONS = 64
_MAX_OPERANDS = 12
_MAX_WHOLE_OPERANDS = 3
"""Operands as large as the result must be stored for the kernel, where XLA might have computed them on the way."""
OPERAND_TYPES = (*dtypes.FLOATS, dtypes.BOOL, dtypes.S32, dtypes.S8, dtypes.U8, dtypes.E4M3, dtypes.E5M2)
_SHARED = "a value that is also needed elsewhere"


@dataclass(eq=False)
class Node:
    """An equation, with its values numbered across the calls that were inlined.

    A node that has a `chain` also takes the chain's inputs, after its own, and gives the chain's result.
    `from_images` says of each input whether it is computed from the result of a convolution.
    """

    equation: Any
    inputs: tuple[Name, ...]
    outputs: tuple[int, ...]
    chain: Chain | None = None
    is_repeated: bool = False
    from_images: tuple[bool, ...] = ()

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def has_several_results(self) -> bool:
        return self.equation.primitive.multiple_results

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def aval(self) -> Any:
        return self.equation.outvars[0].aval


class Operand(NamedTuple):
    """An input of a chain.

    Attributes:
        shape: Its shape before any broadcast, with the rank of the chain where it joins.
        stage: The count of rearrangements before it joins.
    """

    value: int
    shape: Shape
    stage: int


@dataclass(frozen=True)
class Chain:
    """An epilogue, both as a program and as the equations that it stands for.

    Attributes:
        start: The product's own result.
        nodes: The equations from there to the chain's result, with the broadcasts of its operands.
        rearrangements: The equations among them that only transpose or reshape.
        program: From the sum before it is rounded, to the result before it is rounded. Empty if that is all.
        has_rules: Whether any equation has a derivative rule of its own.
        end: Why it goes no further.
    """

    start: int
    nodes: tuple[Node, ...] = ()
    operands: tuple[Operand, ...] = ()
    rearrangements: tuple[Any, ...] = ()
    program: Program = ()
    has_rules: bool = False
    end: str = ""


@dataclass
class Graph:
    """Nodes in order, and where each value is made and used. The results count as used after the last node."""

    nodes: Sequence[Node]
    makers: Mapping[int, Node]
    users: Mapping[int, Sequence[int]]
    claimed: set[int] = field(default_factory=set)


class _Growth:
    """A chain in the making. Each value in it has a register, and the stage of the arrangement that it has."""

    def __init__(self, graph: Graph, product: Node) -> None:
        self.graph, self.translator = graph, Translator()
        self.nodes: list[Node] = []
        self.operands: list[Operand] = []
        self.rearrangements: list[Any] = []
        self.operations = 0
        self.arrangement, self.aval = Arrangement.of(product.aval.shape), product.aval
        running = self.translator.rounded(RUNNING, product.aval.dtype) if _is_float(product.aval) else RUNNING
        self.registers: dict[int, Argument] = {product.outputs[0]: running}

    def add(self, node: Node) -> None:
        if len(node.outputs) != 1 or node.equation.effects:
            raise Untranslatable(f"{node.name}, which is not elementwise")
        if node.name in REARRANGING:
            self._rearrange(node)
        else:
            self._compute(node)
        self.nodes.append(node)

    def _rearrange(self, node: Node) -> None:
        if (arrangement := self.arrangement.after(node.equation)) is None or node.inputs[0] not in self.registers:
            raise Untranslatable(f"{node.name}, which is more than a view")
        # Values from before are in another arrangement, so the chain must be down to this one.
        self.registers = {node.outputs[0]: self.registers[node.inputs[0]]}
        self.arrangement, self.aval = arrangement, node.aval
        self.rearrangements.append(node.equation)

    def _compute(self, node: Node) -> None:
        if getattr(node.aval, "shape", None) != self.aval.shape:
            raise Untranslatable(f"{node.name}, whose result has another shape")
        operands = len(self.operands)
        arguments = [self._argument(node.name, *pair) for pair in zip(node.inputs, node.equation.invars, strict=True)]
        before = len(self.translator.instructions)
        (result,) = self.translator.equation(node.equation, arguments)
        added = tuple(self.translator.instructions[before:])
        self.operations += len(programs.operations(added))
        if operation := programs.beyond_kernels(added):
            raise Untranslatable(f"{operation}, which no kernel has")
        if not _placed_alike(node.aval, self.aval):
            raise Untranslatable(f"{node.name}, whose result has another sharding")
        if node.aval.dtype in dtypes.WIDE or self.translator.is_wide:
            raise Untranslatable(f"{node.name} of {node.aval.dtype if node.aval.dtype in dtypes.WIDE else 'float64'}")
        if (len(self.operands) > operands and self._has_too_many_operands()) or self.operations > _MAX_OPERATIONS:
            raise Untranslatable(f"{node.name}, with which it would have too many operations or operands")
        self.registers[node.outputs[0]] = result

    def _has_too_many_operands(self) -> bool:
        is_row = sum(n != 1 for n in self.aval.shape) <= 1  # where even a bias is as large as the result
        whole = 0 if is_row else sum(operand.shape == self.aval.shape for operand in self.operands)
        return len(self.operands) > _MAX_OPERANDS or whole > _MAX_WHOLE_OPERANDS

    def _argument(self, name: str, value: Name, var: Any) -> Argument:
        if isinstance(value, Literal):
            return literal(value)
        if value in self.registers:
            return self.registers[value]
        aval, full = var.aval, self.aval.shape
        if not isinstance(aval, jax.core.ShapedArray) or aval.dtype not in OPERAND_TYPES:
            raise Untranslatable(f"{name} with an operand of {getattr(aval, 'dtype', aval)}")
        shape = (1,) * (len(full) - aval.ndim) + aval.shape
        if len(shape) > len(full) or any(n not in (1, m) for n, m in zip(shape, full, strict=True)):
            raise Untranslatable(f"{name}, which is not elementwise")
        places, broadcasts = list(range(len(full) - aval.ndim, len(full))), []
        while (maker := self.graph.makers.get(value)) and _is_plain_broadcast(maker):
            places = [places[axis] for axis in maker.params["broadcast_dimensions"]]
            lengths = dict(zip(places, maker.equation.invars[0].aval.shape, strict=True))
            shape, value = tuple(lengths.get(axis, 1) for axis in range(len(full))), maker.inputs[0]
            broadcasts.append(maker)
            if isinstance(value, Literal):
                self.nodes += broadcasts[::-1]
                return literal(value)
        self.nodes += broadcasts[::-1]
        if (operand := Operand(value, shape, len(self.rearrangements))) not in self.operands:
            self.operands.append(operand)
        return f"y{self.operands.index(operand)}"


def _is_float(aval: Any) -> bool:
    return aval.dtype in dtypes.FLOATS and not aval.weak_type


def _placed_alike(x: Any, y: Any) -> bool:
    return x is y or (x.sharding.spec == y.sharding.spec and x.manual_axis_type == y.manual_axis_type)


def _is_plain_broadcast(node: Node) -> bool:
    if node.name != "broadcast_in_dim" or len(node.inputs) != 1:
        return False
    return list(node.params["broadcast_dimensions"]) == sorted(node.params["broadcast_dimensions"])


def chain_after(graph: Graph, product: Node) -> tuple[Chain, list[int]]:
    """The longest chain from which only the last value is needed elsewhere, and the positions of its nodes.

    The users of the chain's values are taken in order, up to the first that cannot join.
    """
    (start,) = product.outputs
    growth, waiting = _Growth(graph, product), list(graph.users[start])
    taken: list[int] = []
    best, end = (0, 0, 0, 0, growth.registers[start], False), ""
    reached = {start}
    while waiting and product.aval.dtype in (*dtypes.FLOATS, dtypes.S32):
        position = heapq.heappop(waiting)
        if taken and position == taken[-1]:
            continue
        try:
            if position == len(graph.nodes):
                raise Untranslatable("")
            if position in graph.claimed:
                raise Untranslatable(f"{graph.nodes[position].name}, which is fused with another product")
            node = graph.nodes[position]
            if any(isinstance(v, int) and v in reached and v not in growth.registers for v in node.inputs):
                raise Untranslatable(_SHARED)
            growth.add(node)
        except Untranslatable as error:
            end = _ending(graph, taken[best[0] :], position, waiting, str(error))
            break
        taken.append(position)
        reached.add(node.outputs[0])
        if all(other == position for other in waiting) and _is_float(node.aval):
            counts = len(taken), len(growth.nodes), len(growth.operands), len(growth.rearrangements)
            best = (*counts, growth.registers[node.outputs[0]], bool(growth.translator.rules))
        for user in graph.users[node.outputs[0]]:
            heapq.heappush(waiting, user)

    count, nodes, operands, rearrangements, result, has_rules = best
    dtype = (graph.nodes[taken[count - 1]] if count else product).aval.dtype
    program = _unrounded(growth.translator.program(result), dtype)
    parts = growth.nodes[:nodes], growth.operands[:operands], growth.rearrangements[:rearrangements]
    return Chain(start, tuple(parts[0]), tuple(parts[1]), tuple(parts[2]), program, has_rules, end), taken[:count]


def _ending(graph: Graph, given_up: Sequence[int], position: int, waiting: Sequence[int], obstacle: str) -> str:
    """Why a chain ends, when the node at `position` cannot join and those `given_up` could have."""
    if not given_up:
        return obstacle
    last = graph.nodes[given_up[-1]]
    if not _is_float(last.aval) and all(other == position for other in waiting):
        return f"{last.name}, whose result is no float"
    return _SHARED


def _unrounded(program: Program, dtype: Any) -> Program:
    """Without a last rounding to `dtype`, which storing the result does."""
    if program[-1] == (dtype.name, len(program) - 2):
        return program[:-1]
    return () if program in (((dtype.name, RUNNING),), (("copy", RUNNING),)) else program
