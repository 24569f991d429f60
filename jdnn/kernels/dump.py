"""Writes what the generators make of each kernel into the folder that ``JDNN_DUMP`` names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

VARIABLE = "JDNN_DUMP"


def is_on() -> bool:
    return bool(os.environ.get(VARIABLE))


def write(name: str, texts: Mapping[str, str]) -> None:
    """Writes each text to ``<folder>/<name>.<its key>``, if there is a folder."""
    if not is_on():
        return
    folder = Path(os.environ[VARIABLE]).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, text in texts.items():
            (folder / f"{name}.{suffix}").write_text(text, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"{VARIABLE} must name a folder that can be written, got {str(folder)!r}: {error}") from error
