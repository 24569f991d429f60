"""Replacing a file in one step, and clearing up after writers that were killed.

A writer works in a hidden folder beside its target, since safetensors makes a temporary file of its own, and holds a
lock on a file in it. The system drops the locks of a dead process, so a folder whose lock is free is abandoned.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_FOLDER = ".jdnn-{}.saving"


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    return Path(os.path.expanduser(path))  # unlike pathlib's, it leaves a name such as "~old" alone


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new file, which takes the place of `path` once the block has filled it."""
    path = path.resolve()  # a link stays a link
    if path.exists() and not path.is_file():
        raise ValueError(f"path must be a regular file or a new name, got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path must lie in a directory that exists, got {path}")
    _remove_abandoned(path.parent)
    with _own_folder(path.parent) as folder:
        temporary = folder / "data"
        temporary.touch()
        mode = stat.S_IMODE((path if path.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(path)


@contextlib.contextmanager
def _own_folder(parent: Path) -> Iterator[Path]:
    """A new folder, locked while it is in use. Another writer may remove it before it is, and then there is another."""
    while True:
        folder = parent / _FOLDER.format(secrets.token_hex(8))
        with contextlib.ExitStack() as stack:
            folder.mkdir()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                lock = stack.enter_context((folder / "lock").open("ab"))
                _take(lock, wait=True)
                if not os.path.samestat(os.fstat(lock.fileno()), (folder / "lock").stat()):
                    continue
            except FileNotFoundError:
                continue
            yield folder
            return


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(_FOLDER.format("[0-9a-f]" * 16)):
        if not folder.is_symlink():
            with contextlib.suppress(OSError), (folder / "lock").open("ab") as lock:  # it may be gone, or not ours
                if _take(lock, wait=False):
                    shutil.rmtree(folder)


def _take(lock: IO[bytes], *, wait: bool) -> bool:
    """Whether the lock is now held. Where there are no locks, saving goes on and nothing counts as abandoned."""
    try:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True
