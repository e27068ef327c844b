"""The starting point of a new backend."""
