"""A plain copy of as many bytes: the limit for a reorder or a shuffle. For streamed weights, a plain read."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from benchmarks import machine
from benchmarks.contenders import jitted
from benchmarks.timing import Runner


def copy(w):
    def build():
        src = np.ones(w.nbytes // 8, np.float32)
        if machine.on_gpu():
            return jitted.runner(jnp.negative, src)
        dst = np.empty_like(src)
        return Runner(lambda: machine.copy_in_parallel(dst, src))

    return {"": build}


def matmul(w):
    def build():
        read, nbytes = machine.plain_read()
        return Runner(read, repeats=nbytes / w.nbytes)

    return {"read": build} if w.streaming and not machine.on_gpu() else {}
