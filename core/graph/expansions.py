"""The optional scalar functions of f32, spelled in the basic ones. Each is good to a few units in the last place."""

import math
from collections.abc import Callable, Mapping, Sequence

from crosstie.core.graph.dtypes import f32, i32
from crosstie.core.graph.expr import Expr, apply, arg, cast, const, where

_INFINITY_BITS, _NAN_BITS, _SIGN_BIT = 0x7F800000, 0x7FC00000, 1 << 31
_ERF_BELOW_ONE = (1.12837911, -0.37612325, 0.112801805, -0.0267113131, 0.00491755316, -0.000563142821)
"""A minimax fit of erf(x) / x, in powers of x^2."""
_ERF_TAIL = (0.793580234, -0.261780918, -0.0404316522, 0.0185922161, 0.00288431928, -0.00161112624, 0.000159576186)
"""A minimax fit of the eighth root of 1 - erf(x) from 1 to 4, in powers of x - 1. Past 4, erf rounds to 1."""
_QUARTER_TURN = (1.5703125, 0.0004837512969970703, 7.549533620476723e-08, 2.5633440682570896e-12)
"""Parts that add up to pi / 2. All but the last have 11 bits, so their products with a count below 2^13 are exact."""


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = const(coefficients[-1], f32)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _negated_if(condition: Expr, x: Expr) -> Expr:
    return where(condition, -x, x)


def _expm1(x: Expr) -> Expr:
    near_zero = x * _polynomial(x, [1 / math.factorial(n + 1) for n in range(10)])
    return where(abs(x) < 0.7, near_zero, apply("exp", x) - 1)


def _erf(x: Expr) -> Expr:
    """Near 1 it is right to the last place, which is all that GELU's 1 + erf(x) keeps of it far below zero."""
    tail = _polynomial(apply("min", abs(x), 4) - 1, _ERF_TAIL)
    for _ in range(3):
        tail = tail * tail
    return where(abs(x) >= 1, _negated_if(x < 0, 1 - tail), x * _polynomial(x * x, _ERF_BELOW_ONE))


def _atan(x: Expr) -> Expr:
    """Measured from the nearest of 0, 45 and 90 degrees."""
    size = abs(x)
    flat, steep = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    slope = where(flat, x, where(steep, -1, size - 1) / where(steep, size, size + 1))
    angle = slope * _polynomial(slope * slope, [(-1) ** n / (2 * n + 1) for n in range(9)])
    return where(flat, angle, _negated_if(x < 0, angle + where(steep, const(math.pi / 2, f32), math.pi / 4)))


def _tan(x: Expr) -> Expr:
    """Whole quarter turns are taken off first, since a device's sine may have few good digits near its zeros."""
    quarters = where(abs(x) < 12_000, apply("floor", x * (2 / math.pi) + 0.5), 0)
    rest = x
    for part in _QUARTER_TURN:
        rest = rest - quarters * part
    sine, cosine = apply("sin", rest), apply("cos", rest)
    odd = (cast(quarters, i32) & 1) > 0
    return where(abs(x) < 2**-12, x, where(odd, -cosine, sine) / where(odd, sine, cosine))


def _float_bits(x: Expr) -> Expr:
    """Finds the exponent by bisection. Scaling by a power of two is exact."""
    below_one = abs(x) < 1
    size, exponent = where(below_one, abs(x) * 2.0**126, abs(x)), where(below_one, const(0, i32), 126)
    for power in (64, 32, 16, 8, 4, 2, 1):
        large = size >= 2.0**power
        size, exponent = where(large, size * 2.0**-power, size), where(large, exponent + power, exponent)
    finite = (exponent << 23) + cast(size * 2.0**23, i32)
    bits = where(size < 2, finite, where(size > 2, const(_INFINITY_BITS, i32), _NAN_BITS))
    return where((x < 0) | (1 / x < 0), bits | _SIGN_BIT, bits)


def _fmod(a: Expr, b: Expr) -> Expr:
    """With a = top 2^e and b = bottom 2^f, it is (top 2^(e - f) mod bottom) 2^f. The power is found by squaring."""
    a_bits, b_bits = (apply("float_bits", x) & ~_SIGN_BIT for x in (a, b))
    e, f = (apply("max", bits >> 23, 1) for bits in (a_bits, b_bits))
    top, bottom = a_bits - ((e - 1) << 23), apply("max", b_bits - ((f - 1) << 23), 1)

    def product(x: Expr, y: Expr) -> Expr:
        """x y, less so many times `bottom` that what is left fits in 30 bits."""
        return x * y - cast(cast(x, f32) * cast(y, f32) / cast(bottom, f32), i32) * bottom

    gap = apply("max", e - f, 0)
    power = apply("mod", const(1, i32) << (gap >> 4), bottom)
    for bit in (3, 2, 1, 0):
        power = apply("mod", product(power, power) << (gap >> bit & 1), bottom)
    rest = apply("mod", product(power, top), bottom)
    size = cast(rest, f32) * 2.0**-23 * apply("f32_from_bits", f << 23)
    defined = (a_bits < _INFINITY_BITS) & (b_bits > 0) & (b_bits <= _INFINITY_BITS)
    return where(defined, where(a_bits < b_bits, a, _negated_if(a < 0, size)), math.nan)


EXPANSIONS: Mapping[str, Callable[..., Expr]] = {
    "erf": _erf,
    "expm1": _expm1,
    "atan": _atan,
    "tan": _tan,
    "fmod": _fmod,
    "float_bits": _float_bits,
}


def expanded(formula: Expr) -> Expr:
    """The formula with only basic functions of f32. Those of f64 stay, since nothing here is exact enough for them."""
    done: dict[Expr, Expr] = {}
    for step in formula.steps:
        operands = [done[operand] for operand in step.args]
        if step.op in EXPANSIONS and operands[0].dtype is f32:
            # An expansion may use `float_bits`. It is spelled on its own arguments, so that only it is walked again.
            spelled = expanded(EXPANSIONS[step.op](*(arg(place) for place in range(len(operands)))))
            done[step] = spelled.substitute(dict(enumerate(operands)))
        else:
            done[step] = step.on(*operands)
    return done[formula]
