"""`accelerate`: any JAX function, with its products on jdnn's kernels."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jdnn.compiler import state
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.pipeline import PASSES
from jdnn.compiler.storage import Storage
from jdnn.core import meshes, private
from jdnn.primitives import sharding
from jdnn.primitives.storage_gradients import without_storage_gradient
from jdnn.tensor import Tensor

is_enclosed = contextvars.ContextVar("is_enclosed", default=False)
"""Whether the code that runs is being traced for the compiler."""


class Accelerated:
    """A function for which `accelerate` has nothing left to do."""


def accelerate(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with its products on jdnn's kernels and the elementwise work after each fused into it.

    The result takes the arguments of `fn`, in which a `Tensor` may stand for any array; `convert` makes those. What
    `fn` changes in its arguments, such as an NNX model's statistics, changes in the caller's. Arguments and results
    that are no arrays pass through. `explain` shows what was done.

    If `fn` is jitted, so is the result, with the same options. Otherwise each call traces `fn`: see `jit`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    if isinstance(fn, Accelerated):
        return fn
    if (jitted := private.rejitted(fn, accelerate)) is not None:
        return jitted
    return functools.wraps(fn, updated=())(lambda *args, **kwargs: call(fn, args, kwargs))


def call(fn: Any, args: Any, kwargs: Any, *, returns_tensors: bool = False, only_for_tensors: bool = False) -> Any:
    """One accelerated call.

    Args:
        returns_tensors: Whether a `Tensor` that `fn` returns as it came stays one.
        only_for_tensors: Whether `fn` is called as it is unless there is a `Tensor` among the arguments.
    """
    holds_tensors = any(map(is_tensor, jax.tree.leaves(fn, is_leaf=is_tensor)))
    arguments = args, kwargs, fn if holds_tensors else None
    paths = jax.tree.leaves_with_path(arguments, is_leaf=is_tensor)
    names = {id(x): dotted(path[1:]) for path, x in reversed(paths) if is_tensor(x)}
    if only_for_tensors and not names:
        return fn(*args, **kwargs)

    def called(arguments: Any) -> Any:
        return (arguments[2] if holds_tensors else fn)(*arguments[0], **arguments[1])

    def transform(fn: Callable[[Sequence[Any]], Any], leaves: Sequence[Any]) -> Any:
        stored = [Storage.of(without_storage_gradient(x), names.get(id(x), "")) if is_tensor(x) else x for x in leaves]
        return compiled_call(Compiler(PASSES), fn, stored, returns_tensors)

    return state.keeping_changes(transform, called, arguments)


def dotted(keys: Sequence[Any]) -> str:
    """A pytree's key path as `overrides` spells it: ``blocks.0.up``."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")


def is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def is_array(x: Any) -> bool:
    """Python's numbers are none, nor are NumPy's strings and objects."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biufc" or (x.dtype.kind == "V" and x.dtype.isbuiltin == 2)
    return isinstance(x, jax.Array | Storage)


def compiled_call(
    compiler: Compiler, fn: Callable[[Sequence[Any]], Any], leaves: Sequence[Any], returns_tensors: bool = False
) -> Any:
    """``fn(leaves)``, where some leaves are arrays or a `Storage`, and some are anything else."""
    arrays = {i: x for i, x in enumerate(leaves) if is_array(x) and not isinstance(x, np.generic)}
    if compiler.observer is None and _is_debugging():
        return fn([x.array() if isinstance(x, Storage) else x for x in leaves])
    outline = []

    def traced(arrays: dict[int, Any]) -> dict[int, Any]:
        token = is_enclosed.set(True)
        try:
            results, tree = jax.tree.flatten(fn([arrays.get(i, x) for i, x in enumerate(leaves)]))
        finally:
            is_enclosed.reset(token)
        outline.append(([None if is_array(x) else x for x in results], tree))
        return {i: x for i, x in enumerate(results) if is_array(x)}

    types = {i: _aval(x) for i, x in arrays.items()}
    computed = compiler.function(traced, (types,), (arrays,), results_for=None if returns_tensors else "a result")
    results, tree = outline.pop()
    for i, x in computed.items():
        if isinstance(x, Storage):
            results[i] = x.stored if x.is_whole else x.array()
        else:
            results[i] = x if isinstance(x, jax.Array) else jax.numpy.asarray(x)
    return jax.tree.unflatten(tree, results)


def _is_debugging() -> bool:
    """Whether JAX is to run the function an operation at a time, on real values, as it does to find a NaN."""
    if jax.config.values["jax_disable_jit"]:
        return True
    looks_for_nans = jax.debug_nans.value or jax.debug_infs.value
    return looks_for_nans and not isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)  # as it is in any trace


def _aval(x: Any) -> Any:
    """The type as which the function sees `x`."""
    if not isinstance(x, Storage):
        return x
    data = jax.typeof(x.stored.data)
    spec = meshes.as_spec(sharding.logical_split(x.tensor))
    return data.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=NamedSharding(data.sharding.mesh, spec))
