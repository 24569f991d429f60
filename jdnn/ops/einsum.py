"""Drop-ins for `jax.lax.dot_general` and `jnp.einsum`. What is no jdnn product is handed to JAX."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.core import dtypes, settings
from jdnn.core.dtypes import DType
from jdnn.kernels.problem import Dims
from jdnn.layouts import Shape
from jdnn.ops import product
from jdnn.ops.quantization import dequantize
from jdnn.tensor import Tensor, TensorLike, as_tensor, unpack

Labels = Sequence[Hashable]

_TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
_SUBSCRIPTS = re.compile(f"{_TERM},{_TERM}(?:->{_TERM})?")
_BYTES = (dtypes.S8, dtypes.U8)
_SMALL_FLOATS = (dtypes.E4M3, dtypes.E5M2)


def dot_general(
    lhs: TensorLike,
    rhs: TensorLike,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.dot_general` on jdnn's kernels, also for `Tensor`s; it serves as a Flax layer's ``dot_general=``.

    With a `Tensor`, the result's type is that of `matmul`. Arrays of types that no kernel computes in go to JAX, which
    is an error only if `implementation` names a kernel.
    """
    options = {"precision": precision, "preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    labels = _numbered(dimension_numbers, len(_shape(lhs)), len(_shape(rhs)))
    if labels is not None:
        result = _product(lhs, rhs, labels, implementation, einsum=False, **options)
        if result is not None:
            return result
    _check_unforced(implementation, f"dot_general with {dimension_numbers}", (lhs, rhs))
    x, y = _dense((lhs, rhs))
    return lax.dot_general(x, y, dimension_numbers, **options)


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: Any = "auto",
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jnp.einsum` on jdnn's kernels, also for `Tensor`s.

    A jdnn product has two operands, and each of its subscripts occurs in at least two of the three terms and twice in
    none. All else goes to JAX, a `Tensor` dequantized, which is an error only if `implementation` names a kernel.
    """
    options = {"precision": precision, "preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    if isinstance(subscripts, str) and len(operands) == 2 and out is None:
        lhs, rhs = operands
        labels = _parsed(subscripts, len(_shape(lhs)), len(_shape(rhs)))
        if labels is not None:
            result = _product(lhs, rhs, labels, implementation, einsum=True, **options)
            if result is not None:
                return result
    _check_unforced(implementation, "this einsum", (subscripts, *operands))
    return jnp.einsum(*_dense((subscripts, *operands)), out=out, optimize=optimize, **options)


def _shape(x: Any) -> Shape:
    return tuple(getattr(x, "shape", ()))


def _numbered(dimension_numbers: Any, lhs_rank: int, rhs_rank: int) -> tuple[Labels, Labels, Labels] | None:
    """The labels of the axes of lhs, rhs and the result. None for numbers that JAX is to refuse."""
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = dimension_numbers
    left, right = [*lhs_batch, *lhs_k], [*rhs_batch, *rhs_k]
    if len(lhs_k) != len(rhs_k) or len(left) != len(right):
        return None
    if any(len(set(axes) & set(range(rank))) != len(axes) for axes, rank in ((left, lhs_rank), (right, rhs_rank))):
        return None
    lhs = list(range(lhs_rank))
    rhs = [left[right.index(axis)] if axis in right else lhs_rank + axis for axis in range(rhs_rank)]
    return lhs, rhs, [*lhs_batch, *(label for label in (*lhs, *rhs) if label not in left)]


def _parsed(subscripts: str, lhs_rank: int, rhs_rank: int) -> tuple[Labels, Labels, Labels] | None:
    """The same for subscripts. The axes of an ellipsis are numbered from its end, which makes them broadcast."""
    if not (match := _SUBSCRIPTS.fullmatch(subscripts.replace(" ", ""))):
        return None

    def expanded(term: str, hidden: int) -> list[Hashable]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(range(-hidden, 0) if ellipsis else ()), *after]

    left, right, result = match.groups()
    hidden = [rank - len(term.replace("...", "")) for term, rank in ((left, lhs_rank), (right, rhs_rank))]
    if result is None:
        result = "..." + "".join(sorted(c for c in left + right if c != "." and (left + right).count(c) == 1))
    lhs, rhs = expanded(left, hidden[0]), expanded(right, hidden[1])
    return (lhs, rhs, expanded(result, max(hidden))) if (len(lhs), len(rhs)) == (lhs_rank, rhs_rank) else None


def _dims(labels: tuple[Labels, Labels, Labels], lhs: Shape, rhs: Shape, broadcasts: bool) -> list[Dims] | None:
    """The labels as the dims of a product, if they make one."""
    if any(len(set(term)) != len(term) for term in labels):
        return None
    left, right = dict(zip(labels[0], lhs, strict=True)), dict(zip(labels[1], rhs, strict=True))
    for label in left.keys() & right.keys():
        if left[label] != right[label]:
            if not broadcasts or 1 not in (left[label], right[label]):
                return None
            del (left if left[label] == 1 else right)[label]
    terms = (left, right, labels[2])
    order = list(dict.fromkeys((*labels[2], *left, *right)))
    if any(sum(label in term for term in terms) < 2 for label in order):
        return None
    pairs = zip(labels, terms, strict=True)
    return [tuple(order.index(label) if label in kept else None for label in term) for term, kept in pairs]


def _result_dtype(lhs: Any, rhs: Any, preferred: Any, promotes: bool) -> DType | None:
    """The type of the result, if jdnn's product gives the values that JAX's would."""
    preferred = None if preferred is None else dtypes.as_dtype(preferred, "preferred_element_type")
    if isinstance(lhs, Tensor) or isinstance(rhs, Tensor):
        x, y = as_tensor(lhs, "lhs"), as_tensor(rhs, "rhs")
        if x.dtype not in product.FACTOR_TYPES or y.dtype not in product.FACTOR_TYPES:
            return None
        return product.default_dtype(x, y) if preferred is None else preferred
    if not (_shape(lhs) and _shape(rhs)) or any(getattr(x, "weak_type", False) for x in (lhs, rhs)):
        return None
    types = [jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True) for x in (lhs, rhs)]
    if all(t in _BYTES for t in types):
        return preferred if preferred == dtypes.S32 else None
    if all(t in _SMALL_FLOATS for t in types):
        return preferred if preferred in dtypes.FLOATS else None
    if not all(t in dtypes.FLOATS for t in types) or (types[0] != types[1] and not promotes):
        return None
    common = jnp.result_type(*types)
    if preferred is None:
        return common
    return preferred if preferred in (common, dtypes.F32) else None


def _product(
    lhs: Any,
    rhs: Any,
    labels: tuple[Labels, Labels, Labels],
    implementation: str | None,
    *,
    einsum: bool,
    preferred_element_type: Any,
    **options: Any,
) -> jax.Array | None:
    dims = _dims(labels, _shape(lhs), _shape(rhs), broadcasts=einsum)
    dtype = _result_dtype(lhs, rhs, preferred_element_type, promotes=einsum)
    if dims is None or dtype is None or all(dim is None or dim in dims[2] for dim in dims[0]):  # nothing is summed
        return None
    x, w = product.as_factors(lhs=lhs, rhs=rhs)
    if isinstance(lhs, Tensor) and not isinstance(rhs, Tensor) and w.dtype not in dtypes.CODES:
        x, w, dims = w, x, [dims[1], dims[0], dims[2]]  # kernels read packed weights on the right
    return product.forward(
        "matmul", (dims[0], dims[1], dims[2]), x, w, out_dtype=dtype, implementation=implementation, **options
    )


def _dense(operands: Sequence[Any]) -> list[Any]:
    """The operands as JAX takes them. Codes are dequantized to the type of the other floats."""
    known = (x.dtype for x in operands if hasattr(x, "dtype"))
    floats = [dtype for dtype in known if dtype in (*dtypes.FLOATS, dtypes.WIDE[0])]
    real = dtypes.promote(*floats) if floats else dtypes.F32

    def dense(t: Tensor) -> jax.Array:
        return dequantize(t, real) if t.is_quantized or t.dtype in dtypes.CODES else unpack(t)

    return [dense(x) if isinstance(x, Tensor) else x for x in operands]


def _check_unforced(implementation: str | None, what: str, operands: Sequence[Any]) -> None:
    if implementation is not None and settings.resolve(implementation) != "xla":
        came = ", ".join(f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else repr(x) for x in operands)
        raise NotImplementedError(f"implementation={implementation!r} cannot run {what} ({came}): only JAX can")
