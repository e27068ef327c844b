"""A device on a Ray worker. Calls gather here, and travel together when an event is recorded."""

import itertools
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import crosstie as ct
from crosstie.core.contract.capabilities import Refusal
from crosstie.core.contract.device import Buffer, Device, Event, Executable, Partition, Region
from crosstie.core.graph import Bytes, Constant, Node
from crosstie.plugins.remote import wire
from crosstie.plugins.remote.cluster import ClusterNode, as_error, connect

_MAX_GATHERED_CALLS = 1000
_MAX_GATHERED_BYTES = 2**25
_MAX_TRIPS_IN_FLIGHT = 16


class _RemoteBuffer(Buffer):
    def __init__(self, nbytes: int, handle: int) -> None:
        super().__init__(nbytes)
        self.handle = handle


def _place(region: Region) -> tuple[int, int, int]:
    assert isinstance(region.buffer, _RemoteBuffer)
    return region.buffer.handle, region.offset, region.nbytes


class _Line:
    """The calls on their way to one worker, which makes them in order."""

    def __init__(self, actor: Any, label: str) -> None:
        self.label, self.trips = label, 0
        self._actor, self._lost = actor, ""
        self._handles = itertools.count()
        # One thread may be planning, and so asking about kernels, while another runs a step.
        self._lock = threading.RLock()
        self._gathered: list[tuple[tuple[Any, ...], Bytes | None]] = []
        self._gathered_bytes = 0
        self._dropped: deque[int] = deque()
        self._in_flight: deque[tuple[int, Any, list[Bytes | None]]] = deque()

    def handle(self) -> int:
        return next(self._handles)

    def drop_with(self, owner: object, handle: int) -> None:
        weakref.finalize(owner, self._dropped.append, handle).atexit = False

    def queue(self, *call: Any, into: Bytes | None = None, nbytes: int = 0) -> None:
        with self._lock:
            if self._lost:
                raise ct.DeviceLost(self._lost)
            if len(self._gathered) >= _MAX_GATHERED_CALLS or self._gathered_bytes >= _MAX_GATHERED_BYTES:
                self.receive(self.send())
            self._gathered.append((call, into))
            self._gathered_bytes += nbytes

    def send(self) -> int:
        """Start a round trip with what has gathered, and give its number."""
        with self._lock:
            self.receive(self.trips - _MAX_TRIPS_IN_FLIGHT)
            drops = [("drop", self._dropped.popleft()) for _ in range(len(self._dropped))]
            gathered, self._gathered, self._gathered_bytes = self._gathered, [], 0
            reply = self._actor.run.remote([call for call, _ in gathered] + drops)
            self.trips += 1
            self._in_flight.append((self.trips, reply, [into for _, into in gathered]))
            return self.trips

    def receive(self, trip: int) -> Any:
        """Wait for the round trips up to this one, and give the answer to the last call."""
        import ray

        with self._lock:
            answer = None
            while self._in_flight and self._in_flight[0][0] <= trip and not self._lost:
                _, reply, targets = self._in_flight[0]
                try:
                    answers = ray.get(reply)
                except ray.exceptions.RayError as failure:
                    self._in_flight.popleft()
                    error = as_error(failure, self.label)
                    self._lost = str(error) if isinstance(error, ct.DeviceLost) else ""
                    raise error from None
                self._in_flight.popleft()
                for target, answer in zip(targets, answers, strict=False):
                    if target is not None:
                        target[:] = answer
            if self._lost:
                raise ct.DeviceLost(self._lost)
            return answer

    def ask(self, *call: Any, into: Bytes | None = None) -> Any:
        with self._lock:
            self.queue(*call, into=into)
            return self.receive(self.send())

    def ask_for_memory(self, *call: Any) -> Any:
        """What was dropped goes first, because its memory may be what this call needs."""
        if self._dropped:
            self.send()
        return self.ask(*call)


class _Trip(Event):
    def __init__(self, line: _Line, number: int) -> None:
        self._line, self._number = line, number

    def synchronize(self) -> None:
        self._line.receive(self._number)


class _RemoteExecutable(Executable):
    def __init__(self, line: _Line, handle: int, partition: Partition) -> None:
        self._line, self._handle, self._partition = line, handle, partition
        line.drop_with(self, handle)

    def launch(self) -> None:
        self._line.queue("launch", self._handle)

    def profile(self) -> Sequence[float] | None:
        seconds: Sequence[float] | None = self._line.ask("profile", self._handle)
        return seconds


class RemoteDevice(Device):
    survives_fork = False

    def __init__(self, index: int, line: _Line, introduction: Any, node: ClusterNode) -> None:
        description = f"{introduction.name} on {node.label.partition('/')[0]}: {introduction.info.description}"
        super().__init__("ray", index, replace(introduction.info, description=description))
        line.label = f"{self.name} ({introduction.name} on {node.label})"
        self._line, self.process = line, introduction.process
        self.rules = pickle.loads(introduction.rules)
        self.capabilities = replace(
            introduction.capabilities, async_host_copy=True, events=True, pinned_memory=True, peer_copy=False
        )

    @property
    def round_trips(self) -> int:
        return self._line.trips

    def _buffer(self, nbytes: int, handle: int) -> Buffer:
        buffer = _RemoteBuffer(nbytes, handle)
        self._line.drop_with(buffer, handle)
        return buffer

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        try:
            packed = wire.pack(node)
        except (pickle.PicklingError, AttributeError) as error:
            return Refusal(f"the op cannot be sent to a worker: {error}")
        answer: Sequence[str] | Refusal = self._line.ask("kernels", packed)
        return answer

    def layout(self, node: Node, index: int) -> str:
        return str(self._line.ask("layout", wire.pack(node), index))

    def allocate(self, nbytes: int) -> Buffer:
        self._line.ask_for_memory("allocate", handle := self._line.handle(), nbytes)
        return self._buffer(nbytes, handle)

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        handle = self._line.handle()
        nbytes = self._line.ask_for_memory("prepare", handle, constant.shape, constant.dtype, constant.load(), layout)
        return self._buffer(nbytes, handle)

    def compile(self, partition: Partition) -> Executable:
        places = {storage: _place(region) for storage, region in partition.regions.items()}
        packed = wire.pack((partition.nodes, places, partition.live_in, partition.live_out))
        self._line.ask("compile", handle := self._line.handle(), packed)
        return _RemoteExecutable(self._line, handle, partition)

    def upload(self, source: Bytes, target: Region, *, blocking: bool = True) -> None:
        self._line.queue("upload", source.copy(), _place(target), nbytes=source.size)

    def download(self, source: Region, target: Bytes, *, blocking: bool = True) -> None:
        (self._line.ask if blocking else self._line.queue)("download", _place(source), into=target)

    def copy(self, source: Region, target: Region) -> None:
        self._line.queue("copy", _place(source), _place(target))

    def record(self) -> Event:
        self._line.queue("synchronize")
        return _Trip(self._line, self._line.send())

    def free_memory(self) -> int:
        return int(self._line.ask_for_memory("free_memory"))


class RemoteGraphDevice(RemoteDevice):
    compiles_graphs = True


def open_devices(address: str, names: Sequence[str]) -> list[Device]:
    """On each node, the devices of these names that it has, or else its default device."""
    nodes = connect(address)
    import ray

    from crosstie.plugins.remote.worker import Worker

    actor: Any = ray.remote(Worker)
    asked: Sequence[str | None] = names or (None,)
    wanted = [(node, name) for node in nodes for name in asked]
    lines = [_Line(actor.options(**node.placement).remote(), node.label) for node, _ in wanted]
    devices: list[Device] = []
    reasons = []
    for line, (node, name) in zip(lines, wanted, strict=True):
        try:
            introduction = line.ask("open", name)
        except ct.Error as error:
            reasons.append(str(error))
        else:
            kind = RemoteGraphDevice if introduction.compiles_graphs else RemoteDevice
            devices.append(kind(len(devices), line, introduction, node))
    if not devices:
        raise ct.DeviceUnavailable("; ".join(reasons))
    return devices
