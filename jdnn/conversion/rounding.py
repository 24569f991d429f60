"""Rounds a matrix so as to keep its products with some data: error feedback, as in GPTQ (Frantar and others, 2022).

The errors `e` of a column cost ``e @ H @ e``. With ``H = A.T @ diag(d) @ A`` and `A` unit lower triangular, that is
``sum(d * (A @ e) ** 2)``, whose term `i` has only the errors of rows up to `i`. So the rows are rounded in turn, row
`i` to the code nearest ``w[i] + A[i, :i] @ e[:i]``: each makes up for the errors before it.

Groups, and the rows of each, go in the order of falling `H[i, i]`, so that the inputs that matter most have the most
rows after them. When a group's turn comes, it is rounded with each of several scales, and the cheapest is kept.

Where `G` tells how the columns' errors add up, tiles of columns go in turn in the same way, round that of the rows.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdnn.core import dtypes, storage
from jdnn.core.calibration import calibrate
from jdnn.core.dtypes import DType
from jdnn.core.storage import WHOLE

_OWN_DAMPING, _COMMON_DAMPING = 0.05, 0.25
"""Each `H[i, i]` grows by these shares of itself and of the median, or the codes would fit the sample too closely.

GPTQ takes a share of the mean, which one huge input of a transformer can make larger than all the others.
"""
_BLOCK = 32
"""The rows that are rounded one by one between two matrix products."""
_CPU_COLUMNS, _GPU_COLUMNS = 128, 1 << 13
"""The columns of a tile are independent. On a CPU, so many keep a block's errors under every scale in the cache."""


class Grid(NamedTuple):
    """What the weights are rounded to. `source` is their own type."""

    dtype: DType
    symmetric: bool
    scale_dtype: DType
    source: DType


def rounded(
    w: np.ndarray, moments: np.ndarray, groups: np.ndarray, grid: Grid, of_outputs: np.ndarray | None = None
) -> tuple[Any, Any, Any]:
    """The codes ``[K, N]``, and each group's scales and zero points or None, given `H`, each row's group and `G`."""
    rows, (k, n) = _in_order(moments.diagonal(), groups), w.shape
    width = min(_CPU_COLUMNS if jax.default_backend() == "cpu" or of_outputs is not None else _GPU_COLUMNS, n)
    order, columns, across = rows.ravel(), np.arange(n + -n % width).clip(max=n), None
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        feedback, weights = _factors(_damped(moments, order))
        if of_outputs is not None and n > width:
            columns[:n] = np.argsort(-of_outputs.diagonal(), kind="stable")
            across = np.asarray(_factors(_damped(of_outputs, columns))[0])
        ordered, tiles = np.pad(w.astype(np.float32), (0, 1)).take(order, 0).take(columns, 1), []
        errors = np.zeros_like(ordered)
        for start in range(0, n, width):
            own, shift = slice(start, start + width), np.zeros((), np.float32)
            if across is not None and start:
                shift = errors[:, :start] @ np.linalg.solve(across[own, own], across[own, :start]).T
            *tile, left = _tile((ordered[:, own] + shift).reshape(*rows.shape, -1), feedback, weights, grid)
            tiles.append(tile)
            if across is not None:
                errors[:, own] = left - shift
    codes, *per_group = jax.tree.map(lambda *parts: np.concatenate(parts, 1)[:, np.argsort(columns)[:n]], *tiles)
    scale, zero_point = (x if x is None else x[np.argsort(groups[rows[:, 0]])] for x in per_group)
    return codes[np.argsort(order)[:k]], scale, zero_point


def _in_order(power: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The rows of each group, in the order of rounding. The number `K`, for a row of zeros, fills up whole blocks."""
    counts = np.bincount(groups)
    block = min(_BLOCK, counts.max())
    rows = np.full((len(counts), -(-counts.max() // block) * block), len(groups))
    rows[np.arange(rows.shape[1]) < counts[:, None]] = np.lexsort((-power, groups))
    return rows[np.argsort(-np.bincount(groups, power), kind="stable")]


def _damped(moments: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`H` in that `order`, and of about unit size. Rows that fill up are tied to no other."""
    power = moments.diagonal()
    typical = max(np.median(power[power > 0]), 1e-20 * power.max()) if power.any() else 1.0
    damped = np.pad(moments / np.float32(typical), (0, 1)).take(order, 0).take(order, 1)
    np.fill_diagonal(damped, damped.diagonal() * (1 + _OWN_DAMPING) + _COMMON_DAMPING)
    return damped


@jax.jit
def _factors(moments: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`A` and `d`. Cholesky's factor has the other triangle, so it is taken of `H` reversed."""
    root = lax.linalg.cholesky(moments[::-1, ::-1], symmetrize_input=False).T[::-1, ::-1]
    return root / root.diagonal()[:, None], jnp.square(root.diagonal())


@functools.partial(jax.jit, static_argnums=3)
def _tile(w: jax.Array, feedback: jax.Array, weights: jax.Array, grid: Grid) -> tuple[Any, ...]:
    """Rounds ``[groups, rows, columns]``, and gives the errors too. A group that is not finite gets the scale NaN."""
    (count, size, columns), finite = w.shape, jnp.isfinite(w)
    w, block = jnp.where(finite, w, 0.0).reshape(-1, columns), min(size, _BLOCK)
    blocks = jnp.arange(size // block) * block

    def window(start: jax.Array, length: int, errors: jax.Array) -> tuple[jax.Array, ...]:
        """For some rows: their weights, their own part of `A`, and what the errors so far add to their targets."""
        own, rows = (lax.dynamic_slice_in_dim(x, start, length) for x in (w, feedback))
        return own, lax.dynamic_slice_in_dim(rows, start, length, 1), rows @ errors

    def group(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        own, within, carried = window(start, size, errors)
        ideal = own + lax.linalg.triangular_solve(within, carried, left_side=True, lower=True)  # if it were not rounded
        diagonal = jax.vmap(lambda at: lax.dynamic_slice(within, (at, at), (block, block)))(blocks)
        parts = ideal.reshape(-1, block, columns), diagonal, lax.dynamic_slice_in_dim(weights, start, size)
        cost = functools.partial(_cost, *parts, grid.dtype)
        options = grid.dtype, (WHOLE, 1), grid.symmetric, grid.scale_dtype, cost
        scale, zero_point = calibrate(jnp.clip(ideal, *dtypes.limits(grid.source)).astype(grid.source), *options)

        def step(errors: jax.Array, at: jax.Array) -> tuple[jax.Array, jax.Array]:
            own, within, carried = window(at, block, errors)
            new, codes = _in_turn(own, within, carried, scale, zero_point, grid.dtype)
            return lax.dynamic_update_slice_in_dim(errors, new, at, 0), codes

        errors, codes = lax.scan(step, errors, start + blocks)
        return errors, (codes, scale, zero_point)

    errors, results = lax.scan(group, jnp.zeros_like(w), jnp.arange(count) * size)
    codes, scale, zero_point = jax.tree.map(lambda x: x.reshape(-1, columns), results)
    return codes, jnp.where(finite.all(1), scale, jnp.full_like(scale, jnp.nan)), zero_point, errors


def _in_turn(w: Any, feedback: Any, carried: Any, scale: Any, zero_point: Any, dtype: DType) -> tuple[Any, Any]:
    """The errors and the codes of a block's rows, each rounded after those before it."""
    scale, zero_point = jax.tree.map(lambda x: x[0].astype(w.dtype), (scale, zero_point))

    def row(errors: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        code = storage.encode(w[i] + carried[i] + feedback[i] @ errors, scale, zero_point, dtype)
        return lax.dynamic_update_index_in_dim(
            errors, w[i] - storage.decode(code, scale, zero_point, w.dtype), i, 0
        ), code

    return lax.scan(row, jnp.zeros_like(w), jnp.arange(len(w)))


def _cost(w: jax.Array, feedback: jax.Array, weights: jax.Array, dtype: DType, scale: Any, zero_point: Any) -> Any:
    """What a group, in blocks, costs under each candidate ``[C, 1, columns]``. Feedback between blocks is left out."""
    flat = jax.tree.map(lambda x: x.reshape(1, -1), (scale, zero_point))
    unit = jnp.abs(scale[0])  # keeps the squares within float32's range

    def add(total: jax.Array, block: Any) -> tuple[jax.Array, None]:
        own, within, d = block
        errors, _ = _in_turn(jnp.tile(own, len(scale)), within, jnp.zeros_like(d), flat[0], flat[1], dtype)
        residuals = (within @ errors).reshape(len(d), *scale.shape) / unit
        return total + jnp.tensordot(d, jnp.square(residuals), 1), None

    return lax.scan(add, jnp.zeros_like(scale), (w, feedback, weights.reshape(len(w), -1)))[0]
