"""A model of XLA on a CPU: the seconds of its operations, and of the XLA form of each kind of problem."""

from __future__ import annotations

import math

import jax

from jdnn.core import dtypes
from jdnn.kernels import costs
from jdnn.kernels.convolution import Convolution
from jdnn.kernels.costs import NANOSECOND
from jdnn.kernels.problem import LAYER, Attention, Copy, Joint, Memory, Operand, Pooling, Product, Rowwise
from jdnn.kernels.ragged import RaggedProduct
from jdnn.kernels.sorting import CumulativeSum, Sort
from jdnn.layouts import round_up

THUNK = 40 * NANOSECOND
"""Starting one fusion."""
LIBRARY_CALL = 500 * NANOSECOND
"""Starting a dot, a convolution or a large reduction, which XLA hands to a library."""
TRANSPOSE = 0.15 * NANOSECOND
"""For each element."""
BROADCAST = 0.1 * NANOSECOND
"""For each element that meets a vector along its row, whose index XLA's loop works out anew."""
JOIN = 0.4 * NANOSECOND
"""For each element of a concatenation, inside whose loop XLA asks which input that comes from."""
CUT = 0.1 * NANOSECOND
"""For each element of a slice that cuts the rows."""

RANDOM = 3 * NANOSECOND
"""For each element of `random_bits`, whose rounds XLA runs as a loop over whole arrays."""

IS_RECENT = jax.__version_info__ >= (0, 12)
"""Whether XLA writes more small work as loops of its own."""

_HANDOFF = 4000 * NANOSECOND
_LIBRARY_REDUCES_FROM = 4096
_CACHED_COLUMNS = 1 << 17 if IS_RECENT else 1 << 15
"""XLA is slower to sum more values than this along any axis but the last."""


def operation(name: str) -> float:
    """For one element. XLA's loops take one vector at a time, and so wait for these long chains of instructions."""
    return costs.operation(name) * (1.25 if name in costs.TRANSCENDENTAL else 1)


def handoff(nbytes: int, arithmetic: float = 0) -> float:
    """XLA divides a large loop among its threads, and goes on in the last to finish. `arithmetic` is in seconds."""
    return _HANDOFF * (nbytes >= 128 << 10 or arithmetic > _HANDOFF)


def dot_is_inline(m: int, n: int, k: int) -> bool:
    """Whether XLA writes the product as loops of its own."""
    return min(m, n, k) == 1 or (IS_RECENT and max(m, n, k) <= 4) or sorted((m, n, k))[1] <= 3


def dot(batch: int, m: int, n: int, k: int) -> float:
    """The arithmetic of so many products, without the traffic."""
    if k == 1:
        return THUNK
    if min(m, n) == 1:
        return THUNK + batch * (3 + 0.055 * m * n * k) * NANOSECOND
    if dot_is_inline(m, n, k):
        return THUNK + batch * m * n * k * (0.12 if max(m, n, k) <= 4 else 0.5) * NANOSECOND
    padded = min(m * round_up(n, 16), n * round_up(m, 16)) * k
    return LIBRARY_CALL + batch * ((60 + 8 * m) * NANOSECOND + padded * costs.pace().xla)


def convolution_of(positions: int, channels: int, terms: int, is_inline: bool = False) -> float:
    """Each of so many positions, counted for each group, has so many results, each a sum of so many `terms`."""
    if is_inline:
        return THUNK + positions * channels * terms * 0.15 * NANOSECOND
    return 3 * LIBRARY_CALL + positions * (60 * NANOSECOND + round_up(channels, 16) * terms * costs.pace().xla)


def pooling_of(terms: int, is_derivative: bool) -> float:
    return THUNK + terms * (3 if is_derivative else 0.3) * NANOSECOND


def reduction_is_inline(size: int) -> bool:
    return size < _LIBRARY_REDUCES_FROM


def reduction(size: int, rows: int, in_loop: bool = False) -> float:
    """Of so many values, to one for each of so many `rows` along the last axis. A loop keeps the threads awake."""
    if reduction_is_inline(size):
        return THUNK + (0.1 * size + 2 * rows) * NANOSECOND
    if in_loop:
        return LIBRARY_CALL + (0.05 * size + 6 * rows) * NANOSECOND
    each = 0.15 if size > _CACHED_COLUMNS and not rows else 0.1
    return LIBRARY_CALL + handoff(4 * size) + (each * size + 10 * rows) * NANOSECOND


def sort_of(order: str, dtype: dtypes.DType, rows: int, length: int, count: int, has_payload: bool) -> float:
    """The first `count` of each row in a `Sort.order`. Only for float32 does older XLA select them without sorting."""
    levels, is_float = math.log2(length), jax.numpy.issubdtype(dtype, jax.numpy.floating)
    is_bare = not (is_float or has_payload or order == "top_k")  # it then needs no comparator of the program's
    if order in ("argmax", "argmin"):
        row = length * (0.25 if length <= 16 else 1.5 if is_float else 0.6)
    elif order == "top_k" and dtype == dtypes.F32 and count < length:
        row = 10 + 0.5 * length + 5 * count * math.log2(count + 1) * (1 + math.log(length / max(count, 1)))
    elif IS_RECENT:
        row = length * levels * (0.15 if is_bare else 2)
    else:
        row = length * levels * (1.5 if is_bare else 5)
    return THUNK + rows * row * NANOSECOND


def cumulative_sum_of(dtype: dtypes.DType, size: int, length: int) -> float:
    """XLA adds up a window of 16 for each value, and rounds each of those sums to a narrow type."""
    return THUNK + size * min(length, 16) * (0.06 if dtype.itemsize >= 4 else 0.25) * NANOSECOND


def _decoding(operand: Operand) -> float:
    """Making a plain float32 array of it."""
    data = operand.data
    count = math.prod(data.shape[1:] if LAYER in data.dims else data.shape)
    steps = (data.dtype != dtypes.F32) + 3 * (data.dtype in dtypes.PACKED) + len(operand.memories) - 1
    each = steps * 0.15 * NANOSECOND + 2 * TRANSPOSE * bool(data.layout.blocks)
    return THUNK + count * each + costs.traffic(8 * count) if each or LAYER in data.dims else 0


def _finishing(dst: Memory, steps: tuple[tuple[str, ...], ...]) -> float:
    each = sum(operation(name) for name, *_ in steps) + TRANSPOSE * (not dst.layout.is_plain)
    return THUNK + math.prod(dst.shape) * each + 2 * costs.traffic(dst.nbytes) if each else 0


def _around(problem: Product) -> float:
    narrowing = 3 * THUNK + math.prod(problem.src.data.shape) * NANOSECOND if problem.activations else 0
    return narrowing + _decoding(problem.src) + _decoding(problem.weights) + _finishing(problem.dst, problem.epilogue)


def touched(problem: Product | Attention) -> float:
    """The traffic of a problem, which reads one layer of a stack."""
    return sum(costs.traffic(m.nbytes / (m.shape[0] if LAYER in m.dims else 1)) for m in problem.memories)


def transposing(size: int) -> float:
    """A copy of so many floats in another order, as XLA makes of a factor whose batch axes do not come first."""
    return THUNK + size * TRANSPOSE + 2 * costs.traffic(4 * size)


def _regrouped(problem: Product, factor: Memory) -> float:
    dims = [factor.dims[axis] for axis in factor.layout.outer if factor.shape[axis] > 1 and factor.dims[axis] != LAYER]
    is_batch = [dim in problem.batch_dims for dim in dims]
    return 0 if is_batch == sorted(is_batch, reverse=True) else transposing(math.prod(factor.shape))


def product(problem: Product) -> float:
    sizes = map(problem.extent, (problem.batch_dims, problem.m_dims, problem.n_dims, problem.k_dims))
    moved = sum(_regrouped(problem, x.data) for x in (problem.src, problem.weights))
    return max(dot(*sizes), THUNK + touched(problem)) + moved + _around(problem)


def joint(problem: Joint) -> float:
    return sum(map(product, problem.members))


def ragged_product(problem: RaggedProduct) -> float:
    return 4 * LIBRARY_CALL + 2 * product(problem)


def convolution(problem: Convolution) -> float:
    return convolution_of(*convolution_sizes(problem)) + touched(problem) + _around(problem)


def convolution_sizes(problem: Convolution) -> tuple[int, int, int]:
    """The positions, channels and terms of the forward pass. The backward passes do as much."""
    (_, filter, features), rank = problem.roles, len(problem.windows)
    channels = features.shape[-rank - 1] // problem.groups
    return math.prod(features.shape) // channels, channels, math.prod(filter.shape[-rank - 1 :])


def pooling(problem: Pooling) -> float:
    terms = math.prod(problem.pooled.shape) * math.prod(window.size for window in problem.windows)
    is_derivative = problem.transposed or problem.reduction in ("argmax", "pick")
    reordering = _decoding(problem.src) + _finishing(problem.dst, ()) * bool(problem.dst.layout.blocks)
    return pooling_of(terms, is_derivative) + costs.passes_over(problem.memories) + reordering


def attention(problem: Attention) -> float:
    keys, features, width = problem.sizes[Attention.KEY : Attention.BATCH]
    heads, rows = problem.key_heads, problem.rows
    scores = heads * rows * keys
    softmax = 2 * reduction(scores, heads * rows) + scores * (operation("exp") + operation("div"))
    seconds = dot(heads, rows, keys, features) + dot(heads, rows, width, keys) + softmax + 8 * costs.traffic(4 * scores)
    seconds += transposing(heads * keys * (features + width)) * (problem.sizes[Attention.HEAD] > problem.group)
    drawing = scores * RANDOM * bool(problem.seeds)
    return seconds * (1 if problem.direction == "forward" else 3) + drawing + touched(problem)


def rowwise(problem: Rowwise) -> float:
    """Only the compiler makes these, and it has priced the equations that they replace."""
    return math.inf


def sort(problem: Sort) -> float:
    return sort_of(problem.order, problem.keys.dtype, problem.rows, problem.length, problem.count, problem.has_indices)


def cumulative_sum(problem: CumulativeSum) -> float:
    return cumulative_sum_of(problem.inputs[0].dtype, problem.rows * problem.length, problem.length)


def copy(problem: Copy) -> float:
    each = 0.1 * NANOSECOND + sum(operation(name) for name, *_ in problem.epilogue)
    return THUNK + math.prod(problem.sizes) * each + costs.passes_over(problem.memories)
