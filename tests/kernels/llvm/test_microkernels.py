"""The choice of a micro-kernel, and the interface through which another plugs in."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

import jdnn
from jdnn.kernels.llvm.codegen.ir import Type
from jdnn.kernels.llvm.codegen.microkernels import MICROKERNELS
from jdnn.kernels.llvm.codegen.microkernels.outer_product import OuterProduct
from jdnn.kernels.llvm.plan import microkernels
from jdnn.kernels.llvm.runtime import host, jit

pytestmark = pytest.mark.skipif(
    not host.runnable() or jax.default_backend() != "cpu", reason="needs the CPU back end and its kernels"
)


def run(fn, *args, monkeypatch):
    """The result, and the name of the micro-kernel that gave it."""
    plans, call = [], jit.call
    monkeypatch.setattr(jit, "call", lambda plan, arrays: plans.append(plan) or call(plan, arrays))
    return jax.jit(lambda *args: fn(*args, implementation="llvm"))(*args), plans[-1].tiles.microkernel


def whole(*shape):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)


@pytest.mark.parametrize("rows, name", [(1, "gemv"), (3, "gemv"), (200, "outer product")])
def test_few_rows_by_long_columns_are_dot_products(rows, name, monkeypatch):
    x, w = whole(rows, 300), whole(210, 300)
    y, used = run(jdnn.inner_product, x, w, monkeypatch=monkeypatch)
    assert used == name
    np.testing.assert_array_equal(y, x @ w.T)


class EngineRules(microkernels.OuterProductRules):
    name = "engine"

    def tile(self):
        return replace(super().tile(), packs_b=True)


@dataclass(frozen=True)
class Engine(OuterProduct):
    """Its sums are multiplied by a state that only `set_up` makes 1, and its B is wrapped in a list."""

    has_register_results = False

    def _state(self):
        return self.f.once("engine's state", lambda: self.f.allocate("float"))

    def set_up(self):
        CALLS.append("set_up")
        self._state().store(self.f.value(1, Type("float")))

    def pack_b(self, b, block):
        CALLS.append("pack_b")
        return [super().pack_b(b, block)]

    def add_to(self, c, a, b, block, tile):
        CALLS.append("add_to")
        super().add_to(c, a, b[0], block, tile)
        c.base.store(c.base.load(Type("float")) * self._state().load(Type("float")))

    def tear_down(self):
        CALLS.append("tear_down")
        self._state().store(self.f.value(0, Type("float")))


CALLS = []


def test_a_new_microkernel_is_two_classes_and_two_entries(monkeypatch):
    monkeypatch.setenv("JDNN_CACHE", "off")
    monkeypatch.setattr(microkernels, "RULES", (EngineRules, *microkernels.RULES))
    monkeypatch.setitem(MICROKERNELS, "engine", Engine)
    x, w = whole(41, 50), whole(50, 70)
    y, used = run(jdnn.matmul, x, w, monkeypatch=monkeypatch)
    assert used == "engine" and list(dict.fromkeys(CALLS)) == ["set_up", "pack_b", "add_to", "tear_down"]
    np.testing.assert_array_equal(y, x @ w)


@pytest.mark.parametrize("columns", [10, 21, 90])
def test_a_block_that_takes_all_of_few_columns_is_whole_tiles(columns, monkeypatch):
    x, w = whole(12000, 100), whole(100, columns)
    y, _ = run(jdnn.matmul, x, w, monkeypatch=monkeypatch)
    np.testing.assert_array_equal(y, x @ w)


@pytest.mark.skipif("avx2" not in host.runnable(), reason="needs AVX2 or its model")
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(i, marks=pytest.mark.thorough) for i in range(2, 12))])
def test_cross_sums_are_exact_for_extreme_codes_and_zero_points(seed, monkeypatch):
    rng, machine, taps = np.random.default_rng(seed), replace(host.machine(), has_one_multiplier=True), (1, 3)[seed % 2]
    channels, outputs = rng.choice([3 if taps > 1 else 33, 37, 64, 1100]), rng.choice([32, 47, 64, 125])
    x = rng.choice(np.uint8([0, 255, 255, 9]), (1, channels, 9, 10))
    w = rng.choice(np.int8([-128, 127, 127, -3]), (outputs, channels, taps, taps))
    zero_points = np.uint8(rng.choice([0, 255])), np.int8(rng.choice([-128, 0, 127]))
    src, weights = (jdnn.as_quantized(z, None, own) for z, own in zip((x, w), zero_points, strict=True))
    plans, call = [], jit.call
    monkeypatch.setattr(jit, "call", lambda plan, arrays: plans.append(plan) or call(plan, arrays))
    monkeypatch.setattr(host, "machine", lambda: machine)
    with host.using("avx2"):
        src, weights = jdnn.pack(src, "acdb"), jdnn.prepack(weights, op="convolution")
        options = {"padding": taps // 2, "out_dtype": "int32", "out_layout": "acdb", "implementation": "llvm"}
        y = jax.jit(lambda *args: jdnn.convolution(*args, **options))(src, weights)
    assert "cross sums" in str(plans[-1].tiles)
    padded = np.pad(x - np.float64(zero_points[0]), [(0,), (0,), (taps // 2,), (taps // 2,)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (2, 3))
    want = np.einsum("nchwij,ocij->nohw", windows, w - np.float64(zero_points[1]), optimize=True)
    np.testing.assert_array_equal(jdnn.unpack(y), want)
