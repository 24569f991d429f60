"""Finds the `Storage` of a value: the packed weights or the plain array that it is a view of.

Each step takes a node and the storage of its first input. It gives that of each output, or why there is none.
A step that must compute, such as a layer's position, inserts its nodes. They go again if nothing reads the storage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jdnn.compiler.arrangements import REARRANGING
from jdnn.compiler.graph import UNPACK, Literal, Node, Value
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.storage import Storage
from jdnn.core import dtypes, meshes
from jdnn.core.meshes import Split
from jdnn.primitives import sharding

REALS = (*dtypes.FLOATS, dtypes.WIDE[0])

Views = Sequence[Storage] | str


def storage_of(value: Value, rewriter: Rewriter) -> Storage:
    """The view that `value` is, or else the value itself."""
    return view_of(value, rewriter) or Storage.of(value)


def view_of(value: Value, rewriter: Rewriter) -> Storage | None:
    if (node := rewriter.producer(value)) is None:
        return None
    views = _views(node, rewriter)
    return None if isinstance(views, str) else views[node.outputs.index(value)]


def packed(value: Value, rewriter: Rewriter) -> Storage | None:
    """The packed weights that `value` is a view of."""
    view = view_of(value, rewriter) if value in rewriter.analysis(_unpacked_values) else None
    return view if view is not None and view.is_packed else None


def packed_filter(node: Node, rewriter: Rewriter) -> tuple[Storage | None, tuple[int, ...]]:
    """The packed weights of a convolution, and the axes of its window along which the function has flipped them.

    A backward pass flips too, but sums over the outputs, for which the weights are not laid out. It unpacks them.
    """
    if (view := packed(node.inputs[1], rewriter)) or node.is_differentiated:
        return view, ()
    view, flipped = _before_flips(node.inputs[1], rewriter)
    if view is None or not view.arrangement.is_permutation:
        return None, ()
    window = node.params["dimension_numbers"].rhs_spec[2:]
    axes = tuple(axis for axis in window if view.arrangement.whole(axis) in flipped)
    return (view, axes) if len(axes) == len(flipped) and all(map(view.can_flip, axes)) else (None, ())


def _before_flips(value: Value, rewriter: Rewriter) -> tuple[Storage | None, set[int | None]]:
    """The packed view that `value` would be without its `rev`s, and the axes of the tensor that those flip."""
    view, node = packed(value, rewriter), rewriter.producer(value)
    if view or node is None or node.name not in ("rev", "convert_element_type", *REARRANGING):
        return view, set()
    view, flipped = _before_flips(node.inputs[0], rewriter)
    if view is None:
        return None, set()
    if node.name == "rev":
        axes = {view.arrangement.whole(axis) for axis in node.params["dimensions"] if view.shape[axis] != 1}
        return None if None in axes else view, flipped ^ axes
    after = _STEPS[node.name](node, view, rewriter)
    return None if isinstance(after, str) else after[0], flipped


def obstacle(node: Node, rewriter: Rewriter) -> str:
    """Why `node` neither makes views nor reads one in place, if one might have thought so."""
    w = packed(node.inputs[1], rewriter) if node.name == "conv_general_dilated" else None
    if w and not w.arrangement.is_permutation:
        if node.params["feature_group_count"] > 1 and w.shape[node.params["dimension_numbers"].rhs_spec[1]] == 1:
            return "a depthwise filter that is reshaped, as for a depth multiplier, would gain little"
        return "a reshape merges or splits the axes of the filter"
    return views if isinstance(views := _views(node, rewriter), str) else ""


def _unpacked_values(rewriter: Rewriter) -> set[Value]:
    """All that could be views of a `Storage` argument. Asking only about these spares the search."""
    found: set[Value] = set()
    for node in rewriter.graph.nodes:
        carries = not found.isdisjoint(node.inputs) and (node.name in _CARRIERS or _adds_zeros(node, rewriter))
        if node.primitive is UNPACK or carries:
            found.update(node.outputs)
    return found


def _known(rewriter: Rewriter) -> dict[Node, Views]:
    return {}


def _views(node: Node, rewriter: Rewriter) -> Views:
    known = rewriter.analysis(_known)
    if node not in known:
        if node.primitive is UNPACK:
            known[node] = [node.params["tree"].unflatten(node.inputs)]
        elif _adds_zeros(node, rewriter):
            view = view_of(node.inputs[0], rewriter)
            known[node] = [view] if view and view.is_packed else ""
        elif node.name in _STEPS and (view := view_of(node.inputs[0], rewriter) or _start(node)):
            known[node] = _STEPS[node.name](node, view, rewriter)
        else:
            known[node] = ""
    return known[node]


def _adds_zeros(node: Node, rewriter: Rewriter) -> bool:
    """That is how an optimizer updates the weights that it leaves alone."""
    if node.name != "add" or node.inputs[0].aval != node.output.aval:
        return False
    term = fill_sources(node.inputs[1], rewriter)[-1]
    return isinstance(term, Literal) and term.val == 0


def fill_sources(value: Value, rewriter: Rewriter) -> list[Value]:
    """`value`, and in turn what it is a broadcast or a cast of. An array of one known number ends in a `Literal`."""
    found = [value]
    while (producer := rewriter.producer(found[-1])) and producer.name in ("broadcast_in_dim", "convert_element_type"):
        found.append(producer.inputs[0])
    return found


def _start(node: Node) -> Storage | None:
    """A plain array becomes a view where that spares a copy."""
    rank = {"transpose": 2, "convert_element_type": 2, "slice": 3, "dynamic_slice": 3}.get(node.name)
    return Storage.of(node.inputs[0]) if rank and is_readable(node.inputs[0], rank) else None


def is_readable(x: Value, rank: int) -> bool:
    """Whether it is an array of this `rank` or more that a kernel could read."""
    if x.ndim < rank or x.dtype not in (*dtypes.FLOATS, dtypes.S8, dtypes.U8) or x.aval.weak_type:
        return False
    return not (x.aval.sharding.spec.unreduced or x.aval.sharding.spec.reduced)


def _computed(node: Node, view: Storage, rewriter: Rewriter, function: Callable[..., Any], *arguments: Any) -> Any:
    """The storages that `function` makes of `view`, or None."""
    views = rewriter.insert(node, rewriter.trace(node, function, view.anonymous(), *arguments))
    return views and [replace(result, name=view.name) for result in views]


def _rearranged(node: Node, view: Storage, rewriter: Rewriter) -> Views:
    if (arrangement := view.arrangement.after(node)) is None:
        return ""
    if not (view.is_packed or view.position is not None or arrangement.is_permutation):
        return ""
    return [replace(view, arrangement=arrangement)]


def _cast(node: Node, view: Storage, rewriter: Rewriter) -> Views:
    new, stored = node.output.dtype, view.stored
    if new not in REALS or node.output.aval.weak_type or node.params["sharding"] is not None:
        return ""
    if new == view.dtype:
        return [view]
    if view.rounded:
        return "it was rounded by an earlier cast"
    widens = new.itemsize > view.dtype.itemsize and view.dtype != dtypes.S32
    if widens or (new == stored.dtype and not stored.is_quantized):
        return [replace(view, dtype=new)] if view.is_packed or new in dtypes.FLOATS else ""
    return [replace(view, dtype=new, rounded=True)] if view.is_packed and view.dtype in REALS else ""


def _same(node: Node, view: Storage, rewriter: Rewriter) -> Views:
    """A plain array keeps its name, for which a checkpoint's policy may ask."""
    return [view] if view.is_packed or node.name != "name" else ""


def _stopped(node: Node, view: Storage, rewriter: Rewriter) -> Views:
    return _computed(node, view, rewriter, _stop_gradient)


def _stop_gradient(view: Storage) -> list[Storage]:
    return [lax.stop_gradient(view)]


def _varying(node: Node, view: Storage, rewriter: Rewriter) -> Views:
    return _computed(node, view, rewriter, _vary, node.params["axes"]) if len(node.outputs) == 1 else ""


def _vary(view: Storage, axes: tuple[Any, ...]) -> list[Storage]:
    def varying(leaf: Any) -> Any:
        missing = tuple(a for a in axes if a not in jax.typeof(leaf).manual_axis_type.varying)
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return [jax.tree.map(varying, view)]


def tensor_split(view: Storage, spec: Any, mesh: Any) -> Split | None:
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


def _resharded(node: Node, view: Storage, rewriter: Rewriter) -> Views:
    target = node.output.aval.sharding if node.name == "reshard" else node.params["sharding"]
    if not view.is_packed or not isinstance(target, NamedSharding):
        return ""
    place = jax.reshard if node.name == "reshard" else lax.with_sharding_constraint
    return _computed(node, view, rewriter, _reshard, place, target) or "the split goes through its blocks or groups"


def _reshard(view: Storage, place: Callable[..., Any], target: NamedSharding) -> list[Storage] | None:
    if (split := tensor_split(view, target.spec, target.mesh)) is None:
        return None
    return [place(view, jax.tree.map(lambda spec: target.update(spec=spec), view.specs(split)))]


def cut_axis(shape: Sequence[Any], sizes: Sequence[Any]) -> int | None:
    """The one axis along which a slice is not whole."""
    cut = [axis for axis, (length, size) in enumerate(zip(shape, sizes, strict=True)) if length != size]
    return cut[0] if len(cut) == 1 else None


def _sliced(node: Node, view: Storage, rewriter: Rewriter) -> Views:
    """One layer of a stack."""
    axis = cut_axis(view.shape, node.output.shape)
    if axis is None or node.output.shape[axis] != 1 or (axis and not view.is_packed):
        return ""
    if node.name == "dynamic_slice":
        return _computed(node, view, rewriter, _layer, axis, node.inputs[1 + axis]) or ""
    start = node.params["start_indices"][axis]
    return "" if jax.export.is_symbolic_dim(start) else _computed(node, view, rewriter, _layers, axis, [start]) or ""


def _stack(view: Storage, axis: int) -> Storage | None:
    stack = view.as_stack(axis)
    return None if stack is None or sharding.logical_split(stack.tensor)[0] else stack


def _layer(view: Storage, axis: int, start: jax.Array) -> list[Storage] | None:
    """JAX itself clamps the position, so that `checkify` sees one that is out of range."""
    if (stack := _stack(view, axis)) is None:
        return None
    positions = jnp.arange(view.shape[axis], dtype=dtypes.S32)
    return [stack.layer(lax.dynamic_index_in_dim(positions, start, keepdims=False, allow_negative_indices=False))]


def _layers(view: Storage, axis: int, positions: Sequence[int]) -> list[Storage] | None:
    stack = _stack(view, axis)
    return None if stack is None else [stack.layer(np.int32(position)) for position in positions]


def _unstacked(node: Node, view: Storage, rewriter: Rewriter) -> Views:
    """Iterating over a stack, which is what cuts an array into pieces of length 1."""
    axis, count = node.params["axis"], len(node.outputs)
    if not view.is_packed or count != view.shape[axis] or any(n != 1 for n in node.params.get("sizes", ())):
        return ""
    layers = _computed(node, view, rewriter, _layers, axis, list(range(count))) or ()
    return [replace(layer, arrangement=layer.arrangement.reshaped(node.output.shape)) for layer in layers] or ""


_STEPS: dict[str, Callable[[Node, Storage, Rewriter], Views]] = {
    **dict.fromkeys(REARRANGING, _rearranged),
    **dict.fromkeys(("alias", "copy", "name"), _same),
    **dict.fromkeys(("reshard", "sharding_constraint"), _resharded),
    **dict.fromkeys(("dynamic_slice", "slice"), _sliced),
    **dict.fromkeys(("split", "unstack"), _unstacked),
    "convert_element_type": _cast,
    "pvary": _varying,
    "stop_gradient": _stopped,
}
_CARRIERS = {*_STEPS, "jit", "optimization_barrier"}
"""With the two whose replacements hand packed weights on."""
