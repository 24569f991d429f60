"""Carries leaves that are no arrays through `jax.jit`, as parts of the pytree's structure."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_NUMBERS = (int, float, complex)
_ARRAYS: set[type] = set()
"""The classes that have been found to be arrays. A look-up here is several times quicker than `isinstance`."""


@jax.tree_util.register_pytree_node_class
class _Hidden:
    """A leaf or an Equinox module, taken apart.

    Attributes:
        rest: Its structure, and for each leaf None or its value and its type, which tells 1 from 1.0 and from True.
    """

    __slots__ = ("arrays", "rest")

    def __init__(self, arrays: Sequence[Any], rest: tuple[Any, tuple[Any, ...]]) -> None:
        self.arrays, self.rest = arrays, rest

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.arrays, self.rest

    @classmethod
    def tree_unflatten(cls, rest: Any, arrays: Any) -> _Hidden:
        return cls(arrays, rest)

    def shown(self) -> Any:
        (structure, others), arrays = self.rest, iter(self.arrays)
        return structure.unflatten([next(arrays) if other is None else other[0] for other in others])


def nnx_kinds() -> tuple[type, ...]:
    """The classes of NNX objects, of which there are none until someone has imported it."""
    nnx = sys.modules.get("flax.nnx")
    return (nnx.Pytree, nnx.Variable) if nnx else ()


def _equinox_kinds() -> tuple[type, ...]:
    eqx = sys.modules.get("equinox")
    return (eqx.Module,) if eqx else ()


def found_in(tree: Any, kinds: tuple[type, ...], opaque: tuple[type, ...] = ()) -> list[Any]:
    """The outermost nodes of these `kinds`, but for those inside the `opaque` ones."""
    nodes = jax.tree.leaves(tree, lambda x: isinstance(x, (kinds, opaque))) if kinds else []
    return [x for x in nodes if isinstance(x, kinds)]


def nnx_objects(tree: Any) -> list[Any]:
    """A `State` is none, nor is what it holds: it is how a model goes through `jax.jit` and stays as it was."""
    nnx = sys.modules.get("flax.nnx")
    return found_in(tree, nnx_kinds(), (nnx.State, _Hidden)) if nnx else []


def equinox_modules(tree: Any) -> list[Any]:
    return found_in(tree, _equinox_kinds())


def is_model(x: Any) -> bool:
    """Whether it is an NNX object, or an Equinox module with arrays."""
    return isinstance(x, nnx_kinds()) or (isinstance(x, _equinox_kinds()) and any(map(_is_array, jax.tree.leaves(x))))


def has_traced_a_number(tree: Any) -> bool:
    """Whether an Equinox module holds a tracer that may have been a Python number."""
    types = (jax.typeof(x) for x in jax.tree.leaves(equinox_modules(tree)) if isinstance(x, jax.Array))
    return any(not own.shape and (own.weak_type or own.dtype == np.bool_) for own in types)


def hidden(tree: Any, name: str, hides_numbers: bool = False) -> Any:
    """`tree` with only arrays and numbers as leaves; itself if it has no others.

    An Equinox module's numbers, such as a dropout's rate, are hidden in any case, as its code branches on them.
    """
    if type(tree) in _ARRAYS:
        return tree
    modules, objects = _equinox_kinds(), nnx_kinds()
    kept, whole = objects if hides_numbers else (*objects, *_NUMBERS), (*modules, *objects)

    def hide(x: Any) -> Any:
        return x if type(x) in _ARRAYS or isinstance(x, kept) else _taken_apart(x, name)

    if isinstance(tree, whole):
        return hide(tree)
    leaves, structure = jax.tree.flatten(tree, (lambda x: isinstance(x, whole)) if whole else None)
    new = list(map(hide, leaves))
    return tree if all(map(operator.is_, new, leaves)) else jax.tree.unflatten(structure, new)


def _taken_apart(x: Any, name: str) -> Any:
    leaves, structure = jax.tree.flatten(x)
    others = tuple([None if type(y) in _ARRAYS or _is_array(y) else (y, type(y)) for y in leaves])
    if not any(others):
        return x
    try:
        hash(others)
    except TypeError as error:
        raise TypeError(f"each leaf of {name} must be an array, a number or hashable, got an {error}") from None
    return _Hidden([y for y, other in zip(leaves, others, strict=True) if other is None], (structure, others))


def shown(tree: Any) -> Any:
    """The inverse of `hidden`."""
    if type(tree) in _ARRAYS:
        return tree
    whole = (_Hidden, *nnx_kinds())
    return jax.tree.map(lambda x: x.shown() if type(x) is _Hidden else x, tree, is_leaf=lambda x: isinstance(x, whole))


def _is_array(x: Any) -> bool:
    """Outlines and references count. NumPy's strings and scalar types do not."""
    is_array = isinstance(x, jax.core.Tracer) or (hasattr(x, "shape") and hasattr(x, "dtype"))
    if is_array := is_array and not isinstance(x, type | np.character):
        _ARRAYS.add(type(x))
    return is_array
