"""`post.apply`: a JAX function, traced into a post-op."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun
from jax.interpreters import partial_eval

from jdnn.core import dtypes
from jdnn.core.epilogue import PostOp, Step
from jdnn.core.programs import RUNNING
from jdnn.core.translation import Translator, Untranslatable

_SAMPLE = (6, 6)
"""The shape at which a function is traced. At a scalar, a sum over an axis would leave no equation to refuse."""

_ORDERS = 3
"""The derivatives, counted from the first, for which custom rules are kept."""


def apply(f: Callable[..., Any], *operands: Any) -> PostOp:
    """Any elementwise JAX function ``f(x, *operands)`` as a post-op.

    `f` is traced once, here. It gets the running value as float32, and keeps its own casts and derivative rules.
    Arrays that it closes over become further operands. It must not depend on the shapes of its arguments.

    Raises:
        ValueError: If `f` is not elementwise or computes in integers. The message names the primitive.
    """
    if not callable(f):
        raise TypeError(f"f of post.apply must be a function, got {type(f).__name__}")
    wide = np.dtype(jax.dtypes.canonicalize_dtype(float))
    types = [(wide, False), *(_type(operand, i, wide) for i, operand in enumerate(operands))]

    def traced(shape: tuple[int, ...]) -> Any:
        outlines = (jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for dtype, weak in types)
        with jax.numpy_rank_promotion("allow"):
            return jax.make_jaxpr(f, return_shape=True)(*outlines)

    try:
        closed, result = traced(_SAMPLE)
    except (TypeError, ValueError):  # it may close over an array that does not broadcast against the sample
        closed, result = traced((1, 1))
    if not hasattr(result, "dtype"):
        raise TypeError(f"f of post.apply must return one array, got {jax.tree.structure(result)}")
    try:
        jaxpr, captured = _with_captured(closed)
        return PostOp(_step(jaxpr, _ORDERS), (*operands, *captured))
    except Untranslatable as error:
        raise ValueError(f"f of post.apply must be an elementwise function of floats, got {error}") from None


def _type(operand: Any, position: int, wide: Any) -> tuple[Any, bool]:
    """The type as which the function sees an operand, and whether it is weak."""
    if isinstance(operand, bool | int | float):
        return jax.typeof(operand).dtype, jax.typeof(operand).weak_type
    dtype = getattr(operand, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biufV":
        came = type(operand).__name__ + ("" if dtype is None else f" of {dtype}")
        raise TypeError(f"operand {position} of post.apply must be a real number, an array or a Tensor, got {came}")
    widened = getattr(operand, "is_quantized", False) or dtype in (dtypes.F32, *dtypes.FLOAT_CODES)
    dtype = wide if widened else dtypes.carrier(jax.dtypes.canonicalize_dtype(dtype))
    return dtype, getattr(operand, "weak_type", False)


def _with_captured(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr of the equations that depend on the inputs, and the values of the others as its further arguments."""
    jaxpr = closed.jaxpr
    if not closed.consts:
        return jaxpr, []
    fixed, before, after = set(jaxpr.constvars), [], []
    for equation in jaxpr.eqns:
        reads = [var for var in equation.invars if not isinstance(var, Literal)]
        if reads and fixed.issuperset(reads):
            fixed.update(equation.outvars)
            before.append(equation)
        else:
            after.append(equation)
    read = [var for var in (*(v for e in after for v in e.invars), *jaxpr.outvars) if not isinstance(var, Literal)]
    captured = list(dict.fromkeys(var for var in read if var in fixed))
    unnamed = jaxpr.debug_info.with_unknown_names()
    values = jax.core.eval_jaxpr(
        jaxpr.replace(invars=[], eqns=before, outvars=captured, debug_info=unnamed), closed.consts
    )
    rest = type(jaxpr)([], [*jaxpr.invars, *captured], jaxpr.outvars, after, jaxpr.effects, unnamed)
    return rest, list(values)


@functools.lru_cache(maxsize=256)
def _step(jaxpr: Any, orders: int) -> Step:
    """The step of a jaxpr with one result. Its first input is the running value, and the others are operands."""
    operands = tuple(f"y{i}" for i in range(len(jaxpr.invars) - 1))
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True], instantiate=True)
    translator = Translator()
    (result,) = translator.jaxpr(live, (RUNNING, *operands))
    program = translator.program(result)
    if not translator.rules:
        return Step("apply", (), operands, program)
    rule = "vjp" if "vjp" in translator.rules else "jvp"
    pullbacks = tuple(_pullback(live, position, orders) for position in range(len(live.invars)))
    return Step("apply", (), operands, program, rule, pullbacks)


def _pullback(jaxpr: Any, position: int, orders: int) -> Step | str | None:
    """The step from the inputs and a cotangent to the gradient of one input, or why there is none, or None for zero."""
    avals = [var.aval for var in jaxpr.invars]
    if not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in (avals[position], jaxpr.outvars[0].aval)):
        return None
    if not orders:
        return f"it keeps custom rules up to derivatives of order {_ORDERS}"
    f = jaxpr_as_fun(ClosedJaxpr(jaxpr, ()))

    def gradient(*arguments: Any) -> Any:
        *inputs, cotangent = arguments
        _, pullback = jax.vjp(lambda x: f(*inputs[:position], x, *inputs[position + 1 :])[0], inputs[position])
        return pullback(cotangent)[0]

    try:
        closed = jax.make_jaxpr(gradient)(*avals, jaxpr.outvars[0].aval)
        if closed.consts:
            return "its derivative rule closes over an array: pass that as an operand"
        return _step(closed.jaxpr, orders - 1)
    except (Untranslatable, AttributeError, NotImplementedError, TypeError, ValueError) as error:
        return f"its derivative has {error}"  # which matters only to those who differentiate
