"""`logical`, which lets any Optax optimizer train packed parameters."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax

try:
    import optax
except ImportError as error:
    raise ImportError(f"jdnn.optax needs Optax: pip install 'jdnn[optax]' ({error})") from error

from jdnn import migrations
from jdnn.compiler.storage import is_frozen
from jdnn.core import storage
from jdnn.holders.wrappers import Packed
from jdnn.tensor import Tensor, unpack

__all__ = ["logical"]

__getattr__ = migrations.forwarding(__name__)


class WrappedState(NamedTuple):
    """The state for an NNX model with packed parameters, whose checkpoints have this key."""

    inner_state: optax.OptState


def logical(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, seeing packed parameters and their gradients as plain arrays of their logical shapes.

    The updates come back packed, with the values that plain parameters would get. Optimizers that work on rows,
    columns or sizes (Adafactor, Muon, Lamb) need this; elementwise ones do not. Parameters may be any tree that holds
    `Tensor`s, or those of a converted NNX or Equinox model. Quantized `Tensor`s are passed on as they are.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an Optax transformation, such as optax.adafactor(1e-3), got {optimizer!r}")
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> optax.OptState:
        state = inner.init(_unpacked(params))
        variables = filter(_is_variable, jax.tree.leaves(params, is_leaf=_is_variable))
        return WrappedState(state) if any(isinstance(v.get_value(), Packed) for v in variables) else state

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, optax.OptState]:
        extra_args = _unpacked(extra_args)
        if value_fn := extra_args.get("value_fn"):  # a line search calls it on parameters of its own
            extra_args["value_fn"] = functools.wraps(value_fn)(
                lambda p, **kwargs: value_fn(_packed(params, p), **kwargs)
            )
        is_wrapped = isinstance(state, WrappedState)
        state = state.inner_state if is_wrapped else state
        new, state = inner.update(_unpacked(updates), state, _unpacked(params), **extra_args)
        return _packed(updates, new), WrappedState(state) if is_wrapped else state

    return optax.GradientTransformationExtraArgs(init, update)


def _is_variable(x: Any) -> bool:
    """Whether `x` is an `nnx.Variable`, without importing Flax."""
    return hasattr(type(x), "get_metadata")


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor | Packed)


def _is_trainable(x: Any) -> bool:
    """Not so where a filter or a mask has taken the data out, or for codes and their gradients."""
    x = x.tensor if isinstance(x, Packed) else x
    return _is_tensor(x) and hasattr(x.data, "dtype") and x.data.dtype != jax.dtypes.float0 and not is_frozen(x)


def _unpacked(tree: Any) -> Any:
    def values(x: Any) -> Any:
        return x.stored_values() if isinstance(x, Packed) else unpack(x)

    return jax.tree.map(lambda x: values(x) if _is_trainable(x) else x, tree, is_leaf=_is_tensor)


def _packed(like: Any, tree: Any) -> Any:
    def pack(t: Any, x: Any) -> Any:
        if not _is_trainable(t):
            return x
        return (
            t.with_values(x) if isinstance(t, Packed) else Tensor(storage.store(x, t.layout, x.dtype), format=t.format)
        )

    return jax.tree.map(pack, like, tree, is_leaf=_is_tensor)
