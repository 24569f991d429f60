"""The description of a tree in a file's metadata, written and read.

docs/checkpoints.md gives the schema. It is spelled out here, key by key, so that no change to a class can change a
file. Whatever changes it needs a new `VERSION`, which only the files that use the change may carry.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jdnn.checkpoints import entries, trees
from jdnn.checkpoints.entries import TYPES, Archive, Entry, Unpacked
from jdnn.checkpoints.trees import Keys, place
from jdnn.core import buffers, dtypes, storage
from jdnn.core.codes import HEADROOMS
from jdnn.formats import GROUPED, STATIC, Coding, Format, Grouping, Range, Ranges, as_activations
from jdnn.holders.wrappers import Wrapper
from jdnn.layouts import Layout, as_layout, as_shape
from jdnn.ops.groups import check_range
from jdnn.tensor import Tensor, settled_format

VERSION = 3
"""The newest format."""


@dataclass(frozen=True)
class RandomKeys:
    """An array of JAX's random keys in a file, as yet unread."""

    bits: Entry
    impl: str

    def wrap(self, bits: Any) -> jax.Array:
        return jax.random.wrap_key_data(bits, impl=self.impl)

    def outline(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(self.wrap, jax.ShapeDtypeStruct(self.bits.shape, self.bits.dtype))


def describe(tree: Any) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The entries and the metadata of a file that holds `tree`."""
    writer = _Writer()
    try:
        text = json.dumps(writer.node(tree, ()), separators=(",", ":"))
    except RecursionError:
        raise ValueError("tree must be finite, got one that contains itself or is nested too deeply") from None
    metadata = {"jdnn.version": str(writer.version), "jdnn.tree": text, "jdnn.crc32": str(entries.crc32(text))}
    return writer.entries, metadata


def parse(archive: Archive) -> Any:
    """The tree in a file, with an `Entry` or `RandomKeys` in place of each array."""
    reader = _Reader(archive)
    tree = reader.node(_description(archive.metadata), ())
    if unused := sorted(archive.names - reader.names):
        raise ValueError(f"every entry must belong to the tree, got {unused[0]!r}, which does not")
    return tree


def check_zero_point(t: Tensor) -> None:
    """Refuses zero points that the codes' type cannot hold, which kernels rely on."""
    if (zero_point := t.leaves[2]) is None:
        return
    if t.format.coding and t.format.coding.high_bits:
        check_range(zero_point, dtypes.U8, "zero_point")
        check_range(np.asarray(zero_point) >> 2, t.dtype, "a quarter of the zero_point")
    else:
        check_range(zero_point, t.dtype if dtypes.is_integer(t.dtype) else dtypes.S32, "zero_point")


class _Writer:
    """Describes a tree, and gathers its arrays as the file's entries."""

    def __init__(self) -> None:
        self.entries: dict[str, np.ndarray] = {}
        self.version = 1
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}  # holds each array, so that its id stays its own

    def node(self, x: Any, path: Keys, in_object: bool = False) -> dict[str, Any]:
        if isinstance(x, Tensor | Wrapper):
            return self._tensor(x if isinstance(x, Tensor) else x.tensor, path)
        if isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
            return self._array(x, path)
        if type(x) is float:
            return {"type": "float", "value": repr(x)}  # JSON has no NaN
        if x is None or type(x) in (bool, int, str):
            return {"type": "constant", "value": x}
        if type(x) in (list, tuple):
            items = [self.node(item, (*path, i), in_object) for i, item in enumerate(x)]
            return {"type": type(x).__name__, "items": items}
        if level := trees.level(x):
            if odd := [key for key in level.children if type(key) not in (str, int)]:
                raise TypeError(f"the keys of {place(path)} must be strings or integers, got {odd[0]!r}")
            in_object |= not isinstance(x, dict)
            items = [self.node(child, (*path, key), in_object) for key, child in level.children.items()]
            return {"type": "dict", "keys": list(level.children), "items": items}
        buffers.refuse_foreign(x, place(path))
        if in_object and callable(x):  # such as a module's activation: code, like its class
            return self.node(None, path)
        raise TypeError(
            f"{place(path)} must be a dict, list, tuple, registered pytree, array, Tensor, number, string or None, "
            f"got {type(x).__name__}"
        )

    def _tensor(self, t: Tensor, path: Keys) -> dict[str, Any]:
        data, *grouped = t.leaves
        node: dict[str, Any] = {"type": "tensor", "data": self._array(data, (*path, "data"))}
        for name, leaf, grouping in zip(GROUPED, grouped, t.format.groupings, strict=False):
            if leaf is not None and grouping is not None:
                values = self._array(leaf, (*path, name))
                order = grouping.order.with_rank(leaf.ndim).tag
                node[name] = {"group_shape": [int(size) for size in grouping.sizes], "order": order, "values": values}
        if (coding := t.format.coding) is not None:
            node["coding"] = {"axis": coding.axis, "table": list(coding.table)}
        if t.activations is not None:
            node["activations"] = t.activations
        if (ranges := t.format.ranges) is not None:
            node["ranges"] = {"src": _described(ranges.src)}
            if ranges.residual is not None:
                node["ranges"]["residual"] = _described(ranges.residual) | {"earlier": ranges.earlier}
        if t.format.headroom:
            node["headroom"] = t.format.headroom
        if (logical := settled_format(t).logical) is not None:
            node["logical_dtype"] = logical
        if t.format.packed == dtypes.U2.name or (coding and coding.is_paired) or ranges:
            self.version = 3
        elif node.keys() & {"coding", "activations", "logical_dtype"}:
            self.version = max(self.version, 2)
        try:
            node |= {"shape": list(t.shape), "dtype": t.dtype.name, "layout": t.layout.tag}
            # What `load` would refuse must not replace a good file.
            check_zero_point(_as_tensor(node, data, *grouped))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{place(path)}: {error}") from None
        return node

    def _array(self, x: Any, path: Keys) -> dict[str, Any]:
        if id(x) not in self._seen:
            if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray | np.generic):
                raise TypeError(f"{place(path)} must be an array whose values are known, outside jit, got {x!r}")
            if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
                raise ValueError(f"{place(path)} must lie in this process, got one sharded over several: use Orbax")
            are_keys = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
            self._seen[id(x)] = x, self._random_keys(x, path) if are_keys else self._numbers(x, path)
        return self._seen[id(x)][1]

    def _random_keys(self, x: Any, path: Keys) -> dict[str, Any]:
        if not isinstance(impl := jax.random.key_impl(x), str):
            raise TypeError(f"{place(path)} must be keys of one of JAX's generators, got {impl}: save its `key_data`")
        self.version = max(self.version, 2)
        return {"type": "key", "impl": impl, "data": self._numbers(jax.random.key_data(x), path)}

    def _numbers(self, x: Any, path: Keys) -> dict[str, Any]:
        if x.dtype.name not in TYPES:
            raise TypeError(f"{place(path)} must hold numbers of a JAX dtype, got {x.dtype}")
        name = ".".join(map(str, path)).encode(errors="replace").decode() or "tree"
        while name in self.entries or name == "__metadata__":
            name += "'"
        self.entries[name] = entries.as_stored(x)
        checksum = entries.crc32(self.entries[name])
        return {"type": "array", "entry": name, "dtype": x.dtype.name, "shape": list(x.shape), "crc32": checksum}


def _described(own: Range) -> dict[str, Any]:
    return {"scale": own.scale, "zero_point": own.zero_point}


def _description(metadata: dict[str, str]) -> Any:
    if "jdnn.version" not in metadata:
        raise ValueError("it is a safetensors file that `jdnn.save` did not write: read it with `safetensors`")
    if (version := metadata["jdnn.version"]) not in map(str, range(1, VERSION + 1)):
        advice = ": upgrade jdnn" * (version.isdecimal() and int(version) > VERSION)
        raise ValueError(f"its format version must be 1 to {VERSION}, got {version!r}{advice}")
    text = metadata.get("jdnn.tree", "")
    if not text or metadata.get("jdnn.crc32") != str(entries.crc32(text)):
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
    if (name := _field(node, "dtype", str)) not in TYPES:
        raise ValueError(f"dtype must be one that the format has, got {name!r:.80}")
    return TYPES[name]


class _Reader:
    """Builds the tree of a description, which it does not trust."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.names: set[str] = set()

    def node(self, node: Any, path: Keys) -> Any:
        kind = _field(node, "type", str)
        if kind in ("list", "tuple"):
            items = [self.node(item, (*path, i)) for i, item in enumerate(_field(node, "items", list))]
            return items if kind == "list" else tuple(items)
        if kind == "dict":
            keys, items = _field(node, "keys", list), _field(node, "items", list)
            if any(type(key) not in (str, int) for key in keys) or not len(keys) == len(set(keys)) == len(items):
                raise ValueError(f"{place(path)} must have a key of its own for each item, got {keys!r:.80}")
            return {key: self.node(item, (*path, key)) for key, item in zip(keys, items, strict=True)}
        try:
            return self._leaf(kind, node)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{place(path)}: {error}") from None

    def _leaf(self, kind: str, node: Any) -> Any:
        if kind == "constant":
            return _field(node, "value", int, bool, str, type(None))
        if kind == "float":
            return float(_field(node, "value", str))
        if kind == "array":
            return self._entry(node)
        if kind == "key":
            keys = RandomKeys(self._entry(_field(node, "data", dict)), _field(node, "impl", str))
            keys.outline()  # JAX checks the generator's name, and the type and shape of its bits
            return keys
        if kind == "tensor":
            grouped = (
                self._entry(_field(node[name], "values", dict)) if name in node else None for name in _leaves(node)
            )
            data = self._entry(_field(node, "data", dict))
            return _as_tensor(node, Unpacked.of(data) if data.dtype == dtypes.U2 and data.shape else data, *grouped)
        raise ValueError(f"type must be one that the format has, got {kind!r:.80}")

    def _entry(self, node: Any) -> Entry:
        shape = as_shape(_field(node, "shape", list))
        entry = Entry(_field(node, "entry", str), _dtype(node), shape, _field(node, "crc32", int))
        self._archive.check(entry)
        self.names.add(entry.name)
        return entry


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


def _leaves(node: Any) -> tuple[str, ...]:
    return GROUPED if "coding" in node else GROUPED[:2]


def _coding(node: Any, groupings: list[Grouping | None]) -> Coding:
    table = _field(node, "table", list)
    if any(type(value) not in (int, float) for value in table):
        raise ValueError(f"table must be numbers, got {table!r:.80}")
    return Coding(_field(node, "axis", int), tuple(table), *groupings)


def _range(node: Any) -> Range:
    return Range(_field(node, "scale", float), _field(node, "zero_point", int))


def _ranges(node: Any) -> Ranges:
    src = _range(_field(node, "src", dict))
    if "residual" not in node:
        return Ranges(src)
    if (earlier := _field(node["residual"], "earlier", int)) < 0:
        raise ValueError(f"earlier must not be negative, got {earlier}")
    return Ranges(src, _range(node["residual"]), earlier)


def _as_tensor(node: Any, data: Any, scale: Any, zero_point: Any, *coded: Any) -> Tensor:
    """The `Tensor` that `node` describes, with every type and shape checked that a kernel relies on."""
    shape, dtype = as_shape(_field(node, "shape", list)), _dtype(node)
    ranges = _ranges(_field(node, "ranges", dict)) if node.get("activations") == STATIC else None
    layout, activations = _layout(node, "layout", shape), "int8" if ranges else node.get("activations")
    activations = as_activations(activations, dtype)
    if ranges and "scale" not in node:
        raise ValueError(f"activations={STATIC!r} needs weights with a scale, got none")
    scales, zero_points, *others = (_grouping(node[name], shape) if name in node else None for name in _leaves(node))
    coding = _coding(node["coding"], others) if others else None
    if (logical := node.get("logical_dtype")) not in (None, *(float_type.name for float_type in dtypes.FLOATS)):
        raise ValueError(f"logical_dtype must be {dtypes.names(dtypes.FLOATS)}, got {logical!r:.80}")
    format = Format.of(shape, layout, dtype, scales, zero_points, activations, coding)
    if (headroom := _field(node, "headroom", int) if "headroom" in node else 0) not in (0, *HEADROOMS):
        raise ValueError(f"headroom must be one of {HEADROOMS}, got {headroom}")
    format = replace(format, logical=logical, ranges=ranges, headroom=headroom)
    t = Tensor(data, scale, zero_point, *coded, format=format)
    needed = storage.stored_dtype(dtype), storage.stored_shape(shape, layout, dtype)
    if (data.dtype, data.shape) != needed:
        raise ValueError(
            f"data must be {needed[0]}{list(needed[1])} for {dtype}{list(shape)} in layout {layout}, "
            f"got {data.dtype}{list(data.shape)}"
        )
    t.groups  # noqa: B018  (checks the shapes of the scale and the zero point)
    if scale is not None and not coding and scale.dtype not in (allowed := (*dtypes.SCALES, dtypes.WIDE[0])):
        raise ValueError(f"scale must be {dtypes.names(allowed)}, got {scale.dtype}")
    if zero_point is not None and (dtype in dtypes.FLOAT_CODES or not dtypes.is_integer(zero_point.dtype)):
        raise ValueError(f"zero_point must be integers, and absent for a small float, got {zero_point.dtype}")
    return t
