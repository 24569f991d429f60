"""A formula as data: the one form in which the back ends get post-ops and other elementwise work.

A program is a tuple of instructions, and its result is that of the last. An instruction is an operation's name and
its arguments, each of which is the number of an earlier instruction, the name of an input, or a constant as text::

    (("add", "x", "y0"), ("max", 0, "0.0"))

Every value is a tile of floats, and truth is 1 or 0. As text, NaN equals itself and the two zeros differ.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from jdnn.core import dtypes

Argument = int | str
Instruction = tuple[Any, ...]
Program = tuple[Instruction, ...]

RUNNING = "x"
"""The input that holds the running value."""

MAX_INSTRUCTIONS = 256

ROUNDINGS = {"bfloat16": dtypes.BF16, "float16": dtypes.F16}
"""The operations that round to a 16-bit type, by its name."""

REDUCTIONS = ("row_sum", "row_max")
"""The operations that the program of a `Rowwise` has beyond those of a post-op."""

FRACTION_BITS = {dtypes.F32: (9, 23), dtypes.BF16: (1, 7), dtypes.F16: (6, 10)}
"""Of 32 random bits, the lowest and the count of those that `jax.random.uniform` makes a float of this type from."""


def draw_of(dtype: dtypes.DType) -> str:
    return f"random_{dtype.name}"


DRAWS = {draw_of(dtype): dtype for dtype in (*FRACTION_BITS, dtypes.U32, dtypes.U16, dtypes.U8)}
"""Further operations of a `Rowwise`: JAX's random floats from 0 to 1, or its bits, which can only be stored.

The three arguments are inputs of uint32 that are the same all along a row: the two words of a threefry key, and the
counter of the row's first element. The counter grows by one with each column.
"""

XLA_ONLY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bessel_i0e", "bessel_i1e", "cbrt", "cos", "cosh"),
    *("digamma", "erf_inv", "igamma", "igammac", "lgamma", "nextafter", "polygamma", "power", "rem", "sin", "sinh"),
    *("tan", "zeta", "betainc"),
)
"""The operations that no kernel has."""

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
_IN_MATH = {"max": "maximum", "min": "minimum"}

# A least-squares fit, lowest power first, of exp(z * z) * erfc(z) / t in t = 1 / (1 + z / 2), for z up to 10.5.
ERFC = (
    *(0.2820819522, 0.2824624541, 0.2424134283, 0.2056339648, -0.03407367982),
    *(0.2895326951, -0.4977499179, 0.2899043225, -0.06020521056),
)


def _erfc(m: Any, x: Any) -> Any:
    """Unlike ``1 - erf(x)``, it keeps its relative accuracy in the tail."""
    t = 1.0 / (m.abs(x) * 0.5 + 1.0)
    tail = functools.reduce(lambda total, c: (total + c) * t, ERFC[-2::-1], t * ERFC[-1]) * m.exp(-(x * x))
    return m.where(x < 0.0, 2.0 - tail, tail)


def _floor(m: Any, x: Any) -> Any:
    nearest = m.round(x)
    return m.where(nearest > x, nearest - 1.0, nearest)


def _sign(m: Any, x: Any) -> Any:
    return m.where(x > 0.0, 1.0, m.where(x < 0.0, -1.0, x))


def _round_away(m: Any, x: Any) -> Any:
    even = m.round(x)
    return m.where(m.abs(x - even) == 0.5, x + _sign(m, x) * 0.5, even)


_DERIVED: dict[str, Callable[..., Any]] = {
    "between": lambda m, low, x, high: m.minimum(m.maximum(x, low), high),
    "ceil": lambda m, x: -_floor(m, -x),
    "copy": lambda m, x: x,
    "erfc": _erfc,
    "exp2": lambda m, x: m.exp(x * math.log(2)),
    "floor": _floor,
    "neg": lambda m, x: -x,
    "round_away": _round_away,
    "rsqrt": lambda m, x: 1.0 / m.sqrt(x),
    "sign": _sign,
    "square": lambda m, x: x * x,
}
"""Operations in terms of `Math`, for the implementations that do not have them by name."""


def run(program: Program, m: Any, x: Any, operands: Iterable[Any] = ()) -> Any:
    """The program's result on the tiles of the `Math` `m`. An empty program gives the running value `x`.

    `operands` yields the tiles of "y0", "y1" and so on. Each is asked for just before its first use.
    """
    waiting = iter(operands)
    inputs: list[Any] = []
    results: list[Any] = []
    conditions: dict[int, Any] = {}

    def value(argument: Argument) -> Any:
        """A tile, or a constant as a Python float."""
        if isinstance(argument, int):
            if results[argument] is None:
                results[argument] = m.where(conditions[argument], 1.0, 0.0)
            return results[argument]
        if argument[0] != "y":
            return x if argument == RUNNING else float(argument)
        inputs.extend(itertools.islice(waiting, max(0, int(argument[1:]) + 1 - len(inputs))))
        return inputs[int(argument[1:])]

    def tile(argument: Argument) -> Any:
        found = value(argument)
        return m.where(x == x, found, found) if isinstance(found, float) else found

    def pair(left: Argument, right: Argument) -> tuple[Any, Any]:
        """Python's operators take a number on one side."""
        return tile(left) if isinstance(value(right), float) else value(left), value(right)

    for number, instruction in enumerate(program):
        name, *arguments = instruction
        if name in COMPARISONS:  # as a tile of ones and zeros only if something needs that
            conditions[number] = getattr(operator, name)(*pair(*arguments))
            results.append(None)
        elif name == "select":
            condition = conditions[arguments[0]] if arguments[0] in conditions else tile(arguments[0]) != 0.0
            results.append(m.where(condition, *map(value, arguments[1:])))
        elif name in ("add", "sub", "mul"):
            results.append(_ARITHMETIC[name](*pair(*arguments)))
        else:
            results.append(operate(instruction, m, tile))
    return tile(len(program) - 1 if program else RUNNING)


def operate(instruction: Instruction, m: Any, tile: Callable[[Argument], Any]) -> Any:
    """One instruction's result. `tile` gives the value of an argument."""
    name, *arguments = instruction
    if name == "pow":
        return m.pow(tile(arguments[0]), float(arguments[1]))
    tiles = [tile(argument) for argument in arguments]
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*tiles)
    if name in COMPARISONS:
        return m.where(getattr(operator, name)(*tiles), 1.0, 0.0)
    if name in ROUNDINGS:
        return m.narrow(tiles[0], ROUNDINGS[name])
    if name == "select":
        return m.where(tiles[0] != 0.0, *tiles[1:])
    own = getattr(m, _IN_MATH.get(name) or name, None)
    return own(*tiles) if own else _DERIVED[name](m, *tiles)


def operations(program: Program) -> list[str]:
    """The names of the program's operations, in order, without those that only round or copy."""
    return [name for name, *_ in program if name != "copy" and name not in ROUNDINGS]


def beyond_kernels(program: Program) -> str | None:
    """The first operation that only XLA has."""
    return next((name for name, *_ in program if name in XLA_ONLY), None)
