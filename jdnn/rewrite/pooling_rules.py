"""The rules for `lax.reduce_window` with a maximum or a sum, and for the derivatives of that maximum."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal

from jdnn import explanation
from jdnn.core import dtypes, meshes, settings
from jdnn.core.windows import Window
from jdnn.kernels import dispatch
from jdnn.ops.pooling import axis_with_an_empty_window
from jdnn.primitives import base, lowering
from jdnn.primitives.pooling import Pool, Pooled, pool
from jdnn.rewrite.chains import Chain, Node
from jdnn.rewrite.images import base_axes, readable, transposed
from jdnn.rewrite.interpreter import Interpreter, Left, replay, rule
from jdnn.rewrite.views import View
from jdnn.tensor import Tensor

_REDUCTIONS = {
    "reduce_window_max": "max",
    "reduce_window_sum": "sum",
    "select_and_gather_add": "pick",
    "select_and_scatter_add": "pick",
}


@rule(*_REDUCTIONS, operation=True)
def _reduce_window(run: Interpreter, node: Node, *arguments: Any) -> Any:
    """The two derivatives take a tangent or a cotangent, and then the image whose maxima they follow."""
    count, chain = len(node.equation.invars), node.chain or Chain(node.outputs[0])
    image = node.equation.invars[-1].aval
    windows = {axis: w for axis, w in enumerate(_windows(node.params, image.ndim)) if w != Window(1)}
    if reason := _refusal(node, image, windows):
        return Left(reason)
    channels = max(set(range(image.ndim)) - windows.keys(), key=lambda axis: (image.shape[axis] > 1, axis))
    lasts = [channels if is_derived else None for is_derived in node.from_images[:count]]
    tensors = [_as_it_lies(run, *pair) for pair in zip(arguments[:count], lasts, strict=True)]
    # Of the axes without a window, the one that is fastest in memory serves as the channels.
    order = [*(axis for axis in tensors[0].layout.outer if axis not in windows), *windows]
    tensors = [t.transpose(order) for t in tensors]
    spec = Pool(_REDUCTIONS[node.name], tuple(windows.values()), implementation=settings.resolve(None))
    if node.aval.sharding.mesh.explicit_axes:
        spec = replace(spec, out_split=tuple(meshes.split_of(node.aval)[axis] for axis in order))
    if node.name == "reduce_window_sum" and _is_mean(chain, spec):
        division, *rest = chain.nodes
        spec = replace(spec, reduction="average")
        chain = replace(chain, start=division.outputs[0], nodes=tuple(rest))

    first = replace(spec, reduction="argmax") if count == 2 else spec
    site = dispatch.Site(
        explanation.target_platform(), lowering.AUTO_BARRIER if explanation.is_partitioned(image) else None
    )
    choice = dispatch.choose(base.problem_of(first, Pooled(tensors[-1])), site, spec.implementation)
    if choice.implementation == "xla":
        return Left(choice.declined[0][1] if choice.declined else "XLA is the implementation here")

    result = pool(first, Pooled(tensors[-1]))
    if count == 2:
        extents = tuple(image.shape[axis] for axis in windows) if node.name == "select_and_scatter_add" else None
        result = pool(replace(spec, image=extents), Pooled(tensors[0], result))
    view = transposed(result.data, [order[axis] for axis in result.layout.outer])
    return replay(chain, view.array(), run.as_arrays(arguments[count:], "an epilogue")) if chain.nodes else view


def _windows(params: dict[str, Any], rank: int) -> list[Window]:
    dilations = (params.get(name, (1,) * rank) for name in ("window_dilation", "base_dilation"))
    padding = (tuple(pair) for pair in params["padding"])
    return list(map(Window, params["window_dimensions"], params["window_strides"], padding, *dilations))


def _refusal(node: Node, image: Any, windows: dict[int, Window]) -> str | None:
    allowed = (*dtypes.FLOATS, *[dtypes.S8, dtypes.U8, dtypes.S32] * (node.name == "reduce_window_max"))
    if image.dtype not in allowed or node.aval.weak_type:
        return f"no kernel pools {'weakly typed ' * node.aval.weak_type}{image.dtype} so"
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
    specs = (var.aval.sharding.spec for var in (*node.equation.invars, *node.equation.outvars))
    return "it has reduced or unreduced mesh axes" if any(s.unreduced or s.reduced for s in specs) else None


def _as_it_lies(run: Interpreter, x: Any, last: int | None) -> Tensor:
    """A value as a tensor over its own memory, which may hold the axes in another order."""
    is_cast = isinstance(x, View) and x.stored.dtype != x.dtype
    view = readable(run, run.as_array(x, "pooling") if is_cast else x, "pooling", last)
    return Tensor(view.sliced.data, format=view.sliced.format).transpose(base_axes(view))


def _is_mean(chain: Chain, spec: Pool) -> bool:
    """Whether all that uses a sum is its division by the size of the window."""
    if not chain.nodes or chain.nodes[0].name != "div":
        return False
    (_, divisor), taps = chain.nodes[0].inputs, math.prod(w.size for w in spec.windows)
    is_used_again = any(isinstance(v, int) and v == chain.start for node in chain.nodes[1:] for v in node.inputs)
    return isinstance(divisor, Literal) and divisor.val == taps and not is_used_again
