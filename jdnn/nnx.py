"""Flax NNX layers on jdnn's products, and `convert`, which swaps them into an existing model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(f"jdnn.nnx needs Flax: pip install 'jdnn[nnx]' ({error})") from error

from jdnn.core import dtypes
from jdnn.core.epilogue import PostOp
from jdnn.frameworks import states
from jdnn.frameworks.layers import as_steps, chain
from jdnn.ops.matmul import matmul
from jdnn.ops.quantization import dequantize
from jdnn.ops.take import take
from jdnn.rewrite.recipes import Use, dotted, is_frozen, recipes
from jdnn.tensor import Tensor, as_array, as_tensor

__all__ = ["Embed", "Frozen", "Linear", "LinearGeneral", "convert", "restore", "state", "weights"]

M = TypeVar("M", bound=nnx.Module)

_FORMAT = "jdnn_format"


class Frozen(nnx.Variable):
    """Holds quantized weights. It is no `nnx.Param`, so `nnx.grad` and an optimizer of parameters pass it by."""


def weights(variable: nnx.Variable) -> Tensor:
    """The kernel or the embedding that a layer holds in `variable`, or its gradient.

    `nnx.Optimizer` needs a parameter to be one array. So a packed one is its data, with its format as metadata.
    """
    held, format = variable.get_value(), variable.get_metadata().get(_FORMAT)
    return as_tensor(held if format is None else Tensor(held, format=format), "the layer's weights")


def _is_packed(variable: nnx.Variable) -> bool:
    return _FORMAT in variable.get_metadata() or isinstance(variable.get_value(), Tensor)


class Linear(nnx.Linear):
    """`nnx.Linear` with its bias and an activation fused into the product.

    Args:
        in_features: The length of the input's last axis.
        out_features: That of the result's.
        activation: A post-op without operands, such as ``post.gelu_tanh()``, or a list of them.
        **kwargs: Those of `nnx.Linear`, but for `dot_general` and `promote_dtype`.
    """

    def __init__(
        self, in_features: int, out_features: int, *, activation: PostOp | Sequence[PostOp] | None = None, **kwargs: Any
    ) -> None:
        if replaced := sorted({"dot_general", "promote_dtype"} & set(kwargs)):
            raise TypeError(f"{replaced[0]} must not be given, as jdnn computes the product, got {kwargs[replaced[0]]}")
        super().__init__(in_features, out_features, **kwargs)
        self.activation = as_steps(activation)

    def __call__(self, inputs: Any, out_sharding: Any = None, *, post_ops: Sequence[PostOp] = ()) -> jax.Array:
        """``post_ops(activation(inputs @ kernel + bias))``. `inputs` may be a `Tensor`, quantized or not."""
        bias = None if self.bias is None else self.bias.get_value()
        return _product(self, inputs, bias, chain(self.activation, post_ops), out_sharding)


class LinearGeneral(nnx.LinearGeneral):
    """What `convert` makes of `nnx.LinearGeneral`, the layer of attention. It holds its kernel as a matrix."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("jdnn.nnx.LinearGeneral is made by `convert`, from an nnx.LinearGeneral")

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        x, count = as_array(inputs, "inputs"), len(self.in_features)
        axes = sorted(axis + x.ndim * (axis < 0) for axis in self.axis)
        if not all(0 <= axis < x.ndim for axis in axes) or tuple(x.shape[a] for a in axes) != tuple(self.in_features):
            raise ValueError(f"inputs must have extents {self.in_features} on axes {self.axis}, got shape {x.shape}")
        x = jnp.moveaxis(x, axes, range(-count, 0))
        batch = x.shape[:-count]
        bias = None if self.bias is None else self.bias.get_value().ravel()
        sharding = None if out_sharding is None else _merged(out_sharding, len(batch))
        y = _product(self, x.reshape(*batch, math.prod(self.in_features)), bias, [], sharding)
        return jnp.reshape(y, (*batch, *self.out_features), out_sharding=out_sharding)


class Embed(nnx.Embed):
    """What `convert` makes of `nnx.Embed`: one packed table serves the look-up and `attend`."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        rows = take(weights(self.embedding), inputs, dtype=self.dtype)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = weights(self.embedding)
        return matmul(jnp.asarray(query, self.dtype), table.T, out_dtype=self.dtype, out_sharding=out_sharding)


def _merged(sharding: Any, batch_rank: int) -> Any:
    """`sharding`, for the result with its feature axes merged. Only the first of them can stay split."""
    spec = jax.P(*tuple(getattr(sharding, "spec", sharding))[: batch_rank + 1])
    return sharding.update(spec=spec) if isinstance(sharding, jax.NamedSharding) else spec


def _product(layer: Any, inputs: Any, bias: Any, post_ops: list[PostOp], out_sharding: Any) -> jax.Array:
    """Follows Flax: computes in the layer's `dtype`, by default the promotion of the inputs and the parameters."""
    x, w = as_tensor(inputs, "inputs"), weights(layer.kernel)
    original = layer.param_dtype if _is_packed(layer.kernel) else w.dtype
    has_codes = isinstance(inputs, Tensor) and is_frozen(x)
    others = [] if has_codes else [x.dtype]
    dtype = layer.dtype or dtypes.promote(original, *others, *([] if bias is None else [bias.dtype]))
    if not has_codes and (layer.dtype is not None or x.dtype not in dtypes.FLOATS):
        x = x.astype(dtype)
    if layer.dtype is not None and not is_frozen(w) and w.dtype.itemsize > jnp.dtype(dtype).itemsize:
        w = w.astype(dtype)
    out_dtype = getattr(layer, "preferred_element_type", None) or dtype
    return matmul(
        x, w, bias, post_ops=post_ops, out_dtype=out_dtype, out_sharding=out_sharding, precision=layer.precision
    )


_SWAPS: dict[type, type] = {
    nnx.Linear: Linear,
    Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.Embed: Embed,
}


def convert(
    model: M,
    dtype: Any,
    *,
    overrides: Mapping[str, Any] | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    scale_dtype: Any = None,
    platform: str | None = None,
) -> M:
    """A copy of `model` whose `Linear` and `LinearGeneral` layers hold prepacked weights and run on jdnn.

    Weights of 8 or 4 bits are quantized and become `Frozen`; wider ones stay parameters. Tied weights stay tied. An
    `Embed` is converted if `overrides` names it or it is tied to a converted layer. Subclasses, and layers with a
    `dot_general` or `promote_dtype` of their own, compute something else and are left alone.

    Args:
        model: An `nnx.Module`; it is not changed.
        dtype: The stored type of the weights. None converts only the layers that `overrides` names.
        overrides: Shell-style patterns of paths (``"blocks.*.up"``), each with a type, with None to leave the layers
            alone, or with a dict of `dtype`, `group_size`, `symmetric` and `scale_dtype`. The first match counts.
        group_size: As in `prepack`.
        symmetric: As in `prepack`.
        scale_dtype: As in `prepack`.
        platform: As in `prepack`.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}")
    model = nnx.clone(model)
    uses, layers = [], {}
    for path, owner, variable in _variables(model, (), ()):
        swaps = _is_swappable(owner) and path[-1] == _weights_name(owner)
        kind = "other" if not swaps else "embedding" if isinstance(owner, nnx.Embed) else "linear"
        uses.append(Use(".".join(path[:-1] if swaps else path), id(variable), kind))
        if swaps:
            layers[id(owner)] = owner, variable
    chosen = recipes(uses, overrides, dtype=dtype, group_size=group_size, symmetric=symmetric, scale_dtype=scale_dtype)

    packed: dict[int, nnx.Variable] = {}
    for layer, old in layers.values():
        if id(old) not in chosen:
            continue
        if id(old) not in packed:
            op = "inner_product" if isinstance(layer, nnx.Embed) else "matmul"
            t = chosen[id(old)].apply(_matrix(layer, old), op, platform)
            packed[id(old)] = Frozen(t) if is_frozen(t) else type(old)(t.data, **{_FORMAT: t.format})
        setattr(layer, _weights_name(layer), packed[id(old)])
        if not _is_packed(old):
            layer.param_dtype = old.get_value().dtype
        if type(layer) is nnx.Linear:
            layer.activation = ()  # type: ignore[attr-defined]
        layer.__class__ = _SWAPS[type(layer)]  # in place, so that every reference to the layer follows
    return model


def state(model: nnx.Module) -> dict[str, Any]:
    """The arrays of `model` by path, for `jdnn.save`. Packed weights are `Tensor`s, which take their layouts along."""
    return {_name(path): states.storable(_value(leaf)) for path, leaf in _flat_state(model)}


def restore(model: M, state: Mapping[str, Any]) -> M:
    """A copy of `model` with the arrays of a `state`, which may come from a machine that packs weights otherwise."""
    leaves = _flat_state(model)
    values = states.restored(state, {_name(path): _value(leaf) for path, leaf in leaves})
    updates = {}
    for path, leaf in leaves:
        is_bare_data = isinstance(leaf, nnx.Variable) and _FORMAT in leaf.get_metadata()
        updates[path] = values[_name(path)].data if is_bare_data else values[_name(path)]
    model = nnx.clone(model)
    nnx.update(model, nnx.from_flat_state(updates))
    return model


def _flat_state(model: Any) -> list[tuple[Any, Any]]:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}")
    return list(nnx.to_flat_state(nnx.state(model)))


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _value(leaf: Any) -> Any:
    if not isinstance(leaf, nnx.Variable):
        return leaf
    return weights(leaf) if _is_packed(leaf) else leaf.get_value()


def _weights_name(layer: Any) -> str:
    return "embedding" if isinstance(layer, nnx.Embed) else "kernel"


def _is_swappable(layer: Any) -> bool:
    if type(layer) not in _SWAPS or isinstance(getattr(layer, _weights_name(layer)), Frozen):
        return False
    product = getattr(layer, "dot_general", None)
    usual = product in (None, lax.dot_general) or getattr(product, "__module__", "").startswith("jdnn.")
    usual &= getattr(layer.promote_dtype, "__module__", "").startswith("flax.")
    return usual and not getattr(layer, "dot_general_cls", None) and not getattr(layer, "batch_axis", None)


def _matrix(layer: Any, variable: nnx.Variable) -> Any:
    """The weights as ``[..., K, N]``; axes before the layer's own are a stack."""
    if _is_packed(variable):
        return dequantize(weights(variable))
    held = variable.get_value()
    if not isinstance(layer, nnx.LinearGeneral):
        return held
    stack = held.shape[: held.ndim - len(layer.in_features) - len(layer.out_features)]
    return held.reshape(*stack, math.prod(layer.in_features), math.prod(layer.out_features))


def _variables(
    node: Any, path: tuple[str, ...], parents: tuple[Any, ...]
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Each variable with its path and its owner. Unlike `nnx.iter_graph`, this gives every path to a shared one."""
    if isinstance(node, nnx.Variable):
        yield path, parents[-1], node
    elif not any(node is parent for parent in parents):
        if isinstance(node, nnx.Pytree):
            children = [(str(name), child) for name, child in vars(node).items()]
        else:
            leaves = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
            children = [(dotted(keys), child) for keys, child in leaves]
        for name, child in children:
            yield from _variables(child, (*path, name), (*parents, node))
