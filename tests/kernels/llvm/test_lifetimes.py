"""A kernel lives as long as an executable could call it, and not much longer."""

import ctypes
import gc
import os
import platform
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jdnn
from jdnn.kernels import addressing
from jdnn.kernels.llvm.plan import isa
from jdnn.kernels.llvm.runtime import compiler, host, jit
from jdnn.primitives import base

pytestmark = pytest.mark.skipif(
    not host.runnable() or jax.default_backend() != "cpu", reason="needs the CPU back end and its kernels"
)
on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads /proc and asks glibc's malloc")


def product(x, w):
    return jdnn.matmul(x, w, implementation="llvm")


def operands(rows, k=7, n=5):
    rng = np.random.default_rng(rows)
    return tuple(rng.integers(-8, 8, shape).astype(np.float32) for shape in ((rows, k), (k, n)))


def lowered(*sizes):
    """Through a function of its own, so that JAX's caches keep nothing."""
    return jax.jit(lambda x, w: product(x, w)).lower(*operands(*sizes))


def check(fn, *sizes):
    x, w = operands(*sizes)
    np.testing.assert_array_equal(fn(x, w), x.astype(np.float64) @ w)


def key_of(program):
    return next(key for key in jit._builds if f"key = {key} " in program.as_text())


def swept():
    """The keys of the kernels that outlive a sweep which spares none."""
    gc.collect()
    for build in list(jit._builds.values()):
        build.published.result()
    with jit._building, mock.patch.object(jit, "_MOST_IDLE", 0):
        jit._sweep()
    return set(jit._builds)


def in_subprocess(name, **environment):
    command = [sys.executable, "-c", f"from {__name__} import *; {name}()"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)


@pytest.mark.quick
def test_a_kernel_goes_with_the_last_of_its_executables():
    first, second = lowered(3), lowered(3)
    key, first, second = key_of(first), first.compile(), second.compile()
    library = jit._builds[key].published.result().library
    del first
    assert key in swept()
    check(second, 3)
    del second
    assert key not in swept() and library.closed


def test_a_program_that_was_only_lowered_builds_its_kernel_again():
    program = lowered(4)
    assert key_of(program) not in swept()
    check(program.compile(), 4)


@pytest.mark.thorough
def test_a_deserialized_executable_holds_its_kernel():
    program = lowered(5)
    key, serialized = key_of(program), serialize_executable.serialize(program.compile())
    del program
    assert key not in swept()
    loaded = serialize_executable.deserialize_and_load(*serialized, execution_devices=jax.devices()[:1])
    assert key in swept()
    check(loaded, 5)


def from_the_persistent_cache():
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
    for hits in (0, 1):
        program = lowered(6)
        assert not swept()
        compiled = program.compile()
        assert len(swept()) == 1 and events.count("cache_hits") == hits
        check(compiled, 6)
        del program, compiled


@pytest.mark.thorough
def test_an_executable_from_the_persistent_cache_holds_its_kernel(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    in_subprocess("from_the_persistent_cache", **settings)


@pytest.mark.thorough
def test_the_latest_idle_kernels_are_spared():
    swept()
    older, newer, _ = (key_of(lowered(rows)) for rows in (4, 5, 4))
    for key in (older, newer):
        jit._builds[key].published.result()
    with mock.patch.object(jit, "_MOST_IDLE", 1):
        jit._sweep()
    assert older in jit._builds and newer not in jit._builds


def test_a_run_holds_its_kernel_after_its_executable_is_dropped():
    def power(x):
        return jax.lax.fori_loop(0, 1000, lambda _, y: product(y, x), x)

    shift = np.roll(np.eye(96, dtype=np.float32), 1, 0)
    result = jax.jit(lambda x: power(x))(shift)
    while not result.is_ready():
        swept()
    np.testing.assert_array_equal(result, np.roll(shift, 1000, 0))


def test_threads_load_call_and_drop_while_others_sweep():
    """The kernels are divided for many cores, so that some workers start after their call has ended."""

    def work(thread):
        for turn in range(6):
            sizes = 64 + (thread + turn) % 3, 256, 256
            check(lowered(*sizes).compile(), *sizes)
            gc.collect(1)
            with jit._building:
                jit._sweep()

    with (
        mock.patch.object(jit, "_MOST_IDLE", 0),
        mock.patch.object(host, "machine", lambda: isa.Machine(8)),
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(work, range(4)))


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split())  # noqa: SIM905


def footprint():
    """The bytes that malloc has given out, and the count of memory mappings."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    heap = mallinfo()
    return np.array([heap.used + heap.mapped, Path("/proc/self/maps").read_text().count("\n")])


def growth_for_each_shape():
    """Beyond plain JAX's. The caches of bounded size are emptied, and linkers take turns sooner."""

    def meet(fn, row_counts):
        for rows in row_counts:
            check(jax.jit(fn), rows)
        jax.clear_caches()
        base._problem.cache_clear()
        addressing.dim_map.cache_clear()
        swept()
        return footprint()

    def growth(fn, first):
        footprints = [meet(fn, range(rows, rows + 4)) for rows in range(first, first + 24, 4)]
        return np.median(np.diff(footprints, axis=0), axis=0) / 4  # what is allocated only once does not count

    with mock.patch.object(compiler, "_LOADS_PER_LINKER", 4), mock.patch.object(jit.cache, "read", lambda name: None):
        heap, mappings = growth(product, 20) - growth(jax.lax.dot, 50)
    assert not jit._builds and heap < 8_000 and mappings < 0.5, (heap, mappings)


@on_glibc
@pytest.mark.thorough
def test_a_shape_leaves_next_to_nothing():
    in_subprocess("growth_for_each_shape")


@on_glibc
def test_loaded_kernels_share_mappings():
    with mock.patch.object(jit, "call", wraps=jit.call) as call:
        jax.jit(lambda x, w: jdnn.matmul(x, w, post_ops=[jdnn.post.tanh()], implementation="llvm")).lower(*operands(2))
    plan = call.call_args.args[0]
    code = compiler.compile_module(jit.generate(plan).module, plan.tiles.isa)
    assert b".rodata" in code
    before, libraries = footprint(), [compiler.load(code, ["task"]) for _ in range(400)]
    assert (footprint() - before)[1] < len(libraries) / 2


def ten_thousand_shapes():
    """One function, with JAX's caches as they are. The first executable is held, and must run to the end."""
    first, fn = lowered(1).compile(), jax.jit(product)
    for rows in range(2, 10_001):
        check(fn, rows)
        if rows % 500 == 0:
            check(first, 1)
            heap, mappings = footprint()
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(
                f"{rows} shapes: {len(jit._builds)} kernels, {mappings} mappings, heap {heap >> 20} MB, {resident} MB"
            )
            assert mappings < 20_000
    jax.clear_caches()
    for rows in range(10_001, 10_001 + jit._BUILDS_PER_SWEEP):
        check(fn, rows)
    print(f"after `jax.clear_caches()`: {len(jit._builds)} kernels, heap and mappings {footprint()}")
    assert len(jit._builds) <= jit._MOST_IDLE + 2 * jit._BUILDS_PER_SWEEP
    check(first, 1)
    check(fn, 2)


@pytest.mark.slow
@on_glibc
def test_a_process_survives_ten_thousand_shapes():
    in_subprocess("ten_thousand_shapes")
