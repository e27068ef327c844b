"""The device contract.

A device is one queue: its copies, launches and event waits take effect in the order of the calls, perhaps after those
calls return. One thread at a time calls a device, though not always the same thread.

Errors are `ct.Error`s. A fault in queued work is raised by a later call, at the latest by the next one that blocks.
After `DeviceLost` every call raises it again, and dropping buffers stays safe.
"""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstie.core.contract.capabilities import Capabilities, Refusal
from crosstie.core.errors import DeviceError
from crosstie.core.graph import PLAIN, Bytes, Constant, Node, Storage, View

if TYPE_CHECKING:
    from crosstie.core.contract.rules import Rule

CONTRACT_VERSION = 2
"""Each version only adds what a device may declare, so a backend written for an earlier one still runs."""


@dataclass(frozen=True)
class DeviceInfo:
    description: str
    memory_bytes: int
    driver: str = ""
    compiler: str = ""
    software: bool = False
    """A GPU interface that runs on the processor. It is never the default device."""
    sources: tuple[Path, ...] = ()
    """Files or folders whose change makes a certificate stale. By default, the folder of the device's class."""


class Buffer:
    """Device memory, freed when the last reference goes, from any thread, but not before queued work has used it."""

    zeroed = False
    """`allocate` knows that it gave zeros, so `ct.zeros` need not touch the memory."""

    def __init__(self, nbytes: int, host: Bytes | None = None) -> None:
        self.nbytes = nbytes
        self.host = host
        """The same bytes, where the host can address them. They are current once the queue is idle."""

    @cached_property
    def host_address(self) -> int:
        assert self.host is not None
        return int(self.host.ctypes.data)


class Region(NamedTuple):
    buffer: Buffer
    offset: int
    nbytes: int

    @property
    def host(self) -> Bytes:
        assert self.buffer.host is not None
        return self.buffer.host[self.offset : self.offset + self.nbytes]


class Event:
    """A point in a queue. This base is one that has already passed."""

    def synchronize(self) -> None:
        """Block the host until everything queued before the point is done."""


@dataclass(frozen=True)
class Partition:
    """Nodes that one device runs in order, bound to memory that stays put unless `Executable.rebind` moves it.

    Temporaries that are not live together may share bytes. Those in `live_in` and `live_out` share none with any other.
    """

    nodes: tuple[Node, ...]
    regions: Mapping[Storage, Region]
    live_in: frozenset[Storage]
    """Storages whose contents on entry matter, constants among them."""
    live_out: frozenset[Storage]
    """Storages that it writes and that something reads later."""

    def locate(self, view: View) -> tuple[Buffer, int]:
        """The buffer, and the byte offset in it of the view's first element."""
        region = self.regions[view.storage]
        return region.buffer, region.offset + view.offset

    def numpy(self, view: View) -> NDArray[Any]:
        """The view's raw form, in memory that the host can address."""
        return view.numpy(self.regions[view.storage].host)


class Executable(ABC):
    """A compiled partition. It keeps its buffers alive, and reads their contents afresh on each launch."""

    @abstractmethod
    def launch(self) -> None:
        """Queue one run. It may be queued again before that run has finished."""

    def rebind(self, regions: Mapping[Storage, Region]) -> bool:
        """Make later launches find these storages in other regions of the same sizes. False: it cannot, ever.

        Launches that are already queued keep the old regions. It lets go of the old buffers and does not hold the new
        ones, since every launch follows a call that names them again. It ignores storages that it does not use.
        """
        return False

    def profile(self) -> Sequence[float] | None:
        """Run once in place of `launch`, block, and give the seconds that each node took. None: nothing was run."""
        return None


class Device(ABC):
    """What a backend implements. Most start from `KernelDevice` or `GraphDevice`."""

    capabilities = Capabilities()
    rules: Sequence[Rule] = ()
    """Rules of its own, tried after the shared ones."""
    compiles_graphs: ClassVar[bool] = False
    synchronous: ClassVar[bool] = False
    """It computes in the host's memory, and every call finishes its work before it returns."""
    survives_fork: ClassVar[bool] = True
    """A forked child can go on using it. Most drivers have threads or handles that the child does not get."""
    shares_host_memory: bool = False
    """What it allocates is taken from this machine's main memory, as with an integrated GPU."""
    dlpack_device: tuple[int, int] | None = None
    """The DLPack type and id of its memory, if it implements `address` and `adopt`. Host memory needs none of them."""
    stream: int | None = None
    """Its queue, as DLPack's `stream` argument names it."""

    def __init__(self, backend: str, index: int, info: DeviceInfo) -> None:
        self.backend, self.index, self.info = backend, index, info
        self.opened_by = os.getpid()

    @property
    def name(self) -> str:
        return f"{self.backend}:{self.index}"

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        """The names of the variants that can run the node, best first. Equal ops on like views get the same answer.

        No node that reaches a device has only empty outputs. An input may be empty.
        """

    @abstractmethod
    def compile(self, partition: Partition) -> Executable:
        """Build each node as its `kernel`. Nothing runs yet."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """At least one byte, with any contents, or `OutOfMemory`."""

    @abstractmethod
    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        """Copy from the host, in queue order. When it blocks, `source` may be reused on return.

        `blocking=False` comes only with `async_host_copy` and a slice of this device's `pinned` memory, which must
        then stay unchanged until a later event has passed.
        """

    @abstractmethod
    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        """Copy to the host, in queue order. Without blocking, `target` is valid once a later event has passed."""

    @abstractmethod
    def copy(self, source: Region, target: Region) -> None:
        """Queue a copy between regions that do not overlap, at any byte offsets. `target` is on this device."""

    def synchronize(self) -> None:
        """Block the host until the queue is idle."""
        self.record().synchronize()

    def record(self) -> Event:
        """Mark the present end of the queue. The default suits a device that does its work before each call returns."""
        return Event()

    def wait(self, event: Event) -> None:
        """Hold later work in this queue until an event of a peer has passed. The default blocks the host."""
        event.synchronize()

    def is_peer(self, other: Device) -> bool:
        """Whether the two share one API, and so each other's events and pinned memory."""
        return other is self

    def pinned(self, nbytes: int) -> Bytes:
        """Host memory that the device can copy without blocking. It is freed with the array, like a buffer."""
        return np.empty(nbytes, np.uint8)

    def free_memory(self) -> int:
        return self.info.memory_bytes

    def address(self, buffer: Buffer) -> int:
        """Where another library finds the buffer."""
        raise DeviceError(f"{self.name} cannot share its memory")

    def adopt(self, address: int, nbytes: int, owner: object) -> Buffer:
        """Another library's memory as a buffer, which keeps `owner` alive until queued work has used it."""
        raise DeviceError(f"{self.name} cannot use another library's memory")

    def layout(self, node: Node, index: int) -> str:
        """The layout in which `node.kernel` reads input `index`: a whole constant or a `Contract`'s view of one.

        A constant is held once per layout, so give one answer for all the ops that read a weight.
        """
        return PLAIN

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        """Put a constant on the device in a layout. Called once, whatever the number of executables."""
        if layout != PLAIN:
            raise DeviceError(f"{self.name} asked for the layout {layout!r} but does not prepare it")
        data = constant.bytes().reshape(-1)
        buffer = self.allocate(max(data.size, 1))
        if data.size:
            self.upload(data, Region(buffer, 0, data.size))
        return buffer


class KernelDevice(Device):
    """A device that runs a partition one kernel at a time."""

    @abstractmethod
    def bind(self, node: Node, partition: Partition) -> Callable[[], object]:
        """A call that queues this node's kernel on the partition's memory."""

    def compile(self, partition: Partition) -> Executable:
        return _Calls(self, partition, [self.bind(node, partition) for node in partition.nodes])


class GraphDevice(Device):
    """A device that compiles a partition as a whole. `regions` holds only `live_in` and `live_out`."""

    compiles_graphs = True


@dataclass
class _Calls(Executable):
    device: Device
    partition: Partition
    calls: Sequence[Callable[[], object]]

    def launch(self) -> None:
        for call in self.calls:
            call()

    def profile(self) -> Sequence[float]:
        seconds = []
        self.device.synchronize()
        for call in self.calls:
            start = time.perf_counter()
            call()
            self.device.synchronize()
            seconds.append(time.perf_counter() - start)
        return seconds


@dataclass(frozen=True)
class Backend:
    """What a plugin registers. `devices` imports the vendor's library, and is called only when it is needed.

    It raises `DeviceUnavailable`, with how to get what is missing, when there is no device.
    """

    name: str
    devices: Callable[[], Sequence[Device]]
    contract: int
    """The `CONTRACT_VERSION` that it was written for, as a literal."""
    priority: int = 0
    """The default device is the first, software drivers aside, of the highest priority above 0 that has one."""
    stands_in: bool = False
    """Whether its first device may take, unasked, what the chosen devices cannot run."""
    needs_gpu: bool = False
    """On a machine that shows no GPU, the search for the default device does not open it."""
