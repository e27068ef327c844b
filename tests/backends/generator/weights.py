"""Random weights of any type, in which every bit of a block varies."""

import numpy as np

import crosstie as ct
from crosstie.core.graph.formats import FORMATS


def random_weights(dtype, rows, columns, seed=0, experts=None):
    rng, leading = np.random.default_rng(seed), (rows,) if experts is None else (experts, rows)
    if not dtype.quantised:
        return ct.constant(rng.normal(0, 0.1, (*leading, columns)), dtype)
    pool = rng.integers(0, 256, (8192, dtype.itemsize), np.uint8)
    largest = np.abs(FORMATS[dtype].read(FORMATS[dtype].weight, pool)).max(axis=-1)
    blocks = rng.choice(pool[(largest > 0.01) & (largest < 0.5)], (*leading, columns // dtype.block))
    return ct.lazy_constant(lambda: blocks.reshape(*leading, -1), (*leading, columns), dtype)
