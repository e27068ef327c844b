"""What the host knows of each device's queue: who may call it, how far it has come, and what a failure spoils."""

import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from crosstie.core.contract.device import Device, Event
from crosstie.core.errors import DeviceError, DeviceUnavailable, OutOfMemory
from crosstie.core.forks import Guarded

T = TypeVar("T")
Writes = tuple["weakref.ref[Any]", ...]
"""The allocations that a step writes."""

_MAX_UNCONFIRMED = 1024
_serials = itertools.count()


def spoil(writes: Writes, reason: str) -> None:
    for storage in filter(None, (reference() for reference in writes)):
        storage.damage = storage.damage or reason


@dataclass
class _Inherited:
    """Takes the place of the lock of a device that a forked child cannot use."""

    name: str

    def __enter__(self) -> None:
        raise DeviceUnavailable(
            f"{self.name} was opened before this process was forked, and its driver does not survive that; "
            'start processes with multiprocessing.get_context("spawn")'
        )

    def __exit__(self, *error: object) -> None:
        pass


class Queue(Guarded):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self._name, self._survives_fork = device.name, device.survives_fork
        self.serial = next(_serials)
        """Locks are taken in this order."""
        self.marked = self.passed = 0
        """How many points have been marked, and how many of them the host knows to have passed."""
        self.unconfirmed: dict[Writes, int] = {}
        """Writes that are safely done once the point of this number has passed."""
        self.writing: Writes = ()
        """Those of the step that is being issued."""
        self.doubts: dict[int, tuple[int, str]] = {}
        """For each fault, by the last point that had passed: the last point marked, and the message."""
        if not device.survives_fork and device.opened_by != os.getpid():
            self.forked()

    def forked(self) -> None:
        super().forked()
        spoil(self.writing, "another thread was writing it when this process was forked")
        if not self._survives_fork:
            self.lock = _Inherited(self._name)

    def expect(self, writes: Writes) -> None:
        """Note writes that are about to be queued."""
        self.unconfirmed[writes] = self.marked + 1
        if len(self.unconfirmed) % _MAX_UNCONFIRMED == 0:
            alive = (each for each in self.unconfirmed if any(reference() for reference in each))
            self.unconfirmed = {each: self.unconfirmed[each] for each in alive}

    def reach(self, point: int) -> None:
        self.passed = max(self.passed, point)
        self.unconfirmed = {writes: last for writes, last in self.unconfirmed.items() if last > self.passed}

    def drained(self) -> None:
        self.marked += 1
        self.reach(self.marked)

    def fail(self, error: DeviceError) -> None:
        """A fault in queued work may belong to any step that was not yet seen to finish."""
        if not isinstance(error, OutOfMemory):
            for writes in self.unconfirmed:
                spoil(writes, f"a step that was writing it failed ({error})")
            self.doubts[self.passed] = self.marked, str(error)


_queues: weakref.WeakKeyDictionary[Device, Queue] = weakref.WeakKeyDictionary()


def queue_of(device: Device) -> Queue:
    return _queues.get(device) or _queues.setdefault(device, Queue(device))


def holding(queues: Sequence[Queue], work: Callable[..., T], *args: Any) -> T:
    """Do work as the one thread that calls these devices. The queues are in the order of their serials."""
    if not queues:
        return work(*args)
    with queues[0].lock:
        try:
            return work(*args) if len(queues) == 1 else holding(queues[1:], work, *args)
        except DeviceError as error:
            queues[0].fail(error)
            raise


def call_device(device: Device, work: Callable[..., T], *args: Any) -> T:
    """The same for one device. It is no context manager, since Ctrl-C could stop one between its lock and its block."""
    return holding([queue_of(device)], work, *args)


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
