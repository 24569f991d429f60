"""`Tensor`: an array in a layout, with its scales and zero points, as a pytree."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jdnn import treemaps
from jdnn.core import buffers, codec, codes, dtypes, eager, misuse, slices, storage
from jdnn.core.dtypes import DType
from jdnn.core.misuse import CURE
from jdnn.formats import GROUPED, SERIALIZED, STATIC, Format, Grouping, Ranges, as_activations
from jdnn.layouts import Layout, Shape, as_integers, as_layout, as_shape

LEAVES = ("data", *GROUPED)
_PLAIN = Format()
_PAIRED = ("scale", "offset")


class Tensor(metaclass=misuse.NoArray):
    """Values in a memory layout, perhaps quantized. `pack`, `quantize`, `prepack` and `reorder` make one.

    Invariants:
        * The leaves are `data` and, where there are any, `scale` and `zero_point`, both of the logical rank.
        * With a `Coding` the rest of `LEAVES` follow, also of that rank. Only `load_pretrained` makes such a tensor.
        * `shape`, `dtype` and `layout` are read off the leaves. Leading axes added to them are batch axes.
        * A 4-bit type lies two values to a uint8 along the last physical axis, the even one in the low nibble.
          uint2 lies four to one, likewise.
        * Padding is zero in every tensor that jdnn returns, and no result depends on it.
        * Unflattening takes any leaves but those that `treemaps` refuses; reading `shape` checks that they fit.
    """

    __slots__ = ("__weakref__", "_format", "_leaves", "_node_data")
    __array_ufunc__ = None  # makes NumPy leave `array @ tensor` to this class

    def __init__(
        self, data: Any, scale: Any = None, zero_point: Any = None, *coded: Any, format: Format = _PLAIN
    ) -> None:
        self._leaves = (data, scale, zero_point, *coded)
        if not format.types and (format.scale or format.zero_point or format.packed or format.logical):
            format = format.with_types(self._leaves)
        self._format = format
        self._node_data: treemaps.NodeData | None = None

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {"_format": self._format, "_leaves": self._leaves}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        layer = state[1].get("layer")  # how an earlier jdnn pickled a view
        t = restored(layer.view().held if layer else state[1]["_leaves"], state[1]["_format"])
        Tensor.__init__(self, *t.held, format=t.format)

    @property
    def format(self) -> Format:
        return self._format

    @property
    def leaves(self) -> tuple[Any, ...]:
        """The data, scale and zero point as they are stored, then those of a coding; None for an absent one."""
        return slices.read(self._leaves)

    @property
    def held(self) -> tuple[Any, ...]:
        """`leaves`, with those of ``stack[i]`` still unread."""
        return self._leaves

    @property
    def data(self) -> jax.Array:
        """The values in physical order."""
        return self.leaves[0]

    @property
    def scale(self) -> jax.Array | None:
        """One scale a group, in logical axis order."""
        return _with_super("scale", self)

    @property
    def offset(self) -> jax.Array | None:
        """What is added to each group's scaled values, in logical axis order."""
        return _with_super("offset", self)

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
        scale, zero_point, *_ = self.leaf_groups
        return scale, zero_point

    @property
    def leaf_groups(self) -> tuple[Any, ...]:
        """The same for each leaf after the data."""
        return self._groups(self.format.shape(self._leaves[0]))

    def _groups(self, shape: Shape) -> tuple[Any, ...]:
        found, groupings = [], self.format.groupings
        if len(self._leaves) != 1 + len(groupings):
            raise ValueError(
                f"a Tensor must have the {1 + len(groupings)} leaves of its format, got {len(self._leaves)}"
            )
        for name, leaf, grouping in zip(GROUPED, self._leaves[1:], groupings, strict=False):
            if (leaf is None) != (grouping is None):
                raise ValueError(
                    f"a Tensor must have a {name} exactly when its format has; `as_quantized` attaches one"
                )
            found.append(grouping and grouping.resolve(shape, leaf, name))
        if self.format.coding is not None:
            self.format.coding.check(shape, self.dtype, self._leaves[1:], found)
        return tuple(found)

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
        """The type of the array for which it stands under `accelerate`. It follows a cast of the leaves."""
        if (cast := cast_dtype(self)) is not None:
            return cast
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
        return self.format.is_quantized

    @property
    def activations(self) -> str | None:
        """What a product with these weights narrows its other factor to: None, "int8", "static_int8" or "bfloat16"."""
        return STATIC if self.format.ranges else self.format.activations

    def with_activations(self, activations: Any) -> Tensor:
        """A view with another choice of `activations`, as in `prepack`; None turns narrowing off."""
        if self.format.ranges and isinstance(activations, str) and activations == STATIC:
            return self
        format = replace(self.format, activations=as_activations(activations, self.dtype), ranges=None)
        return Tensor(*self._leaves, format=format)

    def codes(self) -> jax.Array:
        """The stored values in logical axis order. Codes of 3, 5 or 6 bits come as uint8."""
        if self.format.coding and self.format.coding.high_bits:
            return _whole_codes(self, logical_values(self), spread_leaves(self))
        return logical_values(self).astype(self.dtype)

    def astype(self, dtype: Any) -> Tensor:
        """The same layout with values of another floating type."""
        if self.is_quantized or self.format.packed:
            raise TypeError(f"astype needs an unquantized Tensor, got {self!r}: {CURE}; or use `reorder`, `dequantize`")
        dtype = dtypes.as_dtype(dtype, "dtype", dtypes.FLOATS + dtypes.WIDE)
        return Tensor(cleanly_padded(self).astype(dtype), format=self.format)

    def transpose(self, axes: Sequence[int] | None = None, *more: int) -> Tensor:
        """A view with the axes permuted, by default reversed. Nothing is copied."""
        if more:
            raise TypeError(f"axes must be one sequence for a Tensor, got {(axes, *more)}: {CURE}")
        shape, rank = self.shape, self.ndim
        given = reversed(range(rank)) if axes is None else as_integers(axes, "axes")
        order = tuple(a + rank if a < 0 else a for a in given)
        if sorted(order) != list(range(rank)):
            raise ValueError(f"axes must permute the {rank} axes of the Tensor, got {axes}")
        format = settled_format(self).with_groupings(
            grouping and Grouping(tuple(sizes[a] for a in order), grouping.order.with_rank(rank).transposed(order).core)
            for grouping, sizes in zip(self.format.groupings, self.leaf_groups, strict=True)
        )
        if format.coding is not None:
            format = replace(format, coding=replace(format.coding, axis=order.index(format.coding.axis + rank) - rank))
        shape, layout = tuple(shape[a] for a in order), self.layout.transposed(order)
        return Tensor(*self._leaves, format=format.for_data(shape, layout, self.dtype))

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
        groupings = [g for g in format.groupings if g is not None]
        ranks = [format.layout.rank, len(format.extents), bool(format.packed), *(g.order.rank for g in groupings)]
        ranks += [-format.coding.axis] if format.coding else []
        if max(ranks) >= len(shape) or any(groups and groups[0] > 1 for groups in self.leaf_groups):
            raise IndexError(
                f"indexing needs a first axis that is outermost in memory, without blocks or groups, got {self!r}: "
                f"{CURE}; or use `jdnn.take`"
            )
        position = slices.as_position(index, shape[0])
        return Tensor(*slices.of(self.leaves, position), format=format.of_last_axes(len(shape) - 1))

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
        if self.is_quantized or isinstance(values := unpack(self), jax.core.Tracer):
            raise TypeError(
                f"a Tensor must be unquantized and not traced to become an array, got {self!r}: {CURE}; "
                "or use `dequantize`"
            )
        return np.array(values, dtype)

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
            for name, leaf, groups in zip(GROUPED, self._leaves[1:], self.leaf_groups, strict=False):
                parts += [f"{name}={leaf.dtype} per {groups}"] if leaf is not None else []
            parts += ["table of 16"] if self.format.coding and self.format.coding.table else []
        except (AttributeError, TypeError, ValueError):  # the leaves are no arrays, or do not fit together
            parts = [f"{name}={leaf!r}" for name, leaf in zip(LEAVES, self._leaves, strict=False) if leaf is not None]
        parts += [f"activations={self.activations!r}"] if self.activations else []
        return f"Tensor({', '.join(parts)})"


misuse.refuse_array_members(Tensor)

TensorLike: TypeAlias = "Tensor | jax.Array | np.ndarray"


def _in_logical_order(leaf: Any, grouping: Grouping | None) -> Any:
    if grouping is None or not grouping.order.rank or not hasattr(leaf, "ndim"):
        return leaf
    return leaf.transpose(np.argsort(grouping.order.with_rank(leaf.ndim).outer).tolist())


def cast_dtype(t: Tensor) -> DType | None:
    """The floating type to which the leaves of `t` have been cast since it was made, if its format shows one."""
    leaves = (t._leaves[0], t._leaves[t.format.factor_leaf]) if t.format.types else ()
    changed = (leaf.dtype for leaf, own in zip(leaves, t.format.types, strict=True) if leaf.dtype != own)
    return next((dtype for dtype in changed if dtype in dtypes.FLOATS), None)


def settled_format(t: Tensor) -> Format:
    """The format for other leaves with the values of `t`: it has no `types`, and states the result of a cast."""
    cast = cast_dtype(t)
    if cast is None:
        return replace(t.format, types=())
    is_usual = cast == (dtypes.F32 if t.is_quantized else t.dtype)
    return replace(t.format, types=(), logical=None if is_usual else cast.name)


def grouped_leaves(t: Tensor) -> dict[str, tuple[Any, tuple[int, ...]]]:
    """The leaves after the data that `t` has, by name: each in logical axis order, with its group sizes."""
    found = zip(GROUPED, t.leaves[1:], t.format.groupings, t.leaf_groups, strict=False)
    return {name: (_in_logical_order(leaf, g), groups) for name, leaf, g, groups in found if g is not None}


def spread_leaves(t: Tensor) -> dict[str, jax.Array]:
    """`grouped_leaves`, each broadcastable to the shape of `t`."""
    return {name: storage.spread(leaf, t.shape, groups) for name, (leaf, groups) in grouped_leaves(t).items()}


def _with_super(name: str, t: Tensor) -> Any:
    if t.format.coding is None or is_smoothed(t):
        return _in_logical_order(t.leaves[1], t.format.scale) if name == "scale" else None
    found = grouped_leaves(t)
    if t.format.coding.is_paired:
        found[name] = storage.nibble(found["scale"][0], _PAIRED.index(name)), found["scale"][1]
    if f"super_{name}" not in found:
        return found.get(name, (None,))[0]
    (small, fine), (shared, coarse) = found[name], found[f"super_{name}"]
    ratios = tuple(size if size == storage.WHOLE else size // own for own, size in zip(fine, coarse, strict=True))
    return small.astype(dtypes.F32) * storage.spread(shared.astype(dtypes.F32), small.shape, ratios)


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
    if slices.are_unread(x.held):
        return x
    x = Tensor(
        *(leaf if leaf is None else as_array(leaf, f"each leaf of {name}") for leaf in x.leaves), format=x.format
    )
    treemaps.check_codes(x.format, x.leaves)
    scale, zero_point = x.leaves[1:3]
    if scale is not None and x.format.coding is None:  # a coding checks its own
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


def restored(leaves: Sequence[Any], format: Format) -> Tensor:
    """A tensor as it was stored. An earlier jdnn kept uint2 as JAX's own arrays."""
    if not isinstance(leaves[0], jax.Array | np.ndarray) or leaves[0].dtype != dtypes.U2:
        return Tensor(*leaves, format=format)
    wide = Tensor(jnp.asarray(leaves[0], dtypes.U8), format=format)
    return from_values(logical_values(wide), wide.layout, dtypes.U2)


def logical_values(t: Tensor) -> jax.Array:
    """The stored values in logical order, as the carrier of their type."""
    return storage.load(t.data, t.shape, t.layout, t.dtype)


def cleanly_padded(t: Tensor) -> jax.Array:
    """The data of `t` with zeros in its padding."""
    if 8 * math.prod(t.data.shape) * t.data.dtype.itemsize == t.size * dtypes.bits(t.dtype):
        return t.data
    return storage.store(logical_values(t), t.layout, t.dtype)


def real_values(t: Tensor, dtype: DType) -> jax.Array:
    """What the codes stand for, in logical order, computed in the floating `dtype`."""
    return decoded(t, logical_values(t), spread_leaves(t), dtype)


def decoded(t: Tensor, stored: jax.Array, spread: dict[str, jax.Array], dtype: DType, start: Any = 0) -> jax.Array:
    """`real_values` of a part of `t`, from its `stored` values and `spread_leaves`. See `widened` for `start`."""
    if (coding := t.format.coding) is None:
        return storage.decode(stored, spread.get("scale"), spread.get("zero_point"), dtype)
    if coding.is_paired:
        spread = spread | {name: storage.nibble(spread["scale"], i) for i, name in enumerate(_PAIRED)}
    scale, offset = (storage.times(spread.get(name), spread.get(f"super_{name}")) for name in _PAIRED)
    whole = _whole_codes(t, stored, spread, start)
    whole = codes.looked_up(whole, coding.table) if coding.table else whole
    values = storage.decode(whole, scale, spread.get("zero_point"), dtype, offset)
    if coding.permutation is None:
        return values
    return codes.gathered(values, jnp.argsort(spread["permutation"], coding.axis), coding.axis)


def _whole_codes(t: Tensor, low: jax.Array, spread: dict[str, jax.Array], start: Any = 0) -> Any:
    if (coding := t.format.coding) is None or coding.high_bits is None:
        return low
    per_word = t.leaf_groups[GROUPED.index("high_bits")][coding.axis]
    return codes.widened(low, t.dtype, spread["high_bits"], per_word, coding.axis, start)


def without_coding(t: Tensor) -> Tensor:
    """`t` for an operation that knows only scales and zero points: as float32, if it has more."""
    return t if t.format.coding is None else from_values(real_values(t, dtypes.F32), t.layout, dtypes.F32)


def is_smoothed(t: Tensor) -> bool:
    """Whether its `super_scale` is a factor for each input, which a product applies to src."""
    return bool(t.format.coding and t.format.coding.super_scale) and not dtypes.is_integer(t.held[1].dtype)


def without_smoothing(t: Tensor) -> Tensor:
    return Tensor(*t.held[:3], format=replace(settled_format(t), coding=None))


def in_stored_order(t: Tensor) -> Tensor:
    """`t` without its permutation: the tensor that it is a permutation of."""
    format = t.format.with_groupings((*t.format.groupings[:-1], None))
    if format.coding and (format.coding.table or any(format.coding.groupings)):
        return Tensor(*t.held[:-1], None, format=format)
    return Tensor(*t.held[:3], format=replace(format, coding=None))


def with_ranges(t: Tensor, ranges: Ranges | None) -> Tensor:
    """`t` with static int8 activations. With None, static ones become dynamic, and any others stay."""
    activations = as_activations("int8", t.dtype) if ranges else t.format.activations
    return Tensor(*t.held, format=replace(t.format, activations=activations, ranges=ranges))


def with_headroom(t: Tensor, words: int) -> Tensor:
    return Tensor(*t.held, format=replace(t.format, headroom=words))


def codes_of(t: Tensor) -> Tensor:
    """`t` without its scale and zero point."""
    return Tensor(t.data, format=Format.of(t.shape, t.layout, t.dtype))


def with_data(t: Tensor, data: jax.Array, layout: Layout, dtype: DType) -> Tensor:
    """The shape, the quantization and the activations of `t` over other stored `data`."""
    return Tensor(data, *t.leaves[1:], format=settled_format(t).for_data(t.shape, layout, dtype))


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


def _flatten(t: Tensor) -> tuple[tuple[Any, ...], treemaps.NodeData]:
    if t._node_data is None:
        t._node_data = treemaps.NodeData(t._format, t)
    return t.leaves, t._node_data


def _flatten_with_keys(t: Tensor) -> tuple[list[tuple[Any, Any]], treemaps.NodeData]:
    leaves, node_data = _flatten(t)
    return list(zip(map(jax.tree_util.GetAttrKey, LEAVES), leaves, strict=False)), node_data


def _unflatten(node_data: Any, leaves: Any) -> Tensor:
    """A treedef that was pickled or exported holds the bare format."""
    format, source = (node_data, None) if type(node_data) is Format else (node_data.format, node_data.source())
    t = Tensor(*leaves, format=format)
    treemaps.check(format, None if source is None else source._leaves, t._leaves)
    return t


jax.tree_util.register_pytree_with_keys(Tensor, _flatten_with_keys, _unflatten, _flatten)
jax.export.register_pytree_node_serialization(
    Tensor,
    serialized_name="jdnn.Tensor",
    serialize_auxdata=lambda node_data: codec.dumps(getattr(node_data, "format", node_data)).encode(),
    deserialize_auxdata=lambda text: codec.loads(text, SERIALIZED),
)
