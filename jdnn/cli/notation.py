"""The command line's text: benchdnn's notation for shapes, problems, types and post-ops, and two-column output."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from jdnn import post
from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.layouts import Layout, Shape, as_layout

_EXTENT = "[0-9]{1,18}"
_FIELD = rf"(mb|ic|id|ih|iw|oc)({_EXTENT})_?"
_NUMBER = r"-?([0-9]+\.?[0-9]*|\.[0-9]+)(e-?[0-9]+)?"
_BINARY = ("add", "sub", "mul", "div", "max", "min", "ge", "gt", "le", "lt", "eq", "ne")
_WITH_NUMBERS = set(post.__all__) - {*_BINARY, "PostOp", "apply", "prelu", "select"}


class Operand(NamedTuple):
    """An array that is yet to be drawn."""

    shape: Shape
    layout: Layout
    dtype: DType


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


def dtypes_of(text: str, roles: str) -> tuple[DType, ...]:
    """A type for each of `roles`, such as ``SRC:DST``, or one type for all."""
    count = len(roles.split(":"))
    if len(parts := text.split(":")) not in (1, count):
        raise ValueError(f"--dt must be one type or {roles}, got {text!r}")
    return tuple(dtype(part, "the types in --dt") for part in (parts * count)[:count])


def post_ops(text: str, shape: Shape, layout: Layout, dtype: DType) -> list[tuple[str, list[Operand | float]]]:
    """Each post-op's name and arguments, for a result of this shape, layout and type."""
    chain: list[tuple[str, list[Operand | float]]] = []
    for item in text.split("+") if text else ():
        name, *fields = item.removeprefix("eltwise_").removeprefix("binary_").split(":")
        if name in _BINARY:
            chain.append((name, [_operand(fields, shape, item)]))
        elif name in _WITH_NUMBERS and all(re.fullmatch(_NUMBER, field) for field in fields):
            chain.append((name, [*[Operand(shape, layout, dtype)] * (name == "sum"), *map(float, fields)]))
        else:
            raise ValueError(f"--attr-post-ops must look like sum:0.5+mul:f32:2+relu, got {item!r}")
    return chain


def _operand(fields: list[str], shape: Shape, item: str) -> Operand:
    """``TYPE[:MASK[:TAG]]``, where bit ``i`` of the mask says that the operand varies along axis ``i``."""
    whole = 2 ** len(shape) - 1
    masks = {"common": 0, "per_oc": 2, "per_tensor": whole}
    name, mask, tag = (*fields, *("", "common", "")[len(fields) :])[:3]
    bits = int(mask) if re.fullmatch(_EXTENT, mask) else masks.get(mask)
    if len(fields) > 3 or bits is None or bits > whole:
        raise ValueError(
            f"an operand in --attr-post-ops must be TYPE:MASK:TAG, with a mask up to {whole} or among "
            f"{', '.join(masks)}, got {item!r}"
        )
    own = tuple(n if bits >> axis & 1 else 1 for axis, n in enumerate(shape))
    layout = as_layout(tag, "a tag in --attr-post-ops", own) if tag else Layout.plain(len(own))
    return Operand(own, layout, dtype(name, "the types in --attr-post-ops"))


def joined(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents))


def table(rows: Iterable[tuple[str, object]]) -> str:
    pairs = list(rows)
    width = max(len(name) for name, _ in pairs)
    return "\n".join(f"{name:{width}}  {value}" for name, value in pairs)
