"""`profile`: compiles a function, runs it under JAX's profiler, and adds up the time of equal work."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import jax

from jdnn.core import tracing
from jdnn.profiling import hlo, timeline
from jdnn.profiling.table import Profile, Timing


def profile(fn: Callable[..., Any], *args: Any, repeats: int = 5, **kwargs: Any) -> Profile:
    """The time of each kernel call in ``jax.jit(fn)(*args, **kwargs)``, and of each operation that is left to XLA.

    The whole program is compiled and run, once to warm up and then `repeats` times under JAX's profiler. The call of
    median length is reported. Arguments that are no arrays are passed as they are, and none is donated. CPU only.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    if not isinstance(repeats, int) or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, got {repeats!r}")
    profiled, arrays = tracing.of_arrays(fn, args, kwargs)
    if abstract := [x for x in arrays.values() if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer)]:
        raise TypeError(f"profile runs fn, so args must hold values, got a {type(abstract[0]).__name__}")
    arrays = jax.device_put(arrays)
    compiled = jax.jit(profiled).lower(arrays).compile()
    results = jax.block_until_ready(compiled(arrays))
    if others := {device.platform for x in results for device in x.devices()} - {"cpu"}:
        raise NotImplementedError(f"profile needs a CPU, and fn runs on {others.pop()}: use jax.profiler.trace")
    del results
    call, spans = timeline.median_call(lambda: compiled(arrays), repeats)
    return Profile(_rows(compiled.as_text() or "", spans), (call.end - call.start) * 1e-9)


def _rows(text: str, spans: list[timeline.Span]) -> tuple[Timing, ...]:
    calls = Counter(span.name for span in spans)
    scopes: dict[hlo.Work, dict[str, str]] = defaultdict(dict)
    for name, work, scope in hlo.instructions(text):
        if name in calls:
            scopes[work][name] = scope
    known = {name for names in scopes.values() for name in names}
    shares = timeline.shares(span for span in spans if span.name in known)
    rows = (
        Timing(
            *work,
            scopes=tuple(dict.fromkeys(filter(None, names.values()))),
            calls=sum(calls[name] for name in names),
            seconds=1e-9 * sum(shares.get(name, 0) for name in names),
        )
        for work, names in scopes.items()
    )
    return tuple(sorted(rows, key=lambda row: -row.seconds))
