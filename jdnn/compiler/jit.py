"""`jit`: `jax.jit` of `accelerate`, which also takes NNX objects and leaves that are no arrays.

Arguments that `jax.jit` takes as they are go straight to its fast path, with no look at them in Python. Others
show when JAX refuses them or traces them, and a function that has once needed more keeps that `_Mode`.
"""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from jdnn.compiler import accelerate, statics
from jdnn.core import private

_NNX_OPTIONS = {"graph", "graph_updates"}
_FIRST_DONATED = {"all": 0, "warn": 0, "all-except-first": 1, "warn-except-first": 1, "none": None}
"""By the option `donate` of `eqx.filter_jit`."""
_MOST_ARGUMENTS = 256
_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

_traced_functions: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
"""JAX finds its traces by the function, so ``jit(f)`` again must bring the same one."""


class _Mode(enum.IntEnum):
    """What a call does beyond `jax.jit`."""

    PLAIN = enum.auto()
    STATICS = enum.auto()
    NNX = enum.auto()
    COPIES = enum.auto()
    """NNX objects are pytrees, as they are to `jax.jit`, where `nnx.jit` would refuse them."""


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
    options = _without_donate(fn, options)
    is_method = isinstance(fn, types.MethodType) and isinstance(fn.__self__, statics.nnx_kinds())
    shardings = options.get("in_shardings")
    if not (is_method or statics.is_model(fn)) or not isinstance(shardings, tuple | list | None):
        return Jitted(fn, options)
    moved = options | private.static_and_donated(fn, options)
    moved |= {name: tuple(i + (i >= 0) for i in moved[name]) for name in ("static_argnums", "donate_argnums")}
    moved |= {} if shardings is None else {"in_shardings": (None, *shardings)}
    function, model = (fn.__func__, fn.__self__) if is_method else (_call, fn)  # type: ignore[attr-defined]
    return JittedModel(model, Jitted(function, moved), _Options(options))


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _without_donate(fn: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    options = dict(options)
    if (donate := options.pop("donate", "none")) not in _FIRST_DONATED:
        raise ValueError(f"donate must be one of {', '.join(map(repr, _FIRST_DONATED))}, got {donate!r}")
    if (first := _FIRST_DONATED[donate]) is None:
        return options
    kinds, star = [p.kind for p in inspect.signature(fn).parameters.values()], inspect.Parameter.VAR_POSITIONAL
    positional = _MOST_ARGUMENTS if star in kinds else sum(kind < star for kind in kinds)
    return options | {"donate_argnums": tuple(range(first, positional))}


class Jitted(accelerate.Accelerated):
    """What `jit` makes of a function."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options | private.static_and_donated(fn, options)
        self._jitted: dict[tuple[_Mode, bool], Any] = {}
        self._mode, self._hides_numbers = _first_mode(options), False
        self._first = self._in_mode(self._mode, False)  # now, so that JAX checks the options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        hides_numbers = self._hides_numbers
        if self._mode is _PLAIN and not accelerate.is_enclosed.get():
            try:
                return self._first(*args, **kwargs)
            except _Needs as needs:
                self._mode = needs.mode
            except (TypeError, IndexError):
                if not self._hidden(args, kwargs, False)[2] and not (hides_numbers := self._may_hide(args, kwargs)):
                    raise
        result, mode = self._run("__call__", args, kwargs, hides_numbers)
        return result if mode is _PLAIN else statics.shown(result)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return statics.shown(self._run("eval_shape", args, kwargs, self._hides_numbers)[0])

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        stage, mode = self._run("trace", args, kwargs, self._hides_numbers)
        return stage if mode is _PLAIN else _Stage(stage, self._hides_numbers)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def clear_cache(self) -> None:
        for jitted in self._jitted.values():
            private.innermost_jit(jitted).clear_cache()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._fn, self._options)

    def __repr__(self) -> str:
        return f"jdnn.jit({self._fn!r})"

    def _run(self, method: str, args: Any, kwargs: Any, hides_numbers: bool) -> tuple[Any, _Mode]:
        own, named, has_statics = self._hidden(args, kwargs, hides_numbers)
        objects = statics.nnx_objects([*own, *named.values()])
        needed = _Mode.NNX if objects else _Mode.STATICS if has_statics else _PLAIN
        self._mode = max(self._mode, needed)
        are_foreign = bool(objects) and not any(map(private.can_update, objects))  # made outside a `vmap` or the like
        mode = _Mode.COPIES if are_foreign else self._mode
        try:
            result = getattr(self._in_mode(mode, accelerate.is_enclosed.get()), method)(*own, **named)
            self._hides_numbers = hides_numbers
            return result, mode
        except _Needs as needs:
            self._mode = needs.mode
        except (TypeError, IndexError):
            if hides_numbers or not (hides_numbers := self._may_hide(args, kwargs)):
                raise
        return self._run(method, args, kwargs, hides_numbers)

    def _may_hide(self, args: Any, kwargs: Any) -> bool:
        """Whether a trace that has failed may be meant for `eqx.filter_jit`, to which every number is static."""
        with_numbers, without = (jax.tree.leaves(self._hidden(args, kwargs, hides)[:2]) for hides in (False, True))
        return len(without) < len(with_numbers) and bool(statics.equinox_modules((args, kwargs)))

    def _hidden(self, args: Any, kwargs: Any, hides_numbers: bool) -> tuple[list[Any], dict[str, Any], bool]:
        """The arguments as JAX is to get them, and whether that hides any leaf."""
        positions, names = self._options["static_argnums"], self._options["static_argnames"]
        own = [
            x if i in positions or i - len(args) in positions else statics.hidden(x, f"argument {i}", hides_numbers)
            for i, x in enumerate(args)
        ]
        named = {name: x if name in names else statics.hidden(x, name, hides_numbers) for name, x in kwargs.items()}
        return own, named, any(map(operator.is_not, (*own, *named.values()), (*args, *kwargs.values())))

    def _in_mode(self, mode: _Mode, is_enclosed: bool) -> Any:
        if (mode, is_enclosed) not in self._jitted:
            transform = private.nnx_jit if mode is _Mode.NNX else jax.jit
            self._jitted[mode, is_enclosed] = transform(_traced(self._fn, mode, is_enclosed), **self._options)
        return self._jitted[mode, is_enclosed]


@dataclass(frozen=True, eq=False)
class _Options:
    given: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class JittedModel(accelerate.Accelerated):
    """What `jit` makes of a model, or of its method. The weights are arguments, and the leaves of this pytree."""

    model: Any
    jitted: Jitted = field(metadata={"static": True})
    options: _Options = field(metadata={"static": True})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.jitted(self.model, *args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.jitted.eval_shape(self.model, *args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """Ahead of time the weights are constants, as they are to `jax.jit`."""
        bound = self.model if self.jitted._fn is _call else types.MethodType(self.jitted._fn, self.model)
        return Jitted(bound, self.options.given).trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def clear_cache(self) -> None:
        self.jitted.clear_cache()


class _Stage:
    """JAX's traced, lowered or compiled function, for arguments with static leaves."""

    def __init__(self, stage: Any, hides_numbers: bool) -> None:
        self._stage, self._hides_numbers = stage, hides_numbers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, *args: Any, **kwargs: Any) -> _Stage:
        return _Stage(self._stage.lower(*args, **kwargs), self._hides_numbers)

    def compile(self, *args: Any, **kwargs: Any) -> _Stage:
        return _Stage(self._stage.compile(*args, **kwargs), self._hides_numbers)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = statics.hidden((args, kwargs), "the arguments", self._hides_numbers)
        return statics.shown(self._stage(*args, **kwargs))


def _first_mode(options: dict[str, Any]) -> _Mode:
    """Some options tell whether `nnx.jit` or `jax.jit` is meant."""
    nnx, shardings = sys.modules.get("flax.nnx"), [options.get(name) for name in ("in_shardings", "out_shardings")]
    if nnx is None:
        return _PLAIN
    if _NNX_OPTIONS & options.keys() or any(isinstance(s, nnx.StateSharding) for s in jax.tree.leaves(shardings)):
        return _Mode.NNX
    return _Mode.COPIES if statics.nnx_objects(shardings) else _PLAIN


def _traced(fn: Any, mode: _Mode, is_enclosed: bool) -> Callable[..., Any]:
    """The function that JAX traces. Inside another accelerated function, that one compiles its equations."""
    is_kept = isinstance(fn, types.FunctionType | functools.partial)
    known, own = (_traced_functions.setdefault(fn, {}), weakref.proxy(fn)) if is_kept else ({}, fn)
    target = weakref.ref(fn) if is_kept else lambda: own

    @functools.wraps(own, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        if mode is not _PLAIN:
            args, kwargs = statics.shown((args, kwargs))
        elif statics.nnx_objects((args, kwargs)):
            raise _Needs(_Mode.NNX)
        elif statics.has_traced_a_number((args, kwargs)):
            raise _Needs(_Mode.STATICS)
        result = _accelerated(target(), args, kwargs, is_enclosed)
        hidden = statics.hidden(result, "the result")
        if mode < _Mode.NNX and statics.nnx_objects(result):
            raise _Needs(_Mode.NNX)
        if mode is _PLAIN and hidden is not result:
            raise _Needs(_Mode.STATICS)
        return hidden

    return known.setdefault((mode, is_enclosed), traced)


def _accelerated(fn: Any, args: Any, kwargs: Any, is_enclosed: bool) -> Any:
    """An error about a tracer is had again without the compiler, so that JAX names the user's function and argument."""
    try:
        return accelerate.call(fn, args, kwargs, returns_tensors=True, only_for_tensors=is_enclosed)
    except _TRACER_ERRORS:
        if is_enclosed or any(map(accelerate.is_tensor, jax.tree.leaves((args, kwargs), accelerate.is_tensor))):
            raise
    return fn(*args, **kwargs)
