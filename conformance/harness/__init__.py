"""What cases are written with: the catalogue that lists them, and the objects that they work on."""
