"""Carries leaves that are no arrays through `jax.jit`, as parts of the pytree's structure."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

_NUMBERS = (int, float, complex)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """The type tells 1 from 1.0 and from True."""

    value: Any
    kind: type


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Flat:
    """An Equinox module, taken apart."""

    leaves: list[Any]
    tree: Any = field(metadata={"static": True})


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
    return found_in(tree, nnx_kinds(), (nnx.State,)) if nnx else []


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
    modules, objects = _equinox_kinds(), nnx_kinds()
    kept = objects if hides_numbers else (*objects, *_NUMBERS)

    def hide(x: Any) -> Any:
        if isinstance(x, modules):
            leaves, structure = jax.tree.flatten(x)
            is_plain = all(map(_is_array, leaves))
            return x if is_plain else _Flat([y if _is_array(y) else _static(y, name) for y in leaves], structure)
        return x if _is_array(x) or isinstance(x, kept) else _static(x, name)

    whole = (*modules, *objects)
    leaves, structure = jax.tree.flatten(tree, (lambda x: isinstance(x, whole)) if whole else None)
    new = list(map(hide, leaves))
    return tree if all(x is y for x, y in zip(new, leaves, strict=True)) else jax.tree.unflatten(structure, new)


def shown(tree: Any) -> Any:
    """The inverse of `hidden`."""
    whole = (_Flat, _Static, *nnx_kinds())

    def show(x: Any) -> Any:
        if isinstance(x, _Flat):
            return x.tree.unflatten(map(show, x.leaves))
        return x.value if isinstance(x, _Static) else x

    return jax.tree.map(show, tree, is_leaf=lambda x: isinstance(x, whole))


def _is_array(x: Any) -> bool:
    """Outlines and references count. NumPy's strings and scalar types do not."""
    if isinstance(x, jax.Array):
        return True
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type | np.character)


def _static(x: Any, name: str) -> _Static:
    try:
        hash(x)
    except TypeError:
        needed = "must be an array, a number or hashable, as it is then static"
        raise TypeError(f"each leaf of {name} {needed}, got a {type(x).__name__}") from None
    return _Static(x, type(x))
