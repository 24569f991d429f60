"""What the compiler can tell `convert` about a function's weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jdnn.compiler.storage import Storage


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

    @property
    def word_axis(self) -> int:
        """The contracted axis along which packed words and groups of scales run."""
        return self.contracted[-1] if self.channels is None else self.channels


class ProductInputs(NamedTuple):
    """What a product multiplies a `Tensor` argument by, for calibration.

    Attributes:
        src: Makes that operand.
        dst: Arranges an array like the product's result; None if that is no plain array.
        src_along, dst_along: For each axis of what those give, the weights' axis that it runs along. An axis that
            the weights lack has a negative number, the same on both sides.
        sizes: If the first axis is ragged, so many of its rows go to each index of the weights'.
    """

    weights: Storage
    src: Callable[[], jax.Array]
    src_along: Sequence[int]
    dst: Callable[[jax.Array], jax.Array] | None
    dst_along: Sequence[int]
    sizes: Any = None


@dataclass(frozen=True, eq=False)
class Observer:
    """Collects the `uses` of named weights.

    Attributes:
        tap: If set, it is traced on each product of such weights, and gives the result in its place.
        is_differentiated: Whether `tap` takes part in differentiation, and so must stay out of derivative rules.
    """

    uses: list[Use] = field(default_factory=list)
    tap: Callable[[ProductInputs, jax.Array], jax.Array] | None = None
    is_differentiated: bool = False


def record(
    observer: Observer | None,
    weights: Storage,
    kind: str,
    contracted: Iterable[int] = (),
    outputs: Iterable[int] = (),
    work: int = 0,
    channels: int | None = None,
    groups: int = 1,
) -> None:
    """Notes a use of `weights`. Axes are those of its tensor."""
    if observer is not None and weights.name:
        contracted, outputs = (tuple(sorted(weights.origin[a] for a in axes)) for axes in (contracted, outputs))
        channels = None if channels is None else weights.origin[channels]
        observer.uses.append(Use(weights.name, kind, contracted, outputs, work, channels, groups))


def tapped(observer: Observer | None, result: jax.Array, inputs: ProductInputs) -> jax.Array:
    """A product's `result`, after calibration has seen it. Axes are those of the weights' tensor."""
    if observer is None or observer.tap is None or not inputs.weights.name:
        return result
    src, dst = ([a if a < 0 else inputs.weights.origin[a] for a in x] for x in (inputs.src_along, inputs.dst_along))
    return observer.tap(inputs._replace(src_along=src, dst_along=dst), result)
