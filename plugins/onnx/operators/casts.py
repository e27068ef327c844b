"""Conversions between element types, the 8-bit floats and the sub-byte types among them."""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import halves, values
from crosstie.plugins.onnx.errors import supported
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Value

Rounding = Literal["up", "down", "nearest"]


class _Sizes(NamedTuple):
    """The values of a narrow float type that are not negative, in the order of their bits."""

    finite: NDArray[np.float32]
    overflow: float
    """What too large a number becomes, when it does not saturate."""
    signed_zero: bool


@functools.cache
def _sizes(code: int) -> _Sizes:
    narrow = helper.tensor_dtype_to_np_dtype(code)
    with np.errstate(all="ignore"):
        every = np.arange(256, dtype=np.uint8).view(narrow).astype(np.float32)
        overflow, zero = np.array([np.inf, -0.0], np.float32).astype(narrow).astype(np.float32)
    return _Sizes(np.unique(abs(every[np.isfinite(every)])), float(overflow), bool(np.signbit(zero)))


def _to_narrow_float(x: Tensor, code: int, saturate: bool) -> Tensor:
    finite, overflow, signed_zero = _sizes(code)
    steps = np.append(finite, 2 * finite[-1] - finite[-2])
    middles, size = ct.constant((steps[:-1] + steps[1:]) / 2), abs(x)
    places = ct.searchsorted(middles, size)
    places = places + ((size == ct.gather(middles, places)) & (places % 2 == 1))
    rounded = ct.copysign(ct.gather(np.append(finite, finite[-1] if saturate else overflow), places), x)
    rounded = rounded if signed_zero else ct.where(rounded == 0, 0, rounded)
    return ct.where(ct.isnan(x), math.nan, rounded)


def _to_power_of_two(x: Tensor, saturate: bool, rounding: Rounding) -> Tensor:
    bits = ct.bitcast(abs(x), ct.i32)
    exponent = ct.minimum(bits, 0x7F800000) + {"up": 2**23 - 1, "nearest": 2**22, "down": 0}[rounding] >> 23
    power = ct.bitcast(ct.maximum(ct.minimum(exponent, 254) << 23, 2**22), ct.f32)
    return ct.where(ct.isnan(x) | (((exponent > 254) | (x == 0)) & (not saturate)), math.nan, power)


def integer_limits(code: int) -> tuple[int, int]:
    name = values.type_name(code)
    bits = int(name.removeprefix("u").removeprefix("int"))
    return (0, 2**bits - 1) if name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def converted(x: Tensor, code: int, saturate: bool = True, rounding: Rounding = "up") -> Tensor:
    dtype = values.dtype_for(code)
    if code not in values.NARROW:
        return Tensor(x.astype(dtype).view)
    if dtype.integer:
        low, high = integer_limits(code)
        # Integers wrap. ONNX leaves open what a float out of range becomes, and its reference gives 0.
        x = ct.where((x > low - 1) & (x < high + 1), x, 0) if x.dtype.floating else x
        numbers = (x.astype(ct.i32) - low) % (high - low + 1) + low
    elif code == TensorProto.FLOAT8E8M0:
        numbers = _to_power_of_two(x.astype(ct.f32), saturate, rounding)
    else:
        numbers = _to_narrow_float(x.astype(ct.f32), code, saturate)
    return values.as_type(numbers.astype(dtype), code)


@operator("Cast", converts=True)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: Rounding = "up") -> Value:
    if isinstance(x, values.WideHalf) and to == TensorProto.FLOAT16:
        return x
    if to not in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BFLOAT16):
        x = halves.rounded(x)
    if isinstance(x, np.ndarray) and values.numpy_computes(to):
        return x.astype(helper.tensor_dtype_to_np_dtype(to))
    return converted(values.to_tensor(x), to, bool(saturate), round_mode)


@operator("CastLike", converts=True)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: Rounding = "up") -> Value:
    return cast(x, to=values.code_of(like), saturate=saturate, round_mode=round_mode)


@operator("BitCast", converts=True)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    supported(to not in values.NARROW and not isinstance(x, values.Narrow), "reading the bits of a narrow type")
    return ct.bitcast(x, values.dtype_for(to))
