"""Nodes as bytes. Memory, weights and devices stay behind: a storage travels as its description alone."""

import io
import pickle
from typing import Any, NoReturn

from crosstie.core.contract.device import Device
from crosstie.core.errors import DeviceError
from crosstie.core.graph import Constant, Storage


def _absent() -> NoReturn:
    raise DeviceError("a remote device can read a constant only from the buffer that it prepared")


class _Packer(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return "device" if isinstance(value, Device) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Storage):
            return Storage, (value.nbytes, value.role, value.name, value.constant, value.layout)
        return (Constant, (value.shape, value.dtype, _absent)) if isinstance(value, Constant) else NotImplemented


class _Unpacker(pickle.Unpickler):
    device: Device

    def persistent_load(self, identity: Any) -> Device:
        return self.device


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    _Packer(file).dump(value)
    return file.getvalue()


def unpack(data: bytes, device: Device) -> Any:
    unpacker = _Unpacker(io.BytesIO(data))
    unpacker.device = device
    return unpacker.load()
