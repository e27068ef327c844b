"""Host data as constants of a trace."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crosstie.core.errors import TraceError, require
from crosstie.core.graph import Constant, Role, Shape, Storage, View, dense_nbytes
from crosstie.core.graph.dtypes import BASIC_TYPES, DType, bf16, dtype_of, f32, f64, narrowed, to_stored
from crosstie.core.tracing.scalars import Scalar
from crosstie.core.tracing.tensor import Operand, Tensor

_SHARED_CONSTANT_BYTES = 2**16


def host_array(data: object, dtype: DType | None = None) -> tuple[NDArray[Any], DType]:
    """Host data in the raw form of an element type. An integer that does not fit is an error."""
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise TraceError(f"cannot make an array of this {type(data).__name__}: {error}") from None
    if values is not data and isinstance(data, np.ndarray):
        require(not np.ma.is_masked(data), "an array has no mask; fill the masked entries first, with x.filled(value)")
    if values.dtype.kind not in "biuf":
        if values.dtype.name != "bfloat16":
            found = values.dtype if isinstance(data, np.ndarray) else reprlib.repr(data)
            raise TraceError(f"an array holds real numbers of up to 64 bits, not {found}")
        values, dtype = values.astype(np.float32), dtype or bf16
    dtype = dtype or narrowed(values.dtype)
    require(not dtype.quantised, f"numbers cannot be stored as {dtype}; give its raw blocks to ct.constant")
    stored = to_stored(values, dtype)
    if dtype.integer and values.dtype.kind in "iu" and stored is not values and (stored != values).any():
        raise TraceError(f"{values[stored != values].flat[0]} does not fit in {dtype}")
    return stored, dtype


def lazy_constant(load: Callable[[], NDArray[Any]], shape: Sequence[int], dtype: object, name: str = "") -> Tensor:
    """A constant that is read only when a device prepares it. `load` gives raw data: blocks, for a quantised type.

    >>> print(ct.lazy_constant(lambda: np.ones(2, np.float32), [2], ct.f32) * 3)
    [3. 3.]
    """
    dtype, shape = dtype_of(dtype), tuple(int(length) for length in shape)
    if dtype.quantised and (not shape or shape[-1] % dtype.block):
        raise TraceError(f"rows of {dtype} hold whole blocks of {dtype.block}, which shape {shape} does not")
    checked = Constant(shape, dtype, lambda: _checked_raw(load(), shape, dtype, name))
    return Tensor(View.dense(Storage(dense_nbytes(shape, dtype), Role.CONSTANT, name, checked), shape, dtype))


def _checked_raw(loaded: NDArray[Any], shape: Shape, dtype: DType, name: str) -> NDArray[Any]:
    """Devices take the bytes as they are, so numbers of another type would become rubbish."""
    raw, nbytes = np.asarray(loaded), dense_nbytes(shape, dtype)
    only_bits = dtype.quantised or raw.dtype == np.uint8 or raw.dtype.kind == "V"
    only_bits |= dtype is bf16 and raw.dtype == np.int16
    if raw.nbytes != nbytes or not (only_bits or raw.dtype == dtype.stored_as):
        raise TraceError(
            f"{name or 'a constant'} of shape {shape} takes {nbytes:,} bytes of {dtype.stored_as}, "
            f"but its load gave {raw.dtype} {raw.shape}"
        )
    return raw


_small_constants: WeakValueDictionary[tuple[DType, Shape, bytes], Storage] = WeakValueDictionary()


def constant(data: ArrayLike, dtype: object = None, name: str = "") -> Tensor:
    """Fixed data, such as weights, held once per device. For a quantised type, `data` is rows of blocks as uint8.

    >>> weights = ct.constant([[1.0, 2.0]], ct.f16)
    >>> print(ct.linear([10, 1], weights))
    [12.]
    """
    dtype = None if dtype is None else dtype_of(dtype)
    if dtype is not None and dtype.quantised:
        raw = np.array(data)
        require(
            raw.dtype == np.uint8 and raw.ndim > 0 and raw.shape[-1] % dtype.itemsize == 0,
            f"{dtype} data must be uint8 rows of whole {dtype.itemsize}-byte blocks, not {raw.dtype} {raw.shape}",
        )
        return lazy_constant(lambda: raw, (*raw.shape[:-1], raw.shape[-1] // dtype.itemsize * dtype.block), dtype, name)
    stored, dtype = host_array(data, dtype)
    kept = np.array(stored, order="C")
    tensor = lazy_constant(lambda: kept, kept.shape, dtype, name)
    if kept.nbytes > _SHARED_CONSTANT_BYTES or name:
        return tensor
    storage = _small_constants.setdefault((dtype, kept.shape, kept.tobytes()), tensor.view.storage)
    return Tensor(tensor.view._replace(storage=storage))


def as_tensor(value: Operand) -> Tensor:
    if isinstance(value, Scalar):
        return value.tensor(f32)
    return value if isinstance(value, Tensor) else constant(value)


def keeps_host_types(dtypes: Iterable[object]) -> bool:
    """Beside a type that only its name can bring, such as f64, host data does not narrow."""
    return any(isinstance(dtype, DType) and dtype not in BASIC_TYPES and not dtype.quantised for dtype in dtypes)


def as_tensors(*values: Operand, beside: DType | None = None) -> list[Tensor]:
    """The operands of one function."""
    hosted = [value for value in values if not isinstance(value, Tensor)]
    if not hosted or not keeps_host_types([beside, *(value.dtype for value in values if isinstance(value, Tensor))]):
        return [as_tensor(value) for value in values]
    return [value if isinstance(value, Tensor) else _in_its_own_type(value) for value in values]


def _in_its_own_type(value: ArrayLike | Scalar) -> Tensor:
    return value.tensor(f64) if isinstance(value, Scalar) else constant(value, np.asarray(value).dtype)
