"""The ways in which a case can end early."""

from crosstie.core.errors import Error


class UsageError(Error):
    """The suite was asked for something that it does not have."""


class Declined(Exception):
    """The device does not offer what the case tests."""


class Unavailable(Declined):
    """The case cannot run here, which says nothing about the device."""


class Wrong(Exception):
    """The device broke a promise."""
