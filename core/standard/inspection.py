"""What the standard lets a program ask about types and devices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from crosstie.core.arrays.creation import Place
from crosstie.core.contract.device import Device
from crosstie.core.errors import require
from crosstie.core.graph.dtypes import (
    DType,
    bf16,
    boolean,
    dtype_of,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    promote,
    u8,
    u16,
    u32,
    u64,
)
from crosstie.core.registry import devices, find_device
from crosstie.core.tracing.tensor import Tensor
from crosstie.core.tracing.trace import tracing

NAMES = {
    "bool": boolean, "int8": i8, "int16": i16, "int32": i32, "int64": i64, "uint8": u8, "uint16": u16, "uint32": u32,
    "uint64": u64, "float32": f32, "float64": f64,
}  # fmt: skip
_KINDS = {
    "bool": {"bool"},
    "signed integer": {"int"},
    "unsigned integer": {"uint"},
    "integral": {"int", "uint"},
    "real floating": {"float"},
    "complex floating": set(),
    "numeric": {"int", "uint", "float"},
}
_MAX_DIMENSIONS = 64
Kind = DType | str | tuple[DType | str, ...]


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerLimits:
    bits: int
    max: int
    min: int
    dtype: DType


def _type_of(value: Any) -> DType:
    return value.dtype if isinstance(value, Tensor) else dtype_of(value)


def default_float(device: Place) -> DType:
    """f64, unless the device cannot compute in it. A value inside a trace has no device yet."""
    if device is None and tracing():
        return f64
    return f64 if f64 in find_device(device).capabilities.dtypes else f32


def finfo(type: DType | Tensor, /) -> FloatLimits:
    """The limits of a float type.

    >>> xp.finfo(xp.float32).eps == 2**-23
    True
    """
    dtype = _type_of(type)
    require(dtype.floating, f"finfo needs a float type, not {dtype}")
    if dtype is bf16:
        return FloatLimits(16, 2.0**-7, 255 * 2.0**120, -255 * 2.0**120, 2.0**-126, bf16)
    limits = np.finfo(dtype.stored_as)
    return FloatLimits(dtype.bits, float(limits.eps), float(limits.max), float(limits.min), float(limits.tiny), dtype)


def iinfo(type: DType | Tensor, /) -> IntegerLimits:
    """The limits of an integer type.

    >>> xp.iinfo(xp.int8).min
    -128
    """
    dtype = _type_of(type)
    require(dtype.integer, f"iinfo needs an integer type, not {dtype}")
    limits = np.iinfo(dtype.stored_as)
    return IntegerLimits(dtype.bits, int(limits.max), int(limits.min), dtype)


def isdtype(dtype: DType, kind: Kind) -> bool:
    """Whether a type is another, or of a kind such as "integral", or any of several.

    >>> xp.isdtype(xp.uint8, ("bool", "integral"))
    True
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtype is kind
    require(kind in _KINDS, f"there is no kind {kind!r}; the kinds are {', '.join(_KINDS)}")
    return dtype.kind in _KINDS[kind]


def result_type(*arrays_and_dtypes: Tensor | DType | bool | int | float) -> DType:
    """The type of a result that mixes these arrays, types and Python numbers.

    >>> xp.result_type(xp.int8, xp.uint8, 1)
    i16
    """
    numbers = [each for each in arrays_and_dtypes if isinstance(each, int | float)]
    dtypes = [_type_of(each) for each in arrays_and_dtypes if not isinstance(each, int | float)]
    require(len(dtypes) > 0, "result_type needs at least one array or type")
    dtype = promote(*dtypes)
    if not dtype.floating and any(isinstance(each, float) for each in numbers):
        return default_float(next((each.device for each in arrays_and_dtypes if isinstance(each, Tensor)), None))
    return i64 if dtype is boolean and not all(isinstance(each, bool) for each in numbers) else dtype


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Whether promotion within a kind leads from one type to the other.

    >>> xp.can_cast(xp.uint8, xp.int16), xp.can_cast(xp.int8, xp.uint64)
    (True, False)
    """
    source = _type_of(from_)
    if source.integer and to.integer:
        return iinfo(to).min <= iinfo(source).min and iinfo(source).max <= iinfo(to).max
    return source.kind == to.kind and promote(source, to) is to


class Info:
    """What the namespace and each device offer.

    >>> xp.__array_namespace_info__().default_dtypes(device="cpu")["real floating"]
    f64
    """

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": _MAX_DIMENSIONS}

    def default_device(self) -> Device:
        return find_device()

    def devices(self) -> tuple[Device, ...]:
        return tuple(listing.device for listing in devices() if listing.device)

    def default_dtypes(self, *, device: Place = None) -> dict[str, DType]:
        return {"real floating": default_float(device), "integral": i64, "indexing": i64}

    def dtypes(self, *, device: Place = None, kind: Kind | None = None) -> dict[str, DType]:
        """The types that the device computes in, itself or by emulation. Work in another one leaves the device."""
        declared = find_device(device).capabilities
        computed = declared.dtypes | declared.emulated_dtypes
        return {
            name: each for name, each in NAMES.items() if each in computed and (kind is None or isdtype(each, kind))
        }
