"""The window that a convolution or a pooling slides along one spatial axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class Window:
    """At output position ``y``, tap ``t`` reads the input at ``(y * stride + t * dilation - low) / input_dilation``.

    Where that is no integer, or lies outside the input, the tap reads padding.

    Attributes:
        size: The number of taps.
        padding: ``(low, high)``, added after the input is dilated. A negative amount cuts the input short.
    """

    size: int
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    input_dilation: int = 1

    @property
    def span(self) -> int:
        """From the first tap to the last, both counted."""
        return dilated(self.size, self.dilation)

    def padded(self, extent: Any) -> Any:
        """The length of an input of `extent`, dilated and padded."""
        return dilated(extent, self.input_dilation) + sum(self.padding)

    def positions(self, extent: Any) -> Any:
        """The length of the output."""
        return jax.core.max_dim(0, (self.padded(extent) - self.span) // self.stride + 1)

    def __str__(self) -> str:
        """Such as "3s2p0:1": the size, and then the stride, padding and dilations that are not the default."""
        low, high = self.padding
        parts = {
            f"s{self.stride}": self.stride != 1,
            f"p{low}" + f":{high}" * (low != high): self.padding != (0, 0),
            f"d{self.dilation}": self.dilation != 1,
            f"i{self.input_dilation}": self.input_dilation != 1,
        }
        return str(self.size) + "".join(text for text, shown in parts.items() if shown)


def dilated(extent: Any, dilation: int) -> Any:
    return jax.core.max_dim(0, (extent - 1) * dilation + 1)
