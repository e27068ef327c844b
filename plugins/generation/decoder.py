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
from crosstie.plugins.generation.seats import Cursor, Lane, Seats
from crosstie.plugins.generation.session import Session
from crosstie.plugins.generation.steering import Chances, Steering, steering_for

Choice = tuple[Tensor, Chances | None]
NO_TOKEN = -1
"""What is chosen from logits that are not numbers."""


class Step(NamedTuple):
    """All that tells one compiled step from another."""

    lanes: int
    depth: int
    sampler: Sampler
    span: int


class Decoder:
    def __init__(self, session: Session, drafter: Drafter | None) -> None:
        self._session, self._drafter, self._executables = session, drafter, session.executables
        self._seats = Seats(session)
        self._steps: dict[Step, ct.Jitted] = {}

    def lanes_for(self, sequences: int) -> int:
        return self._session.shapes.lanes(sequences)

    def first_token(self, position: int, request: Request) -> ct.Pending:
        """Queue the choice of the token after the prompt that the session read last, which ends at `position`."""
        steering = self._steering([request], np.zeros((1, 0), np.int32)) if request.guide else None
        call = self._first_token_call(position, request.sampling, request.key, steering, request.reports)
        return self._executables.submit(*call)

    def seat(self, lanes: Sequence[Lane], count: int = 0) -> None:
        """Make these the sequences that steps of `count` lanes advance, after those that are queued."""
        self._seats.take(lanes, count or self.lanes_for(len(lanes)))

    def warm_up(self, count: int, sampling: Sampling) -> None:
        """Compile what comes before the steps of `count` lanes."""
        self._executables.get(*self._first_token_call(0, sampling, 0))
        self._seats.warm_up(count)

    def compiled(self, step: Step) -> ct.Jitted:
        """It gives, for each lane, the target's token after each of the depth + 1 that it ran, then how many stand.

        Without drafts, only the first column counts. Beside the tokens it gives None, where a steered step may
        give their chances.
        """
        if step not in self._steps:
            self._steps[step] = self._executables.get((self, step), self._function(step))
        return self._steps[step]

    def packed(self, step: Step, chunk: Batch) -> ct.Pending:
        """Queue a step of no drafts that also reads a chunk of a prompt, as `Session.read` would."""
        return self._executables.submit(*self._packed_call(step, chunk), prompt=True)

    def warm_up_packed(self, step: Step, width: int) -> None:
        self._executables.get(*self._packed_call(step, self._session.blank(width)), prompt=True)

    def _packed_call(self, step: Step, chunk: Batch) -> tuple[Any, ...]:
        # With one span for both, fewer steps are compiled.
        span = max(step.span, chunk.span)
        step, chunk = step._replace(span=span), chunk._replace(span=span)
        rows = np.append(np.arange(step.lanes), step.lanes + int(chunk.counts[0]) - 1).astype(np.int32)
        return (
            (self, step, chunk.tokens.shape),
            partial(self._packed_step, step, *self._seats.of(step.lanes)),
            chunk,
            rows,
        )

    def steered(self, step: Step, requests: Sequence[Request]) -> ct.Pending:
        """Queue the same step in two halves, so that the host sees the drafts and can steer the choice after each."""
        seat, drafts = self._seats.of(step.lanes), np.zeros((step.lanes, 0), np.int32)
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

    def _function(self, step: Step) -> Callable[[], Choice]:
        return partial(self._step, step, *self._seats.of(step.lanes))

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

    def _packed_step(self, step: Step, cursor: Cursor, dials: Dials, chunk: Batch, rows: Tensor) -> Choice:
        start = self._start(step, cursor)
        logits = self._session.logits(self._session.forward_beside(start, chunk, rows))
        with ct.on(self._session.last):
            return self._move_by_one(cursor, step.sampler.choose(logits, start.positions, dials), logits), None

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
        session = self._session
        with ct.on(session.last):
            if step.depth:
                batch = continued(batch, ct.concat([cursor.tokens, *drafts], axis=1), snapshots=step.depth + 1)
            logits = session.logits(session.forward(batch))
            chosen, chances = _choice(step.sampler, logits, batch.positions, dials, steering, reports)
            if not step.depth:
                return self._move_by_one(cursor, chosen, logits), chances
            chosen = _if_finite(chosen, logits[..., 0])
            wrong = chosen[:, :-1] != batch.tokens[:, 1:]
            accepted = ct.min(ct.where(wrong, ct.arange(step.depth), step.depth), axis=1, keepdims=True)
            assert self._drafter
            self._drafter.settle(batch, accepted)
            cursor.move(column_of(chosen, accepted), accepted + 1, step.depth - accepted, batch.context)
            return ct.concat([chosen, accepted + 1], axis=1), chances

    def _move_by_one(self, cursor: Cursor, chosen: Tensor, logits: Tensor) -> Tensor:
        chosen, logit, _ = ct.broadcast_arrays(chosen, logits[..., 0], cursor.standing)
        return cursor.move(_if_finite(chosen, logit), 1, 0, self._session.limits.context)


def _choice(
    sampler: Sampler, logits: Tensor, positions: Tensor, dials: Dials, steering: Steering | None, reports: bool
) -> Choice:
    chosen = sampler.choose(steering.applied(logits) if steering else logits, positions, dials)
    return chosen, Chances.of(logits, chosen) if reports else None


def _if_finite(chosen: Tensor, logit: Tensor) -> Tensor:
    """After a reply's first token, whose check saw every row of the output matrix, a NaN reaches all logits."""
    return ct.where(ct.isfinite(logit), chosen, NO_TOKEN)


def column_of(rows: Tensor, columns: Tensor) -> Tensor:
    """Traced: one entry of each of rows[sequences, n], as [sequences, 1]."""
    return ct.sum(ct.where(ct.arange(rows.shape[1]) == columns, rows, 0), axis=1, keepdims=True)
