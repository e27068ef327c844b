"""The host's record of what each sequence's state holds on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from crosstie.plugins.generation.errors import RollbackRefused
from crosstie.plugins.generation.limits import Limits
from crosstie.plugins.generation.pool import Prefix

FRESH = -1


@dataclass(eq=False)
class Slot:
    """Rolling back changes only this record: the next step reads the state that it names."""

    index: int
    limits: Limits
    recurrent: bool = False
    length: int = 0
    rewind: int = FRESH
    """The snapshot that holds the state after `length` tokens."""
    snapshots: int = 0
    """How many the last step left. Later ones are stale."""
    slides: bool = False
    """Whether a layer keeps only its latest tokens."""
    furthest: int = 0
    """The greatest length that it has had."""
    pages: list[int] = field(default_factory=list)
    shared: list[Prefix] = field(default_factory=list)
    """The prefixes whose pages are its first."""
    fork: int = 0
    """The length at which its prompt leaves those that the pool had."""

    @property
    def shared_length(self) -> int:
        return len(self.shared) * self.limits.page

    def advance(self, count: int, snapshots: int) -> None:
        self.length, self.rewind, self.snapshots = self.length + count, 0, min(snapshots, count + 1)
        self.furthest = max(self.furthest, self.length)

    def rollback(self, count: int) -> None:
        """Forget the last tokens, or refuse and change nothing."""
        if not 0 <= count <= self.length:
            raise RollbackRefused(f"cannot roll back {count} tokens of a sequence that has {self.length}")
        if self.length - count < self.shared_length:
            raise RollbackRefused(f"cannot roll back {count} tokens: the first {self.shared_length} are shared")
        if count == self.length:
            self.restart(0)
        elif count:
            if self.recurrent and self.rewind + count >= self.snapshots:
                reach = max(self.snapshots - 1 - self.rewind, 0)
                raise RollbackRefused(f"cannot roll back {count} tokens: the recurrent state goes back only {reach}")
            if self.slides and count > (reach := self.limits.stride - (self.furthest - self.length)):
                raise RollbackRefused(f"cannot roll back {count} tokens: the sliding layers go back only {reach}")
            self.length, self.rewind = self.length - count, self.rewind + count

    def reusable(self, ids: Sequence[int]) -> int:
        """How much of a prompt `restart` may skip. Prefixes belong to the pool, so only `Store.begin` finds any."""
        return 0

    def restart(self, length: int) -> None:
        """Go back to nothing, or stand at the end of a prefix whose state has been put in place."""
        self.length, self.rewind, self.snapshots = length, 0 if length else FRESH, 0
        self.furthest = length
