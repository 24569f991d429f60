"""The three passes of a convolution, with jdnn's keywords and shapes.

oneDNN gives grouped weights an axis of their own, which `grouped` makes. With `tag` "any", every input is reordered
once, to the layout of oneDNN's choice.
"""

from __future__ import annotations

from typing import Any

from tests.support.onednn.library import Handle, constant, engine
from tests.support.onednn.memory import Desc, Dims, Memory
from tests.support.onednn.primitives import Attributes, Primitive


def grouped(shape: tuple[int, ...], groups: int) -> tuple[int, ...]:
    return shape if groups == 1 else (groups, shape[0] // groups, *shape[1:])


def _placing(strides: Any, padding: Any, dilation: Any, groups: int) -> tuple[Any, ...]:
    """One value for each spatial axis. oneDNN counts a dilation by its holes."""
    return Dims(*strides), Dims(*(d - 1 for d in dilation)), *(Dims(*ends) for ends in zip(*padding, strict=True))


def _descriptor(kind: str, *args: Any) -> Handle:
    head = (constant("forward_inference"),) if kind == "forward" else ()
    create = f"convolution_{kind}_primitive_desc_create"
    return Handle("primitive_desc", create, engine(), *head, constant("convolution_direct"), *args)


def _given(x: Any, tag: str | None, groups: int = 1) -> tuple[Memory, Desc]:
    memory = Memory.of(x.reshape(grouped(x.shape, groups)))
    return memory, Desc(memory.desc.shape, memory.desc.type, tag)


def _hint(src: Desc, weights: Desc, dst: Desc, options: dict[str, Any]) -> Handle:
    head = (engine(), constant("forward_training"), constant("convolution_direct"))
    create = "convolution_forward_primitive_desc_create"
    return Handle("primitive_desc", create, *head, src, weights, None, dst, *_placing(**options), None)


def convolution(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    dst: Desc,
    tag: str = "any",
    attributes: Attributes | None = None,
    **options: Any,
) -> Primitive:
    (src, src_desc), (weights, weights_desc) = _given(src, tag), _given(weights, "any", options["groups"])
    bias = None if bias is None else Memory.of(bias)
    attr, extra = (attributes or Attributes()).build({"src": src.desc, "weights": weights.desc, "dst": dst})
    pd = _descriptor("forward", src_desc, weights_desc, bias and bias.desc, dst, *_placing(**options), attr)
    return Primitive(pd, {"src": src, "weights": weights, "bias": bias, "dst": dst}, extra)


def convolution_backward_data(
    diff_dst: Any, weights: Any, *, diff_src: Desc, tag: str = "any", **options: Any
) -> Primitive:
    (diff_dst, dst_desc), (weights, weights_desc) = _given(diff_dst, tag), _given(weights, "any", options["groups"])
    descs = (diff_src, weights_desc, dst_desc)
    pd = _descriptor("backward_data", *descs, *_placing(**options), _hint(*descs, options), None)
    return Primitive(pd, {"diff_src": diff_src, "weights": weights, "diff_dst": diff_dst}, {})


def convolution_backward_weights(
    src: Any, diff_dst: Any, *, shape: tuple[int, ...], tag: str = "any", **options: Any
) -> Primitive:
    (src, src_desc), (diff_dst, dst_desc) = _given(src, tag), _given(diff_dst, tag)
    weights = Desc(grouped(shape, options["groups"]), src.desc.type, "any")
    hint = _hint(src_desc, weights, dst_desc, options)
    pd = _descriptor("backward_weights", src_desc, weights, None, dst_desc, *_placing(**options), hint, None)
    return Primitive(pd, {"src": src, "diff_dst": diff_dst, "diff_weights": weights}, {})
