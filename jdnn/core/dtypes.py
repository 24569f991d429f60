"""The element types, and the conversions that every implementation must match."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DType = np.dtype[Any]

F32, BF16, F16 = np.dtype("float32"), np.dtype(jnp.bfloat16), np.dtype("float16")
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
E2M1, E8M0 = np.dtype(jnp.float4_e2m1fn), np.dtype(jnp.float8_e8m0fnu)
S32, S8, U8 = np.dtype("int32"), np.dtype("int8"), np.dtype("uint8")
S4, U4, BOOL = np.dtype(jnp.int4), np.dtype(jnp.uint4), np.dtype("bool")

FLOATS = (F32, BF16, F16)
WIDE = (np.dtype("float64"), np.dtype("complex64"), np.dtype("complex128"))
"""Types that only XLA computes in."""
INTEGER_CODES = (S8, U8, S4, U4)
FLOAT_CODES = (E4M3, E5M2, E2M1)
CODES = INTEGER_CODES + FLOAT_CODES
PACKED = (S4, U4, E2M1)
"""Types stored two to a uint8, the even offset in the low nibble."""
SCALES = (*FLOATS, E4M3, E8M0)

SHORT_NAMES = {
    "f32": F32, "bf16": BF16, "f16": F16, "s32": S32, "s8": S8, "u8": U8, "s4": S4, "u4": U4,
    "f8_e4m3": E4M3, "f8_e5m2": E5M2, "f4_e2m1": E2M1, "e8m0": E8M0,
}  # fmt: skip
"""oneDNN's names. NumPy reads some as other types (``"u8"`` is uint64), so only the command line takes them."""


def as_dtype(dtype: Any, name: str, allowed: tuple[DType, ...] | None = None) -> DType:
    """The argument called `name` as a dtype."""
    if isinstance(dtype, str) and dtype in SHORT_NAMES:
        raise TypeError(f"{name} must be a JAX dtype, got oneDNN's name {dtype!r}: write {SHORT_NAMES[dtype].name!r}")
    try:
        if dtype is None:  # NumPy would make it float64
            raise TypeError
        result = np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(dtype)))
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{name} must be {names(allowed) if allowed else 'a JAX dtype'}, got {dtype!r}") from None
    if allowed is not None and result not in allowed:
        raise TypeError(f"{name} must be {names(allowed)}, got {np.dtype(dtype).name}")
    return result


def names(dtypes: tuple[DType, ...]) -> str:
    *most, last = (dtype.name for dtype in dtypes)
    return f"{', '.join(most)} or {last}" if most else last


def bits(dtype: DType) -> int:
    return 4 if dtype in PACKED else 8 * dtype.itemsize


def is_integer(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest finite value."""
    if is_integer(dtype):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def carrier(dtype: DType) -> DType:
    """The type that holds one value of `dtype` exactly and that XLA handles well: 4-bit types widen."""
    return {S4: S8, U4: U8, E2M1: BF16}.get(dtype, dtype)


def promote(*dtypes: DType) -> DType:
    """JAX's standard promotion, also where implicit promotion is switched off."""
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.result_type(*dtypes))


def accumulator(*dtypes: DType) -> DType:
    """The floating type in which values of these types are computed."""
    return promote(F32, *(dtype for dtype in dtypes if dtype in WIDE))


def round_even(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def cast(x: jax.Array, dtype: DType) -> jax.Array:
    """`x` rounded half to even to `dtype`, as its `carrier`.

    Integers and 8- and 4-bit floats saturate. NaN becomes 0 in the types that have none.
    """
    if x.dtype == dtype or not (is_integer(dtype) or dtype in FLOAT_CODES):
        return x.astype(carrier(dtype))
    low, high = limits(dtype)
    if is_integer(x.dtype) and is_integer(dtype):
        own_low, own_high = limits(x.dtype)
        x = x.astype(carrier(x.dtype))
        return jnp.clip(x, max(low, own_low), min(high, own_high)).astype(carrier(dtype))
    x = x.astype(accumulator(x.dtype))
    if is_integer(dtype):
        # XLA's conversion makes 0 of NaN, and saturates where `high` is no float. Testing for NaN here would be a
        # second use of `x`, and XLA stores a quotient that has two.
        return jnp.clip(round_even(x), float(low), float(high)).astype(carrier(dtype))
    if dtype == E2M1:
        x = jnp.where(x == x, x, 0.0)
    return _round_small_float(jnp.clip(x, low, high), dtype).astype(carrier(dtype))


def _round_small_float(x: jax.Array, dtype: DType) -> jax.Array:
    """Rounds once; XLA's own conversion may round to float16 on the way."""
    info = jnp.finfo(dtype)
    spacing = 2.0 ** (info.minexp - info.nmant)
    normal = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=info.nmant)
    return jnp.where(jnp.abs(x) < 2.0**info.minexp, round_even(x * (1 / spacing)) * spacing, normal)


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """``x / y``, correctly rounded. XLA multiplies by the reciprocal of a divisor that is constant or broadcast."""
    x, y = jnp.broadcast_arrays(x, y)
    return x / jnp.where(x == x, y, x)


def settled(x: jax.Array) -> jax.Array:
    """`x`, rounded here: XLA cannot fuse the operation that made it with the next, or fold their constants."""
    return jnp.where(x == x, x, jnp.nan)


def pack_nibbles(x: jax.Array, dtype: DType) -> jax.Array:
    """Values of a `PACKED` type, two to a byte along the last axis, which is padded to an even length."""
    if dtype == E2M1:
        size = jnp.abs(x.astype(F32))
        code = jnp.where(size < 2, 2 * size, jnp.where(size < 4, size + 2, size / 2 + 4))
        x = jnp.where(jnp.signbit(x.astype(F32)), code + 8, code)
    nibbles = x.astype(S8).astype(U8) & 15
    if x.shape[-1] % 2:
        nibbles = jnp.pad(nibbles, [(0, 0)] * (x.ndim - 1) + [(0, 1)])
    pairs = nibbles.reshape(*x.shape[:-1], nibbles.shape[-1] // 2, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def unpack_nibbles(data: jax.Array, dtype: DType, length: int) -> jax.Array:
    """The inverse of `pack_nibbles`: a last axis of `length` values, as the `carrier` of `dtype`."""
    nibbles = jnp.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    if length % 2:
        nibbles = nibbles[..., :length]
    if dtype == U4:
        return nibbles
    if dtype == S4:
        return (nibbles ^ 8).astype(S8) - 8
    code = (nibbles & 7).astype(F32)
    size = jnp.where(code < 4, code / 2, jnp.where(code < 6, code - 2, 2 * code - 8))
    return jnp.where(nibbles < 8, size, -size).astype(BF16)
