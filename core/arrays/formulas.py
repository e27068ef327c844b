"""Scalar functions that are formulas over the few that devices know. Each holds for f32 and for f64.

They keep numpy's results at NaN, infinities and signed zeros.
"""

import math

from crosstie.core.graph.dtypes import DType, bf16, f16, f32, i32
from crosstie.core.graph.expr import Expr, apply, cast, const, where

_LARGE = 1e8
"""Beside the square of this, 1 is lost even in f64."""
_ONE_SIDED = 20.0
"""Past this, exp(-x) is lost beside exp(x)."""


def equal(a: Expr, b: Expr | float) -> Expr:
    return apply("eq", a, b)


def isnan(x: Expr) -> Expr:
    return apply("ne", x, x)


def isinf(x: Expr) -> Expr:
    return equal(abs(x), math.inf)


def _from_bits(bits: Expr) -> Expr:
    return apply("f32_from_bits" if bits.dtype is i32 else "f64_from_bits", bits)


def signbit(x: Expr) -> Expr:
    return apply("float_bits", x) < 0


def copysign(size: Expr, sign: Expr) -> Expr:
    sign_bit = -(2 ** (sign.dtype.bits - 1))
    return _from_bits(apply("float_bits", size) & ~sign_bit | apply("float_bits", sign) & sign_bit)


def sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, x))


def ceil(x: Expr) -> Expr:
    return -apply("floor", -x)


def trunc(x: Expr) -> Expr:
    return where(x < 0, ceil(x), apply("floor", x))


def nearest(x: Expr) -> Expr:
    below = apply("floor", abs(x))
    rest, odd = abs(x) - below, apply("floor", below * 0.5) * 2 < below
    size = where((rest > 0.5) | (equal(rest, 0.5) & odd), below + 1, below)
    return where(x > 0, size, where(x < 0, -size, x))


def log2(x: Expr) -> Expr:
    rough = apply("log", x) / math.log(2)
    fraction = apply("float_bits", x) & (2 ** (23 if x.dtype is f32 else 52) - 1)
    return where(equal(fraction, 0), apply("floor", rough + 0.5), rough)


def log10(x: Expr) -> Expr:
    return apply("log", x) / math.log(10)


def logaddexp(a: Expr, b: Expr) -> Expr:
    return where(equal(a, b), a + math.log(2), apply("max", a, b) + apply("log1p", apply("exp", -abs(a - b))))


def asin(x: Expr) -> Expr:
    return apply("atan", x / apply("sqrt", (1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return 2 * apply("atan", apply("sqrt", (1 - x) / (1 + x)))


def atan2(y: Expr, x: Expr) -> Expr:
    slope = where(equal(abs(y), abs(x)), cast(abs(x) > 0, x.dtype), abs(y) / abs(x))
    angle = apply("atan", slope)
    return copysign(where(signbit(x), math.pi - angle, angle), y)


def _half_exp(x: Expr) -> Expr:
    """exp(x) / 2, which is finite a little further than exp(x) is."""
    root = apply("exp", x * 0.5)
    return root * 0.5 * root


def sinh(x: Expr) -> Expr:
    grown = apply("expm1", abs(x))
    return copysign(where(abs(x) < _ONE_SIDED, (grown + grown / (grown + 1)) * 0.5, _half_exp(abs(x))), x)


def cosh(x: Expr) -> Expr:
    grown = apply("exp", abs(x))
    return where(abs(x) < _ONE_SIDED, (grown + 1 / grown) * 0.5, _half_exp(abs(x)))


def asinh(x: Expr) -> Expr:
    near = apply("log1p", abs(x) + x * x / (1 + apply("sqrt", 1 + x * x)))
    return copysign(where(abs(x) > _LARGE, apply("log", abs(x)) + math.log(2), near), x)


def acosh(x: Expr) -> Expr:
    near = apply("log1p", x - 1 + apply("sqrt", (x - 1) * (x + 1)))
    return where(x < 1, math.nan, where(x > _LARGE, apply("log", x) + math.log(2), near))


def atanh(x: Expr) -> Expr:
    return copysign(apply("log1p", 2 * abs(x) / (1 - abs(x))) * 0.5, x)


def hypot(a: Expr, b: Expr) -> Expr:
    long, short = apply("max", abs(a), abs(b)), apply("min", abs(a), abs(b))
    ratio = where(equal(long, 0), long, short / long)
    return where(isinf(a) | isinf(b), math.inf, long * apply("sqrt", 1 + ratio * ratio))


def nextafter(x: Expr, toward: Expr, dtype: DType) -> Expr:
    """The neighbour among the values of `dtype`."""
    unit = {f16: 2**13, bf16: 2**16}.get(dtype, 1)
    bits, outward = apply("float_bits", abs(x)), equal(x, 0) | ((x < toward) ^ (x < 0))
    size = _from_bits(where(outward, bits + unit, bits - unit))
    if dtype is f16:
        # Its subnormals are normal in f32, where the bits step differently.
        evenly = where(outward, abs(x) + 2.0**-24, abs(x) - 2.0**-24)
        size = where(abs(x) < 2.0**-13, evenly, where(isinf(x), 65504.0, size))
    moved = copysign(size, where(equal(x, 0), toward, x))
    return where(isnan(x) | isnan(toward), math.nan, where(equal(x, toward), toward, moved))


def _rest_has_wrong_sign(rest: Expr, divisor: Expr) -> Expr:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def float_remainder(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    return copysign(where(_rest_has_wrong_sign(rest, b), rest + b, rest), b)


def float_floor_divide(a: Expr, b: Expr) -> Expr:
    # The remainder is exact, so what is left is a whole multiple of b, up to rounding.
    rest = apply("fmod", a, b)
    multiple = (a - rest) / b - cast(_rest_has_wrong_sign(rest, b), a.dtype)
    below = apply("floor", multiple)
    whole = where(multiple - below > 0.5, below + 1, below)
    return where(equal(b, 0), a / b, copysign(whole, a / b))


def truncated_remainder(a: Expr, b: Expr) -> Expr:
    """For integers: the remainder that has the sign of a."""
    rest = apply("mod", a, b)
    return where(~equal(rest, 0) & ((a < 0) ^ (b < 0)), rest - b, rest)


def fixed_power(base: Expr, exponent: int) -> Expr:
    if exponent < 2:
        return base if exponent else const(1, base.dtype)
    half = fixed_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def integer_power(base: Expr, exponent: Expr, bits: int) -> Expr:
    """By squaring. A negative exponent gives the true value, cut toward zero."""
    result, square = const(1, base.dtype), base
    for bit in range(bits):
        result, square = where(equal(exponent >> bit & 1, 0), result, result * square), square * square
    return where((exponent < 0) & ~equal(abs(base), 1), 0, result)


def shift_left(value: Expr, count: Expr) -> Expr:
    return where((count < 0) | (count >= value.dtype.bits), 0, value << count)


def shift_right(value: Expr, count: Expr) -> Expr:
    return where((count < 0) | (count >= value.dtype.bits), value >> (value.dtype.bits - 1) >> 1, value >> count)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (apply("exp", -x) + 1.0)


def silu(x: Expr) -> Expr:
    return x / (apply("exp", -x) + 1.0)


def softplus(x: Expr) -> Expr:
    return apply("max", x, 0.0) + apply("log1p", apply("exp", -abs(x)))


def gelu(x: Expr) -> Expr:
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def gelu_by_tanh(x: Expr) -> Expr:
    return x * 0.5 * (1 + apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
