"""Pooling and its backward pass, with one value of each option for each spatial axis."""

from __future__ import annotations

from typing import Any

from tests.support.onednn.library import Handle, constant, engine, load
from tests.support.onednn.memory import Desc, Dims, Memory
from tests.support.onednn.primitives import Primitive

ALGORITHMS = {"max": "max", "avg": "avg_include_padding", "avg_inside": "avg_exclude_padding"}
_WORKSPACE = 64


def _descriptor(direction: str, head: Any, kind: str, src: Desc, dst: Desc, geometry: Any, *hint: Any) -> Handle:
    window, strides, padding, dilation = geometry
    placing = [Dims(*values) for values in (strides, window, [d - 1 for d in dilation], *zip(*padding, strict=True))]
    algorithm, create = constant(f"pooling_{ALGORITHMS[kind]}"), f"pooling_{direction}_primitive_desc_create"
    return Handle("primitive_desc", create, engine(), *head, algorithm, src, dst, *placing, *hint, None)


def pooling(kind: str, src: Memory, dst: Desc, geometry: Any) -> Primitive:
    """`geometry` is the window, the strides, the padding's pairs and the dilation."""
    pd = _descriptor("forward", [constant("forward_inference")], kind, src.desc, dst, geometry)
    return Primitive(pd, {"src": src, "dst": dst}, {})


def pooling_passes(kind: str, src: Memory, diff_dst: Memory, geometry: Any) -> tuple[Primitive, Primitive]:
    """The forward pass of training, and the backward pass, which reads the workspace that the first has written."""
    forward = _descriptor("forward", [constant("forward_training")], kind, src.desc, diff_dst.desc, geometry)
    backward, shared = _descriptor("backward", [], kind, src.desc, diff_dst.desc, geometry, forward), {}
    if kind == "max":
        chosen = load().dnnl_primitive_desc_query_md(forward, constant("query_workspace_md"), 0)
        shared[_WORKSPACE] = Memory(diff_dst.desc.resolved(chosen))
    return (
        Primitive(forward, {"src": src, "dst": diff_dst.desc}, shared),
        Primitive(backward, {"diff_dst": diff_dst, "diff_src": src.desc}, shared),
    )
