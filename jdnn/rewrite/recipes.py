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
from jdnn.ops.prepack import prepack
from jdnn.tensor import Tensor

_OPTIONS = ("dtype", "group_size", "symmetric", "scale_dtype")


def is_frozen(t: Tensor) -> bool:
    """Whether `t` holds codes, which no optimizer may touch."""
    return t.is_quantized or t.dtype in dtypes.CODES


def dotted(keys: Sequence[Any]) -> str:
    """A pytree's key path as `overrides` spells it: ``blocks.0.up``."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")


@dataclass(frozen=True)
class Recipe:
    """How one layer's weights are stored."""

    dtype: DType
    group_size: int | None = None
    symmetric: bool = True
    scale_dtype: Any = None

    def apply(self, weights: Any, op: str, platform: str | None) -> Tensor:
        """Prepacks the last two axes of `weights`. Any before them are a stack of layers."""

        def packed(w: Any) -> Tensor:
            if w.ndim > 2:
                return jax.vmap(packed)(w)
            return prepack(w, op=op, platform=platform, **vars(self))

        return packed(weights)


class Use(NamedTuple):
    """One place where a model holds an array.

    Attributes:
        path: That of the layer; of the array itself if `kind` is "other".
        weights: The identity of the array. Uses that share it are tied.
        kind: "linear" or "embedding" for the weights of a layer that can be swapped, else "other".
    """

    path: str
    weights: int
    kind: str


def recipes(uses: Sequence[Use], overrides: Mapping[str, Any] | None, **defaults: Any) -> dict[int, Recipe]:
    """The recipe for each array that is to be converted, by its identity. See `jdnn.nnx.convert`."""
    if overrides is not None and not (isinstance(overrides, Mapping) and all(isinstance(p, str) for p in overrides)):
        raise TypeError(f"overrides must map patterns of paths to types, got {overrides!r}")
    default = _recipe(defaults, "dtype")
    rules = {pattern: _override(value, defaults, pattern) for pattern, value in (overrides or {}).items()}
    paths = [use.path for use in uses if use.kind != "other"]
    for pattern in rules:
        if not any(fnmatchcase(path, pattern) for path in paths):
            listed = ", ".join(map(repr, paths[:12])) + ", ..." * (len(paths) > 12)
            raise ValueError(f"each pattern in overrides must match a layer's path ({listed}), got {pattern!r}")
    if not paths:
        raise ValueError("model must have a linear layer that is not yet converted, got none")

    ties: dict[int, list[Use]] = {}
    for use in uses:
        ties.setdefault(use.weights, []).append(use)
    chosen = {weights: _for_tie(tie, rules, default) for weights, tie in ties.items()}
    return {weights: recipe for weights, recipe in chosen.items() if recipe is not None}


def _for_tie(tie: list[Use], rules: dict[str, Recipe | None], default: Recipe | None) -> Recipe | None:
    named = {
        use.path: rules[patterns[0]]
        for use in tie
        if use.kind != "other" and (patterns := [pattern for pattern in rules if fnmatchcase(use.path, pattern)])
    }
    if len(set(named.values())) > 1:
        raise ValueError(f"overrides must give tied weights one type, got {named}")
    recipe = next(iter(named.values()), default if any(use.kind == "linear" for use in tie) else None)
    if recipe is not None and (other := next((use for use in tie if use.kind == "other"), None)):
        layer = next(use.path for use in tie if use.kind != "other")
        message = f"{layer!r} is left as it is: its weights are tied to {other.path!r}, which cannot be converted"
        warnings.warn(message, stacklevel=2)
        return None
    return recipe


def _override(value: Any, defaults: dict[str, Any], pattern: str) -> Recipe | None:
    name, given = f"overrides[{pattern!r}]", dict(value) if isinstance(value, Mapping) else {"dtype": value}
    if unknown := [key for key in given if key not in _OPTIONS]:
        raise ValueError(f"the keys of {name} must be among {_OPTIONS}, got {unknown[0]!r}")
    recipe = _recipe(defaults | given, name)
    if recipe is None or recipe.dtype in dtypes.INTEGER_CODES:
        return recipe
    # The defaults that a float cannot follow are not meant for it.
    plain = replace(recipe, symmetric=True) if recipe.dtype in dtypes.FLOAT_CODES else Recipe(recipe.dtype)
    return replace(plain, **{key: given[key] for key in given if key != "dtype"})


def _recipe(options: dict[str, Any], name: str) -> Recipe | None:
    if options["dtype"] is None:
        return None
    return replace(Recipe(**options), dtype=dtypes.as_dtype(options["dtype"], name, dtypes.FLOATS + dtypes.CODES))
