"""The benchmark suite's checks, verdicts and reports. No test depends on a time."""

import json
import re
import sys

import jax
import numpy as np
import pytest

import jdnn
from benchmarks import contenders, gpu, machine, parts, report, roofline, suite, targets, timing
from benchmarks.attention import Attention
from benchmarks.convolutions import Convolution
from benchmarks.language_model import Footprint, LanguageModel, LargeCache, Perplexity
from benchmarks.pooling import Pooling
from benchmarks.referee import Entry, Referee
from benchmarks.sorting import OPERATIONS, Sampling, Sorting
from benchmarks.stages import Failure, Remote, Stage, Turn
from benchmarks.timing import Runner
from benchmarks.workloads import KINDS, Copy, InnerProduct, Matmul, Mlp
from jdnn.kernels.llvm.codegen.arithmetic import ARITHMETICS
from jdnn.kernels.llvm.plan import isa
from jdnn.kernels.llvm.runtime import host
from tests.support import faulty_peer, onednn
from tests.support.programs import on_cpu
from tests.test_examples import folder, quantized_gguf  # noqa: F401

ROOFLINE = {"peaks": {"fma": 1e11, "int8": 8e11}, "read": 2e10, "copy": 2e10, "cache": 2**25}
MACHINE = {"device": "a processor", "gpu": False, "isa": None, "vectors": 512, "vnni": True, "versions": {}}
one_call = faulty_peer.one_call


@pytest.fixture(scope="module")
def stages():
    """Those of all the peers that are installed."""
    with suite.staged(parts.PEERS, one_call) as (stages, _):
        yield stages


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
            *(Matmul(3, 256, 64, kind, against=("bare",)) for kind in ("a8w8", "a8w4")),
            *(InnerProduct(4, (16, 2, 2), 8, "nChw16c", direction, "bf16") for direction in parts.DIRECTIONS),
            Copy((32, 128), "ab", "BA16a64b"),
            Mlp(8, 32, "bf16"),
            *(Convolution("grouped", "g2ic8ih6oc32kh3sh2ph1", 2, to) for to in (*parts.DIRECTIONS, "gradient")),
            *(Pooling("small", kind, "ic8ih9kh3sh2ph1", 2, "gradient") for kind in ("max", "avg_p", "avg_np")),
            *(Sorting(operation, (2, 300)) for operation in OPERATIONS),
            Sampling("top-p by sorting", 300),
            Attention((2, 1, 4, 16), (40, 2)),
            Attention((2, 20, 2, 16), causal=True, kind="bf16", direction="gradient"),
        ],
    ),
)
def test_every_contender_passes_the_check(workload, request):
    if request.node.get_closest_marker("slow"):
        row = suite.measure(workload, request.getfixturevalue("stages"), parts.PEERS, Referee(1, 0))
    else:
        here = {name: Stage(contenders.module_of(name), one_call) for name in ("jdnn", "jax")}
        here |= {} if onednn.unavailable() else {"onednn": Stage(contenders.module_of("onednn"), one_call)}
        row = suite.measure(workload, here, parts.PEERS, Referee(1, 0))
    assert report.failures(row) == []
    assert all(targets.best(row, label) for label in ("jdnn", "jax", *workload.facts.get("against", ())))


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["prefill", "decoding", "sampling"])
def test_a_language_model_runs_on_jdnn_and_on_llama_cpp(stages, folder, tmp_path, phase):  # noqa: F811
    if "llama.cpp" not in stages:
        pytest.skip("needs llama-cpp-python")
    model = LanguageModel(phase, "Q4_K_M", 16, 8, 256, str(folder), str(tmp_path / "a.gguf"))
    row = suite.measure(model, stages, ["llama.cpp"], Referee(1, 0))
    assert report.failures(row) == []
    assert set(row["seconds"]) == {"jdnn", "llama.cpp", "llama.cpp/flash"}


@pytest.mark.slow
def test_a_language_models_capacity_perplexity_and_memory_are_measured(stages, folder, tmp_path):  # noqa: F811
    options = {"capacity": 1024, "source": str(folder), "gguf": str(quantized_gguf(folder, tmp_path)[0])}
    rows = [suite.measure(w(**options), stages, [], Referee(1, 0)) for w in (LargeCache, Perplexity, Footprint)]
    assert [set(row["seconds"]) for row in rows] == [{"jdnn", "small"}, {"jdnn"}, {"jdnn"}], rows
    _, quality, memory = (row["details"]["jdnn"] for row in rows)
    assert quality["perplexity"] == pytest.approx(quality["plain perplexity"], rel=0.03)
    assert memory["cache MB"] == 2 * 2 * 1024 * 32 * 4 / 1e6 and 50 < memory["peak MB"] < 2000


@pytest.mark.parametrize(("phase", "right", "wrong"), [("decoding", 999, 800), ("sampling", 950, 800)])
def test_a_language_models_unlikely_tokens_are_refused(monkeypatch, phase, right, wrong):
    monkeypatch.setattr(LanguageModel, "text", np.arange(4))
    monkeypatch.setattr(LanguageModel, "plain_logits", lambda _, x: np.tile(np.arange(1000.0), (len(x), 1)))
    LanguageModel(phase).check(np.full(9, right))
    with pytest.raises(AssertionError, match="wrong result"):
        LanguageModel(phase).check(np.full(9, wrong))


@pytest.mark.thorough
def test_a_peers_fault_costs_only_its_own_row():
    """The peer is wrong, raises, declines, dies and hangs, each on one workload, and is right in between."""
    ours, peer = Scripted(CALM * 9), Remote(faulty_peer.__name__, one_call, lives=1)

    def absence(fault):
        w = Matmul(fault, 5, 4, "u8s8")
        row = Referee(2, 0).measure(w, [Entry("torch", peer, w), Entry("jdnn", ours, w)])
        assert row["seconds"] == {"jdnn": 1e-3} | ({} if row["absent"] else {"torch": 1e-3})
        return row["absent"].get("torch")

    try:
        assert "wrong result" in absence(faulty_peer.WRONG)
        assert absence(faulty_peer.RAISES) == "FAILED: ZeroDivisionError: as told"
        assert absence(faulty_peer.DECLINES) == "unsupported: as told"
        assert absence(faulty_peer.CRASHES) == "FAILED: its process died of SIGSEGV"
        assert absence(faulty_peer.NONE) is None
        peer.limit = 2
        assert absence(faulty_peer.HANGS) == absence(faulty_peer.NONE) == "FAILED: it hung for 2 s"
    finally:
        peer.close()


@pytest.mark.slow
def test_a_peer_that_does_not_load_says_why():
    with pytest.raises(Failure, match="No module named"):
        Remote("benchmarks.contenders.absent", one_call)


def test_a_missing_peer_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "benchmarks.contenders.plain_copy", None)
    with suite.staged(["jax", "copy"], one_call) as (stages, missing):
        assert list(stages) == ["jdnn", "jax"] and list(missing) == ["copy"]


class Scripted(Remote):
    """A peer whose turns are given: milliseconds, the share that it stalled, and the seconds that others took."""

    def __init__(self, turns):
        self.turns, self.others, self.cpu_seconds = list(turns), 0.0, 0.0

    def _ask(self, method, *args):
        if method != "turn":
            return {"forms": [""], "enter": 1e-3}.get(method)
        milliseconds, stalled, others = self.turns.pop(0)
        self.others += others
        return Turn(milliseconds / 1e3, stalled, {})

    begin = staticmethod(id)


CALM, WAITING, CROWDED = [(1, 0, 0)] * 3, [(8, 0.5, 0)] * 3, [(2, 0, 100)] * 3
UNEVEN = [(1, 0, 0), *[(8, 0, 0)] * 4]


@pytest.mark.parametrize(
    ("turns", "milliseconds", "disturbed"),
    [
        (CALM, 1, ""),
        ([(1, 0, 0), (8, 0.9, 0), (1, 0, 0)], 1, ""),
        (WAITING + CALM, 1, ""),
        (UNEVEN + CROWDED + CALM, 1, ""),
        (WAITING * 3, 8, "onednn stalled"),
        (UNEVEN * 3, 8, "onednn stalled"),
        (CROWDED * 3, 2, "other processes had the cores"),
    ],
)
def test_a_disturbed_row_is_timed_again(monkeypatch, turns, milliseconds, disturbed):
    w, peer = Matmul(1, 5, 4, "u8s8"), Scripted(turns)
    monkeypatch.setattr(machine, "others_seconds", lambda: peer.others)
    monkeypatch.setattr(machine, "on_gpu", lambda: False)
    row = Referee(turn=1e-9).measure(w, [Entry("onednn", peer, w)])
    assert (row["seconds"], row["disturbed"], peer.turns) == ({"onednn": milliseconds / 1e3}, disturbed, [])


def test_only_long_waits_for_a_core_are_stalls():
    before = {"woken often": (1.0, 100), "stalled": (1.0, 100), "ended": (9.0, 1)}
    after = {"woken often": (1.02, 1100), "stalled": (1.008, 102), "new": (9.0, 1)}
    assert machine.longest_stall(before, after) == pytest.approx(0.008)


INSTRUCTIONS = {
    "x86_64": {"fma": "vfmadd", "bf16": "vdpbf16ps", "int16": "vpmaddwd|vpdpwssd", "int8": "vpdpbusd",
               "pairs": "vpmaddubsw", "int4": "vpmaddubsw"},
    "aarch64": {"fma": "fmla", "bf16": "bfmmla", "int16": "smlal", "int8": "sdot|smmla"},
}  # fmt: skip


@pytest.mark.parametrize("target", isa.ALL.values(), ids=isa.ALL)
def test_each_peak_is_a_loop_of_its_instruction_at_the_kernels_width(target):
    module, compiler = roofline.loops(target)
    assembly, register = compiler.emit_assembly(module), {4: r"v\d", 8: "%ymm", 16: "%zmm"}[target.lanes]
    for name in roofline.multiply_adds(target):
        _, loop = re.search(rf"^peak_{name}:.*?^(\.LBB\w+):(.*?)\1", assembly, re.DOTALL | re.MULTILINE).groups()
        found = re.findall(rf"(?:{INSTRUCTIONS[target.arch][name]})\S*\s+{register}", loop)
        assert len(found) == target.registers * 3 // 4, loop
        assert not re.search(r"\(%r|\[", loop), "it touches memory"


def test_every_arithmetic_of_the_generator_has_a_peak():
    measured = {name for target in isa.ALL.values() for name in roofline.multiply_adds(target)}
    assert measured == {arithmetic.name for arithmetic in ARITHMETICS}


@on_cpu
@pytest.mark.parametrize(
    ("name", "arithmetics"),
    [
        ("avx2", {"f32": "fma", "bf16": "fma", "u8s8": "int16"}),
        ("avx512_bf16", {"f32": "fma", "bf16": "bf16", "u8s8": "int8"}),
        ("avx512_amx", {"f32": "fma", "bf16": None, "u8s8": None}),
    ],
)
def test_a_row_is_held_to_the_arithmetic_of_its_kernel(name, arithmetics):
    if not host.runnable():
        pytest.skip("this CPU gets no kernels")
    with host.using(name if name in host.runnable() else f"{name}_model"):
        for kind, arithmetic in arithmetics.items():
            x, w = (jax.ShapeDtypeStruct((256, 256), dtype) for dtype in KINDS[kind][:2])
            decisions = jdnn.explain(jdnn.matmul, x, jax.eval_shape(jdnn.prepack, w))
            assert roofline.arithmetics(decisions, kind) == [arithmetic]


@pytest.mark.parametrize(
    ("workload", "arithmetics", "seconds"),
    [
        (Matmul(1000, 1000, 1000, "f32"), ["fma"], 2e9 / 1e11),
        (Matmul(1000, 1000, 1000, "u8s8"), ["int8"], 2e9 / 8e11),
        (Matmul(1000, 1000, 1000, "u8s8"), [None], None),
        (Matmul(1, 1000, 1000, "f32"), ["fma"], 2e6 / 1e11),
        (Matmul(1, 1000, 1000, "f32", streaming=True), ["fma"], 4.008e6 / 2e10),
        (Copy((1024, 1024), "ab", "ba"), [], None),
        (Copy((4096, 4096), "ab", "ba"), [], (2**27 - 2**25) / 2e10),
    ],
)
def test_the_roofline_counts_memory_only_for_what_the_cache_cannot_hold(workload, arithmetics, seconds):
    assert roofline.least_seconds(workload.facts | {"seconds": {}}, arithmetics, ROOFLINE) == pytest.approx(seconds)


def test_streaming_rotates_through_more_than_the_cache():
    w = Matmul(1, 576, 1536, "f32w4", streaming=True)
    supply = contenders.rotation(w, object(), lambda _: object())
    assert len({next(supply) for _ in range(10_000)}) * w.rotated_nbytes >= machine.rotation_bytes()


def made_up(known, seconds):
    """Results in which every workload has these times."""
    details = {"implementation": "llvm", "temporary_bytes": 0, "cosine": 0.995, "error": 0.1}
    details |= {"peak MB": 900.0, "file MB": 200.0, "cache MB": 150.0, "perplexity": 10.1, "plain perplexity": 10.0}
    row = {"seconds": seconds, "details": dict.fromkeys(["jdnn", *seconds], details), "absent": {}, "disturbed": ""}
    build = {"seconds": {"first": 0.3, "again": 0.25}}
    rows = [
        {"part": name} | w.facts | row | (build if name == "build" else {})
        for name, part in known.items()
        for w in part.workloads
    ]
    return {"command": "", "machine": MACHINE, "roofline": ROOFLINE, "missing": {}, "rows": rows}


def test_disturbed_rows_count_towards_no_verdict():
    results = made_up({"f32": parts.cpu_parts()["f32"]}, {"jdnn": 1e-3, "onednn": 1e-3})
    count = len(results["rows"])
    stalled = {"seconds": {"jdnn": 1e-3, "onednn": 8e-3}, "disturbed": "onednn stalled"}
    for disturbed, expected in ((count - 2, ("missed", 1, 2)), (count, ("disturbed", 8, count))):
        results["rows"][:disturbed] = [row | stalled for row in results["rows"][:disturbed]]
        verdict = next(v for v in targets.judge(results) if v["name"] == "f32")
        assert (verdict["status"], round(verdict["measured"], 6), verdict["rows"]) == expected
        assert f"{disturbed} rows were disturbed" in report.summary(results)


def test_every_target_is_judged_against_each_peers_best_form(tmp_path):
    seconds = {"jdnn": 1e-3, "jax/dot": 6e-2, "jax/sum": 4e-3, "onednn": 1e-3, "onnxruntime": 2e-3, "dense": 1e-3}
    seconds |= {"torch/eager": 5e-3, "small": 8e-4, "cold": 1e-2, "untouched": 8e-4}
    report.write(made_up(parts.cpu_parts(), seconds | {"copy/read": 8e-4, "bare": 8e-4, "llama.cpp": 1.6e-3}), tmp_path)
    verdicts = {v["target"]: v for v in json.loads((tmp_path / "results.json").read_text())["targets"]}
    assert all(verdict["rows"] for verdict in verdicts.values())
    for target, measured, status in [
        ("1x4096x4096 weight-only against JAX dequantizing", 60, "met"),
        ("... against JAX's fastest form in any type", 4, "missed"),
        ("int4 weights against the best peer", 1, "missed"),
        ("int8 activations, quantized inside, over the bare integer product's time", 1.25, "missed"),
        ("... with int8 activations", 0.8, "missed"),
        ("... after 1,500 tokens", 1.6, "met"),
        ("... prefill of 512 tokens", 1.6, "missed"),
        ("Its peak memory beyond the file and the cache, MB", 550, "met"),
        ("Its time in a cache of 8,192, over that in one of 64", 1.25, "missed"),
        ("Its perplexity, over plain JAX's on the dequantized weights", 1.01, "met"),
        ("Building a kernel, median ms", 50, "met"),
        ("MiniLM in f32 against the better of ONNX Runtime and PyTorch", 2, "met"),
        ("... the cosine of its embeddings to f32's", 0.995, "met"),
        ("ragged_dot over the longer of a dense product and reading the experts used", 1, "met"),
        ("A first call with warm caches, over one with cold ones", 0.1, "met"),
        ("Tracing and rewriting, over the untouched trace: the worst model", 1.25, "met"),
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
    backward = suite.select(aims=["backward_data"])
    assert [(name, part.peers) for name, part in backward.items()] == [("inner_product", ("onednn",))]
    assert {w.direction for w in backward["inner_product"].workloads} == {"backward_data"}
    with pytest.raises(ValueError, match=r"--target must be among f32.*got fast"):
        suite.select(aims=["fast"])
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


@pytest.mark.thorough
def test_a_familys_step_is_checked_and_measured():
    from benchmarks import families
    from benchmarks.models.families import mlp

    figures = families.measure(*families.checked(mlp(32, 8)), rounds=1)
    assert figures.keys() == {"ms", "Plain JAX", "Memory", "Page faults"} and figures["Plain JAX"] > 0
