"""Pure functions from a problem and a machine to tiles. Nothing here knows LLVM."""
