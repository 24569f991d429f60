"""Pooling: the workload, and the layers that are measured, in benchdnn's notation."""

from __future__ import annotations

import math
from dataclasses import dataclass

from benchmarks.workloads import F32, Workload, assert_close, random
from jdnn.cli import bench_pooling
from jdnn.cli.layers import pooling_layer

LAYERS = {
    "resnet stem": ("max", "ic64ih112kh3sh2ph1"),
    "vgg 56": ("max", "ic256ih56kh2sh2"),
    "inception 35": ("avg_np", "ic288ih35kh3ph1"),
    "shufflenet shortcut": ("avg_p", "ic240ih28kh3sh2ph1"),
    "resnet head": ("avg_p", "ic2048ih7kh7"),
}


@dataclass(frozen=True)
class Pooling(Workload):
    """The forward pass with channels last, or with the `direction` "gradient" both passes."""

    layer: str
    algorithm: str
    notation: str
    batch: int
    direction: str = "forward"
    op = "pooling"
    kind = "f32"
    flops = 0

    @property
    def name(self):
        return f"{self.algorithm} pool {self.layer} mb{self.batch} {self.direction}"

    @property
    def family(self):
        return self.op, self.direction

    @property
    def shapes(self):
        return pooling_layer(f"mb{self.batch}{self.notation}")

    @property
    def nbytes(self):
        return (8 if self.direction == "gradient" else 4) * (math.prod(self.shapes.src) + math.prod(self.shapes.dst))

    @property
    def src(self):
        return random(self.shapes.src, F32, 0)

    @property
    def diff_dst(self):
        return random(self.shapes.dst, F32, 2)

    def check(self, got, tf32=False):
        """`got` is in logical order; for "gradient" it is that of src. The last image's last channels are checked."""
        sample = slice(-1, None), slice(-20, None)
        results = bench_pooling.exact(self.algorithm, self.shapes.windows, self.src[sample], self.diff_dst[sample])
        assert_close(got[sample], results[self.direction == "gradient"], 2e-4)


def layers(direction):
    return [Pooling(name, *layer, batch, direction) for batch in (1, 16) for name, layer in LAYERS.items()]
