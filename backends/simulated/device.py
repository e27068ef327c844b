"""A device that delays and reorders all that the contract allows, and keeps a log of the calls that it received."""

import functools
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from crosstie import DeviceError, DeviceLost, OutOfMemory
from crosstie.backends import (
    Buffer,
    Bytes,
    Capabilities,
    Device,
    DeviceInfo,
    Event,
    Executable,
    Node,
    Partition,
    Refusal,
    Region,
)
from crosstie.backends.dtypes import ELEMENT_TYPES
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.backends.simulated.simulation import Point, Simulation

ASYNCHRONOUS = Capabilities(
    strided_copy=True, async_host_copy=True, events=True, pinned_memory=True, peer_copy=True, live_context=True
).with_types(ELEMENT_TYPES)
_POISON = 0xFF


class SimulatedDevice(Device):
    """It computes as `reference` does. Devices of one simulation and one `api` are peers."""

    def __init__(
        self,
        simulation: Simulation,
        api: str = "simulated",
        capabilities: Capabilities = ASYNCHRONOUS,
        memory_bytes: int = 2**32,
    ) -> None:
        super().__init__(api, len(simulation.lines), DeviceInfo("a simulated device", memory_bytes, software=True))
        self.simulation, self.capabilities = simulation, capabilities
        self.calls: list[str] = []
        """The name of each call. One that blocks the host starts with "blocking"."""
        self._line, self._oracles = simulation.add_line(), ReferenceDevice()
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()

    @property
    def host_waits(self) -> int:
        return sum(call.startswith("blocking") for call in self.calls)

    def fail(self, reason: str = "it was told to fail") -> None:
        """Lose the device once the work queued so far has run."""
        self.enqueue("fail", lambda: setattr(self._line, "fault", f"{self.name} was lost: {reason}"))

    def enqueue(self, call: str, *tasks: Callable[[], object], after: Point | None = None) -> None:
        self._check_alive()
        self.calls.append(call)
        self._line.tasks.extend((task, after) for task in tasks)
        self.simulation.drift()

    def _check_alive(self) -> None:
        if self._line.fault:
            raise DeviceLost(self._line.fault)

    def _require(self, allowed: bool, what: str) -> None:
        if not allowed:
            raise DeviceError(f"the contract was broken: {self.name} was given {what}")

    def _check_queued(self, memory: Bytes) -> None:
        self._require(self.capabilities.async_host_copy, "a queued copy, which it does not declare")
        pinned_by = self.simulation.pinners.get(id(memory if memory.base is None else memory.base))
        self._require(pinned_by == self.backend, "a queued copy of memory that its API has not pinned")

    def is_peer(self, other: Device) -> bool:
        return isinstance(other, SimulatedDevice) and (other.simulation, other.backend) == (
            self.simulation,
            self.backend,
        )

    def free_memory(self) -> int:
        return self.info.memory_bytes - sum(buffer.nbytes for buffer in self._buffers)

    def allocate(self, nbytes: int) -> Buffer:
        self._check_alive()
        if nbytes > self.free_memory():
            raise OutOfMemory(f"{self.name} cannot allocate {nbytes:,} bytes: {self.free_memory():,} are free")
        buffer = Buffer(nbytes, np.full(nbytes, _POISON, np.uint8))
        self._buffers.add(buffer)
        return buffer

    def pinned(self, nbytes: int) -> Bytes:
        block = np.full(nbytes, _POISON, np.uint8)
        self.simulation.pinners[id(block)] = self.backend
        weakref.finalize(block, self.simulation.pinners.pop, id(block))
        return block

    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        if blocking:
            # The source is free on return, but the bytes may still be on their way.
            self.enqueue("blocking upload", functools.partial(np.copyto, target.host, source.copy()))
        else:
            self._check_queued(source)
            self.enqueue("upload", functools.partial(np.copyto, target.host, source))

    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        if not blocking:
            self._check_queued(target)
        self.enqueue("blocking download" if blocking else "download", functools.partial(np.copyto, target, source.host))
        if blocking:
            self.simulation.run_to(self._line.end())

    def copy(self, source: Region, target: Region) -> None:
        own = source.buffer in self._buffers
        self._require(own or self.capabilities.peer_copy, "a peer copy, which it does not declare")
        self.enqueue("copy" if own else "peer copy", functools.partial(np.copyto, target.host, source.host))

    def record(self) -> Event:
        self._require(self.capabilities.events, "an event to record, which it does not declare")
        self.enqueue("record")
        return _Event(self, self._line.end())

    def wait(self, event: Event) -> None:
        self._require(isinstance(event, _Event) and self.is_peer(event.device), "an event of another API")
        assert isinstance(event, _Event)
        self.enqueue("wait", lambda: None, after=event.point)

    def synchronize(self) -> None:
        _Event(self, self._line.end()).synchronize()

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        return self._oracles.kernels(node)

    def compile(self, partition: Partition) -> Executable:
        self._check_alive()
        return _Launch(self, [self._oracles.bind(node, partition) for node in partition.nodes])


class _Event(Event):
    def __init__(self, device: SimulatedDevice, point: Point) -> None:
        self.device, self.point = device, point

    def synchronize(self) -> None:
        self.device.enqueue("blocking wait")
        self.device.simulation.run_to(self.point)


class _Launch(Executable):
    def __init__(self, device: SimulatedDevice, kernels: Sequence[Callable[[], object]]) -> None:
        self._device, self._kernels = device, kernels

    def launch(self) -> None:
        self._device.enqueue("launch", *self._kernels)
