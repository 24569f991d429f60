"""What unflattening a `Tensor` refuses: the results of tree maps that took its storage for its values.

JAX, checkpoint libraries and filters unflatten with leaves of every kind, so each check knows one fault by its
signature and lets all else pass. A traced leaf shows the equations that made it; one on the CPU shows its values.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.core import dtypes, private
from jdnn.formats import Format
from jdnn.layouts import Layout

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
_SAMPLE = 1024  # values of a leaf that are compared
_ANCESTORS = 32  # equations before a leaf that are searched


class NodeData:
    """What a treedef holds of a `Tensor`: its format, as which it compares, and a weak reference to it."""

    __slots__ = ("format", "source")

    def __init__(self, format: Format, source: Any) -> None:
        self.format, self.source = format, weakref.ref(source)

    def __eq__(self, other: object) -> bool:
        other = other.format if type(other) is NodeData else other
        return self.format is other or self.format == other

    def __hash__(self) -> int:
        return hash(self.format)

    def __repr__(self) -> str:
        return repr(self.format)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.format,)


def check(format: Format, old: Sequence[Any] | None, new: Sequence[Any]) -> None:
    """Refuses `new` leaves for `format`. `old` are those that were flattened, if they still exist."""
    is_coded = format.is_quantized or format.packed
    if is_coded and len(getattr(new[0], "shape", ())) >= max(format.data_rank, 1):
        check_codes(format, new)
    if old is None or old[0] is new[0]:
        return
    if is_coded:
        if _is_traced_arithmetic(old[0], new[0]) or _is_eager_arithmetic(format, old, new):
            raise _codes_error(format, "must not be computed with, got the result of arithmetic on each leaf")
    elif format.layout.outer:  # which is empty if it is plain
        _check_optimizer_state(format, old[0], new[0])
        if _has_traced_statistics(format, old[0], new[0]) or _is_eagerly_centered(format, old[0], new[0]):
            raise _layout_error(format, "data computed from sums over its stored axes, which are not its own")


def check_matrices(node_data: Any, new: Sequence[Any]) -> None:
    """What else is refused of floats that are a kernel folded into matrices, whose own axes no layout shows."""
    format, source = (node_data, None) if type(node_data) is Format else (node_data.format, node_data.source())
    if new[0] is True and not format.layout.blocks:
        raise _layout_error(format, "a mask for its data, which is a kernel folded into matrices")
    if source is not None and not format.layout.outer:
        check(replace(format, layout=Layout((1, 0))), source.held, new)


def check_codes(format: Format, leaves: Sequence[Any]) -> None:
    """Refuses integer codes that have been promoted or cast. A wider float holds 8-bit floats exactly."""
    if not format.types or getattr(leaves[0], "dtype", None) is (own := format.types[0]):
        return
    if not (isinstance(leaves[0], _ARRAYS) and dtypes.is_integer(own) and jnp.issubdtype(leaves[0].dtype, jnp.number)):
        return
    if (new := leaves[0].dtype).itemsize != own.itemsize or not dtypes.is_integer(new):
        raise _codes_error(format, f"must stay {own}, got {new}")


def _is_traced_arithmetic(old: Any, new: Any) -> bool:
    """Whether `new` is `old` combined with a scalar, or negated."""
    made = private.producer(new)
    if made is None or made.name not in ("mul", "div", "add", "sub", "neg"):
        return False
    return any(x is old for x in made.inputs) and all(x is old or not x.ndim for x in made.inputs)


def _is_eager_arithmetic(format: Format, old: Sequence[Any], new: Sequence[Any]) -> bool:
    """Whether codes went through ``p * c``, ``p / c`` or ``p + c`` with their scale, which keeps their type.

    The scale tells `c`, and the codes must be just what it makes of them. Other weights, as from a checkpoint, are not.
    """
    at = format.factor_leaf
    if not (_are_comparable(old[at], new[at]) and _are_comparable(old[0], new[0])):
        return False
    with np.errstate(all="ignore"):
        before, after = (_sample(leaves[at]).astype(np.float64) for leaves in (old, new))
        usable = np.flatnonzero(np.isfinite(before) & (before != 0))
        if not usable.size:
            return False
        least = usable[np.abs(before[usable]).argmin()]  # which wraps last, if it is an integer
        x, y = before[least], after[least]
        codes, got = _sample(old[0]), _sample(new[0])
        if x == y or y == 0 or not np.isfinite(y) or codes.tobytes() == got.tobytes():
            return False
        for operation, c in ((np.multiply, y / x), (np.divide, x / y), (np.add, y - x)):
            operand = np.rint(c).astype(np.int64) if dtypes.is_integer(codes.dtype) else c
            result = operation(codes, operand.astype(codes.dtype))
            if operand != 0 and np.array_equal(result.astype(np.float64), got.astype(np.float64), equal_nan=True):
                return True
    return False


def _codes_error(format: Format, fault: str) -> TypeError:
    way = "Apply f to the arrays before they are quantized"
    if format.scale is None or not any(map(dtypes.is_integer, format.types[1:])):  # else it is Equinox's `Frozen`
        way += ", or to the values, with `jdnn.accelerate(lambda t: jax.tree.map(f, t))(packed)`"
    return TypeError(
        f"the codes of a quantized Tensor {fault}: `jax.tree.map(f, packed)` and optimizers see its codes and scales, "
        f"not its values. {way}"
    )


def _check_optimizer_state(format: Format, old: Any, new: Any) -> None:
    """Refuses Optax's placeholder for a leaf that a mask leaves out, and statistics of the stored rows or columns."""
    if type(new).__name__ == "MaskedNode" and type(old) is not type(new):
        raise _layout_error(format, "an Optax mask or label for its data, whose axes are not its own")
    rank = format.data_rank
    if len(getattr(new, "shape", ())) >= rank or _holds_statistics(old, rank):
        return
    for x in jax.tree.leaves(new):
        if isinstance(x, _ARRAYS) and 0 < x.ndim < rank and jnp.issubdtype(x.dtype, jnp.floating):
            if isinstance(old, _ARRAYS) and (x.size == old.size or x.shape == old.shape[:-rank][: x.ndim]):
                continue  # it is raveled, or has a number for each tensor of a batch
            raise _layout_error(format, f"shape {x.shape} for its data, which must keep the {rank} axes of its layout")


def _holds_statistics(data: Any, rank: int) -> bool:
    return any(isinstance(x, int | float) or getattr(x, "ndim", rank) < rank for x in jax.tree.leaves(data))


def _has_traced_statistics(format: Format, old: Any, new: Any) -> bool:
    """Whether `new` comes from `old` and a reduction over a part of its layout, or a mean over its padding."""
    if not isinstance(new, jax.core.Tracer) or new.shape != getattr(old, "shape", None):
        return False

    def reduced_axes(x: Any) -> int:
        made = private.producer(x)
        if made is not None and made.name == "broadcast_in_dim":
            return reduced_axes(made.inputs[0])
        if made is None or not made.name.startswith("reduce_") or made.inputs[0].shape != new.shape:
            return 0
        return sum(axis >= new.ndim - format.data_rank for axis in made.params.get("axes", ()))

    ancestors, has_statistics = [new], False
    for x in ancestors:
        made = None if x is old else private.producer(x)
        if made is not None and made.name not in ("transpose", "reshape"):  # before those, the axes were others
            is_mean = made.name == "div" and not made.inputs[1].ndim and reduced_axes(made.inputs[0]) > 0
            has_statistics |= 0 < reduced_axes(x) < format.data_rank or (is_mean and bool(format.extents))
            ancestors += made.inputs[: max(0, _ANCESTORS - len(ancestors))]
    return has_statistics and any(x is old for x in ancestors)


def _is_eagerly_centered(format: Format, old: Any, new: Any) -> bool:
    """Whether `new` is `old` less the mean of each stored row, where that is not the mean of a logical row."""
    if not _are_comparable(old, new) or old.dtype not in dtypes.FLOATS or not old.size or not old.ndim:
        return False
    if old.ndim > format.data_rank and not format.extents:
        return False
    row = np.asarray(old)[0].ravel()
    before, after = row[:_SAMPLE].astype(np.float32), _sample(new)[: row.size].astype(np.float32)
    with np.errstate(all="ignore"):
        shift, rounding = before - after, 4 * float(jnp.finfo(old.dtype).eps) * np.abs(before).max()
        is_shifted = np.ptp(shift) <= rounding < min(np.ptp(before), abs(shift[0]))
        return bool(is_shifted and abs(shift[0] - row.mean(dtype=np.float64)) <= rounding)


def _layout_error(format: Format, came: str) -> ValueError:
    return ValueError(
        f"a Tensor in layout {format.layout} got {came}. Only leading plain axes can be mapped or scanned over, and "
        "only elementwise optimizers work on packed data. Wrap any other, whole, as `jdnn.optax.logical(optimizer)`, "
        "and give it masks and labels as functions of the parameters"
    )


def _are_comparable(old: Any, new: Any) -> bool:
    """Whether both can be read without a copy, and `new` lies as an elementwise function of `old` would."""
    if isinstance(old, jax.core.Tracer) or type(old) is not type(new) or not isinstance(old, jax.Array | np.ndarray):
        return False
    if old is new or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if isinstance(old, np.ndarray):
        return True
    if old.is_deleted() or new.is_deleted() or old.sharding != new.sharding:
        return False
    devices: set[Any] = old.sharding.device_set
    return [device.platform for device in devices] == ["cpu"]


def _sample(x: Any) -> np.ndarray:
    return np.asarray(x).flat[:_SAMPLE]
