"""Refuses the gradient in the leaves of a `Tensor` that stands for an array, but only if something reads it.

JAX also makes tangents that nobody asked for, such as the zeros of a custom derivative rule. So there are three steps:

1. `_GUARD` is the identity on the leaves. Its JVP rule passes their tangents on, and shows them to `_WATCH`.
2. `_WATCH` has no result. It has an effect, so that it stays when nothing else reads the tangents, as for codes.
3. Its transpose gives each leaf a cotangent from `_REFUSE`, which raises if it outlives dead-code elimination.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jdnn.core import dtypes
from jdnn.primitives import base
from jdnn.stacks import layer_of
from jdnn.tensor import Tensor

_GUARD, _WATCH, _REFUSE = map(Primitive, ("jdnn_storage", "jdnn_storage_tangent", "jdnn_storage_gradient"))

_MESSAGE = """\
under `accelerate` a Tensor stands for an array, so its storage has no gradient, got a request for that of {tensor}.
To train it, put `jdnn.jit` round the whole step and round `optimizer.init`, where it is a plain array:
    state = jdnn.jit(optimizer.init)(params)
    params, state = jdnn.jit(step)(params, state, batch)
To keep it frozen, differentiate in `trained` alone, with `is_tensor = lambda x: isinstance(x, jdnn.Tensor)`:
    Equinox: trained, frozen = eqx.partition(model, eqx.is_inexact_array, is_leaf=is_tensor)
        and in the loss: eqx.combine(trained, frozen)
    NNX: frozen, trained = nnx.split_state(params, lambda _, v: is_tensor(v.get_value()), ...)
        and in the loss: nnx.merge_state(trained, frozen)
    Any tree: trained = jax.tree.map(lambda x: None if is_tensor(x) else x, params, is_leaf=is_tensor)
        and in the loss: jax.tree.map(lambda t, p: p if t is None else t, trained, params, is_leaf=lambda t: t is None)\
"""


def without_storage_gradient(t: Tensor) -> Tensor:
    """`t`, such that a gradient in its leaves raises, unless they are its values in their logical order."""
    if (layer := layer_of(t)) is not None:
        return layer._replace(stack=without_storage_gradient(layer.stack)).view()
    if not (t.is_quantized or t.format.layout.outer or t.dtype in dtypes.CODES):
        return t
    leaves, tree = jax.tree.flatten(t)
    return jax.tree.unflatten(tree, [_GUARD.bind(x, tensor=repr(t)) if _may_have_tangent(x) else x for x in leaves])


def _may_have_tangent(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)


def _guard_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tensor: str) -> tuple[Any, Any]:
    if not base.is_zero(tangents[0]):
        _WATCH.bind(*tangents, tensor=tensor)
    return _GUARD.bind(*primals, tensor=tensor), tangents[0]


@functools.cache
def _effects() -> Any:
    """Those of a debug callback, which JAX allows in loops, checkpoints and custom rules. Nothing is called."""
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _transpose(cotangents: Any, x: Any, *, tensor: str) -> list[Any]:
    return [_REFUSE.bind(base.zeros(x.aval), tensor=tensor) if ad.is_undefined_primal(x) else None]


def _refuse(*args: Any, tensor: str) -> NoReturn:
    raise TypeError(_MESSAGE.format(tensor=tensor))


_GUARD.def_impl(lambda x, tensor: x)
_GUARD.def_abstract_eval(lambda x, tensor: x)
mlir.register_lowering(_GUARD, lambda ctx, x, tensor: [x])
batching.defvectorized(_GUARD)
ad.primitive_jvps[_GUARD] = _guard_jvp
ad.primitive_transposes[_GUARD] = _transpose

_WATCH.multiple_results = True
_WATCH.def_impl(lambda x, tensor: [])
_WATCH.def_effectful_abstract_eval(lambda x, tensor: ([], _effects()))
mlir.register_lowering(_WATCH, lambda ctx, x, tensor: [])
batching.primitive_batchers[_WATCH] = lambda args, axes, tensor: (_WATCH.bind(*args, tensor=tensor), [])
ad.primitive_jvps[_WATCH] = lambda primals, tangents, tensor: (_WATCH.bind(*primals, tensor=tensor), [])
ad.primitive_transposes[_WATCH] = _transpose

_REFUSE.def_impl(_refuse)
_REFUSE.def_abstract_eval(lambda x, tensor: x)
mlir.register_lowering(_REFUSE, _refuse)
