"""What `jdnn.nnx`, `jdnn.equinox` and `jdnn.optax` share. Nothing here imports a framework."""
