"""`Meter`: runs a function on its example, to price recipes and to measure what some `Tensor`s really cost."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.compiler.accelerate import compiled_call, is_array
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.graph import Node
from jdnn.compiler.observing import Use
from jdnn.compiler.pipeline import PASSES
from jdnn.compiler.storage import Storage
from jdnn.conversion import harm, masks, measure, smoothing, stand_ins
from jdnn.conversion.calls import Call
from jdnn.conversion.decisions import Program
from jdnn.conversion.harm import Narrowing
from jdnn.conversion.recipes import Recipe
from jdnn.conversion.replay import Replay
from jdnn.conversion.static import RangeMeter, Static
from jdnn.tensor import Tensor

_LOSS_SCALE = 256.0
"""Keeps the gradients of a float16 model above its least value."""


class UnmeasurableError(Exception):
    """Says why the error of a function cannot be measured."""


class NoValuesError(UnmeasurableError):
    """The caller gave only shapes, and so expects no check."""


class Meter:
    """Arrays go by their identity. It holds a gradient for each, in 16 bits, and `factors` for smoothing some."""

    def __init__(self, call: Call, roles: Mapping[int, Use], recipes: Mapping[int, Sequence[Recipe]]) -> None:
        """`recipes` are all that may be priced, for each array that is rounded."""
        if obstacle := call.obstacle():
            raise NoValuesError(obstacle)
        arrays = {id(x): x for x in call.params}
        self._roles, self._weights = roles, {key: arrays[key] for key in recipes}
        self._narrowings = {
            key: list(dict.fromkeys(filter(None, map(harm.narrowing, own)))) for key, own in recipes.items()
        }
        self._program, self._others = call.program(list(recipes))
        if any(not value.is_array for value in self._program.graph.constants):
            raise UnmeasurableError("fn holds a reference, which a run might change")
        self._replay = Replay((functools.partial(stand_ins.varied, stand_ins.needed(call.example)),))
        weights = list(self._weights.values())
        inputs = {key: arrays[key].shape[roles[key].contracted[0]] for key in recipes}
        lengths = (len(own) + inputs[key] * (harm.SMOOTHED in own) for key, own in self._narrowings.items())
        self._ranges = RangeMeter(self._program, recipes)
        sources = [*(np.zeros(length, np.float32) for length in lengths), *self._ranges.sources]
        backward = functools.partial(jax.jit(self._backward), weights, sources, self._others)
        try:
            (gradients, harms, self._references), has_gradient = backward({}), True
        except Exception:  # JAX has no one error for what it cannot differentiate. A fault of `fn` comes again
            self._references = jax.jit(functools.partial(self._replay, self._program))([*weights, *self._others])
            gradients, harms, has_gradient = list(map(_uninformed, weights)), sources, False
        found = jax.tree.leaves(self._references)
        masked = masks.find(found, lambda: jax.jit(self._bare)(weights, 0.0, self._others, self._references[0]))
        if masked and has_gradient:
            del gradients
            gradients, harms, _ = backward(masked)
        self._call, self._compared = call, masks.applied(masked, found)
        self._gradients = dict(zip(recipes, gradients, strict=True))
        self._harms, self.factors = {}, dict[int, np.ndarray]()
        self._range_harms = self._ranges.harms(jax.device_get(harms[len(recipes) :]))
        for (key, own), found in zip(self._narrowings.items(), jax.device_get(harms), strict=False):
            self._harms[key] = found[: len(own)]
            if harm.SMOOTHED in own:
                self.factors[key] = np.asarray(smoothing.factors(jnp.asarray(found[len(own) :])))
        self._converted = jax.jit(self._forward)

    def _backward(self, weights: list[Any], sources: list[Any], others: list[Any], masked: dict[int, Any]) -> Any:
        def probed(weights: list[Any], sources: list[Any]) -> Any:
            def tap(program: Program, node: Node, arguments: list[Any]) -> list[Any]:
                sides = [i for i, value in enumerate(node.inputs) if value in program.views]
                if not sides or not self._narrowings[key := program.views[node.inputs[sides[-1]]]]:
                    return arguments
                return harm.tapped(node, sides[-1], arguments, self._narrowings[key], by_key[key])

            by_key = dict(zip(self._weights, sources, strict=False))
            edits = *self._replay.edits, tap, self._ranges.edit(sources[len(by_key) :])
            found = Replay(edits, is_differentiated=True)(self._program, [*weights, *others])
            return _LOSS_SCALE * measure.probe(masks.applied(masked, jax.tree.leaves(found))), found

        (gradients, harms), found = jax.grad(probed, (0, 1), has_aux=True)(weights, sources)
        return [g.astype(jnp.bfloat16) for g in gradients], harms, found

    def _bare(self, weights: list[Any], zero: Any, others: list[Any], forced: Any) -> list[Any]:
        """The results with weights of `zero`, which is an argument so that XLA folds no constants."""
        zeros = [jnp.full_like(w, zero) for w in weights]
        return jax.tree.leaves(self._replay(self._program, [*zeros, *others], forced))

    def _forward(self, tensors: list[Tensor], others: list[Any], forced: Any) -> Any:
        def run(leaves: Sequence[Any]) -> Any:
            count = len(tensors) + len(others)
            return self._replay(self._program, leaves[:count], jax.tree.unflatten(tree, leaves[count:]))

        decided, tree = jax.tree.flatten(forced)
        return compiled_call(Compiler(PASSES), run, [*(Storage.of(t, "") for t in tensors), *others, *decided])

    def harms(self, key: int, recipes: Sequence[Recipe]) -> list[float]:
        """What each recipe for one array would add to the squared error."""
        stored = list(dict.fromkeys(recipe.without_activations() for recipe in recipes))
        found = harm.of_weights(
            self._weights[key], self._gradients[key], self._roles[key], stored, self.factors.get(key)
        )
        of_weights, of_inputs = dict(zip(stored, found, strict=True)), dict[Narrowing | None, float]()
        of_inputs |= zip(self._narrowings[key], np.nan_to_num(self._harms[key], posinf=1e30).tolist(), strict=True)
        totals = (of_weights[own.without_activations()] + of_inputs.get(harm.narrowing(own), 0.0) for own in recipes)
        of_ranges = (sum(self._range_harms[s] for s in x.slots(key)) if isinstance(x, Static) else 0 for x in recipes)
        return [(total + more) / _LOSS_SCALE**2 for total, more in zip(totals, of_ranges, strict=True)]

    def drop_gradients(self) -> None:
        """Frees their memory. It can still measure an `error`."""
        self._gradients.clear()

    def error(self, tensors: Mapping[int, Tensor]) -> float:
        """That of the function under `accelerate`."""
        found = self._converted([tensors[key] for key in self._weights], self._others, self._references[0])
        if math.isnan(error := float(measure.error(self._compared, jax.tree.leaves(found)))):
            raise UnmeasurableError(_why_no_results(self._call))
        return error


def _why_no_results(call: Call) -> str:
    for name, leaves in (("the example", call.example), ("params", call.params)):
        floats = (x for x in leaves if is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact))
        if any(jnp.isnan(x).any() for x in floats):
            return f"there is a NaN in {name}, and no result is finite and other than zero"
    if any(is_array(x) and x.size == 0 for x in call.example):
        return "the example is empty"
    return "no result depends on the weights, or all are zero or not finite"


def _uninformed(w: Any) -> np.ndarray:
    """In the place of a gradient, one by which the harm is the relative error of the weights."""
    norm = float(jnp.linalg.norm(jnp.asarray(w, np.float32).ravel()))
    return np.broadcast_to(np.float32(_LOSS_SCALE / norm if norm > 0 else 0), w.shape)
