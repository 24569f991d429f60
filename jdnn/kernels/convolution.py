"""The description of a convolution: a product with a window in its index map.

It relates three arrays, of which a pass takes two and gives the third:

====================  ==================================  ====================================
image                 ``[..., N, IC, *inputs]``           the forward pass's src
filter                ``[..., OC, IC / groups, *taps]``   its weights
features              ``[..., N, OC, *outputs]``          its dst
====================  ==================================  ====================================

The leading axes come from `jax.vmap`. Each follows a dim that two or all three of the arrays have, as in any product.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from jdnn.core.storage import WHOLE
from jdnn.core.windows import Window
from jdnn.kernels.problem import Dims, Memory, Product

IMAGES, OUT_CHANNELS, IN_CHANNELS = range(3)
"""The first dims. With groups, the filter's second axis has a dim of its own, after the spatial ones."""

DIRECTIONS = ("backward_data", "backward_weights", "forward")
"""By the `role` of the result."""


class Roles(NamedTuple):
    image: Memory
    filter: Memory
    features: Memory


def forward_dims(rank: int, groups: int) -> tuple[Dims, Dims, Dims]:
    """The dims of the image, the filter and the features, with `rank` spatial axes."""
    inputs, taps, outputs = (range(3 + i * rank, 3 + (i + 1) * rank) for i in range(3))
    in_group = IN_CHANNELS if groups == 1 else outputs.stop
    return (IMAGES, IN_CHANNELS, *inputs), (OUT_CHANNELS, in_group, *taps), (IMAGES, OUT_CHANNELS, *outputs)


def role(dims: Dims, rank: int) -> int:
    """Which of the `Roles` has these dims."""
    assert dims[-1] is not None
    return (dims[-1] - 3) // rank


@dataclass(frozen=True)
class Convolution(Product):
    """``features[n, o, y] = sum over i and t of image[n, g * IC / groups + i, x(y, t)] * filter[o, i, t]``.

    Here ``g`` is the group of the channel ``o``, and ``x`` is as the `windows` say. Padding stands for the value 0,
    which is the code of the zero point. The two backward passes are the transposes:

    ====================  ========  ========  ========
    `direction`           src       weights   dst
    ====================  ========  ========  ========
    "forward"             image     filter    features
    "backward_data"       features  filter    image
    "backward_weights"    image     features  filter
    ====================  ========  ========  ========

    All else is as in `Product`, where a row of src is one pixel. The exception is that integer codes whose scales vary
    along the sum, as those of a narrowed src do, are summed in no fixed order.
    """

    windows: tuple[Window, ...] = ()
    groups: int = 1

    @property
    def direction(self) -> str:
        return DIRECTIONS[role(self.dst.dims, len(self.windows))]

    @property
    def roles(self) -> Roles:
        memories = (self.src.data, self.weights.data, self.dst)
        return Roles(*sorted(memories, key=lambda memory: role(memory.dims, len(self.windows))))

    @property
    def is_depthwise(self) -> bool:
        """Whether there are several groups, each of one input channel."""
        return self.groups > 1 and self.groups == self.sizes[IN_CHANNELS]

    @property
    def whole_dims(self) -> tuple[int, ...]:
        own = {dim for dims in forward_dims(len(self.windows), self.groups) for dim in dims if dim is not None}
        return tuple(own - {IMAGES} - ({IN_CHANNELS, OUT_CHANNELS} if self.groups == 1 else set()))

    @property
    def terms(self) -> int:
        rank, (_, filter, features) = len(self.windows), self.roles
        if self.direction == "backward_weights":
            return self.extent(self.k_dims) * math.prod(features.shape[-rank:])
        taps = self.extent(self.k_dims) * math.prod(filter.shape[-rank:])
        if self.direction == "backward_data":
            return taps // self.groups
        return taps if self.groups == 1 else taps * filter.shape[-rank - 1]

    def varies_along_k(self, memory: Memory | None) -> bool:
        return memory is not None and any(
            dim is not None and dim >= 0 and dim not in self.dst.dims for dim in memory.dims
        )

    @property
    def src_groups(self) -> tuple[int, ...]:
        """One pixel's channels of one of the weights' groups, within one of the `groups`.

        So a result depends on nothing outside its window.
        """
        rank, scale = len(self.windows), self.weights.scale
        channels = WHOLE if self.groups == 1 else self.weights.data.shape[-rank - 1]
        if scale is not None and scale.dims[-rank - 1] is not None:
            size = scale.groups[-rank - 1]
            channels = size if self.groups == 1 else math.gcd(size, channels)
        return (*[1] * (len(self.src.data.dims) - rank - 1), channels, *[1] * rank)

    def __str__(self) -> str:
        return f"{super().__str__()}, {described(self.windows, self.groups)}"


def described(windows: tuple[Window, ...], groups: int) -> str:
    return "window " + " x ".join(map(str, windows)) + f", {groups} groups" * (groups > 1)
