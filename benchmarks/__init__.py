"""jdnn beside plain JAX, oneDNN, PyTorch, ONNX Runtime and the roofline. Run ``python -m benchmarks --help``."""
