"""What some nodes cost where they stand, on XLA or on kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jdnn import explanation
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.graph import Node, Value
from jdnn.compiler.rewriter import Rewriter
from jdnn.layouts import Shape

OPERATIONS = {
    "conv_general_dilated",
    "dot_general",
    "ragged_dot_general",
    "reduce_window_max",
    "reduce_window_sum",
    "select_and_gather_add",
    "select_and_scatter_add",
}


def is_worth_a_pass(sizes: Shape) -> bool:
    return all(isinstance(n, int) for n in sizes) and math.prod(sizes) >= 4096


def may_have_a_kernel(node: Node) -> bool:
    return node.name in OPERATIONS or (
        node.name in ("reduce_sum", "reduce_max", "exp", "tanh", "logistic", "erf")
        and is_worth_a_pass(node.inputs[0].shape)
    )


def could_pay(nodes: Sequence[Node], rewriter: Rewriter) -> bool:
    return True


def kernels_in(jaxpr: Any, compiler: Compiler) -> tuple[int, str | None]:
    """How many of its calls run on kernels, and why the first of the others does not."""
    choices = [
        explanation.dispatched(e, compiler.platform)[1] for e in explanation.equations(jaxpr) if explanation.is_call(e)
    ]
    reasons = (
        c.declined[0][1] if c.declined else "XLA is the implementation here"
        for c in choices
        if c.implementation == "xla"
    )
    return sum(choice.implementation != "xla" for choice in choices), next(reasons, None)


def loss(old: Sequence[Node], new: Sequence[Node], outputs: Sequence[Value], rewriter: Rewriter) -> str | None:
    if any(n.name == "jdnn_rowwise" for n in new):
        names = {n.name for n in old}
        return (
            None
            if names & {"reduce_sum", "reduce_max", "exp", "tanh", "logistic", "erf", "erfc"}
            else "XLA fuses it with its neighbours"
        )
    return None
