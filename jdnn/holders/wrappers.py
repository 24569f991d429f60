"""Pytrees with the leaves of a `Tensor`, which `accelerate` does not take for an array."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jdnn import treemaps
from jdnn.core import storage
from jdnn.holders.dequantizing import Dequantizing
from jdnn.holders.folding import Folding, folded, unfolded, unfolded_shape
from jdnn.tensor import LEAVES, Tensor, unpack

W = TypeVar("W", bound="Wrapper")


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False)
class Wrapper:
    """A file holds it as its `tensor`, which is the layer's weights as matrices if there is a `folding`."""

    tensor: Tensor
    folding: Folding | None = None

    def holding(self: W, tensor: Tensor) -> W:
        return replace(self, tensor=tensor)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(self.tensor, is_leaf=lambda x: x is not self.tensor)
        return list(zip(map(jax.tree_util.GetAttrKey, LEAVES), leaves, strict=False)), (tree, self.folding)

    def tree_flatten(self) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(self.tensor, is_leaf=lambda x: x is not self.tensor)
        return leaves, (tree, self.folding)

    @classmethod
    def tree_unflatten(cls: type[W], static: Any, leaves: Any) -> W:
        tree, folding = static
        if folding is not None:
            treemaps.check_matrices(tree.node_data()[1], leaves)
        return cls(jax.tree.unflatten(tree, leaves), folding)


@jax.tree_util.register_pytree_with_keys_class
class Packed(Dequantizing, Wrapper):
    """Float weights in a kernel's layout, which train. Indexing, operators and `jax.numpy` get their values.

    Optimizers and tree maps see its `data`, and are refused as they would be for its `tensor`.
    """

    def _held(self) -> tuple[Tensor, Folding | None]:
        return self.tensor, self.folding

    @property
    def data(self) -> Any:
        return self.tensor.data

    def stored_values(self) -> jax.Array:
        """In the shape of the layer's weights, and in the stored type."""
        return unfolded(self.folding, unpack(self.tensor))

    def with_data(self, data: Any) -> Packed:
        return self.holding(Tensor(data, format=self.tensor.format))

    def with_values(self, values: Any) -> Packed:
        """Other values, in the same layout and in their own type."""
        if values.shape != (needed := unfolded_shape(self.folding, self.tensor.shape)):
            raise ValueError(f"the new weights must have shape {needed}, got {values.shape}")
        matrices = folded(self.folding, jnp.asarray(values))
        return self.with_data(storage.store(matrices, self.tensor.layout, matrices.dtype))
