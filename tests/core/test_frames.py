"""Calls under `with_room` map no memory for their frames."""

import sys

import pytest

from jdnn.core import frames


@pytest.mark.skipif(sys.platform != "linux", reason="counts a thread's page faults")
def test_deep_calls_cause_no_page_faults():
    import resource

    def down(depth):
        return 1 + down(depth - 1) if depth else 0

    def faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert sum(down(500) for _ in range(200)) == 500 * 200
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert frames.with_room(faults) < 100  # without it, several for each of the 200
