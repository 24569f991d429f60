"""The command line's text: benchdnn's notation for shapes, problems and types, and two-column output."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from jdnn.core import dtypes
from jdnn.core.dtypes import DType

_EXTENT = "[0-9]{1,18}"
_FIELD = rf"(mb|ic|id|ih|iw|oc)({_EXTENT})_?"


class Shapes(NamedTuple):
    op: str
    src: tuple[int, ...]
    weights: tuple[int, ...]


def shape(text: str, name: str) -> tuple[int, ...]:
    if not re.fullmatch(f"{_EXTENT}([x,]{_EXTENT})*", text):
        raise ValueError(f"{name} must be integers joined by x, as in 2x17x5x4, got {text!r}")
    return tuple(map(int, re.split("[x,]", text)))


def problem(text: str) -> Shapes:
    """``MxK:KxN`` with any batch axes, or an inner product's ``mb32ic256ih6oc4096``."""
    if re.fullmatch("[0-9x]+:[0-9x]+", text):
        src, weights = (shape(side, "each side of PROBLEM") for side in text.split(":"))
        if not 2 <= len(src) == len(weights):
            raise ValueError(f"the sides of PROBLEM must have one rank, of at least 2, got {text!r}")
        found = Shapes("matmul", src, weights)
    elif match := re.fullmatch(f"((?:{_FIELD})+)(n.+)?", text):  # benchdnn lets a name follow
        found = _inner_product([(key, int(value)) for key, value in re.findall(_FIELD, match[1])], text)
    else:
        raise ValueError(f"PROBLEM must look like 1x4096:4096x4096 or mb32ic256ih6oc4096, got {text!r}")
    if 0 in found.src + found.weights:
        raise ValueError(f"the sizes in PROBLEM must be positive, got {text!r}")
    return found


def _inner_product(pairs: list[tuple[str, int]], text: str) -> Shapes:
    sizes = dict(pairs)
    if len(sizes) != len(pairs) or not {"ic", "oc"} <= set(sizes):
        raise ValueError(f"PROBLEM must give ic and oc, and no size twice, got {text!r}")
    # The outermost spatial size sets the rank, and one left out repeats the one before: ih6 is 6x6.
    spatial: list[int] = []
    for key in ("id", "ih", "iw"):
        spatial += [sizes[key]] if key in sizes else spatial[-1:]
    return Shapes("inner_product", (sizes.get("mb", 2), sizes["ic"], *spatial), (sizes["oc"], sizes["ic"], *spatial))


def dtype(text: str, name: str) -> DType:
    if text not in dtypes.SHORT_NAMES:
        raise ValueError(f"{name} must be among {', '.join(dtypes.SHORT_NAMES)}, got {text!r}")
    return dtypes.SHORT_NAMES[text]


def three_dtypes(text: str) -> tuple[DType, ...]:
    """``src:weights:dst``, or one type for all."""
    if len(parts := text.split(":")) not in (1, 3):
        raise ValueError(f"--dt must be one type or SRC:WEIGHTS:DST, as in u8:s8:f32, got {text!r}")
    return tuple(dtype(part, "the types in --dt") for part in (parts * 3)[:3])


def joined(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents))


def table(rows: Iterable[tuple[str, object]]) -> str:
    pairs = list(rows)
    width = max(len(name) for name, _ in pairs)
    return "\n".join(f"{name:{width}}  {value}" for name, value in pairs)
