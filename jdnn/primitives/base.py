"""What jdnn's primitives share. Each has one parameter: a `Call`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec

from jdnn.core import meshes, private, storage
from jdnn.core.dtypes import DType
from jdnn.formats import Format
from jdnn.kernels import xla
from jdnn.kernels.problem import RESULT, Dims, Memory, Operand, Problem, result_of, results_of
from jdnn.layouts import Layout, Shape
from jdnn.tensor import Tensor


class Spec(Protocol):
    """The static description of an operation."""

    @property
    def implementation(self) -> str | None: ...

    @property
    def out_split(self) -> meshes.Split:
        """The Explicit mesh axes that split each logical axis of the result; empty where there are none."""

    def describe(self, operands: Any) -> Problem:
        """The problem of these operands, whose leaves are `Leaf`s."""


@dataclass(frozen=True)
class Leaf:
    """An argument of a primitive, as far as a problem cares."""

    slot: int
    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Call:
    """An operation, and the pytree that its flat arguments form."""

    spec: Any
    tree: Any

    def operands(self, args: Sequence[Any]) -> Any:
        return self.tree.unflatten(args)

    def problem(self, args: Sequence[Any]) -> Problem:
        return _problem(self, tuple(Leaf(slot, x.shape, x.dtype) for slot, x in enumerate(args)))

    def __repr__(self) -> str:
        return str(self.spec)


@functools.lru_cache(maxsize=4096)
def _problem(call: Call, leaves: tuple[Leaf, ...]) -> Problem:
    return call.spec.describe(call.operands(leaves))


def problem_of(spec: Spec, operands: Any) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    return Call(spec, tree).problem(leaves)


def operand_of(t: Tensor, dims: Dims) -> Operand:
    """Describes a tensor of `Leaf`s whose axes follow `dims`."""
    (data, *leaves), shape = t.leaves, t.shape

    def per_group(leaf: Leaf | None, groups: Any, grouping: Any) -> Memory | None:
        if leaf is None:
            return None
        counts = storage.group_counts(shape, groups)
        varying = tuple(None if count == 1 else dim for dim, count in zip(dims, counts, strict=True))
        return Memory(leaf.slot, leaf.dtype, counts, grouping.order.with_rank(t.ndim), varying, tuple(map(abs, groups)))

    scale, zero_point, *coded = map(per_group, leaves, t.leaf_groups, t.format.groupings)
    values = Memory(data.slot, t.dtype, shape, t.layout, dims, (1,) * t.ndim)
    if t.format.coding is None:
        return Operand(values, scale, zero_point, headroom=t.format.headroom)
    high_bits, offset, super_scale, super_offset, permutation = coded
    assert permutation is None, "`contraction.decodable` moves it to the other factor"
    high_bits = high_bits and replace(high_bits, dims=_with_axis(high_bits.dims, dims, t.format.coding.axis))
    if scale is not None and t.format.coding.is_paired:
        scale, offset = replace(scale, nibble=0), replace(scale, nibble=1)
    scale, offset = scale and replace(scale, factor=super_scale), offset and replace(offset, factor=super_offset)
    return Operand(values, scale, zero_point, high_bits, offset, t.format.coding.table)


def _with_axis(varying: Dims, dims: Dims, axis: int) -> Dims:
    """Even one word of high bits follows its dim, which must not be split through it."""
    return tuple(dims[axis] if a == axis + len(dims) else dim for a, dim in enumerate(varying))


def extra_of(t: Tensor, dims: Dims) -> Memory:
    """Describes an operand of an epilogue, which broadcasts against a result whose axes follow `dims`."""
    return operand_of(t, tuple(None if n == 1 else dim for dim, n in zip(dims, t.shape, strict=True))).data


def result_memory(shape: Shape, core: Layout, dtype: DType, dims: Dims) -> Memory:
    return Memory(RESULT, dtype, shape, core.with_rank(len(shape)), dims, (1,) * len(shape))


def bind(primitive: Primitive, spec: Spec, operands: Any) -> Tensor:
    """Applies a primitive. The result is its codes alone: whoever asked for scales attaches them."""
    leaves, tree = jax.tree.flatten(operands)
    call = Call(spec, tree)
    result = result_of(call.problem(leaves))
    data = primitive.bind(*varying_alike(leaves), call=call)
    return Tensor(data, format=Format.of(result.shape, result.layout, result.dtype))


@contextlib.contextmanager
def promoting() -> Iterator[None]:
    """Inside a problem the rules are its own, whatever promotion the caller has switched off."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, marks each array as varying over every mesh axis that one of them varies over."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if own == union else lax.pcast(x, tuple(sorted(union - own, key=str)), to="varying")
        for x, own in zip(arrays, varying, strict=True)
    ]


def new_primitive(name: str, *, several_results: bool = False) -> Primitive:
    """A primitive that evaluates its `Call`; other modules add its lowering and the rules of the transformations."""
    primitive = Primitive(name)

    @functools.lru_cache(maxsize=4096)
    def compiled(call: Call) -> Callable[..., jax.Array]:
        return jax.jit(functools.partial(primitive.bind, call=call))

    def evaluate(*args: jax.Array, call: Call) -> jax.Array:
        # `jit` answers a NaN by running its function again outside `jit`, which would come back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = compiled(call)(*args)
        if jax.debug_nans.value or jax.debug_infs.value:
            _check_finite(name, results)
        return results

    def on_xla(*args: jax.Array, call: Call) -> list[jax.Array]:
        with promoting():
            return jax.tree.leaves(xla.run(call.problem(args), args, "cpu"))

    primitive.def_impl(evaluate)
    private.check_as(primitive, on_xla)
    primitive.multiple_results = several_results
    primitive.def_abstract_eval(_abstract_results if several_results else _abstract_eval)
    return primitive


def _check_finite(name: str, results: Any) -> None:
    for x in jax.tree.leaves(results):
        for kind, setting, found in (("nan", jax.debug_nans, np.isnan), ("inf", jax.debug_infs, np.isinf)):
            if (
                setting.value
                and jnp.issubdtype(x.dtype, jnp.inexact)
                and any(found(s.data).any() for s in x.addressable_shards)
            ):
                raise FloatingPointError(f"invalid value ({kind}) encountered in {name}")


def _abstract_results(*avals: Any, call: Call) -> list[Any]:
    return results_like(avals, results_of(call.problem(avals)))


def results_like(avals: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The types of unsplit results of operands with these `avals`."""
    sharding = NamedSharding(meshes.mesh_of(avals), PartitionSpec())
    return [avals[0].update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding) for x in results]


def _abstract_eval(*avals: Any, call: Call) -> Any:
    result = result_of(call.problem(avals))
    split = call.spec.out_split
    physical = meshes.to_physical(split, result.layout) if split else [()] * len(result.stored_shape)
    sharding = NamedSharding(meshes.mesh_of(avals), meshes.as_spec(physical))
    return avals[0].update(shape=result.stored_shape, dtype=result.stored_dtype, weak_type=False, sharding=sharding)


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def as_zero(tangent: Any) -> Any:
    """What a `custom_jvp` rule gets, as a primitive's would."""
    if isinstance(tangent, SymbolicZero):
        return ad.Zero(tangent.aval)
    return ad.Zero(jax.typeof(tangent)) if tangent.dtype == jax.dtypes.float0 else tangent


def zero_tangent(primal: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def zeros(aval: Any) -> jax.Array:
    """Zeros of this type. From JAX 0.11 on, `zeros_like_aval` alone can lose the split."""
    return meshes.split_like(ad.zeros_like_aval(aval), aval)


def partial_jvp(function: Callable[[Any], Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp` over the leaves whose tangent is not a symbolic zero."""
    leaves, tree = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents, is_leaf=is_zero)) if not is_zero(t)}

    def of_moving(values: dict[int, Any]) -> Any:
        return function(jax.tree.unflatten(tree, [values.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def moves(tangents: Any) -> bool:
    """Whether any leaf of `tangents` is more than a symbolic zero."""
    return not all(map(is_zero, jax.tree.leaves(tangents, is_leaf=is_zero)))


def transpose_by_vjp(function: Callable[..., jax.Array], cotangent: jax.Array, args: Sequence[Any]) -> list[Any]:
    """Transposes a function that is linear in its undefined arguments, by differentiating it at zero."""
    origin = {i: zeros(x.aval) for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    _, pullback = jax.vjp(lambda linear: function(*(linear.get(i, x) for i, x in enumerate(args))), origin)
    (cotangents,) = pullback(cotangent)
    return [cotangents.get(i) for i in range(len(args))]


def static_error() -> TypeError:
    return TypeError(
        "weights with activations='static_int8' round their inputs to codes, which have no derivative: differentiate "
        "inside `jdnn.jit`, or use `t.with_activations('int8')` for each such Tensor"
    )


def rounding_error(what: str) -> TypeError:
    return TypeError(
        f"{what} rounds to codes and has no useful derivative: use `jdnn.fake_quantize` for a straight-through "
        "gradient, or `jax.lax.stop_gradient` on what is quantized"
    )
