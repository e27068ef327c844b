"""What goes wrong with a PyTorch graph, and how work that is left to PyTorch is reported."""

import warnings
from collections.abc import Iterable

import crosstie as ct


class Unsupported(ct.Error, RuntimeError):
    """The graph needs an op, a type or a feature that crosstie lacks."""


class OutOfRange(ct.Error, IndexError, RuntimeError):
    """An index is out of range. PyTorch raises IndexError for some ops and RuntimeError for others, so it is both."""


class FallbackWarning(UserWarning):
    """Part of a graph runs in PyTorch."""


reported: set[str] = set()


def supported(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def leave_to_pytorch(lacking: Iterable[str], strict: bool) -> None:
    """Warn once for each thing that crosstie lacks, or under `strict` raise for all of them."""
    if strict and (named := sorted(set(lacking))):
        raise Unsupported(f"crosstie cannot run {'; '.join(named)}. Without the option strict, PyTorch would do that")
    for each in lacking:
        if each not in reported:
            reported.add(each)
            warnings.warn(f"crosstie leaves to PyTorch: {each}", FallbackWarning, stacklevel=2)
