"""Takes a pass of a convolution apart, axis by axis, into sums in which every term is a real multiplication.

Along one axis every pass has the same form: the result at ``p`` sums, over ``t``, the weights at ``t`` times src at
``(p * a + t * d - offset) / b`` wherever that is an integer.

====================  =========  =========  ==============  =========  ==============
Pass                  ``p``      ``t``      ``a``           ``d``      ``b``
====================  =========  =========  ==============  =========  ==============
forward               output     tap        stride          dilation   input dilation
backward data         input      tap        input dilation  -dilation  stride
backward weights      tap        output     dilation        stride     input dilation
====================  =========  =========  ==============  =========  ==============

Which ``t`` give integers depends only on the *phase* of ``p``, its remainder by ``b / gcd(a, b)``. Within a phase, the
index into src is linear in both.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from jdnn.core.windows import Window


@dataclass(frozen=True)
class Progression:
    """`count` indices from `first` on, `step` apart. From each to the next, the index into src moves by `slope`."""

    first: int
    step: int
    count: int
    slope: int


@dataclass(frozen=True)
class Sweep:
    """One phase along one axis. It reads `length` pixels of the padded src, from `lowest` on and `step` apart.

    Attributes:
        origin: The index into src of the first result's first term. It may lie in the padding.
        alike: So many successive phases read the very same pixels, each with the terms after those of the one before.
    """

    results: Progression
    terms: Progression
    origin: int
    alike: int = 1

    @property
    def step(self) -> int:
        return math.gcd(*(x.slope for x in (self.results, self.terms) if x.count > 1)) or 1

    @property
    def lowest(self) -> int:
        return self.origin + min(0, (self.terms.count - 1) * self.terms.slope)

    @property
    def length(self) -> int:
        return sum((x.count - 1) * abs(x.slope) for x in (self.results, self.terms)) // self.step + 1

    def inside(self, extent: int) -> range:
        """Those of the `length` pixels that are no padding, in a src of `extent`."""
        return range(max(0, -(self.lowest // self.step)), min(self.length, (extent - 1 - self.lowest) // self.step + 1))

    def over_padding(self) -> Sweep:
        """For a phase without terms whose results must pass the epilogue all the same: one term that reads padding."""
        return Sweep(replace(self.results, slope=1), Progression(0, 1, 1, 1), -self.results.count)


def sweeps(direction: str, window: Window, extent: int) -> list[Sweep]:
    """The phases along an axis of the image that has this `extent`. Some may have no terms."""
    w, low, outputs = window, window.padding[0], window.positions(extent)
    results, terms, a, d, offset, b = {
        "forward": (outputs, w.size, w.stride, w.dilation, low, w.input_dilation),
        "backward_data": (extent, w.size, w.input_dilation, -w.dilation, -low, w.stride),
        "backward_weights": (w.size, outputs, w.dilation, w.stride, low, w.input_dilation),
    }[direction]
    period, term_step = b // math.gcd(a, b), b // math.gcd(d, b)
    found: list[Sweep] = []
    for p in range(min(period, results)):
        t = next((t for t in range(min(term_step, terms)) if (p * a + t * d - offset) % b == 0), terms)
        sweep = Sweep(
            Progression(p, period, len(range(p, results, period)), period * a // b),
            Progression(t, term_step, len(range(t, terms, term_step)), term_step * d // b),
            (p * a + t * d - offset) // b,
        )
        if found and _continues(found[-1], sweep):
            found[-1] = replace(found[-1], alike=found[-1].alike + 1)
        else:
            found.append(sweep)
    return found


def _continues(earlier: Sweep, sweep: Sweep) -> bool:
    results, terms = (replace(x, first=x.first + earlier.alike) for x in (earlier.results, earlier.terms))
    return sweep == Sweep(results, terms, earlier.origin)
