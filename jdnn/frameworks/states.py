"""A model's arrays by path, on their way to and from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from jdnn.tensor import Tensor, pack


def storable(x: Any) -> Any:
    """An array or a `Tensor` as `jdnn.save` takes it: a random key becomes its bits."""
    return jax.random.key_data(x) if _is_key(x) else x


def restored(state: Any, own: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a saved `state`, checked against a model's `own` and put in their layouts."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that `state` gave, got {type(state).__name__}")
    if odd := sorted(map(str, set(state) ^ set(own))):
        came = "none at" if odd[0] in own else "one more at"
        raise ValueError(f"state must have a value for each array of the model, got {came} {odd[0]!r}")
    return {path: _like(state[path], target, path) for path, target in own.items()}


def _like(saved: Any, target: Any, path: str) -> Any:
    if (came := _outline(saved)) != (needed := _outline(storable(target))):
        raise ValueError(f"state[{path!r}] must be {needed}, as in the model, got {came}")
    if isinstance(target, Tensor):
        return saved if saved.layout == target.layout else pack(saved, target.layout)
    return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(target)) if _is_key(target) else saved


def _outline(x: Any) -> str:
    """All that must agree: everything but the values and the layout."""
    if not hasattr(x, "dtype"):
        return type(x).__name__
    outline = f"{x.dtype}{list(x.shape)}"
    return f"a Tensor of {outline} with groups {x.groups}" if isinstance(x, Tensor) else outline


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
