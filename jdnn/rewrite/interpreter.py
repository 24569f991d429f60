"""Runs a jaxpr again, under whatever trace is current, with a rule in the place of some primitives.

A rule is a function ``rule(run, node, *arguments)``. Each argument is an array or a `View`. It returns the result, or
a list if the primitive has several; or `Left`, and the equation then runs as it was, on arrays. So does one that has no
rule.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jdnn import explanation
from jdnn.rewrite import schedules
from jdnn.rewrite.chains import Chain, Node
from jdnn.rewrite.schedules import Schedule
from jdnn.rewrite.views import View, is_packed, is_view

F = TypeVar("F", bound=Callable[..., Any])

_RULES: dict[str, Callable[..., Any]] = {}

_unpacked = jax.jit(View.array)


class Left(NamedTuple):
    """A rule's answer if the equation is to stay. `explain` shows the reason."""

    reason: str = ""


class Use(NamedTuple):
    """What a function does with a `Tensor` argument. Axes are those of the argument.

    Attributes:
        kind: "product", "look-up", or what else needs its values.
        contracted: The axes that a product sums over.
        outputs: Those that only it and the result have. The rest are batch axes, or stack layers.
        work: The multiply-adds.
        channels: In a convolution, the one of the `contracted` axes that is not the window's.
        groups: Those of a convolution.
    """

    name: str
    kind: str
    contracted: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    work: int = 0
    channels: int | None = None
    groups: int = 1


class Meeting(NamedTuple):
    """What a product multiplies a `Tensor` argument by, for calibration.

    Attributes:
        src: Makes that operand.
        dst: Arranges an array like the product's result; None if that is no plain array.
        src_along, dst_along: For each axis of what those give, the weights' axis that it runs along. An axis that
            the weights lack has a negative number, the same on both sides.
        sizes: If the first axis is ragged, so many of its rows go to each index of the weights'.
    """

    view: View
    src: Callable[[], jax.Array]
    src_along: Sequence[int]
    dst: Callable[[jax.Array], jax.Array] | None
    dst_along: Sequence[int]
    sizes: Any = None


def rule(*primitives: str, operation: bool = False) -> Callable[[F], F]:
    """Registers a rule. That of an `operation` gets a node with a chain, and the chain's operands after its own."""

    def register(function: F) -> F:
        _RULES.update(dict.fromkeys(primitives, function))
        schedules.OPERATIONS.update(primitives if operation else ())
        return function

    return register


@dataclass(frozen=True, eq=False)
class Interpreter:
    """The settings of one rewriting.

    Attributes:
        fuses: Whether products take in epilogues. Those of tangents do not, as they must be transposed.
        uses: Where to record what is done with each `Tensor`, if anywhere.
        observer: With `uses`, what `observed` calls.
        taps: Whether the observer takes part in differentiation, and so must stay out of derivative rules.
    """

    fuses: bool = True
    uses: list[Use] | None = None
    observer: Callable[[Meeting, jax.Array], jax.Array] | None = None
    taps: bool = False

    def __call__(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        """The results, as arrays or views, of a jaxpr that is a parameter of an equation."""
        return self.follow(schedules.cached(jaxpr, self.fuses), arguments)

    def arrays(self, jaxpr: Any, arguments: Sequence[Any], use: str) -> list[Any]:
        """The same as arrays. `use` says who needs them."""
        return self.as_arrays(self(jaxpr, arguments), use)

    def function(self, fn: Callable[..., Any], outlines: Sequence[Any], arguments: Sequence[Any]) -> Any:
        """``fn(*arguments)``, traced at `outlines`. Its results, in their pytree, are arrays or views."""
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*outlines)
        results = self.follow(schedules.schedule(jaxpr, self.fuses), jax.tree.leaves(arguments, is_leaf=is_view))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def follow(self, schedule: Schedule, arguments: Sequence[Any]) -> list[Any]:
        values = dict(enumerate(arguments)) | schedule.constants
        for node, last_uses in zip(schedule.nodes, schedule.last_uses, strict=True):
            with _context(node):
                values.update(zip(node.outputs, self._step(node, _read(values, node.inputs)), strict=True))
            for value in last_uses:
                del values[value]
        return _read(values, schedule.results)

    def _step(self, node: Node, arguments: list[Any]) -> Sequence[Any]:
        answer = _RULES[node.name](self, node, *arguments) if node.name in _RULES else Left()
        if not isinstance(answer, Left):
            return answer if node.has_several_results else [answer]
        count = len(node.equation.invars)
        arguments = self.as_arrays(arguments, f"{node.name}: {answer.reason}" if answer.reason else node.name)
        if node.name not in schedules.OPERATIONS:
            return bind(node.equation, arguments)
        with explanation.noting("left", answer.reason):
            (result,) = bind(node.equation, arguments[:count])
        return [result if node.chain is None else replay(node.chain, result, arguments[count:])]

    def as_array(self, x: Any, use: str) -> Any:
        """`x`, unpacked if need be for this `use`."""
        if not is_packed(x):
            return x.array() if isinstance(x, View) else x
        self.record(x, use)
        with explanation.noting("unpacked", f"{x}\n{use}"):
            return _unpacked(replace(x, name=""))

    def as_arrays(self, values: Iterable[Any], use: str) -> list[Any]:
        return [self.as_array(x, use) if isinstance(x, View) else x for x in values]

    def observed(self, result: jax.Array, meeting: Meeting) -> jax.Array:
        """A product's `result`, after calibration has seen it. Axes are those of the view's tensor."""
        if self.observer is None or not meeting.view.name:
            return result
        src, dst = ([a if a < 0 else meeting.view.origin[a] for a in x] for x in (meeting.src_along, meeting.dst_along))
        return self.observer(meeting._replace(src_along=src, dst_along=dst), result)

    def record(
        self,
        view: View,
        kind: str,
        contracted: Iterable[int] = (),
        outputs: Iterable[int] = (),
        work: int = 0,
        channels: int | None = None,
        groups: int = 1,
    ) -> None:
        """Notes a use of `view`, with axes of its tensor."""
        if self.uses is not None and view.name is not None:
            contracted, outputs = (tuple(sorted(view.origin[a] for a in axes)) for axes in (contracted, outputs))
            channels = None if channels is None else view.origin[channels]
            self.uses.append(Use(view.name, kind, contracted, outputs, work, channels, groups))


def _read(values: dict[int, Any], names: Sequence[Any]) -> list[Any]:
    return [name.val if isinstance(name, Literal) else values[name] for name in names]


@contextlib.contextmanager
def _context(node: Node) -> Iterator[None]:
    """Keeps the user's names and lines, and the ambient mesh and metadata, on what replaces an equation."""
    info = node.equation.source_info
    names = source_info_util.current_name_stack() + info.name_stack
    with source_info_util.user_context(info.traceback, name_stack=names), node.equation.ctx.manager:
        yield


def bind(equation: Any, arguments: Sequence[Any]) -> Sequence[Any]:
    """The results of an equation as it is."""
    results = equation.primitive.bind(*arguments, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def replay(chain: Chain, result: Any, operands: Sequence[Any]) -> Any:
    """A chain as the function wrote it, on the `result` of its product."""
    values = {chain.start: result} | {operand.value: x for operand, x in zip(chain.operands, operands, strict=True)}
    return evaluate(chain.nodes, values)[chain.nodes[-1].outputs[0]] if chain.nodes else result


def evaluate(nodes: Sequence[Node], values: dict[int, Any]) -> dict[int, Any]:
    """Adds the results of `nodes`, as they are, to `values`."""
    for node in nodes:
        with _context(node):
            values.update(zip(node.outputs, bind(node.equation, _read(values, node.inputs)), strict=True))
    return values
