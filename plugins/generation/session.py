"""A model on its devices, with the state of several sequences."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch, Memory, State
from crosstie.plugins.architectures.model import Model
from crosstie.plugins.generation.errors import ContextExceeded, GenerationError
from crosstie.plugins.generation.executables import Executables
from crosstie.plugins.generation.slots import Limits, Slot

# Each width is compiled apart. A processor pays for a padded row as for a real one, so it gets more of them.
PROCESSOR_WIDTHS = (4, 8, 16, 24, 32, 48, 64, 96)
ACCELERATOR_WIDTHS = (16,)
SHORTEST_SPAN = 256


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Session:
    """`placement` gives the device of each block. The embedding goes with the first, and the output with the last."""

    def __init__(self, model: Model, placement: Sequence[ct.Device], limits: Limits, executables: Executables) -> None:
        self.model, self.placement, self.limits, self.executables = model, tuple(placement), limits, executables
        self.first, self.last = placement[0], placement[-1]
        self.slots = [Slot(index, limits) for index in range(limits.slots)]
        self.follower: Callable[[Batch, Tensor], None] | None = None
        """Traced after every batch, with its hidden states before the final norm."""
        self.state_bytes = 0
        self._recurrent: list[Tensor] = []
        states = [self.allocate(block.mixer.memory, at) for block, at in zip(model.blocks, placement, strict=True)]
        self._state = model.shared(states)
        self.prompt_end = ct.zeros((1, 1, model.width), ct.f32, self.last)
        """The hidden state of the last token that `read` was given."""
        self._whole_cache = all(executables.capabilities(device).live_context for device in set(placement))
        self._padding_is_dear = any(device.synchronous and not device.compiles_graphs for device in placement)

    def allocate(self, memories: Sequence[Memory], device: ct.Device) -> State:
        """State that rolls back and is reused together with the model's own."""
        arrays = [ct.zeros(self.limits.layout(memory), memory.dtype, device) for memory in memories]
        self.state_bytes += self.limits.nbytes(memories)
        self._recurrent += [array for array, memory in zip(arrays, memories, strict=True) if memory.recurrent]
        for slot in self.slots:
            slot.recurrent = bool(self._recurrent)
        return arrays

    def span(self, length: int) -> int:
        """The part of the cache to show to attention. A device that pays for all that it is shown gets buckets."""
        context = self.limits.context
        return context if self._whole_cache else min(max(power_of_two(length), SHORTEST_SPAN), context)

    def forward(self, batch: Batch, row: Tensor | None = None) -> Tensor:
        """Traced: the hidden states before the final norm, or only one `row` of a single sequence."""
        with ct.on(self.first):
            x, batch = self.model.embed(batch)
        *earlier, (block, state, _) = zip(self.model.blocks, self._state, self.placement, strict=True)
        for each, its_state, device in earlier:
            with ct.on(device):
                x = each.feed(each.mix(x, batch, its_state))
        with ct.on(self.last):
            x = block.mix(x, batch, state)
            hidden = block.feed(x)
            if self.follower:
                self.follower(batch, hidden)
            return hidden if row is None else block.feed(ct.gather(x[0], row)[None])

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

    def chunk_width(self, count: int) -> int:
        """The rows that `count` tokens of a prompt run as."""
        widths = PROCESSOR_WIDTHS if self._padding_is_dear else ACCELERATOR_WIDTHS
        return min(next((width for width in widths if width >= count), power_of_two(count)), self.limits.chunk)

    def read(self, slot: Slot, ids: Sequence[int]) -> ct.Pending:
        """Queue the next chunk of a sequence whose first `slot.length` tokens are in the slot."""
        start, chunk = slot.length, self.limits.chunk
        part = ids[start : start + chunk]
        batch = self.batch({slot: part}, self.chunk_width(len(part)))
        pending = self._reader(batch).submit(batch, np.array([len(part) - 1], np.int32))
        slot.advance(len(part), 1)
        if len(part) == chunk and start == len(slot.prefix):
            slot.prefix += part
            if self._recurrent and slot.length < len(ids) <= slot.length + chunk:
                self._checkpoint().submit(batch.slots)
                slot.checkpoint = slot.length
        return pending

    def warm_up(self) -> None:
        """Compile all that `read` needs at the start of a sequence."""
        for width in {self.chunk_width(count + 1) for count in range(self.limits.chunk)}:
            self._reader(self._blank(width))
        if self._recurrent:
            self._checkpoint()

    def read_plan(self, width: int) -> ct.Plan:
        return self.executables.jit(self._read, prompt=True).plan(self._blank(width), np.zeros(1, np.int32))

    def feed(self, rows: Mapping[Slot, Sequence[int]], *, prompt: bool = False) -> list[NDArray[np.float32]]:
        """Run tokens of several sequences in one step, and give the logits of each.

        Afterwards `Slot.rollback` can take back as many of them as there are snapshots for. With `prompt`, the step
        runs as a prompt's chunk would, and leaves only its last state.
        """
        for slot, ids in rows.items():
            self.check(ids, slot.length)
        width = max(map(len, rows.values()))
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

    def _blank(self, width: int) -> Batch:
        return self.batch({Slot(0, self.limits): [0] * width}, width)

    def _reader(self, batch: Batch) -> ct.Jitted:
        key = (self, "read", batch.tokens.shape, batch.span)
        return self.executables.get(key, self._read, batch, np.zeros(1, np.int32), prompt=True)

    def _checkpoint(self) -> ct.Jitted:
        return self.executables.get((self, "checkpoint"), self._save_checkpoint, np.zeros(1, np.int32))

    def _read(self, batch: Batch, row: Tensor) -> None:
        hidden = self.forward(batch, row)
        with ct.on(self.last):
            self.prompt_end[...] = hidden

    def _save_checkpoint(self, slots: Tensor) -> None:
        for array in self._recurrent:
            assert array.device is not None
            with ct.on(array.device):
                ct.scatter(array[:, -1], slots, ct.gather(array[:, 0], slots))
