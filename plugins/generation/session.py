"""A model on its devices, with the state of several sequences."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch, Memory, State
from crosstie.plugins.architectures.model import Model, mixed
from crosstie.plugins.architectures.packed import Packed, apart, end_to_end
from crosstie.plugins.architectures.paged import Paged
from crosstie.plugins.generation.errors import ContextExceeded, GenerationError
from crosstie.plugins.generation.executables import Executables
from crosstie.plugins.generation.limits import Limits
from crosstie.plugins.generation.shapes import Shapes
from crosstie.plugins.generation.slots import Slot
from crosstie.plugins.generation.store import Store

REPLAY_WIDTH = 16


class Session:
    """`placement` gives the device of each block. The embedding goes with the first, and the output with the last.

    Unless it is `pooled`, each slot always has pages for a whole context, so any step may run on it.
    """

    def __init__(
        self,
        model: Model,
        placement: Sequence[ct.Device],
        limits: Limits,
        executables: Executables,
        *,
        pooled: bool = False,
    ) -> None:
        limits = limits if pooled else limits._replace(pool=0)
        self.model, self.placement, self.limits, self.executables = model, tuple(placement), limits, executables
        self.first, self.last = placement[0], placement[-1]
        self.shapes = Shapes(model, placement, limits, executables)
        self.store = Store(limits, executables, self.shapes)
        self.slots = self.store.slots
        self.follower: Callable[[Batch, Tensor], None] | None = None
        """Traced after every batch, with its hidden states before the final norm."""
        self.state_bytes = 0
        states = [self.allocate(block.mixer.memory, at) for block, at in zip(model.blocks, placement, strict=True)]
        self._state = model.shared(states)
        self.prompt_end = ct.zeros((1, 1, model.width), ct.f32, self.last)
        """The hidden state of the last token that `read` was given."""

    def allocate(self, memories: Sequence[Memory], device: ct.Device) -> State:
        """State that rolls back and is reused together with the model's own."""
        self.state_bytes += self.limits.nbytes(memories)
        return self.store.allocate(memories, device)

    def span(self, length: int) -> int:
        return self.shapes.span(length)

    def chunk_width(self, count: int) -> int:
        return self.shapes.chunk_width(count)

    def forward(self, batch: Batch, row: Tensor | None = None) -> Tensor:
        """Traced: the hidden states before the final norm, or only one `row` of a single sequence."""
        with ct.on(self.first):
            self._locate(batch)
            x, batch = self.model.embed(batch)
        return self._through_blocks(x, batch, row)

    def forward_beside(self, batch: Batch, chunk: Batch, rows: Tensor) -> Tensor:
        """Traced: `forward`, which also reads a chunk. `rows` are all of the batch's, and then the chunk's last."""
        with ct.on(self.first):
            self._locate(batch, chunk)
            embedded, batches = zip(*map(self.model.embed, (batch, chunk)), strict=True)
            x = end_to_end(embedded)
        hidden = self._through_blocks(x, Packed(batches), rows)
        with ct.on(self.last):
            self.prompt_end[...] = hidden[:, -1:]
        return hidden[0, :-1].reshape(*batch.tokens.shape, -1)

    def _locate(self, *batches: Batch) -> None:
        """Traced: find the new tokens' cells on the first device. The planner then drops each attention's own search.

        Between a product and its attention, a search would keep the two from overlapping.
        """
        states = (state for state, device in zip(self._state, self.placement, strict=True) if device is self.first)
        caches = {id(each.table): each for state in states for each in state if isinstance(each, Paged)}
        for cache, batch in itertools.product(caches.values(), batches):
            cache.rows(batch.slots, batch.positions, batch.span)

    def _through_blocks(self, x: Tensor, batch: Batch | Packed, rows: Tensor | None) -> Tensor:
        *earlier, (block, state, _) = zip(self.model.blocks, self._state, self.placement, strict=True)
        for each, its_state, device in earlier:
            with ct.on(device):
                x = each.feed(mixed(each, each.mix, x, batch, its_state))
        with ct.on(self.last):
            x = mixed(block, block.mix, x, batch, state)
            hidden = block.feed(x)
            if self.follower:
                for part, (own,) in apart(batch, hidden):
                    self.follower(part, own)
            return hidden if rows is None else block.feed(ct.gather(x[0], rows)[None])

    def logits(self, hidden: Tensor) -> Tensor:
        """Traced."""
        with ct.on(self.last):
            return self.model.output(self.model.norm(hidden))

    def batch(self, rows: Mapping[Slot, Sequence[int]], width: int, snapshots: int = 1) -> Batch:
        """The tokens that continue each slot, padded to `width`, as arrays on the host."""
        tokens, positions = np.zeros((len(rows), width), np.int32), np.full((len(rows), width), -1, np.int32)
        for row, (slot, ids) in enumerate(rows.items()):
            tokens[row, : len(ids)], positions[row, : len(ids)] = ids, slot.length + np.arange(len(ids))
        records = [(slot.index, slot.rewind, len(ids)) for slot, ids in rows.items()]
        slots, rewind, counts = np.array(records, np.int32).T.copy()
        cells = np.where(positions < 0, -1, slots[:, None] * self.limits.context + positions)
        arrays: list[Any] = [tokens, positions, cells, slots, rewind, counts]
        return Batch._make([*arrays, self.limits.context, self.span(int(positions.max()) + 1), snapshots, 0, None])

    def read(self, slot: Slot, ids: Sequence[int]) -> ct.Pending:
        """Queue the next chunk of a sequence whose first `slot.length` tokens are in the slot."""
        part = ids[slot.length : slot.length + self.limits.chunk]
        return self._run(slot, part, self.chunk_width(len(part)), prompt=True)

    def replay(self, slot: Slot, ids: Sequence[int]) -> ct.Pending:
        """The same for a few tokens that were once decoded. They leave the bits that decoding them left."""
        return self._run(slot, ids[slot.length : slot.length + REPLAY_WIDTH], REPLAY_WIDTH, prompt=False)

    def _run(self, slot: Slot, part: Sequence[int], width: int, *, prompt: bool) -> ct.Pending:
        self._make_room({slot: part})
        batch = self.batch({slot: part}, width)
        pending = self._reader(batch, prompt).submit(batch, np.array([len(part) - 1], np.int32))
        slot.advance(len(part), 1)
        return pending

    def _make_room(self, rows: Mapping[Slot, Sequence[int]]) -> None:
        if not self.store.reserve({slot: slot.length + len(ids) for slot, ids in rows.items()}):
            capacity, in_use, _ = self.store.occupancy
            raise ContextExceeded(
                f"these tokens do not fit in the pool of {capacity:,}, of which sequences hold {in_use:,}; "
                "let one finish, or raise the pool (--pool)"
            )
        self.store.send_table()

    def warm_up(self) -> None:
        """Compile all that `read` needs at the start of a sequence."""
        for width in {self.chunk_width(count + 1) for count in range(self.limits.chunk)}:
            self._reader(self.blank(width))
        if self.limits.may_run_dry:
            self._reader(self.blank(REPLAY_WIDTH), prompt=False)
        self.store.warm_up()

    def read_plan(self, width: int) -> ct.Plan:
        return self.executables.jit(self._read, prompt=True).plan(self.blank(width), np.zeros(1, np.int32))

    def feed(self, rows: Mapping[Slot, Sequence[int]], *, prompt: bool = False) -> list[NDArray[np.float32]]:
        """Run tokens of several sequences in one step, and give the logits of each.

        Afterwards `Slot.rollback` can take back as many of them as there are snapshots for. With `prompt`, the step
        runs as a prompt's chunk would, and leaves only its last state.
        """
        for slot, ids in rows.items():
            self.check(ids, slot.length)
        width = max(map(len, rows.values()))
        if width > (stride := self.limits.stride) and self.slots[0].slides:
            starts = {slot: ids[:-stride] for slot, ids in rows.items() if len(ids) > stride}
            earlier = dict(zip(starts, self.feed(starts, prompt=prompt), strict=True))
            ends = {slot: ids[-stride:] for slot, ids in rows.items()}
            later = zip(rows, self.feed(ends, prompt=prompt), strict=True)
            return [np.concatenate([earlier[slot], logits]) if slot in earlier else logits for slot, logits in later]
        self._make_room(rows)
        snapshots = 1 if prompt else min(self.limits.snapshots, width + 1)
        batch = self.batch(rows, self.chunk_width(width) if prompt else width, snapshots)
        key = (self, "feed", batch.tokens.shape, batch.span, prompt)
        logits = self.executables.submit(key, lambda b: self.logits(self.forward(b)), batch, prompt=prompt).result()
        for slot, ids in rows.items():
            slot.advance(len(ids), snapshots)
        return [each[: len(ids)] for each, ids in zip(logits, rows.values(), strict=True)]

    def check(self, ids: Sequence[int], taken: int = 0) -> None:
        """Refuse tokens that the model lacks, or that do not fit beside `taken` others."""
        if not len(ids):
            raise GenerationError("the prompt is empty; give at least one token")
        if len(ids) + taken > self.limits.context:
            raise ContextExceeded(
                f"{len(ids):,} tokens do not fit in the context of {self.limits.context:,}, which has room for "
                f"{self.limits.context - taken:,}; shorten the prompt or raise the context (--ctx)"
            )
        for token in ids:
            if not (isinstance(token, int | np.integer) and 0 <= token < self.model.vocabulary):
                raise GenerationError(
                    f"{token!r} is no token of this model, which has 0 to {self.model.vocabulary - 1}"
                )

    def blank(self, width: int) -> Batch:
        return self.batch({Slot(0, self.limits): [0] * width}, width)

    def _reader(self, batch: Batch, prompt: bool = True) -> ct.Jitted:
        key = (self, "read", batch.tokens.shape, batch.span, prompt)
        return self.executables.get(key, self._read, batch, np.zeros(1, np.int32), prompt=prompt)

    def _read(self, batch: Batch, row: Tensor) -> None:
        hidden = self.forward(batch, row)
        with ct.on(self.last):
            self.prompt_end[...] = hidden
