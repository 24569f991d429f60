"""`convert`'s calibration: runs the function on the batches, and requantizes each matrix from its recorded inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn import layouts
from jdnn.compiler.accelerate import compiled_call, is_array, is_tensor
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.observing import Observer, ProductInputs
from jdnn.compiler.pipeline import PASSES
from jdnn.compiler.storage import Storage
from jdnn.conversion.calls import Call, is_traced, is_under_a_trace
from jdnn.conversion.measure import random_signs
from jdnn.conversion.moments import Moments, RowCounts
from jdnn.conversion.replay import Replay
from jdnn.conversion.rounding import Grid, rounded
from jdnn.core import buffers, dtypes, storage
from jdnn.core.progress import progress
from jdnn.tensor import Tensor, logical_values

_FIRST_BATCHES, _FIRST_ROWS, _GRADIENT_PERIOD = 8, 4096, 4
"""After so many batches and rows, only one batch in so many runs backward. The rows of the others count alike."""
_MOST_IDLE = 0.1
"""If a greater share of the rows has no effect on the results, as padding has none, every batch runs backward."""


def check_batches(batches: Any, params: Sequence[Any]) -> None:
    """What can be said before the first batch is drawn. `params` are the leaves."""
    if is_array(batches) or isinstance(batches, str | bytes | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"calibration must be an iterable of tuples like example_args, got {type(batches).__name__}")
    if is_under_a_trace(params):
        raise TypeError("calibration runs fn, so convert must be called outside `jax.jit` and other transformations")


def measure(example: Call, moments: Mapping[int, Moments], batches: Iterable[Any]) -> None:
    """Adds each batch to the `moments` of the arrays of `params`, which are by identity. Each shape compiles once."""
    params, args, kwargs = example.arguments(example.leaves)
    leaves, tree = jax.tree.flatten(params, is_leaf=is_tensor)
    first = {id(x): i for i, x in reversed(list(enumerate(leaves)))}
    arrays = {i: jax.device_put(leaves[i], may_alias=True) for i in first.values() if is_traced(leaves[i])}

    def results(outline: Any, observer: Any, taps: bool, arrays: dict[int, Any], given: dict[int, Any]) -> Any:
        batch_tree, others = outline
        own = [_seen(arrays.get(first[id(x)], x), str(id(x)) * (id(x) in moments)) for x in leaves]

        def call(values: Sequence[Any]) -> Any:
            params, arguments = (
                jax.tree.unflatten(tree, values[: len(own)]),
                jax.tree.unflatten(batch_tree, values[len(own) :]),
            )
            observed = [value for value, x in zip(values, leaves, strict=False) if id(x) in moments]
            program, rest = Call.of(example.fn, params, *arguments).program(list(map(id, observed)))
            return Replay(is_differentiated=taps, is_exact=True).run(program, [*observed, *rest], None)[1]

        def observe(product: ProductInputs, result: jax.Array) -> jax.Array:
            return observer(moments[int(product.weights.name or "")], product, result)

        values = [*own, *(_seen(given.get(i, x), "") for i, x in enumerate(others))]
        return compiled_call(Compiler(PASSES, fuses=False, observer=Observer([], observe, taps)), call, values)

    known: list[tuple[Any, _Passes]] = []  # by outline, whose leaves need no hash
    number = -1
    for number, batch in enumerate(progress(batches, "calibrating", unit="batch")):
        values, batch_tree = jax.tree.flatten(_as_batch(batch, number, len(args), kwargs), is_leaf=is_tensor)
        given = {i: x for i, x in enumerate(values) if is_traced(x)}
        outline = batch_tree, [None if is_traced(x) else x for x in values]
        kind = outline, jax.tree.map(lambda x: (x.shape, x.dtype), given)
        try:
            if not (passes := next((passes for other, passes in known if other == kind), None)):
                passes = _Passes(functools.partial(results, outline), {*moments.values()}, number, arrays, given)
                known.append((kind, passes))
            passes(number, arrays, given)
        except Exception as error:
            error.add_note(f"fn was given batch {number} of calibration")
            raise
        for own in moments.values():
            own.flush()
        if broken := next((m for m in moments.values() if not m.inputs.is_finite), None):
            needed = "calibration must give each product inputs whose squares are finite in float32"
            raise ValueError(f"{needed}, and batch {number} gives {broken.path!r} a NaN, an infinity or a huge value")
    if number < 0:
        raise ValueError("calibration must have a batch, got none: an iterator can be used only once")


class _Passes:
    """What runs on batches of one shape: a backward pass, and a plain one for the weights that no gradient reaches."""

    def __init__(self, results: Callable[..., Any], wanted: set[Moments], *arguments: Any) -> None:
        self._results, self._wanted, self._reached = results, wanted, set[Moments]()
        self._runs, self._counts = 0, RowCounts.zeros()
        self._backward = jax.jit(self._differentiated)
        self._forward = jax.jit(self._plain, static_argnums=0)
        try:
            self._backward.trace(*arguments)
        except Exception:  # JAX has no one error for what it cannot differentiate. A fault of `fn` comes again
            self._reached.clear()

    def _differentiated(self, seed: int, *inputs: Any) -> RowCounts:
        def probed(source: RowCounts) -> jax.Array:
            results = self._results(lambda own, *rest: own.tapped(*rest, source, self._reached), True, *inputs)
            return _probe(results, seed)

        return jax.grad(probed)(RowCounts.zeros())

    def _plain(self, sums_all: bool, *inputs: Any) -> jax.Array:
        def observe(own: Moments, product: ProductInputs, result: jax.Array) -> jax.Array:
            if sums_all or own not in self._reached:
                own.observe(product)
            return result

        self._results(observe, False, *inputs)  # XLA drops what only the results need
        return jnp.zeros(())  # to wait for

    def _needs_gradient(self) -> bool:
        """After enough rows most batches do without, unless it tells padding from data."""
        products, rows, idle = self._counts
        is_learning = self._runs < _FIRST_BATCHES or self._runs * rows < _FIRST_ROWS * products
        return is_learning or idle > _MOST_IDLE * rows or self._runs % _GRADIENT_PERIOD == 0

    def __call__(self, seed: int, *inputs: Any) -> None:
        has_gradient = bool(self._reached) and self._needs_gradient()
        if has_gradient:
            self._counts = jax.tree.map(np.add, self._counts, jax.device_get(self._backward(seed, *inputs)))
        if not has_gradient or self._reached != self._wanted:
            self._forward(not has_gradient, *inputs).block_until_ready()
        jax.effects_barrier()
        self._runs += 1


def _probe(results: Any, seed: int) -> jax.Array:
    """A sum of the results with random signs, whose gradient has on average the moments of their squared error.

    Each array counts by its relative error.
    """
    total = jnp.zeros((), np.float32)
    for i, x in enumerate(jax.tree.leaves(results)):
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating):
            x = jnp.where(jnp.isfinite(x), x, 0).astype(np.float32)
            signs = random_signs(x.shape, seed * 1021 + i)
            norm = jax.lax.stop_gradient(jnp.sqrt(jnp.square(x).sum()))
            total += (x * signs).sum() / jnp.where(norm > 0, norm, 1.0)
    return total


def _seen(x: Any, name: str) -> Any:
    """`x` as the compiler takes it. What has a `name` is observed."""
    return Storage.of(x, name) if name or is_tensor(x) else x


def _as_batch(batch: Any, number: int, arity: int, keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Its positional arguments and its keyword arguments."""
    name = f"batch {number} of calibration"
    if not isinstance(batch, tuple | list):
        raise TypeError(f"{name} must be a tuple like example_args, got {type(batch).__name__}: write `(x,)` for one")
    if keywords and len(batch) == arity + 1 and isinstance(batch[-1], Mapping):
        batch, keywords = batch[:-1], {**keywords, **batch[-1]}
    if len(batch) != arity:
        raise ValueError(f"{name} must have as many arguments as example_args, {arity}, got {len(batch)}")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((batch, keywords))):
        raise TypeError(f"{name} must hold values, got a ShapeDtypeStruct")
    return tuple(batch), keywords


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

    codes = buffers.aligned(t.shape, dtypes.carrier(t.dtype))
    if len(moments.inputs.strips) < math.prod(stack):
        codes[...] = logical_values(t)
    source, results = np.asarray(x), (codes, *jax.tree.map(np.array, (t.scale, t.zero_point)))
    for number in list(moments.inputs.strips):
        inputs, outputs = moments.take(number)
        index = np.unravel_index(number, stack)
        matrix = source.transpose(order)[index].reshape(math.prod(k), math.prod(n))
        parts = rounded(matrix, inputs, numbers, grid, outputs)
        for result, part in zip(*map(jax.tree.leaves, (results, parts)), strict=True):
            place = result.transpose(order)[index]
            place[...] = part.reshape(place.shape)
        advance(matrix.size)
    return jax.tree.map(
        lambda new, old: jax.device_put(new, old.sharding) if old.committed else new, _like(t, results), t
    )


def _like(t: Tensor, logical: Sequence[Any]) -> Tensor:
    """Logical codes, scales and zero points in the format of `t`."""
    codes, *per_group = jax.device_put(logical, may_alias=True)
    groupings = zip(per_group, (t.format.scale, t.format.zero_point), strict=True)
    leaves = (grouping and layouts.pack(x, grouping.order.with_rank(t.ndim)) for x, grouping in groupings)
    return Tensor(jax.jit(storage.store, static_argnums=(1, 2))(codes, t.layout, t.dtype), *leaves, format=t.format)
