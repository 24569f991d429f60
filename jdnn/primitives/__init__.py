"""The JAX primitives: abstract evaluation, batching, differentiation, sharding and lowering."""
