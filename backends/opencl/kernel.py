"""A kernel with its arguments bound, called straight through the loader that pyopencl is linked to.

pyopencl generates Python for each kernel and keeps it in a cache of its own, and makes an event for each launch, which
costs more than the launch does.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p
from functools import partial

import pyopencl as cl
from pyopencl._cl import _Program

from crosstie import DeviceError
from crosstie.backends import system
from crosstie.backends.generator import Bound, Launch
from crosstie.backends.opencl.queue import Queue, handle_of

_loader = system.library_linked_to(cl._cl.__file__, "OpenCL.dll")
_loader.clCreateKernel.restype = c_void_p
_enqueue = _loader.clEnqueueNDRangeKernel


class BoundKernel:
    def __init__(self, queue: Queue, program: _Program, launch: Launch, bounds: Sequence[Bound]) -> None:
        self._queue, self._name, self._bounds = queue, launch.kernel.name, bounds
        status = ctypes.c_int()
        kernel = c_void_p(_loader.clCreateKernel(c_void_p(program.int_ptr), self._name.encode(), byref(status)))
        self._check(status.value)
        weakref.finalize(self, _loader.clReleaseKernel, kernel).atexit = False
        values: list[c_void_p | ctypes.c_int64 | ctypes.c_int32] = []
        for bound in bounds:
            values += [c_void_p(handle_of(bound.buffer).int_ptr), ctypes.c_int64(bound.offset)]
        values += map(ctypes.c_int64 if launch.kernel.wide else ctypes.c_int32, launch.parameters)
        for index, value in enumerate(values):
            self._check(_loader.clSetKernelArg(kernel, index, c_size_t(ctypes.sizeof(value)), byref(value)))
        sizes = [(c_size_t * 1)(groups * launch.kernel.threads) for groups in (launch.groups, 1)]
        self._shape = (kernel, 1, None, *sizes, 0, None)
        self._launch = partial(_enqueue, c_void_p(queue.handle.int_ptr), *self._shape, None)

    def issue(self) -> None:
        if status := self._launch():
            self._check(status)

    def timed(self, queue: cl.CommandQueue) -> cl.Event:
        event = c_void_p()
        self._check(_enqueue(c_void_p(queue.int_ptr), *self._shape, byref(event)))
        return cl.Event.from_int_ptr(event.value or 0, retain=False)

    def _check(self, status: int) -> None:
        if status == cl.status_code.OUT_OF_RESOURCES:
            # This code also reports an earlier kernel's fault, but then the queue cannot finish either.
            self._queue.finish()
            raise DeviceError(f"kernel {self._name} needs more registers or local memory than {self._queue.name} has")
        if status:
            raise self._queue.failure(status, f"kernel {self._name} failed with OpenCL status {status}")
