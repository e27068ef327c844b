"""Rounding, and other functions of how floats are stored."""

from crosstie.core.arrays import formulas
from crosstie.core.arrays.mapping import Formula, common_type, float_type, in_type, on_floats, operands_of
from crosstie.core.graph import expr
from crosstie.core.graph.expr import Expr
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor


def _to_whole(function: str | Formula, x: Operand) -> Tensor:
    x = as_tensor(x)
    return on_floats(function, x) if x.dtype.floating else x.copy()


@eager
def floor(x: Operand) -> Tensor:
    """The nearest whole number that is not greater.

    >>> print(ct.floor([1.5, -1.5]))
    [ 1. -2.]
    """
    return _to_whole("floor", x)


@eager
def ceil(x: Operand) -> Tensor:
    """The nearest whole number that is not less.

    >>> print(ct.ceil([1.5, -1.5]))
    [ 2. -1.]
    """
    return _to_whole(formulas.ceil, x)


@eager
def trunc(x: Operand) -> Tensor:
    """The nearest whole number toward zero.

    >>> print(ct.trunc([1.5, -1.5]))
    [ 1. -1.]
    """
    return _to_whole(formulas.trunc, x)


@eager
def round(x: Operand) -> Tensor:
    """The nearest whole number. A tie goes to the even one.

    >>> print(ct.round([0.5, 1.5, 2.6]))
    [0. 2. 3.]
    """
    return _to_whole(formulas.nearest, x)


@eager
def copysign(a: Operand, b: Operand) -> Tensor:
    """The size of a, with the sign of b.

    >>> print(ct.copysign([1, -2], -0.0))
    [-1. -2.]
    """
    return on_floats(formulas.copysign, a, b)


@eager
def nextafter(a: Operand, b: Operand) -> Tensor:
    """The value of the type that comes next after a, on the way to b.

    >>> print(ct.nextafter(2.0**24, ct.inf).item())
    16777218.0
    """
    values = operands_of(a, b)
    dtype = float_type(common_type(values))

    def neighbour(x: Expr, toward: Expr) -> Expr:
        return formulas.nextafter(expr.cast(x, dtype), expr.cast(toward, dtype), dtype)

    return in_type(dtype, neighbour, values)
