"""Show versions, the hardware, and which implementations work."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
from typing import Any

import jax

import jdnn
from jdnn.cli import notation
from jdnn.core.settings import IMPLEMENTATIONS
from jdnn.kernels import cache, dispatch

_PACKAGES = ("jax", "jaxlib", "numpy", "llvmlite", "triton", "jax-triton", "flax", "equinox")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none but --json."""


def report(args: argparse.Namespace) -> dict[str, Any]:
    versions = {"jdnn": jdnn.__version__, "python": platform.python_version()}
    backend = dispatch.default_platform()
    troubles = {name: _trouble(name, backend) for name in IMPLEMENTATIONS}
    return {
        "versions": versions | {package: _version(package) for package in _PACKAGES},
        "machine": f"{platform.system()} {platform.machine()}",
        "instruction_set": None if troubles["llvm"] else _instruction_set(),
        "kernel_cache": None if troubles["llvm"] or not _instruction_set() else _kernel_cache(),
        "platform": backend,
        "gpus": [device.device_kind for device in jax.local_devices() if device.platform == "gpu"],
        "implementations": {name: {"works": not trouble, "trouble": trouble} for name, trouble in troubles.items()},
    }


def render(report: dict[str, Any]) -> str:
    versions = [(name, version or "not installed") for name, version in report["versions"].items()]
    hardware = [
        ("machine", report["machine"]),
        ("instruction set", report["instruction_set"] or "none in use"),
        ("kernel cache", _cache_text(report["kernel_cache"])),
        ("JAX's platform", report["platform"]),
        ("GPUs", ", ".join(report["gpus"]) or "none"),
    ]
    states = [
        (name, "works" if state["works"] else f"unavailable: {state['trouble']}")
        for name, state in report["implementations"].items()
    ]
    return "\n\n".join(map(notation.table, (versions, hardware, states)))


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _instruction_set() -> str | None:
    from jdnn.kernels.llvm.runtime import host

    current = host.current()
    return None if current is None else current.name


def _kernel_cache() -> dict[str, str | None]:
    folder = cache.folder()
    return {"folder": None if folder is None else str(folder), "trouble": cache.trouble()}


def _cache_text(cache: dict[str, str | None] | None) -> str:
    if cache is None:
        return "none in use"
    return " ".join(filter(None, (cache["folder"], cache["trouble"] and f"not used: {cache['trouble']}")))


def _trouble(name: str, backend: str) -> str | None:
    if name == "xla":
        return None
    if trouble := dispatch.implementation(name).unavailable():
        return trouble
    if name == "triton" and backend != "cuda":
        return "JAX sees no CUDA device; if there is an NVIDIA GPU, pip install 'jax[cuda13]'"
    return None
