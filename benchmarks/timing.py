"""The method: check each contender, then time them in turn and take medians."""

from __future__ import annotations

import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import machine


class Unsupported(Exception):
    """A contender has no kernel for a workload."""


@dataclass
class Runner:
    """One way to compute a workload, ready to be called.

    Attributes:
        call: Computes the workload `repeats` times. On a GPU it only starts to.
        read: Turns what `call` gave into a NumPy array for the workload's check.
        wait: Blocks until what `call` gave is computed.
        details: What the report should say of it.
        chained: Builds a runner that makes several calls in one program, and so shares the cost of dispatch.
    """

    call: Callable[[], Any]
    read: Callable[[Any], np.ndarray] = np.asarray
    wait: Callable[[Any], Any] = lambda result: None
    repeats: float = 1
    details: dict[str, Any] = field(default_factory=dict)
    chained: Callable[[], Runner] | None = None


def peer_of(label):
    """Labels read "peer/form"."""
    return label.partition("/")[0]


def settle():
    """Waits until the process is idle: the threads of OpenMP, BLAS and XLA spin for a while after their work."""
    for _ in range(20):
        before = time.process_time()
        time.sleep(0.006)
        if time.process_time() - before < 0.002:
            return


def host_clock(runner, seconds):
    """The times of single calls, each waited for: at least one, and as many as fit into `seconds`."""
    samples, end = [], time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        runner.wait(runner.call())
        samples.append((time.perf_counter() - start) / runner.repeats)
    return samples


def device_clock(runner, seconds, calls=20):
    """The time for which a call keeps the GPU busy, from JAX's profiler, which sees PyTorch's kernels too."""

    def burst():
        start = time.perf_counter()
        for _ in range(calls):
            result = runner.call()
        runner.wait(result)
        return time.perf_counter() - start

    elapsed = burst()
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            burst()
        profiles = (jax.profiler.ProfileData.from_file(str(path)) for path in Path(folder).rglob("*.xplane.pb"))
        busy = sum(map(busy_seconds, profiles))
    if not busy:
        warnings.warn("the profiler saw no GPU kernel: these times include the launches", stacklevel=1)
        runner.details["clock"] = "host"
    return [(busy or elapsed) / calls / runner.repeats]


def busy_seconds(profile):
    """The length of the union of all events on a profile's GPU streams."""
    spans = sorted(
        (event.start_ns, event.start_ns + event.duration_ns)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )
    total = reached = 0
    for start, end in spans:
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total * 1e-9


@dataclass
class Referee:
    """Measures workloads, and learns which forms are too slow to be worth trying on larger ones.

    Attributes:
        rounds: How often each contender gets a turn; up to twice as often while its turns disagree.
        turn: The seconds that a turn lasts.
        patience: The seconds after which a contender that is far behind gets no further turn.
    """

    rounds: int = 3
    turn: float = 0.015
    patience: float = 0.1
    clock: Callable[[Runner, float], list[float]] = host_clock
    _outclassed: dict[Any, float] = field(default_factory=dict)

    def measure(self, workload, entries):
        """Takes ``{label: (workload, build)}``; gives seconds, details and reasons for absence, each by label."""
        runners, first, absent = self._prepare(workload, entries)
        samples = defaultdict(list)
        for turn in range(2 * self.rounds - 1):
            previous = None
            times = {label: statistics.median(samples[label] or [first[label]]) for label in runners}
            for label, runner in runners.items():
                if self._is_done(label, times, turn) or (turn >= self.rounds and _agree(samples[label])):
                    continue
                if peer_of(label) != previous:
                    settle()
                previous = peer_of(label)
                if times[label] < self.turn:  # wakes the threads and fills the caches
                    runner.wait(runner.call())
                samples[label].append(statistics.median(self.clock(runner, self.turn)))
        times = {label: statistics.median(values) for label, values in samples.items()}
        for label, seconds in times.items():
            self._outclassed.pop((label, workload.family), None)
            if seconds > 2 * _to_beat(label, times):
                self._outclassed[label, workload.family] = seconds / (workload.flops or workload.nbytes)
        return times, {label: runner.details for label, runner in runners.items() if runner.details}, absent

    def _prepare(self, workload, entries):
        runners, first, absent = {}, {}, {}

        def enter(label, own, build):
            try:
                runner = build()
                start = time.perf_counter()
                runner.wait(result := runner.call())
                first[label] = (time.perf_counter() - start) / runner.repeats
                if own is not None:
                    own.check(runner.read(result), tf32=machine.on_gpu())
                runners[label] = runner
            except Unsupported as reason:
                absent[label] = f"unsupported: {reason}"
            except Exception as error:  # one contender's fault must not end the run
                absent[label] = f"FAILED: {type(error).__name__}: {str(error).strip()[:300]}"

        for label, (own, build) in entries.items():
            expected = self._outclassed.get((label, workload.family), 0) * (workload.flops or workload.nbytes)
            if expected > self.patience:
                absent[label] = "outclassed: over twice as slow as another peer or form on a smaller workload"
            else:
                enter(label, own, build)
        ours = runners.get("jdnn")
        if ours and ours.chained and not machine.on_gpu() and min(host_clock(ours, 0.002)) < 1e-3:
            enter("chained", workload, ours.chained)
        return runners, first, absent

    def _is_done(self, label, times, turn):
        """Further turns would change no conclusion: the form is far behind, or slow and far behind jdnn."""
        if turn == 0 or peer_of(label) in ("jdnn", "chained"):
            return False
        ours = min((seconds for other, seconds in times.items() if peer_of(other) == "jdnn"), default=0)
        slow = turn * times[label] > self.patience and times[label] > 3 * ours
        return slow or (times[label] > 2 * _to_beat(label, times) and (turn > 1 or times[label] > 2 * self.turn))


def _agree(samples):
    """Whether most turns came near the best, which they do not if something else had the processor."""
    return statistics.median(samples) < 1.1 * min(samples)


def _to_beat(label, times):
    """The best time among a peer's forms or, for PyTorch and ONNX Runtime, among all the libraries."""
    peer = peer_of(label)
    rivals = ("jax", "onednn", "torch", "onnxruntime") if peer in ("torch", "onnxruntime") else (peer,)
    return min(seconds for other, seconds in times.items() if peer_of(other) in rivals)
