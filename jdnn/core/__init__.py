"""What a `Tensor` is made of: types, storage, scales and meshes; and the ambient settings."""
