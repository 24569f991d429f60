"""Sorts the tensors of a safetensors model into quantized matrices and the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jdnn.checkpoints.pretrained import methods, settings, shards
from jdnn.checkpoints.pretrained.layers import Layer, Reader
from jdnn.checkpoints.pretrained.locating import Model
from jdnn.checkpoints.pretrained.sources import Source, blaming


class _Scheme(NamedTuple):
    """A layer is quantized so if it has a tensor whose name ends in one of the `marks`."""

    marks: tuple[str, ...]
    reader: Callable[[Layer], Reader]


_SELF_DESCRIBING = (
    _Scheme((".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4"), methods.bitsandbytes),
    _Scheme(("_blocks", ".blocks"), methods.gpt_oss),
)
_SCHEMES = {
    "gptq": _Scheme((".qweight",), methods.gptq),
    "awq": _Scheme((".qweight",), methods.awq),
    "compressed-tensors": _Scheme((".weight_packed", ".weight_scale"), methods.compressed_tensors),
    "fp8": _Scheme((".weight_scale_inv", ".weight_scale"), methods.fp8),
    "mlx": _Scheme((".scales",), methods.mlx),
    "bitsandbytes": _SELF_DESCRIBING[0],
    "mxfp4": _SELF_DESCRIBING[1],
}
_NEVER_PLAIN = (
    ".qweight",
    ".weight_packed",
    ".weight_scale",
    ".weight_scale_inv",
    ".weight.absmax",
    ".SCB",
    ".bitmask",
)
"""Such a tensor shows that its layer's weights are codes, which must not be handed out as if they were values."""


def sources(model: Model) -> list[Source]:
    tensors, given = shards.tensors(model), settings.read(model.folder)
    with blaming(model.paths[0]):
        if (method := given.method) not in (None, *_SCHEMES):
            raise ValueError(f"quant_method in {given.file} must be one of {', '.join(_SCHEMES)}, got {method!r:.80}")
    found, used = {}, set()
    for scheme in (*_SELF_DESCRIBING, *([_SCHEMES[method]] if method else [])):
        for name, prefix in _marked(tensors, scheme):
            if name not in used:
                layer, weight = Layer(prefix, tensors, given), f"{prefix}.weight"
                with blaming(tensors[name].path, name):
                    read = scheme.reader(layer)
                    if weight in tensors and weight not in layer.used:
                        raise ValueError(f"its layer must have no other weights, got {weight!r}")
                used |= layer.used
                found[weight] = Source(weight, tensors[name].path, sum(tensors[n].nbytes for n in layer.used), read)
    for name, stored in tensors.items():
        if name not in used:
            with blaming(stored.path, name):
                if name.endswith(_NEVER_PLAIN) or (name.endswith(".weight") and stored.dtype == "uint32"):
                    came = (
                        f"it is no part of a {method} layer that jdnn reads" if method else "there are none beside it"
                    )
                    raise ValueError(f"it is quantized, and needs the settings in config.json that describe it: {came}")
            found[name] = Source(name, stored.path, stored.nbytes, stored.read)
    return list(found.values())


def _marked(tensors: dict[str, shards.Stored], scheme: _Scheme) -> Iterator[tuple[str, str]]:
    """Each marking tensor's name, and its layer's. Many a plain tensor is called blocks; gpt-oss's are 16 bytes."""
    for mark in scheme.marks:
        for name, stored in tensors.items():
            is_plain = mark.endswith("blocks") and (stored.dtype, stored.shape[-1:]) != ("uint8", (16,))
            if name.endswith(mark) and not is_plain:
                yield name, name.removesuffix(mark)
