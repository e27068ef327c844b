"""Seeded random numbers. Each is a hash of the seed and its place, so every device draws the same bits.

The hash is Threefry-2x32 with 20 rounds, from "Parallel random numbers: as easy as 1, 2, 3" (Salmon and others, 2011).
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core.arrays.creation import Place, arange, asarray
from crosstie.core.arrays.exponentials import log, sqrt
from crosstie.core.arrays.joins import stack
from crosstie.core.arrays.mapping import fits, in_type
from crosstie.core.arrays.trigonometry import cos
from crosstie.core.errors import require
from crosstie.core.graph import Shape, views
from crosstie.core.graph.dtypes import DType, bf16, dtype_of, f16, f32, f64, i32, i64, u32, u64
from crosstie.core.graph.expr import Expr
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Tensor

Seed = int | Tensor | NDArray[Any]
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_PLACES_PER_ROW = 4096


def threefry(first: Expr, second: Expr, key: Expr, other_key: Expr) -> tuple[Expr, Expr]:
    keys = (key, other_key, key ^ other_key ^ _KEY_PARITY)
    first, second = first + keys[0], second + keys[1]
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = (second << turn | second >> (32 - turn) & (2**turn - 1)) ^ first
        first, second = first + keys[group % 3], second + keys[(group + 1) % 3] + group
    return first, second


def _key(seed: Seed, device: Place) -> Tensor:
    """The seed's low and high 32 bits."""
    if isinstance(seed, Tensor):
        require(seed.dtype.integer and seed.size == 1, f"a seed is one integer, not {seed.dtype} {seed.shape}")
        wide = asarray(seed, i64, device).reshape()
        return stack([wide, wide >> 32]).astype(i32)
    require(np.ndim(seed) == 0 and not isinstance(seed, float), f"a seed is one integer, not {seed!r}")
    return asarray(np.array([int(seed) % 2**64], "<u8").view("<i4"), i32, device)


def _words(key: Tensor, shape: Shape, stream: int = 0) -> tuple[Tensor, Tensor]:
    """Two arrays of 32 random bits."""
    size = math.prod(shape)
    require(size < 2**31, f"at most {2**31 - 1:,} random numbers are drawn at once, not {size:,}")
    places = (arange(0, size, _PLACES_PER_ROW)[:, None] + arange(min(size, _PLACES_PER_ROW))).reshape(-1)[:size]
    operands = [places.reshape(shape), stream, key[0], key[1]]
    return in_type(i32, lambda *words: threefry(*words)[0], operands), in_type(
        i32, lambda *words: threefry(*words)[1], operands
    )


@eager
def _uniform(key: Tensor, shape: Shape, dtype: DType, stream: int = 0) -> Tensor:
    require(dtype.floating, f"these random numbers are floats, not {dtype}")
    high, low = _words(key, shape, stream)
    if dtype is f64:
        return ((high & (2**26 - 1)).astype(f64) * 2**27 + (low & (2**27 - 1))) / (1 << 53)
    # With more digits than the type has, a value could round up to 1.
    digits = {f16: 11, bf16: 8}.get(dtype, 24)
    return ((high & ((1 << digits) - 1)).astype(f32) / (1 << digits)).astype(dtype)


@eager
def _normal(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    require(dtype.floating, f"these random numbers are floats, not {dtype}")
    length, angle = (_uniform(key, shape, dtype.compute, stream) for stream in (1, 2))
    return (sqrt(-2 * log(1 - length)) * cos((angle - 0.5) * math.tau)).astype(dtype)


@eager
def _integers(key: Tensor, shape: Shape, low: int, high: int, dtype: DType) -> Tensor:
    upper, lower = (word.astype(u32).astype(u64) for word in _words(key, shape, 3))
    bits = upper << 32 | lower
    return ((bits % (high - low) if high - low < 2**64 else bits) + low % 2**64).astype(dtype)


def random_uniform(seed: Seed, shape: int | Sequence[int], dtype: object = f32, device: Place = None) -> Tensor:
    """Floats that are uniform from 0 up to 1. The seed is an integer, or an array of one, which a program can change.

    >>> x = ct.random_uniform(7, 10_000)
    >>> bool(ct.all(x == ct.random_uniform(7, 10_000))), round(ct.mean(x).item(), 1)
    (True, 0.5)
    """
    return _uniform(_key(seed, device), views.shape_of(shape), dtype_of(dtype))


def random_normal(seed: Seed, shape: int | Sequence[int], dtype: object = f32, device: Place = None) -> Tensor:
    """Floats that are normal, with mean 0 and variance 1. The seed is as in `random_uniform`.

    >>> round(ct.std(ct.random_normal(7, 10_000)).item(), 1)
    1.0
    """
    return _normal(_key(seed, device), views.shape_of(shape), dtype_of(dtype))


def random_integers(
    seed: Seed, shape: int | Sequence[int], low: int, high: int, dtype: object = i32, device: Place = None
) -> Tensor:
    """Integers that are uniform from `low` up to `high`, which is left out. The seed is as in `random_uniform`.

    >>> print(ct.unique(ct.random_integers(7, 1000, 1, 7)).values)
    [1 2 3 4 5 6]
    """
    dtype, low, high = dtype_of(dtype), views.length_of(low), views.length_of(high)
    require(
        dtype.integer and low < high and fits(low, dtype) and fits(high - 1, dtype),
        f"cannot draw {dtype} from {low} up to {high}",
    )
    return _integers(_key(seed, device), views.shape_of(shape), low, high, dtype)
