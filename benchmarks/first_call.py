"""The first call of a model in a new process, with the caches of jdnn and JAX empty and full."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.stages import Failure
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class FirstCall(Workload):
    """Layers of as many different shapes, so that each has a kernel of its own."""

    layers: int = 16
    op = "first_call"
    kind = "f32"
    flops = nbytes = 0

    @property
    def name(self):
        return f"first call of {self.layers} layers, warm"

    def times(self, rounds):
        """The median seconds of jdnn, warm; of jdnn, cold; and of plain JAX, warm."""
        found = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as folder:
                cold, warm, _, plain = (self._once(library, folder) for library in ("jdnn", "jdnn", "jax", "jax"))
            found.append((warm, cold, plain))
        return dict(zip(("jdnn", "cold", "plain"), map(statistics.median, zip(*found, strict=True)), strict=True))

    def _once(self, library, folder):
        caches = {
            "JDNN_CACHE": os.path.join(folder, "kernels"),
            "JAX_COMPILATION_CACHE_DIR": os.path.join(folder, "programs"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, "-m", "benchmarks.first_call_script", library, str(self.layers)]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | caches, capture_output=True)
        if done.returncode:
            raise Failure(f"its process ended with {done.returncode}: {done.stderr.decode()[-300:].strip()}")
        return float(done.stdout)
