"""The tensors of a model's safetensors files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jdnn.checkpoints.entries import NATIVE, TYPES
from jdnn.checkpoints.pretrained.locating import Model
from jdnn.checkpoints.pretrained.sources import MAX_JSON_BYTES, blaming, first_bytes, parse_object, read_array
from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.layouts import Shape, as_shape

_TYPES = {name: TYPES[ours] for name, ours in NATIVE.items()} | {
    "F8_E4M3": dtypes.E4M3,
    "F8_E5M2": dtypes.E5M2,
    "F8_E8M0": dtypes.E8M0,
    "C64": TYPES["complex64"],
}


class Stored(NamedTuple):
    """A tensor in a file, as yet unread."""

    name: str
    path: Path
    dtype: DType
    shape: Shape
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        return read_array(self.path, self.start, self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def tensors(model: Model) -> dict[str, Stored]:
    """Where a tensor occurs twice, an index decides."""
    found: dict[str, Stored] = {}
    for stored in (stored for path in model.paths for stored in _of_file(path)):
        if stored.name in found and not (model.places and stored.name in model.places):
            with blaming(stored.path, stored.name):
                raise ValueError(f"it must occur once, got another in {found[stored.name].path.name}")
        if not model.places or model.places.get(stored.name, stored.path) == stored.path:
            found[stored.name] = stored
    for name, path in (model.places or {}).items():
        if name not in found:
            with blaming(path, name):
                raise ValueError("the index says that it lies in this file, and it does not")
    return found


def _of_file(path: Path) -> Iterator[Stored]:
    """The library checks the header. As in `entries.Archive`, it does not read the data."""
    first_bytes(path)
    with blaming(path):
        header, start = _header(path)
        try:
            with safetensors.safe_open(path, "numpy"):
                metadata = header.pop("__metadata__", None) or {}
        except safetensors.SafetensorError as error:
            _blame_a_tensor(path, header, path.stat().st_size - start)
            raise ValueError(f"it is truncated or its header is wrong ({error})") from None
        if "jdnn.version" in metadata:
            raise ValueError("`jdnn.save` wrote it: read it with `jdnn.load`")
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        with blaming(path, name):
            if entry["dtype"] not in _TYPES:
                raise ValueError(f"its type must be one of {', '.join(_TYPES)}, got {entry['dtype']}")
            shape = as_shape(entry["shape"], "its shape")
        yield Stored(name, path, _TYPES[entry["dtype"]], shape, start + entry["data_offsets"][0])


def _header(path: Path) -> tuple[dict[str, Any], int]:
    with path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if length > MAX_JSON_BYTES or 8 + length > size:
            raise ValueError(f"it is truncated or no safetensors file: it claims a header of {length} bytes, of {size}")
        try:
            return parse_object(file.read(length)), 8 + length
        except ValueError as error:
            raise ValueError(f"its header is damaged: {error}") from None


def _blame_a_tensor(path: Path, header: dict[str, Any], size: int) -> None:
    """The library's errors name none."""
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
                with blaming(path, name):
                    if dtype not in _TYPES:
                        raise ValueError(f"its type must be one of {', '.join(_TYPES)}, got {dtype!r:.80}")
                    if end > size:
                        raise ValueError(
                            f"the file is truncated or its header is wrong: it ends at {end}, of {size} bytes"
                        )
                    if (
                        all(type(n) is int for n in shape)
                        and math.prod(shape[:64]) * _TYPES[dtype].itemsize != end - start
                    ):
                        raise ValueError(
                            f"its {end - start} bytes must be those of its shape, got {dtype}{shape!r:.80}"
                        )
