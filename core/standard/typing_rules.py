"""Where the standard gives another type than crosstie's own function does: each rule wraps such a function."""

import functools
from collections.abc import Sequence
from typing import Any

from crosstie.core import arrays as fn
from crosstie.core.arrays.creation import Place
from crosstie.core.graph.dtypes import (
    DType,
    boolean,
    i64,
    promote,
    u64,
)
from crosstie.core.standard.array import Function, standard
from crosstie.core.standard.inspection import default_float
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.scalars import Scalar
from crosstie.core.tracing.tensor import Tensor


def _device(values: Sequence[Any]) -> Place:
    return next((each.device for each in values if isinstance(each, Tensor)), None)


def _rule(function: Function, body: Function) -> Function:
    """As one program outside a trace."""
    return standard(eager(functools.wraps(function)(body)))


def _in_default_float(values: Sequence[Any]) -> list[Any]:
    arrays = [each for each in values if isinstance(each, Tensor)]
    if any(each.dtype.floating for each in arrays):
        return list(values)
    dtype = default_float(_device(values))
    return [fn.asarray(each, dtype) if isinstance(each, Tensor) or not arrays else each for each in values]


def _mixed(values: Sequence[Any]) -> Sequence[Any]:
    if any(isinstance(each, float | Scalar) for each in values):
        return _in_default_float(values)
    if all(each.dtype is boolean for each in values if isinstance(each, Tensor)) and int in map(type, values):
        return [fn.asarray(each, i64) for each in values]
    return values


def of_floats(function: Function) -> Function:
    """Integers become the default float type."""
    return _rule(function, lambda *values: function(*_in_default_float(values)))


def promoting(function: Function) -> Function:
    """A Python number of a higher kind than the arrays brings the default type of its kind."""
    return _rule(function, lambda *values: function(*_mixed(values)))


def choosing(function: Function) -> Function:
    return _rule(function, lambda condition, a, b: function(condition, *_mixed((a, b))))


def keeping_type(function: Function) -> Function:
    return _rule(function, lambda x, *args, **options: function(x, *args, **options).astype(x.dtype))


def averaging(function: Function) -> Function:
    def body(x: Tensor, *args: Any, **options: Any) -> Any:
        (x,) = _in_default_float([x])
        return function(x, *args, **options).astype(x.dtype)

    return _rule(function, body)


def accumulating(function: Function) -> Function:
    """Floats keep their type, and integers take 64 bits."""

    def body(x: Tensor, *args: Any, dtype: DType | None = None, **options: Any) -> Any:
        wide = x.dtype if x.dtype.floating else u64 if x.dtype.kind == "uint" else i64
        return function(x, *args, dtype=wide if dtype is None else dtype, **options)

    return _rule(function, body)


def multiplying(function: Function) -> Function:
    def body(a: Tensor, b: Tensor, *args: Any, **options: Any) -> Any:
        dtype = promote(a.dtype, b.dtype)
        return function(a.astype(dtype), b.astype(dtype), *args, **options).astype(dtype)

    return _rule(function, body)


def giving_indices(function: Function) -> Function:
    return _rule(function, lambda *args, **options: function(*args, **options).astype(i64))
