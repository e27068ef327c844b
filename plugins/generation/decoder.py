"""The decode step. All that it needs stays on the device, so one step can be queued behind another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch
from crosstie.plugins.generation.drafting import Drafter, cells_of, continued
from crosstie.plugins.generation.sampling import Dials, Sampler, Sampling, dials_of
from crosstie.plugins.generation.session import Session, power_of_two
from crosstie.plugins.generation.slots import FRESH, Slot


class Lane(NamedTuple):
    """A sequence, and the token that it has yet to run."""

    slot: Slot
    token: int
    sampling: Sampling
    key: int


class Cursor(NamedTuple):
    """Where each lane stands, in the shapes of a `Batch` of one token."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    rewind: Tensor


class Step(NamedTuple):
    """All that tells one compiled step from another."""

    lanes: int
    depth: int
    sampler: Sampler
    span: int


class Decoder:
    def __init__(self, session: Session, drafter: Drafter | None) -> None:
        self._session, self._drafter, self._executables = session, drafter, session.executables
        self._seats: dict[int, tuple[Cursor, Dials]] = {}
        self._steps: dict[Step, ct.Jitted] = {}

    def lanes_for(self, sequences: int) -> int:
        return min(power_of_two(sequences), self._session.limits.slots)

    def first_token(self, position: int, sampling: Sampling, key: int) -> int:
        """The token after the prompt that the session read last, which ends at `position`."""
        return int(self._executables.submit(*self._first_token_call(position, sampling, key)).result()[0, 0])

    def seat(self, lanes: Sequence[Lane]) -> None:
        """Make these the sequences that steps advance."""
        self._executables.submit(*self._seating_call(lanes, self.lanes_for(len(lanes))))

    def warm_up(self, count: int, sampling: Sampling) -> None:
        """Compile what comes before the steps of `count` lanes."""
        self._executables.get(*self._first_token_call(0, sampling, 0))
        self._executables.get(*self._seating_call([], count))

    def compiled(self, step: Step) -> ct.Jitted:
        """It gives, for each lane, the target's token after each of the depth + 1 that it ran, then how many stand."""
        if step not in self._steps:
            self._steps[step] = self._executables.get((self, step), self._function(step))
        return self._steps[step]

    def forget(self) -> None:
        self._steps.clear()

    def plan(self, step: Step) -> ct.Plan:
        return self._executables.jit(self._function(step)).plan()

    def _first_token_call(self, position: int, sampling: Sampling, key: int) -> tuple[Any, ...]:
        sampler = Sampler.serving([sampling], self._session.model.vocabulary)
        arguments = np.array([[position]], np.int32), dials_of([sampling], [key])
        return (self, sampler), partial(self._first_token, sampler), *arguments

    def _seating_call(self, lanes: Sequence[Lane], count: int) -> tuple[Any, ...]:
        return (self, count), partial(_overwrite, self._seat(count)), self._on_host(lanes, count)

    def _function(self, step: Step) -> Callable[[], Tensor]:
        return partial(self._step, step, *self._seat(step.lanes))

    def _seat(self, count: int) -> tuple[Cursor, Dials]:
        if count not in self._seats:
            cursor, dials = self._on_host([], count)
            self._seats[count] = (
                Cursor(*(ct.asarray(each, device=self._session.first) for each in cursor)),
                Dials(*(ct.asarray(each, device=self._session.last) for each in dials)),
            )
        return self._seats[count]

    def _on_host(self, lanes: Sequence[Lane], count: int) -> tuple[Cursor, Dials]:
        empty = Lane(Slot(-1, self._session.limits, length=-1, rewind=FRESH), 0, Sampling(), 0)
        lanes = [*lanes, *[empty] * (count - len(lanes))]
        records = [(lane.token, lane.slot.length, lane.slot.index, lane.slot.rewind) for lane in lanes]
        columns: Any = np.array(records, np.int32).T.copy()
        cursor = Cursor(columns[0, :, None], columns[1, :, None], columns[2], columns[3])
        return cursor, dials_of([lane.sampling for lane in lanes], [lane.key for lane in lanes])

    def _first_token(self, sampler: Sampler, positions: Tensor, dials: Dials) -> Tensor:
        with ct.on(self._session.last):
            return sampler.choose(self._session.logits(self._session.prompt_end), positions, dials)

    def _step(self, step: Step, cursor: Cursor, dials: Dials) -> Tensor:
        session, context = self._session, self._session.limits.context
        choose = partial(step.sampler.choose, dials=dials)
        with ct.on(session.first):
            cells, counts = cells_of(cursor.slots, cursor.positions, context), ct.constant([1] * step.lanes)
        batch = Batch(cursor.tokens, cursor.positions, cells, cursor.slots, cursor.rewind, counts, context, step.span)
        with ct.on(session.last):
            if step.depth:
                assert self._drafter
                tokens = ct.concat([cursor.tokens, *self._drafter.propose(batch, step.depth, choose)], axis=1)
                batch = continued(batch, tokens, snapshots=step.depth + 1)
            chosen = choose(session.logits(session.forward(batch)), batch.positions)
            if not step.depth:
                self._move(cursor, cells, chosen, 1, 0)
                return chosen
            wrong = chosen[:, :-1] != batch.tokens[:, 1:]
            accepted = ct.min(ct.where(wrong, ct.arange(step.depth), step.depth), axis=1, keepdims=True)
            assert self._drafter
            self._drafter.settle(batch, accepted)
            self._move(cursor, cells, column_of(chosen, accepted), accepted + 1, step.depth - accepted[:, 0])
            return ct.concat([chosen, accepted + 1], axis=1)

    def _move(self, cursor: Cursor, cells: Tensor, tokens: Tensor, count: Tensor | int, rewind: Tensor | int) -> None:
        # New positions that come from the cells, not from the old positions, can be written without a copy.
        context = self._session.limits.context
        after = cells % context + count
        cursor.positions[...] = ct.where((cells >= 0) & (after < context), after, -1)
        cursor.tokens[...] = tokens
        if self._session.slots[0].recurrent:
            cursor.rewind[...] = rewind


def column_of(rows: Tensor, columns: Tensor) -> Tensor:
    """Traced: one entry of each of rows[sequences, n], as [sequences, 1]."""
    return ct.sum(ct.where(ct.arange(rows.shape[1]) == columns, rows, 0), axis=1, keepdims=True)


def _overwrite(targets: Sequence[Sequence[Tensor]], values: Sequence[Sequence[Tensor]]) -> None:
    for arrays, new in zip(targets, values, strict=True):
        for array, value in zip(arrays, new, strict=True):
            array[...] = value
