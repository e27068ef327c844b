"""Bookkeeping on ranges of bytes: which are free, and which need a barrier."""

import bisect
from collections.abc import Iterable

Span = tuple[int, int]
"""The device address of a first byte, and one past the last."""


class Gaps:
    """The free ranges of a block, in order and never adjacent."""

    def __init__(self, size: int) -> None:
        self.ranges = [(0, size)]

    def take(self, size: int) -> int | None:
        """The start of the tightest gap that holds `size`."""
        fitting = [(end - start, index) for index, (start, end) in enumerate(self.ranges) if end - start >= size]
        if not fitting:
            return None
        _, index = min(fitting)
        start, end = self.ranges[index]
        self.ranges[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def give(self, start: int, size: int) -> None:
        end, index = start + size, bisect.bisect(self.ranges, (start, start))
        if index < len(self.ranges) and self.ranges[index][0] == end:
            end = self.ranges.pop(index)[1]
        if index and self.ranges[index - 1][1] == start:
            index -= 1
            start = self.ranges.pop(index)[0]
        self.ranges.insert(index, (start, end))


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
