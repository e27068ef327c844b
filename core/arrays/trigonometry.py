"""Circular and hyperbolic functions. Angles are in radians, and integers become floats."""

from crosstie.core.arrays import formulas
from crosstie.core.arrays.mapping import on_floats
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor


@eager
def sin(x: Operand) -> Tensor:
    """The sine.

    >>> print(ct.sin([0, ct.pi / 2]))
    [0. 1.]
    """
    return on_floats("sin", x)


@eager
def cos(x: Operand) -> Tensor:
    """The cosine.

    >>> print(ct.cos([0, ct.pi]))
    [ 1. -1.]
    """
    return on_floats("cos", x)


@eager
def tan(x: Operand) -> Tensor:
    """The tangent.

    >>> print(ct.tan([0, ct.pi / 4]))
    [0. 1.]
    """
    return on_floats("tan", x)


@eager
def asin(x: Operand) -> Tensor:
    """The inverse sine.

    >>> print(ct.asin([0, 1]))
    [0.    1.571]
    """
    return on_floats(formulas.asin, x)


@eager
def acos(x: Operand) -> Tensor:
    """The inverse cosine.

    >>> print(ct.acos([1, -1]))
    [0.    3.142]
    """
    return on_floats(formulas.acos, x)


@eager
def atan(x: Operand) -> Tensor:
    """The inverse tangent.

    >>> print(ct.atan([0, 1]))
    [0.    0.785]
    """
    return on_floats("atan", x)


@eager
def atan2(a: Operand, b: Operand) -> Tensor:
    """The angle of the point (b, a), from -pi to pi.

    >>> print(ct.atan2([1, -1], -1))
    [ 2.356 -2.356]
    """
    return on_floats(formulas.atan2, a, b)


@eager
def hypot(a: Operand, b: Operand) -> Tensor:
    """sqrt(a² + b²), without overflow.

    >>> print(ct.hypot([3, 0], 4))
    [5. 4.]
    """
    return on_floats(formulas.hypot, a, b)


@eager
def sinh(x: Operand) -> Tensor:
    """The hyperbolic sine.

    >>> print(ct.sinh([0, 1]))
    [0.    1.175]
    """
    return on_floats(formulas.sinh, x)


@eager
def cosh(x: Operand) -> Tensor:
    """The hyperbolic cosine.

    >>> print(ct.cosh([0, 1]))
    [1.    1.543]
    """
    return on_floats(formulas.cosh, x)


@eager
def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent.

    >>> print(ct.tanh([0, 1]))
    [0.    0.762]
    """
    return on_floats("tanh", x)


@eager
def asinh(x: Operand) -> Tensor:
    """The inverse hyperbolic sine.

    >>> print(ct.asinh([0, 1]))
    [0.    0.881]
    """
    return on_floats(formulas.asinh, x)


@eager
def acosh(x: Operand) -> Tensor:
    """The inverse hyperbolic cosine.

    >>> print(ct.acosh([1, 2]))
    [0.    1.317]
    """
    return on_floats(formulas.acosh, x)


@eager
def atanh(x: Operand) -> Tensor:
    """The inverse hyperbolic tangent.

    >>> print(ct.atanh([0, 0.5]))
    [0.    0.549]
    """
    return on_floats(formulas.atanh, x)
