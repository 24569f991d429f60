"""The opt-in tuner: times a product's candidate tiles, and XLA, and keeps the winner in a file.

`JDNN_TUNE=1` tunes each product that the file lacks when it is first lowered. What the file holds is always used.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.core import dtypes, threads
from jdnn.kernels import xla
from jdnn.kernels.problem import Plan, Product
from jdnn.kernels.triton import hardware, program, safety, tiles

_XLA_MARGIN = 1.03
"""XLA must win by more than the noise of a timing."""

_lock = threading.Lock()

Runner = Callable[[Sequence[jax.Array]], jax.Array]


def cache_path() -> Path:
    if named := os.environ.get("JDNN_TUNE_FILE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jdnn" / "triton-tiles.json"


def tuned(plan: Plan) -> Plan:
    """`plan` with the tiles that were measured fastest, if any were."""
    problem, gpu = plan.problem, hardware.device()
    if type(problem) is not Product or gpu is None:
        return plan
    options = {repr(option): option for option in tiles.candidates(problem, plan.tiles.target)}
    identity = (gpu.device_kind, hardware.version("triton"), hardware.version("jaxlib"), Plan(problem, plan.tiles))
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    with _lock:
        entry = _read().get(key)
        if not (isinstance(entry, dict) and str(entry.get("tiles")) in options):
            if os.environ.get("JDNN_TUNE") != "1" or safety.fault(Plan(problem, plan.tiles), lowering=True):
                return plan
            safe = [option for option in options.values() if not safety.fault(Plan(problem, option), lowering=True)]
            # JAX's tracing state belongs to a thread, and this one is in the middle of lowering.
            entry = threads.Pool(1, "jdnn-tune").submit(_contest, problem, safe).result()
            _write(key, entry)
    slower = f"the tuner measured XLA faster (see {cache_path()})" if entry.get("xla_wins") else None
    return Plan(problem, options[entry["tiles"]], slower)


def _contest(problem: Product, options: Sequence[tiles.TritonTiles]) -> dict[str, Any]:
    from jdnn.kernels.triton.launch import launch

    def kernel(option: tiles.TritonTiles) -> float:
        return seconds(functools.partial(program.run, Plan(problem, option), launch=launch), problem)

    times = {options[0]: kernel(options[0])}
    for option in options[1:]:
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):  # it needs more than this GPU has
            times[option] = kernel(option)
    best = min(times, key=times.__getitem__)
    plain = seconds(functools.partial(xla.run, problem, platform="cuda"), problem)
    return {
        "problem": str(problem),
        "tiles": repr(best),
        "seconds": times[best],
        "xla_seconds": plain,
        "xla_wins": plain * _XLA_MARGIN < times[best],
    }


def seconds(run: Runner, problem: Product, calls: int = 16, rounds: int = 5) -> float:
    """The median time of one call on made-up arrays, from programs of many calls so that dispatch does not count."""
    rng = np.random.default_rng(0)
    made: dict[int, Any] = {} if problem.layer is None else {problem.layer: np.int32(0)}
    for memory in problem.inputs:
        values = rng.random(memory.stored_shape, np.float32) + 0.5
        made[memory.slot] = (values * 4 if dtypes.is_integer(memory.stored_dtype) else values).astype(
            memory.stored_dtype
        )
    arrays = jax.device_put([made.get(slot, np.int32(0)) for slot in range(max(made) + 1)], hardware.device())

    @jax.jit
    def repeated(arrays: list[jax.Array]) -> jax.Array:
        corners = []
        for _ in range(calls):  # XLA cannot merge calls across the barrier, nor drop one whose corner is returned
            arrays, result = jax.lax.optimization_barrier((arrays, run(arrays)))
            corners.append(result.ravel()[0])
        return jnp.stack(corners)

    def once() -> float:
        start = time.perf_counter()
        repeated(arrays).block_until_ready()
        return (time.perf_counter() - start) / calls

    once()
    return statistics.median(once() for _ in range(rounds))


def _read() -> dict[str, Any]:
    try:
        entries = json.loads(cache_path().read_text())
    except (OSError, ValueError):
        return {}
    return entries if isinstance(entries, dict) else {}


def _write(key: str, entry: dict[str, Any]) -> None:
    path = cache_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(_read() | {key: entry}, file, indent=1)
        os.replace(file.name, path)
    except OSError as error:
        warnings.warn(f"jdnn cannot keep tuned tiles in {path}: {error}", RuntimeWarning, stacklevel=2)
