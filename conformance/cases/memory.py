"""Allocation, and copies of bytes. No route avoids these, so a wrong copy costs the whole device."""

import subprocess
import sys
import threading

import numpy as np

from crosstie.conformance.errors import Declined, Wrong
from crosstie.conformance.harness.catalogue import grid, promise, rows_of
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.judging.data import poisoned
from crosstie.core.contract.certificates import WHOLE_DEVICE
from crosstie.core.contract.device import Buffer, Device, Region
from crosstie.core.errors import OutOfMemory
from crosstie.core.system import mapped_memory

_MARGIN = 300
_DROPS = 50
_QUICK = rows_of("size offset", (1, 0), (4099, 3), (65536, 256), (2**20 + 6, 2))
_SIZES = grid(size=[1, 2, 3, 4, 7, 255, 4096, 65537], offset=[0, 1, 2, 4, 60]) + grid(size=2**24 + 4, offset=[0, 4])
_SIZES += grid(size=100, offset=[2**16 + 1, 2**24 + 4])


@promise("upload", _QUICK, _SIZES)
def upload_writes_its_region_alone(rig: Rig, size: int = 64, offset: int = 0) -> None:
    rig.blame(WHOLE_DEVICE)
    wanted, data = poisoned(offset + size + _MARGIN), rig.bytes(size)
    whole = rig.filled(wanted.copy())
    wanted[offset : offset + size] = data
    rig.device.upload(data, Region(whole.buffer, offset, size))
    data[:] = 0
    rig.expect_equal(rig.read(whole), wanted, "the buffer")


@promise("download", _QUICK, _SIZES)
def download_reads_its_region_alone(rig: Rig, size: int = 64, offset: int = 0) -> None:
    rig.blame(WHOLE_DEVICE)
    data = rig.bytes(offset + size + _MARGIN)
    whole, found, wanted = rig.filled(data), poisoned(size + 2 * _MARGIN), poisoned(size + 2 * _MARGIN)
    wanted[_MARGIN + 1 : _MARGIN + 1 + size] = data[offset : offset + size]
    rig.device.download(Region(whole.buffer, offset, size), found[_MARGIN + 1 : _MARGIN + 1 + size])
    rig.expect_equal(found, wanted, "host memory")


@promise(
    "buffer copy",
    rows_of("size source target shared", (1, 0, 0, 0), (4099, 3, 6, 0), (2**20 + 4, 16, 4, 1)),
    grid(size=[1, 3, 16, 1022, 65536], source=[0, 1, 4], target=[0, 2, 256])
    + grid(size=[5, 4096, 2**24 + 4], shared=1)
    + rows_of("source target", (2**24 + 4, 0), (0, 2**24 + 4)),
)
def copy_moves_its_region_alone(rig: Rig, size: int = 64, source: int = 0, target: int = 0, shared: int = 0) -> None:
    rig.blame(WHOLE_DEVICE)
    target += (source + size) * shared
    data = rig.bytes(max(source, target) + size + _MARGIN)
    wanted = data.copy() if shared else poisoned(data.size)
    origin = rig.filled(data)
    destination = origin if shared else rig.filled(wanted)
    wanted[target : target + size] = data[source : source + size]
    rig.device.copy(Region(origin.buffer, source, size), Region(destination.buffer, target, size))
    rig.expect_equal(rig.read(destination), wanted, "the target")


@promise("queue order", grid(size=2**20), grid(size=[64, 2**23]))
def copies_take_effect_in_order(rig: Rig, size: int = 4096) -> None:
    """Each link of a chain is read, and then overwritten, without the host waiting in between."""
    rig.blame(WHOLE_DEVICE)
    data, zeros = rig.bytes(size), np.zeros(size, np.uint8)
    chain = [rig.filled(data), *(rig.filled(zeros) for _ in range(5))]
    for earlier, later in zip(chain, chain[1:], strict=False):
        rig.device.copy(earlier, later)
        rig.device.upload(zeros, earlier)
    rig.expect_equal(rig.read(chain[-1]), data, "the end of the chain")
    rig.expect_equal(rig.read(chain[0]), zeros, "the start of the chain")


@promise("buffer lifetime", grid(size=2**20), grid(size=[16, 4096]))
def dropped_buffer_outlives_queued_work(rig: Rig, size: int = 256) -> None:
    rig.blame(WHOLE_DEVICE)
    data = [rig.bytes(size) for _ in range(8)]
    targets = [rig.filled(poisoned(size)) for _ in data]
    for each, target in zip(data, targets, strict=True):
        rig.device.copy(rig.filled(each), target)
    for each, target in zip(data, targets, strict=True):
        rig.expect_equal(rig.read(target), each, "a copy from a buffer that was then dropped")


@promise("buffer lifetime")
def live_buffers_are_distinct(rig: Rig) -> None:
    rig.blame(WHOLE_DEVICE)
    data = [rig.bytes(int(size)) for size in rig.rng.integers(1, 5000, 40)]
    regions = [rig.filled(each) for each in data]
    del data[::3], regions[::3]
    data += [rig.bytes(int(size)) for size in rig.rng.integers(1, 5000, 20)]
    regions += [rig.filled(each) for each in data[len(regions) :]]
    for each, region in zip(data, regions, strict=True):
        rig.expect_equal(rig.read(region), each, f"a buffer of {each.size} bytes")


def _in_use(device: Device) -> tuple[int, int]:
    """Up to a constant, the bytes taken on the device, and those that this process has mapped."""
    return -device.free_memory(), mapped_memory()


@promise("buffer lifetime", (), ({},))
def memory_dropped_by_another_thread_returns(rig: Rig) -> None:
    """Other programs share the device, so memory counts as lost only when nearly every round takes more."""
    size, device = min(100 * 10**6, rig.capabilities.max_allocation), rig.device
    usage = [_in_use(device)]
    for _ in range(_DROPS):
        try:
            held = [device.allocate(size)]
        except OutOfMemory:
            if len(usage) > 1:
                raise Wrong(f"it ran out of memory after {len(usage) - 1} buffers, all dropped") from None
            raise
        device.upload(rig.bytes(16), Region(held[0], size - 16, 16))
        thread = threading.Thread(target=held.clear)
        thread.start()
        thread.join()
        device.synchronize()
        usage.append(_in_use(device))
    growing = int((np.diff(usage, axis=0) > size // 2).any(axis=1).sum())
    rig.expect(growing < 0.8 * _DROPS, f"{growing} of {_DROPS} dropped buffers of {size:,} bytes did not return")


@promise("buffer lifetime", (), ({},))
def process_exits_cleanly_with_a_live_buffer(rig: Rig) -> None:
    script = "import sys, crosstie as ct; kept = ct.ones(2**20, device=sys.argv[1]); print('allocated')"
    ended = subprocess.run([sys.executable, "-P", "-c", script, rig.device.name], capture_output=True, errors="replace")
    if "allocated" not in ended.stdout:
        raise Declined("another process cannot open it by name")
    rig.expect(ended.returncode == 0, f"the status was {ended.returncode}: {' '.join(ended.stderr.split())[-300:]}")


@promise("out of memory")
def too_large_an_allocation_is_refused(rig: Rig) -> None:
    size = max(16 * rig.device.info.memory_bytes, 2**44)
    data = rig.bytes(1000)
    region = rig.filled(data)
    try:
        buffer: Buffer = rig.device.allocate(size)
    except OutOfMemory:
        rig.expect_equal(rig.read(region), data, "a buffer from before the refusal")
        rig.expect_equal(rig.read(rig.filled(data)), data, "a buffer from after the refusal")
    else:
        raise Wrong(f"it granted {buffer.nbytes:,} bytes, but has {rig.device.info.memory_bytes:,}")


@promise("host access")
def host_view_is_current_when_idle(rig: Rig) -> None:
    data = rig.bytes(2**20)
    source, target = rig.filled(data), rig.filled(poisoned(data.size))
    if target.buffer.host is None:
        raise Declined("the host cannot address its memory")
    rig.blame(WHOLE_DEVICE)
    rig.device.copy(source, target)
    rig.device.synchronize()
    rig.expect_equal(target.host, data, "the host's view")
