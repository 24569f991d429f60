"""oneDNN's format tags, and the packing of plain arrays into them.

A tag is ``outer (size letter)*``. ``outer`` permutes the axes, slowest first; the blocks that follow are the
innermost digits of their axes, slowest first. ``ABcd4b16a4b`` stores ``[A/16, B/16, c, d, 4, 16, 4]``.
"""

from __future__ import annotations

import functools
import math
import operator
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MAX_RANK = 12
MAX_TAG_LENGTH = 96
MAX_BLOCK = 65536
"""The most elements in one inner block, that is, the product of a tag's block sizes."""

Shape = tuple[Any, ...]
"""Extents: integers, or symbolic sizes under `jax.export`."""

# The axes of each family of aliases, in logical order. An alias belongs to the family that has its letters.
_FAMILIES = "x nc ncw nchw ncdhw oi oiw oihw oidhw goiw goihw goidhw tn tnc ldnc ldigo ldio ldgo"
_AXES_BY_LETTERS = {frozenset(axes): axes for axes in _FAMILIES.split()}
_TAG = re.compile(r"([a-zA-Z]+)((?:[1-9][0-9]*[a-z])*)")
# oneDNN spells these with a capital that has no block.
_LOOSE_CAPITAL = re.compile(r"g?OhwI(24|32)o")
# oneDNN defines these with O outside I, against their spelling: (as spelled, as defined).
_AMBIGUOUS = {
    "gIOhw2i8o16i2o": ("aCBde2c8b16c2b", "aBCde2c8b16c2b"),
    "gIOdhw2i8o16i2o": ("aCBdef2c8b16c2b", "aBCdef2c8b16c2b"),
}


class Digit(NamedTuple):
    """One physical axis: it holds ``index[axis] // weight % size``."""

    axis: int
    weight: int
    size: Any


@dataclass(frozen=True)
class Layout:
    """A memory order. Make one with `Layout.parse`.

    Attributes:
        outer: The logical axes, slowest first.
        blocks: The inner blocks as ``(axis, size)``, slowest first.
    """

    outer: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.outer, tuple) or sorted(self.outer) != list(range(len(self.outer))):
            raise ValueError(
                f"outer must be a tuple that permutes the axes (Layout.parse reads tags), got {self.outer!r}"
            )
        if not isinstance(self.blocks, tuple) or not all(map(self._is_block, self.blocks)):
            raise ValueError(f"blocks must pair an axis below {self.rank} with a positive size, got {self.blocks!r}")
        if math.prod(size for _, size in self.blocks) > MAX_BLOCK:
            raise ValueError(f"blocks must have sizes whose product is at most {MAX_BLOCK}, got {self.blocks!r}")

    def _is_block(self, block: Any) -> bool:
        if not isinstance(block, tuple) or len(block) != 2:
            return False
        return block[0] in self.outer and isinstance(block[1], int | np.integer) and bool(block[1] > 0)

    @staticmethod
    def parse(tag: str | Layout) -> Layout:
        """Reads a canonical tag (``aBcd16b``) or an alias (``nChw16c``)."""
        return as_layout(tag, "tag")

    @staticmethod
    def plain(rank: int) -> Layout:
        """Row-major order."""
        return Layout(tuple(range(rank)))

    @property
    def rank(self) -> int:
        return len(self.outer)

    @property
    def tag(self) -> str:
        """The canonical spelling."""
        blocked = {axis for axis, _ in self.blocks}
        outer = "".join((string.ascii_uppercase if a in blocked else string.ascii_lowercase)[a] for a in self.outer)
        return outer + "".join(f"{size}{string.ascii_lowercase[axis]}" for axis, size in self.blocks)

    @property
    def is_plain(self) -> bool:
        return self == Layout.plain(self.rank)

    def block(self, axis: int) -> int:
        """The multiple to which `axis` is padded."""
        return math.prod(size for a, size in self.blocks if a == axis)

    def padded_shape(self, shape: Sequence[int]) -> Shape:
        """`shape`, with each axis rounded up to its blocks."""
        shape = as_shape(shape)
        if len(shape) != self.rank:
            raise ValueError(f"shape must have {self.rank} axes for layout {self}, got {shape}")
        return tuple(round_up(extent, self.block(axis)) for axis, extent in enumerate(shape))

    def digits(self, shape: Sequence[int]) -> tuple[Digit, ...]:
        """The physical axes, slowest first."""
        padded = self.padded_shape(shape)
        weights = [self.block(axis) for axis in range(self.rank)]
        digits = [Digit(axis, weights[axis], padded[axis] // weights[axis]) for axis in self.outer]
        for axis, size in self.blocks:
            weights[axis] //= size
            digits.append(Digit(axis, weights[axis], size))
        return tuple(digits)

    def physical_shape(self, shape: Sequence[int]) -> Shape:
        """The block counts in outer order, then the block sizes."""
        return tuple(digit.size for digit in self.digits(shape))

    def strides(self, shape: Sequence[int]) -> Shape:
        """The strides of the outer blocks, in elements, by logical axis. An empty axis counts as one block."""
        physical = [size or 1 for size in self.physical_shape(shape)]
        return tuple(math.prod(physical[self.outer.index(axis) + 1 :]) for axis in range(self.rank))

    def offset(self, shape: Sequence[int], index: Sequence[int]) -> int:
        """Where the element at a logical `index` lies, in elements."""
        digits, index = self.digits(shape), as_integers(index, "index")
        if len(index) != self.rank or not all(0 <= i < extent for i, extent in zip(index, shape, strict=True)):
            raise IndexError(f"index must lie inside shape {tuple(shape)}, got {index}")
        offset = 0
        for axis, weight, size in digits:
            offset = offset * size + index[axis] // weight % size
        return offset

    def transposed(self, axes: Sequence[int]) -> Layout:
        """The same memory, read as the tensor whose axis ``i`` is this one's ``axes[i]``."""
        return self._renumbered({old: new for new, old in enumerate(axes)})

    def with_rank(self, rank: int) -> Layout:
        """This layout under as many leading plain axes as make `rank`."""
        if not (extra := rank - self.rank):
            return self
        outer = (*range(extra), *(axis + extra for axis in self.outer))
        return Layout(outer, tuple((axis + extra, size) for axis, size in self.blocks))

    @functools.cached_property
    def core(self) -> Layout:
        """This layout without its leading plain axes, which `with_rank` puts back."""
        blocked = {axis for axis, _ in self.blocks}
        extra = next((i for i, axis in enumerate(self.outer) if axis != i or axis in blocked), self.rank)
        return self._renumbered({axis: axis - extra for axis in range(extra, self.rank)})

    def _renumbered(self, names: dict[int, int]) -> Layout:
        outer = tuple(names[axis] for axis in self.outer if axis in names)
        return Layout(outer, tuple((names[axis], size) for axis, size in self.blocks))

    def __str__(self) -> str:
        return self.tag if self.rank <= len(string.ascii_lowercase) else f"{self.outer}{self.blocks}"

    def __repr__(self) -> str:
        return f"Layout({str(self)!r})"


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(extent: Any, multiple: int) -> Any:
    return (extent + multiple - 1) // multiple * multiple


def as_integers(values: Sequence[int], name: str) -> Shape:
    try:
        return tuple(v if jax.export.is_symbolic_dim(v) else operator.index(v) for v in values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}") from None


def as_shape(shape: Sequence[int], name: str = "shape") -> Shape:
    extents = as_integers(shape, name)
    if any(isinstance(extent, int) and extent < 0 for extent in extents):
        raise ValueError(f"{name} must have no negative extent, got {extents}")
    if math.prod(extent or 1 for extent in extents if isinstance(extent, int)) >= 2**60:  # XLA would abort
        raise ValueError(f"{name} must have fewer than 2**60 elements, empty axes left out, got {extents}")
    return extents


def as_layout(layout: str | Layout, name: str, shape: Shape | None = None) -> Layout:
    """The argument called `name` as a `Layout`, checked against the `shape` that it is to hold."""
    if isinstance(layout, str):
        shown = layout if len(layout) <= MAX_TAG_LENGTH else layout[:32] + "..."
        try:
            layout = _parse(layout)
        except ValueError as error:
            raise ValueError(f"{name} must {error}, got {shown!r}") from None
    if not isinstance(layout, Layout):
        raise TypeError(f"{name} must be a format tag or a Layout, got {layout!r}")
    if shape is not None and layout.rank != len(shape):
        raise ValueError(
            f"{name} must have rank {len(shape)} to hold shape {shape}, got {layout} of rank {layout.rank}"
        )
    return layout


@functools.lru_cache(maxsize=4096)
def _parse(tag: str) -> Layout:
    """Raises a ValueError whose text completes "the tag must ..."."""
    if len(tag) > MAX_TAG_LENGTH:
        raise ValueError(f"have at most {MAX_TAG_LENGTH} characters")
    if tag in _AMBIGUOUS:
        spelled, defined = _AMBIGUOUS[tag]
        raise ValueError(f"be unambiguous: write {spelled} for this alias as spelled, {defined} as oneDNN defines it")
    if not (match := _TAG.fullmatch(tag)):
        raise ValueError("be axis letters and then blocks of a positive size and a letter, as in 'ab' or 'nChw16c'")
    outer, letters = match[1], match[1].lower()
    if len(set(letters)) != len(letters):
        raise ValueError("name each axis once")
    if len(letters) > MAX_RANK:
        raise ValueError(f"have at most {MAX_RANK} axes")
    axes = _AXES_BY_LETTERS.get(frozenset(letters), string.ascii_lowercase[: len(letters)])
    if set(axes) != set(letters):
        raise ValueError(f"permute the letters {axes!r} or those of one alias family ({_FAMILIES})")
    blocks = [(letter, int(size)) for size, letter in re.findall(r"([0-9]+)([a-z])", match[2])]
    capitals = {letter.lower() for letter in outer if letter.isupper()}
    if capitals != {letter for letter, _ in blocks} and not _LOOSE_CAPITAL.fullmatch(tag):
        raise ValueError("have a capital for each axis with a block, and for no other")
    if math.prod(size for _, size in blocks) > MAX_BLOCK:
        raise ValueError(f"have block sizes whose product is at most {MAX_BLOCK}")
    return Layout(tuple(map(axes.index, letters)), tuple((axes.index(letter), size) for letter, size in blocks))


def _logical_order(digits: Sequence[Digit]) -> list[int]:
    """The physical axes, ordered so that a reshape joins them into the padded logical ones."""
    return sorted(range(len(digits)), key=lambda i: digits[i].axis)


def pack(x: jax.Array, layout: Layout) -> jax.Array:
    """A logical array as a physical one: pad with zeros, reshape, transpose."""
    digits = layout.digits(x.shape)
    order = _logical_order(digits)
    if (padded := layout.padded_shape(x.shape)) != x.shape:
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, p - extent, 0) for p, extent in zip(padded, x.shape, strict=True)])
    return x.reshape([digits[i].size for i in order]).transpose([order.index(i) for i in range(len(order))])


def unpack(data: jax.Array, layout: Layout, shape: Shape) -> jax.Array:
    """The inverse of `pack`."""
    padded = layout.padded_shape(shape)
    x = data.transpose(_logical_order(layout.digits(shape))).reshape(padded)
    return x if padded == tuple(shape) else lax.slice(x, (0,) * len(shape), shape)
