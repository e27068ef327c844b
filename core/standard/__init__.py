"""The Python array API standard over the array library. `crosstie.array_api` is its namespace."""
