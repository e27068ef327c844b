"""Every error that crosstie raises on purpose. A message names the cause and, where there is one, the remedy."""


class Error(Exception):
    """The base of all of them."""


class TraceError(Error, ValueError):
    """An array function was asked for something that has no meaning, such as adding shapes that do not match."""


class BadIndex(TraceError, IndexError):
    """An index or an axis is out of range."""


class WrongType(TraceError, TypeError):
    """A function does not take arrays of this type."""


class PlanError(Error):
    """No permitted device can run the graph."""


class DeviceUnavailable(Error):
    """A device is unknown, absent or disqualified."""


class DeviceError(Error):
    """A driver or a kernel compiler failed."""


class DeviceLost(DeviceError):
    """A device stopped for good, and what its memory held is gone."""


class OutOfMemory(DeviceError):
    """An allocation did not fit. The device stays usable."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise TraceError(message)
