"""The ragged product as a `Contraction`, which gives it the product's derivatives and sharding."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jdnn.core import dtypes
from jdnn.kernels.problem import LAYER
from jdnn.kernels.ragged import RaggedProduct
from jdnn.layouts import Shape
from jdnn.primitives.contraction import Contraction, Factors
from jdnn.tensor import Tensor, real_values


@dataclass(frozen=True)
class RaggedContraction(Contraction):
    """One of its three arrays is the stack, whose first dim is `LAYER`. The first dim of the other two is the rows.

    Transposing only exchanges the three, so the forward product and its two gradients are closed under it.
    """

    sparsity: int = 1

    def arranged(self, x: Factors) -> tuple[Contraction, Factors]:
        """The stack is never src, and a sum over rows takes plain floats."""
        if LAYER in self.src:
            return replace(self, src=self.weights, weights=self.src), x._replace(src=x.weights, weights=x.src)
        if LAYER in self.dst:
            return self, x._replace(src=_as_floats(x.src), weights=_as_floats(x.weights))
        return self, x

    def sizes(self, x: Factors) -> Shape:
        found = dict(zip((*self.src, *self.weights), (*x.src.shape, *x.weights.shape), strict=True))
        return tuple(found[dim] for dim in range(len(found.keys() - {None, LAYER})))

    def out_shape(self, x: Factors) -> Shape:
        shape = super().out_shape(x)
        return (*x.group_sizes.shape, *shape[1:]) if LAYER in self.dst else shape

    def describe(self, operands: Factors) -> RaggedProduct:
        return RaggedProduct(
            **vars(replace(super().describe(operands), layer=operands.group_sizes.slot)), sparsity=self.sparsity
        )

    def __str__(self) -> str:
        return super().__str__().replace(chr(ord("a") + LAYER), "G")


def _as_floats(t: Tensor) -> Tensor:
    return Tensor(real_values(t, dtypes.F32)) if t.is_quantized or t.dtype in dtypes.CODES else t
