"""Finds attention that is written out: a product, a scale, biases and masks, a softmax, and a second product.

It follows what each value *means*, through transposes, broadcasts, casts and small jitted functions such as
`jnp.where`. So it does not matter how a library spells the steps, or what `vmap` has made of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jdnn.core import dtypes
from jdnn.rewrite.chains import Name, Node
from jdnn.rewrite.schedules import is_plain_jit, opened

Axes = tuple[int | None, ...]
"""For each axis of a value, the axis of some other that it follows; None if it has length 1 or only repeats."""

_HIDING = -1e9
"""A score that is replaced by this or less is hidden. So is one replaced by its type's lowest number."""
_LARGEST_CALL = 32
"""The equations of a jitted function that is looked into."""
_FOLDED: dict[str, Any] = {
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "neg": np.negative,
    "mul": np.multiply,
    "div": np.divide,
}


class Spread(NamedTuple):
    """The value `source`, transposed and broadcast."""

    source: int
    axes: Axes


class Term(NamedTuple):
    """A bias or a mask. `labels` says for each axis of its `source` which axis of the first product it follows."""

    source: int
    labels: Axes


@dataclass(frozen=True, eq=False)
class Scores:
    """What a softmax is taken of.

    Attributes:
        factors: Traced scalars, each with its power, 1 or -1.
        masks: Each with the value that lets a score through.
        hides_fully: Whether hidden scores are minus infinity, so that a row of nothing else is NaN.
    """

    product: Node
    scale: float = 1.0
    factors: tuple[tuple[int, int], ...] = ()
    biases: tuple[Term, ...] = ()
    masks: tuple[tuple[Term, bool], ...] = ()
    hides_fully: bool = False


class Stage(NamedTuple):
    """A value on the way: "scores", "largest", "shifted", "weights", "total" or "shares".

    Its `axes` follow those of the first product, of which the softmax runs along `key`. Shares may have been
    multiplied by `gates` that are the same for all keys, such as a mask of heads.
    """

    name: str
    scores: Scores
    axes: Axes
    key: int | None = None
    gates: tuple[Term, ...] = ()


class Conjunction(NamedTuple):
    """True where none of the `parts` is zero."""

    parts: tuple[Spread, ...]


Meaning = float | Spread | Conjunction | Stage | None


class Match(NamedTuple):
    """The second `product`, whose operand on this `side` is the `shares` and whose other is the values.

    Attributes:
        key_order: For each axis of each factor of the first product, where it lay before any transposes.
        unscaled: Each of those factors before it was multiplied by a constant, and that constant.
    """

    product: Node
    side: int
    shares: Stage
    key_order: tuple[Axes, Axes]
    unscaled: tuple[tuple[Name, float], ...]


def matches(nodes: Sequence[Node], results: Sequence[Name]) -> Iterator[Match]:
    """Those in which nothing between the two products is needed elsewhere."""
    meanings: dict[int, Meaning] = {}
    found: list[tuple[Node, int, Stage]] = []
    exits: dict[Node, list[Node]] = {}
    unscaled: dict[Name, tuple[Name, float]] = {}

    def meaning(name: Name, aval: Any) -> Meaning:
        if isinstance(name, Literal):
            return _number(name)
        return meanings[name] if name in meanings else Spread(name, _own_axes(aval))

    for node in nodes:
        given = [meaning(name, var.aval) for name, var in zip(node.inputs, node.equation.invars, strict=False)]
        if scaling := _scaling(node, given):
            unscaled[node.outputs[0]] = scaling
        if node.name == "dot_general" and node.params["dimension_numbers"][0][0]:
            made: Meaning = Stage("scores", Scores(node), _own_axes(node.aval))
            meanings[node.outputs[0]] = made
            for side, x in enumerate(given):
                if isinstance(x, Stage) and x.name == "shares":
                    found.append((node, side, x))
        elif (made := _after(node.equation, given)) is not None:
            meanings[node.outputs[0]] = made
        for x in given:
            if isinstance(x, Stage) and not (isinstance(made, Stage) and made.scores.product is x.scores.product):
                exits.setdefault(x.scores.product, []).append(node)
    returned = {
        x.scores.product for name in results if isinstance(name, int) and isinstance(x := meanings.get(name), Stage)
    }
    for node, side, shares in found:
        first = shares.scores.product
        if exits[first] == [node] and first not in returned:
            factors = [meaning(name, var.aval) for name, var in zip(first.inputs, first.equation.invars, strict=True)]
            lhs, rhs = (x.axes if isinstance(x, Spread | Stage) else () for x in factors)
            sources = (unscaled.get(x, (x, 1.0)) if isinstance(x, int) else (x, 1.0) for x in first.inputs)
            yield Match(node, side, shares, (lhs, rhs), tuple(sources))


def _scaling(node: Node, given: Sequence[Meaning]) -> tuple[Name, float] | None:
    """The array and the constant, if `node` is their product."""
    for place in {"mul": (0, 1), "div": (0,)}.get(node.name, ()):
        number, is_whole = given[1 - place], node.equation.invars[place].aval == node.aval
        if isinstance(number, float) and is_whole and 2**-20 < abs(number) < 2**20:
            return node.inputs[place], number if node.name == "mul" else 1 / number
    return None


def _number(literal: Literal) -> float | None:
    value = np.asarray(literal.val)
    return float(value) if not value.ndim and value.dtype.kind != "c" else None


def _own_axes(aval: Any) -> Axes:
    return tuple(None if n == 1 else axis for axis, n in enumerate(getattr(aval, "shape", ())))


def _after(equation: Any, given: Sequence[Meaning]) -> Meaning:
    """What an equation's one result means, if that is known."""
    name = equation.primitive.name
    if len(equation.outvars) != 1 or equation.effects or any(x is None for x in given):
        return None
    if name in ("and", "ne"):  # they broadcast a scalar
        given = [_with_rank(x, equation.outvars[0].aval.ndim) for x in given]
    if name == "jit":
        return _called(opened(equation.params["jaxpr"]), given) if is_plain_jit(equation.params) else None
    if name == "custom_jvp_call" and _is_jaxs_softmax(jaxpr := opened(equation.params["call_jaxpr"])):
        return _called(jaxpr, given)
    if name in ("broadcast_in_dim", "transpose", "squeeze", "reshape"):
        return _rearranged(equation, given[0])
    if name == "slice" and isinstance(given[0], float):
        return given[0]
    is_truth = given[1:] == [0.0] if name == "ne" else equation.params.get("new_dtype") == dtypes.BOOL
    if is_truth and isinstance(given[0], Spread):
        return Conjunction((given[0],))
    if name == "convert_element_type":
        return _converted(equation, given[0])
    if name in _FOLDED and all(isinstance(x, float) for x in given) and equation.outvars[0].aval.dtype in dtypes.FLOATS:
        with np.errstate(all="ignore"):
            return float(np.asarray(_FOLDED[name](*np.array(given, float))).astype(equation.outvars[0].aval.dtype))
    if name == "and" and equation.outvars[0].aval.dtype == dtypes.BOOL:
        parts = [_conjuncts(x) for x in given]
        return None if None in parts else Conjunction(sum(parts, ()))  # type: ignore[arg-type]
    stages = [x for x in given if isinstance(x, Stage)]
    if len(stages) == 1 and stages[0].name == "scores" and len(given) > 1:
        return _adjusted(equation, given, stages[0])
    if len(stages) == 1 and stages[0].name == "shares" and name in ("mul", "dot_general"):
        return _gated(equation, given, stages[0])
    return _softmax_step(equation, given) if stages else None


def _with_rank(x: Meaning, rank: int) -> Meaning:
    if isinstance(x, Conjunction):
        return Conjunction(tuple(part._replace(axes=part.axes or (None,) * rank) for part in x.parts))
    return x._replace(axes=x.axes or (None,) * rank) if isinstance(x, Spread) else x


def _is_jaxs_softmax(jaxpr: Any) -> bool:
    """Newer versions of JAX give it a rule, which is the true derivative. Anyone else's rule may not be."""
    info = jaxpr.debug_info
    return info.func_name == "_softmax" and Path(info.func_filename or "").is_relative_to(Path(jax.__file__).parent)


def _called(jaxpr: Any, given: Sequence[Meaning]) -> Meaning:
    if len(jaxpr.eqns) > _LARGEST_CALL:
        return None
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(atom: Any) -> Meaning:
        return _number(atom) if isinstance(atom, Literal) else known.get(atom)

    for inner in jaxpr.eqns:
        known.update(dict.fromkeys(inner.outvars, _after(inner, list(map(read, inner.invars)))))
    return read(jaxpr.outvars[0])


def _rearranged(equation: Any, x: Meaning) -> Meaning:
    if isinstance(x, Conjunction):
        parts: Any = tuple(_rearranged(equation, part) for part in x.parts)
        return None if None in parts else Conjunction(parts)
    if not isinstance(x, Spread | Stage):
        return x
    name, params, old, new = equation.primitive.name, equation.params, equation.invars[0].aval, equation.outvars[0].aval
    if name == "transpose":
        return x._replace(axes=tuple(x.axes[axis] for axis in params["permutation"]))
    if name == "broadcast_in_dim":
        places = list(params["broadcast_dimensions"])
        axes = tuple(x.axes[places.index(axis)] if axis in places else None for axis in range(new.ndim))
        repeats = isinstance(x, Stage) and x.name not in ("largest", "total") and new.size != old.size
        return None if repeats else x._replace(axes=axes)
    if params.get("dimensions") and name == "reshape":
        return None
    if [n for n in old.shape if n != 1] != [n for n in new.shape if n != 1]:
        return None
    kept = iter(axis for axis, n in zip(x.axes, old.shape, strict=True) if n != 1)
    return x._replace(axes=tuple(None if n == 1 else next(kept) for n in new.shape))


def _converted(equation: Any, x: Meaning) -> Meaning:
    """The kernel keeps scores in float32, so roundings on the way are dropped. Those of other values are not."""
    old, new = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    if new not in dtypes.FLOATS:
        return None
    if isinstance(x, float):
        with np.errstate(all="ignore"):
            return float(np.asarray(x).astype(new))
    is_exact = old == new or new == dtypes.F32
    return x if old in dtypes.FLOATS and (is_exact or isinstance(x, Stage)) else None


def _conjuncts(x: Meaning) -> tuple[Spread, ...] | None:
    if isinstance(x, float):
        return () if x else None
    return x.parts if isinstance(x, Conjunction) else (x,) if isinstance(x, Spread) else None


def _term(x: Spread, stage: Stage) -> Term | None:
    """None if `x` varies along an axis that the scores do not have."""
    labels = {own: label for own, label in zip(x.axes, stage.axes, strict=False) if own is not None}
    rank = 1 + max(labels, default=-1)
    return None if None in labels.values() else Term(x.source, tuple(map(labels.get, range(rank))))


def _adjusted(equation: Any, given: Sequence[Meaning], stage: Stage) -> Meaning:
    """Scores are scaled, then biased, then masked."""
    name, scores, aval = equation.primitive.name, stage.scores, equation.outvars[0].aval
    place, others = next(i for i, x in enumerate(given) if x is stage), [x for x in given if x is not stage]
    if equation.invars[place].aval.shape != aval.shape or aval.dtype not in dtypes.FLOATS:
        return None
    if name == "select_n" and len(given) == 3 and equation.invars[0].aval.dtype == dtypes.BOOL:
        parts, filling = _conjuncts(others[0]), others[1]
        hiding = max(_HIDING, float(jax.numpy.finfo(aval.dtype).min))
        if parts is None or not isinstance(filling, float) or not filling <= hiding or (place == 1 and len(parts) != 1):
            return None
        terms: Any = [_term(part, stage) for part in parts]
        if None in terms or (scores.masks and scores.hides_fully != math.isinf(filling)):
            return None
        masks = (*scores.masks, *((term, place == 2) for term in terms))
        return stage._replace(scores=replace(scores, masks=masks, hides_fully=math.isinf(filling)))
    other = others[0]
    if name == "add" and isinstance(other, Spread) and not scores.masks and (term := _term(other, stage)):
        return stage._replace(scores=replace(scores, biases=(*scores.biases, term)))
    if (name == "mul" or (name, place) == ("div", 0)) and not (scores.biases or scores.masks):
        power = 1 if name == "mul" else -1
        if isinstance(other, float) and other and math.isfinite(other):
            return stage._replace(scores=replace(scores, scale=scores.scale * other**power))
        if isinstance(other, Spread) and all(axis is None for axis in other.axes):
            return stage._replace(scores=replace(scores, factors=(*scores.factors, (other.source, power))))
    return None


def _gated(equation: Any, given: Sequence[Meaning], stage: Stage) -> Meaning:
    """A factor that is the same for all keys can wait for the second product. `einsum` makes it a `dot_general`."""
    place, aval = int(given[1] is stage), equation.outvars[0].aval
    gate, axes = given[1 - place], stage.axes
    if aval.size != equation.invars[place].aval.size or aval.dtype not in dtypes.FLOATS:
        return None
    met = axes
    if equation.primitive.name == "dot_general":
        (summed, _), batch = equation.params["dimension_numbers"]
        if summed or list(batch[1 - place]) != list(range(equation.invars[1 - place].aval.ndim)):
            return None
        met = tuple(axes[axis] for axis in batch[place])
        axes = (*met, *(label for axis, label in enumerate(axes) if axis not in batch[place]))
    if isinstance(gate, float):
        return stage._replace(axes=axes) if gate == 1 else None
    term = _term(gate, stage._replace(axes=met)) if isinstance(gate, Spread) else None
    return None if term is None or stage.key in term.labels else stage._replace(axes=axes, gates=(*stage.gates, term))


def _softmax_step(equation: Any, given: Sequence[Meaning]) -> Meaning:
    name, stages = equation.primitive.name, [x for x in given if isinstance(x, Stage)]
    x, step = stages[0], (name, *(stage.name for stage in stages))
    if step in (("reduce_max", "scores"), ("reduce_sum", "weights")):
        axes = equation.params["axes"]
        key = x.axes[axes[0]] if len(axes) == 1 else None
        rest = tuple(label for axis, label in enumerate(x.axes) if axis not in axes)
        fits = key is not None and x.key in (None, key)
        return Stage("largest" if name == "reduce_max" else "total", x.scores, rest, key) if fits else None
    if step == ("stop_gradient", "largest") or (step == ("max", "largest") and -math.inf in given):
        return x
    if step == ("exp", "shifted"):
        return x._replace(name="weights")
    if step in (("sub", "scores", "largest"), ("div", "weights", "total")):
        y, shape = stages[1], equation.outvars[0].aval.shape
        aligned = y.axes == tuple(None if label == y.key else label for label in x.axes)
        if y.scores is x.scores and aligned and x.key in (None, y.key) and equation.invars[0].aval.shape == shape:
            return x._replace(name="shifted" if name == "sub" else "shares", key=y.key)
    return None
