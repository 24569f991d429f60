"""The child process that tries unproven kernels, with each of its failures injected."""

import json
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import jdnn
from jdnn.cli import main, samples
from jdnn.core import version
from jdnn.kernels import dispatch, llvm, trial
from jdnn.kernels.llvm.runtime import host

needs_kernels = pytest.mark.skipif(not host.runnable(), reason="needs the CPU kernels")

_STAND_IN = """
import json, os, signal, sys, time
with open({log!r}, "a") as log:
    print(*sys.argv[2:], file=log)
kinds, fates = sys.argv[2:] or ["a", "b", "c"], {fates!r}
if "device" in fates:
    sys.exit("no device")
print("a library's chatter", {mark!r} + json.dumps(kinds), sep="\\n", flush=True)
for fate in map(fates.get, kinds):
    if fate == "hang":
        time.sleep(60)
    if fate == "crash":
        os._exit(139)
    if fate == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    print({mark!r} + json.dumps(fate), flush=True)
    if fate:
        break
"""


@pytest.fixture
def child(monkeypatch, tmp_path):
    """Puts in a child whose kinds meet the given fates, and gives a function that counts its starts."""
    monkeypatch.setenv("JDNN_CACHE", str(tmp_path))
    monkeypatch.delenv(trial.VARIABLE, raising=False)
    (log := tmp_path / "starts").touch()

    def install(**fates):
        monkeypatch.setattr(trial, "_CHILD", ("-c", _STAND_IN.format(log=str(log), fates=fates, mark=trial.MARK)))
        return lambda: len(log.read_text().splitlines())

    return install


def fresh(identity="this machine"):
    return trial.Trial("llvm", identity, {})


@pytest.mark.parametrize(
    ("fate", "verdict"),
    [(None, None), ("wrong", "b: wrong"), ("crash", "b: its trial did not finish: status 139")],
)
def test_a_verdict_is_cached_for_its_identity(child, fate, verdict):
    starts = child(b=fate)
    assert not fresh().has_passed()
    assert (fresh().fault(), fresh().fault(), starts()) == (verdict, verdict, 1)
    assert fresh().has_passed() == (verdict is None)
    assert (fresh("another").fault(), starts()) == (verdict, 2)


def test_a_verdict_on_files_that_have_changed_since_the_import_is_not_kept(child, monkeypatch):
    starts = child()
    monkeypatch.setattr(version, "_AT_IMPORT", b"an earlier jdnn")
    assert (fresh().fault(), fresh().has_passed(), starts()) == (None, False, 1)


def test_a_fault_is_laid_on_its_own_kind(child):
    starts = child(a="crash", b="wrong")
    faults = fresh().run(["a", "b", "c"])
    assert faults == {"a": "its trial did not finish: status 139", "b": "wrong", "c": None}
    assert ({kind: fresh().fault(kind) for kind in faults}, starts()) == (faults, 3)


def test_a_hang_is_a_fault(child, monkeypatch):
    child(a="hang")
    monkeypatch.setattr(trial, "_SECONDS", 1)
    assert "hung" in fresh().fault("a")


@pytest.mark.parametrize("fates", [{"device": "busy"}, *[{"a": "kill"}] * (sys.platform != "win32")], ids=str)
def test_what_says_nothing_of_the_kernels_is_not_kept(child, fates):
    starts, first = child(**fates), fresh()
    assert first.fault("a") and first.fault("a") and starts() == 1
    child()
    assert fresh().fault("a") is None


def test_the_trial_can_be_turned_off(child, monkeypatch):
    starts = child(a="wrong")
    monkeypatch.setenv(trial.VARIABLE, "off")
    assert (fresh().fault(), starts()) == (None, 0)


@pytest.fixture
def unproven(monkeypatch):
    monkeypatch.setattr(host, "is_proven", lambda: False)
    monkeypatch.setattr(llvm, "trial", lambda one=fresh(): one)  # noqa: B008
    monkeypatch.setattr(llvm, "unavailable", llvm.unavailable.__wrapped__)
    monkeypatch.setattr(dispatch, "_warned", set())


@needs_kernels
def test_a_crash_costs_one_warning(child, unproven):
    child(b="crash")
    x = np.ones((67, 67), np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (jdnn.matmul(x, x) == 67).all() and (jdnn.matmul(x[:33], x) == 67).all()
    assert len(caught) == 1 and "status 139" in str(caught[0].message)
    assert "failed their trial" in dict(jdnn.explain(jdnn.matmul, x, x, platform="cpu")[0].declined)["llvm"]


@needs_kernels
def test_check_shows_each_kind_and_renews_the_verdict(child, unproven, capsys):
    child(b="wrong")
    assert main(["check"]) == 1
    assert "llvm: b  WRONG: wrong" in capsys.readouterr().out
    child()
    assert main(["check", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["checks"]["llvm"] == dict.fromkeys("abc")
    x = np.ones((67, 67), np.float32)
    assert jdnn.explain(jdnn.matmul, x, x, platform="cpu")[0].implementation == "llvm"


@needs_kernels
@pytest.mark.parametrize(
    ("damage", "fault"),
    [(lambda y: y.at[..., -1].add(1), "differs"), (lambda y: y * np.nan, "nan"), (None, "TypeError")],
)
def test_a_sample_finds_a_faulty_kernel(monkeypatch, damage, fault):
    run = llvm.run
    monkeypatch.setattr(llvm, "run", lambda *args: damage(run(*args)))
    monkeypatch.setattr(samples, "_LAUNCHES", 1)
    assert fault in samples.fault("llvm", samples.SAMPLES["llvm"]["copy"])


@needs_kernels
@pytest.mark.thorough
def test_the_real_child():
    assert llvm.trial().run(["copy"]) == {"copy": None}


@pytest.mark.slow
@needs_kernels
def test_an_unproven_platform_gets_the_kernels_after_its_trial(tmp_path):
    code = (
        "import numpy as np, jdnn; jdnn.kernels.llvm.host.is_proven = lambda: False; x = np.ones((64, 64), 'f')\n"
        "print(jdnn.kernels.llvm.trial().has_passed(), jdnn.explain(jdnn.matmul, x, x)[0].implementation)"
    )
    environment = os.environ | {"JDNN_CACHE": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    said = [subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) for _ in range(2)]
    assert [words.split() for words in said] == [["False", "llvm"], ["True", "llvm"]]
