"""Four host devices, and the fixture that runs a test on every implementation."""

import contextlib
import functools
import gc
import os
import tempfile
import zlib

import jax
import numpy as np
import pytest

import jdnn
from jdnn.kernels.llvm.runtime import host
from jdnn.kernels.triton import interpret

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(200_000)  # JAX's caches fill the heap, which each collection would walk


@functools.cache
def _instruction_sets():
    return tuple(host.runnable())


def pytest_addoption(parser):
    parser.addoption("--cases", choices=("sample", "rest"), help="those of `make test`, or the others; by default all")


def pytest_configure(config):
    config.addinivalue_line("markers", "rotating(share): of the further instruction sets, run on only so many")
    if not hasattr(config, "workerinput"):  # each run builds its kernels anew, and its processes share them
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["JDNN_CACHE"] = folder.name
        os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=os.path.join(folder.name, "keras"))  # it writes settings
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests' processes already fill the cores


def _implementation_of(item):
    return item.callspec.params.get("implementation") if hasattr(item, "callspec") else None


def _without_a_turn(config, items):
    """The instruction sets, after the first, whose turn it is not at a `rotating` test."""
    others = [f"llvm-{name}" for name in _instruction_sets()[1:]]
    for item in items:
        marker, name = item.get_closest_marker("rotating"), _implementation_of(item)
        if marker is not None and name in others and config.getoption("markexpr") != "":
            turn = zlib.crc32(item.name.replace(name, "").encode())
            if (others.index(name) - turn) % len(others) >= (marker.args[0] if marker.args else 1):
                yield item


def _without_a_gpu(items):
    """The cases that need a GPU which is not there, but for one that is skipped in the name of all."""
    cases = [item for item in items if _implementation_of(item) == "triton"]
    if not cases or jax.default_backend() == "gpu":
        return []
    cases[0].add_marker(pytest.mark.skip(f"{len(cases)} cases need a GPU; 'interpret' runs their kernels here"))
    return cases[1:]


def _sampled_one_in(item):
    """Of cases like this one, `make test` runs one in so many, and CI all."""
    name = _implementation_of(item) or ""
    if name == "interpret" or name.endswith("_model") or item.path.parent.name == "triton":
        return 16
    if name not in ("", f"llvm-{next(iter(_instruction_sets()), '')}", "triton"):
        return 8
    if item.name.startswith(("test_random_programs", "test_tracing_keeps")):  # the fuzzer's minute, and the corpus
        return 1
    return 2 if {"compiler", "conversion"}.intersection(item.path.parts[-3:]) else 4


def _of_the_other_cases(config, items):
    """The sample has a case of every test that is not `thorough`."""
    if (wanted := config.getoption("cases")) is None:
        return []
    tests, sample = {}, set()
    for item in items:
        if not item.get_closest_marker("thorough"):
            tests.setdefault(item.nodeid.partition("[")[0], []).append(item)
    for cases in tests.values():
        drawn = [item for item in cases if zlib.crc32(item.nodeid.encode()) % _sampled_one_in(item) == 0]
        sample.update(drawn or [min(cases, key=_sampled_one_in)])
    return [item for item in items if (item in sample) != (wanted == "sample")]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    dropped = {*_without_a_turn(config, items), *_without_a_gpu(items)}
    dropped.update(_of_the_other_cases(config, [item for item in items if item not in dropped]))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


_ABOVE_THE_KERNELS = {
    *("checkpoints", "cli", "frameworks", "primitives", "compiler", "match", "conversion"),
    *(f"test_{name}" for name in ("docs", "equinox", "errors", "examples", "nnx", "optax", "shufflenet", "tensor")),
    *(f"test_{name}" for name in ("benchmarks", "einsum", "released", "ragged_dot", "attention", "pooling")),
    *(f"test_{name}" for name in ("keras", "misuse")),
}


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation(request):
    """XLA's last pass, LLVM, takes a third of these tests' time. The tests of how XLA rounds keep it."""
    is_quick = not _ABOVE_THE_KERNELS.isdisjoint(request.path.with_suffix("").parts[-2:])
    jax.config.update("jax_disable_most_optimizations", is_quick and request.config.getoption("markexpr") == "not slow")


@pytest.fixture
def tf32(monkeypatch):
    """Has Triton's interpreter multiply float32 as tensor cores would, in the precision that a kernel asks for."""
    if interpret.unavailable():
        return
    from jdnn.kernels.triton import evaluator

    exact = evaluator._Builder.create_dot

    def truncated(x):
        return evaluator.TensorHandle((x.data.view(np.int32) & -(2**13)).view(np.float32), x.dtype)

    def dot(builder, x, y, accumulator, precision, *options):
        if x.dtype.scalar.name == "fp32" and precision.name != "IEEE":
            x, y = truncated(x), truncated(y)
        return exact(builder, x, y, accumulator)

    monkeypatch.setattr(evaluator._Builder, "create_dot", dot)


@pytest.fixture
def strict():
    """No implicit promotion, and float32 products in float32 on every platform."""
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@pytest.fixture(params=["xla", "kernel"])
def forced(request, strict):
    """Forces XLA, then the default device's kernels: enough for a test of what lies above the implementations."""
    kernel = "triton" if jax.default_backend() == "gpu" else "llvm"
    with jdnn.config(implementation=kernel if request.param == "kernel" else "xla"):
        yield


@pytest.fixture(params=["xla", "interpret", "triton", *(f"llvm-{name}" for name in _instruction_sets())])
def implementation(request):
    """Forces an implementation on every jdnn call of the test, and gives its name. Those of the CPU run on it."""
    name, _, instruction_set = request.param.partition("-")
    with contextlib.ExitStack() as stack:
        if name in ("llvm", "interpret") and jax.default_backend() != "cpu":
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        if instruction_set:
            stack.enter_context(host.using(instruction_set))
        stack.enter_context(jdnn.config(implementation=name))
        yield name
