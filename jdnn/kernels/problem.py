"""Frozen descriptions of what kernels do: a product, a copy, pooling, attention and work along rows.

A problem numbers its *dims* from 0 and gives their `sizes`. Each array is a `Memory` that says which dim each of
its logical axes follows. A kernel is called with a flat list of arrays, in which each memory knows its `slot`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jdnn.core import codes, dtypes, programs, storage
from jdnn.core.dtypes import DType
from jdnn.core.epilogue import Step, lower
from jdnn.core.programs import Program
from jdnn.core.windows import Window
from jdnn.layouts import Layout, Shape

Dims = tuple[int | None, ...]
"""For each axis its dim, or None for an axis of length 1 that follows none."""

LAYER = -1
"""The dim of a stack's first axis. It is no loop: its index is the int32 scalar in the slot `Product.layer`."""

RESULT = -1
"""The slot of a problem's result."""

EXACT_TERMS = 32768
"""So many products of 8-bit codes, zero points taken off, cannot wrap an int32: 32768 * 255 * 255 < 2**31."""

HIDDEN = -0.7 * 3.4028234663852886e38
"""The score of a key that a query does not see: `jax.nn`'s share of the largest float32."""
HIGHEST_FILLING = -9984.0
"""A score that is replaced by this or less is hidden. It is -10,000 in bfloat16."""


@dataclass(frozen=True)
class Memory:
    """One array. At the problem's index ``i``, logical axis ``a`` is read at ``i[dims[a]] // groups[a]``.

    A scale or an offset of two levels is multiplied by its `factor`, each of whose groups covers several of its own.
    Those of 4 bits share one array of bytes, of which each is one `nibble`: 0 for the low one, and 1.
    """

    slot: int
    dtype: DType
    shape: Shape
    layout: Layout
    dims: Dims
    groups: tuple[int, ...]
    factor: Memory | None = None
    nibble: int | None = None

    @property
    def stored_shape(self) -> Shape:
        return storage.stored_shape(self.shape, self.layout, self.dtype)

    @property
    def stored_dtype(self) -> DType:
        return storage.stored_dtype(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.stored_dtype.itemsize

    @property
    def is_padded(self) -> bool:
        return 8 * self.nbytes != math.prod(self.shape) * dtypes.bits(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + ("" if self.layout.is_plain else f":{self.layout}")


@dataclass(frozen=True)
class Operand:
    """Values that stand for ``scale * (code - zero_point) + offset``. Zero points lie in the range of the codes.

    A code is the data, with its `high_bits` or looked up in the `table`. `formats.Coding` says what goes together.
    Only a product's operands have those, an offset, or a `Memory.factor`. The `headroom` is that of `formats.Format`.
    """

    data: Memory
    scale: Memory | None = None
    zero_point: Memory | None = None
    high_bits: Memory | None = None
    offset: Memory | None = None
    table: tuple[float, ...] = ()
    headroom: int = 0

    @property
    def _own(self) -> tuple[Memory | None, ...]:
        return self.scale, self.zero_point, self.high_bits, self.offset

    @property
    def memories(self) -> tuple[Memory, ...]:
        return self.data, *filter(None, (*self._own, *(memory and memory.factor for memory in self._own)))

    def map(self, function: Callable[[Memory], Memory]) -> Operand:
        """The operand with `function` of each of its `memories`."""

        def mapped(memory: Memory | None) -> Memory | None:
            return memory and replace(function(memory), factor=mapped(memory.factor))

        scale, zero_point, high_bits, offset = map(mapped, self._own)
        return Operand(function(self.data), scale, zero_point, high_bits, offset, self.table, self.headroom)

    @property
    def is_coded(self) -> bool:
        """Whether it has more than data, a scale and a zero point."""
        return bool(self.high_bits or self.offset or self.table or (self.scale and self.scale.factor))

    @property
    def has_integer_codes(self) -> bool:
        return self.data.dtype in dtypes.INTEGER_CODES and codes.holds_bytes(self.table)

    @property
    def has_float32_range(self) -> bool:
        """Whether its data can be so large that a sum of its products with codes overflows float32."""
        return self.data.dtype in (dtypes.F32, dtypes.BF16)

    @property
    def per_word(self) -> int:
        """The codes that share a word of `high_bits`; 0 without those."""
        return max(self.high_bits.groups) if self.high_bits else 0

    @property
    def high_dim(self) -> int | None:
        """The dim along which they lie."""
        return self.data.dims[self.high_bits.groups.index(self.per_word)] if self.high_bits else None

    @property
    def code_bits(self) -> int:
        return dtypes.bits(self.data.dtype) + (self.per_word and codes.HIGH_WORD // self.per_word)

    def __str__(self) -> str:
        parts = {
            f"of {self.code_bits} bits": self.high_bits,
            "with headroom": self.headroom,
            "looked up": self.table,
            "scaled": self.scale,
        }
        parts |= {"shifted": self.zero_point, "offset": self.offset}
        return " ".join([str(self.data), *(name for name, part in parts.items() if part)])


@dataclass(frozen=True)
class Product:
    """``dst = cast(steps(sum of src * weights over the dims that dst lacks))``, with zeros in dst's padding.

    Matmul, inner product and their backward passes are all this. `extras` are the operands of `steps`, in order.

    Integer by integer is summed exactly within each run of the contracted index over which both scales are
    constant. So that results rounded to integers agree bit for bit, every implementation then goes on in float32
    in this order, and when dst is an integer type it fuses no multiplication with an addition:

    1. Each run's sum is multiplied by the scales that vary along the contraction, first src's, then the weights'.
    2. The runs are added in order.
    3. The total is multiplied by the other scales, first src's, then the weights'.

    With `activations`, src is a float without scale or zero point, and is narrowed first; the product is then that
    of `narrowed()`. "bfloat16" rounds src half to even. "int8" goes with weights of integer codes, and computes in
    float32, with correctly rounded divisions, for each of the `src_groups`:

    1. ``scale = max(abs(x)) / 127``, or NaN if the group holds a NaN or an infinity.
    2. ``code = round_half_even(x / scale)``, or 0 where the scale is 0 or NaN.

    Attributes:
        layer: The slot of the index into stacked weights, if they are; it is within range.
        precision: "default", "high" or "highest", or else a `jax.lax.dot_general` algorithm that only XLA knows.
        activations: None, "int8" or "bfloat16".
    """

    sizes: Shape
    src: Operand
    weights: Operand
    dst: Memory
    steps: tuple[Step, ...] = ()
    extras: tuple[Memory, ...] = ()
    layer: int | None = None
    precision: Any = "default"
    activations: str | None = None

    @property
    def inputs(self) -> tuple[Memory, ...]:
        """One for each array."""
        return tuple(m for m in (*self.src.memories, *self.weights.memories, *self.extras) if not m.nibble)

    @property
    def memories(self) -> tuple[Memory, ...]:
        return (*self.inputs, self.dst)

    @property
    def epilogue(self) -> Program:
        """The `steps` as the back ends take them. Its inputs are the `extras`."""
        return lower(self.steps)

    def _dims(self, *, src: bool, weights: bool, dst: bool) -> tuple[int, ...]:
        pattern = ((self.src.data, src), (self.weights.data, weights), (self.dst, dst))
        return tuple(d for d in range(len(self.sizes)) if all((d in m.dims) == wanted for m, wanted in pattern))

    @property
    def batch_dims(self) -> tuple[int, ...]:
        return self._dims(src=True, weights=True, dst=True)

    @property
    def m_dims(self) -> tuple[int, ...]:
        return self._dims(src=True, weights=False, dst=True)

    @property
    def n_dims(self) -> tuple[int, ...]:
        return self._dims(src=False, weights=True, dst=True)

    @property
    def k_dims(self) -> tuple[int, ...]:
        return self._dims(src=True, weights=True, dst=False)

    def extent(self, dims: tuple[int, ...]) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    @property
    def terms(self) -> int:
        """The length of each sum."""
        return self.extent(self.k_dims)

    @property
    def whole_dims(self) -> tuple[int, ...]:
        """The dims that devices cannot share out."""
        return ()

    def varies_along_k(self, memory: Memory | None) -> bool:
        return memory is not None and any(dim in self.k_dims for dim in memory.dims)

    def scales_values(self, operand: Operand) -> bool:
        """Whether an operand's scale cannot wait for the whole sum."""
        return self.varies_along_k(operand.scale) or operand.offset is not None

    @property
    def src_groups(self) -> tuple[int, ...]:
        """What shares a scale when src is narrowed to int8, by its axes: one row of one of the weights' groups."""
        scale = self.weights.scale
        sizes = {} if scale is None else dict(zip(scale.dims, scale.groups, strict=True))
        return tuple(sizes.get(dim, storage.WHOLE) if dim in self.k_dims else 1 for dim in self.src.data.dims)

    def narrowed(self) -> Product:
        """The product that is left once src is narrowed. That src is row-major, and its scales take a new last slot."""
        if self.activations is None:
            return self
        data = replace(self.src.data, layout=Layout.plain(len(self.src.data.shape)))
        if self.activations == "bfloat16":
            return replace(self, src=Operand(replace(data, dtype=dtypes.BF16)), activations=None)
        slot = 1 + max(self.layer or 0, *(memory.slot for memory in self.inputs))
        counts = storage.group_counts(data.shape, self.src_groups)
        dims = tuple(None if count == 1 else dim for dim, count in zip(data.dims, counts, strict=True))
        scale = Memory(slot, dtypes.F32, counts, data.layout, dims, tuple(map(abs, self.src_groups)))
        return replace(self, src=Operand(replace(data, dtype=dtypes.S8), scale), activations=None)

    @property
    def is_integer(self) -> bool:
        """Whether both factors are integer codes, without offsets."""
        return all(x.has_integer_codes and x.offset is None for x in (self.src, self.weights))

    @property
    def stays_integer(self) -> bool:
        """Whether the result is the exact sum of the products and of all `extras`, saturated once to int32."""
        return (
            self.is_integer
            and self.dst.dtype == dtypes.S32
            and self.src.scale is None
            and self.weights.scale is None
            and all(step.name in ("bias", "out_zero_point") for step in self.steps)
            and all(dtypes.is_integer(extra.dtype) for extra in self.extras)
        )

    def __str__(self) -> str:
        src = f"{self.src} as {self.activations}" if self.activations else self.src
        return f"{src} x {self.weights}{''.join(f' | {step}' for step in self.steps)} -> {self.dst}"


@dataclass(frozen=True)
class Copy:
    """``dst = cast(steps(src_scale * (src - src_zero_point)) / dst_scale + dst_zero_point)``, padded with zeros.

    Dim ``i`` is axis ``i`` of both. The arithmetic is float32, and unfused unless dst is a float of 16 bits or more.
    With no scale, zero point or step, values of one type keep their bits and integers never pass through a float.

    Attributes:
        shuffle: ``(dim, group_size)``. Along that dim, of size ``C``, dst's index ``c`` reads src's index
            ``c % (C / group_size) * group_size + c // (C / group_size)``. A shuffle has no scales and no steps.
        extras: The operands of `steps`, in order.
    """

    sizes: Shape
    src: Operand
    dst: Operand
    shuffle: tuple[int, int] | None = None
    steps: tuple[Step, ...] = ()
    extras: tuple[Memory, ...] = ()

    @property
    def inputs(self) -> tuple[Memory, ...]:
        return (*self.src.memories, *self.dst.memories[1:], *self.extras)

    @property
    def memories(self) -> tuple[Memory, ...]:
        return (*self.inputs, self.dst.data)

    @property
    def epilogue(self) -> Program:
        """The `steps` as the back ends take them. Its inputs are the `extras`."""
        return lower(self.steps)

    @property
    def streams(self) -> tuple[Memory, ...]:
        """The inputs with a value for each element, whose layouts decide a kernel's order: src, then such extras."""
        return (self.src.data, *(extra for extra in self.extras if extra.shape == self.sizes))

    @property
    def only_casts(self) -> bool:
        """Whether there is no arithmetic between src's type and dst's."""
        return len(self.inputs) == 1 and not self.steps

    @property
    def moves_bits(self) -> bool:
        """Whether elements are only moved, so that their width is all that matters."""
        return self.only_casts and self.src.data.dtype == self.dst.data.dtype

    def __str__(self) -> str:
        shuffle = " | axis {} in groups of {}".format(*self.shuffle) if self.shuffle else ""
        return f"{self.src}{shuffle}{''.join(f' | {step}' for step in self.steps)} -> {self.dst}"


@dataclass(frozen=True)
class Pooling:
    """A `reduction` of each window of ``[..., C, *spatial]``, padded with zeros. Dim ``i`` is axis ``i`` of all arrays.

    ================  ==========================================================================================
    "max"             The largest element; NaN if there is one.
    "argmax"          Its tap, counted row by row. Each tap takes over unless the best so far is at least as large.
    "pick"            The element at the tap that `taps` holds for the window.
    "sum"             In float32, as are the two below.
    "average"         ``sum(src - zero_point) / size + zero_point``, where the padding adds nothing to the sum.
    "average_inside"  The same, divided by the number of taps that meet the image.
    ================  ==========================================================================================

    Every window meets the image. The last four are linear, and may be `transposed`: src then has a value for each
    window, and dst is the image. src has no scale, and its zero point is the same all over an image.
    """

    reduction: str
    windows: tuple[Window, ...]
    src: Operand
    dst: Memory
    taps: Memory | None = None
    transposed: bool = False

    @property
    def steps(self) -> tuple[Step, ...]:
        return ()

    @property
    def sizes(self) -> Shape:
        return (*self.src.data.shape, *self.dst.shape)

    @property
    def image(self) -> Memory:
        return self.dst if self.transposed else self.src.data

    @property
    def pooled(self) -> Memory:
        return self.src.data if self.transposed else self.dst

    @property
    def inputs(self) -> tuple[Memory, ...]:
        return self.src.memories if self.taps is None else (*self.src.memories, self.taps)

    @property
    def memories(self) -> tuple[Memory, ...]:
        return (*self.inputs, self.dst)

    def __str__(self) -> str:
        reduction = "transposed " * self.transposed + self.reduction.replace("_", " ")
        return f"{self.src} | {reduction} -> {self.dst}, window {' x '.join(map(str, self.windows))}"


@dataclass(frozen=True)
class Dropout:
    """Weights that are kept are multiplied by `gain`.

    Where the mask is drawn, each weight has a uniform float32. If it `keeps_lower`, those below the `threshold` are
    kept, and otherwise the rest.
    """

    gain: float
    threshold: float = 0.0
    keeps_lower: bool = True


@dataclass(frozen=True)
class Attention:
    """``out = softmax(scale * query . key + bias) . value`` for each head, or its gradients. All arrays are row-major.

    A score is replaced by `hidden` where the mask is false, outside the window and past either length. So a row that
    sees no key gets the mean of all values; but one past its length gets zeros. Lengths may be any int32.

    Attributes:
        sizes: Those of the five named dims, and from `BATCH` on those of the batch.
        key, value: Their heads follow `HEAD` in groups. In a forward pass in float32 they may be of a narrower type.
        window: The query at ``t`` sees the keys from ``t - left`` to ``t + right``. None leaves a side open.
        results: Forward: out and, if asked for, each row's `statistics`. Backward: the gradients of the query, key
            and value and, if asked for, of the bias; for each entry of the batch and each head. All but the last
            result take the slots after the arguments.
        layers: The slots of a stacked key or value and of its index, which is within range.
        saved: In the backward pass, the three results of the forward pass.
        cap: Unless it is zero, a score is ``cap * tanh(scale * query . key) + bias``.
        multiplier: Floats by which the scores are multiplied, after the cap and before the bias.
        sinks: One more score for each row, in float32, whose value is zero.
        dropout: Of the weights after the softmax. Those that it keeps are true in `kept`, or else are drawn from the
            three `seeds` of each row, which are the operands of `programs.DRAWS`.
    """

    HEAD, QUERY, KEY, FEATURE, VALUE_FEATURE, BATCH = range(6)

    sizes: Shape
    query: Memory
    key: Memory
    value: Memory
    bias: Memory | None
    mask: Memory | None
    query_lengths: Memory | None
    key_lengths: Memory | None
    scale: float
    window: tuple[int | None, int | None]
    results: tuple[Memory, ...]
    layers: tuple[tuple[int, int], ...] = ()
    saved: tuple[Memory, ...] = ()
    d_out: Memory | None = None
    hidden: float = HIDDEN
    cap: float = 0.0
    sinks: Memory | None = None
    dropout: Dropout | None = None
    kept: Memory | None = None
    seeds: tuple[Memory, ...] = ()
    multiplier: Memory | None = None

    steps: ClassVar[tuple[Step, ...]] = ()

    @property
    def direction(self) -> str:
        return "forward" if self.d_out is None else "backward"

    @property
    def inputs(self) -> tuple[Memory, ...]:
        optional = (self.bias, self.mask, self.query_lengths, self.key_lengths, self.sinks, self.kept, *self.seeds)
        return (self.query, self.key, self.value, *filter(None, (*optional, self.multiplier, *self.saved, self.d_out)))

    @property
    def memories(self) -> tuple[Memory, ...]:
        return (*self.inputs, *self.results)

    @property
    def out(self) -> Memory:
        return (self.saved or self.results)[0]

    @property
    def statistics(self) -> tuple[Memory, ...]:
        """Each row's largest score, and the total of ``exp(score - largest)``. Their sum would lose the total."""
        return (self.saved or self.results)[1:]

    @property
    def d_bias(self) -> Memory | None:
        return self.results[3] if len(self.results) > 3 else None

    @property
    def sums_d_bias(self) -> bool:
        """Whether the gradient of a bias is wanted that is the same for all queries."""
        return self.d_bias is not None and self.QUERY not in self.d_bias.dims

    @property
    def hiding(self) -> tuple[Memory, ...]:
        """The mask and the bias, if they vary along the keys."""
        return tuple(memory for memory in (self.mask, self.bias) if memory and self.KEY in memory.dims)

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.key.groups[self.key.dims.index(self.HEAD)]

    @property
    def key_heads(self) -> int:
        """Over the whole batch."""
        return math.prod(self.sizes[self.BATCH :]) * self.sizes[self.HEAD] // self.group

    @property
    def rows(self) -> int:
        """The queries that read one key head."""
        return self.sizes[self.QUERY] * self.group

    def __str__(self) -> str:
        named = ("multiplier", self.multiplier), ("bias", self.bias), ("mask", self.mask)
        parts = [f"{name} {memory}" for name, memory in named if memory]
        parts += ["causal" if self.window == (None, 0) else f"window {self.window}"] * (self.window != (None, None))
        parts += ["lengths"] * bool(self.query_lengths or self.key_lengths)
        parts += [f"cap {self.cap:g}"] * bool(self.cap) + ["sinks"] * bool(self.sinks)
        parts += [f"dropout by {self.kept or 'random_float32'}"] * bool(self.dropout)
        details, results = "".join(f" | {part}" for part in parts), ", ".join(map(str, self.results))
        return f"{self.query} x {self.key} x {self.value}{details} -> {results}"


@dataclass(frozen=True)
class Strided:
    """An index that starts at `offset`, and grows by one of the `strides` with each step along a dim."""

    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Rowwise:
    """A `program` in float32 over `sizes`, of which the last is a row. All arrays are row-major.

    Input ``i`` is ``"y{i}"`` in the program, and broadcasts along the dims that it lacks. `programs.REDUCTIONS` give
    each row one value, which broadcasts along it. So this is a normalization, a softmax, an activation, or a gradient.

    Attributes:
        results: Each has every dim; or all but the last, for a value that is the same all along a row; or only the
            last and some of the first, for a sum over the others. Sums that keep first dims all keep the same. All but
            the last result take the slots after the inputs.
        registers: The instruction that gives each result, or each of its pieces.
        views: With its slot, the element that is read of an input which follows no dims; or that is written of such a
            result, for each of the pieces that fill it. Along a row the stride is at most 2. A result with a stride of
            2 is two pieces that take turns.
    """

    sizes: Shape
    inputs: tuple[Memory, ...]
    program: Program
    results: tuple[Memory, ...]
    registers: tuple[int, ...]
    views: tuple[tuple[int, Strided], ...] = ()

    steps: ClassVar[tuple[Step, ...]] = ()

    @property
    def memories(self) -> tuple[Memory, ...]:
        return (*self.inputs, *self.results)

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[:-1])

    @property
    def has_draws(self) -> bool:
        return any(name in programs.DRAWS for name, *_ in self.program)

    def is_along_row(self, memory: Memory) -> bool:
        return len(self.sizes) - 1 in memory.dims or any(view.strides[-1] for view in self.views_of(memory))

    def views_of(self, memory: Memory) -> list[Strided]:
        return [view for slot, view in self.views if slot == memory.slot]

    @property
    def stores(self) -> list[tuple[Memory, list[int]]]:
        """Each result with its registers."""
        registers = iter(self.registers)
        return [(memory, [next(registers) for _ in self.views_of(memory) or "1"]) for memory in self.results]

    @property
    def nbytes(self) -> list[int]:
        """What is read or written of each array."""

        def of_view(view: Strided) -> int:
            return math.prod(n for n, stride in zip(self.sizes, view.strides, strict=True) if stride)

        return [sum(map(of_view, self.views_of(m))) * m.dtype.itemsize or m.nbytes for m in self.memories]

    def is_summed(self, result: Memory) -> bool:
        return len(self.sizes) > 1 and len(self.sizes) - 2 not in result.dims and not self.views_of(result)

    def groups_of(self, result: Memory) -> int:
        """How many stretches of rows a summed result adds up, each by itself."""
        return math.prod(result.shape) // self.sizes[-1]

    @property
    def groups(self) -> int:
        return max(map(self.groups_of, filter(self.is_summed, self.results)), default=1)

    def __str__(self) -> str:
        inputs, results = (", ".join(map(str, memories)) for memories in (self.inputs, self.results))
        return f"{inputs} | {' '.join(programs.operations(self.program))} -> {results}"


@dataclass(frozen=True)
class Recurrence(Rowwise):
    """An elementwise program for each step along the first dim, in order. Every array has one view.

    The first inputs and results, so many as are `carried`, are the state before the first step and after the last.
    In any other step such an input is what the result's register was in the step before.
    """

    carried: int = 0
    is_reversed: bool = False


@dataclass(frozen=True)
class Allocation(Rowwise):
    """Results that may hold anything. It has no program and no sizes."""

    def __str__(self) -> str:
        return ", ".join(map(str, self.results))


@dataclass(frozen=True)
class WholeRows:
    """Work in which a result may depend on any value of its row. All arrays are row-major.

    The last two `sizes` are the lengths of a row of the inputs and of the results. The others count the rows.
    """

    sizes: Shape
    inputs: tuple[Memory, ...]
    results: tuple[Memory, ...]

    steps: ClassVar[tuple[Step, ...]] = ()

    @property
    def memories(self) -> tuple[Memory, ...]:
        return (*self.inputs, *self.results)

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[:-2])

    @property
    def length(self) -> int:
        return self.sizes[-2]

    def __str__(self) -> str:
        return " -> ".join(", ".join(map(str, memories)) for memories in (self.inputs, self.results))


@dataclass(frozen=True)
class Joint:
    """Products in one call. A later one may have an earlier one's result among its extras, in any shape.

    Attributes:
        sources: For each slot of each member, its place among the call's `arguments` and then the members' results.
    """

    arguments: int
    members: tuple[Product, ...]
    sources: tuple[tuple[int, ...], ...]

    @property
    def sizes(self) -> Shape:
        return tuple(size for member in self.members for size in member.sizes)

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for member in self.members for step in member.steps)

    @property
    def inputs(self) -> tuple[Memory, ...]:
        return tuple(memory for member in self.members for memory in member.inputs)

    @property
    def results(self) -> tuple[Memory, ...]:
        return tuple(member.dst for member in self.members)

    @property
    def memories(self) -> tuple[Memory, ...]:
        return tuple(memory for member in self.members for memory in member.memories)

    def results_read_by(self, number: int) -> list[tuple[int, int]]:
        """The slots in which a member takes the result of another, and that one's number."""
        return [(slot, i - self.arguments) for slot, i in enumerate(self.sources[number]) if i >= self.arguments]

    @property
    def chains(self) -> list[list[int]]:
        """The members' numbers, with those together and in order that are linked by their results."""
        chains: list[list[int]] = []
        for number in range(len(self.members)):
            read = {earlier for _, earlier in self.results_read_by(number)}
            linked = [earlier for chain in chains if not read.isdisjoint(chain) for earlier in chain]
            chains = [*(chain for chain in chains if read.isdisjoint(chain)), [*sorted(linked), number]]
        return chains

    def one_by_one(self, run: Callable[[Product, list[Any]], Any], arrays: Sequence[Any]) -> list[Any]:
        known = list(arrays)
        for member, sources in zip(self.members, self.sources, strict=True):
            shapes = {extra.slot: extra.stored_shape for extra in member.extras}
            known.append(run(member, [known[i].reshape(shapes.get(s, known[i].shape)) for s, i in enumerate(sources)]))
        return known[self.arguments :]

    def __str__(self) -> str:
        return "; ".join(map(str, self.members))


Problem = Product | Copy | Pooling | Attention | Rowwise | WholeRows | Joint


def result_of(problem: Problem) -> Memory:
    return problem.memories[-1]


def results_of(problem: Problem) -> tuple[Memory, ...]:
    return problem.results if isinstance(problem, Attention | Rowwise | WholeRows | Joint) else (result_of(problem),)


@dataclass(frozen=True)
class Plan:
    """An implementation's answer to a problem that it takes.

    Attributes:
        problem: What its kernel will be given. Where the layout of a product's src, weights, dst or extras differs from
            that of the problem asked about, dispatch inserts the reorder. Where it is that
            problem's `narrowed()`, dispatch has XLA narrow src first.
        tiles: The implementation's own frozen choices; `explain` prints them.
        slower: Why XLA is the better choice, if it is. Automatic dispatch then passes this plan over.
    """

    problem: Problem
    tiles: Any = None
    slower: str | None = None


@dataclass(frozen=True)
class Declined:
    reason: str
