"""`logical`, which lets any Optax optimizer train packed parameters."""

from __future__ import annotations

import functools
from typing import Any

import jax

try:
    import optax
except ImportError as error:
    raise ImportError(f"jdnn.optax needs Optax: pip install 'jdnn[optax]' ({error})") from error

from jdnn import migrations
from jdnn.compiler.storage import is_frozen
from jdnn.core import storage
from jdnn.tensor import Tensor, unpack

__all__ = ["logical"]

__getattr__ = migrations.forwarding(__name__)


def logical(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, seeing packed parameters and their gradients as plain arrays of their logical shapes.

    The updates come back packed, with the values that plain parameters would get. Optimizers that work on rows,
    columns or sizes (Adafactor, Muon, Lamb) need this; elementwise ones do not. Parameters may be any tree that holds
    `Tensor`s. Quantized ones are passed on as they are.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an Optax transformation, such as optax.adafactor(1e-3), got {optimizer!r}")
    inner = optax.with_extra_args_support(optimizer)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, optax.OptState]:
        extra_args = _unpacked(extra_args)
        if value_fn := extra_args.get("value_fn"):  # a line search calls it on parameters of its own
            extra_args["value_fn"] = functools.wraps(value_fn)(
                lambda p, **kwargs: value_fn(_packed(params, p), **kwargs)
            )
        new, state = inner.update(_unpacked(updates), state, _unpacked(params), **extra_args)
        return _packed(updates, new), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(_unpacked(params)), update)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def _is_trainable(x: Any) -> bool:
    """Not so where a filter or a mask has taken the data out, or for codes and their gradients."""
    return _is_tensor(x) and hasattr(x.data, "dtype") and x.data.dtype != jax.dtypes.float0 and not is_frozen(x)


def _unpacked(tree: Any) -> Any:
    return jax.tree.map(lambda x: unpack(x) if _is_trainable(x) else x, tree, is_leaf=_is_tensor)


def _packed(like: Any, tree: Any) -> Any:
    def pack(t: Any, x: Any) -> Any:
        return Tensor(storage.store(x, t.layout, x.dtype), format=t.format) if _is_trainable(t) else x

    return jax.tree.map(pack, like, tree, is_leaf=_is_tensor)
