"""The machinery under `jdnn.post`: a post-op is one formula, and `lower` makes one `Program` of a chain of them."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jdnn.core import programs
from jdnn.core.dtypes import DType
from jdnn.core.recording import Recorder, Symbol

MAX_POST_OPS = 32

P = ParamSpec("P")


class Math(Protocol):
    """What a formula may call on an implementation's tile of floats.

    Tiles also have ``+ - * /``, negation and the six comparisons, each correctly rounded and each taking a
    Python float on either side. `where` takes Python floats for one or both branches. NaN propagates through
    everything, `maximum` and `minimum` included. `narrow` rounds to bfloat16 or float16, and keeps the tile's type.
    """

    def where(self, condition: Any, x: Any, y: Any, /) -> Any: ...
    def maximum(self, x: Any, y: Any, /) -> Any: ...
    def minimum(self, x: Any, y: Any, /) -> Any: ...
    def abs(self, x: Any, /) -> Any: ...
    def round(self, x: Any, /) -> Any: ...
    def sqrt(self, x: Any, /) -> Any: ...
    def exp(self, x: Any, /) -> Any: ...
    def expm1(self, x: Any, /) -> Any: ...
    def log(self, x: Any, /) -> Any: ...
    def log1p(self, x: Any, /) -> Any: ...
    def tanh(self, x: Any, /) -> Any: ...
    def erf(self, x: Any, /) -> Any: ...
    def logistic(self, x: Any, /) -> Any: ...
    def pow(self, x: Any, exponent: float, /) -> Any: ...
    def narrow(self, x: Any, dtype: DType, /) -> Any: ...


Formula = Callable[[Math, Any], Any]

_FORMULAS: dict[str, Callable[..., Formula]] = {}


@dataclass(frozen=True)
class Step:
    """The static part of a post-op: its formula, its constants and the names of its operands.

    Attributes:
        program: The formula itself, if it was traced and so has no name of its own.
        rule: "jvp" or "vjp", if what was traced had derivative rules of that kind, which `program` lacks.
        pullbacks: Then, for the running value and each operand, the step to its gradient, with the cotangent as one
            more operand. None stands for zero, and text says why there is no such step.
    """

    name: str
    constants: tuple[float, ...] = ()
    operands: tuple[str, ...] = ()
    program: programs.Program = ()
    rule: str | None = None
    pullbacks: tuple[Step | str | None, ...] = ()

    def __str__(self) -> str:
        if self.program:
            return f"{self.name}({' '.join(programs.operations(self.program))})"
        return f"{self.name}({', '.join(f'{c:g}' for c in self.constants)})" if self.constants else self.name


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PostOp:
    """One operation on a product's result, made by a function of `jdnn.post`. Its operands are pytree leaves."""

    step: Step = field(metadata={"static": True})
    operands: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        if self.step.program:
            return f"post.{self.step}"
        return f"post.{self.step.name}({', '.join([*map(repr, self.step.constants), *self.step.operands])})"


def eltwise(define: Callable[P, Formula]) -> Callable[P, PostOp]:
    """Makes a post-op of a formula whose arguments are constants."""

    def make(arguments: dict[str, Any]) -> PostOp:
        constants = tuple(_constant(value, f"{name} of post.{define.__name__}") for name, value in arguments.items())
        _FORMULAS[define.__name__](*constants)  # lets the definition refuse them
        return PostOp(Step(define.__name__, constants))

    return _constructor(define, make)


def binary(define: Callable[P, Formula]) -> Callable[P, PostOp]:
    """Makes a post-op of a formula whose arguments are traced operands, broadcast against the result."""
    return _constructor(define, lambda args: PostOp(Step(define.__name__, (), tuple(args)), tuple(args.values())))


def _constructor(define: Callable[P, Formula], make: Callable[[dict[str, Any]], PostOp]) -> Callable[P, PostOp]:
    _FORMULAS[define.__name__] = define
    signature = inspect.signature(define)

    @functools.wraps(define)
    def construct(*args: P.args, **kwargs: P.kwargs) -> PostOp:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"post.{define.__name__}({', '.join(signature.parameters)}): {error}") from None
        bound.apply_defaults()
        return make(bound.arguments)

    construct.__signature__ = signature.replace(return_annotation="PostOp")  # type: ignore[attr-defined]
    return construct


def _constant(value: Any, name: str) -> float:
    concrete_scalar = isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer)
    if not (isinstance(value, numbers.Real) or (concrete_scalar and value.ndim == 0 and value.dtype.kind in "biufV")):
        raise TypeError(f"{name} must be a number known at trace time, got {value!r}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} must fit a float, got an integer of {value.bit_length()} bits")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, got NaN")
    return float(value)


def lower(steps: Iterable[Step]) -> programs.Program:
    """A chain as one program, whose inputs "y0", "y1" and so on are the operands of all the steps, in order."""
    recorder, names = Recorder(), (f"y{i}" for i in itertools.count())
    x = Symbol(recorder, programs.RUNNING)
    for step in steps:
        operands = [Symbol(recorder, next(names)) for _ in step.operands]
        if step.program:
            x = recorder.inline(
                step.program, dict(zip((programs.RUNNING, *step.operands), (x, *operands), strict=True))
            )
        else:
            x = _FORMULAS[step.name](*step.constants, *operands)(recorder, x)
    return recorder.program(x)


def apply(steps: Iterable[Step], m: Math, x: Any, operands: Iterable[Any]) -> Any:
    """Runs a chain step by step, so that on JAX's arrays each has its derivative rules again."""
    tiles = iter(operands)
    for step in steps:
        x = _run(step, m, x, *itertools.islice(tiles, len(step.operands)))
    return x


def _run(step: Step, m: Math, *tiles: Any) -> Any:
    """One step, on the running value and its operands."""

    def value(x: Any, *operands: Any) -> Any:
        return programs.run(lower([step]), m, x, operands)

    if step.rule is None or not isinstance(tiles[0], jax.Array):
        return value(*tiles)

    def pulled_back(primals: Sequence[Any], position: int, cotangent: Any) -> Any:
        pullback = step.pullbacks[position]
        if isinstance(pullback, str):
            raise NotImplementedError(f"post.{step} cannot be differentiated: {pullback}")
        return jnp.zeros_like(cotangent) if pullback is None else _run(pullback, m, *primals, cotangent)

    def forward(*primals: Any) -> tuple[Any, Any]:
        values = [primal.value for primal in primals]
        return ruled(*values), (values, {i: None for i, primal in enumerate(primals) if primal.perturbed})

    def backward(saved: Any, cotangent: Any) -> tuple[Any, ...]:
        values, moving = saved
        moving = {} if isinstance(cotangent, SymbolicZero) else moving
        return tuple(pulled_back(values, i, cotangent) if i in moving else None for i in range(len(values)))

    def pushed_forward(primals: Sequence[Any], position: int, tangent: Any) -> Any:
        """The Jacobian is diagonal, so each pullback is its own transpose."""
        if getattr(step.pullbacks[position], "rule", None):  # JAX drops the rules of a call that it linearizes
            return pulled_back(primals, position, jnp.ones_like(primals[0])) * tangent
        return pulled_back(primals, position, tangent)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        terms = [pushed_forward(primals, i, t) for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        return ruled(*primals), functools.reduce(jnp.add, terms) if terms else tangents[0]

    ruled: Any = jax.custom_vjp(value) if step.rule == "vjp" else jax.custom_jvp(value)
    if step.rule == "vjp":
        ruled.defvjp(forward, backward, symbolic_zeros=True)
    else:
        ruled.defjvp(jvp, symbolic_zeros=True)
    return ruled(*jnp.broadcast_arrays(*tiles))


# The rest of a product's epilogue, in the same terms.


@binary
def bias(bias: Any) -> Formula:
    return lambda m, x: x + bias


@binary
def out_scale(out_scale: Any) -> Formula:
    return lambda m, x: x / out_scale


@binary
def out_zero_point(out_zero_point: Any) -> Formula:
    return lambda m, x: x + out_zero_point
