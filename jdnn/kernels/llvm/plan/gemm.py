"""A product as the CPU kernel sees it: ``C[m, n] = sum over k of A[m, k] * B[k, n]``, for each index of a batch.

Vectors run along N, and A is broadcast. A is src and B the weights, or the other way round if the product is swapped.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from jdnn.core import dtypes
from jdnn.kernels.addressing import UNBOUNDED, Axis, IndexMap, product_axes
from jdnn.kernels.problem import Memory, Operand, Product

PACK_DEPTH = 16
"""A is packed in vectors of so many values along K."""
_LONG_STRIDE = 512
"""In bytes from one K to the next, on average over 64 of them."""


class Gemm(NamedTuple):
    """The operands and the four loop axes.

    Attributes:
        a_source: The floats that A is made from as it is packed, if the product narrows src. A is then what they
            become: its data has their layout and its own type, and neither that nor its scale lies in a buffer.
        window: In a convolution, the axis along which the taps run: "k" or "m". See `plan.window`.
        phase: Then, an axis whose index 1 is where the GEMM begins in the arrays.
    """

    a: Operand
    b: Operand
    batch: Axis
    m: Axis
    n: Axis
    k: Axis
    a_source: Memory | None = None
    window: str | None = None
    phase: Axis = Axis(2, ())

    @staticmethod
    def of(problem: Product, swapped: bool) -> Gemm:
        batch, m, n, k = product_axes(problem)
        if swapped:
            return Gemm(problem.weights, problem.src, batch, n, m, k)
        if problem.activations is None:
            return Gemm(problem.src, problem.weights, batch, m, n, k)
        source, narrowed = problem.src.data, problem.narrowed().src
        a = Operand(replace(source, dtype=narrowed.data.dtype), narrowed.scale and _of_one_row(narrowed.scale, problem))
        return Gemm(a, problem.weights, batch, m, n, k, source)

    def group(self, *memories: Memory | None) -> int:
        """The length of the stretches of K over which all these scales or zero points are constant."""
        runs = (self.k.map(memory).constant_run for memory in memories if memory is not None)
        run = math.gcd(*(run for run in runs if run != UNBOUNDED)) or UNBOUNDED
        if run == UNBOUNDED or (self.window and all(_repeats_within(run, index) for index, _ in self.k.limits)):
            return run
        return 1 if self.k.limits else run  # a group of padding would read another's scale

    @property
    def is_integer(self) -> bool:
        """Whether both are integer codes. Only B's may have a table, or offsets for an arithmetic that corrects."""
        return self.a.has_integer_codes and self.b.has_integer_codes and not (self.a.offset or self.a.table)

    @property
    def b_splits_into_bytes(self) -> bool:
        """Whether a stored word of B gives words of whole codes: its high bits, if it has any, run along K."""
        along_k = self.k.coordinates == ((self.b.high_dim, IndexMap.linear(1)),)
        return self.b.high_bits is None or along_k

    @property
    def b_word_depth(self) -> int:
        """The values of B in 32 bits."""
        return 32 // dtypes.bits(self.b.data.dtype)

    @property
    def panel_width(self) -> int:
        """The columns of B that lie side by side, value by value or word by word."""
        along_n = self.n.map(self.b.data)
        return max(along_n.run(), along_n.run(self.b_word_depth))

    @property
    def b_is_strided(self) -> bool:
        """Whether B's lines along K lie so far apart that they share few cache sets, and are gone before reuse."""
        return self.k.map(self.b.data)(64) * dtypes.bits(self.b.data.dtype) // 8 // 64 > _LONG_STRIDE

    @property
    def a_is_transposed(self) -> bool:
        """Whether A's values along K lie apart, so that packing it is a transposition."""
        return self.k.map(self.a.data).run() < 4


def _repeats_within(run: int, index: IndexMap) -> bool:
    return all(term.modulus and run % (term.divisor * term.modulus) == 0 for term in index.terms)


def _of_one_row(scale: Memory, problem: Product) -> Memory:
    """The scales of one row. The kernel lays the rows out itself, by loop index."""
    dims = tuple(dim if dim in problem.k_dims else None for dim in scale.dims)
    return replace(
        scale, dims=dims, shape=tuple(1 if dim is None else n for dim, n in zip(dims, scale.shape, strict=True))
    )
