"""Four host devices, and the fixture that runs a test on every implementation."""

import contextlib
import functools
import zlib

import jax
import pytest

import jdnn
from jdnn.kernels.llvm.plan import isa

jax.config.update("jax_num_cpu_devices", 4)


@functools.cache
def _instruction_sets():
    return tuple(isa.runnable())


def pytest_configure(config):
    config.addinivalue_line("markers", "rotating(share): of the further instruction sets, run on only so many")


def pytest_collection_modifyitems(config, items):
    """Drops the instruction sets, after the first, whose turn it is not at a `rotating` test."""
    others = [f"llvm-{name}" for name in _instruction_sets()[1:]]

    def has_turn(item):
        marker, name = item.get_closest_marker("rotating"), getattr(item, "callspec", None)
        name = name and name.params.get("implementation")
        if marker is None or name not in others or config.getoption("markexpr") == "":
            return True
        turn = zlib.crc32(item.name.replace(name, "").encode())
        return (others.index(name) - turn) % len(others) < (marker.args[0] if marker.args else 1)

    config.hook.pytest_deselected(items=[item for item in items if not has_turn(item)])
    items[:] = filter(has_turn, items)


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
    if name == "triton" and jax.default_backend() != "gpu":
        pytest.skip("the Triton kernels need a GPU; 'interpret' runs them here")
    with contextlib.ExitStack() as stack:
        if name in ("llvm", "interpret") and jax.default_backend() != "cpu":
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        if instruction_set:
            stack.enter_context(isa.using(instruction_set))
        stack.enter_context(jdnn.config(implementation=name))
        yield name
