"""The speed that jdnn aims for, each target as a function of one run's rows."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from benchmarks import attention
from benchmarks.parts import ONE_LAYER, scaling_pairs
from benchmarks.timing import peer_of

LIBRARIES = ("jax", "onednn", "torch", "onnxruntime")
DENSE = ("f32", "bf16", "u8s8")


def best(row, *peers):
    """The least time of any form of these peers, or None. A label with its form selects that form alone."""
    return min((t for label, t in row["seconds"].items() if peer_of(label) in peers or label in peers), default=None)


@dataclass(frozen=True)
class Figures:
    """Where a target's figures come from.

    Attributes:
        parts: The parts that have its rows; all, if there are none.
        peers: The labels that it needs beside jdnn's.
        of: Takes its rows and the labels that stand for jdnn, and gives figures by row name.
        where: Picks its rows, by what is known before they are measured.
    """

    parts: Sequence[str]
    peers: Sequence[str]
    of: Callable[..., dict[str, float]]
    where: Callable[[dict], bool] = lambda row: True

    def takes(self, row):
        return (not self.parts or row["part"] in self.parts) and self.where(row)


@dataclass(frozen=True)
class Target:
    """`name` is for ``--target``, and related targets share one. With `chains`, "chained" gives a second figure."""

    name: str
    text: str
    goal: float
    figures: Figures
    summary: Callable[..., float] = statistics.geometric_mean
    at_most: bool = False
    chains: bool = False

    def judge(self, rows):
        """Disturbed rows do not count. Where there are no others they give a figure, but no verdict."""
        own = list(filter(self.figures.takes, rows))
        calm = [row for row in own if not row["disturbed"]]
        rows = calm if self.figures.of(calm, ("jdnn",)) else own
        values = self.figures.of(rows, ("jdnn",))
        verdict = {"target": self.text, "name": self.name, "goal": self.goal, "at_most": self.at_most}
        if not values:
            return verdict | {"rows": 0, "status": "not measured"}
        measured = self.summary(values.values())
        worst = (max if self.at_most else min)(values, key=values.get)
        met = measured <= self.goal if self.at_most else measured >= self.goal
        status = "disturbed" if rows is own else "met" if met else "missed"
        verdict |= {"rows": len(values), "status": status, "measured": measured, "worst": [worst, values[worst]]}
        if self.chains:
            verdict["chained"] = self.summary(self.figures.of(rows, ("jdnn", "chained")).values())
        return verdict


def each(figure):
    """``figure(row, jdnn's time)``, for each row on which it is not None."""

    def of(rows, ours):
        pairs = ((row, best(row, *ours)) for row in rows)
        return {row["name"]: value for row, own in pairs if own and (value := figure(row, own)) is not None}

    return of


def against(parts, peers, where=lambda row: True, longer_than=0.0):
    """The best time of the `peers` over jdnn's."""

    def ratio(row, ours):
        theirs = best(row, *peers)
        return theirs / ours if theirs and (best(row, "jdnn") or ours) > longer_than else None

    return Figures(parts, peers, each(ratio), where)


def _has(**facts):
    return lambda row: all(row.get(name) == value for name, value in facts.items())


def _shape(*shapes):
    return lambda row: (row.get("m"), row.get("k"), row.get("n")) in shapes


def _large_weights(*kinds):
    return lambda row: row["kind"] in kinds and row["k"] * row["n"] >= 4096**2


def _against_any_jax(rows, ours):
    fastest = min(filter(None, (best(row, "jax", "jax-f32") for row in rows)), default=None)
    return each(lambda _, ours: fastest and fastest / ours)(rows, ours)


def _lag(row, ours):
    """How much of its allowance jdnn uses; under 1 it is no more than 5% or 5 microseconds behind."""
    theirs = best(row, "jax")
    return theirs and ours / max(1.05 * theirs, theirs + 5e-6)


def _over_bare(row, ours):
    return best(row, "bare") and ours / best(row, "bare")


def _build_ms(rows, ours, layers=False):
    built = [row for row in rows if row["seconds"] and (row["layers"] > 1) == layers]
    built = [row for row in built if row["details"]["jdnn"]["implementation"] != "xla"]
    return {row["name"]: 1e3 * (row["seconds"]["first"] - row["seconds"]["again"]) for row in built}


def _builds_of_layers(rows, ours):
    one = _build_ms(rows, ours).get(ONE_LAYER.name, 0)
    return {name: ms / one for name, ms in _build_ms(rows, ours, layers=True).items() if one > 0}


def _growth(figure):
    def of(rows, ours):
        found = {row["name"]: row for row in rows if best(row, "jdnn")}
        pairs = [(found[a.name], found[b.name]) for a, b in scaling_pairs() if {a.name, b.name} <= found.keys()]
        return {large["name"]: figure(large) / figure(small) for small, large in pairs}

    return Figures(["scaling"], (), of)


def _narrow_targets():
    """Quantized weights and activations."""
    one_row, dot, weight_only = _shape((1, 4096, 4096)), ("jax/dot", "jax/dot-t"), ["w8", "w4"]
    streams = ["streaming", "streaming_a8"]
    many_rows = against(["a8w4"], ["onnxruntime"], lambda row: row["m"] >= 16)
    floats, integers = (against(streams, ["copy"], _large_weights(f"{x}w8", f"{x}w4")) for x in ("f32", "a8"))
    return [
        Target("quantizing", "int8 activations, quantized inside, over the bare integer product's time", 1.15,
               Figures(["quantizing"], (), each(_over_bare)), at_most=True),
        Target("a8w4", "int4 weights, int8 activations, against ONNX Runtime at M = 1", 1.2,
               against(["a8w4"], ["onnxruntime"], _has(m=1)), chains=True),
        Target("a8w4", "... from M = 16", 1.6, many_rows, chains=True),
        Target("gemv", "One row from memory, int4 and int8 from 4096x4096, as a share of a plain read", 0.9, floats,
               chains=True),
        Target("gemv", "... with int8 activations", 0.9, integers, chains=True),
        Target("bandwidth", "One row from memory, in every type and size, as a share of a plain read", 0.85,
               against([*streams, "streaming_floats"], ["copy"]), chains=True),
        Target("w4", "int4 weights against the best peer", 1.5, against(["w4"], LIBRARIES)),
        Target("w4", "... at M = 1", 2.0, against(["w4"], LIBRARIES, _has(m=1))),
        Target("w8", "int8 weights against the best peer", 1.3, against(["w8"], LIBRARIES)),
        Target("dequantizing", "1x4096x4096 weight-only against JAX dequantizing", 50,
               against(weight_only, dot, one_row), min),
        Target("dequantizing", "... against JAX's fastest form in any type", 5,
               Figures(weight_only, ["jax"], _against_any_jax, one_row), min),
        Target("prefill", "Weight-only at M = 512 against jdnn's dense product", 0.9, against(["prefill"], ["dense"])),
    ]  # fmt: skip


def of_details(figure, where):
    """``figure(jdnn's details)``, for those rows of the language model."""
    return Figures(["model"], (), each(lambda row, _: figure(row["details"]["jdnn"])), where)


def _language_targets(machine):
    """Each is the worse of the two files."""

    def ahead(text, goal, **facts):
        return Target("llama", text, goal, against(["model"], ["llama.cpp"], _has(**facts)), min)

    def over_small(row, ours):
        return best(row, "small") and ours / best(row, "small")

    memory = of_details(lambda x: x["peak MB"] - x["file MB"] - x["cache MB"], _has(phase="memory"))
    perplexity = of_details(lambda x: x["perplexity"] / x["plain perplexity"], _has(phase="perplexity"))
    return [
        ahead("`generate` against llama.cpp: greedy, from an empty cache", 1.3, phase="decoding", prompt=1),
        ahead("... after 1,500 tokens", 1.3, phase="decoding", prompt=1500),
        ahead("... with top-k and top-p", 1.2, phase="sampling"),
        ahead("... prefill of 512 tokens", 2.5 if machine["vnni"] else 1.5, phase="prefill"),
        Target("llama", "Its peak memory beyond the file and the cache, MB", 600, memory, max, True),
        Target("llama", "Its time in a cache of 8,192, over that in one of 64", 1.1,
               Figures(["model"], (), each(over_small), _has(phase="capacity")), max, True),
        Target("llama", "Its perplexity, over plain JAX's on the dequantized weights", 1.03, perplexity, max, True),
    ]  # fmt: skip


def _dense_targets():
    training = against(DENSE[:2], ["jax"], _shape((16, 4096, 4096), (128, 768, 3072), (1024, 1024, 1024)))
    large = against(["u8s8", "s8s8"], ["jax"], lambda row: row["flops"] > 2e9 and row["m"] > 32)
    return [
        *(
            Target(kind, f"Prepacked {kind} against oneDNN", 1.1, against([kind], ["onednn"]), chains=True)
            for kind in DENSE
        ),
        Target("onednn", "The worst product of over 0.2 ms against oneDNN", 0.85,
               against(DENSE, ["onednn"], longer_than=2e-4), min, chains=True),
        Target("jax", "f32 and bf16 on three shapes against plain JAX", 1.3, training),
        Target("jax", "... the worst of them", 1.0, training, min),
        Target("int8", "The worst large int8 product against plain JAX", 1.0, large, min),
        Target("inner_product", "Inner product, three passes, against oneDNN", 1.0,
               against(["inner_product"], ["onednn"])),
        Target("backward_data", "... backward data", 1.1,
               against(["inner_product"], ["onednn"], _has(direction="backward_data"))),
        Target("mlp", "The worst MLP gradient in f32 against plain JAX", 1.25,
               against(["mlp"], ["jax"], _has(kind="f32")), min),
        Target("mlp", "MLP gradient in bf16 against plain JAX", 1.4, against(["mlp"], ["jax"], _has(kind="bf16"))),
    ]  # fmt: skip


def _convolution_targets():
    def forward(kind):
        return against(["convolution"], ["onednn"], _has(kind=kind))

    return [
        *(Target("convolution", f"Convolution in {kind} against oneDNN", 1.05, forward(kind)) for kind in DENSE),
        Target("convolution", "... the worst layer", 0.8, against(["convolution"], ["onednn"]), min),
        Target("convolution_backward", "Convolution, both backward passes, against oneDNN", 1.0,
               against(["convolution_backward"], ["onednn"])),
        Target("convolution_gradient", "Convolution and its gradients from plain arrays, against PyTorch", 1.1,
               against(["convolution_gradient"], ["torch"])),
        Target("depthwise", "Depthwise convolution and its gradients against plain JAX", 20,
               against(["depthwise"], ["jax"])),
        Target("pooling", "Pooling and its gradient against PyTorch", 1.0, against(["pooling"], ["torch"])),
    ]  # fmt: skip


def _attention_targets(machine):
    def counts(row):
        return row["kind"] == "f32" or machine.get("bf16", False)

    def growth(rows, ours):
        held = {
            row["name"]: row["nbytes"] + row["details"]["jdnn"]["temporary_bytes"] for row in rows if best(row, "jdnn")
        }
        short, long = attention.SHORT.name, attention.LONG.name
        return {long: held[long] / held[short]} if {short, long} <= held.keys() else {}

    forward = against(["attention"], ["torch"], counts)
    return [
        Target("attention", "Attention against PyTorch: f32, and bf16 where the CPU has it", 1.25, forward),
        Target("attention", "... the worst shape", 1.0, forward, min),
        Target("attention", "... with its gradients", 1.0, against(["attention_gradient"], ["torch"], counts)),
        Target("attention", "Attention's memory at ten times the length", 10,
               Figures(["attention_memory"], (), growth), max, True),
    ]  # fmt: skip


def _experts_targets():
    def over_bound(row, ours):
        return ours / max(best(row, "dense"), best(row, "copy")) if best(row, "dense") and best(row, "copy") else None

    ragged, mapped = (Figures([part], ["copy"], each(over_bound)) for part in ("experts", "experts_vmap"))
    return [
        Target("experts", "ragged_dot over the longer of a dense product and reading the experts used", 1.25, ragged,
               at_most=True),
        Target("experts_vmap", "vmap over experts, likewise", 2, mapped, at_most=True),
    ]  # fmt: skip


def _model_targets():
    """Each is its worst row. Plain JAX runs beside the peer that counts."""

    def of_model(part, model, *peers):
        return replace(against([part], peers, _has(model=model)), peers=(*peers, "jax"))

    def cosine(row, _):
        return row["details"].get("jdnn", {}).get("cosine")

    def over(part, label):
        return Figures([part], (), each(lambda row, ours: best(row, label) and ours / best(row, label)))

    others = against(["pretrained"], ["torch", "onnxruntime"], lambda row: row["model"] != "minilm")
    worst = [
        ("minilm_int8", "MiniLM in int8 against ONNX Runtime's dynamic int8", 1.2,
         of_model("pretrained_int8", "minilm", "onnxruntime")),
        ("minilm_int8", "... the cosine of its embeddings to f32's", 0.99,
         Figures(["pretrained_int8"], (), each(cosine))),
        ("minilm", "MiniLM in f32 against the better of ONNX Runtime and PyTorch", 1.15,
         of_model("pretrained", "minilm", "onnxruntime", "torch")),
        ("resnet", "ResNet-50 against PyTorch, channels last", 1.25, of_model("pretrained", "resnet", "torch/eager")),
        ("vit", "ViT against PyTorch", 1.15, of_model("pretrained", "vit", "torch")),
        ("whisper", "Whisper's encoder against PyTorch", 1.15, of_model("pretrained", "whisper", "torch")),
        ("runtimes", "Those three against the best of PyTorch, TorchScript and ONNX Runtime", 1.0, others),
        ("train_transformer", "A training step of a transformer against PyTorch", 1.15,
         of_model("training", "transformer", "torch")),
        ("train_mobilenet", "A training step of a MobileNet against PyTorch", 1.15,
         of_model("training", "mobilenet", "torch")),
        ("lora", "A LoRA step on int4 weights against plain JAX in f32", 1.2, against(["lora"], ["jax"])),
        ("floats", "Every framework's model in floats, against itself untouched", round(1 / 1.05, 3),
         against(["floats"], ["jax"])),
    ]  # fmt: skip
    runtimes = []
    for kind, mean, least in (("f32", 1.3, 1.1), ("int8", 1.25, 1.05)):
        ratios = against(["inference"], ["openvino", "onnxruntime"], _has(kind=kind))
        runtimes.append(Target("inference", f"Six models in {kind} against OpenVINO or ONNX Runtime", mean, ratios))
        runtimes.append(Target("inference", f"... the worst in {kind}", least, ratios, min))
    warm, tracing = over("first_call", "cold"), over("tracing", "untouched")
    return [
        *(Target(*fields, summary=min) for fields in worst),
        *runtimes,
        Target("first_call", "A first call with warm caches, over one with cold ones", 0.2, warm, at_most=True),
        Target("tracing", "Tracing and rewriting, over the untouched trace: the worst model", 2, tracing, max, True),
    ]


def cpu_targets(machine):
    seconds = _growth(lambda row: best(row, "jdnn"))
    memory = _growth(lambda row: row["nbytes"] + row["details"]["jdnn"].get("temporary_bytes", 0))
    return [
        *_dense_targets(),
        *_attention_targets(machine),
        *_narrow_targets(),
        *_language_targets(machine),
        *_convolution_targets(),
        *_experts_targets(),
        *_model_targets(),
        Target("copy", "Reorder and shuffle against oneDNN", 1.0, against(["copy"], ["onednn"])),
        Target("copy", "Reorder and shuffle against plain JAX", 1.5, against(["copy"], ["jax"])),
        Target("lag", "The worst time over plain JAX's plus 5% or 5 microseconds", 1.0,
               Figures((), ["jax"], each(_lag)), max, True),
        Target("build", "Building a kernel, median ms", 100,
               Figures(["build"], (), _build_ms), statistics.median, True),
        Target("build", "Build time of 12 equal layers, in kernels", 2,
               Figures(["build"], (), _builds_of_layers), max, True),
        Target("scaling", "Time at ten times the work (a tenth allowed for noise)", 11, seconds, max, True),
        Target("scaling", "Memory at ten times the work", 10, memory, max, True),
    ]  # fmt: skip


def gpu_targets(machine):
    def to_bf16(part, where):
        return against([part], ["jax-bf16"], where)

    return [
        Target("bf16", "bf16 from 2048, three passes, against XLA", 0.95, against(["bf16"], ["jax"])),
        Target("fused", "Fused epilogues against plain JAX", 1.1, against(["fused"], ["jax"])),
        Target("narrow", "int8 from 4096 against XLA's bf16", 1.5, to_bf16("narrow", _has(kind="s8s8"))),
        Target("narrow", "fp8 from 4096 against XLA's bf16", 1.5, to_bf16("narrow", _has(kind="fp8"))),
        Target("w4", "int4 weights, M up to 16, against XLA's bf16", 2.3, to_bf16("w4", lambda row: row["m"] <= 16)),
        Target("w8", "int8 weights, M up to 16, against XLA's bf16", 1.6, to_bf16("w8", lambda row: row["m"] <= 16)),
        Target("inner_product", "Blocked inner product against unpacking for XLA", 1.2,
               against(["inner_product"], ["jax/unpack"])),
        Target("copy", "Reorder and shuffle, as a share of a plain copy", 0.85, against(["copy"], ["copy"])),
    ]  # fmt: skip


def of(machine):
    return (gpu_targets if machine["gpu"] else cpu_targets)(machine)


def judge(results):
    return [target.judge(results["rows"]) for target in of(results["machine"])]
