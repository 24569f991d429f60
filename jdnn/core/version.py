"""A hash of the jdnn that this process runs. It guards cached kernels, trial verdicts and serialized executables.

The modules are read through their loaders, so zip files, bytecode without source and frozen applications count too.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import pkgutil
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any


def running() -> bytes:
    """The hash for the modules imported so far. Call it after importing those that it is to stand for.

    If jdnn's files have changed since it was imported, the process may hold modules of two versions. Then, and if the
    files cannot be read, the result is random, so that nothing is shared with another process.
    """
    return _AT_IMPORT if is_unchanged() and _AT_IMPORT else os.urandom(32)


def is_unchanged() -> bool:
    """Whether a new process would import the same jdnn."""
    return _installed() == _AT_IMPORT


def _installed() -> bytes | None:
    package: Any = sys.modules[__name__.partition(".")[0]].__spec__
    try:
        digests = {spec.name: hashlib.sha256(_content(spec)).digest() for spec in _modules(package)}
    except Exception:  # loaders raise what they like
        return None
    return hashlib.sha256(repr(sorted(digests.items())).encode()).digest() if __name__ in digests else None


def _modules(spec: ModuleSpec) -> Iterator[ModuleSpec]:
    """`pkgutil.walk_packages`, but without importing them."""
    yield spec
    for finder, name, _ in pkgutil.iter_modules(spec.submodule_search_locations or [], f"{spec.name}."):
        child: Any = finder.find_spec(name, None)
        yield from _modules(child)


def _content(spec: ModuleSpec) -> bytes:
    """The source, which is the same for every Python and folder, or else the bytecode."""
    loader: Any = spec.loader
    if (source := loader.get_source(spec.name)) is not None:
        return source.encode()
    if (code := loader.get_code(spec.name)) is None:
        raise ImportError(f"{spec.name} has neither source nor bytecode")
    return marshal.dumps(code, 2)  # later formats depend on reference counts


_AT_IMPORT = _installed()
