"""A device that runs each node on another, and has the oracle repeat it on the very same inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from crosstie.conformance.errors import Wrong
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.harness.launching import blamed_tags, partition_of
from crosstie.conformance.judging.oracle import Oracle
from crosstie.core.contract.capabilities import Refusal
from crosstie.core.contract.device import Buffer, Device, KernelDevice, Partition, Region
from crosstie.core.graph import Bytes, Constant, Node, Storage


def _read(device: Device, region: Region) -> Bytes:
    data = np.empty(region.nbytes, np.uint8)
    if region.nbytes:
        device.download(region, data)
    return data


def read_operands(device: Device, node: Node, regions: Mapping[Storage, Region]) -> dict[Storage, Bytes]:
    storages = {view.storage for view in node.views if not view.storage.constant}
    return {storage: _read(device, regions[storage]) for storage in storages}


def departure(device: Device, node: Node, regions: Mapping[Storage, Region], oracle: Oracle) -> str:
    """How a node that has just run differs from an oracle that holds its operands from before. Empty if it does not."""
    oracle.run([node])
    for view in node.outputs:
        if fault := oracle.departure(view, view.numpy(_read(device, regions[view.storage])), was_poisoned=False):
            weights = ", ".join(v.storage.name for v in node.inputs if v.storage.constant and v.storage.name)
            return (
                f"{node.op.name} of {weights or [list(v.shape) for v in node.inputs]} into {list(view.shape)}: {fault}"
            )
    return ""


class Lockstep(KernelDevice):
    """It raises `Wrong` at the first node that departs."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self._inner = rig, rig.device
        super().__init__(self._inner.backend, self._inner.index, self._inner.info)
        self.rules, self.checked = self._inner.rules, 0
        self.shares_host_memory = self._inner.shares_host_memory
        self.capabilities = replace(
            rig.capabilities, async_host_copy=False, events=False, pinned_memory=False, peer_copy=False
        )

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        return self._inner.kernels(node)

    def layout(self, node: Node, index: int) -> str:
        return self._inner.layout(node, index)

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        return self._inner.prepare(constant, layout)

    def allocate(self, nbytes: int) -> Buffer:
        return self._inner.allocate(nbytes)

    def free_memory(self) -> int:
        return self._inner.free_memory()

    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        self._inner.upload(source, target)

    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        self._inner.download(source, target)

    def copy(self, source: Region, target: Region) -> None:
        self._inner.copy(source, target)

    def synchronize(self) -> None:
        self._inner.synchronize()

    def bind(self, node: Node, partition: Partition) -> Callable[[], None]:
        alone = partition_of([replace(node, device=self._inner)], partition.regions)
        tags = blamed_tags(node, special=True)
        place = f"node {partition.nodes.index(node) + 1} of {len(partition.nodes)}"
        self._rig.blame(tags)
        executable = self._inner.compile(alone)

        def run() -> None:
            self._rig.blame(tags)
            oracle = Oracle(read_operands(self._inner, node, alone.regions))
            executable.launch()
            if fault := departure(self._inner, node, alone.regions, oracle):
                raise Wrong(f"[{node.op.name}:{node.kernel}] the first departure is at {place}, {fault}")
            self.checked += 1
            self._rig.blame("")

        return run
