"""Shows a schedule free of races, from its steps and the memory layout alone. It shares no reasoning with the planner.

It unrolls two consecutive steps, in two ways: with the same pinned slots, and with other slots while the first step is
still running. The actors are the host and each device's queue. After each step the caller may free or overwrite any of
a device's memory through that device's own queue. Two accesses that share a byte, one of them a write, must be ordered.
It also follows every value, so that a read finds the latest version of the storage that it expects.

It cannot see a kernel that strays outside its views, a driver that breaks the contract, or arrays that share memory
through DLPack. It takes every access to cover its whole storage, and does not look inside a whole-graph compiler.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from crosstie.core.contract.device import Device
from crosstie.core.graph import Role, Storage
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

Memory = Mapping[Device, Layout]


class _Range(NamedTuple):
    space: Hashable
    start: int
    end: int

    def meets(self, other: "_Range") -> bool:
        return self.start < other.end and other.start < self.end


class _Access(NamedTuple):
    action: int
    range: _Range
    writes: bool


def _range(memory: Memory, device: Device, storage: Storage) -> _Range:
    slot = memory[device].slots.get(storage) if device in memory else None
    if slot is None:
        return _Range((device, storage), 0, storage.nbytes)
    return _Range((device, slot.arena), slot.offset, slot.offset + storage.nbytes)


def _kernels(split: Split) -> Iterator[tuple[Iterable[Storage], Iterable[Storage]]]:
    """What each kernel of a split reads and writes."""
    if split.device.compiles_graphs:
        yield split.live_in, split.live_out
    else:
        yield from ((list(node.needs()), [view.storage for view in node.outputs]) for node in split.nodes)


class _History:
    """Actions, each with the set of those that surely end before it starts, as bits of an integer."""

    def __init__(self, schedule: Schedule, memory: Memory) -> None:
        self._memory = memory
        self._labels: list[object] = []
        self._before: list[int] = []
        self._past: dict[Device | None, int] = defaultdict(int)
        self._points: dict[tuple[int, Record], int] = {}
        self._launches: dict[int, int] = defaultdict(int)
        self._accesses: dict[Hashable, dict[Device | None, list[_Access]]] = defaultdict(lambda: defaultdict(list))
        peer_copies = [step for step in schedule.steps if isinstance(step, PeerCopy)]
        self._lent = [(step.source, _range(memory, step.source, step.storage)) for step in peer_copies]
        self.faults: list[str] = []

    def _act(self, actor: Device | None, label: object, reads: Iterable[_Range], writes: Iterable[_Range]) -> int:
        action = len(self._before)
        self._labels.append(label)
        self._before.append(self._past[actor] | self._past[None])
        self._past[actor] = self._before[action] | 1 << action
        if actor and actor.synchronous:
            self._past[None] = self._past[actor]
        for ranges, writing in ((reads, False), (writes, True)):
            for each in ranges:
                self._accesses[each.space][actor].append(_Access(action, each, writing))
        return action

    def caller_writes(self) -> None:
        for device, lent in self._lent:
            self._act(device, f"what the caller queues on {device}", [], [lent])

    def run(self, steps: Sequence[Step], turn: int, slots: int) -> None:
        def host(staging: Staging) -> _Range:
            return _Range((staging, slots if staging.pinned_by else turn), 0, staging.storage.nbytes)

        for step in steps:
            match step:
                case Split(device):
                    # Only a peer can race with a kernel, so only memory that peers read needs listing.
                    shared = any(owner is device for owner, _ in self._lent)
                    written = {each for _, writes in _kernels(step) for each in writes} if shared else ()
                    ranges = [_range(self._memory, device, storage) for storage in written]
                    self._launches[turn] |= 1 << self._act(device, f"a launch on {device}", [], ranges)
                case Upload(device, staging, blocking):
                    if blocking:
                        self._act(None, step, [host(staging)], [])
                    target = _range(self._memory, device, staging.storage)
                    self._act(device, step, [] if blocking else [host(staging)], [target])
                case Download(device, staging, blocking):
                    self._act(device, step, [_range(self._memory, device, staging.storage)], [host(staging)])
                    self._past[None] |= self._past[device] if blocking else 0
                case PeerCopy(device, storage, source):
                    ends = [_range(self._memory, each, storage) for each in (source, device)]
                    self._act(device, step, ends[:1], ends[1:])
                case Stage(target, source):
                    self._act(None, step, [host(source)] if source else [], [host(target)])
                case Collect(sources):
                    self._act(None, step, map(host, sources), [])
                    if self._launches[turn] & ~self._past[None]:
                        self.faults.append("the host reports the step as done while a launch may still be running")
                case Record(device):
                    self._points[turn, step] = self._past[device] | self._past[None]
                case Wait(actor, point) if (turn, point) in self._points:
                    self._past[actor] |= self._points[turn, point]
                case Wait():
                    self.faults.append(f"{step} before its event is recorded")

    def races(self) -> Iterator[str]:
        for by_actor in self._accesses.values():
            for ones, others in itertools.combinations(by_actor.values(), 2):
                for a, b in itertools.product(ones, others):
                    first, second = sorted((a.action, b.action))
                    if (a.writes or b.writes) and a.range.meets(b.range) and not self._before[second] >> first & 1:
                        yield f"nothing orders [{self._labels[first]}] and [{self._labels[second]}]"


class _Contents:
    """Which version of which storage each piece of memory holds, were the steps to run one by one."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._latest: dict[Storage, int] = defaultdict(int)
        self._versions: dict[tuple[Device, Storage], int] = {}
        self._occupants: dict[Hashable, list[tuple[int, int, Storage]]] = defaultdict(list)
        """For each space, who was last put in which of its bytes, in order. They do not overlap."""
        self._staged: dict[Staging, int | None] = {}
        self._windows: dict[int, Storage] = {}
        self.faults: list[str] = []

    def _put(self, device: Device, storage: Storage, version: int | None) -> None:
        if (device, storage) not in self._versions and storage.nbytes:
            space, start, end = _range(self._memory, device, storage)
            occupants = self._occupants[space]
            first = last = bisect.bisect_left(occupants, (end,))
            while first and occupants[first - 1][1] > start:
                first -= 1
                self._versions.pop((device, occupants[first][2]), None)
            occupants[first:last] = [(start, end, storage)]
        if version is None:
            self._versions.pop((device, storage), None)
        else:
            self._versions[device, storage] = version

    def _version(self, device: Device, storage: Storage) -> int | None:
        return self._versions.get((device, storage), 0 if storage.home is device else None)

    def _expect(self, storage: Storage, version: int | None, reader: object) -> None:
        if storage.nbytes and version != self._latest[storage]:
            self.faults.append(f"{reader} reads {storage}, which is {'not there' if version is None else 'stale'}")

    def _launch(self, split: Split) -> None:
        device = split.device
        for reads, writes in _kernels(split):
            for storage in writes:
                if storage not in reads:
                    self._put(device, storage, self._latest[storage])
            for storage in reads:
                if storage.streamed and storage not in self._windows.values():
                    self.faults.append(f"{device} reads the weight {storage}, which is not in its window")
                elif storage.role is not Role.CONSTANT and (
                    storage.role is not Role.TEMPORARY or self._latest[storage]
                ):
                    self._expect(storage, self._version(device, storage), device)
            for storage in writes:
                self._latest[storage] += 1
                self._put(device, storage, self._latest[storage])

    def follow(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Split():
                    self._launch(step)
                case Stage(target, source):
                    self._staged[target] = self._staged.get(source) if source else 0
                case Upload(device, staging):
                    self._put(device, staging.storage, self._staged.get(staging))
                case Download(device, staging):
                    self._staged[staging] = self._version(device, staging.storage)
                case PeerCopy(device, storage, peer):
                    self._put(device, storage, self._version(peer, storage))
                case StreamIn(_, storage, window):
                    self._windows[window] = storage
                case Collect(sources):
                    for staging in sources:
                        self._expect(staging.storage, self._staged.get(staging), "the caller")
        for storage in list(self._latest):
            if storage.home:
                self._expect(storage, self._version(storage.home, storage), "the next step")


def find_races(schedule: Schedule, memory: Memory) -> list[str]:
    """What is wrong with the order of the steps. An empty list shows it safe."""
    recycled, overlapped = _History(schedule, memory), _History(schedule, memory)
    for history, turns in (
        (recycled, [(schedule.issue, 0), (schedule.finish + schedule.recycle, 0), (schedule.issue, 1)]),
        (overlapped, [(schedule.issue, 0), (schedule.issue, 1), (schedule.finish, 1), (schedule.finish, 0)]),
    ):
        for steps, turn in turns:
            if steps is schedule.issue:
                history.caller_writes()
            history.run(steps, turn, slots=turn if history is overlapped else 0)
        history.caller_writes()
    return list(dict.fromkeys(fault for each in (recycled, overlapped) for fault in (*each.faults, *each.races())))


def find_lost_values(schedule: Schedule, memory: Memory) -> list[str]:
    """The reads that would not find their value, because a copy is missing or two live storages share bytes."""
    contents = _Contents(memory)
    contents.follow(schedule.steps)
    return contents.faults
