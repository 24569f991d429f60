"""The fuzzer's short form. ``python -m tests.fuzz`` is the long one."""

import random
import string

import pytest

from jdnn import Layout
from tests import fuzz
from tests.support import problems


@pytest.mark.rotating
@pytest.mark.parametrize("seed", range(18))
def test_random_problem(seed, implementation):
    case = fuzz.problem(seed, implementation)
    print(case.description)
    fuzz.check(case, implementation, xla=False)


def test_the_fuzzer_reports_a_failure_and_goes_on(monkeypatch, capsys):
    def check(case, implementation, xla):
        assert repr(case.description) != repr(fuzz.problem(1, "xla").description), "wrong on purpose"

    monkeypatch.setattr(fuzz, "check", check)
    assert fuzz.main(["--count", "3", "--implementation", "xla"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED: python -m tests.fuzz --count 1 --seed 1 --implementation xla" in printed
    assert "{'passed': 2, 'failed': 1}" in printed


def random_string(r):
    pieces = [*"abcdABCDnChwoOiIgx", "16", "0", "4", "08", "9" * 30, " ", "\n", "\0", "é", "٣", "-", "İ"]
    if r.random() < 0.3:
        return "".join(r.choices(r.choice([pieces, string.printable]), k=r.choice([0, 1, 2, 3, 5, 8, 200])))
    letters = list(problems.tag(r, r.randint(1, 13)))
    for _ in range(r.randint(0, 2)):
        at = r.randrange(len(letters) + 1)
        letters[at : at + r.randint(0, 1)] = r.choices(pieces, k=r.randint(0, 1))
    return "".join(letters)


@pytest.mark.quick
def test_a_random_string_is_a_layout_or_a_value_error():
    r, accepted = random.Random(0), 0
    for text in (random_string(r) for _ in range(10_000)):
        try:
            layout = Layout.parse(text)
        except ValueError as error:
            assert str(error).startswith("tag must ") and len(str(error)) < 1000
        else:
            accepted += 1
            assert Layout.parse(layout.tag) == layout and len(layout.tag) == len(text)
    assert 1000 < accepted < 9000
