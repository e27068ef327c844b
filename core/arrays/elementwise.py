"""Applies scalar functions, with broadcasting and type promotion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from crosstie.core.errors import TraceError, require
from crosstie.core.graph import expr, views
from crosstie.core.graph.dtypes import DType, boolean, f32, i32, promote
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.emit import emit_map
from crosstie.core.tracing.scalars import Scalar
from crosstie.core.tracing.tensor import Operand, Tensor

_WRAPPING = expr.BITWISE | {"add", "sub", "mul", "shl"}
"""These give the same bits for an unsigned 32-bit number as for the i32 that it wraps to."""


def is_number(value: object) -> bool:
    return isinstance(value, bool | int | float | np.bool_ | np.integer | np.floating)


def _result_type(op: str, values: Sequence[Any]) -> DType:
    """Plain numbers take the tensors' type, unless they are of a higher kind."""
    dtype = promote(*(value.dtype for value in values if isinstance(value, Tensor)))
    numbers = [value for value in values if not isinstance(value, Tensor)]
    whole = op not in expr.FLOAT_ONLY or op == "pow"
    if not dtype.floating and (not whole or any(isinstance(n, float | np.floating) for n in numbers)):
        return f32
    counts = op not in expr.BITWISE | expr.COMPARISONS | {"where"} or op in ("lt", "le")
    if dtype is boolean and (counts or not all(isinstance(n, bool | np.bool_) for n in numbers)):
        return i32
    return dtype


def elementwise(op: str, *operands: Operand) -> Tensor:
    """Apply one of `expr.FUNCTIONS`, with broadcasting and type promotion."""
    values: list[Any] = [value if is_number(value) else as_tensor(value) for value in operands]
    dtype = _result_type(op, values[1:] if op == "where" else values)
    if dtype.floating and op in ("floordiv", "mod"):
        return _float_divmod(*(as_tensor(value).astype(f32) for value in operands))[op == "mod"].astype(dtype)
    if not dtype.floating and op == "pow":
        return _integer_power(as_tensor(values[0]).astype(i32), values[1]).astype(dtype)
    if dtype.floating and op in expr.INTEGER_ONLY | expr.BITWISE:
        raise TraceError(f"{op} needs integers, not {dtype}")
    tensors: list[Tensor] = []
    args = []
    for place, value in enumerate(values):
        wanted = boolean if op == "where" and place == 0 else dtype.compute
        if isinstance(value, Scalar):
            value = value.tensor(f32)
        if isinstance(value, Tensor):
            args.append(expr.cast(expr.arg(len(tensors), value.dtype), wanted))
            tensors.append(value)
        elif wanted is i32 and not -(2**31) <= value < (2**32 if op in _WRAPPING else 2**31):
            raise TraceError(f"{value} does not fit in i32")
        else:
            args.append(expr.const(value, wanted))
    shape = views.common_shape(*(tensor.shape for tensor in tensors))
    return emit_map(expr.apply(op, *args), tensors, boolean if op in expr.COMPARISONS else dtype, shape)


def _float_divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    quotient = elementwise("floor", a / b)
    rest = a - quotient * b
    # Where the division was rounded up to a whole number, the rest has the wrong sign.
    over = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return quotient - over, elementwise("where", over, rest + b, rest)


def _integer_power(base: Tensor, exponent: Any) -> Tensor:
    """By squaring. An exponent past 31 overflows, unless the base is 0, 1 or -1."""
    require(isinstance(exponent, Tensor) or exponent >= 0, "an integer has no negative power; make it a float first")
    exponent = as_tensor(exponent).astype(i32)
    exponent, result = elementwise("min", exponent, 30 + (exponent & 1)), as_tensor(1)
    for bit in (1, 2, 4, 8, 16):
        result, base = result * elementwise("where", exponent & bit, base, 1), base * base
    return result
