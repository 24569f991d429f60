"""`accelerate`: any JAX function, with its products on jdnn's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jdnn.core import meshes
from jdnn.primitives import sharding
from jdnn.primitives.storage_gradients import without_storage_gradient
from jdnn.rewrite import (  # noqa: F401  (they register)
    attention_rules,
    control_rules,
    convolution_rules,
    derivative_rules,
    pooling_rules,
    product_rules,
    ragged_rules,
    region_rules,
    view_rules,
)
from jdnn.rewrite.interpreter import Interpreter
from jdnn.rewrite.recipes import dotted
from jdnn.rewrite.views import View
from jdnn.tensor import Tensor


def accelerate(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with its products on jdnn's kernels and the elementwise work after each fused into it.

    The result takes the arguments of `fn`, in which a `Tensor` may stand for any array; `convert` makes those. `fn` is
    traced with ordinary arrays at each call, so wrap the result in `jax.jit`. Arguments and results that are no arrays
    pass through. `explain` shows what was done.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        paths, tree = jax.tree.flatten_with_path((args, kwargs), is_leaf=is_tensor)
        leaves = [View.of(without_storage_gradient(x), dotted(path[1:])) if is_tensor(x) else x for path, x in paths]

        def call(leaves: Sequence[Any]) -> Any:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            return fn(*args, **kwargs)

        return rewritten(Interpreter(), call, leaves)

    return accelerated


def is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def is_array(x: Any) -> bool:
    """Whether `x` is traced. Python's numbers are not, nor are NumPy's strings and objects."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biufc" or (x.dtype.kind == "V" and x.dtype.isbuiltin == 2)
    return isinstance(x, jax.Array | View)


def rewritten(run: Interpreter, fn: Callable[[Sequence[Any]], Any], leaves: Sequence[Any]) -> Any:
    """``fn(leaves)``, where some leaves are arrays or views, and some are anything else."""
    arrays = {i: x for i, x in enumerate(leaves) if is_array(x)}
    outline = []

    def traced(arrays: dict[int, Any]) -> dict[int, Any]:
        results, tree = jax.tree.flatten(fn([arrays.get(i, x) for i, x in enumerate(leaves)]))
        outline.append(([None if is_array(x) else x for x in results], tree))
        return {i: x for i, x in enumerate(results) if is_array(x)}

    computed = run.function(traced, ({i: _aval(x) for i, x in arrays.items()},), (arrays,))
    results, tree = outline.pop()
    for i, x in computed.items():
        x = run.as_array(x, "a result")
        results[i] = x if isinstance(x, jax.Array) else jax.numpy.asarray(x)
    return jax.tree.unflatten(tree, results)


def _aval(x: Any) -> Any:
    """The type as which the function sees `x`."""
    if not isinstance(x, View):
        return x
    data = jax.typeof(x.stored.data)
    spec = meshes.as_spec(sharding.logical_split(x.tensor))
    return data.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=NamedSharding(data.sharding.mesh, spec))
