"""What makes a holder of quantized weights an array to the code that reads it directly."""

from __future__ import annotations

from typing import Any

import numpy as np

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

    def _held(self) -> Any:
        """The `Tensor`; under `accelerate` it may be the array already."""
        raise NotImplementedError

    def __jax_array__(self) -> Any:
        held = self._held()
        return dequantize(held, held.logical_dtype) if isinstance(held, Tensor) else held

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype)

    @property
    def dtype(self) -> Any:
        held = self._held()
        return held.logical_dtype if isinstance(held, Tensor) else held.dtype

    shape = property(lambda self: self._held().shape)
    ndim = property(lambda self: self._held().ndim)
    size = property(lambda self: self._held().size)


def _forward(name: str) -> Any:
    if name.startswith("__"):
        return lambda self, *args: getattr(self.__jax_array__(), name)(*args)
    return property(lambda self: getattr(self.__jax_array__(), name))


for _name in (*_ATTRIBUTES, *(f"__{name}__" for name in _METHODS)):
    setattr(Dequantizing, _name, _forward(_name))
