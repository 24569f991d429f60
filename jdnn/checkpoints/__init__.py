"""Trees of arrays and `Tensor`s in files."""
