"""The machine: what it is, and its measured roofline."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_CHAINS = 12  # independent sums: more than the latency of an FMA times its ports
_STREAMS = (1, 2, 4, 6)


def on_gpu():
    return jax.default_backend() == "gpu"


@functools.cache
def rotation_bytes():
    """Weights of this size cannot stay in the last-level cache, which is at most 128 MiB on today's GPUs."""
    if on_gpu():
        return 2**28
    sizes = [int(path.read_text().strip()[:-1]) for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")]
    return min(max(4 * 1024 * max(sizes, default=0), 2**27), 2**31)


def others_seconds():
    """The processor time that all other processes have had on our cores; 0 where the system does not say."""
    if not (stat := Path("/proc/stat")).exists():
        return 0.0
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (row for row in map(str.split, stat.read_text().splitlines()) if row[0] in ours)
    ticks = sum(int(row[column]) for row in rows for column in (1, 2, 3))  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def describe():
    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    cpu = f"{names[0].split(':')[1].strip() if names else platform.machine()} ({llvm.get_host_cpu_name()})"
    versions = {}
    for package in ("jax", "llvmlite", "triton", "torch", "onnxruntime"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return {
        "device": jax.devices()[0].device_kind if on_gpu() else f"{THREADS} cores of {cpu}",
        "gpu": on_gpu(),
        "isa": os.environ.get("JDNN_MAX_ISA"),
        "vectors": _lanes() * 32,
        "versions": versions,
    }


def _lanes():
    features = llvm.get_host_cpu_features()
    if features.get("avx512f") and not os.environ.get("JDNN_MAX_ISA", "").startswith("avx2"):
        return 16
    return 8 if features.get("avx2") else 4


def _loop(name, lanes, step):
    """The IR of ``void name(float* data, i64 count)``, where `step(c)` takes the sum ``%s<c>`` to ``%t<c>``."""
    vector, chains = f"<{lanes} x float>", range(_CHAINS)
    return "\n".join(
        [
            f'define void @{name}(ptr %data, i64 %count) "min-legal-vector-width"="512" {{\nentry:',
            *(f"%p{c} = getelementptr {vector}, ptr %data, i64 {c}" for c in chains),
            *(f"%v{c} = load {vector}, ptr %p{c}, align 4" for c in chains),
            "br label %loop\nloop:\n%i = phi i64 [0, %entry], [%next, %loop]",
            *(f"%s{c} = phi {vector} [%v{c}, %entry], [%t{c}, %loop]" for c in chains),
            *(step(c).replace("VECTOR", vector) for c in chains),
            "%next = add i64 %i, 1\n%more = icmp ult i64 %next, %count\nbr i1 %more, label %loop, label %end\nend:",
            *(f"store {vector} %t{c}, ptr %p{c}, align 4" for c in chains),
            "ret void\n}",
        ]
    )


def _read(streams):
    """A step that reads from `streams` places at once; which number of them is fastest depends on the processor."""
    width = _CHAINS // streams
    return lambda c: (
        f"%a{c} = mul i64 %count, {c // width}\n%b{c} = add i64 %a{c}, %i\n"
        f"%q{c} = getelementptr [{width} x VECTOR], ptr %data, i64 %b{c}, i64 {c % width}\n"
        f"%x{c} = load VECTOR, ptr %q{c}, align 4\n%t{c} = fadd VECTOR %s{c}, %x{c}"
    )


@functools.cache
def _pool():
    return ThreadPoolExecutor(THREADS)


def copy_in_parallel(dst, src):
    list(_pool().map(np.copyto, np.array_split(dst, THREADS), np.array_split(src, THREADS)))
    return dst


def _best(fn, repeats):
    def once():
        start = time.perf_counter()
        fn()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


@functools.cache
def _loops():
    """The engine that holds the loops of `_STREAMS` and of the FMA."""
    steps = {f"read{streams}": _read(streams) for streams in _STREAMS}
    steps["fma"] = lambda c: f"%m{c} = fmul contract VECTOR %s{c}, %v0\n%t{c} = fadd contract VECTOR %m{c}, %v1"
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly("\n".join(_loop(name, _lanes(), step) for name, step in steps.items()))
    module.verify()
    target = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )
    engine = llvm.create_mcjit_compiler(module, target)
    engine.finalize_object()
    return engine


@functools.cache
def _uncached_data():
    return np.ones((THREADS, 2 * rotation_bytes() // 4 // THREADS), np.float32)


def _on_all_cores(name, count):
    fn = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(_loops().get_function_address(name))
    return lambda: list(_pool().map(lambda row: fn(row.ctypes.data, count), _uncached_data()))


@functools.cache
def plain_read():
    """The quickest function that reads more than the caches hold, on all cores; and how many bytes it reads."""
    data = _uncached_data()
    reads = [_on_all_cores(f"read{streams}", data.shape[1] // (_lanes() * _CHAINS)) for streams in _STREAMS]
    return min(reads, key=lambda read: _best(read, 5)), data.nbytes


def cpu_roofline():
    """float32 FMA operations, bytes read, and bytes read and written by a copy, each per second on all cores."""
    (read, nbytes), data = plain_read(), _uncached_data().ravel()
    spare = np.empty_like(data)
    return {
        "flops": THREADS * 10**7 * _CHAINS * _lanes() * 2 / _best(_on_all_cores("fma", 10**7), 5),
        "read": nbytes / _best(read, 5),
        "copy": 2 * nbytes / _best(lambda: copy_in_parallel(spare, data), 4),
    }


def xla_roofline(size=8192):
    """The same from XLA's bfloat16 product, sum and copy, each long enough to hide its launch."""

    def seconds(fn, x):
        fn = jax.jit(fn)
        return _best(lambda: jax.block_until_ready([fn(x) for _ in range(8)]), 4) / 8

    matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    data = jnp.ones((2 * size, 2 * size), jnp.float32)
    return {
        "flops": 2 * size**3 / seconds(lambda x: x @ x, matrix),
        "read": data.nbytes / seconds(jnp.sum, data),
        "copy": 2 * data.nbytes / seconds(jnp.negative, data),
    }
