"""Kernels on disk: used by the next process, and never at the cost of an error or a wrong kernel."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from llvmlite.binding import ffi

from jdnn.kernels import cache
from jdnn.kernels.llvm.runtime import host

pytestmark = pytest.mark.skipif(not host.runnable(), reason="needs the CPU kernels")

NAME, OTHER = "ab" + "0" * 62, "ab" + "1" * 62


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("JDNN_CACHE", str(tmp_path / "a folder, é"))
    cache.write(NAME, b"code")
    assert cache.read(NAME) == b"code"
    return cache.folder() / "ab" / NAME


_MODEL = """
from unittest import mock
import jax, numpy as np, jdnn
from jdnn.kernels.llvm.runtime import jit
x = np.ones((3, 40), np.float32)
with mock.patch.object(jit, "generate", wraps=jit.generate) as generate, jdnn.config(implementation="llvm"):
    results = jax.jit(lambda x: [jdnn.matmul(x[:rows], x.T) for rows in (1, 2, 3)])(x)
print(generate.call_count, [int(y.sum()) for y in results])
"""


@pytest.mark.quick
def test_the_next_process_builds_only_what_is_damaged(tmp_path):
    def run():
        environment = os.environ | {"JDNN_CACHE": "", "XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
        return subprocess.run([sys.executable, "-c", _MODEL], env=environment, capture_output=True, check=True).stdout

    assert run() == b"3 [120, 240, 360]\n"
    newest = max(tmp_path.glob("jdnn/kernels/*/*"), key=lambda path: path.stat().st_mtime_ns)
    newest.write_bytes(newest.read_bytes()[:-100])
    assert run() == b"1 [120, 240, 360]\n"


def _as_another_entry(path):
    cache.write(OTHER, b"other code")
    path.with_name(OTHER).replace(path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"E"),
        _as_another_entry,
        lambda path: path.chmod(0o620),
        lambda path: (path.unlink(), os.mkfifo(path, 0o600)),
        lambda path: path.symlink_to(path.rename(path.with_name("moved"))),
    ],
    ids=["empty", "one bit", "another key's", "writable by others", "a pipe", "a link"],
)
def test_a_spoilt_entry_is_a_miss_and_is_replaced(entry, spoil):
    spoil(entry)
    assert cache.read(NAME) is None
    cache.write(NAME, b"code")
    assert cache.read(NAME) == b"code"


def test_it_is_private(entry, monkeypatch):
    assert [path.stat().st_mode & 0o777 for path in (entry, entry.parent, cache.folder())] == [0o600, 0o700, 0o700]
    with mock.patch.object(os, "geteuid", return_value=os.geteuid() + 1):
        assert cache.read(NAME) is None
    cache.folder().chmod(0o777)
    cache.write(OTHER, b"code")
    assert cache.read(NAME) is None and list(entry.parent.iterdir()) == [entry]
    assert cache.trouble() == "another user owns it or can write to it"


def test_it_can_be_turned_off(entry, monkeypatch):
    monkeypatch.setenv("JDNN_CACHE", "Off")
    assert (cache.folder(), cache.read(NAME), cache.trouble()) == (None, None, "turned off by JDNN_CACHE")


def test_a_disk_that_refuses_costs_nothing(entry, monkeypatch):
    with mock.patch.object(os, "replace", side_effect=OSError(errno.ENOSPC, "full")):
        cache.write(OTHER, b"code")
    assert list(entry.parent.iterdir()) == [entry]
    with mock.patch.object(os, "utime", side_effect=OSError(errno.EROFS, "read-only")):
        assert cache.read(NAME) == b"code"
    monkeypatch.setenv("JDNN_CACHE", str(entry))
    cache.write(NAME, b"code")
    assert cache.read(NAME) is None and cache.trouble() == "Not a directory"


def test_the_least_recently_used_go_with_what_killed_writers_left(entry):
    (left := entry.with_name("tmp1234")).write_bytes(b"co")
    for i in range(30):
        for path in entry.parent.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert cache.read(NAME) == b"code"
        cache.write(f"ab{i:062x}1", bytes(100_000))
    assert not left.exists()
    assert 900_000 < sum(path.stat().st_size for path in entry.parent.iterdir()) <= cache.MOST_BYTES // 256


def test_readers_beside_writers_see_whole_entries(entry):
    def use(i):
        cache.write(NAME, bytes([i]) * 300_000)
        return cache.read(NAME)

    with ThreadPoolExecutor(8) as pool:
        found = [content for content in pool.map(use, range(100)) if content is not None]
    assert found and all(content == content[:1] * 300_000 for content in found)


@pytest.mark.quick
def test_llvmlite_lets_threads_emit_side_by_side():
    """`compiler.emit_object` reaches under llvmlite's lock by this name. Without it, builds would take turns."""
    assert ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn.restype is ffi.LLVMMemoryBufferRef
