"""The benchmark suite's checks, verdicts and reports. No test depends on a time."""

import json
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from benchmarks import contenders, gpu, machine, parts, report, suite, targets, timing
from benchmarks.timing import Referee, Runner
from benchmarks.workloads import KINDS, Copy, InnerProduct, Matmul, Mlp

ROOFLINE = {"flops": 1e11, "read": 2e10, "copy": 2e10}
MACHINE = {"device": "a processor", "gpu": False, "isa": None, "vectors": 512, "versions": {}}


def one_call(runner, seconds):
    runner.wait(runner.call())
    return [1e-3]


def cases(fast, slow):
    return [pytest.param(w, id=w.name, marks=[pytest.mark.slow] * (w in slow)) for w in fast + slow]


@pytest.mark.parametrize(
    "workload",
    cases(
        [
            Matmul(1, 128, 64, "f32w4"),
            InnerProduct(4, (16, 2, 2), 8, "nChw16c", "backward_weights"),
            Copy((2, 20, 3, 3), "nChw16c", "nChw16c", group_size=4),
        ],
        [
            *(Matmul(32, 256, 64, kind) for kind in KINDS),
            Matmul(24, 128, 64, "bf16", epilogue="residual"),
            Matmul(24, 128, 64, "s8s8", epilogue="requantize"),
            Matmul(1, 4096, 4096, "bf16w4", streaming=True, against=("jax-bf16", "dense")),
            *(InnerProduct(4, (16, 2, 2), 8, "nChw16c", direction, "bf16") for direction in parts.DIRECTIONS),
            Copy((32, 128), "ab", "BA16a64b"),
            Mlp(8, 32, "bf16"),
        ],
    ),
)
def test_every_contender_passes_the_check(workload, monkeypatch, request):
    monkeypatch.setattr(timing, "settle", lambda: None)
    modules, _ = suite.load_peers(parts.PEERS if request.node.get_closest_marker("slow") else ["jax", "onednn"])
    row = suite.measure(workload, modules, Referee(rounds=1, clock=one_call))
    assert report.failures(row) == []
    assert targets.best(row, "jdnn") and targets.best(row, "jax")


def test_a_wrong_or_failing_contender_is_reported_and_not_timed():
    w = Matmul(3, 5, 4, "u8s8")
    right = w.src.astype(np.int32) @ w.weights
    builds = {"jax": lambda: Runner(lambda: right), "torch": lambda: Runner(lambda: right + 1), "onednn": lambda: 1 / 0}
    seconds, _, absent = Referee(rounds=1, clock=one_call).measure(w, {name: (w, b) for name, b in builds.items()})
    assert list(seconds) == ["jax"]
    assert "wrong result" in absent["torch"] and "ZeroDivisionError" in absent["onednn"]


def test_a_missing_peer_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "benchmarks.contenders.pytorch", None)
    modules, missing = suite.load_peers(["jax", "torch"])
    assert list(modules) == ["jdnn", "jax"] and list(missing) == ["torch"]


def test_streaming_rotates_through_more_than_the_cache():
    w = Matmul(1, 576, 1536, "f32w4", streaming=True)
    supply = contenders.rotation(w, object(), lambda _: object())
    assert len({next(supply) for _ in range(10_000)}) * w.rotated_nbytes >= machine.rotation_bytes()


def made_up(known, seconds):
    """Results in which every workload has these times."""
    details = {"jdnn": {"implementation": "llvm"}}
    referee = SimpleNamespace(measure=lambda w, entries: (seconds, details, {}))
    modules = {"jdnn": SimpleNamespace(build_times=lambda w: ({"first": 0.3, "again": 0.25}, details))}
    rows = [{"part": name} | suite.measure(w, modules, referee) for name, part in known.items() for w in part.workloads]
    return {"command": "", "machine": MACHINE, "roofline": ROOFLINE, "missing": {}, "rows": rows}


def test_every_target_is_judged_against_each_peers_best_form(tmp_path):
    seconds = {"jdnn": 1e-3, "jax/dot": 6e-2, "jax/sum": 4e-3, "onednn": 1e-3, "onnxruntime": 2e-3, "dense": 1e-3}
    report.write(made_up(parts.cpu_parts(), seconds | {"copy/read": 9e-4}), tmp_path)
    verdicts = {v["target"]: v for v in json.loads((tmp_path / "results.json").read_text())["targets"]}
    assert all(verdict["rows"] for verdict in verdicts.values())
    for target, measured, status in [
        ("1x4096x4096 weight-only against JAX dequantizing", 60, "met"),
        ("... against JAX's fastest form in any type", 4, "missed"),
        ("int4 weights against the best peer", 1, "missed"),
        ("Building a kernel, median ms", 50, "met"),
    ]:
        assert (verdicts[target]["measured"], verdicts[target]["status"]) == (pytest.approx(measured), status)
    assert "4.000 (4.00x)" in (tmp_path / "results.md").read_text(encoding="utf-8")


def test_every_gpu_target_has_workloads():
    results = made_up(parts.gpu_parts(), dict.fromkeys(["jdnn", "jax/unpack", "jax-bf16", "copy"], 1e-3))
    verdicts = targets.judge(results | {"machine": MACHINE | {"gpu": True}})
    assert [verdict["measured"] for verdict in verdicts] == pytest.approx([1] * len(verdicts))


def test_selection(monkeypatch):
    monkeypatch.setattr(machine, "on_gpu", lambda: False)
    assert [w.name for w in suite.select(["w4"], ["bf16 16x576"])["w4"].workloads] == ["bf16w4 16x576x1536"]
    with pytest.raises(ValueError, match=r"--part must be among f32.*got w5"):
        suite.select(["w5"])
    with pytest.raises(ValueError, match="--only must match"):
        suite.select(None, ["no such thing"])


def test_gpu_time_is_the_union_of_the_events_on_streams():
    def line(name, *spans):
        events = (f"events {{ offset_ps: {start}000 duration_ps: {length}000 }}" for start, length in spans)
        return f'lines {{ name: "{name}" {" ".join(events)} }}'

    device = line("Stream #1", (10, 10), (50, 5)) + line("Stream #2", (15, 10)) + line("XLA Ops", (1, 99))
    text = f'planes {{ name: "/device:GPU:0" {device} }} planes {{ name: "/host:CPU" {line("Stream", (1, 99))} }}'
    assert timing.busy_seconds(jax.profiler.ProfileData.from_text_proto(text)) == pytest.approx(20e-9)


@pytest.mark.skipif(machine.on_gpu(), reason="needs a machine whose profiler sees no GPU")
def test_the_device_clock_says_when_it_falls_back_to_the_host():
    runner = Runner(lambda: None)
    with pytest.warns(UserWarning, match="saw no GPU kernel"):
        timing.device_clock(runner, 0)
    assert runner.details == {"clock": "host"}


@pytest.mark.parametrize(
    ("code", "seconds", "outcome"),
    [
        ("print('said')", 60, "passed"),
        ("exit('said')", 60, "failed"),
        ("import time; time.sleep(60)", 0, "out of time"),
    ],
)
def test_a_step_of_the_gpu_command_is_logged_and_bounded(tmp_path, code, seconds, outcome):
    assert gpu.run_step([sys.executable, "-c", code], tmp_path / "log", seconds) == outcome
    assert (tmp_path / "log").read_text().strip() == ("said" if seconds else "")
