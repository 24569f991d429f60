"""Facts about a graph. An analysis changes no value."""
