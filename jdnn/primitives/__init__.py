"""The JAX primitives: abstract evaluation, batching, differentiation, sharding and lowering."""

from jdnn.primitives import batching, gradients, lowering  # noqa: F401  (they register the rules)
