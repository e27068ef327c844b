"""Sorting, and searching in what is sorted. A NaN sorts after every number."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from crosstie.core.arrays import formulas
from crosstie.core.arrays.creation import arange, full
from crosstie.core.arrays.gathers import gather, take, take_along_axis
from crosstie.core.arrays.joins import pad
from crosstie.core.arrays.logic import where
from crosstie.core.arrays.mapping import common_type, counting_type, in_type, operands_of, record
from crosstie.core.arrays.scans import doublings
from crosstie.core.arrays.shapes import broadcast_to, flip, moveaxis
from crosstie.core.errors import require
from crosstie.core.graph import Op, expr, views
from crosstie.core.graph.dtypes import boolean, f32, i32
from crosstie.core.graph.expr import Expr
from crosstie.core.graph.primitives import TopK
from crosstie.core.tracing.constants import as_tensor, constant
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit, emit_several
from crosstie.core.tracing.tensor import Operand, Tensor


def _less(a: Expr, b: Expr) -> Expr:
    return (a < b) | (formulas.isnan(b) & ~formulas.isnan(a)) if a.dtype.floating else a < b


def _exchanged(own: Expr, other: Expr, key: Expr, other_key: Expr, place: Expr, other_place: Expr, later: Expr) -> Expr:
    """What one of a pair holds once the pair is in order."""
    other_is_first = _less(other_key, key) | (~_less(key, other_key) & (other_place < place))
    return expr.where(other_is_first ^ later, other, own)


@dataclass(frozen=True)
class Sort(Op):
    """(x[rows, n]) -> i32 [rows, n]: the indices that put each row in rising order. Ties keep their order."""

    name = "sort"

    def oracle(self, *inputs: NDArray[Any]) -> NDArray[Any]:
        return np.argsort(inputs[0], axis=-1, kind="stable")

    def decompose(self, *inputs: Tensor) -> Tensor:
        """A bitonic network: each stage is a map over a row and a mirrored view of it."""
        (x,) = inputs
        rows, length = x.shape
        size = 2 ** len(doublings(length))
        last = math.nan if x.dtype.floating else int(np.iinfo(x.dtype.stored_as).max)
        keys, order = pad(x, [0, (0, size - length)], value=last), broadcast_to(arange(size), (rows, size))
        later = constant([[False], [True]])
        for block in doublings(size):
            for half in reversed(doublings(2 * block)):
                keys, order = (each.reshape(rows, size // (2 * half), 2, half) for each in (keys, order))
                other_keys, other_order = (flip(each, (2, 3) if half == block else 2) for each in (keys, order))
                pair = [keys, other_keys, order, other_order, later]
                keys, order = (
                    record(_exchanged, [*moved, *pair], [each.dtype for each in (*moved, *pair)], moved[0].dtype)
                    for moved in ((keys, other_keys), (order, other_order))
                )
        return order.reshape(rows, size)[:, :length]


@eager
def argsort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort x along an axis. Equal entries always keep their order.

    >>> print(ct.argsort([30, 10, 20]))
    [1 2 0]
    """
    x = as_tensor(x)
    rows = moveaxis(x.astype(counting_type(x.dtype)), axis, -1)
    length = rows.shape[-1]
    matrix = (flip(rows, -1) if descending else rows).reshape(math.prod(rows.shape[:-1]), length)
    order = emit(Sort(), [matrix], matrix.shape, i32).reshape(rows.shape)
    return moveaxis(length - 1 - flip(order, -1) if descending else order, -1, axis)


@eager
def sort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """x, sorted along an axis.

    >>> print(ct.sort([30, 10, 20], descending=True))
    [30 20 10]
    """
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


@eager
def top_k(x: Operand, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The k largest values and their indices, largest first. Ties go to the lower index, and a NaN ranks last.

    The values are f32, unless x is u32 or of a 64-bit type, which they keep.

    >>> print(*ct.top_k([3, 9, 5], 2))
    [9. 5.] [1 2]
    """
    rows, k = moveaxis(x, axis, -1), views.length_of(k)
    require(0 <= k <= rows.shape[-1], f"cannot take the top {k} of {rows.shape[-1]} values")
    if rows.dtype is f32 or rows.dtype.bits < 32:
        shape = (*rows.shape[:-1], k)
        values, indices = emit_several(TopK(k), [rows.astype(f32)], [(shape, f32), (shape, i32)])
    else:
        # f32 cannot tell these values apart.
        keys = where(rows != rows, -math.inf, rows) if rows.dtype.floating else rows
        indices = argsort(keys, descending=True)[..., :k]
        values = take_along_axis(rows, indices).astype(f32 if rows.dtype is i32 else rows.dtype)
    return moveaxis(values, -1, axis), moveaxis(indices, -1, axis)


@eager
def searchsorted(
    ordered: Operand, values: Operand, *, side: Literal["left", "right"] = "left", sorter: Operand | None = None
) -> Tensor:
    """Where each value would go in a sorted vector: to the left or the right of its equals.

    `sorter` gives the indices that sort the vector, if it is not sorted.

    >>> print(ct.searchsorted([10, 20, 30], [20, 99]))
    [1 3]
    """
    require(side in ("left", "right"), f"searchsorted: the side is 'left' or 'right', not {side!r}")
    table, sought = operands_of(as_tensor(ordered), values)
    require(table.ndim == 1, f"searchsorted needs a vector to search in, not shape {table.shape}")
    table = table if sorter is None else take(table, sorter)
    dtype, places = counting_type(common_type([table, sought])), full(getattr(sought, "shape", ()), 0)
    passes = _less if side == "left" else lambda entry, value: ~_less(value, entry)
    for step in reversed(doublings(table.size + 1)):
        further = places + step
        passed = in_type(dtype, passes, [gather(table, further - 1), sought], boolean)
        places = where(passed & (further <= table.size), further, places)
    return places


@eager
def isin(values: Operand, among: Operand, *, invert: bool = False) -> Tensor:
    """Whether each value is among the entries of another array.

    >>> print(ct.isin([1, 2, 3], [3, 1]))
    [ True False  True]
    """
    operands = operands_of(values, among)
    dtype = common_type(operands)
    sought, table = (each.astype(dtype) if isinstance(each, Tensor) else full((), each, dtype) for each in operands)
    if not table.size:
        return full(sought.shape, invert)
    table = sort(table.reshape(table.size))
    return (gather(table, searchsorted(table, sought)) == sought) != invert
