"""The memory half of the contract, for devices that compute in the host's own memory."""

import glob
import mmap
import os
import sys

import numpy as np

from crosstie.core.contract.device import Buffer, Device, Region
from crosstie.core.errors import OutOfMemory
from crosstie.core.graph import Bytes

_ALIGNMENT = 256
# Through one of these a process reaches a GPU: DRM, NVIDIA, Tegra, AMD compute, WSL, Mali, Adreno and Vivante.
_GPU_FILES = (
    *("/dev/dri/*", "/dev/nvidia*", "/proc/driver/nvidia", "/dev/nvmap", "/dev/kfd"),
    *("/dev/dxg", "/dev/mali*", "/dev/kgsl*", "/dev/galcore"),
)


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def may_have_gpu() -> bool:
    """Far quicker than loading the drivers to ask them."""
    return sys.platform != "linux" or any(map(glob.glob, _GPU_FILES))


class HostMemory(Device):
    """Mix in before `KernelDevice` or `GraphDevice`. Every call finishes its work before it returns."""

    synchronous = True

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
