"""`conv_general_dilated`: the same convolution on jdnn's kernels, with its chain as the epilogue.

The result is computed with its channels last, whatever order the function asks for, and then transposed. The next
convolution reads through that, so a model's transposes happen only where something else needs the values.

A packed filter that the function flips, as a transposed convolution does, is flipped as it is stored. It keeps its
layout and its scales, so the forward kernels read it, whatever the activations are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jdnn.compiler import observing
from jdnn.compiler.analyses import views
from jdnn.compiler.analyses.images import from_convolutions
from jdnn.compiler.arrangements import Arrangement
from jdnn.compiler.graph import Node
from jdnn.compiler.match import epilogue
from jdnn.compiler.match.chains import Chain, chain_after
from jdnn.compiler.match.images import Order, base_axes, inverse, plain_storage, readable
from jdnn.compiler.match.pattern import Candidate, Miss, Pattern
from jdnn.compiler.match.product import refusal
from jdnn.compiler.observing import Observer, ProductInputs
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.storage import Storage
from jdnn.compiler.subgraph import Subgraph
from jdnn.core import dtypes, meshes
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp
from jdnn.core.meshes import Split
from jdnn.core.windows import Window
from jdnn.layouts import Layout, Shape
from jdnn.ops import product
from jdnn.ops.convolution import forward_spec
from jdnn.primitives import gradients
from jdnn.primitives.contraction import Contraction
from jdnn.tensor import Tensor


@dataclass(frozen=True)
class _Convolution:
    """A `conv_general_dilated` in jdnn's terms.

    Attributes:
        orders: For each logical axis of src and of the weights, that of the base. The same for dst and its array.
        stages, split: As in `product.py`; the split is of the logical axes.
    """

    spec: Contraction
    orders: tuple[Order, Order, Order]
    stages: tuple[Arrangement, ...]
    split: Split | None

    @property
    def layout(self) -> Layout:
        return Layout(inverse(self.orders[2]))

    def __call__(self, src: Tensor, weights: Tensor, post_ops: Sequence[PostOp], dtype: DType) -> jax.Array:
        if added := len(self.orders[1]) - weights.ndim:
            weights = jax.tree.map(lambda leaf: jax.lax.expand_dims(leaf, range(added)), weights)
        src, weights = src.transpose(self.orders[0]), weights.transpose(self.orders[1])
        logical = [PostOp(p.step, tuple(Tensor(x).transpose(self.orders[2]) for x in p.operands)) for p in post_ops]
        options: Any = {"out_sharding": None if self.split is None else meshes.as_spec(self.split), "out_dtype": dtype}
        return product.fused(self.spec, src, weights, post_ops=logical, out_layout=self.layout, **options).data


def _match(node: Node, rewriter: Rewriter) -> Iterator[Candidate | Miss]:
    lhs, rhs = node.inputs
    packed, flips = views.packed_filter(node, rewriter)
    if reason := _refusal(node, packed, rewriter.compiler.observer):
        yield Miss(reason)
        return
    # The equation of a weights' gradient has the images' axis in the place of the channels'.
    has_batch_groups = node.params["batch_group_count"] > 1
    is_gradient = node.params["dimension_numbers"].lhs_spec[1] == 0 and node.params["feature_group_count"] == 1
    is_gradient = (is_gradient or has_batch_groups) and not packed
    is_gradient &= not any(map(jax.export.is_symbolic_dim, node.output.shape))
    if has_batch_groups and not is_gradient:
        yield Miss("its batch has groups")
        return
    chain = chain_after(node, rewriter)
    if chain.stages(_stored(node, is_gradient)[1]) is None:
        chain = Chain.empty(node, "a reshape across the axes of its result")
    are_images = [value in rewriter.analysis(from_convolutions) for value in node.inputs]
    lhs, decoding = epilogue.codes_behind(lhs, rewriter) if packed else (lhs, None)
    arguments = Subgraph.of_node(node), is_gradient, are_images, flips, plain_storage(lhs, rewriter), decoding
    yield epilogue.candidate(node, chain, packed or plain_storage(rhs, rewriter), rewriter, _convolve, *arguments)


def _shapes(node: Node) -> list[Shape]:
    """Those of the image and of the filter, with their axes in the logical order."""
    specs = node.params["dimension_numbers"][:2]
    return [tuple(value.shape[a] for a in spec) for value, spec in zip(node.inputs, specs, strict=True)]


def _refusal(node: Node, packed: Storage | None, observer: Observer | None) -> str | None:
    if not 3 <= node.output.ndim <= 5:
        return "kernels take 1 to 3 spatial axes"
    if (reason := refusal(node, packed is not None, math.prod(_shapes(node)[1][1:]))) or packed is None:
        return reason
    if base_axes(packed if observer else _of_full_rank(packed)) is None:
        return "a reshape across the axes of the weights"
    if packed.stored.format.coding is not None:
        return "only matrix products read a table, offsets or high bits"
    return None if packed.stored.dtype in product.FACTOR_TYPES else f"no kernel reads {packed.stored.dtype}"


def _of_full_rank(w: Storage) -> Storage:
    """The same view of a base with leading axes of length 1, as a 1x1 filter that is stored as a matrix needs."""
    added = max(0, len(w.shape) - len(w.arrangement.base))
    axes = tuple(tuple(d._replace(axis=d.axis + added) for d in digits) for digits in w.arrangement.axes)
    return replace(w, arrangement=Arrangement((1,) * added + w.arrangement.base, axes))


def _stored(node: Node, is_gradient: bool) -> tuple[Order, Arrangement]:
    """The order in which the kernel stores the axes of the result, and the result as a view of that."""
    spec = node.params["dimension_numbers"].out_spec
    order = tuple(range(len(spec))) if is_gradient else (spec[0], *spec[2:], spec[1])
    return order, Arrangement.of([node.output.shape[a] for a in order]).transposed(inverse(order))


def _convolve(
    root: Subgraph,
    is_gradient: bool,
    are_images: Sequence[bool],
    flips: Sequence[int],
    x: Storage,
    decoding: epilogue.Decoding | None,
    w: Storage,
    chain: Chain,
    operands: Sequence[Any],
    observer: Observer | None,
) -> jax.Array:
    node, shapes = root.node, _shapes(root.node)
    specs = [(s[1], s[0], *s[2:]) if is_gradient else s for s in node.params["dimension_numbers"]]
    x = readable(x, specs[0][1] if are_images[0] else None)
    w = w if w.is_packed else readable(w, specs[1][1] if is_gradient and are_images[1] else None)
    stored, first = _stored(node, is_gradient)
    axes: Any = (base_axes(x), base_axes(_of_full_rank(w)), inverse(stored))
    orders: Any = tuple(tuple(own[a] for a in spec) for own, spec in zip(axes, specs, strict=True))
    aval, stages = node.output.aval, chain.stages(first)
    split = tuple(meshes.split_of(aval)[a] for a in specs[2]) if aval.sharding.mesh.explicit_axes else None
    assert stages is not None
    described = _Convolution((_backward_weights if is_gradient else _forward)(node, *shapes), orders, stages, split)
    filters = w.flipped(flips) if flips else w
    result = epilogue.with_chain(described, chain, epilogue.as_src(x.sliced, decoding), filters, operands)

    (outputs, channels, *taps), groups = orders[1], node.params["feature_group_count"]
    work = node.output.size * math.prod(shapes[1][1:])
    observing.record(observer, w, "product", [channels, *taps], [outputs], work, channels, groups)
    src = lambda: _patches(node, x.array(), shapes[1], flips), (-1, -2, channels, *taps, -3)
    dst = lambda y: y.reshape(len(y), -1, groups, y.shape[-1] // groups), (-1, -3, -2, outputs)
    return stages[-1].of_base(observing.tapped(observer, result, ProductInputs(w, *src, *dst)))


def _patches(node: Node, image: jax.Array, filters: Shape, flips: Sequence[int]) -> jax.Array:
    """What the stored filters are multiplied by, as ``[images, groups, channels, *window, positions]``."""
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    image = image.transpose(node.params["dimension_numbers"].lhs_spec)
    placing = {name: node.params[name] for name in names}
    patches = jax.lax.conv_general_dilated_patches(image, filters[2:], **placing)
    patches = patches.reshape(len(image), node.params["feature_group_count"], *filters[1:], -1)
    return jax.lax.rev(patches, [1 + node.params["dimension_numbers"].rhs_spec.index(axis) for axis in flips])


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
    taps = [node.output.shape[axis] for axis in node.params["dimension_numbers"].out_spec[2:]]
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


PATTERN = Pattern(_match, ["conv_general_dilated"])
