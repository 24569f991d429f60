"""Every use of what JAX and the frameworks do not make public. Each has a test, which shows when that has changed."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import checkify
from jax.experimental.layout import Format

_JITTED = type(jax.jit(abs))
_DEVICE = jax.memory.Space.Device


class Producer(NamedTuple):
    """An equation that is being traced: the name of its primitive, its parameters and its operands."""

    name: str
    params: Mapping[str, Any]
    inputs: Sequence[Any]


def producer(x: Any) -> Producer | None:
    """The equation that made `x`, if `x` is being traced to a jaxpr and is neither an argument nor a constant."""
    equation = getattr(x, "parent", None) if isinstance(x, jax.core.Tracer) else None
    inputs = getattr(equation, "in_tracers", None)
    return None if equation is None or inputs is None else Producer(equation.primitive.name, equation.params, inputs)


def placement(equation: Any) -> str | None:
    """The setting by which an equation is to run elsewhere or otherwise than its primitive says, if any."""
    context = equation.ctx
    if context.xla_metadata:
        return "xla_metadata"
    if getattr(context, "compute_type", None):  # from JAX 0.12 on, it is a primitive
        return "compute_on"
    for var in equation.outvars:
        if getattr(var.aval, "memory_space", _DEVICE) != _DEVICE:
            return "a memory space"
    return None


def rejitted(fn: Any, transform: Callable[[Any], Any]) -> Any:
    """If `fn` comes from `jax.jit`, `nnx.jit` or `eqx.filter_jit`: the same of the `transform` of its function."""
    nnx, eqx = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if isinstance(fn, _JITTED):
        inner, options = fn._fun, _jit_options(fn)  # type: ignore[attr-defined]
        if "in_shardings" in options:  # they describe arrays, and the outer call may be given a `Tensor` for one
            kept = ("in_shardings", "static_argnums", "static_argnames")
            jitted = jax.jit(inner, **{name: options[name] for name in kept})
            inner = functools.wraps(inner, updated=())(lambda *args, **kwargs: jitted(*args, **kwargs))
            del options["in_shardings"]
        return jax.jit(transform(inner), **options)
    if nnx and type(fn).__name__ in ("JitWrapped", "SimpleJitWrapped") and not getattr(fn, "partial_args", ()):
        options = {name: x for name, x in _jit_options(fn.jitted_fn).items() if name != "compiler_options"}
        options["out_shardings"] = fn.out_shardings
        if type(fn).__name__ == "JitWrapped":
            options |= {"in_shardings": _without_statics(fn), "graph": True, "graph_updates": True}
        else:
            options |= {"in_shardings": fn.in_shardings, "graph": fn.graph, "graph_updates": False}
        return nnx.jit(transform(fn.fun), **options)
    if eqx and type(fn).__name__ == "_JitWrapper":
        donate = {(True, True): "all", (False, True): "all-except-first", (False, False): "none"}
        mode = donate[fn.donate_first, fn.donate_rest]
        mode = mode if fn.filter_warning or mode == "none" else mode.replace("all", "warn")
        options = {name: x for name, x in _jit_options(fn._cached).items() if not name.startswith(("static", "donate"))}
        return eqx.filter_jit(transform(fn.__wrapped__), donate=mode, **options)
    return None


def static_and_donated(fn: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those four options of `jax.jit`, with the positions and names that it infers from the signature."""
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    stand_in = functools.wraps(fn, updated=())(lambda *args, **kwargs: None)
    found = _jit_options(jax.jit(stand_in, **{name: options[name] for name in names if name in options}))
    return {name: found[name] for name in names}


def nnx_jit(fn: Callable[..., Any], *, compiler_options: Any = None, **options: Any) -> Any:
    """`nnx.jit`, which lacks one of the options of `jax.jit`."""
    jitted = sys.modules["flax.nnx"].jit(fn, **options)
    if compiler_options:
        inner = jitted.jitted_fn
        jitted.jitted_fn = jax.jit(inner._fun, **_jit_options(inner) | {"compiler_options": compiler_options})
    return jitted


def can_update(x: Any) -> bool:
    """Whether an NNX object may be changed here, which it may not inside a transformation that it was made outside."""
    return x._can_update if hasattr(type(x), "_can_update") else x._pytree__state.trace_state.is_valid()


def innermost_jit(jitted: Any) -> Any:
    """The result of `jax.jit` in one of that or of `nnx.jit`."""
    return getattr(jitted, "jitted_fn", jitted)


def _without_statics(fn: Any) -> Any:
    """`nnx.jit` keeps its `in_shardings` with a None for each static argument."""
    if not isinstance(fn.in_shardings, tuple | list):
        return fn.in_shardings
    statics = fn.jitted_fn._jit_info.static_argnums
    return tuple(sharding for position, sharding in enumerate(fn.in_shardings) if position not in statics)


def _jit_options(jitted: Any) -> dict[str, Any]:
    info = jitted._jit_info
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames", "keep_unused", "inline")
    options = {name: getattr(info, name) for name in names} | {
        "compiler_options": dict(info.compiler_options_kvs) or None
    }
    if placed := {name: value for name in ("device", "backend") if (value := getattr(info, name)) is not None}:
        return options | placed
    for side in ("in", "out"):
        shardings, layouts = getattr(info, f"{side}_shardings_leaves"), getattr(info, f"{side}_layouts_leaves")
        if any(isinstance(sharding, jax.sharding.Sharding | jax.P) for sharding in shardings):
            formats = (s if layout is None else Format(layout, s) for s, layout in zip(shardings, layouts, strict=True))
            options[f"{side}_shardings"] = getattr(info, f"{side}_shardings_treedef").unflatten(formats)
    return options


def with_devices(ctx: Any, mesh: jax.sharding.Mesh) -> Any:
    """A lowering rule's context with the devices that `custom_partitioning` needs, which JAX gives to few rules."""
    axes = dataclasses.replace(ctx.module_context.axis_context, device_assignment=tuple(mesh.devices.flat))
    ctx.module_context.add_keepalive(callbacks := _Unsaved())
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes, keepalives=callbacks))


class _Unsaved(list[Any]):
    """What XLA calls while it compiles. A serialized executable has no use for it, and could not hold it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def check_as(primitive: Any, plain: Callable[..., list[jax.Array]]) -> None:
    """Has `checkify` look at ``plain(*arguments, **params)`` in the place of `primitive`."""

    def rule(*given: Any, **params: Any) -> tuple[Any, Any]:
        count = int(not isinstance(given[0], checkify.Error))  # from JAX 0.11 on, a context comes first
        context, (error, enabled, *arguments) = given[:count], given[count:]
        jaxpr = jax.make_jaxpr(lambda *arguments: plain(*arguments, **params))(*arguments)
        error, results = checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *arguments)
        return error, results if primitive.multiple_results else results[0]

    checkify.error_checks[primitive] = rule


def keras_layers(model: Any) -> list[Any]:
    """`model` and every layer in it, at any depth."""
    return model._flatten_layers()


def own_keras_weights(layer: Any) -> list[Any]:
    """The weights of `layer` without those of the layers in it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def build_keras_state(model: Any, batch: Any) -> None:
    """Creates the variables of the optimizer, the losses and the metrics, as `fit` does before its first step."""
    model._symbolic_build(data_batch=batch)


def is_saving_keras_hdf5() -> bool:
    """Whether Keras asks for configurations in order to write a model in its legacy format."""
    from keras.src.backend.common import global_state

    return bool(global_state.get_global_attribute("use_legacy_config"))


def compute_keras_values(cls: type, values: Callable[[Any], Any]) -> None:
    """Has the Keras variables of class `cls` hold no array, and read ``values(variable)`` in its place."""
    cls._value = property(values, lambda variable, _: None)  # type: ignore[attr-defined]


def keras_attributes(x: Any, is_root: bool) -> dict[str, Any]:
    """What a copy of a Keras object needs: no compiled step or its state, and no graph that only uses it."""
    emptied: dict[str, Any] = dict.fromkeys(("train_function", "test_function", "predict_function", "_jax_state"))
    emptied |= {name: [] for name in ("_losses", "_outbound_nodes", *["_inbound_nodes"] * is_root)}
    return {name: emptied.get(name, value) for name, value in vars(x).items()}


def renumber_keras_copy(x: Any, ids: Mapping[int, int]) -> None:
    """Mends the places where Keras knows an object by its `id`. `ids` maps those of the originals to the copies'."""
    attributes = vars(x)
    if type(x).__name__ == "Tracker":
        x.stored_ids = {store: {ids[i] for i in own if i in ids} for store, own in x.stored_ids.items()}
    if "_nodes_by_depth" in attributes:
        keys = (key.partition("_") for key in x._nodes)
        attributes["_nodes"] = {f"{ids[int(i)]}_{node}" for i, _, node in keys}
