"""`convert`'s calibration: runs the function on the batches, and then rounds each matrix anew for what it met."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jdnn import layouts
from jdnn.core import storage
from jdnn.core.progress import progress
from jdnn.rewrite.accelerate import is_array, is_tensor, rewritten
from jdnn.rewrite.interpreter import Interpreter
from jdnn.rewrite.moments import Moments
from jdnn.rewrite.rounding import Grid, rounded
from jdnn.rewrite.views import View
from jdnn.tensor import Tensor, logical_values


def check_batches(batches: Any, params: Sequence[Any]) -> None:
    """What can be said before the first batch is drawn. `params` are the leaves."""
    if is_array(batches) or isinstance(batches, str | bytes | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"calibration must be an iterable of tuples like example_args, got {type(batches).__name__}")
    if any(isinstance(x, jax.core.Tracer) for x in (*jax.tree.leaves(params), jax.lax.iota(np.int32, 1))):
        raise TypeError("calibration runs fn, so convert must be called outside `jax.jit` and other transformations")


def measure(
    fn: Callable[..., Any], params: Any, moments: Mapping[int, Moments], batches: Iterable[Any], arity: int
) -> None:
    """Adds each batch to the `moments` of the arrays of `params`, which are by identity. Each shape compiles once."""
    leaves, tree = jax.tree.flatten(params, is_leaf=is_tensor)
    first = {id(x): i for i, x in reversed(list(enumerate(leaves)))}
    arrays = {i: jax.device_put(leaves[i]) for i in first.values() if _is_traced(leaves[i])}
    outlines: list[Any] = []  # of the batches: their trees, and the leaves that are no arrays, which need no hash

    def observe(view: View, *arguments: Any) -> None:
        moments[int(view.name or "")].observe(view, *arguments)

    @functools.partial(jax.jit, static_argnums=0)
    def run(outline: int, arrays: dict[int, Any], given: dict[int, Any]) -> None:
        batch_tree, others = outlines[outline]
        own = [_seen(arrays.get(first[id(x)], x), str(id(x)) * (id(x) in moments)) for x in leaves]

        def call(values: Sequence[Any]) -> Any:  # XLA drops what only the result needs
            return fn(jax.tree.unflatten(tree, values[: len(own)]), *jax.tree.unflatten(batch_tree, values[len(own) :]))

        values = [*own, *(_seen(given.get(i, x), "") for i, x in enumerate(others))]
        rewritten(Interpreter(fuses=False, uses=[], observer=observe), call, values)

    number = -1
    for number, batch in enumerate(progress(batches, "calibrating", unit="batch")):
        values, batch_tree = jax.tree.flatten(_as_batch(batch, number, arity), is_leaf=is_tensor)
        if (outline := (batch_tree, [None if _is_traced(x) else x for x in values])) not in outlines:
            outlines.append(outline)
        try:
            run(outlines.index(outline), arrays, {i: x for i, x in enumerate(values) if _is_traced(x)})
            jax.effects_barrier()
        except Exception as error:
            error.add_note(f"fn was given batch {number} of calibration")
            raise
        for own in moments.values():
            own.flush()
        if broken := next((m for m in moments.values() if not m.is_finite), None):
            needed = "calibration must give each product inputs whose squares are finite in float32"
            raise ValueError(f"{needed}, and batch {number} gives {broken.path!r} a NaN, an infinity or a huge value")
    if number < 0:
        raise ValueError("calibration must have a batch, got none: an iterator can be used only once")


def _is_traced(x: Any) -> bool:
    return is_array(x) or is_tensor(x)


def _seen(x: Any, name: str) -> Any:
    """`x` as the interpreter takes it. What has a `name` is observed."""
    return View.of(x, name) if name or is_tensor(x) else x


def _as_batch(batch: Any, number: int, arity: int) -> tuple[Any, ...]:
    name = f"batch {number} of calibration"
    if not isinstance(batch, tuple | list):
        raise TypeError(f"{name} must be a tuple like example_args, got {type(batch).__name__}: write `(x,)` for one")
    if len(batch) != arity:
        raise ValueError(f"{name} must have as many arguments as example_args, {arity}, got {len(batch)}")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(batch)):
        raise TypeError(f"{name} must hold values, got a ShapeDtypeStruct")
    return tuple(batch)


def refined(x: Any, t: Tensor, moments: Moments, symmetric: bool, advance: Callable[[int], Any]) -> Tensor:
    """`t`, the plain rounding of `x`, with other codes and scales for each matrix that has met data.

    It uses `moments` up, and calls `advance` with the size of each matrix.
    """
    use, groups, (_, scale, _) = moments.use, t.groups[0], t.leaves
    order = (*moments.stack, *use.contracted, *use.outputs)
    stack, k, n = ([x.shape[a] for a in axes] for axes in (moments.stack, use.contracted, use.outputs))
    counts = [storage.group_counts(x.shape, groups)[a] for a in use.contracted]
    spans = [length if count == 1 else groups[a] for a, length, count in zip(use.contracted, k, counts, strict=True)]
    numbers = np.ravel_multi_index([i.ravel() // span for i, span in zip(np.indices(k), spans, strict=True)], counts)
    grid = Grid(t.dtype, symmetric, scale.dtype, t.logical_dtype)

    source, results = np.asarray(x), jax.tree.map(np.array, (logical_values(t), t.scale, t.zero_point))
    while moments.sums:
        number, sums = moments.take()
        index = np.unravel_index(number, stack)
        matrix = source.transpose(order)[index].reshape(math.prod(k), math.prod(n))
        for result, part in zip(*map(jax.tree.leaves, (results, rounded(matrix, sums, numbers, grid))), strict=True):
            place = result.transpose(order)[index]
            place[...] = part.reshape(place.shape)
        advance(matrix.size)
    return jax.tree.map(
        lambda new, old: jax.device_put(new, old.sharding) if old.committed else new, _like(t, results), t
    )


def _like(t: Tensor, logical: Sequence[Any]) -> Tensor:
    """Logical codes, scales and zero points in the format of `t`."""
    codes, *per_group = jax.device_put(logical)
    groupings = zip(per_group, (t.format.scale, t.format.zero_point), strict=True)
    leaves = (grouping and layouts.pack(x, grouping.order.with_rank(t.ndim)) for x, grouping in groupings)
    return Tensor(jax.jit(storage.store, static_argnums=(1, 2))(codes, t.layout, t.dtype), *leaves, format=t.format)
