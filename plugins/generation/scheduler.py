"""Continuous batching: gives requests slots, reads their prompts, and keeps decode steps queued."""

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import crosstie as ct
from crosstie.plugins.generation.decoder import NO_TOKEN, Decoder, Lane, Step
from crosstie.plugins.generation.drafting import Drafter
from crosstie.plugins.generation.errors import GenerationError
from crosstie.plugins.generation.pacing import Pacer
from crosstie.plugins.generation.requests import Request, Stats, Update
from crosstie.plugins.generation.sampling import Sampler
from crosstie.plugins.generation.session import Session
from crosstie.plugins.generation.slots import Slot
from crosstie.plugins.generation.steering import Chances


@dataclass(eq=False)
class _Running:
    request: Request
    slot: Slot
    drafted_at: int = 0
    """How many tokens the sequence had when the drafter last settled."""

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.request.ids)


class _Queued(NamedTuple):
    pending: ct.Pending
    step: Step


class Scheduler:
    """`depth` is the length of every draft, or, with a pacer, the most that it may choose."""

    def __init__(self, session: Session, drafter: Drafter | None, depth: int, pacer: Pacer | None) -> None:
        self.decoder = Decoder(session, drafter)
        self.stats = Stats()
        self.waiting: deque[Request] = deque()
        self.depth, self.pacer, self.reuse = depth, pacer, True
        self.idle = list(session.slots)
        """Least recently used first."""
        self._session, self._drafter = session, drafter
        self._reading: deque[_Running] = deque()
        self._decoding: list[_Running] = []
        self._seated: list[_Running] = []
        self._step = Step(0, 0, Sampler(), 0)
        self._queued: deque[_Queued] = deque()
        self._chunks: deque[ct.Pending] = deque()
        # Where a device works while the host goes on, a step waits behind the one whose token is being read.
        self._ahead = 2 if any(device.capabilities.events for device in session.placement) else 1
        self._clock, self._compiling, self._steady = 0.0, 0.0, False

    @property
    def running(self) -> list[Request]:
        return [each.request for each in (*self._reading, *self._decoding)]

    @property
    def busy(self) -> bool:
        return bool(self._decoding or self._reading or self.waiting)

    def step(self, prompts_first: bool) -> list[Update]:
        if not self._queued and not self._chunks:
            # The devices have been idle since the last step, so that time is the caller's.
            self._lap()
        while self.waiting and self.idle:
            self._admit(self.waiting.popleft())
        if self._reading and ((updates := self._read()) or prompts_first):
            return updates
        return self._decode() if self._decoding else []

    def cancel(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
            request.finish = "cancelled"
        for each in [each for each in (*self._reading, *self._decoding) if each.request is request]:
            request.finish = "cancelled"
            self._release(each)

    def abandon(self) -> None:
        """After a step that did not finish, trust nothing that it may have touched."""
        for request in (*self.waiting, *self.running):
            self.cancel(request)
        self.idle = list(self._session.slots)
        for slot in self.idle:
            slot.restart(0)

    def _lap(self) -> float:
        """The time since the last lap, less what went into compiling."""
        now, compiling = time.perf_counter(), self._session.executables.seconds
        seconds, compiled = now - self._clock, compiling - self._compiling
        self._clock, self._compiling = now, compiling
        if compiled:
            for stats in (self.stats, *(request.stats for request in self.running)):
                stats.compile_seconds += compiled
        return seconds - compiled

    def _admit(self, request: Request) -> None:
        ids = request.prompt_ids
        reusable = {slot: slot.reusable(ids) if self.reuse else 0 for slot in self.idle}
        slot = max(self.idle, key=lambda slot: (reusable[slot], not slot.prefix))
        self.idle.remove(slot)
        slot.restart(reusable[slot])
        self._reading.append(_Running(request, slot))
        for stats in (self.stats, request.stats):
            stats.prompt_tokens += len(ids)
            stats.reused_tokens += slot.length

    def _release(self, running: _Running) -> None:
        if running in self._reading:
            self._reading.remove(running)
            self._chunks.clear()
        else:
            self._decoding.remove(running)
        self.idle.append(running.slot)
        if not self._decoding:
            self._queued.clear()
            self._seated = []

    def _read(self) -> list[Update]:
        running, self._steady = self._reading[0], False
        request, slot, tokens, chances = running.request, running.slot, [], None
        self._chunks.append(self._session.read(slot, request.prompt_ids))
        if slot.length == len(request.prompt_ids):
            token, chances = self.decoder.first_token(slot.length - 1, request)
            tokens.append(token)
            self._chunks.clear()
            self._decoding.append(self._reading.popleft())
        elif self._ahead == 1 or len(self._chunks) > len(self._session.executables.devices):
            # Once each device has a chunk to work on, queuing more would only delay a cancellation.
            self._chunks.popleft().result()
        seconds = self._lap()
        for stats in (self.stats, request.stats):
            stats.prompt_seconds += seconds
        return [self._extend(running, tokens, chances, 0)] if tokens else []

    def _extend(self, running: _Running, tokens: list[int], chances: Chances | None, lane: int) -> Update:
        request = running.request
        if NO_TOKEN in tokens:
            raise GenerationError(
                "the model's logits are NaN or infinite: its weights are damaged, or its values overflow; "
                "download it again, or try another device"
            )
        update = request.extend(tokens)
        if chances and request.alternatives is not None:
            request.logprobs += chances.listed(lane, update.ids, request.alternatives)
        for stats in (self.stats, running.request.stats):
            stats.tokens += len(update.ids)
        if update.finish:
            self._release(running)
        return update

    def _decode(self) -> list[Update]:
        updates: list[Update] = []
        depth = self._wanted_depth()
        if self._seated != self._decoding or depth != self._step.depth:
            while self._queued:
                updates += self._collect()
            if not self._decoding:
                return updates
            self._seat(self._wanted_depth())
        requests = [each.request for each in self._seated]
        steered = any(request.guide for request in requests)
        while len(self._queued) < (1 if steered else self._ahead) and self._more_wanted():
            reach = max(each.slot.length for each in self._seated) + (len(self._queued) + 1) * (self._step.depth + 1)
            if (span := self._session.span(reach)) != self._step.span:
                self._step = self._step._replace(span=span)
            pending = (
                self.decoder.steered(self._step, requests) if steered else self.decoder.compiled(self._step).submit()
            )
            self._queued.append(_Queued(pending, self._step))
        return updates or self._collect()

    def _wanted_depth(self) -> int:
        if self.pacer is None:
            return self.depth
        return self.pacer.depth(self.decoder.lanes_for(len(self._decoding)), self._missed())

    def _missed(self) -> int:
        lags = self._drafter and self._drafter.lags
        return sum(each.length - each.drafted_at for each in self._decoding) if lags else 0

    def _more_wanted(self) -> bool:
        """Whether any reply could go on after the queued steps, if all their drafts stood."""
        promised = len(self._queued) * (self._step.depth + 1)
        return any(len(each.request.ids) + promised < each.request.max_tokens for each in self._seated)

    def _seat(self, depth: int) -> None:
        self._seated, self._steady = list(self._decoding), False
        requests, lanes = [each.request for each in self._seated], self.decoder.lanes_for(len(self._seated))
        if depth and self._drafter and (missed := self._missed()):
            self._count_decoding(self._lap())
            for each, request in zip(self._seated, requests, strict=True):
                if each.drafted_at < each.length:
                    self._drafter.catch_up(each.slot.index, request.prompt_ids + request.ids, each.drafted_at)
                    each.drafted_at = each.length
            self._count_decoding(seconds := self._lap())
            if self.pacer:
                self.pacer.caught_up(lanes, missed, seconds)
        pairs = zip(self._seated, requests, strict=True)
        self.decoder.seat([Lane(each.slot, request.ids[-1], request.sampling, request.key) for each, request in pairs])
        sampler = Sampler.serving([request.sampling for request in requests], self._session.model.vocabulary)
        self._step = Step(lanes, depth, sampler, 0)

    def _count_decoding(self, seconds: float) -> None:
        self.stats.decode_seconds += seconds
        for each in self._decoding:
            each.request.stats.decode_seconds += seconds

    def _collect(self) -> list[Update]:
        pending, (lanes, depth, _, _) = self._queued.popleft()
        rows, chances = pending.result()
        self._count_decoding(seconds := self._lap())
        updates, accepted = [], []
        for lane, (running, row) in enumerate(zip(self._seated, rows.tolist(), strict=False)):
            if running.request.finish:
                continue
            count = row[-1] if depth else 1
            running.slot.advance(depth + 1, depth + 1)
            running.slot.rollback(depth + 1 - count)
            updates.append(self._extend(running, row[:count], chances, lane))
            accepted.append(count - 1)
            for stats in (self.stats, running.request.stats):
                stats.decoded_tokens += len(updates[-1].ids)
                if depth:
                    stats.count_drafts(depth, count - 1)
            if depth:
                running.drafted_at = running.length
        if self.pacer:
            self.pacer.record(lanes, depth, accepted, seconds if self._steady else None)
        self._steady = True
        return updates
