"""Cuts a routed graph into splits, and puts the copies between them. `waits` then makes the order safe."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from crosstie.core.contract.device import Device
from crosstie.core.graph import Graph, Node, Role, Storage
from crosstie.core.graph.dtypes import DType
from crosstie.core.graph.loops import Loop
from crosstie.core.planning.steps import Collect, Download, PeerCopy, Split, Stage, Staging, Step, StreamIn, Upload
from crosstie.core.planning.support import Links

MAX_PINNED_BYTES = 2**26
"""A larger storage is copied from where it is, because each rotating slot would hold all of it."""
MAX_STREAMED_BYTES = 2**28


def _reinterprets(node: Node, written: Mapping[Storage, DType]) -> bool:
    """Inside a compiled graph, values are numbers. Only in memory can their bits be read as another type."""
    return bool(written) and any(written.get(view.storage, view.raw.dtype) is not view.raw.dtype for view in node.views)


def _runs(nodes: Iterable[Node], links: Links) -> Iterator[tuple[Device, tuple[Node, ...]]]:
    """Runs of nodes on one device, cut where their streamed weights would need too much room. A loop is alone."""
    for device, group in itertools.groupby(nodes, lambda node: node.device):
        assert device is not None
        run: list[Node] = []
        held, replays, types = 0, links.replays(device), dict[Storage, DType]()
        for node in group:
            nbytes = sum(view.storage.nbytes for view in node.inputs if view.storage.streamed)
            apart = run and (not replays or isinstance(node.op, Loop) or isinstance(run[-1].op, Loop))
            if apart or (held and nbytes and held + nbytes > MAX_STREAMED_BYTES) or _reinterprets(node, types):
                yield device, tuple(run)
                run, held, types = [], 0, {}
            if device.compiles_graphs:
                types.update((view.storage, view.raw.dtype) for view in node.outputs)
            run.append(node)
            held += nbytes
        yield device, tuple(run)


def cut(graph: Graph, links: Links) -> list[Split]:
    splits = []
    needed = {view.storage for view in graph.outputs}
    for device, nodes in reversed(list(_runs(graph.nodes, links))):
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
        result.append(Split(device, nodes, frozenset(live_in), frozenset(live_out), not links.replays(device)))
        started |= written
    return result


class _Mover:
    """Keeps a list of steps for each gap between splits, and knows who holds the latest version of each storage."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._departures: list[list[Step]] = [[]]
        self._arrivals: list[list[Step]] = [[]]
        self._written: dict[Storage, tuple[Device, int]] = {}
        self._holders: dict[Storage, set[Device]] = defaultdict(set)
        self._staged: dict[Storage, list[Staging]] = defaultdict(list)
        self._windows: dict[tuple[Any, ...], int] = {}

    def origin(self, storage: Storage) -> tuple[Device | None, int]:
        """The device that has the latest version, and the gap since which it has had it."""
        return self._written.get(storage, (storage.home, 0))

    def _queues(self, device: Device, storage: Storage) -> bool:
        return storage.nbytes <= MAX_PINNED_BYTES and self._links.queues_copies(device)

    def _can_queue(self, device: Device, staging: Staging) -> bool:
        pinned_by = staging.pinned_by
        return bool(pinned_by and self._queues(device, staging.storage) and self._links.peers(device, pinned_by))

    def download(self, storage: Storage, reader: Device | None = None) -> Staging:
        """It leaves as soon as it is written, so that one wait covers all that leaves a split."""
        source, gap = self.origin(storage)
        assert source is not None
        pinning = (device for device in (source, reader) if device and self._queues(device, storage))
        staging = Staging(storage, next(pinning, None))
        self._departures[gap].append(Download(source, staging, not self._can_queue(source, staging)))
        return staging

    def _stage(self, storage: Storage, device: Device) -> Staging:
        staged, queues = self._staged[storage], self._queues(device, storage)
        if not staged and self.origin(storage)[0]:
            staged.append(self.download(storage, device))
        for staging in staged:
            if not queues or self._can_queue(device, staging):
                return staging
        staging = Staging(storage, device if queues else None)
        self._arrivals[-1].append(Stage(staging, staged[0] if staged else None))
        staged.append(staging)
        return staging

    def bring(self, storages: Iterable[Storage], device: Device | None) -> None:
        """With no device, each goes to its home. The latest comes first: the wait for it covers the others."""
        for storage in sorted(storages, key=lambda storage: (-self.origin(storage)[1], storage.serial)):
            source, target = self.origin(storage)[0], device or storage.home
            if not storage.nbytes or target is None or target is source or target in self._holders[storage]:
                continue
            self._holders[storage].add(target)
            if source and self._links.copies_directly(source, target):
                self._arrivals[-1].append(PeerCopy(target, storage, source))
            else:
                staging = self._stage(storage, target)
                self._arrivals[-1].append(Upload(target, staging, not self._can_queue(target, staging)))

    def launch(self, split: Split) -> None:
        taken: Counter[tuple[Any, ...]] = Counter()
        for storage in sorted((each for each in split.live_in if each.streamed), key=lambda storage: storage.serial):
            assert storage.constant is not None
            kind = (split.device, storage.layout, storage.constant.shape, storage.constant.dtype)
            window = self._windows.setdefault((*kind, taken[kind]), len(self._windows))
            taken[kind] += 1
            blocking = not self._links.queues_copies(split.device)
            self._arrivals[-1].append(StreamIn(split.device, storage, window, blocking))
        self.bring((storage for storage in split.live_in if storage.role is not Role.CONSTANT), split.device)
        self._arrivals[-1].append(split)
        self._departures.append([])
        self._arrivals.append([])
        for storage in split.live_out:
            self._written[storage] = split.device, len(self._arrivals) - 1
            self._holders.pop(storage, None)
            self._staged.pop(storage, None)

    def steps(self) -> list[Step]:
        return [step for gap in zip(self._departures, self._arrivals, strict=True) for part in gap for step in part]


def order(splits: Sequence[Split], graph: Graph, links: Links, to_host: bool) -> list[Step]:
    """The launches and copies of one step. With `to_host` they end with the host reading the results."""
    mover = _Mover(links)
    for split in splits:
        mover.launch(split)
    mover.bring({storage for split in splits for storage in split.live_out if storage.home}, None)
    if not to_host:
        return mover.steps()
    results = [mover.download(view.storage) if view.size else Staging(view.storage, None) for view in graph.outputs]
    return [*mover.steps(), Collect(tuple(results))]


def lifetimes(steps: Sequence[Step], graph: Graph) -> dict[Device, dict[Storage, tuple[int, int]]]:
    """For each device, the first and last moment of each storage that needs room in its arenas."""
    spans: dict[Device, dict[Storage, tuple[int, int]]] = defaultdict(dict)
    outputs = {view.storage for view in graph.outputs}
    end = len(steps) + len(graph.nodes)

    def touch(device: Device, storage: Storage, first: int, last: int) -> None:
        if storage.role is not Role.CONSTANT and storage.home is not device:
            earliest, latest = spans[device].get(storage, (first, last))
            spans[device][storage] = (min(earliest, first), end if storage in outputs else max(latest, last))

    now = 0
    for step in steps:
        match step:
            case Upload(device, staging) | Download(device, staging):
                touch(device, staging.storage, now, now)
            case PeerCopy(device, storage, source):
                touch(device, storage, now, now)
                touch(source, storage, now, now)
            case Split(device, nodes):
                for storage in sorted(step.live_in | step.live_out, key=lambda storage: storage.serial):
                    touch(device, storage, now, now + len(nodes) - 1)
                for moment, node in enumerate(() if device.compiles_graphs else nodes, now):
                    for view in node.views:
                        touch(device, view.storage, moment, moment)
                now += len(nodes) - 1
        now += 1
    return spans
