"""The copy primitives, `jdnn_reorder` and `jdnn_shuffle`, with their rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad

from jdnn.core import dtypes, meshes, storage
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import Step
from jdnn.core.meshes import Split
from jdnn.formats import Format, Grouping
from jdnn.kernels.problem import Copy
from jdnn.kernels.xla import math as post_math
from jdnn.layouts import Layout
from jdnn.primitives import base, sharding
from jdnn.tensor import Tensor, logical_values, real_values


class Source(NamedTuple):
    """The operands of a copy: what is copied, the scale and zero point of the result, and those of the steps."""

    src: Tensor
    scale: Any = None
    zero_point: Any = None
    extras: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Transfer:
    """A copy, anchored at the last axis.

    Attributes:
        layout: The core layout of the result.
        scale: How the result's scale covers it, if it has one.
        zero_point: The same for its zero point.
        shuffle: The axis, counted from the end, and the group size.
        steps: The post-ops. Their operands are unquantized and have the rank of the result.
    """

    layout: Layout
    dtype: DType
    scale: Grouping | None = None
    zero_point: Grouping | None = None
    shuffle: tuple[int, int] | None = None
    steps: tuple[Step, ...] = ()
    implementation: str | None = None
    out_split: Split = ()

    @property
    def name(self) -> str:
        return "reorder" if self.shuffle is None else "shuffle"

    def out_format(self, src: Tensor) -> Format:
        return Format.of(src.shape, self.layout, self.dtype, self.scale, self.zero_point)

    def describe(self, operands: Source) -> Copy:
        src, scale, zero_point, extras = operands
        dims = tuple(range(src.ndim))
        result = base.result_memory(src.shape, self.layout, self.dtype, dims)
        data = base.Leaf(result.slot, result.stored_shape, result.stored_dtype)
        dst = Tensor(data, scale, zero_point, format=self.out_format(src))
        shuffle = self.shuffle and (self.shuffle[0] + src.ndim, self.shuffle[1])
        memories = tuple(base.extra_of(extra, dims) for extra in extras)
        return Copy(src.shape, base.operand_of(src, dims), base.operand_of(dst, dims), shuffle, self.steps, memories)

    def __str__(self) -> str:
        if self.shuffle:
            return "axis {} in groups of {}".format(*self.shuffle)
        return " ".join([*map(str, self.steps), f"to {self.dtype} ...{self.layout}"])


PRIMITIVES = {name: base.new_primitive(f"jdnn_{name}") for name in ("reorder", "shuffle")}


def transfer(spec: Transfer, x: Source) -> Tensor:
    data = base.bind(PRIMITIVES[spec.name], spec, x).data
    return Tensor(data, x.scale, x.zero_point, format=spec.out_format(x.src))


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: base.Call) -> tuple[jax.Array, Any]:
    spec: Transfer = call.spec
    x, dx = call.operands(primals), call.operands(tangents)
    if base.moves(dx) and _quantizes(spec):
        raise base.rounding_error(f"reorder to {spec.dtype}")
    result = transfer(spec, x).data
    if not base.moves(dx) or dtypes.is_integer(result.dtype):
        return result, base.zero_tangent(result)
    if len(primals) == 1 and not spec.steps:
        return result, transfer(spec, dx).data

    def unrounded(x: Source) -> jax.Array:
        values = real_values(x.src, dtypes.accumulator(spec.dtype, x.src.dtype))
        values = post_math.apply(spec.steps, values, [logical_values(extra) for extra in x.extras])
        if x.scale is not None:
            dst = Tensor(result, x.scale, x.zero_point, format=spec.out_format(x.src))
            values /= storage.spread(dst.scale, dst.shape, dst.groups[0]).astype(values.dtype)  # type: ignore[arg-type]
        return storage.store(values, spec.layout.with_rank(values.ndim), spec.dtype)

    return result, meshes.split_like(base.partial_jvp(unrounded, x, dx)[1], result)


def _quantizes(spec: Transfer) -> bool:
    """Whether the result is codes. A bare cast to an 8-bit float is not."""
    if spec.dtype in dtypes.FLOAT_CODES:
        return bool(spec.scale or spec.steps)
    return spec.dtype in dtypes.INTEGER_CODES or (spec.dtype == dtypes.S32 and spec.scale is not None)


def _transpose(cotangent: Any, *args: Any, call: base.Call) -> list[Any]:
    """A copy between layouts is undone by the copy back, a shuffle by the one with the complementary group size."""
    spec: Transfer = call.spec
    if base.is_zero(cotangent):
        return [None] * len(args)
    if len(args) > 1 or spec.steps:
        return base.transpose_by_vjp(functools.partial(PRIMITIVES[spec.name].bind, call=call), cotangent, args)
    src = call.operands([args[0].aval]).src
    shuffle = spec.shuffle and (spec.shuffle[0], src.shape[spec.shuffle[0]] // spec.shuffle[1] or 1)
    back = replace(
        spec, layout=src.layout.core, dtype=src.dtype, shuffle=shuffle, out_split=sharding.logical_split(src)
    )
    return [transfer(back, Source(Tensor(cotangent, format=spec.out_format(src)))).data]


for _primitive in PRIMITIVES.values():
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
