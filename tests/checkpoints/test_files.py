"""Paths, and what a save leaves in its directory."""

import os
import subprocess
import sys

import pytest

import jdnn
from jdnn.checkpoints import files

# It needs nothing of the package, and JAX takes long to import.
HALF_A_SAVE = """
import pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["replacing"](pathlib.Path(sys.argv[2])) as temporary:
    temporary.write_text("whole")
    temporary.with_name(".tmp-of-the-library").touch()
    print(flush=True)
    input()
"""


def saving(path):
    """Another process, in the middle of writing `path`. It goes on when it is sent a line."""
    command = [sys.executable, "-c", HALF_A_SAVE, files.__file__, path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"\n"
    return process


def test_a_save_clears_up_after_a_killed_one_and_spares_a_running_one(tmp_path):
    with saving(tmp_path / "running") as running, saving(tmp_path / "killed") as killed:
        killed.kill()
        killed.wait()
        assert len(os.listdir(tmp_path)) == 2
        jdnn.save(tmp_path / "next", [1])
        assert len(os.listdir(tmp_path)) == 2
        running.communicate(b"\n")
    assert sorted(os.listdir(tmp_path)) == ["next", "running"] and (tmp_path / "running").read_text() == "whole"


def test_a_save_spares_one_in_the_same_process_and_the_users_own_files(tmp_path):
    (tmp_path / ".jdnn-mine.saving").mkdir()
    (link := tmp_path / f".jdnn-{'0' * 16}.saving").symlink_to(".jdnn-mine.saving")
    with files.replacing(tmp_path / "outer") as temporary:
        jdnn.save(tmp_path / "inner", [1])
        temporary.write_text("whole")
    assert (tmp_path / "outer").read_text() == "whole" and os.listdir(link) == []


def test_a_folder_that_is_cleared_away_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    take = files._take

    def overtaken(lock, wait):
        monkeypatch.setattr(files, "_take", take)
        jdnn.save(tmp_path / "other", [2])
        return take(lock, wait=wait)

    monkeypatch.setattr(files, "_take", overtaken)
    jdnn.save(tmp_path / "own", [1])
    assert sorted(os.listdir(tmp_path)) == ["other", "own"] and jdnn.load(tmp_path / "own") == [1]


def test_without_locks_saving_works_and_removes_nothing(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError("No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with files.replacing(tmp_path / "outer"):
        jdnn.save(tmp_path / "inner", [1])
    assert sorted(os.listdir(tmp_path)) == ["inner", "outer"]


def test_a_tilde_is_the_home_directory_unless_it_begins_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    jdnn.save("~/model", [1])
    jdnn.save("~old.safetensors", [2])
    assert [jdnn.load(path) for path in ("~/model", "model", tmp_path / "~old.safetensors")] == [[1], [1], [2]]
