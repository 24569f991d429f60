"""What `jdnn.keras` changes in a model: the steps of one that is accelerated, and the class of one that is converted.

A converted model's file is a promise to later versions, and docs/frameworks.md gives its format.
"""

from __future__ import annotations

import functools
import inspect
import tempfile
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np

from jdnn.checkpoints.serialization import load, save
from jdnn.conversion.convert import convert
from jdnn.core import private
from jdnn.frameworks.keras_variables import (
    ConvertedVariable,
    accelerated_step,
    converted_weights,
    freeze,
    stored_variables,
)
from jdnn.tensor import Tensor, pack

KINDS = ("predict", "test", "train")
_FORMAT = 1
_PREFIX = "jdnn."
_NO_HDF5 = "filepath must end in '.keras' for a converted model, or one that holds it"
_register = keras.saving.register_keras_serializable("jdnn", "ConvertedModel")


def check_backend() -> None:
    if (backend := keras.config.backend()) != "jax":
        raise RuntimeError(
            f"Keras's back end must be 'jax' for jdnn, got {backend!r}: set KERAS_BACKEND=jax before importing Keras"
        )
    if keras.config.is_nnx_enabled():
        raise RuntimeError("Keras's NNX mode must be off for jdnn.keras, got it on: set KERAS_NNX_ENABLED=false")


def accelerate_steps(model: Any) -> None:
    """Sets attributes of the instance, so that its class, its configuration and its files stay as they are."""
    for kind in KINDS:
        vars(model)[f"make_{kind}_function"] = functools.partial(_make_function, model, kind)
        setattr(model, f"{kind}_function", None)


def new_step(model: Any, kind: str) -> Callable[..., Any]:
    """A function that JAX has not traced: an old trace has the loss and the optimizer of an earlier `compile`."""
    step = getattr(model, f"{kind}_step")
    step = step.args[-1] if isinstance(step, functools.partial) and step.func is accelerated_step else step
    return functools.partial(accelerated_step, model, kind, step)


def _make_function(model: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
    vars(model)[f"{kind}_step"] = new_step(model, kind)
    return getattr(type(model), f"make_{kind}_function")(model, *args, **kwargs)


def named_weights(model: Any) -> OrderedDict[str, Any]:
    """The values of `model.weights` by their paths. Keras lets those repeat, and then the second ends in "#2"."""
    named: OrderedDict[str, Any] = OrderedDict()
    for variable in model.weights:
        path, count = variable.path, 1
        while path in named:
            path = f"{variable.path}#{(count := count + 1)}"
        named[path] = variable.value
    return named


def forward(model: Any) -> Callable[..., Any]:
    """The model's call for inference, as a function of its `named_weights`."""
    mode = {"training": False} if "training" in inspect.signature(model.call).parameters else {}

    def call(weights: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(map(id, model.weights), weights.values(), strict=True))
        lists = model.trainable_variables, model.non_trainable_variables
        state = ([given.get(id(v), v) for v in own] for own in lists)
        return model.stateless_call(*state, *args, **mode | kwargs)[0]

    return call


@_register
class ConvertedModel:
    """What `convert` adds to the class of a model, as the first base of a subclass."""

    jdnn: types.SimpleNamespace

    @staticmethod
    def adopt(model: Any, example: Any, dtypes: Sequence[str]) -> None:
        """Gives `model` that subclass.

        Args:
            example: ``[args, kwargs]`` of a call, with a `KerasTensor` for each array.
            dtypes: The stored types of its converted weights.
        """
        base: Any = type(model)
        plain = object.__new__(base)  # the same model, as Keras describes it in a file
        object.__setattr__(plain, "__dict__", vars(model))
        vars(model)["jdnn"] = types.SimpleNamespace(example=example, dtypes=list(dtypes), plain=plain)
        object.__setattr__(model, "__class__", _subclass(base))
        freeze(model)
        accelerate_steps(model)

    def build_from_config(self, config: Any) -> None:
        """Keras builds the optimizer of a model that it loads after this, and before it reads any weights."""
        super().build_from_config(config)  # type: ignore[misc]
        freeze(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Batch normalization keeps and uses its moving statistics, also in a model that trains."""
        norms = [
            x for x in private.keras_layers(self) if isinstance(x, keras.layers.BatchNormalization) and x.trainable
        ]
        for layer in norms:
            layer.trainable = False
        try:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        finally:
            for layer in norms:  # `evaluate` adds the regularizers of trainable layers only
                layer.trainable = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Keras's loader is a method of the class, and `pickle` cannot find a class that `adopt` has made."""
        reduced: Any = super().__reduce__()
        loader, arguments = reduced
        return _unpickled, (getattr(keras.Model, loader.__name__), *arguments)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if str(filepath).endswith((".h5", ".hdf5")):  # before Keras empties the file
            raise ValueError(f"{_NO_HDF5}, got {str(filepath)!r}")
        return super().save(filepath, *args, **kwargs)  # type: ignore[misc]

    @property
    def variables(self) -> list[Any]:
        return stored_variables(super().variables)  # type: ignore[misc]

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "a model from `jdnn.keras.convert` is for inference, and cannot be trained: "
            "train `jdnn.keras.accelerate(original)`, and convert that afterwards"
        )

    train_on_batch = fit

    def get_config(self) -> dict[str, Any]:
        if private.is_saving_keras_hdf5():
            raise ValueError(f"{_NO_HDF5}, got one of the legacy HDF5 format")
        model, example = keras.saving.serialize_keras_object([self.jdnn.plain, self.jdnn.example])
        model.pop("compile_config", None)  # Keras stores it beside this configuration
        return {"format": _FORMAT, "model": model, "example": example, "dtypes": self.jdnn.dtypes}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        """The model with float weights, which `load_own_variables` replaces."""
        check_backend()
        if config.get("format") != _FORMAT:
            raise ValueError(
                f"a converted model's format must be {_FORMAT}, got {config.get('format')!r}: upgrade jdnn"
            )
        model, example = keras.saving.deserialize_keras_object([config["model"], config["example"]], custom_objects)
        ConvertedModel.adopt(model, example, config["dtypes"])
        return model

    def save_own_variables(self, store: Any) -> None:
        """Keras calls this before it goes through the layers."""
        _intercept(self, "save_own_variables", _save_layer, store)

    def load_own_variables(self, store: Any) -> None:
        freeze(self)
        is_new = not converted_weights(self)
        outlines = {dtype: _outlines(self, dtype) for dtype in self.jdnn.dtypes} if is_new else {}
        _intercept(self, "load_own_variables", functools.partial(_load_layer, outlines), store)


def _unpickled(loader: Callable[..., Any], *arguments: Any) -> Any:
    """To find this, `pickle` imports the module, which registers `ConvertedModel`."""
    return loader(*arguments)


@functools.cache
def _subclass(base: type) -> type:
    cls = _register(type(base)("ConvertedModel", (ConvertedModel, base), {"__module__": "jdnn.keras"}))
    _register(ConvertedModel)  # both are saved under one name, which must lead to this one
    return cls


def _intercept(model: Any, name: str, method: Callable[..., None], store: Any) -> None:
    """Has ``method(layer, layer's own method, store)`` save or load the model's own variables, and then each layer's.

    A layer does so once, as Keras reaches it next. One that is saved without the model writes its values as floats.
    """

    def once(layer: Any, store: Any) -> None:
        method(layer, getattr(type(layer), name).__get__(layer), store)
        del vars(layer)[name]  # only now, as Keras comes back to a layer that has failed

    for layer in filter(private.own_keras_weights, private.keras_layers(model)[1:]):
        vars(layer)[name] = functools.partial(once, layer)
    method(model, getattr(super(ConvertedModel, model), name), store)


def _keys(weights: Sequence[Any]) -> list[str]:
    return [f"{_PREFIX * isinstance(v, ConvertedVariable)}{i}" for i, v in enumerate(weights)]


def _save_layer(layer: Any, plain: Callable[[Any], None], store: Any) -> None:
    weights = private.own_keras_weights(layer)
    if not any(isinstance(v, ConvertedVariable) for v in weights):
        return plain(store)
    for key, variable in zip(_keys(weights), weights, strict=True):
        store[key] = _as_bytes(variable.tensor) if isinstance(variable, ConvertedVariable) else variable


def _load_layer(
    outlines: Mapping[str, Mapping[int, Any]], layer: Any, plain: Callable[[Any], None], store: Any
) -> None:
    """With `outlines`, the model is new, and its variables become converted as the file has them."""
    weights, came = private.own_keras_weights(layer), sorted(store.keys())
    if not any(key.startswith(_PREFIX) for key in (*came, *_keys(weights))):
        return plain(store)
    keys = [f"{_PREFIX}{key}" if outlines and f"{_PREFIX}{key}" in came else key for key in _keys(weights)]
    if sorted(keys) != came:
        raise ValueError(
            f"the file must have the variables {keys} of the layer {layer.name!r}, got {came}: load float weights "
            "into the original model and convert that, and open a model that was converted otherwise with `load_model`"
        )
    for key, variable in zip(keys, weights, strict=True):
        if isinstance(variable, ConvertedVariable):
            variable.tensor = _from_bytes(store[key], variable.tensor)
        elif key.startswith(_PREFIX):
            ConvertedVariable.replace(variable, _for_this_machine(_from_bytes(store[key]), variable, outlines))
        else:
            variable.assign(store[key])


def _as_bytes(t: Tensor) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, "tensor"), t)
        return np.fromfile(path, np.uint8)


def _from_bytes(content: Any, like: Tensor | None = None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        np.asarray(content).tofile(path := Path(folder, "tensor"))
        return load(path, like=like)


def _for_this_machine(t: Any, variable: Any, outlines: Mapping[str, Mapping[int, Any]]) -> Tensor:
    """`t` with the blocks that the kernels read here. Its codes stay as they are."""
    if not isinstance(t, Tensor) or t.shape != tuple(variable.shape):
        raise ValueError(f"the file's {variable.path!r} must be a Tensor of shape {variable.shape}, got {t!r}")
    wanted = outlines.get(t.dtype.name, {}).get(id(variable))
    return pack(t, wanted.layout) if isinstance(wanted, Tensor) and wanted.layout.blocks != t.layout.blocks else t


def _outlines(model: Any, dtype: str) -> dict[int, Any]:
    """By the `id` of its variable, each of `model.weights` as `convert` would lay it out here. Nothing is computed."""
    example = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, keras.KerasTensor) else x, model.jdnn.example
    )

    def call(weights: Any, args: Any, kwargs: Any) -> Any:
        return forward(model)(weights, *args, **kwargs)

    def converted(weights: Any) -> Any:
        return convert(call, weights, *example, overrides={"*": dtype})

    return dict(zip(map(id, model.weights), jax.eval_shape(converted, named_weights(model)).values(), strict=True))
