"""Whole programs on jdnn. Run one from the checkout as ``python -m examples.NAME``."""
