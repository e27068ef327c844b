"""The decode step. All that it needs stays on the device, so one step can be queued behind another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch
from crosstie.plugins.generation.drafting import Drafter, cells_of, continued
from crosstie.plugins.generation.requests import Request
from crosstie.plugins.generation.sampling import Dials, Sampler, Sampling, dials_of
from crosstie.plugins.generation.session import Session, power_of_two
from crosstie.plugins.generation.slots import FRESH, Slot
from crosstie.plugins.generation.steering import Chances, Steering, steering_for

Choice = tuple[Tensor, Chances | None]
NO_TOKEN = -1
"""What is chosen from logits that are not numbers."""


class Lane(NamedTuple):
    """A sequence, and the token that it has yet to run."""

    slot: Slot
    token: int
    sampling: Sampling
    key: int
    under_way: bool = False
    """It is in steps that are still queued, so only the device knows where it stands."""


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
        self._lanes = 0
        self._parked = ct.zeros((session.limits.slots, 3), ct.i32, session.first)
        """The token, position and rewind of each slot, on their way from one seating to the next."""

    def lanes_for(self, sequences: int) -> int:
        return min(power_of_two(sequences), self._session.limits.slots)

    def first_token(self, position: int, request: Request) -> ct.Pending:
        """Queue the choice of the token after the prompt that the session read last, which ends at `position`."""
        steering = self._steering([request], np.zeros((1, 0), np.int32)) if request.guide else None
        call = self._first_token_call(position, request.sampling, request.key, steering, request.reports)
        return self._executables.submit(*call)

    def seat(self, lanes: Sequence[Lane]) -> None:
        """Make these the sequences that steps advance, after those that are queued."""
        if any(lane.under_way for lane in lanes):
            self._executables.submit(*self._parking_call(self._lanes))
        self._lanes = self.lanes_for(len(lanes))
        self._executables.submit(*self._seating_call(lanes, self._lanes))

    def warm_up(self, count: int, sampling: Sampling) -> None:
        """Compile what comes before the steps of `count` lanes."""
        self._executables.get(*self._first_token_call(0, sampling, 0))
        self._executables.get(*self._seating_call([], count))
        if self._session.limits.slots > 1:
            self._executables.get(*self._parking_call(count))

    def compiled(self, step: Step) -> ct.Jitted:
        """It gives, for each lane, the target's token after each of the depth + 1 that it ran, then how many stand.

        Beside that it gives None, where a steered step may give their chances.
        """
        if step not in self._steps:
            self._steps[step] = self._executables.get((self, step), self._function(step))
        return self._steps[step]

    def steered(self, step: Step, requests: Sequence[Request]) -> ct.Pending:
        """Queue the same step in two halves, so that the host sees the drafts and can steer the choice after each."""
        seat, drafts = self._seat(step.lanes), np.zeros((step.lanes, 0), np.int32)
        if step.depth:
            drafts = self._executables.submit((self, step, "drafts"), partial(self._drafts, step, *seat)).result()
        steering, reports = self._steering(requests, drafts), any(request.reports for request in requests)
        key = (self, step, steering.penalties is None, reports)
        return self._executables.submit(key, partial(self._steered_step, step, *seat, reports), drafts, steering)

    def _steering(self, requests: Sequence[Request], drafts: NDArray[np.int32]) -> Steering:
        return steering_for([request.guide for request in requests], drafts, self._session.model.vocabulary)

    def forget(self) -> None:
        self._steps.clear()

    def plan(self, step: Step) -> ct.Plan:
        return self._executables.jit(self._function(step)).plan()

    def _first_token_call(
        self, position: int, sampling: Sampling, key: int, steering: Steering | None = None, reports: bool = False
    ) -> tuple[Any, ...]:
        sampler = Sampler.serving([sampling], self._session.model.vocabulary)
        kind = (self, sampler, steering and steering.penalties is None, reports)
        arguments = np.array([[position]], np.int32), dials_of([sampling], [key]), steering
        return kind, partial(self._first_token, sampler, reports), *arguments

    def _seating_call(self, lanes: Sequence[Lane], count: int) -> tuple[Any, ...]:
        under_way = np.zeros((count, 1), bool)
        under_way[: len(lanes), 0] = [lane.under_way for lane in lanes]
        return (self, count), partial(self._take_seats, *self._seat(count)), *self._on_host(lanes, count), under_way

    def _parking_call(self, count: int) -> tuple[Any, ...]:
        return (self, count, "park"), partial(self._park, self._seat(count)[0])

    def _park(self, cursor: Cursor) -> None:
        with ct.on(self._session.first):
            ct.scatter(self._parked, cursor.slots, _standing(cursor))

    def _take_seats(self, cursor: Cursor, dials: Dials, given: Cursor, settings: Dials, under_way: Tensor) -> None:
        with ct.on(self._session.first):
            now = ct.where(under_way, ct.gather(self._parked, given.slots), _standing(given))
        values = Cursor(now[:, :1], now[:, 1:2], given.slots, now[:, 2])
        for array, value in zip((*cursor, *dials), (*values, *settings), strict=True):
            array[...] = value

    def _function(self, step: Step) -> Callable[[], Choice]:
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

    def _first_token(
        self, sampler: Sampler, reports: bool, positions: Tensor, dials: Dials, steering: Steering | None
    ) -> Choice:
        with ct.on(self._session.last):
            logits = self._session.logits(self._session.prompt_end)
            chosen, chances = _choice(sampler, logits, positions, dials, steering, reports)
            return _if_finite(chosen, ct.max(logits, axis=-1)), chances

    def _step(self, step: Step, cursor: Cursor, dials: Dials) -> Choice:
        start = self._start(step, cursor)
        return self._verified(step, cursor, dials, start, self._proposed(step, dials, start) if step.depth else [])

    def _drafts(self, step: Step, cursor: Cursor, dials: Dials) -> Tensor:
        with ct.on(self._session.last):
            return ct.concat(self._proposed(step, dials, self._start(step, cursor)), axis=1)

    def _steered_step(
        self, step: Step, cursor: Cursor, dials: Dials, reports: bool, drafts: Tensor, steering: Steering
    ) -> Choice:
        return self._verified(step, cursor, dials, self._start(step, cursor), [drafts], steering, reports)

    def _start(self, step: Step, cursor: Cursor) -> Batch:
        context = self._session.limits.context
        with ct.on(self._session.first):
            cells, counts = cells_of(cursor.slots, cursor.positions, context), ct.constant([1] * step.lanes)
        return Batch(cursor.tokens, cursor.positions, cells, cursor.slots, cursor.rewind, counts, context, step.span)

    def _proposed(self, step: Step, dials: Dials, start: Batch) -> Sequence[Tensor]:
        assert self._drafter
        with ct.on(self._session.last):
            return self._drafter.propose(start, step.depth, partial(step.sampler.choose, dials=dials))

    def _verified(
        self,
        step: Step,
        cursor: Cursor,
        dials: Dials,
        batch: Batch,
        drafts: Sequence[Tensor],
        steering: Steering | None = None,
        reports: bool = False,
    ) -> Choice:
        session, cells = self._session, batch.cells
        with ct.on(session.last):
            if step.depth:
                batch = continued(batch, ct.concat([cursor.tokens, *drafts], axis=1), snapshots=step.depth + 1)
            logits = session.logits(session.forward(batch))
            chosen, chances = _choice(step.sampler, logits, batch.positions, dials, steering, reports)
            # The first token's check saw every row of the output matrix. A NaN from before it reaches all logits.
            chosen = _if_finite(chosen, logits[..., 0])
            if not step.depth:
                self._move(cursor, cells, chosen, 1, 0)
                return chosen, chances
            wrong = chosen[:, :-1] != batch.tokens[:, 1:]
            accepted = ct.min(ct.where(wrong, ct.arange(step.depth), step.depth), axis=1, keepdims=True)
            assert self._drafter
            self._drafter.settle(batch, accepted)
            self._move(cursor, cells, column_of(chosen, accepted), accepted + 1, step.depth - accepted[:, 0])
            return ct.concat([chosen, accepted + 1], axis=1), chances

    def _move(self, cursor: Cursor, cells: Tensor, tokens: Tensor, count: Tensor | int, rewind: Tensor | int) -> None:
        # New positions that come from the cells, not from the old positions, can be written without a copy.
        context = self._session.limits.context
        after = cells % context + count
        cursor.positions[...] = ct.where((cells >= 0) & (after < context), after, -1)
        cursor.tokens[...] = tokens
        if self._session.slots[0].recurrent:
            cursor.rewind[...] = rewind


def _choice(
    sampler: Sampler, logits: Tensor, positions: Tensor, dials: Dials, steering: Steering | None, reports: bool
) -> Choice:
    chosen = sampler.choose(steering.applied(logits) if steering else logits, positions, dials)
    return chosen, Chances.of(logits, chosen) if reports else None


def _if_finite(chosen: Tensor, logit: Tensor) -> Tensor:
    return ct.where(ct.isfinite(logit), chosen, NO_TOKEN)


def column_of(rows: Tensor, columns: Tensor) -> Tensor:
    """Traced: one entry of each of rows[sequences, n], as [sequences, 1]."""
    return ct.sum(ct.where(ct.arange(rows.shape[1]) == columns, rows, 0), axis=1, keepdims=True)


def _standing(cursor: Cursor) -> Tensor:
    return ct.concat([cursor.tokens, cursor.positions, cursor.rewind[:, None]], axis=1)
