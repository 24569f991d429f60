"""Weights of any rank as the matrices that a product reads, and contractions with them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.layouts import Shape
from jdnn.tensor import Tensor

Labels = Sequence[Hashable]

# The metadata of an NNX variable that holds the bare data of a `Tensor`: its format, and the `Folding` that is still
# to make matrices of the data. In a model that jdnn 0.1 pickled, the data is packed and has been through a folding.
FORMAT, TO_FOLD, FOLDING = "jdnn_format", "jdnn_to_fold", "jdnn_folding"


@dataclass(frozen=True)
class Folding:
    """How weights of `shape` become ``[*batch, K, N]``. Axes before `shape` are a stack of layers, and stay.

    Attributes:
        shape: That of one layer's weights.
        batch: The axes that the input and the result both have.
        rows: Those that are summed over; they merge into K.
        columns: Those that only the result has; they merge into N.
    """

    shape: Shape
    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @staticmethod
    def in_order(batch: Shape, rows: Shape, columns: Shape) -> Folding:
        """For weights whose axes, of these extents, need no transposing."""
        axes = iter(range(len(batch) + len(rows) + len(columns)))
        return Folding((*batch, *rows, *columns), *(tuple(next(axes) for _ in part) for part in (batch, rows, columns)))

    @staticmethod
    def of_einsum(subscripts: str, shape: Shape) -> Folding | None:
        """For the second of two operands, if the explicit `subscripts` make it a factor of a matrix product."""
        lhs, rhs, out = re.split(",|->", subscripts)
        labels = rhs.replace("...", "." * (len(shape) - len(rhs.replace("...", ""))))
        if len(labels) != len(shape) or any(labels.count(label) > 1 for label in labels if label != "."):
            return None
        batch, rows, columns, alone = (
            tuple(axis for axis, label in enumerate(labels) if (label in lhs, label in out) == place)
            for place in ((True, True), (True, False), (False, True), (False, False))
        )
        return Folding(shape, batch, rows, columns) if rows and not alone else None

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.batch, *self.rows, *self.columns)

    def extents(self, axes: Sequence[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def fold(self, weights: Any) -> Any:
        stack = weights.shape[: weights.ndim - len(self.shape)]
        weights = weights.transpose(*range(len(stack)), *(len(stack) + axis for axis in self.order))
        k, n = (math.prod(self.extents(axes)) for axes in (self.rows, self.columns))
        return weights.reshape(*stack, *self.extents(self.batch), k, n)

    def unfold(self, matrices: Any) -> Any:
        stack = matrices.shape[: -2 - len(self.batch)]
        weights = matrices.reshape(*stack, *self.extents(self.order))
        return weights.transpose(*range(len(stack)), *(len(stack) + np.argsort(self.order)).tolist())


def contract(
    labels: tuple[Labels, Labels, Labels],
    x: jax.Array,
    matrices: Tensor,
    folding: Folding,
    bias: Any,
    out_sharding: Any,
    product: Callable[..., jax.Array],
) -> jax.Array | None:
    """An einsum of `x` and folded weights, plus `bias`, as one call of ``product(x, w, bias, out_sharding=)``.

    `labels` name the axes of `x`, of the weights before folding, and of the result. `bias` has the elements of those
    axes of the result that the weights have. None if this einsum reads the matrices neither as they are nor transposed.
    """
    lhs, rhs, out = labels
    extent = dict(zip(lhs, x.shape, strict=True))
    if any(len(set(term)) < len(term) for term in labels):
        return None
    if any(extent.setdefault(label, n) != n for label, n in zip(rhs, folding.shape, strict=True)):
        return None
    batch, k, n = ([rhs[axis] for axis in axes] for axes in (folding.batch, folding.rows, folding.columns))
    if not set(k) <= set(lhs):
        k, n, matrices = n, k, matrices.mT
    m = [label for label in lhs if label not in rhs]
    if set(lhs) != {*m, *batch, *k} or set(out) != {*m, *batch, *n}:
        return None

    # The batch axes of the weights broadcast against those just before the last two, so no axes of M need merging.
    kept = [*m[:-1], *batch, *m[-1:]]
    leading = (*(extent[label] for label in kept), *[1] * (not m))
    result = [*kept, *n]
    src = x.transpose([lhs.index(label) for label in (*kept, *k)]).reshape(*leading, matrices.shape[-2])
    if bias is not None:
        bias = bias.reshape([extent[label] if label in rhs else 1 for label in out])
        bias = bias.transpose([out.index(label) for label in result])
        bias = bias.reshape(*bias.shape[: len(kept)], *[1] * (not m), matrices.shape[-1])

    def split(axes: Labels) -> Any:
        if out_sharding is None:
            return None
        names = dict(zip(out, getattr(out_sharding, "spec", out_sharding), strict=False))
        spec = jax.P(*map(names.get, axes))
        return out_sharding.update(spec=spec) if isinstance(out_sharding, jax.NamedSharding) else spec

    # Of the axes that merge into N, only the first can stay split.
    y = product(src, matrices, bias, out_sharding=split([*kept, *[None] * (not m), *n[:1]]))
    y = jnp.reshape(y, [extent[label] for label in result], out_sharding=split(result))
    return y.transpose([result.index(label) for label in out])
