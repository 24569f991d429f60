"""When each instruction of a program ran, from JAX's profiler, and its share of the time."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax

_CALL = "jdnn.profile"


class Span(NamedTuple):
    """Times are in nanoseconds."""

    name: str
    start: float
    end: float


def median_call(call: Callable[[], Any], repeats: int) -> tuple[Span, list[Span]]:
    """Of `repeats` calls the one of median length, and the instructions that ran in it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        jax.profiler.start_trace(folder, profiler_options=options)
        try:
            for _ in range(repeats):
                with jax.profiler.TraceAnnotation(_CALL):
                    jax.block_until_ready(call())
        finally:
            jax.profiler.stop_trace()
        (path,) = Path(folder).rglob("*.xplane.pb")
        spans = _spans(jax.profiler.ProfileData.from_file(str(path)))
    calls = sorted((span for span in spans if span.name == _CALL), key=lambda span: span.end - span.start)
    median = calls[(len(calls) - 1) // 2]
    inside = (span for span in spans if span.name != _CALL and median.start <= span.start < median.end)
    return median, [span._replace(end=min(span.end, median.end)) for span in inside]


def _spans(data: Any) -> list[Span]:
    """An instruction that hands work to other threads returns early. It is over at the event "end: name".

    That event is the consumer, "_c", of the number that its start produces, "_p".
    """
    started, ends = [], {}
    for event in (event for plane in data.planes for line in plane.lines for event in line.events):
        stats = dict(event.stats)
        if event.name.startswith("end: "):
            ends[event.name.removeprefix("end: "), stats.get("_c")] = event.start_ns
        elif "hlo_op" in stats or event.name == _CALL:
            started.append((Span(event.name, event.start_ns, event.start_ns + event.duration_ns), stats.get("_p")))
    return [span._replace(end=ends.get((span.name, link), span.end)) for span, link in started]


def shares(spans: Iterable[Span]) -> dict[str, float]:
    """The nanoseconds of each name. Where spans overlap, the time goes to the one that began last.

    The span of an operation that XLA spreads over its threads lasts until the last of them is free for it.
    """
    edges = sorted(edge for span in spans for edge in ((span.start, False, span), (span.end, True, span)))
    totals: dict[str, float] = defaultdict(float)
    running: list[Span] = []
    before = 0.0
    for time, is_end, span in edges:
        if running:
            totals[running[-1].name] += time - before
        running.remove(span) if is_end else running.append(span)
        before = time
    return totals
