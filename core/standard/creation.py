"""The standard's new arrays. Python's integers become i64, and its floats the device's default float type."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crosstie.core import arrays as fn
from crosstie.core.arrays.creation import Place
from crosstie.core.graph.dtypes import DType, dtype_of, f64, i64
from crosstie.core.standard.array import gives_arrays
from crosstie.core.standard.inspection import default_float
from crosstie.core.tracing.scalars import Scalar
from crosstie.core.tracing.tensor import Tensor


def _type_for(data: Any, dtype: object, device: Place) -> DType:
    if dtype is not None:
        return {float: f64, int: i64}.get(dtype) or dtype_of(dtype)  # type: ignore[call-overload]
    if isinstance(data, Tensor):
        return data.dtype
    if isinstance(data, Scalar):
        return default_float(device)
    found = dtype_of(np.asarray(data).dtype)
    return default_float(device) if found is f64 and not hasattr(data, "dtype") else found


def _device_of(data: Any) -> Place:
    if isinstance(data, list | tuple) and data:
        return _device_of(data[0])
    return data.device if isinstance(data, Tensor) else None


@gives_arrays
def asarray(obj: Any, /, *, dtype: DType | None = None, device: Place = None, copy: bool | None = None) -> Tensor:
    """An array on a device. Host data keeps its type.

    >>> xp.asarray(np.zeros(2)).dtype, xp.asarray([1]).dtype
    (f64, i64)
    """
    device = device or _device_of(obj)
    return fn.asarray(obj, _type_for(obj, dtype, device), device, copy=copy)


@gives_arrays
def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: Place = None) -> Tensor:
    """x in another type, and perhaps on another device.

    >>> print(xp.astype(xp.asarray([1.9]), xp.int8))
    [1]
    """
    converted = fn.astype(x, _type_for(x, dtype, device), copy=copy)
    return converted if device is None else converted.to_device(device)


@gives_arrays
def full(shape: int | Sequence[int], fill_value: Any, *, dtype: DType | None = None, device: Place = None) -> Tensor:
    """An array of one value.

    >>> xp.full(2, 7).dtype
    i64
    """
    return fn.full(shape, fill_value, _type_for(fill_value, dtype, device), device)


@gives_arrays
def zeros(shape: int | Sequence[int], *, dtype: DType | None = None, device: Place = None) -> Tensor:
    """An array of zeros.

    >>> print(xp.zeros(2))
    [0. 0.]
    """
    return fn.zeros(shape, _type_for(0.0, dtype, device), device)


@gives_arrays
def ones(shape: int | Sequence[int], *, dtype: DType | None = None, device: Place = None) -> Tensor:
    """An array of ones.

    >>> print(xp.ones(2))
    [1. 1.]
    """
    return fn.ones(shape, _type_for(0.0, dtype, device), device)


@gives_arrays
def empty(shape: int | Sequence[int], *, dtype: DType | None = None, device: Place = None) -> Tensor:
    """An array to be written before it is read.

    >>> xp.empty((2, 3)).shape
    (2, 3)
    """
    return fn.empty(shape, _type_for(0.0, dtype, device), device)


@gives_arrays
def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: DType | None = None, device: Place = None
) -> Tensor:
    """Evenly spaced values from `start` up to `stop`, which is left out.

    >>> print(xp.arange(3))
    [0 1 2]
    """
    example = 0.0 if any(isinstance(each, float) for each in (start, stop, step)) else 0
    return fn.arange(start, stop, step, _type_for(example, dtype, device), device)


@gives_arrays
def linspace(
    start: float, stop: float, /, num: int, *, dtype: DType | None = None, device: Place = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`.

    >>> print(xp.linspace(0, 1, 3))
    [0.  0.5 1. ]
    """
    return fn.linspace(start, stop, num, _type_for(0.0, dtype, device), device, endpoint)


@gives_arrays
def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: DType | None = None, device: Place = None
) -> Tensor:
    """A matrix with ones on diagonal k, and zeros elsewhere.

    >>> print(xp.eye(1, 2))
    [[1. 0.]]
    """
    return fn.eye(n_rows, n_cols, k, _type_for(0.0, dtype, device), device)
