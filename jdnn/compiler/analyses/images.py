"""Which values come from a convolution. Its kernel stores the channels last, whatever order the function asks for."""

from __future__ import annotations

from jdnn.compiler.graph import Node, Value
from jdnn.compiler.rewriter import Rewriter


def _is_convolution(node: Node) -> bool:
    return (node.replaces or node.name) == "conv_general_dilated"


def from_convolutions(rewriter: Rewriter) -> set[Value]:
    """All that is computed from the result of one."""
    found: set[Value] = set()
    for node in rewriter.graph.nodes:
        if _is_convolution(node) or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def with_channels_first(rewriter: Rewriter) -> set[Value]:
    """The images that lie in another order than their type says, as XLA cancels the transposes round its own nodes."""
    found: set[Value] = set()
    for node in rewriter.graph.nodes:
        if node.name == "transpose":
            is_image = _is_convolution(node) and node.params["permutation"][-1] != node.output.ndim - 1
        else:
            ranks = {value.ndim for value in node.inputs if value in found}
            is_image = any(value.ndim in ranks for value in node.outputs) and not _is_convolution(node)
            is_image |= bool(ranks) and node.name == "reshape" and node.replaces is not None
        if is_image:
            found.update(node.outputs)
    return found
