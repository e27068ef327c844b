"""Drafts with a second, smaller model that has the same tokens."""

from collections.abc import Sequence

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures import build_model
from crosstie.plugins.architectures.batch import Batch
from crosstie.plugins.architectures.model import Model, weight_bytes
from crosstie.plugins.drafters.heads import holds_only_heads
from crosstie.plugins.files import ModelFile
from crosstie.plugins.generation.decoder import column_of
from crosstie.plugins.generation.drafting import Choose, Drafter, continued
from crosstie.plugins.generation.errors import GenerationError
from crosstie.plugins.generation.limits import Limits
from crosstie.plugins.generation.session import Session
from crosstie.plugins.generation.slots import FRESH

_MOST_UNSHARED = 0.01
"""Sizes of one family differ in a few special and padding tokens."""


class SmallerModel(Drafter):
    """Between rounds its state stands two tokens short of the sequence's end.

    A round starts by running those two together. So it never needs the last draft, which it has not run, and its
    snapshots line up with the target's: snapshot s is the one to keep when s drafts are refused.
    """

    name = "model"
    lags = True

    def __init__(self, target: Model, file: ModelFile, draft_file: ModelFile | None) -> None:
        if draft_file is None:
            raise GenerationError("the drafter 'model' needs a --draft-model")
        self._model = model = build_model(draft_file)
        self._vocabulary = min(model.vocabulary, target.vocabulary)
        unshared = max(model.vocabulary, target.vocabulary) - self._vocabulary + _differing_tokens(file, draft_file)
        if unshared > _MOST_UNSHARED * target.vocabulary:
            raise GenerationError(
                f"{draft_file.source} cannot draft for {file.source}: {unshared:,} of their tokens differ; "
                "use a smaller model of the same family"
            )
        self.weight_bytes = weight_bytes(model.embedding, model.layer_inputs, model.blocks, model.norm, model.output)
        self.cost = weight_bytes(model.blocks, model.output) / weight_bytes(target.blocks, target.output)

    @classmethod
    def suits(cls, target: Model, draft_file: ModelFile | None) -> bool:
        return draft_file is not None and not holds_only_heads(draft_file)

    def state_bytes(self, limits: Limits) -> int:
        memories = [memory for block in self._model.blocks for memory in block.mixer.memory]
        return limits._replace(pool=0).nbytes(memories)

    def attach(self, session: Session) -> None:
        placement = [session.last] * len(self._model.blocks)
        self._session = Session(self._model, placement, session.limits, session.executables)
        self._previous = ct.zeros((session.limits.slots, 1), ct.i32, session.last)
        self._rewind = ct.full(session.limits.slots, FRESH, ct.i32, session.last)

    def propose(self, start: Batch, depth: int, choose: Choose) -> Sequence[Tensor]:
        both = ct.concat([ct.gather(self._previous, start.slots), start.tokens], axis=1)
        batch = continued(start, both, -1, snapshots=2)._replace(rewind=ct.gather(self._rewind, start.slots))
        drafts: list[Tensor] = []
        for place in range(depth):
            if place:
                batch = continued(start, drafts[-1], place)._replace(rewind=ct.constant([depth - place] * len(both)))
            hidden = self._session.forward(batch._replace(first_snapshot=depth - 1 - place))[:, -1:]
            drafts.append(choose(self._session.logits(hidden)[..., : self._vocabulary], batch.positions[:, -1:]))
        return drafts

    def settle(self, verified: Batch, accepted: Tensor) -> None:
        self._note(verified.slots, column_of(verified.tokens, accepted), verified.tokens.shape[1] - 1 - accepted[:, 0])

    def warm_up(self) -> None:
        self._session.warm_up()

    def catch_up(self, slot: int, ids: Sequence[int], known: int) -> None:
        session, record, wanted = self._session, self._session.slots[slot], ids[:-2]
        if known:
            record.length, record.rewind = known - 2, int(np.asarray(self._rewind)[slot])
        else:
            session.store.begin(record, wanted, len(wanted))
        while record.length < len(wanted):
            session.read(record, wanted)
            if not known:
                session.store.share(record, wanted)
        session.store.send_table()
        values = [np.array(each, np.int32) for each in ([slot], [[ids[-2]]], [record.rewind])]
        session.executables.submit((self, "note"), self._note, *values).result()

    def _note(self, slots: Tensor, previous: Tensor, rewind: Tensor) -> None:
        ct.scatter(self._previous, slots, previous)
        ct.scatter(self._rewind, slots, rewind)


def _differing_tokens(file: ModelFile, draft_file: ModelFile) -> int:
    ours, theirs = file.tokenizer, draft_file.tokenizer
    if not ours or not theirs:
        return 0
    return sum(ours.token_bytes(token) != theirs.token_bytes(token) for token in range(min(ours.size, theirs.size)))
