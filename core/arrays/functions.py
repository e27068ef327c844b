"""Array functions for traced code. Names and meanings follow the Python array API standard where it has them."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from crosstie.core.arrays.elementwise import elementwise
from crosstie.core.arrays.writes import gather as gather
from crosstie.core.arrays.writes import wrap_indices, write
from crosstie.core.errors import require
from crosstie.core.graph import View, views
from crosstie.core.graph.dtypes import boolean, dtype_of, f32, i32, promote
from crosstie.core.graph.expr import Expr, apply, arg, cast
from crosstie.core.graph.primitives import CumSum, Reduce, TopK
from crosstie.core.tracing.constants import as_tensor, constant
from crosstie.core.tracing.emit import emit, emit_map, emit_several
from crosstie.core.tracing.tensor import Operand, Tensor

Axes = int | Sequence[int] | None


def _unary(op: str) -> Callable[[Operand], Tensor]:
    return lambda x: elementwise(op, as_tensor(x))


def _binary(op: str) -> Callable[[Operand, Operand], Tensor]:
    return lambda a, b: elementwise(op, a, b)


abs, negative, sqrt, tanh = _unary("abs"), _unary("neg"), _unary("sqrt"), _unary("tanh")
exp, log, log1p, sin, cos = _unary("exp"), _unary("log"), _unary("log1p"), _unary("sin"), _unary("cos")
add, subtract, multiply, divide, pow = _binary("add"), _binary("sub"), _binary("mul"), _binary("div"), _binary("pow")
maximum, minimum = _binary("max"), _binary("min")
floor_divide, remainder = _binary("floordiv"), _binary("mod")
equal, not_equal, less, less_equal = _binary("eq"), _binary("ne"), _binary("lt"), _binary("le")
bitwise_and, bitwise_or, bitwise_xor, bitwise_invert = _binary("and"), _binary("or"), _binary("xor"), _unary("not")
bitwise_left_shift, bitwise_right_shift = _binary("shl"), _binary("shr")


def greater(a: Operand, b: Operand) -> Tensor:
    return less(b, a)


def greater_equal(a: Operand, b: Operand) -> Tensor:
    return less_equal(b, a)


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
    if min is None and max is None:
        return as_tensor(x).copy()
    raised = as_tensor(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def astype(x: Operand, dtype: object, *, copy: bool = True) -> Tensor:
    converted = as_tensor(x).astype(dtype)
    return converted.copy() if copy and converted is x else converted


def shape_of(shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths = tuple(map(views.length_of, shape if isinstance(shape, Sequence) else (shape,)))
    require(builtins.all(length >= 0 for length in lengths), f"shape {lengths} has a negative length")
    return lengths


def full(shape: int | Sequence[int], value: float, dtype: object = None) -> Tensor:
    filled = Tensor(View.temporary(shape_of(shape), as_tensor(value).dtype if dtype is None else dtype_of(dtype)))
    write(filled, value)
    return filled


def arange(start: float, stop: float | None = None, step: float = 1, dtype: object = None) -> Tensor:
    """Evenly spaced values, as a constant."""
    require(step != 0, "arange: the step cannot be 0")
    return constant(np.arange(0, start, step) if stop is None else np.arange(start, stop, step), dtype)


def reshape(x: Operand, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    x = as_tensor(x)
    result = (x.copy() if copy else x).reshape(shape)
    shared = result.view.storage is x.view.storage
    require(shared or copy is not False, f"this view of shape {x.shape} can become {result.shape} only as a copy")
    return result


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Tensor:
    return Tensor(views.broadcast(as_tensor(x).view, shape_of(shape)))


def permute_dims(x: Operand, axes: Sequence[int]) -> Tensor:
    return Tensor(views.permuted(as_tensor(x).view, axes))


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    x = as_tensor(x)
    sources, places = views.axes_of(source, x.ndim), views.axes_of(destination, x.ndim)
    require(len(sources) == len(places), f"cannot move axes {source} to {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


def expand_dims(x: Operand, axis: int | Sequence[int] = 0) -> Tensor:
    count = len(axis) if isinstance(axis, Sequence) else 1
    return moveaxis(as_tensor(x)[(None,) * count], range(count), axis)


def concat(arrays: Sequence[Operand], axis: int | None = 0) -> Tensor:
    parts = [as_tensor(each) for each in arrays]
    if axis is None:
        return concat([part.reshape(part.size) for part in parts])
    require(len(parts) > 0, "there is nothing to join")
    axis = views.axis_of(axis, parts[0].ndim)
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
    axes = sorted(views.axes_of(axis, x.ndim))
    kept = [each for each in range(x.ndim) if each not in axes]
    shape, length = tuple(x.shape[each] for each in kept), math.prod(x.shape[each] for each in axes)
    require(kind == "sum" or length > 0, f"there is no {kind} of an empty axis")
    rows = permute_dims(x, kept + axes).astype(f32 if x.dtype.floating else i32).reshape(*shape, length)
    result = emit(Reduce(kind), [rows], shape, rows.dtype)
    result = result if kind == "sum" else result.astype(x.dtype)
    return result.reshape([1 if each in axes else n for each, n in enumerate(x.shape)]) if keepdims else result


def sum(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: object = None) -> Tensor:
    """The sum: f32 or i32, unless `dtype` gives a type for the terms and the result."""
    if dtype is not None:
        return sum(as_tensor(x).astype(dtype), axis, keepdims).astype(dtype)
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
    return sum(as_tensor(x).astype(boolean), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ~any(~as_tensor(x).astype(boolean), axis, keepdims)


def cumulative_sum(
    x: Operand, axis: int | None = None, *, dtype: object = None, include_initial: bool = False
) -> Tensor:
    x = as_tensor(x) if dtype is None else as_tensor(x).astype(dtype)
    require(axis is not None or x.ndim == 1, f"cumulative_sum needs an axis for shape {x.shape}")
    rows = moveaxis(x, axis or 0, -1).astype(f32 if x.dtype.floating else i32)
    sums = emit(CumSum(), [rows], rows.shape, rows.dtype)
    sums = concat([full((*rows.shape[:-1], 1), 0, rows.dtype), sums], -1) if include_initial else sums
    return moveaxis(sums if dtype is None else sums.astype(dtype), -1, axis or 0)


def top_k(x: Operand, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The k largest values, as f32, and their indices. Ties go to the lower index."""
    rows = moveaxis(as_tensor(x).astype(f32), axis, -1)
    k = views.length_of(k)
    require(0 <= k <= rows.shape[-1], f"cannot take the top {k} of {rows.shape[-1]} values")
    shape = (*rows.shape[:-1], k)
    values, indices = emit_several(TopK(k), [rows], [(shape, f32), (shape, i32)])
    return moveaxis(values, -1, axis), moveaxis(indices, -1, axis)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        return argmax(x.reshape(x.size), 0).reshape((1,) * x.ndim if keepdims else ())
    require(x.shape[views.axis_of(axis, x.ndim)] > 0, "an empty axis has no largest or smallest entry")
    # f32 cannot tell large integers apart.
    scores = x if x.dtype.floating else x == max(x, axis, keepdims=True)
    best = top_k(scores, 1, axis)[1]
    return best if keepdims else moveaxis(best, axis, 0)[0]


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """Entries along an axis. A negative index counts from the end; a traced one out of range is clamped."""
    x = as_tensor(x)
    require(axis is not None or x.ndim == 1, f"take needs an axis for shape {x.shape}")
    axis = views.axis_of(axis or 0, x.ndim)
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
