"""The product primitives. `jdnn_matmul` and `jdnn_inner_product` differ in name alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.interpreters import batching

from jdnn.dtypes import DType
from jdnn.epilogue import Step
from jdnn.kernels.problem import LAYER, Dims, Product
from jdnn.layouts import Layout, Shape
from jdnn.primitives import base
from jdnn.tensor import Layer, Tensor


class Factors(NamedTuple):
    """The operands of a product. Where `layer` is set, `weights` is a stack and `layer` the index into it."""

    src: Tensor
    weights: Tensor
    extras: tuple[Tensor, ...] = ()
    layer: Any = None

    @staticmethod
    def of(src: Tensor, weights: Tensor, extras: Sequence[Tensor] = ()) -> Factors:
        if weights.layer is None:
            return Factors(src, weights, tuple(extras))
        return Factors(src, weights.layer.stack, tuple(extras), weights.layer.position)

    @property
    def matrix(self) -> Tensor:
        """The weights that are multiplied: the stack's layer, if there is a stack."""
        return self.weights if self.layer is None else Layer(self.weights, self.layer).view()


@dataclass(frozen=True)
class Contraction:
    """A product as an einsum over numbered dims, which makes it closed under batching and transposition.

    Each dim belongs to at least two of `src`, `weights` and `dst`. The operands of `steps` are unquantized and
    have the rank of dst.

    Attributes:
        op: The primitive: "matmul" or "inner_product".
        direction: "forward", "backward_data" or "backward_weights".
        out_layout: The core layout of the result.
    """

    op: str
    direction: str
    src: Dims
    weights: Dims
    dst: Dims
    out_layout: Layout
    out_dtype: DType
    steps: tuple[Step, ...] = ()
    precision: Any = "default"
    implementation: str | None = None

    @property
    def name(self) -> str:
        return self.op if self.direction == "forward" else f"{self.op}_{self.direction}"

    def sizes(self, x: Factors) -> Shape:
        found = dict(zip((*self.src, *self.weights), (*x.src.shape, *x.matrix.shape), strict=True))
        return tuple(found[dim] for dim in range(len(found.keys() - {None})))

    def out_shape(self, x: Factors) -> Shape:
        sizes = self.sizes(x)
        return tuple(1 if dim is None else sizes[dim] for dim in self.dst)

    def extra_dims(self, extra: Tensor) -> Dims:
        return tuple(None if extent == 1 else dim for dim, extent in zip(self.dst, extra.shape, strict=True))

    def describe(self, operands: Factors) -> Product:
        x = operands
        return Product(
            sizes=self.sizes(x),
            src=base.operand_of(x.src, self.src),
            weights=base.operand_of(x.weights, self.weights if x.layer is None else (LAYER, *self.weights)),
            dst=base.result_memory(self.out_shape(x), self.out_layout, self.out_dtype, self.dst),
            steps=self.steps,
            extras=tuple(base.operand_of(extra, self.extra_dims(extra)).data for extra in x.extras),
            layer=None if x.layer is None else x.layer.slot,
            precision=self.precision,
        )

    def __str__(self) -> str:
        src, weights, dst = (
            "".join("1" if dim is None else chr(ord("a") + dim) for dim in dims)
            for dims in (self.src, self.weights, self.dst)
        )
        return " ".join([self.direction, f"{src},{weights}->{dst}", *map(str, self.steps)])


PRIMITIVES = {op: base.new_primitive(f"jdnn_{op}") for op in ("matmul", "inner_product")}


def contract(spec: Contraction, x: Factors) -> Tensor:
    return base.bind(PRIMITIVES[spec.op], spec, x)


def _batch(args: Sequence[jax.Array], axes: Sequence[int | None], *, call: base.Call) -> tuple[jax.Array, int]:
    """The mapped axis is one more dim: of M if only src has it, of N if only the weights do, else of the batch."""
    spec: Contraction = call.spec
    x, size = base.batched_operands(call, args, axes)
    dim = len({*spec.src, *spec.weights} - {None})

    def unmapped(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.value, tree)

    maps_weights = base.is_mapped((x.weights, x.layer))
    maps_src = base.is_mapped(x.src) or not maps_weights
    if not maps_weights:
        weights = unmapped(x).matrix
    elif x.layer is None:
        weights = base.stacked(x.weights, size)
    else:
        parts = (x.weights, x.layer)
        in_axes = [leaf.axis for leaf in jax.tree.leaves(parts)]
        weights = jax.vmap(lambda *leaves: Layer(*jax.tree.structure(parts).unflatten(leaves)).view(), in_axes)(
            *jax.tree.leaves(unmapped(parts))
        )
    src = base.stacked(x.src, size) if maps_src else unmapped(x.src)
    spec = replace(
        spec,
        src=(dim, *spec.src) if maps_src else spec.src,
        weights=(dim, *spec.weights) if maps_weights else spec.weights,
        dst=(dim, *spec.dst),
    )
    return contract(spec, Factors.of(src, weights, [base.stacked(extra, 1) for extra in x.extras])).data, 0


for _primitive in PRIMITIVES.values():
    batching.primitive_batchers[_primitive] = _batch


def checkpoint_policy(primitive: Any, *args: Any, **params: Any) -> bool:
    """`jax.checkpoint_policies.dots_saveable`, with jdnn's products counted as dots."""
    return primitive in PRIMITIVES.values() or bool(jax.checkpoint_policies.dots_saveable(primitive, *args, **params))
