"""A run as text, JSON and JUnit, and the files that it is compared with."""
