"""oneDNN's post-ops, for the `post_ops` of a product. They run in float32 on the tile, before it is stored.

``alpha`` and ``beta`` are constants. All other arguments are traced, differentiable, and broadcast against the
result. Each formula is also what JAX differentiates, so its branches decide the slope at a kink.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jdnn.core.applied import apply
from jdnn.core.epilogue import Formula, Math, PostOp, binary, eltwise

__all__ = [
    "PostOp", "abs", "add", "apply", "clip", "clip_v2", "div", "elu", "eq", "exp", "ge", "gelu", "gelu_erf",
    "gelu_tanh", "gt", "hardsigmoid", "hardswish", "le", "linear", "log", "logistic", "lt", "max", "min", "mish", "mul",
    "ne", "pow", "prelu", "relu", "round", "select", "sigmoid", "silu", "soft_relu", "sqrt", "square", "sub", "sum",
    "swish", "tanh",
]  # fmt: skip


def _softplus(m: Math, x: Any) -> Any:
    positive = x > 0.0
    return m.where(positive, x, 0.0) + m.log1p(m.exp(m.where(positive, -x, x)))


def _clamp(m: Math, x: Any, low: float, high: float) -> Any:
    """Flat at both ends; a NaN fails both comparisons and passes."""
    return m.where(x <= low, low, m.where(x >= high, high, x))


def _check_order(name: str, alpha: float, beta: float) -> None:
    if alpha > beta:
        raise ValueError(f"alpha of post.{name} must be at most beta ({beta}), got {alpha}")


@eltwise
def relu(alpha: float = 0.0) -> Formula:
    """``x`` if ``x > 0``, else ``alpha * x``."""
    return lambda m, x: m.where(x <= 0.0, alpha * x if alpha else 0.0, x)


@eltwise
def elu(alpha: float = 1.0) -> Formula:
    """``x`` if ``x > 0``, else ``alpha * expm1(x)``."""
    return lambda m, x: m.where(x > 0.0, x, alpha * m.expm1(m.where(x > 0.0, 0.0, x)))


@eltwise
def logistic() -> Formula:
    """``1 / (1 + exp(-x))``."""
    return lambda m, x: m.logistic(x)


@eltwise
def tanh() -> Formula:
    """The hyperbolic tangent."""
    return lambda m, x: m.tanh(x)


@eltwise
def exp() -> Formula:
    """The exponential."""
    return lambda m, x: m.exp(x)


@eltwise
def log() -> Formula:
    """The natural logarithm."""
    return lambda m, x: m.log(x)


@eltwise
def sqrt() -> Formula:
    """The square root."""
    return lambda m, x: m.sqrt(x)


@eltwise
def square() -> Formula:
    """``x * x``."""
    return lambda m, x: x * x


@eltwise
def abs() -> Formula:
    """The absolute value."""
    return lambda m, x: m.abs(x)


@eltwise
def round() -> Formula:
    """The nearest integer, halves to even."""
    return lambda m, x: m.round(x)


@eltwise
def swish(alpha: float = 1.0) -> Formula:
    """``x * logistic(alpha * x)``."""
    return lambda m, x: x * m.logistic(alpha * x)


@eltwise
def soft_relu(alpha: float = 1.0) -> Formula:
    """``log1p(exp(alpha * x)) / alpha``."""
    if not alpha:
        raise ValueError(f"alpha of post.soft_relu must not be zero, got {alpha}")
    return lambda m, x: _softplus(m, alpha * x) * (1 / alpha)


@eltwise
def mish() -> Formula:
    """``x * tanh(softplus(x))``."""
    return lambda m, x: x * m.tanh(_softplus(m, x))


@eltwise
def gelu_erf() -> Formula:
    """The exact GELU."""
    return lambda m, x: 0.5 * x * (1.0 + m.erf(x * math.sqrt(0.5)))


@eltwise
def gelu_tanh() -> Formula:
    """GELU's tanh approximation."""
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is logistic(2 u), which does not cancel
    return lambda m, x: x * m.logistic(x * (slope + slope * 0.044715 * (x * x)))


@eltwise
def hardsigmoid(alpha: float = 1 / 6, beta: float = 0.5) -> Formula:
    """``clamp(alpha * x + beta, 0, 1)``."""
    return lambda m, x: _clamp(m, alpha * x + beta, 0.0, 1.0)


@eltwise
def hardswish(alpha: float = 1 / 6, beta: float = 0.5) -> Formula:
    """``x * hardsigmoid(x)``."""
    return lambda m, x: x * _clamp(m, alpha * x + beta, 0.0, 1.0)


@eltwise
def clip(alpha: float, beta: float) -> Formula:
    """``clamp(x, alpha, beta)``, with slope 1 at ``beta``."""
    _check_order("clip", alpha, beta)
    return lambda m, x: m.where(x <= alpha, alpha, m.where(x > beta, beta, x))


@eltwise
def clip_v2(alpha: float, beta: float) -> Formula:
    """``clamp(x, alpha, beta)``, with slope 0 at ``beta``."""
    _check_order("clip_v2", alpha, beta)
    return lambda m, x: _clamp(m, x, alpha, beta)


@eltwise
def linear(alpha: float = 1.0, beta: float = 0.0) -> Formula:
    """``alpha * x + beta``."""
    return lambda m, x: alpha * x + beta


@eltwise
def pow(alpha: float, beta: float) -> Formula:
    """``alpha * x ** beta``."""
    if math.isinf(beta):
        raise ValueError(f"beta of post.pow must be finite, got {beta}")
    return lambda m, x: alpha * (m.sqrt(x) if beta == 0.5 else m.pow(x, beta))


def sigmoid() -> PostOp:
    """`jax.nn.sigmoid`, which oneDNN calls `logistic`."""
    return logistic()


def silu() -> PostOp:
    """`jax.nn.silu`, which oneDNN calls `swish`."""
    return swish()


def gelu(approximate: bool = True) -> PostOp:
    """`jax.nn.gelu`: `gelu_tanh` if `approximate`, else `gelu_erf`."""
    if not isinstance(approximate, bool | np.bool_):  # PyTorch's "none" would count as true
        raise TypeError(f"approximate of post.gelu must be True or False, got {approximate!r}")
    return gelu_tanh() if approximate else gelu_erf()


@binary
def add(y: Any) -> Formula:
    """``x + y``."""
    return lambda m, x: x + y


@binary
def sub(y: Any) -> Formula:
    """``x - y``."""
    return lambda m, x: x - y


@binary
def mul(y: Any) -> Formula:
    """``x * y``."""
    return lambda m, x: x * y


@binary
def div(y: Any) -> Formula:
    """``x / y``."""
    return lambda m, x: x / y


@binary
def max(y: Any) -> Formula:
    """The greater of ``x`` and ``y``."""
    return lambda m, x: m.maximum(x, y)


@binary
def min(y: Any) -> Formula:
    """The lesser of ``x`` and ``y``."""
    return lambda m, x: m.minimum(x, y)


@binary
def ge(y: Any) -> Formula:
    """1 where ``x >= y``, else 0."""
    return lambda m, x: m.where(x >= y, 1.0, 0.0)


@binary
def gt(y: Any) -> Formula:
    """1 where ``x > y``, else 0."""
    return lambda m, x: m.where(x > y, 1.0, 0.0)


@binary
def le(y: Any) -> Formula:
    """1 where ``x <= y``, else 0."""
    return lambda m, x: m.where(x <= y, 1.0, 0.0)


@binary
def lt(y: Any) -> Formula:
    """1 where ``x < y``, else 0."""
    return lambda m, x: m.where(x < y, 1.0, 0.0)


@binary
def eq(y: Any) -> Formula:
    """1 where ``x == y``, else 0."""
    return lambda m, x: m.where(x == y, 1.0, 0.0)


@binary
def ne(y: Any) -> Formula:
    """1 where ``x != y``, else 0."""
    return lambda m, x: m.where(x != y, 1.0, 0.0)


@binary
def select(cond: Any, y: Any) -> Formula:
    """``x`` where `cond` is true, else ``y``."""
    return lambda m, x: m.where(cond != 0.0, x, y)


@binary
def sum(old: Any, scale: Any = 1.0, zero_point: Any = 0) -> Formula:
    """``x + scale * (old - zero_point)``, with `old` as stored: a quantized `Tensor` gives its codes."""
    return lambda m, x: x + scale * (old - zero_point)


@binary
def prelu(w: Any) -> Formula:
    """``x`` if ``x >= 0``, else ``w * x``."""
    return lambda m, x: m.where(x >= 0.0, x, w * x)
