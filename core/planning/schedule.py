"""Cuts a routed graph into splits, and orders the copies between them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from crosstie.core.device import Device
from crosstie.core.graph import Graph, Node, Role, Storage


@dataclass(frozen=True, eq=False)
class Split:
    """Consecutive nodes on one device."""

    device: Device
    nodes: tuple[Node, ...]
    live_in: frozenset[Storage]
    live_out: frozenset[Storage]


@dataclass(frozen=True)
class Transfer:
    """A storage's bytes move. None is the host."""

    storage: Storage
    source: Device | None
    target: Device | None


Step = Split | Transfer


def _splits(graph: Graph) -> list[Split]:
    splits = []
    needed = {view.storage for view in graph.outputs}
    groups = [(device, tuple(nodes)) for device, nodes in itertools.groupby(graph.nodes, lambda node: node.device)]
    for device, nodes in reversed(groups):
        assert device is not None
        live_in: set[Storage] = set()
        written: set[Storage] = set()
        for node in nodes:
            live_in.update(storage for storage in node.needs() if storage not in written)
            written.update(view.storage for view in node.outputs)
        live_out = {storage for storage in written if storage in needed or storage.role is Role.STATE}
        splits.append((device, nodes, live_in, live_out, written))
        needed |= live_in
    result, started = [], set[Storage]()
    for device, nodes, live_in, live_out, written in reversed(splits):
        # A temporary that is filled piece by piece has nothing to bring into the split that starts it.
        live_in = {storage for storage in live_in if storage.role is not Role.TEMPORARY or storage in started}
        result.append(Split(device, nodes, frozenset(live_in), frozenset(live_out)))
        started |= written
    return result


def schedule(graph: Graph, first: Device) -> tuple[tuple[Step, ...], tuple[Device, ...]]:
    """The steps, and the device on which each output ends up."""
    steps: list[Step] = []
    holders: dict[Storage, list[Device | None]] = {}

    def bring(storage: Storage, device: Device) -> None:
        current = holders.setdefault(storage, [storage.home])
        if storage.role is not Role.CONSTANT and device not in current:
            steps.append(Transfer(storage, current[0], device))
            current.append(device)

    for split in _splits(graph):
        for storage in sorted(split.live_in, key=lambda storage: storage.serial):
            bring(storage, split.device)
        steps.append(split)
        holders.update((storage, [split.device]) for storage in split.live_out)
    for storage in list(holders):
        if storage.home:
            bring(storage, storage.home)
    return tuple(steps), tuple(holders.get(view.storage, [first])[0] or first for view in graph.outputs)


def lifetimes(steps: Sequence[Step], graph: Graph) -> dict[Device, dict[Storage, tuple[int, int]]]:
    """For each device, the first and last moment of each storage that needs room in its arenas."""
    spans: dict[Device, dict[Storage, tuple[int, int]]] = defaultdict(dict)
    outputs = {view.storage for view in graph.outputs}
    end = len(steps) + len(graph.nodes)

    def touch(device: Device | None, storage: Storage, first: int, last: int) -> None:
        if device and storage.role is not Role.CONSTANT and storage.home is not device:
            earliest, latest = spans[device].get(storage, (first, last))
            spans[device][storage] = (min(earliest, first), end if storage in outputs else max(latest, last))

    now = 0
    for step in steps:
        if isinstance(step, Transfer):
            touch(step.source, step.storage, now, now)
            touch(step.target, step.storage, now, now)
            now += 1
            continue
        for storage in sorted(step.live_in | step.live_out, key=lambda storage: storage.serial):
            touch(step.device, storage, now, now + len(step.nodes) - 1)
        for node in step.nodes:
            for view in () if step.device.compiles_graphs else node.views:
                touch(step.device, view.storage, now, now)
            now += 1
    return spans
