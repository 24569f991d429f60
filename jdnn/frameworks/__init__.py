"""What `jdnn.nnx` and `jdnn.equinox` share. Nothing here imports a framework."""
