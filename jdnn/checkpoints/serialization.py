"""`save` and `load`: a tree of arrays and `Tensor`s in one safetensors file."""

from __future__ import annotations

import os
import stat
from typing import Any

import safetensors
import safetensors.numpy

from jdnn.checkpoints import files, loading, schema
from jdnn.checkpoints.entries import Archive


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes `tree` to one safetensors file. If that fails, the file that was there stays whole.

    Args:
        path: The file; its directory must exist. A leading ``~`` is the home directory.
        tree: Any pytree of arrays, random keys, `Tensor`s, Python numbers, strings and None. The keys of its dicts
            are strings or integers. Classes, static fields and the functions that objects hold are not stored:
            `load` takes them from `like`. An array that occurs twice is stored once, and loads as one object again.
    """
    target = files.as_path(path)
    entries, metadata = schema.describe(tree)
    with files.replacing(target) as temporary:
        try:
            safetensors.numpy.save_file(entries, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {target}: {error}") from None


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads a tree that `save` wrote, on any machine, onto JAX's default device.

    While x64 is off, 64-bit arrays come as NumPy arrays, so that no bit is lost.

    Args:
        path: The file.
        like: A tree with the keys, shapes and types of the saved one, whose arrays may be `jax.ShapeDtypeStruct`s.
            The result has its pytree structure, with its classes and its `Tensor`s' formats, and its shardings.
            Without it, a node that was no dict, list or tuple comes as a dict of its children.

    Raises:
        ValueError: The file is truncated, damaged, inconsistent, not jdnn's or of a newer format, or `like` does
            not fit it.
    """
    source = files.as_path(path)
    if not stat.S_ISREG(source.stat().st_mode):
        raise ValueError(f"path must be a regular file, got {source}")
    try:
        with source.open("rb") as file:
            archive = Archive(source, file)
            saved = schema.parse(archive)
            if like is not None:
                loading.check(saved, like)
            return loading.Loader(archive).tree(saved, saved if like is None else like)
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {source}: it is truncated or no safetensors file ({error})") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot load {source}: {error}") from None
