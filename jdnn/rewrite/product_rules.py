"""The rule for `dot_general`: the same product on jdnn's kernels, with its chain as the epilogue."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jdnn import explanation
from jdnn.core import dtypes, meshes, settings
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp
from jdnn.core.meshes import Split
from jdnn.formats import Format
from jdnn.kernels import dispatch
from jdnn.kernels.problem import EXACT_TERMS, Dims
from jdnn.layouts import Digit, Shape
from jdnn.ops import product
from jdnn.ops.quantization import dequantize
from jdnn.primitives import base, contraction, lowering
from jdnn.primitives.contraction import Factors
from jdnn.rewrite.arrangements import Arrangement
from jdnn.rewrite.chains import Chain, Node
from jdnn.rewrite.fusion import with_chain
from jdnn.rewrite.interpreter import Interpreter, Left, Meeting, replay, rule
from jdnn.rewrite.views import View, is_packed, is_view, size
from jdnn.tensor import Tensor

_REALS = (*dtypes.FLOATS, dtypes.WIDE[0])
_BYTES = (dtypes.S8, dtypes.U8)
_SMALL_FLOATS = (dtypes.E4M3, dtypes.E5M2)


@dataclass(frozen=True)
class _Product:
    """A `dot_general` in jdnn's terms.

    Attributes:
        dims: Those of the bases of src and of the weights, and of dst.
        src: How the other operand, as an array, is a view of the src; None if its own base is the src.
        stages: The result as a view of dst: as `dot_general` gives it, and after each rearrangement of the chain.
        split: How Explicit mesh axes split dst, if any do.
    """

    dims: tuple[Dims, Dims, Dims]
    src: Arrangement | None
    stages: tuple[Arrangement, ...]
    split: Split | None
    precision: Any

    def __call__(self, src: Tensor, weights: Tensor, post_ops: Sequence[PostOp], dtype: DType) -> jax.Array:
        options: Any = {"out_sharding": None if self.split is None else meshes.as_spec(self.split), "out_dtype": dtype}
        return product.forward(
            "matmul", self.dims, src, weights, post_ops=post_ops, precision=self.precision, **options
        )


@rule("dot_general", operation=True)
def _dot_general(run: Interpreter, node: Node, lhs: Any, rhs: Any, *operands: Any) -> Any:
    chain = node.chain or Chain(node.outputs[0])
    terms = math.prod(node.equation.invars[0].aval.shape[axis] for axis in node.params["dimension_numbers"][0][0])
    if reason := refusal(node, is_packed(lhs) or is_packed(rhs), terms):
        return Left(reason)
    factors = [View.of(lhs), View.of(rhs)]
    side = _weights_side(node, chain, factors)
    w, x = factors[side], factors[1 - side]
    if w.stored.dtype not in product.FACTOR_TYPES:
        return Left(f"no kernel reads {w.stored.dtype}")
    is_direct = not x.is_packed and x.stored.dtype in (*dtypes.FLOATS, x.dtype) and x.arrangement.is_permutation
    described = _described(node, chain, side, w.arrangement, x.arrangement if is_direct else None)
    if isinstance(described, str) and chain.rearrangements and w.is_packed:
        result = _dot_general(run, replace(node, chain=Chain(chain.start, end=described)), lhs, rhs)
        if isinstance(result, Left):
            return result
        return replay(chain, run.as_array(result, "an epilogue"), run.as_arrays(operands, "an epilogue"))
    if isinstance(described, str):
        return Left(described)
    if not w.is_packed and (reason := _stays_with_xla(described, x, w, node.aval)):
        return Left(reason)
    src = x.sliced if described.src is None else Tensor(described.src.to_base(run.as_array(x, _BOTH_PACKED)))

    src_dims, own, dst = described.dims
    contracted = [axis for axis, dim in enumerate(own) if dim is not None and dim not in dst]
    outputs = [axis for axis, dim in enumerate(own) if dim is not None and dim not in src_dims]
    run.record(
        w, "product", contracted, outputs, size(node.aval) * math.prod(w.arrangement.base[a] for a in contracted)
    )
    with explanation.noting("end", chain.end):
        result = with_chain(described, chain, node.aval.dtype, src, w, run.as_arrays(operands, "an epilogue"))
    result = run.observed(result, _meeting(w, src.codes, described.dims, range(len(own))))
    last = described.stages[-1]
    if last.moves_nothing or not last.is_permutation:
        return last.of_base(result)
    return replace(View.of(result), arrangement=last)  # the next product may read it as it lies


def _meeting(w: View, src: Callable[[], jax.Array], dims: tuple[Dims, Dims, Dims], axes: Iterable[int]) -> Meeting:
    """The weights' dims follow these `axes` of the tensor."""
    own = {dim: axis for axis, dim in zip(axes, dims[1], strict=True) if dim is not None}
    src_along, dst_along = ([-1 if dim is None else own.get(dim, -2 - dim) for dim in side] for side in dims[::2])
    return Meeting(w, src, src_along, lambda dst: dst, dst_along)


_BOTH_PACKED = "dot_general: the other operand is packed too"


def refusal(node: Node, has_packed: bool, terms: Any) -> str | None:
    """Why jdnn's product might not give the values or the type of this one, which sums so many `terms`."""
    avals = [*(var.aval for var in node.equation.invars[:2]), node.aval]
    lhs, rhs, result = (aval.dtype for aval in avals)
    if any(aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in avals):
        return "it has reduced or unreduced mesh axes"
    if node.aval.weak_type:
        return "its result is weakly typed"
    if terms == 1 or any(0 in aval.shape for aval in avals):
        return "nothing is summed"
    if lhs in _BYTES and rhs in _BYTES and result == dtypes.S32:
        is_short = not jax.export.is_symbolic_dim(terms) and terms <= EXACT_TERMS
        return None if is_short else "so long a sum may wrap, where jdnn's saturates"
    if lhs in _SMALL_FLOATS and rhs in _SMALL_FLOATS and result in dtypes.FLOATS:
        return None
    allowed = _REALS if has_packed else dtypes.FLOATS
    if all(t in allowed and (t == result or t.itemsize < result.itemsize) for t in (lhs, rhs, result)):
        return None
    return f"no kernel computes {lhs} by {rhs} to {result}"


def _weights_side(node: Node, chain: Chain, factors: Sequence[View]) -> int:
    """Which operand is the weights: one that must be read in place, else the one that has the result's last axis."""
    larger = int(size(factors[1]) >= size(factors[0]))
    for side in (larger, 1 - larger):
        if factors[side].is_packed:
            return side
    if factors[larger].position is not None:
        return larger
    arrangement: Any = Arrangement.of(node.aval.shape)
    for equation in chain.rearrangements:
        arrangement = arrangement.after(equation)
    (contracted, _), (batch, _) = node.params["dimension_numbers"]
    of_lhs = range(len(batch), len(factors[0].shape) - len(contracted))
    has_rows = any(n != 1 for n in node.aval.shape[of_lhs.stop :])
    return 0 if arrangement.digits and arrangement.digits[-1].axis in of_lhs and (has_rows or not larger) else 1


def _described(node: Node, chain: Chain, side: int, w: Arrangement, x: Arrangement | None) -> _Product | str:
    """The product, or why there is none. The axes of the weights' base are its first labels; the other's follow."""
    contracted, batch = node.params["dimension_numbers"]
    rank, other = len(w.base), node.equation.invars[1 - side].aval.shape
    shared = dict(zip((*batch[1 - side], *contracted[1 - side]), (*batch[side], *contracted[side]), strict=True))
    roles: dict[int, set[str]] = {}
    for axis, digits in enumerate(w.axes):
        for digit in digits:
            roles.setdefault(digit.axis, set()).add("k" if axis in contracted[side] else "nb"[axis in batch[side]])
    if any(len(found) > 1 for found in roles.values()):
        return "a reshape has parted one of its axes between the sum and the result"

    # Both the other operand and the result are views of an array with an axis for each label.
    lengths = (*w.base, *other)
    x_axes = [w.axes[shared[a]] if a in shared else (Digit(rank + a, 1, n),) * (n != 1) for a, n in enumerate(other)]
    w_free = [digits for axis, digits in enumerate(w.axes) if axis not in shared.values()]
    x_free = [digits for axis, digits in enumerate(x_axes) if axis not in shared]
    leading = [w.axes[axis] for axis in batch[side]]
    stages: list[Any] = [Arrangement(lengths, (*leading, *((*x_free, *w_free) if side else (*w_free, *x_free))))]
    for equation in chain.rearrangements:
        stages.append(stages[-1] and stages[-1].after(equation))
    if stages[-1] is None:
        return "a reshape across the axes of the weights"
    if not any(w_free) and not any(x_free):
        return "each value is used once, which XLA does as well"

    dst = _labels(stages[-1].digits)
    if any(w_free) and roles.get(dst[-1]) != {"n"}:  # kernels store vectors along the weights' outputs
        dst = _labels([digit for digits in (*leading, *x_free, *w_free) for digit in digits])
    as_labelled, src = Arrangement(lengths, tuple(x_axes)), None
    if x is not None and as_labelled.is_permutation:
        by_axis = {x.whole(axis): as_labelled.whole(axis) for axis in range(len(other))}
        src_labels = [by_axis.get(axis) for axis in range(len(x.base))]
    else:
        src_labels = list(_labels(as_labelled.digits))
        src = as_labelled.rebased(_labels(as_labelled.digits))
    terms = src_labels, [axis if axis in roles else None for axis in range(rank)], dst
    order = list(dict.fromkeys(label for label in (*dst, *src_labels) if label is not None))
    dims: Any = tuple(tuple(None if label is None else order.index(label) for label in term) for term in terms)
    stages = [stage.rebased(dst) for stage in stages]

    split, wanted = None, meshes.split_of(node.aval)
    if node.aval.sharding.mesh.explicit_axes and (split := stages[0].base_split(wanted)) is None:
        return "its result is split across the axes of the weights"
    return _Product(dims, src, tuple(stages), split, node.params["precision"] or "default")


def _labels(digits: Sequence[Digit]) -> list[int]:
    return list(dict.fromkeys(digit.axis for digit in digits))


def _stays_with_xla(described: _Product, x: View, w: View, aval: Any) -> str | None:
    """Why dispatch would not give a product of plain arrays to a kernel."""
    src = (x.arrangement.base, x.stored.dtype) if described.src is None else (described.src.base, x.dtype)
    site = dispatch.Site(
        explanation.target_platform(), lowering.AUTO_BARRIER if explanation.is_partitioned(aval) else None
    )
    types = src, (w.arrangement.base, w.stored.dtype)
    return _declined(described.dims, types, aval.dtype, described.precision, site, settings.resolve(None))


@functools.lru_cache(maxsize=4096)
def _declined(
    dims: Any, types: Sequence[tuple[Shape, DType]], dtype: DType, precision: Any, site: dispatch.Site, forced: Any
) -> str | None:
    spec = replace(product.bare_spec("matmul", dims, precision, forced), out_dtype=dtype)
    src, weights = (Tensor(jax.ShapeDtypeStruct(*type)) for type in types)
    problem = base.problem_of(spec, Factors(src, weights))
    choice = dispatch.choose(problem, site, forced)
    if choice.implementation != "xla":
        return None
    return choice.declined[0][1] if choice.declined else "XLA is the implementation here"


@rule("jdnn_matmul", "jdnn_inner_product")
def _own_product(run: Interpreter, node: Node, *arguments: Any) -> Any:
    """A product that the function itself gives to jdnn, which saw plain weights where there is a `Tensor`."""
    call = node.params["call"]
    x = call.operands(arguments)
    view = x.weights.leaves[0]
    if not is_packed(view) or x.weights.format != Format() or x.layer is not None or view.twin is not None:
        return Left()
    if not view.arrangement.is_permutation or 1 in (*view.shape, *view.arrangement.base):
        return Left()
    weights = view.tensor.transpose([digit.axis for digit in view.arrangement.digits])
    src, extras = jax.tree.map(lambda leaf: run.as_array(leaf, _BOTH_PACKED), (x.src, x.extras), is_leaf=is_view)
    if weights.activations or src.dtype not in dtypes.FLOATS:
        return Left("its src is to be narrowed, or is no float")
    roles = [(digit.axis, dim) for digit, dim in zip(view.arrangement.digits, call.spec.weights, strict=True)]
    contracted = [axis for axis, dim in roles if dim not in call.spec.dst]
    outputs = [axis for axis, dim in roles if dim not in call.spec.src and axis not in contracted]
    run.record(view, "product", contracted, outputs, size(node.aval))
    result = contraction.contract(call.spec, Factors.of(src, weights, extras))
    dims = call.spec.src, call.spec.weights, call.spec.dst
    meeting = _meeting(view, functools.partial(dequantize, src), dims, (axis for axis, _ in roles))
    return run.observed(result.data, meeting if result.layout.is_plain else meeting._replace(dst=None))
