"""Element types, and the block-quantised storage types of weights."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from crosstie.core.errors import TraceError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A type whose `block` consecutive elements take `itemsize` bytes. There is one object per type."""

    name: str
    itemsize: int
    block: int = 1
    kind: Literal["bool", "int", "uint", "float", "quantised"] = "quantised"

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.name,)

    @functools.cached_property
    def quantised(self) -> bool:
        return self.block > 1

    @functools.cached_property
    def bits(self) -> int:
        """Of one element. For a quantised type, the whole bits that each weight has of its block."""
        return 8 * self.itemsize // self.block

    @functools.cached_property
    def floating(self) -> bool:
        return self.kind == "float"

    @functools.cached_property
    def integer(self) -> bool:
        return self.kind in ("int", "uint")

    @functools.cached_property
    def compute(self) -> "DType":
        """What a loaded element widens to. Floats and integers of under 32 bits compute in f32 and i32."""
        if self.kind == "bool" or self.bits >= 32:
            return self
        return i32 if self.integer else f32

    @functools.cached_property
    def stored_as(self) -> np.dtype[Any]:
        """The numpy type of the raw memory: uint16 for bf16, and bytes for a quantised type."""
        return _STORED_AS[u8 if self.quantised else self]


f16, f32, f64 = (DType(f"f{8 * size}", size, kind="float") for size in (2, 4, 8))
i8, i16, i32, i64 = (DType(f"i{8 * size}", size, kind="int") for size in (1, 2, 4, 8))
u8, u16, u32, u64 = (DType(f"u{8 * size}", size, kind="uint") for size in (1, 2, 4, 8))
bf16, boolean = DType("bf16", 2, kind="float"), DType("bool", 1, kind="bool")

Q4_0, Q4_1 = DType("Q4_0", 18, 32), DType("Q4_1", 20, 32)
Q5_0, Q5_1 = DType("Q5_0", 22, 32), DType("Q5_1", 24, 32)
Q8_0 = DType("Q8_0", 34, 32)
Q2_K, Q3_K, Q4_K = DType("Q2_K", 84, 256), DType("Q3_K", 110, 256), DType("Q4_K", 144, 256)
Q5_K, Q6_K = DType("Q5_K", 176, 256), DType("Q6_K", 210, 256)
IQ4_NL, IQ4_XS, MXFP4 = DType("IQ4_NL", 18, 32), DType("IQ4_XS", 136, 256), DType("MXFP4", 17, 32)

BASIC_TYPES = (f32, f16, bf16, i32, u8, boolean)
"""The element types that a device has unless it declares others."""
ELEMENT_TYPES = (*BASIC_TYPES, i8, i16, i64, u16, u32, u64, f64)
QUANTISED_TYPES = (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4)
WEIGHT_TYPES = (f32, f16, bf16, *QUANTISED_TYPES)

_NUMPY_NAMES = {dtype: f"{dtype.kind}{dtype.bits}" for dtype in ELEMENT_TYPES} | {bf16: "bfloat16", boolean: "bool"}
_STORED_AS = {dtype: np.dtype("uint16" if dtype is bf16 else name) for dtype, name in _NUMPY_NAMES.items()}
_BY_NAME = {dtype.name.lower(): dtype for dtype in ELEMENT_TYPES + QUANTISED_TYPES}
_BY_NAME |= {name: dtype for dtype, name in _NUMPY_NAMES.items()}
_BY_NUMPY = {stored: dtype for dtype, stored in _STORED_AS.items() if dtype is not bf16}


def dtype_of(spelling: object) -> DType:
    """The type that a DType, a name or a numpy type asks for. Python's own `float` and `int` are f32 and i32."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, np.dtype) and spelling in _BY_NUMPY:
        return _BY_NUMPY[spelling]
    if spelling is float or spelling is int:
        return f32 if spelling is float else i32
    name = np.dtype(spelling).name if isinstance(spelling, type | np.dtype) else str(spelling)
    if name.lower() not in _BY_NAME:
        known = ", ".join(dtype.name for dtype in ELEMENT_TYPES + QUANTISED_TYPES)
        raise TraceError(f"there is no type {name!r}; use one of {known}")
    return _BY_NAME[name.lower()]


def narrowed(numpy_dtype: np.dtype[Any]) -> DType:
    """The type of host data for which none is named: float64 gives f32, and every integer but uint8 gives i32."""
    exact = dtype_of(numpy_dtype)
    if exact in BASIC_TYPES:
        return exact
    return f32 if exact.floating else i32


@functools.lru_cache(1024)
def promote(*dtypes: DType) -> DType:
    """The type of a result that mixes these: the narrowest that holds them all, except that floats beat integers."""
    floats = {dtype for dtype in dtypes if dtype.floating}
    if floats:
        return floats.pop() if len(floats) == 1 else f64 if f64 in floats else f32
    signed, unsigned = (max((d.bits for d in dtypes if d.kind == kind), default=0) for kind in ("int", "uint"))
    if not signed:
        return _BY_NAME[f"u{unsigned}"] if unsigned else boolean
    if unsigned == 64:
        raise TraceError(f"no integer type holds both u64 and i{signed}; convert one of them with astype")
    return _BY_NAME[f"i{max(signed, 2 * unsigned)}"]


def to_stored(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Round numbers to an element type, in its raw form."""
    if dtype is not bf16:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(dtype.stored_as, copy=False)
    single = to_stored(values, f32)
    bits = single.view(np.uint32).astype(np.uint64)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(single), 0x7FC0, nearest_even).astype(np.uint16)


def from_stored(raw: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """The numbers in raw memory of an element type. numpy has no bf16, so that becomes float32."""
    return np.asarray(raw.astype(np.uint32) << 16).view(np.float32) if dtype is bf16 else raw
