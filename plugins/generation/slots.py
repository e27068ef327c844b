"""The host's record of what each sequence's state holds on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from crosstie.plugins.architectures.batch import Memory
from crosstie.plugins.generation.errors import RollbackRefused

FRESH = -1


class Limits(NamedTuple):
    slots: int
    context: int
    chunk: int
    """The tokens of a prompt that run together."""
    snapshots: int
    """The recurrent states that a step can leave. After them, a slot holds one more: its checkpoint."""

    def layout(self, memory: Memory) -> tuple[int, ...]:
        return memory.layout(self.slots, self.context, self.snapshots + 1)

    def nbytes(self, memories: Sequence[Memory]) -> int:
        return sum(memory.nbytes(self.slots, self.context, self.snapshots + 1) for memory in memories)


@dataclass(eq=False)
class Slot:
    """Rolling back and reusing a prefix change only this record: the next step reads the state that it names."""

    index: int
    limits: Limits
    recurrent: bool = False
    length: int = 0
    rewind: int = FRESH
    """The snapshot that holds the state after `length` tokens."""
    snapshots: int = 0
    """How many the last step left. Later ones are stale."""
    prefix: list[int] = field(default_factory=list)
    """The tokens that ran as whole chunks, which another prompt would turn into the same bits."""
    checkpoint: int = 0
    """The length of the prefix whose recurrent state was saved."""

    def advance(self, count: int, snapshots: int) -> None:
        self.length, self.rewind, self.snapshots = self.length + count, 0, min(snapshots, count + 1)

    def rollback(self, count: int) -> None:
        """Forget the last tokens, or refuse and change nothing."""
        if not 0 <= count <= self.length:
            raise RollbackRefused(f"cannot roll back {count} tokens of a sequence that has {self.length}")
        if count == self.length:
            self.restart(0)
        elif count:
            if self.recurrent and self.rewind + count >= self.snapshots:
                reach = max(self.snapshots - 1 - self.rewind, 0)
                raise RollbackRefused(f"cannot roll back {count} tokens: the recurrent state goes back only {reach}")
            self.length, self.rewind = self.length - count, self.rewind + count
            self._cut_prefix()

    def reusable(self, ids: Sequence[int]) -> int:
        """How much of a prompt is here already. Its last token must run again, to give logits."""
        chunk, shared = self.limits.chunk, 0
        while shared + chunk < len(ids) and self.prefix[shared : shared + chunk] == list(ids[shared : shared + chunk]):
            shared += chunk
        return shared if not self.recurrent else self.checkpoint if self.checkpoint <= shared else 0

    def restart(self, length: int) -> None:
        """Go back to nothing, or to what `reusable` allowed."""
        self.length, self.rewind, self.snapshots = length, self.limits.snapshots if length else FRESH, 0
        self._cut_prefix()

    def _cut_prefix(self) -> None:
        del self.prefix[self.length - self.length % self.limits.chunk :]
        self.checkpoint = self.checkpoint if self.checkpoint <= self.length else 0
