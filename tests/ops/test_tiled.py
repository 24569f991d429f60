"""`prepack` of large weights, a tile at a time, against the same at once. The tiles are made tiny."""

import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn.ops import tiled
from tests.support.cases import Of
from tests.support.programs import on_cpu

slow = pytest.mark.slow
CASES = [
    pytest.param(Of((200, 330)), {"dtype": "int8", "group_size": 16, "symmetric": False}, id="ragged", marks=slow),
    pytest.param(Of((3, 40, 448), "bf16"), {"dtype": "int8"}, id="stack", marks=slow),
    pytest.param(Of((256, 128), "bf16"), {"dtype": "int8", "group_size": 32}, id="one group a tile"),
    pytest.param(Of((70, 320), "u4", "ab", (32, 1), (), view="T"), {}, id="kept codes"),
    pytest.param(Of((320, 64)), {"dtype": "uint4", "group_size": 32, "symmetric": False}, id="uint4", marks=slow),
    pytest.param(Of((128, 192), "s4", "any", (24, 1)), {"dtype": "float8_e4m3fn"}, id="requantized", marks=slow),
    pytest.param(
        Of((130, 50, 2, 3)), {"dtype": "int4", "group_size": 8, "op": "inner_product"}, id="images", marks=slow
    ),
    pytest.param(Of((640, 3)), {"dtype": "float4_e2m1fn", "group_size": 5}, id="no blocks", marks=slow),
]


@pytest.mark.parametrize(("weights", "options"), CASES)
def test_tiles_give_the_same_bits(weights, options, monkeypatch):
    drawn = weights.draw(np.random.default_rng(0))
    w = drawn.view(drawn.argument)
    want = jdnn.prepack(w, **options)
    for name, size in (("SMALL", 1), ("CPU_TILE", 256), ("GPU_TILE", 256), ("THREAD_TILE", 1024)):
        monkeypatch.setattr(tiled, name, size)
    for got in (jdnn.prepack(w, **options), jax.jit(lambda w: jdnn.prepack(w, **options))(w)):
        assert got.format == want.format
        assert [np.asarray(x).tobytes() for x in jax.tree.leaves(got)] == [
            np.asarray(x).tobytes() for x in jax.tree.leaves(want)
        ]


@on_cpu
def test_under_jit_the_temporaries_are_a_tiles():
    w = jax.ShapeDtypeStruct((8192, 28672), jnp.bfloat16)
    memory = jax.jit(lambda w: jdnn.prepack(w, "int8", group_size=32)).lower(w).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.01 * memory.argument_size_in_bytes


@on_cpu
def test_no_step_converts_a_whole_result_of_small_floats():
    w = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    prepack = jax.jit(lambda w: jdnn.prepack(w, "float8_e4m3fn", group_size=32, scale_dtype="bfloat16"))
    updated = re.findall(r"= (\w+)\S* dynamic-update-slice\(", prepack.lower(w).compile().as_text())
    assert set(updated) == {"u8", "u16"}


@slow
@on_cpu
def test_a_large_array_on_the_host_is_not_copied_and_keeps_its_device():
    w = np.broadcast_to(np.arange(-127.0, 129.0).clip(max=127)[:, None], (256, tiled.SMALL // 256))
    tracemalloc.start()
    try:
        t = jdnn.prepack(w, "int8")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.5 * w.nbytes and (np.asarray(t.codes()) == w).all() and (np.asarray(t.scale) == 1).all()
    assert jdnn.prepack(jax.device_put(t, jax.devices()[1])).data.devices() == {jax.devices()[1]}
