"""Scalar expressions as source text that is valid in every dialect."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from crosstie.core.graph.dtypes import DType, bf16, boolean, f16, f32, i32, u8
from crosstie.core.graph.expr import Expr

TYPES = {f32: "float", i32: "int", boolean: "bool"}

_SHARED = {
    **{name: f"ct_{name}({{0}})" for name in ("exp", "log", "log1p", "sin", "cos", "tanh")},
    **{name: f"ct_{name}({{0}}, {{1}})" for name in ("pow", "floordiv", "mod")},
    "sqrt": "sqrt({0})",
    "floor": "floor({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "{0} ? {1} : {2}",
    "f16_from_bits": "half_low(U32({0}))",
    "f32_from_bits": "as_float(U32({0}))",
}
_FLOAT = {
    "neg": "-{0}",
    "abs": "fabs({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "MUL({0}, {1})",
    "div": "DIV({0}, {1})",
    "max": "ct_max({0}, {1})",
    "min": "ct_min({0}, {1})",
}
# Unsigned arithmetic, because signed overflow is undefined.
_INTEGER = {
    "neg": "I32(0u - U32({0}))",
    "abs": "I32(ct_magnitude({0}))",
    "add": "I32(U32({0}) + U32({1}))",
    "sub": "I32(U32({0}) - U32({1}))",
    "mul": "I32(U32({0}) * U32({1}))",
    "max": "OPAQUE(max({0}, {1}))",
    "min": "OPAQUE(min({0}, {1}))",
    "not": "~{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "I32(U32({0}) << ({1} & 31))",
    "shr": "{0} >> ({1} & 31)",
}
_BOOLEAN = {
    **dict.fromkeys(("and", "mul", "min"), "{0} && {1}"),
    **dict.fromkeys(("or", "add", "max"), "{0} || {1}"),
    "not": "!{0}",
    "abs": "{0}",
    "xor": "{0} != {1}",
    "lt": "!{0} && {1}",
    "le": "!{0} || {1}",
}
_FORMS = {f32: _SHARED | _FLOAT, i32: _SHARED | _INTEGER, boolean: _SHARED | _BOOLEAN}
_ROUNDED = {f16: "half_to_float(float_to_half({}))", bf16: "bfloat_low(float_to_bfloat({}))", u8: "({} & 255)"}


class Rendered(NamedTuple):
    statements: str
    value: str


def literal(number: float | int, dtype: DType = f32) -> str:
    if dtype is boolean:
        return "true" if number else "false"
    if dtype is i32:
        return "(-2147483647 - 1)" if number == -(2**31) else f"({number})" if number < 0 else str(number)
    if not math.isfinite(number):
        return "NOT_A_NUMBER" if math.isnan(number) else "INF" if number > 0 else "(-INF)"
    return f"({number:.9e}f)"


def converted(value: str, source: DType, target: DType) -> str:
    """A value of the compute type `source` as one of `target`'s compute type, not yet rounded to `target` itself."""
    if source is target.compute:
        return value
    if target is boolean:
        return f"({value} != {literal(0, source)})"
    if source is boolean:
        return f"({value} ? {literal(1, target.compute)} : {literal(0, target.compute)})"
    return f"{'F32' if target.compute is f32 else 'I32'}({value})"


def render(
    expr: Expr,
    arguments: Sequence[str] | Mapping[int, str],
    prefix: str = "t",
    byte: Callable[[str], str] | None = None,
) -> Rendered:
    """Statements that compute an expression, and the name of its value. `byte` gives the text that reads a byte."""
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for step in expr.steps:
        operands = [names[operand] for operand in step.args]
        if step.op == "const":
            names[step] = literal(step.number, step.dtype)
            continue
        if step.op == "arg":
            text = arguments[step.value]
        elif step.op == "byte":
            assert byte is not None
            text = byte(operands[0])
        elif step.op == "cast":
            text = _ROUNDED.get(step.value, "{}").format(converted(operands[0], step.args[0].dtype, step.value))
        else:
            text = _FORMS[step.args[-1].dtype][step.op].format(*operands)
        names[step] = f"{prefix}{len(lines)}"
        lines.append(f"{'EXACT ' * (step.dtype is f32)}{TYPES[step.dtype]} {names[step]} = {text};")
    return Rendered("\n".join(lines), names[expr])
