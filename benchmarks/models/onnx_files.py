"""ONNX files of the pretrained models, exported from PyTorch and tuned by ONNX Runtime's tools, in the user's cache."""

from __future__ import annotations

import hashlib
import tempfile
import warnings
from pathlib import Path

import onnx
import onnxruntime
import platformdirs

_FUSIONS = {"minilm": "bert", "vit": "vit", "whisper": "bart"}
"""Each transformer's `model_type` for `onnxruntime.transformers`."""


def forms(w):
    """Its own graph optimizations alone, or after the tool that fuses attention and normalization."""
    return ("exported", "fused") if w.model in _FUSIONS else ("exported",)


def input_names(w):
    return ["input_ids", "attention_mask"] if w.model == "minilm" else ["x"]


def path_of(w, form):
    path = _cached(w, "exported", lambda target: _export(w, target))
    if form == "fused":
        path = _cached(w, "fused", lambda target: _fuse(w, path, target))
    return path if w.kind == "f32" else _cached(w, f"{form}-int8", lambda target: _quantize(path, target))


def _cached(w, name, make):
    """The name holds the model's revision, the runtime's version and the code that makes the file."""
    sources = (Path(__file__).with_name(name).read_text() for name in ("onnx_files.py", "torch_networks.py"))
    key = hashlib.sha256(" ".join([w.folder.name, onnxruntime.__version__, *sources]).encode()).hexdigest()[:12]
    path = platformdirs.user_cache_path("jdnn") / "benchmarks" / f"{w.model}-{name}-{key}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder, warnings.catch_warnings(action="ignore"):
            make(partial := Path(folder, path.name))
            partial.replace(path)
    return path


def _export(w, target):
    """With attention written out and by the TorchScript exporter, which gives the graphs that the fusions know."""
    import torch

    from benchmarks.models import torch_networks

    axes = {name: {0: "batch", 1: "length"} if w.model == "minilm" else {0: "batch"} for name in input_names(w)}
    model, inputs = torch_networks.Pretrained(w, "eager"), tuple(torch.from_numpy(x[:1]) for x in w.inputs)
    torch.onnx.export(model, inputs, target, input_names=list(axes), dynamic_axes=axes, opset_version=17, dynamo=False)


def _fuse(w, source, target):
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(str(source), _FUSIONS[w.model], opt_level=0).save_model_to_file(str(target))


def _quantize(source, target):
    """A scale for each output channel, as jdnn has. The embedding tables stay in float32, as jdnn's do."""
    from onnxruntime.quantization import quantize_dynamic

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT, "MatMulConstBOnly": True}
    quantize_dynamic(source, target, ["MatMul", "Attention"], per_channel=True, extra_options=options)
