"""The second moments on both sides of each weight, which are all that calibration keeps of the data.

Rounding errors `E` change the outputs of a row `x` by ``x @ E``, and the function's results by ``x @ E @ g``, where `g`
is the gradient at those outputs. The sum of its squares over the rows goes about as ``trace(E.T @ H @ E @ G)``, where
`H` sums ``outer(x, x)`` times ``g @ g``, and `G` sums ``outer(g, g)``. See GuidedQuant (Kim and others, 2025) for the
weights of the rows, and YAQA (Tseng and others, 2025) for the two sides. Without gradients all rows count alike, and
`G` is the identity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.compiler.observing import ProductInputs, Use
from jdnn.conversion.sums import NO_MATRIX, Sums
from jdnn.layouts import Shape

LONGEST_SUM = 1 << 15
"""The greatest K that is calibrated. Its `H` takes 4 GB while it is rounded."""
_WIDEST = 2
"""`G` is kept for up to so many times as many outputs as inputs. A wider matrix's would take most of the memory."""
_LEAST_WEIGHT = 0.05
"""Each row counts this share of the mean more, as few rows may reach the results, such as a last token's."""
_IDLE = 1e-6


class RowCounts(NamedTuple):
    """What a backward pass has met: `products`, their `rows`, and those rows that are `idle`, with no gradient."""

    products: Any
    rows: Any
    idle: Any

    @staticmethod
    def zeros() -> RowCounts:
        return RowCounts(*np.zeros(3, np.float32))


class Moments:
    """`H` and `G` for each matrix of the array at `path`, which has this `shape` and is laid out for this `use`.

    Attributes:
        is_shared: Whether it is also used in another way, such as a look-up, which they know nothing of.
        stack: The axes that are neither contracted nor outputs. Each flat index along them is a matrix.
        inputs, outputs: `H` over the flattened contracted axes, and `G` over the flattened outputs.
    """

    def __init__(self, path: str, shape: Shape, use: Use, is_shared: bool) -> None:
        self.path, self.shape, self.use, self.is_shared = path, shape, use, is_shared
        self.stack = tuple(a for a in range(len(shape)) if a not in (*use.contracted, *use.outputs))
        self.inputs, self.outputs = Sums(), Sums()

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[a] for a in axes)

    def observe(self, product: ProductInputs) -> None:
        """Traces the summing for one product, whose rows count alike."""
        if found := self._inputs_of(product):
            self.inputs.send(*found)

    def tapped(self, product: ProductInputs, result: jax.Array, source: RowCounts, reached: set[Moments]) -> jax.Array:
        """A product's `result`, made to depend on `source`, whose gradient counts the rows.

        Its backward pass sums, and adds this to `reached`.
        """
        if product.dst is None or not jnp.issubdtype(result.dtype, jnp.floating):
            return result
        if not (found := self._inputs_of(product)):
            return result
        arranged, along, batch = product.dst, product.dst_along, self._batch(product)

        def backward(saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[Any, ...]:
            (rows, numbers), g = saved, _rows(arranged(_whole(cotangent)), along, batch, self.use.outputs)
            g, weights = _normalized(g)
            self.inputs.send(rows * jnp.sqrt(weights + _LEAST_WEIGHT), numbers)
            if g.shape[1] == self.size(self.use.outputs) <= _WIDEST * rows.shape[1] and not self.is_shared:
                self.outputs.send(g, numbers)
            reached.add(self)
            idle = (weights < _IDLE).sum(dtype=np.float32)
            return cotangent, RowCounts(np.float32(1), np.float32(len(rows)), idle), None

        tap = jax.custom_vjp(lambda result, source, saved: result)
        tap.defvjp(lambda result, source, saved: (result, saved), backward)
        return tap(result, source, found)

    def _batch(self, product: ProductInputs) -> list[int]:
        return [a for a in product.src_along if a >= 0 and a not in self.use.contracted]

    def _inputs_of(self, product: ProductInputs) -> tuple[jax.Array, jax.Array] | None:
        """The rows of src and the number of each one's matrix; None if this product is not of the `use`."""
        shape, contracted, batch = self.shape, self.use.contracted, self._batch(product)
        view, along, sizes, indexed = product.weights, product.src_along, product.sizes, product.weights.indexed
        is_alike = set(contracted) <= set(along) and all(shape[a] == 1 for a in {*indexed, *batch} ^ {*self.stack})
        if not is_alike or self.size(contracted) > LONGEST_SUM:
            return None
        src = _whole(product.src())
        lengths = src.shape if sizes is None else (len(sizes), *src.shape[1:])
        is_whole = all(a < 0 or n == shape[a] for a, n in zip(along, lengths, strict=True))  # in a `shard_map`
        if not is_whole or (indexed and len(view.stored) != self.size(indexed)):
            return None
        rows = _rows(src, along, batch, contracted)
        numbers = np.arange(self.size(self.stack)).reshape([n if a in self.stack else 1 for a, n in enumerate(shape)])
        numbers = np.moveaxis(numbers, (*indexed, *batch), range(len(indexed) + len(batch)))
        own = jnp.asarray(numbers.reshape(-1, self.size(batch)), np.int32)[view.position if indexed else 0]
        if sizes is None:
            return rows, own if len(own) == 1 else own.repeat(len(rows) // len(own))
        groups = jnp.searchsorted(sizes.clip(0).cumsum(), jnp.arange(len(rows)), "right", method="compare_all")
        return rows, jnp.append(own, NO_MATRIX)[groups]

    def flush(self) -> None:
        self.inputs.flush()
        self.outputs.flush()

    def take(self, number: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Removes one matrix's `H` and `G`. To other uses every error costs alike, and they count as much."""
        total = self.inputs.take(number)
        assert total is not None
        total /= total.diagonal().max() or 1.0
        if self.is_shared:
            np.fill_diagonal(total, total.diagonal() + total.diagonal().mean())
        return total, self.outputs.take(number)

    def shortfall(self) -> str:
        """Which matrices are left to plain rounding, and why; empty if none."""
        count = self.size(self.stack)
        if self.size(self.use.contracted) > LONGEST_SUM:
            return f"not calibrated, as it sums over more than {LONGEST_SUM} inputs"
        if not self.inputs.strips:
            return "not calibrated, as no data reached it, or `shard_map` splits its inputs or its stack"
        missing = count - len(self.inputs.strips)
        return f"not calibrated in {missing} of its {count} matrices, which no data reached" * bool(missing)


def _whole(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if sharding.mesh.explicit_axes else x


def _rows(x: jax.Array, along: Sequence[int], batch: Sequence[int], columns: Sequence[int]) -> jax.Array:
    """`x` as a float32 matrix, with its rows in the same order on both sides of a product."""
    first, last = ([along.index(a) for a in axes if a in along] for axes in (batch, columns))
    free = sorted(set(range(x.ndim)) - {*first, *last}, key=along.__getitem__, reverse=True)
    return x.transpose([*first, *free, *last]).reshape(-1, math.prod(x.shape[a] for a in last)).astype(np.float32)


def _normalized(g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gradients whose rows have a mean square length of 1, unless all are zero; and each row's.

    What is not finite counts as zero, as a model that is never trained need have no gradient at every point.
    """
    g = jnp.where(jnp.isfinite(g), g, 0.0)
    largest = jnp.abs(g).max()
    g = g / jnp.where(largest > 0, largest, 1.0)
    squares = jnp.square(g).sum(1, keepdims=True)
    mean = jnp.where(largest > 0, squares.mean(), 1.0)
    return g * jax.lax.rsqrt(mean), squares / mean
