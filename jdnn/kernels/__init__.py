"""Frozen problems, the dispatch among implementations, and the implementations."""
