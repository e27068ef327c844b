"""Adds to a step's launches and copies the waits that they need, and no others.

Each actor, a device's queue or the host, has a vector clock: the last step of every queue that it knows to be done.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from crosstie.core.contract.device import Device
from crosstie.core.graph import Storage
from crosstie.core.planning.memory import Layout
from crosstie.core.planning.steps import (
    Collect,
    Download,
    PeerCopy,
    Record,
    Schedule,
    Split,
    Stage,
    Staging,
    Step,
    StreamIn,
    Upload,
    Wait,
)
from crosstie.core.planning.support import Links

_Clock = dict[Device, int]
_Queued = Split | Upload | Download | PeerCopy | StreamIn


class _Timeline:
    def __init__(self, memory: Mapping[Device, Layout], links: Links) -> None:
        self._memory, self._links = memory, links
        self.steps: list[Step | None] = []
        self._points: dict[int, Record] = {}
        self._clocks: dict[Device | None, _Clock] = defaultdict(dict)
        self._queued: dict[int, tuple[Device, _Clock]] = {}
        self._writer: dict[tuple[Device, Storage] | Staging, int] = {}
        self._lent: dict[Device, list[tuple[Storage, int]]] = defaultdict(list)
        """For each device, the storages of its memory that peers read, and the steps that read them."""
        self._starts: dict[Device, int] = {}
        self._launches: list[int] = []
        self._slot_users: list[tuple[Staging, int]] = []
        self._heard_from: dict[Staging, list[Device]] = {}
        """The queues that a slot's writer has heard from in this step, and so knows to be done with the last step."""

    def _learn(self, actor: Device | None, clock: _Clock) -> None:
        own = self._clocks[actor]
        own.update({device: place for device, place in clock.items() if place > own.get(device, -1)})

    def _last_copy_from(self, place: int) -> int:
        """The end of the run of copies that follows a step in its queue. One event there serves them all."""
        device = self._queued[place][0]
        for later in range(place + 1, len(self.steps)):
            if later in self._queued and self._queued[later][0] is device:
                if isinstance(self.steps[later], Split):
                    break
                place = later
        return place

    def need(self, actor: Device | None, places: Sequence[int]) -> None:
        """Make the actor wait for these steps, unless it knows that they are done."""
        unknown = [place for place in places if not self._knows(actor, place)]
        # A queue is in order, so only the last step of each matters.
        latest = {self._queued[place][0]: place for place in sorted(unknown)}
        ends = sorted(map(self._last_copy_from, latest.values()))
        for end in list(ends):
            others = [self._queued[other][1] for other in ends if other != end]
            if all(any(clock.get(device, -1) >= place for clock in others) for device, place in latest.items()):
                ends.remove(end)
        for end in ends:
            device, clock = self._queued[end]
            waiter = actor if actor and self._links.shares_events(actor, device) else None
            point = self._points.setdefault(end, Record(device, self._links.capabilities(device).events))
            self.steps.append(Wait(waiter, point))
            self._learn(waiter, clock)

    def _knows(self, actor: Device | None, place: int) -> bool:
        device = self._queued[place][0]
        return any(self._clocks[each].get(device, -1) >= place for each in (actor, None))

    def _writers(self, keys: Iterable[tuple[Device, Storage] | Staging]) -> list[int]:
        return [self._writer[key] for key in keys if key in self._writer]

    def _share_bytes(self, device: Device, first: Storage, second: Storage) -> bool:
        slots = self._memory[device].slots if device in self._memory else {}
        if first not in slots or second not in slots:
            return first is second
        a, b = slots[first], slots[second]
        return a.arena == b.arena and a.offset < b.offset + second.nbytes and b.offset < a.offset + first.nbytes

    def _borrowers(self, device: Device, written: Sequence[Storage]) -> list[int]:
        lent = self._lent[device]
        return [place for storage, place in lent if any(self._share_bytes(device, storage, each) for each in written)]

    def _append(self, device: Device, step: Step | None) -> int:
        place = len(self.steps)
        self.steps.append(step)
        self._learn(device, {**self._clocks[None], device: place})
        self._queued[place] = device, dict(self._clocks[device])
        return place

    def open(self, device: Device) -> None:
        """Give a queue a place that stands for all that it was given before this step."""
        self._starts[device] = self._append(device, None)

    def _queue(self, step: _Queued, after: list[int], written: Sequence[Storage]) -> int:
        device = step.device
        self.need(device, after + self._borrowers(device, written))
        place = self._append(device, step)
        self._writer.update({(device, storage): place for storage in written})
        if device.synchronous or (isinstance(step, Download) and step.blocking):
            self._learn(None, self._clocks[device])
        return place

    def add(self, step: Step) -> None:
        match step:
            case Split():
                written = [view.storage for node in step.nodes for view in node.outputs]
                self._launches.append(
                    self._queue(step, [], [*step.live_out] if step.device.compiles_graphs else written)
                )
            case Upload(_, staging, blocking):
                if blocking:
                    self.need(None, self._writers([staging]))
                place = self._queue(step, self._writers([staging]), [staging.storage])
                self._slot_users += [] if blocking else [(staging, place)]
            case Download(device, staging):
                self._writer[staging] = self._queue(step, [], [])
                self._heard_from[staging] = list(self._clocks[device])
            case PeerCopy(_, storage, source):
                # State may still be in use by work queued before this step, so the copy follows a point in that queue.
                after = self._writers([(source, storage)]) or [self._starts[source]]
                self._lent[source].append((storage, self._queue(step, after, [storage])))
            case StreamIn():
                self._queue(step, [], [])
            case Stage(target, source):
                self.need(None, self._writers([source] if source else []))
                self._heard_from[target] = list(self._clocks[None])
                self.steps.append(step)
            case Collect(sources):
                self.need(None, self._writers(sources) + self._launches)
                self.steps.append(step)

    def settle(self) -> None:
        """Afterwards each device's own queue guards its memory, whatever the caller does with it next."""
        for device, lent in self._lent.items():
            self.need(device, [place for _, place in lent])

    def free_slots(self) -> None:
        """Wait for the uploads that the next step would not wait for before it fills their slots."""

        def covered(staging: Staging, place: int) -> bool:
            device = self._queued[place][0]
            return any(self._clocks[each].get(device, -1) >= place for each in self._heard_from[staging])

        self.need(None, [place for staging, place in self._slot_users if not covered(staging, place)])

    def between(self, start: int, end: int) -> tuple[Step, ...]:
        return tuple(
            step for place in range(start, end) for step in (self.steps[place], self._points.get(place)) if step
        )


def add_waits(steps: Sequence[Step], memory: Mapping[Device, Layout], links: Links) -> Schedule:
    timeline = _Timeline(memory, links)
    for device in dict.fromkeys(step.source for step in steps if isinstance(step, PeerCopy)):
        timeline.open(device)
    for step in steps:
        if not isinstance(step, Collect):
            timeline.add(step)
    timeline.settle()
    issued = len(timeline.steps)
    if steps and isinstance(steps[-1], Collect):
        timeline.add(steps[-1])
    finished = len(timeline.steps)
    timeline.free_slots()
    ends = (0, issued, finished, len(timeline.steps))
    return Schedule(*(timeline.between(start, end) for start, end in itertools.pairwise(ends)))
