"""The host's record of the pages: which are free, and which hold a prefix that a later prompt may start with."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Prefix:
    """One page more than its parent. Nothing writes to that page."""

    key: Hashable
    """All that decides the page's bits, besides the pages before it."""
    page: int
    parent: Prefix | None = None
    children: dict[Hashable, Prefix] = field(default_factory=dict, repr=False)
    holders: int = 0
    used_at: int = 0
    """When its checkpoint was last saved or restored, by the pool's count of those."""


class Pool:
    """A prefix that nobody holds is kept until its page is needed. The one that was let go first goes first."""

    def __init__(self, pages: int, checkpoints: int) -> None:
        self.free = list(range(pages))
        """A heap, so that a sequence tends to get adjacent pages."""
        self.root = Prefix(None, -1)
        self.checkpoints: dict[Prefix, int] = {}
        """The number of the checkpoint that has a slot's own state at the end of a prefix."""
        self._unused_checkpoints = list(range(checkpoints))
        self._uses = 0
        self._idle: dict[Prefix, None] = {}

    @property
    def kept(self) -> int:
        """The pages of the prefixes that nobody holds."""
        return len(self._idle)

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

    def match(self, keys: Iterable[Hashable], run: int) -> list[Prefix]:
        """The longest chain of prefixes, in whole runs of so many pages, that has the first of these keys."""
        chain = [self.root]
        for key in keys:
            if key not in chain[-1].children:
                break
            chain.append(chain[-1].children[key])
        return chain[1 : 1 + (len(chain) - 1) // run * run]

    def hold(self, chain: Sequence[Prefix]) -> None:
        for prefix in chain:
            self._idle.pop(prefix, None)
            prefix.holders += 1

    def let_go(self, chain: Sequence[Prefix], run: int) -> None:
        """What ends inside a run is not kept, since nothing can `match` it."""
        # From the end, so that a prefix is never forgotten before those that continue it.
        for pages, prefix in reversed(list(enumerate(chain, 1))):
            prefix.holders -= 1
            if not prefix.holders:
                self._idle[prefix] = None
                if pages % run and not prefix.children:
                    self._forget(prefix)

    def extend(self, parent: Prefix, key: Hashable, page: int) -> Prefix:
        """Make a held prefix of the page. If its key has one already, that serves, and the page is freed."""
        if known := parent.children.get(key):
            self.hold([known])
            self.give_back([page])
        else:
            parent.children[key] = Prefix(key, page, parent, holders=1)
        return parent.children[key]

    def checkpoint(self, prefix: Prefix) -> int:
        """The number of its checkpoint. A new one may replace an earlier turn's, or else that which is worth least."""
        self._uses += 1
        prefix.used_at = self._uses
        if prefix in self.checkpoints:
            return self.checkpoints[prefix]
        if self._unused_checkpoints:
            number = self._unused_checkpoints.pop()
        else:
            number = self.checkpoints.pop(self._earlier_turn(prefix) or min(self.checkpoints, key=self._worth))
        self.checkpoints[prefix] = number
        return number

    def _worth(self, prefix: Prefix) -> float:
        """The pages that its checkpoint saves beyond the one before it, over the time since it was used."""
        pages, before = 1, prefix.parent
        while before and before.parent and before not in self.checkpoints:
            pages, before = pages + 1, before.parent
        return pages / (self._uses - prefix.used_at)

    def _earlier_turn(self, prefix: Prefix) -> Prefix | None:
        """A prefix with a checkpoint, from which all prompts have gone on to this one."""
        while prefix.parent and len(prefix.parent.children) == 1:
            prefix = prefix.parent
            if prefix in self.checkpoints:
                return prefix
        return None

    def _forget(self, prefix: Prefix) -> None:
        assert prefix.parent and not prefix.children
        del self._idle[prefix], prefix.parent.children[prefix.key]
        self.give_back([prefix.page])
        if prefix in self.checkpoints:
            self._unused_checkpoints.append(self.checkpoints.pop(prefix))
