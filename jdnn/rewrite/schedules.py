"""A jaxpr as a flat list of nodes, in which each product has taken in its epilogue."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from jdnn import explanation
from jdnn.core import settings
from jdnn.kernels.llvm.runtime import host
from jdnn.rewrite.chains import Graph, Name, Node, chain_after

OPERATIONS: set[str] = set()
"""The primitives that jdnn's kernels may take over, each with its epilogue."""

Pattern = Callable[[Sequence[Node], Sequence[Name]], list[Node]]
PATTERNS: list[Pattern] = []
"""What puts one node of a CPU kernel in the place of several, given the nodes and the results."""
LATE_PATTERNS: list[Pattern] = []
"""The same, for what is left when the operations have taken their epilogues."""

_INLINED = 24
"""A jitted function of at most so many equations is inlined if that lets them be fused with its caller's."""

_schedules: weakref.WeakKeyDictionary[Any, dict[Any, Schedule]] = weakref.WeakKeyDictionary()
_has_operations: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Schedule:
    """Values are numbered, the arguments from 0.

    Attributes:
        last_uses: For each node, the values that no later one needs.
        jitted: The function that runs the schedule, once there is one. It is kept so that it is traced once.
    """

    constants: dict[int, Any]
    nodes: list[Node]
    results: list[Name]
    last_uses: list[list[int]] = field(default_factory=list)
    jitted: Callable[..., Any] | None = None


def opened(jaxpr: Any) -> Any:
    """The jaxpr inside a closed one. From JAX 0.11 on they are the same."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def has_operations(jaxpr: Any) -> bool:
    jaxpr = opened(jaxpr)
    if (found := _has_operations.get(jaxpr)) is None:
        found = any(e.primitive.name in OPERATIONS or calls_operations(e) for e in jaxpr.eqns)
        _has_operations[jaxpr] = found
    return found


def calls_operations(equation: Any) -> bool:
    return any(map(has_operations, jaxprs_in_params(equation.params)))


def is_plain_jit(params: dict[str, Any]) -> bool:
    """Whether a `jit` equation says nothing of shardings or of the compiler."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not any(isinstance(s, jax.sharding.Sharding) for s in shardings) and not params["compiler_options_kvs"]


def cached(jaxpr: Any, fuses: bool) -> Schedule:
    known = _schedules.setdefault(jaxpr, {})
    if (key := (fuses, _has_cpu_kernels())) not in known:
        known[key] = schedule(jaxpr, fuses)
    return known[key]


def _has_cpu_kernels() -> bool:
    on_cpu = explanation.target_platform() == "cpu" and settings.resolve(None) in (None, "llvm")
    return on_cpu and host.current() is not None


def schedule(jaxpr: Any, fuses: bool) -> Schedule:
    count = len(opened(jaxpr).invars)
    result = Schedule({}, [], [])
    result.results = _flatten(jaxpr, range(count), result, itertools.count(count))
    result.nodes = _live(result.nodes, result.results)
    if fuses:
        for replaced in (*PATTERNS, _fused, *LATE_PATTERNS) if _has_cpu_kernels() else (_fused,):
            result.nodes = _live(replaced(result.nodes, result.results), result.results)

    _mark_images(result.nodes)
    calls = Counter(id(node.params["jaxpr"]) for node in result.nodes if node.name == "jit")
    seen = set(_numbers(result.results))
    for node in reversed(result.nodes):
        node.is_repeated = node.name == "jit" and calls[id(node.params["jaxpr"])] > 1
        result.last_uses.append([value for value in set(_numbers(node.inputs)) if value not in seen])
        seen.update(result.last_uses[-1])
    result.last_uses.reverse()
    return result


def _mark_images(nodes: Sequence[Node]) -> None:
    derived: set[int] = set()
    for node in nodes:
        node.from_images = tuple(isinstance(value, int) and value in derived for value in node.inputs)
        if node.name == "conv_general_dilated" or any(node.from_images):
            derived.update(node.outputs)


def _numbers(values: Sequence[Name]) -> list[int]:
    return [value for value in values if isinstance(value, int)]


def _flatten(closed: Any, arguments: Sequence[Name], into: Schedule, numbers: Iterator[int]) -> list[Name]:
    jaxpr = opened(closed)
    values: dict[Any, Name] = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[var] = number = next(numbers)
        into.constants[number] = constant

    def read(atoms: Sequence[Any]) -> list[Name]:
        return [atom if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        if _is_inlined(equation):
            outputs: Sequence[Name] = _flatten(equation.params["jaxpr"], read(equation.invars), into, numbers)
        else:
            outputs = own = tuple(next(numbers) for _ in equation.outvars)
            into.nodes.append(Node(equation, tuple(read(equation.invars)), own))
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _is_inlined(equation: Any) -> bool:
    if equation.primitive.name != "jit":
        return False
    equations = opened(equation.params["jaxpr"]).eqns
    hides = len(equation.outvars) > 1 or any(e.primitive.name in (*OPERATIONS, "reduce_sum") for e in equations)
    return len(equations) <= _INLINED and hides and is_plain_jit(equation.params)


def _live(nodes: Sequence[Node], results: Sequence[Name]) -> list[Node]:
    needed, live = set(_numbers(results)), []
    for node in reversed(nodes):
        if node.equation.effects or not needed.isdisjoint(node.outputs):
            needed.update(_numbers(node.inputs))
            live.append(node)
    return live[::-1]


def _fused(nodes: Sequence[Node], results: Sequence[Name]) -> list[Node]:
    """Each product moves to where its chain ends, when all of the chain's operands are there."""
    users = defaultdict(list)
    for position, inputs in enumerate([*(node.inputs for node in nodes), results]):
        for value in set(_numbers(inputs)):
            users[value].append(position)
    graph = Graph(nodes, {value: node for node in nodes for value in node.outputs}, users)
    placed: list[Node | None] = list(nodes)
    for position, node in enumerate(nodes):
        if node.name in OPERATIONS:
            chain, taken = chain_after(graph, node)
            graph.claimed.update(taken)
            last = taken[-1] if taken else position
            for other in (position, *taken):
                placed[other] = None
            inputs = (*node.inputs, *(operand.value for operand in chain.operands))
            placed[last] = Node(node.equation, inputs, nodes[last].outputs, chain)
    return [node for node in placed if node is not None]
