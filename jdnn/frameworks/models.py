"""`convert`, `state` and `restore` for the models of any `Framework`.

The weights of a layer that is one product are prepacked as its matrices; `jdnn.convert` finds and packs all others. A
module that holds any of them becomes an instance of a subclass, whose calls run under `jdnn.accelerate`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jdnn.compiler.storage import is_frozen
from jdnn.conversion.checking import NOTHING_QUANTIZED, Outcome, as_max_error
from jdnn.conversion.recipes import GROUP_SIZE, Use, is_named, recipes
from jdnn.conversion.report import Leaf, Report, check_return_report
from jdnn.conversion.unpacking import is_float_tensor
from jdnn.core import dtypes
from jdnn.formats import Format
from jdnn.frameworks import states
from jdnn.frameworks.conversions import Conversion, standing_for
from jdnn.frameworks.framework import Framework
from jdnn.frameworks.tracer import Tracer
from jdnn.holders.folding import folded, unfolded
from jdnn.holders.wrappers import Packed
from jdnn.ops.quantization import dequantize
from jdnn.tensor import Tensor, unpack


def convert(
    framework: Framework,
    model: Any,
    example_args: Any,
    overrides: Mapping[str, Any] | None,
    platform: str | None,
    max_error: float | None,
    return_report: bool,
    **defaults: Any,
) -> Any:
    if example_args is not None and not isinstance(example_args, tuple | list):
        raise TypeError(f"example_args must be a tuple of the model's arguments, got {type(example_args).__name__}")
    if example_args is not None and not (framework.is_module(model) and callable(model)):
        raise TypeError(f"model must be a module that can be called for example_args, got {type(model).__name__}")
    if (max_error := as_max_error(max_error)) not in (None, math.inf) and example_args is None:
        raise ValueError("max_error needs example_args to measure the error on, got None")
    check_return_report(return_report)
    tracer = Tracer(framework, _with_plain_layers(framework, model), example_args)
    uses = tracer.uses()
    asked = recipes(uses, overrides, **defaults)
    outcome = Outcome(asked, unchecked="there are no example_args" if example_args is None else NOTHING_QUANTIZED)
    if example_args is not None and (max_error or any(own.dtype in dtypes.CODES for own in asked.values())):
        named = {use.weights for use in uses if is_named(use.path, overrides)}
        asked, outcome = tracer.checked(asked, named, platform, max_error, return_report)
    chosen = outcome.recipes

    def converted(keys: list[int], is_abstract: bool) -> dict[int, Tensor]:
        own = {str(key): chosen[key].options for key in keys}
        return tracer.convert(keys, is_abstract, overrides=own, platform=platform) if keys else {}

    weights = {key: tracer.packed(key, recipe, platform) for key, recipe in chosen.items() if key in tracer.matrices}
    weights |= converted([key for key in chosen if key not in weights and chosen[key].dtype in dtypes.CODES], False)
    for key, t in converted([key for key in chosen if key not in weights], True).items():
        data = states.apply(lambda w, t=t: w.astype(t.dtype), tracer.arrays[key])  # type: ignore[misc]
        weights[key] = Tensor(data, format=Format(activations=t.activations))
    result = _with_weights(tracer, weights)
    return (result, _report(uses, tracer.arrays, weights, asked, outcome)) if return_report else result


def refuse_calibration(calibration: Any) -> None:
    if calibration is not None:
        raise TypeError(
            f"calibration must be None here, got {type(calibration).__name__}: call `jdnn.convert(fn, model, x, "
            "dtype=..., calibration=...)` with `fn = lambda model, x: model(x)`, and run the result with `jdnn.jit(fn)`"
        )


def _with_plain_layers(framework: Framework, model: Any) -> Any:
    """With arrays for the `Tensor`s of floats that `load_pretrained` puts into the framework's layers. Ties stay."""
    converted, arrays, values = framework.tensors(model), dict[Any, Any](), {}
    for site in framework.sites(model):
        t = framework.value(site.holder)
        if site.name in converted or not is_float_tensor(t) or not (example := framework.example(site.module)):
            continue
        if site.attribute in example.weights:
            if (view := (id(t.held[0]), t.format)) not in arrays:
                arrays[view] = states.apply(lambda t: unpack(t).astype(t.logical_dtype), t)
            values[site.name] = arrays[view]
    return framework.with_arrays(model, values) if values else model


def _report(
    uses: Sequence[Use], arrays: Mapping[int, Any], weights: Mapping[int, Tensor], asked: Any, outcome: Outcome
) -> Report:
    """A row for the weights of each layer, by the path that `overrides` knows them by."""
    rows: list[Leaf] = []
    first: dict[int, Use] = {}
    for use in (use for use in uses if use.kind != "other"):
        key, x = use.weights, arrays[use.weights]
        t, size = weights.get(key), math.prod(x.shape) * x.dtype.itemsize
        row = Leaf(use.path, tuple(x.shape), str((x if t is None else t).dtype), size, size, t is not None, "")
        if first.setdefault(key, use) is not use:
            row = replace(row, before=0, after=0, note=f"tied to {first[key].path}")
        elif t is None:
            row = replace(row, note=use.obstacle or "it is given no type, or is tied to what cannot be converted")
        else:
            promoted = str(outcome.recipes[key]) * (outcome.recipes[key] != asked[key])
            after = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(t))
            row = replace(row, after=after, share=outcome.shares.get(key), promoted=promoted)
        rows.append(row)
    return Report(rows, outcome.error, outcome.unchecked)


def state(framework: Framework, model: Any) -> dict[str, Any]:
    tensors = framework.tensors(model)
    return {path: tensors.get(path, states.storable(value)) for path, value in framework.arrays(model).items()}


def restore(framework: Framework, model: Any, state: Mapping[str, Any]) -> Any:
    own, tensors = framework.arrays(model), framework.tensors(model)
    states.check_paths(state, own)
    alike, others = {}, {}
    modules = {site.name: site.module for site in framework.sites(model)}
    for path, target in own.items():
        saved = state[path]
        is_packed_there = isinstance(saved, Tensor) and not isinstance(target, Tensor)
        if path in tensors and isinstance(saved, Tensor) and not _is_chosen_anew(model, saved, tensors[path]):
            saved = states.like(saved, tensors[path], f"state[{path!r}]")
            if isinstance(target, Tensor):
                alike[path] = states.in_format_of(saved, target)
            else:
                alike[path] = saved.data
        elif path in tensors or (is_packed_there and modules.get(path) is not None):
            others[path] = saved
        else:
            alike[path] = states.like(saved, target, f"state[{path!r}]")
    model = framework.with_arrays(model, alike)
    return _adopt(framework, model, others) if others else model


def _is_chosen_anew(model: Any, saved: Tensor, own: Tensor) -> bool:
    """Whether the two may differ though `convert` had the same options: by its check or by its default groups."""
    has_default_groups = GROUP_SIZE in (own.groups[0] or ()) and max(saved.groups[0] or (GROUP_SIZE,)) <= 1
    is_checked = getattr(model, "jdnn_conversion", None) is not None
    return (
        (is_checked or has_default_groups) and saved.shape == own.shape and states.outline(saved) != states.outline(own)
    )


def _adopt(framework: Framework, model: Any, state: Mapping[str, Any]) -> Any:
    """Restores the weights that only one of the model and the state has converted, as the state has them."""
    tracer = Tracer(framework, model, None)
    normalized = {framework.identity(site.holder) for site in tracer.sites if framework.normalizer(site)}
    weights: dict[int, Any] = {}
    laid_out: dict[int, Tensor] = {}
    for site in (site for site in tracer.sites if site.name in state):
        key, saved = framework.identity(site.holder), state[site.name]
        folding = tracer.matrices[key].folding if key in tracer.matrices and isinstance(saved, Tensor) else None
        shape, needed = getattr(saved, "shape", None), tracer.arrays[key].shape
        if shape != jax.eval_shape(functools.partial(folded, folding), tracer.arrays[key]).shape:
            came = states.outline(saved)
            as_matrices = ", folded into matrices" * (folding is not None)
            raise ValueError(f"state[{site.name!r}] must have shape {needed}{as_matrices}, as in the model, got {came}")
        if not isinstance(saved, Tensor):
            weights[key] = saved
        elif key in normalized:
            weights[key] = unfolded(folding, dequantize(saved, tracer.arrays[key].dtype))
        elif not is_frozen(saved) and key not in tracer.matrices:
            weights[key] = Tensor(unpack(saved), format=Format(activations=saved.activations))
        else:
            if id(saved.data) not in laid_out:
                laid_out[id(saved.data)] = tracer.laid_out(key, saved)
            weights[key] = laid_out[id(saved.data)]
    return _with_weights(tracer, weights)


def _with_weights(tracer: Tracer, weights: Mapping[int, Any]) -> Any:
    """The opened model with these weights. Each module that has converted ones is converted."""
    framework = tracer.framework
    values: dict[int, Any] = {}
    is_whole = tracer.whole is not None
    own: dict[int, tuple[dict[str, Tensor], dict[str, Any]]] = {id(tracer.model): ({}, {})} if is_whole else {}
    for site in tracer.sites:
        key = framework.identity(site.holder)
        if key in weights and (isinstance(weights[key], Tensor) or site.name in tracer.tensors):
            own.setdefault(id(site.module), ({}, {}))
    for site in tracer.sites:
        key, t = framework.identity(site.holder), tracer.tensors.get(site.name)
        if key in weights:
            values[key] = t = weights[key]
        is_plain = t is not None and not isinstance(framework.value(site.holder), Tensor)
        if key in weights and isinstance(t, Tensor):
            t = standing_for(t, jax.dtypes.canonicalize_dtype(tracer.arrays[key].dtype))
            matrices = tracer.matrices.get(key)
            is_plain = matrices is None and not is_frozen(t)
            values[key] = t.data if is_plain else Packed(t, matrices and matrices.folding)
        if id(site.module) in own:
            plain, others = own[id(site.module)]
            if isinstance(t, Tensor) and is_plain:
                plain[site.attribute] = t
            elif t is None:
                others[site.attribute] = framework.value(site.holder)
    return framework.swapped(tracer.model, values, {key: Conversion.of(*parts) for key, parts in own.items()}, is_whole)
