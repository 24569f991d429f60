"""`Storage`: how a value lies in memory, if a kernel can read it there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.compiler.arrangements import Arrangement
from jdnn.compiler.graph import Value
from jdnn.core import dtypes, storage
from jdnn.core.dtypes import DType
from jdnn.core.meshes import Split
from jdnn.layouts import Shape
from jdnn.ops.quantization import dequantize
from jdnn.primitives import sharding
from jdnn.stacks import Layer, layer_of
from jdnn.tensor import Tensor, as_tensor, with_ranges

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Storage:
    """A value as a view of a `Tensor` argument or of a plain array: through transposes, reshapes, casts and indexing.

    It is a pytree. Its leaves are the graph's values while a pattern matches, and arrays while a replacement is traced.

    Attributes:
        stored: The tensor, or the stack of which it is the layer at `position`.
        twin: In a `scan` over a stack of floats, the same layer as the loop slices it. Derivatives go through the
            twin and never the stack, whose gradient would be added up whole at each step. Otherwise nothing reads it.
        arrangement: How the axes of the value follow those of the tensor.
        dtype: The type of the value.
        name: The path of the argument, perhaps empty; None for a plain array.
        origin: For each axis of the tensor, that of the argument.
        rounded: Whether a cast to `dtype` lost precision.
        indexed: The axes of the argument that `position` counts along, slowest first.
    """

    stored: Tensor
    position: Any
    twin: Tensor | None
    arrangement: Arrangement = field(metadata=_STATIC)
    dtype: DType = field(metadata=_STATIC)
    name: str | None = field(metadata=_STATIC)
    origin: tuple[int, ...] = field(metadata=_STATIC)
    rounded: bool = field(default=False, metadata=_STATIC)
    indexed: tuple[int, ...] = field(default=(), metadata=_STATIC)

    @staticmethod
    def of(x: Any, name: str | None = None) -> Storage:
        """A `Tensor`, an array or a graph's value as it is."""
        if not isinstance(x, Tensor):
            x = x if isinstance(x, jax.Array | Value) else jnp.asarray(x)
            return Storage(Tensor(x), None, None, Arrangement.of(x.shape), x.dtype, name, tuple(range(x.ndim)))
        t = as_tensor(x, name or "an operand")
        stored, position = layer_of(t) or (t, None)
        stored = lax.stop_gradient(stored) if name is not None and is_frozen(t) else stored
        return Storage(stored, position, None, Arrangement.of(t.shape), t.logical_dtype, name, tuple(range(t.ndim)))

    @property
    def is_packed(self) -> bool:
        return self.name is not None

    @property
    def is_whole(self) -> bool:
        """Whether the value is just what `stored` stands for."""
        is_in_order = self.origin == tuple(range(self.stored.ndim)) and self.arrangement == Arrangement.of(self.shape)
        return is_in_order and self.position is None and self.dtype == self.stored.logical_dtype and not self.rounded

    def anonymous(self) -> Storage:
        """Without what tells one layer's weights from the next's, so that they share a trace."""
        return replace(self, name="") if self.name else self

    def without_ranges(self) -> Storage:
        """With activations that are scaled as they come, if they are not codes already."""
        return replace(self, stored=with_ranges(self.stored, None)) if self.stored.format.ranges else self

    @property
    def shape(self) -> Shape:
        return self.arrangement.shape

    @property
    def tensor(self) -> Tensor:
        """What a product reads in place."""
        return self.stored if self.position is None else Layer(self.stored, self.position).view()

    @property
    def sliced(self) -> Tensor:
        """What everything else reads."""
        return self.tensor if self.twin is None else self.twin

    def array(self) -> jax.Array:
        t = self.sliced
        if not self.is_packed:
            values = t.data if t.layout.is_plain else t.codes()
        else:
            values = dequantize(t, self.dtype) if t.is_quantized else t.codes()
        return self.arrangement.of_base(values if values.dtype == self.dtype else values.astype(self.dtype))

    def can_flip(self, axis: int) -> bool:
        """Whether an axis of the value is a whole axis of the data, of whole bytes, along which no scale varies."""
        t, own = self.tensor, self.arrangement.whole(axis)
        if own is None or t.format.coding or t.layout.block(own) > 1:
            return False
        shares_bytes = t.dtype in dtypes.PACKED and t.layout.digits(t.shape)[-1].axis == own
        return not shares_bytes and all(storage.group_counts(t.shape, g)[own] == 1 for g in t.groups if g)

    def flipped(self, axes: Sequence[int]) -> Storage:
        """The value reversed along `axes` that it `can_flip`: a copy of the data, in the same format."""
        t = self.sliced
        data = lax.rev(t.data, [t.layout.outer.index(self.arrangement.axes[axis][0].axis) for axis in axes])
        return replace(self, stored=Tensor(data, *t.leaves[1:], format=t.format), position=None, twin=None)

    def as_stack(self, axis: int) -> Storage | None:
        """The same value with its `axis` as the first of `stored`, if each index there is a matrix to read in place."""
        own = self.arrangement.whole(axis)
        rest = [a for a in range(len(self.origin)) if a != own]
        if own is None or sum(self.arrangement.base[a] != 1 for a in rest) < 2 or 0 in self.arrangement.base:
            return None
        order = (own, *rest)
        stored, twin = self.stored, self.twin
        if own and not self.is_packed:
            return None
        if own:
            stored = _led_by(stored, order if self.position is None else (0, *(a + 1 for a in order)))
            twin = None if twin is None else _led_by(twin, order)
        if not _has_layers(stored, 1 + (self.position is not None)):
            return None
        origin = tuple(self.origin[a] for a in order)
        return replace(self, stored=stored, twin=twin, arrangement=self.arrangement.rebased(order), origin=origin)

    def layer(self, position: Any, twin: Tensor | None = None) -> Storage:
        """After `as_stack`, the value at one index, within range, of that axis, which keeps length 1."""
        stored = self.stored
        if self.position is not None:  # a stack of stacks is one long stack
            position = self.position * stored.shape[1] + position
            outer, inner = stored.shape[:2]
            leaves = (leaf if leaf is None else _merged(leaf, outer, inner) for leaf in stored.leaves)
            stored = Tensor(*leaves, format=stored[0].format)
        if twin is None and self.twin is not None:
            twin = self.twin[position % len(self.twin)]
        arrangement = self.arrangement.rebased(range(1, len(self.origin)))
        axes: Any = {"origin": self.origin[1:], "indexed": (*self.indexed, self.origin[0])}
        return replace(self, stored=stored, position=position, twin=twin, arrangement=arrangement, **axes)

    def specs(self, split: Split) -> Storage:
        """The `PartitionSpec` of each leaf, for this `split` of the tensor's axes."""
        if self.position is None:
            return replace(self, stored=sharding.leaf_specs(self.stored, split))
        stored = sharding.leaf_specs(self.stored, ((), *split))
        twin = None if self.twin is None else sharding.leaf_specs(self.twin, split)
        return replace(self, stored=stored, position=jax.P(), twin=twin)

    def __str__(self) -> str:
        return f"{self.name}: " * bool(self.name) + f"{self.stored.dtype}{list(self.arrangement.base)}"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Filled:
    """An array of one known number, which JAX has hoisted out of a body whose patterns must see that number."""

    number: str
    shape: Shape
    dtype: DType

    def array(self) -> jax.Array:
        return lax.full(self.shape, float(self.number), self.dtype)


def is_storage(x: Any) -> bool:
    return isinstance(x, Storage)


def is_packed(x: Any) -> bool:
    return isinstance(x, Storage) and x.is_packed


def is_frozen(t: Tensor) -> bool:
    """Whether `t` holds codes, which no optimizer may touch."""
    return t.is_quantized or t.dtype in dtypes.CODES


def _has_layers(t: Tensor, depth: int) -> bool:
    """Whether the first `depth` axes can be indexed in turn."""
    try:
        for _ in range(depth):
            outlines = (x if x is None else jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in t.leaves)
            t = Tensor(*outlines, format=t[0].format)
    except IndexError:
        return False
    return True


def _led_by(t: Tensor, order: tuple[int, ...]) -> Tensor:
    """`t` transposed. Row-major floats are moved, as they would be without jdnn, so that they can be indexed."""
    if t.layout.is_plain and t.dtype in dtypes.FLOATS and not t.is_quantized:
        return Tensor(lax.transpose(t.data, order), format=t.format)
    return t.transpose(order)


def _merged(leaf: Any, outer: int, inner: int) -> jax.Array:
    """The first two axes as one. A scale that layers share is repeated."""
    rest = leaf.shape[2:]
    return jnp.broadcast_to(leaf, (outer, inner, *rest)).reshape(outer * inner, *rest)
