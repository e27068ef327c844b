"""Scalar expressions: the small typed form that elementwise work, epilogues and weight formats are written in.

Values are f32, i32 or boolean. Integers wrap, `shr` keeps the sign, and a shift count is taken modulo 32.
`floordiv` and `mod` follow Python's signs and give 0 for a zero divisor. `max` and `min` pass a NaN on. A cast to an
integer truncates toward zero, and is unspecified out of range.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from crosstie.core.graph.dtypes import DType, boolean, f32, from_stored, i32, to_stored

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
    "shl": lambda value, count: np.left_shift(value, count & 31),
    "shr": lambda value, count: np.right_shift(value, count & 31),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": np.where,
    "f16_from_bits": lambda bits: np.asarray(bits).astype(np.uint16).view(np.float16).astype(np.float32),
    "f32_from_bits": lambda bits: np.asarray(bits).astype(np.int32).view(np.float32),
}
FLOAT_ONLY = frozenset({"exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "floor", "div", "pow"})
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
        if self.op == "arg":
            return f"${self.value}"
        if self.op == "const":
            return f"{self.number:.9g}"
        return f"{self.value if self.op == 'cast' else self.op}({', '.join(map(repr, self.args))})"

    @property
    def number(self) -> float | int:
        return float(np.uint32(self.value).view(np.float32)) if self.dtype is f32 else int(self.value)

    @cached_property
    def steps(self) -> tuple[Expr, ...]:
        """Each distinct subexpression once, operands first."""
        return (*dict.fromkeys(step for operand in self.args for step in operand.steps), self)

    @cached_property
    def reads(self) -> tuple[int, ...]:
        """The indices of the arguments that it uses, in rising order."""
        return tuple(sorted({step.value for step in self.steps if step.op == "arg"}))

    def replace(self, replacements: Mapping[Expr, Expr]) -> Expr:
        done: dict[Expr, Expr] = {}
        for step in self.steps:
            done[step] = replacements.get(step) or _intern(
                step.op, step.dtype, tuple(done[operand] for operand in step.args), step.value
            )
        return done[self]

    def substitute(self, arguments: Mapping[int, Expr]) -> Expr:
        return self.replace({s: arguments[s.value] for s in self.steps if s.op == "arg" and s.value in arguments})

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


_known: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def _intern(op: str, dtype: DType, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
    key = (op, dtype, args, value)
    return _known.get(key) or _known.setdefault(key, Expr(*key))


def arg(index: int, dtype: DType = f32) -> Expr:
    """Operand `index`, widened from its storage type."""
    return _intern("arg", dtype.compute, (), index)


def const(number: float, dtype: DType) -> Expr:
    if dtype.compute is f32:
        return _intern("const", f32, (), int(to_stored(np.float64(number), f32).view(np.uint32)))  # type: ignore[arg-type]
    return _intern("const", dtype.compute, (), (int(number) + 2**31) % 2**32 - 2**31)


def byte(offset: Expr | int) -> Expr:
    """A byte of the current block, from 0 to 255. Only weight formats use it."""
    return _intern("byte", i32, (offset if isinstance(offset, Expr) else const(offset, i32),))


def cast(value: Expr, dtype: DType) -> Expr:
    """Round to a storage type, and widen again."""
    return value if value.dtype is dtype else _intern("cast", dtype.compute, (value,), dtype)


def apply(op: str, *operands: Expr | float) -> Expr:
    """Apply one of FUNCTIONS. Plain numbers take the type of the other operands, which must agree."""
    values = operands[1:] if op == "where" else operands
    (dtype,) = {value.dtype for value in values if isinstance(value, Expr)}
    args = tuple(value if isinstance(value, Expr) else const(value, dtype) for value in operands)
    return _intern(op, boolean if op in COMPARISONS else f32 if op.endswith("_from_bits") else dtype, args)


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
