"""All that exists only so that data stored by an earlier jdnn opens. Nothing here is for programs to import.

A pickle names each class and function by the module that held it at the time. When one moves, add it to `MOVED`.
Files of `jdnn.save` and of `jax.export` name no module, and their later formats only add to the earlier ones.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "jdnn.epilogue": "jdnn.core.epilogue",
    "jdnn.quantization": "jdnn.ops.quantization",
    "jdnn.serialization": "jdnn.checkpoints.serialization",
    "jdnn.settings": "jdnn.core.settings",
    "jdnn.sharding": "jdnn.primitives.sharding",
}
"""From ``old.module`` to ``new.module``, or from ``old.module:Name`` to ``new.module:Name``, which goes first."""


def install() -> None:
    """Call it once jdnn's modules are imported. One that is imported later and has lost a name needs `forwarding`."""
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.append(_Importer())
    for name in _former_modules() & sys.modules.keys():
        vars(sys.modules[name]).setdefault("__getattr__", forwarding(name))


def forwarding(module: str) -> Callable[[str], Any]:
    """The ``__getattr__`` of a `module` from which names have moved."""

    def moved(name: str) -> Any:
        place = MOVED.get(f"{module}:{name}") or MOVED.get(module)
        if place is None or name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        new_module, _, new_name = place.partition(":")
        return getattr(importlib.import_module(new_module), new_name or name)

    return moved


def _former_modules() -> set[str]:
    return {place.partition(":")[0] for place in MOVED}


class _Importer:
    """Stands in for the modules of `MOVED` that are gone, and for their packages. Python asks it last."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        is_former = any(f"{module}.".startswith(f"{name}.") for module in _former_modules())
        return ModuleSpec(name, loader, is_package=True) if is_former and "." in name else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarding(module.__name__)
