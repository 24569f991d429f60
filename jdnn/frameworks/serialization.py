"""Teaches `flax.serialization` to store `Tensor`s, whether Flax is imported before jdnn or after it."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from jdnn import migrations
from jdnn.core import codec
from jdnn.formats import SERIALIZED
from jdnn.frameworks import states
from jdnn.holders.wrappers import Packed
from jdnn.tensor import LEAVES, Tensor

_FLAX = "flax.serialization"


def register_tensor() -> None:
    if _FLAX in sys.modules:
        register = sys.modules[_FLAX].register_serialization_state
        register(Tensor, _to_state_dict, _from_state_dict, override=True)
        register(Packed, lambda packed: _to_state_dict(packed.tensor), _packed_from_state_dict, override=True)
    elif not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())


def _to_state_dict(t: Tensor) -> dict[str, Any]:
    """The format goes along, as the layout that `prepack` picks depends on the machine."""
    leaves = {name: sys.modules[_FLAX].to_state_dict(leaf) for name, leaf in zip(LEAVES, t.leaves, strict=False)}
    return {"format": codec.dumps(t.format), **leaves}


def _packed_from_state_dict(target: Packed, state: Any) -> Packed:
    if hasattr(state, "shape"):
        return migrations.packed_from_array(state, target)
    return target.holding(states.in_format_of(_from_state_dict(target.tensor, state), target.tensor))


def _from_state_dict(target: Tensor, state: Any) -> Any:
    if migrations.was_left(state, target):
        return state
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


class _AfterImport(importlib.abc.MetaPathFinder):
    """Registers `Tensor` when `flax.serialization` has been imported. Importing it for that would take a second."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(fullname, path, target) if fullname == _FLAX else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _FLAX:
                    register_tensor()

            spec.loader.exec_module = execute_and_register
        return spec
