"""Finds and loads libdnnl, and reads its constants from the installed headers."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

_LIBRARY = "lib/libdnnl.dylib" if sys.platform == "darwin" else "lib/libdnnl.so"
_UNIMPLEMENTED = 3
_NEW_VERSION, _NEW_SYMBOL = b"CXXABI_1.3.15", b"__cxa_call_terminate"


class OneDNNError(RuntimeError):
    """A call into the library failed."""


class Unimplemented(OneDNNError):
    """The library has no kernel for this problem on this machine."""


def prefix() -> Path:
    """The conda prefix that holds oneDNN: ``$JDNN_ONEDNN``, else ``.onednn`` in the checkout."""
    return Path(os.environ.get("JDNN_ONEDNN") or Path(__file__).parents[3] / ".onednn")


def unavailable() -> str | None:
    """Why the library cannot be used, with the cure; None if it can."""
    try:
        load()
    except OSError as error:
        return (
            f"oneDNN is not usable in {prefix()} ({error}): run "
            "`micromamba create -p ./.onednn -c conda-forge 'onednn=*=omp*'`, or point JDNN_ONEDNN at such a prefix"
        )
    return None


@functools.cache
def load() -> ctypes.CDLL:
    path = prefix().resolve() / _LIBRARY
    if not path.exists():
        raise OSError(f"no {_LIBRARY}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        if _NEW_VERSION.decode() not in str(error):
            raise
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "libgomp.so.1").symlink_to(path.parent / "libgomp.so.1")
            Path(folder, path.name).write_bytes(_for_an_older_cxx_runtime(path.read_bytes()))
            library = ctypes.CDLL(str(Path(folder, path.name)))
    library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    library.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
    library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    library.dnnl_status2str.restype = ctypes.c_char_p
    return library


def _for_an_older_cxx_runtime(image: bytes) -> bytearray:
    """libdnnl with its one import from GCC 14's libstdc++, a function on the way to `abort`, marked as optional.

    A process has one libstdc++, and NumPy has loaded the system's, often from a pytest plugin that runs before any
    code of ours. A second one crashes, whether under another name or in a namespace of `dlmopen`.
    """
    patched, (table, count) = bytearray(image), struct.unpack_from("40xQ12xH", image)
    sections = [struct.unpack_from("4xI16xQQI", image, table + 64 * i) for i in range(count)]
    dynamic_symbols, needed_versions = 11, 0x6FFFFFFE
    # By section type: the name to find, the size of an entry, where its name lies, and the byte that makes it weak.
    edits = {dynamic_symbols: (_NEW_SYMBOL, 24, 0, 4, 0x22), needed_versions: (_NEW_VERSION, 16, 8, 4, 0x02)}
    for kind, start, size, link in sections:
        if kind in edits:
            name, step, name_at, flag_at, weak = edits[kind]
            for entry in range(start, start + size, step):
                if image.startswith(
                    name + b"\0", sections[link][1] + struct.unpack_from("I", image, entry + name_at)[0]
                ):
                    patched[entry + flag_at] = weak
    return patched


def version() -> str:
    return ".".join(map(str, load().dnnl_version().contents))


def call(name: str, *args: Any) -> None:
    if status := getattr(load(), f"dnnl_{name}")(*args):
        raise failure(name, status)


def failure(name: str, status: int) -> OneDNNError:
    kind = Unimplemented if status == _UNIMPLEMENTED else OneDNNError
    return kind(f"dnnl_{name}: {load().dnnl_status2str(status).decode()}")


class Handle:
    """An object of the library, made by the function `create` and destroyed with this one."""

    def __init__(self, kind: str, create: str, *args: Any) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        self._destroy = getattr(load(), f"dnnl_{kind}_destroy")
        call(create, ctypes.byref(self._as_parameter_), *args)

    def __del__(self) -> None:
        if self._as_parameter_:
            self._destroy(self._as_parameter_)


@functools.cache
def engine() -> Handle:
    return Handle("engine", "engine_create", constant("cpu"), ctypes.c_size_t(0))


@functools.cache
def stream() -> Handle:
    return Handle("stream", "stream_create", engine(), 1)


@functools.cache
def _enums() -> dict[str, dict[str, int]]:
    """Every enum of the headers, by type name, without the prefix ``dnnl_`` on its members."""
    folder = prefix() / "include/oneapi/dnnl"
    text = "".join((folder / name).read_text() for name in ("dnnl_common_types.h", "dnnl_types.h"))
    text = re.sub(r"//.*|^#.*", "", text, flags=re.MULTILINE)
    enums: dict[str, dict[str, int]] = {}
    for body, name in re.findall(r"typedef enum \{(.*?)\} (\w+);", text, re.DOTALL):
        members, value = enums.setdefault(name, {}), -1
        for member, given in re.findall(r"dnnl_(\w+)\s*(?:=\s*(?:dnnl_)?(\w+)[^,]*)?(?:,|$)", body):
            value = (
                int(given.rstrip("uU"), 0) if given[:1].isdigit() else members.get(given, -1) if given else value + 1
            )
            members.setdefault(member, value)
    return enums


@functools.cache
def constant(name: str) -> int:
    """The enum member ``dnnl_<name>``."""
    for members in _enums().values():
        if name in members:
            return members[name]
    raise ValueError(f"oneDNN's headers have no dnnl_{name}")


def tags(*, canonical: bool) -> list[str]:
    """The canonical format tags of the installed header, or else its aliases."""
    names = list(_enums()["dnnl_format_tag_t"])
    last = names.index("format_tag_last")
    return [name for name in (names[:last] if canonical else names[last:]) if not name.startswith("format_tag_")]
