"""What the tile heuristic knows of a GPU and of the installed toolchain. Imports neither Triton nor jax-triton."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from importlib import metadata

import jax

OLDEST = 80
"""The first compute capability with bfloat16 tensor cores and asynchronous copies."""

_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


@dataclass(frozen=True)
class Target:
    """A GPU.

    Attributes:
        capability: The compute capability times ten.
        processors: The number of streaming multiprocessors.
        descriptors: Whether kernels can load through the tensor memory accelerator (TMA).
    """

    capability: int = 90
    processors: int = 132
    descriptors: bool = False

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program may take."""
        return _SHARED_KIB[self.capability] * 1024

    @property
    def ptx_version(self) -> int:
        """That of CUDA 12.8, or 12.9 from Blackwell on. Triton's default may be too new for jaxlib's ptxas."""
        return 87 if self.capability < 100 else 88

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def unsupported(self) -> str | None:
        if self.capability in _SHARED_KIB:
            return None
        known = ", ".join(f"{capability / 10:.1f}" for capability in _SHARED_KIB)
        return f"the kernels need a GPU of compute capability {known}, and this one has {self.capability / 10:.1f}"


@functools.cache
def version(package: str) -> tuple[int, ...]:
    """The major and minor version of an installed package; empty if there is none."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(package))[:2]))
    except metadata.PackageNotFoundError:
        return ()


def has_descriptors(capability: int) -> bool:
    """Older launchers cannot encode a descriptor."""
    needed = {"jax-triton": (0, 4), "triton": (3, 7), "jaxlib": (0, 12)}
    return capability >= 90 and all(version(package) >= least for package, least in needed.items())


def device() -> jax.Device | None:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


@functools.cache
def current() -> Target:
    """The first CUDA device. With none, lowering is for an H100."""
    if (gpu := device()) is None:
        return Target(descriptors=has_descriptors(Target.capability))
    capability = round(10 * float(gpu.compute_capability))
    return Target(capability, getattr(gpu, "core_count", Target.processors), has_descriptors(capability))
