"""Arrays that live on a device between calls."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core.contract.capabilities import ZEROED
from crosstie.core.contract.certificates import is_disabled
from crosstie.core.contract.device import Device, Region
from crosstie.core.errors import require
from crosstie.core.graph import Bytes, Shape, View, dense_nbytes
from crosstie.core.graph.dtypes import DType, from_stored
from crosstie.core.runtime.pools import allocate_buffer
from crosstie.core.runtime.queues import call_device, queue_of
from crosstie.core.runtime.residency import Allocation
from crosstie.core.runtime.residency import region_of as region_of
from crosstie.core.tracing.tensor import Tensor

_FILL_BYTES = 2**24
_ALWAYS_FILLED = 2**18
"""Writing this many zeros costs less than finding out whether the device's own can be believed."""


def allocate(shape: Shape, dtype: DType, device: Device) -> Tensor:
    nbytes = dense_nbytes(shape, dtype)
    buffer = call_device(device, allocate_buffer, device, nbytes)
    return Tensor(View.dense(Allocation(device, Region(buffer, 0, nbytes)), shape, dtype))


def flat_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def upload(stored: NDArray[Any], dtype: DType, home: Device) -> Tensor:
    tensor = allocate(stored.shape, dtype, home)
    if stored.size:
        call_device(home, home.upload, flat_bytes(stored), region_of(tensor.view.storage))
    return tensor


def filled(shape: Shape, one: NDArray[Any], dtype: DType, home: Device) -> Tensor:
    tensor = allocate(shape, dtype, home)
    buffer, _, nbytes = region_of(tensor.view.storage)
    if buffer.zeroed and nbytes > _ALWAYS_FILLED and not flat_bytes(one).any() and not is_disabled(home, ZEROED):
        return tensor
    piece = flat_bytes(np.full(min(nbytes, _FILL_BYTES) // dtype.itemsize, one))
    for start in range(0, nbytes, _FILL_BYTES):
        length = min(_FILL_BYTES, nbytes - start)
        if start:
            call_device(home, home.copy, Region(buffer, 0, length), Region(buffer, start, length))
        else:
            call_device(home, home.upload, piece, Region(buffer, 0, length))
    return tensor


def _download(device: Device, source: Region, target: Bytes) -> None:
    device.download(source, target)
    queue_of(device).drained()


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
        call_device(storage.home, _download, storage.home, source, memory)
    values = view._replace(offset=view.offset - start).numpy(memory)
    return from_stored(values if view.contiguous else values.copy(), view.dtype)
