"""Shares a model's layers among devices, by memory and measured speed."""

import math
from collections.abc import Mapping, Sequence

from crosstie.core.contract.device import Device
from crosstie.core.errors import OutOfMemory, PlanError
from crosstie.core.jit import costs
from crosstie.core.planning.report import size
from crosstie.core.runtime.pools import free_spare_memory
from crosstie.core.system import available_memory

WORKING_SHARE = 0.1
MAX_WORKING_BYTES = 2**30
"""A share of each device's room, up to this, is left for temporaries, streamed weights and the driver."""


def _less_working(free: int) -> int:
    return free - min(int(free * WORKING_SHARE), MAX_WORKING_BYTES)


def _room(device: Device, budgets: Mapping[Device, int]) -> int:
    free_spare_memory(device)
    return _less_working(min(device.free_memory(), budgets.get(device, device.info.memory_bytes)))


def _by_shares(layers: int, devices: Sequence[Device], shares: Sequence[float]) -> dict[Device, int]:
    if len(shares) != len(devices):
        raise PlanError(f"the split has {len(shares)} shares for {len(devices)} devices; give one share for each")
    if not all(math.isfinite(share) and share >= 0 for share in shares) or not any(shares):
        raise PlanError(f"the shares of a split are numbers from 0 up, not all 0, unlike {list(shares)}")
    parts = [share / max(shares) for share in shares]
    exact = [layers * part / sum(parts) for part in parts]
    counts = [int(each) for each in exact]
    for place in sorted(range(len(exact)), key=lambda place: counts[place] - exact[place])[: layers - sum(counts)]:
        counts[place] += 1
    return dict(zip(devices, counts, strict=True))


def _by_speed(sizes: Sequence[int], rooms: Mapping[Device, int], host_room: int) -> tuple[Device, ...]:
    """The fastest device takes the last layers, and so the output head, and each slower one those before."""
    ranked = sorted(rooms, key=costs.weight_rate, reverse=True) if len(rooms) > 1 else list(rooms)
    placed: list[Device] = []
    host_left = host_room
    for device in ranked:
        room = min(rooms[device], host_left) if device.shares_host_memory else rooms[device]
        while len(placed) < len(sizes) and (nbytes := sizes[-1 - len(placed)]) <= room:
            room -= nbytes
            host_left -= nbytes if device.shares_host_memory else 0
            placed.append(device)
    if len(placed) < len(sizes):
        have = " and ".join(f"{device} has room for {size(room)}" for device, room in rooms.items())
        if sum(room for device, room in rooms.items() if device.shares_host_memory) > host_room:
            have += f", out of the host's memory, which has room for {size(host_room)}"
        raise OutOfMemory(
            f"the model needs {size(sum(sizes))} for its weights and state, but {have}; "
            "add a device, raise the budget, or use a smaller context, pool or weight type"
        )
    return tuple(reversed(placed))


def share_layers(
    sizes: Sequence[int],
    devices: Sequence[Device],
    split: Sequence[float] | None = None,
    budgets: Mapping[Device, int] | None = None,
) -> tuple[Device, ...]:
    """A device for each layer, given the bytes of its weights and state. Each device gets one run of layers.

    `split` gives the devices' shares of the layers. Without it the fastest device is filled first, up to its free
    memory or its budget. Devices that share the host's memory, such as `cpu` and an integrated GPU, count it once.

    >>> ct.share_layers([1000] * 3, ct.find_devices("cpu,reference"), split=[2, 1])
    (cpu:0, cpu:0, reference:0)
    """
    rooms = {device: _room(device, budgets or {}) for device in devices}
    host_room = _less_working(available_memory())
    if split is None:
        return _by_speed(sizes, rooms, host_room)
    counts = _by_shares(len(sizes), devices, split)
    # A device that holds the host goes first, so that it works on the next chunk while the others work on this one.
    in_order = sorted(devices, key=lambda device: not device.synchronous)
    placed = tuple(device for device in in_order for _ in range(counts[device]))
    for device, room in rooms.items():
        needed = sum(nbytes for nbytes, home in zip(sizes, placed, strict=True) if home is device)
        if needed > room:
            raise OutOfMemory(f"the split gives {device} {size(needed)}, but it has room for {size(room)}")
    on_host = sum(nbytes for nbytes, home in zip(sizes, placed, strict=True) if home.shares_host_memory)
    if on_host > host_room:
        raise OutOfMemory(f"the split puts {size(on_host)} in the host's memory, which has room for {size(host_room)}")
    return placed
