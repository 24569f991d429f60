"""`logical`, which lets any Optax optimizer train packed parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

try:
    import optax
except ImportError as error:
    raise ImportError(f"jdnn.optax needs Optax: pip install 'jdnn[optax]' ({error})") from error

from jdnn.core import storage
from jdnn.formats import Format
from jdnn.frameworks.folding import FOLDING, FORMAT, Folding
from jdnn.frameworks.serialization import register_static
from jdnn.rewrite.recipes import is_frozen
from jdnn.tensor import Tensor, unpack

__all__ = ["logical"]


class Packing(NamedTuple):
    """How the bare data in an NNX variable holds the layer's kernel."""

    format: Format
    folding: Folding | None


@register_static
@dataclass(frozen=True)
class Packings:
    """The `Packing` at each path. `nnx.Optimizer` shows the variables to `init`, but only their arrays to `update`."""

    by_path: tuple[tuple[str, Packing], ...]


class LogicalState(NamedTuple):
    """The state for an NNX model with packed parameters. For any other it is the optimizer's own."""

    inner_state: optax.OptState
    packings: Packings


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
        packings = {
            jax.tree_util.keystr(keys): Packing(metadata[FORMAT], metadata.get(FOLDING))
            for keys, node in jax.tree.leaves_with_path(params, is_leaf=_is_variable)
            if _is_variable(node) and FORMAT in (metadata := node.get_metadata())
        }
        state = inner.init(_map(_unpacked, packings, params))
        return LogicalState(state, Packings(tuple(packings.items()))) if packings else state

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, optax.OptState]:
        is_wrapped = isinstance(state, LogicalState)
        packings = dict(state.packings.by_path) if is_wrapped else {}
        unpacked, packed = (functools.partial(_map, convert, packings) for convert in (_unpacked, _packed))
        extra_args = {name: unpacked(value) for name, value in extra_args.items()}
        if value_fn := extra_args.get("value_fn"):  # a line search calls it on parameters of its own
            extra_args["value_fn"] = functools.wraps(value_fn)(
                lambda p, **kwargs: value_fn(packed(params, p), **kwargs)
            )
        new, inner_state = inner.update(
            unpacked(updates), state.inner_state if is_wrapped else state, unpacked(params), **extra_args
        )
        return packed(updates, new), state._replace(inner_state=inner_state) if is_wrapped else inner_state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _is_variable(node: Any) -> bool:
    """Whether `node` is an `nnx.Variable`, without importing Flax."""
    return hasattr(type(node), "get_metadata")


def _map(convert: Callable[..., Any], packings: dict[str, Packing], tree: Any, *rest: Any) -> Any:
    """``convert(t, folding, *nodes of rest)`` in place of each trainable packed `t` in `tree`; else the last tree's."""

    def visit(keys: Any, node: Any, *others: Any) -> Any:
        last = (node, *others)[-1]
        if isinstance(node, Tensor):
            return convert(node, None, *others) if _is_trainable(node) else last
        if (packing := packings.get(jax.tree_util.keystr(keys))) is None:
            return last
        data, *values = (x.get_value() if _is_variable(x) else x for x in (node, *others))
        if not _is_trainable(t := Tensor(data, format=packing.format)):
            return last
        new = convert(t, packing.folding, *values)
        new = new.data if isinstance(new, Tensor) else new
        if not _is_variable(node):
            return new
        variable = node.copy(new)
        for name in {FORMAT, FOLDING} & node.get_metadata().keys() if not others else ():
            variable.del_metadata(name)
        return variable

    return jax.tree.map_with_path(visit, tree, *rest, is_leaf=lambda x: isinstance(x, Tensor) or _is_variable(x))


def _is_trainable(t: Tensor) -> bool:
    """Not so where a filter or a mask has taken the data out, or for codes and their gradients."""
    return hasattr(t.data, "dtype") and t.data.dtype != jax.dtypes.float0 and not is_frozen(t)


def _unpacked(t: Tensor, folding: Folding | None) -> jax.Array:
    return unpack(t) if folding is None else folding.unfold(unpack(t))


def _packed(like: Tensor, folding: Folding | None, values: jax.Array) -> Tensor:
    values = values if folding is None else folding.fold(values)
    return Tensor(storage.store(values, like.layout, values.dtype), format=like.format)
