"""A Keras variable whose values are a `Tensor`, and the steps of Keras's trainer under `accelerate`.

Keras's trainer passes each step the arrays of `model.variables`. A converted model lists the leaves of each `Tensor`
there, which are ordinary variables. A step puts the `Tensor`s together, gives them to `accelerate`, and *exposes* the
variables for which they stand: while it is traced, the model has the variables that it had before it was converted.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np

from jdnn.compiler.accelerate import accelerate
from jdnn.core import dtypes, private
from jdnn.ops.quantization import dequantize
from jdnn.tensor import LEAVES, Tensor

_EXPOSED: contextvars.ContextVar[Mapping[int, bool]] = contextvars.ContextVar("exposed")
"""By the `id` of each variable that is exposed, whether it may count as trainable."""


class FrozenVariable(keras.Variable):
    """A weight of a converted model. No optimizer sees it, whatever a model that holds it sets `trainable` to."""

    @property
    def trainable(self) -> bool:
        """Keras adds the regularizers of trainable weights to the loss, so `evaluate` must see it as it was."""
        return super().trainable and _EXPOSED.get({}).get(id(self), False)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.Variable.trainable.fset(self, value)


def freeze(model: Any) -> None:
    for variable in model.weights:
        if not isinstance(variable, FrozenVariable):
            variable.__class__ = FrozenVariable


class ConvertedVariable(FrozenVariable):
    """Weights that are stored as a `Tensor`. Whatever reads them outside an accelerated step gets their values."""

    @staticmethod
    def replace(variable: Any, t: Tensor) -> None:
        """Makes `variable` hold `t` in the place of its array, for all that refer to it."""
        for name in [name for name, value in vars(variable).items() if isinstance(value, jax.Array)]:
            delattr(variable, name)
        variable.__class__ = ConvertedVariable
        variable.format, variable.types = t.format, [leaf if leaf is None else leaf.dtype for leaf in t.leaves]
        variable.leaves = [
            keras.Variable(_as_stored(leaf), trainable=False, autocast=False, name=f"{variable.name}_{name}")
            for name, leaf in zip(LEAVES, t.leaves, strict=False)
            if leaf is not None
        ]

    @property
    def tensor(self) -> Tensor:
        return self.tensor_of([leaf.value for leaf in self.leaves])

    @tensor.setter
    def tensor(self, t: Tensor) -> None:
        for variable, leaf in zip(self.leaves, jax.tree.leaves(t), strict=True):
            variable.assign(_as_stored(leaf))

    def tensor_of(self, values: Sequence[Any]) -> Tensor:
        """The `Tensor` whose `leaves` have these values."""
        stored = iter(values)
        leaves = (None if dtype is None else _as_type(next(stored), dtype) for dtype in self.types)
        return Tensor(*leaves, format=self.format)

    @property
    def is_exposed(self) -> bool:
        return id(self) in _EXPOSED.get({})

    def assign(self, value: Any) -> Any:
        """Takes only the values that it has, which a part of the model hands back after each `predict`."""
        if isinstance(value, jax.core.Tracer) or not np.array_equal(value, self.value, equal_nan=True):
            raise ValueError(
                f"{self.path!r} is converted and cannot be assigned other values: "
                "change the original model, and call `jdnn.keras.convert` again"
            )
        return value


def _values(variable: ConvertedVariable) -> jax.Array:
    t = variable.tensor
    return dequantize(t, t.logical_dtype)


private.compute_keras_values(ConvertedVariable, _values)


def _as_stored(leaf: jax.Array) -> jax.Array:
    """Keras does not know every narrow type."""
    if dtypes.bits(leaf.dtype) < 8:
        return leaf.astype(dtypes.S8)
    return leaf.view(dtypes.U8) if leaf.dtype == dtypes.E8M0 else leaf


def _as_type(stored: jax.Array, dtype: Any) -> jax.Array:
    if stored.dtype == dtype:
        return stored
    return stored.view(dtype) if dtype == dtypes.E8M0 else stored.astype(dtype)


def converted_weights(model: Any) -> list[ConvertedVariable]:
    return [v for v in model.weights if isinstance(v, ConvertedVariable)]


def stored_variables(variables: Sequence[Any]) -> list[Any]:
    """`variables`, with their leaves in the place of those that are converted and not exposed."""
    return [x for v in variables for x in (v.leaves if isinstance(v, ConvertedVariable) and not v.is_exposed else [v])]


@contextlib.contextmanager
def _exposing(variables: Sequence[FrozenVariable], are_trainable: bool) -> Iterator[None]:
    token = _EXPOSED.set({**_EXPOSED.get({}), **dict.fromkeys(map(id, variables), are_trainable)})
    try:
        yield
    finally:
        _EXPOSED.reset(token)


def _keys(model: Any) -> list[list[int]]:
    """The variables of the first two lists of a step's state."""
    return [list(map(id, own)) for own in (model.trainable_variables, model.non_trainable_variables)]


def accelerated_step(model: Any, kind: str, step: Callable[..., Any], state: Any, data: Any) -> Any:
    """``step(state, data)``, which is the model's "train", "test" or "predict" step, under `accelerate`."""
    if model.run_eagerly or not model.jit_compile:  # the step is promised real values
        return step(state, data)
    outer = _keys(model)
    listed = {*outer[0], *outer[1]}
    converted = [v for v in converted_weights(model) if id(v.leaves[0]) in listed]
    all_frozen = [*converted, *(v for v in model.weights if type(v) is FrozenVariable)]
    if not all_frozen:
        return accelerate(step)(state, data)

    given = {key: x for keys, own in zip(outer, state, strict=False) for key, x in zip(keys, own, strict=True)}
    tensors = [v.tensor_of([given[id(leaf)] for leaf in v.leaves]) for v in converted]
    stored = {id(x) for v in converted for x in (v, *v.leaves)}
    others = [key for key in given if key not in stored]

    def exposed(weights: Sequence[Any], arrays: Sequence[Any], rest: Any, data: Any) -> Any:
        values = dict(zip(map(id, converted), weights, strict=True)) | dict(zip(others, arrays, strict=True))
        with _exposing(all_frozen, are_trainable=kind == "test"):
            inner = _keys(model)
            results, new = step((*([values[key] for key in keys] for keys in inner), *rest), data)
        new = ([values[key] for key in inner[0]], new) if kind == "predict" else new
        values |= {key: x for keys, own in zip(inner, new, strict=False) for key, x in zip(keys, own, strict=True)}
        return results, [values[key] for key in others], new[2:]

    results, arrays, rest = accelerate(exposed)(tensors, [given[key] for key in others], state[2:], data)
    given |= zip(others, arrays, strict=True)
    new = [[given[key] for key in keys] for keys in outer]
    return results, new[1] if kind == "predict" else (*new, *rest)
