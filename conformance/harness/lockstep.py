"""A device that runs each node on another, and has the oracle repeat it on the very same inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from crosstie.conformance.errors import Wrong
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.judging.oracle import Oracle
from crosstie.core.contract.capabilities import SPECIAL_VALUES, Refusal, tags_of
from crosstie.core.contract.device import Buffer, KernelDevice, Partition, Region
from crosstie.core.graph import Bytes, Constant, Node


class Lockstep(KernelDevice):
    """It raises `Wrong` at the first node that departs."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self._inner = rig, rig.device
        super().__init__(self._inner.backend, self._inner.index, self._inner.info)
        self.rules, self.checked = self._inner.rules, 0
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

    def _read(self, region: Region) -> Bytes:
        return self._rig.read(region) if region.nbytes else np.empty(0, np.uint8)

    def bind(self, node: Node, partition: Partition) -> Callable[[], None]:
        regions = {view.storage: partition.regions[view.storage] for view in node.views}
        written = frozenset(view.storage for view in node.outputs)
        alone = Partition((replace(node, device=self._inner),), regions, frozenset(node.needs()), written)
        tags = " ".join(sorted({*tags_of(node, node.kernel), SPECIAL_VALUES}))
        place = f"node {partition.nodes.index(node) + 1} of {len(partition.nodes)}"
        self._rig.blame(tags)
        executable = self._inner.compile(alone)

        def run() -> None:
            self._rig.blame(tags)
            oracle = Oracle({each: self._read(region) for each, region in regions.items() if not each.constant})
            executable.launch()
            oracle.run([node])
            for view in node.outputs:
                if fault := oracle.departure(view, view.numpy(self._read(regions[view.storage])), was_poisoned=False):
                    weights = ", ".join(v.storage.name for v in node.inputs if v.storage.constant and v.storage.name)
                    raise Wrong(
                        f"[{node.op.name}:{node.kernel}] the first departure is at {place}, "
                        f"{node.op.name} of {weights or [list(v.shape) for v in node.inputs]} "
                        f"into {list(view.shape)}: {fault}"
                    )
            self.checked += 1
            self._rig.blame("")

        return run
