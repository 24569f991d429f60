"""Sums ``X.T @ X`` on the host while a function runs.

Rows reach it in callbacks, which work alike in every kind of loop, branch and transformation.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.layouts import ceil_div

NO_MATRIX = -1
_PIECE = 24 * 1024
"""The most floats in one argument of a callback.

From 100 KB on, JAX copies an argument on its pool of threads, and a callback that holds the last of them waits forever.
"""
_PIECES_PER_CALL = 8
_SUMMED_AT_ONCE = 2048
"""Fewer rows wait for the end of the batch, as the threads of NumPy's BLAS and of XLA slow each other."""


class Sums:
    """One sum for each matrix of a stack.

    Attributes:
        totals: By the number of a matrix, once it has had a row that is not zero.
        is_finite: Whether they all are.
    """

    def __init__(self) -> None:
        self.totals: dict[int, np.ndarray] = {}
        self.is_finite = True
        self._waiting: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._lock = threading.Lock()

    def send(self, rows: jax.Array, numbers: jax.Array) -> None:
        """Traces the handing over of `rows` in pieces, each with the number of its matrix or `NO_MATRIX`."""
        width = rows.shape[1]
        height = min(len(rows), max(1, _PIECE // width))
        pieces = min(_PIECES_PER_CALL, ceil_div(len(rows), height))
        padding = (0, -len(rows) % (pieces * height))
        rows = jnp.pad(rows, (padding, (0, 0))).reshape(-1, pieces, height, width)
        numbers = jnp.pad(numbers, padding, constant_values=NO_MATRIX).reshape(-1, pieces, height)

        def send(call: Any) -> None:
            cut = [jnp.split(piece, np.arange(_PIECE, width, _PIECE), 1) for piece in call[1]]
            jax.debug.callback(self._receive, list(call[0]) if pieces * height > _PIECE else [call[0].ravel()], cut)

        jax.lax.map(send, (numbers, rows))

    def _receive(self, *parts: Any) -> None:
        numbers, rows = map(np.block, jax.tree.map(np.asarray, parts))
        with self._lock:
            for number in set(numbers.tolist()) - {NO_MATRIX}:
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
                total += self.totals.get(number, 0.0)
            self.totals[number] = total
            self.is_finite &= bool(np.isfinite(total.diagonal()).all())
