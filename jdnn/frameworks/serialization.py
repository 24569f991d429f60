"""Teaches `flax.serialization` to store `Tensor`s, whether Flax is imported before jdnn or after it."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import jax

from jdnn.core import codec
from jdnn.formats import SERIALIZED
from jdnn.frameworks import states
from jdnn.tensor import LEAVES, Tensor

T = TypeVar("T")

_FLAX = "flax.serialization"


def register_tensor() -> None:
    _register(Tensor, _to_state_dict, _from_state_dict)


def register_static(cls: type[T]) -> type[T]:
    """Makes `cls` a pytree without leaves, of which Flax stores nothing."""
    _register(cls, lambda _: {}, lambda target, _: target)
    return jax.tree_util.register_static(cls)  # type: ignore[type-var]


def _to_state_dict(t: Tensor) -> dict[str, Any]:
    """The format goes along, as the layout that `prepack` picks depends on the machine."""
    leaves = {name: sys.modules[_FLAX].to_state_dict(leaf) for name, leaf in zip(LEAVES, t.leaves, strict=False)}
    return {"format": codec.dumps(t.format), **leaves}


def _from_state_dict(target: Tensor, state: Any) -> Tensor:
    flax = sys.modules[_FLAX]
    name = f"the value at {flax.current_path()}"
    try:
        format = codec.loads(state["format"], SERIALIZED)
        leaves = [
            flax.from_state_dict(own, state[leaf], leaf) for leaf, own in zip(LEAVES, target.leaves, strict=False)
        ]
    except (IndexError, KeyError, TypeError, ValueError):
        raise ValueError(f"{name} must be a Tensor, as in the target, got {states.outline(state)}") from None
    saved = Tensor(*leaves, format=format)
    has_arrays = hasattr(target.data, "dtype")  # an optimizer's state may have placeholders
    return states.like(saved, target, name) if has_arrays else Tensor(*leaves, format=target.format)


def _register(cls: type, to_state_dict: Callable[..., Any], from_state_dict: Callable[..., Any]) -> None:
    if _FLAX in sys.modules:
        sys.modules[_FLAX].register_serialization_state(cls, to_state_dict, from_state_dict, override=True)
    else:
        _WAITING.handlers.append((cls, to_state_dict, from_state_dict))
        if _WAITING not in sys.meta_path:
            sys.meta_path.insert(0, _WAITING)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Registers its handlers when `flax.serialization` has been imported. Importing it for them would take a second."""

    def __init__(self) -> None:
        self.handlers: list[tuple[Any, ...]] = []

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(fullname, path, target) if fullname == _FLAX else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                for handler in self.handlers if module.__name__ == _FLAX else ():
                    _register(*handler)

            spec.loader.exec_module = execute_and_register
        return spec


_WAITING = _AfterImport()
