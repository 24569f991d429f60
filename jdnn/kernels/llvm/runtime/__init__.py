"""The host, compiling and linking, and the FFI handler."""
