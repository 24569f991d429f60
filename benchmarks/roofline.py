"""The machine's limits, measured: the peak of each arithmetic's instructions, and the bandwidth of memory.

The loops are written here, not by jdnn's generator, so that a fault of that one cannot lower its own yardstick.
"""

from __future__ import annotations

import ctypes
import functools
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np

from benchmarks import machine
from jdnn.kernels.llvm.runtime import host

_READ_CHAINS = 12
_STREAMS = (1, 2, 4, 6)
_TRIPS = 2 * 10**6


class MultiplyAdd(NamedTuple):
    """An arithmetic's inner step.

    Attributes:
        terms: The products that it adds into each 32-bit lane.
        element: The type of the lanes of the accumulator `ACC`.
        body: IR that takes `ACC` to `NEXT`. Its names that end in `#` are made unique.
    """

    terms: int
    element: str
    body: str


def multiply_adds(isa):
    """By the names that `explain` gives the arithmetics, the steps that this instruction set has.

    A multiplication that is an instruction of its own reads the accumulator, or LLVM would take it out of the loop.
    """
    words, shorts, octets, bfloats = (
        f"<{isa.lanes * count} x {name}>" for count, name in ((1, "i32"), (2, "i16"), (4, "i8"), (2, "bfloat"))
    )

    def viewed(type):
        return f"%x# = bitcast VECTOR ACC to {type}\n%y# = bitcast VECTOR %v0 to {type}\n"

    def x86(avx2, avx512):
        return f"@llvm.x86.avx512.{avx512}.512" if isa.lanes == 16 else f"@llvm.x86.avx2.{avx2}"

    fma = f"NEXT = call VECTOR @llvm.fma.v{isa.lanes}f32(VECTOR %v0, VECTOR %v1, VECTOR ACC)"
    steps = {"fma": MultiplyAdd(1, "float", fma)}
    if isa.arch == "aarch64":

        def neon(name, type):
            return viewed(type) + f"NEXT = call VECTOR @llvm.aarch64.neon.{name}(VECTOR ACC, {type} %y#, {type} %y#)"

        widened = (
            f"%h# = shufflevector {shorts} %x#, {shorts} poison, <4 x i32> <i32 0, i32 1, i32 2, i32 3>\n"
            "%m# = call VECTOR @llvm.aarch64.neon.smull.v4i32(<4 x i16> %h#, <4 x i16> %h#)\nNEXT = add VECTOR ACC, %m#"
        )
        steps["int16"] = MultiplyAdd(1, "i32", viewed(shorts) + widened)
        if isa.has_mmla:
            steps["int8"] = MultiplyAdd(8, "i32", neon("smmla.v4i32.v16i8", octets))
            steps["bf16"] = MultiplyAdd(4, "float", neon("bfmmla", bfloats))
        elif isa.byte_dot:
            steps["int8"] = MultiplyAdd(4, "i32", neon("sdot.v4i32.v16i8", octets))
        return steps
    pairs = f"%m# = call {words} {x86('pmadd.wd', 'pmaddw.d')}({shorts} %x#, {shorts} %y#)\nNEXT = add VECTOR ACC, %m#"
    steps["int16"] = MultiplyAdd(2, "i32", viewed(shorts) + pairs)
    if isa.byte_dot:
        dot = f"NEXT = call VECTOR @llvm.x86.avx512.vpdpbusd.{32 * isa.lanes}(VECTOR ACC, VECTOR %v0, VECTOR %v1)"
        steps["int8"] = MultiplyAdd(4, "i32", dot)
    else:
        pairs = viewed(octets) + f"%m# = call {shorts} {x86('pmadd.ub.sw', 'pmaddubs.w')}({octets} %x#, {octets} %y#)\n"
        pending = (  # sums stay in 16 bits for a while, and widening them is not counted
            f"%h# = bitcast VECTOR ACC to {shorts}\n%a# = add {shorts} %h#, %m#\nNEXT = bitcast {shorts} %a# to VECTOR"
        )
        steps["int4"] = steps["pairs"] = MultiplyAdd(4, "i32", pairs + pending)
    if isa.bf16_dot:
        dot = f"NEXT = call VECTOR @llvm.x86.avx512bf16.dpbf16ps.512(VECTOR ACC, {bfloats} %y#, {bfloats} %y#)"
        steps["bf16"] = MultiplyAdd(2, "float", viewed(bfloats) + dot)
    return steps


def _chains(isa):
    """Independent accumulators: more than an instruction's latency times its ports, but not than the registers."""
    return isa.registers * 3 // 4


def _loop(name, vector, bodies):
    """The IR of ``void name(ptr data, i64 count)``, with an accumulator for each of the `bodies`."""
    chains = range(len(bodies))
    steps = (re.sub("ACC", "%s#", body).replace("NEXT", "%t#").replace("#", str(c)) for c, body in enumerate(bodies))
    return "\n".join(
        [
            f'define void @{name}(ptr %data, i64 %count) "min-legal-vector-width"="512" {{\nentry:',
            *(f"%p{c} = getelementptr VECTOR, ptr %data, i64 {c}" for c in chains),
            *(f"%v{c} = load VECTOR, ptr %p{c}, align 4" for c in chains),
            "br label %loop\nloop:\n%i = phi i64 [0, %entry], [%next, %loop]",
            *(f"%s{c} = phi VECTOR [%v{c}, %entry], [%t{c}, %loop]" for c in chains),
            *steps,
            "%next = add i64 %i, 1\n%more = icmp ult i64 %next, %count\nbr i1 %more, label %loop, label %end\nend:",
            *(f"store VECTOR %t{c}, ptr %p{c}, align 4" for c in chains),
            "ret void\n}",
        ]
    ).replace("VECTOR", vector)


def _reads(streams):
    """Steps that read from `streams` places at once; which number of them is fastest depends on the processor."""
    width = _READ_CHAINS // streams
    return [
        f"%a# = mul i64 %count, {c // width}\n%b# = add i64 %a#, %i\n"
        f"%q# = getelementptr [{width} x VECTOR], ptr %data, i64 %b#, i64 {c % width}\n"
        "%x# = load VECTOR, ptr %q#, align 4\nNEXT = fadd VECTOR ACC, %x#"
        for c in range(_READ_CHAINS)
    ]


def loops(isa):
    """An LLVM module with a loop for each arithmetic and each of `_STREAMS`, and the machine that compiles it."""
    texts = [_loop(f"read{streams}", f"<{isa.lanes} x float>", _reads(streams)) for streams in _STREAMS]
    for name, step in multiply_adds(isa).items():
        texts.append(_loop(f"peak_{name}", f"<{isa.lanes} x {step.element}>", [step.body] * _chains(isa)))
    text = "\n".join(texts)
    calls = dict.fromkeys(re.findall(r"call (<.*?>) (@[\w.]+)\((.*)\)", re.sub(r" %\w+(?=[,)])", "", text)))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(text + "".join(f"\ndeclare {result} {name}({args})" for result, name, args in calls))
    module.verify()
    features = ",".join(f"+{feature}" for feature in isa.features) + ",-slow-unaligned-mem-32" * (isa.arch == "x86_64")
    return module, llvm.Target.from_triple(f"{isa.arch}-unknown-linux-gnu").create_target_machine(features=features)


@functools.cache
def _engine(isa):
    engine = llvm.create_mcjit_compiler(*loops(isa))
    engine.finalize_object()
    return engine


@functools.cache
def _pool():
    return ThreadPoolExecutor(machine.THREADS)


def _on_all_cores(isa, name, rows, count):
    """A function that runs a loop on each of the `rows` at once, and gives the processor time of each."""
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(_engine(isa).get_function_address(name))

    def timed(row):
        start = time.thread_time()
        loop(row.ctypes.data, count)
        return time.thread_time() - start

    return lambda: list(_pool().map(timed, rows))


def _best(fn, repeats):
    def once():
        start = time.perf_counter()
        fn()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def peak(arithmetic):
    """The operations a second, on all cores, of an arithmetic. Processor time keeps other programs out of it."""
    isa = host.current()
    run = _on_all_cores(isa, f"peak_{arithmetic}", np.ones((machine.THREADS, 1024), np.float32), _TRIPS)
    operations = 2 * _TRIPS * _chains(isa) * isa.lanes * multiply_adds(isa)[arithmetic].terms
    return max(sum(operations / seconds for seconds in run()) for _ in range(5))


def copy_in_parallel(dst, src):
    list(_pool().map(np.copyto, *(np.array_split(x, machine.THREADS) for x in (dst, src))))
    return dst


@functools.cache
def _uncached_data():
    return np.ones((machine.THREADS, 2 * machine.rotation_bytes() // 4 // machine.THREADS), np.float32)


@functools.cache
def plain_read():
    """The quickest function that reads more than the caches hold, on all cores; and how many bytes it reads."""
    data, isa = _uncached_data(), host.current()
    if isa is None:
        return lambda: list(_pool().map(np.max, data)), data.nbytes
    count = data.shape[1] // (isa.lanes * _READ_CHAINS)
    reads = [_on_all_cores(isa, f"read{streams}", data, count) for streams in _STREAMS]
    return min(reads, key=lambda read: _best(read, 5)), data.nbytes


def of_cpu():
    """Operations by arithmetic, bytes read, and bytes read and written by a copy, each per second on all cores."""
    (read, nbytes), data, isa = plain_read(), _uncached_data().ravel(), host.current()
    spare = np.empty_like(data)
    return {
        "peaks": {name: peak(name) for name in (multiply_adds(isa) if isa else ())},
        "read": nbytes / _best(read, 5),
        "copy": 2 * nbytes / _best(lambda: copy_in_parallel(spare, data), 4),
        "cache": machine.cache_bytes(),
    }


def of_gpu(size=8192):
    """The same from XLA's bfloat16 product, sum and copy, each long enough to hide its launch."""

    def seconds(fn, x):
        fn = jax.jit(fn)
        return _best(lambda: jax.block_until_ready([fn(x) for _ in range(8)]), 4) / 8

    matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    data = jnp.ones((2 * size, 2 * size), jnp.float32)
    return {
        "peaks": {"bf16": 2 * size**3 / seconds(lambda x: x @ x, matrix)},
        "read": data.nbytes / seconds(jnp.sum, data),
        "copy": 2 * data.nbytes / seconds(jnp.negative, data),
        "cache": machine.cache_bytes(),
    }


def arithmetics(decisions, kind):
    """The names of the arithmetics in an `Explanation`'s kernels, with None for a product whose own is not known."""

    def of(decision):
        if decision.implementation == "triton":
            return "bf16" if kind.startswith("bf16") else None
        on_vectors = decision.implementation == "llvm" and "tile registers" not in decision.tiles
        known = multiply_adds(host.current()) if on_vectors else ()
        return next((word for word in re.findall(r"\w+", decision.tiles) if word in known), None)

    return list(dict.fromkeys(of(d) for d in decisions if d.operation not in ("reorder", "shuffle")))


def least_seconds(row, arithmetics, limits):
    """The time that a row cannot beat; None if its peak is not known, or it only moves bytes that the cache holds."""
    uncached = row["nbytes"] if row["streaming"] else max(row["nbytes"] - limits["cache"], 0)
    if not row["flops"]:
        return uncached / limits["copy"] or None
    if not arithmetics or not all(name in limits["peaks"] for name in arithmetics):
        return None
    memory = row["seconds"].get("copy/read", uncached / limits["read"])  # bandwidth drifts, and this read took turns
    return max(row["flops"] / max(limits["peaks"][name] for name in arithmetics), memory)
