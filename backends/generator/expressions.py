"""Scalar expressions as source text that is valid in every dialect."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from crosstie.backends.dtypes import DType, bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from crosstie.backends.expr import EXPANSIONS, Expr, arg

TYPES = {f32: "float", f64: "double", i32: "int", u32: "uint", i64: "wide_t", u64: "uwide_t", boolean: "bool"}
LIBRARY_FUNCTIONS = {
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "atan", "erf"), "{0}"),
    **dict.fromkeys(("pow", "fmod"), "{0}, {1}"),
}
"""The functions that a language's mathematical library supplies, with their operands."""

_SHARED = {
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "{0} ? {1} : {2}",
}
_FLOAT = {"neg": "-{0}", "add": "{0} + {1}", "sub": "{0} - {1}"}
_F32 = {
    **{name: f"ct_{name}({operands})" for name, operands in LIBRARY_FUNCTIONS.items()},
    "sqrt": "sqrt({0})",
    "floor": "floor({0})",
    "abs": "fabs({0})",
    "mul": "MUL({0}, {1})",
    "div": "DIV({0}, {1})",
    "max": "ct_max({0}, {1})",
    "min": "ct_min({0}, {1})",
    "float_bits": "I32(as_uint({0}))",
}
_F64 = {
    **{name: f"F64_MATH({name})({operands})" for name, operands in LIBRARY_FUNCTIONS.items()},
    "sqrt": "F64_MATH(sqrt)({0})",
    "floor": "F64_MATH(floor)({0})",
    "abs": "F64_MATH(fabs)({0})",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "max": "f64_max({0}, {1})",
    "min": "f64_min({0}, {1})",
    "float_bits": "I64(as_ulong({0}))",
}


def _integer_forms(dtype: DType) -> dict[str, str]:
    """Arithmetic is unsigned, because signed overflow is undefined."""
    own, unsigned, count = dtype.name.upper(), f"U{dtype.bits}", f"(I32({{1}}) & {dtype.bits - 1})"
    a, b = f"{unsigned}({{0}})", f"{unsigned}({{1}})"
    forms = {
        "neg": f"{own}({unsigned}(0) - {a})",
        "abs": f"{{0}} < {own}(0) ? {own}({unsigned}(0) - {a}) : {{0}}",
        "add": f"{own}({a} + {b})",
        "sub": f"{own}({a} - {b})",
        "mul": f"{own}({a} * {b})",
        "floordiv": f"{dtype}_floordiv({{0}}, {{1}})",
        "mod": f"{dtype}_mod({{0}}, {{1}})",
        "max": "{0} > {1} ? {0} : {1}",
        "min": "{0} < {1} ? {0} : {1}",
        "not": "~{0}",
        "and": "{0} & {1}",
        "or": "{0} | {1}",
        "xor": "{0} ^ {1}",
        "shl": f"{own}({a} << {count})",
        "shr": f"{{0}} >> {count}",
        "f16_from_bits": "half_low(U32({0}))",
        "f32_from_bits": "as_float(U32({0}))",
        "f64_from_bits": "as_double(U64({0}))",
    }
    return forms | _I32 if dtype is i32 else forms


_I32 = {
    "abs": "I32(ct_magnitude({0}))",
    "floordiv": "ct_floordiv({0}, {1})",
    "mod": "ct_mod({0}, {1})",
    "max": "OPAQUE(max({0}, {1}))",
    "min": "OPAQUE(min({0}, {1}))",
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
_FORMS = {
    f32: _SHARED | _FLOAT | _F32,
    f64: _SHARED | _FLOAT | _F64,
    boolean: _SHARED | _BOOLEAN,
    **{dtype: _SHARED | _integer_forms(dtype) for dtype in (i32, u32, i64, u64)},
}
_ROUNDED = {
    f16: "half_to_float(float_to_half({}))",
    bf16: "bfloat_low(float_to_bfloat({}))",
    u8: "({} & 255)",
    u16: "({} & 65535)",
    i8: "low_i8(U32({}))",
    i16: "low_i16(U32({}))",
}
_FASTER_BY_CONSTANT = frozenset({"floordiv", "mod", "fmod", "pow", "shl", "shr", "and", "or", "xor"})
_MOST_TERMS = 4096
"""LLVM's vectoriser walks integer arithmetic as a tree, so 31 squarings of one number would take it minutes."""


class Rendered(NamedTuple):
    statements: str
    value: str


def literal(number: float | int, dtype: DType = f32) -> str:
    if dtype is boolean:
        return "true" if number else "false"
    if dtype is i32:
        return "(-2147483647 - 1)" if number == -(2**31) else f"({number})" if number < 0 else str(number)
    if dtype is u32:
        return f"{number}u"
    if dtype.bits == 64:
        bits = int(np.array(number, dtype.stored_as).view(np.uint64))
        return (
            f"{'as_double' if dtype is f64 else dtype.name.upper()}(from_words({bits % 2**32:#x}u, {bits >> 32:#x}u))"
        )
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
    if source is f64 and target is f16:
        return f"rounded_to_odd({value})"
    return f"{target.compute.name.upper()}({value})"


@functools.lru_cache(1024)
def _possible_lengths(expr: Expr) -> frozenset[Expr]:
    """Its whole constants, but for the smallest and those that a compiler gains by seeing."""
    whole = {s for s in expr.steps if s.op == "const" and 2 < abs(s.number) < 2**24 and s.number == int(s.number)}
    for step in expr.steps:
        exact_reciprocal = step.op == "div" and step.args[1] in whole and math.frexp(step.args[1].number)[0] == 0.5
        if exact_reciprocal or step.op in _FASTER_BY_CONSTANT:
            whole.difference_update(step.args)
    return frozenset(whole)


def render(
    expr: Expr,
    arguments: Sequence[str] | Mapping[int, str],
    prefix: str = "t",
    byte: Callable[[str], str] | None = None,
    parameter: Callable[[int], str] | None = None,
) -> Rendered:
    """Statements that compute an expression, and the name of its value. `byte` gives the text that reads a byte.

    `parameter` gives the text for a whole number that may be a length, and so should stay out of the source.
    """
    lengths = _possible_lengths(expr) if parameter else ()
    names: dict[Expr, str] = {}
    lines: list[str] = []
    terms: dict[Expr, int] = {}

    def unseen(text: str, dtype: DType) -> str:
        """Hidden from constant folding. A weight format, which reads bytes, has no use for that."""
        return f"UNSEEN_{dtype}({text})" if dtype.floating and byte is None else text

    for step in expr.steps:
        operands = [names[operand] for operand in step.args]
        if parameter and step in lengths:
            names[step] = f"{step.dtype.name.upper()}({parameter(int(step.number))})"
            continue
        if step.op == "const":
            names[step] = unseen(literal(step.number, step.dtype), step.dtype)
            continue
        if step.op == "arg":
            text = arguments[step.value]
        elif step.op == "byte":
            assert byte is not None
            text = byte(operands[0])
        elif step.op == "cast":
            text = _ROUNDED.get(step.value, "{}").format(converted(operands[0], step.args[0].dtype, step.value))
            # A compiler may know that an integer is 0.
            text = text if step.args[0].dtype.floating else unseen(text, step.dtype)
        else:
            text = _FORMS[step.args[-1].dtype][step.op].format(*operands)
        if step.dtype.integer and step.op not in ("xor", "or"):
            terms[step] = 1 + sum(terms.get(operand, 0) for operand in step.args)
            if terms[step] > _MOST_TERMS:
                text, terms[step] = f"AFRESH({text})", 1
        names[step] = f"{prefix}{len(lines)}"
        lines.append(f"{'EXACT ' * step.dtype.floating}{TYPES[step.dtype]} {names[step]} = {text};")
    return Rendered("\n".join(lines), names[expr])


@functools.cache
def expanded_functions() -> str:
    """The optional functions of f32, for a language that lacks them or cannot vectorise its own."""
    definitions = []
    for name in sorted(EXPANSIONS.keys() & LIBRARY_FUNCTIONS.keys()):
        operands = ["x", "y"][: LIBRARY_FUNCTIONS[name].count("{")]
        statements, value = render(EXPANSIONS[name](*map(arg, range(len(operands)))), operands)
        head = f"FUNCTION float ct_{name}({', '.join(f'float {each}' for each in operands)})"
        definitions.append(f"{head} {{\n{statements}\nreturn {value};\n}}\n")
    return "".join(definitions)
