"""Show how a format tag lays out a shape."""

from __future__ import annotations

import argparse
import math
from typing import Any

from jdnn.cli import notation
from jdnn.core import dtypes
from jdnn.display import diagram
from jdnn.layouts import as_layout

_SHOWN = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tag", metavar="TAG", help="a format tag, such as nChw16c or AB16b16a")
    parser.add_argument("shape", metavar="SHAPE", help="the logical shape, such as 2x17x5x4")
    parser.add_argument("--dt", default="f32", help="the element type, by oneDNN's name (default: f32)")
    parser.add_argument("--index", help="also give the offset of this element, such as 1,16,0,3")


def report(args: argparse.Namespace) -> dict[str, Any]:
    shape, dtype = notation.shape(args.shape, "SHAPE"), notation.dtype(args.dt, "--dt")
    layout = as_layout(args.tag, "TAG", shape)
    picture = diagram(layout, shape)
    first = map(picture.at_offset, range(min(picture.stored, _SHOWN)))
    found = {
        "tag": layout.tag,
        "shape": shape,
        "padded_shape": layout.padded_shape(shape),
        "physical_shape": layout.physical_shape(shape),
        "strides": layout.strides(shape),
        "elements": picture.stored,
        "padding": picture.stored - math.prod(shape),
        "dtype": args.dt,
        "bytes": (picture.stored * dtypes.bits(dtype) + 7) // 8,
        "first_indices": [None if cell.is_padding else cell.position for cell in first],
    }
    if args.index is not None:
        found["offset"] = layout.offset(shape, notation.shape(args.index, "--index"))
    return found


def render(report: dict[str, Any]) -> str:
    first = ["pad" if index is None else ",".join(map(str, index)) for index in report["first_indices"]]
    rows = [
        ("tag", report["tag"]),
        *((key.replace("_", " "), notation.joined(report[key])) for key in ("shape", "padded_shape", "physical_shape")),
        ("strides", " ".join(map(str, report["strides"]))),
        ("elements", f"{report['elements']}, of which {report['padding']} are padding"),
        ("bytes", f"{report['bytes']} as {report['dtype']}"),
        ("memory begins", "  ".join(first + ["..."] * (report["elements"] > len(first))) or "and is empty"),
    ]
    return notation.table(rows + [("offset", report.get("offset"))] * ("offset" in report))
