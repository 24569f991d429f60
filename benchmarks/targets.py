"""The speed that jdnn aims for, each target as a function of one run's rows."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.parts import ONE_LAYER, scaling_pairs
from benchmarks.timing import peer_of

LIBRARIES = ("jax", "onednn", "torch", "onnxruntime")
DENSE = ("f32", "bf16", "u8s8")


def best(row, *peers):
    """The least time of any form of these peers, or None. A label with its form selects that form alone."""
    return min((t for label, t in row["seconds"].items() if peer_of(label) in peers or label in peers), default=None)


@dataclass(frozen=True)
class Target:
    """`values(rows, ours)` gives a figure for each row that counts, with `ours` the labels that stand for jdnn."""

    text: str
    goal: float
    values: Callable[..., dict[str, float]]
    summary: Callable[..., float] = statistics.geometric_mean
    at_most: bool = False
    chains: bool = False

    def judge(self, rows):
        values = self.values(rows, ("jdnn",))
        verdict = {"target": self.text, "goal": self.goal, "at_most": self.at_most, "rows": len(values)}
        if not values:
            return verdict | {"status": "not measured"}
        measured = self.summary(values.values())
        worst = (max if self.at_most else min)(values, key=values.get)
        met = measured <= self.goal if self.at_most else measured >= self.goal
        verdict |= {"status": "met" if met else "missed", "measured": measured, "worst": [worst, values[worst]]}
        if self.chains:
            verdict["chained"] = self.summary(self.values(rows, ("jdnn", "chained")).values())
        return verdict


def _each(parts, figure, where=lambda row: True):
    def values(rows, ours):
        chosen = [row for row in rows if (not parts or row["part"] in parts) and best(row, *ours) and where(row)]
        return {row["name"]: value for row in chosen if (value := figure(row, best(row, *ours))) is not None}

    return values


def _against(parts, peers, where=lambda row: True):
    return _each(parts, lambda row, ours: best(row, *peers) and best(row, *peers) / ours, where)


def _shape(*shapes):
    return lambda row: (row.get("m"), row.get("k"), row.get("n")) in shapes


def _against_any_jax(rows, ours):
    one_row = [row for row in rows if _shape((1, 4096, 4096))(row) and not row["streaming"]]
    fastest = min(filter(None, (best(row, "jax", "jax-f32") for row in one_row)), default=None)
    return _each(["w8", "w4"], lambda _, ours: fastest and fastest / ours)(one_row, ours)


def _lag(row, ours):
    """How much of its allowance jdnn uses; under 1 it is no more than 5% or 5 microseconds behind."""
    theirs = best(row, "jax")
    return theirs and ours / max(1.05 * theirs, theirs + 5e-6)


def _build_ms(rows, layers):
    built = [row for row in rows if row["part"] == "build" and row["seconds"] and (row["layers"] > 1) == layers]
    built = [row for row in built if row["details"]["jdnn"]["implementation"] != "xla"]
    return {row["name"]: 1e3 * (row["seconds"]["first"] - row["seconds"]["again"]) for row in built}


def _builds_of_layers(rows, ours):
    one = _build_ms(rows, False).get(ONE_LAYER.name, 0)
    return {name: ms / one for name, ms in _build_ms(rows, True).items() if one > 0}


def _growth(figure):
    def values(rows, ours):
        found = {row["name"]: row for row in rows if row["part"] == "scaling" and best(row, "jdnn")}
        pairs = [(found[a.name], found[b.name]) for a, b in scaling_pairs() if {a.name, b.name} <= found.keys()]
        return {large["name"]: figure(large) / figure(small) for small, large in pairs}

    return values


def cpu_targets(roofline, machine):
    training = _shape((16, 4096, 4096), (128, 768, 3072), (1024, 1024, 1024))
    one_row, cube = _shape((1, 4096, 4096)), _shape((1024, 1024, 1024))
    dot = ("jax/dot", "jax/dot-t")
    to_onednn = [
        *((f"Prepacked {kind} against oneDNN", 1.05, _against([kind], ["onednn"])) for kind in DENSE),
        *[("AVX2 against oneDNN with AVX2", 0.95, _against(DENSE, ["onednn"]))] * (machine["vectors"] == 256),
    ]
    long = _against(DENSE, ["onednn"], lambda row: best(row, "jdnn") > 2e-4)
    one, many = (_against(["a8w4"], ["onnxruntime"], f) for f in (lambda r: r["m"] == 1, lambda r: r["m"] >= 16))
    bandwidth = _against(["streaming", "streaming_floats"], ["copy"])
    memory = _growth(lambda row: row["nbytes"] + row["details"]["jdnn"].get("temporary_bytes", 0))
    return [
        Target("f32 and bf16 on three shapes against plain JAX", 1.3, _against(DENSE[:2], ["jax"], training)),
        Target("... the worst of them", 1.0, _against(DENSE[:2], ["jax"], training), min),
        Target("1x4096x4096 weight-only against JAX dequantizing", 50, _against(["w8", "w4"], dot, one_row), min),
        Target("... against JAX's fastest form in any type", 5, _against_any_jax, min),
        Target("u8s8 1024x1024x1024 against plain JAX", 10, _against(["u8s8"], ["jax"], cube)),
        Target("Reorder and shuffle against oneDNN", 1.0, _against(["copy"], ["onednn"])),
        Target("Reorder and shuffle against plain JAX", 1.5, _against(["copy"], ["jax"])),
        *(Target(*target, chains=True) for target in to_onednn),
        Target("The worst product of over 0.2 ms against oneDNN", 0.85, long, min, chains=True),
        Target("Inner product, three passes, against oneDNN", 1.0, _against(["inner_product"], ["onednn"])),
        Target("int4 weights against the best peer", 1.5, _against(["w4"], LIBRARIES)),
        Target("... at M = 1", 2.0, _against(["w4"], LIBRARIES, lambda row: row["m"] == 1)),
        Target("int8 weights against the best peer", 1.3, _against(["w8"], LIBRARIES)),
        Target("int4 weights, int8 activations, against ONNX Runtime at M = 1", 1.0, one, chains=True),
        Target("... from M = 16", 1.5, many, chains=True),
        Target("One row from memory, as a share of read bandwidth", 0.85, bandwidth, chains=True),
        Target("Weight-only at M = 512 against jdnn's dense product", 0.9, _against(["prefill"], ["dense"])),
        *(
            Target(f"MLP gradient in {kind} against plain JAX", goal, _against(["mlp"], ["jax"], _kind(kind)))
            for kind, goal in (("f32", 1.15), ("bf16", 1.4))
        ),
        Target("The worst time over plain JAX's plus 5% or 5 microseconds", 1.0, _each([], _lag), max, True),
        Target("Building a kernel, median ms", 100, lambda rows, _: _build_ms(rows, False), statistics.median, True),
        Target("Build time of 12 equal layers, in kernels", 2, _builds_of_layers, max, True),
        Target("Time at ten times the work (a tenth allowed for noise)", 11, _growth(_own_time), max, True),
        Target("Memory at ten times the work", 10, memory, max, True),
    ]


def _kind(kind):
    return lambda row: row["kind"] == kind


def _own_time(row):
    return best(row, "jdnn")


def gpu_targets(roofline, machine):
    def few_rows(row):
        return row["m"] <= 16

    return [
        Target("bf16 from 2048, three passes, against XLA", 0.95, _against(["bf16"], ["jax"])),
        Target("Fused epilogues against plain JAX", 1.1, _against(["fused"], ["jax"])),
        Target("int8 from 4096 against XLA's bf16", 1.5, _against(["narrow"], ["jax-bf16"], _kind("s8s8"))),
        Target("fp8 from 4096 against XLA's bf16", 1.5, _against(["narrow"], ["jax-bf16"], _kind("fp8"))),
        Target("int4 weights, M up to 16, against XLA's bf16", 2.3, _against(["w4"], ["jax-bf16"], few_rows)),
        Target("int8 weights, M up to 16, against XLA's bf16", 1.6, _against(["w8"], ["jax-bf16"], few_rows)),
        Target("Blocked inner product against unpacking for XLA", 1.2, _against(["inner_product"], ["jax/unpack"])),
        Target("Reorder and shuffle, as a share of a plain copy", 0.85, _against(["copy"], ["copy"])),
    ]


def judge(results):
    targets = gpu_targets if results["machine"]["gpu"] else cpu_targets
    return [target.judge(results["rows"]) for target in targets(results["roofline"], results["machine"])]
