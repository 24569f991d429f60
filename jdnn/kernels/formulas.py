"""The arithmetic that the LLVM and the Triton generators share, written once for the vectors of either.

A vector is anything with Python's operators. `read` gives a memory's values, as float32, where the vector lies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax.numpy as jnp

from jdnn.core import dtypes, epilogue, programs
from jdnn.core.dtypes import DType
from jdnn.kernels.problem import Copy, Memory

V = TypeVar("V", bound=Any)


def copied(problem: Copy, math: epilogue.Math, x: V, read: Callable[[Memory], V], extras: Iterable[V]) -> V:
    """From src's values in float32 to what is cast to dst. `extras` yields the operands of the steps."""
    src, dst = problem.src, problem.dst
    x = x if src.zero_point is None else x - read(src.zero_point)
    x = x if src.scale is None else x * read(src.scale)
    x = programs.run(problem.epilogue, math, x, extras)
    x = x if dst.scale is None else x / read(dst.scale)
    return x if dst.zero_point is None else x + read(dst.zero_point)


def without_low_bits(bits: V, dropped: int) -> V:
    """Integers shifted right, rounding half to even."""
    return (bits + ((bits >> dropped & 1) + ((1 << dropped - 1) - 1))) >> dropped


def normal_code(bits: V, dtype: DType) -> V:
    """From the bits of a positive float32 to those of the nearest `dtype`, if that is a normal number."""
    info = jnp.finfo(dtype)
    return without_low_bits(bits, 23 - int(info.nmant)) - (126 + int(info.minexp) << int(info.nmant))


def nan_code(dtype: DType) -> int:
    """What NaN becomes in a float of 8 bits or fewer. e2m1 has no NaN."""
    return 0 if dtype == dtypes.E2M1 else 0x7F


def greatest_float(dtype: DType) -> float:
    """The greatest float32 that an integer type holds."""
    return float(min(dtypes.limits(dtype)[1], 2**31 - 128))
