"""A plain copy of as many bytes: the limit for a reorder or a shuffle. For streamed weights, a plain read."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from benchmarks import machine, roofline
from benchmarks.contenders import jitted
from benchmarks.timing import Runner


def copy(w):
    def build():
        src = np.ones(w.nbytes // 8, np.float32)
        if machine.on_gpu():
            return replace(jitted.runner(jnp.negative, src), read=None)
        dst = np.empty_like(src)
        return Runner(lambda: roofline.copy_in_parallel(dst, src), None)

    return {"": build}


def matmul(w):
    def build():
        read, nbytes = roofline.plain_read()
        return Runner(read, None, repeats=nbytes / w.nbytes)

    return {"read": build} if w.streaming and not machine.on_gpu() else {}


attention = experts = matmul
