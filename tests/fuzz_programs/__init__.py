"""A differential fuzzer for whole programs: `accelerate` against plain JAX. `python -m tests.fuzz_programs` runs it."""
