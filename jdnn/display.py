"""What Jupyter shows: diagrams of where elements and padding lie, and `explain` and `profile` as tables.

A diagram depends on the layout and the shape alone. It reads no values, and its cost does not grow with the shape.
"""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from jdnn.explanation import Explanation
from jdnn.layouts import Layout, Shape, as_layout, as_shape
from jdnn.profiling.table import Profile, brief
from jdnn.tensor import Tensor

__all__ = ["Diagram", "diagram"]

_COLOURS = ("#a6cee3", "#fdd49e", "#b8e0a0", "#d4bfe3", "#f9b4b0", "#fff3a0", "#a5ded5")
_PADDING, _INK, _FAINT = "#ececec", "#222222", "#767676"
_ROWS, _MEMORY_ROWS, _WIDTH = 24, 16, 760  # the most that is drawn: rows, and pixels across a grid
_LINE, _CHAR, _MARGIN = 17, 6.1, 12  # pixels: a row's height, a character's width


class Cell(NamedTuple):
    """One element of the padded tensor."""

    offset: int
    position: tuple[int, ...]
    is_padding: bool


@dataclass(frozen=True, repr=False)
class Diagram:
    """A picture of `shape` in `layout`: first by logical index, then in memory order. Make one with `diagram`."""

    layout: Layout
    shape: Shape
    title: str

    def at_index(self, index: tuple[int, ...]) -> Cell:
        offset = 0
        for axis, weight, size in self.layout.digits(self.shape):
            offset = offset * size + index[axis] // weight % size
        return Cell(offset, index, any(i >= extent for i, extent in zip(index, self.shape, strict=True)))

    def at_offset(self, offset: int) -> Cell:
        index = [0] * len(self.shape)
        for axis, weight, size in reversed(self.layout.digits(self.shape)):
            offset, digit = divmod(offset, size)
            index[axis] += digit * weight
        return self.at_index(tuple(index))

    @property
    def stored(self) -> int:
        """The number of elements in memory."""
        return math.prod(self.layout.padded_shape(self.shape))

    @property
    def summary(self) -> str:
        padding = self.stored - math.prod(self.shape)
        share = f"{padding:,} of them padding ({padding / self.stored:.1%})" if padding else "no padding"
        return f"stored as {list(self.layout.physical_shape(self.shape))}: {self.stored:,} elements, {share}"

    def __repr__(self) -> str:
        return f"{self.title}\n{self.summary}"

    def _repr_svg_(self) -> str:
        canvas = _Canvas()
        canvas.line(self.title, bold=True)
        canvas.line(self.summary)
        if self.stored:
            blocks = self.layout.blocks
            run = math.prod(n for _, n in blocks) if blocks else (1, *self.layout.physical_shape(self.shape))[-1]
            self._by_index(canvas, run)
            self._in_memory(canvas, run)
            canvas.line(f"The colour changes with each {'block' if blocks else 'run'}. Grey is padding.", gap=True)
        return canvas.svg()

    def _by_index(self, canvas: _Canvas, run: int) -> None:
        padded, rank = self.layout.padded_shape(self.shape), len(self.shape)
        split, letters = min(max(rank - 1, 0), 2), string.ascii_lowercase[:rank]
        rows, columns = _first(padded[:split], _ROWS), _first(padded[split:], 32)
        cells = [[self.at_index(row + column) for column in columns] for row in rows]
        width = _cell_width(str(cell.offset) for line in cells for cell in line)
        width = max(width, _cell_width(map(_listed, columns)))
        columns = columns[: max(1, _WIDTH // width)]
        across = f"{_listed(letters[split:])} across" if rank else "a scalar"
        down = f"{_listed(letters[:split])} down, " if split else ""
        cut = " (the first corner)" * (len(rows) * len(columns) < self.stored)
        canvas.line(f"By index, {down}{across}: each element's offset{cut}", gap=True)
        boxes = [[(str(cell.offset), _colour(cell, run)) for cell in line[: len(columns)]] for line in cells]
        canvas.grid(boxes, list(map(_listed, rows)), list(map(_listed, columns)), width)

    def _in_memory(self, canvas: _Canvas, run: int) -> None:
        cells = [self.at_offset(offset) for offset in range(min(self.stored, 32 * _MEMORY_ROWS))]
        width = _cell_width(_listed(cell.position) for cell in cells)
        room = min(32, max(1, _WIDTH // width))
        count = room // run * run or next((n for n in range(room, room // 2, -1) if run % n == 0), room)
        starts = range(0, min(len(cells), count * _MEMORY_ROWS), count)
        cut = f" (the first {starts.stop})" * (starts.stop < self.stored)
        canvas.line(f"In memory, left to right: each element's index{cut}", gap=True)
        boxes = [[(_listed(cell.position), _colour(cell, run)) for cell in cells[i : i + count]] for i in starts]
        canvas.grid(boxes, list(map(str, starts)), [], width)


def diagram(layout: str | Layout, shape: Sequence[int] | None = None) -> Diagram:
    """A picture for Jupyter of `shape` in `layout`; by default of a small shape that shows blocks and padding."""
    if shape is None:
        layout = as_layout(layout, "layout")
        extents = _example(layout)
        return Diagram(layout, extents, f"{layout!r}, holding for example {list(extents)}")
    extents = as_shape(shape)
    layout = as_layout(layout, "layout", extents)
    return Diagram(layout, extents, f"{list(extents)} in layout {layout}")


def tensor_svg(t: Tensor) -> str | None:
    """None, which has Jupyter show the plain repr, where the leaves tell no fixed shape."""
    try:
        layout, shape = t.layout, t.shape
    except (AttributeError, TypeError, ValueError):
        return None
    return Diagram(layout, shape, repr(t))._repr_svg_() if all(isinstance(n, int) for n in shape) else None


def explanation_html(explanation: Explanation) -> str | None:
    """A row for each decision and near miss, equal ones merged, without the columns that none of them fills."""
    decisions = explanation.merged()
    columns = {
        "calls": [[str(n)] if max(decisions.values()) > 1 else [] for n in decisions.values()],
        "operation": [[d.operation] for d in decisions],
        "problem": [[d.problem] for d in decisions],
        "runs on": [[d.implementation] for d in decisions],
        "tiles": [[d.tiles] if d.tiles else [] for d in decisions],
        "reorders": [list(d.reorders) for d in decisions],
        "declined": [[f"{name}: {reason}" for name, reason in d.declined] for d in decisions],
        "note": [[d.note] if d.note else [] for d in decisions],
        "source": [[d.source] if d.source else [] for d in decisions],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    style = 'style="text-align: left; vertical-align: top"'
    head = "".join(f"<th {style}>{name}</th>" for name in columns)
    rows = (
        "<tr>" + "".join(f"<td {style}>{'<br>'.join(map(escape, cell))}</td>" for cell in row) + "</tr>"
        for row in zip(*columns.values(), strict=True)
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>" if decisions else None


def profile_html(profile: Profile) -> str:
    """Each row has a bar for its share: blue for a kernel, orange for XLA."""
    left = '<td style="text-align: left; vertical-align: top">{}</td>'
    right = left.replace("left", "right; white-space: nowrap")
    shown, rows = profile.shown(), []
    for row in shown:
        width = 120 * row.seconds / (max(other.seconds for other in shown) or 1)
        colour = _COLOURS[row.implementation == "xla"]
        bar = f'<div style="width: {width:.0f}px; height: 1.2em; background: {colour}"></div>'
        figures = (f"{1e3 * row.seconds:.3f}", f"{row.seconds / profile.seconds:.1%}", row.calls)
        texts = map(escape, (row.implementation, row.operation, row.problem, brief(row.scopes)))
        rows.append(f"<tr>{left.format(bar)}{''.join([*map(right.format, figures), *map(left.format, texts)])}</tr>")
    names = ("", "ms", "share", "calls", "runs on", "operation", "problem", "scope")
    head = "".join(f'<th style="text-align: left">{name}</th>' for name in names)
    return (
        f"<p>{escape(profile.summary)}</p><table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    )


def _example(layout: Layout) -> Shape:
    """A blocked axis ends inside a block: its second one, if blocks are small."""
    plain = {1: (6,), 2: (4, 6), 3: (2, 3, 4)}.get(layout.rank, (1, 3, *[2] * layout.rank)[: layout.rank])
    blocks = map(layout.block, range(layout.rank))
    return tuple(n if b == 1 else b + b // 2 if b <= 8 else b - b // 4 for n, b in zip(plain, blocks, strict=True))


def _first(extents: Shape, count: int) -> list[tuple[int, ...]]:
    """The first indices in row-major order."""
    return list(itertools.islice(itertools.product(*(range(min(n, count)) for n in extents)), count))


def _listed(items: Iterable[object]) -> str:
    return ",".join(map(str, items))


def _cell_width(labels: Iterable[str]) -> int:
    return math.ceil(max(2, *map(len, labels)) * _CHAR) + 7


def _colour(cell: Cell, run: int) -> str:
    return _PADDING if cell.is_padding else _COLOURS[cell.offset // run % len(_COLOURS)]


class _Canvas:
    """An SVG that grows downward. Its own background keeps it legible in a dark theme."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._width, self._y = 0.0, _MARGIN

    def _text(self, text: str, x: float, style: str = "") -> None:
        self._parts.append(f'<text x="{x:g}" y="{self._y + 12}"{style}>{escape(text)}</text>')

    def line(self, text: str, *, bold: bool = False, gap: bool = False) -> None:
        self._y += 10 * gap
        self._text(text, _MARGIN, ' text-anchor="start" font-size="12"' + ' font-weight="bold"' * bold)
        self._width, self._y = max(self._width, _MARGIN + 1.2 * _CHAR * len(text)), self._y + _LINE

    def grid(self, boxes: list[list[tuple[str, str]]], rows: list[str], columns: list[str], width: int) -> None:
        """Boxes of a label and a colour, with headings for the `rows` and the `columns`."""
        left, faint = _MARGIN + _cell_width(rows), f' fill="{_FAINT}"'
        for i, heading in enumerate(columns):
            self._text(heading, left + (i + 0.5) * width, faint)
        self._y += _LINE if columns else 3
        for heading, line in zip(rows, boxes, strict=True):
            self._text(heading, left - 5, faint + ' text-anchor="end"')
            for i, (label, colour) in enumerate(line):
                x = left + i * width
                self._parts.append(
                    f'<rect x="{x}" y="{self._y}" width="{width - 1}" height="{_LINE - 1}" fill="{colour}"/>'
                )
                self._text(label, x + (width - 1) / 2, faint * (colour == _PADDING))
            self._width, self._y = max(self._width, left + len(line) * width), self._y + _LINE

    def svg(self) -> str:
        width, height = math.ceil(self._width) + _MARGIN, self._y + _MARGIN
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="DejaVu Sans Mono, Menlo, monospace" font-size="10" text-anchor="middle" fill="{_INK}">'
            f'<rect width="100%" height="100%" fill="white"/>{"".join(self._parts)}</svg>'
        )


Layout._repr_svg_ = lambda self: diagram(self)._repr_svg_()  # type: ignore[attr-defined]
Tensor._repr_svg_ = tensor_svg  # type: ignore[attr-defined]
Explanation._repr_html_ = explanation_html  # type: ignore[attr-defined]
Profile._repr_html_ = profile_html  # type: ignore[attr-defined]
