"""A request that has a slot, and how far it has come."""

from dataclasses import dataclass

from crosstie.plugins.generation.requests import Request
from crosstie.plugins.generation.seats import Lane
from crosstie.plugins.generation.slots import Slot


@dataclass(eq=False)
class Running:
    request: Request
    slot: Slot
    drafted_at: int = 0
    """How many tokens the sequence had when the drafter last settled."""
    promised: int = 0
    """How many more the queued steps would give it, if all their drafts stood."""
    reached: int | None = None
    """How many were in its slot when it last had to give up its pages. None until it first has some."""
    has_pages: bool = False

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.request.ids)

    @property
    def longest(self) -> int:
        return len(self.request.prompt_ids) + self.request.max_tokens

    @property
    def is_read(self) -> bool:
        """Whether its slot has all that comes before its next token: the prompt, or all but the last of its reply."""
        return self.slot.length == self.length - bool(self.request.ids)

    @property
    def lane(self) -> Lane:
        request = self.request
        return Lane(self.slot, request.ids[-1], request.sampling, request.key, under_way=self.promised > 0)

    def reach(self, more: int) -> int:
        """The tokens that its slot must hold for a step that gives `more`."""
        return min(self.length - 1 + self.promised + more, self.longest)
