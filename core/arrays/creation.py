"""New arrays. They live on a device, or inside a trace are temporaries and constants."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crosstie.core.arrays.conversion import astype
from crosstie.core.arrays.writes import write
from crosstie.core.contract.device import Device
from crosstie.core.errors import require
from crosstie.core.graph import View, views
from crosstie.core.graph.dtypes import dtype_of, f32
from crosstie.core.registry import find_device
from crosstie.core.tracing.constants import as_tensor, constant, host_array
from crosstie.core.tracing.scalars import Scalar
from crosstie.core.tracing.tensor import Operand, Tensor, runtime
from crosstie.core.tracing.trace import tracing

Place = str | Device | None


def asarray(data: Operand, dtype: object = None, device: Place = None, *, copy: bool | None = None) -> Tensor:
    """An array on a device, by default the best one present. Inside a trace, host data becomes a constant.

    Unless `dtype` names a type, float64 narrows to f32, and every integer type but uint8 to i32.

    >>> x = ct.asarray([1, 2], ct.i64, device="cpu")
    >>> x.dtype, x.device
    (i64, cpu:0)
    """
    dtype = None if dtype is None else dtype_of(dtype)
    if isinstance(data, Tensor):
        dtype, device = dtype or data.dtype, device or data.device
        if tracing() or find_device(device) is data.device:
            require(copy is not False or dtype is data.dtype, f"converting {data.dtype} to {dtype} makes a copy")
            return astype(data, dtype, copy=bool(copy))
    require(copy is not False, "ct.asarray would have to copy this; ct.from_dlpack shares memory")
    if not tracing():
        return runtime().upload(*host_array(data, dtype), find_device(device))
    return full((), data, dtype) if isinstance(data, Scalar) else constant(data, dtype)


def full(shape: int | Sequence[int], fill_value: Any, dtype: object = None, device: Place = None) -> Tensor:
    """An array of one value.

    >>> print(ct.full(2, 7))
    [7 7]
    """
    shape, dtype = views.shape_of(shape), None if dtype is None else dtype_of(dtype)
    if tracing():
        filled = Tensor(View.temporary(shape, dtype or as_tensor(fill_value).dtype))
        write(filled, fill_value)
        return filled
    one, dtype = host_array(fill_value, dtype)
    require(one.ndim == 0, f"ct.full takes one value, not shape {one.shape}")
    return runtime().filled(shape, one, dtype, find_device(device))


def zeros(shape: int | Sequence[int], dtype: object = f32, device: Place = None) -> Tensor:
    """An array of zeros.

    >>> print(ct.zeros(2))
    [0. 0.]
    """
    return full(shape, 0.0, dtype, device)


def ones(shape: int | Sequence[int], dtype: object = f32, device: Place = None) -> Tensor:
    """An array of ones.

    >>> print(ct.ones(2, ct.i32))
    [1 1]
    """
    return full(shape, 1.0, dtype, device)


def empty(shape: int | Sequence[int], dtype: object = f32, device: Place = None) -> Tensor:
    """An array to be written before it is read.

    >>> ct.empty((2, 3)).shape
    (2, 3)
    """
    return full(shape, 0.0, dtype, device)


def full_like(x: Operand, fill_value: Any, dtype: object = None, device: Place = None) -> Tensor:
    """An array of one value, with the shape, type and device of x.

    >>> print(ct.full_like([1.0, 2.0], 7))
    [7. 7.]
    """
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device or x.device)


def zeros_like(x: Operand, dtype: object = None, device: Place = None) -> Tensor:
    """Zeros, with the shape, type and device of x.

    >>> print(ct.zeros_like([5, 6]))
    [0 0]
    """
    return full_like(x, 0, dtype, device)


def ones_like(x: Operand, dtype: object = None, device: Place = None) -> Tensor:
    """Ones, with the shape, type and device of x.

    >>> print(ct.ones_like([5, 6]))
    [1 1]
    """
    return full_like(x, 1, dtype, device)


def empty_like(x: Operand, dtype: object = None, device: Place = None) -> Tensor:
    """An array to be written before it is read, with the shape, type and device of x.

    >>> ct.empty_like([5, 6]).shape
    (2,)
    """
    return full_like(x, 0, dtype, device)


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: object = None, device: Place = None
) -> Tensor:
    """Evenly spaced values from `start` up to `stop`, which is left out. A single number is the stop.

    >>> print(ct.arange(1, 7, 2))
    [1 3 5]
    """
    require(step != 0, "arange: the step cannot be 0")
    start, stop = (0, start) if stop is None else (start, stop)
    if all(isinstance(each, int) for each in (start, stop, step)) and max(start, stop) >= 2**63:
        # numpy would count these in floats.
        return asarray(np.array(range(int(start), int(stop), int(step)), np.uint64), dtype, device)
    return asarray(np.arange(start, stop, step), dtype, device)


def linspace(
    start: float, stop: float, num: int, dtype: object = None, device: Place = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`.

    >>> print(ct.linspace(0, 1, 3))
    [0.  0.5 1. ]
    """
    return asarray(np.linspace(float(start), float(stop), views.shape_of(num)[0], endpoint), dtype, device)


def eye(rows: int, columns: int | None = None, k: int = 0, dtype: object = None, device: Place = None) -> Tensor:
    """A matrix with ones on diagonal k, and zeros elsewhere.

    >>> print(ct.eye(2))
    [[1. 0.]
     [0. 1.]]
    """
    rows, columns = views.shape_of((rows, rows if columns is None else columns))
    return asarray(np.eye(rows, columns, k, np.float32), dtype, device)
