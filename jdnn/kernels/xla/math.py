"""The post-ops' `Math` in plain JAX."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.core import dtypes, epilogue, programs
from jdnn.core.epilogue import Step
from jdnn.core.programs import Program

# The rest of `Math`, and of the operations of traced steps, has its names in `lax`.
_RENAMED = {
    "between": lambda *tiles: lax.clamp(*jnp.broadcast_arrays(*tiles)),
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "power": lax.pow,
    "round": dtypes.round_even,
    "round_away": lax.round,
}


def run(program: Program, x: jax.Array, operands: Sequence[jax.Array], *, exact: bool = False) -> jax.Array:
    """Runs an epilogue in the type of `x`. If `exact`, XLA is kept from changing how any operation rounds."""
    tiles, m = [operand.astype(x.dtype) for operand in operands], XlaMath(x.dtype)
    if not exact:
        return programs.run(program, m, x, tiles)
    return programs.run(program, _ExactMath(m), _Exact(x), map(_Exact, tiles)).value


def apply(steps: Sequence[Step], x: jax.Array, operands: Sequence[jax.Array], *, exact: bool = False) -> jax.Array:
    """`run` for the primitives' rules, which JAX may differentiate: the steps keep their custom derivative rules."""
    if exact:
        return run(epilogue.lower(steps), x, operands, exact=True)
    m: Any = XlaMath(x.dtype)
    return epilogue.apply(steps, m, x, [operand.astype(x.dtype) for operand in operands])


class XlaMath:
    def __init__(self, dtype: dtypes.DType) -> None:
        self.dtype = dtype

    def where(self, condition: jax.Array, x: Any, y: Any) -> jax.Array:
        return jnp.where(condition, jnp.asarray(x, self.dtype), jnp.asarray(y, self.dtype))

    def pow(self, x: jax.Array, exponent: float) -> jax.Array:
        return x ** (int(exponent) if exponent.is_integer() and abs(exponent) <= 64 else exponent)

    def narrow(self, x: jax.Array, dtype: dtypes.DType) -> jax.Array:
        return x.astype(dtype).astype(self.dtype)

    def __getattr__(self, name: str) -> Any:
        return _RENAMED.get(name) or getattr(lax, name)


def _lifted(function: Any) -> Any:
    """`function` on `_Exact` values."""
    return lambda *args: _Exact(function(*(a.value if isinstance(a, _Exact) else a for a in args)))


def _swapped(function: Callable[[Any, Any], Any]) -> Any:
    return _lifted(lambda x, y: function(y, x))


def _add(x: Any, y: Any) -> jax.Array:
    return dtypes.settled(x + y)


class _Exact:
    """An array whose arithmetic XLA can neither fuse nor reassociate."""

    def __init__(self, value: jax.Array) -> None:
        self.value = value

    __add__ = __radd__ = _lifted(_add)
    __mul__ = __rmul__ = _lifted(lambda x, y: dtypes.settled(x * y))
    __sub__, __rsub__ = _lifted(lambda x, y: _add(x, -y)), _lifted(lambda x, y: _add(y, -x))
    __truediv__, __rtruediv__ = _lifted(dtypes.divide), _swapped(dtypes.divide)
    __neg__, __lt__, __le__, __gt__ = map(_lifted, (operator.neg, operator.lt, operator.le, operator.gt))
    __ge__, __eq__, __ne__ = map(_lifted, (operator.ge, operator.eq, operator.ne))


class _ExactMath:
    def __init__(self, m: XlaMath) -> None:
        self.m = m

    def __getattr__(self, name: str) -> Any:
        return _lifted(getattr(self.m, name))
