"""Compile a function of arrays, run it on the best device present, and look at its plan."""

import numpy as np

import crosstie as ct


def step(cache, x, w):
    y = ct.softmax(ct.rms_norm(x, eps=1e-6) @ w.T, axis=-1)
    cache[:, 2:6] = y  # writes into the caller's array
    return ct.sum(y, axis=0)


x, w = np.random.default_rng(0).normal(size=(2, 4, 16))
cache = ct.zeros((4, 8))
run = ct.jit(step, strict=True)
total = np.asarray(run(cache, x, w))

print(run.plan(cache, x, w).explain())
np.testing.assert_allclose(np.asarray(cache).sum(axis=0)[2:6], total, rtol=1e-5)
print(f"\nThe four rows sum to {total.sum():.3f}.")
