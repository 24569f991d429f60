"""Calibration for static int8: counts the values at each site, and chooses the range that rounds them best."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.compiler.graph import Node
from jdnn.conversion.calibration import calls_of
from jdnn.conversion.calls import Call
from jdnn.conversion.decisions import Program
from jdnn.conversion.replay import Replay
from jdnn.conversion.sites import Sites, Slot
from jdnn.conversion.sums import on_host
from jdnn.formats import Range

_BINS = 1 << 16
_ENDS = 2.0 ** (np.arange(64) / -16)
"""The shares of the extreme value that are tried as an end of the range."""


def _edges(offset: int) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (np.arange(_BINS, dtype=np.uint32) << 16 | offset).view(np.float32).astype(np.float64)


@dataclass(frozen=True)
class Histogram:
    """How many values begin with each 16 bits. That needs no range beforehand, and is as fine as the codes are."""

    counts: np.ndarray

    def _filled(self, offset: int = 0) -> tuple[np.ndarray, np.ndarray]:
        return _edges(offset)[self.counts > 0], self.counts[self.counts > 0]

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self._filled()[0]).all())

    def best_range(self) -> Range | None:
        """That with the least squared error. It holds zero exactly. None if there is nothing else to hold."""
        (values, counts), top = self._filled(0x8000), Range.top
        values, counts = values[abs(values) > 2.0**-100], counts[abs(values) > 2.0**-100]
        if not values.size:
            return None
        lows, highs = min(values.min(), 0) * _ENDS, max(values.max(), 0) * _ENDS
        below = np.square(np.maximum(lows[:, None] - values, 0)) @ counts
        above = np.square(np.maximum(values - highs[:, None], 0)) @ counts
        steps = (highs - lows[:, None]) / top
        low, high = np.unravel_index(np.argmin(below[:, None] + above + counts.sum() * steps**2 / 12), steps.shape)
        return Range(float(np.float32(steps[low, high])), round(-lows[low] / steps[low, high]))

    def beyond(self, own: Range) -> int:
        """The values that saturate: they lie more than half a step outside."""
        (values, counts), (low, high) = self._filled(), own.ends
        return int(counts[(values < low - own.scale / 2) | (values > high + own.scale / 2)].sum())


def counted(
    example: Call, keys: Collection[int], paths: Mapping[int, str], batches: Iterable[Any]
) -> tuple[Sites, dict[Slot, Histogram]]:
    """Runs the float model on each batch. The sites are those of the first."""
    counts: dict[Slot, np.ndarray] = defaultdict(lambda: np.zeros(_BINS, np.int64))
    found: list[Sites] = []

    def add(slot: Slot, bins: np.ndarray) -> None:
        counts[slot] += np.bincount(bins.ravel(), minlength=_BINS)

    def compiled(program: Program) -> Any:
        def tap(program: Program, node: Node, arguments: list[Any]) -> list[Any]:
            if site := sites.at.get(node):
                bits = jax.lax.bitcast_convert_type(jnp.asarray(arguments[site.position], np.float32), np.uint32)
                on_host(lambda bins: add(site.slot, bins), (bits >> np.uint32(16)).astype(np.uint16))
            return arguments

        found.append(sites := Sites(program, keys))
        run = jax.jit(lambda arguments: Replay((tap,))(program, arguments)[1])
        return lambda number, arguments: jax.block_until_ready(run(arguments))

    for number in calls_of(example, paths, batches, compiled):
        jax.effects_barrier()
        if broken := next((slot for slot, own in counts.items() if not Histogram(own).is_finite), None):
            came = f"batch {number} gives {paths[broken.key]!r} a NaN or an infinity"
            raise ValueError(f"calibration must give each product finite inputs, and {came}")
    return found[0], {slot: Histogram(own) for slot, own in counts.items()}
