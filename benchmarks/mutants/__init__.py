"""Measures the suite: how many seeded faults it catches, and whether programs are right afterwards."""
