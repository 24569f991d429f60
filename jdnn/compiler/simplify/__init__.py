"""Passes that bring a graph into the form that the patterns expect."""
