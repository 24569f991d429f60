"""From tiles to LLVM IR."""
