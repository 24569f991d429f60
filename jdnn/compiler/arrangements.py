"""What transposes and reshapes make of an array, kept as a description so that nothing has to move."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from jdnn.compiler.graph import Node
from jdnn.core.meshes import Split
from jdnn.layouts import Digit, Shape

REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
"""The primitives that `Arrangement.after` knows."""


@dataclass(frozen=True)
class Arrangement:
    """A view of an array, its *base*. Each axis of the view runs over digits of the base's indices, slowest first.

    ``w.T.reshape(2, 3, 4)`` of a base of shape (4, 6) has one digit in each axis: ``index[1] // 3``,
    ``index[1] % 3`` and ``index[0]``. Axes of length 1, of the base or of the view, have no digits.
    """

    base: Shape
    axes: tuple[tuple[Digit, ...], ...]

    @staticmethod
    def of(shape: Sequence[Any]) -> Arrangement:
        return _plain(tuple(shape))

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(math.prod(digit.size for digit in digits) for digits in self.axes)

    @property
    def digits(self) -> list[Digit]:
        return [digit for digits in self.axes for digit in digits]

    @property
    def moves_nothing(self) -> bool:
        return self.digits == _in_order(self.digits)

    @property
    def is_permutation(self) -> bool:
        """Whether no axis was split or merged."""
        return all(not digits or self.whole(axis) is not None for axis, digits in enumerate(self.axes))

    def whole(self, axis: int) -> int | None:
        """The axis of the base that this one is, if it is just that."""
        digits = self.axes[axis]
        return digits[0].axis if len(digits) == 1 and digits[0].size == self.base[digits[0].axis] else None

    def after(self, node: Node) -> Arrangement | None:
        """The view that one of `REARRANGING` makes of this one, if it is a view."""
        params, shape = node.params, node.output.shape
        if node.name == "transpose":
            return self.transposed(params["permutation"])
        if node.name == "reshape" and params["dimensions"] is not None:
            return self.transposed(params["dimensions"]).reshaped(shape)
        order = list(params.get("broadcast_dimensions", ()))
        return self.reshaped(shape) if order == sorted(order) and params.get("sharding") is None else None

    def transposed(self, order: Sequence[int]) -> Arrangement:
        return Arrangement(self.base, tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[Any]) -> Arrangement | None:
        """None if the sizes differ, or if an axis would end inside a digit that it does not divide."""
        return self._reshaped(tuple(shape))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def _reshaped(self, shape: Shape) -> Arrangement | None:
        if [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            kept = iter(digits for digits in self.axes if digits)
            return Arrangement(self.base, tuple(() if n == 1 else next(kept) for n in shape))
        if any(jax.export.is_symbolic_dim(n) or n == 0 for n in (*shape, *self.base)):
            return None
        rest, axes = _joined(self.digits)[::-1], []
        for length in shape:
            digits = []
            while length > 1:
                digit = rest.pop() if rest else None
                if digit is None or max(length, digit.size) % min(length, digit.size):
                    return None
                if digit.size > length:
                    rest.append(digit._replace(size=digit.size // length))
                    digit = Digit(digit.axis, digit.weight * rest[-1].size, length)
                digits.append(digit)
                length //= digit.size
            axes.append(tuple(digits))
        return None if rest else Arrangement(self.base, tuple(axes))

    def rebased(self, order: Sequence[int]) -> Arrangement:
        """The same view of the base with its axes in this `order`. Axes that are left out leave the view too."""
        new = {old: axis for axis, old in enumerate(order)}
        axes = tuple(tuple(d._replace(axis=new[d.axis]) for d in digits if d.axis in new) for digits in self.axes)
        return Arrangement(tuple(self.base[old] for old in order), axes)

    def resized(self, lengths: Mapping[int, Any]) -> Arrangement:
        """The same view of a base with other `lengths` along some axes, in which their slowest digits change."""

        def digit(old: Digit) -> Digit:
            is_slowest = old.axis in lengths and old.weight * old.size == self.base[old.axis]
            return old._replace(size=lengths[old.axis] // old.weight) if is_slowest else old

        axes = tuple(tuple(d for d in map(digit, digits) if d.size != 1) for digits in self.axes)
        return Arrangement(tuple(lengths.get(axis, n) for axis, n in enumerate(self.base)), axes)

    def base_split(self, split: Split) -> Split | None:
        """The split of the base that gives the view this one, if each split axis starts with a slowest digit."""
        found: dict[int, Any] = {}
        for digits, names in zip(self.axes, split, strict=True):
            if names:
                if not digits or digits[0].weight * digits[0].size != self.base[digits[0].axis]:
                    return None
                found[digits[0].axis] = names
        return tuple(found.get(axis, ()) for axis in range(len(self.base)))

    def of_base(self, x: Any) -> jax.Array:
        """The view of `x`, as an array."""
        digits = self.digits
        if not self.moves_nothing:
            ordered = _in_order(digits)
            x = lax.transpose(_shaped(x, [digit.size for digit in ordered]), [ordered.index(d) for d in digits])
        return _shaped(x, self.shape)

    def to_base(self, x: Any) -> jax.Array:
        """The inverse, for an `x` that broadcasts against the view. The result broadcasts against the base."""
        sizes = {d: 1 if n == 1 else d.size for digits, n in zip(self.axes, x.shape, strict=True) for d in digits}
        digits, varying = list(sizes), {digit.axis for digit, size in sizes.items() if size != 1}
        ordered = _in_order(digits)
        if digits != ordered:
            x = lax.transpose(_shaped(x, list(sizes.values())), [digits.index(digit) for digit in ordered])
        given, needed = [sizes[d] for d in ordered], [d.size if d.axis in varying else 1 for d in ordered]
        if given != needed:
            x = lax.broadcast_in_dim(_shaped(x, given), needed, range(len(needed)))
        return _shaped(x, [n if axis in varying else 1 for axis, n in enumerate(self.base)])


@functools.lru_cache(maxsize=1024)
def _plain(shape: Shape) -> Arrangement:
    return Arrangement(shape, tuple((Digit(a, 1, n),) * (n != 1) for a, n in enumerate(shape)))


def _shaped(x: Any, shape: Sequence[Any]) -> jax.Array:
    return x if x.shape == tuple(shape) else lax.reshape(x, tuple(shape))


def _in_order(digits: Sequence[Digit]) -> list[Digit]:
    """As they lie in the base."""
    return sorted(digits, key=lambda digit: (digit.axis, -digit.weight))


def _joined(digits: Sequence[Digit]) -> list[Digit]:
    """With neighbours that follow one another in the base as one."""
    joined: list[Digit] = []
    for digit in digits:
        if joined and joined[-1][:2] == (digit.axis, digit.weight * digit.size):
            digit = digit._replace(size=joined.pop().size * digit.size)
        joined.append(digit)
    return joined
