"""Makes one `dot_product_attention` of each attention that is written out."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jdnn import explanation
from jdnn.core import dtypes
from jdnn.ops.attention import dot_product_attention
from jdnn.rewrite import schedules, softmaxes
from jdnn.rewrite.arrangements import Arrangement
from jdnn.rewrite.chains import Name, Node
from jdnn.rewrite.interpreter import Interpreter, rule
from jdnn.rewrite.softmaxes import Match, Scores, Term
from jdnn.rewrite.views import View
from jdnn.tensor import Tensor

Label = int | str | None
"""An axis of the first product's result; a name for one of features; None for an axis of length 1."""
Labels = Sequence[Label]


class _Form(NamedTuple):
    """The labels of each array's axes, and those that make each axis of `dot_product_attention`.

    The `leading` ones are mapped over, so that a mask without some of them need not be repeated.
    """

    query: Labels
    key: Labels
    value: Labels
    result: Labels
    leading: Labels
    heads: Labels
    group: Labels
    queries: Labels
    keys: Labels
    sizes: dict[Label, Any]


@dataclass(eq=False)
class _Attention(Node):
    """In the place of the second product. It takes the query, key and value, what `scores` names, and the `gates`."""

    scores: Scores | None = None
    gates: tuple[Term, ...] = ()
    form: _Form | None = None

    @property
    def name(self) -> str:
        return "attention"


def _with_attention(nodes: Sequence[Node], results: Sequence[Name]) -> list[Node]:
    if sum(node.name == "dot_general" for node in nodes) < 2:
        return list(nodes)
    fused = {match.product: _fused(match) for match in softmaxes.matches(nodes, results)}
    return [fused.get(node) or node for node in nodes]


schedules.PATTERNS.append(_with_attention)


def _fused(match: Match) -> _Attention | None:
    scores, second = match.shares.scores, match.product
    avals = [var.aval for node in (scores.product, second) for var in (*node.equation.invars, *node.equation.outvars)]
    if second.aval.weak_type or any(aval.dtype not in dtypes.FLOATS for aval in avals):
        return None
    if any(aval.sharding.mesh.explicit_axes or explanation.is_partitioned(aval) for aval in avals):
        return None
    if any(jax.export.is_symbolic_dim(n) or n == 0 for aval in avals for n in aval.shape):
        return None
    factors = _factors(scores.product)
    key_side = int(match.shares.key in factors[1])
    if (form := _form(match, factors[1 - key_side], factors[key_side], match.key_order[key_side])) is None:
        return None
    (query, query_scale), (key, key_scale) = match.unscaled[1 - key_side], match.unscaled[key_side]
    scores, gates = replace(scores, scale=scores.scale * query_scale * key_scale), match.shares.gates
    terms = (*scores.factors, *scores.biases, *(term for term, _ in scores.masks), *gates)
    inputs = (query, key, second.inputs[1 - match.side], *(source for source, _ in terms))
    return _Attention(second.equation, inputs, second.outputs, scores=scores, gates=gates, form=form)


def _factors(product: Node) -> list[list[Label]]:
    """The labels of the first product's two factors."""
    (contracted, batch), free, factors = product.params["dimension_numbers"], 0, []
    for side, var in enumerate(product.equation.invars):
        labels: list[Label] = []
        for axis, n in enumerate(var.aval.shape):
            if axis in contracted[side]:
                label: Label = f"h{list(contracted[side]).index(axis)}"
            elif axis in batch[side]:
                label = list(batch[side]).index(axis)
            else:
                label, free = len(batch[side]) + free, free + 1
            labels.append(None if n == 1 else label)
        factors.append(labels)
    return factors


def _form(match: Match, query: Labels, key: Labels, key_order: softmaxes.Axes) -> _Form | None:
    """None unless the key and the value have the same batch, and the softmax runs along the key's one other axis."""
    second, side, shares, along = match.product, match.side, match.shares.axes, match.shares.key
    contracted, batch = second.params["dimension_numbers"]
    shape = second.equation.invars[1 - side].aval.shape
    shared = dict(zip((*batch[1 - side], *contracted[1 - side]), (*batch[side], *contracted[side]), strict=True))
    value: Labels = [shares[shared[a]] if a in shared else None if n == 1 else f"v{a}" for a, n in enumerate(shape)]
    entries = [label for label in key if isinstance(label, int) and label != along]
    summed, batched = ({shares[axis] for axis in axes[side]} - {None} for axes in (contracted, batch))
    if along in query or summed != {along} or batched != set(entries) or not set(entries) <= set(query):
        return None

    own = [label for axis, label in enumerate(shares) if axis not in shared.values()]
    features = [label for axis, label in enumerate(value) if axis not in shared]
    result = [*(shares[axis] for axis in batch[side]), *((*features, *own) if side else (*own, *features))]
    sizes: dict[Label, Any] = dict(enumerate(match.shares.scores.product.aval.shape))
    # Heads are what lay between the keys' positions and features at first. XLA then cancels the transposes.
    places = dict(zip(key, key_order if len(key_order) == len(key) else range(len(key)), strict=True))
    heads = [label for label in entries if (places[label] or 0) > (places[along] or 0)]
    rows = [label for label in query if isinstance(label, int) and label not in entries]
    queries = sorted(rows, key=sizes.__getitem__)[-1:]
    leading, group = [label for label in entries if label not in heads], [row for row in rows if row not in queries]
    return _Form(query, key, value, result, leading, heads, group, queries, [along], sizes)


def _features(labels: Labels) -> Labels:
    return sorted(label for label in labels if isinstance(label, str))


def _arranged(x: jax.Array, labels: Labels, axes: Sequence[Labels], sizes: dict[Label, Any]) -> jax.Array:
    """`x` with an axis for each group of labels. That has length 1 if `x` has none of them."""
    own: dict[Label, Any] = {label: n for label, n in zip(labels, x.shape, strict=False) if label is not None}
    order = [label for group in axes for label in group]
    x = x.reshape(tuple(own.values())).transpose([list(own).index(label) for label in order if label in own])
    lengths = [[own.get(label, sizes.get(label)) if own.keys() & group else 1 for label in group] for group in axes]
    x = jnp.broadcast_to(x.reshape([own.get(label, 1) for label in order]), [n for group in lengths for n in group])
    return x.reshape([math.prod(group) for group in lengths])


@rule("attention")
def _attention(run: Interpreter, node: _Attention, *arguments: Any) -> View:
    scores = node.scores
    assert scores is not None and node.form is not None
    query, *rest = map(jnp.asarray, run.as_arrays([arguments[0], *arguments[3:]], "attention"))
    key, value = (x if isinstance(x, View) else jnp.asarray(x) for x in arguments[1:3])
    dtype, sources = dtypes.promote(query.dtype, key.dtype, value.dtype, node.aval.dtype), iter(rest)
    form, stored = _in_place(node.form, key, value, dtype)
    leading, heads = [[label] for label in form.leading], [*form.heads, *form.group]

    def operand(x: jax.Array, labels: Labels, *axes: Labels) -> jax.Array:
        return _arranged(x, labels, [*leading, *axes], form.sizes)

    def cached(x: Any, labels: Labels) -> jax.Array:
        if stored is not None:
            return x.stored.data
        return operand(run.as_array(x, "attention"), labels, form.keys, form.heads, _features(labels)).astype(dtype)

    def layer(stack: jax.Array, view: Any) -> Tensor:
        assert stored is not None
        t = Tensor(stack)[view.position]
        return t if stored[-3] in form.keys else t.transpose((*range(t.ndim - 3), t.ndim - 2, t.ndim - 3, t.ndim - 1))

    def term(term: Term) -> jax.Array:
        return operand(next(sources), term.labels, heads, form.queries, form.keys)

    scale: Any = scores.scale
    for _, power in scores.factors:
        scale = scale * next(sources).reshape(()).astype(dtypes.F32) ** power
    biases = [term(bias) for bias in scores.biases]
    masks = [(term(mask) != 0) == lets_through for mask, lets_through in scores.masks]
    arrays = [
        operand(query, form.query, form.queries, heads, _features(form.query)).astype(dtype),
        cached(key, form.key),
        cached(value, form.value),
        sum(x.astype(dtypes.F32) for x in biases) if len(biases) > 1 else biases[0] if biases else None,
        functools.reduce(operator.and_, masks) if masks else None,
    ]

    def attend(q: Any, k: Any, v: Any, bias: Any, mask: Any) -> jax.Array:
        k, v = (k, v) if stored is None else (layer(k, key), layer(v, value))
        out = dot_product_attention(q[None] if k.ndim == 4 else q, k, v, bias, mask, scale=scale)
        out = out[0] if k.ndim == 4 else out
        return jnp.where(mask.any(-1).T[..., None], out, jnp.nan) if scores.hides_fully and masks else out

    out = _mapped(attend, arrays, [0, *[int(stored is not None)] * 2, 0, 0], len(leading))
    sizes = form.sizes | dict(zip(form.value, value.shape, strict=True))
    labels = [*form.leading, *form.queries, *heads, *_features(form.value)]
    out = out.reshape([sizes[label] for label in labels])
    for gate in node.gates:
        out = out * _arranged(next(sources), gate.labels, [[label] for label in labels], sizes).astype(out.dtype)
    own = [label for label in labels if label in form.result]
    out = _arranged(out, labels, [[label] for label in own], sizes).astype(node.aval.dtype)
    arrangement = Arrangement.of(out.shape).transposed([own.index(label) for label in form.result if label in own])
    with_units = arrangement.reshaped(node.aval.shape)
    assert with_units is not None
    return replace(View.of(out), arrangement=with_units)  # the next product reads it so


def _stored_labels(x: Any, labels: Labels, dtype: Any) -> list[Label] | None:
    """If `x` is a layer of a plain stack, such as a cache: the labels of its axes in memory, all features alike."""
    if not isinstance(x, View) or x.position is None or x.is_packed or x.twin is not None:
        return None
    if not (x.stored.layout.is_plain and x.dtype == x.stored.dtype == dtype and x.arrangement.is_permutation):
        return None
    by_axis = {digits[0].axis: label for digits, label in zip(x.arrangement.axes, labels, strict=True) if digits}
    return ["features" if isinstance(label, str) else label for label in map(by_axis.get, range(x.stored.ndim - 1))]


def _in_place(form: _Form, key: Any, value: Any, dtype: Any) -> tuple[_Form, list[Label] | None]:
    """The form in which the kernel reads both from their stacks, and their `_stored_labels`; else `form` and None.

    The stacks must fit as they are: XLA would fuse even a reshape with a cache's update, and then copy all of it.
    """
    stored = _stored_labels(key, form.key, dtype)
    if stored is None or stored != _stored_labels(value, form.value, dtype) or len(stored) < 3:
        return form, None
    *outer, first, second, last = stored
    if last != "features" or stored.count(last) > 1 or form.keys[0] not in (first, second):
        return form, None
    if None in outer and len(outer) > 1:
        return form, None
    heads = [label for label in (first, second) if label not in (None, *form.keys)]
    return form._replace(leading=[label for label in outer if label is not None], heads=heads), stored


def _mapped(function: Any, arrays: Sequence[Any], firsts: Sequence[int], count: int) -> jax.Array:
    """`function` over `count` axes of each array, from its first on. They broadcast."""
    if not count:
        return function(*arrays)
    axes = [None if x is None or x.shape[first] == 1 else first for x, first in zip(arrays, firsts, strict=True)]
    arrays = [
        x.squeeze(i) if x is not None and axis is None else x for x, i, axis in zip(arrays, firsts, axes, strict=True)
    ]
    return jax.vmap(lambda *arrays: _mapped(function, arrays, firsts, count - 1), axes)(*arrays)
