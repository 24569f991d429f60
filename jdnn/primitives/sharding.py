"""The sharding of a `Tensor`'s logical axes, and that of its leaves."""

from __future__ import annotations

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jdnn.core import meshes
from jdnn.core.meshes import Split
from jdnn.core.storage import WHOLE
from jdnn.stacks import layer_of
from jdnn.tensor import Tensor


def partition_specs(t: Any, spec: PartitionSpec | NamedSharding) -> Any:
    """A sharding of the logical axes of `t` as one of its leaves, for `jax.device_put`, `jax.jit` and `jax.shard_map`.

    Args:
        t: A `Tensor`, whose leaves may be `jax.ShapeDtypeStruct`s. For an array the result is `spec` itself.
        spec: A `PartitionSpec`, or a `NamedSharding` to get those back.

    Returns:
        A pytree of the structure of `t`. Scales and zero points are split with the values that they cover.

    Raises:
        ValueError: If the split goes through a block, a padded axis or a scale group. That is checked against the
            mesh of a `NamedSharding` or the ambient one; without either, what depends on the number of devices is
            checked when the shards are used.
    """
    if not (isinstance(t, Tensor) or hasattr(t, "shape")):
        raise TypeError(f"t must be a Tensor or an array, got {type(t).__name__}: `jax.tree.map` covers a pytree")
    split = as_logical_split(spec, len(t.shape), "spec")
    if not isinstance(t, Tensor):
        return spec
    mesh = spec.mesh if isinstance(spec, NamedSharding) else jax.sharding.get_abstract_mesh()
    if not mesh.empty and (unknown := [n for names in split for n in names if n not in mesh.axis_names]):
        raise ValueError(f"spec must name axes of the mesh {mesh.axis_names}, got {unknown[0]!r}")
    meshes.check_split("t", t.shape, units(t), split, mesh)
    specs = leaf_specs(t, split)
    return jax.tree.map(lambda leaf: spec.update(spec=leaf), specs) if isinstance(spec, NamedSharding) else specs


def as_logical_split(sharding: Any, rank: int, name: str) -> Split:
    """The argument called `name`, a sharding of `rank` logical axes."""
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"{name} must be a PartitionSpec or a NamedSharding, got {sharding!r}")
    if spec.unreduced or spec.reduced or any(entry is PartitionSpec.UNCONSTRAINED for entry in spec):
        raise ValueError(f"{name} must give each axis mesh axes or None, and no more, got {spec}")
    if len(spec) > rank:
        raise ValueError(f"{name} must have at most {rank} entries, one for each logical axis, got {spec}")
    split = meshes.as_split(spec, rank)
    if len({n for names in split for n in names}) != sum(map(len, split)):
        raise ValueError(f"{name} must name each mesh axis once, got {spec}")
    return split


def logical_split(t: Tensor) -> Split:
    """How Explicit mesh axes split the logical axes of `t`."""
    if (layer := layer_of(t)) is not None:
        return logical_split(layer.stack)[1:]
    return meshes.to_logical(meshes.split_of(t.data), t.layout)


def units(t: Tensor) -> tuple[int, ...]:
    """Along each axis, the lengths that cannot be cut. A permuted axis is one."""
    found = list(meshes.units(t.layout, t.dtype, *t.leaf_groups))
    if (coding := t.format.coding) and coding.permutation:
        found[coding.axis] = t.shape[coding.axis]
    return tuple(found)


def leaf_specs(t: Tensor, split: Split) -> Tensor:
    """The specs of the leaves. A scale that covers a whole axis is replicated along it."""

    def per_group(groups: Any, grouping: Any) -> PartitionSpec | None:
        if grouping is None:
            return None
        kept = tuple(() if size == WHOLE else names for names, size in zip(split, groups, strict=True))
        return meshes.as_spec(meshes.to_physical(kept, grouping.order.with_rank(t.ndim)))

    grouped = map(per_group, t.leaf_groups, t.format.groupings)
    return Tensor(meshes.as_spec(meshes.to_physical(split, t.layout)), *grouped, format=t.format)
