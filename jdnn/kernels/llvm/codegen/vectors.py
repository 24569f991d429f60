"""Operations across lanes, and the few instructions that differ between instruction sets.

A software model (`Isa.model`) gets each special instruction spelled out in portable IR.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Sequence

from jdnn.kernels.llvm.codegen.elements import field
from jdnn.kernels.llvm.codegen.ir import I32, PTR, VOID, Type, Value
from jdnn.kernels.llvm.plan.isa import Isa


def concatenate(parts: Sequence[Value]) -> Value:
    """Equal vectors, as one."""
    if missing := (1 << (len(parts) - 1).bit_length()) - len(parts):
        return concatenate([*parts, *parts[:missing]]).shuffle(range(len(parts) * parts[0].type.lanes))
    while len(parts) > 1:
        parts = [x.shuffle(range(2 * x.type.lanes), y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def split(x: Value, count: int) -> list[Value]:
    lanes = x.type.lanes // count
    return [x.shuffle(range(i * lanes, (i + 1) * lanes)) for i in range(count)] if count > 1 else [x]


def transpose_quads(rows: Sequence[Value]) -> list[Value]:
    """Transposes four vectors of 32-bit lanes within each group of four lanes: eight shuffles that cross no half."""

    def pick(x: Value, y: Value, *picks: tuple[int, int]) -> Value:
        lanes = x.type.lanes
        return x.shuffle([side * lanes + quad + i for quad in range(0, lanes, 4) for side, i in picks], y)

    a, b, c, d = (row.view("float") for row in rows)
    halves = [[pick(x, y, (0, i), (1, i), (0, i + 1), (1, i + 1)) for x, y in ((a, b), (c, d))] for i in (0, 2)]
    columns = [pick(x, y, (0, i), (0, i + 1), (1, i), (1, i + 1)) for x, y in halves for i in (0, 2)]
    return [column.view(rows[0].type.element) for column in columns]


def transpose(quads: Sequence[Value]) -> list[Value]:
    """Vectors of four lanes as four vectors, of which the i-th holds lane i of each."""
    return transpose_quads([concatenate(quads[i::4]) for i in range(4)])


def total(x: Value) -> Value:
    """The sum of a vector of integers."""
    return x.f.call(f"llvm.vector.reduce.add.{x.type.suffix}", Type(x.type.element), x)


def largest(x: Value) -> Value:
    """The greatest of a vector of integers."""
    return x.f.call(f"llvm.vector.reduce.smax.{x.type.suffix}", Type(x.type.element), x)


def across(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane. `combine` is commutative."""
    for bit in range(x.type.lanes.bit_length() - 1):
        x = combine(x, x.shuffle([lane ^ 1 << bit for lane in range(x.type.lanes)]))
    return x


def nearest_integers(x: Value) -> Value:
    """Floats below 2**22, rounded half to even: adding 1.5 * 2**23 leaves that in the low bits."""
    magic = x.like(1.5 * 2**23)
    return (x + magic).view("i32") - magic.view("i32")


def repeated(x: Value, element: str) -> Value:
    """Each 32-bit lane filled with copies of its lowest `element`."""
    parts = x.view(element)
    count = parts.type.lanes // x.type.lanes
    return parts.shuffle([i - i % count for i in range(parts.type.lanes)])


def totals_of_four(four: Sequence[Value]) -> Value:
    """The sums of four vectors of floats, in four lanes."""
    a, b, c, d = transpose_quads(four)
    x = (a + b) + (c + d)
    while (half := x.type.lanes // 2) >= 4:
        x = x.shuffle(range(half)) + x.shuffle(range(half, 2 * half))
    return x


def all_true(mask: Value) -> Value:
    return mask.view(f"i{mask.type.lanes}", scalar=True) == -1


def load_masked(pointer: Value, mask: Value) -> Value:
    """Floats where `mask` is true, and else zeros. The other lanes are not read."""
    f, type = pointer.f, Type("float", mask.type.lanes)
    return f.call(f"llvm.masked.load.{type.suffix}.p0", type, pointer, f.value(1, I32), mask, f.value(0, type))


def prefetch(pointer: Value, level: int = 1) -> None:
    """Asks for a line in the cache of that level. Any address will do: a prefetch cannot fault."""
    pointer.f.call("llvm.prefetch.p0", VOID, pointer, *(pointer.f.value(x, I32) for x in (0, 4 - level, 1)))


def pinned(isa: Isa, x: Value) -> Value:
    """`x`, computed here and in a register. LLVM would reorder a tile's sums until they no longer fit the registers."""
    return x if isa.model else _pinned(x)


def _pinned(x: Value) -> Value:
    registers = "w" if "neon" in x.f.module.features else "v"
    return x.f.emit(x.type, f'call {x.type} asm sideeffect "", "={registers},0"({x})')


def in_step(x: Value) -> Value:
    """`x`, with all its registers computed here. LLVM would finish one long chain before it starts on the next."""
    count, rest = divmod(x.type.lanes, x.f.module.lanes or 1 + x.type.lanes)
    return x if count < 3 or rest else concatenate(list(map(_pinned, split(x, count))))


def _modelled_dot(x: Value, y: Value, bits: int, x_signed: bool, y_signed: bool) -> Value:
    """In each lane, the sum of the products of its fields of so many `bits`."""
    shifts = range(0, x.type.element_bits, bits)
    return functools.reduce(operator.add, (field(x, bits, i, x_signed) * field(y, bits, i, y_signed) for i in shifts))


def _x86(isa: Isa, name: str) -> str:
    return f"llvm.x86.avx512.{name}.512" if isa.lanes == 16 else f"llvm.x86.avx2.{name}"


def dot_shorts(isa: Isa, total: Value, x: Value, y: Value) -> Value:
    """Adds to each lane the two products of its signed 16-bit halves. On Arm, `x` must be alike in all lanes."""
    f, (x16, y16) = total.f, (z.view("i16") for z in (x, y))
    if isa.model:
        return total + _modelled_dot(x.view("i32"), y.view("i32"), 16, True, True)
    if isa.arch == "aarch64":
        halves = f.once((y.text, "halves"), lambda: pinned(isa, y16.shuffle([0, 2, 4, 6, 1, 3, 5, 7])))
        for i in (0, 1):
            factors = halves.shuffle(range(4 * i, 4 * i + 4)), x16.shuffle([i] * 4)
            total = pinned(isa, total + f.call("llvm.aarch64.neon.smull.v4i32", total.type, *factors))
        return total
    return total + f.call(_x86(isa, "pmaddw.d" if isa.lanes == 16 else "pmadd.wd"), total.type, x16, y16)


def dot_bytes(isa: Isa, total: Value, x: Value, y: Value, x_signed: bool) -> Value:
    """Adds to each lane the four products of its bytes. `y` is signed or not as `partner_is_signed` says."""
    f = total.f
    if isa.model:
        return total + _modelled_dot(x, y, 8, x_signed, partner_is_signed(isa, x_signed))
    if isa.byte_dot == "dotprod":
        kind = "s" if x_signed else "us" if isa.has_mmla else "u"
        factors = (x, y) if kind == "us" else (y, x)  # in the order that lets `x` be a lane
        return f.call(f"llvm.aarch64.neon.{kind}dot.v4i32.v16i8", total.type, total, *(z.view("i8") for z in factors))
    unsigned, signed = (y, x) if x_signed else (x, y)
    return f.call(f"llvm.x86.avx512.vpdpbusd.{32 * isa.lanes}", total.type, total, unsigned, signed)


def partner_is_signed(isa: Isa, signed: bool) -> bool:
    """x86 multiplies unsigned bytes by signed ones. Arm multiplies like by like, and with i8mm any by signed ones."""
    return (signed or isa.has_mmla) if isa.byte_dot == "dotprod" else not signed


def dot_byte_pairs(isa: Isa, x: Value, y: Value, x_signed: bool) -> Value:
    """The two products of the bytes of each 16-bit half, summed. x86 saturates, so one side must be narrower."""
    unsigned, signed = (z.view("i8") for z in ((y, x) if x_signed else (x, y)))
    if isa.model:
        return _modelled_dot(unsigned.view("i16"), signed.view("i16"), 8, False, True)
    name = _x86(isa, "pmaddubs.w" if isa.lanes == 16 else "pmadd.ub.sw")
    return x.f.call(name, Type("i16", 2 * isa.lanes), unsigned, signed)


def dot_bfloats(isa: Isa, total: Value, x: Value, y: Value) -> Value:
    """Adds to each float lane the two products of its bfloat16 halves."""
    if isa.model:
        total = (x & 0xFFFF0000).view("float").intrinsic("fma", (y & 0xFFFF0000).view("float"), total)
        return (x << 16).view("float").intrinsic("fma", (y << 16).view("float"), total)
    if isa.arch == "aarch64":
        return total.f.call(
            "llvm.aarch64.neon.bfdot.v4f32.v8bf16", total.type, total, y.view("bfloat"), x.view("bfloat")
        )
    return total.f.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, x.view("bfloat"), y.view("bfloat"))


def _modelled_mmla(dot: Callable[[Value, Value, Value], Value], total: Value, x: Value, y: Value) -> Value:
    for word in (0, 1):
        total = dot(total, x.shuffle([word, word, 2 + word, 2 + word]), y.shuffle([word, 2 + word] * 2))
    return total


def mmla_bytes(isa: Isa, total: Value, x: Value, y: Value, x_signed: bool) -> Value:
    """Adds ``x @ y.T`` to `total`. Each is two rows of two lanes, and lanes are multiplied as by `dot_bytes`."""
    if isa.model:
        return _modelled_mmla(functools.partial(dot_bytes, isa, x_signed=x_signed), total, x, y)
    name = f"llvm.aarch64.neon.{'s' if x_signed else 'us'}mmla.v4i32.v16i8"
    return total.f.call(name, total.type, total, x.view("i8"), y.view("i8"))


def mmla_bfloats(isa: Isa, total: Value, x: Value, y: Value) -> Value:
    """The same for `dot_bfloats`. Arm's two instructions round to odd, and the model to nearest."""
    if isa.model:
        return _modelled_mmla(functools.partial(dot_bfloats, isa), total, x, y)
    return total.f.call("llvm.aarch64.neon.bfmmla", total.type, total, x.view("bfloat"), y.view("bfloat"))


def look_up_bytes(isa: Isa, table: Sequence[int], indices: Value) -> Value:
    """``table[i]`` for each byte ``i`` below 16."""
    f, indices = indices.f, indices.view("i8")
    if isa.model:
        return functools.reduce(lambda x, i: (indices == i).select(table[i], x), range(16), indices)
    name = "llvm.aarch64.neon.tbl1.v16i8" if isa.arch == "aarch64" else _x86(isa, "pshuf.b")
    return f.call(name, indices.type, f.vector("i8", [*table] * (isa.lanes // 4)), indices)


def choose(values: Sequence[Value], indices: Value) -> Value:
    """``values[i % 16]`` for each lane ``i``, by a tree of selections, which any instruction set has."""
    for bit in (1, 2, 4, 8):
        is_set = indices & bit != 0
        values = [is_set.select(odd, even) for even, odd in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def _look_up_by_bytes(isa: Isa, table: Sequence[float], words: Value, shift: int) -> Value:
    """NEON looks up bytes: one of each float at a time, for all four bytes of each lane. Transposing joins them.

    Integer codes are exact in bfloat16, and so take two tables. The other fields of `words` share most of the work.
    """
    f, (byte, shift) = words.f, divmod(shift, 8)

    def transposed(low: Value, high: Value, odd: int) -> Value:
        lanes = low.type.lanes
        return low.shuffle([i - i % 2 + odd + i % 2 * lanes for i in range(lanes)], high)

    def planes() -> list[Value]:
        codes, tables = words.view("i8") >> shift & 15, zip(*(struct.pack("<f", x) for x in table), strict=True)
        return [look_up_bytes(isa, own, codes) if any(own) else codes.like(0) for own in tables]

    def halves() -> list[Value]:
        bytes = f.once((words.text, shift, *table), planes)
        return [transposed(low, high, byte % 2).view("i16") for low, high in (bytes[:2], bytes[2:])]

    low, high = f.once((words.text, shift, byte % 2, *table), halves)
    return transposed(low, high, byte // 2).view("float")


def look_up_floats(isa: Isa, table: Sequence[float], words: Value, shift: int = 0) -> Value:
    """``table[(i >> shift) % 16]`` for each lane ``i``."""
    if isa.arch == "aarch64":
        return _look_up_by_bytes(isa, table, words, shift)
    f, type, indices = words.f, Type("float", isa.lanes), words >> shift
    if isa.model:
        return choose([f.value(x, type) for x in table], indices)
    if isa.lanes == 8 and [*table] == [*table[:4]] * 4:
        return f.call("llvm.x86.avx.vpermilvar.ps.256", type, f.vector("float", table[:8]), indices)
    if isa.lanes == 8:
        low, high = (f.call(_x86(isa, "permps"), type, f.vector("float", table[i : i + 8]), indices) for i in (0, 8))
        return (indices << 28 < 0).select(high, low)
    return f.call(_x86(isa, "permvar.sf"), type, f.vector("float", table), indices)


def bit_mask(mask: Value) -> Value:
    """An i64 with a bit for each lane."""
    return mask.view(f"i{mask.type.lanes}", scalar=True).convert("zext", "i64")


def compress(isa: Isa, x: Value, mask: Value) -> Value:
    """The 32-bit lanes of `x` where `mask` is true, in order, followed by anything."""
    f, lanes, bits = x.f, isa.lanes, bit_mask(mask)
    if isa.model:
        space = f.allocate(str(x.type))
        space.store(x)
        for lane in range(lanes):
            space.store(x.lane(lane), f.index((bits & (1 << lane) - 1).intrinsic("ctpop")) * 4)
        return space.load(x.type)
    if lanes == 16:  # merged into `x`, as the form that zeroes waits for its destination on AMD's cores
        return f.call("llvm.x86.avx512.mask.compress.v16i32", x.type, x, x, mask)
    units = 4 if isa.arch == "aarch64" else 1  # NEON picks bytes, and AVX2 lanes
    orders = (sorted(range(lanes), key=lambda lane: ~case >> lane & 1) for case in range(1 << lanes))
    table = "".join(f"\\{units * lane + i:02X}" for order in orders for lane in order for i in range(units))
    if (line := f'@compress = private constant [{len(table) // 3} x i8] c"{table}"') not in f.module.globals:
        f.module.globals.append(line)
    picks = Value(f, PTR, "@compress").load(Type("i8", units * lanes), f.index(bits) * (units * lanes))
    if isa.arch == "aarch64":
        return f.call("llvm.aarch64.neon.tbl1.v16i8", picks.type, x.view("i8"), picks).view("i32")
    return f.call("llvm.x86.avx2.permd", x.type, x, picks.convert("zext", "i32"))
