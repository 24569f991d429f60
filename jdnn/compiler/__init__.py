"""The compiler behind `accelerate`, from a jaxpr to one that calls kernels. `pipeline.py` lists its passes."""
