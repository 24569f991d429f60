"""All that exists only so that data stored by an earlier jdnn opens. Nothing here is for programs to import.

A pickle names each class and function by the module that held it at the time. When one moves, add it to `MOVED`.
Files of `jdnn.save` and of `jax.export` name no module, and their later formats only add to the earlier ones.
"""

from __future__ import annotations

import importlib
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jdnn.core import dtypes, storage
from jdnn.formats import Format, Grouping
from jdnn.layouts import Layout, Shape
from jdnn.tensor import Tensor, logical_values, settled_format, spread_leaves, unpack

MOVED = {
    "jdnn.epilogue": "jdnn.core.epilogue",
    "jdnn.frameworks.folding:Folding": "jdnn.migrations:Folding",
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


# Up to 52e3d9a the frameworks' `convert` packed float weights too, and held an NNX kernel of any rank as matrices.


@dataclass(frozen=True)
class Folding:
    """How a kernel of `shape` became ``[*batch, K, N]``: K was its axes `rows`, and N its `columns`."""

    shape: Shape
    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @staticmethod
    def of(layer: Any) -> Folding | None:
        """That of an `nnx.LinearGeneral`, an `nnx.Einsum` or an `nnx.Conv`."""
        if hasattr(layer, "einsum_str"):
            shape, (lhs, rhs, out) = tuple(layer.kernel_shape), re.split(",|->", layer.einsum_str)
            labels = rhs.replace("...", "." * (len(shape) - len(rhs.replace("...", ""))))
            kinds = [(label in lhs) * (1 + (label not in out)) or 3 for label in labels]
        elif hasattr(layer, "batch_axis"):
            parts = layer.batch_axis.values(), layer.in_features, layer.out_features
            shape, kinds = (*parts[0], *parts[1], *parts[2]), [i for i, part in enumerate(parts, 1) for _ in part]
        elif hasattr(layer, "kernel_shape"):
            shape, kinds = tuple(layer.kernel_shape), [2] * (len(layer.kernel_shape) - 1) + [3]
        else:
            return None
        return Folding(shape, *(tuple(a for a, own in enumerate(kinds) if own == kind) for kind in (1, 2, 3)))

    def extents(self, axes: Sequence[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def fits(self, t: Tensor) -> bool:
        folded = (*self.extents(self.batch), *(math.prod(self.extents(axes)) for axes in (self.rows, self.columns)))
        return t.shape[-len(folded) :] == folded

    def unfold(self, t: Tensor) -> Tensor:
        """The same codes and scales in the kernel's shape. The blocks move to the last axis of each kind."""
        depth, order = t.ndim - 2 - len(self.batch), (*self.batch, *self.rows, *self.columns)
        parts = [*((a - depth,) for a in range(depth)), *((a,) for a in self.batch), self.rows, self.columns]
        shape = (*t.shape[:depth], *self.shape)

        def unfolded(x: Any) -> Any:
            x = jax.numpy.broadcast_to(x, t.shape).reshape(*t.shape[:depth], *self.extents(order))
            return x.transpose(*range(depth), *(depth + np.argsort(order)).tolist())

        outer = tuple(depth + a for own in t.layout.outer for a in parts[own])
        blocks = tuple((depth + parts[own][-1], size) for own, size in t.layout.blocks if parts[own])
        layout, leaves = Layout(outer, blocks), []
        groupings: list[Any] = []
        for name, groups in zip(("scale", "zero_point"), t.groups, strict=True):
            sizes = groups and self._group_sizes(groups[-2])
            firsts = (..., *(slice(1) if size == storage.WHOLE else slice(None, None, size) for size in sizes or ()))
            groupings.append(sizes and Grouping(sizes))
            leaves.append(sizes and unfolded(spread_leaves(t)[name])[firsts])
        format = Format.of(shape, layout, t.dtype, groupings[0], groupings[1], t.activations)
        return Tensor(storage.store(unfolded(logical_values(t)), layout, t.dtype), *leaves, format=format)

    def _group_sizes(self, size: int) -> tuple[int, ...]:
        """Along each axis, for groups of `size` along K. They are divided if no block of the kernel is such a group."""
        extents, sizes = self.extents(self.rows), dict.fromkeys(self.rows, 1)
        runs = size // extents[-1]
        if not 0 < size < math.prod(extents):
            sizes = dict.fromkeys(self.rows, storage.WHOLE)
        elif runs > 1 and size % extents[-1] == 0 and (len(extents) == 2 or extents[-2] % runs == 0):
            sizes |= {self.rows[-2]: runs, self.rows[-1]: storage.WHOLE}
        else:
            sizes[self.rows[-1]] = size if math.prod(extents[:-1]) == 1 else math.gcd(size, extents[-1])
        return tuple(sizes.get(axis, 1) for axis in range(len(self.shape)))


def unfolded_weights(saved: Any, layer: Any) -> Any:
    """A value from the state of a model, in the shape that its `layer` has. Later states name each logical type."""
    is_old = isinstance(saved, Tensor) and saved.format.logical is None and saved.format.coding is None
    folding = Folding.of(layer) if is_old else None
    return folding.unfold(saved) if folding and folding.fits(saved) else saved


def may_be_folded(saved: Tensor, target: Tensor) -> bool:
    """Whether only `unfolded_weights`, which is told the layer, can make `saved` fit `target`."""
    is_old = saved.format.logical is None and target.format.logical is not None
    return is_old and saved.size == target.size and (saved.shape, saved.groups) != (target.shape, target.groups)


def _converted(t: Tensor, original: Any) -> tuple[Any, Format | None]:
    """What a layer now holds in the place of `t`, which was of type `original`, and the format of a plain array."""
    logical = np.dtype(original).name
    if t.is_quantized or t.dtype in dtypes.CODES:
        return Tensor(*t.leaves, format=replace(settled_format(t), logical=logical)), None
    values = t.data if t.layout.is_plain else unpack(t)
    return values, Format(activations=t.activations, logical=logical).with_types([values])


def nnx_layer(layer: Any, may_be_plain: bool) -> tuple[tuple[str, Format], ...] | None:
    """Updates an unpickled layer of `jdnn.nnx`. Returns the formats of its float weights; None if it is unconverted."""
    name = "kernel" if hasattr(layer, "kernel") else "embedding"
    variable = getattr(layer, name)
    held, metadata = variable.get_raw_value(), variable.get_metadata()
    vars(layer).pop("folding", None)
    if "jdnn_format" in metadata:
        held = Tensor(held, format=metadata["jdnn_format"])
        for key in {"jdnn_format", "jdnn_folding"} & metadata.keys():
            variable.del_metadata(key)
    elif not isinstance(held, Tensor):  # a layer that is tied to this one may have updated the variable
        if may_be_plain and held.dtype == layer.param_dtype:
            return None
        held = Tensor(held, format=Format(logical=held.dtype.name))
    value, format = _converted(unfolded_weights(held, layer), layer.param_dtype)
    variable.set_raw_value(value)
    return () if format is None else ((name, format),)


def equinox_layer(layer: Any) -> tuple[tuple[str, Format], ...] | None:
    """The same for `jdnn.equinox`. The layer may be a part of an optimizer's state, with anything for its weights."""
    attributes = vars(layer)
    if (original := attributes.pop("original_dtype", None)) is None:
        return None
    weight, logical = attributes["weight"], np.dtype(original).name
    if hasattr(type(weight), "tensor"):
        bits = weight.bits.tensor
        vars(weight)["bits"] = type(weight.bits)(Tensor(*bits.leaves, format=replace(bits.format, logical=logical)))
        return ()
    if isinstance(weight, Tensor) and hasattr(weight.data, "dtype"):
        attributes["weight"], format = _converted(weight, original)
        return () if format is None else (("weight", format),)
    return (("weight", Format(logical=logical).with_types([weight])),)


class LogicalState:
    """Wrapped the state of `jdnn.optax.logical` for an NNX model. It unpickles as what it wrapped."""

    def __new__(cls, inner_state: Any, packings: Any) -> Any:
        return inner_state


class Dropped:
    """What only a `LogicalState` held."""

    def __new__(cls, *fields: Any) -> Any:
        return object.__new__(cls)


def without_logical_state(saved: Any, children: dict[Any, Any]) -> Any:
    """A node of a file, for a target with these `children`."""
    is_wrapped = isinstance(saved, dict) and saved.keys() - {"packings"} == {"inner_state"}
    return saved["inner_state"] if is_wrapped and not saved.keys() <= children.keys() else saved
