"""Functions of the Python array API standard that are made of other functions, so no device needs a kernel for them."""

import math
from collections.abc import Sequence

import numpy as np

from crosstie.core.arrays import functions as fn
from crosstie.core.arrays.functions import Axes
from crosstie.core.errors import require
from crosstie.core.graph import views
from crosstie.core.graph.dtypes import boolean, f32, i32
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.tensor import Operand, Tensor

_WHOLE_FROM = 2.0**23
"""Every f32 of this size is a whole number."""


def _as_float(result: Tensor, x: Tensor) -> Tensor:
    return result.astype(x.dtype) if x.dtype.floating else result


def positive(x: Operand) -> Tensor:
    return as_tensor(x).copy()


def square(x: Operand) -> Tensor:
    return fn.multiply(x, x)


def reciprocal(x: Operand) -> Tensor:
    return fn.divide(1, x)


def sign(x: Operand) -> Tensor:
    x = as_tensor(x)
    return fn.where(x > 0, 1, fn.where(x < 0, -1, x))


def ceil(x: Operand) -> Tensor:
    x = as_tensor(x)
    return -fn.floor(-x) if x.dtype.floating else x.copy()


def trunc(x: Operand) -> Tensor:
    return fn.where(fn.less(x, 0), ceil(x), fn.floor(x))


def round(x: Operand) -> Tensor:
    """The nearest whole number. A tie goes to the even one."""
    x = as_tensor(x)
    if not x.dtype.floating:
        return x.copy()
    wide = x.astype(f32)
    below = fn.floor(wide)
    odd, middle = fn.floor(below * 0.5) * 2 != below, below + 0.5
    nearest = fn.where((wide > middle) | ((wide == middle) & odd), below + 1, below)
    return fn.where(fn.abs(wide) < _WHOLE_FROM, nearest, wide).astype(x.dtype)


def log2(x: Operand) -> Tensor:
    x = as_tensor(x)
    return _as_float(fn.log(x.astype(f32)) / math.log(2), x)


def log10(x: Operand) -> Tensor:
    x = as_tensor(x)
    return _as_float(fn.log(x.astype(f32)) / math.log(10), x)


def tan(x: Operand) -> Tensor:
    x = as_tensor(x)
    return _as_float(fn.sin(x.astype(f32)) / fn.cos(x.astype(f32)), x)


def isnan(x: Operand) -> Tensor:
    return fn.not_equal(x, x)


def isinf(x: Operand) -> Tensor:
    return fn.abs(x) == math.inf


def isfinite(x: Operand) -> Tensor:
    return fn.abs(x) < math.inf


def logical_not(x: Operand) -> Tensor:
    return ~as_tensor(x).astype(boolean)


def logical_and(a: Operand, b: Operand) -> Tensor:
    return as_tensor(a).astype(boolean) & as_tensor(b).astype(boolean)


def logical_or(a: Operand, b: Operand) -> Tensor:
    return as_tensor(a).astype(boolean) | as_tensor(b).astype(boolean)


def logical_xor(a: Operand, b: Operand) -> Tensor:
    return as_tensor(a).astype(boolean) ^ as_tensor(b).astype(boolean)


def var(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    x = as_tensor(x).astype(f32)
    total = fn.sum(square(x - fn.mean(x, axis, keepdims=True)), axis, keepdims)
    count = x.size // max(total.size, 1) - correction
    return total / (count if count > 0 else math.nan)


def std(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    return fn.sqrt(var(x, axis, keepdims, correction=correction))


def count_nonzero(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return fn.sum(as_tensor(x).astype(boolean), axis, keepdims)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    return fn.argmax(-x if x.dtype.floating else ~x.astype(i32), axis, keepdims)


def vecdot(a: Operand, b: Operand, axis: int = -1) -> Tensor:
    a, b = fn.moveaxis(a, axis, -1), fn.moveaxis(b, axis, -1)
    return (a[..., None, :] @ b[..., None])[..., 0, 0]


def matrix_transpose(x: Operand) -> Tensor:
    return as_tensor(x).mT


def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    axes = [each for each in views.axes_of(axis, x.ndim) if axis is not None or x.shape[each] == 1]
    require(all(x.shape[each] == 1 for each in axes), f"squeeze: axis {axis} of shape {x.shape} is not of length 1")
    return x[tuple(0 if each in axes else slice(None) for each in range(x.ndim))]


def flip(x: Operand, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    axes = views.axes_of(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


def unstack(x: Operand, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(fn.moveaxis(x, axis, 0))


def broadcast_arrays(*arrays: Operand) -> list[Tensor]:
    tensors = [as_tensor(each) for each in arrays]
    shape = views.common_shape(*(each.shape for each in tensors))
    return [fn.broadcast_to(each, shape) for each in tensors]


def roll(x: Operand, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        return roll(x.reshape(x.size), shift, 0).reshape(x.shape)
    axes = views.axes_of(axis, x.ndim)
    shifts = shift if isinstance(shift, Sequence) else [shift] * len(axes)
    require(len(shifts) == len(axes), f"roll: shifts {shift} do not match axes {axis}")
    for each, steps in zip(axes, shifts, strict=True):
        before, cut = [slice(None)] * each, -steps % max(x.shape[each], 1)
        x = fn.concat([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], each)
    return x


def tile(x: Operand, repetitions: int | Sequence[int]) -> Tensor:
    x, counts = as_tensor(x), fn.shape_of(repetitions)
    added = len(counts) - x.ndim
    pairs = list(zip((1,) * -added + counts, (1,) * added + x.shape, strict=True))
    spread = fn.broadcast_to(x.reshape(*((1, length) for _, length in pairs)), [n for pair in pairs for n in pair])
    return spread.copy().reshape([count * length for count, length in pairs])


def repeat(x: Operand, repeats: int, axis: int | None = None) -> Tensor:
    x = as_tensor(x)
    require(isinstance(repeats, int | np.integer), "repeat takes one count for all entries; ct.take can do the rest")
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, views.axis_of(axis, x.ndim))
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = fn.broadcast_to(fn.expand_dims(x, axis + 1), (*before, length, repeats, *after))
    return spread.copy().reshape(*before, length * repeats, *after)


def _diagonals(x: Tensor) -> Tensor:
    require(x.ndim >= 2, f"a triangle needs at least two axes, not shape {x.shape}")
    return fn.arange(x.shape[-1]) - fn.arange(x.shape[-2])[:, None]


def tril(x: Operand, k: int = 0) -> Tensor:
    return fn.where(_diagonals(as_tensor(x)) <= k, x, False)


def triu(x: Operand, k: int = 0) -> Tensor:
    return fn.where(_diagonals(as_tensor(x)) >= k, x, False)
