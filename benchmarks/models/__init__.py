"""Whole models that were not written for jdnn, through `convert` and `accelerate` and nothing else."""
