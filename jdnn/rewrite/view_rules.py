"""The rules that keep a `Tensor` packed, and a plain array unmoved, on its way to a product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jdnn.core import dtypes, meshes
from jdnn.core.meshes import Split
from jdnn.explanation import is_partitioned
from jdnn.ops.take import take
from jdnn.primitives import sharding
from jdnn.rewrite.arrangements import REARRANGING
from jdnn.rewrite.chains import Node
from jdnn.rewrite.interpreter import Interpreter, Left, rule
from jdnn.rewrite.views import View, is_packed

_REALS = (*dtypes.FLOATS, dtypes.WIDE[0])
_BYTES = (dtypes.S8, dtypes.U8)


def as_view(x: Any, aval: Any, rank: int = 2) -> View | None:
    """`x` as a view, if it is one or if it is an array of this `rank` or more that a kernel could read."""
    if isinstance(x, View):
        return x
    fits = aval.ndim >= rank and aval.dtype in (*dtypes.FLOATS, *_BYTES) and not aval.weak_type
    return View.of(x) if fits and not (aval.sharding.spec.unreduced or aval.sharding.spec.reduced) else None


def _first(node: Node, x: Any, rank: int = 2) -> View | None:
    return as_view(x, node.equation.invars[0].aval, rank)


@rule(*REARRANGING)
def _rearrange(run: Interpreter, node: Node, x: Any, *sizes: Any) -> Any:
    view = x if isinstance(x, View) else _first(node, x) if node.name == "transpose" else None
    if view is None or (arrangement := view.arrangement.after(node.equation)) is None:
        return Left()
    if not (view.is_packed or view.position is not None or arrangement.is_permutation):
        return Left()
    return replace(view, arrangement=arrangement)


@rule("convert_element_type")
def _cast(run: Interpreter, node: Node, x: Any) -> Any:
    view, new = _first(node, x), node.aval.dtype
    if view is None or new not in _REALS or node.aval.weak_type or node.params["sharding"] is not None:
        return Left()
    if new == view.dtype:
        return view
    if view.rounded:
        return Left("it was rounded by an earlier cast")
    stored = view.stored
    widens = new.itemsize > view.dtype.itemsize and view.dtype != dtypes.S32
    if widens or (new == stored.dtype and not stored.is_quantized):
        return replace(view, dtype=new) if view.is_packed or new in dtypes.FLOATS else Left()
    return replace(view, dtype=new, rounded=True) if view.is_packed and view.dtype in _REALS else Left()


@rule("copy", "name")
def _same(run: Interpreter, node: Node, x: Any) -> Any:
    """A transposed array is copied in any case, if its values are needed."""
    is_put_off = node.name == "copy" and isinstance(x, View) and not x.arrangement.moves_nothing
    return x if is_packed(x) or is_put_off else Left()


@rule("stop_gradient")
def _stop_gradient(run: Interpreter, node: Node, x: Any) -> Any:
    return lax.stop_gradient(x) if isinstance(x, View) else Left()


@rule("optimization_barrier")
def _barrier(run: Interpreter, node: Node, *values: Any) -> Any:
    return lax.optimization_barrier(list(values)) if any(map(is_packed, values)) else Left()


@rule("pvary")
def _vary(run: Interpreter, node: Node, x: Any) -> Any:
    def varying(leaf: Any) -> Any:
        missing = tuple(a for a in node.params["axes"] if a not in jax.typeof(leaf).manual_axis_type.varying)
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    if not isinstance(x, View):
        return Left()
    result = jax.tree.map(varying, x)
    return [result] if node.equation.primitive.multiple_results else result


def tensor_split(view: View, spec: Any, mesh: Any) -> Split | None:
    """A sharding of the value as one of its tensor's axes, unless it cuts through a block or a group."""
    if spec.unreduced or spec.reduced or any(entry is jax.P.UNCONSTRAINED for entry in spec):
        return None
    arrangement, t = view.arrangement, view.tensor
    wanted = meshes.as_split(spec, len(arrangement.axes))
    if (split := arrangement.base_split(wanted)) is None:
        return None
    if any(names and d[0].size % meshes.shards(mesh, names) for d, names in zip(arrangement.axes, wanted, strict=True)):
        return None
    try:
        meshes.check_split("t", t.shape, sharding.units(t), split, mesh)
    except ValueError:
        return None
    return split


@rule("reshard", "sharding_constraint")
def _reshard(run: Interpreter, node: Node, x: Any) -> Any:
    target = node.aval.sharding if node.name == "reshard" else node.params["sharding"]
    if not is_packed(x) or not isinstance(target, NamedSharding):
        return Left()
    if (split := tensor_split(x, target.spec, target.mesh)) is None:
        return Left("the split goes through its blocks or groups")
    shardings = jax.tree.map(lambda spec: target.update(spec=spec), x.specs(split))
    return (jax.reshard if node.name == "reshard" else lax.with_sharding_constraint)(x, shardings)


def _only_axis(shape: Sequence[Any], sizes: Sequence[Any]) -> int | None:
    """The one axis along which a slice is not whole."""
    cut = [axis for axis, (length, size) in enumerate(zip(shape, sizes, strict=True)) if length != size]
    return cut[0] if len(cut) == 1 else None


@rule("slice")
def _slice(run: Interpreter, node: Node, x: Any) -> Any:
    if (view := _first(node, x, 3)) is None or (axis := _only_axis(view.shape, node.aval.shape)) is None:
        return Left()
    if jax.export.is_symbolic_dim(start := node.params["start_indices"][axis]):
        return Left()
    step = (node.params["strides"] or (1,) * len(view.shape))[axis]
    return _piece(run, view, axis, np.int32(start), node.aval, step)


@rule("dynamic_slice")
def _dynamic_slice(run: Interpreter, node: Node, x: Any, *starts: Any) -> Any:
    if (view := _first(node, x, 3)) is None or (axis := _only_axis(view.shape, node.aval.shape)) is None:
        return Left()
    if not view.is_packed and (node.aval.shape[axis] != 1 or axis):
        return Left()
    start = jnp.clip(dtypes.cast(jnp.asarray(starts[axis]), dtypes.S32), 0, view.shape[axis] - node.aval.shape[axis])
    return _piece(run, view, axis, start, node.aval)


@rule("split", "unstack")
def _split(run: Interpreter, node: Node, x: Any) -> Any:
    """Iterating over a stack, which is what cuts an array into pieces of length 1."""
    axis, results = node.params["axis"], node.equation.outvars
    if not is_packed(x) or len(results) != x.shape[axis] or any(n != 1 for n in node.params.get("sizes", ())):
        return Left()
    if (stack := x.as_stack(axis)) is None:
        return Left()
    layers = [stack.layer(np.int32(position)) for position in range(len(results))]
    return [replace(layer, arrangement=layer.arrangement.reshaped(node.aval.shape)) for layer in layers]


def _piece(run: Interpreter, view: View, axis: int, start: Any, aval: Any, step: int = 1) -> Any:
    """One layer as a view, or else some rows, decoded."""
    count = aval.shape[axis]
    if count == 1 and (stack := view.as_stack(axis)) is not None and not sharding.logical_split(stack.tensor)[0]:
        return stack.layer(start)
    if reason := _no_rows(view, axis, aval):
        return Left(reason)
    return meshes.split_like(_rows(run, view, axis, start + step * jnp.arange(count, dtype=dtypes.S32)), aval)


def _no_rows(view: View, axis: int, aval: Any) -> str | None:
    """Why rows along `axis` cannot be decoded by themselves."""
    if not view.is_packed or view.dtype not in _REALS or (own := view.arrangement.whole(axis)) is None:
        return "it takes no whole rows"
    if sharding.logical_split(view.tensor)[own] or is_partitioned(aval):
        return "the rows may lie on several devices"
    return None


def _rows(run: Interpreter, view: View, axis: int, indices: Any) -> jax.Array:
    """The value at a vector of `indices`, all within range."""
    own = view.arrangement.whole(axis)
    assert own is not None
    run.record(view, "look-up", outputs=[own], contracted=[a for a in range(len(view.origin)) if a != own])
    rows = take(view.sliced, indices, own, dtype=view.dtype)
    return view.arrangement.resized({own: len(indices)}).of_base(rows)


@rule("gather")
def _gather(run: Interpreter, node: Node, x: Any, indices: Any) -> Any:
    if not is_packed(x):
        return Left()
    numbers, sizes, aval = node.params["dimension_numbers"], node.params["slice_sizes"], node.aval
    axis, mode = _only_axis(x.shape, sizes), node.params["mode"]
    if axis is None or sizes[axis] != 1 or axis not in numbers.start_index_map or numbers.operand_batching_dims:
        return Left("it takes no whole rows")
    if reason := _no_rows(x, axis, aval):
        return Left(reason)
    indices = dtypes.cast(jnp.asarray(run.as_array(indices, "gather")), dtypes.S32)
    batch, wanted = indices.shape[:-1], indices[..., numbers.start_index_map.index(axis)]
    rows = jnp.moveaxis(_rows(run, x, axis, jnp.clip(wanted, 0, x.shape[axis] - 1).ravel()), axis, 0)
    rows = rows.reshape(*batch, *(aval.shape[a] for a in numbers.offset_dims))
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        last = np.array([x.shape[a] - sizes[a] for a in numbers.start_index_map], np.int32).reshape(
            *[1] * len(batch), -1
        )
        inside = ((indices >= 0) & (indices <= last)).all(-1).reshape(*batch, *[1] * len(numbers.offset_dims))
        rows = jnp.where(inside, rows, jnp.asarray(node.params["fill_value"], aval.dtype))
    rows = jnp.moveaxis(rows, range(len(batch), aval.ndim), numbers.offset_dims)
    return meshes.split_like(rows, aval)
