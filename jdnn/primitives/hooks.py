"""The one way from a transformation's rule up to the compiler.

`grad` and `vmap` from outside act on equations that the compiler has emitted. What their rules make of a fused
operation is plain JAX again, and goes through `compiled` to get kernels of its own.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

_COMPILER = "jdnn.compiler.pipeline:compiled"
"""By name, as the compiler lies above this layer and is imported on first use."""


def compiled(fn: Callable[..., Any], *arguments: Any) -> Any:
    """``fn(*arguments)`` on pytrees of arrays, with kernels where they pay."""
    return pkgutil.resolve_name(_COMPILER)(fn, *arguments)
