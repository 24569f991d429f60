"""A contender for the benchmarks' tests. The number of rows of a product chooses its fault."""

import os
import resource
import signal
import threading

import numpy as np

from benchmarks.timing import Runner, Unsupported

NONE, WRONG, RAISES, DECLINES, CRASHES, HANGS = range(1, 7)


def one_call(runner, seconds):
    """A clock for which everything takes a millisecond."""
    runner.wait(runner.call())
    return [1e-3]


def matmul(w):
    calls = []

    def call():
        calls.append(None)
        if w.m == CRASHES and len(calls) > 1:  # in a turn, having passed the check
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV)
        if w.m == HANGS:
            threading.Event().wait()
        return w.src.astype(np.int32) @ w.weights + (w.m == WRONG)

    def build():
        if w.m in (RAISES, DECLINES):
            raise (ZeroDivisionError if w.m == RAISES else Unsupported)("as told")
        return Runner(call)

    return {"": build}
