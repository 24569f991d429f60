"""What makes a holder of converted weights an array to the code that reads it directly."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jdnn.formats import Format
from jdnn.holders.folding import Folding, unfolded, unfolded_shape
from jdnn.ops.quantization import dequantize
from jdnn.tensor import Tensor

_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow")
_METHODS = ("getitem", "iter", "neg", "abs", *_OPERATORS, *(f"r{name}" for name in _OPERATORS))
_ATTRIBUTES = (
    *("T", "mT", "at", "astype", "reshape", "ravel", "flatten", "squeeze", "transpose", "swapaxes", "take", "dot"),
    *("sum", "mean", "std", "var", "min", "max"),
)


class Dequantizing:
    """Operators, `jax.numpy` and the usual methods get the values of `_held()`, in its logical type."""

    __slots__ = ()

    def _held(self) -> tuple[Any, Folding | None]:
        """The `Tensor`, which under `accelerate` may be an array already, and how it was made matrices."""
        raise NotImplementedError

    def __jax_array__(self) -> Any:
        held, folding = self._held()
        if isinstance(held, Tensor):
            held = held.data if held.format == Format() else dequantize(held, held.logical_dtype)
        return unfolded(folding, held)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype)

    @property
    def dtype(self) -> Any:
        held, _ = self._held()
        return held.logical_dtype if isinstance(held, Tensor) else held.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        held, folding = self._held()
        return unfolded_shape(folding, held.shape)

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))


def _forward(name: str) -> Any:
    if name.startswith("__"):
        return lambda self, *args: getattr(self.__jax_array__(), name)(*args)
    return property(lambda self: getattr(self.__jax_array__(), name))


for _name in (*_ATTRIBUTES, *(f"__{name}__" for name in _METHODS)):
    setattr(Dequantizing, _name, _forward(_name))
