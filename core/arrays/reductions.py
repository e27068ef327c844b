"""Reductions over any axes: by default, over all of them."""

import math
from collections.abc import Callable
from typing import Literal

from crosstie.core.arrays.arithmetic import square
from crosstie.core.arrays.conversion import astype
from crosstie.core.arrays.creation import arange, full
from crosstie.core.arrays.exponentials import exp, log, sqrt
from crosstie.core.arrays.joins import concat
from crosstie.core.arrays.logic import isfinite, where
from crosstie.core.arrays.mapping import counting_type, float_type
from crosstie.core.arrays.shapes import permute_dims
from crosstie.core.errors import require
from crosstie.core.graph import views
from crosstie.core.graph.dtypes import DType, boolean, i64
from crosstie.core.graph.primitives import Reduce
from crosstie.core.graph.views import Axes
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor


def summing_type(dtype: DType) -> DType:
    """The type in which terms of this type are added up."""
    return counting_type(dtype).compute


def as_terms(x: Tensor, count: int) -> Tensor:
    """In the type in which `count` of its entries are added up. Booleans that could overflow i32 are counted in i64."""
    return x.astype(i64 if x.dtype is boolean and count >= 2**31 else summing_type(x.dtype))


def _over_rows(reduce: Callable[[Tensor], Tensor], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """`reduce` takes away the last axis of an array that has the summing type."""
    require(keepdims in (True, False, None), f"keepdims is True or False, not {keepdims!r}; give a dtype by name")
    axes = sorted(views.axes_of(axis, x.ndim))
    kept = [each for each in range(x.ndim) if each not in axes]
    shape, length = [x.shape[each] for each in kept], math.prod(x.shape[each] for each in axes)
    result = reduce(as_terms(permute_dims(x, kept + axes), length).reshape(*shape, length))
    return result.reshape([1 if each in axes else n for each, n in enumerate(x.shape)]) if keepdims else result


def _reduce(kind: Literal["sum", "max", "min"], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    require(kind == "sum" or _count(x, axis) > 0, f"there is no {kind} of an empty axis")
    return _over_rows(lambda rows: emit(Reduce(kind), [rows], rows.shape[:-1], rows.dtype), x, axis, keepdims)


def _count(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[each] for each in views.axes_of(axis, x.ndim))


def _product_of_rows(rows: Tensor) -> Tensor:
    if rows.shape[-1] == 0:
        return full(rows.shape[:-1], 1, rows.dtype)
    while (length := rows.shape[-1]) > 1:
        pairs = rows[..., : length // 2] * rows[..., length // 2 : length // 2 * 2]
        rows = concat([pairs, rows[..., -1:]], -1) if length % 2 else pairs
    return rows[..., 0].copy()


@eager
def sum(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: object = None) -> Tensor:
    """The sum. Types narrower than 32 bits give f32 or i32, unless `dtype` names a type for the terms and the result.

    >>> print(ct.sum([[1, 2], [3, 4]], axis=0))
    [4 6]
    """
    if dtype is not None:
        return sum(astype(x, dtype, copy=False), axis, keepdims).astype(dtype)
    return _reduce("sum", as_tensor(x), axis, keepdims)


@eager
def prod(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: object = None) -> Tensor:
    """The product, in the type that `sum` would give.

    >>> print(ct.prod([[1, 2], [3, 4]], axis=0))
    [3 8]
    """
    if dtype is not None:
        return prod(astype(x, dtype, copy=False), axis, keepdims).astype(dtype)
    return _over_rows(_product_of_rows, as_tensor(x), axis, keepdims)


@eager
def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest entry. A NaN wins.

    >>> print(ct.max([[1, 2], [3, 4]], axis=1))
    [2 4]
    """
    x = as_tensor(x)
    return _reduce("max", x, axis, keepdims).astype(x.dtype)


@eager
def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest entry. A NaN wins.

    >>> print(ct.min([[1, 2], [3, 4]], axis=1))
    [1 3]
    """
    x = as_tensor(x)
    return _reduce("min", x, axis, keepdims).astype(x.dtype)


def _as_floats(x: Operand) -> Tensor:
    x = as_tensor(x)
    return x.astype(float_type(x.dtype).compute)


@eager
def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean: f64 for 64-bit types, and f32 for the others.

    >>> print(ct.mean([[1, 2], [3, 4]]))
    2.5
    """
    x = _as_floats(x)
    return sum(x, axis, keepdims) / _count(x, axis)


@eager
def var(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    """The variance: the squared distances from the mean, summed and divided by their count less `correction`.

    >>> print(ct.var([1, 3]), ct.var([1, 3], correction=1))
    1.0 2.0
    """
    x = _as_floats(x)
    count = _count(x, axis) - float(correction)
    return sum(square(x - mean(x, axis, keepdims=True)), axis, keepdims) / (count if count > 0 else math.nan)


@eager
def std(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    """The standard deviation: the square root of `var`.

    >>> print(ct.std([1, 5]))
    2.0
    """
    return sqrt(var(x, axis, keepdims, correction=correction))


@eager
def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow.

    >>> print(ct.logsumexp([1000, 1000]))
    1000.693
    """
    x = _as_floats(x)
    top = max(x, axis, keepdims=True) if _count(x, axis) else sum(x, axis, keepdims=True)
    top = where(isfinite(top), top, 0)
    logs = log(sum(exp(x - top), axis, keepdims))
    return logs + top.reshape(logs.shape)


@eager
def count_nonzero(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many entries are other than zero, as i32, or as i64 among 2**31 entries or more.

    >>> print(ct.count_nonzero([0, 3, 4]))
    2
    """
    return sum(as_tensor(x).astype(boolean), axis, keepdims)


@eager
def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any entry is other than zero.

    >>> print(ct.any([0, 3]))
    True
    """
    return count_nonzero(x, axis, keepdims) != 0


@eager
def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every entry is other than zero.

    >>> print(ct.all([0, 3]))
    False
    """
    return count_nonzero(~as_tensor(x).astype(boolean), axis, keepdims) == 0


def _place_of(extreme: Callable[..., Tensor], x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return _place_of(extreme, x.reshape(x.size), 0, False).reshape((1,) * x.ndim if keepdims else ())
    axis = views.axis_of(axis, x.ndim)
    length = x.shape[axis]
    require(length > 0, "an empty axis has no largest or smallest entry")
    found = x == extreme(x, axis, keepdims=True)
    found = found | (x != x) if x.dtype.floating else found
    places = arange(length).reshape(length, *[1] * (x.ndim - 1 - axis))
    return min(where(found, places, length - 1), axis, keepdims)


@eager
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest entry, or of the first NaN. With no axis, x counts as flat.

    >>> print(ct.argmax([3, 9, 9]))
    1
    """
    return _place_of(max, as_tensor(x), axis, keepdims)


@eager
def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest entry, or of the first NaN. With no axis, x counts as flat.

    >>> print(ct.argmin([3, 1, 1]))
    1
    """
    return _place_of(min, as_tensor(x), axis, keepdims)
