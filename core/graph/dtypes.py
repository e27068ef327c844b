"""Element types, and the block-quantised storage types of weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core.errors import TraceError


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class DType:
    """A type whose `block` consecutive elements take `itemsize` bytes. There is one object per type."""

    name: str
    itemsize: int
    block: int = 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.name,)

    @property
    def quantised(self) -> bool:
        return self.block > 1

    @property
    def floating(self) -> bool:
        return self in (f32, f16, bf16)

    @property
    def compute(self) -> "DType":
        """What a loaded element widens to: f32, i32 or boolean."""
        return i32 if self in (i32, u8) else boolean if self is boolean else f32

    @property
    def stored_as(self) -> np.dtype[Any]:
        """The numpy type of the raw memory: uint16 for bf16, and bytes for a quantised type."""
        return np.dtype(_STORED_AS.get(self, np.uint8))


f32, f16, bf16 = DType("f32", 4), DType("f16", 2), DType("bf16", 2)
i32, u8, boolean = DType("i32", 4), DType("u8", 1), DType("bool", 1)

Q4_0, Q4_1 = DType("Q4_0", 18, 32), DType("Q4_1", 20, 32)
Q5_0, Q5_1 = DType("Q5_0", 22, 32), DType("Q5_1", 24, 32)
Q8_0 = DType("Q8_0", 34, 32)
Q2_K, Q3_K, Q4_K = DType("Q2_K", 84, 256), DType("Q3_K", 110, 256), DType("Q4_K", 144, 256)
Q5_K, Q6_K = DType("Q5_K", 176, 256), DType("Q6_K", 210, 256)
IQ4_NL, IQ4_XS, MXFP4 = DType("IQ4_NL", 18, 32), DType("IQ4_XS", 136, 256), DType("MXFP4", 17, 32)

ELEMENT_TYPES = (f32, f16, bf16, i32, u8, boolean)
QUANTISED_TYPES = (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4)
WEIGHT_TYPES = (f32, f16, bf16, *QUANTISED_TYPES)

_STORED_AS = {f32: "float32", f16: "float16", bf16: "uint16", i32: "int32", u8: "uint8", boolean: "bool"}
_BY_NAME = {dtype.name.lower(): dtype for dtype in ELEMENT_TYPES + QUANTISED_TYPES} | {
    **{"float64": f32, "float32": f32, "float16": f16, "bfloat16": bf16, "uint8": u8},
    **dict.fromkeys(("int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"), i32),
}
_BY_NUMPY = {np.dtype(name): dtype for dtype, name in _STORED_AS.items() if dtype is not bf16}


def dtype_of(spelling: object) -> DType:
    """The type for a DType, a name or a numpy type. Wider numpy types narrow to f32 and i32."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, np.dtype) and spelling in _BY_NUMPY:
        return _BY_NUMPY[spelling]
    name = np.dtype(spelling).name if isinstance(spelling, type | np.dtype) else str(spelling)
    if name.lower() not in _BY_NAME:
        known = ", ".join(dtype.name for dtype in ELEMENT_TYPES + QUANTISED_TYPES)
        raise TraceError(f"there is no type {name!r}; use one of {known}")
    return _BY_NAME[name.lower()]


def promote(*dtypes: DType) -> DType:
    """The type of a result that mixes these. Floats beat integers, and f16 with bf16 gives f32."""
    floats = {dtype for dtype in dtypes if dtype.floating}
    if floats:
        return floats.pop() if len(floats) == 1 else f32
    return i32 if i32 in dtypes else u8 if u8 in dtypes else boolean


def to_stored(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Round numbers to an element type, in its raw form."""
    if dtype is not bf16:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(dtype.stored_as, copy=False)
    single = np.asarray(values, np.float32)
    bits = single.view(np.uint32).astype(np.uint64)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(single), 0x7FC0, nearest_even).astype(np.uint16)


def from_stored(raw: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """The numbers in raw memory of an element type. numpy has no bf16, so that becomes float32."""
    return np.asarray(raw.astype(np.uint32) << 16).view(np.float32) if dtype is bf16 else raw
