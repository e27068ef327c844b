"""Arrays that live on a device between calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core.arrays import functions
from crosstie.core.contract.device import Device, Region
from crosstie.core.errors import require
from crosstie.core.graph import Bytes, Shape, View, dense_nbytes
from crosstie.core.graph.dtypes import DType, dtype_of, f32, from_stored
from crosstie.core.registry import find_device
from crosstie.core.runtime.pools import allocate_buffer
from crosstie.core.runtime.queues import calling, holding, queue_of
from crosstie.core.runtime.residency import Allocation
from crosstie.core.runtime.residency import region_of as region_of
from crosstie.core.tracing.constants import as_tensor, constant, host_array
from crosstie.core.tracing.tensor import Operand, Tensor
from crosstie.core.tracing.trace import tracing

_FILL_BYTES = 2**24


def allocate(shape: Shape, dtype: DType, device: Device) -> Tensor:
    nbytes = dense_nbytes(shape, dtype)
    buffer = holding([queue_of(device)], allocate_buffer, device, nbytes)
    return Tensor(View.dense(Allocation(device, Region(buffer, 0, nbytes)), shape, dtype))


def flat_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def asarray(
    data: Operand, dtype: object = None, device: str | Device | None = None, *, copy: bool | None = None
) -> Tensor:
    """An array on a device, by default the best one present. Inside a trace, host data becomes a constant."""
    dtype = None if dtype is None else dtype_of(dtype)
    if isinstance(data, Tensor):
        dtype, device = dtype or data.dtype, device or data.device
        if not copy and dtype is data.dtype and (tracing() or find_device(device) is data.device):
            return data
    require(copy is not False, "ct.asarray would have to copy this; ct.from_dlpack shares memory")
    if tracing():
        return functions.astype(data, dtype) if isinstance(data, Tensor) else constant(data, dtype)
    home = find_device(device)
    stored, dtype = host_array(data, dtype)
    tensor = allocate(stored.shape, dtype, home)
    if stored.size:
        with calling(home):
            home.upload(flat_bytes(stored), region_of(tensor.view.storage))
    return tensor


def full(
    shape: int | Sequence[int], fill_value: float, dtype: object = None, device: str | Device | None = None
) -> Tensor:
    """An array of one value: on a device, or, inside a trace, a temporary that can be written."""
    if tracing():
        return functions.full(shape, fill_value, dtype)
    one, dtype = host_array(fill_value, None if dtype is None else dtype_of(dtype))
    require(one.ndim == 0, f"ct.full takes one value, not shape {one.shape}")
    home = find_device(device)
    tensor = allocate(functions.shape_of(shape), dtype, home)
    buffer, _, nbytes = region_of(tensor.view.storage)
    if buffer.zeroed and not flat_bytes(one).any():
        return tensor
    piece = flat_bytes(np.full(min(nbytes, _FILL_BYTES) // dtype.itemsize, one))
    with calling(home):
        for start in range(0, nbytes, _FILL_BYTES):
            length = min(_FILL_BYTES, nbytes - start)
            if start:
                home.copy(Region(buffer, 0, length), Region(buffer, start, length))
            else:
                home.upload(piece, Region(buffer, 0, length))
    return tensor


def zeros(shape: int | Sequence[int], dtype: object = f32, device: str | Device | None = None) -> Tensor:
    return full(shape, 0.0, dtype, device)


def ones(shape: int | Sequence[int], dtype: object = f32, device: str | Device | None = None) -> Tensor:
    return full(shape, 1.0, dtype, device)


def full_like(x: Operand, fill_value: float, dtype: object = None, device: str | Device | None = None) -> Tensor:
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device or x.device)


def zeros_like(x: Operand, dtype: object = None, device: str | Device | None = None) -> Tensor:
    return full_like(x, 0, dtype, device)


def ones_like(x: Operand, dtype: object = None, device: str | Device | None = None) -> Tensor:
    return full_like(x, 1, dtype, device)


empty, empty_like = zeros, zeros_like


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: object = None, device: str | Device | None = None
) -> Tensor:
    """Evenly spaced values: on a device, or, inside a trace, a constant."""
    values = functions.arange(start, stop, step, dtype)
    return values if tracing() else asarray(values, device=device)


def linspace(
    start: float, stop: float, num: int, dtype: object = None, device: str | Device | None = None, endpoint: bool = True
) -> Tensor:
    return asarray(np.linspace(start, stop, functions.shape_of(num)[0], endpoint), dtype, device)


def eye(
    rows: int, columns: int | None = None, k: int = 0, dtype: object = None, device: str | Device | None = None
) -> Tensor:
    rows, columns = functions.shape_of((rows, rows if columns is None else columns))
    return asarray(np.eye(rows, columns, k, np.float32), dtype, device)


def read(tensor: Tensor) -> NDArray[Any]:
    """A copy on the host, once the device has finished with it. bf16 comes as float32."""
    view, storage = tensor.view, tensor.view.storage
    require(not view.dtype.quantised, f"numpy has no {view.dtype}; use ct.dequantize inside ct.jit")
    if storage.constant:
        return np.array(from_stored(view.numpy(storage.constant.bytes().reshape(-1)), view.dtype))
    require(storage.resident, "a traced value has no contents yet; return it")
    assert storage.home is not None
    start, end = view.span
    memory = np.empty(end - start, np.uint8)
    if memory.size:
        source = Region(region_of(storage).buffer, start, memory.size)
        with calling(storage.home) as queue:
            storage.home.download(source, memory)
            queue.drained()
    values = view._replace(offset=view.offset - start).numpy(memory)
    return from_stored(values if view.contiguous else values.copy(), view.dtype)
