"""`jit`: `jax.jit` of `accelerate`, which also takes NNX objects and leaves that are no arrays.

Arguments that `jax.jit` takes as they are go straight to its fast path, with no look at them in Python. Others
show when JAX refuses them or traces them, and a function that has once needed more keeps that `_Mode`.
"""

from __future__ import annotations

import enum
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jdnn.compiler import accelerate, statics
from jdnn.core import private

_NNX_OPTIONS = {"graph", "graph_updates"}
_SHARDINGS = ("in_shardings", "out_shardings")

_traced_functions: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
"""JAX finds its traces by the function, so ``jit(f)`` again must bring the same one."""


class _Mode(enum.IntEnum):
    """What a call does beyond `jax.jit`. Each includes the one before."""

    PLAIN = enum.auto()
    STATICS = enum.auto()
    NNX = enum.auto()


_PLAIN = _Mode.PLAIN  # an enum's attribute is slow to read


class _Needs(Exception):
    """Ends a trace that is to begin again in this `mode`."""

    def __init__(self, mode: _Mode) -> None:
        self.mode = mode


def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit` of ``accelerate(fn)``, with all its `options`. Without `fn`, it is a decorator that has them.

    NNX objects among the arguments are updated as by `nnx.jit`. Leaves that are neither arrays nor numbers are
    static, as in `eqx.filter_jit`, and so are the numbers in an Equinox module. A `Tensor` that `fn` returns as it
    came stays one. The result has `lower`, `trace` and `eval_shape`.
    """
    if fn is None:
        return functools.partial(jit, **options)
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    return Jitted(fn, options)


class Jitted(accelerate.Accelerated):
    """What `jit` returns."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._given = fn, options
        self._function, self._model, self._options = _with_model_as_argument(fn, options)
        self._statics = self._options["static_argnums"], self._options["static_argnames"]
        self._jitted: dict[tuple[_Mode, bool], Any] = {}
        self._mode = _Mode.NNX if _is_for_nnx(options) else _Mode.STATICS if self._model else _Mode.PLAIN
        self._first = self._in_mode(self._mode, False)  # now, so that JAX checks the options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._mode is _PLAIN and not accelerate.is_enclosed.get():
            try:
                return self._first(*args, **kwargs)
            except _Needs as needs:
                self._mode = needs.mode
            except TypeError:
                if not self._hidden(args, kwargs)[2]:
                    raise
        result, mode = self._run("__call__", args, kwargs)
        return result if mode is _Mode.PLAIN else statics.shown(result)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return statics.shown(self._run("eval_shape", args, kwargs)[0])

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        stage, mode = self._run("trace", args, kwargs)
        return stage if mode is _Mode.PLAIN else _Stage(stage, self._model)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def clear_cache(self) -> None:
        for jitted in self._jitted.values():
            private.innermost_jit(jitted).clear_cache()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._fn, self._given)

    def __repr__(self) -> str:
        return f"jdnn.jit({self._fn!r})"

    def _run(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, _Mode]:
        own, named, has_statics = self._hidden(args, kwargs)
        mode = max(self._mode, _Mode.STATICS if has_statics else _Mode.PLAIN)
        if mode is not _Mode.NNX and statics.holds_nnx_objects((own, named)):
            mode = _Mode.NNX
        while True:
            self._mode = mode
            try:
                return getattr(self._in_mode(mode, accelerate.is_enclosed.get()), method)(*own, **named), mode
            except _Needs as needs:
                mode = needs.mode

    def _hidden(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any], bool]:
        """The arguments as JAX is to get them, and whether that hides any leaf."""
        args, (numbers, names) = (*self._model, *args), self._statics
        own = [
            x if i in numbers or i - len(args) in numbers else statics.hidden(x, f"argument {i - len(self._model)}")
            for i, x in enumerate(args)
        ]
        named = {name: x if name in names else statics.hidden(x, name) for name, x in kwargs.items()}
        return own, named, any(map(operator.is_not, (*own, *named.values()), (*args, *kwargs.values())))

    def _in_mode(self, mode: _Mode, is_enclosed: bool) -> Any:
        if (mode, is_enclosed) not in self._jitted:
            transform = private.nnx_jit if mode is _Mode.NNX else jax.jit
            self._jitted[mode, is_enclosed] = transform(_traced(self._function, mode, is_enclosed), **self._options)
        return self._jitted[mode, is_enclosed]


class _Stage:
    """JAX's traced, lowered or compiled function, for arguments with static leaves."""

    def __init__(self, stage: Any, model: tuple[Any, ...]) -> None:
        self._stage, self._model = stage, model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, *args: Any, **kwargs: Any) -> _Stage:
        return _Stage(self._stage.lower(*args, **kwargs), self._model)

    def compile(self, *args: Any, **kwargs: Any) -> _Stage:
        return _Stage(self._stage.compile(*args, **kwargs), self._model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = statics.hidden(((*self._model, *args), kwargs), "the arguments")
        return statics.shown(self._stage(*args, **kwargs))


def _is_for_nnx(options: dict[str, Any]) -> bool:
    nnx, shardings = sys.modules.get("flax.nnx"), jax.tree.leaves([options.get(name) for name in _SHARDINGS])
    return bool(nnx and (_NNX_OPTIONS & options.keys() or any(isinstance(s, nnx.StateSharding) for s in shardings)))


def _with_model_as_argument(fn: Any, options: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function, its first arguments and its options. A model that is called is no constant: its weights change."""
    options = options | private.static_and_donated(fn, options)
    shardings = options.get("in_shardings")
    if isinstance(fn, types.MethodType) and isinstance(fn.__self__, statics.nnx_kinds()):
        function, model = fn.__func__, fn.__self__
    elif any(map(accelerate.is_array, jax.tree.leaves(fn))):
        function, model = _call, fn
    else:
        return fn, (), options
    if shardings is not None and not isinstance(shardings, tuple | list):  # one for all would be the model's too
        return fn, (), options
    moved = {name: tuple(i + (i >= 0) for i in options[name]) for name in ("static_argnums", "donate_argnums")}
    return function, (model,), options | moved | ({} if shardings is None else {"in_shardings": (None, *shardings)})


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _traced(fn: Any, mode: _Mode, is_enclosed: bool) -> Callable[..., Any]:
    """The function that JAX traces. Inside another accelerated function, that one compiles its equations."""
    is_kept = isinstance(fn, types.FunctionType | functools.partial)
    known, own = (_traced_functions.setdefault(fn, {}), weakref.proxy(fn)) if is_kept else ({}, fn)
    target = weakref.ref(fn) if is_kept else lambda: own

    @functools.wraps(own, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        if mode is not _Mode.PLAIN:
            args, kwargs = statics.shown((args, kwargs))
        elif statics.holds_nnx_objects((args, kwargs)):
            raise _Needs(_Mode.NNX)
        elif statics.has_traced_a_number((args, kwargs)):
            raise _Needs(_Mode.STATICS)
        result = accelerate.call(target(), args, kwargs, returns_tensors=True, only_for_tensors=is_enclosed)
        hidden = statics.hidden(result, "the result")
        if mode is not _Mode.NNX and statics.holds_nnx_objects(result):
            raise _Needs(_Mode.NNX)
        if mode is _Mode.PLAIN and hidden is not result:
            raise _Needs(_Mode.STATICS)
        return hidden

    return known.setdefault((mode, is_enclosed), traced)
