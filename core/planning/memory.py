"""Lays temporaries out in arenas, so that those which are not live together share bytes."""

import bisect
import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from crosstie.core.contract.capabilities import Capabilities
from crosstie.core.counts import round_up
from crosstie.core.graph import Storage


class Slot(NamedTuple):
    arena: int
    offset: int


@dataclass(frozen=True)
class Layout:
    """One device's share of a plan. There are several arenas only where one would pass the largest allocation."""

    arenas: tuple[int, ...]
    slots: Mapping[Storage, Slot]


class _Gaps:
    """The free runs of bytes in the arenas. Neighbours are joined."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int, int]] = []
        self._ends: dict[tuple[int, int], int] = {}
        self._starts: dict[tuple[int, int], int] = {}

    def add(self, arena: int, start: int, end: int) -> None:
        if (arena, start) in self._starts:
            start = self._remove(arena, self._starts[arena, start], start)[0]
        if (arena, end) in self._ends:
            end = self._remove(arena, end, self._ends[arena, end])[1]
        if start < end:
            bisect.insort(self._by_size, (end - start, arena, start))
            self._ends[arena, start], self._starts[arena, end] = end, start

    def take(self, size: int) -> Slot | None:
        """The start of the tightest gap that holds this many bytes."""
        place = bisect.bisect_left(self._by_size, (size,))
        if place == len(self._by_size):
            return None
        length, arena, start = self._by_size[place]
        self._remove(arena, start, start + length)
        self.add(arena, start + size, start + length)
        return Slot(arena, start)

    def _remove(self, arena: int, start: int, end: int) -> tuple[int, int]:
        del self._by_size[bisect.bisect_left(self._by_size, (end - start, arena, start))]
        del self._ends[arena, start], self._starts[arena, end]
        return start, end


def lay_out(lifetimes: Mapping[Storage, tuple[int, int]], capabilities: Capabilities) -> Layout:
    """Give each storage, live from its first to its last moment inclusive, the tightest gap that holds it."""
    arenas: list[int] = []
    live: list[tuple[int, int, int, int]] = []
    gaps, slots = _Gaps(), {}
    for storage, (first, last) in sorted(lifetimes.items(), key=lambda item: (item[1][0], -item[0].nbytes)):
        while live and live[0][0] < first:
            gaps.add(*heapq.heappop(live)[1:])
        size = round_up(max(storage.nbytes, 1), capabilities.alignment)
        slot = gaps.take(size)
        if slot is None:
            slot = Slot(len(arenas), 0)
            arenas.append(0)
            gaps.add(slot.arena, size, capabilities.max_allocation)
        heapq.heappush(live, (last, slot.arena, slot.offset, slot.offset + size))
        arenas[slot.arena] = max(arenas[slot.arena], slot.offset + size)
        slots[storage] = slot
    return Layout(tuple(arenas), slots)
