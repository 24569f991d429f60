"""A model's arrays on their way to and from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jdnn.ops.prepack import in_format
from jdnn.tensor import Tensor, pack, settled_format


def apply(function: Callable[[Any], Any], x: Any) -> Any:
    """``function(x)``, or only its shapes and types if `x` comes from `jax.eval_shape`."""
    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))
    return jax.eval_shape(function, x) if is_abstract else function(x)


def storable(x: Any) -> Any:
    """An array or a `Tensor` as `jdnn.save` takes it: a random key becomes its bits."""
    return apply(jax.random.key_data, x) if _is_key(x) else x


def check_paths(state: Any, own: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that `state` gave, got {type(state).__name__}")
    if odd := sorted(map(str, set(state) ^ set(own))):
        came = "none at" if odd[0] in own else "one more at"
        raise ValueError(f"state must have a value for each array of the model, got {came} {odd[0]!r}")


def like(saved: Any, target: Any, name: str) -> Any:
    """The `saved` value called `name`, checked against `target` and put in its layout."""
    if (came := outline(saved)) != (needed := outline(storable(target))):
        raise ValueError(f"{name} must be {needed}, as in the model, got {came}")
    if isinstance(target, Tensor):
        return saved if saved.layout == target.layout else pack(saved, target.layout)
    if _is_key(target):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(jnp.zeros((), target.dtype)))
    return saved


def in_format_of(t: Tensor, target: Tensor) -> Tensor:
    """The same codes; not a copy, if they and their scales lie as those of `target` do."""
    if not hasattr(target.data, "dtype"):
        return t
    format = replace(settled_format(target), logical=target.format.logical)
    orders = [[grouping and grouping.order for grouping in f.groupings] for f in (t.format, format)]
    is_alike = t.format.layout == format.layout and orders[0] == orders[1]
    return Tensor(*t.leaves, format=format) if is_alike else in_format(t, format)


def outline(x: Any) -> str:
    """All that must agree: everything but the values and the layout."""
    if not hasattr(x, "dtype"):
        return type(x).__name__
    text = f"{x.dtype}{list(x.shape)}"
    if isinstance(x, Tensor):
        groups = tuple(
            own and tuple(g if 0 < g < n else -1 for g, n in zip(own, x.shape, strict=True)) for own in x.leaf_groups
        )
        return f"a Tensor of {text} with groups {groups} and activations={x.activations!r}"
    return text


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array | jax.ShapeDtypeStruct) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
