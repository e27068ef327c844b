"""Reads the entries that an array of indices names."""

import math

import numpy as np

from crosstie.core.arrays.arithmetic import clip
from crosstie.core.arrays.mapping import in_type
from crosstie.core.arrays.shapes import moveaxis, permute_dims
from crosstie.core.errors import BadIndex, WrongType, require
from crosstie.core.graph import expr, views
from crosstie.core.graph.dtypes import i32
from crosstie.core.graph.primitives import Gather
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor
from crosstie.core.tracing.trace import tracing

_LARGEST_INDEX = 2**31 - 1


def as_indices(value: Operand) -> Tensor:
    """Indices as i32. One that i32 cannot hold stays out of range."""
    ids = as_tensor(value)
    if ids.size and not ids.dtype.integer:
        raise WrongType(f"indices must be integers, not {ids.dtype}")
    if not ids.size or ids.dtype.compute is i32:
        return ids.astype(i32)
    lowest = -_LARGEST_INDEX if ids.dtype.kind == "int" else 0
    return in_type(ids.dtype, lambda x: expr.apply("min", expr.apply("max", x, lowest), _LARGEST_INDEX), [ids], i32)


def check_reach(places: int) -> None:
    """Devices count places in i32, where a later one would wrap round to another."""
    if places > _LARGEST_INDEX:
        raise BadIndex(f"arrays of indices reach under 2**31 places, not {places:,}; index a slice of the array")


def checked_indices(value: Operand, length: int) -> Operand:
    """Indices whose values can be known now, as host data that is checked against the length and not negative."""
    if isinstance(value, Tensor) and tracing():
        return value
    known = np.asarray(value)
    if not known.size:
        return known.astype(np.int32)
    if known.dtype.kind not in "iu":
        raise WrongType(f"indices must be integers, not {known.dtype}")
    low, high = int(known.min()), int(known.max())
    if low < -length or high >= length:
        raise BadIndex(f"index {high if high >= length else low} is out of range for an axis of length {length}")
    check_reach(length)
    known = known.astype(np.int32)
    return np.where(known < 0, known + length, known) if low < 0 else known


def from_the_start(value: Operand, length: int) -> Tensor:
    """Indices that have been through `checked_indices`, with negative ones counted from the end."""
    check_reach(length)
    ids = as_indices(value)
    return in_type(i32, lambda x, n: expr.where(x < 0, x + n, x), [ids, length]) if isinstance(value, Tensor) else ids


def indices_of_rows(value: Operand, table: Tensor) -> Tensor:
    ids = as_tensor(value)
    if ids.dtype.compute is not i32:
        check_reach(len(table))
    return as_indices(ids)


def beside(x: Operand, indices: Operand) -> Tensor:
    """x as an array. Host data joins the device of the indices, which are about to be read back."""
    device = indices.device if isinstance(indices, Tensor) and not tracing() else None
    return as_tensor(x).to_device(device) if device and not isinstance(x, Tensor) else as_tensor(x)


@eager
def gather(table: Operand, ids: Operand) -> Tensor:
    """table[ids] along the first axis, with each id clamped to the table.

    >>> print(ct.gather([10, 20, 30], [2, 99, -1]))
    [30 30 10]
    """
    table = as_tensor(table)
    ids = indices_of_rows(ids, table)
    require(len(table) > 0 or not ids.size, "cannot gather from an empty table")
    rows = emit(Gather(), [table, ids.reshape(ids.size)], (ids.size, *table.shape[1:]), table.dtype)
    return rows.reshape(*ids.shape, *table.shape[1:])


@eager
def _taken(x: Tensor, indices: Operand, axis: int) -> Tensor:
    ids = from_the_start(indices, x.shape[axis])
    rows = gather(moveaxis(x, axis, 0), ids)
    return permute_dims(rows, [*range(ids.ndim, ids.ndim + axis), *range(ids.ndim), *range(ids.ndim + axis, rows.ndim)])


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """Entries along an axis. A negative index counts from the end.

    An index out of range is an error, unless it is a traced value, which is clamped.

    >>> print(ct.take([10, 20, 30], [-1, 0]))
    [30 10]
    """
    x = beside(x, indices)
    require(axis is not None or x.ndim == 1, f"take needs an axis for shape {x.shape}")
    axis = views.axis_of(axis or 0, x.ndim)
    return _taken(x, checked_indices(indices, x.shape[axis]), axis)


@eager
def _taken_along(x: Tensor, indices: Operand, axis: int) -> Tensor:
    rows, length = moveaxis(x, axis, -1), x.shape[axis]
    ids = from_the_start(indices, length)
    require(ids.ndim == rows.ndim, f"take_along_axis: indices {ids.shape} need as many axes as {x.shape}")
    check_reach(rows.size)
    starts = np.arange(math.prod(rows.shape[:-1])).reshape(*rows.shape[:-1], 1) * length
    return moveaxis(gather(rows.reshape(rows.size), clip(moveaxis(ids, axis, -1), 0, length - 1) + starts), -1, axis)


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """For each row along an axis, the entries that the same row of `indices` names. Indices are as in `take`.

    >>> print(ct.take_along_axis([[10, 20], [30, 40]], [[1], [0]]))
    [[20]
     [30]]
    """
    x = beside(x, indices)
    axis = views.axis_of(axis, x.ndim)
    return _taken_along(x, checked_indices(indices, x.shape[axis]), axis)
