"""A device: one stream of one GPU."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pycuda.driver as pycuda

from crosstie import DeviceError, DeviceUnavailable, OutOfMemory
from crosstie.backends import (
    Buffer,
    Bytes,
    Capabilities,
    Constant,
    Device,
    DeviceInfo,
    Event,
    Executable,
    Node,
    Partition,
    Refusal,
    Region,
    dtypes,
    generator,
    system,
)
from crosstie.backends.cuda import compiler, factors, tiles
from crosstie.backends.cuda.binding import Binder, KernelCall
from crosstie.backends.cuda.context import Context
from crosstie.backends.cuda.executable import NON_BLOCKING, Graph, Kernel
from crosstie.backends.cuda.small_downloads import SmallDownloads
from crosstie.backends.cuda.variants import Variants

_DLPACK_CUDA = 2
_STAGING_BYTES = 32 << 20
_OLDEST_CAPABILITY = 75


class CudaBuffer(Buffer):
    def __init__(self, nbytes: int, address: int) -> None:
        super().__init__(nbytes)
        self.address = address


def _address(region: Region) -> int:
    assert isinstance(region.buffer, CudaBuffer)
    return region.buffer.address + region.offset


class CudaEvent(Event):
    """It borrows a driver's event from a pool, since one cannot be destroyed from just any thread."""

    def __init__(self, context: Context, pool: list[Any], event: Any) -> None:
        self._context, self._pool, self.event = context, pool, event

    def synchronize(self) -> None:
        with self._context:
            self.event.synchronize()

    def __del__(self) -> None:
        self._pool.append(self.event)


class CudaDevice(Device):
    survives_fork = False
    capabilities = Capabilities(
        strided_copy=True,
        async_host_copy=True,
        events=True,
        pinned_memory=True,
        peer_copy=True,
        replay=True,
        batch_invariance=True,
        live_context=True,
        narrow_attention=True,
        channels_last=frozenset({dtypes.f16, dtypes.bf16}),
    ).with_types(generator.Cuda().dtypes)

    def __init__(self, index: int, context: Context) -> None:
        major, minor = divmod(pycuda.get_driver_version(), 1000)
        sources = (Path(__file__).parent, Path(generator.__file__).parent)
        release = f"CUDA {major}.{minor // 10}"
        info = DeviceInfo(context.gpu.name(), context.gpu.total_memory(), release, compiler.version(), sources=sources)
        super().__init__("cuda", index, info)
        self.context, self.dlpack_device = context, (_DLPACK_CUDA, context.ordinal)
        self.shares_host_memory = bool(context.gpu.get_attribute(pycuda.device_attribute.INTEGRATED))
        self._variants = Variants(self, context.chip)
        self.rules = self._variants.rules
        self._events: list[Any] = []
        self._streams: list[Any] = []
        self._peers: set[CudaDevice] = set()
        self._small_downloads: SmallDownloads | None = None
        self._borrowed = deque[tuple[CudaEvent, object]]()

    @functools.cached_property
    def _queue(self) -> Any:
        with self.context:
            self._streams.append(pycuda.Stream(NON_BLOCKING))
        for owned in (self._borrowed, self._streams, self._events):
            self.context.release_with(self, owned.clear)
        return self._streams[0]

    @property
    def stream(self) -> int:  # type: ignore[override]
        return int(self._queue.handle)

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        return self._variants.kernels(node)

    def layout(self, node: Node, index: int) -> str:
        return self._variants.layout(node, index)

    def compile(self, partition: Partition) -> Executable:
        binder = Binder(self, self._variants, partition)
        graph = Graph(self.context, self._queue, binder.calls(), generator.Homes(partition, _address), binder.buffers)
        self.context.release_retired()
        return graph

    def allocate(self, nbytes: int) -> CudaBuffer:
        self.context.release_retired()
        with self.context:
            try:
                memory = pycuda.mem_alloc(max(min(nbytes, self.info.memory_bytes + 1), 1))
            except pycuda.MemoryError:
                free = pycuda.mem_get_info()[0]
                raise OutOfMemory(f"{self.name} cannot allocate {nbytes:,} bytes: {free:,} are free") from None
        buffer = CudaBuffer(nbytes, int(memory))
        self.context.release_with(buffer, memory.free)
        return buffer

    def pinned(self, nbytes: int) -> Bytes:
        with self.context:
            # Loading a kernel may wait for the GPU, which a queued download must not.
            self._small_downloads = self._small_downloads or SmallDownloads(self.context, self._queue)
            try:
                memory = pycuda.pagelocked_empty(max(nbytes, 1), np.uint8, mem_flags=pycuda.host_alloc_flags.PORTABLE)
            except pycuda.MemoryError:
                raise OutOfMemory(f"{self.name} cannot pin {nbytes:,} bytes of host memory") from None
        owner = (ctypes.c_uint8 * memory.size).from_address(memory.ctypes.data)
        self.context.release_with(owner, memory.base.free)
        return np.frombuffer(owner, np.uint8)[:nbytes]

    def address(self, buffer: Buffer) -> int:
        return _address(Region(buffer, 0, 0))

    def adopt(self, address: int, nbytes: int, owner: object) -> Buffer:
        buffer = CudaBuffer(nbytes, address)
        weakref.finalize(buffer, self._keep_while_used, owner).atexit = False
        return buffer

    def _keep_while_used(self, owner: object) -> None:
        """Waiting here would stall every call that is given another library's array."""
        with contextlib.suppress(DeviceError):
            self._borrowed += [(device.record(), owner) for device in (self, *self._peers)]
            self._give_back()

    def _give_back(self) -> None:
        with self.context, contextlib.suppress(IndexError):
            while (first := self._borrowed.popleft())[0].event.query():
                pass
            self._borrowed.appendleft(first)

    def free_memory(self) -> int:
        self.context.release_retired()
        if self.shares_host_memory:
            # The driver counts cached files as taken, though they give way.
            return min(self.info.memory_bytes, system.available_memory())
        with self.context:
            return int(pycuda.mem_get_info()[0])

    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        with self.context:
            if target.nbytes:
                pycuda.memcpy_htod_async(_address(target), np.ascontiguousarray(source), self._queue)
            if blocking:
                self._queue.synchronize()

    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        with self.context:
            address, small = _address(source), self._small_downloads
            if source.nbytes and not (small and small.enqueue(address, target)):
                pycuda.memcpy_dtoh_async(target, address, self._queue)
            if blocking:
                self._queue.synchronize()

    def copy(self, source: Region, target: Region) -> None:
        # Addresses are unique across GPUs, so the driver knows a peer's memory by itself.
        with self.context:
            if source.nbytes:
                pycuda.memcpy_dtod_async(_address(target), _address(source), source.nbytes, self._queue)

    def is_peer(self, other: Device) -> bool:
        if not isinstance(other, CudaDevice):
            return False
        # Whoever asks may go on to use one's memory from the other's queue.
        self.context.share_with(other.context)
        other.context.share_with(self.context)
        self._peers |= {other} - {self}
        other._peers |= {self} - {other}
        return True

    def record(self) -> CudaEvent:
        with self.context:
            event = self._events.pop() if self._events else pycuda.Event(pycuda.event_flags.DISABLE_TIMING)
            recorded = CudaEvent(self.context, self._events, event)
            event.record(self._queue)
        return recorded

    def wait(self, event: Event) -> None:
        if not isinstance(event, CudaEvent):
            return event.synchronize()
        with self.context:
            self._queue.wait_for_event(event.event)

    def synchronize(self) -> None:
        with self.context:
            self._queue.synchronize()
        if self._borrowed:
            self._give_back()

    @functools.cached_property
    def _staging(self) -> CudaBuffer:
        return self.allocate(_STAGING_BYTES)

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        if layout.startswith(factors.PACKED):
            data = factors.repack(constant, layout)
            buffer = self.allocate(data.nbytes)
            self.upload(data, Region(buffer, 0, data.nbytes))
            return buffer
        if layout != tiles.LAYOUT:
            return self._variants.generator.prepare(constant, layout)
        rows, columns = constant.shape[-2:]
        data, tile_bytes = constant.bytes(), tiles.tile_bytes(constant.dtype, columns)
        matrices, count = data.reshape(-1, *data.shape[-2:]), tiles.count(rows)
        buffer = self.allocate(len(matrices) * count * tile_bytes)
        source = tiles.repack_source(constant.dtype, self._variants.generator.prelude)
        step = _STAGING_BYTES // (tiles.TILE * data.shape[-1]) * tiles.TILE
        with self.context:
            (function,) = self.context.functions([(source, "repack")])
            for index, matrix in enumerate(matrices):
                for first in range(0, rows, step):
                    part, staging = matrix[first : first + step], self._staging.address
                    target = buffer.address + (index * count + first // tiles.TILE) * tile_bytes
                    pycuda.memcpy_htod_async(staging, part, self._queue)
                    parameters = (*map(ctypes.c_uint64, (staging, target)), *map(ctypes.c_int, (len(part), columns)))
                    grid = (tiles.count(len(part)) * tiles.units(columns), 1, 1)
                    call = KernelCall("repack", source, grid, 32, 0, parameters)
                    Kernel(call, function.handle, self._queue).enqueue()
            self._queue.synchronize()
        return buffer


def open_devices() -> list[CudaDevice]:
    """Each GPU, as many times over as CROSSTIE_CUDA_STREAMS says: the further devices are more streams of the same."""
    streams = os.environ.get("CROSSTIE_CUDA_STREAMS", "").strip() or "1"
    if not (streams.isdecimal() and 1 <= int(streams) <= 16):
        raise DeviceUnavailable(f"CROSSTIE_CUDA_STREAMS must be a number from 1 to 16, not {streams!r}")
    try:
        pycuda.init()
        contexts = [Context(ordinal) for ordinal in range(pycuda.Device.count())]
    except pycuda.Error as error:
        raise DeviceUnavailable(f"{error}; it needs an NVIDIA GPU and its driver") from None
    contexts = [context for context in contexts if context.chip.capability >= _OLDEST_CAPABILITY]
    if not contexts:
        raise DeviceUnavailable("there is no NVIDIA GPU of compute capability 7.5 or later")
    if reason := compiler.against_driver(pycuda.get_driver_version(), max(each.chip.capability for each in contexts)):
        raise DeviceUnavailable(reason)
    return [CudaDevice(index, context) for index, context in enumerate(contexts * int(streams))]
