"""Operators whose results have shapes that depend on values. The host finds the entries, between programs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.graphs import Run
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Known, Value


@operator("NonZero", between_programs=True, converts=True)
def non_zero(x: Known, *, run: Run) -> Value:
    return run.on_device(np.argwhere(x).T.astype(np.int64))


@operator("Compress", between_programs=True)
def compress(x: Value, condition: Known, *, run: Run, axis: int | None = None) -> Value:
    chosen, length = np.flatnonzero(condition), x.size if axis is None else x.shape[axis]
    return run.compute(_chosen, x, chosen[chosen < length], axis)


def _chosen(x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    return ct.take(x.ravel() if axis is None else x, indices, axis or 0)


@operator("Unique", between_programs=True)
def unique(x: Known, *, run: Run, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    found, first, inverse, counts = np.unique(x, True, True, True, axis=axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    places = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return tuple(map(run.on_device, (np.take(found, order, axis or 0), *(each.astype(np.int64) for each in places))))


def _corners(boxes: NDArray[Any], centred: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    first, second = boxes[:, :2], boxes[:, 2:]
    return (
        (first - second / 2, first + second / 2) if centred else (np.minimum(first, second), np.maximum(first, second))
    )


@operator("NonMaxSuppression", between_programs=True)
def non_max_suppression(
    boxes: Known,
    scores: Known,
    most: Known | None = None,
    overlap_limit: Known | None = None,
    least_score: Known | None = None,
    *,
    run: Run,
    center_point_box: int = 0,
) -> Value:
    kept = []
    for batch, label in np.ndindex(scores.shape[:2]):
        (low, high), row = _corners(boxes[batch], bool(center_point_box)), scores[batch, label]
        areas, left = (high - low).prod(1), np.argsort(-row, stable=True)
        left = left if least_score is None else left[row[left] > least_score.item()]
        for _ in range(0 if most is None else min(most.item(), len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            kept.append((batch, label, best))
            shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(1)
            overlap = shared / np.maximum(areas[best] + areas[left] - shared, np.finfo(np.float32).tiny)
            left = left[overlap <= (0 if overlap_limit is None else overlap_limit.item())]
    return run.on_device(np.array(kept, np.int64).reshape(-1, 3))
