"""`convert`: which weights are stored how, and the calibration of their rounding."""
