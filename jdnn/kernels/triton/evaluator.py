"""Runs a kernel's source on NumPy arrays with Triton's interpreter. All use of Triton's internals is here.

Triton's own entry point patches `triton.language` for the whole process while a kernel runs, which breaks any other
thread that interprets or compiles. Here each run has its own builder, and the kernel gets a `tl` that is bound to it.
The builder also rounds as the hardware does, and refuses any access outside the kernel's arrays.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from jdnn.core import dtypes
from jdnn.kernels.triton import words
from jdnn.kernels.triton.source import ROUNDED_PRODUCT, Kernel

_HELD_AS_BITS = {"bf16": dtypes.BF16, "fp8e4nv": dtypes.E4M3, "fp8e5": dtypes.E5M2}
_UNWRITTEN = 0x7F
"""Fills a result beforehand, so that an element which no program stores shows."""

_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "rint")},
    "pow": np.power,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "float2int_rn": np.rint,
}


def _numbers(handle: Any) -> np.ndarray:
    held = _HELD_AS_BITS.get(handle.dtype.scalar.name)
    return handle.data if held is None else handle.data.view(held).astype(np.float32)


def _exactly(handle: Any) -> np.ndarray:
    """As float64, subnormals included: XLA's threads would flush those of a float32."""
    bits = _numbers(handle).view(np.int32)
    subnormal = np.where(bits < 0, -(2.0**-149), 2.0**-149) * (bits & 0x7FFFFF)
    return np.where(bits & 0x7F800000, bits.view(np.float32), subnormal)


def _handle(numbers: np.ndarray, dtype: Any) -> Any:
    stored, held = _get_np_dtype(dtype), _HELD_AS_BITS.get(dtype.name)
    return TensorHandle(numbers.astype(stored) if held is None else numbers.astype(held).view(stored), dtype)


class _Builder(InterpreterBuilder):
    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)
        self.extents = [(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]

    def get_bf16(self, value: float) -> Any:
        return _handle(np.array([value], np.float32), tl.bfloat16)

    def cast_impl(self, src: Any, dst_type: Any) -> Any:
        return _handle(_numbers(src), dst_type.scalar)

    def create_fp_to_fp(self, src: Any, dst_type: Any, rounding_mode: Any) -> Any:
        return self.cast_impl(src, dst_type)

    def binary_op(self, lhs: Any, rhs: Any, op: Any) -> Any:
        if lhs.dtype.scalar.name not in _HELD_AS_BITS:
            return super().binary_op(lhs, rhs, op)
        return _handle(op(_exactly(lhs), _exactly(rhs)), lhs.dtype.scalar)

    def create_dot(self, a: Any, b: Any, d: Any, *options: Any) -> Any:
        wide = np.float64 if d.dtype.scalar.is_int() else np.float32  # exact, and unlike integers it has BLAS
        product = np.matmul(_numbers(a).astype(wide), _numbers(b).astype(wide))
        return TensorHandle(product.astype(d.data.dtype) + d.data, d.dtype.scalar)

    def create_masked_load(self, ptrs: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        return super().create_masked_load(ptrs, _checked(ptrs, mask, self.extents), *args, **kwargs)

    def create_masked_store(self, ptrs: Any, value: Any, mask: Any, *args: Any) -> Any:
        return super().create_masked_store(ptrs, value, _checked(ptrs, mask, self.extents[-1:]), *args)


def _checked(ptrs: Any, mask: Any, extents: Sequence[tuple[int, int]]) -> Any:
    """The mask, as the booleans that it not always is, once all that it lets through is seen to lie in one array."""
    wanted = np.asarray(mask.data, bool)
    used = ptrs.data[wanted]
    if used.size and not any(start <= used.min() and used.max() < end for start, end in extents):
        raise IndexError("a kernel reached outside its arrays")
    return TensorHandle(wanted, tl.int1)


class _Bound:
    """A Triton module, tensor or descriptor whose built-in functions are given the run's semantic."""

    def __init__(self, inner: Any, semantic: Any) -> None:
        self.inner, self.semantic = inner, semantic

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.inner, name)
        return functools.partial(self._call, member) if callable(member) and tl.core.is_builtin(member) else member

    def __index__(self) -> int:
        return int(self.inner.handle.data.item())

    def __bool__(self) -> bool:
        return bool(self.inner.handle.data.item())

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        named = {name: _unbound(value) for name, value in kwargs.items()}
        result = function(*map(_unbound, args), **named, _semantic=self.semantic)
        if isinstance(result, tuple | tl.tuple):
            return [_Bound(part, self.semantic) for part in result]
        return _Bound(result, self.semantic)


def _unbound(x: Any) -> Any:
    return [_unbound(item) for item in x] if isinstance(x, list) else x.inner if isinstance(x, _Bound) else x


def _forward(name: str) -> None:
    setattr(_Bound, name, lambda self, other: self._call(getattr(self.inner, name), other))


for _name in "add radd sub rsub mul rmul floordiv mod and or xor lshift rshift lt le gt ge eq ne".split():  # noqa: SIM905
    _forward(f"__{_name}__")


class _Language(_Bound):
    """`triton.language`, with the parts that its compiler supplies."""

    def tensor(self, numbers: Any, dtype: Any, shape: Sequence[int] = ()) -> _Bound:
        handle = _handle(np.asarray(numbers).reshape(shape or (1,)), dtype)
        return _Bound(tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype), self.semantic)

    def range(self, start: Any, stop: Any, step: int, **options: Any) -> Iterator[_Bound]:
        return (self.tensor(index, tl.int32) for index in range(start, stop, step))

    def sum(self, x: _Bound, axis: int, keep_dims: bool) -> _Bound:
        total = x.handle.data.sum(axis, keepdims=keep_dims)
        return self.tensor(total, x.dtype, total.shape)

    def inline_asm_elementwise(self, asm: str, constraints: str, args: Any, *types: Any, **options: Any) -> _Bound:
        elements = {x.dtype.name for x in args}
        if (asm, elements) == (words.AND_XOR, {"int32"}):
            return args[0] & args[1] ^ args[2]
        if (asm, elements) == (ROUNDED_PRODUCT, {"fp32"}):
            return args[0] * args[1]
        raise NotImplementedError(f"the interpreter does not know the instruction {asm} on {sorted(elements)}")

    def elementwise(self, name: str, *args: _Bound) -> _Bound:
        numbers = _LIBDEVICE[name](*(x.handle.data.astype(np.float64) for x in args))
        return self.tensor(numbers, tl.int32 if "2int" in name else tl.float32, [int(n) for n in args[0].shape])


def evaluate(kernel: Kernel, *inputs: Any) -> np.ndarray:
    result = np.empty(kernel.shape, kernel.dtype)
    result.reshape(-1).view(np.uint8).fill(0 if kernel.zeroed else _UNWRITTEN)
    arrays = [*(np.require(np.asarray(x), requirements="C") for x in inputs), result]
    builder = _Builder(arrays)
    language = _Language(tl, TritonSemantic(builder))
    libdevice = types.SimpleNamespace(**{name: functools.partial(language.elementwise, name) for name in _LIBDEVICE})
    scope: dict[str, Any] = {"tl": language, "libdevice": libdevice}
    exec(_compiled(kernel.source), scope)
    pointers = [language.tensor(np.uint64(array.ctypes.data), tl.pointer_type(tl.int8)) for array in arrays]
    for descriptor in kernel.descriptors:
        i = kernel.slots.index(descriptor.slot)
        base = language.cast(pointers[i], tl.pointer_type(getattr(tl, descriptor.element.removeprefix("tl."))))
        geometry = map(list, (descriptor.shape, descriptor.strides, descriptor.block_shape))
        pointers[i] = language.make_tensor_descriptor(base, *geometry)
    builder.set_grid_dim(kernel.programs, 1, 1)
    with np.errstate(all="ignore"):
        for program in range(kernel.programs):
            builder.set_grid_idx(program, 0, 0)
            scope[kernel.name](*pointers)
    return result


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> types.CodeType:
    return compile(source, "<jdnn kernel>", "exec")
