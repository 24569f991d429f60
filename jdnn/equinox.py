"""Equinox layers on jdnn's products, and `convert`, which swaps them into an existing model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

try:
    import equinox as eqx
except ImportError as error:
    raise ImportError(f"jdnn.equinox needs Equinox: pip install 'jdnn[equinox]' ({error})") from error

from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp, Step
from jdnn.frameworks import states
from jdnn.frameworks.layers import as_steps, chain
from jdnn.ops.matmul import matmul
from jdnn.ops.quantization import dequantize
from jdnn.ops.take import take
from jdnn.rewrite.recipes import Use, dotted, is_frozen, recipes
from jdnn.tensor import Tensor, as_array, as_tensor

__all__ = ["Embedding", "Frozen", "Linear", "convert", "restore", "state"]

M = TypeVar("M")


class Frozen(eqx.Module):
    """Holds quantized weights with every leaf as integers.

    Equinox trains each floating array, and weight decay shrinks one even behind `stop_gradient`. So scales and 8-bit
    floats are kept as their bits, which `eqx.filter_grad` passes by and `eqx.filter_jit` still traces.
    """

    bits: Tensor
    leaf_dtypes: tuple[DType, ...] = eqx.field(static=True)

    def __init__(self, tensor: Tensor) -> None:
        def bits(leaf: jax.Array) -> jax.Array:
            integer = dtypes.is_integer(leaf.dtype)
            return leaf if integer else lax.bitcast_convert_type(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))

        self.leaf_dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(tensor))
        self.bits = jax.tree.map(bits, tensor)

    @property
    def tensor(self) -> Tensor:
        leaves, tree = jax.tree.flatten(self.bits)
        pairs = zip(leaves, self.leaf_dtypes, strict=True)
        return jax.tree.unflatten(tree, [x if x.dtype == to else lax.bitcast_convert_type(x, to) for x, to in pairs])


def _tensor(weight: Any) -> Tensor:
    return weight.tensor if isinstance(weight, Frozen) else as_tensor(weight, "weight")


class Linear(eqx.nn.Linear):
    """`eqx.nn.Linear` with its bias and an activation fused into the product. It also takes leading batch axes.

    The arguments are those of `eqx.nn.Linear`, and `activation`: a post-op without operands, such as
    ``post.gelu_tanh()``, or a list of them.

    Attributes:
        weight: ``[out_features, in_features]``: an array, or after `convert` a `Tensor` or a `Frozen` one.
        original_dtype: The type that converted weights had, which still takes part in the result's.
    """

    activation: tuple[Step, ...] = eqx.field(static=True, default=())
    original_dtype: DType | None = eqx.field(static=True, default=None)

    def __init__(
        self,
        in_features: int | Literal["scalar"],
        out_features: int | Literal["scalar"],
        use_bias: bool = True,
        dtype: Any = None,
        *,
        activation: PostOp | Sequence[PostOp] | None = None,
        key: jax.Array,
    ) -> None:
        super().__init__(in_features, out_features, use_bias, dtype, key=key)
        self.activation = as_steps(activation)
        self.original_dtype = None

    def __call__(self, x: Any, *, key: jax.Array | None = None, post_ops: Sequence[PostOp] = ()) -> jax.Array:
        """``post_ops(activation(weight @ x + bias))``. `x` may be a `Tensor`, quantized or not."""
        src = as_tensor(as_array(x, "x")[..., None] if self.in_features == "scalar" else x, "x")
        weight = _tensor(self.weight)
        has_codes = isinstance(x, Tensor) and is_frozen(src)
        dtype = dtypes.promote(
            weight.dtype if self.original_dtype is None else self.original_dtype,
            *([] if has_codes else [src.dtype]),
            *([] if self.bias is None else [self.bias.dtype]),
        )
        if not has_codes and src.dtype not in dtypes.FLOATS:
            src = src.astype(dtype)
        if weight.ndim != 2:
            raise ValueError(f"weight must be a matrix, got shape {weight.shape}: map or scan over a stack of layers")
        y = matmul(src, weight.T, self.bias, post_ops=chain(self.activation, post_ops), out_dtype=dtype)
        return y[..., 0] if self.out_features == "scalar" else y


class Embedding(eqx.nn.Embedding):
    """What `convert` makes of `eqx.nn.Embedding`: it decodes only the rows asked for, of one index or many."""

    original_dtype: DType | None = eqx.field(static=True, default=None)

    def __call__(self, x: Any, *, key: jax.Array | None = None) -> jax.Array:
        return take(_tensor(self.weight), x, dtype=self.original_dtype)


_SWAPS: dict[type, type] = {eqx.nn.Linear: Linear, Linear: Linear, eqx.nn.Embedding: Embedding}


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
    """A copy of `model`, any pytree, whose `Linear` layers hold prepacked weights and run on jdnn.

    Weights of 8 or 4 bits are quantized and become `Frozen`; wider ones stay trainable. Weights tied by
    `eqx.nn.Shared`, or by being one array, stay tied. An `Embedding` is converted if `overrides` names it or it is
    tied to a converted layer. Subclasses may compute something else and are left alone.

    The arguments are those of `jdnn.nnx.convert`.
    """
    computed: list[Use] = []
    expanded = _expand(model, computed)
    nodes, tree = jax.tree.flatten_with_path(expanded, is_leaf=_is_swappable)
    uses = list(computed)
    for keys, node in nodes:
        kind = "other" if not _is_swappable(node) else "linear" if isinstance(node, eqx.nn.Linear) else "embedding"
        uses.append(Use(dotted(keys), _identity(node if kind == "other" else node.weight), kind))
    chosen = recipes(uses, overrides, dtype=dtype, group_size=group_size, symmetric=symmetric, scale_dtype=scale_dtype)

    packed: dict[int, Any] = {}

    def swapped(layer: Any) -> Any:
        if not _is_swappable(layer) or (identity := _identity(layer.weight)) not in chosen:
            return layer
        if identity not in packed:
            values = dequantize(layer.weight) if isinstance(layer.weight, Tensor) else layer.weight
            weight = chosen[identity].apply(values, "inner_product", platform)
            packed[identity] = Frozen(weight) if is_frozen(weight) else weight
        original = getattr(layer, "original_dtype", None)
        return _recast(
            layer, weight=packed[identity], original_dtype=layer.weight.dtype if original is None else original
        )

    return _collapse(jax.tree.unflatten(tree, [swapped(node) for _, node in nodes]))


def state(model: Any) -> dict[str, Any]:
    """The arrays of `model` by path, for `jdnn.save`. Packed weights are `Tensor`s, which take their layouts along."""
    return {path: states.storable(value) for path, value in _arrays(model).items()}


def restore(model: M, state: Mapping[str, Any]) -> M:
    """A copy of `model` with the arrays of a `state`, which may come from a machine that packs weights otherwise."""
    values = states.restored(state, _arrays(model))

    def replaced(keys: Any, old: Any) -> Any:
        new = values.get(dotted(keys), old)
        return Frozen(new) if isinstance(old, Frozen) else new

    return jax.tree.map_with_path(replaced, model, is_leaf=_is_packed)


def _is_packed(node: Any) -> bool:
    return isinstance(node, Frozen | Tensor)


def _arrays(model: Any) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for keys, leaf in jax.tree.leaves_with_path(model, is_leaf=_is_packed):
        if _is_packed(leaf) or eqx.is_array(leaf):
            if (path := dotted(keys)) in arrays:
                raise ValueError(f"each array of model must have a path of its own, got two at {path!r}")
            arrays[path] = leaf.tensor if isinstance(leaf, Frozen) else leaf
    return arrays


def _is_swappable(node: Any) -> bool:
    return type(node) in _SWAPS and (eqx.is_array(node.weight) or isinstance(node.weight, Tensor))


def _identity(weight: Any) -> int:
    """A `Tensor` is rebuilt with its tree; its data is not."""
    return id(weight.data if isinstance(weight, Tensor) else weight)


def _recast(layer: Any, **changes: Any) -> Any:
    """`layer` as an instance of jdnn's class, without drawing new weights in its `__init__`."""
    new: Any = object.__new__(_SWAPS[type(layer)])
    for field in dataclasses.fields(new):
        object.__setattr__(new, field.name, changes.get(field.name, getattr(layer, field.name, field.default)))
    return new


def _map_shared(fn: Callable[[Any], Any], tree: Any) -> Any:
    def is_shared(node: Any) -> bool:
        return isinstance(node, eqx.nn.Shared)

    return jax.tree.map(lambda node: fn(node) if is_shared(node) else node, tree, is_leaf=is_shared)


def _expand(tree: Any, computed: list[Use]) -> Any:
    """Fills the holes of each `Shared`, so that its ties show as one array in two places.

    A `get` that computes its result might read any array of its tree, and could not do so from packed weights: all of
    those are noted in `computed`.
    """

    def filled(shared: Any) -> Any:
        whole, own = shared(), set(map(id, jax.tree.leaves(shared.pytree)))
        arrays = [leaf for leaf in jax.tree.leaves(whole) if eqx.is_array(leaf)]
        if any(id(array) not in own for array in arrays):
            computed.extend(Use("what an eqx.nn.Shared computes", id(array), "other") for array in arrays)
        return eqx.tree_at(lambda s: s.pytree, shared, _expand(whole, computed))

    return _map_shared(filled, tree)


def _collapse(tree: Any) -> Any:
    return _map_shared(lambda shared: eqx.nn.Shared(_collapse(shared.pytree), shared.where, shared.get), tree)
