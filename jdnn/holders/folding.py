"""A kernel of any rank as the matrices that a product reads."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jdnn.layouts import Shape

FOLDING = "jdnn_folding"
"""The key of the `Folding`, or None, in the metadata of an NNX variable of quantized weights."""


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

    @property
    def changes_nothing(self) -> bool:
        return len(self.rows) == len(self.columns) == 1 and list(self.order) == sorted(self.order)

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


def effective(folding: Folding | None) -> Folding | None:
    return None if folding is None or folding.changes_nothing else folding


def folded(folding: Folding | None, weights: Any) -> Any:
    return weights if folding is None else folding.fold(weights)


def unfolded(folding: Folding | None, matrices: Any) -> Any:
    return matrices if folding is None else folding.unfold(matrices)


def unfolded_shape(folding: Folding | None, shape: Shape) -> Shape:
    return tuple(shape) if folding is None else (*shape[: -2 - len(folding.batch)], *folding.shape)
