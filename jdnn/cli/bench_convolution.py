"""What `jdnn bench` needs of a convolution: its passes, the same in plain JAX, and in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdnn
from jdnn.cli.layers import ConvolutionLayer, meeting
from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.tensor import Tensor, real_values

_ROLES = ("src", "weights", "dst")


def function(layer: ConvolutionLayer, result: str) -> Callable[..., Any]:
    """The pass that gives the array with the role `result`, from the two others."""
    if result == "dst":
        return functools.partial(jdnn.convolution, **layer.options)
    if result == "src":
        return functools.partial(jdnn.convolution_backward_data, src_shape=layer.src, **layer.options)

    def diff_weights(src: Tensor, diff_dst: Tensor, **options: Any) -> Any:
        options |= layer.options
        return jdnn.convolution_backward_weights(src, diff_dst, layer.weights, with_bias=False, **options).diff_weights

    return diff_weights


def exact(layer: ConvolutionLayer, result: str, factors: dict[str, Tensor]) -> np.ndarray:
    """In float64, as one product for each tap."""
    arrays = {role: np.asarray(jdnn.dequantize(t), np.float64) for role, t in factors.items()}
    arrays[result] = np.zeros(getattr(layer, result))
    letters = {"src": "ngi...", "weights": "goi", "dst": "ngo..."}
    subscripts = f"{','.join(letters[role] for role in factors)}->{letters[result]}"
    subscripts = subscripts.replace("...", "xyz"[: len(layer.windows)])
    for role, x in arrays.items():
        axis = int(role != "weights")
        arrays[role] = x.reshape(*x.shape[:axis], layer.groups, -1, *x.shape[axis + 1 :])
    for taps in np.ndindex(layer.weights[2:]):
        inputs, outputs = meeting(layer.windows, taps, layer.src[2:])
        places = {"src": inputs, "weights": (..., *taps), "dst": outputs}
        arrays[result][places[result]] += np.einsum(subscripts, *(arrays[r][places[r]] for r in factors), optimize=True)
    return arrays[result].reshape(getattr(layer, result))


def plain_forms(
    layer: ConvolutionLayer, result: str, factors: dict[str, Tensor], dtype: DType
) -> dict[str, Callable[[], Any]]:
    """`jax.lax.conv_general_dilated` or its transpose, with channels last, on values dequantized beforehand."""
    spatial, options = range(2, len(layer.src)), layer.options
    orders = {"src": (0, *spatial, 1), "weights": (*spatial, 1, 0), "dst": (0, *spatial, 1)}
    numbers = lax.ConvDimensionNumbers(*(tuple(np.argsort(orders[role]).tolist()) for role in _ROLES))
    floating = next((t.dtype for t in factors.values() if t.dtype in dtypes.FLOATS), dtypes.F32)
    placing = options["strides"], options["padding"], None, options["dilation"], numbers, layer.groups

    def convolve(arrays: dict[str, jax.Array]) -> jax.Array:
        return lax.conv_general_dilated(arrays["src"], arrays["weights"], *placing)

    def run(arrays: dict[str, jax.Array]) -> jax.Array:
        if result == "dst":
            return dtypes.cast(convolve(arrays), dtype)
        origin = jnp.zeros(getattr(layer, result), floating).transpose(orders[result])
        return dtypes.cast(jax.vjp(lambda x: convolve(arrays | {result: x}), origin)[1](arrays["dst"])[0], dtype)

    arrays = {role: real_values(t, floating).transpose(orders[role]) for role, t in factors.items()}
    return {"lax.conv_general_dilated": functools.partial(jax.jit(run), arrays)}
