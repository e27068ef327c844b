"""Array functions for traced code. Names and meanings follow the Python array API standard where it has them."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from crosstie.core import indexing
from crosstie.core.dtypes import boolean, dtype_of, f32, i32, promote
from crosstie.core.expr import Expr, apply, arg, cast
from crosstie.core.graph import View
from crosstie.core.primitives import CumSum, Reduce, TopK
from crosstie.core.tensor import (
    Operand,
    Tensor,
    as_tensor,
    constant,
    elementwise,
    emit,
    emit_map,
    emit_several,
    require,
    wrap_indices,
    write,
)
from crosstie.core.tensor import gather as gather

Axes = int | Sequence[int] | None


def _unary(op: str) -> Callable[[Operand], Tensor]:
    return lambda x: elementwise(op, as_tensor(x))


def _binary(op: str) -> Callable[[Operand, Operand], Tensor]:
    return lambda a, b: elementwise(op, a, b)


abs, negative, sqrt, tanh = _unary("abs"), _unary("neg"), _unary("sqrt"), _unary("tanh")
exp, log, log1p, sin, cos = _unary("exp"), _unary("log"), _unary("log1p"), _unary("sin"), _unary("cos")
add, subtract, multiply, divide, pow = _binary("add"), _binary("sub"), _binary("mul"), _binary("div"), _binary("pow")
maximum, minimum = _binary("max"), _binary("min")

_X = arg(0)
_LOGISTIC_DIVISOR = apply("exp", -_X) + 1.0
_SIGMOID, _SILU = apply("div", 1.0, _LOGISTIC_DIVISOR), _X / _LOGISTIC_DIVISOR
_SOFTPLUS = apply("max", _X, 0.0) + apply("log1p", apply("exp", -apply("abs", _X)))


def _activation(formula: Expr) -> Callable[[Operand], Tensor]:
    def activation(x: Operand) -> Tensor:
        x = as_tensor(x)
        widened = formula.substitute({0: cast(arg(0, x.dtype), f32)})
        return emit_map(widened, [x], x.dtype if x.dtype.floating else f32, x.shape)

    return activation


sigmoid, silu, softplus = _activation(_SIGMOID), _activation(_SILU), _activation(_SOFTPLUS)


def floor(x: Operand) -> Tensor:
    x = as_tensor(x)
    return elementwise("floor", x) if x.dtype.floating else x.copy()


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    return elementwise("where", as_tensor(condition), a, b)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    raised = as_tensor(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def astype(x: Operand, dtype: object) -> Tensor:
    return as_tensor(x).astype(dtype)


def shape_of(shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths = tuple(int(length) for length in (shape if isinstance(shape, Sequence) else (shape,)))
    require(builtins.all(length >= 0 for length in lengths), f"shape {lengths} has a negative length")
    return lengths


def full(shape: int | Sequence[int], value: float, dtype: object = None) -> Tensor:
    filled = Tensor(View.temporary(shape_of(shape), dtype_of(type(value) if dtype is None else dtype)))
    write(filled, value)
    return filled


def arange(start: float, stop: float | None = None, step: float = 1, dtype: object = None) -> Tensor:
    """Evenly spaced values, as a constant."""
    require(step != 0, "arange: the step cannot be 0")
    return constant(np.arange(start) if stop is None else np.arange(start, stop, step), dtype)


def reshape(x: Operand, shape: int | Sequence[int]) -> Tensor:
    return as_tensor(x).reshape(shape)


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Tensor:
    return Tensor(indexing.broadcast(as_tensor(x).view, shape_of(shape)))


def permute_dims(x: Operand, axes: Sequence[int]) -> Tensor:
    return Tensor(indexing.permuted(as_tensor(x).view, axes))


def moveaxis(x: Operand, source: int, destination: int) -> Tensor:
    x = as_tensor(x)
    order = list(range(x.ndim))
    order.insert(indexing.axis_of(destination, x.ndim), order.pop(indexing.axis_of(source, x.ndim)))
    return permute_dims(x, order)


def expand_dims(x: Operand, axis: int = 0) -> Tensor:
    return moveaxis(as_tensor(x)[None], 0, axis)


def concat(arrays: Sequence[Operand], axis: int = 0) -> Tensor:
    parts = [as_tensor(each) for each in arrays]
    require(len(parts) > 0, "there is nothing to join")
    axis = indexing.axis_of(axis, parts[0].ndim)
    others = {(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(others) == 1, f"cannot join shapes {[part.shape for part in parts]} along axis {axis}")
    _, before, after = others.pop()
    length = builtins.sum(part.shape[axis] for part in parts)
    joined, start = Tensor(View.temporary((*before, length, *after), promote(*(p.dtype for p in parts)))), 0
    for part in parts:
        joined[(*[slice(None)] * axis, slice(start, start + part.shape[axis]))] = part
        start += part.shape[axis]
    return joined


def stack(arrays: Sequence[Operand], axis: int = 0) -> Tensor:
    return concat([expand_dims(each, axis) for each in arrays], axis)


def _reduce(kind: Literal["sum", "max", "min"], x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    asked = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else (axis,)
    axes = sorted({indexing.axis_of(each, x.ndim) for each in asked})
    require(len(axes) == len(asked), f"{kind}: axis {axis} repeats")
    kept = [each for each in range(x.ndim) if each not in axes]
    shape, length = tuple(x.shape[each] for each in kept), math.prod(x.shape[each] for each in axes)
    require(kind == "sum" or length > 0, f"there is no {kind} of an empty axis")
    rows = permute_dims(x, kept + axes).astype(f32 if x.dtype.floating else i32).reshape(*shape, length)
    result = emit(Reduce(kind), [rows], shape, rows.dtype)
    result = result if kind == "sum" else result.astype(x.dtype)
    return result.reshape([1 if each in axes else n for each, n in enumerate(x.shape)]) if keepdims else result


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum, as f32 or i32."""
    return _reduce("sum", x, axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("max", x, axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("min", x, axis, keepdims)


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    total = sum(x.astype(f32), axis, keepdims)
    return total / (x.size // builtins.max(total.size, 1))


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sum(astype(x, boolean), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ~any(~astype(x, boolean), axis, keepdims)


def cumulative_sum(x: Operand, axis: int | None = None) -> Tensor:
    x = as_tensor(x)
    require(axis is not None or x.ndim == 1, f"cumulative_sum needs an axis for shape {x.shape}")
    rows = moveaxis(x, axis or 0, -1).astype(f32 if x.dtype.floating else i32)
    return moveaxis(emit(CumSum(), [rows], rows.shape, rows.dtype), -1, axis or 0)


def top_k(x: Operand, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The k largest values, as f32, and their indices. Ties go to the lower index."""
    rows = moveaxis(astype(x, f32), axis, -1)
    require(0 <= k <= rows.shape[-1], f"cannot take the top {k} of {rows.shape[-1]} values")
    shape = (*rows.shape[:-1], k)
    values, indices = emit_several(TopK(k), [rows], [(shape, f32), (shape, i32)])
    return moveaxis(values, -1, axis), moveaxis(indices, -1, axis)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        return argmax(x.reshape(x.size), 0).reshape((1,) * x.ndim if keepdims else ())
    # f32 cannot tell large integers apart.
    scores = x if x.dtype.floating else x == max(x, axis, keepdims=True)
    best = top_k(scores, 1, axis)[1]
    return best if keepdims else moveaxis(best, axis, 0)[0]


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """Entries along an axis. A negative index counts from the end; a traced one out of range is clamped."""
    x = as_tensor(x)
    require(axis is not None or x.ndim == 1, f"take needs an axis for shape {x.shape}")
    axis = indexing.axis_of(axis or 0, x.ndim)
    ids = wrap_indices(indices, x.shape[axis])
    rows = gather(moveaxis(x, axis, 0), ids)
    return permute_dims(rows, [*range(ids.ndim, ids.ndim + axis), *range(ids.ndim), *range(ids.ndim + axis, rows.ndim)])


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    rows = moveaxis(x, axis, -1)
    length = rows.shape[-1]
    ids = moveaxis(wrap_indices(indices, length), axis, -1)
    require(ids.ndim == rows.ndim, f"take_along_axis: indices {ids.shape} need as many axes as {rows.shape}")
    starts = np.arange(math.prod(rows.shape[:-1])).reshape(*rows.shape[:-1], 1) * length
    return moveaxis(gather(rows.reshape(rows.size), clip(ids, 0, length - 1) + starts), -1, axis)
