"""What depends on this process: the host's CPU, compiling and linking, and the FFI handler that XLA calls."""
