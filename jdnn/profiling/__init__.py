"""`profile`: where the time of a compiled function goes."""
