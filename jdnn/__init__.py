"""oneDNN's primitives as native JAX operations: blocked layouts, quantized products and fused post-ops."""

import importlib
from typing import TYPE_CHECKING, Any

from jdnn.core import version as _version  # noqa: F401  (first, as it hashes the modules that follow)

# isort: split
from jdnn import display, post
from jdnn import migrations as _migrations
from jdnn.core.settings import config
from jdnn.explanation import explain
from jdnn.frameworks import linen as _linen
from jdnn.frameworks import serialization as _flax
from jdnn.kernels import llvm as _llvm
from jdnn.layouts import Layout
from jdnn.ops.attention import dot_product_attention
from jdnn.ops.convolution import (
    conv_general_dilated,
    convolution,
    convolution_backward_data,
    convolution_backward_weights,
)
from jdnn.ops.einsum import dot_general, einsum
from jdnn.ops.inner_product import inner_product, inner_product_backward_data, inner_product_backward_weights
from jdnn.ops.matmul import matmul
from jdnn.ops.pooling import avg_pool, max_pool
from jdnn.ops.prepack import prepack
from jdnn.ops.quantization import as_quantized, dequantize, fake_quantize, quantize
from jdnn.ops.ragged_dot import ragged_dot
from jdnn.ops.reorder import reorder
from jdnn.ops.shuffle import shuffle
from jdnn.ops.take import take
from jdnn.primitives.contraction import checkpoint_policy
from jdnn.primitives.sharding import partition_specs
from jdnn.profiling.profile import profile
from jdnn.tensor import Tensor, pack, unpack

if TYPE_CHECKING:
    from jdnn.checkpoints.pretrained.loading import load_pretrained
    from jdnn.checkpoints.serialization import load, save
    from jdnn.compiler.accelerate import accelerate
    from jdnn.compiler.jit import jit
    from jdnn.conversion.convert import convert

_ON_FIRST_USE = {
    "accelerate": "jdnn.compiler.accelerate",
    "convert": "jdnn.conversion.convert",
    "jit": "jdnn.compiler.jit",
    "load": "jdnn.checkpoints.serialization",
    "load_pretrained": "jdnn.checkpoints.pretrained.loading",
    "save": "jdnn.checkpoints.serialization",
}
"""The modules of these functions are imported late, to keep `import jdnn` quick."""

_llvm.register_for_loading()
_flax.register_tensor()
_linen.explain_shape_errors()
_migrations.install()

__version__ = "0.1.0"

__all__ = [
    "Layout",
    "Tensor",
    "accelerate",
    "as_quantized",
    "avg_pool",
    "checkpoint_policy",
    "config",
    "conv_general_dilated",
    "convert",
    "convolution",
    "convolution_backward_data",
    "convolution_backward_weights",
    "dequantize",
    "display",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "fake_quantize",
    "inner_product",
    "inner_product_backward_data",
    "inner_product_backward_weights",
    "jit",
    "load",
    "load_pretrained",
    "matmul",
    "max_pool",
    "pack",
    "partition_specs",
    "post",
    "prepack",
    "profile",
    "quantize",
    "ragged_dot",
    "reorder",
    "save",
    "shuffle",
    "take",
    "unpack",
]


def __getattr__(name: str) -> Any:
    """Imports a submodule on first use, so that Flax, Equinox, Keras and Optax stay optional."""
    if name in ("nnx", "equinox", "keras", "optax"):
        return importlib.import_module(f"jdnn.{name}")
    if name in _ON_FIRST_USE:
        return globals().setdefault(name, getattr(importlib.import_module(_ON_FIRST_USE[name]), name))
    raise AttributeError(f"module 'jdnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_FIRST_USE})
