"""Gathers, scatters and writes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from crosstie.core.arrays.elementwise import elementwise, is_number
from crosstie.core.errors import require
from crosstie.core.graph import Role, Shape, expr, views
from crosstie.core.graph.dtypes import boolean, f32, i32
from crosstie.core.graph.primitives import Copy, Gather, Map, Scatter
from crosstie.core.tracing.constants import as_tensor, constant, host_array
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.scalars import Scalar
from crosstie.core.tracing.tensor import Operand, Tensor
from crosstie.core.tracing.trace import current_trace


def as_indices(value: Operand) -> Tensor:
    tensor = as_tensor(value)
    require(tensor.dtype.compute is i32 or not tensor.size, f"indices must be integers, not {tensor.dtype}")
    return tensor.astype(i32)


def wrap_indices(value: Operand, length: int) -> Tensor:
    """Indices whose negative values count from the end. Those known while tracing are checked."""
    if isinstance(value, Tensor):
        ids = as_indices(value)
        return elementwise("where", ids < 0, ids + length, ids)
    known = np.asarray(value)
    as_indices(known)
    require(bool(((-length <= known) & (known < length)).all()), f"an index is out of range for length {length}")
    return constant(np.where(known < 0, known + length, known), i32)


def gather(table: Operand, ids: Operand) -> Tensor:
    """table[ids] along the first axis, with each id clamped to the table."""
    table, ids = as_tensor(table), as_indices(ids)
    require(len(table) > 0 or not ids.size, "cannot gather from an empty table")
    rows = emit(Gather(), [table, ids.reshape(ids.size)], (ids.size, *table.shape[1:]), table.dtype)
    return rows.reshape(*ids.shape, *table.shape[1:])


def _check_writable(target: Tensor) -> None:
    view = target.view
    require(view.storage.role is not Role.CONSTANT, "a constant cannot be written; start from ct.zeros or x.copy()")
    repeats = any(stride == 0 and length > 1 for length, stride in zip(view.shape, view.strides, strict=True))
    require(not (repeats and view.size), "a broadcast view cannot be written")


def _source_for(target: Tensor, value: Operand, shape: Shape) -> Tensor:
    """The value, broadcast, and copied first where writing the target would change it."""
    source = as_tensor(value)
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source[0]
    source = source.copy() if source.view.overlaps(target.view) else source
    return Tensor(views.broadcast(source.view, shape))


def scatter(target: Tensor, ids: Operand, values: Operand) -> None:
    """target[ids] = values along the first axis. An id outside the target writes nothing; the others must differ."""
    _check_writable(target)
    require(target.ndim > 0, "cannot scatter into a tensor with no axes")
    ids, values = as_indices(ids), as_tensor(values)
    values = values if values.dtype.floating and target.dtype.floating else values.astype(target.dtype)
    rows = _source_for(target, values, ids.shape + target.shape[1:]).reshape(ids.size, *target.shape[1:])
    if ids.size:
        current_trace().add(
            Scatter(), [rows.view, _source_for(target, ids.reshape(-1), (ids.size,)).view], [target.view]
        )


def write(target: Tensor, value: Operand) -> None:
    """target[...] = value."""
    _check_writable(target)
    if isinstance(value, Scalar) and target.dtype.floating:
        value = value.tensor(f32)
    if not isinstance(value, Tensor) and is_number(value):
        number: Any = value
        if target.dtype.compute is i32:
            require(math.isfinite(number), f"{number} does not fit in {target.dtype}")
            host_array(int(number), target.dtype)
        current_trace().add(
            Map(expr.const(bool(number) if target.dtype is boolean else number, target.dtype)), [], [target.view]
        )
    elif not (isinstance(value, Tensor) and value.view == target.view):
        source = _source_for(target, as_tensor(value).astype(target.dtype), target.shape)
        current_trace().add(Copy(), [source.view.raw], [target.view.raw])
