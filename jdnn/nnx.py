"""Flax NNX models on jdnn: a `Linear` with a fused activation, and `convert` for the layers of an existing model."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(f"jdnn.nnx needs Flax: pip install 'jdnn[nnx]' ({error})") from error

from jdnn import migrations
from jdnn.compiler.accelerate import dotted
from jdnn.compiler.storage import is_frozen
from jdnn.conversion.recipes import Use
from jdnn.core.epilogue import PostOp
from jdnn.frameworks import models, variables
from jdnn.frameworks.conversions import Conversion
from jdnn.frameworks.framework import IMAGE_SIZE, Example, Framework, Matrices, accelerated, shaped
from jdnn.frameworks.layers import as_steps, chain, layer_weights, linear
from jdnn.frameworks.variables import Frozen
from jdnn.holders.folding import FOLDING, Folding, effective
from jdnn.holders.wrappers import Packed
from jdnn.tensor import Tensor, as_tensor

__all__ = [
    "Conv",
    "ConvTranspose",
    "Einsum",
    "Embed",
    "Frozen",
    "Linear",
    "LinearGeneral",
    "LoRALinear",
    "Packed",
    "convert",
    "restore",
    "state",
    "weights",
]

M = TypeVar("M", bound=nnx.Module)


def weights(variable: nnx.Variable) -> Tensor:
    """The kernel or the embedding that a layer holds in `variable`, or its gradient. A kernel may be folded."""
    return as_tensor(variables.held(variable), "the layer's weights")


def _old_variable(layer: Any) -> Any:
    variable = vars(layer).get("kernel", vars(layer).get("embedding"))
    return variable if isinstance(variable, nnx.Variable) and migrations.is_old(variable, Frozen) else None


def _unpickle(layer: Any, state: dict[str, Any]) -> None:
    vars(layer).update(state)
    if (variable := _old_variable(layer)) is not None:
        vars(layer).pop("folding", None)
        migrations.update_nnx_variable(variable, effective(_folding(layer)), layer.param_dtype)
        if not isinstance(variable, Frozen):
            variables.make_trainable(variable)
    is_converted = any(isinstance(x, variables.Converted) for x in vars(layer).values())
    if "jdnn_conversion" not in vars(layer) and is_converted:
        layer.jdnn_conversion = Conversion()


def _current(layer: Any) -> Any:
    """`layer`, or an updated copy if `nnx.merge` gave it a variable from an earlier jdnn's pickle."""
    if _old_variable(layer) is not None:
        _unpickle(layer := nnx.clone(layer), {})
    return layer


class Linear(nnx.Linear):
    """`nnx.Linear` with its bias and an activation fused into the product.

    Args:
        in_features: The length of the input's last axis.
        out_features: That of the result's.
        activation: A post-op without operands, such as ``post.gelu_tanh()``, or a list of them.
        **kwargs: Those of `nnx.Linear`, but for `dot_general` and `promote_dtype`.
    """

    jdnn_conversion: Conversion | None = None
    __setstate__ = _unpickle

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
        return linear(
            inputs,
            layer_weights(self.jdnn_conversion, "kernel", variables.held(self.kernel), bias),
            bias,
            dtype=self.dtype,
            preferred=self.preferred_element_type,
            precision=self.precision,
            post_ops=chain(self.activation, post_ops),
            out_sharding=out_sharding,
        )


@functools.cache
def _subclass(base: Any) -> Any:
    """What `convert` makes of a module of class `base`."""

    def compiled(method: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(method)(lambda self, *args, **kwargs: _call(method, self, args, kwargs))

    members: dict[str, Any] = {
        name: compiled(getattr(base, name)) for name in ("__call__", "attend") if name in dir(base)
    }
    members |= {
        "__module__": __name__,
        "__doc__": f"What `convert` makes of `{base.__name__}`: its calls run under `jdnn.accelerate`.",
        "__reduce_ex__": lambda self, _: (_blank, (base,), self.__getstate__()),
        "jdnn_conversion": None,
    }
    if base in (nnx.LoRALinear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.Embed):
        members["__setstate__"] = _unpickle
    return type(base)(base.__name__, (base,), members, pytree=jax.tree_util.is_tree_node(base))


def _blank(base: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(base))


LoRALinear = _subclass(nnx.LoRALinear)
LinearGeneral = _subclass(nnx.LinearGeneral)
Einsum = _subclass(nnx.Einsum)
Conv = _subclass(nnx.Conv)
ConvTranspose = _subclass(nnx.ConvTranspose)
Embed = _subclass(nnx.Embed)


def _call(method: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
    module = _current(module)
    if module.jdnn_conversion is None or not (tensors := _NNX.tensors(module)):
        return method(module, *args, **kwargs)
    leaves, tree = jax.tree.flatten((args, kwargs), lambda x: isinstance(x, Tensor | nnx.Pytree | nnx.Variable))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor | jax.Array | np.ndarray)}
    objects = [module, *(None if i in arrays else x for i, x in enumerate(leaves))]
    result, changed = _compiled(method, tree)(*nnx.split(objects), tensors, arrays)
    nnx.update(objects, changed)
    return result


@functools.lru_cache(256)
def _compiled(method: Callable[..., Any], tree: Any) -> Callable[..., Any]:
    """`method` as a pure function, which also returns the variables that it has changed."""

    def pure(graph: Any, state: Any, weights: dict[str, Any], arrays: dict[int, Any]) -> Any:
        module, *others = nnx.merge(graph, jax.tree.map(lambda x: x, state))
        objects = [_NNX.unconverted(module, weights), *others]
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(objects))}
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(others)])
        result = method(objects[0], *args, **kwargs)
        after = nnx.to_flat_state(nnx.state(objects))
        changed = {p: x for p, x in after if list(map(id, before.get(p, ()))) != list(map(id, jax.tree.leaves(x)))}
        return result, nnx.from_flat_state(changed)

    return jax.jit(accelerated(pure))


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
    """A copy of `model` whose layers run on jdnn.

    Weights of 8 or 4 bits are quantized and become `Frozen`; wider ones stay parameters, which hold a `Packed` where
    the layer is one product. Tied weights stay tied. An `Embed` is converted if `overrides` names it or it is tied to a
    converted layer. A warning names the layers that cannot be converted, and says why.

    Args:
        model: An `nnx.Module`, perhaps from `nnx.eval_shape`; it is not changed.
        dtype: The stored type of the weights. None converts only the layers that `overrides` names.
        example_args: Arguments for a call of `model`, as for `jdnn.convert`. With them the parameters of your own
            modules are converted too, the whole call runs under `jdnn.accelerate`, and the result is checked.
        overrides: Shell-style patterns of paths (``"blocks.*.up"``), each with a type, with None to leave the layers
            alone, or with a dict of `dtype` and the next four arguments. The first match counts.
        group_size: As in `jdnn.convert`.
        symmetric: As in `prepack`.
        scale_dtype: As in `prepack`.
        activations: As in `prepack`.
        max_error: As in `jdnn.convert`, for the call with `example_args`.
        calibration: Must be None. To calibrate, give the model to `jdnn.convert` as its `params`.
        platform: As in `prepack`.
        return_report: Whether to return ``(model, report)``, with the error and a row for each layer's weights.
    """
    models.refuse_calibration(calibration)
    options = {"group_size": group_size, "symmetric": symmetric, "scale_dtype": scale_dtype, "activations": activations}
    return models.convert(
        _NNX, _checked(model), example_args, overrides, platform, max_error, return_report, dtype=dtype, **options
    )


def state(model: nnx.Module) -> dict[str, Any]:
    """The arrays of `model` by path, for `jdnn.save`. Packed weights are `Tensor`s, which take their layouts along."""
    return models.state(_NNX, _checked(model))


def restore(model: M, state: Mapping[str, Any]) -> M:
    """A copy of `model` with the arrays of a `state`, which may come from a machine that packs weights otherwise.

    `model` may come from `nnx.eval_shape`, and need not be converted: a layer is, if the state has its weights packed.
    """
    return models.restore(_NNX, _checked(model), state)


def _checked(model: M) -> M:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, got {type(model).__name__}")
    return model


def _general_example(layer: Any) -> Example:
    rank = len(layer.batch_axis) + len(layer.axis) + 2 * max(map(abs, layer.axis), default=0) + 1
    extents = dict(zip(sorted(axis % rank for axis in layer.axis), layer.in_features, strict=True))
    shape = [{**extents, **layer.batch_axis}.get(axis, 2) for axis in range(rank)]
    return Example(("kernel",), len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features), shaped(shape))


def _einsum_example(layer: Any) -> Example:
    inputs, kernel, _ = re.split(",|->", layer.einsum_str)
    unnamed = "".join(map(str, range(len(layer.kernel_shape) - len(kernel.replace("...", "")))))
    extents = dict(zip(kernel.replace("...", unnamed), layer.kernel_shape, strict=False))
    shape = [extents.get(label, 2) for label in inputs.replace("...", unnamed)]
    return Example(("kernel",), len(layer.kernel_shape), shaped(shape))


def _product(layer: Any, x: jax.Array) -> jax.Array:
    return x @ layer.kernel[...]


def _look_up_and_attend(layer: Any, query: jax.Array) -> Any:
    return layer(jnp.zeros(2, jnp.int32)), layer.attend(query)


_STOCK = (
    *(Linear, LoRALinear, LinearGeneral, Einsum, Conv, Embed),
    *(nnx.Linear, nnx.LoRALinear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.Embed),
)
_OPERATIONS = {
    "dot_general": lax.dot_general,
    "dot_general_cls": None,
    "einsum_op": jnp.einsum,
    "conv_general_dilated": lax.conv_general_dilated,
    "mask": None,
}


def _is_stock(layer: Any) -> bool:
    """Whether `layer` computes what Flax's own would."""

    def is_usual(name: str) -> bool:
        given = getattr(layer, name, None)
        return given is None or given is _OPERATIONS[name] or getattr(given, "__module__", "").startswith("jdnn.")

    promotes = getattr(getattr(layer, "promote_dtype", None), "__module__", "").startswith("flax.")
    return type(layer) in _STOCK and promotes and all(map(is_usual, _OPERATIONS))


def _is_stock_linear(layer: Any) -> bool:
    """Whether `Linear` computes what `layer` does."""
    return type(layer) is nnx.Linear and _is_stock(layer)


def _folding(layer: Any) -> Folding | None:
    """How the kernel of `layer` becomes matrices, if it is a factor of a product."""
    if isinstance(layer, nnx.Linear):
        return Folding.in_order((), (layer.in_features,), (layer.out_features,))
    if isinstance(layer, nnx.LinearGeneral):
        return Folding.in_order(tuple(layer.batch_axis.values()), layer.in_features, layer.out_features)
    if isinstance(layer, nnx.Conv) and set(layer.kernel_size) == {1} and layer.feature_group_count == 1:
        return Folding.in_order((), layer.kernel_shape[:-1], layer.kernel_shape[-1:])
    if isinstance(layer, nnx.Einsum):
        return Folding.of_einsum(layer.einsum_str, tuple(layer.kernel_shape))
    return None


class _Flax(Framework):
    normalizers = (nnx.WeightNorm, nnx.SpectralNorm)

    def is_holder(self, node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    def is_module(self, node: Any) -> bool:
        return isinstance(node, nnx.Module) and not isinstance(node, nnx.List | nnx.Dict)

    def is_parameter(self, holder: Any) -> bool:
        return isinstance(holder, nnx.Param) and not isinstance(holder, nnx.LoRAParam)

    def value(self, holder: Any) -> Any:
        return variables.held(holder) if isinstance(holder, nnx.Variable) else holder

    def folding(self, holder: Any) -> Folding | None:
        return variables.folding(holder)

    def identity(self, holder: Any) -> int:
        return id(holder)

    def children(self, node: Any) -> list[tuple[str, Any]]:
        if isinstance(node, nnx.Pytree):
            return [(str(name), child) for name, child in vars(node).items() if not str(name).startswith("_pytree__")]
        return super().children(node)

    def example(self, module: Any) -> Example | None:
        if (example := self._example(module)) is None:
            return None
        folding, is_stock = _folding(module), _is_stock(module)
        if example.kind == "embedding" and is_stock:
            return example._replace(matrices=Matrices(op="inner_product"), is_stock=True)
        if folding is None or (folding.changes_nothing and not is_stock):
            return example
        return example._replace(matrices=Matrices(effective(folding)), is_stock=is_stock)

    def _example(self, module: Any) -> Example | None:
        if isinstance(module, nnx.Linear):
            example = Example(("kernel",), 2, shaped((2, module.in_features)))
            return example._replace(call=_product) if type(module) is Linear or _is_stock_linear(module) else example
        if isinstance(module, nnx.LinearGeneral):
            return _general_example(module)
        if isinstance(module, nnx.Einsum):
            return _einsum_example(module)
        if isinstance(module, nnx.Conv | nnx.ConvTranspose):
            rank = len(module.kernel_shape)
            return Example(("kernel",), rank, shaped((2, *[IMAGE_SIZE] * (rank - 2), module.in_features)))
        if isinstance(module, nnx.Embed):
            return Example(("embedding",), 2, shaped((2, module.features)), _look_up_and_attend, "embedding")
        return None

    def opened(self, model: Any) -> tuple[Any, list[Use]]:
        return nnx.clone(model), []

    def swapped(
        self, opened: Any, values: Mapping[int, Any], conversions: Mapping[int, Conversion], is_whole: bool
    ) -> Any:
        sites = list(self.sites(opened))
        new = {id(s.holder): _variable(values[id(s.holder)], s.holder) for s in sites if id(s.holder) in values}
        for site in sites:
            if id(site.holder) in new:
                _replace(site.nodes, site.path, new[id(site.holder)])
        for module in {id(node): node for site in sites for node in site.nodes if id(node) in conversions}.values():
            cls: Any = type(module)
            if _is_stock_linear(module) and not is_whole:
                module.__class__, module.activation = Linear, ()  # in place, so that every reference to it follows
            elif cls.__module__ != __name__:
                module.__class__ = _subclass(cls)
            module.jdnn_conversion = conversions[id(module)]
        return opened

    def arrays(self, model: Any) -> dict[str, Any]:
        return {_name(path): self.value(leaf) for path, leaf in nnx.to_flat_state(nnx.state(model))}

    def with_arrays(self, model: Any, values: Mapping[str, Any]) -> Any:
        model = nnx.clone(model)
        holders = {site.name: site.holder for site in self.sites(model)}
        others = {}
        for path, _ in nnx.to_flat_state(nnx.state(model)):
            if (name := _name(path)) in values and isinstance(holders.get(name), variables.Converted):
                variables.hold(holders[name], values[name])
            elif name in values:
                others[path] = values[name]
        nnx.update(model, nnx.from_flat_state(others))
        return model


_NNX = _Flax()


def _variable(value: Any, old: nnx.Variable) -> nnx.Variable:
    kind = nnx.Param if isinstance(old, Frozen) else type(old)
    if isinstance(value, Packed):
        metadata: dict[str, Any] = {FOLDING: value.folding}
        return Frozen(value.tensor, **metadata) if is_frozen(value.tensor) else variables.trainable(kind)(value)
    if isinstance(old, variables.Converted):
        return (kind.__bases__[-1] if isinstance(old, variables.Trainable) else kind)(value)
    return old.copy(value)


def _replace(nodes: Sequence[Any], path: Sequence[str], new: Any) -> None:
    """Puts `new` at the end of `path`. Python's own containers on the way are rebuilt."""
    last = max(i for i, node in enumerate(nodes) if isinstance(node, nnx.Pytree))
    name, rest = path[last], ".".join(path[last + 1 :])
    attributes = vars(nodes[last])
    (key,) = (key for key in attributes if str(key) == name)
    attributes[key] = jax.tree.map_with_path(
        lambda keys, x: new if dotted(keys) == rest else x,
        attributes[key],
        is_leaf=lambda x: isinstance(x, nnx.Variable | nnx.Pytree),
    )


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
