"""Seeded values for operands, and the layouts that they can be put in."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.conformance.errors import UsageError
from crosstie.core.graph import Bytes, Role, Shape, Storage, View, dense_nbytes
from crosstie.core.graph.dtypes import BASIC_TYPES, DType, boolean, f64, to_stored, u8
from crosstie.core.graph.expr import evaluate
from crosstie.core.graph.formats import FORMATS
from crosstie.core.tracing.tensor import Tensor

Array = NDArray[Any]
POISON = 0xFF
"""A NaN in every float type, and no value that a boolean may take."""
MOST_ELEMENTS = 2**27
LAYOUTS = ["offset", "unaligned", "padded", "stepped", "transposed", "reversed", "broadcast"]
WRITABLE_LAYOUTS = LAYOUTS[:-1]
_EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, np.inf, -np.inf, np.nan, 1e-20, 6e4, -6e4, 100.0, -100.0)
_INTEGER_EDGES = (0, 1, -1, 2, -2, 7, -7, 31, 32, 33, 255, 2**24 + 1, 2**31 - 1, -(2**31))


def check_size(shape: Shape) -> None:
    if math.prod(shape) > MOST_ELEMENTS:
        raise UsageError(f"an operand of shape {shape} is too large: the oracle takes {MOST_ELEMENTS:,} elements")


def poisoned(nbytes: int) -> Bytes:
    return np.full(nbytes, POISON, np.uint8)


def _integers_of_every_length(rng: np.random.Generator, shape: Shape, dtype: DType, edges: bool) -> Array:
    """With `edges`, those beside the powers of two at which a byte, a word or the type itself ends."""
    if edges:
        powers = rng.choice(np.array([0, 5, 7, 8, 15, 16, 31, 32, 63]), shape)
        drawn = (rng.choice([-1, 1], shape) << powers) + rng.integers(-1, 2, shape)
    else:
        drawn = rng.integers(-(2**63), 2**63, shape) >> rng.integers(64 - dtype.bits, 64, shape)
    return to_stored(drawn, dtype)


def random_values(rng: np.random.Generator, shape: Shape, dtype: DType, kind: str = "normal") -> Array:
    check_size(shape)
    if kind not in ("normal", "positive", "wide", "edges", "ties", "sparse"):
        raise UsageError(f"there are no values called {kind!r}")
    if dtype is boolean:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype is u8:
        return rng.integers(0, 256, shape)
    if dtype.integer and dtype not in BASIC_TYPES and kind in ("wide", "edges"):
        return _integers_of_every_length(rng, shape, dtype, kind == "edges")
    if kind == "edges":
        return rng.choice(np.array(_EDGES if dtype.floating else _INTEGER_EDGES), shape)
    if kind == "ties":
        return rng.integers(-3, 4, shape)
    if not dtype.floating:
        limit = 2**31 if kind == "wide" else 100
        return rng.integers(1 if kind == "positive" else -limit, limit, shape)
    normal: Array = np.asarray(rng.standard_normal(shape) if dtype is f64 else rng.standard_normal(shape, np.float32))
    if kind == "wide":
        return np.asarray(normal * 10 ** rng.uniform(-3, 2, shape))
    if kind == "sparse":
        return np.asarray(normal * (np.arange(shape[-1]) == rng.integers(0, shape[-1], (*shape[:-1], 1))))
    return np.abs(normal) + 0.25 if kind == "positive" else normal


@functools.cache
def _scale_fields(dtype: DType) -> tuple[int, ...]:
    """The offsets in a block of its f16 numbers, the scale first."""
    halves = (step for step in FORMATS[dtype].weight.steps if step.op == "f16_from_bits")
    return tuple(min(int(evaluate(load.args[0])) for load in half.steps if load.op == "byte") for half in halves)


def _blocks(rng: np.random.Generator, count: int, dtype: DType, scale: float) -> Bytes:
    blocks = rng.integers(0, 256, (count, dtype.itemsize), np.uint8)
    for offset in _scale_fields(dtype):
        halves = (rng.uniform(0.5, 1.5, (count, 1)) * rng.choice([-scale, scale], (count, 1))).astype(np.float16)
        blocks[:, offset : offset + 2] = halves.view(np.uint8)
    if not _scale_fields(dtype):
        blocks[:, 0] = 128 + round(np.log2(scale)) + rng.integers(-1, 2, count)
    return blocks


@functools.cache
def _spread(dtype: DType) -> float:
    sample = FORMATS[dtype].read(FORMATS[dtype].weight, _blocks(np.random.default_rng(0), 64, dtype, 1.0))
    return float(np.sqrt(np.square(sample).mean()))


def random_weights(rng: np.random.Generator, shape: Shape, dtype: DType, spread: float = 0.05) -> Array:
    """Raw weights. Blocks are random bytes under sane scales, which reaches codes that no quantiser would choose."""
    check_size(shape)
    if not dtype.quantised:
        return to_stored(rng.standard_normal(shape, np.float32) * np.float32(spread), dtype)
    if shape[-1] % dtype.block:
        raise UsageError(f"rows of {dtype} hold whole blocks of {dtype.block}, which {shape[-1]} does not")
    blocks = _blocks(rng, dense_nbytes(shape, dtype) // dtype.itemsize, dtype, spread / _spread(dtype))
    return blocks.reshape(*shape[:-1], shape[-1] // dtype.block * dtype.itemsize)


def laid_out(shape: Shape, dtype: DType, layout: str) -> View:
    """A view of this shape, in a new storage that may be larger than it."""

    def base(*lengths: int) -> Tensor:
        return Tensor(View.dense(Storage(dense_nbytes(lengths, dtype), Role.STATE), lengths, dtype))

    if layout in ("offset", "unaligned"):
        view = base(*shape).view
        offset = 48 if layout == "offset" else dtype.itemsize
        view.storage.nbytes += offset
        return view._replace(offset=offset)
    if layout not in ("dense", *LAYOUTS):
        raise UsageError(f"there is no layout {layout!r}; the layouts are dense, {', '.join(LAYOUTS)}")
    if layout == "dense" or not shape:
        return base(*shape).view
    if layout == "broadcast":
        axis = next((axis for axis, length in enumerate(shape) if length > 1), 0)
        view = base(*shape[:axis], 1, *shape[axis + 1 :]).view
        return view._replace(shape=shape, strides=(*view.strides[:axis], 0, *view.strides[axis + 1 :]))
    if layout == "padded":
        return base(*shape[:-1], shape[-1] + max(8, dtype.block)).view._replace(shape=shape)
    if layout == "stepped":
        return base(*shape[:-1], 2 * shape[-1])[..., ::2].view
    return (base(*shape[::-1]).T if layout == "transposed" else base(*shape)[..., ::-1]).view
