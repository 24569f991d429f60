"""`convert`: the weights among any function's parameters, found by tracing it, as `Tensor`s."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jdnn.compiler.accelerate import compiled_call, dotted, is_array, is_tensor
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.observing import Observer, Use
from jdnn.compiler.pipeline import PASSES
from jdnn.compiler.storage import Storage
from jdnn.conversion import headroom, ranges, recipes, smoothing, stand_ins, static
from jdnn.conversion.calibration import check_batches, measure, progress, refined, with_batch
from jdnn.conversion.calls import Call
from jdnn.conversion.checking import Outcome, Pack, as_max_error, checked
from jdnn.conversion.moments import Moments
from jdnn.conversion.packing import packed
from jdnn.conversion.recipes import Recipe
from jdnn.conversion.report import Leaf, Report, check_return_report
from jdnn.conversion.unpacking import Unpacked
from jdnn.core import dtypes
from jdnn.formats import STATIC, as_activations
from jdnn.tensor import Tensor, with_ranges


def convert(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    dtype: Any = None,
    group_size: int | None = None,
    symmetric: bool = True,
    scale_dtype: Any = None,
    activations: Any = None,
    overrides: Mapping[str, Any] | None = None,
    max_error: float | None = None,
    calibration: Iterable[Sequence[Any]] | None = None,
    platform: str | None = None,
    return_report: bool = False,
) -> Any:
    """`params`, with each array that ``fn(params, *example_args)`` multiplies by turned into a `Tensor`.

    The trace tells which axes are summed over, which are outputs and which stack layers. Each `Tensor` has the shape
    of its array, and stands for it in a call of ``accelerate(fn)``.

    If it quantizes, and the example has values, it runs `fn` on them and measures what the rounding does to the
    results. Arrays that do far more harm than their type should get finer groups, float activations or a wider type.

    Args:
        fn: A JAX function of the parameters and the example's arguments.
        params: A pytree. An array that lies at several paths is converted once. A `Tensor` of floats counts as its
            array, if the options give it a type or `activations`.
        example_args: Arrays, `jax.ShapeDtypeStruct`s, or anything else that `fn` takes. Their sizes bind nothing.
        example_kwargs: The same, for keyword arguments.
        dtype: The stored type; by default each array's own. One of 8 or 4 bits quantizes, and freezes the weights.
        group_size: As in `prepack`, but 32 by default for 4-bit types; -1 is the whole axis.
        symmetric, scale_dtype, platform: As in `prepack`.
        activations: As in `prepack`; or "static_int8", whose scales are fixed from the `calibration`, so that each
            kernel writes the codes that the next one reads. Inputs beyond those ranges saturate.
        overrides: From patterns of paths, such as ``"*.head.*"``, to a type, a dict of these options, or None to
            leave the array. The first that matches counts. A table that is only looked up is left unless one does.
        max_error: The greatest error of the results on the example, relative to their spread. It is met with as few
            bytes as can be found. With infinity, nothing is promoted.
        calibration: Tuples like `example_args`, of real data, which are read once. Codes and scales are then chosen to
            keep the results of `fn` on that data, and not the weights themselves. With `example_kwargs`, a tuple
            may end in a dict of keyword arguments that replace them.
        return_report: Whether to return ``(params, report)``, with the error and a row for each array.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    check_return_report(return_report)
    dtype = dtype if dtype is None else dtypes.as_dtype(dtype, "dtype", dtypes.FLOATS + dtypes.OWN_CODES)
    max_error = as_max_error(max_error)
    recipes.check_overrides(overrides)
    given, paths = Call.of(fn, params, example_args, _as_keywords(example_kwargs)), _paths(params)
    is_for_all = dtype is not None or activations is not None
    unpacked = Unpacked.of(
        given, {i for i, path in enumerate(paths) if is_for_all or recipes.is_named(path, overrides)}
    )
    call, leaves = unpacked.call, unpacked.call.params
    if calibration is not None:
        check_batches(calibration, leaves)
    uses, roles = _survey(call)
    options = {"group_size": group_size, "symmetric": symmetric, "scale_dtype": scale_dtype, "activations": activations}
    asked = _recipes(paths, leaves, uses, roles, overrides, dtype, options)
    fixed = {id(x) for path, x in zip(paths, leaves, strict=True) if recipes.is_named(path, overrides)} & asked.keys()
    shortfalls: dict[int, str] = {}
    if any(recipe.activations == STATIC for recipe in asked.values()):
        call, asked, shortfalls, calibration = _with_ranges(call, paths, asked, uses, calibration)
    pack = _packer(call, roles, platform)
    tables = [x for x in leaves if id(x) in asked and _is_table(uses[id(x)]) and calibration is None]
    smoothable = {id(x) for x in tables if smoothing.is_possible(x, uses[id(x)], roles[id(x)])}
    roomy = {key for key, own in asked.items() if isinstance(own, static.Static) and own.dtype == dtypes.S8}
    roomy = {key for key in roomy if headroom.is_useful(platform) and not _is_shared(uses[key], roles[key])}
    outcome = checked(call, roles, asked, fixed, pack, max_error, return_report, smoothable, roomy)

    if calibration is None:
        outcome = replace(outcome, tensors=outcome.tensors or {key: pack(key, own) for key, own in asked.items()})
    else:
        named = {id(leaf): (path, leaf) for path, leaf in zip(paths[::-1], leaves[::-1], strict=True)}
        moments = {
            key: Moments(named[key][0], named[key][1].shape, roles[key], _is_shared(uses[key], roles[key]))
            for key, recipe in outcome.recipes.items()
            if recipe.dtype in dtypes.CODES and roles[key].kind == "product" and not recipe.headroom
        }
        if not any(asked[key].dtype in dtypes.CODES and roles[key].kind == "product" for key in asked):
            raise ValueError("calibration needs a weight that is quantized, got none: give a dtype of 8 or 4 bits")
        tensors, unreached = _calibrated(call, calibration, moments, outcome, pack)
        shortfalls |= unreached
        error = outcome.measure and outcome.measure(tensors)
        if error is None or error <= (max_error or math.inf):
            outcome = replace(outcome, tensors=tensors, error=error)
        else:
            why = f"rounded plainly, as calibration takes the error on the example to {error:.3g}, above max_error"
            shortfalls = dict.fromkeys(moments, why)
            warnings.warn(f"all weights are {why}: give an example like the batches", stacklevel=2)
    result = call.arguments([*unpacked.params(outcome.tensors), *call.example])[0]
    if return_report:
        return result, _report(paths, unpacked, outcome, asked, uses, roles, shortfalls)
    if not roles:
        warnings.warn("fn uses no array of params as weights: return_report=True says why", stacklevel=2)
    return result


def safe_recipes(
    call: Call,
    asked: Mapping[int, Recipe],
    fixed: Collection[int],
    platform: str | None,
    max_error: float | None,
    wants_error: bool,
) -> tuple[Mapping[int, Recipe], Outcome]:
    """What `convert` would make of some recipes, by their arrays' identities, for a caller that packs them itself.

    It gives them with the defaults, and then the outcome of the check, for those arrays that the call uses.
    """
    for recipe in asked.values():
        as_activations(recipe.activations)  # static ones need calibration
    uses, roles = _survey(call)
    used = {key: recipe for key, recipe in asked.items() if key in roles}
    used |= {key: recipes.for_tied_table(used[key]) for key in used.keys() - {*fixed} if _is_table(uses[key])}
    return {**asked, **used}, checked(call, roles, used, fixed, _packer(call, roles, platform), max_error, wants_error)


def _as_keywords(example_kwargs: Any) -> Mapping[str, Any]:
    keywords = {} if example_kwargs is None else example_kwargs
    if not isinstance(keywords, Mapping) or not all(isinstance(name, str) for name in keywords):
        raise TypeError(f"example_kwargs must map names of arguments to values, got {example_kwargs!r:.80}")
    return keywords


def _paths(params: Any) -> list[str]:
    keyed = [(dotted(path), leaf) for path, leaf in jax.tree.leaves_with_path(params, is_leaf=is_tensor)]
    if odd := [path for path, leaf in keyed if isinstance(leaf, jax.ShapeDtypeStruct)]:
        raise TypeError(f"params must hold arrays, got a ShapeDtypeStruct at {odd[0]!r}: use `jax.eval_shape`")
    if not any(is_array(leaf) or is_tensor(leaf) for _, leaf in keyed):
        found = ", ".join(dict.fromkeys(type(leaf).__name__ for _, leaf in keyed))
        raise TypeError(
            f"params must be a pytree that holds arrays, got {f'only leaves of type {found}' if found else 'no leaf'}: "
            "pass the arrays themselves, such as the values of a model's variables"
        )
    return [path for path, _ in keyed]


def _packer(call: Call, roles: Mapping[int, Use], platform: str | None) -> Pack:
    """Packs the array of the parameters that has some identity."""
    arrays = {id(leaf): leaf for leaf in call.params}

    def pack(key: int, recipe: Recipe, factors: np.ndarray | None = None) -> Tensor:
        use = roles[key]
        if isinstance(recipe, static.Static):
            return with_ranges(pack(key, recipe.dynamic), recipe.ranges)
        if recipe.headroom:
            return headroom.rounded_again(pack(key, replace(recipe, headroom=0)), arrays[key], use, recipe.headroom)
        if factors is not None:
            return jax.block_until_ready(smoothing.smoothed(arrays[key], factors, recipe, use, platform))
        return jax.block_until_ready(
            packed(arrays[key], recipe, use.contracted, use.outputs, platform, use.channels, use.groups)
        )

    return pack


def _with_ranges(
    call: Call, paths: Sequence[str], asked: dict[int, Recipe], uses: Any, batches: Any
) -> tuple[Call, dict[int, Recipe], dict[int, str], Any]:
    """Calibrates the static recipes, and says why any is not static after all.

    It also gives the call to check them on, and the batches again if they are still needed: for weights of 4 bits.
    """
    if batches is None:
        raise ValueError(f"calibration must be given for activations={STATIC!r}, got None: pass a few batches of data")
    batches = iter(batches)
    first = list(itertools.islice(batches, 1))
    if first and (call.obstacle() or stand_ins.needed(call.example)):  # a stand-in would have other ranges
        call = with_batch(call, first[0], 0)
    kept = [*first, *batches] if any(recipe.dtype in dtypes.PACKED for recipe in asked.values()) else None
    named = {id(x): path for path, x in zip(paths[::-1], call.params[::-1], strict=True) if id(x) in asked}
    keys = [key for key, recipe in asked.items() if recipe.activations == STATIC]
    sites, histograms = ranges.counted(call, keys, named, kept or itertools.chain(first, batches))
    found, reasons = static.calibrated(asked, uses, sites, histograms)
    if reasons and not any(isinstance(recipe, static.Static) for recipe in found.values()):
        key, why = next(iter(reasons.items()))
        warnings.warn(f"no layer gets activations={STATIC!r}: {named[key] or 'params'!r} is {why}", stacklevel=3)
    return call, found, reasons, kept


def _is_shared(uses: Sequence[Use], role: Use) -> bool:
    return any((use.kind, use.contracted) != (role.kind, role.contracted) for use in uses)


def _calibrated(
    call: Call, batches: Iterable[Any], moments: dict[int, Moments], plain: Outcome, pack: Pack
) -> tuple[dict[int, Tensor], dict[int, str]]:
    """The tensors, with others for those that have `moments`; and what it could not do, for each."""
    chosen, arrays = plain.recipes, {id(leaf): leaf for leaf in call.params}
    tensors = dict(plain.tensors) or _outlines(chosen, arrays, moments, pack)
    measure(call, moments, batches)
    shortfalls = {key: why for key, own in moments.items() if (why := own.shortfall())}
    if shortfalls:
        key, more = next(iter(shortfalls)), len(shortfalls) - 1
        others = f"; return_report=True names {more} more" * bool(more)
        warnings.warn(f"{moments[key].path!r} is {shortfalls[key]}{others}", stacklevel=3)
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    for key in chosen.keys() - plain.tensors.keys():  # an outline will do, unless plain codes or a placement are needed
        if key not in moments or key in shortfalls or has_mesh or getattr(arrays[key], "committed", False):
            tensors[key] = pack(key, chosen[key])
    total = sum(len(own.inputs.strips) * own.size((*own.use.contracted, *own.use.outputs)) for own in moments.values())
    with progress(desc="rounding", total=total, unit="weight", unit_scale=True) as bar:
        for key, own in moments.items():
            tensors[key] = refined(arrays[key], tensors[key], own, chosen[key].symmetric, bar.update)
    return tensors, shortfalls


def _outlines(
    chosen: Mapping[int, Recipe], arrays: Mapping[int, Any], moments: Mapping[int, Moments], pack: Pack
) -> dict[int, Tensor]:
    """The `Tensor`s without their values. A bad option raises here, and not after all the batches."""
    known: dict[Any, Tensor] = {}
    found = {}
    for key, recipe in chosen.items():
        kind = (recipe, arrays[key].shape, arrays[key].dtype, moments[key].use[1:]) if key in moments else key
        if kind not in known:
            known[kind] = jax.eval_shape(functools.partial(pack, key, recipe))
        found[key] = known[kind]
    return found


def _is_candidate(x: Any) -> bool:
    return is_array(x) and _dtype(x) in dtypes.FLOATS and x.ndim >= 2 and x.size > 0


def _dtype(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)


def _survey(call: Call) -> tuple[dict[int, list[Use]], dict[int, Use]]:
    """By the identity of each array, its uses and the one to lay it out for.

    It is traced as a `Tensor`, whose fate the compiler records.
    """
    leaves, everything, observer = call.params, call.leaves, Observer()
    traced = {
        i: x for i, x in enumerate(everything) if is_array(x) or is_tensor(x) or isinstance(x, jax.ShapeDtypeStruct)
    }

    def trace(traced: dict[int, Any]) -> None:
        values = [traced.get(i, x) for i, x in enumerate(everything)]
        for i, x in enumerate(values):
            if is_tensor(x) or (i < len(leaves) and _is_candidate(leaves[i])):
                values[i] = Storage.of(x, "" if is_tensor(x) else str(id(leaves[i])))
        compiled_call(Compiler(PASSES, fuses=False, observer=observer), call, values)

    jax.eval_shape(trace, traced)
    if empty := {i: x for i, x in traced.items() if i >= len(leaves) and 0 in x.shape}:
        # The compiler drops the products of an empty batch. Other sizes may depend on an empty axis, as on a cache's.
        grown = {i: jax.ShapeDtypeStruct([size or 1 for size in x.shape], _dtype(x)) for i, x in empty.items()}
        first, observer = observer, Observer()
        try:
            jax.eval_shape(trace, traced | grown)
        except Exception:
            observer = first
    uses = defaultdict(list)
    for use in observer.uses:
        uses[int(use.name)].append(use)
    return uses, {key: role for key, own in uses.items() if (role := _best(own))}


def _best(uses: Sequence[Use]) -> Use | None:
    """The use to lay an array out for: of the products that treat its axes alike, those with the most work."""
    usable = [use for use in uses if use.contracted and use.outputs]
    work: Counter[Any] = Counter()
    for use in usable:
        work[use.contracted, use.outputs] += use.work
    return max(usable, key=lambda use: (use.kind == "product", work[use.contracted, use.outputs]), default=None)


def _is_table(uses: Sequence[Use]) -> bool:
    return any(use.kind.partition(":")[0] in ("look-up", "gather") for use in uses)


def _recipes(
    paths: Sequence[str],
    leaves: Sequence[Any],
    uses: Any,
    roles: dict[int, Use],
    overrides: Any,
    dtype: Any,
    options: Any,
) -> dict[int, Recipe]:
    weights = [(path, leaf) for path, leaf in zip(paths, leaves, strict=True) if id(leaf) in roles]
    kinds = {key: "linear" if use.kind == "product" else "embedding" for key, use in roles.items()}
    held = [recipes.Use(path, id(leaf), kinds[id(leaf)]) for path, leaf in weights]
    held += [use._replace(kind="embedding") for use in held if use.kind == "linear" and _is_table(uses[use.weights])]
    if not held and overrides:
        raise ValueError(f"each pattern in overrides must match a weight, and there is none, got {overrides!r}")
    wanted = {id(leaf): np.dtype(_dtype(leaf)) if dtype is None else dtype for _, leaf in weights}
    resolve = functools.partial(recipes.recipes, held, overrides, dtype is None, **options)
    by_default = {own: resolve(dtype=own) for own in set(wanted.values())}
    return {key: by_default[own][key] for key, own in wanted.items() if key in by_default[own]}


def _report(
    paths: Sequence[str],
    unpacked: Unpacked,
    outcome: Outcome,
    asked: Mapping[int, Recipe],
    uses: Any,
    roles: dict[int, Use],
    shortfalls: dict[int, str],
) -> Report:
    rows: list[Leaf] = []
    first: dict[int, str] = {}
    tensors = outcome.tensors
    for path, old, leaf in zip(paths, unpacked.given.params, unpacked.call.params, strict=True):
        if not (is_array(leaf) or is_tensor(leaf)):
            continue
        key, new = id(leaf), tensors.get(id(leaf), old)
        buffer = id(leaf.held[0]) if is_tensor(leaf) else key
        others = "; ".join(dict.fromkeys(use.kind for use in uses[key] if use.kind not in ("product", "look-up")))
        if buffer in first:
            sizes, note = (0, 0), f"tied to {first[buffer]}"
        elif key in tensors:
            notes = (f"unpacked for {others}" * bool(others), shortfalls.get(key))
            sizes, note = (_bytes(old), new.nbytes), "; ".join(filter(None, notes))
        else:
            sizes, note = (_bytes(old),) * 2, _why_left(leaf, roles.get(key), uses[key], others)
        row = Leaf(path, tuple(old.shape), str(new.dtype), *sizes, key in tensors, note)
        if first.setdefault(buffer, path) == path and key in tensors:
            recipe = outcome.recipes[key]
            if isinstance(recipe, static.Static):
                row = replace(row, saturated=recipe.saturated)
            if recipe.headroom:
                note = "; ".join(filter(None, [f"headroom {recipe.headroom}", note]))
                row, recipe = replace(row, note=note), replace(recipe, headroom=0)
            row = replace(row, share=outcome.shares.get(key), promoted=str(recipe) * (recipe != asked[key]))
        rows.append(row)
    return Report(rows, outcome.error, outcome.unchecked)


def _bytes(x: Any) -> int:
    return x.nbytes if is_tensor(x) else x.size * x.dtype.itemsize


def _why_left(leaf: Any, role: Use | None, uses: Sequence[Use], others: str) -> str:
    if is_tensor(leaf):
        return "it is quantized already" if leaf.is_quantized else "it is a Tensor already"
    if not _is_candidate(leaf):
        return "it is no matrix" if _dtype(leaf) in dtypes.FLOATS else f"its type is not {dtypes.names(dtypes.FLOATS)}"
    if role is not None:
        return "overrides says so" if role.kind == "product" else "it is only looked up, and overrides gives no type"
    if others:
        return f"it goes to {others}"
    return "it acts as a vector" if uses else "fn does not use it"
