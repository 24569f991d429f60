"""Keras 3 models on jdnn, with Keras's JAX back end. Importing this lets `load_model` open converted models."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

try:
    import keras
except ImportError as error:
    raise ImportError(
        f"jdnn.keras needs Keras on JAX: pip install 'jdnn[keras]', and set KERAS_BACKEND=jax ({error})"
    ) from error

from jdnn.compiler.accelerate import is_array
from jdnn.conversion.convert import convert as convert_weights
from jdnn.core import private
from jdnn.frameworks import keras_models
from jdnn.frameworks.keras_copies import copy_for_inference
from jdnn.frameworks.keras_models import ConvertedModel
from jdnn.frameworks.keras_variables import ConvertedVariable, converted_weights
from jdnn.tensor import Tensor

__all__ = ["ConvertedModel", "accelerate", "convert", "step"]

M = TypeVar("M")


def accelerate(model: M) -> M:
    """`model` itself, whose `predict`, `evaluate`, `fit` and `*_on_batch` now run on jdnn's kernels.

    It may be built and compiled before or afterwards. Its class, its weights and its files are as without jdnn. With
    `run_eagerly=True` or `jit_compile=False`, Keras runs its steps an operation at a time, and jdnn leaves them alone.
    """
    keras_models.accelerate_steps(_checked(model))
    return model


def convert(model: Any, *example_args: Any, **options: Any) -> Any:
    """An accelerated copy of `model` for inference, which holds its weights packed or quantized, and not as floats.

    It has the layers, the methods, the losses and the metrics of `model`, and saves and loads with its weights.

    Args:
        model: A built `keras.Model`; it is not changed.
        example_args: The arguments of a call, usually one batch of inputs. By default the shapes of `model.inputs`.
        options: Those of `jdnn.convert`. The paths in `overrides` and in the report are Keras's, such as
            ``"dense/kernel"``. With ``return_report=True`` the result is ``(model, report)``.
    """
    if not _checked(model).built or not model.weights:
        raise ValueError(f"model must have weights, got none in {model.name!r}: build it, or call it once")
    if held := converted_weights(model):
        raise ValueError(f"model must have float weights, got {held[0].path!r}, which is converted already")
    example_args = example_args or (_declared_inputs(model),)
    _check_example(model, example_args)
    copy, variables = copy_for_inference(model)
    result = convert_weights(keras_models.forward(copy), keras_models.named_weights(copy), *example_args, **options)
    weights, report = result if isinstance(result, tuple) else (result, None)

    new = dict(zip(map(id, copy.weights), weights.values(), strict=True))
    for variable in variables:
        own = jax.device_put(new.pop(id(variable), variable.value), may_alias=False)  # Keras's steps donate them
        if isinstance(own, Tensor):
            ConvertedVariable.replace(variable, own)
        else:
            variable.assign(own)
    example = [list(example_args), dict(options.get("example_kwargs") or {})]
    dtypes = sorted({variable.tensor.dtype.name for variable in converted_weights(copy)})
    ConvertedModel.adopt(copy, jax.tree.map(_symbolic, example), dtypes)
    return copy if report is None else (copy, report)


def step(model: Any, x: Any, y: Any = None, *, kind: str = "predict") -> tuple[Callable[..., Any], Any, Any]:
    """The accelerated step of `model` and its two arguments, as in ``jdnn.explain(*step(model, x))``, or `profile`.

    Args:
        model: A built `keras.Model`. The step changes none of its variables.
        x: One batch of inputs.
        y: Its targets.
        kind: "predict", or for a compiled model "test", as in `evaluate`, or "train", as in `fit`.
    """
    if kind not in keras_models.KINDS:
        raise ValueError(f"kind must be one of {keras_models.KINDS}, got {kind!r}")
    if not _checked(model).built:
        raise ValueError(f"model must be built, got {model.name!r}, which is not: build it, or call it once")
    state = []
    if kind != "predict":
        if not model.compiled:
            raise ValueError(f"model must be compiled for kind={kind!r}, got {model.name!r}, which is not")
        private.build_keras_state(model, (x, y))
        state = [model.optimizer.variables] * (kind == "train") + [model.metrics_variables]
    data = keras.utils.pack_x_y_sample_weight(x, y)
    state = [model.trainable_variables, model.non_trainable_variables, *state]
    return keras_models.new_step(model, kind), tuple([v.value for v in own] for own in state), data


def _checked(model: Any) -> Any:
    keras_models.check_backend()
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a keras.Model, got {type(model).__name__}")
    return model


def _check_example(model: Any, args: Sequence[Any]) -> None:
    if isinstance(args[0], str | type | np.dtype):
        raise TypeError(f"example_args must be a batch of inputs, got {args[0]!r}: pass a type as dtype={args[0]!r}")
    if not any(hasattr(x, "shape") for x in jax.tree.leaves(args)):
        raise TypeError(f"example_args must hold arrays, got {args[0]!r:.60}: pass one batch as a NumPy array")
    parameters = inspect.signature(model.call).parameters.values()
    if any(p.kind == p.VAR_POSITIONAL for p in parameters):
        return
    positional = (p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    names = list(itertools.takewhile(lambda name: name != "training", positional))
    if len(args) > len(names):
        raise TypeError(
            f"example_args must be the model's {', '.join(names)}, got {len(args)} arguments: pass no targets, "
            "several inputs as one list or dict, and options such as dtype by keyword"
        )


def _declared_inputs(model: Any) -> Any:
    """One row of the inputs with which a functional or a sequential model was built."""
    declared = getattr(model, "inputs" if isinstance(model, keras.Sequential) else "input", None)
    inputs = keras.tree.flatten(declared)
    if any(x is None or None in x.shape[1:] for x in inputs):
        raise ValueError(
            f"example_args must be given, as {model.name!r} has no inputs of known shapes, got none: pass one batch"
        )
    rows = [jax.ShapeDtypeStruct([1 if size is None else size for size in x.shape], x.dtype) for x in inputs]
    return rows[0] if len(rows) == 1 and isinstance(declared, list) else keras.tree.pack_sequence_as(declared, rows)


def _symbolic(x: Any) -> Any:
    if is_array(x) or isinstance(x, jax.ShapeDtypeStruct):
        return keras.KerasTensor(x.shape, np.dtype(jax.dtypes.canonicalize_dtype(x.dtype)).name)
    return x
