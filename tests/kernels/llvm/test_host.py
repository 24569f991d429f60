"""What the runtime reads from the machine and from the environment."""

import math
import sys

import jax
import numpy as np
import pytest

import jdnn
from jdnn.kernels.llvm.runtime import host, systems


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("\n0::/pod/a:\fb\n", {"pod/cpu.max": "200000 100000\n", "pod/a:\fb/cpu.max": "800000 100000\n"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/\n", v1("cpu,cpuacct", 50000), 0.5),
        ("1:cpu:/job\n", v1("cpu", -1) | v1("cpu/job", 300000), 3),
        ("1:cpu:/\n", v1("cpu", -1), math.inf),
        (None, {}, math.inf),
    ],
    ids=["v2", "v2 unlimited", "v2 nested", "v1 in a container", "v1 nested", "v1 unlimited", "no cgroups"],
)
def test_cpu_quota(tmp_path, groups, files, cores):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert systems.cpu_quota(tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(("quota", "threads"), [(0.25, 1), (2.5, 3), (100, 8), (math.inf, 8)])
def test_threads_follow_the_quota(monkeypatch, quota, threads):
    monkeypatch.setattr(systems, "cpu_quota", lambda: quota)
    monkeypatch.setattr(systems.os, "sched_getaffinity", lambda _: range(8))
    assert host.machine.__wrapped__().threads == threads


@pytest.mark.skipif(not host.runnable() or jax.default_backend() != "cpu", reason="needs the CPU kernels")
def test_dump_has_the_plan_the_ir_and_the_assembly(tmp_path, monkeypatch):
    monkeypatch.setenv("JDNN_DUMP", str(tmp_path / "new"))
    jdnn.matmul(np.ones((2, 83), np.float32), np.ones((83, 131), np.float32), implementation="llvm")
    texts = {path.name.split(".", 1)[1]: path.read_text() for path in (tmp_path / "new").iterdir()}
    assert "float32[2, 83] x float32[83, 131]" in texts["plan.txt"] and "widen_for_few_rows" in texts["plan.txt"]
    assert "@llvm.fma" in texts["ll"]
    assert ("vfmadd" if host.arch() == "x86_64" else "fmla") in texts["s"]
