"""A product's buffers as `Array`s on the kernel's loop axes, and the decoding of an operand's values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.kernels.addressing import Axis, IndexMap, layer_stride
from jdnn.kernels.llvm.codegen import elements
from jdnn.kernels.llvm.codegen.arrays import Array, Extent, Point
from jdnn.kernels.llvm.codegen.ir import Value
from jdnn.kernels.llvm.codegen.program import Task
from jdnn.kernels.llvm.plan.gemm import Gemm
from jdnn.kernels.llvm.plan.register_tile import RegisterTile
from jdnn.kernels.llvm.plan.traits import Traits
from jdnn.kernels.problem import Memory, Operand, Product


@dataclass(frozen=True)
class Buffers:
    """Finds a `Memory` among the task's buffers, unless the kernel has `made` it in scratch."""

    task: Task
    axes: Mapping[str, Axis]
    extents: Mapping[str, Extent]
    made: Mapping[Memory, Array] = field(default_factory=dict)

    def array(self, memory: Memory, **reach: int) -> Array:
        """`memory`, for code that goes as far as the `extents` say, or as `reach` says for some axes."""
        array = self.made.get(memory)
        if array is None:
            maps, stride = {name: axis.map(memory) for name, axis in self.axes.items()}, layer_stride(memory)
            maps["layer"] = IndexMap.linear(stride)
            array = Array(self.task.buffer(memory.slot), memory, maps, self.extents)
        for axis, count in reach.items():
            array = array.within(axis, count)
        return array

    def optional(self, memory: Memory | None, **reach: int) -> Array | None:
        return None if memory is None else self.array(memory, **reach)


class Scales(NamedTuple):
    """The scales, src's first, by when they are applied: to each value, to each group's sum, or to the whole sum."""

    of_values: tuple[Memory, ...]
    of_groups: tuple[Memory, ...]
    of_sums: tuple[Memory, ...]

    @staticmethod
    def of(problem: Product, gemm: Gemm, arithmetic: Traits, tile: RegisterTile) -> Scales:
        in_order = (gemm.b, gemm.a) if gemm.a is problem.weights else (gemm.a, gemm.b)
        scales = [operand.scale for operand in in_order if operand.scale is not None]
        varying = [scale for scale in scales if gemm.k.map(scale)]
        # Packing A applies its scale for nothing, if a word can hold the result.
        waiting = [s for s in varying if tile.scales_groups and (s == gemm.b.scale or not arithmetic.scales_values)]
        return Scales(
            of_values=tuple(scale for scale in varying if scale not in waiting),
            of_groups=tuple(waiting),
            of_sums=tuple(scale for scale in scales if scale not in varying),
        )


@dataclass(frozen=True)
class Decoder:
    """An operand's data, with the `scale` and the `zero_point` that are applied to each value, if any are."""

    data: Array
    scale: Array | None
    zero_point: Array | None
    held_zero_point: Value | None = None

    @property
    def dtype(self) -> DType:
        return self.data.memory.dtype

    def within(self, axis: str, reach: int) -> Decoder:
        """For code that stays below `reach` along one axis."""
        scale, zero_point = (array and array.within(axis, reach) for array in (self.scale, self.zero_point))
        return Decoder(self.data.within(axis, reach), scale, zero_point)

    def holding_zero_points(self, start: Point, group: int, lanes: int) -> Decoder:
        """For one vector of columns in the `group` that begins at `start`: reads its zero points now, if they allow."""
        zero_point = self.zero_point
        if zero_point is None or not dtypes.is_integer(self.dtype):
            return self
        if zero_point.maps["k"] and zero_point.maps["k"].constant_run % group:
            return self
        return replace(self, held_zero_point=zero_point.integers(start, "n", lanes))

    def zero_points(self, point: Point, axis: str, lanes: int) -> Value | None:
        if self.zero_point is None or self.held_zero_point is not None:
            return self.held_zero_point
        return self.zero_point.integers(point, axis, lanes)

    def integers(self, bits: Value, point: Point, axis: str, shift: int = 0) -> Value:
        """The codes that start at bit `shift` of each lane, less their zero points. The lanes run along `axis`."""
        x = elements.to_integers(bits, self.dtype, shift)
        return x if self.zero_point is None else x - self.zero_points(point, axis, bits.type.lanes)

    def floats(self, bits: Value, point: Point, axis: str, shift: int = 0) -> Value:
        """The same as float32, for any type, and scaled."""
        if dtypes.is_integer(self.dtype):
            x = self.integers(bits, point, axis, shift).convert("sitofp", "float")
        else:
            x = elements.to_floats(bits, self.dtype, shift)
            x = x if self.zero_point is None else x - self.zero_point.floats(point, axis, bits.type.lanes)
        return self.scaled(x, point, axis)

    def scaled(self, x: Value, point: Point, axis: str) -> Value:
        return x if self.scale is None else x * self.scale.floats(point, axis, x.type.lanes)


def decoder(buffers: Buffers, operand: Operand, scales: Scales, arithmetic: Traits, **reach: int) -> Decoder:
    scale = buffers.optional(operand.scale if operand.scale in scales.of_values else None, **reach)
    zero_point = buffers.optional(None if arithmetic.corrects else operand.zero_point, **reach)
    return Decoder(buffers.array(operand.data, **reach), scale, zero_point)
