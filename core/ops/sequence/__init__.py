"""The ops that only sequence models need."""
