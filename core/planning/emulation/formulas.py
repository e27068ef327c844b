"""Expressions of any integer type as expressions of i32."""

from collections.abc import Mapping

from crosstie.core.graph.dtypes import BASIC_TYPES, DType, boolean, f32, f64, i32, i64, u32
from crosstie.core.graph.expr import BITWISE, Expr, apply, cast, const, where
from crosstie.core.planning.emulation.pairs import SIGN, ZERO, Pair, divided_words, shifted_down, word_to_float

Words = tuple[Expr, ...]
"""A value: itself if its type is basic, and otherwise its bits as one or two i32, the low word first."""

_MOVES = frozenset({"arg", "const", "where", "float_bits", "f64_from_bits"})


def computes_f64(formula: Expr) -> bool:
    """Whether it does more with an f64 than move its bits."""
    return any(step.op not in _MOVES and f64 in (each.dtype for each in (step, *step.args)) for step in formula.steps)


def wrapped(word: Expr, dtype: DType) -> Expr:
    """The low bits of a word, as the value that an integer type of up to 32 bits gives them."""
    spare = 32 - dtype.bits
    if not spare:
        return word
    return word << spare >> spare if dtype.kind == "int" else word & (1 << dtype.bits) - 1


def _cast(value: Words, source: DType, target: DType) -> Words:
    if source in BASIC_TYPES and target in BASIC_TYPES:
        return (cast(value[0], target),)
    if target is boolean:
        return (Pair(*value).nonzero(),)
    if target.floating:
        return (cast(_to_float(value, source), target),)
    if source is f32 and target.bits >= 32:
        pair = Pair.from_float(abs(value[0])).negated_if(value[0] < 0)
    elif source in BASIC_TYPES:
        pair = Pair(cast(value[0], i32), cast(value[0], i32) >> 31)
    else:
        pair = Pair(*value)
    return (pair.low, pair.high) if target.bits == 64 else (wrapped(pair.low, target),)


def _to_float(value: Words, source: DType) -> Expr:
    if source is u32:
        return word_to_float(value[0])
    if source is not i64:
        return Pair(*value).to_float()
    negative = value[1] < 0
    size = Pair(*value).negated_if(negative).to_float()
    return where(negative, -size, size)


def _on_unsigned_words(op: str, *words: Expr) -> Expr:
    match op:
        case "abs":
            return words[0]
        case "shr":
            return shifted_down(*words)
        case "lt" | "le":
            return apply(op, *(word ^ SIGN for word in words))
        case "max" | "min":
            return apply(op, *(word ^ SIGN for word in words)) ^ SIGN
        case "floordiv" | "mod":
            quotient, rest = divided_words(*words)
            return rest if op == "mod" else quotient
    return apply(op, *words)


def _on_pairs(op: str, signed: bool, a: Pair, b: Pair) -> Pair | Expr:
    """A function of one operand is given it twice."""
    match op:
        case "neg":
            return Pair(ZERO) - a
        case "abs":
            return a.negated_if(a.high < 0) if signed else a
        case "add":
            return a + b
        case "sub":
            return a - b
        case "mul":
            return a * b
        case "floordiv" | "mod":
            quotient, rest = a.divided(b, signed)
            return rest if op == "mod" else quotient
        case "max":
            return b.chosen(a.less(b, signed), a)
        case "min":
            return a.chosen(a.less(b, signed), b)
        case "shl":
            return a.shifted_up(b.low)
        case "shr":
            return a.shifted_down(b.low, signed)
        case "lt":
            return a.less(b, signed)
        case "le":
            return ~b.less(a, signed)
        case "eq" | "ne":
            return apply(op, a.low ^ b.low | a.high ^ b.high, 0)
        case "float_bits":
            return a
    return apply(op, a.low)  # f16_from_bits and f32_from_bits


def _step(step: Expr, operands: list[Words]) -> Words:
    if step.op == "const":
        if step.dtype in BASIC_TYPES:
            return (step,)
        return tuple(const(step.value >> shift, i32) for shift in range(0, step.dtype.bits, 32))
    dtype = step.args[-1].dtype
    if step.op == "cast":
        return _cast(operands[0], dtype, step.value)
    if step.op == "where":
        return tuple(where(operands[0][0], *words) for words in zip(*operands[1:], strict=True))
    if step.op == "f64_from_bits":
        return _cast(operands[0], dtype, i64)
    if dtype in BASIC_TYPES or step.op in BITWISE:
        return tuple(apply(step.op, *words) for words in zip(*operands, strict=True))
    if dtype is u32:
        return (_on_unsigned_words(step.op, *(words[0] for words in operands)),)
    result = _on_pairs(step.op, dtype is i64, Pair(*operands[0]), Pair(*operands[-1]))
    return (result.low, result.high) if isinstance(result, Pair) else (result,)


def in_words(formula: Expr, arguments: Mapping[int, Words]) -> Words:
    """The value of a formula that computes nothing in f64."""
    done: dict[Expr, Words] = {}
    for step in formula.steps:
        done[step] = arguments[step.value] if step.op == "arg" else _step(step, [done[each] for each in step.args])
    return done[formula]
