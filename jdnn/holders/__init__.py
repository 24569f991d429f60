"""What a converted layer keeps its `Tensor` in. Checkpoints and optimizers know these too."""
