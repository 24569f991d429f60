"""Convolutions: the workload, and the layers that are measured, in benchdnn's notation."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from benchmarks.workloads import KINDS, S32, Workload, assert_close, random
from jdnn.cli.layers import convolution_layer

DENSE = {
    "resnet stem": "ic3ih224oc64kh7sh2ph3",
    "resnet 56 3x3": "ic64ih56oc64kh3ph1",
    "resnet 56 1x1": "ic64ih56oc256kh1",
    "resnet 56 1x1 by 2": "ic256ih56oc128kh1sh2",
    "resnet 28 3x3": "ic128ih28oc128kh3ph1",
    "resnet 28 3x3 by 2": "ic256ih28oc256kh3sh2ph1",
    "resnet 14 3x3": "ic256ih14oc256kh3ph1",
    "resnet 14 1x1": "ic1024ih14oc256kh1",
    "resnet 7 3x3": "ic512ih7oc512kh3ph1",
    "mobilenet stem": "ic3ih224oc32kh3sh2ph1",
    "mobilenet 14 1x1": "ic512ih14oc512kh1",
    "shufflenet grouped": "g3ic240ih28oc240kh1",
    "patch embedding": "ic3ih224oc768kh16sh16",
    "whisper stem": "ic80iw3000oc384kw3pw1",
}
"""One layer of each kind and size that these models have."""
DEPTHWISE = {
    "mobilenet 112 depthwise by 2": "g64ic64ih112oc64kh3sh2ph1",
    "mobilenet 56 depthwise": "g128ic128ih56oc128kh3ph1",
    "mobilenet 14 depthwise": "g512ic512ih14oc512kh3ph1",
    "convnext 14 depthwise": "g384ic384ih14oc384kh7ph3",
}


@dataclass(frozen=True)
class Convolution(Workload):
    """One pass, or with the `direction` "gradient" all three, from plain arrays as a framework has them.

    Attributes:
        layout: That of the images, for two spatial axes; with one, its "h" is left out.
    """

    layer: str
    notation: str
    batch: int
    direction: str = "forward"
    kind: str = "f32"
    layout: str = "nhwc"
    op = "convolution"

    @property
    def name(self):
        return f"{self.kind} {self.layer} mb{self.batch} {self.layout} {self.direction}"

    @property
    def family(self):
        return self.op, self.kind, self.direction, self.layer in DEPTHWISE

    @property
    def shapes(self):
        return convolution_layer(f"mb{self.batch}{self.notation}")

    @property
    def tag(self):
        return self.layout if len(self.shapes.windows) == 2 else self.layout.replace("h", "")

    @property
    def types(self):
        return KINDS[self.kind]

    @property
    def flops(self):
        passes = 3 if self.direction == "gradient" else 1
        return 2 * passes * math.prod(self.shapes.dst) * math.prod(self.shapes.weights[1:])

    @property
    def nbytes(self):
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(self.shapes, self.types, strict=False))

    @property
    def src(self):
        return random(self.shapes.src, self.types[0], 0)

    @property
    def weights(self):
        return random(self.shapes.weights, self.types[1], 1)

    @property
    def diff_dst(self):
        return random(self.shapes.dst, self.types[2], 2)

    def check(self, got, tf32=False):
        """`got` is in logical order; for "gradient" it is that of the weights. A sample is summed term by term."""
        result = {"forward": 2, "backward_data": 0}.get(self.direction, 1)
        shape, arrays = self.shapes[result], (self.src, self.weights, self.diff_dst)
        places = np.random.default_rng(0).integers(0, shape, (24, len(shape))).tolist()
        expected = np.array([self._value(result, place, *arrays) for place in places])
        tolerance = 0 if self.types[2] == S32 else 2e-4 if self.kind == "f32" and not tf32 else 5e-2
        assert_close(got.reshape(shape)[tuple(np.transpose(places))], expected, tolerance)

    def _value(self, result, place, src, weights, diff_dst):
        """One value of the array with the number `result` among src, the weights and dst."""
        layer, (first, second, *position) = self.shapes, place
        meetings = []  # along each axis, the input, tap and output indices that meet at this position
        for window, extent, count, at in zip(layer.windows, layer.src[2:], layer.dst[2:], position, strict=True):
            taps, outputs = np.indices((window.size, count)).reshape(2, -1)
            found = np.stack([outputs * window.stride + taps * window.dilation - window.padding[0], taps, outputs])
            meetings.append(found[:, (found[0] >= 0) & (found[0] < extent) & (found[result] == at)])
        x, t, y = ((..., *np.ix_(*indices)) for indices in zip(*meetings, strict=True))
        inputs, outputs = layer.weights[1], layer.weights[0] // layer.groups
        if result == 2:
            factors = src[first, second // outputs * inputs :][:inputs][x], weights[second][t]
        elif result == 0:
            group = slice(second // inputs * outputs, (second // inputs + 1) * outputs)
            factors = diff_dst[first, group][y], weights[group, second % inputs][t]
        else:
            factors = src[:, first // outputs * inputs + second][x], diff_dst[:, first][y]
        return np.vdot(*(factor.astype(np.float64) for factor in factors))


def layers(direction, kind="f32", layout="nhwc", batches=(1, 16), named=DENSE | DEPTHWISE):
    """Each layer once, with the `batches` in turn. A first layer, whose src is the data, has no backward data pass."""
    wanted = {name: text for name, text in named.items() if direction != "backward_data" or "ic3i" not in text}
    pairs = sorted(zip(itertools.cycle(batches), wanted.items()), key=lambda pair: pair[0])
    return [Convolution(name, text, batch, direction, kind, layout) for batch, (name, text) in pairs]
