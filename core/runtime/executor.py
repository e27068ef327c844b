"""Runs a plan: binds it to memory, compiles its splits once, and replays them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core.device import Buffer, Device, Partition, Region
from crosstie.core.dtypes import from_stored
from crosstie.core.graph import Storage
from crosstie.core.planning.plan import Plan
from crosstie.core.planning.schedule import Split
from crosstie.core.runtime.arrays import allocate, flat_bytes, region_of
from crosstie.core.tensor import Tensor


class Program:
    """`bound` gives the memory of the arrays that were passed as arguments."""

    def __init__(self, plan: Plan, bound: Mapping[Storage, Buffer]) -> None:
        self.plan, self._bound = plan, bound
        self._arenas = {device: [device.allocate(n) for n in layout.arenas] for device, layout in plan.memory.items()}
        self._executables = {split: split.device.compile(self._partition(split)) for split in plan.splits}

    def _region(self, device: Device, storage: Storage) -> Region:
        if storage.constant:
            if device not in storage.buffers:
                storage.buffers[device] = device.prepare(storage.constant, storage.layout)
            return Region(storage.buffers[device], 0, storage.buffers[device].nbytes)
        if storage.home is device:
            return Region(self._bound[storage], 0, storage.nbytes) if storage in self._bound else region_of(storage)
        slot = self.plan.memory[device].slots[storage]
        return Region(self._arenas[device][slot.arena], slot.offset, storage.nbytes)

    def _partition(self, split: Split) -> Partition:
        inside = () if split.device.compiles_graphs else (view.storage for node in split.nodes for view in node.views)
        storages = dict.fromkeys((*inside, *split.live_in, *split.live_out))
        regions = {storage: self._region(split.device, storage) for storage in storages}
        return Partition(split.nodes, regions, split.live_in, split.live_out)

    def run(self, inputs: Mapping[Storage, NDArray[Any]]) -> None:
        for step in self.plan.steps:
            if isinstance(step, Split):
                self._executables[step].launch()
            elif step.storage.nbytes and step.target:
                if step.source:
                    data = np.empty(step.storage.nbytes, np.uint8)
                    step.source.download(self._region(step.source, step.storage), data)
                else:
                    data = flat_bytes(inputs[step.storage])
                step.target.upload(data, self._region(step.target, step.storage))

    def outputs_on_devices(self) -> Sequence[Tensor]:
        tensors = []
        for view, device in zip(self.plan.graph.outputs, self.plan.output_devices, strict=True):
            tensors.append(allocate(view.shape, view.dtype, device))
            if view.size:
                device.copy(self._region(device, view.storage), region_of(tensors[-1].view.storage))
        return tensors

    def outputs_on_host(self) -> Sequence[NDArray[Any]]:
        arrays = []
        for view, device in zip(self.plan.graph.outputs, self.plan.output_devices, strict=True):
            memory = np.empty(view.nbytes, np.uint8)
            if view.size:
                device.download(self._region(device, view.storage), memory)
            arrays.append(from_stored(view.numpy(memory), view.dtype))
        return arrays
