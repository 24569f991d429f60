"""The one way from a transformation's rule up to the compiler.

`grad` and `vmap` from outside act on equations that the compiler has emitted. What their rules make of a fused
operation is plain JAX again, and goes through `compiled` to get kernels of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Compile = Callable[..., Any]

_compilers: list[Compile] = []


def register_compiler(compile: Compile) -> Compile:
    _compilers[:] = [compile]
    return compile


def compiled(fn: Callable[..., Any], *arguments: Any) -> Any:
    """``fn(*arguments)`` on pytrees of arrays, with kernels where they pay."""
    return _compilers[0](fn, *arguments)
