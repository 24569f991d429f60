"""Progress bars."""

from __future__ import annotations

from typing import Any

DEFAULTS = {"leave": False, "disable": None, "delay": 1}


def progress(*arguments: Any, **options: Any) -> Any:
    """A `tqdm` bar for work that takes over a second, on a terminal or in a notebook."""
    from tqdm.auto import tqdm  # in a notebook without ipywidgets this warns, which `import jdnn` must not

    return tqdm(*arguments, **DEFAULTS | options)
