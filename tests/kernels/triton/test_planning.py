"""What is decided about the GPU kernels without running them: plans, refusals, the launch path and the tuner."""

import itertools
import json
import subprocess
import sys
import types
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn.kernels import triton as kernels
from jdnn.kernels.addressing import copy_axes
from jdnn.kernels.problem import Copy, Memory, Operand
from jdnn.kernels.triton import copy, hardware, product, program, safety, tiles, tuning
from jdnn.kernels.triton.hardware import Target

needs_launcher = pytest.mark.skipif(kernels.unavailable() is not None, reason=str(kernels.unavailable()))


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def decision(*args):
    return jdnn.explain(jdnn.matmul, *args, platform="cuda")[0]


@pytest.fixture
def planned(monkeypatch):
    """The plan of a matmul."""

    def call(*args):
        plans = []
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "unavailable", lambda: None)
            patch.setattr(kernels, "plan", lambda problem: plans.append(program.plan(problem, Target())) or plans[-1])
            decision(*args)
        return plans[-1]

    return call


def test_planning_imports_no_triton():
    script = (
        "import sys, numpy as np, jdnn.kernels.triton as k, jdnn.kernels.triton.interpret\n"
        "assert k.weights_layout(np.dtype('int8'), 64, 64).tag == 'ba'\n"
        "assert not {'triton', 'jax_triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.quick
@needs_launcher
def test_cuda_lowering_launches_each_pass():
    def step(x, w):
        return jax.value_and_grad(lambda x, w: jdnn.inner_product(x, w).sum(), (0, 1))(x, w)

    x, w = (jax.eval_shape(lambda a: jdnn.pack(a, "nChw16c"), array(n, 20, 2, 2)) for n in (16, 24))
    text = jax.jit(step).trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @triton_kernel_call") == 3
    assert "dot_general" not in text


@needs_launcher
def test_an_old_gpu_gets_xla_and_a_reason(monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: Target(75, 40))
    chosen = decision(array(64, 64), array(64, 64))
    assert chosen.implementation == "xla"
    assert "this one has 7.5" in dict(chosen.declined)["triton"]


@needs_launcher
def test_more_programs_than_a_grid_holds_go_to_xla():
    def batched(batch):
        return decision(array(batch, 4, 32, dtype=jnp.int8), array(batch, 32, 4, dtype=jnp.int8))

    assert batched(2**31 - 1).implementation == "triton"
    assert "2147483648 programs" in dict(batched(2**31).declined)["triton"]


@needs_launcher
@pytest.mark.parametrize(("k", "group"), [(17 * 2**27, 17), (2**31 - 2**21, 2**29 - 2**20 + 1)])
def test_the_last_run_of_a_long_sum_does_not_wrap(planned, k, group):
    from jdnn.kernels.triton.evaluator import evaluate

    leaves = array(k, 1, dtype=jnp.int8), array(-(-k // group), 1, dtype=jnp.float32)
    plan = planned(array(1, k), jax.eval_shape(lambda *x: jdnn.as_quantized(*x, group_shape=(group, 1)), *leaves))
    writer = product.Writer(plan.problem, plan.tiles)
    code, last, steps = writer.code, plan.tiles.splits * writer.runs - 1, -(-writer.run // plan.tiles.k)
    start = writer._k_span(code.full((), last, "tl.int32"), code.full((), steps - 1, "tl.int32"), 0).start()
    code.do("tl.store", code.pointer(None, "tl.int64"), start)
    expected = last * writer.run + (steps - 1) * plan.tiles.k
    assert evaluate(code.kernel("start", (1,), np.dtype(np.int64), 1)) == expected >= 2**31


@needs_launcher
def test_types_that_xla_packs_itself_go_to_xla():
    shuffled = jax.jit(lambda x: jdnn.shuffle(x, group_size=2)).trace(array(6, 6, dtype=jnp.int2))
    assert "triton_kernel_call" not in shuffled.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("layout", "zeroed"), [("ab", False), ("AB16a16b", True)])
def test_a_launch_clears_a_result_only_if_it_has_padding(planned, layout, zeroed):
    plan = planned(array(20, 20), array(20, 20))
    problem = replace(plan.problem, dst=replace(plan.problem.dst, layout=jdnn.Layout.parse(layout)))
    assert [kernel.zeroed for kernel in program.kernels(replace(plan, problem=problem))] == [zeroed]


@pytest.mark.parametrize("old", [None, "jax-triton", "triton", "jaxlib"])
def test_descriptors_need_hopper_and_each_package_new_enough(monkeypatch, old):
    versions = {"jax-triton": ((0, 3), (0, 4)), "triton": ((3, 6), (3, 7)), "jaxlib": ((0, 11), (0, 12))}
    monkeypatch.setattr(hardware, "version", lambda package: versions[package][package != old])
    assert (hardware.has_descriptors(89), hardware.has_descriptors(90)) == (False, old is None)


def test_scaled_runs_that_are_rounded_to_integers_are_added_in_order(planned):
    leaves = array(4096, 64, dtype=jnp.int8), array(32, 64, dtype=jnp.float32)
    problem = planned(array(1, 4096, dtype=jnp.int8), jax.eval_shape(jdnn.as_quantized, *leaves)).problem
    rounded = replace(problem, dst=replace(problem.dst, dtype=np.dtype(np.int8)))
    assert tiles.choose(problem, Target()).splits > 1
    assert {option.splits for option in tiles.candidates(rounded, Target())} == {1}


def test_offsets_widen_only_past_32_bits(planned):
    def source(m):
        return program.kernels(planned(array(m, 64), array(64, 32768)))[0].source

    assert "int64" not in source(32768)
    assert "int64" in source(65537)


def test_a_persistent_kernel_has_room_for_its_whole_result(planned):
    x = array(4096, 4096)
    problem = planned(x, x).problem
    problem = replace(problem, dst=replace(problem.dst, dtype=np.dtype(np.float32)))
    chosen = tiles.choose(problem, Target(descriptors=True))
    stages = chosen.stages * (chosen.m + chosen.n) * chosen.k * 2
    assert chosen.persistent and stages + chosen.m * chosen.n * 4 <= chosen.target.shared_bytes


@pytest.mark.parametrize(("capability", "kibibytes"), [(80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_the_stages_of_large_products_fit_in_shared_memory(planned, capability, kibibytes, dtype):
    """The limits are NVIDIA's. `test_machine_code` holds the planner's own estimate to what the compiler takes."""
    problem = planned(array(4096, 4096, dtype=dtype), array(4096, 4096, dtype=dtype)).problem
    options = list(tiles.candidates(problem, Target(capability, descriptors=capability >= 90)))
    assert options[0].stages >= 3
    assert max(x.stages * (x.m + x.n) * x.k for x in options) * np.dtype(dtype).itemsize <= kibibytes * 1024


@needs_launcher
def test_a_dump_has_each_kernels_plan_and_source(monkeypatch, tmp_path):
    monkeypatch.setenv("JDNN_DUMP", str(tmp_path))
    split = jax.jit(lambda x, w: jdnn.matmul(x, w, implementation="interpret"))
    split.lower(array(3, 1100), array(1100, 72))
    sources = sorted(tmp_path.glob("*.py"))
    assert [path.name.split("-")[1] for path in sources] == ["product_reduction", "product_split_k"]
    assert "tl.dot" in sources[1].read_text()
    assert all("K split 4 ways" in path.with_suffix(".plan.txt").read_text() for path in sources)


@pytest.fixture
def tuner(monkeypatch, tmp_path, planned):
    """A plan, on a made-up GPU whose timings the test gives: candidates in order, then XLA."""
    monkeypatch.setenv("JDNN_TUNE_FILE", str(tmp_path / "cache" / "tiles.json"))
    monkeypatch.setenv("JDNN_TUNE", "1")
    monkeypatch.setattr(hardware, "device", lambda: types.SimpleNamespace(device_kind="test"))
    monkeypatch.setattr(safety, "fault", lambda plan, lowering: None)
    plan = planned(array(512, 512), array(512, 512))
    options, times = list(tiles.candidates(plan.problem, Target())), []
    monkeypatch.setattr(tuning, "seconds", lambda run, problem: times.pop(0))
    return plan, options, times


@needs_launcher
@pytest.mark.parametrize(("xla", "xla_wins"), [(0.5, True), (0.99, False)])
def test_tuner_keeps_the_winner(tuner, monkeypatch, xla, xla_wins):
    plan, options, times = tuner
    times += [2.0, 1.0, *[2.0] * (len(options) - 2), xla]
    tuned = tuning.tuned(plan)
    assert (tuned.tiles, tuned.slower is not None, times) == (options[1], xla_wins, [])
    monkeypatch.delenv("JDNN_TUNE")
    assert tuning.tuned(plan) == tuned
    monkeypatch.setattr(hardware, "device", lambda: types.SimpleNamespace(device_kind="another"))
    assert tuning.tuned(plan) == plan


@needs_launcher
@pytest.mark.parametrize("damage", ["{", "[]", "tiles"])
def test_a_damaged_cache_is_ignored(tuner, monkeypatch, damage):
    plan, options, times = tuner
    times += [1.0] * (len(options) + 1)
    tuning.tuned(plan)
    foreign = {key: {"tiles": repr(replace(plan.tiles, m=3))} for key in json.loads(tuning.cache_path().read_text())}
    tuning.cache_path().write_text(json.dumps(foreign) if damage == "tiles" else damage)
    monkeypatch.delenv("JDNN_TUNE")
    assert tuning.tuned(plan) == plan


@needs_launcher
def test_a_measurement_frees_a_plain_product_from_xla(tuner, monkeypatch):
    plan, options, times = tuner
    monkeypatch.setattr(hardware, "current", Target)
    monkeypatch.setattr(safety, "fault", lambda plan, lowering: "too large" if plan.tiles == options[-1] else None)
    monkeypatch.delenv("JDNN_TUNE")
    assert kernels.plan(plan.problem).slower
    monkeypatch.setenv("JDNN_TUNE", "1")
    times += [1.0] * (len(options) - 1) + [2.0]
    assert (kernels.plan(plan.problem), times) == (plan, [])


def test_tuning_is_opt_in(tuner, monkeypatch):
    monkeypatch.delenv("JDNN_TUNE")
    assert tuning.tuned(tuner[0]) == tuner[0]
    assert not tuning.cache_path().exists()


def test_the_timed_program_makes_every_call(planned):
    problem = planned(array(8, 8), array(8, 8)).problem
    seen = []

    def run(arrays):
        return jax.pure_callback(lambda x, w: seen.append(x.shape) or x, array(8, 8), *arrays)

    tuning.seconds(run, problem, calls=3, rounds=1)
    assert seen == [(8, 8)] * 6


@pytest.mark.parametrize("layout", ["abc", "acb", "aBc4b", "aBc16b", "aBc24b", "ABc4b2a8b"])
def test_a_cut_shuffle_has_the_offsets_of_the_whole(layout):
    cuts = 0
    for channels, group in itertools.product((16, 32, 48, 64, 96, 116, 976), (2, 4, 8)):
        src = Memory(0, np.dtype(np.float32), (2, channels, 3), jdnn.Layout.parse(layout), (0, 1, 2), (1, 1, 1))
        if channels % group == 0:
            for axis in copy_axes(Copy(src.shape, Operand(src), Operand(replace(src, slot=-1)), (1, group))):
                if len(parts := copy._cut(axis)) == 2:
                    index, cuts = np.arange(axis.size), cuts + 1
                    for whole, outer, inner in zip(axis.maps, parts[0].maps, parts[1].maps, strict=True):
                        high, low = divmod(index, parts[1].size)
                        np.testing.assert_array_equal(outer(high) + inner(low), whole(index))
    assert (cuts > 0) == (layout != "abc")
