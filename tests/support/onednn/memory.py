"""Memory descriptors and memories, over NumPy buffers."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from tests.support.onednn.library import Handle, call, constant, engine, load
from tests.support.reference import NAMES, NIBBLES, TYPES

_ALIGNMENT = 4096

Dims = ctypes.c_int64 * 12


def type_name(dtype: Any) -> str:
    """oneDNN's name for a NumPy dtype, or for one of its own names."""
    return dtype if isinstance(dtype, str) and dtype in TYPES else NAMES[np.dtype(dtype)]


class Desc:
    """A shape, a type and a layout: a format tag, "any", or strides in elements. Row-major by default."""

    def __init__(
        self, shape: Sequence[int], dtype: Any = "f32", tag: str | None = None, *, strides: Sequence[int] | None = None
    ) -> None:
        self.shape, self.type = tuple(shape), type_name(dtype)
        head = (len(self.shape), Dims(*self.shape), constant(self.type))
        if tag is None:
            layout = None if strides is None else Dims(*strides)
            self._as_parameter_ = Handle("memory_desc", "memory_desc_create_with_strides", *head, layout)
        else:
            code = constant("format_tag_any" if tag == "any" else tag)
            self._as_parameter_ = Handle("memory_desc", "memory_desc_create_with_tag", *head, code)

    def resolved(self, pointer: int) -> Desc:
        """This shape and type in the layout that a primitive chose."""
        desc = Desc(self.shape, self.type)
        desc._as_parameter_ = Handle("memory_desc", "memory_desc_clone", ctypes.c_void_p(pointer))
        return desc

    @property
    def nbytes(self) -> int:
        return load().dnnl_memory_desc_get_size(self)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return self._dims("query_padded_dims")

    @property
    def strides(self) -> tuple[int, ...]:
        return self._dims("query_strides")

    def _dims(self, what: str) -> tuple[int, ...]:
        result = ctypes.POINTER(Dims)()
        call("memory_desc_query", self, constant(what), ctypes.byref(result))
        return tuple(result.contents[: len(self.shape)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Desc) and bool(load().dnnl_memory_desc_equal(self, other))


class Memory:
    """A page-aligned buffer under a descriptor: a copy of the bytes of `raw`, or zeros."""

    def __init__(self, desc: Desc, raw: Any = None) -> None:
        store = np.zeros(desc.nbytes + _ALIGNMENT, np.uint8)
        self.desc = desc
        self.buffer = store[-store.ctypes.data % _ALIGNMENT :][: desc.nbytes]
        if raw is not None:
            self.buffer[:] = np.ascontiguousarray(raw).reshape(-1).view(np.uint8)
        self._as_parameter_ = Handle(
            "memory", "memory_create", desc, engine(), ctypes.c_void_p(self.buffer.ctypes.data)
        )

    @staticmethod
    def of(array: Any, tag: str | None = None, *, strides: Sequence[int] | None = None) -> Memory:
        """A memory of an array's values, laid out as in `Desc`."""
        array = np.ascontiguousarray(array)
        plain = Desc(array.shape, array.dtype)
        if strides is not None:
            memory, steps = (
                Memory(Desc(array.shape, array.dtype, strides=strides)),
                np.multiply(strides, array.itemsize),
            )
            np.lib.stride_tricks.as_strided(memory.buffer.view(array.dtype), array.shape, steps)[...] = array
            return memory
        if plain.type in NIBBLES:
            nibbles = np.pad(array.reshape(-1).view(np.uint8) & 15, (0, array.size % 2))
            array = nibbles[0::2] | nibbles[1::2] << 4
        return Memory(plain, array).to(Desc(plain.shape, plain.type, tag))

    def to(self, desc: Desc) -> Memory:
        """These values under `desc`: this memory if it is already so, else oneDNN's reorder of it."""
        from tests.support.onednn.primitives import reorder

        return self if desc == self.desc else reorder(self, desc)()["dst"]

    def numpy(self) -> np.ndarray:
        """The values in logical order."""
        plain = Desc(self.desc.shape, self.desc.type)
        raw = self.to(plain).buffer
        if plain.type in NIBBLES:
            raw = np.stack([raw & 15, raw >> 4], axis=-1).reshape(-1)[: np.prod(plain.shape)]
        return raw.view(TYPES[plain.type]).reshape(plain.shape).copy()
