"""The library of array functions."""

from crosstie.core.arrays import methods  # noqa: F401
