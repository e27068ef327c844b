"""Writes into arrays, inside a trace."""

import math
from typing import Any

from crosstie.core.arrays.mapping import fits, is_number
from crosstie.core.arrays.shapes import broadcast_to
from crosstie.core.errors import require
from crosstie.core.graph import Role, Shape, expr, views
from crosstie.core.graph.dtypes import DType, boolean, f32, f64
from crosstie.core.graph.primitives import Copy, Map
from crosstie.core.tracing.constants import constant
from crosstie.core.tracing.scalars import Scalar
from crosstie.core.tracing.tensor import Operand, Tensor
from crosstie.core.tracing.trace import current_trace


def check_writable(target: Tensor) -> None:
    require(
        target.view.storage.role is not Role.CONSTANT, "a constant cannot be written; start from ct.zeros or x.copy()"
    )
    require(not views.repeats_cells(target.view), "a broadcast view, or one of windows that overlap, cannot be written")


def value_for(target: Tensor, value: Operand) -> Tensor:
    """The value in the target's type. Host data goes there directly, so that nothing narrows on the way."""
    if isinstance(value, Scalar):
        value = value.tensor(f64 if target.dtype is f64 or target.dtype.integer else f32)
    if isinstance(value, Tensor):
        return value.astype(target.dtype)
    if is_number(value):
        return constant(_storable(value, target.dtype), target.dtype)
    return constant(value, target.dtype)


def _storable(number: Any, dtype: DType) -> Any:
    if not dtype.integer:
        return bool(number) if dtype is boolean else float(number)
    require(math.isfinite(number) and fits(int(number), dtype), f"{number} does not fit in {dtype}")
    return int(number)


def source_for(target: Tensor, source: Tensor, shape: Shape) -> Tensor:
    """The source, broadcast, and copied first where writing the target would change it."""
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source[0]
    return broadcast_to(source.copy() if source.view.overlaps(target.view) else source, shape)


def write(target: Tensor, value: Operand) -> None:
    """target[...] = value."""
    check_writable(target)
    if is_number(value) and not isinstance(value, Scalar):
        current_trace().add(Map(expr.const(_storable(value, target.dtype), target.dtype)), [], [target.view])
    elif not (isinstance(value, Tensor) and value.view == target.view):
        source = source_for(target, value_for(target, value), target.shape)
        current_trace().add(Copy(), [source.view.raw], [target.view.raw])
