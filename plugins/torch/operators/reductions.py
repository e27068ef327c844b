"""Reductions, running totals and sorting."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.operators.numbers import widened, with_an_axis
from crosstie.plugins.torch.table import Number, Out, operator

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Tensor, dims: Dims) -> Dims:
    """An empty list means all of them."""
    return None if dims == [] or not x.ndim else dims


def _in_the_results_type(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None, out: Out) -> Tensor:
        return function(widened(x.astype(out.dtype)), _axes(x, dims))

    return reduce


operator("sum")(_in_the_results_type(ct.sum))
operator("prod")(_in_the_results_type(ct.prod))
operator("mean")(_in_the_results_type(ct.mean))
operator("amax", "max.default")(_in_the_results_type(ct.max))
operator("amin", "min.default")(_in_the_results_type(ct.min))
operator("logsumexp")(_in_the_results_type(ct.logsumexp))


@operator("any")
def any_of(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return ct.any(x, dims if x.ndim else None)


@operator("all")
def all_of(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return ct.all(x, dims if x.ndim else None)


@operator("argmax")
def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return ct.argmax(with_an_axis(x), dim)


@operator("argmin")
def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return ct.argmin(with_an_axis(x), dim)


@operator("max.dim")
def max_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return ct.max(with_an_axis(x), dim), argmax(x, dim)


@operator("min.dim")
def min_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return ct.min(with_an_axis(x), dim), argmin(x, dim)


@operator("var.correction")
def var(x: Tensor, dims: Dims = None, *, correction: Number | None = None, keepdim: bool = False) -> Tensor:
    return ct.var(widened(x), _axes(x, dims), correction=1 if correction is None else correction)


@operator("var_mean.correction")
def var_mean(x: Tensor, dims: Dims = None, **options: Any) -> tuple[Tensor, Tensor]:
    return var(x, dims, **options), ct.mean(widened(x), _axes(x, dims))


@operator("linalg_vector_norm")
def vector_norm(
    x: Tensor, order: Number = 2, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None, out: Out
) -> Tensor:
    sizes, axes = abs(widened(x.astype(out.dtype))), _axes(x, dims)
    if math.isinf(order):
        return ct.max(sizes, axes) if order > 0 else ct.min(sizes, axes)
    if order == 0:
        return ct.count_nonzero(sizes, axes)
    return ct.sqrt(ct.sum(sizes * sizes, axes)) if order == 2 else ct.sum(sizes**order, axes) ** (1 / order)


@operator("cumsum")
def cumsum(x: Tensor, dim: int, *, dtype: Any = None, out: Out) -> Tensor:
    return ct.cumulative_sum(with_an_axis(x).astype(out.dtype), dim)


@operator("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: Any = None, out: Out) -> Tensor:
    return ct.cumulative_prod(with_an_axis(x).astype(out.dtype), dim)


def _given_its_range(x: Any, bins: int = 100, low: Number = 0, high: Number = 0) -> bool:
    """In 16 bits, PyTorch's own rounding decides the bins."""
    return bins > 0 and -math.inf < low < high < math.inf and x.dtype.itemsize >= 4


@operator("histc", when=_given_its_range)
def histogram(x: Tensor, bins: int = 100, low: Number = 0, high: Number = 0) -> Tensor:
    values, counts = x.ravel(), ct.zeros(bins, ct.i32)
    places = (values - low) * bins / (high - low) if x.dtype.floating else (values - low) * bins // (high - low)
    inside = (values >= low) & (values <= high)
    ct.scatter(counts, ct.where(inside, ct.minimum(places, bins - 1), -1).astype(ct.i32), 1, accumulate="add")
    return counts


@operator("sort")
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    x = with_an_axis(x)
    order = ct.argsort(x, dim, descending=descending)
    return ct.take_along_axis(x, order, dim), order


@operator("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True) -> tuple[Tensor, Tensor]:
    x = with_an_axis(x)
    if x.dtype.floating:
        # For PyTorch a NaN is above infinity, and for `top_k` the least. Positive values move down to make room for it.
        wide = widened(x)
        keys = ct.where(ct.isnan(wide), math.inf, ct.where(wide > 0, ct.nextafter(wide, 0.0), wide))
        order = ct.top_k(keys if largest else -keys, k, dim)[1]
    else:
        order = ct.take(ct.argsort(x, dim, descending=largest), list(range(k)), dim)
    return ct.take_along_axis(x, order, dim), order


@operator("searchsorted.Tensor", when=lambda ordered, values, **_: ordered.dtype is values.dtype)
def searchsorted(
    ordered: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """The last axis is sorted. Any others match those of the values."""
    ordered = ordered if sorter is None else ct.take_along_axis(ordered, sorter)
    right = right or side == "right"
    if ordered.ndim == 1:
        return ct.searchsorted(ordered, values, side="right" if right else "left")
    rows, values = ordered[..., None, :], values[..., None]
    return ct.count_nonzero(~(rows > values if right else rows >= values), -1)
