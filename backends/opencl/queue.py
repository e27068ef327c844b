"""One in-order command queue, with its memory, its events and what becomes of its errors."""

import contextlib
import os
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from crosstie import DeviceError, DeviceLost, OutOfMemory
from crosstie.backends import Buffer, Bytes, Event, Region

_FATAL = {
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.DEVICE_NOT_AVAILABLE,
    cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
    cl.status_code.INVALID_COMMAND_QUEUE,
    cl.status_code.INVALID_CONTEXT,
    -9999,  # NVIDIA's code for a fault in a kernel
}
_EXHAUSTED = {cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY}


class Memory(Buffer):
    def __init__(self, nbytes: int, handle: cl.Buffer) -> None:
        super().__init__(nbytes)
        self.handle = handle


def handle_of(buffer: Buffer) -> cl.Buffer:
    assert isinstance(buffer, Memory)
    return buffer.handle


class Marker(Event):
    def __init__(self, queue: "Queue", handle: cl.Event) -> None:
        self.queue, self.handle = queue, handle

    def synchronize(self) -> None:
        with self.queue.guard():
            self.handle.wait()


class Queue:
    def __init__(self, name: str, device: cl.Device) -> None:
        self.name, self.device = name, device
        self.context = cl.Context([device])
        self.handle = cl.CommandQueue(self.context)
        self._lost = ""
        self._buffers = weakref.WeakSet[Memory]()
        self._transfers = deque[cl.Event]()
        # At exit the driver's threads must not be left working on memory that is about to go.
        weakref.finalize(self, _drain, self.handle, os.getpid())

    def check(self) -> None:
        if self._lost:
            raise DeviceLost(self._lost)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Turns the driver's errors into ours, and remembers a lost device."""
        self.check()
        try:
            yield
        except cl.Error as error:
            raise self.failure(error.code, str(error)) from None

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        with self.guard():
            try:
                yield
            except cl.Error as error:
                if error.code != cl.status_code.OUT_OF_RESOURCES:
                    raise
                # This code also reports a kernel's fault, but then the queue cannot finish either.
                self.handle.finish()
                raise OutOfMemory(f"{self.name} is out of memory ({error})") from None

    def failure(self, status: int, description: str) -> DeviceError:
        if status in _FATAL:
            self._lost = f"{self.name} was lost ({description}); start the program again"
            return DeviceLost(self._lost)
        if status in _EXHAUSTED:
            return OutOfMemory(f"{self.name} is out of memory ({description})")
        return DeviceError(f"{self.name}: {description}")

    def free_bytes(self) -> int:
        """What this process has not taken. OpenCL does not tell what others have."""
        return self.device.global_mem_size - sum(buffer.nbytes for buffer in self._buffers)

    def _create(self, nbytes: int, flags: int, room: int) -> cl.Buffer:
        room = min(room, self.device.max_mem_alloc_size)
        if nbytes > room:
            raise OutOfMemory(f"{self.name} cannot allocate {nbytes:,} bytes: it has room for {room:,} in one piece")
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | flags, max(nbytes, 1))

    def allocate(self, nbytes: int) -> Memory:
        with self._allocating():
            # Otherwise PoCL finds the memory in a later command, and aborts the process if there is none.
            flags = cl.mem_flags.ALLOC_HOST_PTR if self.device.type & cl.device_type.CPU else 0
            # Adding up the buffers costs more than a small one does.
            handle = self._create(nbytes, flags, self.free_bytes() if nbytes >> 20 else nbytes)
            # Drivers put off finding the memory until it is first used.
            cl.enqueue_fill_buffer(self.handle, handle, np.zeros(1, np.uint8), 0, 1)
        buffer = Memory(nbytes, handle)
        self._buffers.add(buffer)
        return buffer

    def pinned(self, nbytes: int) -> Bytes:
        with self._allocating():
            handle = self._create(nbytes, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            mapped: Any = cl.enqueue_map_buffer(self.handle, handle, access, 0, (max(nbytes, 1),), np.dtype(np.uint8))  # type: ignore[arg-type]
        array: Bytes = mapped[0]
        return array[:nbytes]

    def upload(self, source: Bytes, target: Region, blocking: bool) -> None:
        with self.guard():
            if target.nbytes:
                buffer = handle_of(target.buffer)
                self._hold(cl.enqueue_copy(self.handle, buffer, source, dst_offset=target.offset, is_blocking=blocking))

    def download(self, source: Region, target: Bytes, blocking: bool) -> None:
        with self.guard():
            if source.nbytes:
                buffer = handle_of(source.buffer)
                self._hold(cl.enqueue_copy(self.handle, target, buffer, src_offset=source.offset, is_blocking=blocking))

    def copy(self, source: Region, target: Region) -> None:
        with self.guard():
            if source.nbytes:
                cl.enqueue_copy(
                    self.handle,
                    handle_of(target.buffer),
                    handle_of(source.buffer),
                    byte_count=source.nbytes,
                    src_offset=source.offset,
                    dst_offset=target.offset,
                )

    def _hold(self, transfer: cl.Event) -> None:
        """A transfer's event keeps its host memory alive, and dropping it early would block."""
        self._transfers.append(transfer)
        while self._transfers and self._transfers[0].command_execution_status <= cl.command_execution_status.COMPLETE:
            self._transfers.popleft()

    def record(self) -> Marker:
        with self.guard():
            marker = Marker(self, cl.enqueue_marker(self.handle))
            self.handle.flush()
        return marker

    def finish(self) -> None:
        with self.guard():
            # Rusticl 22 waits only for what has not been flushed.
            cl.enqueue_marker(self.handle)
            self.handle.finish()
            self._transfers.clear()


def _drain(queue: cl.CommandQueue, process: int) -> None:
    # A forked child would wait for threads that it does not have.
    if process == os.getpid():
        with contextlib.suppress(cl.Error):
            queue.finish()
