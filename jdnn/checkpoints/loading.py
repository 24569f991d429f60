"""From the tree that a file describes to arrays on devices, in the classes, layouts and shardings of a target."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jdnn import migrations
from jdnn.checkpoints import schema, trees
from jdnn.checkpoints.entries import Archive, Entry
from jdnn.checkpoints.schema import RandomKeys
from jdnn.checkpoints.trees import Keys, place
from jdnn.formats import GROUPED, Format
from jdnn.holders.folding import FOLDING
from jdnn.holders.wrappers import Packed, Wrapper
from jdnn.ops.prepack import in_format
from jdnn.tensor import Tensor, unpack, with_headroom, with_ranges

_NUMBERS = (bool, int, float)


def check(saved: Any, like: Any, path: Keys = ()) -> None:
    """Refuses a target that is not the `saved` tree but for values, classes, layouts and shardings."""
    own, wanted = _levels(saved, like)
    if own and wanted:
        if odd := sorted(own.children.keys() ^ wanted.children.keys(), key=repr):
            came = "none" if odd[0] in own.children else "one more"
            raise ValueError(
                f"like must have the keys of the saved tree, got {came} at {place((*path, odd[0]), 'like')}"
            )
        for key, child in wanted.children.items():
            if _holds_matrices(like) and isinstance(own.children[key], Entry):
                raise ValueError(
                    f"{place(path, 'like')} must be a plain kernel, as in the file, got a quantized one: "
                    "leave that layer out with `overrides`"
                )
            check(own.children[key], child, (*path, key))
    elif (needed := _outline(saved)) != (came := _outline(like)) and not _stands_for(saved, like):
        raise ValueError(f"{place(path, 'like')} must be {needed}, as in the file, got {came}")


def _holds_matrices(x: Any) -> bool:
    """Whether `x` is an NNX variable that would take an array for its kernel folded into matrices."""
    return hasattr(type(x), "get_metadata") and x.get_metadata().get(FOLDING) is not None


def _level(x: Any) -> trees.Level | None:
    return None if isinstance(x, Tensor | Wrapper) else trees.level(x)


def _levels(saved: Any, like: Any) -> tuple[trees.Level | None, trees.Level | None]:
    wanted = _level(like)
    return _level(migrations.without_packings(saved, wanted.children) if wanted else saved), wanted


def _outline(x: Any) -> str:
    x = x.tensor if isinstance(x, Wrapper) else x
    if isinstance(x, Tensor):
        grouped = zip(GROUPED, x.leaves[1:], x.leaf_groups, strict=False)
        parts = (f", {name} {leaf.dtype} per {groups}" for name, leaf, groups in grouped if leaf is not None)
        coding = f", coded along {c.axis} with the table {c.table}" if (c := x.format.coding) else ""
        return f"a Tensor of {x.dtype}{list(x.shape)}{''.join(parts)}{coding}"
    if level := _level(x):
        return f"a node with the keys {list(level.children)!r:.80}"
    x = x.outline() if isinstance(x, RandomKeys) else x
    if hasattr(x, "dtype") and hasattr(x, "shape"):
        return f"{x.dtype}{list(x.shape)}"
    return "a number" if type(x) in _NUMBERS else "None" if x is None else type(x).__name__


def _stands_for(saved: Any, like: Any) -> bool:
    """Functions are saved as None, `jit` and `eval_shape` make scalar arrays of numbers, and a layout may go."""
    if isinstance(saved, Tensor):
        is_array = not isinstance(like, Tensor | Wrapper) and _outline(like) == f"{saved.dtype}{list(saved.shape)}"
        return is_array and not saved.is_quantized
    if isinstance(like, Packed):
        return isinstance(saved, Entry) and (_outline(saved) == _outline(like.data) or saved.shape == like.shape)
    if migrations.was_left(saved, like):
        return True
    if saved is None:
        return callable(like) and not _level(like)
    return any(type(a) in _NUMBERS and getattr(b, "shape", None) == () for a, b in ((saved, like), (like, saved)))


def wanted_sharding(like: Any) -> Sharding | None:
    """Where a target asks its array to lie, if it does."""
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else NamedSharding(mesh, sharding.spec)
    return sharding


class Loader:
    """Reads one entry at a time. What the file holds once is one object, unless the target asks for two forms."""

    def __init__(self, archive: Archive) -> None:
        self._array = functools.cache(functools.partial(_read, archive))
        self._converted = functools.cache(functools.partial(_converted, archive))

    def tree(self, saved: Any, like: Any, path: Keys = ()) -> Any:
        """The `saved` tree with its arrays read. `like` is that tree itself, or has passed `check`."""
        own, wanted = _levels(saved, like)
        if own and wanted:
            children = wanted.children.items()
            return wanted.rebuild([self.tree(own.children[key], child, (*path, key)) for key, child in children])
        try:
            return self._leaf(saved, like)
        except ValueError as error:
            raise ValueError(f"{place(path)}: {error}") from None

    def _leaf(self, saved: Any, like: Any) -> Any:
        if isinstance(like, Wrapper) and isinstance(saved, Tensor):
            return like.holding(self._leaf(saved, like.tensor))
        if isinstance(like, Packed):
            packed = migrations.packed_from_array(self._array(saved), like)
            return packed.with_data(jax.device_put(packed.data, wanted_sharding(like.data)))
        if isinstance(saved, Tensor) and not isinstance(like, Tensor):
            return jax.device_put(unpack(self._leaf(saved, saved)), wanted_sharding(like))
        if isinstance(saved, Tensor):
            shardings = tuple(map(wanted_sharding, like.leaves))
            like = with_ranges(like, saved.format.ranges)  # they are values, as the scales are
            like = with_headroom(like, saved.format.headroom)
            if saved.format != like.format:
                return self._converted(saved.leaves, saved.format, like.format, shardings)
            t = Tensor(*map(self._array, saved.leaves, shardings), format=saved.format)
            schema.check_zero_point(t)
            return t
        if isinstance(saved, Entry | RandomKeys):
            return self._array(saved, wanted_sharding(like))
        return like if saved is None else saved


def _read(archive: Archive, saved: Entry | RandomKeys | None, sharding: Sharding | None = None) -> Any:
    if saved is None:
        return None
    if isinstance(saved, RandomKeys):
        return jax.device_put(saved.wrap(_read(archive, saved.bits)), sharding)
    values = archive.read(saved)
    if jax.dtypes.canonicalize_dtype(saved.dtype) != saved.dtype:
        return values
    return jax.device_put(values, sharding, may_alias=True).block_until_ready()


def _converted(archive: Archive, entries: Sequence[Any], saved: Format, wanted: Format, shardings: Any) -> Tensor:
    t = Tensor(*(_read(archive, entry) for entry in entries), format=saved)
    schema.check_zero_point(t)
    leaves = map(jax.device_put, in_format(t, wanted).leaves, shardings)
    return jax.block_until_ready(Tensor(*leaves, format=wanted))
