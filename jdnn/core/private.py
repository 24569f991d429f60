"""Every use of what JAX does not make public. Each has a test, which shows when a new JAX has changed it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax


class Producer(NamedTuple):
    """An equation that is being traced: the name of its primitive, its parameters and its operands."""

    name: str
    params: Mapping[str, Any]
    inputs: Sequence[Any]


def producer(x: Any) -> Producer | None:
    """The equation that made `x`, if `x` is being traced to a jaxpr and is neither an argument nor a constant."""
    equation = getattr(x, "parent", None) if isinstance(x, jax.core.Tracer) else None
    inputs = getattr(equation, "in_tracers", None)
    return None if equation is None or inputs is None else Producer(equation.primitive.name, equation.params, inputs)
