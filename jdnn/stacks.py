"""`Layer`: the stack and the position behind ``stack[i]``, for the operations that read it in place."""

from __future__ import annotations

from typing import Any, NamedTuple

from jdnn.core import slices
from jdnn.tensor import Tensor


class Layer(NamedTuple):
    stack: Tensor
    position: Any

    def view(self) -> Tensor:
        """``stack[position]``, with neither checked."""
        format = self.stack.format.of_last_axes(self.stack.ndim - 1)
        return Tensor(*slices.of(self.stack.leaves, self.position), format=format)


def layer_of(t: Tensor) -> Layer | None:
    """What `t` is a view of, if it is one. A format is anchored at the last axis, so it serves the stack too."""
    if not slices.are_unread(t.held):
        return None
    return Layer(Tensor(*(leaf and leaf.array for leaf in t.held), format=t.format), t.held[0].position)
