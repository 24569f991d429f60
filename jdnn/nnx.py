"""Flax NNX layers on jdnn's products, and `convert`, which swaps them into an existing model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import opt_einsum
from jax import lax

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(f"jdnn.nnx needs Flax: pip install 'jdnn[nnx]' ({error})") from error

from jdnn.core.epilogue import PostOp
from jdnn.frameworks import framework, states
from jdnn.frameworks.folding import FORMAT, TO_FOLD, Folding, contract
from jdnn.frameworks.framework import Framework, Role
from jdnn.frameworks.layers import as_steps, chain, linear, pixels, unconverted_dtype
from jdnn.frameworks.readers import Readers
from jdnn.ops.quantization import dequantize
from jdnn.ops.take import take
from jdnn.rewrite.recipes import Use, is_frozen
from jdnn.tensor import Tensor, as_array, as_tensor

__all__ = [
    "Conv",
    "Einsum",
    "Embed",
    "Frozen",
    "Linear",
    "LinearGeneral",
    "LoRALinear",
    "convert",
    "restore",
    "state",
    "weights",
]

M = TypeVar("M", bound=nnx.Module)


class Frozen(nnx.Variable):
    """Holds quantized weights. It is no `nnx.Param`, so `nnx.grad` and an optimizer of parameters pass it by."""

    def set_value(self, value: Any, **options: Any) -> None:
        # Under a mesh, `nnx.eval_shape` would put one outline in place of the Tensor and all of its leaves.
        if not isinstance(value, jax.ShapeDtypeStruct):
            super().set_value(value, **options)


def weights(variable: nnx.Variable) -> Tensor:
    """The kernel or the embedding that a layer holds in `variable`, or its gradient.

    `nnx.Optimizer` needs a parameter to be one array. So a converted one is that, with its format as metadata.
    """
    return as_tensor(_value(variable), "the layer's weights")


def _value(variable: nnx.Variable) -> Any:
    held, metadata = variable.get_value(), variable.get_metadata()
    if FORMAT not in metadata:
        return held
    data = states.apply(metadata[TO_FOLD].fold, held) if TO_FOLD in metadata else held
    return Tensor(data, format=metadata[FORMAT])


def _bare_data(t: Tensor, metadata: Mapping[str, Any]) -> Any:
    """What a variable with this `metadata` holds of `t`."""
    return states.apply(metadata[TO_FOLD].unfold, t.data) if TO_FOLD in metadata else t.data


def _is_converted(variable: nnx.Variable) -> bool:
    return FORMAT in variable.get_metadata() or isinstance(variable.get_value(), Tensor)


def _unconverted_dtype(layer: Any, variable: nnx.Variable, t: Tensor) -> Any:
    """The type that `t`, the weights in `variable`, would have had they not been converted."""
    if not _is_converted(variable):
        return t.dtype
    return unconverted_dtype(t, layer.param_dtype, _bias(layer), getattr(layer, "original_bias_dtype", None))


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
        post_ops = chain(self.activation, post_ops)
        return _product(self, inputs, post_ops=post_ops, out_sharding=out_sharding)


def _made_by_convert(self: Any, *args: Any, **kwargs: Any) -> None:
    name = type(self).__name__
    raise TypeError(f"jdnn.nnx.{name} is made by `convert`, from an nnx.{name}")


class LoRALinear(nnx.LoRALinear):
    """What `convert` makes of `nnx.LoRALinear`. The adapter stays as it is; the product's kernel adds its result."""

    __init__ = _made_by_convert

    def __call__(self, x: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _product(self, x, addend=self.lora(x), out_sharding=out_sharding)


class LinearGeneral(nnx.LinearGeneral):
    """What `convert` makes of `nnx.LinearGeneral`, the layer of attention. It reads its kernel as a matrix."""

    __init__ = _made_by_convert

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        x = as_array(inputs, "inputs")
        batch, rows = range(len(self.batch_axis)), sorted(axis + x.ndim * (axis < 0) for axis in self.axis)
        columns = range(x.ndim, x.ndim + len(self.out_features))
        labels = range(x.ndim), [*batch, *rows, *columns], [axis for axis in range(columns.stop) if axis not in rows]
        fits = all(0 <= axis < x.ndim for axis in (*batch, *rows))
        if not fits or (y := _contract(self, labels, x, out_sharding)) is None:
            extents, axes = (*self.batch_axis.values(), *self.in_features), (*self.batch_axis, *self.axis)
            raise ValueError(f"inputs must have extents {extents} on axes {axes}, got shape {x.shape}")
        return y


class Einsum(nnx.Einsum):
    """What `convert` makes of `nnx.Einsum`. It reads its kernel as matrices, for the subscripts that it was made with.

    Subscripts given to a call may also read those transposed. Any others get the dequantized kernel.
    """

    __init__ = _made_by_convert
    folding: Folding

    def __call__(self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None) -> jax.Array:
        x, subscripts = as_array(inputs, "inputs"), (self.einsum_str if einsum_str is None else einsum_str)
        if "->" in subscripts and subscripts.count(",") == 1:
            operands = (subscripts, x.shape, self.folding.shape)
            terms, result, _ = opt_einsum.parser.parse_einsum_input(operands, shapes=True)
            if (y := _contract(self, (*terms.split(","), result), x, out_sharding)) is not None:
                return y
        plain, matrices = nnx.clone(self), _matrices(self)
        values = dequantize(matrices, _unconverted_dtype(self, self.kernel, matrices))
        plain.kernel = nnx.Param(self.folding.unfold(values))
        return nnx.Einsum.__call__(plain, x, subscripts, out_sharding)


class Conv(nnx.Conv):
    """What `convert` makes of a 1x1 `nnx.Conv`: a product for each pixel. It reads its kernel as a matrix."""

    __init__ = _made_by_convert

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        x, rank = as_array(inputs, "inputs"), len(self.kernel_size)
        if x.ndim <= rank:
            raise ValueError(f"inputs must have {rank} spatial axes and then channels, got shape {x.shape}")

        def per_axis(value: Any, default: int) -> list[Any]:
            value = default if value is None or isinstance(value, str) else value  # named padding adds nothing here
            return [value] * rank if isinstance(value, int) else list(value)

        padding = [(width, width) if isinstance(width, int) else width for width in per_axis(self.padding, 0)]
        x = pixels(x, per_axis(self.strides, 1), padding, per_axis(self.input_dilation, 1), "constant")
        return _product(self, x, out_sharding=out_sharding)


class Embed(nnx.Embed):
    """What `convert` makes of `nnx.Embed`: one packed table serves the look-up and `attend`."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        indices = jnp.zeros_like(inputs) if self.num_embeddings == 1 else inputs  # Flax gives that row for any index
        table = weights(self.embedding)
        dtype = _unconverted_dtype(self, self.embedding, table) if self.dtype is None else self.dtype
        rows = take(table, indices, dtype=dtype)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = weights(self.embedding)
        original = _unconverted_dtype(self, self.embedding, table)
        return linear(query, table.T, None, original=original, dtype=self.dtype, out_sharding=out_sharding)


def _folding(layer: Any) -> Folding | None:
    """How the kernel of `layer` becomes matrices; None if it is one, or if it is no factor of a product."""
    if isinstance(layer, nnx.LinearGeneral):
        return Folding.in_order(tuple(layer.batch_axis.values()), layer.in_features, layer.out_features)
    if isinstance(layer, nnx.Conv):
        return Folding.in_order((), layer.kernel_shape[:-1], layer.kernel_shape[-1:])
    if isinstance(layer, Einsum):
        return layer.folding
    if isinstance(layer, nnx.Einsum):
        return Folding.of_einsum(layer.einsum_str, tuple(layer.kernel_shape))
    return None


def _matrices(layer: Any) -> Tensor:
    value = _value(layer.kernel)
    folding = None if isinstance(value, Tensor) else _folding(layer)
    return as_tensor(value if folding is None else folding.fold(value), "the layer's weights")


def _bias(layer: Any) -> Any:
    return None if getattr(layer, "bias", None) is None else layer.bias.get_value()


def _linear(layer: Any, matrices: Tensor) -> Callable[..., jax.Array]:
    """`linear` with the types and the precision of `layer`, whose kernel is `matrices`."""
    return functools.partial(
        linear,
        original=_unconverted_dtype(layer, layer.kernel, matrices),
        dtype=layer.dtype,
        preferred=layer.preferred_element_type,
        precision=layer.precision,
    )


def _product(layer: Any, inputs: Any, **options: Any) -> jax.Array:
    matrices = _matrices(layer)
    return _linear(layer, matrices)(inputs, matrices, _bias(layer), **options)


def _contract(layer: Any, labels: Any, x: jax.Array, out_sharding: Any) -> jax.Array | None:
    folding, matrices = _folding(layer), _matrices(layer)
    assert folding is not None
    return contract(labels, x, matrices, folding, _bias(layer), out_sharding, _linear(layer, matrices))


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
    """A copy of `model` whose linear layers run on jdnn.

    Weights of 8 or 4 bits are quantized and prepacked, and become `Frozen`; wider ones keep their shape and order, and
    stay parameters. Tied weights stay tied. An `Embed` is converted if `overrides` names it or it is tied to a
    converted layer. A warning names the layers that cannot be converted, and says why.

    Args:
        model: An `nnx.Module`, perhaps from `nnx.eval_shape`; it is not changed.
        dtype: The stored type of the weights. None converts only the layers that `overrides` names.
        overrides: Shell-style patterns of paths (``"blocks.*.up"``), each with a type, with None to leave the layers
            alone, or with a dict of `dtype` and the next four arguments. The first match counts.
        group_size: As in `prepack`.
        symmetric: As in `prepack`.
        scale_dtype: As in `prepack`.
        activations: As in `prepack`.
        platform: As in `prepack`.
    """
    options = {"group_size": group_size, "symmetric": symmetric, "scale_dtype": scale_dtype, "activations": activations}
    return _NNX().convert(_checked(model), overrides, platform, dtype=dtype, **options)


def state(model: nnx.Module) -> dict[str, Any]:
    """The arrays of `model` by path, for `jdnn.save`. Packed weights are `Tensor`s, which take their layouts along."""
    return _NNX().state(_checked(model))


def restore(model: M, state: Mapping[str, Any]) -> M:
    """A copy of `model` with the arrays of a `state`, which may come from a machine that packs weights otherwise.

    `model` may come from `nnx.eval_shape`, and need not be converted: a layer is, if the state has its weights packed.
    """
    return _NNX().restore(_checked(model), state)


def _checked(model: M) -> M:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}")
    return model


_OURS = (Linear, LoRALinear, LinearGeneral, Einsum, Conv, Embed)
_SWAPS: dict[type, type] = {cls: ours for ours in _OURS for cls in (ours, *ours.__bases__)}
_OPERATIONS = {
    "dot_general": lax.dot_general,
    "einsum_op": jnp.einsum,
    "conv_general_dilated": lax.conv_general_dilated,
    "dot_general_cls": None,
}


def _obstacle(layer: Any) -> str | None:
    if isinstance(layer, nnx.ConvTranspose):
        return framework.TRANSPOSED
    if isinstance(layer, nnx.Conv) and (set(layer.kernel_size) != {1} or layer.feature_group_count != 1):
        return framework.WINDOW
    if type(layer) not in _SWAPS:
        return framework.SUBCLASS
    for name, usual in _OPERATIONS.items():
        given = getattr(layer, name, None)
        if given not in (None, usual) and not getattr(given, "__module__", "").startswith("jdnn."):
            return f"it has its own {name}"
    if not getattr(layer.promote_dtype, "__module__", "").startswith("flax."):
        return "it has its own promote_dtype"
    if getattr(layer, "mask", None) is not None:
        return "it has a mask"
    if isinstance(layer, nnx.Einsum) and _folding(layer) is None:
        return f"{layer.einsum_str!r} is no matrix product"
    return None


class _NNX(Framework):
    def is_holder(self, node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    def is_container(self, node: Any) -> bool:
        return isinstance(node, Mapping | Sequence)

    def value(self, holder: Any) -> Any:
        return _value(holder) if isinstance(holder, nnx.Variable) else holder

    def identity(self, holder: Any) -> int:
        return id(holder)

    def children(self, node: Any) -> list[tuple[str, Any]]:
        if isinstance(node, nnx.Pytree):
            return [(str(name), child) for name, child in vars(node).items()]
        return super().children(node)

    def role(self, node: Any) -> Role | None:
        if isinstance(node, nnx.Embed):
            return Role("embedding", "embedding", "inner_product", obstacle=_obstacle(node))
        if not isinstance(node, (*_SWAPS, nnx.ConvTranspose)):
            return None
        may_be_plain = isinstance(node, nnx.LoRALinear | nnx.Einsum | nnx.Conv) or bool(getattr(node, "batch_axis", 0))
        return Role("kernel", folding=_folding(node), obstacle=_obstacle(node), may_be_plain=may_be_plain)

    def readers(self) -> Readers:
        return Readers(nnx.Module, (nnx.state, nnx.variables, nnx.iter_graph), (nnx.merge,), (weights,))

    def opened(self, model: Any) -> tuple[Any, list[Use]]:
        return nnx.clone(model), []

    def swapped(self, opened: Any, weights: Mapping[int, Any]) -> Any:
        variables: dict[int, nnx.Variable] = {}
        layers = {id(owners[-1]): (owners[-1], old) for _, owners, old in self.holders(opened) if id(old) in weights}
        for layer, old in layers.values():
            role = self.role(layer)
            assert role is not None
            if id(old) not in variables:
                variables[id(old)] = _variable(weights[id(old)], old, role.folding)
            setattr(layer, role.attribute, variables[id(old)])
            held = _value(old)
            layer.param_dtype = _unconverted_dtype(layer, old, held) if isinstance(held, Tensor) else held.dtype
            layer.original_bias_dtype = getattr(_bias(layer), "dtype", None)
            if type(layer) is nnx.Linear:
                layer.activation = ()  # type: ignore[attr-defined]
            elif type(layer) is nnx.Einsum:
                layer.folding = role.folding  # type: ignore[attr-defined]
            layer.__class__ = _SWAPS[type(layer)]  # in place, so that every reference to the layer follows
        return opened

    def arrays(self, model: Any) -> dict[str, Any]:
        return {_name(path): self.value(leaf) for path, leaf in nnx.to_flat_state(nnx.state(model))}

    def with_arrays(self, model: Any, values: Mapping[str, Any]) -> Any:
        updates = {}
        for path, leaf in nnx.to_flat_state(nnx.state(model)):
            if (name := _name(path)) in values:
                is_bare_data = isinstance(leaf, nnx.Variable) and FORMAT in leaf.get_metadata()
                updates[path] = _bare_data(values[name], leaf.get_metadata()) if is_bare_data else values[name]
        model = nnx.clone(model)
        nnx.update(model, nnx.from_flat_state(updates))
        return model


def _variable(value: Any, old: nnx.Variable, folding: Folding | None) -> nnx.Variable:
    parameter = nnx.Param if isinstance(old, Frozen) else type(old)
    if not isinstance(value, Tensor):
        return parameter(value)
    if is_frozen(value):
        return Frozen(value)
    metadata: dict[str, Any] = {FORMAT: value.format} | ({TO_FOLD: folding} if folding else {})
    return parameter(_bare_data(value, metadata), **metadata)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
