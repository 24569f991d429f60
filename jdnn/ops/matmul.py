"""Matrix multiplication."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jdnn.core import eager
from jdnn.core.epilogue import PostOp
from jdnn.kernels.problem import Dims
from jdnn.layouts import Layout, Shape
from jdnn.ops import product
from jdnn.tensor import Tensor, TensorLike


@eager.cached("src", "weights", "bias", "post_ops", "out_scale")
def matmul(
    src: TensorLike,
    weights: TensorLike,
    bias: TensorLike | float | None = None,
    *,
    post_ops: Sequence[PostOp] = (),
    out_dtype: Any = None,
    out_layout: str | Layout | None = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    out_sharding: Any = None,
    precision: Any = None,
    implementation: str | None = None,
) -> Any:
    """``[..., M, K] x [..., K, N]``, with NumPy's broadcasting and vector rules.

    Computes ``cast(post_ops(dequantize(src) @ dequantize(weights) + bias) / out_scale + out_zero_point)``.

    Args:
        src: An array or a `Tensor`, in any layout, quantized or not.
        weights: The same; fastest after `prepack`.
        bias: Broadcast against the result.
        post_ops: Up to 32 operations from `jdnn.post`, applied in order.
        out_dtype: By default the promotion of the factors that are floats of 16 bits or more. If neither is, float32
            where there is a scale, an 8- or 4-bit float, a float bias or a post-op, and else int32.
        out_layout: The layout of the result.
        out_scale: Divides the result, and becomes its scale.
        out_zero_point: Is then added, and becomes its zero point.
        out_sharding: Under Explicit mesh axes, the sharding of the result's logical axes.
        precision: As in `jnp.matmul`.
        implementation: "xla", "llvm", "triton" or "interpret" forces one, for the backward passes too.

    Returns:
        A `jax.Array`, or a `Tensor` if `out_layout`, `out_scale` or `out_zero_point` is given.
    """
    x, w = product.as_factors(src=src, weights=weights)
    return product.forward(
        "matmul",
        _dims(x.shape, w.shape),
        x,
        w,
        bias,
        post_ops=post_ops,
        out_dtype=out_dtype,
        out_layout=out_layout,
        out_scale=out_scale,
        out_zero_point=out_zero_point,
        out_sharding=out_sharding,
        precision=precision,
        implementation=implementation,
    )


Tensor.__matmul__ = lambda self, other: matmul(self, other)  # type: ignore[method-assign]
Tensor.__rmatmul__ = lambda self, other: matmul(other, self)  # type: ignore[method-assign]


def _dims(src: Shape, weights: Shape) -> tuple[Dims, Dims, Dims]:
    for name, shape in (("src", src), ("weights", weights)):
        if not shape:
            raise ValueError(f"{name} must have at least one axis, got a scalar")
    if (k := weights[-2:][0]) != src[-1]:
        raise ValueError(
            f"weights must have K = {src[-1]} rows to match src of shape {src}, got {k} in shape {weights}"
        )
    rank = max(len(src), len(weights), 2) - 2
    src_batch: list[int | None] = [*range(rank - len(src[:-2]), rank)]
    weights_batch: list[int | None] = [*range(rank - len(weights[:-2]), rank)]
    for i, (a, b) in enumerate(zip(src[:-2][::-1], weights[:-2][::-1], strict=False), start=1):
        if a != b and 1 not in (a, b):
            raise ValueError(f"the batch axes of src and weights must broadcast, got shapes {src} and {weights}")
        if a != b:
            (src_batch if a == 1 else weights_batch)[-i] = None
    m = (rank + 1,) if len(src) > 1 else ()
    n = (rank + 1 + len(m),) if len(weights) > 1 else ()
    return (*src_batch, *m, rank), (*weights_batch, rank, *n), (*range(rank), *m, *n)
