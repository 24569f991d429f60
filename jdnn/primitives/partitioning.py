"""Products and copies under Explicit mesh axes.

A primitive's `out_split` types its result. When it is lowered, after all transformations, `division` says how to
divide the work, and the same primitive is bound again inside a `jax.shard_map`, where a kernel sees one device's
shards. Each backward pass is divided afresh: weights gathered for the forward pass are not kept, and the gradient
of sharded weights is a reduce-scatter.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jdnn.core import dtypes, meshes, storage
from jdnn.core.meshes import Names, Split
from jdnn.core.storage import WHOLE
from jdnn.formats import Format, Grouping
from jdnn.kernels.problem import EXACT_TERMS, Dims, Memory, Product, result_of
from jdnn.kernels.xla import math as post_math
from jdnn.kernels.xla.narrowing import to_int8
from jdnn.kernels.xla.product import saturating_sum
from jdnn.layouts import Layout
from jdnn.primitives import base, sharding
from jdnn.primitives.contraction import Contraction, Factors, contract, decodable
from jdnn.primitives.copy import Source, Transfer, transfer
from jdnn.primitives.pooling import Pool, Pooled, pool, whole_images
from jdnn.tensor import Tensor, logical_values


def product(spec: Contraction, x: Factors, out_sharding: Any = None) -> Tensor:
    """`contract`, with the split of the result settled and checked."""
    spec, x = decodable(spec, x)
    mesh, split = meshes.mesh_of(jax.tree.leaves(x)), None
    if out_sharding is not None:
        split = sharding.as_logical_split(out_sharding, len(spec.dst), "out_sharding")
        if mesh.empty and isinstance(out_sharding, NamedSharding):
            mesh = out_sharding.mesh.abstract_mesh
            x = jax.device_put(x, out_sharding.update(spec=PartitionSpec()))
        if foreign := [name for names in split for name in names if name not in mesh.explicit_axes]:
            raise ValueError(
                f"out_sharding must name Explicit mesh axes, of which there are {mesh.explicit_axes or 'none'} here, "
                f"got {foreign[0]!r}. Under Auto axes use `jax.lax.with_sharding_constraint`"
            )
    if not mesh.explicit_axes:
        return contract(spec, x)
    problem = base.problem_of(spec, x)
    for name, t in (("src", x.src), ("weights", x.weights)):
        _check(name, t, sharding.logical_split(t), mesh)
    if split is None:
        split = _along(problem.dst.dims, _choose(problem, spec, x, mesh))
    meshes.check_split("the result", problem.dst.shape, _units(problem.dst), split, mesh)
    return contract(replace(spec, out_split=split), x._replace(extras=_following(split, x.extras, mesh)))


def copy(spec: Transfer, x: Source) -> Tensor:
    """`transfer`, with the result split as the source is."""
    mesh = meshes.mesh_of(jax.tree.leaves(x))
    if not mesh.explicit_axes:
        return transfer(spec, x)
    split = _check("x", x.src, sharding.logical_split(x.src), mesh)
    _check("the result", _outline(spec, x), split, mesh)
    return transfer(replace(spec, out_split=split), x._replace(extras=_following(split, x.extras, mesh)))


def _following(split: Split, extras: Sequence[Tensor], mesh: AbstractMesh) -> tuple[Tensor, ...]:
    """The operands of an epilogue, split as the result is, so that it can be differentiated in plain JAX."""

    def resharded(t: Tensor) -> Tensor:
        own = _check("an operand of the epilogue", t, _broadcast(split, t), mesh)
        return Tensor(meshes.resharded(t.data, meshes.to_physical(own, t.layout), mesh), format=t.format)

    return tuple(map(resharded, extras))


def _check(name: str, t: Tensor, split: Split, mesh: AbstractMesh) -> Split:
    meshes.check_split(name, t.shape, sharding.units(t), split, mesh)
    return split


def _outline(spec: Transfer, x: Source) -> Tensor:
    result = result_of(base.problem_of(spec, x))
    data = jax.ShapeDtypeStruct(result.stored_shape, result.stored_dtype)
    return Tensor(data, x.scale, x.zero_point, format=spec.out_format(x.src))


def _units(memory: Memory) -> tuple[int, ...]:
    return meshes.units(memory.layout, memory.dtype, memory.groups)


def _along(dims: Dims, chosen: dict[int | None, Names]) -> Split:
    return tuple(chosen.get(dim, ()) for dim in dims)


def _broadcast(split: Split, extra: Tensor) -> Split:
    return tuple(() if extent == 1 else names for extent, names in zip(extra.shape, split, strict=True))


@dataclass(frozen=True)
class Division:
    """How the devices share an operation.

    Attributes:
        spec: What each device's primitive does.
        in_specs: The operands, with the `PartitionSpec` that each leaf is brought to.
        out: The split of the result that the devices arrive at.
        summed: The mesh axes that split the contraction. If there are any, `spec` leaves out the epilogue.
        scattered: For each axis of the result, those of `summed` that end up splitting it: a reduce-scatter.
        scaled_across: Those of `summed` that cut through what shares a scale when src is narrowed to int8.
    """

    spec: Any
    in_specs: Any
    out: Split
    summed: Names = ()
    scattered: Split = ()
    scaled_across: Names = ()

    def inputs(self, x: Any) -> Any:
        """The operands of `spec`."""
        return x._replace(extras=()) if self.summed else x


def division(spec: Contraction | Transfer | Pool, x: Any, mesh: AbstractMesh) -> Division:
    problem = base.problem_of(spec, x)
    wanted, local = spec.out_split or ((),) * len(result_of(problem).shape), replace(spec, out_split=())
    if isinstance(spec, Pool):
        out = whole_images(spec, wanted)
        taps = None if x.taps is None else sharding.leaf_specs(x.taps, out)
        return Division(local, Pooled(sharding.leaf_specs(x.src, out), taps), out)
    if isinstance(spec, Transfer):
        shuffled = problem.shuffle and problem.shuffle[0]  # channels cross devices, so that axis is gathered
        out = tuple(() if axis == shuffled else names for axis, names in enumerate(wanted))
        _, scale, zero_point = sharding.leaf_specs(_outline(spec, x), out).leaves
        extras = tuple(sharding.leaf_specs(t, _broadcast(out, t)) for t in x.extras)
        return Division(local, Source(sharding.leaf_specs(x.src, out), scale, zero_point, extras), out)

    chosen = _choose(problem, spec, x, mesh)
    computed, summed = _along(problem.dst.dims, chosen), sum(_along(problem.k_dims, chosen), ())
    scattered = tuple(
        asked[len(own) :] if asked[: len(own)] == own and set(asked[len(own) :]) <= set(summed) else ()
        for own, asked in zip(computed, wanted, strict=True)
    )
    out = tuple(own + more for own, more in zip(computed, scattered, strict=True))
    in_specs = Factors(
        sharding.leaf_specs(x.src, _along(problem.src.data.dims, chosen)),
        sharding.leaf_specs(x.weights, _along(problem.weights.data.dims, chosen)),
        tuple(sharding.leaf_specs(t, _broadcast(out, t)) for t in x.extras),
        *(None if index is None else PartitionSpec() for index in (x.layer, x.group_sizes)),
    )
    if summed:
        wide = dtypes.S32 if problem.stays_integer else dtypes.accumulator(*(m.dtype for m in problem.memories))
        local = replace(spec, out_split=(), steps=(), out_layout=Layout(()), out_dtype=wide)
    whole = tuple(dim for dim, size in zip(problem.src.data.dims, problem.src_groups, strict=True) if size == WHOLE)
    across = sum(_along(whole, chosen), ()) if spec.activations == "int8" else ()
    return Division(local, in_specs, out, summed, scattered, across)


def _choose(problem: Product, spec: Contraction, x: Factors, mesh: AbstractMesh) -> dict[int | None, Names]:
    """The mesh axes that split each dim. A dim takes the first offer that fits, less the axes that others took."""
    src = dict(zip(spec.src, sharding.logical_split(x.src), strict=True))
    weights = dict(zip(spec.weights, sharding.logical_split(x.matrix), strict=True))
    # An exact int32 sum whose parts might wrap is left whole.
    k_dims = () if problem.stays_integer and _may_exceed(problem.terms) else problem.k_dims
    extras = zip(problem.extras, x.extras, strict=True)
    offers = [
        *((dim, _common_prefix(src[dim], weights[dim])) for dim in k_dims),  # row parallel
        *zip(spec.dst, spec.out_split, strict=False),
        *((dim, names) for own in (src, weights) for dim, names in own.items() if dim in spec.dst),  # data, column
        *((dim, own[dim]) for own in (weights, src) for dim in k_dims),  # the factor that is whole is sliced
        *(offer for extra, t in extras for offer in zip(extra.dims, sharding.logical_split(t), strict=True)),
    ]
    # A result that cannot follow the factors' split is the caller's error, unless the caller named another.
    memories = problem.memories if spec.out_split else problem.inputs
    units = [pair for memory in memories for pair in zip(memory.dims, _units(memory), strict=True)]
    chosen: dict[int | None, Names] = {}
    for dim, offered in (offer for offer in offers if offer[0] not in problem.whole_dims):
        names = tuple(name for name in offered if not any(name in taken for taken in chosen.values()))
        count = meshes.shards(mesh, names)
        if names and dim is not None and all(problem.sizes[d] % (unit * count) == 0 for d, unit in units if d == dim):
            chosen.setdefault(dim, names)
    return chosen


def _may_exceed(terms: Any) -> bool:
    return jax.export.is_symbolic_dim(terms) or terms > EXACT_TERMS


def _common_prefix(first: Names, second: Names) -> Names:
    return first[: next((i for i, name in enumerate(first) if second[i : i + 1] != (name,)), len(first))]


def on_shards(call: base.Call, mesh: AbstractMesh, args: Sequence[jax.Array]) -> jax.Array:
    """The primitive's result, each device computing its part."""
    x, problem = call.operands(args), call.problem(args)
    parts, layout = division(call.spec, x, mesh), result_of(problem).layout
    local = functools.partial(on_a_shard, parts, problem)
    out, wanted = (
        meshes.as_spec(split and meshes.to_physical(split, layout)) for split in (parts.out, call.spec.out_split)
    )
    with meshes.using(mesh):
        mapped = jax.shard_map(local, in_specs=(parts.in_specs,), out_specs=out, axis_names=set(mesh.explicit_axes))
        return jax.reshard(mapped(jax.tree.map(jax.reshard, x, parts.in_specs)), wanted)


def on_a_shard(parts: Division, problem: Any, x: Any) -> jax.Array:
    """One device's part of the result, from its parts of the operands."""
    if isinstance(parts.spec, Pool):
        return pool(parts.spec, x).data
    if not isinstance(problem, Product):
        return transfer(parts.spec, x).data
    spec = parts.spec
    if parts.scaled_across:
        spec, x = replace(spec, activations=None), x._replace(src=_narrowed(x.src, problem, parts.scaled_across))
    total = contract(spec, parts.inputs(x)).data
    return _finished(problem, _added_up(total, parts), x.extras) if parts.summed else total


def _narrowed(src: Tensor, problem: Product, across: Names) -> Tensor:
    """One device's part of src in int8, with the scales of the whole rows."""
    codes, scale = to_int8(logical_values(src), problem.src_groups, across)
    return Tensor(codes, scale, format=Format.of(src.shape, Layout(()), dtypes.S8, Grouping(problem.src_groups)))


def _added_up(total: jax.Array, parts: Division) -> jax.Array:
    for axis, names in enumerate(parts.scattered):
        if names:
            total = lax.psum_scatter(total, names, scatter_dimension=axis, tiled=True)
    rest = tuple(name for name in parts.summed if not any(name in names for names in parts.scattered))
    return lax.psum(total, rest) if rest else total


def _finished(problem: Product, total: jax.Array, extras: Sequence[Tensor]) -> jax.Array:
    """The epilogue, on a sum that is still in the accumulator's type."""
    operands, dtype = [logical_values(extra) for extra in extras], problem.dst.dtype
    if problem.stays_integer:
        return storage.store(saturating_sum([total, *operands]), problem.dst.layout, dtype)
    values = post_math.apply(problem.steps, total, operands, exact=dtypes.is_integer(dtype))
    return storage.store(dtypes.cast(jnp.broadcast_to(values, total.shape), dtype), problem.dst.layout, dtype)
