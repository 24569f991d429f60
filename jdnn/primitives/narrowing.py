"""Rows quantized to int8 by a kernel of their own, to the bits that a product would give them inside."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap

from jdnn.core.dtypes import F32, S8
from jdnn.core.storage import WHOLE
from jdnn.formats import Format, Grouping
from jdnn.layouts import Layout
from jdnn.primitives.rowwise import RowProgram, rowwise
from jdnn.tensor import Tensor

_PROGRAM = (
    ("eq", "y0", "y0"),
    ("abs", "y0"),
    ("select", 0, 1, "inf"),
    ("row_max", 2),
    ("lt", 3, "inf"),
    ("div", 3, "127.0"),
    ("select", 4, 5, "nan"),  # the scale
    ("gt", 6, "0.0"),
    ("select", 7, 6, "nan"),
    ("div", "y0", 8),  # the code, once it is stored
)


def narrowed_rows(x: jax.Array) -> Tensor:
    """`x` with a scale for each row along its last axis, as `Product.activations` lays down. It has no gradient."""
    codes, scale = _narrow(lax.stop_gradient(x))
    return Tensor(codes, scale, format=Format.of(x.shape, Layout(()), S8, Grouping((*[1] * (x.ndim - 1), WHOLE))))


@jax.jit
def _narrow(x: jax.Array) -> list[jax.Array]:
    dims = tuple(range(x.ndim))
    outputs = (x.shape, S8, dims), ((*x.shape[:-1], 1), F32, (*dims[:-1], None))
    return rowwise(RowProgram(x.shape, _PROGRAM, (9, 6), (dims,), outputs, None, _Narrowing()), [x])


NAME = "_narrow"
"""That of the call in a graph."""

_mappable = custom_vmap(_narrow)
_mappable.def_vmap(lambda size, is_mapped, x: (_narrow(x), [True, True]))


class _Narrowing:
    """The program's `Formula`. Under `vmap` it is the same kernel, with more rows."""

    def __call__(self, *arguments: Any) -> list[Any]:
        return _mappable(*arguments)

    def reached_from(self, positions: Iterable[int]) -> list[bool]:
        return [0 in positions] * 2

    def result_types(self, positions: Iterable[int]) -> list[Any]:
        raise TypeError("narrowed rows have no tangents")

    def __str__(self) -> str:
        return "as int8"
