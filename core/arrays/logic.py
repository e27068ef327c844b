"""Comparisons, tests and choices, element by element."""

import math
import operator

from crosstie.core.arrays import formulas
from crosstie.core.arrays.mapping import (
    Formula,
    common_type,
    counting_type,
    fits,
    in_type,
    on_floats,
    operands_of,
    record,
)
from crosstie.core.graph import expr
from crosstie.core.graph.dtypes import boolean
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor


def _compare(op: str, a: Operand, b: Operand) -> Tensor:
    values = operands_of(a, b)
    dtype = common_type(values)
    if dtype is boolean and op in ("eq", "ne"):
        return in_type(dtype, op, values)
    if dtype.integer and not all(isinstance(value, Tensor) or fits(value, dtype) for value in values):
        # A number outside the type compares with every value of it as it does with 0.
        outcome = getattr(operator, op)(*(0 if isinstance(value, Tensor) else value for value in values))
        arrays = [value for value in values if isinstance(value, Tensor)]
        return in_type(dtype, lambda *_: expr.const(outcome, boolean), arrays, boolean)
    return in_type(counting_type(dtype), op, values, boolean)


def _on_truths(op: str, *operands: Operand) -> Tensor:
    return in_type(boolean, op, [as_tensor(each) for each in operands])


def _test(formula: Formula, x: Operand, of_integers: bool) -> Tensor:
    x = as_tensor(x)
    return in_type(x.dtype, formula if x.dtype.floating else lambda _: expr.const(of_integers, boolean), [x], boolean)


@eager
def equal(a: Operand, b: Operand) -> Tensor:
    """a == b.

    >>> print(ct.equal([1, 2], 2))
    [False  True]
    """
    return _compare("eq", a, b)


@eager
def not_equal(a: Operand, b: Operand) -> Tensor:
    """a != b.

    >>> print(ct.not_equal([1, 2], 2))
    [ True False]
    """
    return _compare("ne", a, b)


@eager
def less(a: Operand, b: Operand) -> Tensor:
    """a < b.

    >>> print(ct.less([1, 2], 2))
    [ True False]
    """
    return _compare("lt", a, b)


@eager
def less_equal(a: Operand, b: Operand) -> Tensor:
    """a <= b.

    >>> print(ct.less_equal([2, 3], 2))
    [ True False]
    """
    return _compare("le", a, b)


@eager
def greater(a: Operand, b: Operand) -> Tensor:
    """a > b.

    >>> print(ct.greater([2, 3], 2))
    [False  True]
    """
    return _compare("lt", b, a)


@eager
def greater_equal(a: Operand, b: Operand) -> Tensor:
    """a >= b.

    >>> print(ct.greater_equal([1, 2], 2))
    [False  True]
    """
    return _compare("le", b, a)


@eager
def logical_and(a: Operand, b: Operand) -> Tensor:
    """Whether both are other than zero.

    >>> print(ct.logical_and([0, 2], 1))
    [False  True]
    """
    return _on_truths("and", a, b)


@eager
def logical_or(a: Operand, b: Operand) -> Tensor:
    """Whether either is other than zero.

    >>> print(ct.logical_or([0, 2], 0))
    [False  True]
    """
    return _on_truths("or", a, b)


@eager
def logical_xor(a: Operand, b: Operand) -> Tensor:
    """Whether exactly one is other than zero.

    >>> print(ct.logical_xor([0, 2], 1))
    [ True False]
    """
    return _on_truths("xor", a, b)


@eager
def logical_not(x: Operand) -> Tensor:
    """Whether it is zero.

    >>> print(ct.logical_not([0, 2]))
    [ True False]
    """
    return _on_truths("not", x)


@eager
def isnan(x: Operand) -> Tensor:
    """Whether it is NaN.

    >>> print(ct.isnan([1.0, ct.nan]))
    [False  True]
    """
    return _test(formulas.isnan, x, of_integers=False)


@eager
def isinf(x: Operand) -> Tensor:
    """Whether it is an infinity.

    >>> print(ct.isinf([1.0, -ct.inf]))
    [False  True]
    """
    return _test(formulas.isinf, x, of_integers=False)


@eager
def isfinite(x: Operand) -> Tensor:
    """Whether it is neither an infinity nor NaN.

    >>> print(ct.isfinite([1.0, -ct.inf]))
    [ True False]
    """
    return _test(lambda value: abs(value) < math.inf, x, of_integers=True)


@eager
def signbit(x: Operand) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0.

    >>> print(ct.signbit([0.0, -0.0]))
    [False  True]
    """
    return on_floats(formulas.signbit, x, result=boolean)


@eager
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """a where the condition holds, and b elsewhere.

    >>> print(ct.where([True, False], [1, 2], 9))
    [1 9]
    """
    values = operands_of(a, b)
    dtype = common_type(values)
    return record(expr.where, [as_tensor(condition), *values], [boolean, dtype, dtype], dtype)
