"""The pool behind kernel builds and tiled conversions. `test_processes.py` uses it at the end of a process."""

import threading
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jdnn.core import threads


def test_it_uses_as_many_threads_as_it_may_and_no_more():
    barrier, seen, submitted = threading.Barrier(3), set(), threading.Event()

    def meet():
        submitted.wait(60)
        seen.add(threading.current_thread())
        barrier.wait(60)

    pool = threads.Pool(3, "test")
    futures = [pool.submit(meet) for _ in range(9)]
    submitted.set()
    assert [future.result() for future in futures] == [None] * 9 and len(seen) == 3


def test_an_error_reaches_the_caller_and_the_pool_goes_on():
    pool = threads.Pool(1, "test")
    with pytest.raises(ZeroDivisionError):
        pool.each(lambda n: 1 / n, [1, 0, 2])
    assert pool.submit(abs, -1).result() == 1


def test_without_threads_the_caller_works_outside_its_trace():
    @jax.jit
    def traced(x):
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
            return x + threads.Pool(1, "test").submit(lambda: int(jnp.ones(2).sum())).result()

    assert traced(1) == 3
