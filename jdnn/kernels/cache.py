"""Built kernels and the verdicts of trials on disk, so that a new process need not make them again.

Entries are executable code. One is used only if this user owns it and its folder, nobody else can write to either,
and its checksum, which covers its name, holds. Whatever goes wrong, the answer is a miss and the kernel is built.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from pathlib import Path

import platformdirs

VARIABLE = "JDNN_CACHE"
OFF = ("off", "0", "false", "no", "none")

_SHELVES = 256
_SHELF_BYTES = 1 << 20
"""An entry lies on the shelf, a subfolder, that its name begins with. A writer trims that shelf alone."""
MOST_BYTES = _SHELVES * _SHELF_BYTES
_BLOCK = 4096
_CHECKSUM_BYTES = 32


def folder() -> Path | None:
    """None if the cache is turned off."""
    setting = os.environ.get(VARIABLE, "")
    if setting.strip().lower() in OFF:
        return None
    return Path(os.path.expanduser(setting) if setting else platformdirs.user_cache_dir("jdnn")) / "kernels"


def trouble() -> str | None:
    """Why the cache is not used, if it is not."""
    if (root := folder()) is None:
        return f"turned off by {VARIABLE}"
    try:
        if sys.platform == "win32" and not root.resolve().is_relative_to(Path.home().resolve()):
            return "on Windows only the user's own profile is known to be private"
        root.mkdir(0o700, parents=True, exist_ok=True)
        return None if _is_private(root.stat()) else "another user owns it or can write to it"
    except OSError as error:
        return error.strerror


def read(name: str) -> bytes | None:
    """What was written under `name`, a hash in hexadecimal."""
    with contextlib.suppress(OSError):
        if (shelf := _shelf(name)) is None:
            return None
        with open(shelf / name, "rb", opener=_open_plain_file) as file:
            status = os.fstat(file.fileno())
            entry = file.read(_SHELF_BYTES) if stat.S_ISREG(status.st_mode) and _is_private(status) else b""
        checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(name, content):
            with contextlib.suppress(OSError):
                os.utime(shelf / name)  # the least recently used go first
            return content
    return None


def write(name: str, content: bytes) -> None:
    """Readers see the whole entry or none. What a killed writer leaves behind is trimmed like any entry."""
    with contextlib.suppress(OSError):
        if (shelf := _shelf(name)) is None:
            return
        shelf.mkdir(0o700, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=shelf)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(name, content) + content)
            os.replace(temporary, shelf / name)
        finally:
            Path(temporary).unlink(missing_ok=True)
        _trim(shelf)


def _shelf(name: str) -> Path | None:
    return None if trouble() or (root := folder()) is None else root / name[:2]


def _open_plain_file(path: str, flags: int) -> int:
    return os.open(path, flags if sys.platform == "win32" else flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # its access lists do not show here: see `trouble`
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _trim(shelf: Path) -> None:
    entries = []
    for path in shelf.iterdir():
        with contextlib.suppress(OSError):  # another process has trimmed it
            entries.append((path.lstat(), path))
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        kept += (status.st_size // _BLOCK + 1) * _BLOCK
        if kept > _SHELF_BYTES:
            path.unlink(missing_ok=True)
