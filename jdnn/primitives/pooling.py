"""The primitive `jdnn_pooling`, with its rules.

Sums and averages are linear. The tangent of a maximum is linear too, once each window's winning tap is known: it picks
that tap. So all that a gradient keeps of a maximum's input is a byte for each result, as in oneDNN's workspace.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad

from jdnn.core import dtypes, meshes
from jdnn.core.meshes import Split
from jdnn.core.windows import Window
from jdnn.formats import Format
from jdnn.kernels.problem import Pooling
from jdnn.layouts import Shape
from jdnn.primitives import base, sharding
from jdnn.tensor import Tensor


class Pooled(NamedTuple):
    """The operands: codes with their zero point, if they have one, and for "pick" the result of "argmax"."""

    src: Tensor
    taps: Tensor | None = None


@dataclass(frozen=True)
class Pool:
    """A `Pooling` of the last axes. The result is in the layout of src.

    Attributes:
        image: If it is transposed, the spatial shape of the result.
    """

    reduction: str
    windows: tuple[Window, ...]
    image: Shape | None = None
    implementation: str | None = None
    out_split: Split = ()

    @property
    def name(self) -> str:
        kind = {"sum": "sum", "average": "avg", "average_inside": "avg"}.get(self.reduction, "max")
        part = {"argmax": "_taps", "pick": "_tangent"}.get(self.reduction, "") if self.image is None else "_backward"
        return f"{kind}_pool{part}"

    def describe(self, operands: Pooled) -> Pooling:
        (src, taps), rank = operands, len(self.windows)
        dims, dtype = tuple(range(src.ndim)), src.dtype
        spatial = self.image or tuple(map(Window.positions, self.windows, src.shape[-rank:]))
        if self.reduction == "argmax":
            dtype = dtypes.U8 if math.prod(window.size for window in self.windows) <= 256 else dtypes.S32
        dst = base.result_memory((*src.shape[:-rank], *spatial), src.layout.core, dtype, dims)
        chosen = None if taps is None else base.operand_of(taps, dims).data
        return Pooling(self.reduction, self.windows, base.operand_of(src, dims), dst, chosen, self.image is not None)

    def __str__(self) -> str:
        return f"{self.name} {', '.join(map(str, self.windows))}"


PRIMITIVE = base.new_primitive("jdnn_pooling")


def pool(spec: Pool, x: Pooled) -> Tensor:
    return base.bind(PRIMITIVE, spec, x)


def split_pool(spec: Pool, x: Pooled) -> Tensor:
    """`pool`, with the result split as src is along the batch and the channels."""
    mesh = meshes.mesh_of(jax.tree.leaves(x))
    if not mesh.explicit_axes:
        return pool(spec, x)
    split = sharding.logical_split(x.src)
    meshes.check_split("src", x.src.shape, sharding.units(x.src), split, mesh)
    return pool(replace(spec, out_split=whole_images(spec, split)), x)


def whole_images(spec: Pool, split: Split) -> Split:
    """Windows would cross from one device to the next, so the spatial axes are not split."""
    rank = len(spec.windows)
    return (*split[:-rank], *((),) * rank)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: base.Call) -> tuple[jax.Array, Any]:
    spec: Pool = call.spec
    x, dx = call.operands(primals), call.operands(tangents)
    result = pool(spec, x).data
    if dtypes.is_integer(result.dtype) or base.is_zero(dx.src.data):
        return result, base.zero_tangent(result)
    if spec.reduction == "max":
        spec, x = replace(spec, reduction="pick"), x._replace(taps=pool(replace(spec, reduction="argmax"), x))
    return result, pool(spec, x._replace(src=dx.src)).data


def _transpose(cotangent: Any, *args: Any, call: base.Call) -> list[Any]:
    spec: Pool = call.spec
    if spec.reduction in ("max", "argmax"):
        raise TypeError("max_pool is not linear, so it cannot be transposed: differentiate it")
    if base.is_zero(cotangent):
        return [None] * len(args)
    src, taps = call.operands([args[0].aval, *args[1:]])
    dst = base.problem_of(spec, Pooled(src, taps)).dst
    image = src.shape[-len(spec.windows) :] if spec.image is None else None
    back = replace(spec, image=image, out_split=sharding.logical_split(src))
    diff_dst = Tensor(cotangent, format=Format.of(dst.shape, dst.layout, dst.dtype))
    return [pool(back, Pooled(diff_dst, taps)).data, *[None] * (len(args) - 1)]


ad.primitive_jvps[PRIMITIVE] = _jvp
ad.primitive_transposes[PRIMITIVE] = _transpose
