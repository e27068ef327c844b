"""A stand-in for the NVIDIA driver, under which the backend's own kernels run on the processor, built by g++.

It checks their arithmetic, indexing and barriers. It knows nothing of speed, or of two kernels that overlap.
"""

import atexit
import ctypes
import functools
import mmap
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from crosstie.core import cache

HERE = Path(__file__).parent
MEMORY_BYTES = 8 << 30
_FLAGS = ["-std=c++20", "-O1", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-w", "-shared", "-fPIC"]


def _gxx(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *_FLAGS, *flags, f"-I{HERE}", "-xc++", "-", "-o", f"{folder}/out.so"]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:4000]
        return Path(folder, "out.so").read_bytes()


def _load(library, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        return ctypes.PyDLL(file.name, mode)


@functools.cache
def _runtime():
    source = (HERE / "runtime.cpp").read_text()
    return _load(cache.cached("emulator", source, lambda: _gxx(source, "-O2")), ctypes.RTLD_GLOBAL)


def _for_the_processor(source):
    from crosstie.backends.cuda.compiler import KERNELS
    from crosstie.backends.generator.dialects import prelude_file

    seen = {"ptx.cuh", "matrix_ptx.cuh"}

    def included(match):
        text = "" if match[1] in seen else (KERNELS / match[1]).read_text()
        seen.add(match[1])
        return re.sub(r'#include "(.*)"', included, text)

    source = re.sub(r'#include "(.*)"', included, source.replace(prelude_file("ptx"), ""))
    source = re.sub(r'asm volatile\("griddepcontrol.*', "", source).replace('#define UNROLL _Pragma("unroll")', "")
    name = re.findall(r"(?:KERNEL|__launch_bounds__)\(.*?\) (\w+)\(", source)[-1]
    entry = f'extern "C" void entry(void** arguments) {{ call({name}, arguments); }}'
    return "\n".join([(HERE / "device.h").read_text(), source, entry])


def _libraries(sources, architecture):
    def library(source):
        text = _for_the_processor(source)
        flags = ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
        return cache.cached("emulator", text, lambda: _gxx(text, *flags))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(sources, pool.map(library, sources), strict=True))


class Error(Exception):
    pass


class NoMemory(Error):
    pass


class Driver:
    """The state of the pretended GPU. With `runs` off, launches are only counted, so any binary will do."""

    def __init__(self, capability=(9, 0), multiprocessors=4, shared_bytes=228 << 10, runs=True):
        self.capability, self.runs, self.limits = capability, runs, (multiprocessors, shared_bytes)
        self.allocated, self.faulted, self.graph_launches = 0, False, 0
        self.launches = []
        """The name and configuration of each kernel that was launched or recorded."""
        self._thread, self._captures, self.pinned = threading.local(), {}, set()

    @property
    def depth(self):
        return getattr(self._thread, "depth", 0)

    def check(self):
        assert self.depth > 0, "no context is current"
        if self.faulted:
            raise Error("an illegal memory access was encountered")

    def push(self, step=1):
        self._thread.depth = self.depth + step

    def enqueue(self, stream, work):
        self.check()
        self._captures[int(stream)].append(work) if int(stream) in self._captures else work()

    def allocate(self, nbytes):
        self.check()
        if self.allocated + nbytes > MEMORY_BYTES:
            raise NoMemory("out of memory")
        self.allocated += nbytes
        return _Allocation(self, nbytes)

    def pycuda(self):
        gpu, handles = self, iter(range(16, 1 << 30))

        class Device:
            def __init__(self, ordinal):
                self.name, self.total_memory = lambda: "emulated GPU", lambda: MEMORY_BYTES
                self.compute_capability, self.get_attribute = lambda: gpu.capability, (*gpu.limits, False).__getitem__
                self.retain_primary_context = lambda: SimpleNamespace(push=gpu.push)

            count = staticmethod(lambda: 1)

        class Queued:
            def __init__(self, flags):
                self.handle = next(handles)
                self.synchronize = self.record = self.wait_for_event = lambda *_: gpu.check()
                self.query = lambda: gpu.check() or True

        class Memcpy2D:
            def set_src_device(self, address):
                self.source = address

            def set_dst_device(self, address):
                self.target = address

            def __call__(self, stream):
                for row in range(self.height):
                    move(
                        self.target + row * self.dst_pitch,
                        self.source + row * self.src_pitch,
                        self.width_in_bytes,
                        stream,
                    )

        def move(target, source, nbytes, stream):
            gpu.enqueue(stream.handle, lambda: ctypes.memmove(target, source, nbytes))

        def pagelocked_empty(nbytes, dtype, mem_flags):
            memory = gpu.allocate(nbytes)
            gpu.pinned.add(memory.addresses)
            return np.asarray(memory)

        module = ModuleType("pycuda.driver")
        vars(module).update(
            Error=Error,
            MemoryError=NoMemory,
            Device=Device,
            Stream=Queued,
            Event=Queued,
            Memcpy2D=Memcpy2D,
            Context=SimpleNamespace(pop=lambda: gpu.push(-1), synchronize=gpu.check),
            device_attribute=SimpleNamespace(
                MULTIPROCESSOR_COUNT=0, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR=1, INTEGRATED=2
            ),
            event_flags=SimpleNamespace(DISABLE_TIMING=2),
            host_alloc_flags=SimpleNamespace(PORTABLE=1),
            init=lambda: None,
            get_driver_version=lambda: 13000,
            mem_alloc=gpu.allocate,
            mem_get_info=lambda: (MEMORY_BYTES - gpu.allocated, MEMORY_BYTES),
            pagelocked_empty=pagelocked_empty,
            memcpy_dtod_async=move,
            memcpy_htod_async=lambda target, array, stream: move(target, array.ctypes.data, array.nbytes, stream),
            memcpy_dtoh_async=lambda array, source, stream: move(array.ctypes.data, source, array.nbytes, stream),
        )
        return module

    def bindings(self):
        """What replaces the functions of cuda.bindings.driver. Its types stay, since they need no GPU."""
        from cuda.bindings.driver import CUresult

        def launch(config, function, pointers, extra):
            grid, threads = (config.gridDimX, config.gridDimY, config.gridDimZ), config.blockDimX
            assert min(grid) > 0 and max(grid[1:]) < 1 << 16 and threads <= 1024
            assert config.sharedMemBytes <= self.limits[1] - 1024 * (self.capability >= (8, 0))
            self.launches.append((function.name, config))
            shape = (*grid, threads, config.sharedMemBytes)
            self.enqueue(config.hStream, _Launch(function, pointers, shape, self.runs))

        def update(graph, node, parameters):
            assert node in graph and int(node.function) == int(parameters.func)
            assert node.shape[:4] == (
                parameters.gridDimX,
                parameters.gridDimY,
                parameters.gridDimZ,
                parameters.blockDimX,
            )
            node.read(parameters.kernelParams)

        def launch_graph(graph, stream):
            self.graph_launches += 1
            for work in graph:
                work()

        def stamp(event, stream, flags):
            self.enqueue(stream, lambda: event.append(time.perf_counter()))

        def mapped(address, flags):
            found = any(address in each for each in tuple(self.pinned))
            return (CUresult.CUDA_SUCCESS, address) if found else (CUresult.CUDA_ERROR_INVALID_VALUE, None)

        def answering(function):
            def call(*arguments):
                if self.faulted:
                    return CUresult.CUDA_ERROR_ILLEGAL_ADDRESS, None
                return CUresult.CUDA_SUCCESS, function(*arguments)

            return call

        functions = {
            "cuModuleLoadData": lambda image: _runtime() and _load(image) if self.runs else image,
            "cuModuleGetFunction": lambda module, name: _Function(module, name.decode()),
            "cuModuleUnload": lambda module: None,
            "cuFuncGetAttribute": lambda *_: 0,
            "cuLaunchKernelEx": launch,
            "cuStreamBeginCapture": lambda stream, mode: self._captures.setdefault(int(stream), []),
            "cuStreamEndCapture": lambda stream: self._captures.pop(int(stream)),
            "cuGraphExecKernelNodeSetParams": update,
            "cuGraphInstantiate": lambda graph, flags: graph,
            "cuGraphLaunch": launch_graph,
            "cuEventCreate": lambda flags: [],
            "cuEventRecordWithFlags": stamp,
            "cuEventElapsedTime": lambda start, end: 1e3 * (end[0] - start[0]),
        }
        for name in ("cuFuncSetAttribute", "cuGraphDestroy", "cuGraphExecDestroy", "cuEventDestroy", "cuMemGetInfo"):
            functions[name] = lambda *_: self.check()
        return {name: answering(function) for name, function in functions.items()} | {
            "cuStreamGetCaptureInfo": lambda stream: (CUresult.CUDA_SUCCESS, 1, 0, 0, self._captures[int(stream)][-1:]),
            "cuMemHostGetDevicePointer": mapped,
        }

    def install(self):
        """Take the driver's place for the rest of this process, which must not have opened the backend yet."""
        from cuda.bindings import driver

        from crosstie.backends.cuda import compiler

        atexit.register(lambda: self.depth and os.abort())  # as pycuda does
        sys.modules["pycuda"] = package = ModuleType("pycuda")
        sys.modules["pycuda.driver"] = package.driver = self.pycuda()
        vars(driver).update(self.bindings())
        if self.runs:
            compiler.cubins = _libraries
        return self


class _Function(int):
    """A number, as the driver's structures need it to be."""

    def __new__(cls, module, name):
        function = super().__new__(cls, id(module))
        function.module, function.name = module, name
        return function


class _Launch:
    """The executable keeps the values of the parameters, whose sizes are unknown here. Their first bytes are noted."""

    def __init__(self, function, address, shape, runs):
        self.function, self.shape, self._runs = function, shape, runs
        self.read(address)

    def read(self, address):
        words = ctypes.cast(address, ctypes.POINTER(ctypes.c_void_p))
        count = next(i for i in range(1 << 10) if not words[i])
        self._pointers = (ctypes.c_void_p * count)(*words[:count])
        self._noted = self._first_bytes()

    def _first_bytes(self):
        return [ctypes.string_at(pointer, 4) for pointer in self._pointers]

    def __call__(self):
        name = self.function.name
        assert self._noted == self._first_bytes(), f"the driver was not told of {name}'s new parameters"
        outcome = self._runs and _runtime().run_grid(self.function.module.entry, self._pointers, *self.shape)
        assert not outcome, f"{name} " + ("deadlocked", "wrote past its shared memory")[outcome - 1]


class _Allocation:
    """Memory that starts as NaNs and is followed by a page that cannot be touched."""

    def __init__(self, gpu, nbytes):
        self._gpu, self._nbytes, used = gpu, nbytes, -(-nbytes // 256) * 256
        mapped = -(-used // mmap.PAGESIZE) * mmap.PAGESIZE
        self._memory = mmap.mmap(-1, mapped + mmap.PAGESIZE)
        end = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)) + mapped
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0)
        self._address = end - used
        ctypes.memset(self._address, 0xFF, min(used, 1 << 24))
        self.addresses = range(self._address, self._address + nbytes)
        self.__array_interface__ = dict(shape=(nbytes,), typestr="|u1", data=(self._address, False), version=3)

    def __int__(self):
        return self._address

    def free(self):
        self._gpu.check()
        self._gpu.allocated -= self._nbytes
        self._gpu.pinned.discard(self.addresses)
        self._memory.close()
