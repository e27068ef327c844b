"""Functions of single elements."""

import math
from collections.abc import Callable
from typing import Any

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.operators.numbers import converted
from crosstie.plugins.torch.table import Check, Number, Out, operator

_UNARY = (
    "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp expm1 log log10 log1p log2 sqrt reciprocal erf "
    "abs ceil floor trunc relu sigmoid silu gelu"
)
_BINARY: dict[str, Callable[..., Tensor]] = {
    "mul": ct.multiply,
    "atan2": ct.atan2,
    "hypot": ct.hypot,
    "copysign": ct.copysign,
    "logaddexp": ct.logaddexp,
    "maximum": ct.maximum,
    "minimum": ct.minimum,
    "eq": ct.equal,
    "ne": ct.not_equal,
    "lt": ct.less,
    "le": ct.less_equal,
    "gt": ct.greater,
    "ge": ct.greater_equal,
    "bitwise_and": ct.bitwise_and,
    "bitwise_or": ct.bitwise_or,
    "bitwise_xor": ct.bitwise_xor,
    "bitwise_left_shift": ct.bitwise_left_shift,
    "bitwise_right_shift": ct.bitwise_right_shift,
    "__lshift__": ct.bitwise_left_shift,
    "__rshift__": ct.bitwise_right_shift,
    "pow": ct.pow,
}

for _name in _UNARY.split():
    operator(_name, promotes=1)(getattr(ct, _name))
for _name, _function in _BINARY.items():
    operator(_name, promotes=2)(_function)
for _name in ("isnan", "isinf", "isfinite", "signbit", "logical_not", "logical_and", "logical_or", "logical_xor"):
    operator(_name)(getattr(ct, _name))
operator("neg", promotes=1)(ct.negative)
operator("round.default", promotes=1)(ct.round)
operator("bitwise_not")(ct.bitwise_invert)
operator("nextafter", when=lambda a, b: a.dtype is b.dtype)(ct.nextafter)


def _scaled(value: Any, alpha: Number, dtype: ct.DType) -> Any:
    if alpha == 1:
        return value
    scaled = value * converted(alpha, dtype)
    return scaled if isinstance(scaled, Tensor) else converted(scaled, dtype)


@operator("add", promotes=2)
def add(a: Any, b: Any, alpha: Number = 1, *, out: Out) -> Tensor:
    return ct.add(a, _scaled(b, alpha, out.dtype))


@operator("sub", promotes=2)
def sub(a: Any, b: Any, alpha: Number = 1, *, out: Out) -> Tensor:
    return ct.subtract(a, _scaled(b, alpha, out.dtype))


@operator("rsub", promotes=2)
def rsub(a: Any, b: Any, alpha: Number = 1, *, out: Out) -> Tensor:
    return sub(b, a, alpha, out=out)


def _check_divisor(b: Any, out: Out, check: Check) -> None:
    if not out.dtype.floating and (isinstance(b, Tensor) or b == 0):
        check(ct.not_equal(b, 0), RuntimeError, "ZeroDivisionError")


@operator("div", promotes=2)
def div(a: Any, b: Any, *, rounding_mode: str | None = None, out: Out, check: Check) -> Tensor:
    _check_divisor(b, out, check)
    if rounding_mode is None:
        return ct.divide(a, b)
    if rounding_mode == "floor":
        return ct.floor_divide(a, b)
    return ct.trunc(ct.divide(a, b).astype(out.dtype)) if out.dtype.floating else ct.floor_divide(a - ct.fmod(a, b), b)


@operator("floor_divide", promotes=2)
def floor_divide(a: Any, b: Any, *, out: Out, check: Check) -> Tensor:
    return div(a, b, rounding_mode="floor", out=out, check=check)


@operator("remainder", promotes=2)
def remainder(a: Any, b: Any, *, out: Out, check: Check) -> Tensor:
    _check_divisor(b, out, check)
    return ct.remainder(a, b)


@operator("fmod", promotes=2)
def fmod(a: Any, b: Any, *, out: Out, check: Check) -> Tensor:
    _check_divisor(b, out, check)
    return ct.fmod(a, b)


@operator("fmax", promotes=2)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return ct.where((a > b) | ct.isnan(b), a, b)


@operator("fmin", promotes=2)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return ct.where((a < b) | ct.isnan(b), a, b)


@operator("clamp", "clamp_min", promotes=3)
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else ct.maximum(x, low)
    return x if high is None else ct.minimum(x, high)


@operator("clamp_max", promotes=3)
def clamp_max(x: Tensor, high: Any) -> Tensor:
    return ct.minimum(x, high)


@operator("hardtanh", promotes=3)
def hardtanh(x: Tensor, low: Number = -1, high: Number = 1) -> Tensor:
    return clamp(x, low, high)


@operator("where.self")
def where(condition: Tensor, a: Any, b: Any, *, out: Out) -> Tensor:
    return ct.where(condition, converted(a, out.dtype), converted(b, out.dtype))


@operator("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any, *, out: Out) -> Tensor:
    return where(mask, value, x, out=out)


@operator("sign", "sgn")
def sign(x: Tensor) -> Tensor:
    """It is 0 for a NaN."""
    return (x > 0).astype(ct.i32) - (x < 0).astype(ct.i32)


@operator("rsqrt", promotes=1)
def rsqrt(x: Tensor) -> Tensor:
    return 1 / ct.sqrt(x)


@operator("exp2", promotes=1)
def exp2(x: Tensor) -> Tensor:
    return ct.pow(2.0, x)


@operator("round.decimals", promotes=1)
def round_to(x: Tensor, *, decimals: int) -> Tensor:
    scale = math.pow(10, abs(decimals))
    return ct.round(x * scale) / scale if decimals >= 0 else ct.round(x / scale) * scale


@operator("leaky_relu", promotes=1)
def leaky_relu(x: Tensor, slope: Number = 0.01) -> Tensor:
    return ct.where(x > 0, x, x * slope)


@operator("elu", promotes=1)
def elu(x: Tensor, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Tensor:
    return ct.where(x > 0, x, ct.expm1(x * input_scale) * alpha) * scale


@operator("_assert_async")
def assert_async(x: Tensor, message: str = "Expected a tensor with a value other than zero", *, check: Check) -> None:
    check(x != 0, RuntimeError, message)
