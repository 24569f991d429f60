"""How each weight of a model is to be stored: the arguments that every `convert` takes, resolved by path."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax

from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.core.storage import WHOLE
from jdnn.formats import STATIC, as_activations, can_narrow
from jdnn.ops.prepack import as_group_size, prepack
from jdnn.tensor import Tensor

_OPTIONS = ("dtype", "group_size", "symmetric", "scale_dtype", "activations")
GROUP_SIZE = 32
"""That of 4-bit types and of tied tables, unless another is asked for."""


@dataclass(frozen=True)
class Recipe:
    """How one layer's weights are stored."""

    dtype: DType
    group_size: int | None = None
    symmetric: bool = True
    scale_dtype: Any = None
    activations: str | None = None
    headroom: int = 0

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `prepack`."""
        return {name: getattr(self, name) for name in _OPTIONS}

    def apply(self, weights: Any, op: str, platform: str | None, rank: int = 2, groups: int = 1) -> Tensor:
        """Prepacks the last `rank` axes of `weights`. Any before them are a stack of layers."""

        def packed(w: Any) -> Tensor:
            if w.ndim > rank:
                return jax.vmap(packed)(w)
            return prepack(w, op=op, platform=platform, groups=groups, **self.options)

        return packed(weights)

    def without_activations(self) -> Recipe:
        return replace(self, activations=None)

    def in_8_bits(self, group_size: int | None) -> Recipe:
        """With integer codes of 8 bits. Integers keep their sign and their kind of scales."""
        if self.dtype in dtypes.INTEGER_CODES:
            return replace(
                self, dtype=dtypes.U8 if self.dtype in (dtypes.U4, dtypes.U8) else dtypes.S8, group_size=group_size
            )
        return Recipe(dtypes.S8, group_size, activations=self.activations)

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" * (self.group_size not in (None, WHOLE))
        inputs = self.activations or "floats" * (self.dtype in dtypes.CODES)
        return f"{self.dtype}{groups}" + f" by {inputs}" * bool(inputs)


class Use(NamedTuple):
    """One place where a model holds an array.

    Attributes:
        path: That of the layer; of the array itself if `kind` is "other".
        weights: The identity of the array. Uses that share it are tied.
        kind: "linear" or "embedding" for the weights of a layer that can be swapped, else "other".
        obstacle: Why this layer cannot be converted, if it cannot. Its array then has an "other" use as well.
    """

    path: str
    weights: int
    kind: str
    obstacle: str | None = None


def recipes(
    uses: Sequence[Use], overrides: Mapping[str, Any] | None, is_kept: bool = False, **defaults: Any
) -> dict[int, Recipe]:
    """The recipe for each array that is to be converted, by its identity. See `jdnn.nnx.convert`.

    If the default type `is_kept` from the arrays, and was not asked for, the other defaults may be meant for overrides.
    """
    check_overrides(overrides)
    default = _recipe(defaults, "dtype")
    rules = {pattern: _override(value, defaults, pattern) for pattern, value in (overrides or {}).items()}
    if is_kept and any(rule and rule.dtype in dtypes.CODES for rule in rules.values()):
        default = _override(defaults["dtype"], defaults, "*")
    if default:
        _as_activations(default.activations, default.dtype)
    paths = list(dict.fromkeys(use.path for use in uses if use.kind != "other"))
    for pattern in rules:
        if not any(fnmatchcase(path, pattern) for path in paths):
            raise ValueError(f"each pattern in overrides must match a path among {_listed(paths)}, got {pattern!r}")
    if not paths:
        raise ValueError("model must have a linear layer that is not yet converted, got none")

    ties: dict[int, list[Use]] = {}
    for use in uses:
        ties.setdefault(use.weights, []).append(use)
    chosen: dict[int, Recipe] = {}
    left: dict[str, list[str]] = {}
    for weights, tie in ties.items():
        if (recipe := _for_tie(tie, rules, default)) is None:
            continue
        if other := next((use for use in tie if use.kind == "other"), None):
            tied = f"its weights are tied to {other.path!r}, which cannot be converted"
            for layer in (use for use in tie if use.kind != "other"):
                left.setdefault(layer.obstacle or tied, []).append(layer.path)
        else:
            chosen[weights] = recipe
    for reason, layers in left.items():
        subject = f"each of {_listed(layers)}" if layers[1:] else repr(layers[0]) if layers[0] else "the model"
        warnings.warn(f"{subject} is left as it is: {reason}", stacklevel=4)
    return chosen


def check_overrides(overrides: Any) -> None:
    if overrides is not None and not (isinstance(overrides, Mapping) and all(isinstance(p, str) for p in overrides)):
        raise TypeError(f"overrides must map patterns of paths to types, got {overrides!r}")


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(map(repr, paths[:12])) + ", ..." * (len(paths) > 12)


def _for_tie(tie: list[Use], rules: dict[str, Recipe | None], default: Recipe | None) -> Recipe | None:
    named = {
        use.path: rules[patterns[0]]
        for use in tie
        if use.kind != "other" and (patterns := [pattern for pattern in rules if fnmatchcase(use.path, pattern)])
    }
    if len(set(named.values())) > 1:
        raise ValueError(f"overrides must give tied weights one type, got {named}")
    kinds = {use.kind for use in tie}
    if named or default is None or "linear" not in kinds:
        return next(iter(named.values()), None)
    return for_tied_table(default) if "embedding" in kinds else default


def for_tied_table(recipe: Recipe) -> Recipe:
    """Its errors enter the model's first layer and its results, and the inputs of an output layer have outliers."""
    if recipe.dtype not in dtypes.CODES:
        return recipe
    size = GROUP_SIZE if recipe.group_size in (None, WHOLE) else recipe.group_size
    return recipe.in_8_bits(size) if recipe.dtype in dtypes.PACKED else replace(recipe, group_size=size)


def is_named(path: str, overrides: Mapping[str, Any] | None) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in overrides or ())


def _override(value: Any, defaults: dict[str, Any], pattern: str) -> Recipe | None:
    name, given = f"overrides[{pattern!r}]", dict(value) if isinstance(value, Mapping) else {"dtype": value}
    if unknown := [key for key in given if key not in _OPTIONS]:
        raise ValueError(f"the keys of {name} must be among {_OPTIONS}, got {unknown[0]!r}")
    recipe = _recipe(defaults | given, name)
    if recipe is None:
        return None
    # The defaults that a float cannot follow are not meant for it.
    if recipe.dtype not in dtypes.INTEGER_CODES:
        kept = recipe.activations if can_narrow(recipe.activations, recipe.dtype) else None
        plain = replace(recipe, symmetric=True) if recipe.dtype in dtypes.FLOAT_CODES else Recipe(recipe.dtype)
        recipe = replace(replace(plain, activations=kept), **{key: getattr(recipe, key) for key in given})
    try:
        _as_activations(recipe.activations, recipe.dtype)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return recipe


def _as_activations(activations: Any, weights: DType | None = None) -> str | None:
    """Static ones need what dynamic ones do."""
    if isinstance(activations, str) and activations == STATIC:
        if weights is not None and not can_narrow("int8", weights):
            raise ValueError(f"activations={STATIC!r} needs weights of int8, uint8, int4 or uint4, got {weights}")
        return STATIC
    return as_activations(activations, weights)


def _recipe(options: dict[str, Any], name: str) -> Recipe | None:
    activations = _as_activations(options.get("activations"))
    if options["dtype"] is None:
        return None
    dtype = dtypes.as_dtype(options["dtype"], name, dtypes.FLOATS + dtypes.OWN_CODES)
    size = options.get("group_size")
    if size is None and dtype in dtypes.PACKED:
        size = GROUP_SIZE
    elif size is not None:
        size = as_group_size(size)
    return replace(Recipe(**options), dtype=dtype, group_size=size, activations=activations)
