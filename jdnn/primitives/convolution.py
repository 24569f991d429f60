"""The convolution as a `Contraction`, which gives it the product's batching, derivatives and sharding."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jdnn.core.windows import Window
from jdnn.kernels.convolution import DIRECTIONS, IN_CHANNELS, Convolution, described, forward_dims, role
from jdnn.layouts import Shape
from jdnn.primitives.contraction import Contraction, Factors


@dataclass(frozen=True)
class WindowedContraction(Contraction):
    """Its dims are those of `kernels.convolution.forward_dims`, and any that `jax.vmap` has put before them.

    Attributes:
        extents: Those of the image's spatial axes, which a backward pass could not tell from its operands.
    """

    windows: tuple[Window, ...] = ()
    groups: int = 1
    extents: Shape = ()

    def arranged(self, x: Factors) -> tuple[Contraction, Factors]:
        """Transposing a backward pass gives another of the three, but may leave its factors the other way round."""
        src, weights, dst = (role(dims, len(self.windows)) for dims in (self.src, self.weights, self.dst))
        spec = replace(self, direction=DIRECTIONS[dst])
        if weights == 0 or src == 1:  # the image is never the weights, and the filter never src
            return replace(spec, src=self.weights, weights=self.src), Factors(x.matrix, x.src, x.extras)
        return spec, x

    def sizes(self, x: Factors) -> Shape:
        image, filter, features = forward_dims(len(self.windows), self.groups)
        found = dict(zip((*self.src, *self.weights), (*x.src.shape, *x.matrix.shape), strict=True))
        for axis, (window, extent) in enumerate(zip(self.windows, self.extents, strict=True), start=2):
            found |= {image[axis]: extent, filter[axis]: window.size, features[axis]: window.positions(extent)}
        if IN_CHANNELS in found:
            found[filter[1]] = found[IN_CHANNELS] // self.groups
        else:
            found[IN_CHANNELS] = found[filter[1]] * self.groups
        return tuple(found[dim] for dim in range(len(found)))

    def describe(self, operands: Factors) -> Convolution:
        return Convolution(**vars(super().describe(operands)), windows=self.windows, groups=self.groups)

    def __str__(self) -> str:
        return f"{super().__str__()} {described(self.windows, self.groups)}"
