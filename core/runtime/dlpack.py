"""Shares arrays with other libraries through DLPack, without a copy where the device's memory has an address."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from crosstie.core.contract.device import Buffer, Device, Region
from crosstie.core.errors import DeviceUnavailable, TraceError, require
from crosstie.core.graph import Shape, Storage, View, dense_strides
from crosstie.core.graph.dtypes import ELEMENT_TYPES, DType, bf16, to_stored
from crosstie.core.registry import find_device, present, stand_ins
from crosstie.core.runtime.arrays import read, region_of
from crosstie.core.runtime.queues import call_device
from crosstie.core.runtime.residency import Allocation
from crosstie.core.tracing.tensor import Tensor

_HOST = 1
_NO_SYNCHRONISATION = -1
_HOST_MEMORY = (_HOST, 3, 11)
"""The host's memory: plain, or pinned by CUDA or ROCm."""
_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_CODES = {dtype: 4 if dtype is bf16 else _KIND_CODES[dtype.kind] for dtype in ELEMENT_TYPES}
_COMPLEX = 5
_VERSION = (1, 0)
_READ_ONLY = 1
_FLAGS_OFFSET = 24
_VERSIONED_HEADER_BYTES = 32


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _described_by(capsule: object) -> _DLTensor:
    name = _capsule_name(capsule)
    header = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    return _DLTensor.from_address(_capsule_pointer(capsule, name) + header)


def _read_only(capsule: object) -> bool:
    name = _capsule_name(capsule)
    versioned = name == b"dltensor_versioned"
    return versioned and bool(
        ctypes.c_uint64.from_address(_capsule_pointer(capsule, name) + _FLAGS_OFFSET).value & _READ_ONLY
    )


class _Memory:
    """Bytes at an address, in a form that numpy can wrap. numpy keeps this, and so `owner`, alive."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (address, False)}


class _Exported(np.ndarray[Any, Any]):
    """numpy builds its capsule and the deleter, and never touches the bytes."""

    owner: Storage


@functools.lru_cache(256)
def _outline(address: int, nbytes: int, dtype: DType, shape: Shape, strides: Shape, offset: int) -> _Exported | None:
    """An array there that owns nothing. None if it is reversed, since PyTorch aborts on a negative stride."""
    if any(stride < 0 and length > 1 for length, stride in zip(shape, strides, strict=True)):
        return None
    view = View(Storage(nbytes), dtype, shape, tuple(map(abs, strides)), offset)
    return view.numpy(np.asarray(_Memory(address, nbytes, None))).view(_Exported)


def _address(tensor: Tensor) -> tuple[int, int, int] | None:
    """The DLPack device and the address of the array's storage, if another library can reach it."""
    storage = tensor.view.storage
    if storage.home is None or not storage.resident or not tensor.size:
        return None
    home, buffer = storage.home, region_of(storage).buffer
    if home.synchronous and buffer.host is not None:
        return _HOST, 0, buffer.host.ctypes.data
    return (*home.dlpack_device, home.address(buffer)) if home.dlpack_device else None


def device_code(tensor: Tensor) -> tuple[int, int]:
    return (_address(tensor) or (_HOST, 0))[:2]


def export(
    tensor: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """An array whose memory has no address goes as a copy on the host."""
    view, place = tensor.view, _address(tensor)
    wanted = tuple(dl_device or (place or (_HOST, 0))[:2])
    if place is None or wanted != place[:2]:
        if wanted != (_HOST, 0) or (copy is False and tensor.size):
            raise BufferError(f"an array on {tensor.device} goes to DLPack device {wanted} only as a copy on the host")
        capsule = to_stored(read(tensor), view.dtype).__dlpack__(max_version=max_version)
        _described_by(capsule).code = _CODES[view.dtype]
        return capsule
    outline = _outline(place[2], view.storage.nbytes, *view[1:])
    if outline is None and copy is False:
        raise BufferError("a reversed view goes to another library only as a copy")
    if outline is None or copy:
        return export(tensor.copy(), stream=stream, max_version=max_version)
    if stream != _NO_SYNCHRONISATION:
        assert tensor.device is not None
        call_device(tensor.device, tensor.device.synchronize)
    exported = outline.view()
    exported.owner = view.storage
    capsule = exported.__dlpack__(max_version=max_version)
    described = _described_by(capsule)
    described.device_type, described.device_id, described.code = place[0], place[1], _CODES[view.dtype]
    return capsule


def _dtype(described: _DLTensor) -> DType:
    for dtype, code in _CODES.items():
        if (described.code, described.bits, described.lanes) == (code, 8 * dtype.itemsize, 1):
            return dtype
    name = f"{'complex' if described.code == _COMPLEX else f'DLPack type {described.code} of '}{described.bits}"
    raise TraceError(f"an array of {name} cannot be shared; convert it to one of {', '.join(map(str, _CODES))}")


def _sharer(code: tuple[int, int], wanted: Device | None) -> Device:
    """A device that can use this memory: the wanted one, if it can."""
    on_host = code[0] in _HOST_MEMORY

    def candidates() -> Iterator[Device | None]:
        yield wanted
        yield from stand_ins() if on_host else present()

    for each in candidates():
        if each and (each.synchronous if on_host else each.dlpack_device == code):
            return each
    raise DeviceUnavailable(f"no device present can use the memory of DLPack device {code}; copy it to the host first")


def _capsule(array: Any, stream: int | None) -> object:
    """The producer makes our stream wait for its work. The capsule frees the memory when it is dropped."""
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:
            return array.__dlpack__(stream=stream)  # A producer from before DLPack had versions.
    except BufferError as error:
        raise TraceError(f"this array cannot be shared, but ct.asarray would copy it: {error}") from None


def from_dlpack(array: Any, *, device: str | Device | None = None, copy: bool | None = None) -> Tensor:
    """An array that shares the memory of another library's, on the device that the memory belongs to.

    It is a copy if the memory is read-only or `device` cannot use it, which `copy=False` makes an error.

    >>> memory = np.zeros(2, np.float32)
    >>> ct.from_dlpack(memory)[0] = 7
    >>> memory.tolist()
    [7.0, 0.0]
    """
    require(hasattr(array, "__dlpack__"), f"a {type(array).__name__} does not speak DLPack; use ct.asarray")
    wanted = None if device is None else find_device(device)
    shared, read_only = (array, False) if isinstance(array, Tensor) else _shared(array, wanted)
    moves = wanted is not None and wanted is not shared.device
    if copy is False and (read_only or moves):
        cause = f"{wanted} cannot use this array's memory" if moves else "this array is read-only"
        raise BufferError(f"{cause}, so it can only be copied")
    if wanted and moves:
        return shared.to_device(wanted)
    return shared.copy() if copy or read_only else shared


def _shared(array: Any, wanted: Device | None) -> tuple[Tensor, bool]:
    """The array, and whether it must not be written."""
    code = int(array.__dlpack_device__()[0]), int(array.__dlpack_device__()[1])
    home, on_host = _sharer(code, wanted), code[0] in _HOST_MEMORY
    capsule = _capsule(array, None if on_host else home.stream)
    described = _described_by(capsule)
    dtype, shape = _dtype(described), tuple(described.shape[: described.ndim])
    steps = described.strides[: described.ndim] if described.strides else None
    strides = dense_strides(shape, dtype) if steps is None else tuple(step * dtype.itemsize for step in steps)
    first = described.data + described.byte_offset
    require(first % dtype.itemsize == 0, "this array's elements are not aligned; ct.asarray would copy it")
    start, end = View(Storage(0), dtype, shape, strides, first).span
    if start == end:
        start, end, buffer = first, first, home.allocate(1)
    elif on_host:
        buffer = Buffer(end - start, np.asarray(_Memory(start, end - start, capsule)))
    else:
        start -= start % home.capabilities.alignment
        buffer = home.adopt(start, end - start, capsule)
    storage = Allocation(home, Region(buffer, 0, end - start))
    storage.borrowed = True
    return Tensor(View(storage, dtype, shape, strides, first - start)), _read_only(capsule)
