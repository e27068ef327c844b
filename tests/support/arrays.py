"""Data and comparisons for tests in which numpy judges crosstie's arrays."""

import numpy as np
import pytest

import crosstie as ct
from tests.support.devices import BACKENDS
from tests.support.effort import WHOLE

FLOATS = ("float16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
TYPES = ("bool", *INTEGERS, *FLOATS)
_TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}


def on_devices_and_types(types=TYPES, sample=("float32", "int64")):
    """Every type on the reference, and under `slow` on cpu. Others get the sample, or with CROSSTIE_WHOLE all."""
    runs = [
        pytest.param(
            device,
            dtype,
            id=f"{device}-{dtype}",
            marks=[pytest.mark.needs_device(device), *([] if device == "reference" else [pytest.mark.slow])],
        )
        for device in BACKENDS
        for dtype in types
        if WHOLE or device in ("reference", "cpu") or dtype in sample
    ]
    return pytest.mark.parametrize(("device", "dtype"), runs)


def edges(dtype):
    """The values at which functions of this type go wrong, and some ordinary ones. None is subnormal."""
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        wanted = {0, 1, 2, 3, 7, 31, 32, 64, 100, -1, -2, -7, -100, low, low + 1, high // 2 + 1, high - 1, high}
        return np.array(sorted(each for each in wanted if low <= each <= high), dtype)
    sizes = [0, 1e-3, 0.1, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 6.2831855, 30, 1000, np.inf]
    sizes += [] if dtype == "float16" else [1e-12, 1e9]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def ordinary(rng, shape, dtype):
    if dtype in FLOATS:
        return (rng.integers(-16, 17, shape) / 8).astype(dtype)
    return rng.integers(0 if dtype == "bool" or dtype[0] == "u" else -5, 2 if dtype == "bool" else 6, shape).astype(
        dtype
    )


def departure(found, expected, slack=0.0):
    """Words for how a result differs from numpy's in type, shape or value. Empty when it does not."""
    found, expected = np.asarray(found), np.asarray(expected)
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"{found.dtype}{found.shape}, not {expected.dtype}{expected.shape}"
    right = found == expected
    if found.dtype.kind == "f":
        tolerance = _TOLERANCES[found.dtype.name]
        floor = np.finfo(found.dtype).tiny + tolerance * np.asarray(slack, np.float64)
        with np.errstate(all="ignore"):
            right = np.isclose(found.astype(np.float64), expected, tolerance, floor, equal_nan=True)
    wrong = np.argwhere(~np.asarray(right))
    return "; ".join(f"{found[*at]} at {at.tolist()}, not {expected[*at]}" for at in wrong[:3])


def run(function, device, *arguments):
    """One program for many results, since compiling is what takes the time."""
    return ct.jit(function, device).submit(*arguments).result()
