"""Scalar expressions: the small typed form that elementwise work, epilogues and weight formats are written in.

A value has a compute type: f32, f64, i32, i64, u32, u64 or boolean. Integers wrap at its width, `shr` keeps the sign of
a signed type, and a shift count is taken modulo the width. `floordiv` and `mod` follow Python's signs and give 0 for a
zero divisor; `fmod` is C's, and exact. `max` and `min` pass a NaN on. A cast between integers wraps. A cast from a
float to an integer truncates toward zero, and is unspecified out of range. `float_bits` may give any NaN's bits for a
NaN.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from crosstie.core.graph.dtypes import DType, boolean, f32, f64, from_stored, i32, i64, to_stored


def _within_width(count: NDArray[Any]) -> Any:
    return count & (8 * np.asarray(count).itemsize - 1)


# Every function but the leaves (`arg`, `const`, `byte`) and `cast`, with its meaning in numpy.
FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "floor": np.floor,
    "not": np.invert,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": lambda value, count: np.left_shift(value, _within_width(count)),
    "shr": lambda value, count: np.right_shift(value, _within_width(count)),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": np.where,
    "f16_from_bits": lambda bits: np.asarray(bits).astype(np.uint16).view(np.float16).astype(np.float32),
    "f32_from_bits": lambda bits: np.asarray(bits).astype(np.int32).view(np.float32),
    "f64_from_bits": lambda bits: np.asarray(bits).astype(np.int64).view(np.float64),
    "float_bits": lambda x: x.view(f"i{x.itemsize}"),
    "erf": lambda x: np.fromiter(map(math.erf, np.ravel(x).astype(np.float64).data), np.float64).reshape(np.shape(x)),
    "expm1": np.expm1,
    "atan": np.arctan,
    "tan": np.tan,
    "fmod": np.fmod,
}
OPTIONAL_FUNCTIONS = frozenset({"erf", "expm1", "atan", "tan", "fmod", "float_bits", "f64_from_bits"})
BASIC_FUNCTIONS = frozenset(FUNCTIONS) - OPTIONAL_FUNCTIONS
"""The functions that a device has unless it declares others."""
FLOAT_ONLY = frozenset({"exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "floor", "div", "pow"}) | (
    OPTIONAL_FUNCTIONS - {"f64_from_bits"}
)
COSTLY_FUNCTIONS = FLOAT_ONLY - {"floor", "div", "float_bits"}
"""Those whose values are worth keeping, where others are computed again."""
INTEGER_ONLY = frozenset({"floordiv", "mod", "shl", "shr"})
BITWISE = frozenset({"and", "or", "xor", "not"})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One operation. Build it with the functions below: equal expressions are then the same object.

    `value` is an `arg`'s index, a `const`'s bits (read it as `number`), or the storage type that a `cast` rounds to.
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.op, self.dtype, self.args, self.value)

    def __repr__(self) -> str:
        """A part that is used twice is named, since spelling it out each time could double the text at every step."""
        uses = Counter(operand for step in self.steps for operand in step.args)
        texts: dict[Expr, str] = {}
        named: list[str] = []
        for step in self.steps:
            if step.op == "arg":
                texts[step] = f"${step.value}"
            elif step.op == "const":
                texts[step] = f"{step.number:.9g}" if step.dtype is f32 else str(step.number)
            else:
                texts[step] = (
                    f"{step.value if step.op == 'cast' else step.op}({', '.join(map(texts.__getitem__, step.args))})"
                )
                if uses[step] > 1:
                    named.append(f"t{len(named)} = {texts[step]}")
                    texts[step] = f"t{len(named) - 1}"
        return "; ".join([*named, texts[self]])

    @property
    def number(self) -> float | int:
        if not self.dtype.floating:
            return int(self.value)
        return float(np.array(self.value, f"u{self.dtype.itemsize}").view(self.dtype.stored_as))

    @cached_property
    def steps(self) -> tuple[Expr, ...]:
        """Each distinct subexpression once, operands first."""
        done: dict[Expr, None] = {}
        waiting = [self]
        while waiting:
            operands = [operand for operand in waiting[-1].args if operand not in done]
            if operands:
                waiting += reversed(operands)
            else:
                done[waiting.pop()] = None
        return tuple(done)

    @cached_property
    def dtypes(self) -> frozenset[DType]:
        """The types that it computes in or rounds to."""
        return frozenset(step.value if step.op == "cast" else step.dtype for step in self.steps)

    @cached_property
    def functions(self) -> frozenset[str]:
        return frozenset(step.op for step in self.steps if step.op in FUNCTIONS)

    @cached_property
    def reads(self) -> tuple[int, ...]:
        """The indices of the arguments that it uses, in rising order."""
        return tuple(sorted({step.value for step in self.steps if step.op == "arg"}))

    def on(self, *operands: Expr) -> Expr:
        """The same operation on other operands of the same types."""
        return _intern(self.op, self.dtype, operands, self.value)

    def replace(self, replacements: Mapping[Expr, Expr]) -> Expr:
        done: dict[Expr, Expr] = {}
        for step in self.steps:
            done[step] = replacements.get(step) or step.on(*(done[operand] for operand in step.args))
        return done[self]

    def substitute(self, arguments: Mapping[int, Expr]) -> Expr:
        return _substituted(self, tuple(map(arguments.get, self.reads)))

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __add__(self, other: Expr | float) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply("sub", self, other)

    def __mul__(self, other: Expr | float) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("div", self, other)

    def __radd__(self, other: float) -> Expr:
        return apply("add", other, self)

    def __rmul__(self, other: float) -> Expr:
        return apply("mul", other, self)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __and__(self, other: Expr | int) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Expr | int) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Expr | int) -> Expr:
        return apply("xor", self, other)

    def __lshift__(self, other: Expr | int) -> Expr:
        return apply("shl", self, other)

    def __rshift__(self, other: Expr | int) -> Expr:
        return apply("shr", self, other)

    def __lt__(self, other: Expr | float) -> Expr:
        return apply("lt", self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return apply("lt", other, self)

    def __le__(self, other: Expr | float) -> Expr:
        return apply("le", self, other)

    def __ge__(self, other: Expr | float) -> Expr:
        return apply("le", other, self)


_known: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def _intern(op: str, dtype: DType, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
    key = (op, dtype, args, value)
    return _known.get(key) or _known.setdefault(key, Expr(*key))


@lru_cache(4096)
def _substituted(formula: Expr, values: tuple[Expr | None, ...]) -> Expr:
    """With a value, or None, for each argument that it reads. Fusion asks the same in every layer and every plan."""
    given = dict(zip(formula.reads, values, strict=True))
    return formula.replace({step: given[step.value] or step for step in formula.steps if step.op == "arg"})


@lru_cache(1024)
def arg(index: int, dtype: DType = f32) -> Expr:
    """Operand `index`, widened from its storage type."""
    return _intern("arg", dtype.compute, (), index)


def total(index: int = 0, dtype: DType = f32) -> Expr:
    """What a fused op has summed or folded. These are its arguments from -1 down, so operands keep their numbers."""
    return arg(-1 - index, dtype)


def const(number: float, dtype: DType) -> Expr:
    """A number in the type that `dtype` computes in. An integer wraps to fit."""
    dtype = dtype.compute
    if dtype.floating:
        bits = to_stored(np.array(number, np.float64), dtype).view(f"u{dtype.itemsize}")
        return _intern("const", dtype, (), int(bits))
    if dtype is boolean:
        return _intern("const", dtype, (), int(bool(number)))
    lowest = -(2 ** (dtype.bits - 1)) if dtype.kind == "int" else 0
    return _intern("const", dtype, (), (int(number) - lowest) % 2**dtype.bits + lowest)


def byte(offset: Expr | int) -> Expr:
    """A byte of the current block, from 0 to 255. Only weight formats use it."""
    return _intern("byte", i32, (offset if isinstance(offset, Expr) else const(offset, i32),))


def cast(value: Expr, dtype: DType) -> Expr:
    """Round to a storage type, and widen again."""
    rounded = value.dtype is dtype or (value.op == "cast" and value.value is dtype)
    return value if rounded else _intern("cast", dtype.compute, (value,), dtype)


def apply(op: str, *operands: Expr | float) -> Expr:
    """Apply one of FUNCTIONS. Plain numbers take the type of the other operands, which must agree."""
    values = operands[1:] if op == "where" else operands
    (dtype,) = {value.dtype for value in values if isinstance(value, Expr)}
    args = tuple(value if isinstance(value, Expr) else const(value, dtype) for value in operands)
    return _intern(op, result_type(op, dtype), args)


def where(condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
    return apply("where", condition, chosen, otherwise)


def result_type(op: str, operands: DType) -> DType:
    """The type that a function gives for operands of a compute type."""
    if op in COMPARISONS:
        return boolean
    if op == "float_bits":
        return i64 if operands is f64 else i32
    return {"f16_from_bits": f32, "f32_from_bits": f32, "f64_from_bits": f64}.get(op, operands)


def evaluate(expr: Expr, *arguments: NDArray[Any], blocks: NDArray[np.uint8] | None = None) -> NDArray[Any]:
    """Compute with numpy. The arguments broadcast; `byte` indexes the last axis of `blocks`."""
    done: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for step in expr.steps:
            operands = [done[operand] for operand in step.args]
            if step.op == "arg":
                value = arguments[step.value]
            elif step.op == "const":
                value = step.number
            elif step.op == "byte":
                assert blocks is not None
                value = np.take(blocks, np.atleast_1d(operands[0]), axis=-1)
            elif step.op == "cast":
                value = from_stored(to_stored(operands[0], step.value), step.value)
            else:
                value = FUNCTIONS[step.op](*operands)
            done[step] = np.asarray(value).astype(step.dtype.stored_as, copy=False)
    return np.asarray(done[expr])
