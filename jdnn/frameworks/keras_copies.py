"""A copy of a Keras model as it is now, which shares its arrays.

Keras's own ways of copying build a new model from the configuration. That draws all weights again, needs `get_config`
and registered classes, and loses whatever was set after construction.
"""

from __future__ import annotations

import functools
import types
from collections import OrderedDict, defaultdict
from typing import Any

import keras

from jdnn.core import private


def copy_for_inference(model: Any) -> tuple[Any, list[Any]]:
    """The copy, and all its variables. An optimizer without state takes the place of the model's."""
    copier = _Copier()
    copy = copier.copy(model)
    for original, new in copier.objects:  # it grows meanwhile; recursion would go as deep as the model is
        attributes = private.keras_attributes(original, original is model)
        vars(new).update({name: copier.copy(value) for name, value in attributes.items()})
    ids = {key: id(new) for key, (_, new) in copier.copies.items()}
    for _, new in copier.objects:
        private.renumber_keras_copy(new, ids)
    return copy, [new for _, new in copier.objects if isinstance(new, keras.Variable)]


def _is_keras(x: Any) -> bool:
    """Whether `x` is an instance of one of Keras's classes, or a method of one."""
    x = x.__self__ if isinstance(x, types.MethodType) else x
    packages = (base.__module__.partition(".")[0] for base in type(x).__mro__)
    return "keras" in packages and hasattr(x, "__dict__") and not isinstance(x, type)


class _Copier:
    """Copies Keras's objects, and the containers and functions that hold them. All else is shared.

    Attributes:
        copies: Each original, which so keeps its `id`, with its copy.
        objects: The same pairs for the copies whose attributes are yet to be filled in.
    """

    def __init__(self) -> None:
        self.copies: dict[int, tuple[Any, Any]] = {}
        self.objects: list[tuple[Any, Any]] = []

    def copy(self, x: Any) -> Any:
        if id(x) not in self.copies:
            self.copies[id(x)] = x, self._new(x)
        return self.copies[id(x)][1]

    def _new(self, x: Any) -> Any:
        if isinstance(x, tuple):
            items = [self.copy(item) for item in x]
            return x if all(a is b for a, b in zip(x, items, strict=True)) else tuple.__new__(type(x), items)
        if isinstance(x, list | set | dict):
            return self._container(x)
        if type(x) is functools.partial:
            return functools.partial(self.copy(x.func), *self.copy(x.args), **self.copy(x.keywords))
        if isinstance(x, types.FunctionType):
            return self._function(x)
        if not _is_keras(x):
            return x
        if isinstance(x, types.MethodType):
            return types.MethodType(x.__func__, self.copy(x.__self__))
        if isinstance(x, keras.Optimizer) and not isinstance(x, keras.optimizers.LossScaleOptimizer):
            return keras.optimizers.SGD()  # Keras cannot load a compiled model that has none
        self.objects.append((x, new := object.__new__(type(x))))
        return new

    def _container(self, x: Any) -> Any:
        """It is filled through its built-in base, as Keras's subclasses would track each item again."""
        base: Any = next(kind for kind in (list, set, OrderedDict, dict) if isinstance(x, kind))
        new = base.__new__(type(x))
        self.copies[id(x)] = x, new  # it may hold itself
        if isinstance(x, dict):
            for key, value in x.items():
                base.__setitem__(new, self.copy(key), self.copy(value))
        else:
            base.__init__(new, [self.copy(item) for item in x])
        if isinstance(x, defaultdict):
            new.default_factory = x.default_factory
        if hasattr(x, "__dict__"):
            self.objects.append((x, new))
        return new

    def _function(self, fn: types.FunctionType) -> types.FunctionType:
        """A closure over a layer, such as ``lambda x: self.dense(x)``, must reach the copy of that layer."""
        cells = fn.__closure__ or ()
        held = {i: cell.cell_contents for i, cell in enumerate(cells) if _holds_keras(cell)}
        if not held:
            return fn
        closure = tuple(types.CellType(self.copy(held[i])) if i in held else cell for i, cell in enumerate(cells))
        new = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, closure)
        new.__kwdefaults__, new.__module__ = fn.__kwdefaults__, fn.__module__
        self.objects.append((fn, new))
        return new


def _holds_keras(cell: types.CellType) -> bool:
    try:
        return _is_keras(cell.cell_contents)
    except ValueError:  # it is empty
        return False
