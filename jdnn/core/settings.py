"""The choice of implementation."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import jax

IMPLEMENTATIONS = ("xla", "llvm", "triton", "interpret")

_forced = jax.make_user_context(None)


def _checked(implementation: str | None) -> str | None:
    if implementation is not None and not (isinstance(implementation, str) and implementation in IMPLEMENTATIONS):
        raise ValueError(f"implementation must be None or one of {IMPLEMENTATIONS}, got {implementation!r}")
    return implementation


def config(*, implementation: str | None = None) -> AbstractContextManager[Any]:
    """Forces an implementation on the jdnn calls made inside, and on their backward passes.

    The setting is local to the thread and part of `jax.jit`'s cache key. None restores automatic dispatch.
    """
    return _forced(_checked(implementation))


def resolve(implementation: str | None) -> str | None:
    """A call's own `implementation` argument, else the configured one."""
    return _checked(implementation) or _forced.value
