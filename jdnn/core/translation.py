"""From the equations of a jaxpr to a `Program`, keeping the type in which each one rounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jdnn.core import dtypes, parameters
from jdnn.core.programs import MAX_INSTRUCTIONS, ROUNDINGS, XLA_ONLY, Argument, Instruction, Program

_EXACT = ("abs", "ceil", "floor", "max", "min", "neg", "sign")
"""These give a value of their operands' type without rounding."""
_ROUNDED = (
    *("add", "div", "erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "logistic", "mul", "rsqrt", "sqrt"),
    *("square", "sub", "tanh", *XLA_ONLY),
)
_COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
_LOGIC = {"and": "min", "or": "max", "xor": "ne"}
_IDENTITIES = ("copy", "name", "pvary", "stop_gradient")
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_RULES = {"custom_jvp_call": "jvp", "stop_gradient": "jvp", "custom_vjp_call": "vjp"}
_EXACT_INTEGERS = 2**24

TO_CODES_NAME = "jdnn_to_codes"
"""That of the one primitive whose instructions end before its rounding, which storing the result does."""

OPERAND_TYPES = (*dtypes.FLOATS, dtypes.BOOL, dtypes.S32, dtypes.S8, dtypes.U8, dtypes.E4M3, dtypes.E5M2)
"""What a kernel's program can read."""

ELEMENTWISE = frozenset(
    (
        *(*_EXACT, *_ROUNDED, *_COMPARISONS, *_LOGIC, "add_any", "clamp", "convert_element_type", "integer_pow"),
        *("is_finite", "not", "pow", "round", "select_n", "stop_gradient"),
    )
)
"""The primitives that compute each element by itself."""


class Untranslatable(Exception):
    """Says which primitive has no place in a program, and why."""


def constant(value: Any) -> str:
    return repr(float(value))


def _known(argument: Argument) -> float | None:
    """The value of an argument that is a constant. The names of inputs start with x or y."""
    return None if isinstance(argument, int) or argument[0] in "xy" else float(argument)


class Translator:
    """Collects instructions, an equation at a time.

    Attributes:
        rules: The kinds of derivative rule, "jvp" and "vjp", that the equations had and the instructions lack.
        is_wide: Whether any of them, also inside a call, computes in float64.
    """

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.rules: set[str] = set()
        self.is_wide = False

    def program(self, result: Argument) -> Program:
        """The instructions that `result` needs, renumbered."""
        instructions = [*self.instructions, ("copy", result)]
        needed = {result if isinstance(result, int) else len(self.instructions)}
        for index in range(max(needed), -1, -1):
            if index in needed:
                needed.update(a for a in instructions[index][1:] if isinstance(a, int))
        numbers: dict[Argument, int] = {old: new for new, old in enumerate(sorted(needed))}
        return tuple(tuple(numbers.get(part, part) for part in instructions[index]) for index in sorted(needed))

    def jaxpr(self, jaxpr: Any, arguments: Sequence[Argument]) -> list[Argument]:
        """The results of a jaxpr, open or closed, whose constants are scalars."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        if any(np.ndim(const) or not isinstance(const, np.ndarray | np.generic) for const in consts):
            raise Untranslatable("a jit that closes over an array")
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(constant, consts), *arguments), strict=True))

        def read(atom: Any) -> Argument:
            return literal(atom) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            if equation.primitive.name == TO_CODES_NAME:
                raise Untranslatable("a call that rounds to codes")
            values.update(zip(equation.outvars, self.equation(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, equation: Any, arguments: Sequence[Argument]) -> list[Argument]:
        name = equation.primitive.name
        if (name in ELEMENTWISE or name in _CALLS) and (setting := parameters.unknown(name, equation.params)):
            raise Untranslatable(f"{name} with {setting}")
        if name in _RULES:
            self.rules.add(_RULES[name])
        if name in _CALLS:
            return self.jaxpr(equation.params[_CALLS[name]], arguments)
        if equation.primitive.multiple_results or not arguments:
            raise Untranslatable(f"{name}, which is not elementwise")
        return [self._primitive(name, equation, *arguments)]

    def emit(self, name: str, *arguments: Argument) -> int:
        if len(self.instructions) == MAX_INSTRUCTIONS:
            raise Untranslatable(f"{name} after {MAX_INSTRUCTIONS} operations, which is the limit")
        self.instructions.append((name, *arguments))
        return len(self.instructions) - 1

    def rounded(self, value: Argument, dtype: Any) -> Argument:
        if (known := _known(value)) is not None:
            with np.errstate(over="ignore"):
                return constant(np.array(known).astype(dtype))
        return self.emit(dtype.name, value) if dtype in ROUNDINGS.values() else value

    def _primitive(self, name: str, equation: Any, *arguments: Argument) -> Argument:
        params, x, source = equation.params, arguments[0], equation.invars[0].aval
        dtype = equation.outvars[0].aval.dtype
        self.is_wide |= dtype in dtypes.WIDE and not equation.outvars[0].aval.weak_type
        if name in _IDENTITIES or (name == "broadcast_in_dim" and _only_broadcasts(source.shape, **params)):
            return x
        if name == "convert_element_type":
            return self._converted(x, source.dtype, dtype)
        if name == TO_CODES_NAME:
            steps = self.emit("mul", *arguments[:2])
            return self.emit("add", steps, arguments[2]) if arguments[2:] else steps
        if name == "select_n" and source.dtype == dtypes.BOOL and len(arguments) == 3:
            return self.emit("select", x, arguments[2], arguments[1])
        if name in _COMPARISONS and _compares_exactly(source.dtype, arguments):
            return self.emit(name, *arguments)
        if name in _LOGIC and dtype == dtypes.BOOL:
            return self.emit(_LOGIC[name], *arguments)
        if name == "not" and dtype == dtypes.BOOL:
            return self.emit("eq", x, constant(0))
        if name == "is_finite":
            return self.emit("lt", self.emit("abs", x), constant(math.inf))
        if not (operation := _floating(name, params, arguments)):
            integral = name in (*_COMPARISONS, *_LOGIC, "not", "select_n") or name.startswith("shift_")
            raise Untranslatable(f"{name} of {source.dtype}" if integral else f"{name}, which is not elementwise")
        if not _is_float(dtype):
            raise Untranslatable(f"{name} of {dtype}, while post-ops compute in floats")
        result = self.emit(*operation)
        return result if name in _EXACT else self.rounded(result, dtype)

    def _converted(self, x: Argument, old: Any, new: Any) -> Argument:
        if old == new or old == dtypes.BOOL:
            return x
        if old.kind != "c":
            if new == dtypes.BOOL:
                return self.emit("ne", x, constant(0))
            if _is_float(new) or (_known(x) is not None and dtypes.is_integer(new)):
                return self.rounded(x, new)
            if dtypes.is_integer(old) and dtypes.is_integer(new) and np.can_cast(old, new):
                return x
        raise Untranslatable(f"convert_element_type from {old} to {new}, while post-ops compute in floats")


def is_elementwise(equation: Any) -> bool:
    """Whether it is one of `ELEMENTWISE`, or a call that a program could hold."""
    if equation.primitive.name not in _CALLS:
        return equation.primitive.name in ELEMENTWISE
    try:
        Translator().equation(equation, ["y"] * len(equation.invars))
    except Untranslatable:
        return False
    return len(equation.outvars) == 1


def literal(atom: Any) -> str:
    if np.ndim(atom.val) or atom.aval.dtype.kind == "c":
        raise Untranslatable(f"a constant of {atom.aval.dtype}{list(atom.aval.shape)}")
    return constant(np.asarray(atom.val).astype(atom.aval.dtype))


def _floating(name: str, params: dict[str, Any], arguments: Sequence[Argument]) -> Instruction | None:
    """The instruction for a primitive from floats to floats."""
    if name in _EXACT or name in _ROUNDED:
        return (name, *arguments)
    if name == "integer_pow":
        return ("pow", arguments[0], constant(params["y"]))
    if name == "pow":
        exponent = _known(arguments[1])
        return ("pow" if exponent is not None and math.isfinite(exponent) else "power", *arguments)
    if name == "round":
        return (
            "round" if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN else "round_away",
            *arguments,
        )
    renamed = {"add_any": "add", "clamp": "between", "regularized_incomplete_beta": "betainc"}.get(name)
    return None if renamed is None else (renamed, *arguments)


def _is_float(dtype: Any) -> bool:
    return dtype in (*dtypes.FLOATS, dtypes.WIDE[0])


def _only_broadcasts(given: Sequence[Any], shape: Sequence[Any], broadcast_dimensions: Sequence[int], **_: Any) -> bool:
    """Whether a `broadcast_in_dim` follows NumPy's rule, as the operands of a post-op do."""
    shift = len(shape) - len(given)
    return all(given[axis] == 1 or to == axis + shift for axis, to in enumerate(broadcast_dimensions))


def _compares_exactly(dtype: Any, arguments: Sequence[Argument]) -> bool:
    """Rounding to float32 keeps the order between any integer and a small one."""
    if not dtypes.is_integer(dtype):
        return dtype == dtypes.BOOL or bool(jnp.issubdtype(dtype, jnp.floating))
    known = [value for value in map(_known, arguments) if value is not None]
    return dtype.itemsize <= 2 or any(abs(value) < _EXACT_INTEGERS for value in known)
