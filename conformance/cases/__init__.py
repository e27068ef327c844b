"""The cases. None names a backend, and each is seeded by its id."""
