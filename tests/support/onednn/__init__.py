"""The real oneDNN through ctypes, for jdnn's tests and benchmarks. It is no part of the installed package.

    run = onednn.matmul(x, w, dst=Desc((m, n), "f32"), weights_tag="any")   # builds, and prepacks the weights
    run()                                                                       # what a benchmark times
    y = run["dst"].numpy()

`OMP_NUM_THREADS` and `ONEDNN_MAX_CPU_ISA`, set before Python starts, choose its threads and its instruction set.
"""

from tests.support.onednn.library import OneDNNError, Unimplemented, tags, unavailable, version
from tests.support.onednn.memory import Desc, Memory
from tests.support.onednn.primitives import (
    Attributes,
    Primitive,
    fpmath_for,
    inner_product,
    inner_product_backward_data,
    inner_product_backward_weights,
    matmul,
    reorder,
    shuffle,
    shuffle_backward,
)

__all__ = [
    "Attributes", "Desc", "Memory", "OneDNNError", "Primitive", "Unimplemented", "fpmath_for", "inner_product",
    "inner_product_backward_data", "inner_product_backward_weights", "matmul", "reorder", "shuffle",
    "shuffle_backward", "tags", "unavailable", "version",
]  # fmt: skip
