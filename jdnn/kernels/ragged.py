"""The ragged product: rows that lie in groups, each group with its own layer of a stack."""

from __future__ import annotations

from dataclasses import dataclass, fields

import jax
import jax.numpy as jnp
from jax import lax

from jdnn.kernels.problem import LAYER, Product
from jdnn.layouts import ceil_div


@dataclass(frozen=True)
class RaggedProduct(Product):
    """A product without batch dims, in which `LAYER` counts the groups that `row_dim` is cut into.

    If the weights are the stack, each row of src is multiplied by the layer of its group. A row past the last group
    has the sum 0, which goes through the `steps` like any other. If dst is the stack, each of its layers is the sum
    over the rows of one group; then both factors are plain floats and there are no steps.

    An array that has `row_dim` or `LAYER` has it as its first axis, outermost in memory and without blocks or groups.

    `layer` is the slot of the int32 size of each group. These may be anything: see `group_ends`.

    Attributes:
        sparsity: Only one group in so many is expected to have rows. It guides the choice of tiles, and nothing else.
    """

    sparsity: int = 1

    @property
    def row_dim(self) -> int:
        dim = self.src.data.dims[0]
        assert dim is not None
        return dim

    @property
    def sums_rows(self) -> bool:
        """Whether dst is the stack, as in the gradient of the weights."""
        return LAYER in self.dst.dims

    @property
    def group_count(self) -> int:
        return (self.dst if self.sums_rows else self.weights.data).shape[0]

    @property
    def average_rows(self) -> int:
        """Those of a group that has any, if the routing is even."""
        return ceil_div(self.sizes[self.row_dim] * self.sparsity, self.group_count)

    @property
    def whole_dims(self) -> tuple[int, ...]:
        return self.row_dim, LAYER

    def as_dense(self) -> Product:
        """The product of all rows with one layer, whose index is in the slot `layer`."""
        return Product(**{field.name: getattr(self, field.name) for field in fields(Product)})

    def __str__(self) -> str:
        return f"{super().__str__()}, rows in {self.group_count} groups"


def group_ends(sizes: jax.Array, rows: int) -> jax.Array:
    """The row at which each group ends. A negative size counts as 0, and what lies past the last of `rows` is cut off.

    Unsigned sums of clipped sizes cannot wrap before they have reached `rows`, and the maximum holds them there.
    """
    limit = jnp.asarray(rows, jnp.uint32)
    sums = jnp.cumsum(jnp.minimum(jnp.maximum(sizes, 0).astype(jnp.uint32), limit))
    return lax.cummax(jnp.minimum(sums, limit)).astype(jnp.int32)


def group_starts(ends: jax.Array) -> jax.Array:
    return jnp.pad(ends, (1, 0))[:-1]


def group_of(index: jax.Array, ends: jax.Array) -> jax.Array:
    """The group in which each `index` lies; the count of groups for one past the last."""
    return (ends <= index[..., None]).sum(-1, jnp.int32)
