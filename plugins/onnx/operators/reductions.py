"""Operators that reduce, scan or rank along axes."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Known, ints, widened

Reduce = Callable[[Tensor, Any, bool], Tensor]


def _extreme(kind: Literal["max", "min"]) -> Reduce:
    def reduce(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
        if x.size:
            return ct.max(x, axes, keepdims) if kind == "max" else ct.min(x, axes, keepdims)
        limits = (np.iinfo(x.dtype.stored_as).min, np.iinfo(x.dtype.stored_as).max) if x.dtype.integer else None
        low, high = limits or ((-math.inf, math.inf) if x.dtype.floating else (False, True))
        return ct.full(ct.sum(x, axes, keepdims).shape, low if kind == "max" else high, x.dtype)

    return reduce


def _mean(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    """That of integers is exact, and cut toward zero. That of nothing is 0, which exports of EmbeddingBag rely on."""
    if not x.size:
        return ct.sum(x, axes, keepdims)
    if not x.dtype.integer:
        return ct.mean(x, axes, keepdims)
    total = ct.sum(x, axes, keepdims, dtype=ct.u64 if x.dtype is ct.u64 else ct.i64)
    count = x.size // total.size
    return (total - ct.fmod(total, count)) // count


def _as_floats(x: Tensor) -> Tensor:
    return x.astype(ct.f64 if x.dtype.bits == 64 else ct.f32)


_REDUCTIONS: dict[str, Reduce] = {
    "ReduceSum": ct.sum,
    "ReduceMean": _mean,
    "ReduceProd": ct.prod,
    "ReduceMax": _extreme("max"),
    "ReduceMin": _extreme("min"),
    "ReduceLogSumExp": ct.logsumexp,
    "ReduceL1": lambda x, axes, keepdims: ct.sum(abs(x), axes, keepdims),
    "ReduceL2": lambda x, axes, keepdims: ct.sqrt(ct.sum(_as_floats(x) ** 2, axes, keepdims)),
    "ReduceSumSquare": lambda x, axes, keepdims: ct.sum(widened(x) ** 2, axes, keepdims),
    "ReduceLogSum": lambda x, axes, keepdims: ct.log(ct.sum(x, axes, keepdims)),
}


def _reducing(reduce: Reduce) -> Callable[..., Tensor]:
    def apply(x: Tensor, axes: Known | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        listed = [] if axes is None else ints(axes)
        return reduce(x, listed if listed or noop_with_empty_axes else None, bool(keepdims)).astype(x.dtype)

    return apply


def _finding(find: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return (x.shape[axis] - 1 - find(ct.flip(x, axis), axis, bool(keepdims))).astype(ct.i64)
        return find(x, axis, bool(keepdims)).astype(ct.i64)

    return apply


def _scanning(scan: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, axis: Known, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        rows = ct.moveaxis(x, axis.item(), -1)[..., :: -1 if reverse else 1]
        totals = scan(rows, -1, include_initial=bool(exclusive))[..., : rows.shape[-1]].astype(x.dtype)
        return ct.moveaxis(totals[..., :: -1 if reverse else 1], -1, axis.item())

    return apply


for _op, _reduce in _REDUCTIONS.items():
    operator(_op)(_reducing(_reduce))
operator("ArgMax")(_finding(ct.argmax))
operator("ArgMin")(_finding(ct.argmin))
operator("CumSum")(_scanning(ct.cumulative_sum))
operator("CumProd")(_scanning(ct.cumulative_prod))


@operator("TopK")
def top_k(x: Tensor, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """The results are always sorted, which `sorted=0` allows."""
    keys = x if largest else -x if x.dtype.floating else ~x
    indices = ct.top_k(keys, ints(k)[0], axis)[1]
    return ct.take_along_axis(x, indices, axis), indices.astype(ct.i64)
