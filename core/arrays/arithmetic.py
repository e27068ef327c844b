"""Arithmetic and bitwise functions, element by element. Integers wrap."""

import numpy as np

from crosstie.core.arrays import formulas
from crosstie.core.arrays.mapping import (
    common_type,
    counting_type,
    in_type,
    is_number,
    on_bits,
    on_floats,
    on_numbers,
    operands_of,
    wrapped,
)
from crosstie.core.errors import require
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.scalars import Scalar
from crosstie.core.tracing.tensor import Operand, Tensor

_MULTIPLIED_POWERS = (2, 3)
"""Floats take these powers as products, which are faster and no less exact."""


@eager
def add(a: Operand, b: Operand) -> Tensor:
    """a + b. For booleans, it is `or`.

    >>> print(ct.add([1, 2], 10))
    [11 12]
    """
    return on_numbers("add", *wrapped(a, b), booleans="or")


@eager
def subtract(a: Operand, b: Operand) -> Tensor:
    """a - b.

    >>> print(ct.subtract([1, 2], 10))
    [-9 -8]
    """
    return on_numbers("sub", *wrapped(a, b))


@eager
def multiply(a: Operand, b: Operand) -> Tensor:
    """a * b. For booleans, it is `and`.

    >>> print(ct.multiply([1, 2], 10))
    [10 20]
    """
    return on_numbers("mul", *wrapped(a, b), booleans="and")


@eager
def divide(a: Operand, b: Operand) -> Tensor:
    """a / b, in floats.

    >>> print(ct.divide([1, 2], 4))
    [0.25 0.5 ]
    """
    return on_floats("div", a, b)


@eager
def floor_divide(a: Operand, b: Operand) -> Tensor:
    """a // b: the quotient, rounded down. An integer divided by 0 gives 0.

    >>> print(ct.floor_divide([7, -7], 2))
    [ 3 -4]
    """
    return on_numbers("floordiv", a, b, floats=formulas.float_floor_divide)


@eager
def remainder(a: Operand, b: Operand) -> Tensor:
    """a % b, with the sign of b. It is exact, however large the quotient.

    >>> print(ct.remainder([7, -7], 3))
    [1 2]
    """
    return on_numbers("mod", a, b, floats=formulas.float_remainder)


@eager
def fmod(a: Operand, b: Operand) -> Tensor:
    """The remainder with the sign of a, as in C.

    >>> print(ct.fmod([7, -7], 3))
    [ 1 -1]
    """
    return on_numbers(formulas.truncated_remainder, a, b, floats="fmod")


@eager
def pow(a: Operand, b: Operand) -> Tensor:
    """a ** b. Among integers, an array's negative exponent gives the true value cut toward zero.

    >>> print(ct.pow([2, 3], 3))
    [ 8 27]
    """
    values = operands_of(a, b)
    dtype, exponent = counting_type(common_type(values)), values[1]
    known = is_number(exponent) and not isinstance(exponent, Scalar)
    if known and (dtype.integer or exponent in _MULTIPLIED_POWERS):
        require(exponent >= 0, "an integer has no negative power; make it a float first")
        return in_type(dtype, lambda base: formulas.fixed_power(base, int(exponent)), values[:1])
    if dtype.floating:
        return in_type(dtype, "pow", values)
    return in_type(dtype, lambda base, power: formulas.integer_power(base, power, dtype.bits), values)


@eager
def negative(x: Operand) -> Tensor:
    """-x.

    >>> print(ct.negative([1, -2]))
    [-1  2]
    """
    return on_numbers("neg", x)


@eager
def positive(x: Operand) -> Tensor:
    """+x: a copy.

    >>> print(ct.positive([1, -2]))
    [ 1 -2]
    """
    return as_tensor(x).copy()


@eager
def abs(x: Operand) -> Tensor:
    """The absolute value.

    >>> print(ct.abs([1, -2]))
    [1 2]
    """
    x = as_tensor(x)
    return x.copy() if x.dtype.kind in ("bool", "uint") else on_numbers("abs", x)


@eager
def sign(x: Operand) -> Tensor:
    """1, -1 or 0, by the sign. A NaN stays.

    >>> print(ct.sign([5, -2, 0]))
    [ 1 -1  0]
    """
    return on_numbers(formulas.sign, x)


@eager
def square(x: Operand) -> Tensor:
    """x * x.

    >>> print(ct.square([3, -2]))
    [9 4]
    """
    return on_numbers(lambda value: value * value, x)


@eager
def reciprocal(x: Operand) -> Tensor:
    """1 / x, in floats.

    >>> print(ct.reciprocal([2, -4]))
    [ 0.5  -0.25]
    """
    return divide(1, x)


@eager
def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair. A NaN wins.

    >>> print(ct.maximum([1, 5], 3))
    [3 5]
    """
    return on_numbers("max", a, b, booleans="or")


@eager
def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair. A NaN wins.

    >>> print(ct.minimum([1, 5], 3))
    [1 3]
    """
    return on_numbers("min", a, b, booleans="and")


@eager
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """x, held between two bounds. Where the bounds cross, `max` wins.

    >>> print(ct.clip([1, 5, 9], 2, 6))
    [2 5 6]
    """
    x = as_tensor(x)
    if x.dtype.integer:
        limits = np.iinfo(x.dtype.stored_as)
        min = None if isinstance(min, int) and min < limits.min else min
        max = None if isinstance(max, int) and max > limits.max else max
    if min is None and max is None:
        return x.copy()
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


@eager
def bitwise_and(a: Operand, b: Operand) -> Tensor:
    """a & b.

    >>> print(ct.bitwise_and([12, 3], 10))
    [8 2]
    """
    return on_bits("and", "and", *wrapped(a, b), booleans="and")


@eager
def bitwise_or(a: Operand, b: Operand) -> Tensor:
    """a | b.

    >>> print(ct.bitwise_or([12, 3], 10))
    [14 11]
    """
    return on_bits("or", "or", *wrapped(a, b), booleans="or")


@eager
def bitwise_xor(a: Operand, b: Operand) -> Tensor:
    """a ^ b.

    >>> print(ct.bitwise_xor([12, 3], 10))
    [6 9]
    """
    return on_bits("xor", "xor", *wrapped(a, b), booleans="xor")


@eager
def bitwise_invert(x: Operand) -> Tensor:
    """~x.

    >>> print(ct.bitwise_invert([0, 5]))
    [-1 -6]
    """
    return on_bits("invert", "not", x, booleans="not")


def _always_in_range(count: Operand) -> bool:
    return isinstance(count, int) and 0 <= count < 32


@eager
def bitwise_left_shift(a: Operand, b: Operand) -> Tensor:
    """a << b. A count past the type's width gives 0.

    >>> print(ct.bitwise_left_shift([1, 3], 2))
    [ 4 12]
    """
    return on_bits("a shift", "shl" if _always_in_range(b) else formulas.shift_left, *wrapped(a, b))


@eager
def bitwise_right_shift(a: Operand, b: Operand) -> Tensor:
    """a >> b, keeping the sign.

    >>> print(ct.bitwise_right_shift([12, -12], 2))
    [ 3 -3]
    """
    return on_bits("a shift", "shr" if _always_in_range(b) else formulas.shift_right, a, b)
