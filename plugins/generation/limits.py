"""How much state a model keeps, and in what shapes."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import crosstie as ct
from crosstie.plugins.architectures.batch import Memory

CacheType = Literal["F16", "Q8_0"]
LONGEST_PAGE = 64
_BLOCK = 32
"""The elements of a quantised cache that share a scale."""
_LEAST_STRIDE = 32
"""More than the tokens of any round of drafts."""


class Limits(NamedTuple):
    slots: int
    context: int
    chunk: int
    """The tokens of a prompt that run together."""
    snapshots: int
    """The recurrent states that a step can leave."""
    pool: int = 0
    """The tokens that all sequences can hold together. With 0, each slot always has the pages of a whole context."""
    kv: CacheType = "F16"

    @property
    def page(self) -> int:
        """The tokens in a page. A prompt skips whole chunks, so a chunk is whole pages."""
        return math.gcd(self.chunk, LONGEST_PAGE) if self.chunk < self.context else LONGEST_PAGE

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page)

    @property
    def pages(self) -> int:
        return self.pages_for(self.pool) if self.pool else self.slots * self.pages_for(self.context)

    @property
    def may_run_dry(self) -> bool:
        """Whether the pool is too small for every slot to fill its context."""
        return self.pages < self.slots * self.pages_for(self.context)

    @property
    def checkpoints(self) -> int:
        """One for each context that the pool holds. For forks, one more for each beyond the slots' own, or else one."""
        contexts = self.pages // self.pages_for(self.context)
        return contexts + max(contexts - self.slots, 1)

    @property
    def stride(self) -> int:
        """How far a sequence can go in one step, or go back, while its rings keep all of their windows."""
        return max(self.chunk, _LEAST_STRIDE)

    def ring(self, memory: Memory) -> int:
        """The pages that each slot goes round in a sliding layer, or 0 where that would save less than half."""
        pages = self.pages_for(memory.window + self.stride)
        return pages if memory.paged and memory.window and 2 * pages <= self.pages_for(self.context) else 0

    def in_pool(self, memory: Memory) -> bool:
        """Any other memory belongs to its slot, and can be reused only from a checkpoint."""
        return memory.paged and not self.ring(memory)

    def layout(self, memory: Memory) -> tuple[int, ...]:
        if memory.paged:
            return self.slots * self.ring(memory) or self.pages, self.page, *memory.shape
        return memory.layout(self.slots, self.context, self.snapshots)

    def arrays(self, memory: Memory) -> list[tuple[tuple[int, ...], ct.DType]]:
        """The shape and type of its array, and of its scales if it has some."""
        shape = self.layout(memory)
        if self.kv == "F16" or not memory.paged:
            return [(shape, memory.dtype)]
        return [(shape, ct.i8), ((*shape[:-1], 1 if shape[-1] % _BLOCK else shape[-1] // _BLOCK), ct.f16)]

    def nbytes(self, memories: Sequence[Memory]) -> int:
        """With their checkpoints."""
        total = 0
        for memory in memories:
            live = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.arrays(memory))
            checkpoint = live // self.slots // (self.snapshots if memory.recurrent else 1)
            total += live if self.in_pool(memory) else live + self.checkpoints * checkpoint
        return total
