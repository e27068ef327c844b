"""Decides where a command buffer needs a barrier."""

from collections.abc import Iterable

Span = tuple[int, int]
"""The device address of a first byte, and one past the last."""


class Hazards:
    """The bytes that commands have touched since the last barrier."""

    def __init__(self) -> None:
        self._read: list[Span] = []
        self._written: list[Span] = []

    def need_barrier(self, reads: Iterable[Span], writes: Iterable[Span]) -> bool:
        """Note one more command, and tell whether a barrier must come before it."""
        reads, writes = list(reads), list(writes)
        clash = _meet(reads + writes, self._written) or _meet(writes, self._read)
        if clash:
            self._read, self._written = [], []
        self._read += reads
        self._written += writes
        return clash


def _meet(these: list[Span], those: list[Span]) -> bool:
    return any(max(start, low) < min(end, high) for start, end in these for low, high in those)
