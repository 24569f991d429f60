"""`convert`: the weights among any function's parameters, found by tracing it, as `Tensor`s."""

from __future__ import annotations

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jdnn.compiler.accelerate import compiled_call, dotted, is_array, is_tensor
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.observing import Observer, Use
from jdnn.compiler.pipeline import PASSES
from jdnn.compiler.storage import Storage
from jdnn.conversion import recipes
from jdnn.conversion.calibration import check_batches, measure, progress, refined
from jdnn.conversion.moments import Moments
from jdnn.conversion.packing import packed
from jdnn.conversion.recipes import Recipe
from jdnn.core import dtypes


@dataclass(frozen=True)
class Leaf:
    """What `convert` did with one array.

    Attributes:
        path: As `overrides` spells it.
        dtype: The stored type afterwards.
        before, after: Its bytes. An array that lies at several paths counts at the first.
        converted: Whether it became a `Tensor`.
        note: Why it was left; or else what, beside products and look-ups, will need its values, and what
            calibration did not reach.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    before: int
    after: int
    converted: bool
    note: str


class Report(tuple[Leaf, ...]):
    """A `Leaf` for each array of the parameters. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("path", "array", "bytes", "after", "")]
        for leaf in self:
            note = leaf.note if leaf.converted else f"left: {leaf.note}"
            rows.append((leaf.path, f"{leaf.dtype}{list(leaf.shape)}", f"{leaf.before:,}", f"{leaf.after:,}", note))
        before, after = sum(leaf.before for leaf in self), sum(leaf.after for leaf in self)
        rows.append(
            (f"{sum(leaf.converted for leaf in self)} of {len(self)} converted", "", f"{before:,}", f"{after:,}", "")
        )
        a, b, c, d = (max(len(row[column]) for row in rows) for column in range(4))
        return "\n".join(f"{p:{a}}  {t:{b}}  {x:>{c}}  {y:>{d}}  {note}".rstrip() for p, t, x, y, note in rows)


def convert(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    dtype: Any = None,
    group_size: int | None = None,
    symmetric: bool = True,
    scale_dtype: Any = None,
    activations: Any = None,
    overrides: Mapping[str, Any] | None = None,
    calibration: Iterable[Sequence[Any]] | None = None,
    platform: str | None = None,
    return_report: bool = False,
) -> Any:
    """`params`, with each array that ``fn(params, *example_args)`` multiplies by turned into a `Tensor`.

    The trace tells which axes are summed over, which are outputs and which stack layers. Each `Tensor` has the shape
    of its array, and stands for it in a call of ``accelerate(fn)``. Only `calibration` runs `fn`.

    Args:
        fn: A JAX function of the parameters and the example's arguments.
        params: A pytree. An array that lies at several paths is converted once.
        example_args: Arrays, `jax.ShapeDtypeStruct`s, or anything else that `fn` takes. Their sizes bind nothing.
        dtype: The stored type; by default each array's own. One of 8 or 4 bits quantizes, and freezes the weights.
        group_size, symmetric, scale_dtype, activations, platform: As in `prepack`.
        overrides: From patterns of paths, such as ``"*.head.*"``, to a type, a dict of these options, or None to
            leave the array. The first that matches counts. A table that is only looked up is left unless one does.
        calibration: Tuples like `example_args`, of real data, which are read once. Codes and scales are then chosen to
            keep the results of `fn` on that data, and not the weights themselves.
        return_report: Whether to return ``(params, report)``, with a row for each array.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    if not isinstance(return_report, bool):
        raise TypeError(f"return_report must be True or False, got {return_report!r}")
    dtype = dtype if dtype is None else dtypes.as_dtype(dtype, "dtype", dtypes.FLOATS + dtypes.CODES)
    keyed, tree = jax.tree.flatten_with_path(params, is_leaf=is_tensor)
    paths, leaves = [dotted(path) for path, _ in keyed], [leaf for _, leaf in keyed]
    if odd := [path for path, leaf in zip(paths, leaves, strict=True) if isinstance(leaf, jax.ShapeDtypeStruct)]:
        raise TypeError(f"params must hold arrays, got a ShapeDtypeStruct at {odd[0]!r}: use `jax.eval_shape`")
    if calibration is not None:
        check_batches(calibration, leaves)
    uses = _survey(fn, tree, leaves, example_args)
    roles = {key: role for key, own in uses.items() if (role := _best(own))}

    options = {"group_size": group_size, "symmetric": symmetric, "scale_dtype": scale_dtype, "activations": activations}
    chosen = _recipes(paths, leaves, roles, overrides, dtype, options)
    arrays = {id(leaf): leaf for leaf in leaves}
    tensors = {
        key: jax.block_until_ready(
            packed(
                arrays[key],
                recipe,
                roles[key].contracted,
                roles[key].outputs,
                platform,
                roles[key].channels,
                roles[key].groups,
            )
        )
        for key, recipe in chosen.items()
    }
    shortfalls: dict[int, str] = {}
    if calibration is not None:
        named = {id(leaf): path for path, leaf in zip(paths[::-1], leaves[::-1], strict=True)}
        moments = {
            key: Moments(named[key], t.shape, roles[key], any(_differs(use, roles[key]) for use in uses[key]))
            for key, t in tensors.items()
            if t.is_quantized and roles[key].kind == "product"
        }
        shortfalls = _calibrate(fn, params, len(example_args), calibration, moments, tensors, chosen)
    result = jax.tree.unflatten(tree, [tensors.get(id(leaf), leaf) for leaf in leaves])
    if return_report:
        return result, _report(paths, leaves, tensors, uses, roles, shortfalls)
    if not roles:
        warnings.warn("fn uses no array of params as weights: return_report=True says why", stacklevel=2)
    return result


def _differs(use: Use, role: Use) -> bool:
    return (use.kind, use.contracted) != (role.kind, role.contracted)


def _calibrate(
    fn: Callable[..., Any],
    params: Any,
    arity: int,
    batches: Iterable[Any],
    moments: dict[int, Moments],
    tensors: dict[int, Any],
    chosen: dict[int, Recipe],
) -> dict[int, str]:
    """Replaces those `tensors` that have `moments`. Returns what it could not do, for each."""
    if not moments:
        raise ValueError("calibration needs a weight that is quantized, got none: give a dtype of 8 or 4 bits")
    measure(fn, params, moments, batches, arity)
    shortfalls = {key: why for key, own in moments.items() if (why := own.shortfall())}
    if shortfalls:
        key, more = next(iter(shortfalls)), len(shortfalls) - 1
        others = f"; return_report=True names {more} more" * bool(more)
        warnings.warn(f"{moments[key].path!r} is {shortfalls[key]}{others}", stacklevel=3)
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(params)}
    total = sum(len(own.inputs.totals) * own.size((*own.use.contracted, *own.use.outputs)) for own in moments.values())
    with progress(desc="rounding", total=total, unit="weight", unit_scale=True) as bar:
        for key, own in moments.items():
            tensors[key] = refined(arrays[key], tensors[key], own, chosen[key].symmetric, bar.update)
    return shortfalls


def _is_candidate(x: Any) -> bool:
    return is_array(x) and _dtype(x) in dtypes.FLOATS and x.ndim >= 2 and x.size > 0


def _dtype(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)


def _survey(fn: Callable[..., Any], tree: Any, leaves: Sequence[Any], example_args: Any) -> dict[int, list[Use]]:
    """The uses of each array, by its identity: it is traced as a `Tensor`, whose fate the compiler records."""
    others, others_tree = jax.tree.flatten(example_args, is_leaf=is_tensor)
    everything, observer = [*leaves, *others], Observer()
    traced = {
        i: x for i, x in enumerate(everything) if is_array(x) or is_tensor(x) or isinstance(x, jax.ShapeDtypeStruct)
    }

    def call(values: Sequence[Any]) -> Any:
        return fn(
            jax.tree.unflatten(tree, values[: len(leaves)]), *jax.tree.unflatten(others_tree, values[len(leaves) :])
        )

    def trace(traced: dict[int, Any]) -> None:
        values = [traced.get(i, x) for i, x in enumerate(everything)]
        for i, x in enumerate(values):
            if is_tensor(x) or (i < len(leaves) and _is_candidate(leaves[i])):
                values[i] = Storage.of(x, "" if is_tensor(x) else str(id(leaves[i])))
        compiled_call(Compiler(PASSES, fuses=False, observer=observer), call, values)

    jax.eval_shape(trace, traced)
    uses = defaultdict(list)
    for use in observer.uses:
        uses[int(use.name)].append(use)
    return uses


def _best(uses: Sequence[Use]) -> Use | None:
    """The use to lay an array out for: of the products that treat its axes alike, those with the most work."""
    usable = [use for use in uses if use.contracted and use.outputs]
    work: Counter[Any] = Counter()
    for use in usable:
        work[use.contracted, use.outputs] += use.work
    return max(usable, key=lambda use: (use.kind == "product", work[use.contracted, use.outputs]), default=None)


def _recipes(
    paths: Sequence[str], leaves: Sequence[Any], roles: dict[int, Use], overrides: Any, dtype: Any, options: Any
) -> dict[int, Recipe]:
    weights = [(path, leaf) for path, leaf in zip(paths, leaves, strict=True) if id(leaf) in roles]
    kinds = {key: "linear" if use.kind == "product" else "embedding" for key, use in roles.items()}
    held = [recipes.Use(path, id(leaf), kinds[id(leaf)]) for path, leaf in weights]
    if not held and overrides:
        raise ValueError(f"each pattern in overrides must match a weight, and there is none, got {overrides!r}")
    wanted = {id(leaf): np.dtype(_dtype(leaf)) if dtype is None else dtype for _, leaf in weights}
    resolve = functools.partial(recipes.recipes, held, overrides, dtype is None, **options)
    by_default = {own: resolve(dtype=own) for own in set(wanted.values())}
    return {key: by_default[own][key] for key, own in wanted.items() if key in by_default[own]}


def _report(
    paths: Sequence[str],
    leaves: Sequence[Any],
    tensors: dict[int, Any],
    uses: Any,
    roles: dict[int, Use],
    shortfalls: dict[int, str],
) -> Report:
    rows: list[Leaf] = []
    first: dict[int, str] = {}
    for path, leaf in zip(paths, leaves, strict=True):
        if not (is_array(leaf) or is_tensor(leaf)):
            continue
        key, new = id(leaf), tensors.get(id(leaf), leaf)
        others = "; ".join(dict.fromkeys(use.kind for use in uses[key] if use.kind not in ("product", "look-up")))
        if key in first:
            sizes, note = (0, 0), f"tied to {first[key]}"
        elif key in tensors:
            notes = (f"unpacked for {others}" * bool(others), shortfalls.get(key))
            sizes, note = (_bytes(leaf), new.nbytes), "; ".join(filter(None, notes))
        else:
            sizes, note = (_bytes(leaf),) * 2, _why_left(leaf, roles.get(key), uses[key], others)
        first.setdefault(key, path)
        rows.append(Leaf(path, tuple(leaf.shape), str(new.dtype), *sizes, key in tensors, note))
    return Report(rows)


def _bytes(x: Any) -> int:
    return x.nbytes if is_tensor(x) else x.size * x.dtype.itemsize


def _why_left(leaf: Any, role: Use | None, uses: Sequence[Use], others: str) -> str:
    if is_tensor(leaf):
        return "it is a Tensor already"
    if not _is_candidate(leaf):
        return "it is no matrix" if _dtype(leaf) in dtypes.FLOATS else f"its type is not {dtypes.names(dtypes.FLOATS)}"
    if role is not None:
        return "overrides says so" if role.kind == "product" else "it is only looked up, and overrides gives no type"
    if others:
        return f"it goes to {others}"
    return "it acts as a vector" if uses else "fn does not use it"
