"""Operators that gather and scatter. An index out of range fails the run, as it does in onnxruntime."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.graphs import Run
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Value

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def checked(indices: Value, length: int, run: Run) -> Value:
    """Those on the host are checked where they are used."""
    if isinstance(indices, Tensor):
        run.check((indices >= -length) & (indices < length), f"an index is out of range for an axis of length {length}")
    return indices


@operator("Gather")
def gather(x: Value, indices: Value, *, run: Run, axis: int = 0) -> Value:
    if isinstance(indices, np.ndarray) and (isinstance(x, np.ndarray) or not indices.ndim):
        return x[(*[slice(None)] * (axis % x.ndim), indices, ...)]
    return ct.take(values.to_tensor(x), checked(indices, x.shape[axis], run), axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Value, *, run: Run, axis: int = 0) -> Tensor:
    reached = x[tuple(slice(None if at == axis % x.ndim else length) for at, length in enumerate(indices.shape))]
    return ct.take_along_axis(reached, checked(indices, x.shape[axis], run), axis)


def _columns(indices: Tensor, lengths: Sequence[int], run: Run) -> list[Tensor]:
    return [checked(each, length, run) for each, length in zip(ct.unstack(indices, -1), lengths, strict=False)]


def _grid(shape: Sequence[int]) -> list[Value]:
    return list(np.indices(shape, sparse=True))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, run: Run, batch_dims: int = 0) -> Tensor:
    batches = _grid([*x.shape[:batch_dims], *[1] * (indices.ndim - 1 - batch_dims)])[:batch_dims]
    return x[(*batches, *_columns(indices, x.shape[batch_dims:], run))]


def _scattered(x: Tensor, key: Sequence[Value], updates: Tensor, reduction: Reduction) -> Tensor:
    result = x.copy()
    if reduction == "none":
        result[tuple(key)] = updates
        return result
    if reduction == "mean":
        counts = _scattered(ct.zeros(x.shape, ct.i32), key, ct.ones(updates.shape, ct.i32), "add")
        totals = _scattered(x, key, updates, "add")
        return (totals // (counts + 1) if x.dtype.integer else totals / (counts + 1)).astype(x.dtype)
    ids: Any = 0
    for each, length in zip(key, x.shape, strict=False):
        ids = ids * length + each % length
    rows = result.reshape(math.prod(x.shape[: len(key)]), *x.shape[len(key) :])
    ct.scatter(rows, ids, updates, accumulate=reduction)
    return result


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, run: Run, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    key = _grid(indices.shape)
    key[axis] = checked(indices, x.shape[axis], run)
    return _scattered(x, key, updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, run: Run, reduction: Reduction = "none") -> Tensor:
    return _scattered(x, _columns(indices, x.shape, run), updates, reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    run: Run,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    length = cache.shape[axis]
    places = ct.arange(update.shape[axis]) + (ct.zeros(len(cache), ct.i32) if starts is None else starts)[:, None]
    key = [ct.arange(len(cache))[:, None], places % length if mode == "circular" else checked(places, length, run)]
    return ct.moveaxis(_scattered(ct.moveaxis(cache, axis, 1), key, ct.moveaxis(update, axis, 1), "none"), 1, axis)


def reversed_within(x: Tensor, lengths: Tensor) -> Tensor:
    """x[time, batch, ...], with the first so many steps of each sequence in reverse."""
    steps, ends = ct.arange(len(x))[:, None], lengths.astype(ct.i32)
    return x[ct.where(steps < ends, ends - 1 - steps, steps), ct.arange(x.shape[1])]


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, run: Run, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    run.check((lengths >= 0) & (lengths <= x.shape[time_axis]), "a sequence's length is out of range")
    axes = (time_axis, batch_axis)
    return ct.moveaxis(reversed_within(ct.moveaxis(x, axes, (0, 1)), lengths), (0, 1), axes)
