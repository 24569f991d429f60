"""Differentiation of the products.

The JVP rule parts the epilogue from the bilinear product, so only bare products are ever transposed. The transpose
rule takes the pullback of `bare_product`, whose `jax.custom_vjp` rule is the two backward passes. The primitive has
to be the outer of the two: a `custom_vjp` outside it would refuse forward mode, and under `grad(vmap(layer))` would
build one weight gradient for each example.

Narrowing src is straight-through: only the products that give values narrow, and those of tangents never do.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jdnn.core import dtypes, meshes, storage
from jdnn.core.dtypes import DType
from jdnn.formats import Format
from jdnn.kernels.xla import math as post_math
from jdnn.layouts import Layout
from jdnn.primitives import base, hooks, sharding
from jdnn.primitives.contraction import PRIMITIVES, Contraction, Factors, contract
from jdnn.stacks import Layer
from jdnn.tensor import Tensor, logical_values, real_values

_ADDITIVE = ("bias", "add", "sub", "sum", "out_zero_point")
"""Steps whose slope in the running value is 1, so that their derivative needs no pre-activation."""


def backward_data(forward: Contraction, layout: Layout, dtype: DType) -> Contraction:
    """The product of diff_dst and the weights that is the gradient of the `forward` product's src."""
    spec = replace(forward, src=forward.dst, dst=forward.src, out_layout=layout.core, out_dtype=dtype)
    return replace(spec, direction="backward_data", activations=None)


def backward_weights(forward: Contraction, layout: Layout, dtype: DType) -> Contraction:
    """The product of src and diff_dst that is the gradient of the `forward` product's weights."""
    spec = replace(forward, weights=forward.dst, dst=forward.weights, out_layout=layout.core, out_dtype=dtype)
    return replace(spec, direction="backward_weights", activations=None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def bare_product(spec: Contraction, wanted: str, x: Factors) -> jax.Array:
    """A product without an epilogue, differentiable in the data of the operand `wanted`."""
    return contract(spec, x).data


def _bare_product_fwd(spec: Contraction, wanted: str, x: Factors) -> tuple[jax.Array, Factors]:
    return contract(spec, x).data, x


def _bare_product_bwd(spec: Contraction, wanted: str, x: Factors, cotangent: jax.Array) -> tuple[Any]:
    diff_dst = Tensor(cotangent, format=Format.of(spec.out_shape(x), spec.out_layout, spec.out_dtype))
    nothing, primal = jax.tree.map(lambda _: None, x), getattr(x, wanted)
    if wanted == "src":
        backward, factors = backward_data(spec, primal.layout, primal.dtype), Factors.of(diff_dst, x.matrix)
    else:
        backward, factors = backward_weights(spec, primal.layout, primal.dtype), Factors.of(x.src, diff_dst)
    backward = replace(backward, out_split=sharding.logical_split(primal))
    gradient = contract(backward, factors._replace(group_sizes=x.group_sizes))
    return (nothing._replace(**{wanted: Tensor(gradient.data, format=primal.format)}),)


bare_product.defvjp(_bare_product_fwd, _bare_product_bwd)


@functools.partial(jax.jit, static_argnames=("spec", "wanted", "aval"))
def _pull_back(cotangent: jax.Array, x: Factors, *, spec: Contraction, wanted: str, aval: Any) -> jax.Array:
    """Jitted, so that the forward product, whose result nothing reads, is dropped also when run eagerly."""
    zeros = Tensor(base.zeros(aval), format=getattr(x, wanted).format)
    _, pullback = jax.vjp(lambda t: bare_product(spec, wanted, x._replace(**{wanted: t})), zeros)
    return pullback(cotangent)[0].data


def _transpose(cotangent: Any, *args: Any, call: base.Call) -> list[Any]:
    spec: Contraction = call.spec
    if base.is_zero(cotangent):
        return [None] * len(args)
    x = call.operands(args)
    wanted = "src" if any(map(ad.is_undefined_primal, x.src.leaves)) else "weights"
    linear = getattr(x, wanted)
    if spec.steps or linear.is_quantized or (wanted == "weights" and x.layer is not None):
        # Only `jax.linear_transpose` gets here; the JVP rule reduces these to the bare case.
        return base.transpose_by_vjp(functools.partial(PRIMITIVES[spec.op].bind, call=call), cotangent, args)
    x = x._replace(**{wanted: Tensor(None, format=linear.format)})
    gradient = _pull_back(cotangent, x, spec=spec, wanted=wanted, aval=linear.data.aval)
    return [gradient if ad.is_undefined_primal(arg) else None for arg in args]


def _factor_tangent(primal: Tensor, tangent: Tensor, position: Any, wide: DType) -> Tensor:
    """The tangent of the values that a factor stands for. Quantized ones come out dense."""

    def values(t: Tensor) -> Tensor:
        t = t if position is None else Layer(t, position).view()
        return Tensor(real_values(t, wide)) if t.is_quantized else Tensor(t.data, format=t.format)

    return base.partial_jvp(values, primal, tangent)[1]


def _product_tangent(bare: Contraction, x: Factors, dx: Factors, wide: DType) -> jax.Array | None:
    terms, bare = [], replace(bare, activations=None)
    if base.moves(dx.src):
        terms.append(Factors.of(_factor_tangent(x.src, dx.src, None, wide), x.matrix))
    if base.moves(dx.weights):
        terms.append(Factors.of(x.src, _factor_tangent(x.weights, dx.weights, x.layer, wide)))
    products = [contract(bare, term._replace(group_sizes=x.group_sizes)).data for term in terms]
    return functools.reduce(jnp.add, products) if products else None


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: base.Call) -> tuple[jax.Array, Any]:
    spec: Contraction = call.spec
    x, dx = call.operands(primals), call.operands(tangents)
    if base.moves(dx) and _quantizes(spec):
        raise base.rounding_error(f"{spec.op} with a result of {spec.out_dtype}")
    if dtypes.is_integer(spec.out_dtype) or not base.moves(dx):
        result = contract(spec, x).data
        return result, base.zero_tangent(result)
    bare = replace(spec, steps=())
    wide = dtypes.accumulator(spec.out_dtype, *(leaf.dtype for leaf in primals))
    shape, layout = spec.out_shape(x), spec.out_layout.with_rank(len(spec.dst))
    # Post-ops are elementwise, so without padding they can run on the result as it is stored, and nothing is moved.
    as_stored = not spec.out_split and layout.padded_shape(shape) == shape

    def finish(operands: tuple[jax.Array, tuple[Tensor, ...]]) -> jax.Array:
        total, extras = operands
        if as_stored:
            values = post_math.apply(spec.steps, total, [_stored_for(layout, extra) for extra in extras])
            return jnp.broadcast_to(values, layout.physical_shape(shape)).astype(spec.out_dtype)
        values = post_math.apply(spec.steps, total, [logical_values(extra) for extra in extras])
        values = jnp.broadcast_to(values, shape).astype(spec.out_dtype)
        if spec.out_split:
            values = meshes.resharded(values, spec.out_split, meshes.mesh_of(primals))
        return storage.store(values, layout, spec.out_dtype)

    if all(step.name in _ADDITIVE for step in spec.steps):
        parts = [_product_tangent(bare, x, dx, wide)]
        if base.moves(dx.extras):
            origin = jnp.zeros((1,) * (len(shape) + len(layout.blocks) * as_stored), wide)
            parts.append(base.partial_jvp(finish, (origin, x.extras), (base.zero_tangent(origin), dx.extras))[1])
        return contract(spec, x).data, functools.reduce(jnp.add, (part for part in parts if part is not None))

    # The pre-activation is wide, as in the fused kernel. Its tangent is no wider than the factors and the result,
    # so that the backward passes of a 16-bit model stay 16-bit products.
    bare = bare if as_stored else replace(bare, out_layout=Layout(()))
    total = contract(replace(bare, out_dtype=wide), x._replace(extras=())).data
    narrow = dtypes.promote(spec.out_dtype, *(t.dtype for t in (x.src, x.weights) if t.dtype not in dtypes.CODES))
    tangent = _product_tangent(replace(bare, out_dtype=narrow), x, dx, wide)
    d_total = base.zero_tangent(total) if tangent is None else tangent.astype(wide)
    return base.partial_jvp(functools.partial(hooks.compiled, finish), (total, x.extras), (d_total, dx.extras))


def _stored_for(layout: Layout, extra: Tensor) -> jax.Array:
    """An operand of the epilogue, to broadcast against the data of a result in this `layout`."""
    x = logical_values(extra)
    own = Layout(layout.outer, tuple((axis, size) for axis, size in layout.blocks if x.shape[axis] != 1))
    stored = storage.store(x, own, x.dtype)
    return stored.reshape(*stored.shape[: x.ndim], *(1 if x.shape[a] == 1 else size for a, size in layout.blocks))


def _quantizes(spec: Contraction) -> bool:
    """Whether the result is codes. The gradient of an 8-bit float operand, a bare product, is not."""
    if spec.out_dtype in dtypes.FLOAT_CODES:
        return bool(spec.steps)
    return spec.out_dtype in dtypes.CODES or (spec.out_dtype == dtypes.S32 and "out_scale" in map(str, spec.steps))


for _primitive in PRIMITIVES.values():
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
