"""Products and copies under Explicit mesh axes.

The primitives know nothing of sharding. Here each is bound inside a `jax.shard_map` over the Explicit axes, so a
kernel sees one device's shards, and JAX derives the collectives of every transformation from the forward ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jdnn import dtypes, meshes, sharding, storage
from jdnn.formats import Format
from jdnn.kernels.problem import EXACT_TERMS, Dims, Product
from jdnn.kernels.xla import math as post_math
from jdnn.kernels.xla.product import saturating_sum
from jdnn.layouts import Layout
from jdnn.meshes import Names, Split
from jdnn.primitives import base, gradients
from jdnn.primitives.contraction import Contraction, Factors, contract
from jdnn.primitives.copy import Source, Transfer, transfer
from jdnn.tensor import Tensor, logical_values


def product(spec: Contraction, x: Factors, out_sharding: Any = None) -> Tensor:
    """`contract`, wherever the operands lie."""
    mesh, wanted = meshes.mesh_of(jax.tree.leaves(x)), None
    if out_sharding is not None:
        wanted = sharding.as_logical_split(out_sharding, len(spec.dst), "out_sharding")
        if mesh.empty and isinstance(out_sharding, NamedSharding):
            mesh = out_sharding.mesh.abstract_mesh
            x = jax.device_put(x, out_sharding.update(spec=PartitionSpec()))
        if foreign := [name for names in wanted for name in names if name not in mesh.explicit_axes]:
            raise ValueError(
                f"out_sharding must name Explicit mesh axes, of which there are {mesh.explicit_axes or 'none'} here, "
                f"got {foreign[0]!r}. Under Auto axes use `jax.lax.with_sharding_constraint`"
            )
    return _product(x, spec, mesh, wanted) if mesh.explicit_axes else contract(spec, x)


def copy(spec: Transfer, x: Source) -> Tensor:
    """`transfer`, wherever the operands lie. The result is split as the source is."""
    mesh = meshes.mesh_of(jax.tree.leaves(x))
    return _copy(x, spec, mesh) if mesh.explicit_axes else transfer(spec, x)


def _on_shards(
    function: Callable[[Any], jax.Array], mesh: AbstractMesh, operands: Any, specs: Any, out: Split, wanted: Split
) -> jax.Array:
    """Runs `function` on operands resharded to `specs`. Its result, split as `out`, is resharded to `wanted`."""
    with meshes.using(mesh):
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=(specs,), out_specs=meshes.as_spec(out), axis_names=set(mesh.explicit_axes)
        )
        result = mapped(jax.tree.map(jax.reshard, operands, specs))
        return result if out == wanted else jax.reshard(result, meshes.as_spec(wanted))


def _checked_specs(name: str, t: Tensor, split: Split, mesh: AbstractMesh) -> Tensor:
    meshes.check_split(name, t.shape, sharding.units(t), split, mesh)
    return sharding.leaf_specs(t, split)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _copy(x: Source, spec: Transfer, mesh: AbstractMesh) -> Tensor:
    wanted = sharding.logical_split(x.src)
    shuffled = spec.shuffle and spec.shuffle[0] % x.src.ndim  # channels cross devices, so that axis is gathered
    split = tuple(() if axis == shuffled else names for axis, names in enumerate(wanted))
    format, layout = spec.out_format(x.src), spec.layout.with_rank(x.src.ndim)
    outline = jax.ShapeDtypeStruct(
        storage.stored_shape(x.src.shape, layout, spec.dtype), storage.stored_dtype(spec.dtype)
    )
    dst = Tensor(outline, x.scale, x.zero_point, format=format)
    meshes.check_split("the result", dst.shape, sharding.units(dst), wanted, mesh)
    specs = Source(_checked_specs("x", x.src, split, mesh), *sharding.leaf_specs(dst, split).leaves[1:])
    out, wanted = meshes.to_physical(split, layout), meshes.to_physical(wanted, layout)
    data = _on_shards(lambda x: transfer(spec, x).data, mesh, x, specs, out, wanted)
    return Tensor(data, x.scale, x.zero_point, format=format)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _product(x: Factors, spec: Contraction, mesh: AbstractMesh, wanted: Split | None) -> Tensor:
    leaves, tree = jax.tree.flatten(x)
    problem = base.Call(spec, tree).problem(leaves)
    assert isinstance(problem, Product)
    chosen = _choose(problem, spec, x, mesh, wanted)

    def along(dims: Dims) -> Split:
        return tuple(chosen.get(dim, ()) for dim in dims)

    dst, summed = problem.dst, sum(along(problem.k_dims), ())
    out = along(dst.dims)
    scattered = _scattered(out, wanted or out, summed)
    out = tuple(own + more for own, more in zip(out, scattered, strict=True))
    for split in (out, wanted or out):
        meshes.check_split("the result", dst.shape, meshes.units(dst.layout, dst.dtype), split, mesh)
    extras = (tuple(() if n == 1 else names for n, names in zip(t.shape, out, strict=True)) for t in x.extras)
    specs = Factors(
        _checked_specs("src", x.src, along(problem.src.data.dims), mesh),
        _checked_specs("weights", x.weights, along(problem.weights.data.dims), mesh),
        tuple(_checked_specs("an epilogue operand", t, split, mesh) for t, split in zip(x.extras, extras, strict=True)),
        None if x.layer is None else PartitionSpec(),
    )

    def local(x: Factors) -> jax.Array:
        if not summed:
            return contract(spec, x).data
        return _split_sum(problem, spec, x, summed, scattered)

    stored = (meshes.to_physical(split, dst.layout) for split in (out, wanted or out))
    return Tensor(_on_shards(local, mesh, x, specs, *stored), format=Format.of(dst.shape, dst.layout, dst.dtype))


def _choose(
    problem: Product, spec: Contraction, x: Factors, mesh: AbstractMesh, wanted: Split | None
) -> dict[int | None, Names]:
    """The mesh axes that split each dim. A dim takes its first offer, less the axes that others have taken."""
    src = dict(zip(spec.src, sharding.logical_split(x.src), strict=True))
    weights = dict(zip(spec.weights, sharding.logical_split(x.matrix), strict=True))
    # An exact int32 sum that might wrap is left whole, since only its total may saturate.
    k_dims = () if problem.stays_integer and problem.extent(problem.k_dims) > EXACT_TERMS else problem.k_dims

    def free(dims: Dims, split: Split) -> Iterator[tuple[int | None, Names]]:
        """Offers that no factor has made, and that hold only if the factors can follow."""
        for dim, names in zip(dims, split, strict=True):
            factors = [(sharding.units(t), own) for t, own in ((x.src, spec.src), (x.matrix, spec.weights))]
            sizes = [units[own.index(dim)] * meshes.shards(mesh, names) for units, own in factors if dim in own]
            if dim is not None and all(problem.sizes[dim] % size == 0 for size in sizes):
                yield dim, names

    offers = [
        *((dim, _common_prefix(src[dim], weights[dim])) for dim in k_dims),  # row parallel
        *(free(spec.dst, wanted) if wanted else ()),
        *((dim, names) for own in (src, weights) for dim, names in own.items() if dim in spec.dst),  # data, column
        *((dim, own[dim]) for own in (weights, src) for dim in k_dims),  # the factor that is whole is sliced
        *(offer for t in x.extras for offer in free(spec.extra_dims(t), sharding.logical_split(t))),
    ]
    chosen: dict[int | None, Names] = {}
    for dim, names in offers:
        unused = tuple(name for name in names if not any(name in taken for taken in chosen.values()))
        if unused and dim is not None:
            chosen.setdefault(dim, unused)
    return chosen


def _common_prefix(first: Names, second: Names) -> Names:
    return first[: next((i for i, name in enumerate(first) if second[i : i + 1] != (name,)), len(first))]


def _scattered(out: Split, wanted: Split, summed: Names) -> Split:
    """For each axis of the result, the summed mesh axes that are to split it further: a reduce-scatter."""
    return tuple(
        asked[len(own) :] if asked[: len(own)] == own and set(asked[len(own) :]) <= set(summed) else ()
        for own, asked in zip(out, wanted, strict=True)
    )


def _split_sum(problem: Product, spec: Contraction, x: Factors, summed: Names, scattered: Split) -> jax.Array:
    """One device's part of a product whose contracted dims are split: the kernel, the collective, the epilogue."""
    wide = dtypes.S32 if problem.stays_integer else dtypes.accumulator(*(memory.dtype for memory in problem.memories))
    total = contract(replace(spec, steps=(), out_layout=Layout(()), out_dtype=wide), x._replace(extras=())).data
    for axis, names in enumerate(scattered):
        if names:
            total = lax.psum_scatter(total, names, scatter_dimension=axis, tiled=True)
    if rest := tuple(name for name in summed if not any(name in names for names in scattered)):
        total = lax.psum(total, rest)
    extras = [logical_values(extra) for extra in x.extras]
    if problem.stays_integer:
        values = saturating_sum([total, *extras])
    else:
        if gradients.quantizes(spec):
            total, extras = base.refuse_derivative(f"{spec.op} with a result of {spec.out_dtype}", (total, extras))
        with jax.numpy_dtype_promotion("standard"):
            values = post_math.apply(spec.steps, total, extras, exact=dtypes.is_integer(spec.out_dtype))
            values = dtypes.cast(jnp.broadcast_to(values, total.shape), spec.out_dtype)
    return storage.store(values, problem.dst.layout, spec.out_dtype)
