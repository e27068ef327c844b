"""The device: its memory, its copies, and which kernel runs a node."""

from collections.abc import Callable, Sequence

import crosstie as ct
import numpy as np
from crosstie.backends import (
    Buffer,
    Bytes,
    Capabilities,
    DeviceInfo,
    KernelDevice,
    Node,
    Partition,
    Refusal,
    Region,
    host_memory_bytes,
)

from crosstie_abacus.primitives import PRIMITIVES


class AbacusDevice(KernelDevice):
    capabilities = Capabilities(strided_copy=True)

    def __init__(self, index: int) -> None:
        info = DeviceInfo("abacus, in numpy", host_memory_bytes(), driver=f"numpy {np.__version__}")
        super().__init__("abacus", index, info)

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes > self.info.memory_bytes:
            raise ct.OutOfMemory(f"{self.name} cannot allocate {nbytes:,} bytes: it has {self.info.memory_bytes:,}")
        return Buffer(nbytes, host=np.empty(nbytes, np.uint8))

    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        target.host[:] = source

    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        target[:] = source.host

    def copy(self, source: Region, target: Region) -> None:
        target.host[:] = source.host

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        """The variants that can run a node, best first. After a refusal, crosstie tries the op's decomposition."""
        if type(node.op) not in PRIMITIVES:
            return Refusal(f"it has no kernel for {node.op.name}")
        return ["plain"]

    def bind(self, node: Node, partition: Partition) -> Callable[[], None]:
        """Find the operands once. The call that this returns is made on every launch."""
        kernel = PRIMITIVES[type(node.op)]
        arrays = [partition.numpy(view) for view in node.views]

        def launch() -> None:
            with np.errstate(all="ignore"):
                kernel(node, *arrays)

        return launch
