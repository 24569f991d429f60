"""`load_pretrained`."""

from __future__ import annotations

import os
from typing import Any

import jax
import numpy as np

from jdnn.checkpoints import files
from jdnn.checkpoints.pretrained import locating, matrices, schemes
from jdnn.checkpoints.pretrained.sources import Source, blaming
from jdnn.core.progress import progress
from jdnn.formats import as_activations
from jdnn.ops.prepack import as_platform

_QUIET_SECONDS = 2


def load_pretrained(
    path: str | os.PathLike[str], *, activations: Any = None, platform: str | None = None
) -> dict[str, Any]:
    """Reads a model in GGUF or safetensors, with the values that its maker's tool dequantizes it to.

    Args:
        path: The model's folder, or one file in it. One part of a split or sharded model stands for all.
        activations: As in `prepack`, for each quantized matrix that can take it.
        platform: As in `prepack`.

    Returns:
        A flat dict under the file's own names. A quantized matrix is one `Tensor` of shape ``(out, in)`` under
        ``<layer>.weight``, laid out for ``x @ t.T``. All else is an array; while x64 is off, a 64-bit one is NumPy's.

    Raises:
        FileNotFoundError: The path, or a part of the model, is not there.
        ValueError: A file is truncated, inconsistent or of a kind that is not supported.
    """
    activations, platform = as_activations(activations), as_platform(platform)
    model = locating.locate(files.as_path(path))
    sources = _gguf_sources(model) if model.is_gguf else schemes.sources(model)
    total, loaded = sum(source.nbytes for source in sources), {}
    with progress(desc="loading", total=total, unit="B", unit_scale=True, delay=_QUIET_SECONDS, leave=True) as bar:
        for source in sources:
            with blaming(source.path, source.name):
                loaded[source.name] = _loaded(source, activations, platform)
            bar.update(source.nbytes)
    return loaded


def _gguf_sources(model: locating.Model) -> list[Source]:
    try:
        from jdnn.checkpoints.pretrained import gguf_files
    except ModuleNotFoundError as error:
        raise ImportError(f"reading {model.paths[0]} needs {error.name}: run `pip install 'jdnn[gguf]'`") from None
    return gguf_files.sources(model.paths)


def _loaded(source: Source, activations: str | None, platform: str) -> Any:
    value: Any = source.read()
    if not isinstance(value, np.ndarray):
        value = matrices.laid_out(value, activations, platform)
    elif jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        return value
    return jax.block_until_ready(jax.device_put(value, may_alias=True))
