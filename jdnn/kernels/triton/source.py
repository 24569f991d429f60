"""Writes the Python source of a Triton kernel, one operation a line, as arithmetic on `Expression`s is carried out."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jdnn.core.dtypes import DType

PREVIOUS = -2
"""The slot of what the kernel before this one wrote."""

ROUNDED_PRODUCT = "mul.rn.f32 $0, $1, $2;"
"""Never fused with an addition. From sm_100 on LLVM pairs plain products, and ptxas fuses pairs whatever it is told."""


@dataclass(frozen=True)
class Descriptor:
    """How the tensor memory accelerator (TMA) reads the array in `slot`: as a matrix of `element`s, in blocks.

    The launcher encodes it, and passes it by value. One that a kernel made itself would need scratch, which jaxlib
    allocates and frees round each launch; and a CUDA graph that XLA records from a stream may not hold allocations.
    """

    slot: int
    element: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block_shape: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    """One launch. The function `name` in `source` takes the arrays in `slots` and then its result.

    Attributes:
        zeroed: Whether the result must be filled with zeros first.
        fused: Whether a multiplication and an addition may be rounded as one.
        descriptors: What stands for some of the arrays, in place of a pointer.
    """

    name: str
    source: str
    slots: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: DType
    programs: int
    warps: int = 4
    stages: int = 1
    zeroed: bool = False
    fused: bool = False
    descriptors: tuple[Descriptor, ...] = ()


def literal(x: Any) -> str:
    if isinstance(x, float):
        with np.errstate(over="ignore"):
            x = float(np.float32(x))
        return repr(x) if math.isfinite(x) else f'float("{x}")'
    return f"[{', '.join(map(literal, x))}]" if isinstance(x, list | tuple) else str(x)


def _operator(symbol: str, *, neutral: int | None = None, swapped: bool = False) -> Callable[[Expression, Any], Any]:
    def apply(self: Expression, other: Any) -> Expression:
        if isinstance(other, int) and other == neutral:
            return self
        x, y = (other, self) if swapped else (self, other)
        return self.code.let(f"{literal(x)} {symbol} {literal(y)}")

    return apply


class Expression:
    """A scalar or a tile in the kernel being written."""

    def __init__(self, code: Source, name: str) -> None:
        self.code, self.name = code, name

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError(f"{self.name} is known only when the kernel runs")

    def to(self, element: str) -> Expression:
        return self.code.call("tl.cast", self, element)

    def viewed(self, element: str) -> Expression:
        """The same bits as another type."""
        return self.code.call("tl.cast", self, element, bitcast=True)

    def __neg__(self) -> Expression:
        return self.times(-1.0)

    def __mul__(self, other: Any) -> Expression:
        """With a Python integer, index arithmetic. With anything else, a product of float32."""
        code = self.code
        if code.fused or isinstance(other, int):
            return self.times(other)
        return code.assembly(ROUNDED_PRODUCT, "=f,f,f", (self, code.as_float(other)), "tl.float32")

    def times(self, other: Any) -> Expression:
        """A product that is exact, in any type."""
        return _operator("*", neutral=1)(self, other)

    def __truediv__(self, other: Any) -> Expression:
        return self.code.call("tl.div_rn", self, self.code.as_float(other))

    def __rtruediv__(self, other: Any) -> Expression:
        return self.code.as_float(other) / self

    __add__, __radd__ = _operator("+", neutral=0), _operator("+", neutral=0, swapped=True)
    __rmul__ = __mul__
    __sub__, __rsub__ = _operator("-", neutral=0), _operator("-", swapped=True)
    __floordiv__, __mod__ = _operator("//", neutral=1), _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^", neutral=0)
    __lshift__, __rshift__ = _operator("<<", neutral=0), _operator(">>", neutral=0)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]


class Assignable(Expression):
    """A value that a loop carries."""

    def set(self, value: Expression) -> None:
        self.code.line(f"{self} = {value}")
        self.code.forget(self)


class Source:
    """The body of one kernel. An expression that is already at hand is not written again."""

    def __init__(self, *, fused: bool = False) -> None:
        self.fused = fused
        self._lines: list[str] = []
        self._casts: list[str] = []
        self._parameters: dict[int, str] = {}
        self._descriptors: list[Descriptor] = []
        self._pointers: dict[str, Expression] = {}
        self._scopes: list[dict[str, Expression]] = [{}]
        self._variables: list[Assignable] = []
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self._lines.append("    " * len(self._scopes) + text)

    def let(self, expression: str, name: str = "v") -> Expression:
        for scope in self._scopes:
            if expression in scope:
                return scope[expression]
        value = self._scopes[-1][expression] = Expression(self, f"{name}{next(self._numbers)}_")
        self.line(f"{value} = {expression}")
        return value

    def call(self, function: str, *args: Any, **options: Any) -> Expression:
        return self.let(_call(function, args, options), function.rpartition(".")[2])

    def do(self, function: str, *args: Any, **options: Any) -> None:
        self.line(_call(function, args, options))

    def assembly(self, instruction: str, constraints: str, args: Sequence[Expression], element: str) -> Expression:
        """One PTX instruction on each element."""
        return self.call(
            "tl.inline_asm_elementwise", repr(instruction), repr(constraints), args, element, is_pure=True, pack=1
        )

    def where(self, condition: Expression | None, x: Any, y: Any) -> Expression:
        """`x` where `condition` holds; None holds everywhere."""
        return x if condition is None else self.call("tl.where", condition, x, y)

    def full(self, shape: Sequence[int], value: float, element: str) -> Expression:
        return self.call("tl.full", tuple(shape), value, element)

    def as_float(self, x: Expression | float) -> Expression:
        return x if isinstance(x, Expression) else self.full((), float(x), "tl.float32")

    def halves(self, x: Expression) -> tuple[Expression, Expression]:
        """The two entries of a last axis of length 2."""
        even, odd = (Expression(self, f"{name}{next(self._numbers)}_") for name in ("even", "odd"))
        self.line(f"{even}, {odd} = tl.split({x})")
        return even, odd

    def variable(self, name: str, initial: Expression) -> Assignable:
        variable = Assignable(self, f"{name}{next(self._numbers)}_")
        self._variables.append(variable)
        variable.set(initial)
        return variable

    def forget(self, variable: Assignable) -> None:
        for scope in self._scopes:
            for stale in [expression for expression in scope if variable.name in expression]:
                del scope[stale]

    @contextlib.contextmanager
    def loop(
        self, name: str, stop: Expression | int, *, start: Expression | int = 0, step: int = 1, **options: Any
    ) -> Iterator[Any]:
        """A `for` statement; one that makes a single trip from 0 is written as its body."""
        if isinstance(start, int) and isinstance(stop, int) and (start, stop) == (0, 1):
            yield 0
            return
        index = Expression(self, f"{name}{next(self._numbers)}_")
        self.line(f"for {index} in {_call('tl.range', (start, stop, step), options)}:")
        for variable in self._variables:
            self.forget(variable)
        self._scopes.append({})
        yield index
        self._scopes.pop()

    @contextlib.contextmanager
    def when(self, condition: Expression) -> Iterator[None]:
        """An `if` statement. Nothing that is made inside is used after it."""
        self.line(f"if {condition}:")
        self._scopes.append({})
        yield
        self._scopes.pop()

    def pointer(self, slot: int | None, element: str) -> Expression:
        """The array in `slot`, or the result for None, as a pointer to `element`s."""
        parameter = "result"
        if slot is not None:
            parameter = self._parameters.setdefault(slot, "previous" if slot == PREVIOUS else f"array{slot}")
        name = f"{parameter}_{element.removeprefix('tl.')}"
        if name not in self._pointers:
            self._casts.append(f"    {name} = tl.cast({parameter}, tl.pointer_type({element}))")
            self._pointers[name] = Expression(self, name)
        return self._pointers[name]

    def descriptor(self, descriptor: Descriptor) -> Expression:
        self._descriptors.append(descriptor)
        return Expression(self, self._parameters.setdefault(descriptor.slot, f"descriptor{descriptor.slot}"))

    def kernel(self, name: str, shape: Sequence[int], dtype: DType, programs: int, **options: Any) -> Kernel:
        header = f"def {name}({', '.join([*self._parameters.values(), 'result'])}):"
        source = "\n".join([header, *self._casts, *self._lines, ""])
        options |= {"fused": self.fused, "descriptors": tuple(self._descriptors)}
        return Kernel(name, source, tuple(self._parameters), tuple(shape), dtype, programs, **options)


def _call(function: str, args: Sequence[Any], options: dict[str, Any]) -> str:
    named = (f"{name}={literal(value)}" for name, value in options.items() if value is not None)
    return f"{function}({', '.join([*map(literal, args), *named])})"
