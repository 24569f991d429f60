"""`Tensor`: an array in a layout, with its scales and zero points, as a pytree."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdnn.core import buffers, codec, dtypes, eager, storage
from jdnn.core.dtypes import DType
from jdnn.formats import Format, Grouping, as_activations
from jdnn.layouts import Layout, Shape, as_integers, as_layout, as_shape

_LEAVES = ("data", "scale", "zero_point")


class Tensor:
    """Values in a memory layout, perhaps quantized. `pack`, `quantize`, `prepack` and `reorder` make one.

    Invariants:
        * The leaves are `data` and, where there are any, `scale` and `zero_point`, both of the logical rank.
        * `shape`, `dtype` and `layout` are read off the leaves. Leading axes added to them are batch axes.
        * A 4-bit type lies two values to a uint8 along the last physical axis, the even one in the low nibble.
        * Padding is zero in every tensor that jdnn returns, and no result depends on it.
        * Unflattening checks nothing; reading `shape` checks that the leaves fit together.
    """

    __slots__ = ("__weakref__", "_format", "_leaves", "layer")
    __array_ufunc__ = None  # makes NumPy leave `array @ tensor` to this class

    def __init__(self, data: Any, scale: Any = None, zero_point: Any = None, *, format: Format = Format()) -> None:  # noqa: B008
        self._leaves = (data, scale, zero_point)
        self._format = format
        self.layer: Layer | None = None

    @property
    def format(self) -> Format:
        return self._format

    @property
    def leaves(self) -> tuple[Any, Any, Any]:
        """The data, scale and zero point as they are stored; None for one that is absent."""
        if self.layer is None:
            return self._leaves
        data, scale, zero_point = map(self.layer.slice, self.layer.stack.leaves)
        return data, scale, zero_point

    @property
    def data(self) -> jax.Array:
        """The values in physical order."""
        return self.leaves[0]

    @property
    def scale(self) -> jax.Array | None:
        """One scale a group, in logical axis order."""
        return _in_logical_order(self.leaves[1], self.format.scale)

    @property
    def zero_point(self) -> jax.Array | None:
        """One zero point a group, in logical axis order."""
        return _in_logical_order(self.leaves[2], self.format.zero_point)

    @property
    def shape(self) -> Shape:
        """The logical shape."""
        shape = self.format.shape(self._leaves[0])
        self._groups(shape)
        return shape

    @property
    def groups(self) -> tuple[Any, Any]:
        """The group size along every axis, of the scale and of the zero point; None for one that is absent."""
        return self._groups(self.shape)

    def _groups(self, shape: Shape) -> tuple[Any, Any]:
        found = []
        groupings = (self.format.scale, self.format.zero_point)
        for name, leaf, grouping in zip(_LEAVES[1:], self._leaves[1:], groupings, strict=True):
            if (leaf is None) != (grouping is None):
                raise ValueError(
                    f"a Tensor must have a {name} exactly when its format has; `as_quantized` attaches one"
                )
            found.append(grouping and grouping.resolve(shape, leaf, name))
        return found[0], found[1]

    @property
    def ndim(self) -> int:
        return self.layout.rank

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        """The stored type."""
        return self.format.dtype(self._leaves[0])

    @property
    def logical_dtype(self) -> DType:
        """The type of the array for which it stands under `accelerate`."""
        if self.format.logical is not None:
            return dtypes.as_dtype(self.format.logical, "logical", dtypes.FLOATS)
        return dtypes.F32 if self.is_quantized else self.dtype

    @property
    def layout(self) -> Layout:
        return self.format.full_layout(self._leaves[0])

    @property
    def nbytes(self) -> int:
        """The size of all leaves, padding included."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._leaves if leaf is not None)

    @property
    def is_quantized(self) -> bool:
        """Whether there is a scale or a zero point."""
        return self.format.scale is not None or self.format.zero_point is not None

    @property
    def activations(self) -> str | None:
        """What a product with these weights narrows its other factor to: None, "int8" or "bfloat16"."""
        return self.format.activations

    def with_activations(self, activations: Any) -> Tensor:
        """A view with another choice of `activations`, as in `prepack`; None turns narrowing off."""
        if self.layer is not None:
            return Layer(self.layer.stack.with_activations(activations), self.layer.position).view()
        return Tensor(*self.leaves, format=replace(self.format, activations=as_activations(activations, self.dtype)))

    def codes(self) -> jax.Array:
        """The stored values in logical order."""
        return logical_values(self).astype(self.dtype)

    def astype(self, dtype: Any) -> Tensor:
        """The same layout with values of another floating type."""
        if self.is_quantized or self.format.packed:
            raise TypeError(f"astype needs an unquantized Tensor, got {self!r}: use `reorder` or `dequantize`")
        dtype = dtypes.as_dtype(dtype, "dtype", dtypes.FLOATS + dtypes.WIDE)
        return Tensor(cleanly_padded(self).astype(dtype), format=self.format)

    def transpose(self, axes: Sequence[int] | None = None) -> Tensor:
        """A view with the axes permuted, by default reversed. Nothing is copied."""
        shape, rank = self.shape, self.ndim
        given = reversed(range(rank)) if axes is None else as_integers(axes, "axes")
        order = tuple(a + rank if a < 0 else a for a in given)
        if sorted(order) != list(range(rank)):
            raise ValueError(f"axes must permute the {rank} axes of the Tensor, got {axes}")
        if self.layer is not None:
            return Layer(self.layer.stack.transpose((0, *(a + 1 for a in order))), self.layer.position).view()
        scale, zero_point = (
            grouping and Grouping(tuple(sizes[a] for a in order), grouping.order.with_rank(rank).transposed(order).core)
            for grouping, sizes in zip((self.format.scale, self.format.zero_point), self.groups, strict=True)
        )
        shape, layout = tuple(shape[a] for a in order), self.layout.transposed(order)
        format = Format.of(shape, layout, self.dtype, scale, zero_point, self.activations)
        return Tensor(*self.leaves, format=replace(format, logical=self.format.logical))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return self.transpose((*range(self.ndim - 2), -1, -2))

    def __getitem__(self, index: Any) -> Tensor:
        """One layer of a stack, as a view. A traced `index` is clamped to the stack, as in JAX."""
        shape, format = self.shape, self.format
        groupings = [g for g in (format.scale, format.zero_point) if g is not None]
        ranks = [format.layout.rank, len(format.extents), bool(format.packed), *(g.order.rank for g in groupings)]
        if max(ranks) >= len(shape) or any(groups and groups[0] > 1 for groups in self.groups):
            raise IndexError(
                f"indexing needs a first axis that is outermost in memory, without blocks or groups, got {self!r}: "
                "use `jdnn.take`"
            )
        return Layer(Tensor(*self.leaves, format=format), _layer_index(index, shape[0])).view()

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() needs a Tensor with an axis, got a scalar")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    if TYPE_CHECKING:  # `ops.matmul` attaches these

        def __matmul__(self, other: TensorLike) -> Any: ...
        def __rmatmul__(self, other: TensorLike) -> Any: ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(unpack(self), dtype)

    @staticmethod
    def from_buffer(
        flat: Any,
        shape: Sequence[int],
        layout: str | Layout | None = None,
        *,
        strides: Sequence[int] | None = None,
        dtype: Any = None,
    ) -> Tensor:
        """Reads the bytes of a oneDNN memory.

        Args:
            flat: A one-dimensional array of elements, or of bytes (uint8 or a bytes-like object) if `dtype` is given.
            shape: The logical shape.
            layout: The format tag; row-major by default.
            strides: Instead of `layout`, the stride of each axis in elements. The gaps that leading dimensions
                leave are dropped: the result is dense, with its axes in the order of the strides.
            dtype: The element type; that of `flat` by default.
        """
        shape = as_shape(shape)
        values, found, element = buffers.read(flat, shape, layout, strides, dtype)
        return from_values(values, found, element)

    def to_buffer(self) -> jax.Array:
        """The bytes of the oneDNN memory with this shape, type and layout, as flat uint8. Scales are not among them."""
        return buffers.write(logical_values(self), self.layout, self.dtype)

    def __repr__(self) -> str:
        try:
            parts = [f"{self.dtype}{list(self.shape)}", f"layout={self.layout.tag!r}"]
            for name, leaf, groups in zip(_LEAVES[1:], self._leaves[1:], self.groups, strict=True):
                parts += [f"{name}={leaf.dtype} per {groups}"] if leaf is not None else []
        except (AttributeError, TypeError, ValueError):  # the leaves are no arrays, or do not fit together
            parts = [f"{name}={leaf!r}" for name, leaf in zip(_LEAVES, self._leaves, strict=True) if leaf is not None]
        parts += [f"activations={self.activations!r}"] if self.activations else []
        return f"Tensor({', '.join(parts)})"


class Layer(NamedTuple):
    """What ``stack[index]`` is a view of. A product reads it in place; all else, flattening too, sees the slice."""

    stack: Tensor
    position: Any

    def view(self) -> Tensor:
        format, rank = self.stack.format, self.stack.ndim - 1
        scale, zero_point = (
            g and replace(g, sizes=g.sizes[max(0, len(g.sizes) - rank) :]) for g in (format.scale, format.zero_point)
        )
        outlines = (None if x is None else jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self.stack.leaves)
        view = Tensor(*outlines, format=replace(format, scale=scale, zero_point=zero_point))
        view.layer = self
        return view

    def slice(self, leaf: Any) -> Any:
        # The position is clamped, so a scale that all layers share needs no case of its own.
        return None if leaf is None else lax.dynamic_index_in_dim(leaf, self.position, keepdims=False)


TensorLike: TypeAlias = "Tensor | jax.Array | np.ndarray"


def _layer_index(index: Any, length: int) -> Any:
    scalar = isinstance(index, int | np.generic | np.ndarray | jax.Array) and not getattr(index, "ndim", 0)
    if not scalar or not dtypes.is_integer(np.dtype(getattr(index, "dtype", type(index)))):
        raise TypeError(f"index must be one integer, got {index!r}: `jdnn.take` reads several rows")
    if isinstance(index, jax.core.Tracer) and length != 0:
        index = dtypes.cast(index, dtypes.S32)  # type: ignore[arg-type]
        return jnp.clip(jnp.where(index < 0, index + length, index), 0, length - 1)
    if length == 0 or not -length <= operator.index(index) < length:
        raise IndexError(f"index must lie within the {length} layers of the stack, got {index}")
    return np.int32(operator.index(index) % length)


def _in_logical_order(leaf: Any, grouping: Grouping | None) -> Any:
    if grouping is None or not grouping.order.rank or not hasattr(leaf, "ndim"):
        return leaf
    return leaf.transpose(np.argsort(grouping.order.with_rank(leaf.ndim).outer).tolist())


def as_array(x: Any, name: str) -> jax.Array:
    """The argument called `name`, an array or a number, as a JAX array."""
    if isinstance(x, jax.Array) and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return x
    if isinstance(x, np.ndarray | np.generic | int | float | complex) or hasattr(x, "__jax_array__"):
        try:
            array = jnp.asarray(x)
        except (TypeError, OverflowError):
            pass
        else:
            if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu" and x.dtype != array.dtype and x.size:
                low, high = dtypes.limits(array.dtype)
                if x.min() < low or x.max() > high:
                    raise ValueError(f"{name} must fit {array.dtype} while x64 is off, got {x.min()} to {x.max()}")
            return array
    buffers.refuse_foreign(x, name)
    came = f"{type(x).__name__} of {x.dtype}" if hasattr(x, "dtype") else type(x).__name__
    raise TypeError(f"{name} must be a JAX array, a NumPy array of numbers or a Tensor, got {came}")


def as_tensor(x: Any, name: str) -> Tensor:
    """The argument called `name` as a `Tensor` whose leaves fit together."""
    if not isinstance(x, Tensor):
        array = as_array(x, name)
        return from_values(array, Layout.plain(array.ndim), array.dtype)
    if x.layer is not None:
        return x
    x = Tensor(
        *(leaf if leaf is None else as_array(leaf, f"each leaf of {name}") for leaf in x.leaves), format=x.format
    )
    _, scale, zero_point = x.leaves
    if scale is not None:
        dtypes.as_dtype(scale.dtype, f"the scale of {name}", (*dtypes.SCALES, dtypes.WIDE[0]))
    if zero_point is not None and not dtypes.is_integer(zero_point.dtype):
        raise TypeError(f"the zero point of {name} must be an integer, got {zero_point.dtype}")
    try:
        x.shape  # noqa: B018
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return x


def as_axis(axis: Any, shape: Shape) -> int:
    """The argument `axis` as a position in `shape`."""
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"axis must be an integer, got {axis!r}")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis must be one of the {len(shape)} axes of shape {shape}, got {axis}")
    return int(axis) % len(shape)


def from_values(values: jax.Array, layout: Layout, dtype: DType) -> Tensor:
    """An unquantized tensor of logical `values`, each exact in `dtype`."""
    format = Format.of(values.shape, layout, dtype)
    return Tensor(values if format == Format() else storage.store(values, layout, dtype), format=format)


def logical_values(t: Tensor) -> jax.Array:
    """The stored values in logical order, as the carrier of their type."""
    return storage.load(t.data, t.shape, t.layout, t.dtype)


def cleanly_padded(t: Tensor) -> jax.Array:
    """The data of `t` with zeros in its padding."""
    if 8 * math.prod(t.data.shape) * t.data.dtype.itemsize == t.size * dtypes.bits(t.dtype):
        return t.data
    return storage.store(logical_values(t), t.layout, t.dtype)


def real_values(t: Tensor, dtype: DType) -> jax.Array:
    """``scale * (codes - zero_point)`` in logical order, computed in the floating `dtype`."""
    scale, zero_point = (
        None if leaf is None else storage.spread(leaf, t.shape, groups)
        for leaf, groups in zip((t.scale, t.zero_point), t.groups, strict=True)
    )
    return storage.decode(logical_values(t), scale, zero_point, dtype)


def codes_of(t: Tensor) -> Tensor:
    """`t` without its scale and zero point."""
    return Tensor(t.data, format=Format.of(t.shape, t.layout, t.dtype))


def with_data(t: Tensor, data: jax.Array, layout: Layout, dtype: DType) -> Tensor:
    """The shape, the quantization and the activations of `t` over other stored `data`."""
    format = Format.of(t.shape, layout, dtype, t.format.scale, t.format.zero_point, t.activations)
    return Tensor(data, *t.leaves[1:], format=replace(format, logical=t.format.logical))


@eager.cached("x")
def pack(x: TensorLike, layout: str | Layout) -> Tensor:
    """Lays `x` out: pad with zeros, reshape, transpose. A quantized `Tensor` keeps its scales."""
    t = as_tensor(x, "x")
    target = as_layout(layout, "layout", t.shape)
    return with_data(t, storage.store(logical_values(t), target, t.dtype), target, t.dtype)


@eager.cached("t")
def unpack(t: TensorLike) -> jax.Array:
    """The values of an unquantized `Tensor` as a plain array."""
    t = as_tensor(t, "t")
    if t.is_quantized:
        raise TypeError(
            f"t must be unquantized, got {t!r}: use `dequantize` for its values or `.codes()` for its codes"
        )
    return t.codes()


def _flatten_with_keys(t: Tensor) -> tuple[list[tuple[Any, Any]], Format]:
    return list(zip(map(jax.tree_util.GetAttrKey, _LEAVES), t.leaves, strict=True)), t.format


jax.tree_util.register_pytree_with_keys(
    Tensor, _flatten_with_keys, lambda format, leaves: Tensor(*leaves, format=format), lambda t: (t.leaves, t.format)
)
jax.export.register_pytree_node_serialization(
    Tensor,
    serialized_name="jdnn.Tensor",
    serialize_auxdata=lambda format: codec.dumps(format).encode(),
    deserialize_auxdata=lambda text: codec.loads(text, (Format, Grouping, Layout)),
)
