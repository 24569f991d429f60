"""Drop-ins for `jax.lax.dot_general` and `jnp.einsum`. What is no jdnn product is handed to JAX."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.core import buffers, dtypes, settings
from jdnn.core.dtypes import DType
from jdnn.kernels.problem import Dims
from jdnn.layouts import Shape
from jdnn.ops import einsum_paths, product
from jdnn.ops.quantization import dequantize
from jdnn.tensor import Tensor, TensorLike, as_tensor, unpack

Labels = Sequence[Hashable]
Labelled = tuple[str, Any]
"""An operand, after the label of each of its axes."""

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
    buffers.refuse_foreign(lhs, "lhs")
    buffers.refuse_foreign(rhs, "rhs")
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
    none. Three or more operands with a `Tensor` among them are contracted in pairs, in an order that makes the
    `Tensor` a factor of such a product. All else goes to JAX, a `Tensor` dequantized, which is an error only if
    `implementation` names a kernel.
    """
    options = {"precision": precision, "preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    for operand in (subscripts, *operands):
        buffers.refuse_foreign(operand, "each operand")
    if isinstance(subscripts, str) and len(operands) == 2 and out is None:
        lhs, rhs = operands
        labels = _parsed(subscripts, len(_shape(lhs)), len(_shape(rhs)))
        if labels is not None:
            result = _product(lhs, rhs, labels, implementation, einsum=True, **options)
            if result is not None:
                return result
    arguments = (subscripts, *operands)
    places = range(1, len(arguments)) if isinstance(subscripts, str) else range(0, len(arguments) - 1, 2)
    if len(places) > 2 and out is None and any(isinstance(arguments[i], Tensor) for i in places):
        result = _in_pairs(arguments, places, optimize, implementation, **options)
        if result is not None:
            return result
    _check_unforced(implementation, "this einsum", arguments)
    return jnp.einsum(*_dense(arguments), out=out, optimize=optimize, **options)


def _in_pairs(
    arguments: Sequence[Any],
    places: range,
    optimize: Any,
    implementation: str | None,
    *,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any,
) -> jax.Array | None:
    """The einsum whose operands are at these `places` among its `arguments`, if its result is of a floating type."""
    operands = [arguments[i] for i in places]
    if preferred_element_type is None:
        real = _real_dtype(operands)
        preferred_element_type = jnp.result_type(*(real if _has_codes(x) else x for x in operands))
    dtype = dtypes.as_dtype(preferred_element_type, "preferred_element_type")
    if dtype not in (*dtypes.FLOATS, *dtypes.WIDE):
        return None
    outlines: Any = [einsum_paths.outline(_shape(x)) if i in places else x for i, x in enumerate(arguments)]
    path, parsed = jnp.einsum_path(*outlines, optimize=optimize)
    labels, result = parsed.input_subscripts.split(","), parsed.output_subscript
    pending = _prepared(list(zip(labels, operands, strict=True)), result, dtype)
    terms = [einsum_paths.Term(labels, isinstance(x, Tensor)) for labels, x in pending]
    path = path if len(pending) == len(operands) else []
    for positions, kept in einsum_paths.steps(terms, result, parsed.size_dict, path):
        taken = [pending[i] for i in positions]
        pending = [pair for i, pair in enumerate(pending) if i not in positions]
        sharding = None if pending else out_sharding
        options = {"precision": precision, "preferred_element_type": dtype, "out_sharding": sharding}
        pending.append((kept, _contracted(taken, kept, implementation, **options)))
    return pending[0][1]


def _prepared(operands: Sequence[Labelled], result: str, dtype: DType) -> list[Labelled]:
    """The operands as factors of products: floating, and with no axis that is summed in one of them alone.

    An array has such axes summed, and its diagonals taken, at once. A `Tensor` gets a partner of ones for them.
    """
    prepared = []
    for at, (labels, x) in enumerate(operands):
        needed = result + "".join(other for i, (other, _) in enumerate(operands) if i != at)
        if isinstance(x, Tensor):
            lone = {label: n for label, n in zip(labels, x.shape, strict=True) if label not in needed}
            prepared += [(labels, x), *((label, jnp.ones(n, dtype)) for label, n in lone.items())]
        else:
            kept = "".join(label for label in dict.fromkeys(labels) if label in needed)
            x = x if getattr(x, "dtype", None) in dtypes.FLOATS else jnp.asarray(x, dtype)
            prepared.append((kept, x if kept == labels else jnp.einsum(f"{labels}->{kept}", x.astype(dtype))))
    return prepared


def _contracted(operands: Sequence[Labelled], result: str, implementation: str | None, **options: Any) -> jax.Array:
    """One step of an einsum. JAX may take it in spite of a forced implementation, unless it has a `Tensor`."""
    labels, values = zip(*operands, strict=True)
    subscripts = f"{','.join(labels)}->{result}"
    if len(values) == 2:
        found = _product(values[0], values[1], (labels[0], labels[1], result), implementation, einsum=True, **options)
        if found is not None:
            return found
    if any(isinstance(x, Tensor) for x in values):
        _check_unforced(implementation, "a step of this einsum", (subscripts, *values))
    return jnp.einsum(subscripts, *_dense(values, options["preferred_element_type"]), **options)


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
    order = [*labels[2], *sorted({*left, *right} - {*labels[2]}, key=str)]  # XLA then sums as `jnp.einsum` does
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


def _has_codes(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_quantized or x.dtype in dtypes.CODES)


def _real_dtype(operands: Sequence[Any]) -> DType:
    """The type that codes are dequantized to: that of the floats among the operands."""
    known = (x.dtype for x in operands if hasattr(x, "dtype"))
    floats = [dtype for dtype in known if dtype in (*dtypes.FLOATS, dtypes.WIDE[0])]
    return dtypes.promote(*floats) if floats else dtypes.F32


def _dense(operands: Sequence[Any], real: DType | None = None) -> list[Any]:
    """The operands as JAX takes them. Codes are dequantized to `real`, by default the type of the other floats."""
    real = _real_dtype(operands) if real is None else jnp.finfo(real).dtype
    return [dequantize(x, real) if _has_codes(x) else unpack(x) if isinstance(x, Tensor) else x for x in operands]


def _check_unforced(implementation: str | None, what: str, operands: Sequence[Any]) -> None:
    if implementation is not None and settings.resolve(implementation) != "xla":
        came = ", ".join(f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else repr(x) for x in operands)
        raise NotImplementedError(f"implementation={implementation!r} cannot run {what} ({came}): only JAX can")
