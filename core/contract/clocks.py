"""What a benchmark must know of a device's clock."""

from crosstie.core.contract.device import Device


def warm_up_seconds(device: Device) -> float:
    """An idle GPU can take half a second of work to reach its full clock."""
    return 0.0 if device.synchronous or device.info.software else 0.75
