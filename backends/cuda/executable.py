"""A partition as one CUDA graph, or as a plain launch if it has only one kernel."""

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pycuda.driver as pycuda
from cuda.bindings import driver

from crosstie.backends import Executable, Region, Storage
from crosstie.backends.cuda.binding import Call, DriverCopy, KernelCall, Pointer
from crosstie.backends.cuda.context import Context, checked
from crosstie.backends.generator import Homes

NON_BLOCKING = 1
"""The flag of a stream that does not wait for other libraries' work on the default one."""
_RECORD_IN_GRAPH = 1


class Kernel:
    """A call in the driver's structures, which read its parameters afresh each time."""

    def __init__(self, call: KernelCall, function: Any, stream: Any) -> None:
        self._call, self._function = call, function
        self._parameters = (ctypes.c_void_p * (len(call.parameters) + 1))(*map(ctypes.addressof, call.parameters))
        self._config = config = self._shaped(driver.CUlaunchConfig())
        config.hStream = driver.CUstream(stream.handle)
        if call.starts_early:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1

    def _shaped(self, structure: Any) -> Any:
        structure.gridDimX, structure.gridDimY, structure.gridDimZ = self._call.grid
        structure.blockDimX, structure.blockDimY, structure.blockDimZ = self._call.threads, 1, 1
        structure.sharedMemBytes = self._call.shared_bytes
        return structure

    def enqueue(self) -> None:
        checked(driver.cuLaunchKernelEx(self._config, self._function, ctypes.addressof(self._parameters), 0))

    @functools.cached_property
    def as_node(self) -> Any:
        node = self._shaped(driver.CUDA_KERNEL_NODE_PARAMS())
        node.func, node.kernelParams = self._function, ctypes.addressof(self._parameters)
        return node


def _enqueue_copy(call: DriverCopy, stream: Any) -> None:
    copy = pycuda.Memcpy2D()
    copy.set_src_device(call.pointers[0].cell.value)
    copy.set_dst_device(call.pointers[1].cell.value)
    copy.height, copy.width_in_bytes, copy.src_pitch, copy.dst_pitch = call.shape
    copy(stream)


class _Recorded:
    """The calls of each node as a graph. With `marks`, an event precedes each node and follows the last."""

    def __init__(
        self, context: Context, calls: Sequence[Sequence[Call]], functions: Sequence[Any], marks: Sequence[Any] = ()
    ) -> None:
        self.kernels: list[tuple[Any, Kernel] | None] = []
        """For each call, its node in the graph and its kernel. A copy has none."""
        # On a stream of its own, because other threads may be waiting on the device's.
        stream, waiting = pycuda.Stream(NON_BLOCKING), iter(functions)
        handle = driver.CUstream(stream.handle)
        with context.capturing:
            checked(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                follows_kernel = False
                for own, mark in itertools.zip_longest([*calls, ()], marks):
                    if mark is not None:
                        checked(driver.cuEventRecordWithFlags(mark, handle, _RECORD_IN_GRAPH))
                    for call in own:
                        if isinstance(call, DriverCopy):
                            _enqueue_copy(call, stream)
                            self.kernels.append(None)
                        else:
                            call = call._replace(starts_early=call.starts_early and follows_kernel and not marks)
                            kernel = Kernel(call, next(waiting).handle, stream)
                            kernel.enqueue()
                            self.kernels.append((_last_node(handle), kernel))
                        follows_kernel = isinstance(call, KernelCall)
            finally:
                ended = driver.cuStreamEndCapture(handle)
        # The graph outlasts its instantiation, since its nodes name those of the instance.
        graph = checked(ended)
        context.release_with(self, functools.partial(driver.cuGraphDestroy, graph))
        self.instance = checked(driver.cuGraphInstantiate(graph, 0))
        context.release_with(self, functools.partial(driver.cuGraphExecDestroy, self.instance))


def _last_node(stream: Any) -> Any:
    """Of the graph that a stream is recording."""
    answer = driver.cuStreamGetCaptureInfo(stream)
    checked(answer)
    (node,) = answer[4]
    return node


class Graph(Executable):
    """`calls` are those of each node, and `scratch` is the memory that they point into besides `homes`."""

    def __init__(
        self, context: Context, stream: Any, calls: Sequence[Sequence[Call]], homes: Homes[int], scratch: object
    ) -> None:
        self._context, self._stream, self._calls, self._homes, self._scratch = context, stream, calls, homes, scratch
        self._handle = driver.CUstream(stream.handle)
        every = [call for node in calls for call in node]
        self._pointers: dict[Storage, list[tuple[int, Pointer]]] = defaultdict(list)
        for place, call in enumerate(every):
            for pointer in call.pointers:
                self._pointers[pointer.storage].append((place, pointer))
        self._moved: set[int] = set()
        """The places of the calls whose parameters have changed since the graph last read them."""
        self._work: Kernel | _Recorded
        with context:
            kernels = [call for call in every if isinstance(call, KernelCall)]
            self._functions = context.functions((call.source, call.name) for call in kernels)
            # Unlike a graph, a plain launch can start while the one before it ends.
            if len(every) == len(kernels) == 1:
                self._work = Kernel(kernels[0], self._functions[0].handle, stream)
            else:
                self._work = _Recorded(context, calls, self._functions)

    def rebind(self, regions: Mapping[Storage, Region]) -> bool:
        self._homes.move(regions, self._follow)
        return True

    def _follow(self, storage: Storage, address: int) -> None:
        for place, pointer in self._pointers[storage]:
            pointer.cell.value = address + pointer.offset
            self._moved.add(place)

    def launch(self) -> None:
        with self._context:
            if isinstance(self._work, Kernel):
                self._work.enqueue()
                return
            if self._moved:
                self._work = self._updated(self._work)
                self._moved.clear()
            checked(driver.cuGraphLaunch(self._work.instance, self._handle))

    def _updated(self, recorded: _Recorded) -> _Recorded:
        for place in self._moved:
            if (found := recorded.kernels[place]) is None:
                return _Recorded(self._context, self._calls, self._functions)
            node, kernel = found
            checked(driver.cuGraphExecKernelNodeSetParams(recorded.instance, node, kernel.as_node))
        return recorded

    def profile(self) -> Sequence[float]:
        with self._context:
            marks = [checked(driver.cuEventCreate(0)) for _ in range(len(self._calls) + 1)]
            try:
                marked = _Recorded(self._context, self._calls, self._functions, marks)
                checked(driver.cuGraphLaunch(marked.instance, self._handle))
                self._stream.synchronize()
                return [checked(driver.cuEventElapsedTime(*pair)) / 1e3 for pair in itertools.pairwise(marks)]
            finally:
                for mark in marks:
                    driver.cuEventDestroy(mark)
