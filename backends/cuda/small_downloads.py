"""A few bytes reach pinned memory sooner from a kernel than from the copy engine, which the stream must wait for."""

import ctypes
from typing import Any

from cuda.bindings import driver

from crosstie.backends import Bytes
from crosstie.backends.cuda.binding import KernelCall
from crosstie.backends.cuda.context import Context
from crosstie.backends.cuda.executable import Kernel

MOST_BYTES = 2048
_THREADS = 256
_SOURCE = f"""
extern "C" __global__ void __launch_bounds__({_THREADS}) download(char* source, char* target, int count) {{
    for (int i = threadIdx.x; i < count; i += {_THREADS}) target[i] = source[i];
}}"""


class SmallDownloads:
    """Make it and use it inside the context."""

    def __init__(self, context: Context, stream: Any) -> None:
        (self._function,) = context.functions([(_SOURCE, "download")])
        self._source, self._target, self._count = parameters = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_int()
        call = KernelCall("download", _SOURCE, (1, 1, 1), _THREADS, 0, parameters)
        self._kernel = Kernel(call, self._function.handle, stream)

    def enqueue(self, source: int, target: Bytes) -> bool:
        """False if the target is too large, or lies where a kernel cannot write."""
        if target.nbytes > MOST_BYTES:
            return False
        unmapped, address = driver.cuMemHostGetDevicePointer(target.ctypes.data, 0)
        if unmapped:
            return False
        self._source.value, self._target.value, self._count.value = source, int(address), target.nbytes
        self._kernel.enqueue()
        return True
