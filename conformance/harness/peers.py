"""How a device is known to other processes, and which other devices here are related to it."""

from crosstie.core.contract.certificates import path_of
from crosstie.core.contract.device import Device
from crosstie.core.registry import registry


def fingerprint(device: Device) -> tuple[str, ...]:
    """Equal for a device and the same one opened in another process."""
    info = device.info
    return type(device).__name__, device.name, info.description, info.driver, info.compiler


def _others(device: Device) -> list[Device]:
    opened = (registry().open(each) for each in registry().backends() if each.name == device.backend)
    return [other for found in opened if not isinstance(found, str) for other in found if other is not device]


def peer_of(device: Device) -> Device | None:
    return next(filter(device.is_peer, _others(device)), None)


def twins_of(device: Device) -> list[Device]:
    """The other devices here that share its certificate."""
    return [other for other in _others(device) if other.name != device.name and path_of(other) == path_of(device)]
