"""Tracing hands a function copies of its arguments. This brings what it changes in them back to the originals.

NNX objects are updated as by `nnx.jit`, with their shared references. Other containers are updated in place.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jdnn.compiler.statics import found_in, nnx_kinds
from jdnn.tensor import Tensor

Transform = Callable[[Callable[[Sequence[Any]], Any], Sequence[Any]], Any]
"""Calls a function of a list of leaves, in its own way."""


@dataclass(frozen=True)
class _Original:
    """Stands for a leaf or a container that the caller has already."""

    position: int
    is_leaf: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Split:
    """An NNX object as a pytree."""

    state: Any
    graphdef: Any = field(metadata={"static": True})


def keeping_changes(transform: Transform, fn: Callable[[Any], Any], arguments: Any) -> Any:
    """``fn(arguments)`` under `transform`. What `fn` leaves alone stays as it is, so a `Tensor` stays packed."""
    nnx: Any = sys.modules.get("flax.nnx")
    kinds = nnx_kinds()
    originals, tag = _nodes(arguments, kinds), object()

    def split(tree: Any) -> Any:
        with nnx.split_context(tag) as context:
            return _mapped(lambda x: _Split(*context.split(x)[::-1]), tree, kinds)

    def merged(tree: Any, is_inner: bool) -> Any:
        with nnx.merge_context(tag, is_inner) as context:
            return _mapped(lambda x: context.merge(x.graphdef, x.state), tree, _Split)

    def pure(given: Sequence[Any]) -> Any:
        copy = jax.tree.unflatten(tree, given)
        copy = merged(copy, True) if nnx else copy
        copies = _nodes(copy, kinds)
        objects, before = (
            [x for x in copies if isinstance(x, kinds)],
            list(map(_contents, copies, [kinds] * len(copies))),
        )
        snapshot = _snapshot(nnx, objects)
        result = fn(copy)
        changes = _changes(copies, before, kinds) if len(copies) == len(originals) else {}
        returns_objects = bool(found_in((result, changes), kinds))
        updates = returns_objects or not _is_same(snapshot, _snapshot(nnx, objects))
        objects, changes, result = split((objects, changes, result)) if updates else ([], changes, result)
        known = {id(x): _Original(i, True) for i, x in enumerate(given) if isinstance(x, jax.Array)}
        objects, changes = jax.tree.map(lambda x: known.get(id(x), x), (objects, changes))
        return updates, objects, changes, result

    with nnx.update_context(tag) if nnx else contextlib.nullcontext():
        leaves, tree = jax.tree.flatten(split(arguments) if nnx else arguments, is_leaf=_is_tensor)
        updates, objects, changes, result = transform(pure, leaves)
        objects, changes = _mapped(lambda x: leaves[x.position] if x.is_leaf else x, (objects, changes), _Original)
        if updates:
            _, changes, result = merged((objects, changes, result), False)
    for position, contents in _mapped(lambda x: originals[x.position], changes, _Original, kinds).items():
        _write(originals[position], contents)
    return result


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def _mapped(function: Callable[[Any], Any], tree: Any, kind: Any, whole: Any = ()) -> Any:
    """`tree` with `function` of each node of this `kind`. Those that are to stay `whole` are not looked into."""
    return jax.tree.map(
        lambda x: function(x) if isinstance(x, kind) else x,
        tree,
        is_leaf=lambda x: isinstance(x, (kind, whole, Tensor)),
    )


def _nodes(tree: Any, kinds: Any) -> list[Any]:
    """All containers and leaves, in an order that a copy shares."""
    found = []

    def is_leaf(x: Any) -> bool:
        found.append(x)
        return isinstance(x, (kinds, Tensor))

    jax.tree.leaves(tree, is_leaf=is_leaf)
    return found


def _contents(x: Any, kinds: Any) -> list[tuple[Any, Any]] | None:
    """The items of a container that can be changed in place."""
    if isinstance(x, list | dict):
        return list(enumerate(x) if isinstance(x, list) else x.items())
    is_container = hasattr(x, "__dict__") and not isinstance(x, kinds) and not jax.tree_util.all_leaves([x])
    return list(vars(x).items()) if is_container else None


def _changes(copies: Sequence[Any], before: Sequence[Any], kinds: Any) -> dict[int, Any]:
    """By position, the new contents of each container that has changed."""
    changes = {}
    for position, (x, old) in enumerate(zip(copies, before, strict=True)):
        new = None if old is None else _contents(x, kinds)
        if new is not None and [(k, id(v)) for k, v in new] != [(k, id(v)) for k, v in old]:
            changes[position] = new
    known = {id(x): _Original(i, False) for i, x in enumerate(copies) if before[i] is not None} if changes else {}
    return jax.tree.map(
        lambda x: known.get(id(x), x), changes, is_leaf=lambda x: id(x) in known or isinstance(x, kinds)
    )


def _write(container: Any, contents: list[tuple[Any, Any]]) -> None:
    if isinstance(container, list):
        container[:] = [value for _, value in contents]
    else:
        items = container if isinstance(container, dict) else vars(container)
        items.clear()
        items.update(contents)


def _snapshot(nnx: Any, objects: list[Any]) -> tuple[Any, list[Any]]:
    """The structure of NNX objects, and their leaves."""
    if not objects:
        return None, []
    graphdef, state = nnx.split(objects, graph=True)
    leaves, tree = jax.tree.flatten(state)
    return (graphdef, tree), leaves


def _is_same(x: tuple[Any, list[Any]], y: tuple[Any, list[Any]]) -> bool:
    return x[0] == y[0] and all(a is b for a, b in zip(x[1], y[1], strict=True))
