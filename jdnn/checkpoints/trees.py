"""Pytrees, a level at a time. A file names no class: of any node it keeps the children, by their keys."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

Keys = tuple[Any, ...]
"""The way from the root of a tree to one of its nodes."""


class Level(NamedTuple):
    """A node's children by key, and the function that makes such a node of other children, given in this order."""

    children: dict[Any, Any]
    rebuild: Callable[[Iterable[Any]], Any]


def level(x: Any) -> Level | None:
    """The top level of a dict or of any pytree; None for a leaf, and for None."""
    if isinstance(x, dict):  # JAX would sort the keys, which fails on a mix of strings and integers

        def rebuild(items: Iterable[Any]) -> Any:
            new = copy.copy(x)
            new.update(zip(x, items, strict=True))
            return new

        return Level(dict(x), rebuild)
    nodes = iter([False])  # the first one asked about is `x`, which may be its own child too
    tree: Any
    pairs, tree = jax.tree_util.tree_flatten_with_path(x, is_leaf=lambda _: next(nodes, True))
    if x is None or any(not keys for keys, _ in pairs):
        return None
    names = [_name(key) for (key,), _ in pairs]
    distinct = names if len(set(names)) == len(names) else range(len(names))
    return Level({name: child for name, (_, child) in zip(distinct, pairs, strict=True)}, tree.unflatten)


def _name(key: Any) -> str | int:
    """The field, dict key or position that one of JAX's keys stands for."""
    name = next((getattr(key, field) for field in ("name", "key", "idx") if hasattr(key, field)), key)
    return name if type(name) in (str, int) else str(name)


def place(keys: Keys, root: str = "tree") -> str:
    return root + "".join(f"[{key!r}]" for key in keys)
