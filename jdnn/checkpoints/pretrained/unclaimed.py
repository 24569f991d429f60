"""Which tensors that no reader has claimed may come back as arrays. Codes and their scales must not pass for values."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jdnn.checkpoints.pretrained.sources import blaming
from jdnn.core.dtypes import DType
from jdnn.layouts import Shape

_OF_ACTIVATIONS = re.compile(
    r"(^|_)(input|output|act|activation)_(global_)?(scale(_ub)?|zero_point)$|^(q|k|v|kv|prob)_(scale|zero_point)$"
)
"""The static quantization of activations or of the KV cache. The weights' values do not depend on it."""
_INDICES_OR_MASK = re.compile(r"(_ids|_index|tid2eid|d2t|t2d|causal_mask|attn_mask)(\.weight)?$|att(n|ention)\.bias$")
_ALWAYS_QUANTIZED = re.compile(r"\.(qweight|weight_packed|weight_scale(_inv)?|absmax|SCB|bitmask)$")
"""These show that a model is quantized, even if no setting says so."""
_OF_WEIGHTS = re.compile(
    r"(^|_)(q?scales|q?zeros|zero_points?|g_idx|absmax|codebooks?|quant|scale_inv|global_scale)(_|$)"
    r"|^weight_(?!(g|v|u|orig|[ih][hr]_l\d+\w*|[ih]h)$)|scale_weight|^biases$"
)
"""What belongs to quantized weights, wherever it stands. Weight norms and recurrent layers have ``weight_*`` too."""
_SCALE = re.compile(r"scale|zero|offset", re.IGNORECASE)
"""What belongs to them if it stands beside a matrix. Elsewhere it may be a norm's gain or a layer scale."""
_AWQ_DIVISOR = re.compile(r"\.(act|act_fn|activation|activation_fn|gelu_impl)\.scales$")
"""AutoAWQ gives some activation functions a divisor. That is a parameter of the model, as a norm's gain is."""
_GEMMA_4_ROUTER = (".ffn_gate_inp.scale", ".ffn_down_exps.scale")
"""Parameters of the model too, which llama.cpp names as if they were scales of weights."""


class Unclaimed(NamedTuple):
    name: str
    path: Path
    dtype: DType
    shape: Shape


def check_safetensors(tensors: Collection[Unclaimed], quantized: Collection[str], method: str | None) -> None:
    """Raises for one of `tensors` that could be codes or scales. `quantized` names the matrices that were read.

    Where nothing says that a model is quantized, integers and 8-bit floats are values unless a scale is beside them.
    """
    tensors = [t for t in tensors if not (method == "awq" and _AWQ_DIVISOR.search(t.name) and len(t.shape) == 1)]
    matrices = {t.name for t in tensors if len(t.shape) > 1 and (method or quantized or _holds_codes(t))}
    verdict = (
        f"is no part of a {method} layer that jdnn reads"
        if method
        else "needs the settings in config.json that describe it: there are none beside it"
    )
    for t in tensors:
        if _ALWAYS_QUANTIZED.search(t.name) or (t.name.endswith(".weight") and t.dtype == "uint32"):
            _refuse(t, "it belongs to quantized weights", verdict)
    for t in tensors:
        if why := _as_companion(t, matrices, quantized) or (_by_itself(t) if method or quantized else None):
            _refuse(t, why, verdict)


def check_gguf(tensors: Collection[Unclaimed], quantized: Collection[str], architecture: str | None) -> None:
    """The same for GGUF. It has types for codes, so only weights are in doubt for being integers."""
    matrices = {t.name for t in tensors if len(t.shape) > 1}
    for t in tensors:
        if architecture == "gemma4" and t.name.endswith(_GEMMA_4_ROUTER):
            continue
        is_weight = t.name in matrices and t.name.endswith(".weight")
        if why := _as_companion(t, matrices, quantized) or (_by_itself(t) if quantized and is_weight else None):
            _refuse(t, why, "is no part of a ggml type that jdnn reads")


def _refuse(t: Unclaimed, why: str, verdict: str) -> None:
    with blaming(t.path, t.name):
        raise ValueError(f"{why}, and {verdict}")


def _as_companion(t: Unclaimed, matrices: Collection[str], quantized: Collection[str]) -> str | None:
    """Why `t` could change the values of one of the other `matrices`, or of a `quantized` one."""
    module, _, leaf = t.name.rpartition(".")
    if _OF_ACTIVATIONS.search(leaf):
        return None
    for owner in _owners(t.name):
        rest = t.name.removeprefix(owner.removesuffix(".weight"))
        if (owner in matrices or owner in quantized) and _SCALE.search(rest):
            return f"it could be scales or zero points of {owner!r}"
        if owner in quantized and owner in (module, f"{module}.weight") and not leaf.endswith("bias"):
            return f"it could change the values of {owner!r}"
    return None


def _by_itself(t: Unclaimed) -> str | None:
    """Why `t` could be codes or scales, in a model that has some."""
    leaf = t.name.rpartition(".")[2]
    if _OF_ACTIVATIONS.search(leaf):
        return None
    if _holds_codes(t):
        return f"it could be codes, as it is {t.dtype}{list(t.shape)}"
    return "it could be scales or zero points" if _OF_WEIGHTS.search(leaf) else None


def _holds_codes(t: Unclaimed) -> bool:
    """Narrow floats and integers, but for single numbers, indices and masks. int64 is for indices, unless a weight."""
    if t.dtype.kind in "iu" and t.dtype.itemsize == 8:
        return t.name.endswith(".weight") and not _INDICES_OR_MASK.search(t.name)
    is_narrow = t.dtype.kind in "iu" or (t.dtype.itemsize == 1 and t.dtype.kind != "b")
    return is_narrow and (math.prod(t.shape) > 1 or len(t.shape) > 1) and not _INDICES_OR_MASK.search(t.name)


def _owners(name: str) -> list[str]:
    """The names of the matrices that `name` could belong to: ``a.weight`` or ``a.b`` for ``a.b_scale``."""
    module = name.rpartition(".")[0]
    stems = [name[: cut.start()] for cut in re.finditer(r"[._]", name) if cut.start() >= len(module)]
    return [owner for stem in stems for owner in (stem, f"{stem}.weight") if owner != name]
