"""The second moments of what each weight is multiplied by, summed while a function runs.

Rounding errors `e` in one column of weights add ``e @ H @ e`` to the squared error of its outputs, where `H` is
``X.T @ X`` of the rows `X` that it meets. So `H` is all that calibration keeps of the data. Each product hands its
rows to the host in a callback, which works alike in every kind of loop, branch and transformation.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.layouts import Shape
from jdnn.rewrite.interpreter import Use
from jdnn.rewrite.views import View

LONGEST_SUM = 1 << 15
"""The greatest K that is calibrated. Its `H` takes 4 GB."""
_PIECE = 24 * 1024
"""The most floats in one argument of a callback.

From 100 KB on, JAX copies an argument on its pool of threads, and a callback that holds the last of them waits forever.
"""
_SUMMED_AT_ONCE = 512
_NO_MATRIX = -1


class Moments:
    """`H` for each matrix of the array at `path`, which has this `shape` and is laid out for this `use`.

    Attributes:
        is_shared: Whether it is also used in another way, such as a look-up, which `H` knows nothing of.
        stack: The axes that are neither contracted nor outputs. Each index along them is a matrix.
        sums: By the flat index of a matrix, its `H` over the flattened contracted axes, once it has met a row.
        is_finite: Whether every sum is.
    """

    def __init__(self, path: str, shape: Shape, use: Use, is_shared: bool) -> None:
        self.path, self.shape, self.use, self.is_shared = path, shape, use, is_shared
        self.stack = tuple(a for a in range(len(shape)) if a not in (*use.contracted, *use.outputs))
        self.sums: dict[int, np.ndarray] = {}
        self.is_finite = True
        self._waiting: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._lock = threading.Lock()

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[a] for a in axes)

    def observe(self, view: View, src: jax.Array, along: Sequence[int | None], sizes: Any) -> None:
        """Traces the summing for one product. Each axis of `src` runs `along` one of the array's, or along none.

        With `sizes`, the first axis of `src` is ragged: so many of its rows go to each index of the array's.
        """
        shape, contracted, indexed = self.shape, self.use.contracted, view.indexed
        batch = [a for a in along if a is not None and a not in contracted]
        lengths = src.shape if sizes is None else (len(sizes), *src.shape[1:])
        is_alike = set(contracted) <= set(along) and all(shape[a] == 1 for a in {*indexed, *batch} ^ {*self.stack})
        is_whole = all(a is None or n == shape[a] for a, n in zip(along, lengths, strict=True))  # in a `shard_map`
        is_whole &= not indexed or len(view.stored) == self.size(indexed)
        if not (is_alike and is_whole) or self.size(contracted) > LONGEST_SUM:
            return
        if jax.typeof(src).sharding.mesh.explicit_axes:
            src = jax.reshard(src, jax.typeof(src).sharding.update(spec=jax.P()))
        free = [axis for axis, a in enumerate(along) if a is None]
        rows = src.transpose([*map(along.index, batch), *free, *map(along.index, contracted)])
        rows = rows.reshape(-1, self.size(contracted)).astype(np.float32)
        numbers = np.arange(self.size(self.stack)).reshape([n if a in self.stack else 1 for a, n in enumerate(shape)])
        numbers = np.moveaxis(numbers, (*indexed, *batch), range(len(indexed) + len(batch)))
        own = jnp.asarray(numbers.reshape(-1, self.size(batch)), np.int32)[view.position if indexed else 0]
        if sizes is None:
            self._send(rows, own.repeat(len(rows) // len(own)))
        else:
            groups = jnp.searchsorted(sizes.clip(0).cumsum(), jnp.arange(len(rows)), "right", method="compare_all")
            self._send(rows, jnp.append(own, _NO_MATRIX)[groups])

    def _send(self, rows: jax.Array, numbers: jax.Array) -> None:
        """Hands `rows` to the host in pieces, each with the number of its matrix."""
        width = rows.shape[1]
        height = min(len(rows), max(1, _PIECE // width))
        padding = (0, -len(rows) % height)
        rows = jnp.pad(rows, (padding, (0, 0))).reshape(-1, height, width)
        numbers = jnp.pad(numbers, padding, constant_values=_NO_MATRIX).reshape(-1, height)

        def send(piece: Any) -> None:
            jax.debug.callback(self._receive, piece[0], *jnp.split(piece[1], np.arange(_PIECE, width, _PIECE), 1))

        jax.lax.map(send, (numbers, rows))

    def _receive(self, numbers: Any, *columns: Any) -> None:
        numbers, rows = np.asarray(numbers), np.hstack([np.asarray(part) for part in columns])
        with self._lock:
            for number in set(numbers.tolist()) - {_NO_MATRIX}:
                self._waiting[number].append(rows[numbers == number])
                if sum(map(len, self._waiting[number])) >= _SUMMED_AT_ONCE:
                    self._add(number)

    def flush(self) -> None:
        """Adds the rows that are waiting."""
        for number in list(self._waiting):
            self._add(number)

    def _add(self, number: int) -> None:
        if (rows := np.concatenate(self._waiting.pop(number))).any():
            with np.errstate(all="ignore"):
                total = rows.T @ rows
                total += self.sums.get(number, 0.0)
            self.sums[number] = total
            self.is_finite &= bool(np.isfinite(total.diagonal()).all())

    def take(self) -> tuple[int, np.ndarray]:
        """Removes one matrix's number and `H`. To other uses every error costs alike, and they count as much."""
        number, total = self.sums.popitem()
        total /= total.diagonal().max() or 1.0
        if self.is_shared:
            np.fill_diagonal(total, total.diagonal() + total.diagonal().mean())
        return number, total

    def shortfall(self) -> str:
        """Which matrices are left to plain rounding, and why; empty if none."""
        count = self.size(self.stack)
        if self.size(self.use.contracted) > LONGEST_SUM:
            return f"not calibrated, as it sums over more than {LONGEST_SUM} inputs"
        if not self.sums:
            return "not calibrated, as no data reached it, or `shard_map` splits its inputs or its stack"
        missing = count - len(self.sums)
        return f"not calibrated in {missing} of its {count} matrices, which no data reached" * bool(missing)
