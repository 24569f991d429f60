"""From a path to the files of one model. Links are never resolved: in a Hugging Face cache, their names are all."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from jdnn.checkpoints.pretrained.sources import blaming, first_bytes, read_object

_PART = re.compile(r"(.*-)(\d{5})(-of-(\d{5,6})\.(?:gguf|safetensors))", re.IGNORECASE)
_INDEX = ".safetensors.index.json"
_WHOLE = "model.safetensors"
"""`transformers` prefers this file to an index, which may be left over from another model."""
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NO_PICKLES = "jdnn unpickles nothing: convert it to safetensors"


class Model(NamedTuple):
    """The files of weights, in order; the `folder` of its settings; and where an index says that each tensor lies."""

    paths: list[Path]
    folder: Path
    is_gguf: bool = False
    places: dict[str, Path] | None = None


def locate(path: Path) -> Model:
    if not path.exists() and not path.is_symlink():
        raise FileNotFoundError(f"path must be a model's file or folder, got {path}, which does not exist")
    if path.is_dir():
        return _of_folder(path)
    name, start = path.name.lower(), first_bytes(path)
    if name.endswith(_INDEX):
        return _of_index(path)
    if start.startswith(b"GGUF") or name.endswith(".gguf"):
        return Model(_parts(path), path.parent, is_gguf=True)
    if name.endswith(".safetensors") or start[8:9] == b"{":
        listing = (index for index in _ending(path.parent, _INDEX) if _lists_as_a_shard(index, path))
        return _of_index(index) if (index := next(listing, None)) else Model(_parts(path), path.parent)
    if name.endswith(".json"):
        return _of_folder(path.parent)
    advice = f", and {_NO_PICKLES}" if name.endswith(_PICKLES) else ""
    raise ValueError(
        f"cannot load {path}: it must be GGUF or safetensors, got a file that starts {start[:8]!r}{advice}"
    )


def _lists_as_a_shard(index: Path, path: Path) -> bool:
    if path.name != _WHOLE:
        return path in _weight_map(index).values()
    try:
        return {path} < set(_weight_map(index).values())
    except (ValueError, FileNotFoundError):
        return False


def _ending(folder: Path, *suffixes: str) -> list[Path]:
    """Hidden files are left out, such as the ``._`` twins that macOS makes."""
    return sorted(p for p in folder.iterdir() if p.name.lower().endswith(suffixes) and not p.name.startswith("."))


def _of_folder(folder: Path) -> Model:
    if (folder / _WHOLE).exists():
        return _of_file(folder / _WHOLE)
    for suffix in (_INDEX, ".safetensors", ".gguf"):
        models = {_PART.sub(r"\1\3", path.name): path for path in _ending(folder, suffix)}
        if usual := models.get(f"model{suffix}"):
            return _of_file(usual)
        if len(models) > 1:
            raise ValueError(f"{folder} must hold one model, got {_listed(models.values())}: name one of these")
        if models:
            return _of_file(*models.values())
    if snapshots := sorted(folder.glob("snapshots/*")):
        main = folder / "refs" / "main"
        current = [p for p in snapshots if main.is_file() and p.name.encode() == main.read_bytes().strip()]
        if len(chosen := current or snapshots) > 1:
            raise ValueError(f"{folder} must hold one snapshot, got {_listed(snapshots)}: name one of these")
        return _of_folder(chosen[0])
    pickles = _ending(folder, *_PICKLES)
    came = f"{_listed(pickles)}, and {_NO_PICKLES}" if pickles else "neither"
    raise FileNotFoundError(f"{folder} must hold a .safetensors or a .gguf file, got {came}")


def _of_file(path: Path) -> Model:
    first_bytes(path)  # refuses a folder of that name
    return locate(path)


def _listed(paths: Iterable[Path]) -> str:
    names = [path.name for path in paths]
    return ", ".join(names[:8]) + ", ..." * (len(names) > 8)


def _parts(path: Path) -> list[Path]:
    for part in _numbered(path):
        first_bytes(part, path.name)
    return list(_numbered(path))


def _numbered(path: Path) -> Iterator[Path]:
    """All of ``NAME-00002-of-00003.gguf``. Some count from 0: then the last number is the greatest, or the count."""
    if not (match := _PART.fullmatch(path.name)):
        return iter([path])

    def part(number: int) -> Path:
        return path.with_name(f"{match[1]}{number:05}{match[3]}")

    count, from_zero = int(match[4]), part(0).exists()
    numbers = range(count + part(count).exists()) if from_zero else range(1, count + 1)
    if int(match[2]) not in numbers:
        raise ValueError(f"cannot load {path}: its number must be among the {count} parts that its name counts")
    return map(part, numbers)


def _weight_map(index: Path) -> dict[str, Path]:
    found = read_object(index).get("weight_map")
    with blaming(index):
        if not isinstance(found, dict) or not found or not all(isinstance(name, str) for name in found.values()):
            raise ValueError(f"weight_map must give a file for each tensor, got {found!r:.80}")
        paths = {name: PurePosixPath(name) for name in found.values()}
        if odd := [name for name, path in paths.items() if path.is_absolute() or ".." in path.parts or "\0" in name]:
            raise ValueError(f"weight_map must name files within the model's folder, got {odd[0]!r:.80}")
    return {tensor: index.parent / paths[name] for tensor, name in found.items()}


def _of_index(index: Path) -> Model:
    places = _weight_map(index)
    holders = {path: tensor for tensor, path in reversed(places.items())}
    for path, tensor in sorted(holders.items()):
        first_bytes(path, f"{index.name} for the tensor {tensor!r:.200}")
    for path in {_PART.sub(r"\1\3", str(path)): path for path in holders}.values():
        if omitted := next((part for part in _numbered(path) if part not in holders), None):
            raise ValueError(f"cannot load {index}: it must name every shard, got no tensor in {omitted.name}")
    return Model(sorted(holders), index.parent, places=places)
