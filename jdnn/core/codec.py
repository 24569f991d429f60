"""Frozen descriptions as JSON text, for exported pytrees and for kernels named inside executables."""

from __future__ import annotations

import dataclasses
import json
import typing
from collections.abc import Iterable
from typing import Any

import numpy as np


def dumps(value: Any) -> str:
    """Writes nested dataclasses, tuples, dtypes and JSON's scalars."""

    def plain(item: Any) -> Any:
        if isinstance(item, np.dtype):
            return {"dtype": item.name}
        if dataclasses.is_dataclass(item):
            return {type(item).__name__: [getattr(item, field.name) for field in dataclasses.fields(item)]}
        raise TypeError(f"a description must be made of fixed sizes, names and dtypes, got {item!r}")

    return json.dumps(value, default=plain, separators=(",", ":"))


def classes_within(*roots: type) -> set[type]:
    """The dataclasses `roots`, and all that the annotations of their fields lead to."""
    found: set[type] = set()
    waiting: list[Any] = list(roots)
    while waiting:
        hint = waiting.pop()
        waiting += typing.get_args(hint)
        if isinstance(hint, type) and dataclasses.is_dataclass(hint) and hint not in found:
            found.add(hint)
            waiting += typing.get_type_hints(hint).values()
    return found


def loads(text: str | bytes, classes: Iterable[type]) -> Any:
    """Reads what `dumps` wrote. Nothing is constructed but `classes`."""
    known = {cls.__name__: cls for cls in classes}

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(build, item))
        if isinstance(item, dict):
            ((name, fields),) = item.items()
            return np.dtype(fields) if name == "dtype" else known[name](*build(fields))
        return item

    return build(json.loads(text))
