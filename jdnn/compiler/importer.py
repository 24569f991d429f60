"""From a jaxpr to nodes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jdnn import explanation
from jdnn.compiler.graph import ALIAS, Graph, Literal, Node, Value
from jdnn.core import parameters, private
from jdnn.core.translation import ELEMENTWISE

_graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()


def opened(jaxpr: Any) -> Any:
    """The jaxpr inside a closed one. From JAX 0.11 on they are the same."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_jaxs_own(jaxpr: Any) -> bool:
    """Whether it is the trace of a function of JAX's, such as `jnp.where`."""
    return _is_in_jax(opened(jaxpr).debug_info.func_filename)


@functools.cache
def _is_in_jax(filename: str | None) -> bool:
    return Path(filename or "").is_relative_to(Path(jax.__file__).parent)


def bodies_of(node: Node) -> list[Any]:
    """The jaxprs among its parameters, each with its constants."""
    values = (x for value in node.params.values() for x in (value if isinstance(value, tuple) else [value]))
    return [x for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def scan_counts(node: Node) -> tuple[int, int]:
    """How many inputs of a `scan` are constants, and how many the carry. JAX 0.11 has a tree."""
    if "ft_in" in node.params:
        consts, carry = node.params["ft_in"].unpack()[:2]
        return len(consts), len(carry)
    return node.params["num_consts"], node.params["num_carry"]


def graph_of(jaxpr: Any) -> Graph:
    """A jaxpr, open or closed, without its dead equations."""
    if (graph := _graphs.get(jaxpr)) is None:
        inputs, constants = tuple(Value(var.aval) for var in opened(jaxpr).invars), dict[Value, Any]()
        nodes, results = nodes_of(jaxpr, inputs, constants)
        graph = _graphs[jaxpr] = Graph(inputs, (), tuple(results), constants).with_nodes(nodes)
    return graph


def nodes_of(
    jaxpr: Any,
    arguments: Sequence[Value],
    constants: dict[Value, Any],
    caller: Node | None = None,
    outputs: Sequence[Value | None] = (),
    replaces: str | None = None,
) -> tuple[list[Node], list[Value]]:
    """The nodes and the results of a call of `jaxpr`. Its constants are added to `constants`.

    Args:
        caller: The node in whose place they go. They take its names, and its line unless they have one of the user's.
        outputs: The values that the results are to be, where that matters.
        replaces: See `Node`.
    """
    inner = opened(jaxpr)
    values: dict[Any, Value] = dict(zip(inner.invars, arguments, strict=True))
    wanted = {var: value for var, value in zip(inner.outvars, outputs, strict=False) if isinstance(var, core.Var)}
    has_own_lines = replaces is None and not is_jaxs_own(inner)

    def constant(aval: Any, data: Any) -> Value:
        constants[value := Value(aval)] = data
        return value

    def read(atom: Any) -> Value:
        if not isinstance(atom, core.Literal):
            return values[atom]
        return constant(atom.aval, atom.val) if np.ndim(atom.val) else Literal(atom.aval, atom.val)

    for var, data in zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True):
        values[var] = constant(var.aval, data)
    nodes = []
    for e in inner.eqns:
        inputs, source = tuple(map(read, e.invars)), e.source_info
        if explanation.is_stale_note(e):
            values[e.outvars[0]] = inputs[0]
            continue
        if caller is not None and caller.source is not None:
            names = caller.source.name_stack + source.name_stack
            source = (source if has_own_lines else caller.source).replace(name_stack=names)
        made = tuple(wanted.get(var) or Value(var.aval) for var in e.outvars)
        values.update(zip(e.outvars, made, strict=True))
        nodes.append(Node(_name(e), e.primitive, e.params, inputs, made, source, e.ctx, e.effects, replaces))
    results = list(map(read, inner.outvars))
    for position, output in enumerate(outputs):
        if output is not None and results[position] is not output:
            nodes.append(ALIAS.node([results[position]], output, caller))
            results[position] = output
    return nodes, results


def _name(equation: Any) -> str:
    name = equation.primitive.name
    is_matched = name in parameters.KNOWN or name in ELEMENTWISE
    unknown = (parameters.unknown(name, equation.params) if is_matched else None) or private.placement(equation)
    return name if unknown is None else f"{name} with {unknown}"
