"""Kernels with channels along the vector: depthwise convolution, pooling, and their backward passes."""
