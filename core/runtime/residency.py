"""Where the storages of a graph really are: the memory of arrays, and the constants that devices have prepared."""

import weakref
from collections import deque
from typing import Any

from crosstie.core.contract.device import Buffer, Device, Region
from crosstie.core.errors import DeviceError
from crosstie.core.graph import Bytes, Constant, Role, Storage
from crosstie.core.graph.folding import Folded
from crosstie.core.graph.nodes import next_serial
from crosstie.core.runtime.queues import call_device


class Allocation(Storage):
    """The storage of an array on a device. Whoever uses its memory holds this, and not only the buffer."""

    role, resident = Role.STATE, True
    home: Device
    damage = ""
    """Why it can no longer be trusted, after a step that failed part-way."""
    borrowed = False
    """Its memory is another library's, so other arrays may lie between its elements."""

    def __init__(self, home: Device, region: Region) -> None:
        self.home, self.region, self.nbytes, self.serial = home, region, region.nbytes, next_serial()


class Pooled(Allocation):
    """Its memory goes back on a shelf, for a later result."""

    shelf: deque[Region] | None = None

    def __del__(self) -> None:
        if self.shelf is not None:
            self.shelf.append(self.region)


def region_of(storage: Storage) -> Region:
    assert isinstance(storage, Allocation)
    if storage.damage:
        raise DeviceError(f"this array can no longer be used: {storage.damage}")
    return storage.region


_prepared = weakref.WeakKeyDictionary[Constant, dict[tuple[Device, str], Buffer]]()
_streamed = weakref.WeakKeyDictionary[Constant, dict[tuple[Device, str], Bytes]]()


def buffers_of(constant: Constant) -> dict[tuple[Device, str], Buffer]:
    """For each device and layout, the constant as it was prepared. They last as long as the constant."""
    return _prepared.setdefault(constant, {})


def host_copies_of(constant: Constant) -> dict[tuple[Device, str], Bytes]:
    """The same for a streamed constant, which the host keeps."""
    return _streamed.setdefault(constant, {})


def is_prepared(device: Device, storage: Storage) -> bool:
    return storage.constant is not None and (device, storage.layout) in buffers_of(storage.constant)


def prepared(device: Device, storage: Storage) -> Region:
    """A constant on a device, in its storage's layout. It is put there on the first call."""
    constant, place = storage.constant, (device, storage.layout)
    assert constant is not None
    buffers = buffers_of(constant)
    if place not in buffers:
        if isinstance(constant, Folded):
            # Computing it may call devices, so it is done before this one's lock is taken.
            data = constant.load()
            constant = Constant(constant.shape, constant.dtype, lambda: data)
        call_device(device, _prepare_once, buffers, constant, *place)
    return Region(buffers[place], 0, buffers[place].nbytes)


def _prepare_once(buffers: dict[Any, Buffer], constant: Constant, device: Device, layout: str) -> None:
    if (device, layout) not in buffers:
        buffers[device, layout] = device.prepare(constant, layout)
