"""The static half of a `Tensor`: what its leaves cannot say about themselves.

Everything here is anchored at the last axis, so that a leading axis can come (stacking, `vmap`'s results) and go
(`scan`, `vmap`'s arguments) with the format unchanged.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from jdnn.core import codes, dtypes, storage
from jdnn.core.dtypes import DType
from jdnn.core.storage import WHOLE
from jdnn.layouts import Layout, Shape

T = TypeVar("T")

GROUPED = ("scale", "zero_point", "high_bits", "offset", "super_scale", "super_offset", "permutation")
"""The leaves that follow the data. A tensor without a `Coding` has only the first two."""

STATIC = "static_int8"
"""The `activations` that have `Ranges`."""

_PLAIN = Layout(())
_NARROWED = (dtypes.S8, dtypes.BF16)
_SPLIT_ADVICE = "A Tensor cannot be split or sliced through a padded axis, a block or a scale group"


def _last(items: tuple[T, ...], rank: int, fill: T) -> tuple[T, ...]:
    return ((fill,) * rank + items)[len(items) :]


def _trimmed(items: tuple[T, ...], fill: T) -> tuple[T, ...]:
    return items[next((i for i, item in enumerate(items) if item != fill), len(items)) :]


def _refuse_packed(leaf: Any, name: str) -> None:
    """JAX's own arrays of these types do not lie in memory as jdnn's do."""
    if leaf.dtype in dtypes.PACKED:
        raise TypeError(
            f"the {name} of a Tensor must have a type of 8 bits or more, got {leaf.dtype}: "
            "`pack` and `as_quantized` take such arrays"
        )


def as_activations(activations: Any, weights: DType | None = None) -> str | None:
    """The argument `activations` by name, checked against the stored type of the `weights` if that is given."""
    if activations is None:
        return None
    if isinstance(activations, str) and activations == STATIC:
        only = "only `jdnn.convert` and `jdnn.keras.convert` take that, with calibration"
        raise ValueError(f"activations must be None, 'int8' or 'bfloat16' here, got {STATIC!r}: {only}")
    try:
        dtype = dtypes.as_dtype(activations, "activations", _NARROWED)
    except TypeError:
        static = f"`jdnn.convert` also takes {STATIC!r}"
        raise ValueError(f"activations must be None, 'int8' or 'bfloat16', got {activations!r}: {static}") from None
    if weights is not None and not can_narrow(dtype.name, weights):
        needed = "int8, uint8, int4 or uint4" if dtype == dtypes.S8 else "a real type"
        raise ValueError(f"activations={dtype.name!r} needs weights of {needed}, got {weights}")
    return dtype.name


def can_narrow(activations: str | None, weights: DType) -> bool:
    """Whether a product with weights of this stored type can narrow its src so."""
    return weights in dtypes.INTEGER_CODES if activations in ("int8", STATIC) else weights.kind != "c"


@dataclass(frozen=True)
class Grouping:
    """How a scale or zero-point leaf covers its tensor.

    Attributes:
        sizes: The group size along the last axes, `WHOLE` for one group. An axis before these has a value for
            each index, or one for all.
        order: The core layout of the leaf, which is plain until the tensor is transposed.
    """

    sizes: tuple[int, ...]
    order: Layout = _PLAIN

    def resolve(self, shape: Shape, leaf: Any, name: str) -> tuple[int, ...]:
        """The group size along every axis of a tensor of `shape`, checked against the leaf."""
        _refuse_packed(leaf, name)
        rank = len(shape)
        if len(leaf.shape) != rank:
            raise ValueError(f"{name} must have the rank of its Tensor of shape {shape}, got shape {leaf.shape}")
        outer = self.order.with_rank(rank).outer
        counts = tuple(leaf.shape[outer.index(axis)] for axis in range(rank))
        stated = _last(self.sizes, rank, 0)
        groups = tuple(size or (WHOLE if count == 1 else 1) for size, count in zip(stated, counts, strict=True))
        if counts != (needed := storage.group_counts(shape, groups)):
            raise ValueError(
                f"{name} must have shape {list(needed)} for groups of {groups} in a Tensor of shape {shape}, "
                f"got {list(counts)}. {_SPLIT_ADVICE}"
            )
        return groups


@dataclass(frozen=True)
class Coding:
    """What the formats of other makers need beyond a scale and a zero point. With all of it, a value is

    ``scale * super_scale * (table[data | high_bits] - zero_point) + offset * super_offset``.

    Attributes:
        axis: The one along which `high_bits` and `permutation` run, counted from the last as -1.
        table: The 16 numbers for which uint4 codes stand, or none.
        high_bits: An int32 for each 32 codes of 3 or 5 bits or 16 of 6, as `codes.high_position` lays it out.
        offset: It has the groups of the scale.
        super_scale, super_offset: Factors that several groups share. With one, the scale or the offset is 8-bit.
            Beside a float scale, the super_scale instead has a value for each index along `axis`, and *smooths*.
            With a `super_offset` and no `offset`, both are 4-bit: see `is_paired`.
        permutation: For each stored position along `axis`, the logical index. Groups are of stored positions.
    """

    axis: int = -1
    table: tuple[float, ...] = ()
    high_bits: Grouping | None = None
    offset: Grouping | None = None
    super_scale: Grouping | None = None
    super_offset: Grouping | None = None
    permutation: Grouping | None = None

    @property
    def groupings(self) -> tuple[Grouping | None, ...]:
        return self.high_bits, self.offset, self.super_scale, self.super_offset, self.permutation

    @property
    def is_paired(self) -> bool:
        """Whether each byte of the scale holds a scale in its low nibble, and an offset in its high one."""
        return self.super_offset is not None and self.offset is None

    def check(self, shape: Shape, dtype: DType, leaves: Sequence[Any], groups: Sequence[Any]) -> None:
        """Refuses what kernels do not expect. `leaves` and their resolved `groups` go by `GROUPED`."""
        types = {name: leaf.dtype for name, leaf in zip(GROUPED, leaves, strict=True) if leaf is not None}
        sizes = dict(zip(GROUPED, groups, strict=True))
        if dtype not in dtypes.INTEGER_CODES or "scale" not in types or not -len(shape) <= self.axis < 0:
            raise ValueError(f"a coding needs integer codes, a scale and one of their axes, got {dtype}{list(shape)}")
        if self._smooths(types, sizes):
            return
        if (self.table and dtype != dtypes.U4) or (self.high_bits and dtype not in (dtypes.U4, dtypes.U2)):
            raise ValueError(f"a table needs uint4 codes, and high_bits those or uint2, got {dtype}")
        if self.is_paired and not (self.super_scale and types["scale"] == dtypes.U8):
            raise ValueError("a super_offset needs an offset, or a super_scale and a uint8 scale, got neither")
        if self.table and (len(self.table) != 16 or not all(map(math.isfinite, self.table))):
            raise ValueError(f"table must be 16 finite numbers, got {self.table!r:.80}")
        if self.table and types.keys() & {"high_bits", "zero_point"}:
            raise ValueError("a table goes with neither high_bits nor a zero_point, got one of them")
        for name, allowed in self._types.items():
            if name in types and types[name] not in allowed:
                raise ValueError(f"{name} must be {dtypes.names(allowed)}, got {types[name]}")
        if self.offset and sizes["offset"] != sizes["scale"]:
            raise ValueError(f"offset must have the scale's groups of {sizes['scale']}, got {sizes['offset']}")
        for name in ("scale", "offset"):
            fine, coarse = sizes["scale"], sizes[f"super_{name}"]
            if coarse and not (fine and all(map(_nests, fine, coarse))):
                raise ValueError(f"super_{name} must cover whole groups of the {name}, {fine}, got {coarse}")
        for name, lengths in (("high_bits", (32,) if dtype == dtypes.U2 else (16, 32)), ("permutation", (1,))):
            if own := list(sizes[name] or ()):
                along = own.pop(self.axis)
                if along not in lengths or shape[self.axis] % along or any(size > 1 for size in own):
                    raise ValueError(f"{name} must run along axis {self.axis} of {shape}, got groups of {sizes[name]}")

    def _smooths(self, types: dict[str, DType], sizes: dict[str, Any]) -> bool:
        if types.keys() - {"zero_point"} != {"scale", "super_scale"} or self.table:
            return False
        are_floats = types["scale"] in dtypes.SCALES and types["super_scale"] in dtypes.FLOATS
        return are_floats and sizes["super_scale"][self.axis] == max(sizes["super_scale"]) == 1

    @property
    def _types(self) -> dict[str, tuple[DType, ...]]:
        small = (dtypes.S8, dtypes.U8)
        return {
            "scale": small if self.super_scale else dtypes.SCALES,
            "offset": small if self.super_offset else dtypes.FLOATS,
            **dict.fromkeys(("super_scale", "super_offset"), dtypes.FLOATS),
            **dict.fromkeys(("high_bits", "permutation"), (dtypes.S32,)),
        }

    @property
    def is_integer(self) -> bool:
        """Whether the codes stand for integers of 8 bits at most."""
        return codes.holds_bytes(self.table)


def _nests(fine: int, coarse: int) -> bool:
    return coarse == WHOLE or (fine != WHOLE and coarse % fine == 0)


@dataclass(frozen=True)
class Range:
    """Fixed codes for activations. ``x`` becomes ``round(x * (1 / scale) + zero_point)``, from 0 to `top`."""

    scale: float
    zero_point: int = 0

    top: ClassVar[int] = 255

    def __post_init__(self) -> None:
        if not 0 <= self.zero_point <= self.top or not 2.0**-126 <= self.scale <= 2.0**126:
            needed = "one of its codes as the zero point, and a scale from 2**-126 to 2**126"
            raise ValueError(f"a range must have {needed}, got {self}")

    @property
    def is_shifted(self) -> bool:
        return self.zero_point != 0

    @property
    def ends(self) -> tuple[float, float]:
        """What the least and the greatest code stand for."""
        return -self.zero_point * self.scale, (self.top - self.zero_point) * self.scale


@dataclass(frozen=True)
class Ranges:
    """What calibration has fixed for the products with some weights.

    Attributes:
        src: The range of the other factor.
        residual: That of an image which is added to a convolution's result, if that is rounded too.
        earlier: The additions that come between the convolution and that one, such as of a bias.
    """

    src: Range
    residual: Range | None = None
    earlier: int = 0


@dataclass(frozen=True)
class Format:
    """The pytree metadata of a `Tensor`.

    Attributes:
        layout: The core layout; further leading axes of the data are plain.
        extents: The logical extents of the last axes, where padding or a short last group hides them; else None.
        packed: The type of 4 or 2 bits whose values the uint8 data holds, by name.
        scale: How the scale covers the tensor, if there is one.
        zero_point: The same for the zero point.
        activations: "int8" or "bfloat16", if a product with this tensor narrows its other factor to that.
        logical: The type of the array that `convert` made it from, by name, where `Tensor.logical_dtype` would
            otherwise be another.
        coding: What else decoding takes, for smoothed weights and those from `load_pretrained`.
        types: Those that the data and the `factor_leaf` had when the tensor was made, so that a later change shows.
            A `Tensor` fills them in if it is quantized or has a `logical` type. Without them a format equals any
            that differs in them alone, as that of an exported function may.
        ranges: Beside "int8" activations, what makes them static.
        headroom: The length of the runs of words that were rounded to have that: see `codes.HEADROOM_SUM`. It is
            only a hint, which a kernel checks.
    """

    layout: Layout = _PLAIN
    extents: tuple[Any, ...] = ()
    packed: str | None = None
    scale: Grouping | None = None
    zero_point: Grouping | None = None
    activations: str | None = None
    logical: str | None = None
    coding: Coding | None = None
    types: tuple[DType, ...] = field(default=(), compare=False)
    ranges: Ranges | None = None
    headroom: int = 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Format):
            return NotImplemented
        same_types = self.types == other.types or not (self.types and other.types)
        return same_types and _compared(self) == _compared(other)

    def __hash__(self) -> int:
        return hash(_compared(self))

    @staticmethod
    def of(
        shape: Shape,
        layout: Layout,
        dtype: DType,
        scale: Grouping | None = None,
        zero_point: Grouping | None = None,
        activations: str | None = None,
        coding: Coding | None = None,
    ) -> Format:
        """The format of a tensor of this logical `shape`."""
        rank, packed = len(shape), dtype in dtypes.PACKED
        if packed and not rank:
            raise ValueError(f"a Tensor of {dtype} must have at least one axis, got a scalar")
        layout = layout.with_rank(rank)
        units = [[layout.block(axis)] for axis in range(rank)]
        if packed and not layout.blocks:
            units[layout.outer[-1]].append(dtypes.per_byte(dtype))
        for grouping in filter(None, (scale, zero_point, *(coding.groupings if coding else ()))):
            for unit, size in zip(units, _last(grouping.sizes, rank, 1), strict=True):
                unit.append(abs(size))
        extents = tuple(n if any(n % u != 0 for u in unit) else None for n, unit in zip(shape, units, strict=True))
        name = dtype.name if packed else None
        return Format(layout.core, _trimmed(extents, None), name, scale, zero_point, activations, None, coding)

    @property
    def groupings(self) -> tuple[Grouping | None, ...]:
        """How each leaf after the data covers the tensor, by `GROUPED`; None for one that is absent."""
        return self.scale, self.zero_point, *(self.coding.groupings if self.coding else ())

    @property
    def is_quantized(self) -> bool:
        return self.scale is not None or self.zero_point is not None

    @property
    def factor_leaf(self) -> int:
        """The position of the leaf to which all values are proportional: the outermost scale, or else the data."""
        if self.coding is not None and self.coding.super_scale is not None:
            return 1 + GROUPED.index("super_scale")
        return 0 if self.scale is None else 1

    @property
    def data_rank(self) -> int:
        """The number of last axes of the data that the layout speaks of."""
        return self.layout.rank + len(self.layout.blocks)

    def with_types(self, leaves: Sequence[Any]) -> Format:
        """This format with the `types` of these leaves, if they have any."""
        types: list[Any] = [getattr(leaf, "dtype", None) for leaf in (*leaves[:1], *leaves[self.factor_leaf :][:1])]
        return replace(self, types=tuple(types) if all(isinstance(t, np.dtype) for t in types) else ())

    def with_groupings(self, groupings: Iterable[Grouping | None]) -> Format:
        scale, zero_point, *rest = groupings
        coding = self.coding and Coding(self.coding.axis, self.coding.table, *rest)
        return replace(self, scale=scale, zero_point=zero_point, coding=coding)

    def map_groupings(self, function: Callable[[Grouping], Grouping]) -> Format:
        return self.with_groupings(grouping and function(grouping) for grouping in self.groupings)

    def of_last_axes(self, rank: int) -> Format:
        """This format for one layer of a stack, which has this `rank`."""
        return self.map_groupings(lambda g: replace(g, sizes=g.sizes[max(0, len(g.sizes) - rank) :]))

    def for_data(self, shape: Shape, layout: Layout, dtype: DType) -> Format:
        """This quantization and these activations, over other data."""
        format = Format.of(shape, layout, dtype, self.scale, self.zero_point, self.activations, self.coding)
        return replace(format, logical=self.logical, ranges=self.ranges, headroom=self.headroom)

    def full_layout(self, data: Any) -> Layout:
        """The layout of the tensor that `data` holds."""
        if not hasattr(data, "shape"):
            raise TypeError(f"the data of a Tensor must be an array, got {type(data).__name__}")
        rank = len(data.shape) - len(self.layout.blocks)
        if rank < max(self.layout.rank, len(self.extents), self.packed is not None):
            raise ValueError(
                f"the data of a Tensor must keep the axes of its layout, packing and groups, got shape {data.shape} "
                f"for {self}. Only leading plain axes can be mapped or scanned over"
            )
        return self.layout.with_rank(rank)

    def dtype(self, data: Any) -> DType:
        if self.packed is None:
            _refuse_packed(data, "data")
            return data.dtype
        if data.dtype != dtypes.U8:
            raise TypeError(f"the data of a Tensor of {self.packed} must be uint8, got {data.dtype}")
        return dtypes.as_dtype(self.packed, "packed", dtypes.PACKED)

    def shape(self, data: Any) -> Shape:
        """The logical shape of the tensor that `data` holds."""
        layout, dtype = self.full_layout(data), self.dtype(data)
        counts = list(data.shape[: layout.rank])
        if self.packed and not layout.blocks:
            counts[-1] *= dtypes.per_byte(dtype)
        shape = tuple(
            counts[layout.outer.index(axis)] * layout.block(axis) if extent is None else extent
            for axis, extent in enumerate(_last(self.extents, layout.rank, None))
        )
        if (needed := storage.stored_shape(shape, layout, dtype)) != tuple(data.shape):
            raise ValueError(
                f"the data of a Tensor of shape {shape} in layout {layout} must have shape {needed}, "
                f"got {data.shape}. {_SPLIT_ADVICE}"
            )
        return shape


_compared = operator.attrgetter(*(f.name for f in fields(Format) if f.compare))

SERIALIZED = (Format, Coding, Grouping, Layout, Range, Ranges)
"""The classes of which a format is made."""
