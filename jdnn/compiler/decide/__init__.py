"""Which candidates are taken, and which weights must be unpacked."""
