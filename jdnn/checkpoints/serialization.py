"""`save` and `load`: a tree of arrays and `Tensor`s in one safetensors file.

The file's metadata describes the tree in JSON, by the schema in docs/checkpoints.md. That schema is spelled out here,
key by key, so that no change to a class can change a file. Whatever changes it needs a new `VERSION`.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jdnn.core import dtypes, storage
from jdnn.formats import Format, Grouping
from jdnn.layouts import Layout, as_layout, as_shape
from jdnn.ops.groups import check_range
from jdnn.tensor import Tensor

VERSION = 1

_NATIVE = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
_AS_BYTES = """complex64 complex128 int2 uint2 int4 uint4 float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3b11fnuz
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""
_NATIVE_TYPES = {name: np.dtype(getattr(jnp, name)) for name in _NATIVE.split()}
_TYPES = _NATIVE_TYPES | {name: np.dtype(getattr(jnp, name)) for name in _AS_BYTES.split()}


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes `tree` to one safetensors file. If that fails, the file that was there stays whole.

    Args:
        path: The file; its directory must exist.
        tree: Dicts (with string or integer keys), lists and tuples of arrays, `Tensor`s, Python numbers, strings and
            None. An array that occurs twice is stored once, and `load` gives it as one object again.
    """
    target, writer = _as_path(path), _Writer()
    try:
        description = json.dumps(writer.node(tree, ()), separators=(",", ":"))
    except RecursionError:
        raise ValueError("tree must be finite, got one that contains itself or is nested too deeply") from None
    metadata = {"jdnn.version": str(VERSION), "jdnn.tree": description, "jdnn.crc32": str(_crc(description))}
    with _replacing(target) as temporary:
        try:
            safetensors.numpy.save_file(writer.entries, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {target}: {error}") from None


def load(path: str | os.PathLike[str]) -> Any:
    """Reads a tree that `save` wrote, on any machine, onto JAX's default device.

    While x64 is off, 64-bit arrays come as NumPy arrays, so that no bit is lost.

    Raises:
        ValueError: The file is truncated, damaged, inconsistent, not jdnn's, or of a newer format.
    """
    source = _as_path(path)
    if not stat.S_ISREG(source.stat().st_mode):
        raise ValueError(f"path must be a regular file, got {source}")
    try:
        with safetensors.safe_open(source, "numpy") as file:
            reader = _Reader(file)
            tree = reader.node(_description(file.metadata() or {}), ())
            if unused := sorted(set(file.keys()) - set(reader.arrays)):
                raise ValueError(f"every entry must belong to the tree, got {unused[0]!r}, which does not")
            return tree
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {source}: it is truncated or no safetensors file ({error})") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot load {source}: {error}") from None


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    return Path(path)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A new file beside `path`, which takes its place once the block has filled it."""
    path = path.resolve()  # a link stays a link
    if path.exists() and not path.is_file():
        raise ValueError(f"path must be a regular file or a new name, got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path must lie in a directory that exists, got {path}")
    temporary = path.with_name(f".jdnn-{secrets.token_hex(8)}.tmp")
    temporary.touch(exist_ok=False)
    try:
        mode = stat.S_IMODE((path if path.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _crc(content: str | np.ndarray) -> int:
    return zlib.crc32(content.encode() if isinstance(content, str) else content.reshape(-1).view(np.uint8).data)


def _place(path: tuple[Any, ...]) -> str:
    return "tree" + "".join(f"[{key!r}]" for key in path)


class _Writer:
    """Describes a tree, and gathers its arrays as the file's entries."""

    def __init__(self) -> None:
        self.entries: dict[str, np.ndarray] = {}
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}  # holds each array, so that its id stays its own

    def node(self, x: Any, path: tuple[Any, ...]) -> dict[str, Any]:
        if isinstance(x, Tensor):
            return self._tensor(x, path)
        if isinstance(x, jax.Array | np.ndarray | np.generic):
            return self._array(x, path)
        if isinstance(x, dict):
            if odd := [key for key in x if type(key) not in (str, int)]:
                raise TypeError(f"the keys of {_place(path)} must be strings or integers, got {odd[0]!r}")
            return {"type": "dict", "keys": list(x), "items": [self.node(x[key], (*path, key)) for key in x]}
        if type(x) in (list, tuple):
            return {"type": type(x).__name__, "items": [self.node(item, (*path, i)) for i, item in enumerate(x)]}
        if type(x) is float:
            return {"type": "float", "value": repr(x)}  # JSON has no NaN
        if x is None or type(x) in (bool, int, str):
            return {"type": "constant", "value": x}
        raise TypeError(
            f"{_place(path)} must be a dict, list, tuple, array, Tensor, number, string or None, got "
            f"{type(x).__name__}: save `jax.tree.leaves` of any other pytree"
        )

    def _tensor(self, t: Tensor, path: tuple[Any, ...]) -> dict[str, Any]:
        data, scale, zero_point = t.leaves
        node: dict[str, Any] = {"type": "tensor", "data": self._array(data, (*path, "data"))}
        for name, leaf, grouping in (("scale", scale, t.format.scale), ("zero_point", zero_point, t.format.zero_point)):
            if leaf is not None and grouping is not None:
                values = self._array(leaf, (*path, name))
                order = grouping.order.with_rank(leaf.ndim).tag
                node[name] = {"group_shape": [int(size) for size in grouping.sizes], "order": order, "values": values}
        try:
            node |= {"shape": list(t.shape), "dtype": t.dtype.name, "layout": t.layout.tag}
            _as_tensor(node, data, scale, zero_point)  # what `load` would refuse must not replace a good file
        except (ValueError, TypeError) as error:
            raise ValueError(f"{_place(path)}: {error}") from None
        return node

    def _array(self, x: Any, path: tuple[Any, ...]) -> dict[str, Any]:
        if id(x) in self._seen:
            return self._seen[id(x)][1]
        if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{_place(path)} must be an array whose values are known, outside jit, got {x!r}")
        if x.dtype.name not in _TYPES:
            advice = ": save `jax.random.key_data` of a key" * x.dtype.name.startswith("key")
            raise TypeError(f"{_place(path)} must hold numbers of a JAX dtype, got {x.dtype}{advice}")
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            raise ValueError(f"{_place(path)} must lie in this process, got one sharded over several: use Orbax")
        entry = np.asarray(x, _TYPES[x.dtype.name], order="C")
        if x.dtype.name not in _NATIVE_TYPES:
            entry = entry.reshape(-1).view(np.uint8).reshape(*x.shape, x.dtype.itemsize)
        name = ".".join(map(str, path)).encode(errors="replace").decode() or "tree"
        while name in self.entries or name == "__metadata__":
            name += "'"
        self.entries[name] = entry
        node = {"type": "array", "entry": name, "dtype": x.dtype.name, "shape": list(x.shape), "crc32": _crc(entry)}
        self._seen[id(x)] = x, node
        return node


def _description(metadata: dict[str, str]) -> Any:
    if "jdnn.version" not in metadata:
        raise ValueError("it is a safetensors file that `jdnn.save` did not write: read it with `safetensors`")
    if (version := metadata["jdnn.version"]) != str(VERSION):
        advice = ": upgrade jdnn" * (version.isdecimal() and int(version) > VERSION)
        raise ValueError(f"its format version must be {VERSION}, got {version!r}{advice}")
    text = metadata.get("jdnn.tree", "")
    if not text or metadata.get("jdnn.crc32") != str(_crc(text)):
        raise ValueError("its description of the tree is damaged: the checksum differs")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"its description of the tree must be JSON, got text that is not ({error})") from None


def _field(node: Any, key: str, *kinds: type) -> Any:
    if not isinstance(node, dict) or key not in node or type(node[key]) not in kinds:
        came = node.get(key, "nothing") if isinstance(node, dict) else node
        raise ValueError(f"a node must have {key!r} of type {kinds[0].__name__}, got {came!r:.80}")
    return node[key]


def _dtype(node: Any) -> dtypes.DType:
    if (name := _field(node, "dtype", str)) not in _TYPES:
        raise ValueError(f"dtype must be one of format {VERSION}, got {name!r:.80}")
    return _TYPES[name]


class _Reader:
    """Builds the tree of a description, which it does not trust."""

    def __init__(self, file: Any) -> None:
        self._file, self._names = file, set(file.keys())
        self.arrays: dict[str, tuple[Any, Any]] = {}

    def node(self, node: Any, path: tuple[Any, ...]) -> Any:
        kind = _field(node, "type", str)
        if kind in ("list", "tuple"):
            items = [self.node(item, (*path, i)) for i, item in enumerate(_field(node, "items", list))]
            return items if kind == "list" else tuple(items)
        if kind == "dict":
            keys, items = _field(node, "keys", list), _field(node, "items", list)
            if any(type(key) not in (str, int) for key in keys) or not len(keys) == len(set(keys)) == len(items):
                raise ValueError(f"{_place(path)} must have a key of its own for each item, got {keys!r:.80}")
            return {key: self.node(item, (*path, key)) for key, item in zip(keys, items, strict=True)}
        try:
            return self._leaf(kind, node)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{_place(path)}: {error}") from None

    def _leaf(self, kind: str, node: Any) -> Any:
        if kind == "constant":
            return _field(node, "value", int, bool, str, type(None))
        if kind == "float":
            return float(_field(node, "value", str))
        if kind == "array":
            return self._array(node)
        if kind == "tensor":
            scale, zero_point = (
                self._array(_field(node[name], "values", dict)) if name in node else None
                for name in ("scale", "zero_point")
            )
            return _as_tensor(node, self._array(_field(node, "data", dict)), scale, zero_point)
        raise ValueError(f"type must be one of format {VERSION}, got {kind!r:.80}")

    def _array(self, node: Any) -> Any:
        name, dtype, shape = _field(node, "entry", str), _dtype(node), as_shape(_field(node, "shape", list))
        if name in self.arrays and self.arrays[name][0] == node:
            return self.arrays[name][1]
        if name not in self._names:
            raise ValueError(f"the file must have an entry {name!r}, got none")
        stored = self._file.get_slice(name)
        if stored.get_dtype().startswith(("F4", "F6_", "F8_")):  # safetensors cannot hand these to NumPy
            raise ValueError(f"entry {name!r} must be of a type of format {VERSION}, got {stored.get_dtype()}")
        entry = self._file.get_tensor(name)
        needed = (dtype, shape) if dtype.name in _NATIVE_TYPES else (dtypes.U8, (*shape, dtype.itemsize))
        if (entry.dtype, entry.shape) != needed:
            raise ValueError(
                f"entry {name!r} must be {needed[0]}{list(needed[1])}, got {entry.dtype}{list(entry.shape)}"
            )
        if _crc(entry) != _field(node, "crc32", int):
            raise ValueError(f"entry {name!r} is damaged: the checksum differs")
        values = entry.reshape(-1).view(dtype).reshape(shape)
        self.arrays[name] = node, jax.device_put(values) if jax.dtypes.canonicalize_dtype(dtype) == dtype else values
        return self.arrays[name][1]


def _layout(node: Any, key: str, shape: tuple[int, ...]) -> Layout:
    tag = _field(node, key, str)
    return as_layout(tag or Layout(()), key, shape)


def _grouping(node: Any, shape: tuple[int, ...]) -> Grouping:
    sizes, order = _field(node, "group_shape", list), _layout(node, "order", shape)
    if any(type(size) is not int or (size < 1 and size != storage.WHOLE) for size in sizes):
        raise ValueError(f"group_shape must be sizes that are positive or -1, got {sizes!r:.80}")
    if order.blocks:
        raise ValueError(f"order must have no blocks, got {order}")
    return Grouping(tuple(sizes), order.core)


def _as_tensor(node: Any, data: Any, scale: Any, zero_point: Any) -> Tensor:
    """The `Tensor` that `node` describes, with everything checked that a kernel relies on."""
    shape, dtype = as_shape(_field(node, "shape", list)), _dtype(node)
    layout = _layout(node, "layout", shape)
    groupings = (_grouping(node[name], shape) if name in node else None for name in ("scale", "zero_point"))
    t = Tensor(data, scale, zero_point, format=Format.of(shape, layout, dtype, *groupings))
    needed = storage.stored_dtype(dtype), storage.stored_shape(shape, layout, dtype)
    if (data.dtype, data.shape) != needed:
        raise ValueError(
            f"data must be {needed[0]}{list(needed[1])} for {dtype}{list(shape)} in layout {layout}, "
            f"got {data.dtype}{list(data.shape)}"
        )
    t.groups  # noqa: B018  (checks the shapes of the scale and the zero point)
    if scale is not None and scale.dtype not in (allowed := (*dtypes.SCALES, dtypes.WIDE[0])):
        raise ValueError(f"scale must be {dtypes.names(allowed)}, got {scale.dtype}")
    if zero_point is not None:
        if dtype in dtypes.FLOAT_CODES or not dtypes.is_integer(zero_point.dtype):
            raise ValueError(f"zero_point must be integers, and absent for a small float, got {zero_point.dtype}")
        check_range(zero_point, dtype if dtypes.is_integer(dtype) else dtypes.S32, "zero_point")
    return t
