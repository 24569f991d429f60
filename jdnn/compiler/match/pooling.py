"""`lax.reduce_window` with a maximum or a sum, and the derivatives of that maximum."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jdnn.compiler.analyses.images import from_convolutions
from jdnn.compiler.graph import Literal, Node, Value
from jdnn.compiler.match.images import base_axes, plain_storage, readable, transposed
from jdnn.compiler.match.pattern import Candidate, Miss, Pattern
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.storage import Storage
from jdnn.compiler.subgraph import Subgraph
from jdnn.core import dtypes, meshes, settings
from jdnn.core.windows import Window
from jdnn.ops.pooling import axis_with_an_empty_window
from jdnn.primitives.pooling import Pool, Pooled, pool
from jdnn.tensor import Tensor

_REDUCTIONS = {
    "reduce_window_max": "max",
    "reduce_window_sum": "sum",
    "select_and_gather_add": "pick",
    "select_and_scatter_add": "pick",
}


def _match(node: Node, rewriter: Rewriter) -> Iterator[Candidate | Miss]:
    """The two derivatives take a tangent or a cotangent, and then the image whose maxima they follow."""
    windows = _windows_by_axis(node)
    if reason := _refusal(node, node.inputs[-1].aval, windows):
        yield Miss(reason)
        return
    division = _division(node, math.prod(w.size for w in windows.values()), rewriter)
    nodes, reduction = ([node, division], "average") if division else ([node], _REDUCTIONS[node.name])
    inputs = [(_uncast(value, rewriter), value in rewriter.analysis(from_convolutions)) for value in node.inputs]
    yield Candidate(nodes, nodes[-1].outputs, _pool, (Subgraph.of_node(node), reduction, inputs))


def _uncast(value: Value, rewriter: Rewriter) -> Storage:
    view = plain_storage(value, rewriter)
    return view if view.stored.dtype == view.dtype else Storage.of(value)


def _division(node: Node, taps: int, rewriter: Rewriter) -> Node | None:
    """The division of a sum by the size of the window, if that is its only use."""
    users = rewriter.graph.users(node.output)
    if node.name != "reduce_window_sum" or len(users) != 1 or node.output in rewriter.pinned:
        return None
    (user,), divisor = users, users[0].inputs[-1]
    is_mean = user.name == "div" and isinstance(divisor, Literal) and float(divisor.val) == taps
    return user if is_mean and not rewriter.is_covered(user) else None


def _pool(root: Subgraph, reduction: str, inputs: Sequence[tuple[Storage, bool]]) -> jax.Array:
    """Each input comes with whether it is to be read with its channels last."""
    node = root.node
    image, windows = node.inputs[-1], _windows_by_axis(node)
    channels = max(set(range(image.ndim)) - windows.keys(), key=lambda axis: (image.shape[axis] > 1, axis))
    tensors = [_as_it_lies(readable(view, channels if is_image else None)) for view, is_image in inputs]
    # Of the axes without a window, the one that is fastest in memory serves as the channels.
    order = [*(axis for axis in tensors[0].layout.outer if axis not in windows), *windows]
    tensors = [t.transpose(order) for t in tensors]
    spec = Pool(reduction, tuple(windows.values()), implementation=settings.resolve(None))
    if node.output.aval.sharding.mesh.explicit_axes:
        spec = replace(spec, out_split=tuple(meshes.split_of(node.output.aval)[axis] for axis in order))
    result = pool(replace(spec, reduction="argmax") if len(inputs) == 2 else spec, Pooled(tensors[-1]))
    if len(inputs) == 2:
        extents = tuple(image.shape[axis] for axis in windows) if node.name == "select_and_scatter_add" else None
        result = pool(replace(spec, image=extents), Pooled(tensors[0], result))
    return transposed(result.data, [order[axis] for axis in result.layout.outer]).array()


def _as_it_lies(view: Storage) -> Tensor:
    """A value as a tensor over its own memory, which may hold the axes in another order."""
    return Tensor(view.sliced.data, format=view.sliced.format).transpose(base_axes(view))


def _windows_by_axis(node: Node) -> dict[int, Window]:
    return {axis: w for axis, w in enumerate(_windows(node.params, node.output.ndim)) if w != Window(1)}


def _windows(params: Mapping[str, Any], rank: int) -> list[Window]:
    dilations = (params.get(name, (1,) * rank) for name in ("window_dilation", "base_dilation"))
    padding = (tuple(pair) for pair in params["padding"])
    return list(map(Window, params["window_dimensions"], params["window_strides"], padding, *dilations))


def _refusal(node: Node, image: Any, windows: dict[int, Window]) -> str | None:
    allowed = (*dtypes.FLOATS, *[dtypes.S8, dtypes.U8, dtypes.S32] * (node.name == "reduce_window_max"))
    if image.dtype not in allowed or node.output.aval.weak_type:
        return f"no kernel pools {'weakly typed ' * node.output.aval.weak_type}{image.dtype} so"
    if node.params.get("select_prim", lax.ge_p) is not lax.ge_p:
        return "it follows a minimum"
    if not 0 < len(windows) < min(image.ndim, 4):
        return "kernels need a window on 1 to 3 axes, and an axis without one"
    if any(w.input_dilation != 1 for w in windows.values()):
        return "its input is dilated"
    if any(map(jax.export.is_symbolic_dim, image.shape)):
        return "kernels need fixed sizes"
    if axis_with_an_empty_window(list(windows.values()), tuple(image.shape[axis] for axis in windows)) is not None:
        return "a window lies wholly in the padding"
    specs = (value.aval.sharding.spec for value in (*node.inputs, *node.outputs))
    return "it has reduced or unreduced mesh axes" if any(s.unreduced or s.reduced for s in specs) else None


PATTERN = Pattern(_match, _REDUCTIONS)
