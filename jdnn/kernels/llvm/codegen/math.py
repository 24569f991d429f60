"""The post-ops' `Math` on vectors of float32, good to a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jdnn.core.dtypes import DType
from jdnn.core.programs import ERFC
from jdnn.kernels.llvm.codegen.elements import clamp, from_floats, to_floats
from jdnn.kernels.llvm.codegen.ir import Type, Value
from jdnn.kernels.llvm.codegen.vectors import in_step

_EXPM1 = (0.5000000014, 0.1666666668, 0.04166645678, 0.008333309107, 0.001393454521, 0.0001989273059)
"""The Chebyshev interpolant, lowest power first, of ``(expm1(r) - r) / r**2`` for ``|r|`` up to 0.35."""
# For an odd function that tends to 1: a limit, and P and Q such that x P(x**2) / Q(x**2) has the least relative error
# up to there, under 3e-8. At the limit it rounds to 1.
_TANH = (
    8.75,
    (1.0, 0.1340003075, 0.003518133107, 2.097991108e-05, 1.387050583e-08),
    (1.0, 0.4673335486, 0.02596281124, 0.0003322484615, 7.987119787e-07),
)
_ERF = (
    4.0,
    (1.128379167, 0.1929353513, 0.05301948355, 0.00385641877, 0.0002838241608, 1.989879288e-06),
    (1.0, 0.5043173232, 0.1150962728, 0.01515393692, 0.001178759531, 3.741304348e-05),
)
_EXP2 = (1.0, 0.6931469776, 0.2402224208, 0.05550733746, 0.009671512967, 0.001326472737)
"""``2**r`` for ``|r|`` up to 1/2 with the least relative error, 1e-7, that gives 1 at 0."""
_COTH = (2.8853901, 0.1155239493, -0.0009204365484)
"""``R(r**2)`` such that ``2**r`` is ``(R + r) / (R - r)`` for ``|r|`` up to 1/2."""
_ATANH = (2 / 3, 2 / 5, 2 / 7, 2 / 9)

_LN2_HIGH = 0.693359375
"""Few enough bits that its product with any exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2E_HIGH = 1.4426950216293335
"""The nearest float32."""
_LOG2E_LOW = 1 / math.log(2) - _LOG2E_HIGH
_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = in_step(total.intrinsic("fma", x, coefficient))
    return total


def _reduce(x: Value) -> tuple[Value, Value]:
    """``n`` and ``p`` such that ``exp(x)`` is ``2**n * (1 + p)``."""
    magic = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
    shifted = x.intrinsic("fma", 1 / math.log(2), magic)
    n = shifted - magic
    r = n.intrinsic("fma", -_LN2_LOW, n.intrinsic("fma", -_LN2_HIGH, x))
    return shifted.view("i32") - shifted.like(magic).view("i32"), (r * r).intrinsic("fma", _polynomial(r, _EXPM1), r)


def _power_of_two(n: Value) -> Value:
    return (n + 127 << 23).view("float")


def where(condition: Value, x: Any, y: Any) -> Value:
    return condition.select(condition.f.value(x, Type("float", condition.type.lanes)), y)


def maximum(x: Value, y: Value) -> Value:
    return ((x > y) | (x != x)).select(x, y)


def minimum(x: Value, y: Value) -> Value:
    return ((x < y) | (x != x)).select(x, y)


def abs(x: Value) -> Value:
    return x.intrinsic("fabs")


def round(x: Value) -> Value:
    return x.intrinsic("roundeven")


def narrow(x: Value, dtype: DType) -> Value:
    return to_floats(from_floats(x, dtype), dtype)


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def exp(x: Value) -> Value:
    n, p = _reduce(clamp(x, -104.0, 89.0))
    half = n.shift_signed(1)  # 2**n itself may be out of range where the result is not
    return (p + 1.0) * _power_of_two(half) * _power_of_two(n - half)


def decay(x: Value, sign: int = 1) -> Value:
    """``exp(sign * x)`` up to 1, as in a softmax, in half the instructions. It is zero below 2**-126."""
    magic = 1.5 * 2**23 + 127  # adding it leaves the biased exponent in the low bits
    x = (x < -88.0 if sign > 0 else x > 88.0).select(-88.0 * sign, x)
    shifted = x.intrinsic("fma", sign / math.log(2), magic)
    rest = in_step(x.intrinsic("fma", sign / math.log(2), magic - shifted))
    return _polynomial(rest, _EXP2) * (shifted.view("i32") << 23).view("float")


def _small_expm1(x: Value) -> Value:
    """For ``|x|`` up to 88."""
    n, p = _reduce(x)
    power = _power_of_two(n)
    return power.intrinsic("fma", p, power - 1.0)


def expm1(x: Value) -> Value:
    return (x > 80.0).select(exp(x), _small_expm1(clamp(x, -80.0, 80.0)))


def log(x: Value) -> Value:
    # x is 2**n * m with m between sqrt(1/2) and sqrt(2), and log(m) is 2 * atanh(s) with s = (m - 1) / (m + 1).
    n = (x.view("i32") - _SQRT_HALF_BITS).shift_signed(23)
    d = (x.view("i32") - (n << 23)).view("float") - 1.0
    s, exponent = d / (d + 2.0), n.convert("sitofp", "float")
    small = (-s).intrinsic("fma", d - s * s * _polynomial(s * s, _ATANH), exponent.intrinsic("fma", _LN2_LOW, d))
    value = (x < math.inf).select(exponent.intrinsic("fma", _LN2_HIGH, small), x)
    return (x == 0.0).select(-math.inf, (x < 0.0).select(math.nan, value))


def log1p(x: Value) -> Value:
    u = x + 1.0
    return ((u == 1.0) | (u == math.inf)).select(x, log(u) * (x / (u - 1.0)))  # the ratio undoes the sum's rounding


def _saturating(x: Value, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Value:
    x = clamp(x, -limit, limit)
    return clamp(_polynomial(x * x, numerator) * x / _polynomial(x * x, denominator), -1.0, 1.0)


def tanh(x: Value) -> Value:
    return _saturating(x, *_TANH)


def erf(x: Value) -> Value:
    return _saturating(x, *_ERF)


def erfc(x: Value) -> Value:
    """The formula of `programs`, which exact GELU spends its time in, in half the instructions."""
    t = in_step(2.0 / (abs(x) + 2.0))
    factor = in_step(decay(x * x, -1) * t)
    tail = _polynomial(t, ERFC) * factor
    return (x.view("i32") < 0).select(2.0 - tail, tail)


def logistic(x: Value) -> Value:
    """Where the result would be subnormal, the power of two is infinite."""
    magic = 1.5 * 2**23 + 127  # adding it leaves the biased exponent in the low bits
    x = clamp(x, -89.0, 80.0)
    shifted = x.intrinsic("fma", -_LOG2E_HIGH, magic)
    rest = x.intrinsic("fma", -_LOG2E_LOW, x.intrinsic("fma", -_LOG2E_HIGH, magic - shifted))
    even = _polynomial(rest * rest, _COTH)
    return (even - rest) / (even + rest).intrinsic("fma", (shifted.view("i32") << 23).view("float"), even - rest)


def pow(x: Value, exponent: float) -> Value:
    if exponent.is_integer() and -64 <= exponent <= 64:
        result = x.like(1.0)
        for bit in f"{int(math.fabs(exponent)):b}":
            result = result * result * x if bit == "1" else result * result
        return 1.0 / result if exponent < 0 else result
    # With |x| = 2**n * m, the large part of the power, n * exponent, is split exactly into an integer and a rest.
    size = abs(x)
    bits = (size.view("i32") - _SQRT_HALF_BITS).shift_signed(23)
    m, n = (size.view("i32") - (bits << 23)).view("float"), bits.convert("sitofp", "float")
    whole = round(clamp(n * exponent, -250.0, 250.0))
    value = exp(n.intrinsic("fma", exponent, -whole) * math.log(2) + log(m) * exponent)
    power = (whole == whole).select(whole, 0.0).convert("fptosi", "i32")
    value = value * _power_of_two(power.shift_signed(1)) * _power_of_two(power - power.shift_signed(1))
    at_zero, at_infinity = (0.0, math.inf) if exponent > 0 else (math.inf, 0.0)
    value = (size == 0.0).select(at_zero, (size == math.inf).select(at_infinity, (x != x).select(x, value)))
    if exponent.is_integer():
        return value.intrinsic("copysign", x) if exponent % 2 else value
    return ((x < 0.0) & (size < math.inf)).select(math.nan, value)
