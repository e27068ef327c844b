"""The values of a graph, and their element types.

A value is an array, a list of values (a sequence) or None (an empty optional). An array that is known on the host, such
as a shape, is numpy's. Any other is crosstie's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.errors import supported

Value: TypeAlias = Any
Known: TypeAlias = Annotated[NDArray[Any], "known"]
"""An operand whose values the operator reads in Python. If a device computes it, the program is cut there."""
Array: TypeAlias = Annotated[Any, "either"]
"""An operand that may be numpy's or crosstie's. The operator's `xp` is then that library."""

HOST_ELEMENTS = 4096
"""The most that the host computes with."""

_DTYPES: dict[int, ct.DType] = {
    TensorProto.BOOL: ct.boolean,
    TensorProto.FLOAT16: ct.f16,
    TensorProto.BFLOAT16: ct.bf16,
    TensorProto.FLOAT: ct.f32,
    TensorProto.DOUBLE: ct.f64,
    **{getattr(TensorProto, f"INT{dtype.bits}"): dtype for dtype in (ct.i8, ct.i16, ct.i32, ct.i64)},
    **{getattr(TensorProto, f"UINT{dtype.bits}"): dtype for dtype in (ct.u8, ct.u16, ct.u32, ct.u64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_NARROW_KINDS = {"FLOAT8": ct.bf16, "FLOAT6": ct.bf16, "FLOAT4": ct.bf16, "INT": ct.i8, "UINT": ct.u8}


class Narrow(Tensor):
    """An array of an 8-bit float or sub-byte type. It holds the numbers themselves, in a wider type."""

    __slots__ = ()
    code: ClassVar[int]


class WideHalf(Tensor):
    """An array that the model has as f16. It is held in f32, and has not been rounded."""

    __slots__ = ()


NARROW: dict[int, type[Narrow]] = {}
for _name, _code in TensorProto.DataType.items():
    for _prefix, _dtype in _NARROW_KINDS.items():
        if _name.startswith(_prefix) and _code not in _DTYPES:
            NARROW[_code], _DTYPES[_code] = type(_name.title(), (Narrow,), {"__slots__": (), "code": _code}), _dtype


def type_name(code: int) -> str:
    return str(TensorProto.DataType.Name(code)).lower() if code in TensorProto.DataType.values() else f"number {code}"


def dtype_for(code: int) -> ct.DType:
    """The type that holds an ONNX element type."""
    supported(code in _DTYPES, f"the type {type_name(code)}")
    return _DTYPES[code]


def has_dtype(code: int) -> bool:
    return code in _DTYPES


def code_of(array: Value) -> int:
    if isinstance(array, WideHalf):
        return TensorProto.FLOAT16
    if isinstance(array, Tensor):
        return array.code if isinstance(array, Narrow) else _CODES[array.dtype]
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def as_type(array: Tensor, code: int) -> Tensor:
    """The same memory, as an array of this ONNX type."""
    if code == TensorProto.FLOAT16 and array.dtype is ct.f32:
        return WideHalf(array.view)
    return NARROW.get(code, Tensor)(array.view)


def numpy_computes(code: int) -> bool:
    return code not in NARROW and code != TensorProto.BFLOAT16


def _numbers(array: NDArray[Any], code: int) -> NDArray[Any]:
    return array if numpy_computes(code) else array.astype(dtype_for(code).compute.stored_as)


def lazy(load: Callable[[], NDArray[Any]], shape: Sequence[int], code: int, name: str) -> Tensor:
    def raw() -> NDArray[Any]:
        if numpy_computes(code):
            return load()
        stored = "bfloat16" if dtype_for(code) is ct.bf16 else dtype_for(code).stored_as
        return load().astype(stored, copy=False).view(dtype_for(code).stored_as)

    return as_type(ct.lazy_constant(raw, shape, dtype_for(code), name), code)


def to_tensor(value: Value, device: ct.Device | None = None) -> Value:
    """With its arrays as crosstie's: on the device, or else as constants."""
    if isinstance(value, list):
        return [to_tensor(each, device) for each in value]
    if not isinstance(value, np.ndarray):
        return value
    code = code_of(value)
    numbers, dtype = _numbers(value, code), dtype_for(code)
    return as_type(ct.asarray(numbers, dtype, device) if device else ct.constant(numbers, dtype), code)


def to_numpy(value: Value) -> Value:
    if isinstance(value, list):
        return [to_numpy(each) for each in value]
    if not isinstance(value, Tensor):
        return None if value is None else np.array(value, order="C")
    numbers, code = np.asarray(value), code_of(value)
    if code == TensorProto.FLOAT8E8M0:
        numbers = np.maximum(numbers, np.float32(2.0**-127))  # Its least value is one that a device may flush.
    return np.asarray(numbers, helper.tensor_dtype_to_np_dtype(code))


def ints(values: Known | Sequence[int]) -> list[int]:
    """An operand that older opsets give as an attribute."""
    return list(map(int, np.asarray(values).ravel().tolist()))


def widened(x: Tensor) -> Tensor:
    """For the steps within an operator, which may pass the range of a narrow type though its result does not."""
    return x.astype(x.dtype.compute)


def widened_sum(*terms: Tensor | None) -> Tensor:
    """None stands for an optional operand that was left out."""
    return functools.reduce(ct.add, (widened(each) for each in terms if each is not None))
