"""The primitives that take activations to the codes of a calibrated `Range`, and back.

XLA runs them as elementwise work, and the compiler moves them into kernels. The numbers of the range are operands and
not parameters, so that layers which differ in nothing else share a trace and a kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdnn.core import dtypes
from jdnn.core.dtypes import F32, U8, DType
from jdnn.core.storage import WHOLE
from jdnn.core.translation import TO_CODES_NAME
from jdnn.formats import Format, Grouping, Range
from jdnn.layouts import Layout
from jdnn.primitives import base
from jdnn.tensor import Tensor


def _to_codes(x: Any, reciprocal: Any, zero_point: Any = None) -> jax.Array:
    steps = dtypes.settled(x.astype(F32) * reciprocal)
    return dtypes.cast(steps if zero_point is None else steps + zero_point, U8)


def _from_codes(codes: Any, scale: Any, zero_point: Any = None, *, dtype: DType) -> jax.Array:
    steps = codes.astype(F32)
    return ((steps if zero_point is None else steps - zero_point) * scale).astype(dtype)


def _primitive(name: str, function: Callable[..., jax.Array]) -> Primitive:
    primitive = Primitive(name)

    def batched(arguments: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
        if all(axis is None for axis in axes[1:]):
            return primitive.bind(*arguments, **params), axes[0]
        return jax.vmap(functools.partial(function, **params), tuple(axes))(*arguments), 0

    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda x, *_, dtype=U8: x.update(dtype=dtype, weak_type=False))
    batching.primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive


TO_CODES = _primitive(TO_CODES_NAME, _to_codes)
"""Takes floats, the reciprocal of the scale, and the zero point unless that is 0."""
FROM_CODES = _primitive("jdnn_from_codes", _from_codes)
"""Takes codes, the scale, and the zero point unless that is 0."""


def _refuse_tangents(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    if base.moves(base.as_zero(tangents[0]) if hasattr(tangents[0], "dtype") else tangents[0]):
        raise base.static_error()
    codes = TO_CODES.bind(*primals)
    return codes, base.zero_tangent(codes)


def _without_tangent(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    values = FROM_CODES.bind(*primals, **params)
    return values, base.zero_tangent(values)


ad.primitive_jvps.update({TO_CODES: _refuse_tangents, FROM_CODES: _without_tangent})


def numbers(own: Range, primitive: Primitive) -> list[np.float32]:
    """The operands of either primitive after the first."""
    scale = np.float32(own.scale)
    return [np.float32(1) / scale if primitive is TO_CODES else scale, *[np.float32(own.zero_point)] * own.is_shifted]


def as_tensor(codes: Tensor, scale: Any = None, zero_point: Any = None) -> Tensor:
    """Plain `codes` with the operands of `FROM_CODES`, as far as they are given."""
    whole, ones = Grouping((WHOLE,) * codes.ndim), (1,) * codes.ndim
    leaves = [x if x is None else jax.numpy.reshape(x, ones).astype(t) for x, t in ((scale, F32), (zero_point, U8))]
    scales, zero_points = (None if leaf is None else whole for leaf in leaves)
    return Tensor(codes.data, *leaves, format=Format.of(codes.shape, codes.layout, U8, scales, zero_points))


def rounded(x: jax.Array, own: Range) -> Tensor:
    """`x` as a quantized tensor."""
    codes = TO_CODES.bind(x, *numbers(own, TO_CODES))
    return as_tensor(Tensor(codes, format=Format.of(x.shape, Layout(()), U8)), *numbers(own, FROM_CODES))
