"""The memory half of the contract, for devices that compute in the host's own memory."""

import numpy as np

from crosstie.core.contract.device import Buffer, Device, Region
from crosstie.core.errors import OutOfMemory
from crosstie.core.graph import Bytes
from crosstie.core.system import available_memory, total_memory

_ALIGNMENT = 256


def host_memory_bytes() -> int:
    """The machine's memory, or the container's limit where that is less."""
    return total_memory()


class HostMemory(Device):
    """Mix in before `KernelDevice` or `GraphDevice`. Every call finishes its work before it returns."""

    synchronous = True
    shares_host_memory = True

    def free_memory(self) -> int:
        return min(self.info.memory_bytes, available_memory())

    def allocate(self, nbytes: int) -> Buffer:
        # The system would grant too large a request, and kill the process when it is touched.
        if nbytes > self.info.memory_bytes:
            raise OutOfMemory(f"{self.name} cannot allocate {nbytes:,} bytes: it has {self.info.memory_bytes:,}")
        try:
            memory = np.zeros(nbytes + _ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemory(f"{self.name} cannot allocate {nbytes:,} bytes: the system refused") from None
        start = -memory.ctypes.data % _ALIGNMENT
        buffer = Buffer(nbytes, memory[start : start + nbytes])
        buffer.zeroed = True
        return buffer

    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        target.host[:] = source

    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        target[:] = source.host

    def copy(self, source: Region, target: Region) -> None:
        target.host[:] = source.host
