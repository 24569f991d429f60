"""The rule for `conv_general_dilated`: the same convolution on jdnn's kernels, with its chain as the epilogue.

The result is computed with its channels last, whatever order the function asks for, and handed on as a view. The next
convolution reads it as it lies, so a model's transposes happen only where something else needs the values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jdnn import explanation
from jdnn.core import dtypes, meshes
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp
from jdnn.core.meshes import Split
from jdnn.core.windows import Window
from jdnn.kernels import dispatch
from jdnn.layouts import Layout, Shape
from jdnn.ops import product
from jdnn.ops.convolution import forward_spec
from jdnn.primitives import base, gradients, lowering
from jdnn.primitives.contraction import Contraction, Factors
from jdnn.rewrite.arrangements import Arrangement
from jdnn.rewrite.chains import Chain, Node
from jdnn.rewrite.fusion import with_chain
from jdnn.rewrite.images import Order, base_axes, inverse, readable
from jdnn.rewrite.interpreter import Interpreter, Left, Meeting, rule
from jdnn.rewrite.product_rules import refusal
from jdnn.rewrite.views import View, is_packed, size
from jdnn.tensor import Tensor


@dataclass(frozen=True)
class _Convolution:
    """A `conv_general_dilated` in jdnn's terms.

    Attributes:
        orders: For each logical axis of src and of the weights, that of the base. The same for dst and its array.
        stages, split: As in `product_rules`; the split is of the logical axes.
    """

    spec: Contraction
    orders: tuple[Order, Order, Order]
    stages: tuple[Arrangement, ...]
    split: Split | None

    @property
    def layout(self) -> Layout:
        return Layout(inverse(self.orders[2]))

    def __call__(self, src: Tensor, weights: Tensor, post_ops: Sequence[PostOp], dtype: DType) -> jax.Array:
        src, weights = src.transpose(self.orders[0]), weights.transpose(self.orders[1])
        logical = [PostOp(p.step, tuple(Tensor(x).transpose(self.orders[2]) for x in p.operands)) for p in post_ops]
        options: Any = {"out_sharding": None if self.split is None else meshes.as_spec(self.split), "out_dtype": dtype}
        return product.fused(self.spec, src, weights, post_ops=logical, out_layout=self.layout, **options).data


@rule("conv_general_dilated", operation=True)
def _convolution(run: Interpreter, node: Node, lhs: Any, rhs: Any, *operands: Any) -> Any:
    chain, (lhs_spec, rhs_spec, out_spec) = node.chain or Chain(node.outputs[0]), node.params["dimension_numbers"]
    shapes = [
        tuple(var.aval.shape[a] for a in spec)
        for var, spec in zip(node.equation.invars, (lhs_spec, rhs_spec), strict=True)
    ]
    if not 3 <= len(out_spec) <= 5:
        return Left("kernels take 1 to 3 spatial axes")
    if reason := refusal(node, is_packed(rhs), math.prod(shapes[1][1:])):
        return Left(reason)
    if is_packed(rhs) and base_axes(rhs) is None:
        return Left("a reshape across the axes of the weights")
    if is_packed(rhs) and rhs.stored.format.coding is not None:
        return Left("only matrix products read a table, offsets or high bits")
    if is_packed(rhs) and rhs.stored.dtype not in product.FACTOR_TYPES:
        return Left(f"no kernel reads {rhs.stored.dtype}")
    # The equation of a weights' gradient has the images' axis in the place of the channels'.
    is_gradient = node.params["batch_group_count"] > 1 or (lhs_spec[1] == 0 and node.params["feature_group_count"] == 1)
    is_gradient &= not is_packed(rhs) and not any(map(jax.export.is_symbolic_dim, node.aval.shape))
    if is_gradient:
        spec, specs = _backward_weights(node, *shapes), [(s[1], s[0], *s[2:]) for s in (lhs_spec, rhs_spec, out_spec)]
        stored = tuple(range(len(out_spec)))
    elif node.params["batch_group_count"] > 1:
        return Left("its batch has groups")
    else:
        spec, specs = _forward(node, *shapes), [lhs_spec, rhs_spec, out_spec]
        stored = (out_spec[0], *out_spec[2:], out_spec[1])
    x = readable(run, lhs, "conv_general_dilated: it is the image", specs[0][1] if node.from_images[0] else None)
    w = rhs if is_packed(rhs) else readable(run, rhs, "", specs[1][1] if is_gradient and node.from_images[1] else None)

    stages: list[Any] = [Arrangement.of([node.aval.shape[a] for a in stored]).transposed(inverse(stored))]
    for equation in chain.rearrangements:
        stages.append(stages[-1] and stages[-1].after(equation))
    if stages[-1] is None:
        return Left("a reshape across the axes of its result")
    axes: Any = (base_axes(x), base_axes(w), inverse(stored))
    orders: Any = tuple(tuple(own[a] for a in spec) for own, spec in zip(axes, specs, strict=True))
    split = tuple(meshes.split_of(node.aval)[a] for a in specs[2]) if node.aval.sharding.mesh.explicit_axes else None
    described = _Convolution(spec, orders, tuple(stages), split)
    if not w.is_packed and (reason := _stays_with_xla(described, x, w, node.aval)):
        return Left(reason)

    outputs, channels, *taps = orders[1]
    work = size(node.aval) * math.prod(shapes[1][1:])
    groups = node.params["feature_group_count"]
    run.record(w, "product", [channels, *taps], [outputs], work, channels, groups)
    with explanation.noting("end", chain.end):
        result = with_chain(described, chain, node.aval.dtype, x.sliced, w, run.as_arrays(operands, "an epilogue"))
    src = lambda: _patches(node, x.array(), shapes[1]), (-1, -2, channels, *taps, -3)
    dst = lambda y: y.reshape(len(y), -1, groups, y.shape[-1] // groups), (-1, -3, -2, outputs)
    result = run.observed(result, Meeting(w, *src, *dst))
    last = described.stages[-1]
    return last.of_base(result) if last.moves_nothing else replace(View.of(result), arrangement=last)


def _patches(node: Node, image: jax.Array, filters: Shape) -> jax.Array:
    """What the filters are multiplied by, as ``[images, groups, channels, *window, positions]``."""
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    image = image.transpose(node.params["dimension_numbers"].lhs_spec)
    placing = {name: node.params[name] for name in names}
    patches = jax.lax.conv_general_dilated_patches(image, filters[2:], **placing)
    return patches.reshape(len(image), node.params["feature_group_count"], *filters[1:], -1)


def _windows(node: Node, sizes: Shape, strides: str, dilation: str) -> list[Window]:
    placing = (node.params[name] for name in (strides, "padding", dilation, "lhs_dilation"))
    return [
        Window(size, stride, tuple(padding), *rest)
        for size, stride, padding, *rest in zip(sizes, *placing, strict=True)
    ]


def _forward(node: Node, lhs: Shape, rhs: Shape) -> Contraction:
    windows = tuple(_windows(node, rhs[2:], "window_strides", "rhs_dilation"))
    return forward_spec(windows, lhs, node.params["feature_group_count"], node.params["precision"] or "default", None)


def _backward_weights(node: Node, lhs: Shape, rhs: Shape) -> Contraction:
    """The result is the filter, and the equation's window the features. Padding that no term reads is left out."""
    taps = [node.aval.shape[axis] for axis in node.params["dimension_numbers"].out_spec[2:]]
    windows = []
    for w, extent, count in zip(
        _windows(node, tuple(taps), "rhs_dilation", "window_strides"), lhs[2:], rhs[2:], strict=True
    ):
        unread = w.padded(extent) - w.span - (count - 1) * w.stride
        windows.append(replace(w, padding=(w.padding[0], w.padding[1] - unread)))
    groups, precision = node.params["batch_group_count"], node.params["precision"] or "default"
    return gradients.backward_weights(
        forward_spec(tuple(windows), lhs, groups, precision, None), Layout(()), dtypes.F32
    )


def _stays_with_xla(described: _Convolution, x: View, w: View, aval: Any) -> str | None:
    """Why dispatch would not give a convolution of plain arrays to a kernel."""
    outlines = (Tensor(jax.ShapeDtypeStruct(view.arrangement.base, view.stored.dtype)) for view in (x, w))
    src, weights = (t.transpose(order) for t, order in zip(outlines, described.orders, strict=False))
    spec = replace(described.spec, out_dtype=aval.dtype, out_layout=described.layout.core)
    barrier = lowering.AUTO_BARRIER if explanation.is_partitioned(aval) else None
    site = dispatch.Site(explanation.target_platform(), barrier)
    choice = dispatch.choose(base.problem_of(spec, Factors(src, weights)), site, spec.implementation)
    if choice.implementation != "xla":
        return None
    return choice.declined[0][1] if choice.declined else "XLA is the implementation here"
