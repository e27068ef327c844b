"""What a benchmark must know of a device's clock and caches."""

from crosstie.core.contract.device import Device

_BEYOND_CACHES = 2**28
"""More bytes than the caches of a GPU or a desktop processor hold."""


def warm_up_seconds(device: Device) -> float:
    """An idle GPU can take half a second of work to reach its full clock."""
    return 0.0 if device.synchronous or device.info.software else 0.75


def bytes_to_time(device: Device) -> int:
    """Enough that the device's memory is timed, and not its caches, if it has the room."""
    return min(_BEYOND_CACHES, device.free_memory() // 4)
