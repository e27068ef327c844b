"""What the host knows of each device's queue: who may call it, how far it has come, and what a failure spoils."""

import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from crosstie.core.contract.device import Device, Event
from crosstie.core.errors import DeviceError, OutOfMemory
from crosstie.core.graph import Storage

_serials = itertools.count()


class Writes:
    """The state that one program writes."""

    def __init__(self, storages: Sequence[Storage]) -> None:
        self._storages = [weakref.ref(storage) for storage in storages]

    def spoil(self, reason: str) -> None:
        for storage in filter(None, (reference() for reference in self._storages)):
            storage.damage = storage.damage or reason


class Queue:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.serial = next(_serials)
        """Locks are taken in this order."""
        self.marked = self.passed = 0
        """How many points have been marked, and how many of them the host knows to have passed."""
        self.unconfirmed: dict[Writes, int] = {}
        """Writes that are safely done once the point of this number has passed."""
        self.doubts: dict[int, tuple[int, str]] = {}
        """For each fault, by the last point that had passed: the last point marked, and the message."""

    def reach(self, point: int) -> None:
        self.passed = max(self.passed, point)
        self.unconfirmed = {writes: last for writes, last in self.unconfirmed.items() if last > self.passed}

    def drained(self) -> None:
        self.marked += 1
        self.reach(self.marked)

    def fail(self, error: BaseException) -> None:
        """A fault in queued work may belong to any step that was not yet seen to finish."""
        if isinstance(error, DeviceError) and not isinstance(error, OutOfMemory):
            for writes in self.unconfirmed:
                writes.spoil(f"a step that was writing it failed ({error})")
            self.doubts[self.passed] = self.marked, str(error)


_queues: weakref.WeakKeyDictionary[Device, Queue] = weakref.WeakKeyDictionary()


def queue_of(device: Device) -> Queue:
    return _queues.get(device) or _queues.setdefault(device, Queue())


@contextmanager
def calling(device: Device) -> Iterator[Queue]:
    """Be the one thread that calls the device."""
    queue = queue_of(device)
    with queue.lock:
        try:
            yield queue
        except DeviceError as error:
            queue.fail(error)
            raise


@dataclass(slots=True)
class Fence:
    """A point in a queue. Waiting is free once the host has waited for it, or for a later one."""

    device: Device
    queue: Queue
    number: int = 0
    event: Event | None = None

    def mark(self, with_event: bool) -> None:
        self.event = self.device.record() if with_event else None
        self.number = self.queue.marked = self.queue.marked + 1

    @property
    def passed(self) -> bool:
        return self.queue.passed >= self.number

    @property
    def fault(self) -> str | None:
        """A device reports a fault once, maybe to another caller, and may then let this point pass."""
        doubts = self.queue.doubts.items()
        return next((message for passed, (marked, message) in doubts if passed < self.number <= marked), None)

    def wait(self) -> None:
        if not self.passed:
            (self.event or self.device).synchronize()
            self.queue.reach(self.number)
