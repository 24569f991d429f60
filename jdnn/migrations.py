"""All that exists only so that data stored by an earlier jdnn opens. Nothing here is for programs to import.

A pickle names each class and function by the module that held it at the time. When one moves, add it to `MOVED`.
Files of `jdnn.save` and of `jax.export` name no module, and their later formats only add to the earlier ones.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from jdnn.core import dtypes
from jdnn.holders.folding import FOLDING, Folding, effective
from jdnn.holders.wrappers import Packed
from jdnn.tensor import Tensor, settled_format

MOVED = {
    "jdnn.epilogue": "jdnn.core.epilogue",
    "jdnn.frameworks.folding": "jdnn.holders.folding",
    "jdnn.optax:LogicalState": "jdnn.migrations:LogicalState",
    "jdnn.optax:Packing": "jdnn.migrations:Dropped",
    "jdnn.optax:Packings": "jdnn.migrations:Dropped",
    "jdnn.quantization": "jdnn.ops.quantization",
    "jdnn.rewrite.accelerate": "jdnn.compiler.accelerate",
    "jdnn.rewrite.convert": "jdnn.conversion.convert",
    "jdnn.serialization": "jdnn.checkpoints.serialization",
    "jdnn.settings": "jdnn.core.settings",
    "jdnn.sharding": "jdnn.primitives.sharding",
    "jdnn.tensor:Layer": "jdnn.stacks:Layer",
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


# Up to 52e3d9a an NNX variable held packed floats as their bare data, Equinox as a bare `Tensor`, and no format of a
# layer's weights named their logical type. Fewer kinds of layer were converted.

_FORMAT = "jdnn_format"

_EITHER = """\
an array for packed weights of shape {shape} must be their values or their data, and a square one could be either.
If it is their values, assign it: `layer.kernel[...] = array`. If it is the data of a layer that an earlier jdnn had
converted, load it into a target without `Packed`s, and then take its leaves:
    is_packed = lambda x: isinstance(x, jdnn.nnx.Packed)
    bare = jax.tree.map(lambda x: x.data if is_packed(x) else x, target, is_leaf=is_packed)
    jax.tree.unflatten(jax.tree.structure(target), jax.tree.leaves(jdnn.load(path, like=bare)))\
"""


def packed_from_array(array: Any, like: Packed) -> Packed:
    """`like` with the weights in an `array` that has no layout. Its shape tells whether it is their data or values."""
    if array.shape != like.data.shape:
        return like.with_values(array.astype(like.data.dtype))
    order = like.tensor.layout.outer
    if like.folding is not None and array.shape == like.shape:
        stack = array.ndim - len(like.folding.shape)
        kernel_axes = (*range(stack), *(stack + axis for axis in like.folding.order))
        order = tuple(kernel_axes[axis] for axis in order) if len(order) == array.ndim else ()
    if array.shape == like.shape and (like.tensor.layout.blocks or order != tuple(range(array.ndim))):
        raise ValueError(_EITHER.format(shape=like.shape))
    return like.with_data(array)


def was_left(saved: Any, like: Any) -> bool:
    """Whether `saved` may be the plain weights of a layer that is converted now, and has `like` for them."""
    like = like.tensor if hasattr(type(like), "tensor") else like  # Equinox's `Frozen`
    is_converted = isinstance(like, Tensor) and like.format.logical is not None
    is_plain = not isinstance(saved, Tensor) and getattr(saved, "dtype", None) in dtypes.FLOATS
    return is_converted and is_plain and np.prod(saved.shape) == like.size


def with_logical_type(t: Tensor, dtype: Any) -> Tensor:
    """`t`, standing for an array of `dtype` unless its format names a type."""
    if t.format.logical is not None or dtype is None or np.dtype(dtype) not in dtypes.FLOATS:
        return t
    format = settled_format(t) if hasattr(t.data, "dtype") else t.format
    return Tensor(*t.leaves, format=replace(format, logical=np.dtype(dtype).name))


def nnx_value(variable: Any) -> Any:
    """What an NNX variable holds, which may come from a pickle."""
    held, metadata = variable.get_raw_value(), variable.get_metadata()
    if _FORMAT not in metadata:
        return held
    return Packed(Tensor(held, format=metadata[_FORMAT]), effective(metadata.get(FOLDING)))


def is_old(variable: Any, frozen: type) -> bool:
    metadata = variable.get_metadata()
    return _FORMAT in metadata or (isinstance(variable, frozen) and FOLDING not in metadata)


def update_nnx_variable(variable: Any, folding: Folding | None, dtype: Any) -> None:
    """Gives a variable that `is_old` what it would hold now, for a layer with that `folding` and parameter type."""
    held = nnx_value(variable)
    if isinstance(held, Packed):
        for key in {_FORMAT, FOLDING} & variable.get_metadata().keys():
            variable.del_metadata(key)
        variable.set_raw_value(Packed(with_logical_type(held.tensor, dtype), folding))
    else:
        variable.set_metadata(**{FOLDING: folding})
        variable.set_raw_value(with_logical_type(held, dtype) if isinstance(held, Tensor) else held)


def update_equinox_layer(layer: Any) -> bool:
    """Updates an unpickled layer, and tells whether it is converted. In an optimizer's state it has any weights."""
    attributes = vars(layer)
    if (original := attributes.pop("original_dtype", None)) is None:
        return False
    weight, logical = attributes["weight"], np.dtype(original).name
    if isinstance(weight, Tensor):
        attributes["weight"] = Packed(with_logical_type(weight, original))
    elif hasattr(type(weight), "tensor"):
        bits = weight.bits.tensor
        vars(weight)["bits"] = weight.bits.holding(Tensor(*bits.leaves, format=replace(bits.format, logical=logical)))
    return True


class LogicalState:
    """The state of `jdnn.optax.logical` for an NNX model had a second field, without arrays."""

    def __new__(cls, inner_state: Any, packings: Any) -> Any:
        return importlib.import_module("jdnn.optax").WrappedState(inner_state)


class Dropped:
    """What only that field held."""

    def __new__(cls, *fields: Any) -> Any:
        return object.__new__(cls)


def without_packings(saved: Any, children: dict[Any, Any]) -> Any:
    """A node of a file, for a target with these `children`."""
    is_state = isinstance(saved, dict) and saved.keys() == {"inner_state", "packings"} and "packings" not in children
    return {"inner_state": saved["inner_state"]} if is_state else saved
