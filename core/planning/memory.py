"""Lays temporaries out in arenas, so that those which are not live together share bytes."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from crosstie.core.contract.capabilities import Capabilities
from crosstie.core.graph import Storage


class Slot(NamedTuple):
    arena: int
    offset: int


@dataclass(frozen=True)
class Layout:
    """One device's share of a plan. There are several arenas only where one would pass the largest allocation."""

    arenas: tuple[int, ...]
    slots: Mapping[Storage, Slot]


def lay_out(lifetimes: Mapping[Storage, tuple[int, int]], capabilities: Capabilities) -> Layout:
    """Give each storage, live from its first to its last moment inclusive, the tightest gap that holds it."""
    arenas: list[int] = []
    live: list[list[tuple[int, int, int]]] = []
    slots = {}
    for storage, (first, last) in sorted(lifetimes.items(), key=lambda item: (item[1][0], -item[0].nbytes)):
        size = -(-max(storage.nbytes, 1) // capabilities.alignment) * capabilities.alignment
        gaps = []
        for arena, blocks in enumerate(live):
            blocks[:] = [block for block in blocks if block[2] >= first]
            starts = [0, *(end for _, end, _ in blocks)]
            ends = [*(start for start, _, _ in blocks), capabilities.max_allocation]
            gaps += [
                (end - start, arena, start) for start, end in zip(starts, ends, strict=True) if end - start >= size
            ]
        if not gaps:
            gaps = [(size, len(arenas), 0)]
            arenas.append(0)
            live.append([])
        _, arena, offset = min(gaps)
        bisect.insort(live[arena], (offset, offset + size, last))
        arenas[arena] = max(arenas[arena], offset + size)
        slots[storage] = Slot(arena, offset)
    return Layout(tuple(arenas), slots)
