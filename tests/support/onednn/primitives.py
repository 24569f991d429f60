"""Matmul, the inner product's three passes, reorder and shuffle, each built once and run as often as asked.

An input is a NumPy array or a `Memory`. `weights_tag`, a format tag or "any", has the weights reordered once while
the primitive is built. A result is given as a `Desc`, whose tag may be "any" too.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tests.support.onednn.library import Handle, call, constant, engine, failure, load, stream
from tests.support.onednn.memory import Desc, Dims, Memory, type_name

# The DNNL_ARG_ macros.
_ARGUMENTS = {
    "src": 1, "dst": 17, "weights": 33, "bias": 41,
    "diff_src": 129, "diff_dst": 145, "diff_weights": 161, "diff_bias": 169,
}  # fmt: skip
_SRC_1, _SRC_2, _SCALES, _ZERO_POINTS, _POST_OP = 2, 3, 4096, 8192, 32768

BINARY = ("add", "sub", "mul", "div", "max", "min", "ge", "gt", "le", "lt", "eq", "ne")


@dataclass
class Attributes:
    """What a primitive does besides its bare operation.

    Attributes:
        scales: By "src", "weights" or "dst": a scalar, or an array of that tensor's rank whose shape gives the groups.
        zero_points: The same, of integers.
        post_ops: Tuples, in order: ``("relu", alpha, beta)`` for an eltwise algorithm, both constants optional;
            ``("add", y)`` for a binary one; ``("select", cond, y)``; ``("prelu", w)``; and
            ``("sum", scale, zero_point)``, which reads what ``primitive["dst"].buffer`` holds.
        fpmath: "strict", "bf16", "f16" or "any", applied to integer weights too: float by integer products need it.
    """

    scales: Mapping[str, Any] = field(default_factory=dict)
    zero_points: Mapping[str, Any] = field(default_factory=dict)
    post_ops: Sequence[tuple[Any, ...]] = ()
    fpmath: str | None = None

    def build(self, descs: Mapping[str, Desc]) -> tuple[Handle, dict[int, Memory]]:
        """The library's attributes, and the memories that they need at run time."""
        attr, memories = Handle("primitive_attr", "primitive_attr_create"), {}
        for kind, flag, default in (("scales", _SCALES, np.float32), ("zero_points", _ZERO_POINTS, np.int32)):
            for name, value in getattr(self, kind).items():
                value = np.asarray(value, getattr(value, "dtype", default))
                mask, groups = _groups(value.shape, descs[name].shape)
                dtype = constant(type_name(value.dtype))
                call(f"primitive_attr_set_{kind}", attr, _ARGUMENTS[name], mask, len(groups), Dims(*groups), dtype)
                memories[flag | _ARGUMENTS[name]] = Memory.of(value.reshape(-1))
        chain = Handle("post_ops", "post_ops_create")
        for position, (name, *operands) in enumerate(self.post_ops, start=1):
            memories |= {_POST_OP * position | arg: memory for arg, memory in _append(chain, name, operands).items()}
        call("primitive_attr_set_post_ops", attr, chain)
        if self.fpmath:
            call("primitive_attr_set_fpmath_mode_v2", attr, constant(f"fpmath_mode_{self.fpmath}"), 1)
        return attr, memories


def fpmath_for(src_type: Any) -> str:
    """The mode in which oneDNN multiplies floats of this type by integer weights. "strict" is for float32 alone."""
    return "strict" if type_name(src_type) == "f32" else type_name(src_type)


def _mask(counts: Sequence[int]) -> int:
    return sum(1 << axis for axis, count in enumerate(counts) if count > 1)


def _groups(counts: Sequence[int], shape: Sequence[int]) -> tuple[int, list[int]]:
    """The mask of the axes that vary, and the group sizes of the last two if either has groups."""
    if all(count in (1, extent) for count, extent in zip(counts, shape, strict=False)):
        return _mask(counts), []
    return _mask(counts) | 3 << len(shape) - 2, [n // count for n, count in zip(shape[-2:], counts[-2:], strict=True)]


def _append(chain: Handle, name: str, operands: Sequence[Any]) -> dict[int, Memory]:
    if name in BINARY:
        y = _memory(operands[0])
        call("post_ops_append_binary", chain, constant(f"binary_{name}"), y.desc)
        return {_SRC_1: y}
    if name == "select":
        cond, y = Memory.of(np.asarray(operands[0], np.int8)), _memory(operands[1])
        call("post_ops_append_binary_v2", chain, constant("binary_select"), y.desc, cond.desc)
        return {_SRC_1: y, _SRC_2: cond}
    if name == "prelu":
        call("post_ops_append_prelu", chain, _mask(operands[0].shape))
        return {_ARGUMENTS["weights"]: Memory.of(operands[0])}
    first, second = (*operands, *((1.0, 0) if name == "sum" else (0.0, 0.0))[len(operands) :])
    if name == "sum":
        call("post_ops_append_sum", chain, ctypes.c_float(first), int(second), 0)
    else:
        call("post_ops_append_eltwise", chain, constant(f"eltwise_{name}"), *map(ctypes.c_float, (first, second)))
    return {}


class _Argument(ctypes.Structure):
    _fields_ = (("arg", ctypes.c_int), ("memory", ctypes.c_void_p))


class Primitive:
    """A primitive with its memories. Calling it runs it to the end; ``primitive["dst"]`` is a `Memory`."""

    def __init__(self, pd: Handle, given: Mapping[str, Any], extra: Mapping[int, Memory]) -> None:
        self._pd, self._handle, self._memories = pd, Handle("primitive", "primitive_create", pd), dict(extra)
        for name, value in given.items():
            if value is not None:
                chosen = load().dnnl_primitive_desc_query_md(pd, constant("query_exec_arg_md"), _ARGUMENTS[name])
                is_result = isinstance(value, Desc)
                memory = Memory(value.resolved(chosen)) if is_result else value.to(value.desc.resolved(chosen))
                self._memories[_ARGUMENTS[name]] = memory
        pairs = [(arg, memory._as_parameter_._as_parameter_) for arg, memory in self._memories.items()]
        self._stream, self._arguments = stream()._as_parameter_, (_Argument * len(pairs))(*pairs)
        self._execute, self._wait = load().dnnl_primitive_execute, load().dnnl_stream_wait

    def __call__(self) -> Primitive:
        if status := self._execute(self._handle, self._stream, len(self._arguments), self._arguments):
            raise failure("primitive_execute", status)
        self._wait(self._stream)
        return self

    def __getitem__(self, name: str) -> Memory:
        return self._memories[_ARGUMENTS[name]]

    @property
    def implementation(self) -> str:
        """The name of the kernel that oneDNN chose, such as "brg_matmul:avx2"; "ref:any" is its reference loop."""
        name = ctypes.c_char_p()
        call("primitive_desc_query", self._pd, constant("query_impl_info_str"), 0, ctypes.byref(name))
        return (name.value or b"").decode()


def _memory(x: Any) -> Any:
    return x if x is None or isinstance(x, Memory) else Memory.of(x)


def _wanted(x: Memory | None, tag: str | None = None) -> Any:
    return x and (x.desc if tag is None else Desc(x.desc.shape, x.desc.type, tag))


def _descriptor(kind: str, *args: Any) -> Handle:
    return Handle("primitive_desc", f"{kind}_primitive_desc_create", *args)


def _forward(
    kind: str,
    head: tuple[int, ...],
    *inputs: Any,
    dst: Desc,
    attributes: Attributes | None = None,
    weights_tag: str | None = None,
) -> Primitive:
    src, weights, bias = map(_memory, inputs)
    attr, extra = (attributes or Attributes()).build({"src": src.desc, "weights": weights.desc, "dst": dst})
    pd = _descriptor(kind, engine(), *head, src.desc, _wanted(weights, weights_tag), _wanted(bias), dst, attr)
    return Primitive(pd, {"src": src, "weights": weights, "bias": bias, "dst": dst}, extra)


def matmul(src: Any, weights: Any, bias: Any = None, **options: Any) -> Primitive:
    """All operands, the bias too, have one rank. The options are `dst`, `attributes` and `weights_tag`."""
    return _forward("matmul", (), src, weights, bias, **options)


def inner_product(src: Any, weights: Any, bias: Any = None, *, training: bool = False, **options: Any) -> Primitive:
    """With the options of `matmul`."""
    head = (constant("forward_training" if training else "forward_inference"),)
    return _forward("inner_product_forward", head, src, weights, bias, **options)


def _hint(src: Desc, weights: Desc, dst: Desc) -> Handle:
    """The forward pass that a backward one asks for."""
    descs = [Desc(desc.shape, dst.type, "any") for desc in (src, weights, dst)]
    return _descriptor(
        "inner_product_forward", engine(), constant("forward_training"), *descs[:2], None, descs[2], None
    )


def inner_product_backward_data(
    diff_dst: Any, weights: Any, *, diff_src: Desc, weights_tag: str | None = None
) -> Primitive:
    diff_dst, weights = _memory(diff_dst), _memory(weights)
    descs = (diff_src, _wanted(weights, weights_tag), diff_dst.desc)
    pd = _descriptor("inner_product_backward_data", engine(), *descs, _hint(*descs), None)
    return Primitive(pd, {"diff_src": diff_src, "weights": weights, "diff_dst": diff_dst}, {})


def inner_product_backward_weights(src: Any, diff_dst: Any, *, diff_weights: Desc) -> Primitive:
    src, diff_dst = _memory(src), _memory(diff_dst)
    diff_bias = Desc(diff_weights.shape[:1], diff_weights.type)
    hint = _hint(src.desc, diff_weights, diff_dst.desc)
    descs = (src.desc, diff_weights, diff_bias, diff_dst.desc)
    pd = _descriptor("inner_product_backward_weights", engine(), *descs, hint, None)
    return Primitive(pd, {"src": src, "diff_dst": diff_dst, "diff_weights": diff_weights, "diff_bias": diff_bias}, {})


def reorder(src: Any, dst: Desc, *, attributes: Attributes | None = None) -> Primitive:
    src = _memory(src)
    attr, extra = (attributes or Attributes()).build({"src": src.desc, "dst": dst})
    return Primitive(_descriptor("reorder", src.desc, engine(), dst, engine(), attr), {"src": src, "dst": dst}, extra)


def shuffle(src: Any, *, group_size: int, axis: int = 1) -> Primitive:
    src = _memory(src)
    desc = src.desc
    return Primitive(_shuffle_descriptor(desc, group_size, axis), {"src": src, "dst": desc}, {})


def shuffle_backward(diff_dst: Any, *, group_size: int, axis: int = 1) -> Primitive:
    diff_dst = _memory(diff_dst)
    desc, hint = diff_dst.desc, _shuffle_descriptor(diff_dst.desc, group_size, axis)
    pd = _descriptor("shuffle_backward", engine(), desc, desc, axis, ctypes.c_int64(group_size), hint, None)
    return Primitive(pd, {"diff_dst": diff_dst, "diff_src": desc}, {})


def _shuffle_descriptor(desc: Desc, group_size: int, axis: int) -> Handle:
    kind = constant("forward_training")
    return _descriptor("shuffle_forward", engine(), kind, desc, desc, axis, ctypes.c_int64(group_size), None)
