"""Roots, exponentials, logarithms and the activations of networks. Integers become floats."""

from typing import Literal

from crosstie.core.arrays import formulas
from crosstie.core.arrays.mapping import on_floats, on_numbers
from crosstie.core.errors import require
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor


@eager
def sqrt(x: Operand) -> Tensor:
    """The square root.

    >>> print(ct.sqrt([4, 9]))
    [2. 3.]
    """
    return on_floats("sqrt", x)


@eager
def exp(x: Operand) -> Tensor:
    """e to the power of x.

    >>> print(ct.exp([0, 1]))
    [1.    2.718]
    """
    return on_floats("exp", x)


@eager
def expm1(x: Operand) -> Tensor:
    """exp(x) - 1, exact near 0.

    >>> print(ct.expm1(1e-10))
    1e-10
    """
    return on_floats("expm1", x)


@eager
def log(x: Operand) -> Tensor:
    """The natural logarithm.

    >>> print(ct.log([1, ct.e]))
    [0. 1.]
    """
    return on_floats("log", x)


@eager
def log1p(x: Operand) -> Tensor:
    """log(1 + x), exact near 0.

    >>> print(ct.log1p(1e-10))
    1e-10
    """
    return on_floats("log1p", x)


@eager
def log2(x: Operand) -> Tensor:
    """The logarithm to base 2.

    >>> print(ct.log2([1, 8]))
    [0. 3.]
    """
    return on_floats(formulas.log2, x)


@eager
def log10(x: Operand) -> Tensor:
    """The logarithm to base 10.

    >>> print(ct.log10([1, 100]))
    [0. 2.]
    """
    return on_floats(formulas.log10, x)


@eager
def logaddexp(a: Operand, b: Operand) -> Tensor:
    """log(exp(a) + exp(b)), without overflow.

    >>> print(ct.logaddexp([0, 1000], 0))
    [   0.693 1000.   ]
    """
    return on_floats(formulas.logaddexp, a, b)


@eager
def erf(x: Operand) -> Tensor:
    """The error function.

    >>> print(ct.erf([0, 1]))
    [0.    0.843]
    """
    return on_floats("erf", x)


@eager
def sigmoid(x: Operand) -> Tensor:
    """1 / (1 + exp(-x)).

    >>> print(ct.sigmoid([0, 2]))
    [0.5   0.881]
    """
    return on_floats(formulas.sigmoid, x)


@eager
def silu(x: Operand) -> Tensor:
    """x * sigmoid(x).

    >>> print(ct.silu([0, 2]))
    [0.    1.762]
    """
    return on_floats(formulas.silu, x)


@eager
def softplus(x: Operand) -> Tensor:
    """log(1 + exp(x)), without overflow.

    >>> print(ct.softplus([0, 1000]))
    [   0.693 1000.   ]
    """
    return on_floats(formulas.softplus, x)


@eager
def relu(x: Operand) -> Tensor:
    """max(x, 0), in x's own type.

    >>> print(ct.relu([-1, 2]))
    [0 2]
    """
    return on_numbers("max", x, 0)


@eager
def gelu(x: Operand, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """x times the normal distribution function of x, or with "tanh" the usual approximation of that.

    >>> print(ct.gelu([-1, 1]))
    [-0.159  0.841]
    """
    require(approximate in ("none", "tanh"), f"gelu: approximate is 'none' or 'tanh', not {approximate!r}")
    return on_floats(formulas.gelu if approximate == "none" else formulas.gelu_by_tanh, x)
