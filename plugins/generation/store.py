"""The state of all sequences on the devices: it gives them pages, and lets them share what they start with."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Memory, State
from crosstie.plugins.architectures.paged import Paged
from crosstie.plugins.generation.executables import Executables
from crosstie.plugins.generation.limits import Limits
from crosstie.plugins.generation.pool import Pool
from crosstie.plugins.generation.shapes import Shapes
from crosstie.plugins.generation.slots import Slot


class Occupancy(NamedTuple):
    """The pool's pages, in tokens."""

    capacity: int
    in_use: int
    kept: int
    """In prefixes that no sequence is using."""


class _Private(NamedTuple):
    """An array that is not in the pool."""

    live: Tensor
    checkpoints: Tensor
    recurrent: bool

    def by_slot(self) -> Tensor:
        return self.live[:, 0] if self.recurrent else self.live.reshape(-1, *self.checkpoints.shape[1:])


class Store:
    """Devices run steps in order, so a page can change hands while steps that use it are still queued."""

    def __init__(self, limits: Limits, executables: Executables, shapes: Shapes) -> None:
        self.limits, self._executables, self._shapes = limits, executables, shapes
        self.slots = [Slot(index, limits) for index in range(limits.slots)]
        self._table = np.full((limits.slots, limits.pages_for(limits.context)), -1, np.int32)
        self._tables: dict[tuple[ct.Device, int], Tensor] = {}
        """By device, and by the pages of a ring or 0."""
        self._arrays: list[Tensor] = []
        self._private: list[_Private] = []
        self.stale = False
        """Whether the devices have yet to be told of a change."""
        self.forget()

    def forget(self) -> None:
        """Empty every slot, and keep no prefix."""
        self._pool = Pool(self.limits.pages, self.limits.checkpoints)
        for slot in self.slots:
            slot.pages, slot.shared = [], []
            self.end(slot)
        self.stale = self._has_pages

    def wipe(self) -> None:
        """Zero all state. Attention weighs an unseen cell by 0, so a NaN in one would spoil its page's next users."""
        self._executables.submit((self, "wipe"), partial(_fill, self._arrays, 0))

    @property
    def occupancy(self) -> Occupancy:
        pages, page = self.limits.pages, self.limits.page
        return Occupancy(pages * page, (pages - self._pool.available) * page, self._pool.kept * page)

    def allocate(self, memories: Sequence[Memory], device: ct.Device) -> State:
        return [self._allocate(memory, device) for memory in memories]

    def reserve(self, lengths: Mapping[Slot, int], spare: int = 0) -> bool:
        """Give the slots pages for so many tokens, if the pool would still have `spare` pages. Otherwise give none."""
        missing = {slot: self.limits.pages_for(length) - len(slot.pages) for slot, length in lengths.items()}
        missing = {slot: count for slot, count in missing.items() if count > 0}
        if missing and sum(missing.values()) + spare > self._pool.available:
            return False
        for slot, count in missing.items():
            slot.pages += self._pool.take(count)
            self._enter(slot)
        return True

    def send_table(self) -> None:
        """Steps that are queued after this find the slots' present pages."""
        if self.stale:
            self._sender().submit(self._table.copy())
            self.stale = False

    def begin(self, slot: Slot, ids: Sequence[int], length: int, *, reuse: bool = True, spare: int = 0) -> bool:
        """Start a slot on what the pool has of a prompt, with pages for `length` tokens, as `reserve` gives them."""
        self._empty(slot)
        # The last token must run again, to give logits.
        chain = self._pool.match(self._keys(ids, 0, len(ids) - 1), self._run) if reuse else []
        slot.fork = len(chain) * self.limits.page
        while self._private and chain and chain[-1] not in self._pool.checkpoints:
            chain.pop()
        self._pool.hold(chain)
        slot.shared, slot.pages = chain, [prefix.page for prefix in chain]
        if not self.reserve({slot: length if self.limits.pool else self.limits.context}, spare):
            self.end(slot)
            return False
        self._enter(slot)
        slot.restart(slot.shared_length)
        if self._private and chain:
            self._copy_checkpoint(slot, save=False)
        return True

    def share(self, slot: Slot, ids: Sequence[int]) -> None:
        """Offer to later prompts what a slot has run of these tokens. It must have been started by `begin`."""
        for key in self._keys(ids, slot.shared_length, min(slot.length, len(ids))):
            parent, place = slot.shared[-1] if slot.shared else self._pool.root, len(slot.shared)
            slot.shared.append(self._pool.extend(parent, key, slot.pages[place]))
            slot.pages[place] = slot.shared[-1].page
        self._enter(slot)
        if slot.length in self._checkpoint_places(slot, ids) and slot.shared:
            self._copy_checkpoint(slot, save=True)

    def next_stop(self, slot: Slot, ids: Sequence[int]) -> int:
        """How far a slot may read into its prompt before `share` must see it."""
        return min((place for place in self._checkpoint_places(slot, ids) if place > slot.length), default=len(ids))

    def share_reply(self, slot: Slot, ids: Sequence[int]) -> None:
        """The same for tokens that were decoded. They left no checkpoint, so a model that needs one cannot use them."""
        if not self._private:
            self.share(slot, ids)

    def end(self, slot: Slot) -> None:
        """Empty a slot. What it has shared stays until its pages are needed."""
        self._empty(slot)
        if not self.limits.pool:
            self.reserve({slot: self.limits.context})

    def warm_up(self) -> None:
        if self._has_pages:
            self._sender()
        for save in (True, False) if self._private else ():
            self._copier(save)

    @property
    def _has_pages(self) -> bool:
        return any(not ring for _, ring in self._tables)

    @property
    def _run(self) -> int:
        """The pages that a prompt skips together. If it started inside a chunk, the rest would get other bits."""
        return 1 if self._executables.throughput and not self._private else self.limits.pages_for(self.limits.chunk)

    def _keys(self, ids: Sequence[int], start: int, end: int) -> Iterator[Hashable]:
        """Those of a prompt's whole pages between two places.

        A row's bits depend on the tokens up to it and on the program that ran it, but not on the rows after it.
        """
        page, chunk, exact = self.limits.page, self.limits.chunk, not self._executables.throughput
        for first in range(start, end - page + 1, page):
            opening = first // chunk * chunk
            shape = self._shapes.of_chunk(opening, min(opening + chunk, len(ids))) if exact else None
            yield shape, *ids[first : first + page]

    def _checkpoint_places(self, slot: Slot, ids: Sequence[int]) -> Sequence[int]:
        """Other prompts start from where this one forked, and a conversation's next turn from its last chunk."""
        return (slot.fork, (len(ids) - 1) // self.limits.chunk * self.limits.chunk) if self._private else ()

    def _empty(self, slot: Slot) -> None:
        self._pool.give_back(slot.pages[len(slot.shared) :])
        self._pool.let_go(slot.shared, self._run)
        slot.pages, slot.shared = [], []
        slot.restart(0)
        self._enter(slot)

    def _enter(self, slot: Slot) -> None:
        row = np.full(self._table.shape[1], -1, np.int32)
        row[: len(slot.pages)] = slot.pages
        if (row != self._table[slot.index]).any():
            self._table[slot.index] = row
            self.stale = self._has_pages

    def _allocate(self, memory: Memory, device: ct.Device) -> Tensor | Paged:
        limits, ring = self.limits, self.limits.ring(memory)
        cells, *scales = arrays = [ct.zeros(shape, dtype, device) for shape, dtype in limits.arrays(memory)]
        self._arrays += arrays
        for array in () if limits.in_pool(memory) else arrays:
            tokens = () if memory.recurrent else (ring * limits.page or limits.context,)
            checkpoints = ct.zeros((limits.checkpoints, *tokens, *array.shape[2:]), array.dtype, device)
            self._private.append(_Private(array, checkpoints, memory.recurrent))
        for slot in self.slots:
            slot.recurrent, slot.slides = slot.recurrent or memory.recurrent, slot.slides or ring > 0
        if not memory.paged:
            return cells
        return Paged(cells, self._table_on(device, ring), scales[0] if scales else None, memory.window if ring else 0)

    def _table_on(self, device: ct.Device, ring: int) -> Tensor:
        if (device, ring) not in self._tables:
            slots, places = np.indices(self._table.shape)
            self._tables[device, ring] = ct.asarray(
                slots * ring + places % ring if ring else self._table, device=device
            )
        return self._tables[device, ring]

    def _sender(self) -> ct.Jitted:
        tables = [table for (_, ring), table in self._tables.items() if not ring]
        return self._executables.get((self, "table", len(tables)), partial(_fill, tables), self._table)

    def _copier(self, save: bool) -> ct.Jitted:
        copy = partial(_copy, self._private, save)
        return self._executables.get((self, "checkpoint", save), copy, *np.zeros((2, 1), np.int32))

    def _copy_checkpoint(self, slot: Slot, *, save: bool) -> None:
        self._copier(save).submit(*np.array([[slot.index], [self._pool.checkpoint(slot.shared[-1])]], np.int32))


def _fill(arrays: Sequence[Tensor], new: Tensor | int) -> None:
    for array in arrays:
        assert array.device is not None
        with ct.on(array.device):
            array[...] = new


def _copy(arrays: Sequence[_Private], save: bool, slots: Tensor, numbers: Tensor) -> None:
    for each in arrays:
        assert each.live.device is not None
        with ct.on(each.live.device):
            if save:
                ct.scatter(each.checkpoints, numbers, ct.gather(each.by_slot(), slots))
            else:
                ct.scatter(each.by_slot(), slots, ct.gather(each.checkpoints, numbers))
