"""A partition as one CUDA graph."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import pycuda.driver as pycuda
from cuda.bindings import driver

from crosstie.backends import Executable
from crosstie.backends.cuda.binding import Call, DriverCopy, KernelCall
from crosstie.backends.cuda.context import Context, checked

NON_BLOCKING = 1
"""The flag of a stream that does not wait for other libraries' work on the default one."""
_RECORD_IN_GRAPH = 1


def enqueue(call: KernelCall, function: Any, stream: Any) -> None:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = call.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = call.threads, 1, 1
    config.sharedMemBytes, config.hStream = call.shared_bytes, driver.CUstream(stream.handle)
    if call.starts_early:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    pointers = (ctypes.c_void_p * (len(call.parameters) + 1))(*map(ctypes.addressof, call.parameters))
    checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))


def _enqueue_copy(call: DriverCopy, stream: Any) -> None:
    copy = pycuda.Memcpy2D()
    copy.set_src_device(call.source)
    copy.set_dst_device(call.target)
    copy.height, copy.width_in_bytes, copy.src_pitch, copy.dst_pitch = call.shape
    copy(stream)


class Graph(Executable):
    """`calls` are those of each node, and `memory` is whatever they point into."""

    def __init__(self, context: Context, stream: Any, calls: Sequence[Sequence[Call]], memory: object) -> None:
        self._context, self._stream, self._calls, self._memory = context, stream, calls, memory
        self._handle = driver.CUstream(stream.handle)
        with context:
            kernels = (call for node in calls for call in node if isinstance(call, KernelCall))
            self._functions = context.functions((call.source, call.name) for call in kernels)
            self._graph = self._capture(())
        context.release_with(self, functools.partial(driver.cuGraphExecDestroy, self._graph))

    def _capture(self, marks: Sequence[Any]) -> Any:
        """Record the calls. With `marks`, an event precedes each node and follows the last, and nothing overlaps."""
        functions = (function.handle for function in self._functions)
        # On a stream of its own, because other threads may be waiting on the device's.
        stream = pycuda.Stream(NON_BLOCKING)
        handle = driver.CUstream(stream.handle)
        with self._context.capturing:
            checked(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                for calls, mark in itertools.zip_longest([*self._calls, ()], marks):
                    if mark is not None:
                        checked(driver.cuEventRecordWithFlags(mark, handle, _RECORD_IN_GRAPH))
                    for call in calls:
                        if isinstance(call, DriverCopy):
                            _enqueue_copy(call, stream)
                        else:
                            enqueue(call._replace(starts_early=False) if marks else call, next(functions), stream)
            finally:
                ended = driver.cuStreamEndCapture(handle)
        graph = checked(ended)
        try:
            return checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)

    def launch(self) -> None:
        with self._context:
            checked(driver.cuGraphLaunch(self._graph, self._handle))

    def profile(self) -> Sequence[float]:
        with self._context:
            marks = [checked(driver.cuEventCreate(0)) for _ in range(len(self._calls) + 1)]
            graph = self._capture(marks)
            try:
                checked(driver.cuGraphLaunch(graph, self._handle))
                self._stream.synchronize()
                return [checked(driver.cuEventElapsedTime(*pair)) / 1e3 for pair in itertools.pairwise(marks)]
            finally:
                driver.cuGraphExecDestroy(graph)
                for mark in marks:
                    driver.cuEventDestroy(mark)
