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
from jdnn.frameworks import framework, states
from jdnn.frameworks.framework import Framework, Role
from jdnn.frameworks.layers import as_steps, chain, linear, pixels, unconverted_dtype
from jdnn.frameworks.readers import Readers
from jdnn.ops.inner_product import inner_product
from jdnn.ops.take import take
from jdnn.rewrite.recipes import Use, dotted, is_frozen
from jdnn.tensor import Tensor, as_array, as_tensor, settled_format

__all__ = ["Conv", "Embedding", "Frozen", "Linear", "convert", "restore", "state"]

M = TypeVar("M")

_PADDING_MODES = {"ZEROS": "constant", "REFLECT": "reflect", "REPLICATE": "edge", "CIRCULAR": "wrap"}


class Frozen(eqx.Module):
    """Holds quantized weights with every leaf as integers.

    Equinox trains each floating array, and weight decay shrinks one even behind `stop_gradient`. So scales and 8-bit
    floats are kept as their bits, which `eqx.filter_grad` passes by and `eqx.filter_jit` still traces.
    """

    bits: Tensor
    leaf_dtypes: tuple[DType, ...] = eqx.field(static=True)

    def __init__(self, tensor: Tensor) -> None:
        def bits(leaf: jax.Array) -> jax.Array:
            return (
                leaf if dtypes.is_integer(leaf.dtype) else _bitcast(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
            )

        self.leaf_dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(tensor))
        self.bits = Tensor(*jax.tree.map(bits, tensor.leaves), format=settled_format(tensor))

    @property
    def tensor(self) -> Tensor:
        bits, tree = jax.tree.flatten(self.bits.leaves)
        leaves = jax.tree.unflatten(tree, [_bitcast(x, to) for x, to in zip(bits, self.leaf_dtypes, strict=True)])
        return Tensor(*leaves, format=settled_format(self.bits))


def _bitcast(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else states.apply(lambda x: lax.bitcast_convert_type(x, dtype), x)


def _value(holder: Any) -> Any:
    return holder.tensor if isinstance(holder, Frozen) else holder


def _holder(value: Any) -> Any:
    return Frozen(value) if isinstance(value, Tensor) and is_frozen(value) else value


def _weights(layer: Any, rank: int) -> tuple[Tensor, DType]:
    """The weights of one layer, and the type that they would have had they not been converted."""
    weight = as_tensor(_value(layer.weight), "weight")
    if weight.ndim != rank:
        needed = "be a matrix" if rank == 2 else f"have {rank} axes"
        raise ValueError(f"weight must {needed}, got shape {weight.shape}: map or scan over a stack of layers")
    if layer.original_dtype is None:
        return weight, weight.dtype
    return weight, unconverted_dtype(weight, layer.original_dtype, layer.bias, layer.original_bias_dtype)


class Linear(eqx.nn.Linear):
    """`eqx.nn.Linear` with its bias and an activation fused into the product. It also takes leading batch axes.

    The arguments are those of `eqx.nn.Linear`, and `activation`: a post-op without operands, such as
    ``post.gelu_tanh()``, or a list of them.

    Attributes:
        weight: ``[out_features, in_features]``: an array, or after `convert` a `Tensor` or a `Frozen` one.
        original_dtype: The type that converted weights had, which still takes part in the result's.
        original_bias_dtype: That of the bias at the time, by which a later cast of the model shows.
    """

    activation: tuple[Step, ...] = eqx.field(static=True, default=())
    original_dtype: DType | None = eqx.field(static=True, default=None)
    original_bias_dtype: DType | None = eqx.field(static=True, default=None)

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
        self.original_dtype = self.original_bias_dtype = None

    def __call__(self, x: Any, *, key: jax.Array | None = None, post_ops: Sequence[PostOp] = ()) -> jax.Array:
        """``post_ops(activation(weight @ x + bias))``. `x` may be a `Tensor`, quantized or not."""
        x = as_array(x, "x")[..., None] if self.in_features == "scalar" else x
        as_tensor(x, "x")
        weight, original = _weights(self, 2)
        y = linear(x, weight.T, self.bias, original=original, post_ops=chain(self.activation, post_ops))
        return y[..., 0] if self.out_features == "scalar" else y


class Conv(eqx.nn.Conv):
    """What `convert` makes of a 1x1 `eqx.nn.Conv`, `Conv1d`, `Conv2d` or `Conv3d`: a product for each pixel."""

    original_dtype: DType | None = eqx.field(static=True, default=None)
    original_bias_dtype: DType | None = eqx.field(static=True, default=None)

    def __call__(self, x: Any, *, key: jax.Array | None = None) -> jax.Array:
        x, rank = as_array(x, "x"), self.num_spatial_dims
        if x.ndim != rank + 1:
            raise ValueError(f"x must have channels and then {rank} spatial axes, got shape {x.shape}")
        padding = [(0, 0)] * rank if isinstance(self.padding, str) else self.padding  # a named one adds nothing here
        x = pixels(jnp.moveaxis(x, 0, -1), self.stride, padding, [1] * rank, _PADDING_MODES[self.padding_mode])
        weight, original = _weights(self, rank + 2)
        bias = None if self.bias is None else self.bias.ravel()
        y = linear(x.reshape(-1, x.shape[-1], *[1] * rank), weight, bias, original=original, op=inner_product)
        return jnp.moveaxis(y.reshape(*x.shape[:-1], y.shape[-1]), -1, 0)


class Embedding(eqx.nn.Embedding):
    """What `convert` makes of `eqx.nn.Embedding`: it decodes only the rows asked for, of one index or many."""

    original_dtype: DType | None = eqx.field(static=True, default=None)

    def __call__(self, x: Any, *, key: jax.Array | None = None) -> jax.Array:
        table = as_tensor(_value(self.weight), "weight")
        return take(table, x, dtype=unconverted_dtype(table, self.original_dtype))


def convert(
    model: M,
    dtype: Any,
    *,
    overrides: Mapping[str, Any] | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    scale_dtype: Any = None,
    activations: Any = None,
    platform: str | None = None,
) -> M:
    """A copy of `model`, any pytree, whose linear layers run on jdnn.

    Weights of 8 or 4 bits are quantized and prepacked, and become `Frozen`; wider ones keep their shape and order, and
    stay trainable. Weights tied by `eqx.nn.Shared`, or by being one array, stay tied. An `Embedding` is converted if
    `overrides` names it or it is tied to a converted layer. A warning names the layers that cannot be converted, and
    says why.

    The arguments are those of `jdnn.nnx.convert`.
    """
    options = {"group_size": group_size, "symmetric": symmetric, "scale_dtype": scale_dtype, "activations": activations}
    return _Equinox().convert(model, overrides, platform, dtype=dtype, **options)


def state(model: Any) -> dict[str, Any]:
    """The arrays of `model` by path, for `jdnn.save`. Packed weights are `Tensor`s, which take their layouts along."""
    return _Equinox().state(model)


def restore(model: M, state: Mapping[str, Any]) -> M:
    """A copy of `model` with the arrays of a `state`, which may come from a machine that packs weights otherwise.

    `model` may come from `eqx.filter_eval_shape`, and need not be converted: a layer is, if the state has its weights
    packed.
    """
    return _Equinox().restore(model, state)


_SWAPS: dict[type, type] = {
    **dict.fromkeys((Linear, eqx.nn.Linear), Linear),
    **dict.fromkeys((Conv, eqx.nn.Conv, eqx.nn.Conv1d, eqx.nn.Conv2d, eqx.nn.Conv3d), Conv),
    **dict.fromkeys((Embedding, eqx.nn.Embedding), Embedding),
}


class _Equinox(Framework):
    def is_holder(self, node: Any) -> bool:
        return isinstance(node, Frozen | Tensor | jax.ShapeDtypeStruct) or eqx.is_array(node)

    def is_container(self, node: Any) -> bool:
        return isinstance(node, Mapping | Sequence | eqx.nn.Shared)

    def value(self, holder: Any) -> Any:
        return _value(holder)

    def identity(self, holder: Any) -> int:
        return id(jax.tree.leaves(holder)[0])  # a `Tensor` is rebuilt with its tree; its data is not

    def role(self, node: Any) -> Role | None:
        role = Role("weight", op="inner_product", obstacle=None if type(node) in _SWAPS else framework.SUBCLASS)
        if isinstance(node, eqx.nn.Linear):
            return role
        if isinstance(node, eqx.nn.Embedding):
            return role._replace(kind="embedding")
        if isinstance(node, eqx.nn.Conv):
            if set(node.kernel_size) != {1} or node.groups != 1:
                return role._replace(obstacle=framework.WINDOW)
            if node.num_spatial_dims > 3:
                return role._replace(obstacle="it has more than 3 spatial axes")
            return role._replace(rank=node.num_spatial_dims + 2, may_be_plain=True)
        if isinstance(node, eqx.nn.ConvTranspose):
            return role._replace(obstacle=framework.TRANSPOSED)
        if isinstance(node, eqx.nn.GRUCell | eqx.nn.LSTMCell):
            return Role("weight_ih", obstacle="a recurrent cell holds bare arrays, and no layers")
        return None

    def readers(self) -> Readers:
        return Readers(eqx.Module)

    def opened(self, model: Any) -> tuple[Any, list[Use]]:
        computed: list[Use] = []
        return _expand(model, computed), computed

    def swapped(self, opened: Any, weights: Mapping[int, Any]) -> Any:
        holders = {identity: _holder(value) for identity, value in weights.items()}

        def is_swapped(node: Any) -> bool:
            return type(node) in _SWAPS and self.is_holder(node.weight) and self.identity(node.weight) in holders

        def swap(node: Any) -> Any:
            if not is_swapped(node):
                return node
            bias, original = getattr(node, "bias", None), getattr(node, "original_dtype", None)
            if original is None:
                original = node.weight.dtype
            elif isinstance(old := _value(node.weight), Tensor):
                original = unconverted_dtype(old, original, bias, getattr(node, "original_bias_dtype", None))
            types = {"original_dtype": original, "original_bias_dtype": getattr(bias, "dtype", None)}
            return _recast(node, weight=holders[self.identity(node.weight)], **types)

        return _collapse(jax.tree.map(swap, opened, is_leaf=is_swapped))

    def arrays(self, model: Any) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for steps, _, holder in self.holders(model):
            if (path := ".".join(steps)) in arrays:
                raise ValueError(f"each array of model must have a path of its own, got two at {path!r}")
            arrays[path] = _value(holder)
        return arrays

    def with_arrays(self, model: Any, values: Mapping[str, Any]) -> Any:
        def replaced(keys: Any, old: Any) -> Any:
            if (path := dotted(keys)) not in values or not self.is_holder(old):
                return old
            if isinstance(old, Tensor) and not is_frozen(old):
                return Tensor(values[path].data, format=old.format)
            return Frozen(values[path]) if isinstance(old, Frozen) else values[path]

        return jax.tree.map_with_path(replaced, model, is_leaf=self.is_holder)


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

    def computes(shared: Any) -> bool:
        own = set(map(id, jax.tree.leaves(shared.pytree)))
        return any(eqx.is_array(leaf) and id(leaf) not in own for leaf in jax.tree.leaves(shared()))

    def filled(shared: Any) -> Any:
        if eqx.filter_eval_shape(computes, shared):
            whole = eqx.tree_at(shared.where, shared.pytree, eqx.filter_eval_shape(shared.get, shared.pytree))
            computed.extend(Use("what an eqx.nn.Shared computes", id(leaf), "other") for leaf in jax.tree.leaves(whole))
        else:
            whole = shared()
        return eqx.tree_at(lambda s: s.pytree, shared, _expand(whole, computed))

    return _map_shared(filled, tree)


def _collapse(tree: Any) -> Any:
    return _map_shared(lambda shared: eqx.nn.Shared(_collapse(shared.pytree), shared.where, shared.get), tree)
