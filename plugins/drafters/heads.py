"""Drafts with a model's own multi-token prediction heads."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures import build_model
from crosstie.plugins.architectures.batch import Batch, Memory
from crosstie.plugins.architectures.model import Model, weight_bytes
from crosstie.plugins.files import ModelFile
from crosstie.plugins.generation.drafting import MAX_DEPTH, Choose, Drafter, continued
from crosstie.plugins.generation.errors import GenerationError
from crosstie.plugins.generation.limits import Limits
from crosstie.plugins.generation.session import Session


def holds_only_heads(file: ModelFile) -> bool:
    return "blk.0.attn_norm.weight" not in file.tensors and any(".nextn." in name for name in file.tensors)


class Heads(Drafter):
    """A single head drafts every depth. Of several, head i drafts depth i, over a cache of its own."""

    name = "heads"

    def __init__(self, target: Model, file: ModelFile, draft_file: ModelFile | None) -> None:
        if draft_file:
            target = build_model(replace(draft_file, tensors={**draft_file.tensors, **file.tensors}))
        if not target.heads:
            raise GenerationError(f"{(draft_file or file).source} has no heads to draft with")
        self._model, self._heads = target, target.heads
        self._chained = len(self._heads) > 1
        self._carried = Memory((1, target.width), recurrent=True)
        self.max_depth = len(self._heads) if self._chained else MAX_DEPTH
        shared = target.embedding, target.norm, target.output
        self.weight_bytes = weight_bytes(self._heads, shared) - weight_bytes(shared)
        self.cost = weight_bytes(self._heads[0].block, target.output) / weight_bytes(target.blocks, target.output)

    @classmethod
    def suits(cls, target: Model, draft_file: ModelFile | None) -> bool:
        return holds_only_heads(draft_file) if draft_file else bool(target.heads)

    def state_bytes(self, limits: Limits) -> int:
        return limits.nbytes([self._carried, *(memory for head in self._heads for memory in head.block.mixer.memory)])

    def attach(self, session: Session) -> None:
        self._caches = [session.allocate(head.block.mixer.memory, session.last) for head in self._heads]
        (self._last_hidden,) = session.allocate([self._carried], session.last)
        # A head reads the hidden state of the token before. As a convolution, that delay rolls back like any other.
        self._delay = ct.constant(np.tile(np.array([1, 0], np.float32), (self._model.width, 1)))
        session.follower = self._follow

    def _follow(self, batch: Batch, hidden: Tensor) -> None:
        """Fill the heads' caches from the target's true hidden states. Nothing reads the rest of their blocks."""
        hidden = self._model.norm(hidden) if self._model.heads_read_normed else hidden
        before = batch.convolve(hidden, self._delay, self._last_hidden)
        for head, cache in zip(self._heads, self._caches, strict=True):
            head.mix(before, batch, cache)

    def propose(self, start: Batch, depth: int, choose: Choose) -> Sequence[Tensor]:
        slots, kept, _, width = self._last_hidden.shape
        hidden = [ct.gather(self._last_hidden.reshape(slots * kept, 1, width), start.slots * kept + start.rewind)]
        tokens = [start.tokens]
        for place in range(depth):
            index = place if self._chained else 0
            head, cache = self._heads[index], self._caches[index]
            if not place:
                batch, before = start, hidden[0]
            elif self._chained:
                # This head has seen none of the drafts, so it runs over all of them.
                batch, before = continued(start, ct.concat(tokens, axis=1)), ct.concat(hidden, axis=1)
            else:
                batch, before = continued(start, tokens[-1], place), hidden[-1]
            x = head.block.feed(head.mix(before, batch, cache)[:, -1:])
            tokens.append(choose(head.output(head.norm(x)), batch.positions[:, -1:]))
            hidden.append(head.norm(x) if self._model.heads_read_normed else x)
        return tokens[1:]
