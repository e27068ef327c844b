"""What generation refuses."""

from numbers import Integral

import crosstie as ct


class GenerationError(ct.Error):
    """A setting or a request cannot be honoured. Nothing has changed."""


class ContextExceeded(GenerationError):
    """The tokens do not fit in the context."""


class RollbackRefused(GenerationError):
    """The state of that many tokens ago is gone."""


def whole_number(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if number is not None and minimum <= number and (maximum is None or number <= maximum):
        return number
    allowed = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
    raise GenerationError(f"{name} must be a whole number {allowed}, not {value!r}")
