"""Operators on single elements."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Array, Value, to_tensor, widened_sum

_ON_ARRAYS = {
    "Abs": "abs", "Neg": "negative", "Floor": "floor", "Ceil": "ceil", "Sqrt": "sqrt", "Not": "logical_not",
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal",
    "Greater": "greater", "GreaterOrEqual": "greater_equal", "And": "logical_and", "Or": "logical_or",
    "Xor": "logical_xor",
}  # fmt: skip
"""Shape arithmetic uses these, so the host has them too."""
_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    "Acos": ct.acos, "Acosh": ct.acosh, "Asin": ct.asin, "Asinh": ct.asinh, "Atan": ct.atan, "Atanh": ct.atanh,
    "Cos": ct.cos, "Cosh": ct.cosh, "Sin": ct.sin, "Sinh": ct.sinh, "Tan": ct.tan, "Tanh": ct.tanh, "Exp": ct.exp,
    "Expm1": ct.expm1, "Log": ct.log, "Log1p": ct.log1p, "Reciprocal": ct.reciprocal, "Round": ct.round,
    "Sign": ct.sign, "IsNaN": ct.isnan, "Relu": ct.relu, "Sigmoid": ct.sigmoid, "Softplus": ct.softplus,
    "BitwiseAnd": ct.bitwise_and, "BitwiseOr": ct.bitwise_or, "BitwiseXor": ct.bitwise_xor,
    "BitwiseNot": ct.bitwise_invert,
}  # fmt: skip


def _on_arrays(name: str) -> Callable[..., Value]:
    def apply(*operands: Array, xp: Any) -> Value:
        return getattr(xp, name)(*operands)

    return apply


def _on_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(*operands: Tensor) -> Tensor:
        return function(*operands)

    return apply


for _op, _name in _ON_ARRAYS.items():
    operator(_op, takes_numbers=True)(_on_arrays(_name))
for _op, _function in _ON_TENSORS.items():
    operator(_op)(_on_tensors(_function))


def _is_integer(x: Array) -> bool:
    return bool(x.dtype.integer if isinstance(x, Tensor) else np.asarray(x).dtype.kind in "iu")


@operator("Div", takes_numbers=True)
def divide(a: Array, b: Array, *, xp: Any) -> Value:
    """Integers are cut toward zero."""
    return (a - xp.fmod(a, b)) // b if _is_integer(a) else a / b


@operator("Mod")
def modulo(a: Array, b: Array, *, xp: Any, fmod: int = 0) -> Value:
    return xp.fmod(a, b) if fmod else xp.remainder(a, b)


@operator("Pow", takes_numbers=True)
def power(base: Array, exponent: Array, *, xp: Any) -> Value:
    if _is_integer(base) and isinstance(exponent, float) and exponent.is_integer() and exponent >= 0:
        exponent = int(exponent)  # f32 would lose the low digits of the result.
    if xp is np and _is_integer(base) and np.any(exponent < 0):
        return power(to_tensor(base), to_tensor(exponent), xp=ct)  # numpy refuses these.
    return xp.pow(base, exponent).astype(base.dtype)


@operator("Max")
def maximum(*operands: Array, xp: Any) -> Value:
    return functools.reduce(xp.maximum, operands)


@operator("Min")
def minimum(*operands: Array, xp: Any) -> Value:
    return functools.reduce(xp.minimum, operands)


@operator("Sum")
def total(*operands: Tensor) -> Tensor:
    return widened_sum(*operands).astype(operands[0].dtype)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return (widened_sum(*operands) / len(operands)).astype(operands[0].dtype)


@operator("Where")
def where(condition: Array, a: Array, b: Array, *, xp: Any) -> Value:
    return xp.where(condition, a, b)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    return ct.clip(x, min, max)


@operator("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << count if direction == "LEFT" else x >> count


@operator("IsInf", converts=True)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return ct.erf(x).astype(x.dtype)
