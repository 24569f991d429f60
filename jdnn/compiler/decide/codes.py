"""Rounds activations where weights with calibrated ranges say so, and makes their codes as early as can be.

The first step defines the numbers: the input of each such product, and its residual, goes to codes and back. The second
changes none of them. It moves the rounding before whatever only passes values on, so that it meets the kernel that
computes them, and no floats are stored. Neither step asks what anything costs.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jdnn.compiler.analyses import views
from jdnn.compiler.analyses.codes import SELECTING, additions, passed
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.graph import UNPACK, Graph, Node, Value
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.storage import Storage
from jdnn.core import dtypes
from jdnn.core.translation import Translator, Untranslatable, is_elementwise
from jdnn.formats import Range
from jdnn.primitives.codes import FROM_CODES, TO_CODES, numbers

Roundings = dict[Node, dict[Value, Range]]
"""For some nodes, the inputs that they read rounded."""


def round_activations(graph: Graph, compiler: Compiler) -> Graph:
    storages = (node.params["tree"].unflatten(node.inputs) for node in graph.nodes if node.primitive is UNPACK)
    if not compiler.fuses or not any(storage.stored.format.ranges for storage in storages):
        return graph
    roundings = _roundings(Rewriter(graph, compiler))
    return _Coder(graph, roundings).result() if roundings else graph


def _roundings(rewriter: Rewriter) -> Roundings:
    """Where the function differentiates itself, a product may be one of tangents, which have no calibrated range."""
    found: Roundings = defaultdict(dict)
    for node in rewriter.graph.nodes:
        if node.name not in ("conv_general_dilated", "dot_general") or node.is_differentiated:
            continue
        factors = [views.packed(value, rewriter) for value in node.inputs]
        if node.name == "conv_general_dilated":
            factors[1], _ = views.packed_filter(node, rewriter)
        side = int(factors[1] is not None)
        w, src = factors[side], node.inputs[1 - side]
        if w is None or factors[1 - side] or not (ranges := w.stored.format.ranges) or not _is_forward(node, side, w):
            continue
        if src.dtype in dtypes.FLOATS:
            found[node][src] = ranges.src
        for addition, term in itertools.islice(additions(node, rewriter.graph), ranges.earlier, ranges.earlier + 1):
            if ranges.residual and term.shape == addition.output.shape and term.dtype in dtypes.FLOATS:
                found[addition][term] = ranges.residual
    return dict(found)


def _is_forward(node: Node, side: int, w: Storage) -> bool:
    """Whether it sums along the weights as the calibrated products did, and not over their outputs."""
    numbers = node.params["dimension_numbers"]
    summed = numbers[0][side] if node.name == "dot_general" else numbers.rhs_spec[1:] * side
    sizes = [w.tensor.groups[0][digit.axis] for axis in summed for digit in w.arrangement.axes[axis]]
    return any(size != 1 for size in sizes)


def _only_saturates(node: Node, own: Range) -> bool:
    """Whether it is a clamp, such as a ReLU, that the ends of the range do anyway."""
    arrays = [value for value in node.inputs if value.ndim]
    if len(arrays) != 1 or len(node.outputs) != 1 or arrays[0].aval != node.output.aval or not is_elementwise(node):
        return False
    translator = Translator()
    try:
        arguments = ["x" if value.ndim else repr(float(getattr(value, "val", np.nan))) for value in node.inputs]
        program = translator.program(*translator.equation(node, arguments))
    except Untranslatable:
        return False

    def is_beyond(number: int, name: str, *arguments: Any) -> bool:
        bounds = [x for x in arguments if x != (number - 1 if number else "x")]
        if name not in ("max", "min") or len(bounds) != 1 or not isinstance(bounds[0], str) or bounds[0] == "x":
            return False
        steps = np.float32(bounds[0]) * numbers(own, TO_CODES)[0] + own.zero_point
        return bool(steps < 0.5 if name == "max" else steps > own.top - 0.5)

    return all(is_beyond(number, *instruction) for number, instruction in enumerate(program))


class _Coder:
    """Builds the new graph.

    Attributes:
        wanted: The values of which nothing is needed but their codes in one range.
    """

    def __init__(self, graph: Graph, roundings: Roundings) -> None:
        self.graph, self.roundings, self.constants = graph, roundings, dict(graph.constants)
        self.after: dict[Node | None, list[Node]] = defaultdict(list)
        self.made: dict[tuple[Any, ...], Any] = {}
        self.wanted: dict[Value, Range] = {}
        results = set(graph.results)
        for node in reversed(graph.nodes):
            for value in (value for value in node.outputs if value not in results):
                asked = {self._asked(user, value) for user in graph.users(value)}
                if len(asked) == 1 and (own := asked.pop()) is not None:
                    self.wanted[value] = own

    def _asked(self, user: Node, value: Value) -> Range | None:
        if value in self.roundings.get(user, ()):
            return self.roundings[user][value]
        own = self.wanted.get(user.output) if len(user.outputs) == 1 else None
        return own if own and (value in passed(user) or _only_saturates(user, own)) else None

    def result(self) -> Graph:
        changed = {}
        for node, rounded in self.roundings.items():
            inputs = (
                self._rounded(value, rounded[value], node) if value in rounded else value for value in node.inputs
            )
            changed[node] = replace(node, inputs=tuple(inputs))
        nodes = list(self.after[None])
        for node in self.graph.nodes:
            nodes += [changed.get(node, node), *self.after.get(node, ())]
        return replace(self.graph, constants=self.constants).with_nodes(nodes)

    def _rounded(self, value: Value, own: Range, user: Node) -> Value:
        if (key := (FROM_CODES, value, own)) not in self.made:
            codes = self._codes(value, own, user)
            self.made[key] = self._bound(FROM_CODES, codes, own, value, user, dtype=value.dtype)
        return self.made[key]

    def _codes(self, value: Value, own: Range, user: Node) -> Value:
        if (key := (TO_CODES, value, own)) in self.made:
            return self.made[key]
        node = self.graph.producers.get(value) if self.wanted.get(value) == own else None
        if node is not None and _only_saturates(node, own):
            codes = self._codes(next(x for x in node.inputs if x.ndim), own, user)
        elif node is not None and passed(node) and (node.name not in SELECTING or self._is_computed(node, own)):
            inputs = tuple(self._codes(x, own, user) if x in passed(node) else x for x in node.inputs)
            codes = Value(value.aval.update(dtype=dtypes.U8, weak_type=False))
            self.after[node].append(replace(node, inputs=inputs, outputs=(codes,)))
        else:
            codes = self._bound(TO_CODES, value, own, value, user)
        return self.made.setdefault(key, codes)

    def _is_computed(self, node: Node, own: Range) -> bool:
        """Whether all that it selects from is computed only to be rounded. A table is not rounded for a few rows."""
        for value in passed(node):
            producer = self.graph.producers.get(value)
            if producer is None or producer.primitive is UNPACK or self.wanted.get(value) != own:
                return False
            if not self._is_computed(producer, own) and producer.name != "pad":
                return False
        return True

    def _bound(self, primitive: Any, x: Value, own: Range, beside: Value, user: Node, **params: Any) -> Value:
        """The primitive's result. It is placed right after the value `beside`, where an epilogue finds it."""
        operands = tuple(map(self._constant, numbers(own, primitive)))
        result = Value(x.aval.update(dtype=params.get("dtype", dtypes.U8), weak_type=False))
        node = Node(primitive.name, primitive, params, (x, *operands), (result,), user.source, user.context)
        self.after[self.graph.producers.get(beside)].append(node)
        return result

    def _constant(self, number: np.float32) -> Value:
        self.constants[value := Value(jax.typeof(number))] = number
        return value
