"""Events, asynchronous copies, peers and replay. These run before any op is trusted, so none relies on an oracle."""

from typing import Any

import numpy as np

import crosstie as ct
from crosstie.conformance.errors import Declined, Unavailable
from crosstie.conformance.harness.catalogue import grid, promise
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.harness.launching import Loaded
from crosstie.conformance.harness.peers import peer_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import poisoned
from crosstie.core.contract.device import Device, Region
from crosstie.core.graph import Bytes

_ROUNDS = 6
_SLOW_BYTES = 2**22


def _busy(rig: Rig, device: Device | None = None) -> None:
    """Queue enough work that what follows it has not started when the host goes on."""
    device = device or rig.device
    size = min(_SLOW_BYTES, device.capabilities.max_allocation)
    here, there = (Region(device.allocate(size), 0, size) for _ in range(2))
    for _ in range(4):
        device.copy(here, there)
        device.copy(there, here)


def _pinned(rig: Rig, data: Bytes) -> Bytes:
    memory = rig.device.pinned(data.size)
    memory[:] = data
    return memory


@promise("pinned_memory", grid(size=4099), grid(size=[1, 2**22]))
def pinned_memory_holds_its_bytes(rig: Rig, size: int = 64) -> None:
    rig.needs("pinned_memory")
    data = [rig.bytes(size) for _ in range(3)]
    held = [_pinned(rig, each) for each in data]
    for each, memory in zip(data, held, strict=True):
        rig.expect_equal(rig.read(rig.filled(memory)), each, "bytes uploaded from pinned memory")
    rig.device.download(rig.filled(data[0]), held[1])
    rig.expect_equal(held[1], data[0], "bytes downloaded to pinned memory")


@promise("async_host_copy", grid(size=4099, offset=5), grid(size=[1, 64, 2**20], offset=[0, 256]))
def async_copies_keep_queue_order(rig: Rig, size: int = 256, offset: int = 0) -> None:
    """A blocking download ends each round, so this needs no event."""
    rig.needs("async_host_copy")
    cell = rig.filled(poisoned(size))
    for _ in range(_ROUNDS):
        data = [rig.bytes(size) for _ in range(3)]
        sources = [_pinned(rig, np.append(poisoned(offset), each))[offset:] for each in data]
        targets = [_pinned(rig, poisoned(offset + size))[offset:] for _ in data]
        _busy(rig)
        for source, target in zip(sources, targets, strict=True):
            rig.device.upload(source, cell, blocking=False)
            rig.device.download(cell, target, blocking=False)
        rig.expect_equal(rig.read(cell), data[-1], "the last of three queued uploads")
        for each, target in zip(data, targets, strict=True):
            rig.expect_equal(target, each, "a download queued between two uploads")


@promise("async_host_copy")
def synchronize_ends_queued_copies(rig: Rig) -> None:
    rig.needs("async_host_copy")
    for _ in range(_ROUNDS):
        data, target = rig.bytes(4096), _pinned(rig, poisoned(4096))
        cell = rig.filled(data)
        _busy(rig)
        rig.device.download(cell, target, blocking=False)
        rig.device.synchronize()
        found = target.copy()
        rig.read(cell)
        rig.expect_equal(found, data, "a queued download, once the device is idle")


def _needs_events(rig: Rig) -> None:
    """Events are seen through queued copies, so those are tried first, and take the blame for their own faults."""
    rig.needs("events", "async_host_copy")
    async_copies_keep_queue_order(rig)
    rig.needs("events")


@promise("events", grid(size=2**16), grid(size=[4, 2**22]))
def event_frees_the_source_of_an_upload(rig: Rig, size: int = 256) -> None:
    _needs_events(rig)
    cells, source = [rig.filled(poisoned(size)) for _ in range(_ROUNDS)], rig.device.pinned(size)
    for step, cell in enumerate(cells):
        _busy(rig)
        source[:] = step
        rig.device.upload(source, cell, blocking=False)
        rig.device.record().synchronize()
    source[:] = _ROUNDS
    for step, cell in enumerate(cells):
        rig.expect_equal(rig.read(cell), np.full(size, step), f"upload {step}, whose source changed after its event")


@promise("events", grid(size=2**16), grid(size=[4, 2**22]))
def event_completes_a_download(rig: Rig, size: int = 256) -> None:
    """All the events are recorded before any is waited for, and each is waited for twice."""
    _needs_events(rig)
    data = [rig.bytes(size) for _ in range(_ROUNDS)]
    cells, targets = [rig.filled(each) for each in data], [_pinned(rig, poisoned(size)) for _ in data]
    events, found = [], []
    for cell, target in zip(cells, targets, strict=True):
        _busy(rig)
        rig.device.download(cell, target, blocking=False)
        events.append(rig.device.record())
    for event, target in zip(events, targets, strict=True):
        event.synchronize()
        found.append(target.copy())
        event.synchronize()
    rig.read(cells[-1])
    for step, each in enumerate(data):
        rig.expect_equal(found[step], each, f"download {step}, after its event")


@promise("events")
def waiting_for_its_own_event_is_harmless(rig: Rig) -> None:
    rig.needs("events")
    data = rig.bytes(4096)
    source, target = rig.filled(data), rig.filled(poisoned(data.size))
    _busy(rig)
    rig.device.wait(rig.device.record())
    rig.device.copy(source, target)
    rig.device.record().synchronize()
    rig.expect_equal(rig.read(target), data, "a copy queued after the wait")


def _peer(rig: Rig) -> Device:
    peer = peer_of(rig.device)
    if peer is None:
        raise Unavailable("no peer of it is present")
    return peer


@promise("peer_copy", grid(size=4099, offset=3), grid(size=[1, 2**22], offset=[0, 256]))
def peer_copy_moves_its_region_alone(rig: Rig, size: int = 256, offset: int = 0) -> None:
    rig.needs("peer_copy")
    peer, data, wanted = _peer(rig), rig.bytes(offset + size), poisoned(size + 64)
    source, target = rig.filled(data, peer), rig.filled(wanted)
    peer.synchronize()
    rig.device.copy(Region(source.buffer, offset, size), Region(target.buffer, 7, size))
    wanted[7 : 7 + size] = data[offset:]
    rig.expect_equal(rig.read(target), wanted, "the target")


@promise("peer_copy")
def wait_holds_work_until_a_peer_is_done(rig: Rig) -> None:
    rig.needs("events", "peer_copy")
    peer_copy_moves_its_region_alone(rig, 4096)
    rig.needs("events")
    peer = _peer(rig)
    for _ in range(_ROUNDS):
        data, blank = rig.bytes(4096), poisoned(4096)
        first, second, target = rig.filled(data, peer), rig.filled(blank, peer), rig.filled(blank)
        _busy(rig, peer)
        peer.copy(first, second)
        rig.device.wait(peer.record())
        rig.device.copy(second, target)
        found = rig.read(target)
        peer.synchronize()
        rig.expect_equal(found, data, "a copy that waited for the peer")


def _chain(bench: Bench, size: int) -> Any:
    """Each link reads, back to front, what the one before it wrote, and the last updates the first's input."""
    state = x = bench.random((4, size))
    for step in range(2):
        x = x[::-1, ::-1] + float(step)
        x = ct.gather(x, bench.indices(bench.rng.permutation(4)))
    state[...] = x


def _same(first: list[Bytes], second: list[Bytes]) -> bool:
    return all(map(np.array_equal, first, second))


@promise("relaunch", grid(size=256, queued=[1, 2]), grid(size=[1, 2**16], queued=[1, 3]))
def replay_equals_one_node_at_a_time(rig: Rig, size: int = 8, queued: int = 1) -> None:
    """Both sides use the same kernels, so a wrong kernel cancels out, and only replay itself is judged."""
    trial = rig.trial(_chain, size)
    apart, images = Loaded(rig.device, [trial], piecemeal=True), []
    for _ in range(4):
        images.append(trial.image())
        for storage, memory in trial.parts(images[-1]).items():
            if storage in trial.contents and storage.nbytes == 16 * size:
                memory.view(np.float32)[:] = rig.rng.standard_normal(4 * size)

    def results(loaded: Loaded) -> list[Bytes]:
        found = []
        for image in images:
            loaded.upload([image])
            for _ in range(queued):
                loaded.launch()
            found += loaded.download()
        return found

    wanted = results(apart)
    rig.suspects("device:replay")
    found = results(Loaded(rig.device, [trial]))
    if not _same(found, wanted) and not all(_same(results(apart), wanted) for _ in range(3)):
        raise Declined("its kernels do not repeat their own results, so replay cannot be judged")
    for step, (ours, theirs) in enumerate(zip(found, wanted, strict=True), 1):
        rig.expect_equal(ours, theirs, f"the bytes after round {step} on new inputs")
