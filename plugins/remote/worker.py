"""The Ray actor that stands beside a real device and calls it."""

import hashlib
import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

import crosstie as ct
from crosstie.core.contract.capabilities import Capabilities, Refusal
from crosstie.core.contract.device import DeviceInfo, Partition, Region
from crosstie.core.graph import Bytes, Constant
from crosstie.plugins.remote import wire

Place = tuple[int, int, int]
"""A region, with its buffer's handle."""
Call = tuple[Any, ...]
"""The name of one of the worker's methods, and its arguments."""


class Introduction(NamedTuple):
    name: str
    info: DeviceInfo
    capabilities: Capabilities
    compiles_graphs: bool
    rules: bytes
    process: int


class Worker:
    def __init__(self) -> None:
        self._held: dict[int, Any] = {}

    def run(self, calls: Sequence[Call]) -> list[Any]:
        return [getattr(self, name)(*arguments) for name, *arguments in calls]

    def open(self, name: str | None) -> Introduction:
        device = self._device = ct.find_device(name)
        # A certificate of the remote device must go stale when the kernels there change.
        roots = device.info.sources or (Path(inspect.getfile(type(device))).parent,)
        files = sorted(path for root in roots for path in (root, *root.rglob("*")) if path.is_file())
        sources = hashlib.sha256(b"".join(path.read_bytes() for path in files if path.suffix != ".pyc")).hexdigest()
        info = replace(device.info, compiler=f"{device.info.compiler}, kernels {sources[:12]}", sources=())
        rules = cloudpickle.dumps(tuple(device.rules))
        return Introduction(device.name, info, device.capabilities, device.compiles_graphs, rules, os.getpid())

    def _region(self, place: Place) -> Region:
        return Region(self._held[place[0]], *place[1:])

    def kernels(self, node: bytes) -> Sequence[str] | Refusal:
        try:
            unpacked = wire.unpack(node, self._device)
        except (ImportError, AttributeError) as error:
            return Refusal(f"the op is not installed on the worker: {error}")
        return self._device.kernels(unpacked)

    def layout(self, node: bytes, index: int) -> str:
        return self._device.layout(wire.unpack(node, self._device), index)

    def allocate(self, handle: int, nbytes: int) -> None:
        self._held[handle] = self._device.allocate(nbytes)

    def prepare(self, handle: int, shape: tuple[int, ...], dtype: ct.DType, data: Any, layout: str) -> int:
        # The array is a read-only view of Ray's object store, which a device must not hold on to.
        buffer = self._held[handle] = self._device.prepare(Constant(shape, dtype, data.copy), layout)
        return buffer.nbytes

    def compile(self, handle: int, partition: bytes) -> None:
        nodes, places, live_in, live_out = wire.unpack(partition, self._device)
        regions = {storage: self._region(place) for storage, place in places.items()}
        self._held[handle] = self._device.compile(Partition(nodes, regions, live_in, live_out))

    def drop(self, handle: int) -> None:
        self._held.pop(handle, None)

    def launch(self, handle: int) -> None:
        self._held[handle].launch()

    def profile(self, handle: int) -> Any:
        return self._held[handle].profile()

    def upload(self, source: Bytes, target: Place) -> None:
        self._device.upload(source, self._region(target))

    def download(self, source: Place) -> Bytes:
        target = np.empty(source[2], np.uint8)
        self._device.download(self._region(source), target)
        return target

    def copy(self, source: Place, target: Place) -> None:
        self._device.copy(self._region(source), self._region(target))

    def synchronize(self) -> None:
        self._device.synchronize()

    def free_memory(self) -> int:
        return self._device.free_memory()
