"""Equinox models on jdnn: a `Linear` with a fused activation, and `convert` for the layers of an existing model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, overload

import jax
import jax.numpy as jnp
from jax import lax

try:
    import equinox as eqx
except ImportError as error:
    raise ImportError(f"jdnn.equinox needs Equinox: pip install 'jdnn[equinox]' ({error})") from error

from jdnn import migrations
from jdnn.compiler.accelerate import dotted
from jdnn.compiler.storage import is_frozen
from jdnn.conversion.recipes import Use
from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import PostOp, Step
from jdnn.frameworks import models, states
from jdnn.frameworks.conversions import Conversion
from jdnn.frameworks.framework import IMAGE_SIZE, Example, Framework, Matrices, accelerated, shaped
from jdnn.frameworks.layers import as_steps, chain, layer_weights, linear
from jdnn.holders.dequantizing import Dequantizing
from jdnn.holders.wrappers import Packed, Wrapper
from jdnn.tensor import Tensor, as_array, as_tensor, settled_format

__all__ = ["Conv", "Embedding", "Frozen", "Linear", "Packed", "convert", "restore", "state"]

M = TypeVar("M")


class Frozen(Dequantizing, eqx.Module):
    """Holds quantized weights with every leaf as integers. Indexing, operators and `jax.numpy` get their values.

    Equinox trains each floating array, and weight decay shrinks one even behind `stop_gradient`. So scales and 8-bit
    floats are kept as their bits, which `eqx.filter_grad` passes by and `eqx.filter_jit` still traces.
    """

    bits: Wrapper
    leaf_dtypes: tuple[DType, ...] = eqx.field(static=True)

    def __init__(self, tensor: Tensor) -> None:
        def bits(leaf: jax.Array) -> jax.Array:
            return (
                leaf if dtypes.is_integer(leaf.dtype) else _bitcast(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
            )

        self.leaf_dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(tensor))
        self.bits = Wrapper(Tensor(*jax.tree.map(bits, tensor.leaves), format=settled_format(tensor)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        bits = state["bits"]
        vars(self).update(state, bits=Wrapper(bits) if isinstance(bits, Tensor) else bits)

    @property
    def tensor(self) -> Tensor:
        bits, tree = jax.tree.flatten(self.bits.tensor.leaves)
        leaves = jax.tree.unflatten(tree, [_bitcast(x, to) for x, to in zip(bits, self.leaf_dtypes, strict=True)])
        return Tensor(*leaves, format=settled_format(self.bits.tensor))

    def _held(self) -> tuple[Tensor, None]:
        return self.tensor, None


def _bitcast(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else states.apply(lambda x: lax.bitcast_convert_type(x, dtype), x)


def _unpickle(layer: Any, state: dict[str, Any]) -> None:
    vars(layer).update(state)
    if "jdnn_conversion" not in state:
        vars(layer)["jdnn_conversion"] = Conversion() if migrations.update_equinox_layer(layer) else None


class Linear(eqx.nn.Linear):
    """`eqx.nn.Linear` with its bias and an activation fused into the product. It also takes leading batch axes.

    The arguments are those of `eqx.nn.Linear`, and `activation`: a post-op without operands, such as
    ``post.gelu_tanh()``, or a list of them.
    """

    activation: tuple[Step, ...] = eqx.field(static=True, default=())
    jdnn_conversion: Conversion | None = eqx.field(static=True, default=None)

    __setstate__ = _unpickle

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
        self.jdnn_conversion = None

    def __call__(self, x: Any, *, key: jax.Array | None = None, post_ops: Sequence[PostOp] = ()) -> jax.Array:
        """``post_ops(activation(weight @ x + bias))``. `x` may be a `Tensor`, quantized or not."""
        x = as_array(x, "x")[..., None] if self.in_features == "scalar" else x
        as_tensor(x, "x")
        weight = layer_weights(self.jdnn_conversion, "weight", _EQUINOX.value(self.weight), self.bias)
        if weight.ndim != 2:
            raise ValueError(f"weight must be a matrix, got shape {weight.shape}: map or scan over a stack of layers")
        y = linear(x, weight.T, self.bias, post_ops=chain(self.activation, post_ops))
        return y[..., 0] if self.out_features == "scalar" else y


@functools.cache
def _subclass(base: Any) -> Any:
    """What `convert` makes of a module of class `base`."""

    def unconverted(module: Any, weights: dict[str, Any], args: Any, kwargs: Any) -> Any:
        return base.__call__(_EQUINOX.unconverted(module, weights), *args, **kwargs)

    compiled = eqx.filter_jit(accelerated(unconverted))

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.jdnn_conversion is None:
            return base.__call__(self, *args, **kwargs)
        return compiled(self, _EQUINOX.tensors(self, but=Linear), args, kwargs)

    members: dict[str, Any] = {
        "__module__": __name__,
        "__doc__": f"What `convert` makes of `{base.__name__}`: its calls run under `jdnn.accelerate`.",
        "__annotations__": {"jdnn_conversion": Conversion | None},
        "__reduce_ex__": lambda self, _: (_blank, (base,), vars(self)),
        "jdnn_conversion": eqx.field(static=True, default=None, kw_only=True),
    }
    if "__call__" in dir(base):
        members["__call__"] = call
    if base in (eqx.nn.Conv, eqx.nn.Embedding):
        members["__setstate__"] = _unpickle
    return type(base)(base.__name__, (base,), members)


def _blank(base: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(base))


Conv = _subclass(eqx.nn.Conv)
Embedding = _subclass(eqx.nn.Embedding)


@overload
def convert(model: M, dtype: Any, *, return_report: Literal[True], **options: Any) -> tuple[M, Any]: ...
@overload
def convert(model: M, dtype: Any, **options: Any) -> M: ...
def convert(  # type: ignore[misc]
    model: M,
    dtype: Any,
    *,
    example_args: Sequence[Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    scale_dtype: Any = None,
    activations: Any = None,
    max_error: float | None = None,
    calibration: None = None,
    platform: str | None = None,
    return_report: bool = False,
) -> Any:
    """A copy of `model`, any pytree, whose layers run on jdnn.

    Weights of 8 or 4 bits are quantized and become `Frozen`; wider ones stay trainable, as `Packed` where the layer is
    one product. Weights tied by `eqx.nn.Shared`, or by being one array, stay tied. An `Embedding` is converted if
    `overrides` names it or it is tied to a converted layer. A warning names the layers that cannot be converted, and
    says why.

    The arguments are those of `jdnn.nnx.convert`.
    """
    models.refuse_calibration(calibration)
    options = {"group_size": group_size, "symmetric": symmetric, "scale_dtype": scale_dtype, "activations": activations}
    return models.convert(
        _EQUINOX, model, example_args, overrides, platform, max_error, return_report, dtype=dtype, **options
    )


def state(model: Any) -> dict[str, Any]:
    """The arrays of `model` by path, for `jdnn.save`. Packed weights are `Tensor`s, which take their layouts along."""
    return models.state(_EQUINOX, model)


def restore(model: M, state: Mapping[str, Any]) -> M:
    """A copy of `model` with the arrays of a `state`, which may come from a machine that packs weights otherwise.

    `model` may come from `eqx.filter_eval_shape`, and need not be converted: a layer is, if the state has its weights
    packed.
    """
    return models.restore(_EQUINOX, model, state)


_STOCK = (
    *(Linear, Conv, Embedding),
    *(eqx.nn.Linear, eqx.nn.Conv, eqx.nn.Conv1d, eqx.nn.Conv2d, eqx.nn.Conv3d, eqx.nn.Embedding),
)


class _Equinox(Framework):
    normalizers = (eqx.nn.WeightNorm, eqx.nn.SpectralNorm)

    def is_holder(self, node: Any) -> bool:
        return isinstance(node, Frozen | Packed | Tensor | jax.ShapeDtypeStruct) or eqx.is_array(node)

    def is_module(self, node: Any) -> bool:
        return isinstance(node, eqx.Module) and not isinstance(node, eqx.nn.Shared)

    def is_parameter(self, holder: Any) -> bool:
        return True

    def value(self, holder: Any) -> Any:
        return holder.tensor if isinstance(holder, Frozen | Packed) else holder

    def identity(self, holder: Any) -> int:
        return id(jax.tree.leaves(holder)[0])  # a `Tensor` is rebuilt with its tree; its data is not

    def example(self, module: Any) -> Example | None:
        example = self._example(module)
        if example is None or type(module) not in _STOCK:
            return example
        if isinstance(module, eqx.nn.Conv) and (
            set(module.kernel_size) != {1} or module.groups > 1 or example.rank > 5
        ):
            return example
        return example._replace(matrices=Matrices(None, "inner_product", example.rank), is_stock=True)

    def _example(self, module: Any) -> Example | None:
        if isinstance(module, eqx.nn.Linear):
            example = Example(("weight",), 2, shaped(() if module.in_features == "scalar" else (module.in_features,)))
            return example._replace(call=eqx.nn.Linear.__call__) if type(module) is Linear else example
        if isinstance(module, eqx.nn.Conv | eqx.nn.ConvTranspose):
            rank = module.num_spatial_dims
            return Example(("weight",), rank + 2, shaped((module.in_channels, *[IMAGE_SIZE] * rank)))
        if isinstance(module, eqx.nn.Embedding):
            return Example(("weight",), 2, lambda _: [jax.ShapeDtypeStruct((), jnp.int32)], kind="embedding")
        if isinstance(module, eqx.nn.GRUCell | eqx.nn.LSTMCell):
            example = Example(("weight_ih", "weight_hh"), 2, shaped((module.input_size,), (module.hidden_size,)))
            is_lstm = isinstance(module, eqx.nn.LSTMCell)
            return example._replace(call=lambda cell, x, h: cell(x, (h, h))) if is_lstm else example
        return None

    def opened(self, model: Any) -> tuple[Any, list[Use]]:
        computed: list[Use] = []
        return _expand(model, computed), computed

    def swapped(
        self, opened: Any, values: Mapping[int, Any], conversions: Mapping[int, Conversion], is_whole: bool
    ) -> Any:
        holders = {
            key: Frozen(x.tensor) if isinstance(x, Packed) and is_frozen(x.tensor) else x for key, x in values.items()
        }

        def swap(node: Any) -> Any:
            if self.is_holder(node):
                return holders.get(self.identity(node), node)
            if jax.tree_util.all_leaves([node]):
                return node
            new = jax.tree.map(swap, node, is_leaf=lambda child: child is not node)
            return _recast(new, conversions[id(node)], is_whole) if id(node) in conversions else new

        return _collapse(swap(opened))

    def arrays(self, model: Any) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for site in self.sites(model):
            if site.name in arrays:
                raise ValueError(f"each array of model must have a path of its own, got two at {site.name!r}")
            arrays[site.name] = self.value(site.holder)
        return arrays

    def with_arrays(self, model: Any, values: Mapping[str, Any]) -> Any:
        def replaced(keys: Any, old: Any) -> Any:
            if (path := dotted(keys)) not in values or not self.is_holder(old):
                return old
            if isinstance(old, Frozen | Packed) and isinstance(values[path], Tensor):
                return type(old)(values[path])
            return values[path]

        return jax.tree.map_with_path(replaced, model, is_leaf=self.is_holder)


_EQUINOX = _Equinox()


def _recast(module: Any, conversion: Conversion, is_whole: bool) -> Any:
    """`module` as an instance of jdnn's class, without drawing new weights in its `__init__`."""
    cls: Any = type(module)
    if cls is eqx.nn.Linear and not is_whole:
        cls = Linear
    elif cls in (eqx.nn.Conv1d, eqx.nn.Conv2d, eqx.nn.Conv3d):
        cls = Conv
    new: Any = object.__new__(cls if cls.__module__ == __name__ else _subclass(cls))
    defaults = {"activation": ()} if type(new) is Linear else {}
    vars(new).update(defaults | vars(module), jdnn_conversion=conversion)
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
