"""Room for Python's frames, so that the speed of a trace does not depend on how deep it begins."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_WORDS = 1 << 16


def with_room(function: Callable[[], T]) -> T:
    """``function()``, with half a megabyte for its frames.

    CPython keeps frames in chunks of 16 KB, and maps and unmaps one each time that a call crosses the end of another.
    A trace makes millions of calls, and can spend a third of its time so. This function claims a large frame, for
    which CPython maps a chunk of the next power of two. The rest of that serves the calls inside.
    """
    return function()


with_room.__code__ = with_room.__code__.replace(co_stacksize=_WORDS)
