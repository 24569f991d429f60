"""The NNX variables that hold converted weights. Only `jdnn.nnx` imports this module."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jdnn import migrations
from jdnn.holders.dequantizing import Dequantizing
from jdnn.holders.folding import FOLDING, Folding, folded
from jdnn.holders.wrappers import Packed
from jdnn.tensor import Tensor, pack


class Converted(Dequantizing):
    """Each way of giving the variable a value goes through `_fitted`, so that it is read as it was meant."""

    __slots__ = ()

    def _fitted(self: Any, value: Any) -> Any:
        raise NotImplementedError

    def set_raw_value(self: Any, value: Any, **options: Any) -> None:
        nnx.Variable.set_raw_value(self, self._fitted(value), **options)

    def set_value(self: Any, value: Any, **options: Any) -> None:
        # Under a mesh, `nnx.eval_shape` would put one outline in place of the Tensor and all of its leaves.
        if not isinstance(value, jax.ShapeDtypeStruct):
            nnx.Variable.set_value(self, value if options else self._fitted(value), **options)

    def replace(self: Any, *value: Any, **metadata: Any) -> Any:
        return self.copy(*map(self._fitted, value), **metadata)

    def update_from_state(self: Any, other: Any) -> None:
        value, own = migrations.nnx_value(other), self.get_raw_value()
        if type(other) is not type(self) or type(value) is not type(own) or folding(other) != folding(self):
            is_values = (
                isinstance(own, Packed) and not isinstance(other, Converted | nnx.OptVariable) and _is_array(value)
            )
            other = self.copy(own.with_values(value.astype(own.data.dtype)) if is_values else self._fitted(value))
        elif isinstance(value, Tensor):
            other = other.copy(self._fitted(value))
        nnx.Variable.update_from_state(self, other)


class Frozen(Converted, nnx.Variable):  # type: ignore[misc]
    """Holds quantized weights. It is no `nnx.Param`, so `nnx.grad` and an optimizer of parameters pass it by.

    `get_value()` is the `Tensor`, perhaps folded into matrices. Indexing, operators and `jax.numpy` get the values.
    """

    def _held(self) -> tuple[Any, Folding | None]:
        return self.get_value(), folding(self)

    def _fitted(self, value: Any) -> Any:
        if not isinstance(own := self.get_raw_value(), Tensor):
            return value
        if isinstance(value, Tensor):
            return migrations.with_logical_type(value, own.format.logical)
        return folded(folding(self), value) if _is_array(value) else value


class Trainable(Converted):
    """Holds a `Packed`. `trainable` mixes it into the class that the variable had."""

    __slots__ = ()

    def _held(self: Any) -> tuple[Any, Folding | None]:
        held = self.get_value()
        return (held.tensor, held.folding) if isinstance(held, Packed) else (held, None)

    def _fitted(self: Any, value: Any) -> Any:
        if not isinstance(own := self.get_raw_value(), Packed):
            return value
        if isinstance(value, Mapping):  # what `nnx.state` makes of a `Packed`
            return own.with_data(value["data"])
        if isinstance(value, Packed) and (value.tensor.format.logical or not own.tensor.format.logical):
            return value
        if isinstance(value, Packed | Tensor):
            t = value if isinstance(value, Tensor) else value.tensor
            if t.shape != own.tensor.shape or t.is_quantized:
                raise ValueError(f"the new weights must be floats of shape {own.tensor.shape}, got {t!r}")
            return own.with_data(pack(t, own.tensor.layout).data)
        return migrations.packed_from_array(value, own) if _is_array(value) else value

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        own = self.get_value()
        self.set_value(own.with_values(own.stored_values().at[index].set(value)))


@functools.cache
def trainable(base: Any) -> Any:
    if issubclass(base, Trainable):
        return base
    members = {"__module__": __name__, "__reduce_ex__": lambda self, _: (_blank, (base,), self.__getstate__())}
    return type(base)(f"Packed{base.__name__}", (Trainable, base), members)


def make_trainable(variable: Any) -> None:
    """In place, so that every reference to it follows."""
    object.__setattr__(variable, "__class__", trainable(variable.__class__))


def _blank(base: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(trainable(base))


PackedParam, PackedOptVariable = trainable(nnx.Param), trainable(nnx.OptVariable)


def _create_value(self: Any, value: Any) -> Any:
    """`nnx.Optimizer` takes a pytree apart when it updates a moment. A `Trainable` puts it together again."""
    if isinstance(value, Packed):
        make_trainable(self)
    return value


nnx.OptVariable.create_value = _create_value  # type: ignore[method-assign]


def held(variable: Any) -> Any:
    """The array or the `Tensor` in a variable."""
    value = migrations.nnx_value(variable)
    if isinstance(value, Packed):
        return value.tensor
    if isinstance(variable, Trainable) and _is_array(value):
        raise TypeError(
            f"a packed parameter must hold a `Packed`, got a bare array of shape {value.shape}: give arrays to the "
            "model with `nnx.update` or `nnx.replace_by_pure_dict`, not with `nnx.merge`"
        )
    return variable.get_value()


def folding(variable: Any) -> Folding | None:
    """How `held` was folded into matrices, if it was."""
    value = migrations.nnx_value(variable)
    return value.folding if isinstance(value, Packed) else variable.get_metadata().get(FOLDING)


def hold(variable: Any, value: Any) -> None:
    """Makes `value` what is `held`."""
    if isinstance(own := variable.get_raw_value(), Packed):
        value = own.holding(value if isinstance(value, Tensor) else Tensor(value))
    nnx.Variable.set_raw_value(variable, value)


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)
