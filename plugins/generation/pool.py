"""The host's record of the pages: which are free, and which hold a prefix that a later prompt may start with."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Prefix:
    """The tokens that follow those of its parent, and the pages that hold them. Nothing writes to those pages."""

    tokens: tuple[int, ...]
    pages: Sequence[int]
    parent: Prefix | None = None
    children: dict[tuple[int, ...], Prefix] = field(default_factory=dict, repr=False)
    holders: int = 0


class Pool:
    """A prefix that nobody holds is kept until its pages are needed. The one that was let go first goes first."""

    def __init__(self, pages: int, checkpoints: int) -> None:
        self.free = list(range(pages))
        """A heap, so that a sequence tends to get adjacent pages."""
        self.kept = 0
        """The pages of the prefixes that nobody holds."""
        self.root = Prefix((), ())
        self.checkpoints: dict[Prefix, int] = {}
        """The number of the checkpoint that has a slot's own state at the end of a prefix. The latest used is last."""
        self._unused_checkpoints = list(range(checkpoints))
        self._idle: dict[Prefix, None] = {}

    @property
    def available(self) -> int:
        return len(self.free) + self.kept

    def take(self, count: int) -> list[int]:
        """As many as are `available`, at most."""
        while len(self.free) < count:
            self._forget(next(iter(self._idle)))
        return [heapq.heappop(self.free) for _ in range(count)]

    def give_back(self, pages: Sequence[int]) -> None:
        for page in pages:
            heapq.heappush(self.free, page)

    def match(self, ids: Sequence[int], unit: int) -> list[Prefix]:
        """The longest chain of prefixes, of `unit` tokens each, that these start with."""
        chain = [self.root]
        while longer := chain[-1].children.get(tuple(ids[(len(chain) - 1) * unit : len(chain) * unit])):
            chain.append(longer)
        return chain[1:]

    def hold(self, chain: Sequence[Prefix]) -> None:
        for prefix in chain:
            if not prefix.holders:
                del self._idle[prefix]
                self.kept -= len(prefix.pages)
            prefix.holders += 1

    def let_go(self, chain: Sequence[Prefix]) -> None:
        # From the end, so that a prefix is never forgotten before those that continue it.
        for prefix in reversed(chain):
            prefix.holders -= 1
            if not prefix.holders:
                self._idle[prefix] = None
                self.kept += len(prefix.pages)

    def extend(self, parent: Prefix, tokens: Sequence[int], pages: Sequence[int]) -> Prefix:
        """Make a held prefix of the pages. If these tokens have one already, that serves, and the pages are freed."""
        key = tuple(tokens)
        if known := parent.children.get(key):
            self.hold([known])
            self.give_back(pages)
        else:
            parent.children[key] = Prefix(key, pages, parent, holders=1)
        return parent.children[key]

    def checkpoint(self, prefix: Prefix) -> int:
        """The number of its checkpoint. A new one may replace an earlier turn's, or else that used longest ago."""
        if prefix in self.checkpoints:
            number = self.checkpoints.pop(prefix)
        elif self._unused_checkpoints:
            number = self._unused_checkpoints.pop()
        else:
            number = self.checkpoints.pop(self._earlier_turn(prefix) or next(iter(self.checkpoints)))
        self.checkpoints[prefix] = number
        return number

    def _earlier_turn(self, prefix: Prefix) -> Prefix | None:
        """A prefix with a checkpoint, from which all prompts have gone on to this one."""
        while prefix.parent and len(prefix.parent.children) == 1:
            prefix = prefix.parent
            if prefix in self.checkpoints:
                return prefix
        return None

    def _forget(self, prefix: Prefix) -> None:
        assert prefix.parent and not prefix.children
        del self._idle[prefix], prefix.parent.children[prefix.tokens]
        self.kept -= len(prefix.pages)
        self.give_back(prefix.pages)
        if prefix in self.checkpoints:
            self._unused_checkpoints.append(self.checkpoints.pop(prefix))
