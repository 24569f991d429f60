"""Symbolic loop indices and offsets.

An `Index` is a constant plus multiples of atoms, none ever negative. Keeping that form lets ``//`` and ``%`` fold
wherever alignment decides them, so an unrolled tile in a blocked layout costs one address and constant offsets.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


class Atom(NamedTuple):
    """A register's name, or an LLVM operation on two indices. `depth` is that of the innermost loop it depends on."""

    depth: int
    name: str
    operands: tuple[Index, ...] = ()


Terms: TypeAlias = tuple[tuple[Atom, int], ...]
"""Atoms and their factors, the outermost first."""


@dataclass(frozen=True, slots=True)
class Index:
    terms: Terms = ()
    constant: int = 0

    @staticmethod
    def of(value: IndexLike) -> Index:
        return value if isinstance(value, Index) else Index((), int(value))

    @property
    def alignment(self) -> int:
        """A number that divides every value of the index; 0 for the constant 0."""
        return math.gcd(self.constant, *(factor for _, factor in self.terms))

    def __add__(self, other: IndexLike) -> Index:
        other = Index.of(other)
        if not other.terms:
            return Index(self.terms, self.constant + other.constant) if other.constant else self
        if not self.terms:
            return Index(other.terms, self.constant + other.constant)
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = factors.get(atom, 0) + factor
        terms = sorted(((atom, factor) for atom, factor in factors.items() if factor), key=lambda term: term[0].depth)
        return Index(tuple(terms), self.constant + other.constant)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        return Index(tuple((atom, own * factor) for atom, own in self.terms if factor), self.constant * factor)

    __rmul__ = __mul__

    def __sub__(self, other: IndexLike) -> Index:
        return self + Index.of(other) * -1

    def __rsub__(self, other: IndexLike) -> Index:
        return self * -1 + other

    def _divide(self, divisor: int) -> tuple[Index, Index]:
        if self.constant < 0 or any(factor < 0 for _, factor in self.terms):
            return _operation("udiv", self, divisor), _operation("urem", self, divisor)
        whole = tuple((atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0)
        rest = tuple(term for term in self.terms if term[1] % divisor)
        quotient, remainder = Index(whole, self.constant // divisor), self.constant % divisor
        if not rest:
            return quotient, Index((), remainder)
        unit = math.gcd(divisor, *(factor for _, factor in rest))
        units = Index(tuple((atom, factor // unit) for atom, factor in rest), remainder // unit)
        high, low = (_operation(name, units, divisor // unit) for name in ("udiv", "urem"))
        return quotient + high, low * unit + remainder % unit

    def __floordiv__(self, divisor: int) -> Index:
        return self._divide(divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return self._divide(divisor)[1]


IndexLike: TypeAlias = Index | int


def _operation(name: str, *operands: IndexLike) -> Index:
    indices = tuple(map(Index.of, operands))
    depth = max(atom.depth for index in indices for atom, _ in index.terms)
    return Index(((Atom(depth, name, indices), 1),))


def _extreme(name: str, x: IndexLike, y: IndexLike) -> Index:
    x, y = Index.of(x), Index.of(y)
    if x.terms == y.terms:
        return Index(x.terms, (min if name == "smin" else max)(x.constant, y.constant))
    unit = math.gcd(x.alignment, y.alignment)
    reduced = (Index(tuple((atom, f // unit) for atom, f in z.terms), z.constant // unit) for z in (x, y))
    return _operation(name, *reduced) * unit


def minimum(x: IndexLike, y: IndexLike) -> Index:
    return _extreme("smin", x, y)


def maximum(x: IndexLike, y: IndexLike) -> Index:
    return _extreme("smax", x, y)


def clipped(start: IndexLike, size: int, end: int) -> Index:
    """The length of the piece of `size` that begins at `start`, a multiple of it, and stops at `end`."""
    return Index.of(size) if end % size == 0 else minimum(end - Index.of(start), size)


def share(count: int, parts: int, part: Index) -> tuple[Index, Index]:
    """One of `parts` nearly equal ranges."""
    return (Index(), Index.of(count)) if parts == 1 else (part * count // parts, (part + 1) * count // parts)
