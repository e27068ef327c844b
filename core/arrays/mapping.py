"""Records a formula over arrays and numbers as one map, with broadcasting and type promotion."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from crosstie.core.errors import WrongType, require
from crosstie.core.graph import expr, views
from crosstie.core.graph.dtypes import DType, boolean, dtype_of, f32, f64, i32, narrowed, promote
from crosstie.core.graph.expr import Expr
from crosstie.core.tracing.constants import as_tensors, keeps_host_types
from crosstie.core.tracing.emit import emit_map
from crosstie.core.tracing.scalars import Scalar
from crosstie.core.tracing.tensor import Operand, Tensor

Formula = Callable[..., Expr]
_NUMBERS = (Scalar, bool, int, float, np.bool_, np.integer, np.floating)


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


def operands_of(*operands: Operand) -> list[Any]:
    """Numbers as they are, and all else as arrays."""
    if all(isinstance(each, Tensor) for each in operands):
        return list(operands)
    arrays = iter(as_tensors(*(each for each in operands if not is_number(each))))
    return [each if is_number(each) else next(arrays) for each in operands]


def float_type(dtype: DType) -> DType:
    """The type in which a function of floats takes an array of this type."""
    return dtype if dtype.floating else f64 if dtype.bits == 64 else f32


def counting_type(dtype: DType) -> DType:
    """The type in which arithmetic takes an array of this type."""
    return i32 if dtype is boolean else dtype


def common_type(values: Sequence[Any]) -> DType:
    """Python's numbers take the arrays' type, unless they are of a higher kind. numpy's have a type of their own."""
    dtypes = [value.dtype for value in values if isinstance(value, Tensor)]
    if len(dtypes) < len(values):
        type_of = dtype_of if keeps_host_types(dtypes) else narrowed
        dtypes += [type_of(np.dtype(value.__class__)) for value in values if isinstance(value, np.generic)]
    dtype = promote(*dtypes)
    for value in values:
        if isinstance(value, Scalar | float):
            dtype = float_type(dtype)
        elif isinstance(value, int) and not isinstance(value, bool):
            dtype = counting_type(dtype)
    return dtype


def fits(number: Any, dtype: DType) -> bool:
    limits = np.iinfo(dtype.stored_as)
    return bool(limits.min <= number <= limits.max)


def record(formula: Formula, values: Sequence[Any], dtypes: Sequence[DType], result: DType) -> Tensor:
    """Each value reaches the formula in its entry of `dtypes`."""
    arrays: list[Tensor] = []
    arguments = []
    for value, dtype in zip(values, dtypes, strict=True):
        if isinstance(value, Scalar):
            value = value.tensor(f64 if dtype is f64 else f32)
        if isinstance(value, Tensor):
            arguments.append(expr.cast(expr.arg(len(arrays), value.dtype), dtype.compute))
            arrays.append(value)
        else:
            require(not dtype.integer or fits(value, dtype), f"{value} does not fit in {dtype}")
            arguments.append(expr.const(value, dtype))
    return emit_map(formula(*arguments), arrays, result, views.common_shape(*(each.shape for each in arrays)))


def function_of(function: str | Formula) -> Formula:
    return (lambda *arguments: expr.apply(function, *arguments)) if isinstance(function, str) else function


def in_type(dtype: DType, function: str | Formula, values: Sequence[Any], result: DType | None = None) -> Tensor:
    return record(function_of(function), values, [dtype] * len(values), result or dtype)


def on_floats(function: str | Formula, *operands: Operand, result: DType | None = None) -> Tensor:
    values = operands_of(*operands)
    return in_type(float_type(common_type(values)), function, values, result)


def on_numbers(
    function: str | Formula, *operands: Operand, floats: str | Formula | None = None, booleans: str | None = None
) -> Tensor:
    """`floats` and `booleans` give the function for those kinds, where it differs."""
    values = operands_of(*operands)
    dtype = common_type(values)
    if dtype is boolean and booleans:
        return in_type(dtype, booleans, values)
    return in_type(counting_type(dtype), floats if floats and dtype.floating else function, values)


def on_bits(name: str, function: str | Formula, *operands: Operand, booleans: str | None = None) -> Tensor:
    values = operands_of(*operands)
    if (dtype := common_type(values)).floating:
        raise WrongType(f"{name} needs integers, not {dtype}")
    return on_numbers(function, *values, booleans=booleans)


def wrapped(*operands: Operand) -> list[Any]:
    """Beside i32, an unsigned 32-bit number stands for its bits. Hash functions are written with such numbers."""
    values = operands_of(*operands)
    if common_type(values) is not i32:
        return values
    return [value - 2**32 if isinstance(value, int) and 2**31 <= value < 2**32 else value for value in values]
