"""A seeded minute of the program fuzzer. `make fuzz` runs 20,000 programs."""

import pytest

from tests.fuzz_programs.checks import Setting, check
from tests.fuzz_programs.drawing import draw
from tests.fuzz_programs.shrinking import shrink

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")


@pytest.mark.parametrize("first", [pytest.param(n, marks=[pytest.mark.quick] * (n < 60)) for n in range(0, 180, 20)])
def test_random_programs_are_as_under_plain_jax(first):
    found = [check(draw(seed), Setting.draw(seed), runs=seed % 20 == 0) for seed in range(first, first + 20)]
    assert sum(map(bool, found)) >= 10  # most have a kernel


def test_a_failure_shrinks_to_its_cause():
    program = next(p for p in map(draw, range(100)) if "@" in p.source() and p.source().count("\n") > 15)
    smallest = shrink(program, lambda candidate: "@" in candidate.source())
    assert "@" in smallest.source() and smallest.source().count("\n") <= 4
