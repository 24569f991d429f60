"""Spares a call outside `jax.jit` the checking and describing of arguments that it has seen before."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jdnn.core import slices
from jdnn.layouts import Layout

P = ParamSpec("P")
R = TypeVar("R")

_CONSTANTS = (str, int, type, np.dtype, Layout)


def cached(*operands: str, reads_zero_points: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Sends a call through `jax.jit` if its `operands` hold only concrete JAX arrays and the rest are plain constants.

    Any other call runs as it is: tracing would slice a layer of a stack, convert NumPy's arrays unchecked, and hide
    the value of a zero point. That of an operand matters only to a function that `reads_zero_points`.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        names = tuple(inspect.signature(function).parameters)
        compiled = jax.jit(function, static_argnames=[name for name in names if name not in operands], inline=True)

        def is_plain(name: str, value: Any) -> bool:
            if name not in operands:
                return value is None or (isinstance(value, _CONSTANTS) and not name.endswith("zero_point"))
            if slices.are_unread(getattr(value, "held", (None,))) or (
                reads_zero_points and getattr(value, "is_quantized", False)
            ):
                return False
            return all(map(_is_concrete, jax.tree_util.tree_leaves(value)))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            plain = all(map(is_plain, names, args)) and all(map(is_plain, kwargs, kwargs.values()))
            return (compiled if plain else function)(*args, **kwargs)

        return call

    return decorate


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
