"""Scalar expressions as OpenVINO's elementwise ops.

OpenVINO has no bit casts, removes conversions to narrow floats, and takes integers through f32 to compare or select
them. So those are built from operations that it does exactly.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from crosstie.backends.dtypes import DType, bf16, boolean, f16, f32, from_stored, i8, i32, u8
from crosstie.backends.expr import Expr, apply, const, evaluate
from crosstie.backends.openvino.library import Value, floats, integers, op, ov

INFINITY = float("inf")
_SMALL_ERF = (1.12837902, -0.376115152, 0.112696084, -0.0262322534, 0.00403715764)
"""A Chebyshev fit of erf(x) / x in powers of x^2, up to 0.64."""


def is_nan(x: Value) -> Value:
    """With AVX2, OpenVINO's own IsNaN overwrites its operand, which the rest of a fused kernel then reads as 0."""
    return op.not_equal(x, x)


def clamp(ids: Value, length: int) -> Value:
    return op.minimum(op.maximum(ids, integers(0)), integers(length - 1))


def _ones_if(condition: Value) -> Value:
    return op.convert(op.select(condition, floats(-1), floats(0)), ov.Type.i32)


def pick(condition: Value, a: Value, b: Value) -> Value:
    """`where` for integers."""
    return op.bitwise_xor(b, op.bitwise_and(op.bitwise_xor(a, b), _ones_if(condition)))


def _differ(a: Value, b: Value) -> Value:
    return op.not_equal(op.bitwise_xor(a, b), integers(0))


def _less(a: Value, b: Value) -> Value:
    return _differ(op.maximum(a, b), a)


def within(ids: Value, length: int) -> Value:
    return op.logical_not(_differ(clamp(ids, length), ids))


def _negative(a: Value) -> Value:
    return op.subtract(integers(0), a)


def _shift(shift: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, count: shift(a, op.bitwise_and(count, integers(31)))


def _times_power_of_two(a: Value, count: int) -> Value:
    return op.multiply(a, integers(const(1 << count, i32).number))


def _over_power_of_two(a: Value, count: int) -> Value:
    """Rounded down. Each part has at most 24 bits, so it passes through f32 whole."""

    def part(mask: int) -> Value:
        bits = op.convert(op.bitwise_and(a, integers(mask)), ov.Type.f32)
        return op.convert(op.multiply(bits, floats(2.0**-count)), ov.Type.i32)

    return part(-(1 << count)) if count >= 8 else op.add(part(-256), part(256 - (1 << count)))


_BY_CONSTANT = {"shl": _times_power_of_two, "shr": _over_power_of_two}
"""OpenVINO's own shifts take ten times as long."""


def _divide(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's quotient and remainder, and zeros for a zero divisor."""
    nonzero, minus_one = op.not_equal(b, integers(0)), op.equal(b, integers(-1))
    divisor = pick(op.logical_and(nonzero, op.logical_not(minus_one)), b, integers(1))
    quotient, rest = integers(0), a
    # A quotient that went through f32 is right to 22 bits, so each round divides what the last one left.
    for _ in range(2):
        ratio = op.divide(op.convert(rest, ov.Type.f32), op.convert(divisor, ov.Type.f32))
        step = op.convert(op.clamp(op.round(ratio, "half_to_even"), -(2.0**31), 2.0**31 - 128), ov.Type.i32)
        quotient, rest = op.add(quotient, step), op.subtract(rest, op.multiply(step, divisor))
    opposed = op.logical_and(op.less(op.bitwise_xor(rest, divisor), integers(0)), op.not_equal(rest, integers(0)))
    quotient = pick(minus_one, _negative(a), op.add(quotient, _ones_if(opposed)))
    return op.bitwise_and(quotient, _ones_if(nonzero)), op.add(rest, op.bitwise_and(divisor, _ones_if(opposed)))


def _keeping_nan(function: Callable[..., Value]) -> Callable[..., Value]:
    def kept(*operands: Value) -> Value:
        result = function(*operands)
        for operand in operands:
            result = op.select(is_nan(operand), operand, result)
        return result

    return kept


def _quotient(a: Value, b: Value) -> Value:
    quotient = op.divide(a, b)
    # Otherwise it becomes a product with the reciprocal, and 47 / 47 is less than 1.
    quotient.get_rt_info()["nonconvertable_divide_0"] = ""
    return quotient


def _exp(x: Value) -> Value:
    """OpenVINO's own overflows at 88.38, and f32 only at 88.72."""
    large = op.greater(x, floats(88))
    reduced = op.exp(op.subtract(x, op.select(large, floats(1), floats(0))))
    return op.multiply(reduced, op.select(large, floats(np.e), floats(1)))


def _erf(x: Value) -> Value:
    """OpenVINO's own has few good digits near zero."""
    square, series = op.multiply(x, x), floats(_SMALL_ERF[-1])
    for coefficient in reversed(_SMALL_ERF[:-1]):
        series = op.add(op.multiply(series, square), floats(coefficient))
    return op.select(op.less(square, floats(0.64)), op.multiply(series, x), op.erf(x))


def _log1p(x: Value) -> Value:
    near_zero = floats(0)
    for power in range(7, 0, -1):
        near_zero = op.multiply(x, op.subtract(floats(1 / power), near_zero))
    return op.select(op.less(op.abs(x), floats(0.1)), near_zero, op.log(op.add(x, floats(1))))


@functools.cache
def _every_value(dtype: DType) -> np.ndarray:
    return from_stored(np.arange(2**16, dtype=np.uint16).view(dtype.stored_as), dtype).astype(np.float32)


def from_bits(bits: Value, dtype: DType) -> Value:
    """The f16 or bf16 numbers that integers spell."""
    return op.gather(floats(_every_value(dtype)), op.bitwise_and(bits, integers(0xFFFF)), integers(0))


def _f32_from_bits(bits: Value) -> Value:
    exponent = op.bitwise_and(op.bitwise_right_shift(bits, integers(23)), integers(255))
    fraction = op.convert(op.bitwise_and(bits, integers(2**23 - 1)), ov.Type.f32)
    normal = op.select(op.equal(exponent, integers(0)), floats(0), floats(1))
    powers = floats([2.0**-126, *np.exp2(np.arange(-126.0, 128)), INFINITY])
    size = op.multiply(op.add(op.multiply(fraction, floats(2**-23)), normal), op.gather(powers, exponent, integers(0)))
    size = op.select(
        op.logical_and(op.equal(exponent, integers(255)), op.greater(fraction, floats(0))), floats(np.nan), size
    )
    return op.multiply(size, op.select(op.less(bits, integers(0)), floats(-1), floats(1)))


def leading_bits(x: Value, dtype: DType) -> Value:
    """As many as f16 or bf16 holds, whatever the exponent. Veltkamp's splitting rounds to nearest, ties to even."""
    stretched = op.add(op.multiply(x, floats(2**13 if dtype is f16 else 2**16)), x)
    return op.subtract(stretched, op.subtract(stretched, x))


def rounded(x: Value, dtype: DType) -> Value:
    """An f32, rounded to a float type and widened again."""
    if dtype is f32:
        return x
    size = op.abs(x)
    if dtype is f16:
        tiny = op.multiply(op.round(op.multiply(x, floats(2**24)), "half_to_even"), floats(2**-24))
        nearest, overflow = op.select(op.less(size, floats(2**-14)), tiny, leading_bits(x, f16)), 65520.0
    else:
        scale = op.select(op.greater(size, floats(2.0**64)), floats(2.0**32), floats(1))
        nearest, overflow = op.multiply(leading_bits(op.divide(x, scale), bf16), scale), 2.0**128 - 2.0**119
    return op.select(op.greater_equal(size, floats(overflow)), op.multiply(x, floats(2.0**127)), nearest)


def cast(value: Value, source: DType, target: DType) -> Value:
    """From the compute type `source` to that of `target`, rounded as `target` would store it."""
    if target is boolean:
        return value if source is boolean else op.not_equal(value, floats(0) if source is f32 else integers(0))
    if source is boolean:
        value, source = op.select(value, floats(1), floats(0)), f32
    if target.compute is not source:
        value = op.convert(value, ov.Type.f32 if target.floating else ov.Type.i32)
    if target is u8:
        return op.bitwise_and(value, integers(255))
    if target is i8:
        return op.subtract(op.bitwise_and(op.bitwise_xor(value, integers(128)), integers(255)), integers(128))
    return rounded(value, target) if target in (f16, bf16) else value


_Functions = Mapping[str, Callable[..., Value]]
_ON_FLOATS: _Functions = {
    "neg": op.multiply,  # by -1, which `translate` gives
    "abs": op.abs,
    "exp": _keeping_nan(_exp),
    "log": op.log,
    "log1p": _log1p,
    "sqrt": op.sqrt,
    "sin": op.sin,
    "cos": op.cos,
    "tan": op.tan,
    "atan": op.atan,
    "erf": _erf,
    "tanh": _keeping_nan(op.tanh),
    "floor": op.floor,
    "add": op.add,
    "sub": op.subtract,
    "mul": op.multiply,
    "div": _quotient,
    "pow": op.power,
    "max": _keeping_nan(op.maximum),
    "min": _keeping_nan(op.minimum),
    "lt": op.less,
    "le": op.less_equal,
    "eq": op.equal,
    "ne": op.not_equal,
    "where": op.select,
}
_ON_INTEGERS: _Functions = {
    "neg": _negative,
    "abs": lambda a: op.maximum(a, _negative(a)),
    "not": op.bitwise_not,
    "add": op.add,
    "sub": op.subtract,
    "mul": op.multiply,
    "floordiv": lambda a, b: _divide(a, b)[0],
    "mod": lambda a, b: _divide(a, b)[1],
    "max": op.maximum,
    "min": op.minimum,
    "and": op.bitwise_and,
    "or": op.bitwise_or,
    "xor": op.bitwise_xor,
    "shl": _shift(op.bitwise_left_shift),
    "shr": _shift(op.bitwise_right_shift),
    "lt": _less,
    "le": lambda a, b: op.logical_not(_less(b, a)),
    "eq": lambda a, b: op.logical_not(_differ(a, b)),
    "ne": _differ,
    "where": pick,
    "f16_from_bits": lambda bits: from_bits(bits, f16),
    "f32_from_bits": _f32_from_bits,
}
_ON_BOOLEANS: _Functions = {
    "not": op.logical_not,
    "and": op.logical_and,
    "or": op.logical_or,
    "xor": op.logical_xor,
    "eq": lambda a, b: op.logical_not(op.logical_xor(a, b)),
    "ne": op.logical_xor,
    "where": lambda condition, a, b: op.logical_xor(b, op.logical_and(op.logical_xor(a, b), condition)),
}
_REGROUPED = ("add", "sub", "mul", "div", "pow")
_FUNCTIONS = {f32: _ON_FLOATS, i32: _ON_INTEGERS, boolean: _ON_BOOLEANS}


def missing_function(expr: Expr) -> str | None:
    steps = (step for step in expr.steps if step.args and step.op != "cast")
    return next((step.op for step in steps if step.op not in _FUNCTIONS[step.args[-1].dtype]), None)


def _literal(step: Expr) -> Value:
    if step.dtype is boolean:
        return ov.op.Constant(np.array(bool(step.number)))
    return floats(step.number) if step.dtype is f32 else integers(step.number)


def _bound(step: Expr) -> int | None:
    """Which operand is a float constant other than NaN."""
    numbers = (i for i, each in enumerate(step.args) if each.op == "const" and not math.isnan(each.number))
    return next(numbers, None) if step.dtype is f32 else None


def translate(
    expr: Expr,
    arguments: Sequence[Value],
    hidden: Callable[[float, int], Value],
    *,
    epilogue: bool = False,
) -> Value:
    """`hidden` gives a number that OpenVINO cannot see. It would regroup the others: (x - a) * b as x * b - a * b."""
    # A fused kernel keeps a convolution's layout only if all its inputs have one rank.
    rank = max((len(each.shape) for each in arguments), default=0)
    done: dict[Expr, Value] = {}
    for step in expr.steps:
        operands = [done[operand] for operand in step.args]
        if step.op == "arg":
            done[step] = arguments[step.value]
        elif step.op == "const":
            done[step] = _literal(step)
        elif step.op == "cast":
            done[step] = cast(operands[0], step.args[0].dtype, step.value)
        elif epilogue and step.op == "div" and step.args[1] is apply("exp", -step.args[0]) + 1:
            # OpenVINO's own SiLU is one kernel instead of six, but gives 0 for results below 1e-36.
            done[step] = op.swish(operands[0])
        elif step.op in ("max", "min") and (bound := _bound(step)) is not None:
            # OpenVINO's own maximum and minimum lose a NaN once they are fused, and so does its "greater".
            limit, x = operands[bound], operands[1 - bound]
            done[step] = op.select(op.less(x, limit) if step.op == "max" else op.less(limit, x), limit, x)
        elif step.op in _BY_CONSTANT and step.args[1].op == "const":
            done[step] = _BY_CONSTANT[step.op](operands[0], int(step.args[1].number) & 31)
        else:
            if step.dtype is f32 and step.op == "neg":
                operands.append(hidden(-1.0, rank))
            elif step.dtype is f32 and step.op in _REGROUPED:
                operands = [done[each] if each.reads else hidden(float(evaluate(each)), rank) for each in step.args]
            done[step] = _FUNCTIONS[step.args[-1].dtype][step.op](*operands)
    return done[expr]
